"""Exchanging arrays with other libraries through DLPack and the CUDA array interface."""

import ctypes
import dataclasses
import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrox import _jax_internals, _libraries
from ferrox._capsules import CODES, CPU, CUDA, CUDA_HOST, Tensor, row_major
from ferrox._identity import is_ours
from ferrox._plugin import PLATFORM


@functools.cache
def _native() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_libraries.plugin()))
    library.ferrox_take_loan.restype = ctypes.c_void_p
    library.ferrox_end_loan.argtypes = (ctypes.c_void_p,)
    library.ferrox_synchronize_card.argtypes = (ctypes.c_size_t,)
    library.ferrox_synchronize_card.restype = ctypes.c_bool
    library.ferrox_card_of.argtypes, library.ferrox_card_of.restype = (ctypes.c_uint64,), ctypes.c_int64
    return library


def _is_card(device: Any) -> bool:
    return device.device_kind not in ("cpu", "sim")


def _end_loan(handle: int, place: tuple[int, int]) -> None:
    if place[0] == CUDA:
        # A consumer lets go of memory as soon as its last use is queued, in a stream that Ferrox does not know.
        _native().ferrox_synchronize_card(place[1])
    _native().ferrox_end_loan(handle)


class _Loan:
    """Keeps an array's memory alive and unchanged, even if the array is deleted or donated."""

    def __init__(self, array: jax.Array, place: tuple[int, int]) -> None:
        _native().ferrox_request_loan()
        try:
            self.address = array.unsafe_buffer_pointer()
        finally:
            handle = _native().ferrox_take_loan()
        if handle is None:
            raise BufferError(f"jax {jax.__version__} did not ask Ferrox for the array's address")
        weakref.finalize(self, _end_loan, handle, place).atexit = False


class _Exported:
    """The producer's side of the protocol."""

    def __init__(self, array: jax.Array) -> None:
        (device,) = array.devices()
        on_card = _is_card(device) and array.sharding.memory_kind == "device"
        self._place = (CUDA, device.card) if on_card else (CPU, 0)
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._place

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        array, place = self._array, tuple(dl_device or self._place)
        if place != self._place:
            if place != (CPU, 0) or copy is False:
                raise BufferError(f"an array on DLPack device {self._place} cannot be shared with {place}")
            array, copy = jax.device_put(array, array.sharding.with_memory_kind("pinned_host")), True
        elif copy:
            array = jax.device_put(array, may_alias=False)
        # Once the array is complete, the consumer may use it in any stream.
        loan = _Loan(array.block_until_ready(), (place[0], place[1]))
        # Only version 1 can say so, and CUDA libraries have no read-only arrays.
        read_only = place[0] == CPU and not copy and tuple(max_version or ()) >= (1, 0)
        order = array.format.layout.major_to_minor  # type: ignore[attr-defined]
        stored = row_major(tuple(array.shape[axis] for axis in order))
        strides = tuple(stored[order.index(axis)] for axis in range(array.ndim))
        tensor = Tensor(loan.address, array.dtype, array.shape, strides, loan, read_only)
        return tensor.to_capsule((place[0], place[1]), max_version)


