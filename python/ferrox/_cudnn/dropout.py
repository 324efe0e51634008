"""Dropout for the calls that take no key, because cuDNN keeps a generator's state between them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_SAMPLES = 32
# The shifts and multipliers of MurmurHash3's finaliser, after which each bit depends on every bit of the input.
_MIXING = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))


def _random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """Mixes a random word for each row with one for each column, which is cheap enough for an attention kernel."""
    row_key, column_key = jax.random.split(key)
    bits = jax.random.bits(row_key, (*shape[:-1], 1), np.uint32) ^ jax.random.bits(column_key, shape[-1:], np.uint32)
    for shift, multiplier in _MIXING:
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits


def dropout(values: Array, rate: float, seed: int, source: Array) -> Array:
    """Zeroes a share of `values`, and scales the rest up.

    A Ferrox program has no hidden state, so the mask varies with the data instead: its key holds the signs of a few
    elements of `source`. Signs stay the same if a checkpoint computes `source` again and rounds it differently.
    """
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be at least 0 and less than 1, not {rate}")
    if rate == 0:
        return values
    places = np.random.default_rng(0).integers(0, source.shape, (_SAMPLES, source.ndim), np.int32)
    signs = (source[tuple(places.T)] > 0).astype(np.uint32) << np.arange(_SAMPLES, dtype=np.uint32)
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), signs.sum(dtype=np.uint32))
    is_kept = _random_bits(key, values.shape) >= np.uint32(rate * 2**32)
    return jnp.where(is_kept, values / (1 - rate), 0)
