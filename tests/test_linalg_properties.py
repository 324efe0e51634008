"""Every factorisation and solve on hard matrices, held to a small multiple of the residuals that SciPy's LAPACK leaves.

By default each size is tried in one or two types, with one seed. `FERROX_LINALG_SEEDS=5` tries five seeds, every type
at every size, and more sizes.
"""

import functools
import itertools
import os
import warnings
import zlib

import jax
import numpy as np
import pytest
import scipy.linalg
from jax.lax import linalg

pytestmark = pytest.mark.kernels

F32, F64, C64, C128 = TYPES = np.float32, np.float64, np.complex64, np.complex128
IS_WIDE = "FERROX_LINALG_SEEDS" in os.environ
SEEDS = range(int(os.environ.get("FERROX_LINALG_SEEDS", "1")))
# A residual may be this many times SciPy's. That is at times zero by luck, so it counts as at least sqrt(n) roundings.
MULTIPLE = 10
# From this many matrices, a GPU uses generated steps for QR, the SVD and oblong LU up to rank 64.
LARGE_BATCH = 8


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.enable_x64(), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", scipy.linalg.LinAlgWarning)
        yield


def extended(a):
    """In a type in which no product of doubles overflows, and whose rounding does not count."""
    return np.asarray(a).astype(np.clongdouble if np.iscomplexobj(a) else np.longdouble)


def adjoint(a):
    return a.conj().T


def hermitian(a):
    return np.tril(a, -1) + adjoint(np.tril(a, -1)) + np.diag(a.diagonal().real)


class Source:
    """Seeded parts of matrices."""

    def __init__(self, dtype, *seed):
        self.random, self.limits = np.random.default_rng(seed), np.finfo(dtype)
        self.is_complex = np.issubdtype(dtype, np.complexfloating)

    def normal(self, *shape):
        real, imaginary = self.random.standard_normal((2, *shape))
        return real + 1j * imaginary if self.is_complex else real

    def unitary(self, n):
        return np.linalg.qr(self.normal(n, n)).Q

    def similar(self, a):
        q = self.unitary(len(a))
        return q @ a @ adjoint(q)

    def with_spectrum(self, values):
        return self.similar(np.diag(values))

    def scales(self, n, reach=0.2):
        """They span that share of the type's exponents, on either side of one."""
        return 2.0 ** (self.random.uniform(-reach, reach, n) * self.limits.maxexp)

    def grades(self, n):
        return np.geomspace(1, float(self.limits.eps) ** 2, n)


