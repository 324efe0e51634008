"""Exchanging arrays with NumPy, JAX's own CPU back end, PyTorch and CuPy."""

import gc
import time
import types
import weakref

import ferrox
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from mock_driver import build_driver, run_on_mock
from support import assert_identical, owner, random, run_python

KIND = jax.devices()[0].device_kind
ON_CARD = KIND not in ("cpu", "sim")
needs_card = pytest.mark.skipif(not ON_CARD, reason="needs a GPU")
needs_cpu = pytest.mark.skipif(KIND != "cpu", reason="only the cpu device can use host memory in place")
increment = jax.jit(lambda x: x + 1, donate_argnums=0)

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.swapaxes(0, 2),
    "stepped": lambda x: x[::2, 1::3, ::5],
    "misaligned": lambda x: x.reshape(-1)[1:],
    "scalar": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}
NUMPY_VIEWS = VIEWS | {
    "reversed": lambda x: x[::-1, :, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
}


def on_host(array):
    return jax.device_put(array, array.sharding.with_memory_kind("pinned_host")) if ON_CARD else array


def aligned(count):
    spare = np.arange(count + 64, dtype=np.float32)
    return spare[(16 - spare.ctypes.data) % 256 // 4 :][:count]


def collect():
    """Lets the device finish, and then gives up a buffer, which is when released memory goes back to its owner."""
    for _ in range(2):
        gc.collect()
        (jax.device_put(0) + 1).block_until_ready()


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.float16, np.int64, np.float64, np.complex128])
def test_arrays_go_to_numpy_and_back(dtype):
    host = (random(3, 5) * 9).astype(np.int8).astype(dtype)
    with jax.enable_x64(True):
        array = ferrox.from_dlpack(host)
        assert owner(array) == "ferrox"
        assert_identical(np.from_dlpack(ferrox.to_dlpack(array), device="cpu"), host)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_types_that_numpy_lacks_go_to_the_cpu_back_end_and_back(dtype):
    host = random(4, 6, dtype=dtype)
    theirs = jax.dlpack.from_dlpack(ferrox.to_dlpack(on_host(jax.device_put(host))))
    assert owner(theirs) == "xla"
    assert_identical(ferrox.from_dlpack(theirs), host)


def test_an_array_speaks_dlpack_itself():
    host = random(300, 70)
    doubled = jax.device_put(host) * 2
    assert doubled.__dlpack_device__() == ((2, jax.devices()[0].card) if ON_CARD else (1, 0))
    assert_identical(np.from_dlpack(doubled, device="cpu"), host * 2)
    assert_identical(jnp.from_dlpack(doubled), host * 2)
    assert owner(jnp.from_dlpack(doubled, device=jax.devices()[0])) == "ferrox"


@pytest.mark.skipif(KIND == "cpu", reason="only a GPU and the simulator answer as CUDA")
def test_the_cuda_array_interface_describes_a_finished_array():
    array = jax.jit(lambda x: jax.pure_callback(lambda x: time.sleep(0.1) or x, x, x) + 1)(random(3, 5))
    interface = array.__cuda_array_interface__
    assert array.is_ready()
    assert (interface["shape"], interface["typestr"]) == ((3, 5), "<f4")
    assert interface["data"] == (array.unsafe_buffer_pointer(), True)


@needs_cpu
def test_jax_takes_arrays_that_are_on_a_card(tmp_path):
    code = """
        import jax.numpy as jnp
        host = np.arange(12, dtype=np.float32).reshape(3, 4)
        array = jax.device_put(host)

        class Described:
            def __init__(self, **changes):
                self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes

        shared, copied = jnp.from_dlpack(array), jnp.asarray(Described())
        assert shared.devices() == copied.devices() == {jax.devices("gpu")[0]}
        assert shared.unsafe_buffer_pointer() == array.unsafe_buffer_pointer() != copied.unsafe_buffer_pointer()
        np.testing.assert_array_equal([shared, copied], [host, host])
        assert jnp.asarray(Described(shape=(0, 4), data=(0, False))).shape == (0, 4)

        for changes, cause in [({"strides": (6, 3)}, "strides"), ({"typestr": ">f4"}, ">f4"), ({"mask": 1}, "mask")]:
            with pytest.raises(BufferError, match=cause):
                jnp.asarray(Described(**changes))
        mock.mock_fail(b"cuCtxSynchronize", 1)
        with pytest.raises(BufferError, match="had queued failed"):
            jnp.from_dlpack(array)
        mock.mock_fail(b"cuPointerGetAttribute", 1)
        with pytest.raises(BufferError, match="not running on"):
            jnp.asarray(Described())
        """
    run_on_mock(build_driver(tmp_path), code)


@pytest.mark.parametrize("view", NUMPY_VIEWS)
def test_a_source_may_have_any_strides(view):
    host = NUMPY_VIEWS[view](random(6, 7, 11))
    assert_identical(ferrox.from_dlpack(host) * 2, host * 2)


@pytest.mark.parametrize("view", VIEWS)
def test_any_shape_is_exported(view):
    host = VIEWS[view](random(6, 7, 11))
    assert_identical(np.from_dlpack(ferrox.to_dlpack(jax.device_put(host)), device="cpu"), host)


def test_wide_types_are_narrowed_as_jax_does():
    assert_identical(ferrox.from_dlpack(np.arange(3.0)), np.float32([0, 1, 2]))


