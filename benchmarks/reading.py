"""The cost of reading slides at the model's pixel size, and its effect on scores.

The reference reader decodes at full size with OpenSlide and resizes with Pillow's Lanczos filter.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile
from common import create_argument_parser, format_table
from PIL import Image

import nucensus
from nucensus import conic
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.datasets.loading import read_dataset
from nucensus.evaluation.metrics import compute_scores, match_instances
from nucensus.formats.slides import open_image_source
from nucensus.imaging.resampling import ResampledReader
from nucensus.training.validation import extract_validation_patches

type WindowReader = Callable[[int, int, int, int], np.ndarray]

CODECS = {
    "JPEG 4:2:0": {"compression": "jpeg", "compressionargs": {"level": 80}},
    "JPEG RGB": {
        "compression": "jpeg",
        "compressionargs": {"level": 80, "outcolorspace": "rgb"},
        "subsampling": (1, 1),
    },
    "JPEG 2000": {"compression": 33005, "compressionargs": {"ratio": 15, "codecformat": "j2k"}},
}
TIMED_SLIDES = [(0.5, "JPEG 4:2:0"), *((0.25, codec) for codec in CODECS), (0.263, "JPEG 4:2:0"), (0.23, "JPEG 4:2:0")]
TILE_SIZE, MARGIN = 768, 32


def write_slide(path: Path, image: np.ndarray, mpp: float, codec: str) -> Path:
    """Enlarge ``image`` from the challenge's pixel size to ``mpp``, and save it as an Aperio slide."""
    height, width = (math.ceil(size * conic.MPP / mpp) for size in image.shape[:2])
    enlarged = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS))
    description = f"Aperio Image Library\n|MPP = {mpp}"
    tifffile.imwrite(path, enlarged, tile=(256, 256), description=description, metadata=None, **CODECS[codec])
    return path


@contextmanager
def open_reference_reader(path: Path, mpp: float) -> Iterator[WindowReader]:
    step = conic.MPP / mpp
    radius = 0 if step == 1 else math.ceil(3 * step)

    def read_window(y: int, x: int, height: int, width: int) -> np.ndarray:
        top, left = max(0, int(y * step) - radius), max(0, int(x * step) - radius)
        box = x * step - left, y * step - top, (x + width) * step - left, (y + height) * step - top
        window_width = min(math.ceil(box[2]) + radius, slide.dimensions[0] - left)
        window_height = min(math.ceil(box[3]) + radius, slide.dimensions[1] - top)
        window = slide.read_region((left, top), 0, (window_width, window_height)).convert("RGB")
        return np.asarray(window.resize((width, height), Image.Resampling.LANCZOS, box))

    with openslide.OpenSlide(path) as slide:
        yield read_window


@contextmanager
def open_product_reader(path: Path, mpp: float) -> Iterator[WindowReader]:
    with open_image_source(path) as source:
        yield ResampledReader(source, mpp, conic.MPP).read


READERS = {"reference": open_reference_reader, "Nucensus": open_product_reader}


def measure_patch_time(read_window: WindowReader, size: int) -> float:
    """Return the CPU milliseconds per patch to read a square slide in the pipeline's overlapping windows."""
    start = time.process_time()
    for y, x in product(range(0, size, TILE_SIZE), repeat=2):
        top, left = max(0, y - MARGIN), max(0, x - MARGIN)
        read_window(top, left, min(size, y + TILE_SIZE + MARGIN) - top, min(size, x + TILE_SIZE + MARGIN) - left)
    return (time.process_time() - start) * 1000 / (size / conic.PATCH_SIZE) ** 2


def time_readers(images: list[LabeledImage], path: Path, round_count: int) -> str:
    patches = [patch.image for patch in extract_validation_patches(images)]
    mosaic = np.vstack([np.hstack(patches[start : start + 12]) for start in range(0, 144, 12)])
    rows = []
    for mpp, codec in TIMED_SLIDES:
        write_slide(path, mosaic, mpp, codec)
        times: dict[str, list[float]] = {name: [] for name in READERS}
        for _, (name, open_reader) in product(range(round_count), READERS.items()):
            with open_reader(path, mpp) as read_window:
                read_window(0, 0, 8, 8)  # Loads the compiled kernel.
                times[name].append(measure_patch_time(read_window, len(mosaic)))
        rows.append([mpp, codec, *(f"{np.median(values):.2f}" for values in times.values())])
    return format_table(["µm/px", "codec", *(f"{name}, ms per patch" for name in READERS)], rows)


def score_readers(images: list[LabeledImage], path: Path, weights: str, codecs: list[str]) -> str:
    model, rows = nucensus.load(weights), []
    for codec in codecs:
        decoded_images: dict[str, list[LabeledImage]] = {name: [] for name in READERS}
        for image in images:
            write_slide(path, image.image, 0.25, codec)
            for name, open_reader in READERS.items():
                with open_reader(path, 0.25) as read_window:
                    decoded_images[name].append(replace(image, image=read_window(0, 0, *image.image.shape[:2])))
        scores = []
        for patches in map(extract_validation_patches, decoded_images.values()):
            label_maps, _ = model.predict_stack(np.stack([patch.image for patch in patches]), run_qc=False)
            pairs = zip((patch.labels for patch in patches), label_maps, strict=True)
            scores.append(compute_scores(match_instances(pairs))["mpq_plus"])
        rows.append([weights, codec, *(f"{score:.4f}" for score in scores), f"{scores[1] - scores[0]:+.4f}"])
    return format_table(["model", "codec", *(f"{name} mPQ+" for name in READERS), "difference"], rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timing rounds; 0 skips the timing")
    parser.add_argument("--weights", nargs="*", default=["fast", "accurate"], help="models to score; none skips it")
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS), help="codecs to score")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    images, _ = read_dataset(options.data.resolve(), part="valid")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "slide.svs")
        if options.rounds:
            print(time_readers(images, path, options.rounds), flush=True)
        for weights in options.weights:
            print(score_readers(images, path, weights, options.codecs), flush=True)


if __name__ == "__main__":
    main()
