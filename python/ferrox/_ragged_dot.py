"""How `jax.lax.ragged_dot_general` is lowered: its axes are folded into the two forms of one custom call.

docs/saved-programs.md describes the call. A further axis of a group's rows, or of its K dimension, multiplies the sizes
of the groups. A batch of `b` problems with `g` groups each becomes one problem with `b * g` groups.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

CUSTOM_CALL = "ferrox.ragged_dot"

Axes = list[int]

# For the algorithms that the custom call can follow: the type that operands are rounded to, and whether f32 must keep
# all its bits. These mean what they mean for `dot_general`.
_ALGORITHMS = {
    "DEFAULT": (None, False),
    "F16_F16_F32": (jnp.float16, False),
    "BF16_BF16_F32": (jnp.bfloat16, False),
    "TF32_TF32_F32": (jnp.float32, False),
    **dict.fromkeys(("F32_F32_F32", "TF32_TF32_F32_X3"), (jnp.float32, True)),
    **dict.fromkeys(("BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"), (jnp.float32, True)),
}


@dataclasses.dataclass(frozen=True)
class _Side:
    """What each axis of an operand is for."""

    batch: Axes
    contracting: Axes
    free: Axes


@dataclasses.dataclass(frozen=True)
class Plan:
    """One use of the primitive, as a custom call."""

    lhs: _Side
    rhs: _Side
    ragged_axis: int
    # The right operand's axis of groups, which it has only if the rows are ragged.
    group_axes: Axes
    rounded_to: Any
    is_highest: bool

    @staticmethod
    def of(ranks: Sequence[int], numbers: Any, precision: Any) -> "Plan | None":
        """`ranks` are those of the three operands. None if JAX's own expansion must do."""
        (contracting, batch), group_axes = numbers.dot_dimension_numbers, list(numbers.rhs_group_dimensions)
        lhs = _side(ranks[0], batch[0], contracting[0], [])
        rhs = _side(ranks[1], batch[1], contracting[1], group_axes)
        (axis,) = numbers.lhs_ragged_dimensions
        # A ragged batch is an ordinary matmul. Sizes that also vary along an axis other than the batch's are rare.
        if axis in lhs.batch or ranks[2] not in (1, 1 + len(lhs.batch)):
            return None
        if precision is None or type(precision) is tuple:
            return Plan(lhs, rhs, axis, group_axes, None, lax.Precision.HIGHEST in (precision or ()))
        algorithm = _ALGORITHMS.get(getattr(precision, "name", ""))
        return algorithm and Plan(lhs, rhs, axis, group_axes, *algorithm)

    def joins_axes(self) -> bool:
        return bool(self.lhs.batch) or any(
            len(axes) > 1 for axes in (self.lhs.free, self.lhs.contracting, self.rhs.free)
        )

    def apply(self, lhs: Array, rhs: Array, sizes: Array, *, shape: tuple[int, ...], dtype: Any) -> Array:
        """The primitive's result, which has that shape and type."""
        if any(size == 0 for array in (lhs, rhs, sizes) for size in array.shape):
            return jnp.zeros(shape, dtype)
        if self.rounded_to is not None and jnp.issubdtype(dtype, jnp.floating):
            lhs, rhs = lhs.astype(self.rounded_to), rhs.astype(self.rounded_to)
        elif lhs.dtype != rhs.dtype and not all(_is_byte_of_kind(array.dtype, dtype) for array in (lhs, rhs)):
            lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
        return (self._rows if self.group_axes else self._contraction)(lhs, rhs, sizes, dtype).reshape(shape)

    def _rows(self, lhs: Array, rhs: Array, sizes: Array, dtype: Any) -> Array:
        left, right = self.lhs, self.rhs
        position = left.free.index(self.ragged_axis)
        rows = left.batch + _in_front(left.free, position)
        sizes, is_in_a_group = self._folded(sizes, lhs, rows)
        matrix = _joined(lhs, rows, left.contracting)
        matrices = _joined(rhs, right.batch + self.group_axes, right.contracting, right.free)
        result = self._call(matrix, matrices, sizes, (matrix.shape[0], matrices.shape[2]), dtype)
        result = _masked(result, is_in_a_group).reshape(*(lhs.shape[axis] for axis in rows), matrices.shape[2])
        return jnp.moveaxis(result, len(left.batch), len(left.batch) + position)

    def _contraction(self, lhs: Array, rhs: Array, sizes: Array, dtype: Any) -> Array:
        position, groups = self.lhs.contracting.index(self.ragged_axis), sizes.shape[-1]
        left, right = (side.batch + _in_front(side.contracting, position) for side in (self.lhs, self.rhs))
        sizes, is_in_a_group = self._folded(sizes, lhs, left)
        lhs = _masked(_joined(lhs, left, self.lhs.free), is_in_a_group).T
        rhs = _masked(_joined(rhs, right, self.rhs.free), is_in_a_group)
        result = self._call(lhs, rhs, sizes, (sizes.shape[0], lhs.shape[0], rhs.shape[1]), dtype)
        return result.reshape(sizes.shape[0] // groups, groups, *result.shape[1:]).swapaxes(0, 1)

    def _folded(self, sizes: Array, lhs: Array, axes: Axes) -> tuple[Array, Array | None]:
        """The sizes for `axes` joined into one: the batch, the ragged axis and those inside it.

        Groups must be adjacent, so in a batch each problem's last group takes in what lies after it. The second result
        then says which positions are really in a group.
        """
        if len(axes) == 1:
            return sizes, None
        batch, length = _count(lhs, self.lhs.batch), lhs.shape[self.ragged_axis]
        inner = _count(lhs, axes[len(self.lhs.batch) + 1 :])
        sizes = sizes.astype(jnp.int32) if sizes.dtype.itemsize < 4 else sizes
        sizes = jnp.minimum(jnp.maximum(sizes, 0), length).astype(jnp.int32)
        if not self.lhs.batch:
            return sizes * inner, None
        sizes = sizes.reshape(batch if sizes.ndim > 1 else 1, sizes.shape[-1])
        ends = jnp.minimum(jnp.cumsum(sizes, axis=1, dtype=jnp.int32), length) * inner
        ends = jnp.broadcast_to(ends, (batch, ends.shape[1]))
        is_in_a_group = lax.broadcasted_iota(jnp.int32, (batch, length * inner), 1) < ends[:, -1:]
        bounds = [jnp.zeros_like(ends[:, :1]), ends[:, :-1], jnp.zeros_like(ends[:, :1]) + length * inner]
        return jnp.diff(jnp.concatenate(bounds, axis=1)).ravel(), is_in_a_group.ravel()

    def _call(self, lhs: Array, rhs: Array, sizes: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        call = jax.ffi.ffi_call(CUSTOM_CALL, jax.ShapeDtypeStruct(shape, dtype))  # type: ignore[no-untyped-call]
        return call(lhs, rhs, sizes, **({"precision": "highest"} if self.is_highest else {}))


def _side(rank: int, batch: Sequence[int], contracting: Sequence[int], others: Axes) -> _Side:
    free = [axis for axis in range(rank) if axis not in (*batch, *contracting, *others)]
    return _Side([int(axis) for axis in batch], [int(axis) for axis in contracting], free)


def _is_byte_of_kind(operand: np.dtype[Any], result: Any) -> bool:
    """JAX converts operands of two types to the result's. A pair of 8-bit ones gives the same result as it is."""
    kinds = (jnp.integer, jnp.floating)
    return operand.itemsize == 1 and any(jnp.issubdtype(operand, of) and jnp.issubdtype(result, of) for of in kinds)


def _in_front(axes: Axes, position: int) -> Axes:
    return [axes[position], *axes[:position], *axes[position + 1 :]]


def _count(array: Array, axes: Axes) -> int:
    return math.prod(array.shape[axis] for axis in axes)


def _joined(array: Array, *lists: Axes) -> Array:
    """The array with one axis for each list of its own."""
    return array.transpose([axis for axes in lists for axis in axes]).reshape([_count(array, axes) for axes in lists])


def _masked(matrix: Array, keeps_row: Array | None) -> Array:
    return matrix if keeps_row is None else jnp.where(keeps_row[:, None], matrix, jnp.zeros((), matrix.dtype))
