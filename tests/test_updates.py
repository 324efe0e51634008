"""Choices and sums that change only a few windows of an array. Done in place, they must give the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, assert_identical, random

pytestmark = pytest.mark.kernels

ROWS = 40

# Each takes an array, an index that may be out of bounds, and a row.
UPDATES = {
    "set": lambda x, i, row: x.at[i].set(row),
    "add": lambda x, i, row: x.at[i].add(row),
    "multiply": lambda x, i, row: x.at[i].multiply(row),
    "max": lambda x, i, row: x.at[i].max(row),
    "apply": lambda x, i, row: x.at[i].apply(jnp.negative),
    "clamped": lambda x, i, row: lax.dynamic_update_slice(x, jnp.stack([row, -row]), (i, 0)),
    "part of a row": lambda x, i, row: x.at[i, 1:3].set(row[:2]),
    "colliding": lambda x, i, row: x.at[jnp.stack([i, 3, i])].add(row),
    "overlapping": lambda x, i, row: x.at[i].set(row).at[i // 2].add(row).at[i, 0].set(7),
}


def indices(*shape):
    return np.random.default_rng(shape).integers(-ROWS - 3, ROWS + 3, shape).astype(np.int32)


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("batch", [(), (9,), (3, 4)], ids=str)
def test_a_choice_between_versions(name, batch):
    def step(x, inputs):
        i, row = inputs
        x = jnp.where(row[0] > 0, UPDATES[name](x, i, row), x)
        return lax.cond(row[1] > 0, lambda: UPDATES[name](x, i + 1, row), lambda: x.at[i].set(1)), x[i % ROWS]

    def run(x, i, rows):
        return lax.scan(step, x, (i, rows))

    for _ in batch:
        run = jax.vmap(run)
    assert_agrees_with_xla(run, random(*batch, ROWS, 4), indices(*batch, 12), random(*batch, 12, 4), tolerance=1e-6)


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_that_is_not_chosen_leaves_every_bit(name):
    x = np.resize(np.array([-0.0, 0.0, np.inf, -np.inf, 1e-3], np.float32), (ROWS, 4))
    row = np.array([np.nan, np.inf, 0, 1], np.float32)
    assert_identical(jax.jit(lambda p, x, i: jnp.where(p, UPDATES[name](x, i, row), x))(False, x, 5), x)


def test_a_choice_that_differs_along_the_indexed_axis():
    def choose(x, i, row):
        return jnp.where((jnp.arange(ROWS) % 2 == 0)[:, None], x.at[i].set(row), x)

    assert_agrees_with_xla(jax.vmap(choose), random(8, ROWS, 4), indices(8), random(8, 4), tolerance=0)


LOOKUPS = {
    "a row": lambda table, i: table[i],
    "repeated rows": lambda table, i: table[jnp.stack([i, i, 0])].prod(0),
    "overlapping windows": lambda table, i: lax.dynamic_slice_in_dim(table, i, 3).sum(0) * table[i + 1],
    "an element": lambda table, i: table[i, i % 5] * table[0],
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("rows", [ROWS, 20_000])
def test_the_gradient_of_a_lookup_in_a_loop(name, rows):
    def loss(table, tokens):
        return lax.scan(lambda h, i: (jnp.tanh(0.5 * h + LOOKUPS[name](table, i)), h), table[0], tokens)[1].sum()

    assert_agrees_with_xla(jax.grad(loss), random(rows, 32), indices(6))


def test_values_that_cancel_in_a_term_do_not_round_the_total():
    def run(total, places, values):
        return lax.scan(lambda total, i: (total + jnp.zeros_like(total).at[i].add(values), None), total, places)[0]

    total = np.ones(1 << 20, np.float32)
    assert_identical(jax.jit(run)(total, np.array([[4, 4], [9, 9]]), np.array([1e9, -1e9], np.float32)), total)
