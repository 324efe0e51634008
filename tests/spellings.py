"""Writes attention in one of many ways. Each choice is independent, and each is one that published code makes."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

F32 = jnp.float32
LEAST = float(np.finfo(np.float32).min)


def row_sum(x):
    return x.sum(-1, keepdims=True)


def row_max(x):
    return x.max(-1, keepdims=True)


def held_max(x):
    return lax.stop_gradient(row_max(x))


def divided_late(exponentials, mix):
    return mix(exponentials) / row_sum(exponentials)


def guarded(x, mix, sinks):
    most = row_max(x)
    exponentials = jnp.exp(x - jnp.where(jnp.isfinite(most), most, 0))
    return mix(exponentials * (1 / row_sum(exponentials)))


def sinks_by_hand(x, mix, sinks):
    most = jnp.maximum(row_max(x), sinks)
    exponentials = jnp.exp(x - most)
    return mix(exponentials / (row_sum(exponentials) + jnp.exp(sinks - most)))


def with_column(x, sinks):
    return [x, jnp.broadcast_to(sinks, (*x.shape[:-1], 1))]


def sinks_first(x, mix, sinks):
    joined = jnp.concatenate(with_column(x, sinks)[::-1], -1)
    exponentials = jnp.exp(joined - row_max(joined))
    return mix((exponentials / row_sum(exponentials))[..., 1:])


def plus_one(x, mix, sinks):
    most = jnp.maximum(held_max(x), 0)
    exponentials = jnp.exp(x - most)
    return mix(exponentials) / (jnp.exp(-most) + row_sum(exponentials))


def with_epsilon(x, mix, sinks):
    exponentials = jnp.exp(x - row_max(x))
    return mix(exponentials / (row_sum(exponentials) + 1e-6))


def with_clamped_sum(x, mix, sinks):
    exponentials = jnp.exp(x - row_max(x))
    return mix(exponentials) / jnp.maximum(row_sum(exponentials), 1e-9)


def with_second_mask(x, mix, sinks):
    exponentials = jnp.exp(x - held_max(x)) * (jnp.arange(x.shape[-1]) % 5 != 3)
    return mix(exponentials / (row_sum(exponentials) + 1e-6))


def with_late_mask(excess, shift):
    def softmax(x, mix, sinks):
        """The scores that are masked out are far greater than the others."""
        sees = jnp.arange(x.shape[-1]) % 5 != 3
        x += jnp.where(sees, 0, excess)
        return mix(normalised(jnp.where(sees, jnp.exp(x - shift(x, sees)), 0)))

    return softmax


def normalised(exponentials):
    return exponentials / row_sum(exponentials)


# Each takes the logits, a function that multiplies weights by the values, and a number for each head.
SOFTMAXES = {
    "library": lambda x, mix, _: mix(jax.nn.softmax(x)),
    "by hand": lambda x, mix, _: mix(normalised(jnp.exp(x - row_max(x)))),
    "shifted twice": lambda x, mix, _: mix(jax.nn.softmax(x - held_max(x))),
    "late": lambda x, mix, _: divided_late(jnp.exp(x - held_max(x)), mix),
    "late, free maximum": lambda x, mix, _: divided_late(jnp.exp(x - row_max(x)), mix),
    "log-softmax": lambda x, mix, _: mix(jnp.exp(jax.nn.log_softmax(x))),
    "log-sum-exp": lambda x, mix, _: mix(jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))),
    "base two": lambda x, mix, _: divided_late(jnp.exp2((x - row_max(x)) * np.log2(np.e).item()), mix),
    "no shift": lambda x, mix, _: mix(normalised(jnp.exp(x))),
    "constant shift": lambda x, mix, _: divided_late(jnp.exp(x - 8), mix),
    "guarded maximum": guarded,
    "sinks by hand": sinks_by_hand,
    "sinks last": lambda x, mix, sinks: mix(jax.nn.softmax(jnp.concatenate(with_column(x, sinks), -1))[..., :-1]),
    "sinks first": sinks_first,
    "plus one": plus_one,
    "epsilon": with_epsilon,
    "clamped sum": with_clamped_sum,
    "second mask": with_second_mask,
    "late mask": with_late_mask(60, lambda x, sees: x.max(-1, keepdims=True, where=sees, initial=-jnp.inf)),
    "late mask, no shift": with_late_mask(100, lambda x, sees: 30),
    "late temperature": lambda x, mix, t: mix(normalised(jnp.exp((x - held_max(x)) / (1 + t * t)))),
    "returned log-sum-exp": lambda x, mix, _: mix(jax.nn.softmax(x)) + jax.nn.logsumexp(x, -1, keepdims=True) / 8,
    "returned maximum": lambda x, mix, _: mix(jax.nn.softmax(x)) * jnp.tanh(held_max(x)),
}


def grouped(q, k):
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", q.reshape(len(q), -1, 2, *q.shape[2:]), k[:, ::2])
    return scores.reshape(*q.shape[:3], -1)


def flattened(q, k):
    scores = q.reshape(-1, *q.shape[2:]) @ k.reshape(-1, *k.shape[2:]).swapaxes(1, 2)
    return scores.reshape(*q.shape[:3], -1)


def in_two_parts(q, k):
    return q[..., :8] @ k[..., :8].swapaxes(2, 3) + jnp.einsum("bhqd,bkd->bhqk", q[..., 8:], k[:, 0, :, 8:])


SCORES = {
    "matmul": lambda q, k: q @ k.swapaxes(2, 3),
    "keys first": lambda q, k: jnp.einsum("bhkd,bhqd->bkhq", k, q).transpose(0, 2, 3, 1),
    "grouped heads": grouped,
    "flattened heads": flattened,
    "two parts": in_two_parts,
}


def distances(x):
    return jnp.arange(x.shape[-2])[:, None] - jnp.arange(x.shape[-1])


def from_table(x, table):
    return x + table[jnp.clip(distances(x), -7, 8) + 7].transpose(2, 0, 1)


# Each takes the scores and a learned array, whose shape is given in batches, heads, queries and keys.
LOGITS = {
    "plain": (lambda x, _: x, "h"),
    "soft cap": (lambda x, _: 4 * jnp.tanh(x / 4), "h"),
    "temperature": (lambda x, t: x * (1 + t[:, None, None] / 4), "h"),
    "slopes": (lambda x, slopes: x - jnp.square(slopes)[:, None, None] * abs(distances(x)) / x.shape[-1], "h"),
    "bias": (lambda x, bias: x + bias, "hqk"),
    "clipped bias": (lambda x, bias: jnp.clip(x + bias, -1e8, 1e8), "qk"),
    "bias of keys": (lambda x, bias: x + bias[:, None, None], "bk"),
    "table": (from_table, "th"),
}

MASKS = {
    "none": lambda x: x,
    "minus infinity": lambda x: jnp.where(distances(x) >= 0, x, -jnp.inf),
    "least": lambda x: jnp.where(distances(x) < 0, 0.7 * LEAST, x),
    "added": lambda x: x + jnp.where(abs(distances(x)) < 90, 0, F32(-1e9)),
}


def scanned(layer):
    return lambda q, *others: lax.scan(lambda x, _: (layer(x, *others), None), q, length=2)[0]


saving_products = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
WRAPPERS = {
    "none": lambda layer: layer,
    "checkpoint": jax.checkpoint,
    "saving products": saving_products,
    "scan": scanned,
    "scan saving products": lambda layer: scanned(saving_products(layer)),
}


@dataclasses.dataclass(frozen=True)
class Spelling:
    softmax: str
    scores: str
    logits: str
    mask: str
    wrapper: str
    dtype: str

    @classmethod
    def of(cls, seed):
        """Consecutive seeds take every softmax in turn."""
        choose = random.Random(seed).choice
        others = [choose(list(table)) for table in (SCORES, LOGITS, MASKS, WRAPPERS, ["bfloat16", "float32"])]
        return cls(list(SOFTMAXES)[seed % len(SOFTMAXES)], *others)

    def __str__(self):
        return "; ".join(dataclasses.astuple(self))

    def attend(self, q, k, v, learned, sinks):
        def layer(q, k, v, learned, sinks):
            scores = SCORES[self.scores](q, k).astype(F32) * q.shape[-1] ** -0.5
            logits = MASKS[self.mask](LOGITS[self.logits][0](scores, learned))
            mix = lambda weights: weights.astype(v.dtype) @ v  # noqa: E731
            return SOFTMAXES[self.softmax](logits, mix, sinks[:, None, None]).astype(q.dtype)

        return WRAPPERS[self.wrapper](layer)(q, k, v, learned, sinks)

    def with_gradients(self, cotangent, *arguments):
        result, pullback = jax.vjp(self.attend, *arguments)
        # With noise alone, the gradient of a temperature would be a sum that cancels down to its rounding errors.
        return result, pullback(cotangent + result)

    def arguments(self, batch, heads, length):
        """The types of the arguments of `with_gradients`."""
        sizes = {"b": batch, "h": heads, "q": length, "k": length, "t": 16}
        matrix = jax.ShapeDtypeStruct((batch, heads, length, 16), self.dtype)
        learned = [jax.ShapeDtypeStruct([sizes[axis] for axis in axes], F32) for axes in (LOGITS[self.logits][1], "h")]
        return [matrix] * 4 + learned
