"""Profiles a function, to show which kernels and library calls its time goes to."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ferrox._scope import Kind, Scope

# The first run pays for cold caches and for loading, and any one may be interrupted.
_RUNS = 3


@dataclasses.dataclass(frozen=True)
class ProfileRow:
    """A kernel, copy or library call. Times are in seconds, and all but `calls` and `total` describe one call."""

    id: int
    kind: str
    name: str
    calls: int
    total: float
    mean: float
    predicted: float | None
    bytes: float
    flops: float | None
    bandwidth: float | None
    bandwidth_share: float | None
    blocks: int | None
    threads: int | None
    source: str | None
    scope: str | None


class Profile:
    """One execution, step by step. Printing it shows the slowest steps."""

    def __init__(self, report: dict[str, Any]) -> None:
        self._report = report
        self.total: float = report["total"]
        self.rows = [ProfileRow(**row) for row in report["rows"]]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON trace that opens in Perfetto."""
        Path(path).write_text(self._report["trace"], encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page, with the timeline, memory over time and every row."""
        Path(path).write_text(self._report["page"], encoding="utf-8")

    def __repr__(self) -> str:
        return str(self._report["table"]).rstrip()


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `function(*args, **kwargs)` three times, and gives the time of each step of the fastest run.

    The function is compiled with `jax.jit`, unless it is already. Donated arguments survive.
    """
    import jax

    if not (isinstance(function, jax.stages.Compiled) or hasattr(function, "lower")):
        function = jax.jit(function)

    def copy(leaf: Any) -> Any:
        return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf

    def run() -> Profile:
        positional, named = jax.tree.map(copy, (args, kwargs))
        with Scope(Kind.PROFILE) as scope:
            jax.block_until_ready(function(*positional, **named))  # type: ignore[no-untyped-call]
        return Profile(scope.report())

    return min((run() for _ in range(_RUNS)), key=lambda profile: profile.total)
