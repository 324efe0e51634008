"""Refuses Mosaic GPU kernels, and those in Triton's own language.

Libraries such as Tokamax try one implementation after another, and go on to the next only if tracing raises
`NotImplementedError`. So the refusal comes as the primitive is bound, where Ferrox is the default back end. Those
primitives are watched from the moment that their modules are imported, which most programs never do.
"""

import importlib.abc
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ferrox._identity import traces_for_ferrox
from ferrox._jax_internals.guards import diverted, optional

_FEATURE = "Making libraries fall back from Mosaic GPU"
_INSTEAD = (
    "Use a `pallas_call` without Mosaic GPU's compiler parameters, or plain JAX, whose attention and matmuls "
    'Ferrox fuses. In Tokamax, leave `implementation` out or pass "xla".'
)
_MOSAIC = "jax._src.pallas.mosaic_gpu"

# By the name of a module, the primitive in it that may run such a kernel.
_PRIMITIVES = {
    "jax._src.pallas.core": "core_map_p",
    "jax._src.pallas.mpmd": "mpmd_map_p",
    "jax._src.pallas.pallas_call": "pallas_call_p",
    "jax_triton.triton_lib": "triton_kernel_call_p",
}


def install() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in _PRIMITIVES.keys() & sys.modules.keys():
        _guard(sys.modules[name])


def refuse(params: Mapping[str, Any]) -> None:
    """Raises if these are the parameters of a Mosaic GPU kernel that is to be compiled."""
    if _is_mosaic(params):
        raise NotImplementedError(f"Ferrox does not run Mosaic GPU kernels. {_INSTEAD}")


def _is_mosaic(params: Mapping[str, Any]) -> bool:
    marks = [params.get("compiler_params"), params.get("mesh"), *params.get("meshes", ())]
    return not params.get("interpret") and any(type(mark).__module__.startswith(_MOSAIC) for mark in marks)


@optional(_FEATURE)
def _guard(module: ModuleType) -> None:
    # Each release of JAX has only some of them.
    if (primitive := getattr(module, _PRIMITIVES[module.__name__], None)) is None:
        return
    is_triton = module.__name__.startswith("jax_triton")

    def is_refused(*_: Any, **params: Any) -> bool:
        return (is_triton or _is_mosaic(params)) and traces_for_ferrox()

    def fail(*_: Any, **params: Any) -> NoReturn:
        refuse(params)
        raise NotImplementedError(f"Ferrox does not run kernels that are written in Triton. {_INSTEAD}")

    primitive.bind = diverted(_FEATURE, is_refused, fail)(primitive.bind)


class _Watcher(importlib.abc.MetaPathFinder):
    """Finds no module itself. It has each of `_PRIMITIVES` guarded once that has been executed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PRIMITIVES:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Guarding(spec.loader)
        return spec


class _Guarding(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        # The module keeps its own loader, from which tracebacks get its source.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _guard(module)
