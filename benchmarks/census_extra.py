"""The second half of the census: other operations and shapes, in the same families."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy as jsp
from census_cases import Add, M, bf16, c64, f16, f32, f64, i8, i32, with_gradient
from census_inputs import Sizes, definite, indices
from jax import lax, random


def elementwise(add: Add, s: Sizes) -> None:
    n = s.count(16 * M)
    add("normal_cdf", lambda x: jsp.special.log_ndtr(3 * x) + jsp.special.ndtri(jax.nn.sigmoid(x)), f32(n))
    add("bessel", lambda x: jsp.special.i0e(4 * x) + jsp.special.i1e(4 * x), f32(n))
    add("hyperbolic", lambda x: jnp.arcsinh(x) + jnp.cosh(x) + jnp.arccos(jnp.tanh(x)), f32(n))
    add("remainder", lambda x, y: jnp.remainder(100 * x, 1 + y * y), f32(n), f32(n), tolerance=1.0)
    add("softplus_f16", jax.nn.softplus, f16(2 * n))
    add("power_f64", lambda x, y: jnp.abs(x) ** y, f64(n // 2), f64(n // 2))
    add("complex_log", lambda z: jnp.log(z) + jnp.sqrt(z), c64(n // 2))
    add("polynomial", jnp.polyval, f32(12), f32(n))
    add("pack_bits", lambda x: jnp.packbits(x > 0, axis=1), i8(n // 256, 1024))
    add("image_to_float", lambda x, mean: (x / 255 - mean).astype(jnp.bfloat16), i8(s.count(256), 224, 224, 3), f32(3))
    add("quaternion", lambda q: q / jnp.linalg.norm(q, axis=1, keepdims=True), f32(n // 4, 4))


def movement(add: Add, s: Sizes) -> None:
    n, batch, side = s.count(16 * M), s.count(64), s.side(256)
    add("flip_columns", lambda x: x[:, ::-1], f32(n // 1001, 1001))
    add("tile", lambda x: jnp.tile(x, (3, 5)), f32(n // 1500, 100))
    add("split_columns", lambda x: jnp.split(x, 8, axis=1), f32(n // 8, 8))
    add("stack_many", lambda x: jnp.stack([jnp.sin(x * i) for i in range(24)], -1), f32(n // 24))
    add("interleave", lambda x, y: jnp.stack([x, y], -1).reshape(-1), bf16(n), bf16(n))
    add("transpose_small_matrices", lambda x: x.swapaxes(1, 2), f32(n // 35, 5, 7))
    add("reverse_axes", lambda x: x.T, f32(side, side + 1, side - 1))
    add("pixel_shuffle", lambda x: x.reshape(-1, 64, 2, 2, 32, 32).transpose(0, 1, 4, 2, 5, 3), f32(batch, 256, 32, 32))
    add("pad_wrap", lambda x: jnp.pad(x, 2, "wrap"), f32(side, side, side))
    add("pad_edge", lambda x: jnp.pad(x, 5, "edge"), f32(16 * side, 16 * side))
    add("fftshift", jnp.fft.fftshift, c64(side, side, side // 2))
    add("diagonals", partial(jnp.diagonal, axis1=1, axis2=2), f32(n // 256, 16, 16))
    add("roll_by_row", jax.vmap(jnp.roll), f32(n // 2048, 2048), indices(2048, n // 2048))
    add("resize_nearest", lambda x: jax.image.resize(x, (batch, 128, 128, 32), "nearest"), bf16(batch, 64, 64, 32))
    add("kronecker", jnp.kron, f32(4 * side, 4 * side), f32(4, 4))


def reduce(add: Add, s: Sizes) -> None:
    n, batch = s.count(32 * M), s.count(128)
    add("variance_columns", lambda x: x.var(0), f32(n // 200, 200))
    add("minimum_and_maximum", lambda x: (x.min(), x.max()), f16(2 * n))
    add("argmax_all", jnp.argmax, f32(n))
    add("argmax_10", partial(jnp.argmax, axis=1), f32(n // 10, 10))
    add("argmax_channels", partial(jnp.argmax, axis=1), bf16(batch, 21, 128, 128))
    add("nan_mean", partial(jnp.nanmean, axis=1), f32(n // 365, 365))
    add("count_bytes", lambda x: (x > 0).sum(1), i8(n // 250, 1000))
    add("alternate_axes", lambda x: x.sum((1, 3)), f32(n // 8192, 16, 32, 16))
    add("complex_norm", lambda z: jnp.linalg.norm(z, axis=0), c64(n // 600, 300))
    add("logsumexp_middle", partial(jax.nn.logsumexp, axis=1), f32(n // 2500, 50, 50))
    add(
        "entropy_gradient",
        with_gradient(lambda x: -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(1)),
        f32(n // 2000, 1000),
    )
    add("pairwise_l1", lambda x: jnp.abs(x[:, None] - x).sum(-1), f32(s.side(2048), 100))


def scan(add: Add, s: Sizes) -> None:
    n = s.count(16 * M)
    add("cumprod_rays", lambda x: jnp.cumprod(jax.nn.sigmoid(x + 3), 1), f32(n // 192, 192))
    add("cumsum_reversed", partial(lax.cumsum, axis=1, reverse=True), bf16(n // 500, 500))
    add("cumsum_middle", partial(jnp.cumsum, axis=1), f32(n // 4096, 64, 64))
    add("cumsum_f64", jnp.cumsum, f64(n // 2))
    add("summed_area", lambda x: x.cumsum(0).cumsum(1), f32(s.side(4096), s.side(4096)))
    add("cumsum_gradient", with_gradient(lambda x: jnp.cumsum(x, 1) / 100), f32(n // 8192, 4096))
    add("unwrap", lambda x: jnp.unwrap(x / 2), f32(16, n // 16))


def sort(add: Add, s: Sizes) -> None:
    n = s.count(8 * M)
    add("short_f32", jnp.sort, f32(s.count(100_000)))
    add("rows_bf16", jnp.sort, bf16(n // 10_000, 10_000))
    add("by_key_with_payloads", lambda key, x: lax.sort((key, x, x + 1, x * x)), indices(M, n // 2), f32(n // 2))
    add("percentiles", lambda x: jnp.percentile(x, jnp.array([5.0, 50.0, 95.0]), axis=0), f32(n // 100, 100))
    add("ranks", lambda x: jnp.argsort(jnp.argsort(x)), f32(n // 500, 500))
    add("top_8_of_256", partial(lax.top_k, k=8), bf16(n // 256, 256), checked=1)
    add("top_half", partial(lax.top_k, k=2048), f32(n // 4096, 4096), checked=1)
    add("interpolate", lambda x, y: jnp.interp(x, jnp.linspace(-4, 4, len(y)), y), f32(n), f32(1000))
    add("is_in", jnp.isin, indices(10_000, n // 8), indices(10_000, 200))


def index(add: Add, s: Sizes) -> None:
    n, side = s.count(8 * M), s.side(128)

    def deposit(at: jax.Array, charge: jax.Array) -> jax.Array:
        cell = (at * side / 8 + side / 2).astype(jnp.int32) % side
        return jnp.zeros((side,) * 3).at[cell[0], cell[1], cell[2]].add(charge)

    def segment_softmax(x: jax.Array, ids: jax.Array) -> jax.Array:
        weights = jnp.exp(x - jax.ops.segment_max(x, ids, n // 128)[ids])
        return weights / jax.ops.segment_sum(weights, ids, n // 128)[ids]

    def summed(slots: int) -> Any:
        return partial(jax.ops.segment_sum, num_segments=slots)

    add("table_of_bytes", lambda table, i: table[i], i8(256), indices(256, 2 * n))
    add("gather_middle", lambda x, i: x[:, i], bf16(64, 4096, 24), indices(4096, 2048))
    add("gather_gradient", with_gradient(lambda x, i: x[i]), f32(n // 64, 8), indices(n // 64, n // 8))
    add("one_hot", partial(jax.nn.one_hot, num_classes=1000), indices(1000, n // 256))
    add(
        "put_along",
        partial(jnp.put_along_axis, values=0.0, axis=1, inplace=False),
        f32(n // 1024, 1024),
        indices(1024, n // 1024, 64),
    )
    add("scatter_classes", summed(10), f32(n), indices(10, n))
    add("scatter_centroids", summed(256), f32(n // 16, 64), indices(256, n // 16))
    add("scatter_f64", summed(n // 64), f64(n // 2), indices(n // 64, n // 2))
    add("scatter_bf16", summed(n // 256), bf16(n // 16, 128), indices(n // 256, n // 16))
    add("scatter_small", summed(1000), f32(20_000, 3), indices(1000, 20_000))
    add("scatter_minimum", partial(jax.ops.segment_min, num_segments=n // 8), f32(n), indices(n // 8, n))
    add("scatter_flags", lambda i: jnp.zeros(n, bool).at[i].max(True), indices(n, n // 4))
    add("deposit", deposit, f32(3, n // 2), f32(n // 2))
    add("segment_softmax", segment_softmax, f32(n // 8, 8), indices(n // 128, n // 8))
    add(
        "overlap_add",
        lambda x: jnp.zeros(len(x) * 128 + 384).at[128 * jnp.arange(len(x))[:, None] + jnp.arange(512)].add(x),
        f32(n // 512, 512),
    )
    add(
        "repeat_by_counts",
        lambda x, counts: jnp.repeat(x, counts, total_repeat_length=n),
        f32(n // 4),
        indices(9, n // 4),
    )
    add("add_to_diagonal", lambda x: x.at[jnp.diag_indices(len(x))].add(1), f32(32 * side, 32 * side))
    add("confusion_matrix", lambda i, j: jnp.zeros((21, 21), jnp.int32).at[i, j].add(1), indices(21, n), indices(21, n))


def matmul(add: Add, s: Sizes) -> None:
    n, side = s.count(4 * M), s.side(4096)
    add("rotate_points", lambda x, r: x @ r.T, f32(n, 3), f32(3, 3))
    add("vector_f64", jnp.matmul, f64(side, side), f64(side))
    add("vector_complex", jnp.matmul, c64(side), c64(side, side))
    add("covariance", jnp.cov, f32(17, n // 4))
    add("outer_batched", partial(jnp.einsum, "bi,bj->bij"), *[f32(n // 128, 20)] * 2)
    add("bilinear_form", partial(jnp.einsum, "bi,oij,bj->bo"), f32(n // 256, 32), f32(64, 32, 32), f32(n // 256, 32))
    add("batched_17", jnp.matmul, *[f32(n // 128, 17, 17)] * 2)
    add("batched_complex", jnp.matmul, *[c64(n // 1024, 32, 32)] * 2)
    add("integers", jnp.matmul, i32(side // 4, side // 4), i32(side // 4, side // 4))


def linalg(add: Add, s: Sizes) -> None:
    batch, side = s.count(4096), s.side(2048)
    add(
        "cholesky_solve_64",
        lambda a: jsp.linalg.cho_solve(jsp.linalg.cho_factor(a), a[..., :2]),
        definite("f4", batch // 4, 64, 64),
    )
    add("cholesky_256", jnp.linalg.cholesky, definite("f4", batch // 64, 256, 256))
    add("cholesky_gradient", with_gradient(jnp.linalg.cholesky), definite("f4", side // 2, side // 2))
    add("solve_10_f64", lambda a: jnp.linalg.solve(a, a[..., :1] + 1), definite("f8", batch * 8, 10, 10))
    add("solve_200", lambda a: jnp.linalg.solve(a, a[..., :1] + 1), definite("f4", batch // 32, 200, 200))
    add("inverse_complex_16", jnp.linalg.inv, definite("c8", batch, 16, 16))
    add(
        "triangular_vector",
        lambda a: jsp.linalg.solve_triangular(a, a[0], lower=True),
        definite("f4", 2 * side, 2 * side),
    )
    add("eigenvalues_12", jnp.linalg.eigvalsh, definite("f4", batch * 4, 12, 12))
    add("qr_tall", lambda a: abs(jnp.linalg.qr(a, mode="r")), f32(batch * 8, 32))
    add("singular_values_512", jnp.linalg.svdvals, f32(side // 4, side // 4))
    add("pseudo_inverse_6", jnp.linalg.pinv, f32(batch * 4, 12, 6))


def fft(add: Add, s: Sizes) -> None:
    n = s.count(8 * M)
    add("prime", jnp.fft.fft, c64(n // 1009, 1009))
    add("rows_8", jnp.fft.fft, c64(n // 8, 8))
    add("small_planes", jnp.fft.rfft2, f32(n // 1024, 32, 32))
    add("token_mixing", lambda x: jnp.fft.fft2(x).real, f32(n // 2**19 + 1, 512, 768))
    add("long_convolution", partial(jsp.signal.fftconvolve, mode="same"), f32(n // 4), f32(4001))


def sampling(add: Add, s: Sizes) -> None:
    n = s.count(8 * M)

    def drawn(name: str, sampler: Any, *arrays: Any) -> None:
        add(name, lambda seed, *args: sampler(random.key(seed), *args), indices(9), *arrays)

    drawn("truncated_normal", lambda key: random.truncated_normal(key, -2, 2, (2 * n,)))
    drawn(
        "weighted_choice", lambda key, x: random.choice(key, len(x), (n // 4,), p=jax.nn.softmax(x)).mean(), f32(4096)
    )
    drawn("dirichlet", lambda key, x: random.dirichlet(key, 1 + x * x).mean(0), f32(n // 128, 16))
    drawn("binomial", lambda key, x: random.binomial(key, 40, jax.nn.sigmoid(x)).mean(), f32(n // 8))


FAMILIES = (elementwise, movement, reduce, scan, sort, index, matmul, linalg, fft, sampling)
