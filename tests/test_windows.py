"""Pooling, moving sums and depthwise filters, with their gradients, against JAX's own CPU back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels


def with_gradients(function):
    def both(*operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, pull_back(jnp.cos(result))

    return both


@pytest.mark.parametrize(
    ("shape", "kernel", "layout", "options"),
    [
        ((8, 14, 14, 64), (7, 7, 1, 64), "NHWC HWIO", {}),
        ((7, 13, 19, 48), (3, 5, 1, 48), "NHWC HWIO", {}),
        ((8, 37, 30, 36), (3, 3, 1, 36), "NHWC HWIO", {"window_strides": (2, 2)}),
        ((8, 17, 18, 32), (3, 3, 1, 32), "NHWC HWIO", {"rhs_dilation": (2, 3)}),
        ((2, 9, 67, 70), (9, 1, 5, 5), "NCHW OIHW", {}),
        ((1, 1, 90001), (1, 1, 31), "NCW OIW", {}),
    ],
)
def test_a_thread_slides_a_depthwise_filter(shape, kernel, layout, options):
    image, taps = layout.split()
    options = {"window_strides": (1,) * (len(shape) - 2), "dimension_numbers": (image, taps, image)} | options

    def layer(x, w):
        return jnp.tanh(
            lax.conv_general_dilated(x, w, padding="SAME", feature_group_count=shape[image.index("C")], **options)
        )

    assert_agrees_with_xla(with_gradients(layer), random(*shape), 0.2 * random(*kernel, seed=1), tolerance=1e-4)


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((8, 37, 41, 32), (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        ((2, 9, 9, 3), (1, 9, 9, 1), (1, 9, 9, 1), "VALID"),
        ((2, 9, 11, 3), (1, 8, 9, 1), (1, 1, 1, 1), "VALID"),
        ((2, 30, 31, 3), (1, 7, 8, 1), (1, 5, 8, 1), "SAME"),
        ((3, 900), (1, 23), (1, 1), "VALID"),
        ((3, 900), (1, 24), (1, 1), "SAME"),
        ((3, 900), (1, 203), (1, 1), "SAME"),
        ((3, 900), (2, 301), (1, 3), "VALID"),
        ((60, 70), (25, 30), (1, 1), ((24, 0), (3, 40))),
    ],
)
@pytest.mark.parametrize(("start", "combine"), [(0.0, lax.add), (-np.inf, lax.max)], ids=["sum", "max"])
def test_pooling(shape, window, strides, padding, start, combine):
    def pool(x):
        return jnp.maximum(lax.reduce_window(x, start, combine, window, strides, padding), -50)

    assert_agrees_with_xla(with_gradients(pool), random(*shape), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_wide_windows_that_are_dilated_over_a_dilated_array(dtype):
    def pool(x):
        return [
            lax.reduce_window(x, dtype(0), lax.add, (50,), (2,), ((7, -3),), base, taps)
            for base, taps in [((9,), (1,)), ((2,), (3,))]
        ]

    assert_agrees_with_xla(pool, (9 * random(300)).astype(dtype))


def test_a_moving_sum_forgets_what_has_left_its_window():
    x = np.ones(2000, np.float32)
    x[[100, 1000]] = 1e20, np.inf
    sums = np.asarray(lax.reduce_window(x, 0.0, lax.add, (300,), (1,), "VALID"))
    np.testing.assert_array_equal(sums[101:701], 300)
    np.testing.assert_array_equal(np.isinf(sums), (np.arange(1701) > 700) & (np.arange(1701) <= 1000))
