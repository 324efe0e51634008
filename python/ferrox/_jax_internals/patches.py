"""The features that JAX grants or refuses by a platform's name, other than lowering rules."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from ferrox import _linalg, _ragged_dot
from ferrox._identity import is_ours
from ferrox._jax_internals import pallas
from ferrox._jax_internals.guards import (
    Disguised,
    IncompatibleJaxError,
    diverted,
    explain,
    optional,
    private,
    replace,
    required,
)
from ferrox._jax_internals.lowering import is_for_ferrox
from ferrox._plugin import PLATFORM

CUSTOM_CALLS = (*_linalg.CUSTOM_CALLS, _ragged_dot.CUSTOM_CALL, *pallas.CUSTOM_CALLS)

_CALLBACKS = "Calling back into Python"
_REORDERING = "Moving an array to a mesh that orders its devices differently"


def install() -> None:
    """A patch that cannot be installed warns at once, since nothing is then in place to notice a use of it."""
    # JAX drops the donations of an export for a platform outside this list.
    with optional("Buffer donation in exports"):
        private("interpreters.mlir", "_platforms_with_donation").append(PLATFORM)

    # The public way is for every caller of `jax.export` to list these in `disabled_checks`.
    with optional("Exporting linear algebra and ragged_dot"):
        private("export._export", "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE").update(CUSTOM_CALLS)

    # JAX would compile a program with both orders, which Ferrox refuses, and `device_put` has no hook for a platform.
    with optional(_REORDERING):
        replace("dispatch", "_different_device_order_reshard", diverted(_REORDERING, _is_our_move, _copy_shards))

    # Every kind of callback ends in this function, which would call jaxlib's handlers. It has a public alias.
    with optional(_CALLBACKS):
        emit = replace("callback", "emit_python_callback", diverted(_CALLBACKS, _is_our_lowering, _emit_as_tpu))
        vars(mlir)["emit_python_callback"] = emit


def _is_our_move(x: Any, *_: Any, **__: Any) -> bool:
    """A deleted array is left for JAX to refuse."""
    return not x.is_deleted() and x.is_fully_addressable and is_ours(next(iter(x.devices())).client)


@required(_REORDERING, jax.errors.JaxRuntimeError)
def _copy_shards(_reshard: Callable[..., Any], x: Any, target_sharding: Any, copy: Any, *_: Any, **__: Any) -> Any:
    """Copies as between any two meshes. The public route, through NumPy, would wait for the array."""
    return private("interpreters.pxla", "shard_args")([target_sharding], [None], [copy], [x])[0]


def _is_our_lowering(ctx: Any, *_: Any, **__: Any) -> bool:
    return is_for_ferrox(ctx.module_context)


def _emit_as_tpu(emit: Callable[..., Any], ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """The TPU's callbacks are plain `send` and `recv` ops."""
    kwargs.pop("partitioned", None)  # JAX refuses it on this route, so the callback gets whole arrays.
    with required(_CALLBACKS):
        as_tpu = ctx.replace(module_context=Disguised(ctx.module_context, platforms=("tpu",)))
    try:
        return emit(as_tpu, *args, **kwargs)
    except Exception as error:
        # The error's type does not tell whose it is. It is the program's if JAX's own CPU back end gives it too.
        with required(_CALLBACKS):
            on_cpu = ctx.replace(module_context=ctx.module_context.replace(platforms=("cpu",), backend=None))
        if _fails_with(error, lambda: emit(on_cpu, *args, **kwargs)):
            raise
        raise IncompatibleJaxError(explain(_CALLBACKS, error)) from error


def _fails_with(expected: Exception, action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception as error:
        return repr(error) == repr(expected)
    return False
