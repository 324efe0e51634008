"""The patterns of training steps that have kernels of their own, compared with JAX's own CPU back end."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("width", [3, 16])
def test_messages_along_skewed_edges(width):
    rng = np.random.default_rng(0)
    senders, receivers = (rng.random((2, 9000)) ** [[1], [5]] * 310 - 5).astype(np.int32)

    def loss(h, gates):
        messages = h[senders] * jax.nn.sigmoid(gates[receivers] + gates[senders])
        return jnp.sum(jnp.sin(jax.ops.segment_sum(messages, receivers, len(h)) / 100))

    assert_agrees_with_xla(jax.value_and_grad(loss, (0, 1)), random(300, width), random(300, width, seed=1))


def test_scatters_of_different_kinds_by_one_index():
    ids = np.random.default_rng(0).integers(40, size=700)

    def statistics(x):
        rounded = x.astype(np.int32)
        return jax.ops.segment_sum(x, ids, 40), jax.ops.segment_max(x, ids, 40), jax.ops.segment_min(rounded, ids, 40)

    assert_agrees_with_xla(statistics, 9 * random(700, 8))


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_an_optimiser_over_many_equal_leaves(donated):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    params, grads = (
        [random(*shape, seed=seed + i) for i in range(5) for shape in [(300, 260), (7,)]] for seed in (0, 9)
    )

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(params)

    def two_steps(device):
        compiled, state = jax.jit(step, donate_argnums=donated), (params, optimizer.init(params))
        state = jax.device_put(jax.tree.map(np.array, state), device)
        return compiled(*compiled(*state, grads)[:2], grads)

    ours, theirs = two_steps(jax.devices()[0]), two_steps(jax.devices("cpu")[0])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, theirs)


def test_a_label_out_of_range_has_no_gradient():
    labels = np.int32([[0], [52], [53], [-1], [-54], [7]])
    gradient = jax.grad(lambda x: jnp.nansum(jnp.take_along_axis(jax.nn.log_softmax(x), labels, axis=1)))
    assert_agrees_with_xla(gradient, random(6, 53))


def test_a_sigmoid_keeps_its_tails():
    x = np.float32([-np.inf, -200, -80, -20, -1e-3, 0, 3, 20, 200, np.inf, np.nan])
    np.testing.assert_allclose(jax.jit(jax.nn.sigmoid)(x), 1 / (1 + np.exp(-x.astype(np.float64))), 3e-7, 1e-40)


def test_a_long_sort_keeps_the_order_of_zeros_and_nans():
    x = random(70_000).round(2)
    x[::1000], x[1::1000], x[2::1000] = np.nan, -np.nan, -np.inf
    assert_agrees_with_xla(lambda x: (x.argsort(), x.astype(jnp.bfloat16).argsort(descending=True)), x)
