"""Matmuls that are large enough for the pipelined GEMM, with what fuses before and after them.

The operands are small integers, so every sum is exact in any order and in any of the tensor cores' types.
"""

import ferrox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytestmark = pytest.mark.kernels

BF16, F16, F32, I8, U8, I32 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8, jnp.uint8, jnp.int32
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def whole(dtype, *shape, low=-2):
    return np.random.default_rng([len(shape), *shape]).integers(low, 3, shape).astype(dtype)


def wide(x, w, dtype=F32, **options):
    return jnp.matmul(x, w, preferred_element_type=dtype, **options)


def swiglu(x, w):
    gate, value = jnp.split(x @ w, 2, -1)
    return jax.nn.relu(gate) * value


def hidden_gradient(dy, w, before):
    gradient = jnp.where(before > 0, dy @ w.T, 0)
    return gradient, gradient.astype(F32).sum(0)


def scanned(x, layers):
    return lax.scan(lambda x, w: (jnp.clip(x @ w, -2, 2), x), x, layers)


def unpacked(packed):
    return jnp.concatenate([packed << 4 >> 4, packed >> 4])


def dequantised(packed, zeros, scales, axis):
    """Weights that are packed along `axis` of a K by N matrix, with a zero point and a scale for each group of K."""
    shifts = jnp.arange(0, 8 * packed.dtype.itemsize, 4, dtype=packed.dtype)
    fields = (jnp.expand_dims(packed, axis + 1) >> shifts.reshape(-1, *[1] * (1 - axis))) & 15
    grouped = fields.astype(scales.dtype).reshape(len(scales), -1, scales.shape[1])
    return ((grouped - zeros[:, None]) * scales[:, None]).reshape(-1, scales.shape[1])


def chain(x, weights, biases):
    for w, b in zip(weights[:-1], biases, strict=True):
        x = jnp.clip(x @ w + b, -1, 2)
    return x @ weights[-1]


