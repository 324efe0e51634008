"""Returns the idle memory that Ferrox keeps for reuse to the system."""

from ferrox import _extensions


def release_memory() -> None:
    """Waits for the work that has been started, and gives the memory that no array holds back to the driver or system.

    It covers all of Ferrox's devices, and does nothing if JAX has not started any.
    """
    _extensions.answer(_extensions.library().ferrox_release_memory())
