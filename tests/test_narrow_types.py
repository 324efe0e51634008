"""Conversions and arithmetic of the types narrower than f32, at every value, against NumPy.

On a GPU these use packed instructions, which the simulator does not run: it runs the kernel before that choice is made.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16, finfo, float8_e4m3fn, float8_e5m2, iinfo, int4, uint4

HALVES = [bfloat16, np.float16]
FLOAT8S = [float8_e4m3fn, float8_e5m2]
SIDE = 512
# Only in a large array does a GPU give each thread several neighbours to pack.
COPIES = 0 if os.environ.get("FERROX_DEVICE") in ("cpu", "sim") else 64

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every(dtype, seed=None):
    """A square that holds every value. With a seed, they are shuffled."""
    if dtype == np.float32:
        # All ties of the 8-bit floats are bfloat16s. Half of these are one, and the others lie just beside one.
        offsets = np.random.default_rng(0).choice([0, 0, 1, 2**32 - 1], (SIDE, SIDE)).astype(np.uint32)
        return (every(bfloat16, seed).astype(np.float32).view(np.uint32) + offsets).view(np.float32)
    if jnp.issubdtype(dtype, jnp.integer):
        values = np.arange(iinfo(dtype).min, iinfo(dtype).max + 1).astype(dtype)
    else:
        size = np.dtype(dtype).itemsize
        values = np.arange(256**size).astype(f"u{size}").view(dtype)
    values = np.resize(values, SIDE * SIDE)
    return (values if seed is None else np.random.default_rng(seed).permutation(values)).reshape(SIDE, SIDE)


def run(function, *arguments):
    """On a GPU, the last of many copies must also agree with the function applied once."""
    results = jax.tree.map(np.asarray, jax.jit(function)(*arguments))
    if COPIES:
        copies = jax.jit(jax.vmap(function))(*(jnp.broadcast_to(x, (COPIES, *x.shape)) for x in arguments))
        jax.tree.map(lambda many, one: assert_same_numbers(np.asarray(many)[-1], one), copies, results)
    return results


def assert_same_numbers(actual, expected):
    """The same bits, except that any NaN may stand for another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (np.where(np.isnan(x), np.nan, x.astype(np.float32)) for x in (actual, expected))
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("to", FLOAT8S)
@pytest.mark.parametrize("source", [*HALVES, np.float32])
def test_encoding_8_bit_floats(source, to):
    x = every(source, seed=1)
    expected = x.astype(np.float32).astype(to)
    assert_same_numbers(run(lambda x: x.astype(to), x), expected)
    assert_same_numbers(run(lambda x: x.astype(to).T, x), expected.T)


@pytest.mark.parametrize("to", FLOAT8S)
@pytest.mark.parametrize("source", [*HALVES, np.float32])
@pytest.mark.parametrize("share", [1, 0.5, 1.125])
def test_quantising_with_a_clip(source, to, share):
    x, scale, bound = every(source, seed=1), source(0.25), source(share * float(finfo(to).max))
    expected = np.clip((x / scale).astype(np.float32), -np.float32(bound), np.float32(bound)).astype(to)
    assert_same_numbers(run(lambda x, scale: jnp.clip(x / scale, -bound, bound).astype(to), x, scale), expected)


@pytest.mark.parametrize("to", [*HALVES, np.float32])
@pytest.mark.parametrize("source", [*FLOAT8S, np.int8, np.uint8, int4, uint4])
def test_dequantising(source, to):
    w, scale = every(source, seed=1), np.linspace(-3, 3, SIDE).astype(to)
    wide = w.astype(np.float32).astype(to)
    assert_same_numbers(run(lambda w: w.astype(to), w), wide)
    assert_same_numbers(run(lambda w, scale: w.T.astype(to) * scale, w, scale), wide.T * scale)


@pytest.mark.parametrize("to", HALVES)
@pytest.mark.parametrize("mask", [15, 127, 255, 511])
def test_dequantising_fields_of_packed_words(to, mask):
    def unpack(packed, zero):
        return ((packed[:, :, None] >> np.arange(0, 32, 4, dtype=np.int32)) & mask).astype(to) - zero

    packed = np.random.default_rng(0).integers(-(2**31), 2**31, (SIDE, SIDE // 8), np.int32)
    assert_same_numbers(run(unpack, packed, to(8)), unpack(packed, to(8)))


def rounded(operation):
    """NumPy's `operation` in f64, rounded to the type of its operands."""
    return lambda *operands: operation(*(x.astype(np.float64) for x in operands)).astype(operands[0].dtype)


def greatest(x, y):
    """NumPy's maximum does not order the zeros."""
    return np.where((x == 0) & (y == 0), x + y, np.maximum(x, y))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lax.add, np.add),
        (lax.sub, np.subtract),
        (lax.mul, np.multiply),
        (lax.max, greatest),
        (lax.min, lambda x, y: -greatest(-x, -y)),
        (lambda x, y: -x * abs(y), lambda x, y: -x * abs(y)),
    ],
)
def test_arithmetic(dtype, ours, theirs):
    x, y = every(dtype), every(dtype, seed=1)
    y[:16], y[16:32], y[32:48] = -x[:16], x[16:32], -x[32:48]
    assert_same_numbers(run(ours, x, y), rounded(theirs)(x, y))
    assert_same_numbers(run(lambda x, y: ours(x, y.T), x, y), rounded(theirs)(x, y.T))
    assert_same_numbers(run(lambda x, y: ours(x, jnp.full_like(x, y)), x, dtype(0.3)), rounded(theirs)(x, dtype(0.3)))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_chain_rounds_at_every_step(dtype):
    def chain(x, y, z):
        first = (x * x * dtype(0.3) + y) * z.astype(dtype)
        second = (first.astype(np.float32) * z).astype(dtype) - first
        return second * x - dtype(1), -first, second.astype(np.float32)

    x, y, z = every(dtype), every(dtype, seed=1), np.random.default_rng(2).standard_normal((SIDE, SIDE), np.float32)
    for actual, expected in zip(run(chain, x, y, z), chain(x, y, z), strict=True):
        assert_same_numbers(actual, expected)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(jnp.tanh, np.tanh), (jnp.exp, np.exp), (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)))]
)
def test_bf16_functions_are_good_to_14_bits_before_they_are_rounded(ours, theirs):
    x = every(bfloat16)
    actual, exact = run(ours, x).astype(np.float64), theirs(x.astype(np.float64))
    low, high = np.sort([(exact * (1 + error)).astype(bfloat16).astype(np.float64) for error in (-(2**-14), 2**-14)], 0)
    is_good = np.where(np.isnan(exact), np.isnan(actual), (low <= actual) & (actual <= high))
    assert is_good.all(), x[~is_good]
