"""Compares seeded random JAX programs on a platform with XLA's CPU back end.

PYTHONPATH=tests python -m differential --seeds 0..500
"""

import argparse
import itertools
import math
import sys
import time

import jax

from .check import fault
from .programs import generate


def seed_range(text: str) -> range:
    return range(*map(int, text.split("..")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--platform", default="ferrox", help="JAX's name for the platform under test")
    parser.add_argument("--seeds", type=seed_range, default=range(100), help="a count, or FIRST..END")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
    parser.add_argument("--verbose", action="store_true", help="describe each program before it runs")
    options = parser.parse_args()
    jax.config.update("jax_platforms", ",".join(dict.fromkeys([options.platform, "cpu"])))
    devices, deadline = jax.devices(options.platform), time.monotonic() + options.seconds

    passed = failed = 0
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, options.seeds):
        program = generate(seed)
        if options.verbose:
            print(f"seed {seed}: {program.description}", flush=True)
        try:
            problem = fault(program, seed, devices)
        except jax.errors.JaxRuntimeError as error:
            problem = str(error).splitlines()[0]
        if problem:
            print(f"seed {seed} FAILED: {problem} ({program.description})", flush=True)
        passed, failed = passed + (not problem), failed + bool(problem)
        jax.clear_caches()
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
