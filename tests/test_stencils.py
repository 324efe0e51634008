"""Stencil loops, of which a GPU takes several steps in one kernel, compared with JAX's own CPU back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels

STEPS = 19


def stepped(step, state):
    return lax.fori_loop(0, STEPS, step, state)


def periodic_laplacian(u, axes=(-2, -1)):
    return sum(jnp.roll(u, 1, axis) + jnp.roll(u, -1, axis) - 2 * u for axis in axes)


def wave(u):
    def step(_, fields):
        previous, now = fields
        walled = jnp.pad(now, ((1, 1), (0, 0)))
        curvature = walled[:-2] + walled[2:] - 2 * now + periodic_laplacian(now, [1])
        return now, 2 * now - previous + (0.1 + 0.1 * jnp.tanh(u) ** 2) * curvature

    return stepped(step, (u, u))


def heat_with_walls(u):
    def step(_, u):
        u = u.at[1:-1, 1:-1].set(0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]))
        return u.at[0].set(u[1]).at[:, -1].set(1.0)

    return stepped(step, u)


def staggered_with_a_source(u):
    def step(time, fields):
        e, hx, hy = fields
        hx, hy = hx - 0.4 * jnp.diff(e, axis=1), hy + 0.4 * jnp.diff(e, axis=0)
        e = e.at[1:-1, 1:-1].add(0.4 * (jnp.diff(hy, axis=0)[:, 1:-1] - jnp.diff(hx, axis=1)[1:-1]))
        return e.at[40, 50].add(jnp.sin(0.3 * time)), hx, hy

    return stepped(step, (u, u[:, 1:], u[1:]))


def life(u):
    def step(_, alive):
        count = lax.reduce_window(jnp.pad(alive.astype(jnp.int32), 1), 0, lax.add, (3, 3), (1, 1), "VALID")
        return (count == 3) | (alive & (count == 4))

    return stepped(step, u > 0.3)


def two_components(u):
    def step(_, field):
        reaction = jnp.tanh(field[0] * field[1])
        return field + 0.1 * periodic_laplacian(field) + 0.01 * jnp.stack([-reaction, reaction])

    return stepped(step, jnp.stack([u, -u[::-1]]))


def upwind_in_one_dimension(u):
    return stepped(lambda _, u: u - 0.1 * (3 * u - 4 * jnp.roll(u, 1) + jnp.roll(u, 2)), u.ravel())


def batch_of_lines(u):
    return stepped(lambda _, u: u + 0.2 * periodic_laplacian(u, [0]), u)


def driven_by_a_scan(u):
    return lax.scan(lambda u, push: (u + 0.2 * periodic_laplacian(u) + push, None), u, u[0, :STEPS])[0]


def linear_gradient(u):
    return jax.grad(lambda v: (stepped(lambda _, v: v + 0.2 * periodic_laplacian(v), v) * u).sum())(u)


def far_reaching(u):
    return stepped(lambda _, u: 0.5 * (u + jnp.roll(u, 40, 0)), u)


def mirrored(u):
    return stepped(lambda _, u: 0.6 * u[::-1] + 0.3 * jnp.roll(u, 1, 1), u)


def centred(u):
    return stepped(lambda _, u: u + 0.2 * periodic_laplacian(u) - 0.1 * u.mean(), u)


def probed(u):
    return stepped(
        lambda _, state: (state[0] + 0.2 * periodic_laplacian(state[0]), state[1] + state[0][5, 7]), (u, 0.0)
    )


LOCAL = [
    wave,
    heat_with_walls,
    staggered_with_a_source,
    life,
    two_components,
    upwind_in_one_dimension,
    batch_of_lines,
    driven_by_a_scan,
    linear_gradient,
]
NOT_LOCAL = [far_reaching, mirrored, centred, probed]


@pytest.mark.parametrize("shape", [(150, 203), (700, 60), (730, 900)], ids=str)
@pytest.mark.parametrize("function", LOCAL + NOT_LOCAL)
def test_a_stencil_loop_agrees_with_xla(function, shape):
    assert_agrees_with_xla(function, random(*shape), tolerance=1e-4)


def test_a_nan_spreads_no_further_than_the_steps_carry_it():
    u = random(200, 200)
    u[0, 3] = np.nan
    assert_agrees_with_xla(wave, u, tolerance=1e-4)