def test_an_export_shares_memory_unless_asked_to_copy():
    array = on_host(jnp.arange(1000.0))
    shared, copied = (np.from_dlpack(ferrox.to_dlpack(array), copy=copy) for copy in (None, True))
    assert shared.ctypes.data == array.unsafe_buffer_pointer() != copied.ctypes.data
    assert (shared.flags.writeable, copied.flags.writeable) == (False, True)
    assert_identical(copied, shared)


def test_an_export_survives_donation_and_is_freed_with_its_consumer():
    host, device = random(1 << 20), jax.devices()[0]
    array = jax.device_put(host)
    consumer = ferrox.from_dlpack(array) if ON_CARD else np.from_dlpack(ferrox.to_dlpack(array))
    assert_identical(increment(array), host + 1)
    assert array.is_deleted()
    assert_identical(consumer, host)
    collect()
    held = device.memory_stats()["bytes_in_use"]
    del consumer
    collect()
    assert held - device.memory_stats()["bytes_in_use"] >= host.nbytes


@needs_cpu
def test_an_import_shares_memory_and_never_writes_it():
    host = aligned(1000)
    original, alive = host.copy(), weakref.ref(host)
    assert ferrox.from_dlpack(host, copy=True).unsafe_buffer_pointer() != host.ctypes.data
    assert_identical(increment(ferrox.from_dlpack(host)), original + 1)
    assert_identical(host, original)

    array = ferrox.from_dlpack(host)
    assert array.unsafe_buffer_pointer() == host.ctypes.data
    del host
    collect()
    assert alive() is not None
    del array
    collect()
    assert alive() is None


def test_a_copy_does_not_follow_its_source():
    host = aligned(1000)
    original, array = host.copy(), ferrox.from_dlpack(host, copy=True)
    host[:] = 0
    assert_identical(array, original)


def test_what_cannot_be_exchanged_is_refused():
    class OnAnotherVendorsCard:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 10, 0

    with pytest.raises(TypeError, match="list"):
        ferrox.from_dlpack([1.0])
    with pytest.raises(BufferError, match=r"device \(10, 0\)"):
        ferrox.from_dlpack(OnAnotherVendorsCard())
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(ferrox.to_dlpack)(1.0)
    with pytest.raises(BufferError, match="int4"):
        ferrox.to_dlpack(jnp.zeros(4, jnp.int4))
    array = jnp.ones(3)
    exported = ferrox.to_dlpack(array)
    array.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        np.from_dlpack(exported, device="cpu")


def test_a_process_exits_cleanly_while_memory_is_shared():
    done = run_python("""
        import ferrox, jax.numpy as jnp, numpy as np
        imported = ferrox.from_dlpack(jnp.arange(1e6))
        exported = ferrox.to_dlpack(imported).__dlpack__()
        pending = ferrox.from_dlpack(jnp.ones((500, 500))) @ jnp.ones((500, 500))
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if ON_CARD and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.mark.parametrize("view", VIEWS)
def test_tensors_come_from_pytorch_and_return(torch, view):
    host = random(6, 7, 11)
    tensor = VIEWS[view](torch.tensor(host, device="cuda" if ON_CARD else "cpu"))
    doubled = torch.from_dlpack(ferrox.from_dlpack(tensor) * 2)
    assert doubled.device == tensor.device
    assert_identical(doubled.cpu().numpy(), VIEWS[view](host) * 2)


@needs_card
def test_pytorch_shares_memory_and_its_streams_are_waited_for(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 26, dtype=torch.bfloat16, device="cuda")
        for _ in range(200):
            tensor += 1
        array = ferrox.from_dlpack(tensor)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    assert array.min() == 200
    result = increment(array)
    returned = torch.from_dlpack(ferrox.to_dlpack(result))
    assert returned.data_ptr() == result.unsafe_buffer_pointer()
    assert (returned.min().item(), tensor.max().item()) == (201, 200)


@needs_card
@pytest.mark.parametrize("take", [jnp.from_dlpack, jnp.asarray])
def test_jaxs_own_functions_wait_for_pytorch_and_pytorch_for_them(torch, take):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 13, 1 << 12, device="cuda")
        for _ in range(200):
            tensor += 1
        array = take(tensor.T)
    assert owner(array) == "ferrox"
    for give in (torch.from_dlpack, lambda x: torch.as_tensor(cuda_view(x), device="cuda")):
        assert give(jax.lax.fori_loop(0, 100, lambda _, x: jnp.roll(x, 1, 0) + 1, array)).min().item() == 300


def cuda_view(array):
    """PyTorch refuses an interface that says, as JAX's does, that the array is read-only."""
    interface = array.__cuda_array_interface__
    return types.SimpleNamespace(
        array=array, __cuda_array_interface__=interface | {"data": (interface["data"][0], False)}
    )


@needs_card
def test_cupy_shares_memory():
    cupy = pytest.importorskip("cupy")
    host = random(300, 70)
    theirs = cupy.asarray(host)
    array = ferrox.from_dlpack(theirs)
    assert array.unsafe_buffer_pointer() == theirs.data.ptr
    assert_identical(ferrox.from_dlpack(theirs[::-1, ::3]), host[::-1, ::3])
    result = array * 2
    returned = cupy.from_dlpack(ferrox.to_dlpack(result))
    assert returned.data.ptr == result.unsafe_buffer_pointer()
    result.delete()
    jnp.zeros_like(array).block_until_ready()
    assert_identical(returned.get(), host * 2)
