"""Records the matmuls that a device computes, for `ferrox.api_trace`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from ferrox._scope import Kind, Scope

_DTYPE_NAMES = {
    **{"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"},
    **{"s8": "int8", "u8": "uint8", "s32": "int32", "f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2"},
}


@dataclasses.dataclass(frozen=True)
class GemmArray:
    """An operand or a result: a batch of matrices, as it lies in memory."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int


@dataclasses.dataclass(frozen=True)
class GemmCall:
    """`[batch, m, k]` by `[batch, k, n]`. A transposed operand has its last two axes exchanged.

    `kind` is `blas_lt` for a call to the device's library, and `generated` for a kernel that uses the tensor cores.
    """

    kind: str
    lhs: GemmArray
    rhs: GemmArray
    result: GemmArray
    transpose_lhs: bool
    transpose_rhs: bool


class ApiTrace:
    """What `api_trace` has recorded."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @functools.cached_property
    def calls(self) -> list[GemmCall]:
        """The calls in order. They are known once the block has ended."""
        return [
            GemmCall(kind, _array(*lhs), _array(*rhs), _array(*result), *transposes)
            for kind, lhs, rhs, result, *transposes in self._scope.report()
        ]


def _array(dims: Any, element: str, nbytes: int) -> GemmArray:
    return GemmArray(tuple(dims), _DTYPE_NAMES.get(element, element), nbytes)


@contextlib.contextmanager
def api_trace() -> Iterator[ApiTrace]:
    """Records the matmuls of the executions that any thread starts while the block runs.

    A matmul in a loop is recorded each time it runs. The block waits for the device at both ends, and may nest.
    """
    with Scope(Kind.API_TRACE) as scope:
        yield ApiTrace(scope)
