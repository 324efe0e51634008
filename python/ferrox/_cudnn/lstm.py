"""`jax.experimental.rnn.lstm`, as one scan for each layer and direction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import rnn

from ferrox._cudnn.dropout import dropout as drop


def lstm(
    x: Array,
    h_0: Array,
    c_0: Array,
    w: Array,
    *,
    seq_lengths: Array,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    precision: Any,
) -> tuple[Array, Array, Array]:
    """Past the end of a sequence the output is zero, and the state stays as it is."""
    arrays = rnn.unpack_lstm_weights(w, input_size, hidden_size, num_layers, bidirectional)
    is_live = (jnp.arange(x.shape[1], dtype=np.int32)[:, None] < seq_lengths)[:, :, None]

    def run(index: int, inputs: Array, is_reversed: bool) -> tuple[tuple[Array, Array], Array]:
        input_weights, hidden_weights, input_bias, hidden_bias = (kind[index] for kind in arrays)

        def step(state: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            (hidden, cell), (projected, is_live) = state, given
            gates = projected + jnp.matmul(hidden, hidden_weights.T, precision=precision).astype(projected.dtype)
            write, keep, candidate, show = jnp.split(gates, 4, axis=-1)
            next_cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
            output = jax.nn.sigmoid(show) * jnp.tanh(next_cell)
            state = jnp.where(is_live, output, hidden), jnp.where(is_live, next_cell, cell)
            return state, jnp.where(is_live, output, 0)

        projected = jnp.matmul(inputs, input_weights.T, precision=precision) + input_bias + hidden_bias
        return lax.scan(step, (h_0[index], c_0[index]), (projected.astype(h_0.dtype), is_live), reverse=is_reversed)

    # What lies past the end of a sequence may be anything, and must not reach the weights' gradient.
    sequence, states = jnp.where(is_live, x.swapaxes(0, 1), 0), []
    directions = (False, True) if bidirectional else (False,)
    for layer in range(num_layers):
        inputs = drop(sequence, dropout, layer, sequence) if layer else sequence
        results = [run(len(directions) * layer + is_reversed, inputs, is_reversed) for is_reversed in directions]
        states += [state for state, _ in results]
        sequence = jnp.concatenate([outputs for _, outputs in results], axis=-1)
    hidden, cell = (jnp.stack(parts) for parts in zip(*states, strict=True))
    return sequence.swapaxes(0, 1).astype(x.dtype), hidden, cell.astype(c_0.dtype)
