"""Traces a kernel's jaxpr again for one cell, with accesses for its refs and values for its program ids."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive
from jax.interpreters import mlir

from ferrox._jax_internals.pallas import EXP2, assembly
from ferrox._jax_internals.pallas.refs import NotNativeError, Ref, custom_call

# By the name of an atomic: the op that combines its values.
_COMBINERS = {"add": "add", "max": "maximum", "min": "minimum", "and": "and", "or": "or", "xor": "xor", "xchg": None}
# These run the jaxpr in the named parameter once, on their operands.
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "checkpoint", "remat", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "core_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}

Rule = Callable[..., Sequence[Any]]
_RULES: dict[str, Rule] = {}


@dataclasses.dataclass(frozen=True)
class Cell:
    """Where a cell is, along the axes that the kernel's author gave the grid."""

    positions: Sequence[Any]
    counts: Sequence[int]
    names: Sequence[Any]

    def run(self, closed: Any, *arguments: Any) -> list[Any]:
        # Only some releases of JAX keep a jaxpr's constants in a wrapper.
        jaxpr = closed if hasattr(closed, "constvars") else closed.jaxpr
        constants = getattr(closed, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        used = {id(atom) for atoms in (jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)) for atom in atoms}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            step = _Step(self, eqn, is_used=any(id(result) in used for result in eqn.outvars))
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
                rule = _RULES.get(eqn.primitive.name, _bind)
                values.update(zip(eqn.outvars, rule(step, *map(read, eqn.invars), **eqn.params), strict=True))
        return [read(atom) for atom in jaxpr.outvars]


@dataclasses.dataclass(frozen=True)
class _Step:
    cell: Cell
    eqn: Any
    is_used: bool

    def typed(self, values: Sequence[Any]) -> list[jax.Array]:
        """The first of the equation's results, without weak types, as in a loop's carries or a branch's results."""
        types = [result.aval.dtype for result in self.eqn.outvars]
        return [lax.convert_element_type(value, dtype) for value, dtype in zip(values, types, strict=False)]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _bind(step: _Step, /, *operands: Any, **params: Any) -> Sequence[Any]:
    primitive = step.eqn.primitive
    if step.eqn.effects or any(isinstance(operand, Ref) for operand in operands) or primitive.name == "run_scoped":
        raise NotNativeError(f"uses {primitive.name}")
    bound = primitive.get_bind_params(params)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)
    results = primitive.bind(*functions, *operands, **bound)
    return list(results) if primitive.multiple_results else [results]


@_rule(*_CALLS)
def _call(step: _Step, /, *operands: Any, **params: Any) -> Sequence[Any]:
    return step.cell.run(params.get(_CALLS[step.eqn.primitive.name]) or params["jaxpr"], *operands)


