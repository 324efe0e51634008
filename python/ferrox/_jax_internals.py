"""Every use of JAX's private modules.

JAX enables some features only for platforms that it knows by name. Each is switched on here by itself, so that a JAX
release which moves a private name costs that feature alone. Nothing here affects lowering for another platform.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from ferrox import _linalg
from ferrox._plugin import PLATFORM

TESTED_JAX_VERSIONS = ("0.10.2", "0.11.2", "0.12.1")

Rule = Callable[..., Any]


class IncompatibleJaxError(RuntimeError):
    """A private part of JAX is not as Ferrox expects."""


def register(library: Path, options: dict[str, str]) -> None:
    """Registers the plugin as a platform, and switches its features on."""
    # This only silences a warning, so its failure does not deserve one.
    with contextlib.suppress(ImportError, AttributeError):
        _private("xla_bridge")._nonexperimental_plugins.add(PLATFORM)
    with _feature("Registering the platform"):
        _private("xla_bridge").register_plugin(PLATFORM, library_path=str(library), options=options)

    features = (
        _enable_donation,
        _enable_callbacks,
        _enable_borrowed_rules,
        _enable_persistent_cache,
        _enable_export,
        _enable_reordering,
    )
    for enable in features:
        try:
            enable()
        except IncompatibleJaxError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


class _Disguised:
    """An object of JAX's with some attributes replaced. All others are its own, whichever a release of JAX reads."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


@contextlib.contextmanager
def _feature(name: str) -> Iterator[None]:
    """Turns the symptoms of a moved or changed private name into an error that says what to do."""
    try:
        yield
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise IncompatibleJaxError(
            f"{name} does not work with ferrox {importlib.metadata.version('ferrox')} and jax {jax.__version__} "
            f"({error!r}). Upgrade ferrox, or use one of jax {', '.join(TESTED_JAX_VERSIONS)}."
        ) from error


@_feature("ferrox.from_dlpack")
def array_from_capsule(capsule: object, device: Any) -> jax.Array:
    """A view of a row-major DLPack tensor, which is taken to be on `device` whatever it says."""
    array: jax.Array = _private("lib")._jax.dlpack_managed_tensor_to_buffer(capsule, device, None, False)
    return array


@_feature("Exiting without a lost process")
def abandon_other_processes() -> None:
    """Leaks the parts of `jax.distributed`, since shutting them down, or dropping them, waits for every process."""
    state = _private("distributed").global_state
    for name in ("preemption_sync_manager", "client", "service"):
        _leak(getattr(state, name))
        setattr(state, name, None)


@_feature("Forking")
def abandon_threads() -> None:
    """Keeps a forked child from waiting for JAX's threads, which it did not inherit."""
    backends, mlir = _private("xla_bridge")._backends, _private("interpreters.mlir")
    if PLATFORM not in backends:
        return

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this process was forked after Ferrox had started, and cannot compile: "
            'fork before the first use, or use multiprocessing\'s "spawn" start method'
        )

    # These would hang before they reached Ferrox.
    mlir.lower_jaxpr_to_module = _private("compiler").compile_or_get_cached = refuse
    # These would crash as they joined their threads.
    for owner in (*backends.values(), mlir.global_thread_pool):
        _leak(owner)


