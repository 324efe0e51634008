"""cuDNN's attention in fp8, with delayed scaling. The axes are named as in `attention`.

An array is stored times a scale, and read times the matching descale. Each pass also gives the greatest magnitudes
(amax) from which the caller chooses the next step's scales. cuDNN rounds the weights and their gradient to fp8 too.
Here they keep 16 bits, so their own scales are not needed.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ferrox._cudnn.attention import in_layout, masked, scores, weighted_sum

Results = tuple[Array, Array, Array]


def attend(
    *,
    query: Array,
    key: Array,
    value: Array,
    fp8_params: Mapping[str, Array],
    scale: float,
    use_causal_mask: bool,
    layout: int,
) -> Results:
    """The output, the amax of the weights and that of the output."""
    query, key, value = (in_layout(array, layout) for array in (query, key, value))
    output, greatest_weight, greatest_output = _attend(query, key, value, fp8_params, scale, use_causal_mask)
    return in_layout(output, layout), greatest_weight, greatest_output


def _scalar(parameters: Mapping[str, Array], name: str) -> Array:
    return jnp.asarray(parameters[name], np.float32).reshape(())


def _amax(array: Array) -> Array:
    return abs(array).max().reshape(1, 1, 1, 1)


def _quantised(array: Array, scale: Array, dtype: Any) -> Array:
    greatest = float(jnp.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return jnp.clip(array * scale, -greatest, greatest).astype(dtype)


def _logits(query: Array, key: Array, scale: Array, is_causal: bool) -> Array:
    logits = scores(query, key) * scale
    return masked(logits, jnp.tri(query.shape[1], key.shape[1], dtype=bool)) if is_causal else logits


def _widened(*arrays: Array) -> list[Array]:
    """bf16 holds every fp8 number."""
    return [array.astype(jnp.bfloat16) for array in arrays]


def _score_scale(parameters: Mapping[str, Array], scale: float) -> Array:
    return _scalar(parameters, "descale_q") * _scalar(parameters, "descale_k") * jnp.asarray(scale, np.float32)


def _forward(
    query: Array, key: Array, value: Array, parameters: Mapping[str, Array], scale: float, is_causal: bool
) -> tuple[Results, Any]:
    def unscaled(query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        logits = _logits(query, key, _score_scale(parameters, scale), is_causal)
        greatest_weights = jnp.exp(logits.max(-1) - jax.nn.logsumexp(logits, axis=-1))
        return weighted_sum(jax.nn.softmax(logits), value), greatest_weights

    sums, pull_back, greatest_weights = jax.vjp(unscaled, *_widened(query, key, value), has_aux=True)
    output = sums.astype(np.float32) * _scalar(parameters, "descale_v")
    stored = _quantised(output, _scalar(parameters, "scale_o"), query.dtype)
    return (stored, _amax(greatest_weights), _amax(output)), (pull_back, query, key, value, parameters)


def _greatest_score_gradient(arrays: list[Array], scale: Array, is_causal: bool) -> Array:
    """This needs the scores' gradient as an array, so it takes one row of the batch at a time."""

    def of_row(row: list[Array]) -> Array:
        query, key, value, cotangent = (array[None] for array in row)
        weights, products = jax.nn.softmax(_logits(query, key, scale, is_causal)), scores(cotangent, value)
        return _amax(weights * (products - (weights * products).sum(-1, keepdims=True)))

    return _amax(lax.map(of_row, arrays))


def _backward(scale: float, is_causal: bool, saved: Any, cotangents: Results) -> tuple[Any, ...]:
    pull_back, query, key, value, parameters = saved
    (cotangent,) = _widened(cotangents[0])
    descale = _scalar(parameters, "descale_dO") * _scalar(parameters, "descale_v")
    gradients, maxima = [], dict.fromkeys(parameters)
    for name, gradient in zip("QKV", pull_back(cotangent), strict=True):
        # It is taken with respect to the stored array, and the caller wants it for the array that that stands for.
        gradient = gradient.astype(np.float32) * (descale / _scalar(parameters, f"descale_{name.lower()}"))
        gradients.append(_quantised(gradient, _scalar(parameters, f"scale_d{name}"), query.dtype))
        maxima[f"amax_d{name}"] = _amax(gradient)
    arrays = [*_widened(query, key, value), cotangent]
    maxima["amax_dP"] = _greatest_score_gradient(arrays, _score_scale(parameters, scale), is_causal) * descale
    return *gradients, maxima


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    query: Array, key: Array, value: Array, parameters: Mapping[str, Array], scale: float, is_causal: bool
) -> Results:
    return _forward(query, key, value, parameters, scale, is_causal)[0]


_attend.defvjp(_forward, _backward)
