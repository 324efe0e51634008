"""cuDNN's attention in 16 bits. The parameters are those of JAX's own function, after it has checked them.

Axes are named b for the batch, t for queries, s for keys, n for heads, and h for the head's size. With grouped heads,
k counts the heads of the keys and g the queries' heads for each.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ferrox._cudnn.dropout import dropout

# JAX's number for the layout that has the heads before the tokens.
_HEADS_FIRST = 1
# With the least float as its mask, a kernel may skip a tile whatever its scores are.
_MASKED = np.finfo(np.float32).min


def in_layout(array: Array, layout: int) -> Array:
    """Converts between `layout` and tokens before heads, in either direction."""
    return array.swapaxes(1, 2) if layout == _HEADS_FIRST else array


def scores(query: Array, key: Array) -> Array:
    """`bnts`, in f32. Naming the algorithm keeps the matmuls of the gradient in 16 bits too."""
    presets = lax.DotAlgorithmPreset
    algorithm = presets.F16_F16_F32 if query.dtype == jnp.float16 else presets.BF16_BF16_F32
    (batch, tokens, heads, size), key_heads = query.shape, key.shape[2]
    if heads % key_heads:
        raise ValueError(f"The {heads} heads of the queries are no multiple of the {key_heads} of the keys")
    grouped = query.reshape(batch, tokens, key_heads, -1, size)
    products = jnp.einsum("btkgh,bskh->bkgts", grouped, key, precision=algorithm, preferred_element_type=jnp.float32)
    return products.reshape(batch, heads, tokens, -1)


def weighted_sum(weights: Array, value: Array) -> Array:
    """`btnh`, from weights that are `bnts`."""
    batch, heads, tokens, keys = weights.shape
    grouped = weights.astype(value.dtype).reshape(batch, value.shape[2], -1, tokens, keys)
    return jnp.einsum("bkgts,bskh->btkgh", grouped, value, precision="default").reshape(batch, tokens, heads, -1)


def masked(logits: Array, is_seen: Array) -> Array:
    return jnp.where(is_seen, logits, _MASKED)


def _places(tokens: int, lengths: Array | None, offsets: Array) -> tuple[Array, Array]:
    """For each `bt`, the sequence that it is in, or -1 for padding, and its position there."""
    position = jnp.arange(tokens, dtype=np.int32)[None]
    if lengths is None:
        return jnp.zeros_like(position), position
    if offsets.size == 0:
        return jnp.where(position < lengths[:, None], np.int32(0), np.int32(-1)), position
    # Several sequences are packed into a row. Those that the row lacks have a length of -1.
    starts = offsets[:, :-1, None]
    is_inside = (starts <= position) & (position < starts + lengths[:, :, None])
    numbers = jnp.arange(lengths.shape[1], dtype=np.int32)[:, None]
    return jnp.where(is_inside, numbers, -1).max(1), position - jnp.where(is_inside, starts, 0).max(1)


def _unpaged(pool: Array, table: Array) -> Array:
    if table.size == 0:
        return pool
    return pool[table[:, 0, :, 0]].reshape(table.shape[0], -1, *pool.shape[2:])


def _by_sequence(rows: Array, offsets: Array) -> Array:
    """Gives each packed sequence a `bnt` array's row of its own, which starts with its first token."""
    _, heads, tokens = rows.shape
    positions = jnp.clip(offsets[:, :-1, None, None] + jnp.arange(tokens, dtype=np.int32), 0, tokens - 1)
    return jnp.take_along_axis(rows[:, None], positions, axis=-1).reshape(-1, heads, tokens)


def attend(
    *,
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    q_seqlen: Array,
    kv_seqlen: Array,
    q_offsets: Array,
    kv_offsets: Array,
    page_table_k: Array,
    page_table_v: Array,
    scale: float,
    seed: int,
    dropout_rate: float,
    mask_type: Any,
    layout: int,
    sliding_window_length: int | None,
    return_residual: bool,
    score_mod: Callable[..., Array] | None = None,
    score_mod_args: Sequence[Array] = (),
) -> Array | tuple[Array, Array]:
    """An array that was left out is empty. The residual is the log-sum-exp of each `bnt`, and has no gradient."""
    if mask_type.name == "ALIBI":
        raise NotImplementedError("Ferrox has no MaskType.ALIBI. Pass the slopes times the distances as `bias`")
    query, key, value = (in_layout(array, layout) for array in (query, key, value))
    key, value = _unpaged(key, page_table_k), _unpaged(value, page_table_v)

    logits = scores(query, key) * jnp.asarray(scale, np.float32)
    if bias.size:
        logits += bias.astype(np.float32)
    if score_mod:
        logits = score_mod(logits, *score_mod_args)

    is_padded = "PADDING" in mask_type.name or q_offsets.size > 0
    query_sequence, query_position = _places(query.shape[1], q_seqlen if is_padded else None, q_offsets)
    key_sequence, key_position = _places(key.shape[1], kv_seqlen if is_padded else None, kv_offsets)
    distance = query_position[:, None, :, None] - key_position[:, None, None]
    if is_padded:
        logits = masked(logits, query_sequence[:, None, :, None] == key_sequence[:, None, None])
    if "CAUSAL" in mask_type.name or sliding_window_length is not None:
        logits = masked(logits, distance >= 0)
    if sliding_window_length is not None:
        logits = masked(logits, distance < sliding_window_length)

    output = weighted_sum(dropout(jax.nn.softmax(logits), dropout_rate, seed, query), value)
    if is_padded:
        has_keys = jnp.take_along_axis(kv_seqlen.reshape(len(query), -1), query_sequence, axis=1, mode="clip") > 0
        output = jnp.where(((query_sequence >= 0) & has_keys)[:, :, None, None], output, 0)
    output = in_layout(output, layout)
    if not return_residual:
        return output
    log_sums = lax.stop_gradient(jax.nn.logsumexp(logits, axis=-1))
    return output, _by_sequence(log_sums, q_offsets) if q_offsets.size else log_sums
