"""Reaching JAX's private names, and confining a failure to the feature that needed them."""

import contextlib
import functools
import importlib
import importlib.metadata
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax

# The releases that `.ci/run` pins. It also tries the newest of the day, which a built package cannot know.
PINNED_JAX_VERSIONS = ("0.10.2", "0.11.2")

_reported: set[str] = set()


class IncompatibleJaxError(RuntimeError):
    """A part of JAX is not as Ferrox expects."""


def explain(feature: str, error: Exception) -> str:
    return (
        f"{feature} does not work with ferrox {importlib.metadata.version('ferrox')} and jax {jax.__version__} "
        f"({error!r}). Upgrade ferrox, or use a jax that it was tested with: {' or '.join(PINNED_JAX_VERSIONS)}."
    )


@contextlib.contextmanager
def required(feature: str, *own_errors: type[Exception]) -> Iterator[None]:
    """Turns a failure into an error that says what to do. Those of `own_errors` are the program's, and pass."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (IncompatibleJaxError, *own_errors)):
            raise
        raise IncompatibleJaxError(explain(feature, error)) from error


@contextlib.contextmanager
def optional(feature: str) -> Iterator[None]:
    """Skips the rest of the block after a failure, and warns of the feature's first."""
    try:
        yield
    except Exception as error:
        if feature not in _reported:
            _reported.add(feature)
            # Under `-W error`, `warnings.warn` would raise, and so stop programs that do not need the feature.
            logging.getLogger("ferrox").warning(explain(feature, error))


@contextlib.contextmanager
def ordinary_promotion() -> Iterator[None]:
    """A program may forbid implicit promotion in its own code, which must not reach what Ferrox traces."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def private(module: str, name: str) -> Any:
    return getattr(_module(module), name)


def replace(module: str, name: str, make: Callable[[Any], Any]) -> Any:
    """Replaces a private name, which must exist, with what `make` makes of its value. Gives the replacement."""
    replacement = make(private(module, name))
    setattr(_module(module), name, replacement)
    return replacement


def diverted(feature: str, is_ours: Callable[..., bool], handle: Callable[..., Any]) -> Callable[[Any], Any]:
    """Wraps a function so that the calls which `is_ours` accepts go to `handle`, with the function put first.

    Other calls reach the function untouched, and so do those that `is_ours` cannot read.
    """

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            divert = False
            with optional(feature):
                divert = is_ours(*args, **kwargs)
            return handle(original, *args, **kwargs) if divert else original(*args, **kwargs)

        return wrapper

    return wrap


class Disguised:
    """An object of JAX's with some attributes replaced. All others are its own, whichever a release of JAX reads."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
