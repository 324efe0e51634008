#!/usr/bin/env bash
# Runs a command, and every process that it starts, under compute-sanitizer's memcheck and then its racecheck:
#     benchmarks/sanitize.sh python benchmarks/compare.py --platform ferrox --size small --check-only
set -euo pipefail

for tool in memcheck racecheck; do
    # Ferrox checks the status of each call itself, and some are meant to fail.
    compute-sanitizer --tool "$tool" --target-processes all --report-api-errors no --error-exitcode 1 "$@"
done
