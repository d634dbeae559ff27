#!/usr/bin/env bash
# Write requirements.txt with the latest versions of requirements.in. It needs uv.
set -euo pipefail
cd "$(dirname "$0")/.."
{
  echo "# Written by container/pin-requirements.sh. Torch pins its own CUDA libraries and Triton."
  uv pip compile -q --python-version "$(cat .python-version)" --no-header --no-annotate container/requirements.in |
    grep -vE '^(nvidia|cuda|triton)'
} > requirements.txt
