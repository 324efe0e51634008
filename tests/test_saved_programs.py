"""Saved programs, through the command line and through JAX."""

import struct
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from command import LAYER, failure, ferrox
from jax.experimental import serialize_executable
from support import assert_identical, random, run_python

FIXTURES = Path(__file__).with_name("fixtures")
KIND = jax.devices()[0].device_kind
needs_card = pytest.mark.skipif(KIND in ("cpu", "sim"), reason="needs a GPU")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_layer():
    ferrox("compile", LAYER, "-o", "saved")
    return Path("saved").read_bytes()


def write(file, version=1):
    """Gives what follows the header a new one, by the rules in docs/saved-programs.md."""
    body = file[28:]
    header = b"\x89FRX\r\n\x1a\n" + struct.pack("<IQI", version, len(body), zlib.crc32(body))
    Path("changed").write_bytes(header + struct.pack("<I", zlib.crc32(header)) + body)
    return "changed"


@pytest.mark.parametrize(("name", "device"), [("version-1-cpu.ferrox", "cpu"), ("version-1-sm_90.ferrox", "sim")])
def test_version_1_files_load_for_ever(name, device):
    """These files must never be made again. One holds text, and the other bytecode."""
    x, w = random(2, 3), random(3, 4)
    np.savez("in.npz", x, w)
    ferrox("run", FIXTURES / name, "in.npz", "-o", "out.npz", FERROX_DEVICE=device)
    y, sums = np.load("out.npz").values()
    np.testing.assert_allclose(y, np.tanh(x @ w), atol=5e-3)
    np.testing.assert_allclose(sums, y.sum(1), atol=1e-6)
    assert "000: kernel" in ferrox("inspect", FIXTURES / name)


def test_each_fault_is_named():
    file = saved_layer()
    assert ferrox("run", write(file)) == ferrox("run", LAYER)
    assert "changed: the saved program has format version 2, newer" in failure("run", write(file, version=2))
    for damaged, message in [
        (file[:-9], f"truncated: it has {len(file) - 9} bytes, and needs {len(file)}"),
        (file[:-9] + bytes([file[-9] ^ 1]) + file[-8:], "corrupt: its checksum"),
        (file.replace(b"\r\n", b"\n"), "copied as text"),
    ]:
        Path("damaged").write_bytes(damaged)
        assert message in failure("run", "damaged")


def test_a_program_for_another_gpu_is_refused_until_it_is_compiled_again():
    ferrox("compile", LAYER, "--target", "sm_87", "-o", "saved")
    assert f"is for sm_87, not for {KIND}" in failure("run", "saved")
    ferrox("compile", "saved", "-o", "saved")
    assert ferrox("run", "saved") == ferrox("run", LAYER)


def test_jax_serializes_loops_constants_and_donation():
    table = random(64, 64)

    def function(x):
        x = jax.lax.while_loop(lambda x: x.sum() < 1e4, lambda x: 2 * jnp.abs(x), x)
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ table, lambda: x)

    compiled = jax.jit(function, donate_argnums=0).lower(table).compile()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    argument = jnp.array(table)
    assert_identical(loaded(argument), compiled(jnp.array(table)))
    assert argument.is_deleted()


def test_the_persistent_cache_spares_a_second_process_the_compiler():
    # With one assembling thread a program's kernels share a cubin, and the second program needs only part of it.
    code = """
        import jax, jax.numpy as jnp, numpy as np
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_raise_persistent_cache_errors", True)
        x = np.arange(6, dtype=np.float32)
        print(*jax.jit(lambda x, y: (x * x, jnp.sort(-y)))(x, x[:5]), jax.jit(lambda x: x * x)(x))
    """
    for dump in ["first", "second"]:
        done = run_python(code, FERROX_DUMP=dump, RAYON_NUM_THREADS="1")
        squares = "[ 0.  1.  4.  9. 16. 25.]"
        assert (done.returncode, done.stdout) == (0, f"{squares} [-4. -3. -2. -1. -0.] {squares}\n"), done.stderr
    assert len(list(Path("first").iterdir())) == 2
    assert not Path("second").exists()


@needs_card
def test_the_cubin_runs_without_the_ptx_and_the_ptx_without_the_cubin():
    file, expected = saved_layer(), ferrox("run", LAYER)
    without_ptx = file.replace(b".address_size 64", b".address_size 65")
    assert without_ptx != file and b"\x7fELF" in file
    assert ferrox("run", write(without_ptx)) == expected
    assert ferrox("run", write(file.replace(b"\x7fELF", b"gone"))) == expected
    failure("run", write(without_ptx.replace(b"\x7fELF", b"gone")))


@needs_card
def test_a_program_built_without_the_card_runs_on_it():
    capability = ferrox("devices").split(f"{KIND} (")[1].split(")")[0]
    ferrox("compile", LAYER, "--target", capability, "-o", "saved", CUDA_VISIBLE_DEVICES="")
    assert ferrox("run", "saved") == ferrox("run", LAYER)
