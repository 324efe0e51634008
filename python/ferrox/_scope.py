"""Opens and closes the native library's scopes, each of which measures the executions within it."""

import enum
import weakref
from typing import Any

from ferrox import _extensions


class Kind(enum.IntEnum):
    DEVICE_TIME = 0
    API_TRACE = 1
    PROFILE = 2


class Scope:
    """Measures what this thread executes between its creation and the end of its `with` block."""

    def __init__(self, kind: Kind) -> None:
        import jax  # Here, so that importing the package stays cheap.

        try:
            jax.devices("ferrox")
        except RuntimeError as error:
            raise RuntimeError(f"JAX is not running on Ferrox; set JAX_PLATFORMS=ferrox ({error})") from None
        self._handle = _extensions.library().ferrox_scope_open(kind)
        weakref.finalize(self, _extensions.library().ferrox_scope_free, self._handle)

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *exception: object) -> None:
        _extensions.library().ferrox_scope_close(self._handle)

    def report(self) -> Any:
        return _extensions.answer(_extensions.library().ferrox_scope_report(self._handle))
