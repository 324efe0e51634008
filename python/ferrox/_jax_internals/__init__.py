"""Every use of JAX's private modules.

JAX enables some features only for platforms that it knows by name. Each is switched on here by itself, so that a JAX
release which moves or changes a private name costs that feature alone. Nothing here affects what XLA's back ends
compile. Every private name is reached through `guards.private`, and `tests/test_jax_patches.py` breaks each in turn.
"""

import ctypes
import functools
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path

from ferrox._jax_internals import cudnn, exchange, inspection, lowering, names, patches, registrations, rules
from ferrox._jax_internals.exchange import array_from_capsule
from ferrox._jax_internals.guards import optional, private, required
from ferrox._jax_internals.hooks import abandon_other_processes, abandon_threads
from ferrox._jax_internals.pallas import mosaic
from ferrox._plugin import PLATFORM

__all__ = ["abandon_other_processes", "abandon_threads", "array_from_capsule", "register"]


def register(library: Path, options: Mapping[str, str | int]) -> None:
    """Registers the plugin as a platform, and switches its features on."""
    # JAX calls every plugin experimental that is not in this set, and `register_plugin` has no argument for it.
    with optional("Starting without JAX's warning about experimental platforms"):
        private("xla_bridge", "_nonexperimental_plugins").add(PLATFORM)
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        ctypes.CDLL(str(library)).ferrox_hide_streaming_profiler()
    # JAX tells plugins to call this. `jax.extend` can register a client, but cannot make one from a library.
    with required("Registering the platform"):
        factory = functools.partial(names.make_client, private("xla_bridge", "make_pjrt_c_api_client"), options)
        private("xla_bridge", "register_plugin")(PLATFORM, library_path=str(library), factory=factory)
    patches.install()
    rules.install()
    registrations.install()
    lowering.install()
    exchange.install()
    cudnn.install()
    mosaic.install()
    inspection.install()