def matrices(s, m, n):
    """Each kind of matrix by its name. Those that are square by nature are cut down from a larger one."""
    k, eps = max(m, n), float(s.limits.eps)
    index, eye, shift = np.arange(k), np.eye(k), np.eye(k, k=1)
    unit, scales, order = s.normal(1)[0], s.scales(k, 0.3), s.random.permutation(k)
    turns = np.kron(np.eye(k), [[1, 2], [-2, 1]])[:k, :k]
    companion = shift.T + np.outer(eye[0], s.normal(k) * s.grades(k)[::-1] / eps)
    kinds = {
        "random": s.normal(k, k),
        "huge": s.normal(k, k) * (float(s.limits.max) / 2**14),
        "tiny": s.normal(k, k) * (float(s.limits.tiny) * 2**14),
        "graded": s.grades(k)[:, None] * s.normal(k, k) * s.grades(k),
        "graded upwards": s.grades(k)[::-1, None] * s.normal(k, k) * s.grades(k)[::-1],
        "graded spectrum": s.with_spectrum(s.grades(k)),
        "scaled rows": s.scales(k, 0.4)[:, None] * s.normal(k, k),
        "scaled columns": s.normal(k, k) * s.scales(k, 0.8),
        "scaled rows and columns": s.scales(k)[:, None] * s.normal(k, k) * s.scales(k),
        "scaled by a similarity": scales[:, None] * s.normal(k, k) / scales,
        "columns that fade into subnormals": s.normal(k, k) * np.geomspace(1, float(s.limits.tiny) * eps * 16, k),
        "subnormal but for the diagonal": np.diag(s.normal(k)) + s.normal(k, k) * (float(s.limits.tiny) / 2**10),
        "zero": 0 * eye,
        "constant": np.full((k, k), unit),
        "ones": np.ones((k, k)),
        "equal rows": np.tile(index + 1.0, (k, 1)),
        "half rank": s.normal(k, k // 2) @ s.normal(k // 2, k),
        "sparse": s.normal(k, k) * (s.random.random((k, k)) < 2 / k),
        "projector": s.with_spectrum(1.0 * (index < k // 2)),
        "clustered": s.with_spectrum(index % 3 - 1 + 10 * eps * s.random.standard_normal(k)),
        "unitary": s.unitary(k),
        "cyclic shift": np.roll(eye, 1, 0),
        "glued Wilkinson": np.diag(abs(index % 21 - 10.0)) + hermitian(shift.T * np.where(index % 21 == 20, 1e-7, 1)),
        "Jordan block": unit * eye + shift,
        "nilpotent": shift.T,
        "hidden Jordan blocks": s.similar(eye + shift * (index % 3 > 0)),
        "defective pairs": turns + np.eye(k, k=2),
        "companion": companion,
        "triangular": np.tril(s.normal(k, k)),
        "permuted triangular": np.triu(s.normal(k, k))[order][:, order],
        "Kahan": (eye - 0.4 * np.tri(k, k=-1)) * 0.9**index,
    }
    return {kind: extended(a[:m, :n]) for kind, a in kinds.items()}


def sizes(quick, wide):
    """`quick` has the types to try at each size. A size is the order of a matrix, or its rows and columns."""
    cases = [(size, dtype) for size, dtypes in quick.items() for dtype in dtypes]
    cases = list(itertools.product([*quick, *wide], TYPES)) if IS_WIDE else cases
    cases = [((size, size) if isinstance(size, int) else size, dtype) for size, dtype in cases]
    names = [f"{np.dtype(dtype).name}-{m}x{n}" for (m, n), dtype in cases]
    return pytest.mark.parametrize(("shape", "dtype"), cases, ids=names)


def check(routine, shape, dtype, ours, theirs, residuals, operands=lambda _, a: [a], kinds=matrices, batch=1):
    """`ours` and `theirs` take the `operands` that are made of a matrix. `residuals` takes those, then the results."""
    ours, failures = jax.jit(jax.vmap(ours)), []
    least = np.sqrt(max(shape)) * np.finfo(dtype).eps
    for seed in SEEDS:
        source = Source(dtype, seed, zlib.crc32(routine.encode()), *shape)
        problems = [
            (kind, [array.astype(dtype) for array in operands(source, a)]) for kind, a in kinds(source, *shape).items()
        ]
        for start in range(0, len(problems), batch):
            group = (problems * batch)[start : start + batch]
            results = jax.tree.leaves(ours(*map(np.stack, zip(*(arrays for _, arrays in group), strict=True))))
            for (kind, arrays), *actual in zip(group, *map(np.asarray, results), strict=True):
                found, expected = (
                    residuals(*map(extended, [*arrays, *each])) for each in (actual, jax.tree.leaves(theirs(*arrays)))
                )
                # Where LAPACK overflows or meets a singular matrix, there is nothing to compare with.
                failures += [
                    f"{routine} of {np.dtype(dtype).name}{list(shape)}, {kind}, seed {seed}: "
                    f"{name} is {float(found[name]):.2e}, and SciPy's is {float(expected[name]):.2e}"
                    for name in found
                    if np.isfinite(expected[name]) and not found[name] <= MULTIPLE * max(expected[name], least)
                ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def ratio(error, size):
    """The greatest, where no error in nothing counts as none."""
    return np.max(np.where(error == 0, 0, abs(error) / size), initial=0)


def length(a, axis=None):
    return np.sqrt(np.sum(abs(a) ** 2, axis))


def normwise(error, a):
    return ratio(length(error), length(a))


def columnwise(error, a):
    return ratio(length(error, 0), length(a, 0))


def skew(columns):
    return abs(adjoint(columns) @ columns - np.eye(columns.shape[1])).max()


def disorder(rising):
    return ratio(np.minimum(np.diff(rising), 0), abs(rising).max())


def componentwise(product, a, x, b, dtype):
    """The backward error of a solution, after Oettli and Prager. An unknown may have underflowed."""
    return ratio(b - product(a, x), product(abs(a), abs(x) + np.finfo(dtype).tiny) + abs(b) + np.finfo(dtype).tiny)


@sizes({3: [C64], 8: [F32], 9: [F64], 16: [C128], 17: [F32], 70: [F64], 140: [C128]}, [1, 2, 33, 64])
def test_cholesky(shape, dtype):
    def operands(source, a):
        gram = a @ adjoint(a)
        sizes = np.where(gram.diagonal() == 0, 1, gram.diagonal().real)
        np.fill_diagonal(gram, sizes * (1 + 8 * len(a) * source.limits.eps))
        return [hermitian(gram / np.outer(sizes, sizes) ** 0.25)]

    def residuals(a, factor):
        return {"A - L L*": ratio(a - factor @ adjoint(factor), np.sqrt(abs(np.outer(a.diagonal(), a.diagonal()))))}

    ours = functools.partial(linalg.cholesky, symmetrize_input=False)
    check("cholesky", shape, dtype, ours, functools.partial(scipy.linalg.cholesky, lower=True), residuals, operands)


@sizes({3: [C128], 8: [F32], 9: [F64], 16: [C64], 17: [F32], 70: [F64, C128]}, [1, 2, 33, 140])
def test_triangular_solve(shape, dtype):
    def operands(source, a):
        a = np.tril(a) + np.diag(a.diagonal().astype(dtype) == 0)
        return [a, a @ (source.normal(len(a), 3) / np.sqrt(abs(a).max(0))[:, None]) / np.sqrt(abs(a).max())]

    def theirs(a, b):
        return scipy.linalg.solve_triangular(a, b, lower=True)

    def residuals(a, b, x):
        return {"b - A x": componentwise(np.matmul, a, x, b, dtype)}

    ours = functools.partial(linalg.triangular_solve, left_side=True, lower=True)
    check("triangular_solve", shape, dtype, ours, theirs, residuals, operands)


def check_lu(shape, dtype, batch=1):
    def residuals(a, factors, pivots):
        rank, a = min(shape), a.copy()
        for row, pivot in enumerate(pivots.astype(int)):
            a[[row, pivot]] = a[[pivot, row]]
        lower = np.tril(factors, -1)[:, :rank] + np.eye(len(a), rank)
        # Pivots are chosen by the sum of their parts, so a complex multiplier may reach sqrt(2).
        excess = np.maximum(abs(lower).max() - (np.sqrt(2) if np.iscomplexobj(a) else 1), 0)
        return {"P A - L U": columnwise(a - lower @ np.triu(factors)[:rank], a), "the multipliers' excess": excess}

    check("lu", shape, dtype, lambda a: linalg.lu(a)[:2], scipy.linalg.lu_factor, residuals, batch=batch)


@sizes({3: [C64], 8: [F32], 9: [F64], 16: [C128], 17: [F32], (70, 40): [C64], (20, 45): [F64]}, [1, 2, 140])
def test_lu(shape, dtype):
    check_lu(shape, dtype)


def qr_residuals(a, q, r):
    return {"A - Q R": columnwise(a - q @ np.triu(r), a), "Q* Q - I": skew(q)}


def check_qr(shape, dtype, batch=1):
    check("qr", shape, dtype, linalg.qr, scipy.linalg.qr, qr_residuals, batch=batch)


@sizes({(5, 3): [C64], 8: [F32], 9: [C64], 16: [F32], 17: [C128], (70, 40): [F64], (33, 45): [F32]}, [1, 2, 32, 140])
def test_qr(shape, dtype):
    check_qr(shape, dtype)


@sizes({(7, 4): [C128], 12: [F32], (50, 35): [C64, F64]}, [1, 8, 9, 16, 17, 32, 33, 140])
def test_householder_product(shape, dtype):
    def operands(_, a):
        (packed, scales), _ = scipy.linalg.qr(a.astype(dtype), mode="raw")
        return [packed, scales]

    def theirs(packed, scales):
        return scipy.linalg.get_lapack_funcs("orgqr", [packed])(packed, scales)[0]

    def residuals(packed, scales, q):
        return {"the error of Q": abs(q - reflectors_product(packed, scales)[:, : shape[1]]).max()}

    check("householder_product", shape, dtype, linalg.householder_product, theirs, residuals, operands)


@sizes({(12, 9): [F32, C128], (20, 30): [F64, C64]}, [1, 2, 70])
def test_pivoted_qr(shape, dtype):
    def residuals(a, q, r, order):
        return qr_residuals(a[:, order.astype(int)], q, r) | {"the rise of R's diagonal": disorder(-abs(r.diagonal()))}

    ours, theirs = (functools.partial(qr, pivoting=True) for qr in (linalg.qr, scipy.linalg.qr))
    check("pivoted qr", shape, dtype, ours, theirs, residuals)


def reflectors_product(packed, scales, offset=0):
    product = np.eye(len(packed), dtype=packed.dtype)
    for column, scale in enumerate(scales):
        reflector = np.concatenate([[1], packed[column + offset + 1 :, column]])
        rest = product[:, column + offset :]
        rest -= np.outer(scale * (rest @ reflector), reflector.conj())
    return product


def similarity_residuals(a, condensed, packed, scales):
    q = reflectors_product(packed, scales, offset=1)
    return {"A Q - Q H": normwise(a @ q - q @ condensed, a), "Q* Q - I": skew(q)}


@sizes({12: [F32, C64], 30: [F64, C128]}, [2, 3, 70])
def test_hessenberg(shape, dtype):
    def theirs(a):
        return scipy.linalg.get_lapack_funcs("gehrd", [a])(a)[:2]

    def residuals(a, packed, scales):
        return similarity_residuals(a, np.triu(packed, -1), packed, scales)

    check("hessenberg", shape, dtype, linalg.hessenberg, theirs, residuals)


@sizes({12: [F32, C64], 30: [F64, C128]}, [2, 3, 70])
def test_tridiagonal(shape, dtype):
    def theirs(a):
        return scipy.linalg.get_lapack_funcs("hetrd" if np.iscomplexobj(a) else "sytrd", [a])(a, lower=True)[:4]

    def residuals(a, packed, middle, beside, scales):
        return similarity_residuals(a, hermitian(np.diag(middle) + np.diag(beside, -1)), packed, scales)

    check("tridiagonal", shape, dtype, linalg.tridiagonal, theirs, residuals, lambda _, a: [hermitian(a)])


# After 32 rows the host divides and conquers, and a GPU's library leaves Jacobi's method.
@sizes({3: [C128], 8: [F32, C64], 9: [F64], 32: [C64], 33: [F32, C128], 70: [F64]}, [1, 2, 5, 140, 270])
def test_eigh(shape, dtype):
    def residuals(a, vectors, values):
        error = normwise(a @ vectors - vectors * values, a)
        return {"A V - V W": error, "V* V - I": skew(vectors), "the values' disorder": disorder(values)}

    def theirs(a):
        return scipy.linalg.eigh(a, driver="evd")[::-1]

    ours = functools.partial(linalg.eigh, symmetrize_input=False)
    check("eigh", shape, dtype, ours, theirs, residuals, lambda _, a: [hermitian(a)])


def check_svd(shape, dtype, batch=1):
    def residuals(a, u, values, vh):
        error = normwise(a - (u * values) @ vh, a)
        order = disorder(np.append(-values, 0))
        return {"A - U S V*": error, "U* U - I": skew(u), "V* V - I": skew(vh.T), "the values' disorder": order}

    ours, theirs = (functools.partial(svd, full_matrices=False) for svd in (linalg.svd, scipy.linalg.svd))
    check("svd", shape, dtype, ours, theirs, residuals, batch=batch)


# The host divides and conquers from 128, and factors a tall matrix first. A GPU's library leaves Jacobi's method after
# 1024 rows.
@sizes(
    {(3, 5): [C128], 8: [F32], 9: [F64, C64], (50, 20): [F32, C128], 130: [F64]},
    [1, 2, 127, 270, (300, 130), (1030, 12)],
)
def test_svd(shape, dtype):
    check_svd(shape, dtype)


@sizes({(6, 4): [C64], 8: [F64], 9: [F32], (20, 50): [C128], 130: [F64]}, [1, 2, 127, 270, (300, 130), (1030, 12)])
def test_singular_values(shape, dtype):
    def residuals(a, values):
        exact = scipy.linalg.svd(a.astype(C128), full_matrices=False, lapack_driver="gesvd")[1]
        return {"the values' error": ratio(values - exact, exact[0])}

    ours = functools.partial(linalg.svd, compute_uv=False)
    check("singular values", shape, dtype, ours, scipy.linalg.svdvals, residuals)


@sizes({(20, 18): [F32]}, [(11, 9), (40, 33)])
@pytest.mark.parametrize("check_routine", [check_lu, check_qr, check_svd])
def test_large_batches(check_routine, shape, dtype):
    check_routine(shape, dtype, LARGE_BATCH)


def balancing(a):
    """The scales by which LAPACK divides the rows of a matrix, and multiplies its columns."""
    moderate = (a / (abs(a).max() or 1) * 2.0**459).astype(C128)
    return extended(scipy.linalg.lapack.zgebal(moderate, scale=True, permute=False)[3])


def vector_residuals(a, values, vectors):
    """Balancing promises a small residual only in its own norm, so the lesser of that and the plain one counts."""
    errors, scales = a @ vectors - vectors * values, balancing(a)[:, None]
    sizes = [length(a), length(a / scales * scales.T) * length(vectors / scales, 0)]
    least = np.minimum(length(errors, 0) / sizes[0], length(errors / scales, 0) / sizes[1]) if a.any() else errors
    return {"A v - w v": abs(least).max(), "|v| - 1": abs(length(vectors, 0) - 1).max()}


def value_residuals(a, values):
    """How far the balanced matrix is from one that has each of some `values`, and from one whose trace is their sum."""
    if not np.isfinite(values).all():
        return {"the values' backward error": np.inf}
    scales = balancing(a)
    a = a / scales[:, None] * scales
    size = length(a) or 1
    some = values[np.argsort(abs(values))[:: max(len(a) // 4, 1)]]
    errors = [scipy.linalg.svdvals(((a - value * np.eye(len(a))) / size).astype(C128))[-1] for value in some]
    return {"the values' backward error": max(*errors, abs(values.sum() - a.trace()) / size / np.sqrt(len(a)))}


def lapack_eig(a, **options):
    """SciPy's `eig`, on a matrix whose greatest number is near one if it is huge or tiny as a whole."""
    exponent = np.frexp(abs(a).max())[1]
    scale = 2.0**exponent if abs(exponent) > 0.85 * np.finfo(a.dtype).maxexp else 1.0
    values, *vectors = jax.tree.leaves(scipy.linalg.eig((extended(a) / scale).astype(a.dtype), **options))
    return [extended(values) * scale, *vectors]


# The host deflates early from 75.
@sizes({2: [F64], 6: [F32, C128], 25: [F64, C64], 80: [F64]}, [1, 3, 4, 74, 160])
@pytest.mark.parametrize("side", ["left", "right", "neither"])
def test_eig(side, shape, dtype):
    def residuals(a, values, *vectors):
        if side == "neither":
            return value_residuals(a, values)
        return vector_residuals(*((a, values) if side == "right" else (adjoint(a), values.conj())), *vectors)

    left, right = side == "left", side == "right"
    ours = functools.partial(linalg.eig, compute_left_eigenvectors=left, compute_right_eigenvectors=right)
    check(f"eig ({side})", shape, dtype, ours, functools.partial(lapack_eig, left=left, right=right), residuals)


def bands(s, n, _, scale_rows):
    """Each kind of tridiagonal matrix as its three diagonals, beside the sizes of the unknowns."""
    ones, index, penalty = np.ones(n), np.arange(n), float(s.limits.eps) ** -1.5
    plain = {
        "random": s.normal(3, n),
        "dominant": s.normal(3, n) / 4 + [[0], [2], [0]],
        "diffusion": np.outer([-1, 2, -1], ones),
        "convection": np.outer([-1.9, 2, -0.1], ones),
        "oscillating": np.outer([1, -1.7, 1], ones),
        "small diagonal": np.outer([1, 0, -1], ones) + s.normal(3, n) * [[0], [1e-3], [0]],
        "triangular": np.outer([-1, 1, 0], ones),
        "pinned": np.outer([-1, 2.5, -1], ones) + np.outer([0, penalty, 0], index % 7 == 0),
    }
    scalings = {
        "": (ones, ones),
        ", huge": (ones * (float(s.limits.max) / 2**14 / penalty), ones),
        ", tiny": (ones * (float(s.limits.tiny) * 2**14), ones),
        ", scaled columns": (ones, s.scales(n, 0.4)),
    }
    if scale_rows:
        scalings[", graded"] = s.grades(n), s.grades(n)
        scalings[", scaled rows"] = s.scales(n, 0.4), ones
        scalings[", scaled rows and columns"] = s.scales(n), s.scales(n)
    return {
        kind + scaling: (extended(diagonals) * rows * [np.roll(columns, 1), columns, np.roll(columns, -1)], 1 / columns)
        for (kind, diagonals), (scaling, (rows, columns)) in itertools.product(plain.items(), scalings.items())
    }


def banded_product(diagonals, x):
    padded = np.pad(x, ((1, 1), (0, 0)))
    return sum(diagonal[:, None] * padded[start : start + len(x)] for start, diagonal in enumerate(diagonals))


@sizes({2: [C128], 7: [C64], 30: [F32], 200: [F64]}, [3, 4, 16, 17, 3000])
@pytest.mark.parametrize("perturb", [False, True])
def test_tridiagonal_solve(perturb, shape, dtype):
    def operands(source, system):
        diagonals, sizes = system
        diagonals[0, 0] = diagonals[2, -1] = 0
        unknowns = np.column_stack([source.normal(len(sizes), 5), np.ones(len(sizes))]) * sizes[:, None]
        return [diagonals, banded_product(diagonals, unknowns)]

    def ours(diagonals, b):
        return linalg.tridiagonal_solve(*diagonals, b, perturb_singular=perturb)

    def theirs(diagonals, b):
        *_, x, status = scipy.linalg.get_lapack_funcs("gtsv", [b])(diagonals[0, 1:], diagonals[1], diagonals[2, :-1], b)
        return x if status == 0 else x * np.nan

    def residuals(diagonals, b, x):
        return {"b - A x": componentwise(banded_product, diagonals, x, b, dtype)}

    # The perturbed solve takes LAPACK's own pivots, with which the accuracy for scaled rows is a matter of luck.
    kinds = functools.partial(bands, scale_rows=not perturb)
    check("perturbed " * perturb + "tridiagonal_solve", shape, dtype, ours, theirs, residuals, operands, kinds)
