"""What JAX's lowered and compiled programs say about themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from support import output_of, random

X = random(4, 6)


def calls_back(x):
    jax.debug.print("{}", x)
    return jax.pure_callback(np.sin, x, x) * 2


def has_custom_calls(x):
    return jnp.linalg.svd(x)[1] * 2, jax.lax.ragged_dot(x, jnp.ones((2, 6, 3)), jnp.array([1, 3]))


def test_a_lowered_program_counts_every_op_as_written():
    costs = jax.jit(lambda x, w: jnp.tanh(x @ w)).lower(X, random(6, 5)).cost_analysis()
    assert costs == {"flops": 2 * 4 * 6 * 5 + 20, "bytes accessed": 4 * (24 + 30 + 20 + 20 + 20)}


@pytest.mark.parametrize("function", [calls_back, has_custom_calls])
def test_programs_with_calls_have_costs_and_text(function):
    lowered = jax.jit(function).lower(X)
    assert lowered.cost_analysis()["flops"] == lowered.compile().cost_analysis()["flops"] > 0
    assert lowered.compile().as_text().startswith(f"HloModule jit_{function.__name__}")


def test_a_deserialised_program_has_the_same_costs_and_text():
    compiled = jax.jit(has_custom_calls).lower(X).compile()
    saved = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    assert (loaded.as_text(), loaded.cost_analysis()) == (compiled.as_text(), compiled.cost_analysis())


def test_programs_with_sharding_ops_have_costs_and_show_their_thunks():
    code = """
    import jax, numpy as np
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    x = jax.device_put(np.ones((4, 6), np.float32), rows)
    manual = jax.shard_map(lambda x: jax.lax.psum(x * x, "x"), mesh=rows.mesh, in_specs=rows.spec, out_specs=jax.P())
    constrained = lambda x: jax.lax.with_sharding_constraint(x * x, rows).sum(0)
    for function, flops in ((manual, 12), (constrained, 48)):
        lowered = jax.jit(function).lower(x)
        assert lowered.cost_analysis()["flops"] == flops, lowered.cost_analysis()
        text = lowered.compile().as_text()
        assert "kernel" in text and "all-reduce" in text, text
        assert deserialize_and_load(*serialize(lowered.compile())).as_text() == text
    """
    output_of(code, FERROX_DEVICE_COUNT=2)
