#!/usr/bin/env python3
"""Check that each workload gives the same bits on every call, and in every process.

The processes run at once, so they disturb each other's timing. One of them has no graphs, and a single thread.
"""

import argparse
import hashlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

WORKLOADS = Path(__file__).resolve().parent / "workloads"
# The first call runs on the stream, the second builds a graph, and the third replays it.
CALLS = 3
PROCESSES = [{}, {"FERROX_GRAPHS": "0", "RAYON_NUM_THREADS": "1"}]


def digests(name: str, size: str) -> list[str]:
    import jax

    function, arguments = importlib.import_module(name).build(size)
    arguments, function = jax.device_put(arguments), jax.jit(function)
    found = []
    for _ in range(CALLS):
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(function(*arguments)):
            digest.update(np.ascontiguousarray(leaf).view(np.uint8))
        found.append(digest.hexdigest())
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["small", "full"], default="full")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    cli = parser.parse_args()
    names = cli.only.split(",") if cli.only else sorted(path.stem for path in WORKLOADS.glob("[!_]*.py"))
    if cli.worker:
        sys.path.insert(0, str(WORKLOADS))
        print(json.dumps({name: digests(name, cli.size) for name in names}))
        return 0

    command = [sys.executable, __file__, *sys.argv[1:], "--worker"]
    environment = os.environ | {"JAX_PLATFORMS": "ferrox", "FERROX_CACHE": "0"}
    workers = [subprocess.Popen(command, env=environment | own, stdout=subprocess.PIPE) for own in PROCESSES]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        return 1
    distinct = {name: {digest for output in outputs for digest in json.loads(output)[name]} for name in names}
    for name, found in distinct.items():
        print(f"{name:16} {' '.join(digest[:12] for digest in sorted(found))}")
    failed = sum(len(found) > 1 for found in distinct.values())
    print(f"{len(names) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
