"""Seeded random JAX programs.

A program nests matmuls, convolutions, attention, gathers, scatters and sorts in `scan`, `while_loop`, `cond` and
`vmap`, under `grad` or `jvp`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

T = TypeVar("T")
Shape = tuple[int, int]
Arguments = Sequence[Array]
Host = list[NDArray[Any]]
Binary = Callable[[Array, Array], Array]
# Maps a matrix to another of its shape, so that any block can be the body of any other.
Block = Callable[[Arguments, Array], Array]
Inner = Callable[[Shape], Block]

SMALL_SIDES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33)
LARGE_SIDES = (8, 16, 40, 64, 96, 128, 130, 200, 256, 264)


class Generator:
    """Draws blocks, and collects the arguments that they read."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.mode = self.choice(["int32", "int32", "highest", "highest", "highest", "default", "bfloat16", "float16"])
        self.is_exact = self.mode == "int32"
        self.transform = "plain" if self.is_exact else self.choice(["plain", "grad", "grad", "jvp"])
        self.sides = self.choice([SMALL_SIDES, SMALL_SIDES, LARGE_SIDES])
        self.arguments: Host = []
        self.names: list[str] = []

    def choice(self, options: Sequence[T]) -> T:
        return options[int(self.random.integers(len(options)))]

    def flip(self) -> bool:
        return self.choice([False, True])

    def argument(self, array: NDArray[Any]) -> int:
        self.arguments.append(array)
        return len(self.arguments) - 1

    def integers(self, low: int, high: int, *shape: int) -> int:
        return self.argument(self.random.integers(low, high, shape, np.int32))

    def numbers(self, *shape: int, fan_in: int = 1) -> int:
        """An argument scaled so that a sum of `fan_in` products keeps its size."""
        if self.is_exact:
            return self.integers(-9, 10, *shape)
        return self.argument(np.asarray(self.random.normal(size=shape) / math.sqrt(fan_in), np.float32))

    def squash(self, x: Array) -> Array:
        return x % 1009 - 504 if self.is_exact else jnp.tanh(x)

    def narrow(self, x: Array) -> Array:
        """A factor in the mode's type. The reference's stay in f64."""
        return x.astype(self.mode) if self.mode.endswith("float16") and x.dtype == jnp.float32 else x

    def einsum(self, subscripts: str, x: Array, y: Array) -> Array:
        return jnp.einsum(subscripts, self.narrow(x), self.narrow(y)).astype(x.dtype)

    def block(self, shape: Shape, depth: int) -> Block:
        if depth == 0:
            leaves = ["pointwise", "reduction", "matmul", "matmul", "shift", "gather", "scatter", "window", "order"]
            name, inner = self.choice([*leaves, "convolution"]), []
        else:
            names = ["chain", "chain", "fork", "fork", "view", "vmap", "cond", "fori", "rows", "recurrence", "layers"]
            names += ["while_loop"] * 2 * (self.transform != "grad") + ["attention"] * (not self.is_exact)
            name, inner = self.choice(names), [lambda part: self.block(part, depth - 1)]
        self.names.append(name)
        block: Block = getattr(self, name)(shape, *inner)
        return block

    def pointwise(self, shape: Shape) -> Block:
        scale, mask = self.numbers(*(self.choice([1, side]) for side in shape)), self.integers(0, 2, *shape)
        exact: list[Binary] = [jnp.maximum, jnp.bitwise_xor, jnp.multiply, lambda x, y: x // (abs(y) + 1)]
        smooth: list[Binary] = [jnp.multiply, jnp.logaddexp]
        smooth += [lambda x, y: jax.nn.gelu(x + y), lambda x, y: jax.nn.sigmoid(x) * y]
        op = self.choice(exact if self.is_exact else smooth)
        return lambda a, x: jnp.where(a[mask] > 0, op(x, a[scale]), x)

    def reduction(self, shape: Shape) -> Block:
        axis = self.choice([0, 1])
        exact: list[Callable[[Array], Array]] = [
            lambda x: x.sum(axis, keepdims=True, dtype=x.dtype) + x.max(),
            lambda x: x.argmax(axis, keepdims=True).astype(x.dtype),
            lambda x: lax.cumsum(x, axis, reverse=True),
            lambda x: lax.cummax(x, axis),
        ]
        smooth: list[Callable[[Array], Array]] = [
            lambda x: jax.nn.softmax(x, axis),
            lambda x: x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 1) - x.mean(),
            lambda x: x.mean(0) * x.mean(1, keepdims=True),
            lambda x: x.cumsum(axis) / shape[axis],
        ]
        op = self.choice(exact if self.is_exact else smooth)
        return lambda _, x: x + op(x)

    def matmul(self, shape: Shape) -> Block:
        (rows, columns), width = shape, self.choice(self.sides)
        if self.flip():
            left = self.numbers(rows, rows, fan_in=rows)
            return lambda a, x: self.einsum("rc,rs->sc", x, a[left])
        up, gate = (self.numbers(columns, width, fan_in=columns) for _ in range(2))
        down = self.numbers(columns, width, fan_in=width)

        def run(a: Arguments, x: Array) -> Array:
            hidden = self.squash(self.einsum("rc,cw->rw", x, a[up])) * self.einsum("rc,cw->rw", x, a[gate])
            return self.einsum("rw,cw->rc", hidden, a[down])

        return run

    def shift(self, shape: Shape) -> Block:
        axis, steps, start = self.choice([0, 1]), self.choice([-2, -1, 1, 3]), self.integers(-2, max(shape) + 2)
        size = -(-shape[axis] // 2)
        options: list[Block] = [
            lambda _, x: jnp.roll(x, steps, axis) - jnp.flip(x, axis),
            lambda a, x: x + jnp.roll(x, a[start], axis),
            lambda _, x: x.at[::2].add(x[::-2]),
            lambda a, x: lax.dynamic_update_slice_in_dim(x, lax.slice_in_dim(x, 0, size, axis=axis), a[start], axis),
            lambda a, x: x.at[a[start]].set(x[0] + x[-1]),
        ]
        return self.choice(options)

    def gather(self, shape: Shape) -> Block:
        axis, mode = self.choice([0, 1]), self.choice(["clip", "fill"])
        if self.flip():
            each = self.integers(-1, shape[axis] + 2, *shape)
            return lambda a, x: x + jnp.take_along_axis(x, a[each], axis, mode=mode, fill_value=0)
        lines = self.integers(-1, shape[axis] + 2, shape[axis])
        return lambda a, x: x + jnp.take(x, a[lines], axis, mode=mode, fill_value=0)

    def scatter(self, shape: Shape) -> Block:
        rows, count = shape[0], self.choice([1, 3, 40, 300])
        sources, targets = self.integers(0, rows, count), self.integers(-1, self.choice([1, rows + 2]), count)
        columns, weights = self.integers(0, shape[1] + 1, count), self.numbers(count, 1, fan_in=count)
        method = self.choice(["add", "max", "min"] if self.is_exact else ["add"])
        if self.flip():
            return lambda a, x: getattr(x.at[a[targets], a[columns]], method)(x[a[sources], 0] * a[weights][:, 0])
        return lambda a, x: getattr(x.at[a[targets]], method)(x[a[sources]] * a[weights])

    def window(self, _: Shape) -> Block:
        sizes = self.choice([(1, 2), (3, 1), (3, 3), (2, 5)])
        if self.is_exact:
            return lambda _, x: lax.reduce_window(x, np.int32(-(2**31)), lax.max, sizes, (1, 1), "SAME") - x
        return lambda _, x: lax.reduce_window(x, 0.0, lax.add, sizes, (1, 1), "SAME") / math.prod(sizes)

    def order(self, shape: Shape) -> Block:
        axis, count, keys = self.choice([0, 1]), min(shape[1], self.choice([1, 3, 9])), self.integers(0, 9, *shape)
        options: list[Block] = [lambda a, x: lax.sort((a[keys], x), dimension=axis)[1]]
        # A derivative would jump where rounding swaps two neighbours.
        if self.transform == "plain":
            options += [lambda _, x: jnp.sort(x, axis), lambda _, x: x.at[:, :count].add(lax.top_k(x, count)[0])]
        if self.is_exact:
            options += [lambda _, x: x + jnp.argsort(x % 7, axis).astype(x.dtype)]
        return self.choice(options)

    def convolution(self, shape: Shape) -> Block:
        height, channels = self.divisor(shape[0]), shape[1]
        groups, window = self.choice([1, self.divisor(channels)]), self.choice([(1, 1), (3, 3), (2, 3), (5, 1)])
        kernel = self.numbers(*window, channels // groups, channels, fan_in=math.prod(window) * channels // groups)
        stride, dilation = self.choice([(1, 1), (2, 1), (2, 2)]), self.choice([(1, 1), (1, 2)])
        layout = ("NHWC", "HWIO", "NHWC")

        def run(a: Arguments, x: Array) -> Array:
            image = x.reshape(1, height, -1, channels)
            factors = self.narrow(image), self.narrow(a[kernel])
            filtered = lax.conv_general_dilated(*factors, stride, "SAME", None, dilation, layout, groups)
            return image.at[:, :: stride[0], :: stride[1]].add(filtered.astype(x.dtype)).reshape(shape)

        return run

    def divisor(self, size: int) -> int:
        return self.choice([part for part in range(1, size + 1) if size % part == 0])

    def chain(self, shape: Shape, inner: Inner) -> Block:
        first, second = inner(shape), inner(shape)
        first = jax.checkpoint(first) if self.flip() else first
        return lambda a, x: second(a, first(a, x))

    def fork(self, shape: Shape, inner: Inner) -> Block:
        left, right = inner(shape), inner(shape)
        return lambda a, x: self.squash(left(a, x)) * right(a, x) + x

    def view(self, shape: Shape, inner: Inner) -> Block:
        rows = self.divisor(shape[0]) * self.divisor(shape[1])
        other = (rows, math.prod(shape) // rows)
        if self.flip() or max(other) > 512:
            transposed = inner((shape[1], shape[0]))
            return lambda a, x: transposed(a, x.T).T
        reshaped = inner(other)
        return lambda a, x: reshaped(a, x.reshape(other)).reshape(shape)

    def vmap(self, shape: Shape, inner: Inner) -> Block:
        """The body's integer arguments, which hold its indices, counts and branches, may differ in each slice."""
        count, axis, first = self.divisor(shape[0]), self.choice([0, 1]), len(self.arguments)
        part = (shape[0] // count, shape[1])
        body = inner(part)
        varying = [at for at in range(first, len(self.arguments)) if self.arguments[at].dtype == np.int32]
        varying = [at for at in varying if self.flip()]

        def one(a: Arguments, x: Array, index: Array) -> Array:
            return body([array - index % 3 if at in varying else array for at, array in enumerate(a)], x)

        def run(a: Arguments, x: Array) -> Array:
            slices = x.reshape(*part[:axis], count, *part[axis:])
            return jax.vmap(one, (None, axis, 0), axis)(a, slices, jnp.arange(count, dtype=jnp.int32)).reshape(shape)

        return run

    def cond(self, shape: Shape, inner: Inner) -> Block:
        branches, index = [inner(shape), lambda _, x: x, inner(shape)], self.integers(-1, 4)
        return lambda a, x: lax.switch(a[index] + (x[0, 0] % 2 if self.is_exact else 0), branches, a, x)

    def fori(self, shape: Shape, inner: Inner) -> Block:
        """Two carries that change places, and a table that every step reads and writes."""
        body, count, table = inner(shape), self.choice([0, 1, 2, 3, 5]), self.numbers(4)

        def run(a: Arguments, x: Array) -> Array:
            def step(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                old, new, notes = state
                return new, self.squash(body(a, new) + old * notes[i % 4]), notes.at[(i + 1) % 4].add(notes[i % 4])

            old, new, notes = lax.fori_loop(0, count, step, (x, x, a[table]))
            return jnp.asarray(old + new * notes[1])

        return run

    def while_loop(self, shape: Shape, inner: Inner) -> Block:
        body, limit, stride = inner(shape), self.integers(0, 11), self.choice([1, 2])

        def run(a: Arguments, x: Array) -> Array:
            def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
                count, y = state
                return count + stride + (y[0, 0] % 2 if self.is_exact else 0), self.squash(body(a, y) + x)

            count, y = lax.while_loop(lambda state: state[0] < a[limit], step, (jnp.int32(0), x))
            return jnp.add(y, (count % 2).astype(x.dtype))

        return run

    def rows(self, shape: Shape, inner: Inner) -> Block:
        """A scan over groups of rows, with a state, an output and a sum."""
        steps, reverse, unroll = self.divisor(shape[0]), self.flip(), self.choice([1, 1, 2])
        part = (shape[0] // steps, shape[1])
        before, after = inner(part), inner(part)

        def run(a: Arguments, x: Array) -> Array:
            def step(state: tuple[Array, Array], item: Array) -> tuple[tuple[Array, Array], Array]:
                hidden = self.squash(before(a, item) + state[0] * item[:, :1])
                output = after(a, hidden)
                return (hidden, state[1] + output), output

            zeros = jnp.zeros(part, x.dtype)
            state, outputs = lax.scan(step, (zeros, zeros), x.reshape(steps, *part), reverse=reverse, unroll=unroll)
            return jnp.asarray(outputs + state[0] + (state[1] if self.is_exact else state[1] / steps)).reshape(shape)

        return run

    def recurrence(self, shape: Shape, inner: Inner) -> Block:
        """A gated recurrent cell, of whose matmuls the recurrence needs only some."""
        steps, reverse, width = self.divisor(shape[0]), self.flip(), self.choice(self.sides)
        part = (shape[0] // steps, shape[1])
        weights = self.numbers(shape[1] + width, 3 * width, fan_in=shape[1] + width)
        readout, start, after = self.numbers(width, shape[1], fan_in=width), self.numbers(part[0], width), inner(part)

        def run(a: Arguments, x: Array) -> Array:
            def step(hidden: Array, item: Array) -> tuple[Array, Array]:
                gates = self.einsum("rc,cw->rw", jnp.concatenate([item, hidden], 1), a[weights])
                keep, add, show = map(self.squash, jnp.split(gates, 3, 1))
                new = self.squash(hidden * keep + add)
                return new, after(a, self.einsum("rw,wc->rc", new * show + hidden, a[readout]))

            return jnp.asarray(lax.scan(step, a[start], x.reshape(steps, *part), reverse=reverse)[1]).reshape(shape)

        return run

    def layers(self, shape: Shape, inner: Inner) -> Block:
        body, reverse = inner(shape), self.flip()
        weights = self.numbers(self.choice([1, 2, 4, 5]), shape[1], shape[1], fan_in=shape[1])

        def run(a: Arguments, x: Array) -> Array:
            def step(y: Array, matrix: Array) -> tuple[Array, None]:
                return self.squash(body(a, self.einsum("rc,cd->rd", y, matrix))), None

            return lax.scan(step, x, a[weights], reverse=reverse)[0]

        return run

    def attention(self, shape: Shape, _: Inner) -> Block:
        (rows, columns), heads, features = shape, self.choice([1, 2, 3]), self.choice([8, 16, 40])
        keys = self.choice([33, 130, 300] if self.sides == LARGE_SIDES else SMALL_SIDES)
        into, memory = self.numbers(columns, heads, features, fan_in=columns), self.numbers(2, keys, heads, features)
        length, kept = self.integers(3, keys + 4), self.integers(0, 5, heads, rows, keys)
        filler, caps, drops = self.choice([-1e4, -1e9, -math.inf, float(np.finfo("f4").min)]), self.flip(), self.flip()
        adds = self.flip()

        def run(a: Arguments, x: Array) -> Array:
            queries = self.einsum("rc,chf->rhf", x, a[into])
            scores = self.einsum("rhf,khf->hrk", queries, a[memory][0]) / math.sqrt(features)
            scores = 5 * jnp.tanh(scores / 5) if caps else scores
            mask = jnp.tri(rows, keys, keys // 8, bool) & (jnp.arange(keys) < jnp.maximum(a[length], 1))
            bias = jnp.where(mask, 0, filler).astype(x.dtype)
            shares = jax.nn.softmax(scores + bias if adds else jnp.where(mask, scores, filler))
            shares = jnp.where(a[kept] > 0, shares / 0.8, 0) if drops else shares
            return x + self.einsum("rhf,chf->rc", self.einsum("hrk,khf->rhf", shares, a[memory][1]), a[into])

        return run


@dataclass
class Program:
    function: Callable[..., list[Array]]
    arguments: Host
    mode: str
    description: str


def generate(seed: int) -> Program:
    generator = Generator(seed)
    shape = (generator.choice(generator.sides), generator.choice(generator.sides))
    start, probe = generator.numbers(*shape), generator.numbers(*shape)
    block = generator.block(shape, generator.choice([1, 2, 2] if generator.sides == LARGE_SIDES else [2, 2, 3]))
    floats = [at for at, array in enumerate(generator.arguments) if array.dtype == np.float32]

    def function(*arguments: Array) -> list[Array]:
        def of_floats(*values: Array) -> Array:
            replaced = dict(zip(floats, values, strict=True))
            merged = [replaced.get(at, array) for at, array in enumerate(arguments)]
            return block(merged, merged[start])

        values = tuple(arguments[at] for at in floats)
        if generator.transform == "grad":
            result, pull_back = jax.vjp(of_floats, *values)
            return [result, *pull_back(arguments[probe])]
        if generator.transform == "jvp":
            return list(jax.jvp(of_floats, values, tuple(jnp.flip(value) for value in values)))
        return [of_floats(*values), arguments[probe]]

    description = f"{generator.mode} {generator.transform} {shape}: {' '.join(generator.names)}"
    return Program(function, generator.arguments, generator.mode, description)
