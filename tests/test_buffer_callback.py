"""`jax.experimental.buffer_callback`."""

import ctypes
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental.buffer_callback import ExecutionStage, buffer_callback
from support import assert_identical, random

IS_GPU = jax.devices()[0].device_kind not in ("cpu", "sim")
on_the_host = pytest.mark.skipif(IS_GPU, reason="NumPy cannot use a GPU's memory")

X = random(3, 4)


def copy(context, out, x):
    if not IS_GPU:
        np.asarray(out)[...] = x
        return
    addresses = [buffer.__cuda_array_interface__["data"][0] for buffer in (out, x)]
    arguments = map(ctypes.c_size_t, (*addresses, x.dtype.itemsize * int(np.prod(x.shape)), context.stream))
    assert not all(x.shape) or ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2(*arguments) == 0


@pytest.mark.parametrize(
    "x", [X, X > 0, X.astype(jnp.bfloat16), X * np.complex64(1 + 2j), X[0, 0], X[:0]], ids=lambda x: str(jax.typeof(x))
)
def test_a_callback_fills_its_result(x):
    def callback(context, out, arg):
        assert context.stage == ExecutionStage.EXECUTE
        assert (arg.shape, arg.ndim, arg.dtype) == (out.shape, out.ndim, out.dtype) == (x.shape, x.ndim, x.dtype)
        assert (arg.writeable, out.writeable) == (False, True)
        copy(context, out, arg)

    assert_identical(buffer_callback(callback, x, has_side_effect=True)(x), x)


@pytest.mark.parametrize("is_capturable", [False, True])
def test_trees_loops_and_vmap(is_capturable):
    def swap(context, out, first, *, second):
        copy(context, out["a"], second), copy(context, out["b"], first)

    def step(carry, _):
        options = {"vmap_method": "sequential", "command_buffer_compatible": is_capturable}
        swapped = buffer_callback(swap, {"a": X[0], "b": X[0]}, **options)(carry[0], second=carry[1])
        return (swapped["a"], -swapped["b"]), None

    program = jax.jit(jax.vmap(lambda x: jax.lax.scan(step, (x, 2 * x), length=5)[0]))
    for _ in range(3):
        jax.tree.map(assert_identical, program(X), (2 * X, -X))


@on_the_host
def test_an_aliased_buffer_is_shared_through_numpy_and_dlpack():
    def double(context, out, x):
        with pytest.raises(JaxRuntimeError, match="only a GPU has a stream"):
            _ = context.stream
        assert not hasattr(x, "__cuda_array_interface__")
        assert np.shares_memory(np.from_dlpack(x), np.asarray(out))
        np.asarray(out)[...] *= 2

    x = jax.device_put(X)
    assert_identical(buffer_callback(double, X, input_output_aliases={0: 0})(x), 2 * X)
    assert_identical(x, X)


@pytest.mark.parametrize(
    ("callback", "x", "message"),
    [
        (lambda *_: 1 / 0, X, "ZeroDivisionError"),
        (lambda *_: 1, X, "return None"),
        (copy, np.zeros(4, jnp.int4), "are packed"),
    ],
)
def test_an_error_reaches_the_result(callback, x, message):
    with pytest.raises(JaxRuntimeError, match=message):
        buffer_callback(callback, x)(x).block_until_ready()


def test_a_buffer_cannot_outlive_its_callback():
    kept = []
    jax.block_until_ready(buffer_callback(lambda *args: kept.append(args[1]) or copy(*args), X)(X))
    with pytest.raises(RuntimeError, match="after its callback has returned"):
        kept[0].__dlpack__()


def test_a_callback_lives_as_long_as_its_program_and_no_longer():
    def compiled(callback):
        return jax.jit(buffer_callback(callback, X)).lower(X).compile()

    def collect():
        jax.clear_caches(), gc.collect(), compiled(copy), gc.collect()

    def callback(*args):
        copy(*args)

    program, watcher = compiled(callback), weakref.ref(callback)
    del callback
    collect()
    assert_identical(program(X), X)
    del program
    collect()
    assert watcher() is None
