"""Helpers that several test files use."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from scipy.io import savemat

from nucensus.evaluation import metrics

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "sample" / "patch.mha"
FAST = ("--weights", "fast", "--device", "cpu")
TINY = (
    *("--set", "network.pretrained=false", "--set", "data.crop=32", "--set", "data.final_crop=48"),
    *("--set", "network.options={encoder='convnext_atto', depths=[1,1,1], width=16, detail=16, refine=1}"),
    *("--set", "schedule.compile=false", "--batch-size", "2", "--device", "cpu"),
)


def write_itk(path, array, *, vector=False, compressed=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array, isVector=vector), str(path), compressed)
    return path


def read_itk(path):
    import SimpleITK

    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path)))


def write_slide(path, rgb, mpp=None, *, kind="tiff", levels=(1, 4)):
    """A tiled pyramid: a generic TIFF, an Aperio .svs or an OME-TIFF."""
    import cv2

    with tifffile.TiffWriter(path, ome=kind == "ome") as tiff:
        for level in levels:
            options = {"tile": (128, 128), "photometric": "rgb", "metadata": None, "subfiletype": int(level > 1)}
            if kind == "ome" and level == 1:
                options |= {"subifds": len(levels) - 1, "metadata": {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}}
            elif kind == "svs":
                options |= {"description": f"Aperio Image Library\n|MPP = {mpp}", "subfiletype": 0}
            elif kind == "tiff" and mpp:
                options |= {"resolution": (1e4 / mpp / level,) * 2, "resolutionunit": "CENTIMETER"}
            tiff.write(cv2.resize(rgb, None, fx=1 / level, fy=1 / level, interpolation=cv2.INTER_AREA), **options)
    return path


def save_mat(path, instances, classes):
    ids, first = np.unique(instances, return_index=True)
    savemat(path, {"inst_map": instances, "id": ids[1:, None], "class": classes.ravel()[first[1:], None]})


def stack_label_maps(nuclei):
    return np.stack([nuclei.instances, nuclei.classes], -1)


def compute_match_fraction(first, second):
    """Return the fraction of two label maps' nuclei that have a match in the other."""
    tp, fp, fn, _ = metrics.match_instances([(first, second)]).binary[0]
    return tp / (tp + (fp + fn) / 2)


def read_result_json(directory):
    return json.loads((directory / "result.json").read_text(encoding="utf-8"))


def read_directory_files(directory):
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file() and p.name != ".lock"
    }


def start_cli(*arguments):
    return subprocess.Popen([sys.executable, "-m", "nucensus", *map(str, arguments)], stdout=subprocess.DEVNULL)


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.005)


def read_completed_row_count(directory):
    try:
        return json.loads((directory / "progress.json").read_text()).get("row", 0)
    except FileNotFoundError:
        return 0


def make_square(x, y, size):
    return {"type": "Polygon", "coordinates": [[[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]]}


def make_feature(geometry, name=None, kind="annotation"):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def save_image(rgb, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(path, **options)


def get_centroids(nuclei):
    return nuclei.to_dataframe()[["x", "y"]].to_numpy()
