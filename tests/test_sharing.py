"""One device, shared by many threads and with PyTorch."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import ferrox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_identical, run_python

THREADS = 8
ON_GPU = jax.devices()[0].device_kind not in ("cpu", "sim")


def test_threads_compile_run_and_measure_at_once():
    shared = jax.jit(lambda x, count: jax.lax.fori_loop(0, count, lambda _, x: jnp.sort(x) + 1, x))
    together = threading.Barrier(THREADS)

    def work(index):
        host, own = np.arange(600, dtype=np.int32) + index, jax.jit(lambda x: x * (index + 2))
        together.wait(60)
        with ferrox.device_time() as measured:
            for count in range(10):
                assert_identical(own(shared(host, count)), (host + count) * (index + 2))
        assert measured.total > 0
        assert 20 + index in {row.calls for row in ferrox.profile(shared, host, 20 + index).rows}

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


@pytest.mark.skipif(not (ON_GPU and importlib.util.find_spec("torch")), reason="needs a GPU and PyTorch")
@pytest.mark.parametrize("first", ["jax.devices()", "torch.zeros(1, device='cuda')"], ids=["ferrox", "torch"])
def test_pytorch_shares_the_process_whichever_starts_first(first):
    done = run_python(f"""
        from concurrent.futures import ThreadPoolExecutor
        import jax, numpy as np, torch

        {first}
        step = jax.jit(lambda x: x @ x + 1)

        def work(seed):
            host = np.random.default_rng(seed).integers(-3, 4, (512, 512)).astype(np.float32)
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(10):
                    theirs, ours = torch.from_numpy(host).cuda(), step(host)
                    np.testing.assert_array_equal((theirs @ theirs + 1).cpu().numpy(), host @ host + 1)
                    np.testing.assert_array_equal(ours, host @ host + 1)
                    torch.cuda.empty_cache()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        work(4)
    """)
    assert done.returncode == 0, done.stderr
