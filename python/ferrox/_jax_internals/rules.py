"""Ferrox's own lowering rules, for primitives whose rule in JAX calls jaxlib's kernels, or is missing or slow."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ferrox import _linalg, _ragged_dot, _scaled_matmul
from ferrox._jax_internals.guards import ordinary_promotion, private, required
from ferrox._plugin import PLATFORM

Rule = Callable[..., Any]

_added: set[Any] = set()

# How a rule refuses a program's shapes, types or values.
_REFUSALS = (TypeError, ValueError, IndexError, NotImplementedError, jax.errors.InconclusiveDimensionOperation)


def install() -> None:
    """A primitive that `jax.lax` exports gets its rule now, by public calls alone. The others get theirs on demand."""
    for name in _RULES:
        # After a failure it is tried again on demand, and so only the programs that use it hear of that.
        with contextlib.suppress(Exception):
            if primitive := vars(jax.lax.linalg).get(f"{name}_p") or vars(jax.lax).get(f"{name}_p"):
                _add_rule(primitive)


def add_on_demand(primitive: Any) -> None:
    """Registers a primitive's rule, if it has one, when JAX first looks for that.

    `register_lowering` takes the primitive itself. JAX exports few of those in `_RULES`, and importing the modules that
    make them, such as Pallas, would slow start-up.
    """
    if primitive.name in _RULES and primitive not in _added:
        _add_rule(primitive)


def _tables() -> Any:
    """Each platform's rules. JAX has a public way to add a rule, and none to read one."""
    return private("interpreters.mlir", "_platform_specific_lowerings")


def _add_rule(primitive: Any) -> None:
    feature, add = _RULES[primitive.name]
    with required(feature):
        add(feature, primitive)
    _added.add(primitive)


def _register(feature: str, primitive: Any, rule: Rule, **options: Any) -> None:
    mlir.register_lowering(primitive, required(feature, *_REFUSALS)(rule), platform=PLATFORM, **options)


def _borrow_callback_rule(feature: str, primitive: Any) -> None:
    # Each use needs channels of its own, so a lowering cannot be reused.
    _register(feature, primitive, _tables()["cpu"][primitive].rule, cacheable=False)


def _call_with_buffers(feature: str, primitive: Any) -> None:
    from ferrox import _buffer_callback

    _register(feature, primitive, _buffer_callback.lower)


def _borrow_gpu_rule(feature: str, primitive: Any) -> None:
    _register(feature, primitive, _tables()["cuda"][primitive].rule)


def _lower_pallas(feature: str, primitive: Any) -> None:
    from ferrox._jax_internals.pallas import lowering

    default: Rule = private("interpreters.mlir", "_lowerings")[primitive].rule
    mlir.register_lowering(primitive, functools.partial(lowering.lower, default), platform=PLATFORM)


def _rule_that_traces(feature: str, function: Callable[..., Any], *, multiple_results: bool) -> Rule:
    def traced(*operands: jax.Array, **parameters: Any) -> Any:
        # A primitive whose parameters have changed would otherwise give a `TypeError`, as bad arguments do.
        with required(feature):
            inspect.signature(function).bind(*operands, **parameters)
        with ordinary_promotion():
            return function(*operands, **parameters)

    rule: Rule = mlir.lower_fun(traced, multiple_results=multiple_results)
    return rule


