"""Loops that call the host in some branches only. They must make the same calls as on JAX's own CPU back end."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support import random

pytestmark = pytest.mark.kernels

MEMBERS = 70


class Guard:
    """Halves all of `x` on the host if any element is above the limit, and records that."""

    def __init__(self, limit):
        self.limit, self.calls = limit, []

    def record(self, x):
        self.calls.append(np.array(x))

    def on_host(self, x):
        self.record(x)
        return np.asarray(x) / 2

    def halve(self, x):
        return io_callback(self.on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def __call__(self, x):
        return lax.cond(jnp.any(x > self.limit), self.halve, lambda x: x, x)


def counted(guard, x):
    return lax.scan(lambda x, _: (guard(x + 0.5), x), x, length=40)


def only_reporting(guard, x):
    """Neither the guard nor the loop has a result."""

    def step(_, x):
        lax.cond(jnp.any(x > guard.limit), lambda: io_callback(guard.record, None, x), lambda: None)
        return x + 0.5

    lax.fori_loop(0, 20, step, x)


def uncounted(guard, x):
    return lax.while_loop(lambda s: s[0] < 20, lambda s: (s[0] + jnp.abs(x[0]) % 1 + 0.5, guard(s[1] + 0.5)), (0.0, x))


def nested(guard, x):
    return lax.fori_loop(0, 5, lambda _, x: guard(counted(guard, x)[0] - 18), x)


def in_a_switch(guard, x):
    def step(x, i):
        index = jnp.where(x[0] > guard.limit, 7, i % 2)
        return lax.switch(index, [lambda x: x + 1, lambda x: x * 1.01, guard.halve], x), None

    return lax.scan(step, x, jnp.arange(40))[0]


def kept_finite(guard, x):
    """Without its guard the inner loop would never end, once an element has passed the limit."""

    def step(x, _):
        return lax.while_loop(lambda x: jnp.any(x > guard.limit), guard, x + 0.5), None

    return lax.scan(step, x, length=40)[0]


def periodic(guard, x):
    def step(i, x):
        return lax.cond(i % guard.limit == guard.limit - 1, guard.halve, lambda x: x, x + 0.5)

    return lax.fori_loop(0, 40, step, x)


def not_sliced(guard, x):
    def step(grid, _):
        grid = 0.5 + 0.5 * (grid + jnp.roll(grid, 1)) + 0.001 * grid.mean()
        return lax.cond(grid[0] > guard.limit, guard.halve, lambda grid: grid, grid), None

    return lax.scan(step, jnp.tile(x, 300), length=30)[0]


def after_a_long_step(guard, x):
    """Testing the guard ahead would repeat the step, so the loop first runs without it. The kernel of the inner `while`
    would never end on what only the host can mend."""

    def step(state, _):
        x, grid = state
        for _ in range(12):
            grid = jnp.sort(0.5 * grid + 1e-3 * x.mean())[::-1]
        x = guard(x + 0.5 + 1e-3 * grid[0])
        settle = lambda v: lax.while_loop(lambda w: (w > 1) | (v > guard.limit), lambda w: 0.5 * w, v)  # noqa: E731
        return (x, grid + 1e-3 * jax.vmap(settle)(x).sum()), None

    return lax.scan(step, (x, jnp.tile(x, 10)), length=22)[0]


def vmapped(guard, x):
    """The slices stop at different steps. The first is done long before the others, and only then trips the guard."""
    steps = jnp.arange(MEMBERS) % 7 + 10
    steps, x = steps.at[0].set(3), x.at[0].set(9)

    def step(state):
        i, x = state
        return jnp.where(i < steps, i + 1, i), jnp.where(i < steps, guard(x) + 0.5, x)

    return lax.while_loop(lambda state: jnp.any(state[0] < steps), step, (0 * steps, x))


def with_a_shared_counter(guard, x):
    """The first slice is done at once. What its guard tests still grows with each iteration of the others."""
    steps = (jnp.arange(MEMBERS) > 0) * 14

    def step(state):
        count, i, x = state
        x = jnp.where(i < steps, x + guard(jnp.where(steps == 0, count, x / 8)) / 8, x)
        return count + 1, jnp.where(i < steps, i + 1, i), x

    return lax.while_loop(lambda state: jnp.any(state[1] < steps), step, (0.0, 0 * steps, x))[2]


LOOPS = [counted, only_reporting, uncounted, nested, in_a_switch, kept_finite, periodic, not_sliced]
LOOPS += [after_a_long_step, vmapped, with_a_shared_counter]


def calls_as_under_xla(loop, limit):
    """How often the guard calls the host. The results, and what the host is sent, must be the same as under XLA."""

    def run(device):
        guard = Guard(limit)
        results = jax.jit(lambda x: loop(guard, x))(jax.device_put(random(MEMBERS), device))
        results = [np.asarray(leaf) for leaf in jax.tree.leaves(results)]
        jax.effects_barrier()
        return results, guard.calls

    (actual, calls), (expected, expected_calls) = run(jax.devices()[0]), run(jax.devices("cpu")[0])
    for ours, theirs in zip(actual + calls, expected + expected_calls, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    return len(calls)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("limit", [10, 1000], ids=["fires", "silent"])
def test_guards_call_the_host_as_they_were_written(loop, limit):
    assert (calls_as_under_xla(loop, limit) > 0) == (limit == 10)


def test_guards_are_not_tested_on_the_state_after_the_last():
    def loop(guard, x):
        def step(i, x):
            k = lax.while_loop(lambda k: k < 100, lambda k: k + (10 - i), 0)
            for other in range(12):
                x = lax.cond(k == 105 + 1000 * other, guard.halve, lambda x: x, x)
            return x + k

        return lax.fori_loop(0, 10, step, x)

    assert calls_as_under_xla(loop, limit=None) == 1


runs_a_million_iterations = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="too slow to simulate")


@runs_a_million_iterations
def test_an_inner_loop_may_be_endless_on_the_last_state():
    def loop(guard, x):
        def step(state):
            stride, x = state
            t = lax.while_loop(lambda t: jnp.any(t < 3), lambda t: jnp.where(t < 3, t + stride, t), 0 * stride)
            return jnp.where(stride > 0, stride - 1, stride), jnp.where(stride > 0, guard(x + t), x)

        return lax.while_loop(lambda state: jnp.any(state[0] > 0), step, (jnp.round(0 * x) + 5, x))

    assert calls_as_under_xla(loop, limit=1000) == 0


@runs_a_million_iterations
def test_a_slice_may_need_the_call_of_another_in_order_to_end():
    def step(guard, x):
        y = guard(x)
        return jnp.where(x > 0, jnp.where(y > 2, 1.5 * y, y), x)

    def loop(guard, x):
        guard.on_host = lambda x: guard.record(x) or np.zeros_like(x)
        return lax.while_loop(lambda x: jnp.any(x > 0), lambda x: step(guard, x), 1.5 + jnp.abs(x))

    assert calls_as_under_xla(loop, limit=10) == 1


def test_ordered_prints_in_a_guard_keep_their_order(capsys):
    def step(i, x):
        lax.cond(i % 4 == 0, lambda: jax.debug.print("{} {}", i, x[0], ordered=True), lambda: None)
        return x + 1

    assert jax.jit(lambda x: lax.fori_loop(0, 10, step, x))(jnp.zeros(5))[0] == 10
    jax.effects_barrier()
    assert capsys.readouterr().out == "0 0.0\n4 4.0\n8 8.0\n"
