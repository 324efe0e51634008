"""Scans too large for one kernel, whose matmuls move out of the loop, compared with JAX's own CPU back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels

STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 8, 16


def scan(step, state, xs, reverse):
    """No kernel holds a long sort, so with one in its body even a small loop runs a kernel for each step."""

    def sorting(carry, x):
        state, y = step(carry[0], x)
        return (state, jnp.sort(-carry[1])), y

    (state, order), ys = lax.scan(sorting, (state, jnp.arange(600)), xs, reverse=reverse)
    return state, ys, order


def lstm(w, xs, reverse):
    def cell(carry, x):
        i, f, g, o = jnp.split(jnp.concatenate([x, carry[0]], -1) @ w + w[0], 4, -1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return scan(cell, (xs[0].repeat(2, -1),) * 2, xs, reverse)


def gru_with_a_head(w, xs, reverse):
    inputs, hidden = jnp.split(w[:FEATURES], 4, -1), jnp.split(w[FEATURES:], 4, -1)

    def cell(h, x):
        r, z = (jax.nn.sigmoid(x @ inputs[k] + h @ hidden[k]) for k in range(2))
        h = (1 - z) * jnp.tanh(x @ inputs[2] + r * (h @ hidden[2])) + z * h
        scores = jax.nn.log_softmax(jnp.tanh(h @ hidden[3]) @ inputs[3].T)
        return h, (scores, jnp.take_along_axis(scores, scores.argmax(-1, keepdims=True), -1), h, h)

    return scan(cell, jnp.zeros((BATCH, HIDDEN), xs.dtype), xs, reverse)


def vectors_of_tokens(w, xs, reverse):
    def cell(h, token):
        joined = jnp.concatenate([h[:4], w[token, :FEATURES], h[4:]])
        return jnp.tanh(w.T[:HIDDEN] @ joined), (h, w[:, :HIDDEN] @ h, jnp.cumsum(w[:, :HIDDEN] @ h))

    return scan(cell, w[0, :HIDDEN], (jnp.abs(xs[:, 0, 0]) * 8).astype(int), reverse)


def an_ensemble(w, xs, reverse):
    return jax.vmap(functools.partial(lstm, reverse=reverse), (0, None))(jnp.stack([w, -w]), xs)


def two_layers(w, xs, reverse):
    return lstm(w, lstm(w, xs, reverse)[1][..., :FEATURES], not reverse)


def indexed(w, xs, reverse):
    def step(i, state):
        h, ys, total, order = state
        at = STEPS - 1 - i if reverse else i
        h = jnp.tanh(xs[at] @ w[:FEATURES, :HIDDEN] + h + xs[STEPS - 1 - i].sum())
        return h, ys.at[at].set(h @ w[:HIDDEN]), total + h.T @ xs[at], jnp.sort(-order)

    start = jnp.zeros((BATCH, HIDDEN)), jnp.ones((STEPS, BATCH, 4 * HIDDEN)), w[:HIDDEN, :FEATURES], jnp.arange(600)
    return lax.fori_loop(0, STEPS, step, start)


def with_gradient(network, reverse):
    def loss(w, xs):
        results = network(w, xs, reverse)
        return sum(jnp.sin(leaf.astype(float)).sum() for leaf in jax.tree.leaves(results)), results

    return jax.grad(loss, (0, 1), has_aux=True)


ARGUMENTS = 0.3 * random(FEATURES + HIDDEN, 4 * HIDDEN), random(STEPS, BATCH, FEATURES)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("network", [lstm, gru_with_a_head, vectors_of_tokens, an_ensemble, two_layers, indexed])
def test_results_and_gradients(network, reverse):
    assert_agrees_with_xla(with_gradient(network, reverse), *ARGUMENTS, tolerance=1e-4)


def test_bf16_is_no_less_accurate_than_with_xla():
    gradient = jax.jit(lambda *arguments: with_gradient(lstm, False)(*arguments)[0][0])
    narrow = [argument.astype(jnp.bfloat16) for argument in (ARGUMENTS[0], random(40, BATCH, FEATURES))]
    ours = gradient(*narrow)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs, exact = gradient(*narrow), gradient(*[argument.astype(np.float32) for argument in narrow])
    errors = [np.linalg.norm(np.asarray(result, np.float32) - np.asarray(exact)) for result in (ours, theirs)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("difference", [lambda a, b: a - b, lambda a, b: a + -b, lambda a, b: -(b - a)])
def test_large_inputs_cancel_before_they_are_summed(difference):
    def total(a, b):
        return scan(lambda total, x: (total + difference(*x), None), jnp.zeros(100), (a, b), False)

    a = np.random.default_rng(0).integers(1e6, 2e6, (500, 100)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(total)(a, a - 1)[0], 500)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda total, a, b: total + (a.sum() - b.sum()), 500 * 4),
        (lambda total, a, b: total + (a @ (a - b) - b @ (a - b)), 500 * 4),
        (lambda total, a, b: total + a[0] + -b[0], 500),
    ],
)
def test_large_terms_cancel_within_their_step(step, expected):
    def total(a, b):
        return scan(lambda total, x: (step(total, *x), None), np.float32(0), (a, b), False)

    a = np.random.default_rng(0).integers(1e6, 2e6, (500, 4)).astype(np.float32)
    assert jax.jit(total)(a, a - 1)[0] == expected


@pytest.mark.parametrize(
    "step",
    [
        lambda total, a, b: total + (a.T @ a - b.T @ b),
        lambda total, a, b: total + (a.T @ a + (-b).T @ b),
        lambda total, a, b: total + a.T @ a + (-b).T @ b,
        lambda total, a, b: total + (jnp.pad(a.T @ a, ((0, 1), (0, 0)))[:-1] - (b.T @ b).T),
    ],
)
def test_matmuls_cancel_within_their_step(step):
    def total(a, b):
        return scan(lambda total, x: (step(total, *x), None), jnp.zeros((64, 64)), (a, b), False)

    # Every step's matmuls are exact, even in TF32, but their sums over the steps would not be.
    a = np.random.default_rng(0).integers(900, 1000, (400, 4, 64)).astype(np.float32)
    b = a.copy()
    b[-1, 0] += 1
    np.testing.assert_array_equal(jax.jit(total)(a, b)[0], a[-1].T @ a[-1] - b[-1].T @ b[-1])


def test_the_first_step_may_cancel_the_initial_value():
    def total(initial, a):
        return scan(lambda total, a: (total + a.T @ a, None), initial, a, False)

    a = np.ones((400, 4, 64), np.float32)
    a[0] = 2**15
    np.testing.assert_array_equal(jax.jit(total)(-(a[0].T @ a[0]), a)[0], 399 * 4)


@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 2.0**30), (np.float64, 2.0**60)])
def test_steps_that_cancel_each_other_lose_no_later_step(dtype, large):
    def total(x):
        return scan(lambda total, x: (total + x, None), jnp.zeros(100, dtype), x, False)

    x = np.ones((500, 100), dtype)
    x[:400:2], x[1:400:2] = large, -large
    with jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(total)(x)[0], 100)


def radial_features(points):
    distances = jnp.linalg.norm(points[:, None] - points[None], axis=-1)
    return jnp.exp(-((distances[..., None] - jnp.arange(32)) ** 2)).mean((0, 1))


@pytest.mark.parametrize(
    "step",
    [
        lambda state, x, w: (state, radial_features(x) @ w),
        lambda state, x, w: (jnp.tanh(state + radial_features(x) @ w), None),
        lambda state, x, w: (jnp.tanh(state + x[0, 0]), radial_features(x * (w @ state)[:3])),
    ],
    ids=["map", "before a recurrence", "after a recurrence"],
)
def test_large_intermediates_exist_for_one_step_at_a_time(step):
    def run(frames, w):
        return scan(lambda state, x: step(state, x, w), jnp.zeros(16), frames, False)

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1000, 1024, 3), (32, 16))]
    assert jax.jit(run).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 64 << 20


@pytest.mark.parametrize("steps", [STEPS - 1, STEPS])
def test_rows_that_no_step_writes_keep_their_value(steps):
    def fill(x):
        def step(i, state):
            return lax.dynamic_update_index_in_dim(state[0], state[1], i, 0), jnp.sort(-state[1])

        return lax.fori_loop(0, steps, step, (jnp.full((STEPS, 100), 7.0), x))

    assert_agrees_with_xla(fill, random(100))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers(reverse):
    def loss(w, x):
        x = scan(lambda x, w: (jnp.tanh(x @ w), None), x[128:] @ w[1], w, reverse)
        return x[0].sum(), x

    assert_agrees_with_xla(jax.grad(loss, has_aux=True), 0.1 * random(3, 128, 128), random(264, 128), tolerance=1e-4)
