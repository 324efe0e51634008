"""Listening to `jax.ffi`'s registrations.

jaxlib gives each platform's to one back end, and queues them until that has started. Ferrox claims no platform, so
XLA's back ends still get all of theirs. It reads the queues, and sees each later registration on its way.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ferrox import _ffi
from ferrox._jax_internals.guards import optional, private

_FEATURE = "jax.ffi"


@optional(_FEATURE)
def install() -> None:
    client = private("ffi", "xla_client")
    for platform, (name, registration) in _queued(client, "_custom_type_id"):
        _replay(_ffi.register_type, name, registration, platform)
    for platform, (name, function, api_version, traits) in _queued(client, "_custom_callback"):
        _replay(_ffi.register_target, name, function, platform, api_version, traits)
    register_target, register_type = client.register_custom_call_target, client.register_custom_type

    @functools.wraps(register_target)
    def with_target(
        name: str, fn: Any, platform: str = "cpu", api_version: int = 0, traits: int = 0, *more: Any, **others: Any
    ) -> None:
        # XLA comes first, so that what it refuses replaces nothing.
        register_target(name, fn, platform, api_version, traits, *more, **others)
        _ffi.register_target(name, fn, platform, api_version, traits)

    @functools.wraps(register_type)
    def with_type(type_name: str, type_id: Any, platform: str = "cpu", *more: Any, **others: Any) -> None:
        # Ferrox comes first and chooses the id, since XLA's back ends would each count from one.
        _ffi.register_type(type_name, type_id, platform)
        register_type(type_name, type_id, platform, *more, **others)

    client.register_custom_call_target, client.register_custom_type = with_target, with_type


def _queued(client: Any, name: str) -> Iterator[tuple[str, Any]]:
    """JAX's CUDA plugin may have started first, and then its queue is only where `jax_plugins` has kept it."""
    kept = getattr(sys.modules.get("jax_plugins"), "ferrox_cuda_queues", {}).get(name, [])
    for platform, queue in ({"CUDA": kept} | getattr(client, name)).items():
        yield from ((platform, entry) for entry in queue)


def _replay(register: Callable[..., None], *arguments: Any) -> None:
    """Whoever made a bad registration has long returned, and it must not cost the others theirs."""
    try:
        register(*arguments)
    except (TypeError, ValueError) as error:
        logging.getLogger("ferrox").warning("A registration with jax.ffi is ignored: %s", error)
