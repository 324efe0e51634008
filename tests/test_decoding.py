"""Matmuls of a few rows that stream their weights, and the sampling that follows them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, assert_identical, random

pytestmark = pytest.mark.kernels

BF16 = jnp.bfloat16
GROUP = 128


def integers(low, high, *shape, dtype):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def rms_norm(x):
    wide = x.astype("f4")
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def layer_norm(x):
    return jax.nn.standardize(x.astype("f4"), algorithm="stable").astype(x.dtype)


def dense(k, n):
    return lambda w: w, integers(-4, 5, k, n, dtype=BF16)


def transposed(k, n):
    return lambda w: w.T, integers(-4, 5, n, k, dtype=BF16)


def int8(k, n):
    return lambda w: w.astype(BF16), integers(-128, 128, k, n, dtype=np.int8)


def int4_in_words(k, n):
    def unpack(stored):
        words, zero, scale = stored
        nibbles = (words[:, None] >> jnp.arange(0, 32, 4)[:, None]) & 15
        return ((nibbles.reshape(-1, GROUP, n).astype(BF16) - zero[:, None]) * scale[:, None]).reshape(k, n)

    groups = k // GROUP, n
    words = integers(-(2**31), 2**31, k // 8, n, dtype=np.int32)
    return unpack, (words, integers(6, 10, *groups, dtype=BF16), integers(1, 3, *groups, dtype=BF16))


def int4_across_columns(k, n):
    def unpack(words):
        return ((words[..., None] >> np.arange(0, 32, 4, dtype="u4")) & 15).reshape(k, n).astype(BF16)

    return unpack, integers(0, 2**32, k, n // 8, dtype=np.uint32)


def int4_in_bytes(k, n):
    def unpack(pairs):
        return jnp.stack([pairs & 15, pairs >> 4], 1).reshape(k, n).astype(BF16) - 8

    return unpack, integers(0, 256, k // 2, n, dtype=np.uint8)


@pytest.mark.parametrize("weights", [dense, transposed, int8, int4_in_words, int4_across_columns, int4_in_bytes])
@pytest.mark.parametrize(("rows", "k", "n"), [(1, 4736, 72), (5, 2560, 136)])
def test_streamed_weights_give_exact_sums_of_small_integers(weights, rows, k, n):
    (unpack, stored), x = weights(k, n), integers(-3, 4, rows, k, dtype=BF16)
    actual = jax.jit(lambda x, stored: jnp.dot(x, unpack(stored), preferred_element_type="f4") + 1)(x, stored)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = x.astype("f4") @ np.asarray(unpack(jax.tree.map(jnp.asarray, stored)), "f4") + 1
    assert_identical(actual, expected)


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
@pytest.mark.parametrize(("rows", "width"), [(1, 384), (3, 200), (8, 256), (9, 256)])
def test_stacked_layers_with_norms(norm, rows, width):
    def layer(x, own):
        scale, up, down = own
        return x + jnp.tanh((norm(x) * scale) @ up) @ down, x[0, :4]

    layers, hidden = 3, 384
    up, down = (random(layers, *shape) / 20 for shape in [(width, hidden), (hidden, width)])
    arguments = jax.tree.map(lambda x: x.astype(BF16), (random(rows, width), (random(layers, width), up, down)))
    assert_agrees_with_xla(lambda x, stacks: lax.scan(layer, x, stacks), *arguments, tolerance=0.03)


def test_a_layer_of_weights_may_also_be_carried_or_updated():
    def layer(state, own):
        return ((state[0] @ own + state[1][0]) / 16, own), own.at[0].set(state[0][0])

    def layers(x, stack):
        return lax.scan(layer, (x, stack[0]), stack, reverse=True)

    assert_agrees_with_xla(layers, random(2, 256, dtype=BF16), random(3, 256, 256, dtype=BF16), tolerance=0.02)


@pytest.mark.parametrize(("rows", "length", "k"), [(4, 4095, 10), (4, 4096, 10), (1, 32_003, 20), (48, 9000, 300)])
def test_the_best_of_a_vocabulary_are_the_earliest_among_equals(rows, length, k):
    logits = np.round(random(rows, length) * 4) + np.float32(0)
    expected = np.argsort(-logits, kind="stable")[:, :k]
    values, indices = lax.top_k(logits, k)
    np.testing.assert_array_equal(indices, expected)
    assert_identical(values, np.take_along_axis(logits, expected, -1))