@_rule("scan")
def _scan(step: _Step, /, *operands: Any, jaxpr: Any, length: int, reverse: bool, **params: Any) -> Sequence[Any]:
    counts = [len(group) for group in params["ft_in"].unpack()] if "ft_in" in params else None
    fixed, carried = counts[:2] if counts else (params["num_consts"], params["num_carry"])
    constants, firsts, sequences = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
    if any(isinstance(operand, Ref) for operand in operands[fixed:]):
        raise NotNativeError("scans over a ref")

    def advance(carries: Sequence[Any], items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = step.cell.run(jaxpr, *constants, *carries, *items)
        return step.typed(results[:carried]), results[carried:]

    # Without a loop around them, a norm's passes over a row that fits one tile share their loads.
    if length == 1 and not sequences and len(step.eqn.outvars) == carried:
        return advance(firsts, ())[0]
    carries, stacked = lax.scan(advance, step.typed(firsts), sequences, length, reverse, params["unroll"])
    return [*carries, *stacked]


@_rule("while")
def _while(
    step: _Step, /, *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Any:
    tested, constants = operands[:cond_nconsts], operands[cond_nconsts : cond_nconsts + body_nconsts]
    return lax.while_loop(
        lambda carries: step.cell.run(cond_jaxpr, *tested, *carries)[0],
        lambda carries: step.typed(step.cell.run(body_jaxpr, *constants, *carries)),
        step.typed(operands[cond_nconsts + body_nconsts :]),
    )


@_rule("cond")
def _cond(step: _Step, /, index: Any, *operands: Any, branches: Sequence[Any], **params: Any) -> Any:
    if params.get("branches_platforms") is not None:
        raise NotNativeError("uses platform_dependent")
    return lax.switch(index, [lambda own=own: step.typed(step.cell.run(own, *operands)) for own in branches])


@_rule("program_id")
def _program_id(step: _Step, /, *, axis: int) -> Sequence[Any]:
    return [step.cell.positions[axis]]


@_rule("num_programs")
def _num_programs(step: _Step, /, *, axis: int) -> Sequence[Any]:
    return [np.int32(step.cell.counts[axis])]


@_rule("axis_index")
def _axis_index(step: _Step, /, *, axis_name: Any) -> Sequence[Any]:
    if axis_name not in step.cell.names:
        raise NotNativeError("asks for its place in a mesh")
    return [step.cell.positions[step.cell.names.index(axis_name)]]


@_rule("get")
def _get(_: _Step, /, ref: Ref, *leaves: Any, tree: Any) -> Sequence[Any]:
    return [ref.load(tree.unflatten(leaves))]


@_rule("masked_load")
def _masked_load(_: _Step, /, *leaves: Any, args_tree: Any, **__: Any) -> Sequence[Any]:
    ref, transforms, mask, other = args_tree.unflatten(leaves)
    return [ref.load(transforms, mask, other)]


def _exchange(
    step: _Step, ref: Ref, transforms: Any, values: Any, mask: Any = None, combiner: str | None = None
) -> Any:
    old = ref.load(transforms, mask, values) if step.is_used else None
    ref.store(transforms, values, mask, combiner)
    return [old]


@_rule("swap")
def _swap(step: _Step, /, ref: Ref, values: Any, *leaves: Any, tree: Any) -> Any:
    return _exchange(step, ref, tree.unflatten(leaves), values)


@_rule("masked_swap")
def _masked_swap(step: _Step, /, *leaves: Any, args_tree: Any, **_: Any) -> Any:
    return _exchange(step, *args_tree.unflatten(leaves))


@_rule("addupdate")
def _addupdate(_: _Step, /, ref: Ref, values: Any, *leaves: Any, tree: Any) -> Sequence[Any]:
    ref.store(tree.unflatten(leaves), values, combiner="add")
    return []


@_rule("atomic_rmw")
def _atomic(step: _Step, /, *leaves: Any, args_tree: Any, atomic_type: Any) -> Any:
    ref, transforms, values, mask = args_tree.unflatten(leaves)
    return _exchange(step, ref, transforms, values, mask, _COMBINERS[atomic_type.value])


@_rule("atomic_cas")
def _compare_and_swap(_: _Step, /, ref: Ref, expected: Any, value: Any) -> Sequence[Any]:
    old = ref.load(())
    ref.store((), jnp.where(old == expected, value, old))
    return [old]


@_rule("debug_barrier_p")
def _barrier(_: _Step, /) -> Sequence[Any]:
    """A cell's accesses keep their order in any case."""
    return []


@_rule("multiple_of")
def _multiple_of(_: _Step, /, value: Any, *, values: Sequence[int]) -> Sequence[Any]:
    """Clearing the low bits changes nothing if the promise is true, and shows the compiler the alignment."""
    alignment = values[0] & -values[0] if np.ndim(value) == 0 and len(values) == 1 else 1
    return [value if alignment <= 1 else value & ~np.array(alignment - 1, jnp.result_type(value))]


@_rule("max_contiguous")
def _hint(_: _Step, /, value: Any, **__: Any) -> Sequence[Any]:
    return [value]


@_rule("elementwise_inline_asm_p")
def _inline_assembly(step: _Step, /, *operands: Any, asm: str, **_: Any) -> Sequence[Any]:
    return assembly.evaluate(asm, operands, [result.aval.dtype for result in step.eqn.outvars], exp2=_exp2().bind)


@_rule("exp2")
def _power_of_two(step: _Step, /, exponent: Any, **params: Any) -> Sequence[Any]:
    """JAX would write `exp(x * log(2))`, which costs a softmax several instructions for each score."""
    is_real = jnp.issubdtype(step.eqn.outvars[0].aval.dtype, jnp.floating)
    return [_exp2().bind(exponent)] if is_real else _bind(step, exponent, **params)


@functools.cache
def _exp2() -> Any:
    primitive: Any = Primitive("ferrox_exp2")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, lambda _, exponent: custom_call(EXP2, [exponent.type], [exponent], {}))
    return primitive
