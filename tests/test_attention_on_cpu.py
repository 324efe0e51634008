"""On the CPU, large attention becomes loops over blocks of scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random
from test_attention import (
    F16,
    F32,
    LOGITS,
    arrays,
    assert_agrees_with_xla,
    attention,
    causal,
    distances,
    with_gradients,
)
from test_convolutions import compile_and_list_thunks

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(jax.devices()[0].device_kind != "cpu", reason="a GPU has fused kernels"),
]


def check(function, *arguments, loops=2):
    compiled, thunks = compile_and_list_thunks(function, *arguments)
    assert thunks.count("repeat") >= loops
    assert_agrees_with_xla(compiled(*arguments), function, arguments)


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 1451, "heads": 1, "features": 16, "values": 8, "dtype": F32},
        {"queries": 50, "keys": 3000, "batch": 2, "heads": 7, "features": 8, "dtype": F16},
        {"queries": 128, "batch": 22, "heads": 6, "features": 8},
    ],
    ids=str,
)
def test_blocks_of_queries_and_of_heads(sizes):
    check(with_gradients(attention(causal)), *arrays(**sizes))


@pytest.mark.parametrize("logits", ["soft cap", "queries that see no key"])
def test_logits(logits):
    check(with_gradients(attention(LOGITS[logits])), *arrays(F32, queries=1024, features=8))


def test_dropout_a_bias_and_empty_rows():
    def attend(q, k, v, bias, keep):
        def softmax(x):
            return jnp.where(keep, jax.nn.softmax(x, where=distances(x) >= 5) / 0.8, 0)

        return attention(jnp.add, softmax)(q, k, v, bias)

    terms = random(2, 1, 1025), random(1, 2, 1025, 1025) > -0.8
    check(with_gradients(attend), *arrays(F32, queries=1025, features=8), *terms)


def test_a_branch_with_only_effects_may_precede_the_last_matmul():
    calls = []

    def attend(q, k, v):
        weights = jax.nn.softmax(q @ k.T)
        jax.lax.cond(q[0, 0] < 99, lambda: jax.debug.callback(lambda: calls.append(1)), lambda: None)
        return weights @ v

    check(attend, *(random(1500, 8, seed=seed) for seed in range(3)), loops=1)
    jax.effects_barrier()
    assert calls


def test_heads_that_share_their_keys():
    def attend(q, k, v, lengths):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, key_value_seq_lengths=lengths)

    matrices = arrays(F32, batch=2, queries=512, heads=4, key_heads=2, features=8)
    check(with_gradients(attend), *matrices, np.array([512, 50], np.int32))
