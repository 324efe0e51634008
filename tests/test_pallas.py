"""Pallas kernels in the API that every release of JAX has, against JAX's interpreter on its own CPU back end."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from pallas_support import IS_GPU, assert_as_interpreted, like, plan
from support import assert_identical, output_of, random


def test_blocks_with_ragged_edges():
    def kernel(x, y, out):
        out[...] = x[...] * 2 + y[...] + pl.program_id(1) * pl.num_programs(0)

    x, y, block = random(37, 70), random(70), pl.BlockSpec((16, 32), lambda i, j: (i, j))
    specs = {"in_specs": [block, pl.BlockSpec((32,), lambda i, j: j)], "out_specs": block}
    assert_as_interpreted(kernel, like(x), x, y, grid=(3, 3), **specs)


@pytest.mark.parametrize("dtype", ["bool", "int4", "int8", "uint16", "float8_e4m3fn", "float16", "bfloat16", "float32"])
def test_a_transposing_copy(dtype):
    def kernel(x, out):
        out[...] = x[...].T

    x = abs(random(2, 32, 64)).round().astype(jnp.dtype(dtype))
    specs = {
        "in_specs": [pl.BlockSpec((None, 32, 16), lambda i, j: (i, 0, j))],
        "out_specs": pl.BlockSpec((16, None, 32), lambda i, j: (j, i, 0)),
    }
    assert_as_interpreted(kernel, like(x, 64, 2, 32), x, grid=(2, 4), tolerance=0, **specs)


def test_slices_and_index_arrays():
    def kernel(x, rows, out, picked):
        i = pl.program_id(0)
        out[pl.ds(i * 8, 8), :] = x[pl.ds(rows[i], 8), 1:17] + x.at[4:20][::2, pl.ds(i, 16)]
        picked[i] = x[rows[:], :16] + x[rows[:][:, None], 15 - jnp.arange(16)[None]]

    x, rows = random(40, 20), np.int32([3, 17, 0, 30])
    assert_as_interpreted(kernel, [like(x, 32, 16), like(x, 4, 4, 16)], x, rows, grid=4)


@pytest.mark.parametrize("shape", [(4, 8), (64, 128), (2, 2048)])
def test_reductions_and_views(shape):
    def kernel(x, rows, columns, mixed):
        v = x[...]
        rows[...] = v.sum(1) + v.argmax(1)
        columns[...] = v.max(0) - v.min() + (v > 1).any(0)
        left, right = jnp.split(v - v.mean(1, keepdims=True), 2, 1)
        mixed[...] = jnp.concatenate([right, left], 1).T.reshape(shape) + v.reshape(-1, 2).sum(1).max()

    x = random(*shape)
    assert_as_interpreted(kernel, [like(x, shape[0]), like(x, shape[1]), like(x)], x)


def test_loops_and_branches_that_differ_between_cells():
    def kernel(x, out):
        i = pl.program_id(0)
        total = lax.fori_loop(0, i, lambda j, total: total + x[j] * j, jnp.zeros(16))
        grown, steps = lax.while_loop(lambda s: s[0].max() < 40, lambda s: (2 * s[0], s[1] + 1), (abs(x[i]), 0))
        out[...] = lax.switch(i % 3, [lambda: total, lambda: grown + steps, lambda: x[0]])

        @pl.when(x[i, 0] > 0)
        def _():
            @pl.loop(0, 3)
            def _(j):
                out[pl.ds(4 * j, 4)] += out[pl.ds(4 * j + 4, 4)]

    x = random(7, 16)
    assert_as_interpreted(kernel, like(x), x, grid=7, out_specs=pl.BlockSpec((None, 16), lambda i: (i, 0)))


def test_an_aliased_output_keeps_what_is_not_written():
    def kernel(x, out):
        out[:4] = x[4:] + 1

    x, block = jnp.asarray(random(32)), pl.BlockSpec((8,), lambda i: i)
    assert_as_interpreted(kernel, like(x), x, grid=3, in_specs=[block], out_specs=block, input_output_aliases={0: 0})
    assert_identical(x, random(32))


def test_vmap_adds_axes_to_the_grid():
    def kernel(x, y, out):
        out[...] = x[...] * y[...] + pl.program_id(0)

    block, x, y = pl.BlockSpec((8,), lambda i: i), random(3, 16, 2), random(3, 16)
    call = pl.pallas_call(kernel, like(x, 16), grid=2, in_specs=[block] * 2, out_specs=block)
    batched = jax.vmap(jax.vmap(call), (2, None))
    np.testing.assert_allclose(batched(x, y), x.transpose(2, 0, 1) * y + np.arange(16) // 8, atol=1e-6)
    assert plan(batched, x, y).remarks == []


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "sizes", "axes"),
    [
        ("bfloat16", (128, 64, 32), (1, 0)),
        ("bfloat16", (16, 16, 16), (0, 1)),
        ("float16", (256, 32, 128), (0, 0)),
        ("float16", (32, 128, 64), (1, 1)),
        ("float32", (64, 32, 16), (1, 0)),
        ("float32", (8, 16, 64), (0, 1)),
    ],
)
def test_a_matmul_in_a_loop(dtype, sizes, axes):
    (m, n, k), steps = sizes, 5

    def kernel(x, y, out):
        def step(i, total):
            a, b = (
                ref[pl.ds(i * k, k), :] if axis == 0 else ref[:, pl.ds(i * k, k)]
                for ref, axis in zip((x, y), axes, strict=True)
            )
            return total + lax.dot_general(a, b, (([axes[0]], [axes[1]]), ([], [])), preferred_element_type=np.float32)

        out[...] = lax.fori_loop(0, steps, step, jnp.zeros((m, n)))

    # Small integers make every product and sum exact.
    x, y = (
        np.moveaxis(np.round(2 * random(steps * k, size)), 0, axis).astype(jnp.dtype(dtype))
        for size, axis in zip((m, n), axes, strict=True)
    )
    assert_as_interpreted(kernel, jax.ShapeDtypeStruct((m, n), np.float32), x, y, tolerance=0)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_matmuls_that_feed_one_another(dtype):
    def kernel(x, y, out):
        def dot(a, b):
            return jnp.dot(a.astype(dtype), b.astype(dtype), preferred_element_type=np.float32)

        first = jnp.clip(dot(x[...], y[...]), -3, 3)
        out[...] = dot(first, y[...]) + dot(first.T, x[...]) + dot(y[...], first) + first.sum(0) + first.T

    x, y = (np.round(random(32, 32, seed=seed)).astype(jnp.dtype(dtype)) for seed in (0, 1))
    assert_as_interpreted(kernel, jax.ShapeDtypeStruct((32, 32), np.float32), x, y, tolerance=0)


def test_a_revisited_block_is_accumulated_in_order():
    def kernel(x, out):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] = 2 * out[...] + x[...]

    x = random(3, 5, 16)
    specs = {
        "in_specs": [pl.BlockSpec((None, None, 16), lambda i, k: (i, k, 0))],
        "out_specs": pl.BlockSpec((None, 16), lambda i, k: (i, 0)),
    }
    assert_as_interpreted(kernel, like(x, 3, 16), x, grid=(3, 5), remark="in order along axes [1]", **specs)


@pytest.mark.parametrize(
    ("place", "remark"),
    [
        (lambda i, rows: 8 * (i // 2), "several may write"),
        (lambda i, rows: 4 * i, "several may write"),
        (lambda i, rows: rows[i], "data decides"),
        (lambda i, rows: 8 * (i % 2) + 16 * (i // 2), None),
    ],
)
def test_the_last_cell_to_write_wins(place, remark):
    def kernel(rows, _, out):
        out[pl.ds(place(pl.program_id(0), rows), 8)] = jnp.full(8, pl.program_id(0))

    rows, start = np.int32([5, 0, 7, 6]), np.full(32, -1, np.int32)
    assert_as_interpreted(kernel, like(start), rows, start, grid=4, input_output_aliases={1: 0}, remark=remark)


@pytest.mark.parametrize(
    ("compute", "shape", "obstacle"),
    [
        (lambda x: x - x.max(1, keepdims=True), (6, 10), "no power of two"),
        (lambda x: jnp.cumsum(x, 1) + jnp.sort(x, 0), (8, 8), "an op that"),
        (lambda x: jnp.dot(x, x, precision="highest"), (16, 16), "not in bf16"),
        (lambda x: (x * 1j + 1).__abs__(), (8, 8), "complex"),
    ],
)
def test_what_fits_no_kernel_runs_as_ordinary_ops(compute, shape, obstacle):
    def kernel(x, out):
        out[...] = lax.fori_loop(0, pl.program_id(0), lambda _, v: compute(v) / 4, x[...])

    x, block = random(3, *shape), pl.BlockSpec((None, *shape), lambda i: (i, 0, 0))
    assert_as_interpreted(
        kernel, like(x), x, grid=3, in_specs=[block], out_specs=block, remark=obstacle if IS_GPU else None
    )


def test_indices_have_64_bits_where_jax_makes_them_so():
    def kernel(x, out):
        out[...] = lax.fori_loop(0, 4, lambda j, total: total + x[j * 32 + jnp.arange(32)], jnp.zeros(32)).sum()

    with jax.enable_x64():
        x = random(128, dtype=np.float64)
        assert_as_interpreted(kernel, jax.ShapeDtypeStruct((), x.dtype), x, tolerance=1e-14)


def test_a_kernel_with_scratch_memory_is_interpreted_with_a_warning(caplog):
    def kernel(x, out, scratch):
        scratch[...] = x[...] + 1
        out[...] = scratch[...]

    x = random(8)
    with caplog.at_level(logging.WARNING, "ferrox"):
        result = pl.pallas_call(kernel, like(x), scratch_shapes=[pl.ANY(x.shape, x.dtype)])(x)
    assert_identical(result, x + 1)
    assert "one cell after another, because it has scratch memory" in caplog.text


def test_a_kernel_is_exported():
    def kernel(x, out):
        out[...] = jnp.exp2(x[...])

    x = np.float32([0, 1, 2, 3])
    exported = jax.export.export(jax.jit(pl.pallas_call(kernel, like(x))))(x)
    np.testing.assert_allclose(jax.export.deserialize(exported.serialize()).call(x), [1, 2, 4, 8], rtol=1e-6)


def test_a_kernel_runs_on_each_shard():
    code = """
        import jax, numpy as np
        from jax.experimental import pallas as pl

        def kernel(x, out):
            out[...] = x[...] - x[...].min()

        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((4,), np.int32))
        mesh, spec = jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")
        print(jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(np.arange(8)))
    """
    assert output_of(code, FERROX_DEVICE_COUNT=2) == "[0 1 2 3 0 1 2 3]\n"


@pytest.mark.parametrize("starts_first", [False, True])
def test_mosaic_gpu_is_refused_while_it_is_traced(starts_first):
    code = f"""
        import jax, numpy as np
        {starts_first} and jax.devices()
        from jax.experimental.pallas import mosaic_gpu
        jax.devices()

        def kernel(x, out):
            out[...] = x[...]

        x = jax.ShapeDtypeStruct((128,), np.float32)
        try:
            jax.eval_shape(mosaic_gpu.kernel(kernel, out_type=x), x)
        except NotImplementedError as error:
            print(error)
    """
    assert output_of(code).startswith("Ferrox does not run Mosaic GPU kernels. Use ")
