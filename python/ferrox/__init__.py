"""Ferrox, a GPU compiler and runtime for JAX.

Set `JAX_PLATFORMS=ferrox` to use it; there is nothing to import. `FERROX_DEVICE=auto|cuda|cpu|sim` picks the device.
"""

from ferrox._api_trace import ApiTrace, GemmArray, GemmCall, api_trace
from ferrox._device_time import DeviceTime, device_time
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
    "profile",
]
