"""Hands the handlers and types that libraries register with `jax.ffi` to the native library."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from ferrox import _capsules, _extensions

# By a platform's name in lower case, whether it is CUDA. Ferrox runs the handlers of no other.
_IS_CUDA = {"cpu": False, "host": False, "cuda": True, "gpu": True}
_STAGES = ("instantiate", "prepare", "initialize", "execute")

# A capsule may own what it points to.
_kept: list[object] = []


class _Registration(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("is_for_cuda", ctypes.c_bool),
        ("traits", ctypes.c_uint32),
        *((function, ctypes.c_void_p) for function in (*_STAGES, "untyped", "callback")),
    )


@functools.cache
def _native() -> ctypes.CDLL:
    native = _extensions.library()
    native.ferrox_ffi_register.restype = native.ferrox_ffi_forget.restype = ctypes.c_bool
    native.ferrox_ffi_register_type.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return native


def register_target(name: str | bytes, function: Any, platform: str, api_version: int, traits: int) -> None:
    """`function` is a capsule or, for the typed interface, a dictionary with one for each stage."""
    if platform.lower() not in _IS_CUDA:
        return
    if api_version not in (0, 1):
        raise ValueError(f"the api_version of the handler {name!r} must be 0 or 1, not {api_version!r}")
    if api_version == 0:
        capsules = {"untyped": function}
    elif isinstance(function, Mapping):
        capsules = {stage: function[stage] for stage in _STAGES if stage in function}
    else:
        capsules = {"execute": function}
    addresses = {role: _address(name, capsule) for role, capsule in capsules.items()}
    register_functions(name, _IS_CUDA[platform.lower()], traits, **addresses)
    _kept.append(capsules)


def register_functions(name: str | bytes, is_for_cuda: bool, traits: int, **addresses: int | None) -> None:
    registration = _Registration(name.encode() if isinstance(name, str) else name, is_for_cuda, traits, **addresses)
    if not _native().ferrox_ffi_register(ctypes.byref(registration)):
        raise ValueError(f"the handlers of {name!r} have none for the execute stage")


def forget(name: str) -> bool:
    """Removes a target unless a loaded program uses it, and says whether it is gone."""
    return bool(_native().ferrox_ffi_forget(name.encode()))


def register_type(name: str, registration: Any, platform: str) -> None:
    if platform.lower() not in _IS_CUDA:
        return
    if not isinstance(registration, Mapping) or "type_id" not in registration:
        raise TypeError(f"the type {name!r} must be given as a dictionary with a type_id and perhaps a type_info")
    info = _address(name, registration["type_info"]) if "type_info" in registration else None
    _native().ferrox_ffi_register_type(_address(name, registration["type_id"]), info)
    _kept.append(dict(registration))


def _address(name: str | bytes, capsule: object) -> int:
    if type(capsule).__name__ != "PyCapsule":
        raise TypeError(
            f"{name!r} must be registered as a capsule, not a {type(capsule).__name__}: see jax.ffi.pycapsule"
        )
    return _capsules.address_in(capsule)
