"""Answers the questions about a program that JAX would refuse, or fail on, for a plugin."""

from collections.abc import Callable
from typing import Any

import jax

from ferrox import _extensions
from ferrox._identity import is_ours
from ferrox._jax_internals.guards import diverted, optional, private, required

_COSTS = "lowered.cost_analysis()"
_TEXT = "compiled.as_text() of a program with sharding ops"


def install() -> None:
    with optional(_COSTS):
        lowering = private("interpreters.pxla", "MeshComputation")
        lowering.cost_analysis = diverted(_COSTS, _is_our_lowering, _costs)(lowering.cost_analysis)

    with optional(_TEXT):
        executable = private("interpreters.pxla", "MeshExecutable")
        executable.as_text = diverted(_TEXT, _is_our_executable, _text)(executable.as_text)


def _is_our_lowering(lowering: Any, *_: Any, **__: Any) -> bool:
    return is_ours(lowering.compile_args["backend"])


def _costs(_refuse: Callable[..., Any], lowering: Any, *_: Any, **__: Any) -> Any:
    """JAX turns `NotImplementedError` into None, which is the answer for a program that Ferrox cannot read."""
    with required(_COSTS):
        source = lowering.as_text().encode()
    try:
        return _extensions.answer(_extensions.library().ferrox_source_costs(source, len(source)))
    except RuntimeError as error:
        raise NotImplementedError(str(error)) from None


def _is_our_executable(executable: Any, *_: Any, **__: Any) -> bool:
    return is_ours(executable.xla_executable.client)


def _text(as_text: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """jaxlib shows the source as HLO, but cannot convert Shardy's ops. Then the compiled program is shown instead."""
    try:
        return as_text(*args, **kwargs)
    except jax.errors.JaxRuntimeError:
        return _extensions.answer(_extensions.library().ferrox_last_listing())["text"]
