"""Lowers a `pallas_call` to a `ferrox.grid`, whose body is a function of the cell's position."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from ferrox._jax_internals.guards import private, required
from ferrox._jax_internals.pallas import FEATURE, GRID, mosaic
from ferrox._jax_internals.pallas.body import Cell
from ferrox._jax_internals.pallas.refs import NotNativeError, Ref, custom_call

# What JAX's Triton back end takes if a kernel says nothing.
_USUAL_WARPS, _USUAL_STAGES = 4, 3
# Indices and the number of a cell are s32.
_MOST = 2**31 - 1


def lower(default: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    """`default` is JAX's own rule, whose errors are the program's."""
    with required(FEATURE):
        interpret, name = params["interpret"], params["jaxpr"].debug_info.func_src_info
    if not interpret:
        mosaic.refuse(params)
        try:
            with required(FEATURE, NotNativeError, NotImplementedError):
                call = _Call(ctx.avals_in, **params)
                body = call.trace()
        except NotNativeError as reason:
            message = "The Pallas kernel %s runs in JAX's interpreter, one cell after another, because it %s."
            logging.getLogger("ferrox").warning(message, name, reason)
        else:
            return call.emit(ctx, body, operands)
    return default(ctx, *operands, **{**params, "interpret": interpret or True})


class _Call:
    """The grid's arrays are the inputs that are no output too, and then the outputs."""

    def __init__(
        self,
        avals: Sequence[Any],
        *,
        jaxpr: Any,
        grid_mapping: Any,
        input_output_aliases: Any,
        compiler_params: Any,
        **_: Any,
    ) -> None:
        self.jaxpr, self.mapping, self.hints = jaxpr, grid_mapping, compiler_params
        self.outputs = [block.array_aval for block in grid_mapping.block_mappings_output]
        self.avals = [*avals, *self.outputs]
        self._check()
        # By the position of an output's ref, that of the input which it starts as.
        self.aliases = {len(avals) + output: source for source, output in input_output_aliases}
        self.arrays = [ref for ref in range(len(self.avals)) if ref not in self.aliases.values()]
        self.array_of = {ref: array for array, ref in enumerate(self.arrays)}
        self.array_of |= {source: self.array_of[output] for output, source in self.aliases.items()}
        written = {self.array_of[ref] for ref in (*_written_refs(jaxpr), *range(len(avals), len(self.avals)))}
        self.written = sorted(written)

    def _check(self) -> None:
        sizes = [*self.mapping.grid, *(size for aval in self.avals for size in aval.shape)]
        if not all(isinstance(size, int | np.integer) for size in sizes):
            raise NotNativeError("has a grid or an array whose size is not fixed")
        if 0 in sizes or max([math.prod(self.mapping.grid), *sizes]) > _MOST:
            raise NotNativeError("has a grid or an array that is empty or too long")
        if len(self.jaxpr.invars) != len(self.avals):
            raise NotNativeError("has scratch memory")
        if any(jnp.issubdtype(aval.dtype, jax.dtypes.extended) for aval in self.avals):
            raise NotNativeError("takes keys or semaphores")

    def trace(self) -> Any:
        positions = [jax.ShapeDtypeStruct((), np.int32)] * len(self.mapping.grid)  # type: ignore[no-untyped-call]
        # A program may forbid implicit promotion in its own code, which must not reach Ferrox's.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
            return jax.make_jaxpr(self._run_cell)(*positions)

    def _run_cell(self, *positions: Any) -> None:
        own = [axis for axis in range(len(positions)) if axis not in self.mapping.vmapped_dims]
        names = self.mapping.grid_names or ()
        names = [names[axis] for axis in own] if len(names) == len(positions) else names
        cell = Cell([positions[axis] for axis in own], [self.mapping.grid[axis] for axis in own], names)
        shapes = [aval.shape for aval in self.avals[: self.mapping.num_index_operands]]
        refs = scalars = [self._ref(ref, [0] * len(shape), shape) for ref, shape in enumerate(shapes)]
        for block in self.mapping.block_mappings:
            kinds = [type(axis).__name__ for axis in block.block_shape]
            is_padded = any(getattr(axis, "padding", (0, 0)) != (0, 0) for axis in block.block_shape)
            is_transformed = bool(getattr(block, "transforms", ()))  # JAX 0.12 has no such field.
            if is_transformed or is_padded or not set(kinds) <= {"Blocked", "Element", "Squeezed"}:
                raise NotNativeError("has a block that is padded, transformed or of no fixed size")
            sizes = [getattr(axis, "block_size", None) for axis in block.block_shape]
            indices = zip(cell.run(block.index_map_jaxpr, *positions, *scalars), kinds, sizes, strict=True)
            starts = [index * size if kind == "Blocked" else index for index, kind, size in indices]
            refs = [*refs, self._ref(len(refs), starts, sizes)]
        cell.run(self.jaxpr, *refs)

    def _ref(self, position: int, starts: Sequence[Any], block: Sequence[int | None]) -> Ref:
        aval, array = self.avals[position], self.array_of[position]
        return Ref(array, aval.shape, aval.dtype, array in self.written, starts, block)

    def emit(self, ctx: Any, body: Any, operands: Sequence[Any]) -> Sequence[Any]:
        def start(ref: int) -> Any:
            if ref < len(operands) or ref in self.aliases:
                return operands[self.aliases.get(ref, ref)]
            fill = mlir.lower_fun(functools.partial(_unset, self.avals[ref]), multiple_results=False)
            return fill(ctx.replace(avals_in=[], avals_out=[self.avals[ref]]))[0]

        arrays, outputs = [start(ref) for ref in self.arrays], range(len(operands), len(self.avals))
        vmapped, axes = self.mapping.vmapped_dims, range(len(self.mapping.grid))
        settings = {
            "counts": self.mapping.grid,
            # Kernels are tuned for Triton's order, in which the cells that share an input find it in the cache.
            "launch_order": [*(axis for axis in axes if axis not in vmapped), *reversed(vmapped)],
            "written": self.written,
            "unset": [self.array_of[ref] for ref in outputs if ref not in self.aliases],
            "concurrent": hasattr(self.hints, "num_warps"),
            "warps": getattr(self.hints, "num_warps", None) or _USUAL_WARPS,
            "stages": getattr(self.hints, "num_stages", None) or _USUAL_STAGES,
        }
        called = ir.ArrayAttr.get([ir.FlatSymbolRefAttr.get(_function(ctx, body))])
        results = custom_call(
            GRID, [arrays[array].type for array in self.written], arrays, settings, called_computations=called
        )
        return [results[self.written.index(self.array_of[ref])] for ref in outputs]


