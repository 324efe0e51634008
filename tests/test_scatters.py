"""Scatters whose updates collide, with results that do not depend on rounding."""

import jax
import numpy as np
import pytest
from support import assert_identical, random

pytestmark = pytest.mark.kernels

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def any_bits(dtype, *shape):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.int8])
@pytest.mark.parametrize("name", UFUNCS)
@pytest.mark.parametrize(("target", "count"), [((7,), 3000), ((900, 3), 1000)], ids=str)
def test_integers_of_any_size_and_sign(target, count, name, dtype):
    x, updates = any_bits(dtype, *target), any_bits(dtype, count, *target[1:])
    indices = np.random.default_rng(0).integers(0, target[0] + 2, count, np.int32)
    expected, inside = x.copy(), indices < target[0]
    UFUNCS[name].at(expected, indices[inside], updates[inside])
    with jax.enable_x64():
        actual = jax.jit(lambda x, i, u: getattr(x.at[i], name)(u, mode="drop"))(x, indices, updates)
    assert_identical(actual, expected)


@pytest.mark.parametrize(
    ("target", "window"),
    [((700,), ()), ((700, 3), ()), ((5000, 5), ()), ((100_000,), ()), ((700, 3), (slice(2),))],
    ids=str,
)
def test_the_last_update_of_a_row_wins(target, window):
    rng = np.random.default_rng(0)
    indices = np.where(rng.random(1000) < 0.4, 5, rng.integers(0, 800, 1000)).astype(np.int32)
    x = random(*target)
    expected, updates = x.copy(), random(1000, *x[(0, *window)].shape)
    for index, update in zip(indices, updates, strict=True):
        if index < len(x):
            expected[(index, *window)] = update
    assert_identical(jax.jit(lambda x, i, u: x.at[(i, *window)].set(u, mode="drop"))(x, indices, updates), expected)


@pytest.mark.parametrize("are_constant", [False, True])
def test_a_few_updates_of_a_long_constant_need_no_table_as_long(are_constant):
    indices = np.arange(1000, dtype=np.int32) * 7
    marked = jax.jit(lambda i: jax.numpy.zeros(10**7, bool).at[indices if are_constant else i].set(True))
    memory = marked.lower(indices).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.generated_code_size_in_bytes < 10**6


def test_each_of_a_few_updates_rounds_to_its_type():
    added = jax.jit(lambda x, u: x.at[np.array([1, 1])].add(u))(np.float16([0, 2048]), np.float16([1, 1]))
    assert_identical(added, np.float16([0, 2048]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize(("size", "count"), [(300, 2000), (50, 2**20 + 5)])
def test_extrema_of_floats_keep_nans_infinities_and_untouched_zeros(size, count, name, dtype):
    x, updates = random(size, dtype=dtype), random(count, dtype=dtype)
    indices = np.random.default_rng(0).integers(2, size + 2, count, np.int32)
    x[:3], updates[[5, 700, 900, -1]] = [-0.0, np.nan, np.nan], [np.inf, -np.inf, np.nan, -np.nan]
    expected, inside = x.copy(), indices < size
    with np.errstate(invalid="ignore"):
        UFUNCS[name].at(expected, indices[inside], updates[inside])
    with jax.enable_x64():
        actual = jax.jit(lambda x, i, u: getattr(x.at[i], name)(u, mode="drop"))(x, indices, updates)
    np.testing.assert_array_equal(actual, expected)
    assert np.signbit(np.asarray(actual)[0])


@pytest.mark.parametrize("count", [2000, 300_000])
def test_each_sum_is_accurate_whatever_the_size_of_the_others(count):
    """Each element's updates have one order of magnitude, from the subnormals up."""
    scales = np.float32(2.0 ** np.arange(-140, 110))
    indices = np.random.default_rng(0).integers(0, len(scales), count, np.int32)
    updates = (1 + np.abs(random(count))) * scales[indices] * (-1) ** indices
    expected = np.bincount(indices, updates.astype(np.float64), len(scales))
    actual = jax.jit(lambda u, i: jax.ops.segment_sum(u, i, len(scales)))(updates.astype(np.float32), indices)
    normal = slice(20, None)  # The CPU flushes subnormals, as XLA's does.
    np.testing.assert_allclose(actual[normal], expected[normal], rtol=2e-5)


def test_sums_keep_nans_infinities_and_untouched_zeros():
    special = {1: [np.inf, 3], 2: [-np.inf, -np.inf], 3: [np.inf, -np.inf], 4: [1, np.nan], 5: [3e38, 3e38], 6: [2, -2]}
    indices = np.int32([*np.repeat(list(special), 2), *[7] * 100])
    updates = np.float32([*np.ravel(list(special.values())), *[0.5] * 100])
    actual = jax.jit(lambda x, i, u: x.at[i].add(u))(np.full(8, -0.0, np.float32), indices, updates)
    np.testing.assert_array_equal(actual, [0, np.inf, -np.inf, np.nan, np.nan, np.inf, 0, 50])
    assert np.signbit(np.asarray(actual)[0])
