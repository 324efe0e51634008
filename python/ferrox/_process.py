"""Keeps Ferrox's threads safe from what a Python process does: changing its environment, forking and exiting."""

import atexit
import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from ferrox import _jax_internals


def protect(plugin: Path) -> None:
    library = ctypes.CDLL(str(plugin))

    # A change to the environment must wait for the threads that may be reading it. `PyDLL` keeps Python's lock.
    names = ["PySys_AddAuditHook", "PyEval_SaveThread", "PyEval_RestoreThread"]
    functions = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in names]
    ctypes.PyDLL(str(plugin)).ferrox_guard_environment((ctypes.c_void_p * len(names))(*functions))

    os.register_at_fork(after_in_child=_jax_internals.abandon_threads)

    # Other exit handlers may still use JAX. Python drops a handler's arguments once all of them have run, just before
    # it shuts other threads out.
    atexit.register(id, _WhenDropped(_in_this_process(library.ferrox_stop_callbacks)))

    # Handlers run last first, so this precedes JAX's, which would wait for the lost process and then abort.
    library.ferrox_has_lost_a_process.restype = ctypes.c_bool
    atexit.register(lambda: _jax_internals.abandon_other_processes() if library.ferrox_has_lost_a_process() else None)


class _WhenDropped:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def _in_this_process(wait: Callable[[], object]) -> Callable[[], None]:
    """A forked child has none of the threads to wait for."""
    owner = os.getpid()

    def guarded() -> None:
        if os.getpid() == owner:
            wait()

    return guarded
