"""Sends JAX's own ways of sharing memory, DLPack and the CUDA array interface, through `ferrox._dlpack`.

jaxlib's code for them refuses Ferrox's CPU device, and on a GPU waits neither for an array nor for its source.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from ferrox._identity import is_ours
from ferrox._jax_internals.guards import diverted, optional, private, required

_EXPORTING = "Lending arrays to other libraries"
_IMPORTING = "Taking arrays from other libraries"


def install() -> None:
    with optional(_EXPORTING):
        array = private("array", "ArrayImpl")
        for name in ("__dlpack__", "__dlpack_device__"):
            setattr(array, name, diverted(_EXPORTING, _is_our_array, _export)(getattr(array, name)))
        interface = array.__cuda_array_interface__
        describe = diverted(_EXPORTING, _is_our_array, _describe_when_ready)(lambda owner: interface.fget(owner))
        array.__cuda_array_interface__ = property(describe)

    with optional(_IMPORTING):
        jaxlib = private("lib", "_jax")
        from_capsule = diverted(_IMPORTING, _is_our_device, _import_capsule)
        jaxlib.dlpack_managed_tensor_to_buffer = from_capsule(jaxlib.dlpack_managed_tensor_to_buffer)
        from_interface = diverted(_IMPORTING, _is_our_backend, _import_interface)
        jaxlib.cuda_array_interface_to_buffer = from_interface(jaxlib.cuda_array_interface_to_buffer)


@required("ferrox.from_dlpack", jax.errors.JaxRuntimeError)
def array_from_capsule(capsule: object, device: Any) -> jax.Array:
    """A view of a row-major DLPack tensor, which is taken to be on `device` whatever it says."""
    view = inspect.unwrap(private("lib", "_jax").dlpack_managed_tensor_to_buffer)
    array: jax.Array = view(capsule, device, None, False)
    return array


def _dlpack() -> Any:
    """That module imports this one, and few programs need it."""
    from ferrox import _dlpack

    return _dlpack


def _is_our_array(array: Any, *_: Any, **__: Any) -> bool:
    return is_ours(next(iter(array.sharding.device_set)).client)


def _export(method: Callable[..., Any], array: jax.Array, **options: Any) -> Any:
    return getattr(_dlpack().to_dlpack(array), method.__name__)(**options)


def _describe_when_ready(describe: Callable[[jax.Array], Any], array: jax.Array) -> Any:
    interface = describe(array)
    array.block_until_ready()
    return interface


def _is_our_device(_capsule: object, device: Any, *_: Any, **__: Any) -> bool:
    return is_ours(device.client)


def _import_capsule(_: Any, capsule: object, device: Any, _stream: Any, copy: bool | None, *__: Any) -> Any:
    return _dlpack().from_capsule(capsule, device, copy=bool(copy))


def _is_our_backend(*, gpu_backend: Any, **_: Any) -> bool:
    return is_ours(gpu_backend)


def _import_interface(_: Any, *, cai: dict[str, Any], **__: Any) -> Any:
    return _dlpack().from_cuda_array_interface(cai)