def _written_refs(jaxpr: Any) -> list[int]:
    """Effects name a ref by its position in some releases of JAX, and by its variable in others."""
    writes = (private("state.types", "WriteEffect"), private("state.types", "AccumEffect"))
    refs = [
        getattr(effect, "input_index", None) if not hasattr(effect, "input") else effect.input
        for effect in jaxpr.effects
        if isinstance(effect, writes)
    ]
    return [ref if isinstance(ref, int) else jaxpr.invars.index(ref) for ref in refs]


def _unset(aval: Any) -> jax.Array:
    """What JAX's interpreter leaves in an output that the kernel does not write."""
    if jnp.issubdtype(aval.dtype, jnp.integer):
        return jnp.full(aval.shape, jnp.iinfo(aval.dtype).min, aval.dtype)  # type: ignore[no-untyped-call]
    return jnp.full(aval.shape, aval.dtype != bool and np.nan, aval.dtype)


def _function(ctx: Any, body: Any) -> str:
    """Adds a function for the jaxpr to the module, and gives its name."""
    position, symbols = ir.RankedTensorType.get([], ir.IntegerType.get_signless(32)), ctx.module_context.symbol_table
    name = next(name for number in itertools.count() if (name := f"pallas_cell_{number}") not in symbols)
    with ir.InsertionPoint(ctx.module_context.module.body):
        # The stubs describe the generated class, not the one that extends it.
        declare: Any = func.FuncOp
        function = declare(name, ([position] * len(body.in_avals), []), visibility="private")
    symbols.insert(function)
    with ir.InsertionPoint(block := function.add_entry_block()):
        mlir.lower_fun(jaxpr_as_fun(body))(ctx.replace(avals_in=body.in_avals, avals_out=[]), *block.arguments)
        func.ReturnOp([])
    return name
