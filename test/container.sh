#!/usr/bin/env bash
# Run the sample patch as the platform does, and check the result.
#   test/container.sh                 in the image from build.sh, on the GPU
#   test/container.sh --cpu           in that image, without a GPU
#   test/container.sh --no-docker     with this machine's Python
# --weights CHECKPOINT_OR_RUN, which may be repeated, mounts models where the platform puts uploaded ones.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/container/stage-weights.sh"
scratch=$(mktemp -d)
trap 'cat "$scratch/stderr" >&2; rm -rf "$scratch"' EXIT
mkdir "$scratch/output" "$scratch/model"
touch "$scratch/stderr"

mode=gpu
while [ $# -gt 0 ]; do
  case "$1" in
    --cpu | --no-docker) mode=${1#--} ;;
    --weights) stage_weights "${2:?--weights needs a path}" "$scratch/model"; shift ;;
    *) echo "usage: $0 [--cpu | --no-docker] [--weights CHECKPOINT_OR_RUN]..." >&2; exit 2 ;;
  esac
  shift
done

run_in_docker() {
  docker run --rm "$@" --network none --user "$(id -u):$(id -g)" --volume "$root/sample:/input:ro" \
    --volume "$scratch/model:/opt/ml/model:ro" --volume "$scratch/output:/output" nucensus
}

run_without_docker() {
  local checkpoint arguments=(--input "$root/sample" --output "$scratch/output")
  for checkpoint in "$scratch"/model/*.safetensors; do
    if [ -f "$checkpoint" ]; then arguments+=(--weights "$checkpoint"); fi
  done
  python3 "$root/process.py" "${arguments[@]}"
}

case "$mode" in
  gpu) run_in_docker --gpus all ;;
  cpu) run_in_docker ;;
  no-docker) run_without_docker ;;
esac 2> "$scratch/stderr"

python3 "$root/test/check_output.py" "$scratch/output"
if [ -s "$scratch/stderr" ]; then
  echo "the run wrote to stderr, which the platform reports as a warning:" >&2
  exit 1
fi
