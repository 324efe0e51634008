"""Activations, parameters and optimiser state in the host's memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import serialize_executable
from support import assert_identical, output_of, random

HAS_A_CARD = jax.devices()[0].device_kind != "cpu"
ON_HOST = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
ON_DEVICE = ON_HOST.with_memory_kind("device")
LAYERS = 32

KEEP = jax.checkpoint_policies.save_only_these_names("input")
OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["input"], offload_src="device", offload_dst="pinned_host"
)


def fetch(tree):
    return jax.device_put(tree, jax.memory.Space.Device)


def send(tree):
    return jax.device_put(tree, jax.memory.Space.Host)


def layer(x, w):
    x = checkpoint_name(x, "input")
    return x + jnp.tanh(x @ w), None


def scanned(policy, weights, x, unroll=1):
    return lax.scan(jax.checkpoint(layer, policy=policy), x, weights, unroll=unroll)[0].sum()


def written_out(policy, weights, x):
    return functools.reduce(lambda x, w: jax.checkpoint(layer, policy=policy)(x, w)[0], weights, x).sum()


def peak(compiled):
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(np.asarray(theirs)).max())


@pytest.mark.parametrize(
    "model", [scanned, written_out, functools.partial(scanned, unroll=2)], ids=["scan", "layers", "unrolled scan"]
)
def test_offloading_activations_halves_the_peak(model):
    weights, x = random(LAYERS, 8, 8) / 8, random(256, 8)
    with jax.default_matmul_precision("highest"):
        kept, offloaded = (
            jax.jit(jax.grad(functools.partial(model, policy))).lower(weights, x).compile()
            for policy in (KEEP, OFFLOAD)
        )
    assert_close(offloaded(weights, x), kept(weights, x))
    if HAS_A_CARD:
        assert peak(offloaded) <= peak(kept) / 2
        assert offloaded.memory_analysis().host_temp_size_in_bytes >= (LAYERS - 1) * x.nbytes
    assert kept.memory_analysis().host_temp_size_in_bytes == 0


@pytest.mark.skipif(not HAS_A_CARD, reason="the CPU has one memory")
def test_offloading_fits_a_model_into_half_of_what_it_would_need():
    code = """
    import functools, pytest, sys
    sys.path.insert(0, {folder!r})
    from test_offloading import *

    weights, x = jax.device_put((random(LAYERS, 8, 8) / 8, random(512, 8)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.jit(jax.grad(functools.partial(scanned, KEEP)))(weights, x)
    step = jax.jit(jax.grad(functools.partial(scanned, OFFLOAD))).lower(weights, x).compile()
    assert np.isfinite(step(weights, x)).all()
    assert peak(step) <= jax.devices()[0].memory_stats()["peak_bytes_in_use"] <= peak(step) + 4096
    """
    output_of(code.format(folder=__file__.rpartition("/")[0]), FERROX_MEMORY_LIMIT=LAYERS * 512 * 8 * 4 // 2)


def test_optimiser_state_passes_through_the_device_a_few_arrays_at_a_time():
    def step(parameters, moments):
        moments = jax.tree.map(lambda m, p: 0.5 * m + p, fetch(moments), parameters)
        return jax.tree.map(lambda p, m: p - 0.25 * m, parameters, moments), moments

    update = jax.jit(step, out_shardings=(ON_DEVICE, ON_HOST), donate_argnums=(0, 1))
    parameters, moments = ([random(32, 32, seed=seed + index) for index in range(4)] for seed in (0, 100))
    expected = jax.jit(lambda p, m: step(*step(p, m)))(parameters, moments)
    state = jax.device_put(parameters), jax.device_put(moments, ON_HOST)
    compiled = update.lower(*state).compile()
    saved = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    state = loaded(*compiled(*state))
    assert_close(state, expected)
    assert {moment.sharding.memory_kind for moment in state[1]} == {"pinned_host"}
    if HAS_A_CARD:
        large = ([jax.ShapeDtypeStruct((1024, 1024), np.float32, sharding=home)] * 24 for home in (ON_DEVICE, ON_HOST))
        memory, size = update.lower(*large).compile().memory_analysis(), 24 * 4 << 20
        on_host = memory.host_argument_size_in_bytes, memory.host_output_size_in_bytes, memory.host_alias_size_in_bytes
        assert (*on_host, memory.host_temp_size_in_bytes, memory.argument_size_in_bytes) == (size, size, size, 0, size)
        assert memory.temp_size_in_bytes <= size / 4


def test_stacked_parameters_and_their_gradients_are_never_whole_on_the_device():
    def loss(weights, x, to_device):
        return lax.scan(jax.checkpoint(lambda x, w: layer(x, to_device(w))), x, weights)[0].sum()

    host, x = random(LAYERS, 32, 32) / 32, random(2, 32)
    weights, gradient = jax.device_put(host, ON_HOST), jax.grad(loss)
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(gradient, static_argnums=2, out_shardings=ON_HOST).lower(weights, x, fetch).compile()
        assert_close(compiled(weights, x), jax.jit(gradient, static_argnums=2)(host, x, jnp.asarray))
    assert not HAS_A_CARD or peak(compiled) < host.nbytes / 2


@pytest.mark.parametrize("steps", [12, 130], ids=["unrolled", "too long to unroll"])
def test_a_scan_streams_its_inputs_and_outputs(steps):
    def run(rows):
        def step(total, row):
            total = total + fetch(row)
            return total, send(total)

        return lax.scan(step, jnp.zeros(256), rows, reverse=True)[1]

    host = np.round(random(steps, 256) * 8)
    rows = jax.device_put(host, ON_HOST)
    compiled = jax.jit(run, out_shardings=ON_HOST).lower(rows).compile()
    np.testing.assert_array_equal(compiled(rows), host[::-1].cumsum(0)[::-1])
    assert not HAS_A_CARD or peak(compiled) < host.nbytes / 2
    assert_identical(rows, host)


@pytest.mark.parametrize("index", [0, 3, 99, -1])
def test_rows_are_clamped_as_on_the_device(index):
    def move(table, index, to_device, to_host):
        rows = to_device(lax.dynamic_slice_in_dim(table, index, 2, allow_negative_indices=False))
        return lax.dynamic_update_slice_in_dim(table, to_host(-rows), index + 1, 0, allow_negative_indices=False)

    host = random(8, 40)
    table = jax.device_put(host, ON_HOST)
    moved = jax.jit(lambda table, index: move(table, index, fetch, send), out_shardings=ON_HOST)(table, index)
    assert_identical(moved, move(host, jnp.asarray(index), jnp.asarray, jnp.asarray))
    assert_identical(table, host)


def in_a_branch(x, to_device, to_host):
    return lax.cond(to_device(x).sum().real > 0, lambda x: to_host(to_device(x) * 2), lambda x: x, x)


def in_a_while_loop(x, to_device, to_host):
    def body(state):
        return state[0] + 1, state[2], to_host(to_device(state[1]) * 2)

    return lax.while_loop(lambda state: state[0] < 1 + to_device(state[1]).shape[0], body, (0, x, x))[1:]


def computed_where_it_lies(x, to_device, to_host):
    return x + x, x.T, x[:, 1], x[1:3], x, x[:0], jnp.concatenate([x, to_host(-to_device(x))])


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("function", [in_a_branch, in_a_while_loop, computed_where_it_lies])
def test_any_op_may_be_given_an_array_on_the_host(function, dtype):
    host = np.abs(random(4, 6)).astype(dtype)
    expected = function(jnp.asarray(host), jnp.asarray, jnp.asarray)
    actual = jax.jit(lambda x: function(x, fetch, send), out_shardings=ON_HOST)(jax.device_put(host, ON_HOST))
    jax.tree.map(assert_identical, actual, expected)


def test_a_constant_is_never_whole_on_the_device():
    compiled = jax.jit(lambda: jnp.full((37, 8192), 3.0), out_shardings=ON_HOST).lower().compile()
    assert_identical(compiled(), np.full((37, 8192), 3, np.float32))
    assert not HAS_A_CARD or peak(compiled) < 37 * 8192 * 4 / 3


def test_each_device_offloads_its_own_part():
    code = """
    import functools, sys
    sys.path.insert(0, {folder!r})
    from test_offloading import *

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    weights, x = random(8, 8, 8) / 8, jax.device_put(random(128, 8), rows)
    kept, offloaded = (jax.jit(jax.grad(functools.partial(scanned, policy))) for policy in (KEEP, OFFLOAD))
    assert_close(offloaded(weights, x), kept(weights, x))
    assert offloaded.lower(weights, x).compile().memory_analysis().host_temp_size_in_bytes == HAS_A_CARD * 4 * x.nbytes
    """
    output_of(code.format(folder=__file__.rpartition("/")[0]), FERROX_DEVICE_COUNT=2)
