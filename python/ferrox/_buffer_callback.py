"""`jax.experimental.buffer_callback`: each use becomes a foreign call to a target of its own.

jaxlib's `Buffer` and `ExecutionContext` can be made only inside XLA, so the classes here stand in for them.
"""

import collections
import contextlib
import ctypes
import dataclasses
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import ExecutionStage

from ferrox import _capsules, _ffi

_CAN_BE_CAPTURED = 1
_NO_MEMORY = ctypes.c_longdouble()
# It takes the stream, the device's ordinal and the arrays' addresses, and gives null or a message.
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t))

# By the name of its target.
_functions: dict[str, object] = {}
# The targets whose programs JAX has dropped. One of those may still be running, and so keep its target a while longer.
_dropped: collections.deque[str] = collections.deque()
# By thread. Python forgets the local data of a thread that is not its own as soon as a callback returns.
_last_failures: dict[int, object] = {}


@dataclasses.dataclass(frozen=True)
class ExecutionContext:
    _stream: int | None
    stage = ExecutionStage.EXECUTE

    @property
    def stream(self) -> int:
        if self._stream is None:
            raise jax.errors.JaxRuntimeError("XLA FFI GPU context is not available: only a GPU has a stream")
        return self._stream


class Buffer:
    """An operand or a result, where it lies on the device. It is valid until the callback returns."""

    def __init__(self, aval: Any, address: int, device: tuple[int, int], *, writeable: bool) -> None:
        self.dtype, self.shape, self.ndim, self.writeable = np.dtype(aval.dtype), aval.shape, aval.ndim, writeable
        self._address: int | None = address
        self._device = device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self._device[0] != _capsules.CPU:
            raise TypeError("NumPy cannot use a buffer on a GPU: use DLPack or __cuda_array_interface__")
        return np.asarray(self._tensor().to_numpy(), dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._device[0] != _capsules.CUDA:
            raise AttributeError("only a buffer on a GPU has __cuda_array_interface__")
        data = (self._tensor().address if all(self.shape) else 0, not self.writeable)
        return {"version": 2, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __dlpack__(
        self, stream: Any = None, max_version: tuple[int, int] | None = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        if copy or dl_device not in (None, self._device):
            raise BufferError("a callback's buffer cannot be copied through DLPack")
        # DLPack before version 1 cannot say that an array is read-only.
        is_versioned = max_version is not None and max_version[0] >= 1
        tensor = dataclasses.replace(self._tensor(), read_only=is_versioned and not self.writeable)
        return tensor.to_capsule(self._device, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def _tensor(self) -> _capsules.Tensor:
        if self._address is None:
            raise RuntimeError("a buffer cannot be used after its callback has returned")
        if self.dtype not in _capsules.CODES:
            raise TypeError(f"the elements of a {self.dtype} buffer are packed: pass the array as a wider type")
        # An empty array has no memory, and NumPy takes no null address.
        address = self._address or ctypes.addressof(_NO_MEMORY)
        return _capsules.Tensor(address, self.dtype, self.shape, _capsules.row_major(self.shape), self)


def lower(
    ctx: Any,
    *operands: Any,
    callback: Callable[..., object],
    in_tree: Any,
    out_tree: Any,
    has_side_effect: bool,
    input_output_aliases: Sequence[tuple[int, int]],
    command_buffer_compatible: bool,
    **_: Any,
) -> Any:
    def call(context: ExecutionContext, buffers: list[Buffer]) -> None:
        args, kwargs = in_tree.unflatten(buffers[: in_tree.num_leaves])
        if callback(context, out_tree.unflatten(buffers[in_tree.num_leaves :]), *args, **kwargs) is not None:
            raise ValueError("a buffer callback must fill its results, and return None")

    _free_dropped()
    # A saved program must never find another process's callback under its name.
    name = f"buffer_callback_{uuid.uuid4().hex}"
    _functions[name] = function = _as_function(call, list(ctx.avals_in), list(ctx.avals_out))
    address = ctypes.cast(function, ctypes.c_void_p).value
    _ffi.register_functions(name, False, 0, callback=address)
    _ffi.register_functions(name, True, _CAN_BE_CAPTURED if command_buffer_compatible else 0, callback=address)
    ctx.module_context.add_keepalive(owner := _Owner())
    weakref.finalize(owner, _dropped.append, name)
    aliases = dict(input_output_aliases)
    return jax.ffi.ffi_lowering(name, has_side_effect=has_side_effect, operand_output_aliases=aliases)(ctx, *operands)


class _Owner:
    """Lives for as long as JAX has a lowered or compiled program with the callback."""


def _as_function(call: Callable[[ExecutionContext, list[Buffer]], None], inputs: list[Any], outputs: list[Any]) -> Any:
    def function(stream: int | None, ordinal: int, addresses: Any) -> int | None:
        buffers = []
        try:
            device = (_capsules.CPU, 0) if stream is None else (_capsules.CUDA, ordinal)
            for index, aval in enumerate(inputs + outputs):
                buffers.append(Buffer(aval, addresses[index], device, writeable=index >= len(inputs)))
            call(ExecutionContext(stream), buffers)
        except BaseException:
            message = ctypes.create_string_buffer(traceback.format_exc().encode(errors="replace"))
            _last_failures[threading.get_ident()] = message
            return ctypes.addressof(message)
        finally:
            for buffer in buffers:
                buffer._address = None
        return None

    return _Function(function)


def _free_dropped() -> None:
    with contextlib.suppress(IndexError):  # Another thread has taken the rest.
        for _ in range(len(_dropped)):
            if _ffi.forget(name := _dropped.popleft()):
                del _functions[name]
            else:
                _dropped.append(name)
