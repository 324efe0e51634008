"""Matmuls whose operands are quantised, scaled by blocks, or split into narrow parts, against NumPy."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu, int4
from support import assert_identical, random

# The data type, scale type and block size of each format.
BLOCK_FORMATS = {"mxfp8": (float8_e4m3fn, float8_e8m0fnu, 32), "nvfp4": (float4_e2m1fn, float8_e4m3fn, 16)}

needs_a_gpu = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") in ("cpu", "sim"), reason="too large for the host")


def whole(*shape, dtype):
    """Small whole numbers, whose products any accumulator sums exactly."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def powers_of_two(*shape, dtype=np.float32):
    return np.exp2(np.random.default_rng(shape).integers(-2, 3, shape)).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize(
    "dtypes", [(float8_e5m2, float8_e4m3fn), pytest.param((np.int8, int4), marks=needs_a_gpu)], ids=["fp8", "int8"]
)
def test_scales_follow_their_axes_through_views(dtypes):
    def dequantise(a, s, b, t):
        x = (a.astype(np.float32) * s[:, None, None]).reshape(2, 512, 1024)[:, :, 256:768]
        w = (b.astype(np.float32) / t[:, :, None]).transpose(2, 1, 0)[:, :, ::-1]
        return x, w

    arguments = whole(64, 16, 1024, dtype=dtypes[0]), powers_of_two(64)
    arguments += whole(1024, 2, 512, dtype=dtypes[1]), powers_of_two(1024, 2)
    actual = jax.jit(lambda *arguments: jnp.einsum("bmk,kbn->bmn", *dequantise(*arguments)))(*arguments)
    x, w = dequantise(*arguments)
    assert_identical(actual, x @ w.transpose(1, 0, 2))


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_widened_bytes_wrap_as_their_wide_type_does(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (48, 200), np.int8), rng.integers(0, 256, (200, 40), np.uint8)

    def product(a, b):
        return a.astype(dtype) @ b.astype(dtype)

    assert_identical(jax.jit(product)(a, b), product(a, b))


@needs_a_gpu
@pytest.mark.parametrize(
    ("algorithm", "bits"), [("BF16_BF16_F32_X3", 14), ("BF16_BF16_F32_X6", 17), ("TF32_TF32_F32_X3", 17)]
)
def test_algorithms_of_several_passes_keep_their_bits_and_their_infinities(algorithm, bits):
    x, w = random(4096, 4096), random(4096, 4096, seed=1)
    x[0, 0], x[1, 1], x[2, 2], w[4, 4] = np.inf, -np.inf, np.nan, np.inf
    # These have no low part, and the last makes a NaN of an infinity.
    w[0, :4] = 1, -2, 0.5, 0
    actual = np.asarray(jax.jit(lambda x, w: jnp.dot(x, w, precision=algorithm))(x, w))[:64]
    with np.errstate(all="ignore"):
        expected, sizes = wide(x[:64]) @ wide(w), abs(wide(x[:64])) @ abs(wide(w))
        is_finite = np.isfinite(expected.astype(np.float32))
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite].astype(np.float32))
    assert (abs(actual[is_finite] - expected[is_finite]) <= 2**-bits * sizes[is_finite]).all()


def block_scaled(mode, *shape):
    """Values, their scales, and the product of the two."""
    data_type, scale_type, block = BLOCK_FORMATS[mode]
    values, scales = whole(*shape, dtype=data_type), powers_of_two(*shape[:-1], shape[-1] // block, dtype=scale_type)
    return values, scales, wide(values) * np.repeat(wide(scales), block, -1)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("mode", BLOCK_FORMATS)
def test_scaled_matmul(mode, dtype):
    (a, s, x), (b, t, w) = block_scaled(mode, 3, 2, 24, 64), block_scaled(mode, 3, 2, 40, 64)
    expected = (x @ w.swapaxes(-1, -2)).astype(dtype)

    def product(*arguments):
        return jax.nn.scaled_matmul(*arguments, preferred_element_type=dtype)

    assert_identical(product(a[0], b[0], s[0], t[0]), expected[0])
    assert_identical(jax.jit(jax.vmap(product))(a, b, s, t), expected)


def test_scaled_matmul_keeps_scales_that_its_result_type_cannot_hold():
    ones, scale = np.ones((1, 4, 32), float8_e4m3fn), np.full((1, 4, 1), 2.0**40)
    s, t = scale.astype(float8_e8m0fnu), (1 / scale).astype(float8_e8m0fnu)
    assert_identical(jax.nn.scaled_matmul(ones, ones, s, t, np.float16), np.full((1, 4, 4), 32, np.float16))


def test_scaled_matmul_refuses_scales_that_make_no_whole_blocks():
    values, scales = np.ones((1, 4, 32), float8_e4m3fn), np.ones((1, 4, 3), float8_e8m0fnu)
    with pytest.raises(ValueError, match="do not divide"):
        jax.nn.scaled_matmul(values, values, scales, scales)


def test_scaled_dot():
    (a, s, x), (b, t, w) = block_scaled("mxfp8", 24, 64), block_scaled("mxfp8", 40, 64)
    actual = lax.scaled_dot(a, b.T, lhs_scale=s, rhs_scale=t.T, preferred_element_type=np.float32)
    assert_identical(actual, (x @ w.T).astype(np.float32))


@pytest.mark.parametrize("mode", BLOCK_FORMATS)
def test_scaled_dot_general_and_its_gradients(mode):
    # Both formats hold these exactly, since the greatest in each block is the greatest of float4.
    rng = np.random.default_rng(0)
    x, w, g = (rng.choice(np.float32([-6, -3, 0, 1, 6]), (1, 64, 64)) for _ in range(3))
    x[..., ::16] = w[..., ::16] = 6
    configs = [jax.nn.get_scaled_dot_general_config(mode, jnp.ones(1) if mode == "nvfp4" else None)] * 3

    def product(x, w):
        return jax.nn.scaled_dot_general(x, w, (((2,), (2,)), ((0,), (0,))), configs=configs)

    y, pullback = jax.vjp(jax.jit(product), x, w)
    for actual, expected in zip([y, *pullback(g)], [x @ w.mT, g @ w, g.mT @ x], strict=True):
        assert_identical(actual, expected)
