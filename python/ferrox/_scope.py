"""The native library's measuring scopes."""

import ctypes
import enum
import functools
import json
import weakref
from typing import Any

from ferrox import _libraries


class Kind(enum.IntEnum):
    DEVICE_TIME = 0
    API_TRACE = 1
    PROFILE = 2


@functools.cache
def _native() -> ctypes.CDLL:
    """The library that JAX has loaded: opening it again gives the same one."""
    library = ctypes.CDLL(str(_libraries.plugin()))
    pointer = ctypes.c_void_p
    for name, argument, result in [
        ("ferrox_scope_open", ctypes.c_uint32, pointer),
        ("ferrox_scope_close", pointer, None),
        ("ferrox_scope_report", pointer, pointer),
        ("ferrox_scope_free", pointer, None),
        ("ferrox_text_free", pointer, None),
    ]:
        function = getattr(library, name)
        function.argtypes, function.restype = [argument], result
    return library


class Scope:
    """Measures what this thread executes between its creation and the end of its `with` block."""

    def __init__(self, kind: Kind) -> None:
        import jax  # Here, so that importing the package stays cheap.

        try:
            jax.devices("ferrox")
        except RuntimeError as error:
            raise RuntimeError(f"JAX is not running on Ferrox; set JAX_PLATFORMS=ferrox ({error})") from None
        self._handle = _native().ferrox_scope_open(kind)
        weakref.finalize(self, _native().ferrox_scope_free, self._handle)

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *exception: object) -> None:
        _native().ferrox_scope_close(self._handle)

    def report(self) -> Any:
        text = _native().ferrox_scope_report(self._handle)
        try:
            report = json.loads(ctypes.string_at(text))
        finally:
            _native().ferrox_text_free(text)
        if isinstance(report, dict) and "error" in report:
            raise RuntimeError(report["error"])
        return report
