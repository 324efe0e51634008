"""The names that the platform answers to.

It is registered as `ferrox`. On a GPU and on the simulator it is also JAX's `cuda` back end, and its devices say `gpu`.
On the CPU, and beside XLA's own `cuda`, XLA's back end keeps the name, and Ferrox's only compares equal to it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from ferrox._identity import stands_in_for
from ferrox._jax_internals.guards import optional, private
from ferrox._plugin import PLATFORM


def make_client(open_plugin: Callable[..., Any], options: Mapping[str, str | int]) -> Any:
    """JAX calls this as it starts its back ends, in the order of `jax_platforms`."""
    is_beside_xla = not {"cuda", "gpu"}.isdisjoint(jax.config.values["jax_platforms"].split(","))
    client = open_plugin(PLATFORM, {**options, "answers_as_cuda": int(not is_beside_xla)})
    if client.platform == "gpu":
        with optional('jax.devices("gpu")'):
            private("xla_bridge", "_backends")["cuda"] = client
    else:
        with optional("Passing libraries' tests of the platform's name"):
            name = _Name(("cpu",) if stands_in_for(client) == "cpu" else ("cuda", "gpu"))
            for kind in (type(client), jax.Device):
                _rename(kind, name)
    return client


class _Name(str):
    """The text `ferrox`, which is also equal to some of XLA's names.

    Libraries test `device.platform == "cpu"`, and some, such as MJX, refuse a platform that passes no such test. JAX
    looks its back ends up by hash, so `jax.devices(device.platform)` still gives Ferrox's devices and not XLA's.
    """

    _aliases: tuple[str, ...]

    def __new__(cls, aliases: tuple[str, ...]) -> "_Name":
        name = super().__new__(cls, PLATFORM)
        name._aliases = aliases
        return name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (PLATFORM, *self._aliases)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A pickle, such as a checkpoint's metadata, must open without Ferrox."""
        return str, (PLATFORM,)


def _rename(kind: Any, name: _Name) -> None:
    read = kind.platform.fget
    kind.platform = property(lambda owner: name if (reported := read(owner)) == PLATFORM else reported)
