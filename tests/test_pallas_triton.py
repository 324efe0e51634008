"""The Pallas kernels that JAX ships for Triton, and the masks, atomics and assembly of that dialect."""

import functools
import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from pallas_support import IS_GPU, assert_as_interpreted, assert_close, like, on_xla, plan
from support import assert_identical, random

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    triton = pytest.importorskip("jax.experimental.pallas.triton", exc_type=ImportError)
    attention, layer_norm, rms_norm, softmax = (
        importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")
        for name in ("attention", "layer_norm", "rms_norm", "softmax")
    )

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# A few roundings of each type. A matmul of f32 is in TF32, which has the bits of f16.
TOLERANCES = {"float32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}


def with_gradients(function):
    def both(cotangent, *arguments):
        result, pullback = jax.vjp(function, *arguments)
        return result, pullback(cotangent)

    return both


def assert_as_reference(function, reference, arguments, kernels, tolerance):
    """The reference is computed in f32."""
    compiled = plan(function, *arguments)
    expected = on_xla(reference, *(argument.astype(np.float32) for argument in arguments))
    assert_close(jax.tree.map(lambda x: np.asarray(x, np.float32), compiled.results), expected, tolerance)
    assert (compiled.kernels, compiled.remarks) == (kernels * IS_GPU, [])


@pytest.mark.parametrize(
    ("dtype", "shape", "causal", "has_segments"),
    [
        ("bfloat16", (1, 256, 1, 128), True, False),
        ("float16", (2, 64, 2, 24), False, True),
        ("float32", (1, 64, 1, 32), True, True),
    ],
)
def test_flash_attention_and_its_gradients(dtype, shape, causal, has_segments):
    segments = np.broadcast_to(np.arange(shape[1], dtype=np.int32) // 40, shape[:2]) if has_segments else None
    functions = [
        with_gradients(functools.partial(function, segment_ids=segments, sm_scale=shape[-1] ** -0.5, causal=causal))
        for function in (attention.mha, attention.mha_reference)
    ]
    arguments = [random(*shape, seed=seed).astype(jnp.dtype(dtype)) for seed in range(4)]
    assert_as_reference(*functions, arguments, 3, TOLERANCES[dtype])


@pytest.mark.parametrize(("module", "dtype", "size"), [(layer_norm, "float32", 200), (rms_norm, "bfloat16", 4500)])
def test_norms_and_their_gradients(module, dtype, size):
    name = module.__name__.split(".")[-1]
    functions = [with_gradients(getattr(module, own)) for own in (name, f"{name}_reference")]
    shapes = [(2, 3, size), (2, 3, size), (size,), (size,)]
    arguments = [random(*shape, seed=seed).astype(jnp.dtype(dtype)) for seed, shape in enumerate(shapes)]
    assert_as_reference(*functions, arguments, 3, 1e-5 if dtype == "float32" else TOLERANCES[dtype])


def test_softmax():
    assert_as_reference(softmax.softmax, jax.nn.softmax, [random(3, 5, 333)], 1, 1e-6)


def test_masks_keep_accesses_from_what_is_there():
    def kernel(x, _, out, old):
        at = pl.program_id(0) * 16 + jnp.arange(16)
        loaded = triton.load(x.at[at - 3], mask=(at >= 3) & (at < 33), other=-1.0)
        triton.store(out.at[at], loaded, mask=at % 3 != 0)
        old[pl.ds(pl.multiple_of(pl.program_id(0) * 16, 16), 16)] = triton.load(out.at[at], mask=at < 40, other=7.0)

    x, start = random(30), random(48)
    assert_as_interpreted(kernel, [like(start)] * 2, x, start, grid=3, input_output_aliases={1: 0}, tolerance=0)


def test_concurrent_cells_are_trusted_with_indices_from_data():
    def kernel(x, rows, out):
        out[rows[pl.program_id(0)]] = x[pl.program_id(0)]

    x, rows = random(4, 8), np.int32([2, 0, 3, 1])
    assert_as_interpreted(kernel, like(x), x, rows, grid=4, compiler_params=triton.CompilerParams())


@pytest.mark.parametrize(
    ("name", "combine", "dtype"),
    [
        ("add", np.add, np.float32),
        ("max", np.maximum, np.float32),
        ("min", np.minimum, np.int32),
        ("xor", np.bitwise_xor, np.int32),
    ],
)
def test_atomics_are_combined_in_a_fixed_order(name, combine, dtype):
    def kernel(x, bins, _, out):
        getattr(triton, f"atomic_{name}")(out, bins[...], x[...], mask=bins[...] != 2)

    x, bins, block = (
        (100 * random(512)).astype(dtype),
        np.arange(512, dtype=np.int32) % 5,
        pl.BlockSpec((16,), lambda i: i),
    )
    expected = np.ones(8, dtype)
    specs = {"in_specs": [block, block, pl.BlockSpec()], "input_output_aliases": {2: 0}}
    first, second = (
        plan(pl.pallas_call(kernel, like(expected), grid=32, **specs), x, bins, expected) for _ in range(2)
    )
    combine.at(expected, bins[bins != 2], x[bins != 2])
    assert_close(first.results, expected, 1e-5)
    assert_identical(first.results, second.results)
    assert not any("in order" in remark for remark in first.remarks)


def test_counters_and_locks_take_their_turns():
    def kernel(_, __, lock, counter, tickets):
        lax.while_loop(lambda _: triton.atomic_cas(lock, 0, 1) == 1, lambda _: 0, 0)
        tickets[pl.program_id(0)] = triton.atomic_add(counter, (), 2)
        triton.atomic_xchg(lock, (), 0)

    zero, options = np.int32(0), {"input_output_aliases": {0: 0, 1: 1}, "compiler_params": triton.CompilerParams()}
    lock, counter, tickets = pl.pallas_call(kernel, [like(zero), like(zero), like(zero, 5)], grid=5, **options)(
        zero, zero
    )
    assert (lock, counter, tickets.tolist()) == (0, 10, [0, 2, 4, 6, 8])


def test_inline_assembly():
    def call(text):
        def kernel(x, out):
            types = {"constraints": "=f,f", "pack": 1, "result_shape_dtypes": [like(x)]}
            out[...] = triton.elementwise_inline_asm(text, args=[triton.approx_tanh(x[...])], **types)[0]

        return pl.pallas_call(kernel, like(x))(x)

    x = random(64)
    np.testing.assert_allclose(call("ex2.approx.ftz.f32 $0, $1;"), np.exp2(np.tanh(x)), rtol=1e-6)
    with pytest.raises(NotImplementedError, match=r"does not run the inline assembly 'brev\.b32"):
        call("brev.b32 $0, $1;")