def rotary(x, w, cos, sin):
    first, second = jnp.split((x @ w).reshape(len(x), -1, 128), 2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def interleaved(x, w):
    pairs = (x @ w).reshape(len(x), -1, 2)
    return jnp.stack([-pairs[..., 1], pairs[..., 0]], -1)


# A function, and the type and shape of each argument.
CASES = {
    "bias": (lambda x, w, b: x @ w + b, (BF16, 2100, 264), (BF16, 264, 2000), (BF16, 2000)),
    "transposed_operands": (lambda x, w: -(x.T @ w.T), (F16, 264, 2104), (F16, 2000, 264)),
    "transposed_result": (lambda x, w, r: (x @ w).T + r, (BF16, 1024, 576), (BF16, 576, 1024), (BF16, 1024, 1024)),
    "odd_sizes": (lambda x, w: jax.nn.relu(x @ w), (BF16, 2101, 259), (BF16, 259, 2003)),
    "batched": (lambda x, w: abs(jnp.einsum("mbk,bkn->mbn", x, w)), (BF16, 300, 7, 520), (BF16, 7, 520, 504)),
    "tf32": (lambda x, w: jax.nn.relu(x @ w), (F32, 1900, 140), (F32, 140, 2100)),
    "tf32_transposed_in_kernel": (lambda x, w: -(x @ w), (F32, 200, 100, 132), (F32, 200, 132, 120)),
    "residual_and_cast": (
        lambda x, w, r: (y := wide(x, w) + r, y.astype(BF16)),
        (BF16, 4096, 192),
        (BF16, 192, 768),
        (F32, 4096, 768),
    ),
    "sliced_pair": (swiglu, (BF16, 1030, 264), (BF16, 264, 2000)),
    "two_matmuls": (
        lambda x, v, w: jax.nn.relu(x @ v) * (x @ w),
        (BF16, 2100, 256),
        (BF16, 256, 1024),
        (BF16, 256, 1024),
    ),
    "column_sums": (hidden_gradient, (BF16, 2100, 256), (BF16, 1048, 256), (BF16, 2100, 1048)),
    "column_sums_by_sample": (lambda x, w: wide(x, w).sum(1), (BF16, 9, 256, 256), (BF16, 256, 1024)),
    "row_maxima": (lambda x, y: (x @ y.T).max(1), (F32, 2100, 64), (F32, 2101, 64)),
    "argmin": (lambda x, y: wide(x, y.T).argmin(1), (BF16, 2100, 128), (BF16, 2104, 128)),
    "sum_of_squares": (
        lambda x, w: (y := x @ w, (jnp.clip(y, -2, 2).astype(F32) ** 2).sum()),
        (BF16, 2100, 256),
        (BF16, 256, 1024),
    ),
    "log_sum_exp": (lambda x, w: jax.nn.logsumexp(wide(x, w), 1), (BF16, 1030, 320), (BF16, 320, 4200)),
    "norm_of_heads": (
        lambda x, w: (y := wide(x, w).reshape(-1, 16, 64)) - y.max(2, keepdims=True),
        (BF16, 2100, 256),
        (BF16, 256, 1024),
    ),
    "lora": (
        lambda x, w, u, v: x @ w + (u @ v) * 0.5,
        (BF16, 2100, 264),
        (BF16, 264, 1000),
        (BF16, 2100, 16),
        (BF16, 16, 1000),
    ),
    "sum_of_three": (
        lambda x, w, r: x[0] @ w[0].T + x[1] @ w[1].T + x[2] @ w[2].T + r,
        (F32, 3, 1100, 260),
        (F32, 3, 1000, 260),
        (F32, 1100, 1000),
    ),
    "concatenated_input": (
        lambda x, h, w: -(jnp.concatenate([x, h], 1) @ w),
        (BF16, 2100, 200),
        (BF16, 2100, 72),
        (BF16, 272, 1000),
    ),
    "chain": (
        lambda x, u, v, w, b: chain(x, [u, v, w], [b[:96], b[:40]]),
        (BF16, 150000, 48),
        (BF16, 48, 96),
        (BF16, 96, 40),
        (BF16, 40, 96),
        (BF16, 96),
    ),
    "tf32_chain": (lambda x, w, b: chain(x, w, b), (F32, 70001, 64), (F32, 3, 64, 64), (F32, 2, 64)),
    "symmetric": (lambda x, r: x @ x.T + r, (BF16, 2000, 1024), (BF16, 2000, 2000)),
    "tf32_symmetric": (lambda x: x.T @ x, (F32, 1024, 2100)),
    "rotary": (rotary, (BF16, 2100, 256), (BF16, 256, 1024), (BF16, 2100, 64), (BF16, 2100, 64)),
    "interleaved_pairs": (interleaved, (BF16, 2100, 256), (BF16, 256, 1024)),
    "scan_over_layers": (scanned, (BF16, 2112, 512), (BF16, 3, 512, 512)),
    "vector_by_matrix": (lambda x, w: -(x @ w), (BF16, 1, 4748), (BF16, 4748, 14336)),
    "int8": (lambda x, w: wide(x, w.T, I32), (I8, 300, 528), (I8, 400, 528)),
    "int8_any_layout": (lambda x, w: wide(x.T, w, I32), (I8, 333, 250), (I8, 333, 130)),
    "int8_split_k": (lambda x, w: wide(x, w.T, I32), (I8, 100, 20011), (I8, 72, 20011)),
    "uint8_requantised": (lambda x, w: (wide(x, w, I32) >> 2).astype(I8), (U8, 400, 256), (U8, 256, 512)),
    "fp8": (lambda x, w: wide(x, w.T, BF16), (E4M3, 1100, 528), (E4M3, 1000, 528)),
    "fp8_mixed_full_sums": (
        lambda x, w: lax.dot(x.T, w, precision="highest", preferred_element_type=F32),
        (E5M2, 528, 1100),
        (E4M3, 528, 1000),
    ),
    "int8_weights": (lambda x, w, s: x @ w.astype(BF16) * s, (BF16, 70, 2048), (I8, 2048, 4096), (BF16, 4096)),
    "int8_weights_of_many_rows": (
        lambda x, w, s: x @ w.astype(BF16) * s,
        (BF16, 1000, 520),
        (I8, 520, 2064),
        (BF16, 2064),
    ),
    "fp8_weights_by_rows": (
        lambda x, w: (y := wide(x, w.astype(BF16).T), y.sum(0), y.max(1)),
        (BF16, 1000, 528),
        (E4M3, 2100, 528),
    ),
    "int8_weights_in_groups": (
        lambda x, w, s: x @ (w.astype(BF16).reshape(4, 128, -1) * s[:, None]).reshape(512, -1),
        (BF16, 1000, 512),
        (I8, 512, 4096),
        (BF16, 4, 4096),
    ),
    "tf32_weight_gradient": (lambda x, dy: -(x.T @ dy), (F32, 300, 2100), (F32, 300, 1000)),
    "int4_weights_in_groups": (
        lambda x, w, s: x @ (unpacked(w).astype(BF16).reshape(16, 128, -1) * s[:, None]).reshape(2048, -1),
        (BF16, 70, 2048),
        (I8, 1024, 4096),
        (BF16, 16, 4096),
    ),
}
# By their names: the rows, K and N, the type and the axis of the packing, the group, and whether K is the minor axis.
PACKED = {
    "int4_packed_along_k": (500, 256, 4352, I32, 0, 128, False),
    "int4_packed_along_n": (136, 1056, 4128, I32, 1, 96, False),
    "int4_in_rows_of_bytes_with_short_groups": (500, 288, 4352, U8, 0, 32, True),
}


def packed_case(rows, k, n, dtype, axis, group, k_is_minor):
    shape = [k, n]
    shape[axis] //= 2 * jnp.dtype(dtype).itemsize
    return (
        lambda x, w, z, s: wide(x, dequantised(w.T if k_is_minor else w, z, s, axis)),
        (BF16, rows, k),
        (dtype, *(shape[::-1] if k_is_minor else shape)),
        *[(BF16, k // group, n)] * 2,
    )


CASES |= {name: packed_case(*parameters) for name, parameters in PACKED.items()}


def on_xla(function, arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arguments)


@pytest.mark.parametrize("name", CASES)
def test_a_large_matmul_agrees_with_xla(name):
    function, *specs = CASES[name]
    arguments = [whole(*spec, low=0 if spec[0] == U8 else -2) for spec in specs]
    if name in PACKED:
        weights = arguments[1]
        arguments[1] = np.frombuffer(np.random.default_rng(0).bytes(weights.nbytes), weights.dtype).reshape(
            weights.shape
        )
    with ferrox.api_trace() as trace:
        actual = jax.block_until_ready(jax.jit(function)(*arguments))
    if jax.devices()[0].device_kind != "cpu":
        assert {call.kind for call in trace.calls} == {"generated"}
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(on_xla(function, arguments)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(np.asarray(ours, np.float64), np.asarray(theirs, np.float64), rtol=1e-6)


def lora_operands():
    return whole(BF16, 1000, 528), whole(BF16, 528, 1104), whole(BF16, 1000, 16), whole(BF16, 16, 1104)


def test_a_small_matmul_is_not_lost_after_a_large_one_has_cancelled():
    x, w, u, v = lora_operands()
    u, r = u / BF16(256), -on_xla(jnp.matmul, [x, w])
    actual = jax.jit(lambda x, w, r, u, v: (x @ w + r) + u @ v)(x, w, np.asarray(r), u, v)
    np.testing.assert_array_equal(np.asarray(actual, F32), u.astype(F32) @ v.astype(F32))


def test_an_infinite_factor_stays_outside_its_matmul():
    def function(x, w, u, v):
        return (x @ w + (u @ v) * jnp.inf).astype(F32)

    np.testing.assert_array_equal(jax.jit(function)(*lora_operands()), on_xla(function, lora_operands()))
