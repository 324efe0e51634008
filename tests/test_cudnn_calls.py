"""JAX's calls of cuDNN, for attention and LSTMs, which run on Ferrox's own kernels."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import rnn
from jax.experimental.rnn import lstm
from support import assert_identical, random

Mask = cudnn.MaskType
BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn
BATCH, TOKENS, HEADS, SIZE = 2, 24, 4, 8
Q, K, V, DO = (random(BATCH, TOKENS, heads, SIZE, dtype=BF16, seed=seed) for seed, heads in enumerate([4, 2, 2, 4]))
DISTANCE = np.subtract.outer(*[np.arange(TOKENS)] * 2)


def reference(q, k, v, bias=0.0, seen=True, scale=0.5, modify=lambda logits: logits):
    """The output and the log-sum-exp, in f32. A row that sees no key gives zeros."""
    q, k, v = (jnp.repeat(x.astype(np.float32), HEADS // x.shape[2], 2) for x in (q, k, v))
    logits = modify(jnp.einsum("btnh,bsnh->bnts", q, k) * scale + bias)
    logits = jnp.where(seen, logits, -1e30)
    weights = jax.nn.softmax(logits) * jnp.broadcast_to(seen, logits.shape).any(-1, keepdims=True)
    return jnp.einsum("bnts,bsnh->btnh", weights, v), jax.nn.logsumexp(logits, -1)


def on_xla(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arguments)


def with_gradients(function):
    def both(*arguments):
        output, pull_back = jax.vjp(function, *arguments)
        return output, pull_back(DO.astype(output.dtype))

    return both


def assert_close(actual, expected, tolerance=0.02):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max())


def sequences(offsets, lengths):
    """Which packed sequence each token is in."""
    ids = np.full((BATCH, TOKENS), -1)
    for row, number in np.ndindex(lengths.shape):
        ids[row, offsets[row, number] : offsets[row, number] + max(lengths[row, number], 0)] = number
    return ids


QUERY_LENGTHS, KEY_LENGTHS = np.int32([20, 7]), np.int32([9, 0])
PADDED = (np.arange(TOKENS) < QUERY_LENGTHS[:, None])[:, None, :, None] & (
    np.arange(TOKENS) < KEY_LENGTHS[:, None, None, None]
)
OFFSETS, LENGTHS = np.int32([[0, 5, 16, 24], [2, 12, -1, -1]]), np.int32([[5, 9, 8], [10, -1, -1]])
IDS = sequences(OFFSETS, LENGTHS)
PACKED = ((IDS[:, :, None] == IDS[:, None]) & (IDS[:, :, None] >= 0))[:, None]
PACKING = {"q_offsets": OFFSETS, "kv_offsets": OFFSETS, "q_seqlen": LENGTHS, "kv_seqlen": LENGTHS}
SCATTERED = (random(BATCH, 1, TOKENS, TOKENS) > 0) | (DISTANCE == 0)

VARIANTS = {
    "plain": ({}, True),
    "mask": ({"mask": SCATTERED}, SCATTERED),
    "window": ({"mask_type": Mask.CAUSAL, "sliding_window_length": 5}, (DISTANCE >= 0) & (DISTANCE < 5)),
    "padded": ({"mask_type": Mask.PADDING, "q_seqlen": QUERY_LENGTHS, "kv_seqlen": KEY_LENGTHS}, PADDED),
    "packed": ({"mask_type": Mask.PADDING_CAUSAL, **PACKING}, PACKED & (DISTANCE >= 0)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_and_its_gradients(variant):
    (options, seen), bias = VARIANTS[variant], random(1, HEADS, TOKENS, TOKENS, dtype=BF16)
    ours = with_gradients(functools.partial(cudnn.dot_product_attention, scale=0.5, **options))
    expected = on_xla(with_gradients(lambda *arrays: reference(*arrays, seen)[0]), Q, K, V, bias)
    assert_close(jax.jit(ours)(Q, K, V, bias), expected)


def test_the_public_function_outside_jit():
    options = {"is_causal": True, "local_window_size": (3, 0), "return_residual": True}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jax.nn.dot_product_attention(Q, K, V, implementation="cudnn", **options)
    assert_close(actual, on_xla(functools.partial(jax.nn.dot_product_attention, **options), Q, K, V))


def test_heads_first_in_f16_with_the_residual_of_packed_sequences():
    swapped = [x.swapaxes(1, 2).astype(np.float16) for x in (Q, K, V)]
    options = {"qkv_layout": "BNTH", "mask_type": Mask.PADDING, "return_residual": True, **PACKING}
    output, residual = cudnn.dot_product_attention(*swapped, scale=0.5, **options)
    expected, log_sums = on_xla(lambda: reference(Q, K, V, seen=PACKED))
    assert_close(output.swapaxes(1, 2), expected)
    assert residual.shape == (LENGTHS.size, HEADS, TOKENS)
    assert_close(
        (residual[1, :, :9], residual[3, :, :10]), (np.asarray(log_sums)[0, :, 5:14], np.asarray(log_sums)[1, :, 2:12])
    )


def test_pages():
    order = np.int32([4, 0, 5, 2, 1, 3])
    pools = [x.reshape(6, 8, 2, SIZE)[np.argsort(order)] for x in (K, V)]
    table, lengths = order.reshape(BATCH, 1, 3, 1), np.int32([TOKENS, 11])
    actual = cudnn.paged_attention(
        Q, *pools, np.full_like(lengths, TOKENS), lengths, table, table, scale=0.5, mask_type=Mask.PADDING
    )
    assert_close(actual, on_xla(lambda: reference(Q, K, V, seen=np.arange(TOKENS) < lengths[:, None, None, None])[0]))


@pytest.mark.skipif(
    "score_mod" not in inspect.signature(cudnn.dot_product_attention).parameters, reason="this JAX lacks it"
)
def test_a_function_of_the_scores():
    def cap(logits, limit):
        return limit * jnp.tanh(logits / limit)

    actual = cudnn.dot_product_attention(Q, K, V, score_mod_args=(jnp.float32(2),), scale=0.5, score_mod=cap)
    assert_close(actual, on_xla(lambda: reference(Q, K, V, modify=lambda logits: cap(logits, 2))[0]))


def test_dropout_repeats_for_the_same_inputs_and_varies_with_them():
    # With equal scores and the identity as values, the output is the mask.
    keys, values = np.zeros((1, 32, 1, 32), BF16), np.eye(32, dtype=BF16)[None, :, None]

    def kept(data, seed=1):
        query = random(1, 32, 4, 32, dtype=BF16, seed=data)
        return np.asarray(cudnn.dot_product_attention(query, keys, values, dropout_rate=0.25, seed=seed), np.float32)

    first = kept(0)
    assert_identical(kept(0), first)
    np.testing.assert_allclose(np.unique(first), [0, 1 / 24], rtol=0.01)
    assert abs((first == 0).mean() - 0.25) < 0.03
    assert min((kept(1) != first).mean(), (kept(0, seed=2) != first).mean()) > 0.3


def test_fp8_scales_its_arrays_and_reports_their_greatest_magnitudes():
    descales = {"descale_q": 1 / 2, "descale_k": 1 / 4, "descale_v": 2, "descale_dO": 1 / 8}
    scales = {"scale_o": 4, "scale_dQ": 64, "scale_dK": 32, "scale_dV": 16}
    given = dict.fromkeys(cudnn.fp8_params_keys, 1) | descales | scales
    parameters = {name: np.full((1, 1, 1, 1), value, np.float32) for name, value in given.items()}
    *stored, cotangent = (x.astype(FP8) for x in (Q, K, V, DO))

    def ours(q, k, v, parameters):
        return cudnn.dot_product_attention(
            q, k, v, fp8_params=parameters, scale=0.5, mask_type=Mask.CAUSAL, use_fp8=True
        )

    @jax.jit
    def both(*arguments):
        results, pull_back = jax.vjp(ours, *arguments)
        return results, pull_back((cotangent, *results[1:]))

    def theirs(*arrays):
        *arrays, cotangent = (x.astype(np.float32) * by for x, by in zip(arrays, descales.values(), strict=True))
        bias = jnp.zeros((BATCH, HEADS, TOKENS, TOKENS))
        output, pull_back = jax.vjp(lambda *arrays: reference(*arrays, DISTANCE >= 0)[0], *arrays, bias)
        return output, *pull_back(cotangent)

    (output, greatest_weight, greatest_output), (*gradients, maxima) = both(*stored, parameters)
    expected = [np.asarray(x) for x in on_xla(theirs, *stored, cotangent)]
    assert {x.dtype for x in (output, *gradients)} == {np.dtype(FP8)}
    # An fp8 number has four significant bits.
    assert_close([output, *gradients], [x * by for x, by in zip(expected, scales.values(), strict=False)], 2**-4)
    found = [greatest_output, *(maxima[f"amax_d{name}"] for name in "QKVP")]
    assert_close(found, [abs(x).max(keepdims=True) for x in expected])
    # The first query sees one key.
    assert_close(greatest_weight, np.ones((1, 1, 1, 1)))


@pytest.mark.kernels
@pytest.mark.parametrize("variant", ["causal", "packed", "dropout", "fp8"])
def test_training_stores_no_scores(variant):
    batch, tokens, heads = 8, 4096, 8
    array = jax.ShapeDtypeStruct((batch, tokens, heads, 128), FP8 if variant == "fp8" else BF16)
    lengths, offsets = jnp.full((batch, 3), 1000), jnp.tile(jnp.arange(4) * 1024, (batch, 1))
    options = {
        "causal": {},
        "packed": {"q_offsets": offsets, "kv_offsets": offsets, "q_seqlen": lengths, "kv_seqlen": lengths},
        "dropout": {"dropout_rate": 0.1},
        "fp8": {"use_fp8": True, "fp8_params": dict.fromkeys(cudnn.fp8_params_keys, jnp.ones((1, 1, 1, 1)))},
    }[variant]

    def step(*arrays):
        attend = functools.partial(cudnn.dot_product_attention, mask_type=Mask.CAUSAL, **options)
        results, pull_back = jax.vjp(attend, *arrays)
        return results, pull_back(results)

    temporaries = jax.jit(step).lower(array, array, array).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < batch * heads * tokens**2


def test_what_cudnn_refuses_is_refused():
    with pytest.raises(NotImplementedError, match="fp16"):
        cudnn.dot_product_attention(*(x.astype(np.float32) for x in (Q, K, V)))
    with pytest.raises(NotImplementedError, match=r"ALIBI.*bias"):
        cudnn.dot_product_attention(Q, K, V, mask_type=Mask.ALIBI)
    with pytest.raises(ValueError, match="3 heads"):
        cudnn.dot_product_attention(Q[:, :, :3], K, V)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_lstm_and_its_gradients(bidirectional):
    sizes = {"input_size": 3, "hidden_size": 4, "num_layers": 2, "bidirectional": bidirectional}
    states, lengths = random(2, 2 + 2 * bidirectional, 3, 4), np.int32([5, 1, 3])
    arrays = random(3, 5, 3), *states, random(rnn.get_num_params_in_lstm(**sizes)) / 2

    def ours(*arrays):
        return lstm(*arrays, lengths, dropout=0.0, precision=jax.lax.Precision.HIGHEST, **sizes)

    def theirs(*arrays):
        return rnn.lstm_ref(*arrays[:3], *rnn.unpack_lstm_weights(arrays[3], **sizes), lengths, dropout=0.0, **sizes)

    def step(function, *arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return results, pull_back(results)

    expected = on_xla(functools.partial(step, theirs), *arrays)
    assert_close(jax.jit(functools.partial(step, ours))(*arrays), expected, 1e-5)
    assert_close(jax.jit(ours)(*arrays), expected[0], 1e-5)


def test_lstm_drops_out_between_layers_alone():
    def outputs(layers, dropout):
        weights, state = random(rnn.get_num_params_in_lstm(3, 4, layers, False)), random(layers, 2, 4)
        arrays = random(2, 5, 3), state, state, weights, np.int32([5, 5])
        return np.asarray(jax.jit(lambda: lstm(*arrays, 3, 4, layers, dropout, False)[0])())

    assert_identical(outputs(1, 0.5), outputs(1, 0.0))
    assert abs(outputs(2, 0.5) - outputs(2, 0.0)).max() > 0.01