def _leak(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@_feature("Buffer donation")
def _enable_donation() -> None:
    _private("interpreters.mlir")._platforms_with_donation.append(PLATFORM)


@_feature("The persistent compilation cache")
def _enable_persistent_cache() -> None:
    cache = _private("compilation_cache")
    original = cache.is_cache_used

    @functools.wraps(original)
    def is_cache_used(backend: Any) -> Any:
        # The name serves only to look the platform up in a list. The cache's keys use the real one.
        return original(_Disguised(backend, platform="gpu") if backend.platform == PLATFORM else backend)

    cache.is_cache_used = is_cache_used


@_feature("Moving an array to a mesh that orders its devices differently")
def _enable_reordering() -> None:
    """JAX would compile a program with both orders. The host's memory serves, as for any copy between devices."""
    dispatch = _private("dispatch")
    original = dispatch._different_device_order_reshard

    @functools.wraps(original)
    def reshard(array: Any, sharding: Any, copy: Any) -> Any:
        if not array.is_fully_addressable or next(iter(array.devices())).platform != PLATFORM:
            return original(array, sharding, copy)
        return _private("interpreters.pxla").shard_args([sharding], [None], [copy], [array])[0]

    dispatch._different_device_order_reshard = reshard


@_feature("Calling back into Python")
def _enable_callbacks() -> None:
    original = _private("callback").emit_python_callback

    @functools.wraps(original)
    def emit(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if tuple(ctx.module_context.platforms) != (PLATFORM,):
            return original(ctx, *args, **kwargs)
        kwargs.pop("partitioned", None)  # JAX refuses it on this route, so the callback gets whole arrays.
        with _feature("Calling back into Python"):
            # The TPU's callbacks are plain `send` and `recv` ops.
            as_tpu = _Disguised(ctx.module_context, platforms=("tpu",))
            return original(ctx.replace(module_context=as_tpu), *args, **kwargs)

    for module in (_private("callback"), importlib.import_module("jax.interpreters.mlir")):
        vars(module)["emit_python_callback"] = emit


def _borrow_callback_rule(mlir: Any, primitive: Any) -> None:
    rule = mlir._platform_specific_lowerings["cpu"][primitive].rule
    # Each use needs channels of its own, so a lowering cannot be reused.
    mlir.register_lowering(primitive, rule, platform=PLATFORM, cacheable=False)


def _borrow_gpu_rule(mlir: Any, primitive: Any) -> None:
    mlir.register_lowering(primitive, mlir._platform_specific_lowerings["cuda"][primitive].rule, platform=PLATFORM)


def _interpret_pallas(mlir: Any, primitive: Any) -> None:
    default: Rule = mlir._lowerings[primitive].rule

    def rule(ctx: Any, *operands: Any, interpret: Any, **params: Any) -> Any:
        return default(ctx, *operands, interpret=interpret or True, **params)

    mlir.register_lowering(primitive, rule, platform=PLATFORM)


def _rule_that_traces(mlir: Any, function: Callable[..., Any], *, multiple_results: bool) -> Any:
    """A program may forbid implicit promotion in its own code, which must not reach Ferrox's."""

    def with_usual_promotion(*operands: jax.Array, **parameters: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*operands, **parameters)

    return mlir.lower_fun(with_usual_promotion, multiple_results=multiple_results)


def _seed_from_host(mlir: Any, primitive: Any) -> None:
    """Programs have no hidden state, so a stateful generator gets a fresh seed from the host each time it runs."""

    def uniform(low: jax.Array, high: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
        seed = jax.pure_callback(lambda: np.frombuffer(os.urandom(8), np.uint32), np.zeros(2, np.uint32))
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        if np.issubdtype(low.dtype, np.integer):
            return jax.random.randint(key, shape, low, high, low.dtype)
        return jax.random.uniform(key, shape, low.dtype, low, high)

    rule = _rule_that_traces(mlir, uniform, multiple_results=False)
    mlir.register_lowering(primitive, rule, platform=PLATFORM, cacheable=False)


def _lower_linear_algebra(mlir: Any, primitive: Any) -> None:
    rule = _rule_that_traces(mlir, _linalg.LOWERINGS[primitive.name], multiple_results=True)
    mlir.register_lowering(primitive, _feature(f"jax.lax.linalg.{primitive.name}")(rule), platform=PLATFORM)


@_feature("Exporting linear algebra")
def _enable_export() -> None:
    _private("export._export")._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update(_linalg.CUSTOM_CALLS)


# By the name of a primitive: what users call it, and how to register its rule.
_BORROWED_RULES: dict[str, tuple[str, Callable[[Any, Any], None]]] = {
    "check": ("checkify", _borrow_callback_rule),
    "debug_callback": ("jax.debug.callback", _borrow_callback_rule),
    "debug_print": ("jax.debug.print", _borrow_callback_rule),
    "pbroadcast": ("jax.lax.pbroadcast", _borrow_gpu_rule),
    "rng_uniform": ("jax.lax.rng_uniform", _seed_from_host),
    "pallas_call": ("Pallas", _interpret_pallas),
    **{name: (f"jax.lax.linalg.{name}", _lower_linear_algebra) for name in _linalg.LOWERINGS},
}


class _RulesOnDemand(dict[Any, Any]):
    """The platform's lowering rules. A borrowed one is added at first use: importing Pallas would slow start-up."""

    def __contains__(self, primitive: Any) -> bool:
        if primitive.name in _BORROWED_RULES and not super().__contains__(primitive):
            name, borrow = _BORROWED_RULES[primitive.name]
            with _feature(name):
                borrow(_private("interpreters.mlir"), primitive)
        return super().__contains__(primitive)

    def get(self, primitive: Any, default: Any = None) -> Any:
        return self[primitive] if primitive in self else default  # noqa: SIM401


@_feature("Lowering jax.debug, checkify, Pallas and linear algebra")
def _enable_borrowed_rules() -> None:
    tables = _private("interpreters.mlir")._platform_specific_lowerings
    tables[PLATFORM] = _RulesOnDemand(tables[PLATFORM])
