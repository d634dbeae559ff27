#!/bin/bash
# Run examples/Snakefile with a real Snakemake, reruns included. CI does not run it.
# `nucensus` and `python` must be on the PATH. SNAKEMAKE names the Snakemake program, which may have its own venv.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

write_slide() {  # PATH ROTATION_COUNT
    mkdir -p "$(dirname "$1")"
    python - "$repository/sample/patch.png" "$1" "$2" <<'PYTHON'
import sys

import numpy as np
import tifffile
from PIL import Image

image = np.rot90(np.asarray(Image.open(sys.argv[1])), int(sys.argv[3]))
tifffile.imwrite(sys.argv[2], image, tile=(128, 128), metadata=None, description="Aperio Image Library\n|MPP = 0.5")
PYTHON
}

run_workflow() {  # EXPECTED_PREDICT_JOB_COUNT [OPTION...]
    local status=0 job_count
    "${SNAKEMAKE:-snakemake}" --snakefile "$repository/examples/Snakefile" --cores 2 --set-threads predict=1 \
        "${@:2}" --config weights=fast > snakemake.log 2>&1 || status=$?
    job_count=$(grep -c '^localrule predict:' snakemake.log || true)
    [ "$job_count" = "$1" ] || { cat snakemake.log; echo "expected $1 predict jobs, got $job_count"; exit 1; }
    return $status
}

list_rows() { tail -n +2 results/counts.csv | cut -d, -f1 | paste -sd' '; }

echo "two slides with one file name, as concurrent jobs"
write_slide slides/P1/HE.svs 0
write_slide slides/P2/HE.svs 1
run_workflow 2
[ "$(list_rows)" = "P1/HE P2/HE" ]
cp results/counts.csv first.csv

echo "nothing to do"
run_workflow 0

echo "a forced rerun keeps an edited file, and gives the same table"
echo "edited" >> results/P1/HE/nuclei.csv
run_workflow 1 --force results/P1/HE/result.json
grep -q edited results/P1/HE/nuclei.backup-1.csv
cmp first.csv results/counts.csv

echo "a corrupt slide fails alone"
mkdir slides/P3
echo "corrupt" > slides/P3/HE.svs
if run_workflow 1; then echo "expected the workflow to fail"; exit 1; fi
[ -f results/P3/HE/failure.json ]
cmp first.csv results/counts.csv

echo "the repaired slide gets its row"
write_slide slides/P3/HE.svs 2
run_workflow 1
[ "$(list_rows)" = "P1/HE P2/HE P3/HE" ]
[ -f results/report/index.html ]
run_workflow 0
echo "passed"