def _seed_from_host(feature: str, primitive: Any) -> None:
    """Programs have no hidden state, so a stateful generator gets a fresh seed from the host each time it runs."""

    def uniform(low: jax.Array, high: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
        seed = jax.pure_callback(lambda: np.frombuffer(os.urandom(8), np.uint32), np.zeros(2, np.uint32))
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        if np.issubdtype(low.dtype, np.integer):
            return jax.random.randint(key, shape, low, high, low.dtype)
        return jax.random.uniform(key, shape, low.dtype, low, high)

    _register(feature, primitive, _rule_that_traces(feature, uniform, multiple_results=False), cacheable=False)


def _lower_linear_algebra(feature: str, primitive: Any) -> None:
    _register(feature, primitive, _rule_that_traces(feature, _linalg.LOWERINGS[primitive.name], multiple_results=True))


def _lower_ragged_dot(feature: str, primitive: Any) -> None:
    def rule(ctx: Any, *operands: Any, **parameters: Any) -> Any:
        plan = _plan_ragged_dot(ctx, **parameters)
        if plan is None:
            return private("interpreters.mlir", "_lowerings")[primitive].rule(ctx, *operands, **parameters)
        (result,) = ctx.avals_out
        function = functools.partial(plan.apply, shape=result.shape, dtype=result.dtype)
        # Where shardings are part of types, JAX would refuse to guess those of the reshapes.
        if result.sharding.mesh.explicit_axes:
            axes = result.sharding.mesh.explicit_axes
            function = jax.sharding.auto_axes(function, axes=axes, out_sharding=result.sharding)
        return _rule_that_traces(feature, function, multiple_results=False)(ctx, *operands)

    _register(feature, primitive, rule)


def _plan_ragged_dot(
    ctx: Any, *, ragged_dot_dimension_numbers: Any, precision: Any, **others: Any
) -> _ragged_dot.Plan | None:
    # The result's type shows these two. Any other parameter asks for something that only JAX's expansion knows of.
    if any(
        value is not None for name, value in others.items() if name not in ("preferred_element_type", "out_sharding")
    ):
        return None
    plan = _ragged_dot.Plan.of([aval.ndim for aval in ctx.avals_in], ragged_dot_dimension_numbers, precision)
    # Axes that are joined into one cannot all stay sharded, as they can in JAX's expansion.
    is_partitioned = getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    return None if plan is not None and is_partitioned and plan.joins_axes() else plan


def _dequantise_blocks(feature: str, primitive: Any) -> None:
    _register(feature, primitive, _rule_that_traces(feature, _scaled_matmul.scaled_matmul, multiple_results=False))


def _partition_as_written(feature: str, primitive: Any) -> None:
    """The callbacks of `custom_partitioning` are for XLA's partitioner. Ferrox's works on the function itself."""

    def rule(ctx: Any, *operands: Any, call: Any, **_: Any) -> Any:
        from jax.extend.core import jaxpr_as_fun

        return mlir.lower_fun(jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)

    _register(feature, primitive, rule)


def _shard_alike(feature: str, primitive: Any) -> None:
    """Shardings spread between the operands of an elementwise op, which is simplified away after partitioning."""

    def tied(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        of_both = (x == x) & (y == y)
        return jax.lax.select(of_both, x, x), jax.lax.select(of_both, y, y)

    _register(feature, primitive, _rule_that_traces(feature, tied, multiple_results=True))


@functools.cache
def _chlo_composite(name: str) -> Callable[[jax.Array], jax.Array]:
    from jax.extend.core import Primitive
    from jax.extend.mlir.dialects import chlo

    # The composite's body cannot use JAX's own primitive, which would be lowered to a composite again.
    body: Any = Primitive(f"ferrox_{name}")
    body.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(body, lambda _, x: [getattr(chlo, name)(x)])
    composite: Callable[[jax.Array], jax.Array] = jax.lax.composite(lambda x: body.bind(x), name=f"chlo.{name}")
    return composite


def _keep_whole(feature: str, primitive: Any) -> None:
    """jaxlib expands a function such as `chlo.erfc` into many ops, but keeps the name of a composite around them."""

    def rule(ctx: Any, operand: Any, **parameters: Any) -> Any:
        # JAX's composites cannot pass on symbolic sizes, or the index of one of several platforms.
        if ctx.dim_var_values or any(value is not None for value in parameters.values()):
            return private("interpreters.mlir", "_lowerings")[primitive].rule(ctx, operand, **parameters)
        return _rule_that_traces(feature, _chlo_composite(primitive.name), multiple_results=False)(ctx, operand)

    _register(feature, primitive, rule)


# By the name of a primitive: what users call it, and how to register its rule.
_RULES: dict[str, tuple[str, Callable[[str, Any], None]]] = {
    "buffer_callback": ("jax.experimental.buffer_callback", _call_with_buffers),
    "check": ("checkify", _borrow_callback_rule),
    "custom_partitioning": ("custom_partitioning", _partition_as_written),
    "debug_callback": ("jax.debug.callback", _borrow_callback_rule),
    "debug_print": ("jax.debug.print", _borrow_callback_rule),
    **{name: (f"jax.lax.{name}", _keep_whole) for name in ("digamma", "erfc", "lgamma")},
    "spsolve": ("jax.experimental.sparse.linalg.spsolve", _borrow_callback_rule),
    **dict.fromkeys(["scaled_matmul", "scaled_matmul_wrapper"], ("jax.nn.scaled_matmul", _dequantise_blocks)),
    "pbroadcast": ("jax.lax.pbroadcast", _borrow_gpu_rule),
    "pbroadcast_dynamic": ("jax.lax.pbroadcast", _borrow_gpu_rule),
    "ragged_dot_general": ("jax.lax.ragged_dot", _lower_ragged_dot),
    "rng_uniform": ("jax.lax.rng_uniform", _seed_from_host),
    "shard_alike": ("shard_alike", _shard_alike),
    "pallas_call": ("Pallas", _lower_pallas),
    **{name: (f"jax.lax.linalg.{name}", _lower_linear_algebra) for name in _linalg.LOWERINGS},
}
