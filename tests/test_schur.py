"""The Schur decomposition, and the functions of `jax.scipy.linalg` that rest on it."""

import jax
import numpy as np
import pytest
import scipy.linalg
from jax.lax import linalg
from support import assert_identical, random


@pytest.fixture(autouse=True)
def precise():
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        yield


def matrices(shape, dtype, seed=0):
    parts = random(2, *shape, dtype=np.float64, seed=seed)
    return (parts[0] + 1j * parts[1] if np.issubdtype(dtype, np.complexfloating) else parts[0]).astype(dtype)


def assert_decomposes(a):
    forms, bases = map(np.asarray, linalg.schur(a))
    assert (forms.dtype, bases.dtype, forms.shape, bases.shape) == (a.dtype, a.dtype, a.shape, a.shape)
    n = a.shape[-1]
    tolerance = 20 * n * np.finfo(a.dtype).eps
    for matrix, form, basis in zip(*(array.reshape(-1, n, n) for array in (a, forms, bases)), strict=True):
        size = abs(matrix).max() or 1
        np.testing.assert_allclose(basis @ (form / size) @ basis.conj().T, matrix / size, atol=tolerance, rtol=0)
        np.testing.assert_allclose(basis.conj().T @ basis, np.eye(n), atol=tolerance, rtol=0)
        assert not np.tril(form, -1 if np.iscomplexobj(a) else -2).any()
        blocks = np.flatnonzero(np.diag(form, -1))
        assert (np.diff(blocks) > 1).all()
        for at in blocks:
            assert form[at, at] == form[at + 1, at + 1]
            assert np.sign(form[at, at + 1]) == -np.sign(form[at + 1, at])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1), "f"), ((200, 2, 2), "d"), ((2, 3, 7, 7), "f"), ((5, 6, 6), "F"), ((20, 20), "D"), ((90, 90), "d")],
)
def test_random_matrices(shape, dtype):
    assert_decomposes(matrices(shape, np.dtype(dtype)))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_hard_matrices(dtype):
    a, eye, limits = matrices((6, 6), dtype), np.eye(6), np.finfo(dtype)
    jordan, rotation = eye + np.eye(6, k=1), np.linalg.qr(matrices((6, 6), np.float64))[0]
    graded = a * np.logspace(0, -15, 6)[:, None]
    hard = [0 * a, eye, np.ones((6, 6)), np.tril(a), np.roll(eye, 1, 0), a - a.T, rotation @ jordan @ rotation.T]
    assert_decomposes(np.array([*hard, graded, a * (limits.max / 100), a * (limits.tiny / limits.eps)], dtype))


def test_a_matrix_that_is_not_finite_spoils_only_its_own_results():
    a = matrices((3, 4, 4), np.float32)
    spoilt = a.copy()
    spoilt[0, 1, 2], spoilt[2, 0, 0] = np.nan, np.inf
    for result, sound in zip(linalg.schur(spoilt), linalg.schur(a), strict=True):
        assert np.isnan(result[::2]).all()
        assert_identical(result[1], sound[1])


def test_the_form_alone_and_empty_matrices():
    a = matrices((4, 4), np.float32)
    (form,) = linalg.schur(a, compute_schur_vectors=False)
    assert_identical(form, linalg.schur(a)[0])
    assert [result.shape for result in linalg.schur(np.zeros((2, 0, 0), np.float32))] == [(2, 0, 0)] * 2
    with pytest.raises(NotImplementedError, match="cannot sort"):
        linalg.schur(a, sort_eig_vals=True)


def test_the_functions_that_rest_on_it():
    a, b, c = (matrices((5, 5), np.float64, seed) for seed in range(3))
    functions = jax.scipy.linalg

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-10, rtol=0)

    assert_close(functions.sqrtm(a + 5 * np.eye(5)), scipy.linalg.sqrtm(a + 5 * np.eye(5)))
    assert_close(functions.funm(a, jax.numpy.exp), scipy.linalg.expm(a))
    assert_close(functions.solve_sylvester(a, b, c), scipy.linalg.solve_sylvester(a, b, c))
    form, basis = map(np.asarray, functions.rsf2csf(*functions.schur(a)))
    assert_close(basis @ np.triu(form) @ basis.conj().T, a)
