"""However attention is spelled, its scores are not stored, and it agrees with XLA's unfused f32."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from spellings import F32, LEAST, SOFTMAXES, Spelling, distances, held_max, normalised, row_max, row_sum
from support import random
from test_attention import assert_agrees_with_xla
from test_convolutions import compile_and_list_thunks

pytestmark = pytest.mark.kernels

IS_CPU = jax.devices()[0].device_kind == "cpu"
# Each device fuses from some number of scores on.
SHORTEST = 726 if IS_CPU else 136
SPELLINGS = [Spelling.of(seed) for seed in range(int(os.environ.get("FERROX_SPELLING_SEEDS", len(SOFTMAXES))))]


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
def test_the_scores_are_not_stored(spelling):
    batch, heads, length = 32, 4, 4096
    assert temporaries(spelling.with_gradients, *spelling.arguments(batch, heads, length)) < batch * heads * length**2


@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
def test_values_and_gradients(spelling):
    check_values(spelling.with_gradients, spelling.arguments(2, 2, SHORTEST))


def check_values(function, types, is_fused=True):
    arguments = [random(*ty.shape, dtype=ty.dtype, seed=seed) for seed, ty in enumerate(types)]
    compiled, thunks = compile_and_list_thunks(function, *arguments)
    assert ("attention" in thunks or "repeat" in thunks) == is_fused
    assert_agrees_with_xla(compiled(*arguments), function, arguments)


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / 4


def without_first_rows(x, filler):
    """The first seven queries see no key."""
    return jnp.where(distances(x) >= 7, x, filler)


def merged_by_log_sum(q, k, v):
    """Ring attention. Some queries see nothing of the second chunk."""
    logits = [scores(q, k[..., ::2, :]), without_first_rows(scores(q, k[..., 1::2, :]), -1e30)]
    log_sums = [jax.nn.logsumexp(x, -1, keepdims=True) for x in logits]
    total = jnp.logaddexp(*log_sums)
    return sum(jax.nn.softmax(logits[i]) @ v[..., i::2, :] * jnp.exp(log_sums[i] - total) for i in range(2))


def online(q, k, v):
    most, total, result = -1e30, 0, 0
    for start in range(2):
        x = scores(q, k[..., start::2, :])
        new = jnp.maximum(most, row_max(x))
        exponentials, decay = jnp.exp(x - new), jnp.exp(most - new)
        most, total = new, total * decay + row_sum(exponentials)
        result = result * decay + exponentials @ v[..., start::2, :]
    return result / total


def with_prefix(q, k, v):
    weights = jax.nn.softmax(jnp.concatenate([scores(q, k[..., ::2, :]), scores(q, k[..., 1::2, :] * 2)], -1))
    half = weights.shape[-1] // 2
    return weights[..., :half] @ v[..., ::2, :] + weights[..., half:] @ v[..., 1::2, :]


def with_two_values(q, k, v):
    weights = jax.nn.softmax(scores(q, k))
    return weights @ v * jnp.cos(weights @ jnp.sin(v + k))


def empty_rows_with_guards(q, k, v):
    x = without_first_rows(scores(q, k), -jnp.inf)
    exponentials = jnp.exp(x - jnp.maximum(held_max(x), -1e30))
    return exponentials @ v / jnp.maximum(row_sum(exponentials), 1e-9)


def empty_rows_with_sinks(q, k, v):
    x = without_first_rows(scores(q, k), -jnp.inf)
    return jax.nn.softmax(jnp.concatenate([x, q[..., :1]], -1))[..., :-1] @ v


def masked_again(filler):
    def attend(q, k, v):
        x = without_first_rows(scores(q, k), filler)
        exponentials = without_first_rows(jnp.exp(x - held_max(x)), 0)
        total = row_sum(exponentials)
        return exponentials / jnp.where(total == 0, 1, total) @ v

    return attend


def filled_rows_by_log_sum(q, k, v):
    """The filler absorbs the logarithm of the sum, so such a row adds up the values and does not average them."""
    x = without_first_rows(scores(q, k), 0.7 * LEAST)
    log_sum = jax.nn.logsumexp(x, -1, keepdims=True)
    return jnp.exp(x - log_sum) @ v * jnp.where(log_sum < 0.6 * LEAST, 0.1, 1)


def with_greatest_logit(q, k, v):
    x = scores(q, k)
    return jax.nn.softmax(x) @ v / lax.stop_gradient(x.max((0, 2, 3)))[:, None, None]


def over_an_image(q, k, v):
    k, v = (x.reshape(*x.shape[:2], 2, -1, 16) for x in (k, v))
    weights = jax.nn.softmax(jnp.einsum("bhqd,bhxyd->bhqyx", q, k) / 4 + k[:, :, None, ..., 0].swapaxes(3, 4), (3, 4))
    return jnp.einsum("bhqyx,bhxyd->bhqd", weights, v)


def with_ones(q, k, v):
    x = scores(q, k)
    sums = jnp.exp(x - held_max(x)) @ jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)
    return sums[..., :-1] / sums[..., -1:]


PROGRAMS = {
    "keys along two axes": over_an_image,
    "chunks merged by their log-sum-exp": merged_by_log_sum,
    "matmuls with two scales and a bias between": lambda q, k, v: (
        jax.nn.softmax(scores(q, k) + jnp.tri(q.shape[2]) - jnp.sin(q) @ v.swapaxes(2, 3) * 0.15) @ v
    ),
    "difference of two softmaxes": lambda q, k, v: (
        (jax.nn.softmax(scores(q, k)) - jnp.tanh(k.mean((0, 2, 3)) + 0.4)[:, None, None] * jax.nn.softmax(scores(v, k)))
        @ v
    ),
    "padded with a zero": lambda q, k, v: jax.nn.softmax(jnp.pad(scores(q, k), [(0, 0)] * 3 + [(1, 0)]))[..., 1:] @ v,
    "sums from a column of ones": with_ones,
    "online softmax": online,
    "concatenated scores": with_prefix,
    "two values": with_two_values,
    "empty rows with guards": empty_rows_with_guards,
    "empty rows with sinks": empty_rows_with_sinks,
    "masked again, infinite": masked_again(-np.inf),
    "masked again, finite": masked_again(-1e30),
    "filled rows by their log-sum-exp": filled_rows_by_log_sum,
    "greatest logit of each head": with_greatest_logit,
    "constant cotangent": lambda q, k, v: jax.grad(lambda q: (jax.nn.softmax(scores(q, k)) @ v).sum())(q),
}


def with_gradients(attend):
    def run(cotangent, *matrices):
        result, pullback = jax.vjp(attend, *matrices)
        return result, pullback(cotangent)

    return run


def matrices(batch, length):
    return [jax.ShapeDtypeStruct((batch, 4, length, 16), F32)] * 4


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    # A second derivative would need the scores.
    run = (lambda _, *rest: PROGRAMS[name](*rest)) if name == "constant cotangent" else with_gradients(PROGRAMS[name])
    assert temporaries(run, *matrices(32, 4096)) < 32 * 4 * 4096**2
    check_values(run, matrices(2, SHORTEST))


def test_the_gradient_of_a_bias_as_large_as_the_scores():
    bias = jax.ShapeDtypeStruct((1, 4, SHORTEST, SHORTEST), F32)
    attend = lambda q, k, v, bias: jax.nn.softmax(scores(q, k) + bias) @ v  # noqa: E731
    check_values(with_gradients(attend), [*matrices(1, SHORTEST), bias])


@pytest.mark.skipif(IS_CPU, reason="the CPU fuses only longer sequences")
@pytest.mark.parametrize("softmax", ["library", "late", "sinks last"])
@pytest.mark.parametrize("heads", ["bhd,bkhd->bhk", "bhgd,bkhd->bhgk"])
def test_one_query(softmax, heads):
    (queries, keys), weights = heads.split("->")[0].split(","), heads.split("->")[1]

    def attend(q, k, v):
        mix = lambda p: jnp.einsum(f"{weights},{keys}->{queries}", p.astype(v.dtype), v)  # noqa: E731
        return SOFTMAXES[softmax](jnp.einsum(heads, q, k).astype(F32) / 4, mix, 2.0)

    sizes = {"b": 4, "h": 8, "g": 2, "k": 2048, "d": 16}
    types = [jax.ShapeDtypeStruct([sizes[axis] for axis in axes], jnp.bfloat16) for axes in (queries, keys, keys)]
    check_values(attend, types)


@pytest.mark.parametrize(
    "weights",
    [
        lambda x: jnp.exp(x - row_max(x)) / (1 + row_sum(jnp.exp(x - row_max(x)))),
        lambda x: normalised(jnp.exp(x - row_max(x))) * row_max(x),
        lambda x: jnp.square(jax.nn.softmax(x)),
        lambda x: jax.nn.softmax(x) + jax.nn.softmax(x, -2),
    ],
    ids=["one added to a shifted sum", "times the maximum", "squared", "along both axes"],
)
def test_what_is_nearly_attention_is_left_alone(weights):
    check_values(with_gradients(lambda q, k, v: weights(scores(q, k)) @ v), matrices(1, SHORTEST), is_fused=False)
