"""Measures the time that executions take on their devices."""

import contextlib
from collections.abc import Iterator

from ferrox._scope import Kind, Scope


class DeviceTime:
    """What `device_time` has measured. Reading it waits for the measured work that is still running."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def total(self) -> float:
        """The seconds on all devices."""
        return sum(self.totals.values())

    @property
    def totals(self) -> dict[str, float]:
        """The seconds on each type of device: `gpu` and `cpu`."""
        return dict(self._scope.report())

    def __repr__(self) -> str:
        return f"DeviceTime({self.totals})"


@contextlib.contextmanager
def device_time() -> Iterator[DeviceTime]:
    """Measures, on the device, every execution that this thread starts inside the block.

    Compilation, transfers and the time between executions do not count. Blocks may nest.
    """
    with Scope(Kind.DEVICE_TIME) as scope:
        yield DeviceTime(scope)
