"""Trains a small transformer to sort digits. It is plain JAX, and runs on any platform.

JAX_PLATFORMS=ferrox python examples/train_transformer.py
"""

import argparse
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any

DIGITS, LENGTH = 10, 8
WIDTH, HEADS, LAYERS = 64, 4, 2
BATCH, PEAK_RATE = 32, 3e-3


def make_batch(rng: np.random.Generator, size: int) -> np.ndarray:
    """Rows of random digits, each followed by the same digits in order."""
    digits = rng.integers(DIGITS, size=(size, LENGTH), dtype=np.int32)
    return np.concatenate([digits, np.sort(digits)], axis=1)


def make_parameters(rng: np.random.Generator) -> Tree:
    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    def layer() -> Tree:
        return {
            "qkv": matrix(WIDTH, 3 * WIDTH),
            "out": matrix(WIDTH, WIDTH),
            "up": matrix(WIDTH, 4 * WIDTH),
            "down": matrix(4 * WIDTH, WIDTH),
        }

    return {
        "tokens": matrix(DIGITS, WIDTH),
        "positions": matrix(2 * LENGTH - 1, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": matrix(WIDTH, DIGITS),
    }


def normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def predict(parameters: Tree, tokens: jax.Array) -> jax.Array:
    """The logits of each sorted digit, given all that comes before it."""
    x = parameters["tokens"][tokens[:, :-1]] + parameters["positions"]
    for layer in parameters["layers"]:
        heads = (normalise(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normalise(x) @ layer["up"]) @ layer["down"]
    return normalise(x[:, LENGTH - 1 :]) @ parameters["head"]


def cross_entropy(parameters: Tree, tokens: jax.Array) -> jax.Array:
    targets = jax.nn.one_hot(tokens[:, LENGTH:], DIGITS)
    return -jnp.mean(jnp.sum(targets * jax.nn.log_softmax(predict(parameters, tokens)), axis=-1))


def adam_step(state: Tree, tokens: jax.Array, step: jax.Array, rate: jax.Array) -> tuple[Tree, jax.Array]:
    parameters, mean, square = state
    loss, gradient = jax.value_and_grad(cross_entropy)(parameters, tokens)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, gradient)
    rate *= jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    parameters = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-8), parameters, mean, square)
    return (parameters, mean, square), loss


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small transformer to sort digits.")
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    device = jax.devices()[0]
    rng = np.random.default_rng(0)
    parameters = make_parameters(rng)
    print(f"Device:   {device.device_kind} (platform {device.platform}, jax {jax.__version__})")
    print(f"Model:    {LAYERS} layers, {sum(p.size for p in jax.tree.leaves(parameters)):,} parameters")

    state = jax.device_put((parameters, *(jax.tree.map(np.zeros_like, parameters) for _ in range(2))))
    lowered = jax.jit(adam_step, donate_argnums=0).lower(state, make_batch(rng, BATCH), 1.0, PEAK_RATE)
    start = time.perf_counter()
    train = lowered.compile()
    print(f"Compile:  {time.perf_counter() - start:.2f} s\n")

    seconds = []
    for step in range(1, steps + 1):
        tokens, rate = make_batch(rng, BATCH), PEAK_RATE * min(step / 20, 1 - (step - 1) / steps)
        start = time.perf_counter()
        state, loss = jax.block_until_ready(train(state, tokens, float(step), rate))
        seconds.append(time.perf_counter() - start)
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            bar = "#" * (20 * step // steps)
            print(f"[{bar:20}] step {step:4}  loss {float(loss):.4f}  {seconds[-1] * 1e3:7.2f} ms", flush=True)
    print(f"\nStep:     {statistics.median(seconds) * 1e3:.2f} ms (median)")

    tokens = make_batch(rng, 256)
    guesses = np.asarray(jax.jit(lambda p, t: predict(p, t).argmax(-1))(state[0], tokens))
    print(f"Sorted:   {(guesses == tokens[:, LENGTH:]).all(axis=1).mean():.1%} of 256 new rows")
    print(f"Example:  {tokens[0, :LENGTH]} -> {guesses[0]}")


if __name__ == "__main__":
    main()
