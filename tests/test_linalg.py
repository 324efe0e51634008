"""Linear algebra, against NumPy and SciPy. The sizes lie on both sides of the choice between kernels and library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.lax import linalg
from support import assert_agrees_with_xla, assert_identical, random, run_python

F32, F64, C64, C128 = np.float32, np.float64, np.complex64, np.complex128
SQUARE = [((1, 1), F32), ((2, 3, 3), F32), ((4, 4), C64), ((10, 10), F64), ((2, 1, 40, 40), F32), ((35, 35), C128)]
OBLONG = [((2, 7, 3), C64), ((3, 12), F64), ((8, 12, 9), F32), ((2, 45, 20), C64), ((18, 37), F64)]


def cases(listed):
    names = [f"{np.dtype(dtype).name}{list(shape)}" for shape, dtype in listed]
    return pytest.mark.parametrize("a", [matrices(shape, dtype) for shape, dtype in listed], ids=names)


def matrices(shape, dtype, seed=0):
    real = random(*shape, dtype=F64, seed=seed)
    return (real + 1j * random(*shape, seed=seed + 1) if np.issubdtype(dtype, np.complexfloating) else real).astype(
        dtype
    )


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        yield


def run(function, *arguments, **options):
    return jax.tree.map(np.asarray, jax.jit(functools.partial(function, **options))(*arguments))


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def assert_close(actual, expected, roundings=200):
    bound = roundings * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=0, atol=bound, equal_nan=False)


def assert_orthonormal(columns):
    assert_close(adjoint(columns) @ columns, np.eye(columns.shape[-1]))


def each(function, a):
    """The results of a function of one matrix, for all of them."""
    results = zip(*map(function, a.reshape(-1, *a.shape[-2:])), strict=True)
    return [np.reshape(result, a.shape[:-2] + result[0].shape) for result in results]


@cases([*SQUARE, ((3, 27, 27), C64), ((5, 64, 64), F32), ((2, 65, 65), F32), ((65, 65), C128)])
def test_cholesky(a):
    a = a @ adjoint(a) + 5 * np.eye(a.shape[-1], dtype=a.dtype)
    spoilt = np.where(np.tri(a.shape[-1], dtype=bool), a, np.nan)
    assert_close(run(linalg.cholesky, spoilt, symmetrize_input=False), np.linalg.cholesky(a))


@pytest.mark.parametrize(("shape", "sides"), [((20, 20), 3), ((2, 20, 20), 5), ((70, 70), 3), ((2, 70, 70), 3)])
@pytest.mark.parametrize("left_side", [False, True])
@pytest.mark.parametrize(("lower", "transpose", "conjugate", "unit"), [(1, 0, 0, 0), (0, 1, 0, 1), (1, 1, 1, 0)])
def test_triangular_solve(shape, sides, left_side, lower, transpose, conjugate, unit):
    n = shape[-1]
    a = matrices(shape, C64) / (0.4 * n) + 2 * np.eye(n, dtype=F32)
    b = matrices(shape[:-2] + ((n, sides) if left_side else (sides, n)), C64)
    flags = {"lower": lower, "transpose_a": transpose, "conjugate_a": conjugate, "unit_diagonal": unit}
    x = run(linalg.triangular_solve, a, b, left_side=left_side, **{name: bool(on) for name, on in flags.items()})
    a = np.where(np.eye(n) * unit, 1, np.tril(a) if lower else np.triu(a))
    a = a.swapaxes(-1, -2) if transpose else a
    a = a.conj() if conjugate else a
    assert_close(a @ x if left_side else x @ a, b)


@cases(SQUARE + OBLONG)
def test_lu(a):
    factors, pivots, order = run(linalg.lu, a)
    expected, expected_pivots = each(scipy.linalg.lu_factor, a)
    np.testing.assert_array_equal(pivots, expected_pivots)
    assert_close(factors, expected)
    rank = min(a.shape[-2:])
    lower = np.tril(factors, -1)[..., :rank] + np.eye(a.shape[-2], rank, dtype=a.dtype)
    assert_close(lower @ np.triu(factors)[..., :rank, :], np.take_along_axis(a, order[..., None], -2))


@cases(SQUARE + OBLONG)
def test_qr(a):
    for ours, theirs in zip(run(linalg.qr, a), np.linalg.qr(a, "complete"), strict=True):
        assert_close(ours, theirs)


@cases(OBLONG[:2])
def test_pivoted_qr(a):
    q, r, order = run(linalg.qr, a, pivoting=True)
    np.testing.assert_array_equal(order, each(functools.partial(scipy.linalg.qr, pivoting=True), a)[2])
    assert_close(q @ r, np.take_along_axis(a, order[..., None, :], -1))


def test_strict_promotion_does_not_reach_the_lowerings():
    def factors(a):
        perturbed = linalg.tridiagonal_solve(*a[:3], a, perturb_singular=True)
        return linalg.qr(a, pivoting=True), linalg.hessenberg(a), linalg.tridiagonal(a), perturbed

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_agrees_with_xla(factors, matrices((4, 4), C128), tolerance=1e-12)


def check_eigh(a, **options):
    vectors, values = run(linalg.eigh, a, **options)
    assert_close(values, np.linalg.eigvalsh(a))
    assert_orthonormal(vectors)
    assert_close((vectors * values[..., None, :]) @ adjoint(vectors), a)


def check_svd(a, full_matrices=True):
    u, s, vh = run(linalg.svd, a, full_matrices=full_matrices)
    assert_close(s, np.linalg.svd(a, compute_uv=False))
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))
    assert_close((u[..., : s.shape[-1]] * s[..., None, :]) @ vh[..., : s.shape[-1], :], a)


def check_eig(a):
    values, left, right = run(linalg.eig, a)
    assert_close(values.sum(-1), np.trace(a, 0, -2, -1), roundings=2000)
    for vectors, matrix, factors in ((right, a, values), (left, adjoint(a), values.conj())):
        assert_close(np.linalg.norm(vectors, axis=-2), 1)
        assert_close(matrix @ vectors, vectors * factors[..., None, :], roundings=1000)


@cases([*SQUARE, ((3, 12, 12), C64), ((6, 6), F32), ((7, 7), F32)])
def test_eigh(a):
    check_eigh(a + adjoint(a))


@pytest.mark.parametrize("lower", [False, True])
def test_eigh_reads_one_triangle(lower):
    a = matrices((3, 3), C64)
    spoilt = np.where(np.tri(3, dtype=bool) if lower else np.tri(3, dtype=bool).T, a, np.nan)
    values = run(linalg.eigh, spoilt, lower=lower, symmetrize_input=False)[1]
    assert_close(values, np.linalg.eigvalsh(a, "L" if lower else "U"))


@cases([*SQUARE, *OBLONG, ((1030, 10), C64), ((3, 15, 10), C128), ((10, 1030), F64)])
def test_svd(a):
    check_svd(a, full_matrices=a.dtype != F64)
    assert_close(run(linalg.svd, a, compute_uv=False), np.linalg.svd(a, compute_uv=False))


@cases(SQUARE)
def test_eig(a):
    check_eig(a)
    values = run(jnp.linalg.eigvals, a)
    distances = np.abs(values[..., None, :] - np.linalg.eigvals(a)[..., None])
    assert distances.min(-1).max() < 1000 * np.finfo(a.dtype).eps


@pytest.mark.parametrize("n", [3, 20])
def test_awkward_matrices(n):
    a = random(n, n)
    awkward = np.stack([0 * a, np.eye(n), np.ones((n, n)), (a + a.T) * 1e30, (a + a.T) * 1e-30]).astype(F32)
    for matrix in awkward:
        check_eigh(matrix)
        check_svd(matrix)
        q, r = run(linalg.qr, matrix)
        assert_orthonormal(q)
        assert_close(q @ r, matrix)
    assert run(jnp.linalg.det, awkward[:3]).tolist() == [0, 1, 0]
    assert np.isfinite(run(linalg.lu, awkward)[0]).all()
    assert np.linalg.matrix_rank(run(linalg.eig, awkward[1])[1]) == n


@pytest.mark.parametrize("n", [3, 20])
@pytest.mark.parametrize("function", [jnp.linalg.cholesky, jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.eig, linalg.qr])
def test_a_bad_matrix_gives_nan_and_spares_its_neighbours(function, n):
    a = np.stack([np.eye(n, dtype=F32) + 1] * 3)
    a[0, 1, 0], a[2, 1, 0] = np.nan, np.inf
    for result in jax.tree.leaves(run(function, a)):
        assert np.isnan(result).any(axis=tuple(range(1, result.ndim))).tolist() == [True, False, True]


def test_empty_matrices():
    u, s, vh = run(linalg.svd, np.zeros((0, 3), F32))
    assert (u.shape, s.shape) == ((0, 0), (0,))
    assert_identical(vh, np.eye(3, dtype=F32))
    assert run(linalg.lu, np.zeros((3, 0), F32))[2].tolist() == [0, 1, 2]
    assert_identical(run(linalg.householder_product, random(3, 2), np.zeros(0, F32)), np.eye(3, 2, dtype=F32))


@pytest.mark.parametrize(("shape", "dtype"), [((1,), F32), ((2, 6), C64), ((38,), F64)])
@pytest.mark.parametrize("diagonal", [0, 4])
@pytest.mark.parametrize("perturb", [False, True])
def test_tridiagonal_solve(shape, dtype, diagonal, perturb):
    lower, upper, b = matrices(shape, dtype), matrices(shape, dtype, 2), matrices((*shape, 2), dtype)
    n = shape[-1]
    middle = np.full(shape, diagonal + (n == 1), dtype)
    a = sum(part[..., None] * np.eye(n, k=k, dtype=dtype) for k, part in enumerate((lower, middle, upper), -1))
    solve = functools.partial(linalg.tridiagonal_solve, perturb_singular=perturb)
    assert_close(run(solve, lower, middle, upper, b), np.linalg.solve(a, b), roundings=2000)


@pytest.mark.parametrize("dtype", [F32, C64])
def test_only_pivots_that_would_overflow_are_perturbed(dtype):
    middle = np.array([[1, -1e-10], [1, 0], [0, 0], [1, np.nan]], dtype)
    zeros, sides = np.zeros_like(middle), np.ones((4, 2, 1), dtype)
    x = run(functools.partial(linalg.tridiagonal_solve, perturb_singular=True), zeros, middle, zeros, sides)
    np.testing.assert_allclose(x[:3, :, 0], [[1, -1e10], [1, 2.0**23], [2.0**126, 2.0**126]], rtol=1e-6)
    assert np.isnan(x[3, 1, 0])


def test_a_huge_diagonal_entry_pins_one_unknown_and_spares_the_others():
    beside, middle, b = np.full(200, -1.0), np.full(200, 2.5), np.ones((200, 1))
    middle[[0, 77, 199]], b[[0, 77, 199]] = 1e20, 3e20
    expected = scipy.linalg.solve_banded((1, 1), [beside, middle, beside], b)
    np.testing.assert_allclose(run(linalg.tridiagonal_solve, beside, middle, beside, b), expected, rtol=1e-14)


def test_the_tails_of_a_tridiagonal_solution_are_accurate():
    beside, middle, impulses = np.full(100, -1.0), np.full(100, 30.0), np.eye(100)[:, ::33]
    expected = scipy.linalg.solve_banded((1, 1), [beside, middle, beside], impulses)
    np.testing.assert_allclose(run(linalg.tridiagonal_solve, beside, middle, beside, impulses), expected, rtol=1e-13)


def test_a_singular_tridiagonal_system_spares_its_neighbours():
    beside, middle = np.zeros((3, 5), F32), np.full((3, 5), 2, F32)
    middle[0, 2], middle[2, 2] = 0, np.nan
    x = run(linalg.tridiagonal_solve, beside, middle, beside, np.ones((3, 5, 1), F32))
    assert np.isfinite(x).all((1, 2)).tolist() == [False, True, False]
    assert (x[1] == 0.5).all()


@pytest.mark.parametrize("roots", [[-3e5, -1e5, -5e4, -2e4, -8e3, -3e3, -1e3], 0.1 ** np.arange(7, 0, -1)])
def test_roots_across_decades(roots):
    np.testing.assert_allclose(np.sort(run(jnp.roots, np.poly(roots), strip_zeros=False)), roots, rtol=1e-11)


@pytest.mark.parametrize(("n", "dtype"), [(6, F32), (40, C128)])
def test_the_eigenvectors_of_a_jordan_block_lie_along_one_axis(n, dtype):
    vectors = run(jnp.linalg.eig, (np.eye(n) + np.eye(n, k=1)).astype(dtype))[1]
    assert_close(abs(vectors), np.eye(n, 1), roundings=4)


def test_left_and_right_eigenvectors_of_a_badly_scaled_matrix_belong_together():
    a, scales = random(6, 6, dtype=F64), 10.0 ** np.arange(0, 180, 30)[:, None]
    values, left, right = run(linalg.eig, a * scales / scales.T)
    for matrix, vectors, factors in ((a, right / scales, values), (a.T, left * scales, values.conj())):
        vectors /= abs(vectors).max(0)
        assert_close(matrix @ vectors, vectors * factors)


@pytest.mark.parametrize(("n", "dtype"), [(8, F32), (100, F64)])
def test_q_of_a_matrix_of_rank_one_is_orthogonal(n, dtype):
    for row in (np.ones(n, dtype), np.arange(1, n + 1, dtype=dtype)):
        assert_orthonormal(run(linalg.qr, np.tile(row, (n, 1)))[0])


def test_singular_values_of_projectors():
    bases = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 150, 75))).Q
    assert_close(run(linalg.svd, bases @ adjoint(bases), compute_uv=False), np.repeat([1.0, 0.0], 75))


@pytest.mark.parametrize("n", [4, 12])
def test_tiny_singular_values_of_a_diagonal_matrix(n):
    values = np.geomspace(1, 1e-30, n, dtype=F32)
    np.testing.assert_allclose(run(linalg.svd, np.diag(values), compute_uv=False), values, rtol=1e-6)


def test_eigenvectors_of_a_tridiagonal_matrix():
    middle, beside = np.full(9, 2, F32), np.full(8, -1, F32)
    solve = functools.partial(jax.scipy.linalg.eigh_tridiagonal, key=jax.random.key(0))
    values, vectors = run(solve, middle, beside)
    expected = scipy.linalg.eigh_tridiagonal(middle, beside)
    assert_close(values, expected[0])
    assert_close(abs(vectors), abs(expected[1]))


@pytest.mark.parametrize("n", [5, 40])
def test_the_diagonal_of_a_hermitian_matrix_is_taken_to_be_real(n):
    def factors(a):
        values = linalg.eigh(a, symmetrize_input=False)[1]
        return linalg.cholesky(a, symmetrize_input=False), values, linalg.tridiagonal(a)[1:]

    assert_agrees_with_xla(factors, matrices((2, n, n), C128) + 3 * n * np.eye(n), tolerance=1e-9)


def test_reductions_to_condensed_forms():
    a = matrices((2, 5, 5), C128)
    assert_agrees_with_xla(linalg.hessenberg, a, tolerance=1e-12)
    for lower in (False, True):
        assert_agrees_with_xla(functools.partial(linalg.tridiagonal, lower=lower), a + adjoint(a), tolerance=1e-12)


@pytest.mark.parametrize("n", [3, 20])
def test_gradients(n):
    def loss(a):
        gram = a @ a.T + jnp.eye(n)
        factors = jnp.linalg.cholesky(gram), jnp.linalg.solve(gram, a), *jnp.linalg.qr(a), *jnp.linalg.eigh(gram)
        values = jnp.linalg.slogdet(a)[1], *jnp.linalg.svd(a), jnp.linalg.eigvals(a)
        return sum(jnp.sum(abs(array) ** 3) for array in (*factors, *values))

    assert_agrees_with_xla(jax.grad(loss), random(n, n, dtype=F64), tolerance=1e-9)


def test_routines_in_loops_and_branches():
    a = random(20, 20) + 8 * np.eye(20, dtype=F32)

    def step(x):
        return jnp.fft.irfft(jnp.fft.rfft(jnp.linalg.solve(a + x[0, 0], x).ravel()) * 7).reshape(x.shape)

    def program(x, count):
        x = jax.lax.fori_loop(0, 5, lambda _, x: step(x), x)
        return jax.lax.fori_loop(0, count, lambda i, x: jax.lax.cond(i % 2 == 0, step, jnp.sin, x), x)

    program = jax.jit(program)
    for seed in range(3):
        assert_agrees_with_xla(program, random(20, 4, seed=seed) / 10, 2 + seed, tolerance=1e-4)


def test_export():
    a = random(4, 4)
    assert_close(np.asarray(jax.export.export(jax.jit(jnp.linalg.inv))(a).call(a)), np.linalg.inv(a))


def test_results_do_not_depend_on_the_number_of_threads():
    code = """
        import hashlib, jax.numpy as jnp, numpy as np
        a = np.random.default_rng(0).standard_normal((4, 100, 100)).astype(np.float32)
        print(hashlib.sha256(b"".join(x.tobytes() for x in (*jnp.linalg.svd(a), jnp.fft.fft(a)))).hexdigest())
    """
    one, many = (run_python(code, RAYON_NUM_THREADS=threads).stdout for threads in ("1", "5"))
    assert one == many != ""


def test_many_right_hand_sides():
    triangle = np.tril(random(2, 20, 20, dtype=np.float32)) / 8 + np.eye(20, dtype=np.float32)
    sides = random(2, 20, 300, dtype=np.float32)
    solutions = jax.scipy.linalg.solve_triangular(triangle, sides, lower=True)
    np.testing.assert_allclose(triangle @ np.asarray(solutions), sides, atol=1e-4)


@pytest.mark.parametrize("size", [9, 32, 65, 128, 129])
def test_a_cholesky_factor_ignores_what_is_above_the_diagonal(size):
    a = matrices((2, size, size), F32)
    definite = a @ adjoint(a) + size * np.eye(size, dtype=F32)
    littered = np.where(np.tri(size, dtype=bool), definite, np.nan)
    assert_close(run(linalg.cholesky, littered, symmetrize_input=False), np.linalg.cholesky(definite))


@pytest.mark.parametrize("size", [12, 27, 100])
def test_a_factor_is_read_before_between_and_after_its_solves(size):
    def solves(a, y):
        factor = jnp.linalg.cholesky(a @ a.mT + size * jnp.eye(size, dtype=F32))
        first = jax.scipy.linalg.cho_solve((factor, True), y)
        mixed = first - first.mean(0)
        return jnp.linalg.solve(factor, mixed), jnp.log(jnp.diagonal(factor, 0, 1, 2)).sum(1), first, factor.mT

    assert_agrees_with_xla(solves, matrices((3, size, size), F32), matrices((3, size, 2), F32, seed=1), tolerance=1e-4)
