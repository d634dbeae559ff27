"""The rejection rates of input quality control, on images that it was not trained or tuned on."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from skimage.color import hed_from_rgb

from nucensus.errors import InputError
from nucensus.imaging.sources import ArraySource
from nucensus.inference.inspection import inspect_source

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "model"))

from quality_data import PHOTOGRAPHS, TissueImage, read_rgb, read_sample_image, read_tissue_images  # noqa: E402

DATASETS = ("Lizard", "BRCA-M2C", "MoNuSeg")


def resize_image(image: TissueImage, mpp: float) -> np.ndarray:
    factor = image.mpp / mpp
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(image.rgb, None, fx=factor, fy=factor, interpolation=interpolation)


def crop_center(rgb: np.ndarray, size: int) -> np.ndarray:
    top, left = (max(0, (length - size) // 2) for length in rgb.shape[:2])
    return rgb[top : top + size, left : left + size]


def replace_eosin_with_dab(rgb: np.ndarray) -> np.ndarray:
    hematoxylin, eosin, _ = np.moveaxis(np.maximum(-np.log((rgb + 1.0) / 256) @ hed_from_rgb, 0), 2, 0)
    dab = 0.8 * eosin / max(np.percentile(eosin, 90), 0.02)
    density = np.multiply.outer(0.6 * hematoxylin, (0.65, 0.70, 0.29)) + np.multiply.outer(dab, (0.27, 0.57, 0.78))
    return (255 * np.exp(-density)).astype(np.uint8)


def generate_cases(image: TissueImage) -> Iterator[tuple[str, np.ndarray, float, str | None]]:
    """Yield each case's name, pixels and nominal pixel size, and a fragment of the expected error."""
    at_20x, at_40x = resize_image(image, 0.5), crop_center(resize_image(image, 0.25), 1000)
    yield "valid", image.rgb, image.mpp, None
    yield "valid, 256 px", crop_center(at_20x, 256), 0.5, None
    yield "valid, 200 px corner", at_20x[:200, :200], 0.5, None
    yield "valid, blurred by 1.5 µm", cv2.GaussianBlur(at_20x, (0, 0), 3), 0.5, None
    yield "40x taken as 20x", at_40x, 0.5, "--mpp 0.25 "
    yield "40x taken as 20x, 256 px", crop_center(at_40x, 256), 0.5, "--mpp 0.25 "
    yield "40x taken as 10x", at_40x, 1, "--mpp 0.25 "
    yield "10x taken as 20x", resize_image(image, 1), 0.5, "--mpp 1 "
    yield "BGR", image.rgb[..., ::-1], image.mpp, "RGB order"
    yield "simulated DAB", replace_eosin_with_dab(crop_center(at_20x, 512)), 0.5, "not look like H&E"
    yield "greyscale", np.dstack([cv2.cvtColor(at_20x, cv2.COLOR_RGB2GRAY)] * 3), 0.5, "not look like H&E"
    yield "a tenth of the stain", cv2.LUT(at_20x, np.uint8(255 * (np.arange(256) / 255) ** 0.1)), 0.5, "too faint"


def get_error_message(rgb: np.ndarray, mpp: float) -> str:
    try:
        inspect_source(ArraySource(np.ascontiguousarray(rgb)), mpp)
    except InputError as error:
        return str(error)
    return ""


def read_other_images(part: str) -> dict[str, np.ndarray]:
    images = {name: read_sample_image(name) for name in PHOTOGRAPHS[part]}
    if part == "test":
        images["grace_hopper.jpg"] = read_rgb(Path(matplotlib.get_data_path()) / "sample_data" / "grace_hopper.jpg")
        images["ihc.png"] = read_sample_image("ihc.png")
    return {name: rgb for name, rgb in images.items() if min(rgb.shape[:2]) >= 200}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument("--part", choices=("test", "development"), default="test")
    arguments = parser.parse_args()

    outcomes = defaultdict(list)
    durations = []
    for image in read_tissue_images(arguments.data, arguments.part):
        for case, rgb, mpp, expected_fragment in generate_cases(image):
            start_time = time.process_time()
            message = get_error_message(rgb, mpp)
            if case == "valid":
                durations.append(time.process_time() - start_time)
            outcomes[case].append(
                (image.dataset, bool(message), bool(expected_fragment and expected_fragment in message))
            )
    print(f"| input | {' | '.join(DATASETS)} | rejected | with the right cause |\n|{' --- |' * 6}")
    for case, rows in outcomes.items():
        datasets, is_rejected, has_cause = map(np.array, zip(*rows, strict=True))
        counts = [f"{is_rejected[datasets == name].sum()} of {(datasets == name).sum()}" for name in DATASETS]
        cause_rate = "" if case.startswith("valid") else f"{has_cause.mean():.0%}"
        print(f"| {case} | {' | '.join(counts)} | {is_rejected.mean():.0%} | {cause_rate} |")
    print()
    for name, rgb in read_other_images(arguments.part).items():
        print(f"{name}: {get_error_message(rgb, 0.5)[:40] or 'accepted'}")
    print(f"\nQC and mask per valid image: median {np.median(durations):.3f}, maximum {max(durations[1:]):.3f} CPU s")


if __name__ == "__main__":
    main()
