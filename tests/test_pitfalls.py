"""Programs on which array compilers are known to go wrong or slow. NumPy gives each answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_identical

# The simulator checks every access, so it gets shorter arrays.
SCALE = 16 if jax.devices()[0].device_kind == "sim" else 1


def test_an_update_that_overlaps_its_source_reads_old_values():
    def push(history):
        aged = history * 3
        return aged.at[2:].set(aged[:-2])[None]

    history = np.arange(120, dtype=np.int32).reshape(12, 10)
    assert_identical(jax.jit(push)(history), 3 * np.concatenate([history[:2], history[:-2]])[None])


@pytest.mark.parametrize("unique", [False, True])
def test_an_array_may_be_scattered_into_itself(unique):
    def shuffle(x, order):
        return [array.at[order].set(array, unique_indices=unique) for array in (x, jnp.arange(20), order)]

    x, order = np.arange(60, dtype=np.float32).reshape(20, 3), np.arange(20, dtype=np.int32) * 7 % 20
    inverse = np.argsort(order).astype(np.int32)
    results = jax.jit(shuffle, donate_argnums=0)(jnp.array(x), order)
    for actual, expected in zip(results, [x[inverse], inverse, order[inverse]], strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("slot", [np.uint8(150), np.int16(20_000)])
def test_an_index_counts_though_the_length_overflows_its_type(slot):
    counts, axes = np.zeros(2**16 + 40, np.int32), lax.ScatterDimensionNumbers((), (0,), (0,))
    bumped = jax.jit(lambda *xs: lax.scatter_add(*xs, axes))(counts, slot.reshape(1, 1), np.int32([7]))
    assert_identical(bumped, np.int32(7) * (np.arange(counts.size) == slot))


@pytest.mark.parametrize(("rest", "maximum"), [(-0.0, -0.0), (-2.5, -0.0), (1.0, np.nan), (-np.inf, -np.inf)])
def test_a_long_maximum_keeps_special_values(rest, maximum):
    signal = np.full(40_001, rest, np.float32)
    signal[31_000] = maximum
    assert repr(float(jax.jit(jnp.max)(signal))) == repr(maximum)


def test_donated_arrays_may_be_returned_after_results_that_could_reuse_them():
    carried, reading = [np.full(5, value, np.float32) for value in (11, 22, 33, 44)], np.arange(5, dtype=np.float32)
    step = jax.jit(lambda carried, reading: ([reading * 2] * 4, carried), donate_argnums=0)
    jax.tree.map(assert_identical, step(jax.device_put(carried), reading), ([reading * 2] * 4, carried))


def test_a_half_precision_mean_accumulates_widely_and_keeps_subnormals():
    samples = np.random.default_rng(0).uniform(0.5, 1.5, (300_000 // SCALE, 3)) * [3e-5, 0.01, 900]
    samples = samples.astype(np.float16)
    means = jax.jit(lambda x: x.mean(0))(samples)
    np.testing.assert_allclose(np.float64(means), samples.mean(0, np.float64), rtol=4e-3)


def test_arrays_may_be_empty_anywhere():
    def summarise(batch, weights):
        scanned = lax.scan(lambda total, row: (total + row, total), weights, batch)
        nothing, joined = jnp.full((2, 0, 5), 9, jnp.uint8), jnp.concatenate([batch, weights[None]])
        return nothing, batch.T @ batch + 1, batch.prod(0), joined, jnp.sort(batch, axis=0), *scanned

    batch, weights, ones = np.zeros((0, 6), np.float32), np.arange(6, dtype=np.float32), np.ones((6, 6), np.float32)
    expected = np.zeros((2, 0, 5), np.uint8), ones, ones[0], weights[None], batch, weights, batch
    jax.tree.map(assert_identical, jax.jit(summarise)(batch, weights), expected)


def test_floor_division_in_a_loop_rounds_down():
    def chain(value, divisors):
        return lax.fori_loop(0, 2, lambda i, value: value // divisors[i], value)

    start, divisors = np.int32([7, -7, 0, 1, -1, 1000, -1000, 2**31 - 1, -(2**31)]), np.int32([3, -5])
    assert_identical(jax.jit(chain)(start[0], divisors), start[0] // 3 // -5)
    assert_identical(jax.jit(jax.vmap(chain, (0, None)))(start, divisors), start // 3 // -5)


def test_a_chain_of_row_updates_feeds_a_sum():
    def mix(grid, row):
        for step in range(9):
            grid = grid.at[row + 2 * step].add(grid[1] * (0.5 + step / 16))
        return grid.sum()

    grid = np.random.default_rng(1).uniform(1, 2, (48, 80)).astype(np.float32)
    expected = grid.astype(np.float64)
    for step in range(9):
        expected[1 + 2 * step] += expected[1] * (0.5 + step / 16)
    assert jax.jit(mix)(grid, 1) == pytest.approx(expected.sum(), rel=1e-4)


def test_indices_may_be_a_large_captured_constant():
    edges = np.random.default_rng(2).integers(0, 4096, (1_000_000 // SCALE**2, 2), dtype=np.int32)

    def propagate(signal):
        pairs = jnp.asarray(edges)
        sent = jnp.where(jnp.all((pairs >= 0) & (pairs < signal.size), axis=1), signal[pairs[:, 0]], 0)
        return jnp.zeros_like(signal).at[pairs[:, 1]].add(sent)

    signal = np.arange(4096, dtype=np.int32) % 97
    assert_identical(jax.jit(propagate)(signal), np.bincount(edges[:, 1], signal[edges[:, 0]], 4096).astype(np.int32))


def test_a_long_scan_of_scalars():
    def step(level, push):
        return (0.75 * level + push / (1 + level),) * 2

    drive, expected = np.random.default_rng(3).uniform(0.1, 1, 200_000 // SCALE**2), [1.0]
    for push in drive.tolist():
        expected.append(step(expected[-1], push)[0])
    with jax.enable_x64(True):
        np.testing.assert_allclose(lax.scan(step, jnp.float64(1), drive)[1], expected[1:], rtol=1e-12)


def test_nearly_every_update_may_land_on_one_row():
    rng, count = np.random.default_rng(4), 60_000 // SCALE**2
    tokens = np.where(rng.random(count) < 0.95, 3, rng.integers(0, 500, count)).astype(np.int32)
    updates, expected = rng.integers(1, 5, (count, 96)).astype(np.float32), np.zeros((500, 96), np.float32)
    np.add.at(expected, tokens, updates)
    assert_identical(jax.jit(lambda at, x: jnp.zeros((500, 96)).at[at].add(x))(tokens, updates), expected)


def test_the_greatest_few_of_a_long_vector():
    scores = np.random.default_rng(5).permutation(4_000_000 // SCALE**2).astype(np.float32)
    values, places = jax.jit(lambda x: lax.top_k(x, 80))(scores)
    assert_identical(places, np.argsort(-scores)[:80].astype(np.int32))
    assert_identical(values, scores[np.asarray(places)])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("shape", "axis"), [((9, 700), 1), ((700, 9), 0), ((40_000,), 0)])
def test_argmax_and_argmin_find_the_first_of_several_nans(shape, axis, dtype):
    rng = np.random.default_rng(6)
    x = np.where(rng.random(shape) < 0.03, np.nan, rng.integers(0, 9, shape))
    for found in jax.jit(lambda x: (x.argmax(axis), x.argmin(axis)))(x.astype(dtype)):
        np.testing.assert_array_equal(found, np.isnan(x).argmax(axis))


@pytest.mark.parametrize(("shape", "axis"), [((9, 700), 1), ((700, 9), 0), ((40_000,), 0), ((3, 1), 1), ((3, 0), 1)])
def test_the_initial_values_of_a_reduction_count_once(shape, axis):
    x = np.random.default_rng(7).integers(-99, 99, shape, dtype=np.int32)
    total, greatest = lax.reduce((x, x), (1000, 5), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), [axis])
    np.testing.assert_array_equal(total, x.sum(axis) + 1000)
    np.testing.assert_array_equal(greatest, x.max(axis, initial=5))


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_long_chain_of_shuffles_compiles(repeats):
    def shuffle(_, deck):
        for piles in [6, 10, 14] * 20:
            deck = deck.reshape(piles, -1).T
        return deck.ravel()

    deck = np.arange(210, dtype=np.int32)
    expected = functools.reduce(lambda deck, _: shuffle(_, deck), range(repeats), deck)
    assert_identical(jax.jit(lambda deck: lax.fori_loop(0, repeats, shuffle, deck))(deck), expected)


def test_a_long_chain_of_lookups_by_two_indices_compiles():
    def warp(image, rows, columns):
        for _ in range(40):
            image = image[rows, columns]
        return image

    arrays = np.random.default_rng(0).integers(0, 9, (3, 9, 9), np.int32)
    assert_identical(jax.jit(warp)(*arrays), warp(*arrays))
