"""A kernel's refs, as windows on its arrays. Each use of one becomes a `ferrox.access`, with an index for each axis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ferrox._jax_internals.guards import private
from ferrox._jax_internals.pallas import ACCESS

Shape = tuple[int, ...]


class NotNativeError(Exception):
    """The kernel has something that only JAX's interpreter runs. The message completes "because it ..."."""


@dataclasses.dataclass(frozen=True, eq=False)
class Ref:
    """One cell's block of an array."""

    array: int
    shape: Shape
    dtype: Any
    is_written: bool
    starts: Sequence[Any]
    # None stands for an axis of size one that the kernel does not see.
    block: Sequence[int | None]

    def load(self, transforms: Sequence[Any], mask: Any = None, other: Any = None) -> jax.Array:
        (loaded,) = self._access("load" if self.is_written else "read", transforms, mask, 0 if other is None else other)
        return jnp.asarray(loaded)

    def store(self, transforms: Sequence[Any], values: Any, mask: Any = None, combiner: str | None = None) -> None:
        self._access(combiner or "store", transforms, mask, values)

    def _access(self, kind: str, transforms: Sequence[Any], mask: Any, values: Any) -> Sequence[Any]:
        shape, indices = _indices(tuple(size for size in self.block if size is not None), transforms)
        if 0 in shape:
            raise NotNativeError("reads or writes an empty slice")
        visible, starts = iter(indices), [_index(start) for start in self.starts]
        indices = [
            start if size is None else start + next(visible) for start, size in zip(starts, self.block, strict=True)
        ]
        tiles = [jnp.asarray(True if mask is None else mask, bool), jnp.asarray(values).astype(self.dtype), *indices]
        block = tuple(size or 1 for size in self.block)
        operands = [*(jnp.broadcast_to(tile, shape) for tile in tiles), *starts]
        results: Sequence[Any] = _access().bind(*operands, kind=kind, array=self.array, shape=self.shape, block=block)
        return results


def custom_call(
    target: str, results: Sequence[Any], operands: Sequence[Any], settings: dict[str, Any], **more: Any
) -> Any:
    """`settings` are strings, sizes, and sequences of sizes."""

    def attribute(value: Any) -> Any:
        if isinstance(value, str):
            return ir.StringAttr.get(value)
        if isinstance(value, Sequence):
            return ir.ArrayAttr.get([attribute(item) for item in value])
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))

    op = stablehlo.CustomCallOp(results, operands, target, **more)
    op.attributes["mhlo.backend_config"] = ir.DictAttr.get({name: attribute(value) for name, value in settings.items()})
    return op.results


@functools.cache
def _access() -> Any:
    """Accesses to a written array have an effect, so that JAX neither drops nor merges them."""
    effect_type = type("AccessEffect", (private("effects", "Effect"),), {})
    for allowed in ("lowerable_effects", "control_flow_allowed_effects"):
        private("effects", allowed).add_type(effect_type)
    effect = effect_type()

    def abstract_eval(_mask: Any, values: Any, *_: Any, kind: str, **__: Any) -> Any:
        results = [jax.core.ShapedArray(values.shape, values.dtype)] if kind in ("read", "load") else []
        return results, set() if kind == "read" else {effect}

    def lower(ctx: Any, *operands: Any, **settings: Any) -> Any:
        results = [operands[1].type] * len(ctx.avals_out)
        return custom_call(ACCESS, results, operands, settings, has_side_effect=settings["kind"] != "read")

    primitive: Any = Primitive("ferrox_access")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, lower)
    return primitive


def _index(value: Any) -> jax.Array:
    return jnp.asarray(value).astype(np.int32)


def _indices(shape: Shape, transforms: Sequence[Any]) -> tuple[Shape, list[Any]]:
    """The shape that `transforms` leave of a block, and where in the block each element of that is."""
    if not transforms:
        return shape, [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(len(shape))]
    first, *later = transforms
    if not hasattr(first, "int_indexer_shape"):
        raise NotNativeError(f"views a ref through a {type(first).__name__}")
    if any(isinstance(leaf, Ref) or (not hasattr(leaf, "start") and _is_ref_view(leaf)) for leaf in first.indices):
        raise NotNativeError("indexes a ref with another")
    view = tuple(first.get_indexer_shape())
    if not all(isinstance(size, int) for size in view):
        raise NotNativeError("takes a slice whose size is not fixed")
    tile, within = _indices(view, later)

    # As in NumPy, the axes of index arrays take the place of neighbouring ones, and otherwise come first.
    picked = [axis for axis, index in enumerate(first.indices) if not hasattr(index, "stride")]
    place = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
    axes = range(place, place + len(first.int_indexer_shape))
    sliced = (index for axis, index in enumerate(within) if axis not in axes)

    def locate(index: Any) -> Any:
        if hasattr(index, "stride"):
            return _index(index.start) + next(sliced) * np.int32(index.stride)
        if np.ndim(index) == 0:
            return _index(index)
        index = jnp.broadcast_to(_index(index), first.int_indexer_shape)
        return index[tuple(within[axis] for axis in axes)] if later else lax.broadcast_in_dim(index, view, axes)

    return tile, [locate(index) for index in first.indices]


def _is_ref_view(value: Any) -> bool:
    return hasattr(value, "transforms")
