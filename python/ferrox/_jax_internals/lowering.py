"""Chooses the rule that lowers each primitive of a program for Ferrox.

A program is lowered for the platform that Ferrox stands in for, `cuda` or `cpu`, so that libraries' rules and
`platform_dependent` branches for it apply. The first of these that a primitive has is its rule:

1. Ferrox's own, from `rules`.
2. If the primitive is JAX's, the rule that all platforms share. JAX's rules for `cuda` and `cpu` call jaxlib's kernels,
   or work around XLA, where Ferrox does better with the plain op.
3. The platform's, and then the shared one.

An export keeps the rules of the platforms that it names. On a GPU, where `cuda` is the default, an artifact for `cuda`
alone must run on Ferrox, so it keeps only the rules in `_PORTABLE`.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax

from ferrox._identity import is_ours, stands_in_for
from ferrox._jax_internals import rules
from ferrox._jax_internals.guards import Disguised, diverted, optional, replace
from ferrox._jax_internals.rules import Rule
from ferrox._plugin import PLATFORM

# What JAX finds for a primitive: each platform's rule, the shared one, and whether to inline it.
Found = tuple[dict[str, Rule], Rule | None, Any]

_BORROWING = "Using libraries' rules and branches for the CPU"
_CHOOSING = "Lowering with Ferrox's own rules"

# JAX's rule for `cuda` marks the arrays that move to the host's memory, and the shared one does not.
_BETTER_ON_THE_PLATFORM = {"device_put"}
# Ferrox runs what JAX's rules for `cuda` make of these as fast as its own form, and XLA needs them.
_PORTABLE = {
    *("cholesky", "eigh", "geqrf", "householder_product", "lu", "lu_pivots_to_permutation", "svd", "tridiagonal_solve"),
    *("conv_general_dilated", "cumsum"),
}


def install() -> None:
    with optional(_CHOOSING):
        replace("interpreters.mlir", "_get_lowering_rules", diverted(_CHOOSING, _may_run_on_ferrox, _choose))
        # Without the first patch, this one would bring JAX's rules for XLA in place of Ferrox's.
        with optional(_BORROWING):
            borrowing = diverted(_BORROWING, _names_ferrox, _lower_as_stand_in)
            replace("interpreters.mlir", "lower_jaxpr_to_module", borrowing)


def is_for_ferrox(module: Any) -> bool:
    """Whether a module is lowered for Ferrox alone."""
    platforms = tuple(map(str, module.platforms))
    if platforms == (PLATFORM,):
        return True
    is_compiled_here = is_ours(module.backend) and not module.lowering_parameters.for_export
    return is_compiled_here and platforms == (stands_in_for(module.backend),)


def _names_ferrox(*_: Any, platforms: Any = (), **__: Any) -> bool:
    return PLATFORM in map(str, platforms)


def _lower_as_stand_in(lower: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with optional(_BORROWING):
        # A device's `platform` is equal to several names, and would match the branches for all of them.
        kwargs["platforms"] = tuple(map(str, kwargs["platforms"]))
        backend, is_export = kwargs["backend"], kwargs["lowering_parameters"].for_export
        if kwargs["platforms"] == (PLATFORM,) and is_ours(backend) and not is_export:
            kwargs["platforms"] = (stands_in_for(backend),)
    return lower(*args, **kwargs)


def _may_run_on_ferrox(module: Any, *_: Any, **__: Any) -> bool:
    return PLATFORM in module.platforms or is_ours(module.backend)


def _is_export_for_this_gpu(module: Any) -> bool:
    return tuple(module.platforms) == ("cuda",) and str(module.backend.platform) == "gpu"


def _choose(find: Callable[..., Found], module: Any, primitive: Any, equation: Any, *others: Any) -> Found:
    rules.add_on_demand(primitive)
    usual = find(module, primitive, equation, *others)
    if PLATFORM in module.platforms:
        return usual
    if not is_for_ferrox(module) and (not _is_export_for_this_gpu(module) or primitive.name in _PORTABLE):
        return usual
    # Without the equation's context, work that `compute_on` assigns to the host gets the same rules as the rest.
    own_rules, shared, inline = find(Disguised(module, platforms=(PLATFORM,)), primitive, None, *others)
    own = own_rules.get(PLATFORM)
    if own:
        return {}, own, inline
    if shared and primitive.name in _NAMING_PLATFORMS:
        return {}, functools.partial(_NAMING_PLATFORMS[primitive.name], shared), inline
    if shared and usual[0] and primitive.name not in _BETTER_ON_THE_PLATFORM and _is_jaxs(primitive):
        return {}, shared, inline
    return usual


@functools.cache
def _is_jaxs(primitive: Any) -> bool:
    """A primitive does not record where it was made, so JAX's modules are searched, the likeliest first."""
    others = (module for name, module in sys.modules.copy().items() if name.startswith("jax."))
    return any(id(primitive) in map(id, vars(module).values()) for module in itertools.chain([jax.lax], others))


def _prefer_own_branch(key: str, rule: Rule, ctx: Any, *operands: Any, **parameters: Any) -> Any:
    """A `platform_dependent` branch for `ferrox` comes before the one for the platform that it stands in for."""
    branches = parameters.get(key) or ()
    if any(PLATFORM in (names or ()) for names in branches):
        ctx = ctx.replace(platforms=(PLATFORM,))
    return rule(ctx, *operands, **parameters)


def _call_exported(rule: Rule, ctx: Any, *operands: Any, exported: Any, **parameters: Any) -> Any:
    """Takes the part of an artifact that suits Ferrox best. Every device can run the one for `cuda`."""
    (platform,) = ctx.module_context.platforms
    best = next((name for name in (PLATFORM, platform, "cuda") if name in map(str, exported.platforms)), PLATFORM)
    ctx = ctx.replace(module_context=Disguised(ctx.module_context, platforms=(best,)))
    return rule(ctx, *operands, exported=exported, **parameters)


# The primitives whose parameters name platforms, and what to wrap the shared rule of each in.
_NAMING_PLATFORMS: dict[str, Rule] = {
    "call_exported": _call_exported,
    "cond": functools.partial(_prefer_own_branch, "branches_platforms"),
    "platform_index": functools.partial(_prefer_own_branch, "platforms"),
}
