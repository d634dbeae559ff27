#!/usr/bin/env bash
# Build the challenge image.
#   ./build.sh [--weights CHECKPOINT_OR_RUN]... [docker build arguments]
# --weights puts checkpoints into the image as its default model. Several form an ensemble.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
source "$root/container/stage-weights.sh"

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
build_arguments=()
while [ $# -gt 0 ]; do
  if [ "$1" = --weights ]; then
    stage_weights "${2:?--weights needs a path}" "$staging"
    shift
  else
    build_arguments+=("$1")
  fi
  shift
done
docker build --platform linux/amd64 --tag nucensus --build-context "entry-weights=$staging" \
  ${build_arguments[@]+"${build_arguments[@]}"} "$root"
