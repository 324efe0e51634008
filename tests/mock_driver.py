"""Stand-ins for NVIDIA's driver and libraries, which put the GPU's executor through faults and races on any machine."""

import re
import subprocess
import textwrap
from pathlib import Path

from support import output_of

EXECUTOR = Path(__file__).parents[1] / "crates" / "backends" / "cuda" / "src"
DRIVER = Path(__file__).with_name("fixtures") / "mock_driver.c"
NCCL = DRIVER.with_name("mock_nccl.c")

PRELUDE = """
import ctypes, sys, types, jax, ferrox, numpy as np, pytest
# If XLA's CUDA plugin is installed, its profiler would complain of the mock.
for version in (12, 13):
    sys.modules[f"jax_plugins.xla_cuda{version}"] = types.SimpleNamespace(initialize=lambda: None)
from ferrox import _libraries
_libraries.nvidia_search_path = str
mock = ctypes.CDLL("libcuda.so.1")
mock.mock_mapped_bytes.restype = ctypes.c_size_t
"""


def called_by_the_executor(prefix):
    source = "".join(path.read_text() for path in EXECUTOR.rglob("*.rs"))
    return sorted(set(re.findall(rf"\b({prefix}[A-Z]\w+)(?:\(| as )", source)))


def build(library, source, *options):
    command = ["cc", "-shared", "-fPIC", "-pthread", "-x", "c", "-", "-o", library, *options]
    subprocess.run(command, input=source, text=True, check=True)


def build_driver(folder):
    source = DRIVER.read_text()
    others = [name for name in called_by_the_executor("cu") if not re.search(rf"\b{name}\b", source)]
    build(folder / "libcuda.so.1", source + "".join(f"int {name}(void) {{ return STATUS; }}\n" for name in others))
    build(folder / "libnccl.so.2", NCCL.read_text(), "-O1", f"-L{folder}", "-l:libcuda.so.1")
    return folder


def run_on_mock(driver, code, **variables):
    """Runs `code` in a new process, whose cards are the mock's, and requires a clean exit."""
    usual = {"FERROX_DEVICE": "cuda", "FERROX_DEVICE_COUNT": None, "FERROX_GRAPHS": "0", "LD_LIBRARY_PATH": driver}
    return output_of(PRELUDE + textwrap.dedent(code), **(usual | variables))
