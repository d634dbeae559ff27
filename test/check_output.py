"""Check a container run on the sample patch: python test/check_output.py OUTPUT. Needs the standard library only."""

import array
import csv
import json
import sys
import zlib
from pathlib import Path

COUNT_FILE_NAMES = {
    "neutrophil": "neutrophil-count.json",
    "epithelial": "epithelial-cell-count.json",
    "lymphocyte": "lymphocyte-count.json",
    "plasma": "plasma-cell-count.json",
    "eosinophil": "eosinophil-count.json",
    "connective": "connective-tissue-cell-count.json",
}
SEGMENTATION = "images/nuclear-segmentation-and-classification/pred_seg.mha"


def check_output(output_directory):
    """Assert that the files are complete and agree with each other, and return the number of central nuclei."""
    paths = (path for path in output_directory.rglob("*") if path.is_file())
    file_names = {path.relative_to(output_directory).as_posix() for path in paths}
    assert file_names == {*COUNT_FILE_NAMES.values(), "pred_count.csv", SEGMENTATION}, file_names

    header, _, data = (output_directory / SEGMENTATION).read_bytes().partition(b"ElementDataFile = LOCAL\n")
    assert b"DimSize = 2 256 256 1\n" in header and b"MET_INT\n" in header, header
    values = array.array("i", zlib.decompress(data))
    central_offsets = [2 * (256 * y + x) for y in range(16, 240) for x in range(16, 240)]
    class_by_instance = {values[offset]: values[offset + 1] for offset in central_offsets if values[offset]}
    class_ids = list(class_by_instance.values())
    assert 60 < len(class_ids) < 160, f"expected about 100 nuclei in the sample patch, got {len(class_ids)}"

    counts = [class_ids.count(class_id) for class_id in range(1, 7)]
    assert sum(counts) == len(class_ids), "a nucleus has no class"
    rows = list(csv.reader((output_directory / "pred_count.csv").read_text().splitlines()))
    assert rows == [list(COUNT_FILE_NAMES), [str(count) for count in counts]], rows
    for file_name, count in zip(COUNT_FILE_NAMES.values(), counts, strict=True):
        assert json.loads((output_directory / file_name).read_text()) == [count], file_name
    return len(class_ids)


if __name__ == "__main__":
    print(f"the output is complete and consistent: {check_output(Path(sys.argv[1]))} nuclei")
