"""Attention, however it is written, becomes fused kernels that agree with XLA's unfused f32."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize
from support import assert_identical, random

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
TOLERANCES = {BF16: 2.5e-2, F16: 4e-3, F32: 2e-3}

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(jax.devices()[0].device_kind == "cpu", reason="the CPU has loops in place of these kernels"),
]


def attention(logits=lambda s: s, softmax=jax.nn.softmax):
    def attend(q, k, v, *terms):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) / math.sqrt(q.shape[-1])
        return jnp.einsum("bhqk,bkhd->bqhd", softmax(logits(scores, *terms)).astype(v.dtype), v)

    return attend


def distances(scores):
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])


def causal(scores):
    return jnp.where(distances(scores) >= 0, scores, -1e30)


def plain_softmax(x):
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def with_gradients(attend, wanted=(0, 1, 2)):
    def run(cotangent, *arguments):
        result, pullback = jax.vjp(lambda *matrices: attend(*matrices, *arguments[3:]), *arguments[:3])
        gradients = pullback(cotangent)
        return result, [gradients[position] for position in wanted]

    return run


def arrays(dtype=BF16, batch=1, queries=192, keys=None, heads=2, key_heads=None, features=32, values=None):
    """A cotangent, queries, keys and values."""
    keys, key_heads, values = keys or queries, key_heads or heads, values or features
    shapes = [
        (queries, heads, values),
        (queries, heads, features),
        (keys, key_heads, features),
        (keys, key_heads, values),
    ]
    return [random(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def check(function, *arguments, kernels=2):
    compiled = jax.jit(function).lower(*arguments).compile()
    names = set(re.findall(rb"\.entry (attention\w*)", serialize(compiled)[0]))
    # Gradients take one more kernel where dQ cannot share that of dK and dV.
    assert min(len(names), 2) == kernels
    assert_agrees_with_xla(compiled(*arguments), function, arguments)


def assert_agrees_with_xla(actual, function, arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*[x.astype(F32) if x.dtype in (BF16, F16) else x for x in arguments])
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        theirs = np.asarray(theirs)
        limit = TOLERANCES[arguments[0].dtype.type] * np.abs(np.nan_to_num(theirs)).max()
        np.testing.assert_allclose(np.asarray(ours).astype(F32), theirs, rtol=0, atol=limit)


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 384, "heads": 1, "features": 128},
        {"queries": 300, "heads": 1, "features": 64, "dtype": F16},
        {"queries": 270, "heads": 1, "features": 40, "values": 72, "dtype": F32},
        {"queries": 50, "keys": 333, "batch": 2, "features": 80, "values": 24},
        {"queries": 290, "keys": 77, "heads": 3, "features": 8},
        {"queries": 256, "heads": 1, "features": 256},
        {"queries": 256, "heads": 1, "features": 128, "dtype": F32},
        {"queries": 270, "heads": 1, "features": 26, "values": 7},
        {"queries": 16, "batch": 70, "heads": 4},
        {"queries": 49, "batch": 10, "heads": 3, "dtype": F16},
        {"queries": 1000, "keys": 70, "heads": 1},
    ],
    ids=str,
)
def test_sizes_and_types(sizes):
    check(with_gradients(attention(causal)), *arrays(**sizes))


LOGITS = {
    "no mask": lambda s: s,
    "window": lambda s: jnp.where(abs(distances(s)) > 40, -jnp.inf, s),
    "added mask": lambda s: s + (1 - (distances(s) >= 0).astype(F32)) * -1e9,
    "mild mask": lambda s: jnp.where(distances(s) >= 0, s, -2.0),
    "soft cap": lambda s: causal(3 * jnp.tanh(s / 3)),
    "linear bias": lambda s: causal(s - 0.05 * distances(s)),
    "negative scale": lambda s: causal(-s),
    "keys that no query sees": lambda s: jnp.where(jnp.arange(320) < 100, s, -1e30),
    "queries that see no key": lambda s: jnp.where(distances(s) >= 70, s, jnp.finfo(F32).min),
}


@pytest.mark.parametrize("logits", LOGITS)
def test_logits(logits):
    check(with_gradients(attention(LOGITS[logits])), *arrays(queries=320, heads=1))


@pytest.mark.parametrize("seed", range(12))
def test_random_tilings(seed, monkeypatch):
    monkeypatch.setenv("FERROX_RANDOM_SCHEDULES", str(seed))
    logits = list(LOGITS.values())[seed % len(LOGITS)]
    sizes = {"queries": [130, 290][seed % 2], "keys": 320, "features": [32, 72, 128][seed % 3], "values": 16}
    check(with_gradients(attention(logits)), *arrays(**sizes))


def test_long_wide_heads_compute_their_scores_once_for_all_gradients():
    def kernels(*shape):
        compiled = jax.jit(with_gradients(attention(causal))).lower(*[jax.ShapeDtypeStruct(shape, BF16)] * 4).compile()
        return set(re.findall(rb"\.entry attention_(\w*)kernel", serialize(compiled)[0]))

    assert kernels(2, 8192, 16, 128) == {b"", b"flags_", b"gradient_"}
    assert kernels(64, 100, 16, 64) == {b"", b"gradient_"}
    assert kernels(2, 4096, 16, 64) == {b"", b"query_gradient_", b"key_value_gradient_"}


def test_heads_of_512_run_as_a_loop_over_blocks(monkeypatch):
    # Only huge scores are usually worth such a loop, but random schedules use it wherever they can.
    monkeypatch.setenv("FERROX_RANDOM_SCHEDULES", "0")
    check(with_gradients(attention(causal)), *arrays(queries=256, heads=1, features=512), kernels=0)
    monkeypatch.delenv("FERROX_RANDOM_SCHEDULES")
    long = [jax.ShapeDtypeStruct((1, 65536, 1, 512), BF16)] * 4
    plan = jax.jit(with_gradients(attention(causal))).lower(*long).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 2**30


def test_a_gap_between_a_window_and_global_keys_is_not_read():
    def sparse(s):
        return jnp.where((abs(distances(s) + 576) < 40) | (jnp.arange(640) < 8), s, -1e30)

    _, q, k, v = arrays(queries=128, keys=640, heads=1)
    poisoned = np.where((abs(np.arange(640) - 320) < 150)[:, None, None], np.nan, v).astype(BF16)
    assert_agrees_with_xla(jax.jit(attention(sparse))(q, k, poisoned), attention(sparse), [q, k, v])


def buckets(scores, table):
    far = 8 + jnp.log2(jnp.maximum(abs(distances(scores)), 8)).astype(jnp.int32)
    return scores + table[jnp.where(abs(distances(scores)) < 8, abs(distances(scores)), far)].transpose(2, 0, 1)


FROM_INDICES = {
    "buckets of distances": buckets,
    "a table of signed distances": lambda s, table: causal(s + table[jnp.clip(distances(s), -9, 20) + 9, 0]),
    "logarithm of distances": lambda s, table: s - table[0, :, None, None] * jnp.log1p(abs(distances(s))),
    "slopes": lambda s, table: causal(s - table[0, :, None, None] / 999 * distances(s)),
    "dilated": lambda s, _: jnp.where(distances(s) % 3 == 0, s, -1e30),
    "chunks": lambda s, _: jnp.where(jnp.arange(s.shape[-2])[:, None] // 99 >= jnp.arange(s.shape[-1]) // 99, s, -1e30),
}


@pytest.mark.parametrize("logits", FROM_INDICES)
def test_what_follows_from_indices_is_not_stored(logits):
    long = [jax.ShapeDtypeStruct((1, 65536, 2, 32), BF16)] * 4
    plan = jax.jit(with_gradients(attention(FROM_INDICES[logits]))).lower(*long, random(32, 2)).compile()
    assert plan.memory_analysis().temp_size_in_bytes < 65536**2 / 64


def test_a_bias_that_is_read_by_its_diagonals():
    arguments = arrays(queries=1300, keys=3300, heads=1, features=8)
    check(
        with_gradients(attention(lambda s, t: s + t[jnp.clip(distances(s) // 99, -19, 9) + 19]), [1]),
        *arguments,
        random(29),
    )


def test_repeated_heads_under_a_cotangent_that_is_constant():
    def total(q, k, v):
        return attention(causal)(q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2)).astype(F32).sum()

    check(jax.grad(total, (0, 1, 2)), *arrays(queries=130, heads=4, key_heads=2)[1:])


def test_scores_that_are_asked_for_in_f32():
    def attend(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) / 6
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(causal(scores)).astype(v.dtype), v)

    check(with_gradients(attend), *arrays())


def test_repeated_heads():
    def attend(q, k, v):
        return attention(causal)(q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2))

    check(with_gradients(attend), *arrays(queries=130, heads=4, key_heads=2))


def test_rows_of_minus_infinity_are_nan():
    check(attention(lambda s: jnp.where(distances(s) >= 3, s, -jnp.inf)), *arrays(queries=320)[1:], kernels=1)


def test_masks_and_biases_that_are_arguments():
    mask, bias = np.tril(random(2, 1, 271, 271) > -1), random(271, 271)
    check(
        with_gradients(attention(lambda s, m, b: jnp.where(m, s + b, -1e9))), *arrays(batch=2, queries=271), mask, bias
    )


def test_a_bias_that_masks_every_key_that_the_mask_leaves():
    padding = np.where(np.arange(320) < 90, -1e30, 0).astype(F32)
    check(with_gradients(attention(lambda s, bias: causal(s + bias))), *arrays(queries=320), padding)


def test_the_maximum_need_not_be_held_constant():
    check(with_gradients(attention(causal, plain_softmax)), *arrays())


def test_a_softmax_that_is_told_where_gives_zeros_for_empty_rows():
    check(with_gradients(attention(softmax=lambda x: jax.nn.softmax(x, where=distances(x) >= 5))), *arrays())


def test_logits_that_are_not_finite_at_zero():
    cotangent, *matrices = arrays(F32, queries=190)
    check(with_gradients(attention(jnp.sqrt)), cotangent, abs(matrices[0]), abs(matrices[1]), matrices[2])


def test_row_maxima_that_keep_rising():
    check(with_gradients(attention(lambda s: s + jnp.arange(320) / 20)), *arrays(F16, queries=320, heads=1))


def test_the_other_derivative_of_softmax():
    with jax.softmax_custom_jvp(True):
        check(with_gradients(attention(causal)), *arrays())


def test_rematerialised():
    check(with_gradients(jax.checkpoint(attention(causal))), *arrays())


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient(wanted):
    check(with_gradients(attention(causal), [wanted]), *arrays(), kernels=2)


def test_dropout():
    def attend(q, k, v, keep):
        return attention(causal, lambda x: jnp.where(keep, jax.nn.softmax(x) / 0.8, 0))(q, k, v)

    check(with_gradients(attend), *arrays(), random(1, 2, 192, 192) > -0.8)


def test_axes_in_any_order():
    def attend(q, k, v):
        q, k, v = q[0].transpose(1, 2, 0), k[0].transpose(2, 0, 1), v[0].transpose(2, 1, 0)
        weights = jax.nn.softmax(jnp.einsum("dkh,hdq->khq", k * 0.2, q), axis=0)
        return jnp.einsum("khq,dhk->qhd", weights, v)[None]

    check(with_gradients(attend), *arrays())


def test_slices_of_one_projection():
    check(
        lambda x: attention(causal)(*(part.reshape(1, 192, 2, 32) for part in jnp.split(x, 3, -1))),
        random(1, 192, 192, dtype=BF16),
        kernels=1,
    )


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_jax(key_heads):
    def attend(q, k, v, lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "local_window_size": (100, 0)}
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, **options)

    check(
        with_gradients(attend), *arrays(batch=2, queries=96, heads=4, key_heads=key_heads), np.array([96, 50], np.int32)
    )


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("module", ["flax.linen", "flax.nnx"])
def test_flax(module, dtype):
    flax = pytest.importorskip(module)

    def attend(q, k, v):
        mask, key = flax.make_causal_mask(q[..., 0, 0]), jax.random.key(0)
        return flax.dot_product_attention(q, k, v, mask=mask, dropout_rate=0.25 * (dtype == F32), dropout_rng=key)

    check(with_gradients(attend), *arrays(dtype))


def test_equinox():
    layer = pytest.importorskip("equinox").nn.MultiheadAttention(2, 64, key=jax.random.key(0))
    layer = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, layer)
    attend = jax.vmap(lambda q, k, v: layer(q, k, v, mask=jnp.tri(192, dtype=bool)))
    check(with_gradients(attend), *[x.reshape(1, 192, 64) for x in arrays(F32)])


def test_layers_in_a_loop():
    def attend(q, k, v):
        layer = jax.checkpoint(lambda x, _: (attention(causal)(x, k, v), None))
        return jax.lax.scan(layer, q, length=2)[0]

    check(with_gradients(attend), *arrays(queries=288, heads=1))


def test_what_needs_the_scores_is_left_alone():
    check(attention(softmax=lambda x: jax.nn.softmax(x).cumsum(-1)), *arrays()[1:], kernels=0)


def test_the_same_bits_every_time():
    run, arguments = jax.jit(with_gradients(attention(causal))), arrays(queries=320, heads=1)
    jax.tree.map(assert_identical, run(*arguments), run(*arguments))
