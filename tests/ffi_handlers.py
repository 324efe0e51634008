"""Builds the handlers in `fixtures/ffi_handlers.cc`, and registers them as a library would."""

import ctypes
import subprocess
from pathlib import Path

import jax

SOURCE = Path(__file__).with_name("fixtures") / "ffi_handlers.cc"
TWINNED = ("axpy", "increment", "note", "fail", "whereabouts", "echo", "internal", "scratch")


def build(folder):
    library = folder / "libhandlers.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir(), SOURCE, "-o", library]
    subprocess.run(command, check=True)
    return library


def register(path):
    """Gives a function that takes the events that the handlers have recorded."""
    library = ctypes.CDLL(str(path))

    def capsule(name):
        return jax.ffi.pycapsule(getattr(library, name))

    counter = {"type_id": jax.ffi.pycapsule(ctypes.c_void_p.in_dll(library, "counter_id"))}
    counter["type_info"] = capsule("counter_info")
    for platform, suffix in (("cpu", ""), ("CUDA", "_on_card")):
        jax.ffi.register_ffi_type("counter", counter, platform)
        for name in TWINNED:
            jax.ffi.register_ffi_target(name, capsule(name + suffix), platform)
        for name, stages in (("count", ["instantiate"]), ("staged", ["prepare", "initialize"])):
            handlers = {stage: capsule(f"{name}_{stage}") for stage in stages}
            jax.ffi.register_ffi_target(name, handlers | {"execute": capsule(name + suffix)}, platform)
    # XLA would refuse it at once, but listens to neither of these spellings.
    for platform in ("host", "cuda"):
        jax.ffi.register_ffi_target("from_the_future", capsule("from_the_future"), platform)
    jax.ffi.register_ffi_target("roots", capsule("roots"))
    for name in ("step", "capturable_step"):
        jax.ffi.register_ffi_target(name, capsule(name), "CUDA")
    for name in ("untyped_1", "untyped_2", "untyped_3"):
        jax.ffi.register_ffi_target(name, capsule(name), api_version=0)
    jax.ffi.register_ffi_target("untyped_3", capsule("untyped_on_card"), "CUDA", api_version=0)
    library.take_events.restype = ctypes.c_char_p
    return lambda: library.take_events().decode().split()
