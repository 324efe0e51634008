"""A softmax or log-sum-exp that is too long for one kernel, whose pieces are each shifted by their own maximum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import random

pytestmark = pytest.mark.kernels

# A shape and the axes to reduce: columns, with and without a ragged last piece, several matrices, rows, and everything.
CASES = [((4096, 64), 0), ((4099, 70), 0), ((2, 6001, 24), 1), ((3, 70_001), 1), ((300, 301), (0, 1))]
FUNCTIONS = {"logsumexp": scipy.special.logsumexp, "softmax": scipy.special.softmax}


def assert_agrees_with_scipy(name, x, axis):
    actual = jax.jit(lambda x: getattr(jax.nn, name)(x, axis))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, FUNCTIONS[name](x.astype(np.float64), axis), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
def test_logits_far_from_zero(name, shape, axis):
    assert_agrees_with_scipy(name, 5 * random(*shape) + 300, axis)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_masked_and_infinite_logits(name):
    x = random(4099, 70)
    x[:4000, 0], x[:, 1], x[5, 2], x[4098, 3] = -np.inf, -np.inf, np.inf, np.nan
    x[100:, 4], x[:, 5], x[77, 6] = np.finfo(np.float32).min, np.finfo(np.float32).min, 3e38
    if name == "softmax":
        # SciPy's result for an infinite logit differs between its releases.
        x[5, 2] = 0
    assert_agrees_with_scipy(name, x, 0)


def test_the_maximum_may_be_used_too():
    def statistics(x):
        return x.max(0), jnp.exp(x - x.max(0)).sum(0), jnp.exp(x - x[0]).sum(0)

    x = random(4099, 70)
    for actual, expected in zip(jax.jit(statistics)(x), (x.max(0), x - x.max(0), x - x[0]), strict=True):
        expected = expected if expected.ndim == 1 else np.exp(expected.astype(np.float64)).sum(0)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_maximum_of_other_elements_than_the_sum_has():
    x = random(50_000, 4)
    actual = jax.jit(lambda x: (x.max(0), jnp.exp(x - x.max(0).max()).ravel().sum()))(x)
    np.testing.assert_array_equal(actual[0], x.max(0))
    np.testing.assert_allclose(actual[1], np.exp(x.astype(np.float64) - x.max()).sum(), rtol=1e-5)
