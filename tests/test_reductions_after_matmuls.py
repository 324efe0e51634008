"""Reductions that a pipelined matmul's epilogue begins, as JAX writes them, on values that need not be finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytestmark = pytest.mark.kernels

# A matmul of bytes is pipelined from 2²¹ multiply-adds.
ROWS, K, COLUMNS = 136, 80, 200


def logits(x, w, mask):
    return jnp.matmul(x, w, preferred_element_type=jnp.int32) / 16 + mask


def arguments():
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, shape, np.int8) for shape in [(ROWS, K), (K, COLUMNS)])
    mask = np.zeros((ROWS, COLUMNS), np.float32)
    # One element, one piece of 64, the last piece, which is not full, and the whole row.
    spans = [slice(70, 71), slice(64, 128), slice(192, None), slice(None)]
    for row, value in enumerate([-np.inf, np.inf, np.nan, np.finfo(np.float32).min, 1e30]):
        for offset, span in enumerate(spans):
            mask[4 * row + offset, span] = value
    mask[30, :2] = -np.inf, np.inf
    mask[31, [3, 150]] = np.nan
    keeps = random.random(mask.shape) < 0.6
    keeps[40], keeps[41, :128], keeps[8] = False, False, np.arange(COLUMNS) != 70
    return x, w, mask, keeps, random.integers(0, 3, mask.shape).astype(np.float32)


def moderate(y):
    """Without the extreme rows, each of which would decide the total of every column."""
    return jnp.where(jnp.abs(y) < 99, y, 0)


def first_and_last_positive(y):
    places = lax.broadcasted_iota(jnp.int32, y.shape, 1)
    operands = jnp.where(y > 4, places, COLUMNS), jnp.where(y > 4, places, -1)
    return lax.reduce(operands, (COLUMNS, -1), lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), [1])


REDUCTIONS = {
    "log_sum_exp": lambda y, keeps, weights: jax.nn.logsumexp(y, 1),
    "log_sum_exp_where": lambda y, keeps, weights: jax.nn.logsumexp(y, 1, where=keeps),
    "log_sum_exp_weighted": lambda y, keeps, weights: jax.nn.logsumexp(y, 1, b=weights),
    "log_sum_exp_of_columns": lambda y, keeps, weights: jax.nn.logsumexp(moderate(y)[:, None], 0, keepdims=True),
    "log_sum_exp_of_all": lambda y, keeps, weights: jax.nn.logsumexp(moderate(y)),
    "unguarded_shift": lambda y, keeps, weights: jnp.exp(y - y.max(1, keepdims=True)).sum(1),
    "shift_by_the_mean": lambda y, keeps, weights: jnp.exp(y - jnp.clip(y, -8, 8).sum(1, keepdims=True) / 256).sum(1),
    "cross_entropy": lambda y, keeps, weights: jnp.take_along_axis(jax.nn.log_softmax(y), keeps.sum(1)[:, None], 1),
    "maxima_where": lambda y, keeps, weights: [moderate(y).max(axis, where=keeps, initial=-3.0) for axis in (0, 1)],
    "argmax_and_argmin": lambda y, keeps, weights: [y.argmax(1), moderate(y).argmin(0)],
    "any_and_all": lambda y, keeps, weights: [(y > 6).any(1), (moderate(y) < 6).all(0)],
    "two_results": lambda y, keeps, weights: first_and_last_positive(y),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_of_a_matmul_agrees_with_xla(name):
    def function(x, w, mask, keeps, weights):
        return REDUCTIONS[name](logits(x, w, mask), keeps, weights)

    actual = jax.jit(function)(*arguments())
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*arguments())
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-5, strict=True)
