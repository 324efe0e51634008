"""Letting go of JAX's threads and connections at a fork or an exit. Its public ways to shut them down wait for them."""

import ctypes
from typing import Any, NoReturn

from ferrox._jax_internals.guards import optional, private, replace
from ferrox._plugin import PLATFORM

_FORKING = "Forking"


def abandon_other_processes() -> None:
    """Leaks the parts of `jax.distributed`, since shutting them down, or dropping them, waits for every process."""
    for name in ("preemption_sync_manager", "client", "service"):
        with optional("Exiting without a lost process"):
            state = private("distributed", "global_state")
            _leak(getattr(state, name))
            setattr(state, name, None)


@optional(_FORKING)
def abandon_threads() -> None:
    """Keeps a forked child from waiting for JAX's threads, which it did not inherit."""
    # The public `backends()` would start them if they had not started.
    backends = private("xla_bridge", "_backends")
    if PLATFORM not in backends:
        return

    # These would crash as they joined their threads.
    for backend in backends.values():
        _leak(backend)
    with optional(_FORKING):
        _leak(private("interpreters.mlir", "global_thread_pool"))

    # These would hang before they reached Ferrox, whatever the platform.
    with optional(_FORKING):
        replace("interpreters.mlir", "lower_jaxpr_to_module", lambda _: _refuse)
    replace("compiler", "compile_or_get_cached", lambda _: _refuse)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "this process was forked after Ferrox had started, and cannot compile: "
        'fork before the first use, or use multiprocessing\'s "spawn" start method'
    )


def _leak(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
