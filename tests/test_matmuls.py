"""Generated matmuls. The inputs are small whole numbers, so every type gives the exact result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = pytest.mark.kernels

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]


def whole(*shape, dtype):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def dot(subscripts, a, b):
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def wide(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("subscripts", "lhs", "rhs"),
    [
        ("mk,kn->mn", (32, 256), (256, 288)),
        ("km,nk->mn", (203, 37), (283, 203)),
        ("mk,nk->nm", (130, 132), (126, 132)),
        ("km,kn->mn", (9001, 12), (9001, 20)),
        ("mk,nk->mn", (7, 8192), (40, 8192)),
        ("mbk,kbn->mbn", (18, 60, 90), (90, 60, 22)),
        ("k,kn->n", (200,), (200, 404)),
    ],
)
def test_layouts_and_sizes_that_fit_no_tile(dtype, subscripts, lhs, rhs):
    a, b = whole(*lhs, dtype=dtype), whole(*rhs, dtype=dtype)
    result = jax.jit(lambda a, b: dot(subscripts, a + 1, b) * 2)(a, b)
    a, b = wide(a, b)
    np.testing.assert_array_equal(result, np.einsum(subscripts, a + 1, b) * 2)


def test_what_lies_past_the_end_of_k_is_not_multiplied_in():
    a, b = whole(70, 205, dtype=np.float32), np.abs(whole(205, 150, dtype=np.float32)) + 1
    a[3, -1] = np.inf
    np.testing.assert_array_equal(jax.jit(lambda a, b: a @ b + 1)(a, b), a @ b + 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gates_of_two_matmuls_in_one_kernel(dtype):
    def cell(x, h, wx, wh, dot):
        gates = dot("mk,kn->mn", x, wx) + dot("mk,kn->mn", h, wh)
        return gates[:, :100] * gates[:, 100:200] - gates[:, 200:], gates[:, 100:200]

    arrays = [whole(*shape, dtype=dtype) for shape in [(40, 176), (40, 200), (176, 300), (200, 300)]]
    results = jax.jit(lambda *arrays: cell(*arrays, dot))(*arrays)
    np.testing.assert_array_equal(results, cell(*wide(*arrays), np.einsum))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("chains", "rows", "features"), [(32, 4096, 32), (21, 3333, 35)])
@pytest.mark.parametrize(("first", "second"), [("cf,rf->cr", "cr,rf->cf"), ("cf,rf->rc", "rc,rf->fc")])
def test_a_matmul_of_a_matmul(dtype, chains, rows, features, first, second):
    q, x = whole(chains, features, dtype=dtype), whole(rows, features, dtype=dtype)
    result = jax.jit(lambda q, x: dot(second, jnp.clip(dot(first, q, x), -1, 3).astype(dtype), x))(q, x)
    q, x = wide(q, x)
    np.testing.assert_array_equal(result, np.einsum(second, np.clip(np.einsum(first, q, x), -1, 3), x))


@pytest.mark.parametrize("other", [lambda p: p.transpose(0, 2, 1), lambda p: p[:1]], ids=["transposed", "first"])
def test_a_matmul_meets_itself_in_another_order(other):
    a, b = whole(2, 17, 400, dtype=jnp.bfloat16), whole(2, 400, 17, dtype=jnp.bfloat16)
    result = jax.jit(lambda a, b: (p := dot("bmk,bkn->bmn", a, b)) - other(p))(a, b)
    np.testing.assert_array_equal(result, (p := np.matmul(*wide(a, b))) - other(p))


def test_a_scan_slices_its_inputs_and_updates_its_outputs():
    def step(h, x, w, xp):
        return xp.clip(xp.concatenate([x, h], 1) @ w, -2, 2)

    xs, w = whole(5, 64, 56, dtype=np.float32), whole(216, 160, dtype=np.float32)
    h = whole(64, 160, dtype=np.float32)
    _, states = jax.jit(lambda h, xs, w: jax.lax.scan(lambda h, x: (step(h, x, w, jnp),) * 2, h, xs))(h, xs, w)
    np.testing.assert_array_equal(states, [h := step(h, x, w, np) for x in xs])


@pytest.mark.parametrize("weights_first", [False, True])
def test_a_decoder_joins_its_projections_and_reads_out_after_the_loop(weights_first):
    def step(h, weights, out, xp):
        q, k, v = [(w.T @ h.T).T if weights_first else h @ w for w in weights]
        h = xp.clip(q + xp.concatenate([k, v], 1), -2, 2)
        logits = h @ out
        return h, (xp.take_along_axis(logits * 2, xp.argmax(logits, 1)[:, None], 1), logits[:, :3])

    h, out = whole(4, 384, dtype=np.float32), whole(384, 500, dtype=np.float32)
    weights = [whole(384, width, dtype=np.float32) for width in (384, 256, 128)]
    _, actual = jax.jit(lambda h, *ws: jax.lax.scan(lambda h, _: step(h, *ws, jnp), h, length=8))(h, weights, out)
    for ours in zip(*actual, strict=True):
        h, expected = step(h, weights, out, np)
        np.testing.assert_array_equal(np.hstack(ours), np.hstack(expected))


def any_bytes(*shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


BYTE_LAYOUTS = [
    ("mk,kn->mn", (37, 70), (70, 83)),
    ("km,nk->nm", (131, 50), (21, 131)),
    ("mbk,kbn->mbn", (18, 3, 45), (45, 3, 22)),
    ("k,nk->n", (200,), (70, 200)),
]


@pytest.mark.parametrize(
    "types",
    [("i1", "i1", "i4"), ("u1", "i1", "i4"), ("i1", "u1", "i2"), ("u1", "u1", "u4"), ("i1", "i1", "i1")],
    ids="-".join,
)
@pytest.mark.parametrize(("subscripts", "lhs", "rhs"), BYTE_LAYOUTS)
def test_products_of_bytes_are_exact(types, subscripts, lhs, rhs):
    a, b = any_bytes(*lhs, dtype=types[0]), any_bytes(*rhs, dtype=types[1])
    result = jax.jit(lambda a, b: jnp.einsum(subscripts, a, b, preferred_element_type=types[2]))(a, b)
    np.testing.assert_array_equal(result, np.einsum(subscripts, a.astype("i8"), b.astype("i8")).astype(types[2]))


def test_a_conversion_that_changes_a_byte_is_not_skipped():
    a, b = any_bytes(30, 40, dtype="i1"), any_bytes(40, 50, dtype="i1")
    result = jax.jit(lambda a, b: jax.lax.dot(a.astype("u2"), b.astype("u2"), preferred_element_type="u4"))(a, b)
    np.testing.assert_array_equal(result, a.astype("u2").astype("u4") @ b.astype("u2").astype("u4"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("subscripts", "lhs", "rhs"), [*BYTE_LAYOUTS, ("mk,kn->mn", (300, 40), (40, 3))])
def test_weights_in_int8(dtype, subscripts, lhs, rhs):
    for a, b in [
        (whole(*lhs, dtype=dtype), any_bytes(*rhs, dtype="i1")),
        (any_bytes(*lhs, dtype="i1"), whole(*rhs, dtype=dtype)),
    ]:
        result = jax.jit(lambda a, b: dot(subscripts, a.astype(dtype), b.astype(dtype)))(a, b)
        np.testing.assert_array_equal(result, np.einsum(subscripts, *wide(a, b)))
