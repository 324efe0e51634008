"""How `jax.nn.scaled_matmul` is lowered: each operand is dequantised by its block scales, in front of a plain dot."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# The significant bits of a bfloat16.
_BF16_DIGITS = 8


def _digits(array: Array) -> int:
    """How many bits the array's values add to a product. A power of two adds none."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return 8 * array.dtype.itemsize
    fraction: int = jnp.finfo(array.dtype).nmant  # type: ignore[no-untyped-call]
    return fraction + 1 if fraction else 0


def _dequantise(values: Array, scales: Array, dtype: Any) -> Array:
    """Each of the `[batch, rows, blocks]` scales belongs to an equal run of its row of `values`."""
    batch, rows, length = values.shape
    if scales.shape[:2] != (batch, rows) or (length and (not scales.shape[2] or length % scales.shape[2])):
        raise ValueError(f"scales of shape {scales.shape} do not divide an operand of shape {values.shape} into blocks")
    if not length:
        return values.astype(dtype)
    blocks = values.astype(dtype).reshape(*scales.shape, length // scales.shape[2])
    return (blocks * scales.astype(dtype)[..., None]).reshape(values.shape)


def scaled_matmul(
    lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array, *, preferred_element_type: Any
) -> Array:
    """`[batch, m, k]` by `[batch, n, k]`. bfloat16 holds every dequantised value of mxfp8 and of nvfp4 exactly."""
    pairs = [(lhs, lhs_scales), (rhs, rhs_scales)]
    fits = all(_digits(values) + _digits(scales) <= _BF16_DIGITS for values, scales in pairs)
    lhs, rhs = (_dequantise(values, scales, jnp.bfloat16 if fits else jnp.float32) for values, scales in pairs)
    product = lax.dot_general(lhs, rhs, (((2,), (2,)), ((0,), (0,))), preferred_element_type=jnp.float32)
    return product.astype(preferred_element_type)
