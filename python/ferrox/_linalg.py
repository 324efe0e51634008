"""How JAX's linear-algebra primitives are lowered: each function takes a primitive's operands and parameters.

Most become custom calls, for which the compiler chooses between a library and generated code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Subset = tuple[int, int] | None

CUSTOM_CALLS = tuple(
    f"ferrox.{name}"
    for name in (
        *("lu", "pivots_to_permutation", "eigh", "singular_values", "svd_thin", "svd_full", "tridiagonal_solve"),
        *("eig", "eig_left", "eig_right", "eig_left_right", "schur"),
    )
)


def _call(name: str, operands: Sequence[Array], *results: tuple[tuple[int, ...], Any]) -> list[Array]:
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]  # type: ignore[no-untyped-call]
    # The compiler factors nothing narrower than f32, and JAX allows that of some primitives.
    wide = [jax.ShapeDtypeStruct(ty.shape, _widened(ty.dtype)) for ty in types]  # type: ignore[no-untyped-call]
    arrays = jax.ffi.ffi_call(f"ferrox.{name}", wide)(*(array.astype(_widened(array.dtype)) for array in operands))
    return [array.astype(ty.dtype) for array, ty in zip(arrays, types, strict=True)]


def _widened(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _real_type(a: Array) -> Any:
    return jnp.finfo(a.dtype).dtype  # type: ignore[no-untyped-call]


def _rank(a: Array) -> int:
    rank: int = jax.core.min_dim(*a.shape[-2:])
    return rank


def _lu(a: Array) -> list[Array]:
    factors, pivots = _call("lu", [a], (a.shape, a.dtype), ((*a.shape[:-2], _rank(a)), jnp.int32))
    return [factors, pivots, *_pivots_to_permutation(pivots, permutation_size=a.shape[-2])]


def _pivots_to_permutation(pivots: Array, *, permutation_size: int) -> list[Array]:
    return _call("pivots_to_permutation", [pivots], ((*pivots.shape[:-1], permutation_size), jnp.int32))


def _eigh(a: Array, *, lower: bool, subset_by_index: Subset, **_: Any) -> list[Array]:
    a = a if lower else a.mT.conj()
    vectors, values = _call("eigh", [a], (a.shape, a.dtype), (a.shape[:-1], _real_type(a)))
    return [array[..., slice(*subset_by_index or (None,))] for array in (vectors, values)]


def _svd(a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Subset, **_: Any) -> list[Array]:
    (*batch, rows, columns), rank = a.shape, _rank(a)
    values_type, subset = ((*batch, rank), _real_type(a)), slice(*subset_by_index or (None,))
    if not compute_uv:
        return [_call("singular_values", [a], values_type)[0][..., subset]]
    name, left, right = ("svd_full", rows, columns) if full_matrices else ("svd_thin", rank, rank)
    s, u, vh = _call(name, [a], values_type, ((*batch, rows, left), a.dtype), ((*batch, right, columns), a.dtype))
    return [s, u, vh] if full_matrices else [s[..., subset], u[..., subset], vh[..., subset, :]]


def _eig(a: Array, *, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool, **_: Any) -> list[Array]:
    sides = ["left"] * compute_left_eigenvectors + ["right"] * compute_right_eigenvectors
    dtype = jnp.complex128 if _real_type(a).itemsize == 8 else jnp.complex64
    return _call("_".join(["eig", *sides]), [a], (a.shape[:-1], dtype), *[(a.shape, dtype) for _ in sides])


def _tridiagonal_solve(*operands: Array, perturb_singular: bool = False) -> list[Array]:
    if perturb_singular:
        return _each_matrix(_perturbed_solve, operands[-1], *operands[:-1])
    return _call("tridiagonal_solve", operands, (operands[-1].shape, operands[-1].dtype))


def _perturbed_solve(sides: Array, lower: Array, middle: Array, upper: Array) -> list[Array]:
    """Elimination with partial pivoting, in which a pivot that would cause an overflow gives way to a small one."""
    if sides.shape[0] == 0:
        return [sides]
    # An equation holds the factors of three unknowns in a row, and then its right-hand sides.
    equations = jnp.column_stack([lower, middle, upper.at[-1].set(0), sides])

    def without_first_unknown(equation: Array) -> Array:
        return jnp.concatenate([equation[1:3], jnp.zeros_like(equation[:1]), equation[3:]])

    def eliminate(waiting: Array, below: Array) -> tuple[Array, Array]:
        exchange = abs(below[0]) > abs(waiting[0])
        pivot, other = jnp.where(exchange, below, waiting), jnp.where(exchange, waiting, below)
        return without_first_unknown(other - jnp.where(pivot[0] == 0, 0, other[0] / pivot[0]) * pivot), pivot

    last, others = jax.lax.scan(eliminate, without_first_unknown(equations[0]), equations[1:])
    triangle = jnp.vstack([others, last])
    limits = jnp.finfo(sides.dtype)  # type: ignore[no-untyped-call]
    small = jnp.maximum(limits.eps * jnp.max(abs(triangle[:, :3])), limits.tiny)

    def substitute(known: tuple[Array, Array], equation: Array) -> tuple[tuple[Array, Array], Array]:
        rest = equation[3:] - equation[1] * known[0] - equation[2] * known[1]
        exact = rest / equation[0]
        unknown = jnp.where(jnp.isfinite(exact), exact, rest / jnp.maximum(small, limits.tiny * abs(rest)))
        return (unknown, known[0]), unknown

    zeros = jnp.zeros_like(sides[0])
    return [jax.lax.scan(substitute, (zeros, zeros), triangle, reverse=True)[1]]


def _lengths(columns: Array) -> Array:
    size = jnp.max(abs(columns), axis=0)
    lengths: Array = jnp.linalg.norm(abs(columns) / jnp.where(size == 0, 1, size), axis=0) * size
    return lengths


def _reflect(a: Array, start: Array, column: Array) -> tuple[Array, Array, Array]:
    """Clears a column below row `start`, and keeps the reflector there as LAPACK does. Gives it and its scale too."""
    rows, columns = (jnp.arange(size, dtype=start.dtype) for size in a.shape)
    # The reflector is that of a QR factorisation of the column alone, rolled so that it begins at `start`.
    active = jnp.roll(jnp.where(rows >= start, a[:, column], 0), -start)
    packed, scales = jnp.linalg.qr(active[:, None], mode="raw")
    cleared, scale = jnp.roll(packed[0], start), scales[0]
    reflector = jnp.where(rows > start, cleared, (rows == start).astype(a.dtype))
    finished = jnp.where(rows >= start, cleared, a[:, column])
    reflected = a - jnp.outer(reflector, scale.conj() * jnp.matmul(reflector.conj(), a, precision="highest"))
    return jnp.where(columns[None] > column, reflected, a).at[:, column].set(finished), reflector, scale


def _each_matrix(function: Callable[..., Any], a: Array, *others: Array) -> list[Array]:
    for _ in a.shape[:-2]:
        function = jax.vmap(function)
    return list(function(a, *others))


def _pivoted_qr(a: Array, leading: Array, **_: Any) -> list[Array]:
    """Columns for which `leading` is not zero come first. The order that is returned counts from one."""
    rows, columns = (jnp.arange(size, dtype=leading.dtype) for size in a.shape[-2:])

    def factor(a: Array, leading: Array) -> tuple[Array, Array, Array]:
        def step(state: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
            a, order = state
            merit = jnp.where(leading[order] != 0, jnp.inf, _lengths(jnp.where(rows[:, None] >= index, a, 0)))
            best = jnp.argmax(jnp.where(columns >= index, merit, -1)).astype(index.dtype)
            exchange = columns.at[index].set(best).at[best].set(index)
            a, _, scale = _reflect(a[:, exchange], index, index)
            return (a, order[exchange]), scale

        (a, order), scales = jax.lax.scan(step, (a, columns), columns[: _rank(a)])
        return a, order + 1, scales

    return _each_matrix(factor, a, leading)


def _hessenberg(a: Array) -> list[Array]:
    def step(a: Array, index: Array) -> tuple[Array, Array]:
        a, reflector, scale = _reflect(a, index + 1, index)
        return a - jnp.outer(scale * jnp.matmul(a, reflector, precision="highest"), reflector.conj()), scale

    return _each_matrix(lambda a: jax.lax.scan(step, a, jnp.arange(a.shape[-1] - 1)), a)


def _tridiagonal(a: Array, *, lower: bool) -> list[Array]:
    if not lower:
        packed, *vectors = _tridiagonal(a[..., ::-1, ::-1], lower=True)
        return [packed[..., ::-1, ::-1], *(vector[..., ::-1] for vector in vectors)]
    below, is_diagonal = jnp.tril(a, -1), jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=bool), a.shape)
    packed, scales = _hessenberg(jnp.where(is_diagonal, a.real.astype(a.dtype), below + below.mT.conj()))
    diagonals = (jnp.diagonal(packed, offset, -2, -1).real for offset in (0, -1))
    return [jnp.tril(packed) + jnp.triu(a, 1), *diagonals, scales]


def _schur(a: Array, *, compute_schur_vectors: bool, sort_eig_vals: bool, **_: Any) -> list[Array]:
    if sort_eig_vals:
        raise NotImplementedError("schur cannot sort its eigenvalues, on Ferrox as on JAX's own back ends")
    return _call("schur", [a], (a.shape, a.dtype), (a.shape, a.dtype))[: 1 + compute_schur_vectors]


# By the name of a primitive.
LOWERINGS: dict[str, Callable[..., list[Array]]] = {
    "eig": _eig,
    "eigh": _eigh,
    "geqp3": _pivoted_qr,
    "hessenberg": _hessenberg,
    "lu": _lu,
    "lu_pivots_to_permutation": _pivots_to_permutation,
    "schur": _schur,
    "svd": _svd,
    "tridiagonal": _tridiagonal,
    "tridiagonal_solve": _tridiagonal_solve,
}
