"""The memory limit, out-of-memory reports and giving memory back, each in a process of its own."""

import os
import re
import textwrap

import jax
import pytest
from support import output_of, run_python

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="is the same as on the CPU"),
]

PRELUDE = """
import ferrox, jax, jax.numpy as jnp, numpy as np, pytest
MIB = 1 << 20

def refusal(action):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED") as caught:
        jax.block_until_ready(action())
    return str(caught.value)
"""


def run(code, **variables):
    return output_of(PRELUDE + textwrap.dedent(code), **variables)


def test_the_report_gives_the_request_and_the_largest_buffers_with_their_lines(tmp_path):
    (tmp_path / "model.py").write_text(
        textwrap.dedent("""\
        import jax, jax.numpy as jnp
        leak = jax.jit(lambda x: jnp.full((1024, 1024), x))

        @jax.jit
        def step(x):
            table = jax.lax.optimization_barrier(jnp.full((4096, 4096), x))
            return table.sum()
        """)
    )
    code = f"""
    import sys; sys.path.insert(0, {str(tmp_path)!r})
    import model
    held = [model.leak(1.0) for _ in range(5)] + [jax.device_put(np.ones(3 * MIB, np.int8))]
    print(refusal(lambda: model.step(1.0)))
    del held
    assert model.step(1.0) == 4096 * 4096
    assert jax.devices()[0].memory_stats()["bytes_limit"] == 80 * MIB
    """
    report = run(code, FERROX_MEMORY_LIMIT="80MiB")
    expected = [
        r"\d+ bytes \(64.0 MiB\) were requested with \d+ bytes \(23.0 MiB\) live; FERROX_MEMORY_LIMIT is 83886080",
        r"64.0 MiB: the temporaries of jit_step\n    64.0 MiB: .*model.py:6",
        r"5 x 4.0 MiB: f32\[1024,1024\], a result of .*model.py:2.*\n  3.0 MiB: s8\[3145728\], from the host",
    ]
    assert all(re.search(line, report) for line in expected), report


def test_only_what_is_live_counts_against_the_limit():
    code = """
    assert "128.0 MiB" in refusal(lambda: jax.device_put(np.ones(128 * MIB, np.int8)))
    # The caller runs ahead of the device, whose waiting work holds the arrays that were dropped.
    x, step = jnp.zeros(6 * MIB), jax.jit(lambda x: jnp.sin(x) * 0 + x + 1)
    for _ in range(20):
        x = step(x)
    assert x[0] == 20
    del x
    for size in range(40, 60, 4):
        assert jnp.ones(size * MIB, np.int8)[-1] == 1
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    if jax.devices()[0].device_kind != "cpu":
        jax.device_put(np.ones(128 * MIB, np.int8), host)
    """
    run(code, FERROX_MEMORY_LIMIT="64MiB")


@pytest.mark.skipif(jax.devices()[0].device_kind != "cpu", reason="a GPU's libraries are given their workspaces")
def test_the_scratch_space_of_a_call_counts_against_the_limit():
    code = """
    import resource

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MIB

    jnp.fft.fft(np.ones(1000, np.complex64)).block_until_ready()
    before = peak()
    # A prime length needs several arrays of twice that length, and a factorisation is computed in f64.
    x = jnp.ones(4_000_037, np.complex64)
    assert "the scratch space of fft" in refusal(lambda: jnp.fft.fft(x))
    del x
    assert "the scratch space of svd" in refusal(lambda: jnp.linalg.svd(jnp.ones((2000, 2000))))
    for length in (2**21, 2**21 + 2**19, 500_009, 2**21 - 2**19):
        assert abs(jnp.fft.fft(jnp.ones(length, np.complex64))[0] / length - 1) < 1e-4
    assert peak() - before < 200
    """
    run(code, FERROX_MEMORY_LIMIT="200MiB")


def test_a_limit_that_is_no_size_is_refused():
    done = run_python("import jax; jax.devices()", FERROX_MEMORY_LIMIT="0.5")
    assert 'FERROX_MEMORY_LIMIT is "0.5", but must be a size such as 8GiB' in done.stderr


def test_idle_memory_goes_back_on_request_and_after_a_failure():
    code = """
    import ctypes, os

    def held():
        if jax.devices()[0].device_kind == "cpu":
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return (total.value - free.value) / MIB

    ferrox.release_memory()
    kept = jnp.arange(1000)
    for release in (ferrox.release_memory, lambda: refusal(lambda: jnp.ones((2**19, 2**19)))):
        jax.block_until_ready([jnp.ones(16 * MIB, np.int8) for _ in range(16)])
        before = held()
        release()
        assert before - held() > 200, (before, held())
    assert kept.sum() == 499500
    """
    run(code)
