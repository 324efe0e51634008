"""Loops that become one kernel, alone and under `vmap`, compared with JAX's own CPU back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels


def collatz(x):
    def step(state):
        n, steps = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (jnp.abs(x[0, 0] * 20).astype(jnp.int32) + 1, 0))


def saved_steps(x):
    """Writes at an index that differs between slices, as an adaptive solver does."""

    def step(state):
        i, y, saved = state
        return i + 1 + (y[0] > 0), -0.9 * y[::-1], saved.at[i].set(y)

    return lax.while_loop(lambda state: state[0] < 40, step, (0, x[0, :3], jnp.zeros((41, 3))))[2]


def recurrent(x):
    def cell(h, row):
        h = jnp.tanh(0.2 * x[:12] @ h + row)
        return h, h * h.max()

    return lax.scan(cell, jnp.zeros(12), x)


def recurrent_gradient(x):
    return jax.grad(lambda x: recurrent(x)[1].sum())(x)


def factorising(x):
    def step(covariance, row):
        factor = jnp.linalg.cholesky(covariance + jnp.outer(row[:4], row[:4]))
        solved = jax.scipy.linalg.solve_triangular(factor, row[4:8], lower=True)
        return 0.5 * factor @ factor.T + jnp.eye(4), solved

    return lax.scan(step, jnp.eye(4), x)


def nested(x):
    def outer(total, row):
        _, partial = lax.scan(lambda c, v: (c * 0.5 + v, c), total, jnp.tile(row, 6))
        shrunk = lax.while_loop(lambda v: jnp.abs(v) > 0.3, lambda v: v * 0.6, partial.sum())
        return lax.cond(row[0] > 0, lambda: shrunk + 1, lambda: -shrunk), partial[::9]

    return lax.scan(outer, 0.0, x)


def reading_back(x):
    """Each step reads what earlier ones wrote, here and there in the same array."""

    def step(i, table):
        table = table.at[i].add(table[i - 1] * 0.5 + table[i // 2, ::-1] * 0.25)
        return lax.cond(i % 3 == 0, lambda t: t.at[0].set(t[i]), lambda t: t, table)

    return lax.fori_loop(1, 20, step, x)


def counting(x):
    def step(counts, row):
        bins = (jnp.abs(row) * 30).astype(jnp.int32)
        return counts.at[bins].add(1), jnp.argmax(counts)

    return lax.scan(step, jnp.zeros(100, jnp.int32), x)


def swapping(x):
    return lax.fori_loop(0, 7, lambda _, pair: (pair[1], pair[0] + 0.5 * jnp.roll(pair[1], 1)), (x[0], x[1]))


def sampling(x):
    def step(y, key):
        return 0.9 * y + jax.random.normal(key, y.shape), y.mean()

    return lax.scan(step, x[0], jax.random.split(jax.random.key((x[0, 0] * 99).astype(jnp.int32)), 70))


def with_a_shared_output(x):
    return lax.scan(lambda state, _: ((state[0] + 1, state[1] * 0.9), (state[0], state[1])), (0, x[0, 0]), length=90)


def with_a_table(x):
    table = random(40, 12)
    return lax.scan(lambda y, row: (jnp.tanh(table @ (y + row))[:12], y), x[0], x)


def rotating(x):
    return lax.scan(lambda z, row: ((0.6 + 0.7j) * z + row, z * z[::-1].conj()), x[0] + 1j * x[1], x)


def escaping(x):
    c = 0.4 * (x[0, 0] + 1j * x[0, 1])
    return lax.while_loop(lambda s: (abs(s[1]) < 2) & (s[0] < 6), lambda s: (s[0] + 1, s[1] * s[1] + c), (0, c))


def sorting(x):
    def step(best, row):
        scores, indices = lax.top_k(jnp.round(jnp.concatenate([0.5 * best, row])), 3)
        return scores, (indices, jnp.argsort(jnp.where(row > 1, jnp.nan, jnp.round(row)).reshape(4, 3), axis=0))

    return lax.scan(step, x[0, :3], x)


def solving(x):
    matrix = 0.2 * x[:3, :3] + jnp.eye(3)[::-1] * 2
    return lax.fori_loop(0, 5, lambda _, v: jnp.linalg.solve(matrix + jnp.diag(0.1 * jnp.sin(v)), v + 1), x[0, :3])


LOOPS = [
    collatz,
    saved_steps,
    recurrent,
    recurrent_gradient,
    factorising,
    nested,
    reading_back,
    counting,
    swapping,
    sampling,
    with_a_shared_output,
    with_a_table,
    rotating,
    escaping,
    sorting,
    solving,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_alone(loop):
    assert_agrees_with_xla(loop, random(20, 12), tolerance=1e-4)


@pytest.mark.parametrize("loop", LOOPS)
def test_batched(loop):
    assert_agrees_with_xla(jax.vmap(loop, in_axes=1), random(20, 5, 12), tolerance=1e-4)


@pytest.mark.parametrize("loop", [collatz, saved_steps, swapping, with_a_shared_output])
def test_batched_twice(loop):
    assert_agrees_with_xla(jax.vmap(jax.vmap(loop)), random(3, 70, 2, 12), tolerance=1e-4)


def with_a_carried_test(x, limit, is_kept_true=False):
    """A vmapped `while` as Equinox writes it: one counter for the batch, and a carry that says which slices go on."""

    def step(state):
        count, goes_on, y = state
        new = 0.7 * y + 0.01 * count
        return count + 1, goes_on & ((new > 1) | is_kept_true), jnp.where(goes_on, new, y)

    return lax.while_loop(lambda state: jnp.any(state[2] > 1) & (state[0] < limit), step, (0, x > 1, x))


@pytest.mark.parametrize("limit", [0, 3, 25])
@pytest.mark.parametrize("results", [slice(0, 3), slice(2, 3)], ids=["with the counter", "without"])
@pytest.mark.parametrize("is_kept_true", [False, True])
def test_a_carried_test_stops_each_slice_at_the_right_step(limit, results, is_kept_true):
    assert_agrees_with_xla(lambda x, n: with_a_carried_test(x, n, is_kept_true)[results], 9 * random(500), limit)


@pytest.mark.parametrize("is_set_again", [False, True])
def test_a_flag_for_the_first_step_of_any_slice(is_set_again):
    """Slices clear the flag at different steps. Until the last has, all of them take the longer step."""

    def step(state):
        is_first, y = state
        new = y + jnp.where(jnp.any(is_first), 2.0, 0.5)
        is_still_first = (is_first & (new < 0)) | (is_set_again & (jnp.abs(new - 15) < 0.01))
        return jnp.where(y < 20, is_still_first, is_first), jnp.where(y < 20, new, y)

    def run(y):
        return lax.while_loop(lambda state: jnp.any(state[1] < 20), step, (y < 9, y))

    assert_agrees_with_xla(run, 2 * random(500))


def test_bits_that_any_slice_has_are_no_flag():
    def step(state):
        bits, total = state
        return bits >> 1, total + jnp.bitwise_or.reduce(bits)

    assert_agrees_with_xla(lambda bits: lax.while_loop(lambda s: s[0].sum() > 0, step, (bits, 0)), np.arange(8))


@pytest.mark.parametrize("combine", ["add", "max"])
def test_a_block_shares_a_scatter_of_many_rows_into_few(combine):
    def chain(effects, groups, y):
        def step(effects, _):
            residuals = jnp.round(y - effects[groups % 21] / 8)
            return getattr(effects.at[groups], combine)(residuals, mode="drop"), None

        return lax.scan(step, effects, length=5)[0]

    groups, y = np.random.default_rng(0).integers(1, 24, 300), np.round(4 * random(300))
    effects = np.round(random(6, 21))
    effects[:, 0] = -0.0
    program = jax.vmap(chain, (0, None, None))
    assert_agrees_with_xla(program, effects, groups, y, tolerance=0)
    assert np.signbit(jax.jit(program)(effects, groups, y)[:, 0]).all()


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 7])
def test_cheap_branches_give_only_the_taken_ones_values(index):
    branches = [lambda x: (x / 0, 1), lambda x: (jnp.sqrt(x * x), 2), lambda x: (x[::-1], x.argmax())]
    assert_agrees_with_xla(lambda index, x: lax.switch(index, branches, x), index, random(50))


def test_a_scatter_with_constant_indices_that_collide_or_miss():
    parents = np.array([0, 0, 5, 1, 9, 0, 2, 2])

    def step(links, _):
        forces = jnp.sin(links[:, 1:])
        return links.at[:, parents].add(forces, mode="drop").at[:, parents[:4]].set(forces[:, 4:]) / 2, None

    assert_agrees_with_xla(lambda links: lax.scan(step, links, length=3)[0], random(70, 9, 3))


def test_values_take_turns_in_shared_memory():
    def step(v, _):
        for shift in range(1, 14):
            v = jnp.sin(v + jnp.roll(v, shift)) - v.mean()
        return 0.1 * v, v[0]

    assert_agrees_with_xla(lambda v: lax.scan(step, v, length=4), 0.1 * random(1024), tolerance=1e-3)


@pytest.mark.parametrize("steps", [0, 1, 3, 8, 9])
def test_a_loop_too_large_for_a_kernel_stops_at_the_right_step(steps):
    def step(state):
        i, old, now = state
        return i + 1, now, 0.5 * (old + now[::-1]) + now.max()

    def run(x, steps):
        return lax.while_loop(lambda state: state[0] < steps, step, (0, x, -x))

    assert_agrees_with_xla(run, random(20_000), steps)


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("count", [2, 3, 30])
def test_carries_of_every_size_change_places_in_a_loop_too_large_for_a_kernel(steps, count):
    kinds = [(np.int8, 7), (np.int16, 3), (np.float32, 1), (np.float32, 302), (np.float32, 1200)]
    rings = [[(9 * random(size, seed=seed)).astype(dtype) for seed in range(count)] for dtype, size in kinds]

    def step(state):
        i, x, rings = state
        return i + 1, x[::-1] + x.max(), [ring[1:] + ring[:1] for ring in rings]

    def run(x, rings, steps):
        return lax.while_loop(lambda state: state[0] < steps, step, (0, x, rings))

    assert_agrees_with_xla(run, random(600_000), rings, steps)


@pytest.mark.parametrize("size", [9, 27, 40])
@pytest.mark.parametrize("reads", ["row", "column", "both"])
def test_a_carried_matrix_gives_one_line_to_all_the_others(size, reads):
    """The first two can keep the matrix in registers. In the last, each thread needs the others' elements."""

    def step(k, a):
        if reads == "both":
            return 0.5 * (a - a.T * a[k, k])
        return a - 0.1 * (a[k] if reads == "row" else a[:, k, None])

    assert_agrees_with_xla(
        jax.vmap(lambda a: lax.fori_loop(0, size, step, a)), 0.3 * random(140, size, size + (reads != "both"))
    )


