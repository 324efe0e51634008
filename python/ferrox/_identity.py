"""Tells Ferrox's clients from XLA's, whose platform may have the same name."""

from typing import Any

import jax

from ferrox._plugin import PLATFORM


def is_ours(client: Any) -> bool:
    return client is not None and PLATFORM in client.platform_version


def stands_in_for(client: Any) -> str:
    """The platform of XLA's whose place one of Ferrox's clients takes."""
    return "cuda" if "cuda" in client.platform_version else "cpu"


def traces_for_ferrox(*_: Any, **__: Any) -> bool:
    """Whether the default device is Ferrox's."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    try:
        return is_ours((chosen if isinstance(chosen, jax.Device) else jax.devices(chosen)[0]).client)
    except RuntimeError:  # No back end has started, which JAX reports itself.
        return False
