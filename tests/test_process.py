"""What a process may do while Ferrox's threads are at work: exit, fork, and change its environment."""

import os

import pytest
from support import output_of

pytestmark = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device")

# The work ends while the interpreter is being torn down, which `lingering` draws out.
SLOW_EXIT = """
    import sys, threading, time, types

    class Lingering:
        def __del__(self, sleep=time.sleep):
            sleep(1)

    sys.modules["lingering"] = types.ModuleType("lingering")
    sys.modules["lingering"].value = Lingering()
"""


def assert_prints(code, expected):
    assert output_of(code) == expected


def test_exits_with_copies_in_flight():
    code = """
    import jax, numpy as np
    spin = jax.jit(lambda x: jax.lax.fori_loop(0, 500, lambda _, v: jax.numpy.tanh(v @ v), x))
    result = np.full((128, 128), 0.01, np.float32)
    for _ in range(30):
        result = spin(result)
        result.copy_to_host_async()
    """
    assert_prints(SLOW_EXIT + code, "")


def test_exits_in_the_middle_of_host_callbacks():
    code = """
    import jax, numpy as np
    started = threading.Event()

    def slow(x):
        started.set()
        time.sleep(0.3)
        return x

    step = lambda _, x: jax.pure_callback(slow, jax.ShapeDtypeStruct((), np.float32), x)
    run = jax.jit(lambda x: jax.lax.fori_loop(0, 30, step, x))
    # At exit, JAX waits only for what the main thread began.
    caller = threading.Thread(target=run, args=(np.float32(1),))
    caller.start()
    caller.join()
    started.wait()
    """
    assert_prints(SLOW_EXIT + code, "")


def test_exit_handlers_and_destructors_can_still_compute():
    code = """
    import atexit, os
    atexit.register(lambda: jax.jit(lambda x: jax.debug.print("{}", x + 1))(np.int32(2)) or jax.effects_barrier())
    import jax, numpy as np

    class Late:
        def __init__(self):
            self.array, self.write = jax.numpy.arange(5) + 1, os.write

        def __del__(self):
            self.write(1, b"ready" if self.array.block_until_ready().is_ready() else b"not ready")

    late = Late()
    atexit.register(lambda: print(jax.numpy.arange(3).sum() - 1, flush=True))
    """
    assert_prints(code, "2\n3\nready")


def test_the_environment_can_change_while_libraries_load():
    code = """
    import os, jax, numpy as np
    image, kernel = np.ones((8, 64, 16, 16), np.float32), np.ones((64, 64, 3, 3), np.float32)
    compiled = jax.jit(lambda x, k: jax.lax.conv(x, k, (1, 1), "VALID")).lower(image, kernel).compile()
    names = [f"UNUSED_{index}" for index in range(300)]
    for _ in range(200):
        os.environ.update(dict.fromkeys(names, "1"))
        for name in names:
            del os.environ[name]
    print(compiled(image, kernel).max())
    """
    assert_prints(code, "576.0\n")


FORK = """
    import multiprocessing, os, signal, sys, warnings
    import jax, numpy as np
    warnings.simplefilter("ignore")

    def in_child(action):
        sys.stdout.flush()
        if os.fork() == 0:
            signal.alarm(60)
            action()
            sys.exit()
        assert (status := os.wait()[1]) == 0, status
"""


def test_a_forked_child_is_refused_and_exits_cleanly():
    code = """
    import ferrox, pytest
    spin = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, v: jax.numpy.tanh(v @ v), x))
    x = jax.device_put(np.full((128, 128), 0.01, np.float32))
    expected, lowered = np.asarray(spin(x)), spin.lower(x[:8, :8])

    def use():
        compiling = [lambda: x * 3, lambda: jax.numpy.linalg.inv(x), lowered.compile]
        for action in [lambda: spin(x), *compiling, lambda: jax.device_put(np.ones(3)), ferrox.release_memory]:
            with pytest.raises(Exception, match='forked after Ferrox had started.*"spawn"'):
                jax.block_until_ready(action())
        try:
            assert (np.asarray(pending) == expected).all()
        except Exception as error:
            assert "forked after" in str(error)

    pending = spin(x)
    in_child(use)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), (np.asarray(pending) == expected).all())
    """
    assert_prints(FORK + code, "[1, 2] True\n")


def test_a_child_that_is_forked_before_the_first_use_works():
    assert_prints(FORK + "    in_child(lambda: print(jax.numpy.arange(4).sum()))", "6\n")
