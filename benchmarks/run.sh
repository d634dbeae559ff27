#!/usr/bin/env bash
# Print the CPU tables of docs/benchmarks.md: benchmarks/run.sh LIZARD
set -euo pipefail
dataset_directory=${1:?usage: benchmarks/run.sh LIZARD, the directory of Lizard regions}
script_directory=$(dirname "$0")
for name in speed scaling slides; do
  python3 "$script_directory/$name.py" "$dataset_directory"
done