@pytest.mark.parametrize("length", [9, 53, 65, 700])
def test_the_threads_of_a_slice_share_its_reductions(length):
    def step(v, _):
        return jnp.roll(v, 1) - v.mean() + 0.01 * v.argmax(), (v.max(), (v[:, None] * v[:3]).sum(0))

    assert_agrees_with_xla(jax.vmap(lambda v: lax.scan(step, v, length=30)), random(3, length), tolerance=1e-4)


def test_state_that_outgrows_shared_memory_changes_places_in_scratch():
    def step(state, _):
        mean = 0
        for part in state:
            mean = (part - mean).mean()
        return [*state[1:], jnp.roll(state[0], 1) - mean], None

    assert_agrees_with_xla(jax.vmap(lambda *state: lax.scan(step, list(state), length=20)[0]), *random(32, 2, 2000))


@pytest.mark.parametrize("members", [1, 70])
def test_small_outputs_of_a_loop_that_stops_early_keep_their_other_rows(members):
    def run(x, saved, steps):
        def step(state):
            i, x, saved, counts = state
            return i + 1, jnp.cos(x), saved.at[2 * i - 1].set(x, mode="drop"), counts.at[i].set(i)

        return lax.while_loop(lambda state: state[0] < steps, step, (0, x, saved, jnp.full(7, -1)))

    assert_agrees_with_xla(jax.vmap(run, (0, 0, None)), random(members, 3), random(members, 7, 3, seed=1), 6)


@pytest.mark.parametrize("size", [40_000, 600_000])
def test_a_solver_finishes_its_sums_in_the_kernels_that_use_them(size):
    def solve(b):
        return jax.scipy.sparse.linalg.cg(lambda x: 3 * x - jnp.roll(x, 1) - jnp.roll(x, -1), b, maxiter=4)[0]

    assert_agrees_with_xla(solve, random(size), tolerance=1e-4)
