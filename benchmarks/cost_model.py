#!/usr/bin/env python3
"""Profile the workloads on Ferrox, and compare the cost model's predictions with the measured times.

    cost_model.py --save rows.json

Each workload has a fresh process. The processes build their arguments and compile side by side,
and take turns on the device. A kernel's error is |predicted - measured| / measured, for one call.
"""

import argparse
import dataclasses
import fcntl
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Row = dict[str, Any]
WORKLOADS = Path(__file__).resolve().parent / "workloads"
SHORTEST_JUDGED_S = 10e-6


def measure(folder: Path, name: str, size: str, scratch: Path) -> None:
    import ferrox
    import jax

    sys.path[:0] = [str(folder), str(WORKLOADS)]
    function, host_args = importlib.import_module(name).build(size)
    compiled = jax.jit(function).lower(*host_args).compile()
    with (scratch / "device.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        profile = ferrox.profile(compiled, *jax.device_put(host_args))
    rows = [dataclasses.asdict(row) for row in profile.rows]
    (scratch / f"{name}.json").write_text(json.dumps({"table": str(profile), "rows": rows}))


def measure_fresh(name: str, cli: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    command = [sys.executable, __file__, "--only", name, "--size", cli.size, "--worker", str(scratch)]
    command += ["--workloads", str(cli.workloads)]
    env = os.environ | {"JAX_PLATFORMS": "ferrox", "FERROX_CACHE": "0"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=cli.timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"no result in {cli.timeout:g} s"}
    if done.returncode != 0:
        return {"error": f"exit {done.returncode}: {done.stderr.strip()[-300:]}"}
    record: dict[str, Any] = json.loads((scratch / f"{name}.json").read_text())
    return record


def summary(rows: list[Row]) -> str:
    judged = [row for row in rows if row["kind"] == "kernel" and row["predicted"] and row["mean"] > SHORTEST_JUDGED_S]
    if not judged:
        return "no kernel over 10 us"
    ratios = [row["predicted"] / row["mean"] for row in judged]
    error, bias = statistics.median(abs(ratio - 1) for ratio in ratios), statistics.median(ratios)
    return f"{len(judged):4} kernels over 10 us, median error {error:6.1%}, median predicted / measured {bias:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=["small", "full"], default="full")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument("--workloads", type=Path, default=WORKLOADS)
    parser.add_argument("--jobs", type=int, default=min(7, os.cpu_count() or 1), help="processes at once")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one workload, its wait included")
    parser.add_argument("--tables", action="store_true", help="print each workload's profile")
    parser.add_argument("--save", type=Path, help="write each workload's rows here, as JSON")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    cli = parser.parse_args()
    if cli.worker:
        measure(cli.workloads, cli.only, cli.size, cli.worker)
        return 0

    names = cli.only.split(",") if cli.only else sorted(p.stem for p in cli.workloads.glob("[!_]*.py"))
    rows: dict[str, list[Row]] = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cli.jobs) as pool:
        records = pool.map(lambda name: measure_fresh(name, cli, Path(scratch)), names)
        for name, record in zip(names, records, strict=True):
            if "error" in record:
                print(f"{name:16} FAILED {record['error']}", flush=True)
                continue
            rows[name] = record["rows"]
            print(
                f"{name:16} {sum(row['total'] for row in rows[name]) * 1e3:9.3f} ms {summary(rows[name])}", flush=True
            )
            if cli.tables:
                print(record["table"], end="\n\n", flush=True)
            if cli.save:
                cli.save.write_text(json.dumps(rows))
    print(f"{'all':29} {summary([row for workload in rows.values() for row in workload])}")
    return 0 if len(rows) == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
