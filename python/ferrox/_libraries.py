"""Finds the native libraries on disk."""

import importlib.util
import os
from pathlib import Path


def plugin() -> Path:
    """Ferrox's PJRT plugin."""
    folder = Path(__file__).with_name("_native")
    for library in folder.glob("lib*"):
        return library
    raise FileNotFoundError(f"Ferrox's native library is not in {folder}; install the package with `pip install`")


def nvidia_search_path() -> str:
    """The folders into which pip has put NVIDIA's libraries, joined as in PATH."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or []
    return os.pathsep.join(str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib")))
