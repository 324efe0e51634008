"""Arrays on their way to the device and back."""

import gc
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import assert_identical, owner, random

needs_cpu = pytest.mark.skipif(jax.devices()[0].device_kind != "cpu", reason="only the cpu device shares host memory")

DTYPES = """
    bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64 float4_e2m1fn float8_e3m4 float8_e4m3
    float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu bfloat16 float16
    float32 float64 complex64 complex128
""".split()  # noqa: SIM905

VIEWS = {
    "transposed": lambda x: x.transpose(2, 0, 1),
    "fortran": np.asfortranarray,
    "stepped": lambda x: x[::2, 1::3, ::5],
    "reversed": lambda x: x[::-1, :, ::-1],
    "rows": lambda x: x[::-2, 1:],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "overlapping": lambda x: np.lib.stride_tricks.sliding_window_view(x[0, 0], 5),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
    "scalar": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}


def on(kind):
    return jax.device_put(0).sharding.with_memory_kind(kind)


@pytest.mark.parametrize("name", DTYPES)
def test_every_element_type_passes_through_a_program(name):
    with np.errstate(invalid="ignore"):
        host = np.arange(-7, 8).reshape(3, 5).astype(getattr(ml_dtypes, name, name))
    with jax.enable_x64(True):
        array = jax.device_put(host)
        assert_identical(array, host)
        assert_identical(jax.jit(jnp.transpose)(array), host.T)


def test_spare_bits_of_narrow_elements_are_ignored():
    host = np.array([0xFF, 0x71, 0x08], np.uint8).view(ml_dtypes.int4)
    assert_identical(jax.device_put(host).astype(np.int32), np.int32([-1, 1, -8]))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.complex64])
@pytest.mark.parametrize("view", VIEWS)
def test_host_arrays_may_have_any_strides(view, dtype):
    host = VIEWS[view]((random(6, 7, 11) * 30).astype(dtype))
    assert_identical(jax.device_put(host), host)


def test_an_array_does_not_follow_its_source():
    host = np.arange(4096, dtype=np.float32)
    array = jax.device_put(host).block_until_ready()
    host[:] = 0
    assert_identical(array, np.arange(4096, dtype=np.float32))


def test_a_view_outlives_its_deleted_array():
    host = random(1000)
    array = jax.device_put(host)
    view = np.asarray(array)
    array.delete()
    jax.device_put(np.zeros_like(host)).block_until_ready()
    assert array.is_deleted()
    assert_identical(view, host)
    with pytest.raises(RuntimeError, match="deleted"):
        array + 1


def test_arrays_move_to_host_memory_and_back():
    host = random(33)
    offloaded = jax.device_put(jax.device_put(host), on("pinned_host"))
    assert offloaded.sharding.memory_kind == "pinned_host"
    assert_identical(offloaded, host)
    assert_identical(jax.device_put(offloaded, on("device")), host)


def test_programs_take_arguments_from_host_memory():
    host = random(33)
    double = jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) * 2)
    assert_identical(double(jax.device_put(host, on("pinned_host"))), host * 2)


def test_programs_leave_results_in_host_memory():
    host = random(33)

    def step(state):
        state = jax.device_put(state, jax.memory.Space.Device) * 2
        return state.max(), state

    offloading = jax.jit(step, out_shardings=(on("device"), on("pinned_host")), donate_argnums=0)
    greatest, state = offloading(offloading(jax.device_put(host, on("pinned_host")))[1])
    assert (greatest.sharding.memory_kind, state.sharding.memory_kind) == ("device", "pinned_host")
    assert_identical(state, host * 4)
    assert_identical(greatest, host.max() * 4)


def test_arrays_move_to_and_from_the_cpu_back_end():
    host = random(5, 3)
    on_cpu = jax.device_put(jax.device_put(host), jax.devices("cpu")[0])
    back = jax.device_put(on_cpu, jax.devices()[0])
    assert (owner(on_cpu), owner(back)) == ("xla", "ferrox")
    assert_identical(back, host)


def test_memory_stats_follow_allocations():
    device = jax.devices()[0]
    array = jax.device_put(np.zeros(1 << 22, np.uint8)).block_until_ready()
    during = device.memory_stats()
    array.delete()
    after = device.memory_stats()
    assert during["bytes_in_use"] - after["bytes_in_use"] >= 1 << 22
    assert after["peak_bytes_in_use"] >= during["bytes_in_use"]


def aligned(count, offset=0):
    spare = np.arange(count + 32, dtype=np.float32)
    return spare[(offset - spare.ctypes.data) % 64 // 4 :][:count]


@needs_cpu
def test_an_aligned_array_is_shared_until_its_last_use_and_never_written():
    host = aligned(1 << 16)
    original, alive = host.copy(), weakref.ref(host.base)
    assert_identical(jax.jit(lambda x: x + 1, donate_argnums=0)(jax.device_put(host)), original + 1)
    assert_identical(host, original)

    array = jax.device_put(host)
    assert array.unsafe_buffer_pointer() == host.ctypes.data
    del host
    gc.collect()
    assert alive() is not None
    result = jax.jit(lambda x: jnp.sort(-x))(array)
    del array
    assert_identical(result, -original[::-1])
    jax.device_put(0)
    gc.collect()
    assert alive() is None


def test_arrays_that_xla_would_copy_are_copied():
    for host, put in [(aligned(1 << 16, offset=16), jax.device_put), (aligned(1 << 16), jnp.array)]:
        original, array = host.copy(), put(host).block_until_ready()
        host[:] = 0
        assert_identical(array, original)
    host = aligned(1 << 16).view(np.uint8)
    assert_identical(jax.device_put(host.view(ml_dtypes.uint4)).astype(np.uint8), host & 15)
    assert_identical(jax.device_put(host.reshape(512, 512).T), host.reshape(512, 512).T)


@needs_cpu
def test_a_result_is_read_where_it_lies():
    result = jnp.arange(1000) + 1
    assert np.asarray(result).ctypes.data == result.unsafe_buffer_pointer()


@needs_cpu
def test_threads_copy_every_byte_of_a_large_array():
    host = aligned(9_000_001, offset=4)
    assert np.array_equal(jax.device_put(host), host)
