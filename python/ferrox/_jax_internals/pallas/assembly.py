"""Inline assembly. An instruction that approximates a function becomes that function, which is at least as accurate."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tanh": lax.tanh,
    "lg2": jnp.log2,
    "rcp": jnp.reciprocal,
    "rsqrt": lax.rsqrt,
    "sqrt": lax.sqrt,
    "sin": lax.sin,
    "cos": lax.cos,
    "div": lax.div,
}
# Such as `tanh.approx.f32 $0, $1;`. Its groups are the instruction, the type and the operands.
_INSTRUCTION = re.compile(
    r"\s*(\w+)\.(?:approx|full|rn)(?:\.ftz)?\.(bf16|f16|f32|f64)(?:x2)?\s+\$0((?:\s*,\s*\$\d)+)\s*;?\s*"
)
_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "f64": jnp.float64}


def evaluate(text: str, operands: Sequence[Any], result_types: Sequence[Any], exp2: Callable[..., Any]) -> list[Any]:
    functions = {**_FUNCTIONS, "ex2": exp2}
    match = _INSTRUCTION.fullmatch(text)
    if match and match[1] in functions and len(result_types) == 1:
        is_in_order = re.findall(r"\d", match[3]) == ["1", "2"][: 1 + (match[1] == "div")] and match[3].count(
            "$"
        ) == len(operands)
        if is_in_order and all(dtype == _TYPES[match[2]] for dtype in (*result_types, *map(jnp.result_type, operands))):
            return [functions[match[1]](*operands)]
    raise NotImplementedError(
        f"Ferrox does not run the inline assembly {text!r} of a Pallas kernel. It runs a single instruction among "
        f"{', '.join(sorted(functions))}, on floats. Write anything else with jax.numpy."
    )
