"""Fused attention is as close to the exact result as the written program, also at the ends of its types' ranges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_attention import BF16, F16, F32
from test_convolutions import compile_and_list_thunks

pytestmark = pytest.mark.kernels

IS_CPU = jax.devices()[0].device_kind == "cpu"
# Each device fuses from some number of scores on.
QUERIES, KEYS, FEATURES = (1408, 1536, 16) if IS_CPU else (288, 320, 16)
CAUSAL = np.tri(QUERIES, KEYS, dtype=bool)
LEAST = np.finfo(F32).min


def matrices(dtype=F32, scale=1):
    """Queries and keys of small whole numbers times `scale`, whose scores are exact; values; and a cotangent."""
    rng = np.random.default_rng(0)
    q, k = (rng.integers(-2, 3, (length, FEATURES)) * scale for length in (QUERIES, KEYS))
    v = rng.uniform(1, 2, (KEYS, FEATURES)) + np.linspace(0, 8, KEYS)[:, None]
    return [array.astype(dtype) for array in (q, k, v, rng.uniform(-1, 1, (QUERIES, FEATURES)))]


def attention(logits=lambda s: s / 4, weigh=lambda p: p):
    def attend(q, k, v, *terms):
        return weigh(jax.nn.softmax(logits((q @ k.T).astype(F32))), *terms).astype(v.dtype) @ v

    return attend


def with_gradient(attend, of):
    def run(q, k, v, cotangent, *terms):
        result, pullback = jax.vjp(lambda *matrices: attend(*matrices, *terms), q, k, v)
        return result, pullback(cotangent)[of]

    return run


def check(function, *arguments):
    compiled, thunks = compile_and_list_thunks(function, *arguments)
    assert ("repeat" if IS_CPU else "attention") in thunks
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*(argument.astype(F32) for argument in arguments))
    for ours, theirs in zip(jax.tree.leaves(compiled(*arguments)), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(np.asarray(ours, F32), theirs, rtol=0, atol=1e-2 * np.abs(theirs).max())


@pytest.mark.parametrize("fillers", [(0.7 * LEAST, LEAST), (LEAST, 0.7 * LEAST), (-1e9, LEAST), (LEAST, -np.inf)])
def test_the_greater_of_two_fillers_wins_a_masked_row(fillers):
    is_real = np.arange(QUERIES)[:, None] < 200
    logits = lambda s: jnp.where(CAUSAL, jnp.where(is_real, s / 4, fillers[0]), fillers[1])  # noqa: E731
    check(with_gradient(attention(logits), of=2), *matrices())


OUTWEIGHED = {
    "added": (lambda s: s + jnp.where(CAUSAL, 0, F32(-1e9)), 2**15),
    "added, mild": (lambda s: s + jnp.where(CAUSAL, 0, F32(-1e4)), 2**6),
    "added to falling logits": (lambda s: jnp.where(CAUSAL, 0, F32(-1e9)) - s, 2**15),
    "added, then a temperature": (lambda s: s * 512 * 512 + jnp.where(CAUSAL, 0, F32(-1e9)), 2**6),
    "added as an array": (lambda s: s + np.where(CAUSAL, 0, -1e9).astype(F32), 2**15),
    "selected": (lambda s: jnp.where(CAUSAL, s, -1e9), 2**15),
    "selected, huge": (lambda s: jnp.where(CAUSAL, s, -1e30), 2**50),
}


@pytest.mark.parametrize("mask", OUTWEIGHED)
def test_scores_that_outweigh_their_mask(mask):
    logits, scale = OUTWEIGHED[mask]
    q, k, v, cotangent = matrices(scale=scale)
    if mask.startswith("selected"):
        q, k = abs(q), -abs(k)
    # Only the second head's scores are large.
    heads = [np.stack([array / scale, array]) for array in (q, k)] + [np.stack([array] * 2) for array in (v, cotangent)]
    check(jax.vmap(with_gradient(attention(logits), of=2)), *heads)


@pytest.mark.parametrize("gain", [3e4, 1e-2])
def test_weights_that_an_array_scales_in_f16(gain):
    q, k, v, cotangent = matrices(F16)
    gains = np.full(KEYS, gain, F32)
    check(with_gradient(attention(weigh=jnp.multiply), of=2), q, k, v / 256, cotangent / 256, gains)


def test_small_weights_that_a_constant_brings_into_range():
    q, k, v, _ = matrices(F16)
    v[0] = 0
    bias = np.where(np.arange(KEYS) == 0, 0, -20).astype(F32)
    check(attention(lambda s: s / 64 + bias, lambda p: p * 3e4), q, k, v)


@pytest.mark.parametrize("of", [0, 1])
def test_a_gradient_of_the_scores_that_fits_f16_only_once_it_is_scaled(of):
    q, k, v, cotangent = matrices(F16, scale=2**-10)
    check(with_gradient(attention(lambda s: s * 2**15), of), q, k, (v - 5) / 256, cotangent / 256)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("size", [1e37, 1e-30])
def test_values_near_the_ends_of_their_range(dtype, size):
    q, k, v, _ = matrices()
    check(attention(lambda s: s / 64), q.astype(dtype), k.astype(dtype), (v * F32(size)).astype(dtype))
