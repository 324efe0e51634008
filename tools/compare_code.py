"""Compares the code that two commits generate. It needs no GPU.

    python tools/compare_code.py HEAD~3                      # That commit against the working tree.
    python tools/compare_code.py main HEAD --programs models/ layer.mlir

Each program is compiled by both, for several targets. Thunks, buffer plans and kernels must then be equal, up to the
names of kernels. The exit status is 1 if any differ, and the texts are left in target/compare-code to be read.

A program is a StableHLO file, or a Python file whose `build("full")` gives a function and its arguments. JAX lowers the
latter once, with the installed Ferrox, so changes to the Python package's lowering rules are not compared.
"""

import argparse
import difflib
import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "target" / "compare-code"
WORKLOADS = ROOT / "benchmarks" / "workloads"
# Hopper, a card with `mma.sync` alone, one with no tensor cores, and the CPU.
TARGETS = ["H100", "A100", "sm_75", "cpu"]
SHOWN_LINES = 12


def lower(function: Any, arrays: Any, path: Path) -> None:
    import jax

    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
    path.write_text(jax.jit(function).lower(*shapes).as_text())


def lower_file(source: Path, is_census: bool, folder: Path) -> None:
    """Runs in a process of its own, since a workload may take gigabytes, and may change JAX's settings."""
    os.environ["JAX_PLATFORMS"] = "ferrox"
    import jax

    sys.path[:0] = [str(source.parent), str(WORKLOADS)]
    namespace = runpy.run_path(str(source))
    if not is_census:
        return lower(*namespace["build"]("full"), folder / f"{source.stem}.mlir")
    for name, case in namespace["build"](namespace["Sizes"](False, 0)).items():
        with jax.enable_x64(case.x64):
            lower(case.function, case.arrays, folder / f"{name.replace('/', '.')}.mlir")


def stablehlo_files(source: Path, is_census: bool = False) -> list[Path]:
    if source.is_dir():
        children = sorted([*source.glob("[!_]*.py"), *source.glob("*.mlir")])
        return [file for child in children for file in stablehlo_files(child)]
    if source.suffix != ".py":
        return [source]
    folder = WORK / "programs" / f"{source.stem}-{digest(source)}"
    if not folder.exists():
        print(f"lowering {source}", flush=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        with ProcessPoolExecutor(1) as process:
            process.submit(lower_file, source.resolve(), is_census, unfinished).result()
        unfinished.rename(folder)
    return sorted(folder.iterdir())


def digest(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()[:12]


def build_command(tree: Path, target_folder: Path) -> Path:
    command = ["cargo", "build", "--package", "ferrox-cli", "--message-format", "json-render-diagnostics"]
    messages = subprocess.check_output([*command, "--target-dir", target_folder], cwd=tree, text=True)
    return next(Path(path) for line in messages.splitlines() if (path := json.loads(line).get("executable")))


def command_of(version: str | None) -> Path:
    """The `ferrox` command of a commit, or of the working tree. A path stands for itself."""
    if version is None:
        return build_command(ROOT, ROOT / "target")
    if Path(version).is_file():
        return Path(version).resolve()
    commit = subprocess.check_output(["git", "rev-parse", "--verify", f"{version}^{{commit}}"], cwd=ROOT, text=True)
    command, tree = WORK / "commands" / commit.strip(), WORK / "tree"
    if not command.exists():
        shutil.rmtree(tree, ignore_errors=True)
        for folder in (tree, command.parent):
            folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit.strip()], cwd=ROOT)
        # With the commit's own times, cargo would take these files to be older than its last build.
        subprocess.run(["tar", "--extract", "--touch", "--directory", tree], input=archive, check=True)
        shutil.copy(build_command(tree, WORK / "build"), command)
    return command


def code_in(dump: Path) -> Iterator[str]:
    """The thunks, and each kernel's PTX or, on the CPU, its IR."""
    yield re.sub(r"(?m)^( *\d+: kernel) \S+", r"\1", (dump / "thunks.txt").read_text())
    for kernel in sorted(dump.glob("*.ptx")) or sorted(dump.glob("*.kernel.txt")):
        text = kernel.read_text()
        name = re.search(r"(?:\.entry|^kernel) ([^\s(]+)", text)
        assert name, f"{kernel} has no kernel"
        yield re.sub(rf"(?<![.\w]){re.escape(name[1])}(?=\s*\(|_param)", "KERNEL", text)


def compile_once(command: Path, program: Path, target: str, result: Path) -> None:
    if result.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        options = [] if target == "cpu" else ["--target", target]
        environment = os.environ | {"FERROX_DUMP": scratch, "FERROX_DEVICE": "cpu"}
        arguments = [command, "compile", program, "--output", Path(scratch, "saved"), *options]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
        dumps = [folder for folder in Path(scratch).iterdir() if folder.is_dir()]
        result.write_text("\n".join(code_in(dumps[0])) if done.returncode == 0 else f"refused: {done.stderr}")


def compile_all(command: Path, programs: list[Path], targets: list[str]) -> list[Path]:
    """A file of code for each program and target. They are kept for as long as the command stays the same."""
    folder = WORK / "code" / digest(command)
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [
        (program, target, folder / f"{program.stem}.{target}.{digest(program)}.txt")
        for program in programs
        for target in targets
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: compile_once(command, *job), jobs))
    return [result for _, _, result in jobs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a commit, or the path of a `ferrox` command")
    parser.add_argument("new", nargs="?", help="likewise [default: the working tree]")
    parser.add_argument("--programs", nargs="+", type=Path, default=[WORKLOADS], help="files, or folders of them")
    parser.add_argument("--census", type=Path, help="also a file whose `build(Sizes(..))` gives cases by name")
    parser.add_argument("--targets", nargs="+", default=TARGETS, help="`cpu`, or GPUs as `ferrox compile` names them")
    options = parser.parse_args()

    programs = [file for source in options.programs for file in stablehlo_files(source)]
    programs += stablehlo_files(options.census, is_census=True) if options.census else []
    results = [compile_all(command_of(version), programs, options.targets) for version in (options.old, options.new)]
    same = refused = 0
    for old, new in zip(*results, strict=True):
        old_text, new_text = old.read_text(), new.read_text()
        if old_text != new_text:
            lines = difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), str(old), str(new), n=0)
            print(*(line.rstrip()[:200] for line, _ in zip(lines, range(SHOWN_LINES), strict=False)), sep="\n")
        elif old_text.startswith("refused"):
            print(f"{old.name}: both {old_text.strip()}")
            refused += 1
        else:
            same += 1
    different = len(results[0]) - same - refused
    print(f"{same} the same, {different} different, {refused} refused by both")
    return int(different > 0 or same == 0)


if __name__ == "__main__":
    sys.exit(main())
