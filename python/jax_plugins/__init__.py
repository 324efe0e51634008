"""The package in which JAX looks for plugins. Ferrox supplies this file only to run before any of them.

A handler that is registered with `jax.ffi` before JAX starts its back ends waits in a queue. JAX's CUDA plugin takes
that queue away even if it is not used, and plugins start in a random order. JAX imports this package while it is itself
being imported, so a reference that is taken here keeps the queue for Ferrox to read. Nothing else changes.
"""

import contextlib
import pkgutil
from typing import Any

# Other distributions add their plugins to this package, as to a namespace package.
__path__ = pkgutil.extend_path(__path__, __name__)

# By the name that jaxlib has for the queues of all platforms. `ferrox._jax_internals.registrations` reports a failure.
ferrox_cuda_queues: dict[str, list[Any]] = {}

with contextlib.suppress(Exception):
    from jaxlib import xla_client

    for _name in ("_custom_callback", "_custom_type_id"):
        ferrox_cuda_queues[_name] = getattr(xla_client, _name).setdefault("CUDA", [])
