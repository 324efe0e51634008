"""Loops that become one kernel, alone and under `vmap`, compared with JAX's own CPU back end."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_agrees_with_xla, random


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
