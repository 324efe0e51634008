"""Running the command `ferrox`, as the wheel's script does."""

import os
import subprocess
import sys
from pathlib import Path

LAYER = Path(__file__).parents[1] / "examples" / "layer.mlir"


def start(*arguments, **variables):
    command = [sys.executable, "-m", "ferrox", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120, check=False)


def ferrox(*arguments, **variables):
    """What a successful command prints."""
    done = start(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def failure(*arguments, **variables):
    """The message of a command that fails in an orderly way."""
    done = start(*arguments, **variables)
    assert done.returncode == 1 and "error: " in done.stderr, done.stderr
    return done.stderr