def to_dlpack(array: jax.Array) -> Any:
    """Offers `array` to another library, as in `torch.from_dlpack(ferrox.to_dlpack(array))`.

    The consumer gets the array's own memory, once that has been computed, and must not write it. The memory stays
    valid for as long as the consumer holds it, even if `array` is deleted or donated.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"to_dlpack takes a concrete jax.Array, not {type(array).__name__}")
    if array.dtype not in CODES:
        raise BufferError(f"DLPack cannot describe an array of {array.dtype}")
    if len(array.devices()) != 1:
        raise BufferError("DLPack cannot describe an array that is spread over several devices")
    return _Exported(array) if is_ours(next(iter(array.devices())).client) else array


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _unstride(span: jax.Array, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> jax.Array:
    steps = (jax.lax.broadcasted_iota(jnp.int64, shape, axis) * stride for axis, stride in enumerate(strides))
    return span.at[sum(steps, first)].get(mode="promise_in_bounds")


def _view(tensor: Tensor, device: Any) -> jax.Array:
    if tensor.is_row_major:
        dense = dataclasses.replace(tensor, strides=row_major(tensor.shape))
        return _jax_internals.array_from_capsule(dense.to_capsule((CPU, 0)), device)
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    first, length = -sum(min(reach, 0) for reach in reaches), 1 + sum(map(abs, reaches))
    span = Tensor(tensor.address - first * tensor.dtype.itemsize, tensor.dtype, (length,), (1,), tensor)
    copy: jax.Array = _unstride(_view(span, device), first, tensor.shape, tensor.strides)
    return copy.block_until_ready()


def _capsule_of(source: Any) -> object:
    try:
        return source.__dlpack__(max_version=(1, 0))
    except TypeError:  # The producer predates version 1.
        return source.__dlpack__()


def _import(tensor: Tensor, device: Any) -> jax.Array:
    if 0 in tensor.shape:
        empty: jax.Array = jax.device_put(np.empty(tensor.shape, tensor.dtype), device)
        return empty
    if tensor.on_card and not _native().ferrox_synchronize_card(device.card):
        raise BufferError(f"the work that CUDA card {device.card} had queued failed")
    if tensor.on_card or device.device_kind == "cpu":
        return _view(tensor, device)
    uploaded: jax.Array = jax.device_put(tensor.to_numpy(), device)
    return uploaded.block_until_ready()


def _from_tensor(tensor: Tensor, device: Any, *, copy: bool) -> jax.Array:
    if tensor.on_card and not _is_card(device):
        raise BufferError(f"{device!r} cannot read the memory of a card; copy the array to the host")
    canonical = jax.dtypes.canonicalize_dtype(tensor.dtype)
    with jax.enable_x64(True):
        array = _import(tensor, device)
        if canonical != array.dtype:
            return array.astype(canonical).block_until_ready()
        return jax.device_put(array, may_alias=False).block_until_ready() if copy else array


def _device_at(kind: int, ordinal: int) -> Any:
    """The device that takes the arrays of one of DLPack's."""
    devices = jax.local_devices(backend=PLATFORM)
    if kind == CUDA:
        devices = [device for device in devices if _is_card(device) and device.card == ordinal]
    if kind not in (CPU, CUDA, CUDA_HOST) or not devices:
        raise BufferError(
            f"Ferrox is not running on DLPack device ({int(kind)}, {ordinal}); copy the array to the host"
        )
    return devices[0]


def from_capsule(capsule: object, device: Any, *, copy: bool) -> jax.Array:
    return _from_tensor(Tensor.read(capsule), device, copy=copy)


def from_cuda_array_interface(interface: dict[str, Any]) -> jax.Array:
    """A copy of the array that is described, since a description does not keep its memory alive."""
    if interface.get("mask") is not None:
        raise BufferError("JAX has no masked arrays")
    dtype, shape, (address, _) = np.dtype(interface["typestr"]), tuple(interface["shape"]), interface["data"]
    if dtype not in CODES:
        raise BufferError(f"JAX has no type for the CUDA array interface's {interface['typestr']!r}")
    strides = row_major(shape)
    if interface.get("strides") is not None:
        if any(stride % dtype.itemsize for stride in interface["strides"]):
            raise BufferError(f"the strides {interface['strides']} are not whole elements of {dtype}")
        strides = tuple(stride // dtype.itemsize for stride in interface["strides"])
    # An empty array has no address, and so is on no card.
    device = _device_at(CPU, 0) if 0 in shape else _device_at(CUDA, _native().ferrox_card_of(address))
    return _from_tensor(Tensor(address, dtype, shape, strides, None, on_card=0 not in shape), device, copy=True)


def from_dlpack(source: Any, *, copy: bool = False) -> jax.Array:
    """An array on a Ferrox device with the contents of `source`, which is any array that speaks DLPack.

    A row-major, aligned array that is already on the device is shared unless `copy` is true, and must then not be
    changed while the result lives. Anything else is copied.
    """
    if not (hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__")):
        raise TypeError(
            f"from_dlpack takes an array with __dlpack__ and __dlpack_device__, not {type(source).__name__}"
        )
    device = _device_at(*source.__dlpack_device__())
    return from_capsule(_capsule_of(source), device, copy=copy)
