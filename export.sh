#!/usr/bin/env bash
# Build the image and save it as nucensus.tar.gz, the file that Grand Challenge takes. Arguments go to build.sh.
set -euo pipefail
"$(dirname "$0")/build.sh" "$@"
trap 'rm -f nucensus.tar.gz.partial' EXIT
docker save nucensus | gzip > nucensus.tar.gz.partial
mv nucensus.tar.gz.partial nucensus.tar.gz
echo "wrote nucensus.tar.gz"
