"""Binds the functions that the native library exports beside the PJRT API, for features that PJRT lacks."""

import ctypes
import functools
import json
from typing import Any

from ferrox import _libraries


@functools.cache
def library() -> ctypes.CDLL:
    """The library that JAX has loaded: opening it again gives the same one."""
    native = ctypes.CDLL(str(_libraries.plugin()))
    pointer = ctypes.c_void_p
    for name, arguments, result in [
        ("ferrox_last_listing", [], pointer),
        ("ferrox_source_costs", [ctypes.c_char_p, ctypes.c_size_t], pointer),
        ("ferrox_release_memory", [], pointer),
        ("ferrox_scope_open", [ctypes.c_uint32], pointer),
        ("ferrox_scope_close", [pointer], None),
        ("ferrox_scope_report", [pointer], pointer),
        ("ferrox_scope_free", [pointer], None),
        ("ferrox_text_free", [pointer], None),
    ]:
        function = getattr(native, name)
        function.argtypes, function.restype = arguments, result
    return native


def answer(text: int) -> Any:
    """Reads and frees the JSON that a function gave, and raises the error that it may hold."""
    try:
        value = json.loads(ctypes.string_at(text))
    finally:
        library().ferrox_text_free(text)
    if isinstance(value, dict) and "error" in value:
        raise RuntimeError(value["error"])
    return value
