"""Ferrox, a GPU compiler and runtime for JAX.

Set `JAX_PLATFORMS=ferrox` to use it; there is nothing to import. `FERROX_DEVICE=auto|cuda|cpu|sim` picks the device.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrox._api_trace import ApiTrace, GemmArray, GemmCall, api_trace
    from ferrox._device_time import DeviceTime, device_time
    from ferrox._dlpack import from_dlpack, to_dlpack
    from ferrox._memory import release_memory
    from ferrox._profile import Profile, ProfileRow, profile

__all__ = [
    "ApiTrace",
    "DeviceTime",
    "GemmArray",
    "GemmCall",
    "Profile",
    "ProfileRow",
    "api_trace",
    "device_time",
    "from_dlpack",
    "profile",
    "release_memory",
    "to_dlpack",
]

_MODULES = {
    "_api_trace": ("ApiTrace", "GemmArray", "GemmCall", "api_trace"),
    "_device_time": ("DeviceTime", "device_time"),
    "_dlpack": ("from_dlpack", "to_dlpack"),
    "_memory": ("release_memory",),
    "_profile": ("Profile", "ProfileRow", "profile"),
}


def __getattr__(name: str) -> Any:
    """Imports at first use, because JAX imports this package in every process, whether or not Ferrox is wanted."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"ferrox.{module}"), name)
    raise AttributeError(f"module 'ferrox' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
