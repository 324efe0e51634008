"""Replaces JAX's calls of cuDNN while they are traced, if the default device is Ferrox's.

A lowering rule would come too late: these calls ask jaxlib for cuDNN as they are traced, and their gradients would have
to compute the forward pass again.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ferrox._cudnn import attention, fp8_attention, lstm
from ferrox._identity import traces_for_ferrox
from ferrox._jax_internals.guards import diverted, optional, ordinary_promotion, replace, required

_ATTENTION = "cuDNN's attention"
_LSTM = "jax.experimental.rnn"

# JAX refuses some variants of attention below a version of cuDNN, which is at most 9.13.
_CUDNN_VERSION = 91500
# Parameters of JAX's that say nothing about the result.
_UNUSED = ("cudnn_version", "variadic_args")


def install() -> None:
    def instead(function: Callable[..., Any]) -> Callable[[Any], Any]:
        return diverted(_ATTENTION, traces_for_ferrox, functools.partial(_call_by_name, function))

    with optional(_ATTENTION):
        replace("cudnn.fused_attention_stablehlo", "_dot_product_attention", instead(attention.attend))
        replace("cudnn.fused_attention_stablehlo", "_dot_product_attention_fp8", instead(fp8_attention.attend))
        version = diverted(_ATTENTION, traces_for_ferrox, lambda _: _CUDNN_VERSION)
        replace("cudnn.fused_attention_stablehlo", "check_cudnn_version", version)

    # A program may hold `lstm` itself already, so that object is changed and not replaced.
    with optional(_LSTM):
        rnn: Any = lstm.rnn  # type: ignore[attr-defined]
        forward = diverted(_LSTM, traces_for_ferrox, _lstm_forward)(rnn.lstm_fwd)
        rnn.lstm.defvjp(forward, diverted(_LSTM, _has_our_residuals, _lstm_backward)(rnn.lstm_bwd))
        rnn.lstm_fwd = forward


def _named(feature: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    with required(feature):
        named = inspect.signature(original).bind(*args, **kwargs).arguments
    return {name: value for name, value in named.items() if name not in _UNUSED}


def _call_by_name(function: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A parameter that a release of JAX adds is an error, since leaving it out could give a wrong result."""
    named = _named(_ATTENTION, original, *args, **kwargs)
    with required(_ATTENTION):
        inspect.signature(function).bind(**named)
    settings = {name: named.pop(name) for name in list(named) if not _holds_arrays(named[name])}
    with ordinary_promotion():
        return _apply(function, tuple(settings.items()), named)


def _is_array(value: Any) -> bool:
    """A NumPy scalar is a setting, as a Python number is."""
    return isinstance(value, jax.Array | np.ndarray)


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, dict) or any(_is_array(leaf) for leaf in jax.tree.leaves(value))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _apply(function: Callable[..., Any], settings: tuple[tuple[str, Any], ...], arrays: dict[str, Any]) -> Any:
    """Outside `jit` each op would run by itself, and the scores would be stored."""
    return function(**dict(settings), **arrays)


def _lstm_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = _named(_LSTM, original, *args, **kwargs)
    with required(_LSTM):
        inspect.signature(lstm.lstm).bind(**named)
    arrays = [named.pop(name) for name in ("x", "h_0", "c_0", "w")]
    with ordinary_promotion():
        results, pull_back = jax.vjp(functools.partial(lstm.lstm, **named), *arrays)
    return results, {"ferrox": pull_back}


def _has_our_residuals(*args: Any) -> bool:
    return isinstance(args[-2], dict)


def _lstm_backward(_: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    residuals, cotangents = args[-2:]
    return *residuals["ferrox"](cotangents), None
