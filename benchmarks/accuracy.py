"""Print the model card's tables: scores on Lizard's `valid`, by organ, by post-processing, and under perturbations."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import format_table
from skimage.color import hed2rgb, rgb2hed

from nucensus.config import PostprocessingConfig
from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.datasets.loading import read_dataset, read_labels
from nucensus.evaluation import metrics
from nucensus.evaluation.error_analysis import analyze_errors
from nucensus.evaluation.point_matching import compute_f1
from nucensus.formats.lizard import get_cohort
from nucensus.resources import SHIPPED_MODELS
from nucensus.runtime.engine import Engine, load_engine
from nucensus.training import validation
from nucensus.training.augmentation import apply_jpeg_compression
from nucensus.training.recipe import load_recipe

MAIN_METRICS = ("pq", "mpq_plus", "r2")


def scale_stains(image: np.ndarray, factors: tuple[float, float, float]) -> np.ndarray:
    """Use scikit-image's deconvolution, which is independent of the training augmentation."""
    return (255 * hed2rgb(rgb2hed(image) * factors)).round().astype(np.uint8)


def resize_image(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.resize(image, [round(size * factor) for size in image.shape[1::-1]], interpolation=cv2.INTER_CUBIC)


def resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    sizes = zip(labels.shape[:2], shape[:2], strict=True)
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in sizes)
    return labels[rows[:, None], columns]


PERTURBATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.asarray,
    "haematoxylin +30%": partial(scale_stains, factors=(1.3, 1, 1)),
    "haematoxylin -30%": partial(scale_stains, factors=(0.7, 1, 1)),
    "eosin +30%": partial(scale_stains, factors=(1, 1.3, 1)),
    "eosin -30%": partial(scale_stains, factors=(1, 0.7, 1)),
    "blur, sigma 0.7": lambda image: cv2.GaussianBlur(image, (0, 0), 0.7),
    "JPEG, quality 70": partial(apply_jpeg_compression, quality=70),
    "15% larger": partial(resize_image, factor=1.15),
    "15% smaller": partial(resize_image, factor=0.85),
}


def format_main_scores(statistics: metrics.MatchStatistics) -> str:
    scores = metrics.compute_scores(statistics)
    return ", ".join(f"{scores[key]:.4f}" for key in MAIN_METRICS)


def score_colon(engine: Engine, patches: Sequence[LabeledImage]) -> dict[str, str]:
    statistics = validation.match_patches(engine, patches)
    scores = metrics.compute_scores(statistics)
    intervals = analyze_errors(statistics, engine.spec.classes, [patch.name for patch in patches])["intervals"]
    cells = {key: "{:.4f} ({:.3f}-{:.3f})".format(scores[key], *intervals[key]) for key in MAIN_METRICS}
    class_scores = metrics.compute_class_scores(statistics)
    true_totals, predicted_totals = statistics.counts.sum(0)
    for index, name in enumerate(engine.spec.classes):
        error = predicted_totals[index] / true_totals[index] - 1
        label = f"{name} ({true_totals[index]}): PQ+, R², total"
        cells[label] = f"{class_scores['pq_plus'][index]:.2f}, {class_scores['r2'][index]:.2f}, {error:+.0%}"
    cohorts = np.array([get_cohort(patch.source) for patch in patches])
    return cells | {name: format_main_scores(statistics.select(cohorts == name)) for name in np.unique(cohorts)}


def score_organs(engine: Engine, images: Sequence[LabeledImage], codes: LabelCodes) -> dict[str, str]:
    outlined, pointed = ([image for image in images if image.dataset_index == index] for index in (0, 1))
    groups = {"MoNuSeg": outlined} | {image.source: [image] for image in outlined}
    cells = {
        f"{name}: PQ": f"{validation.compute_validation_scores(engine, group, codes)['outline_pq']:.4f}"
        for name, group in groups.items()
    }
    kind = validation.LabelKind.EXHAUSTIVE_POINTS
    statistics = validation.match_labels(kind, pointed, validation.predict_segmentations(engine, pointed), codes)
    scores = validation.compute_kind_scores(kind, statistics)
    cells |= {f"breast: {key}": f"{value:.4f}" for key, value in scores.items()}
    for code, (tp, fp, fn) in enumerate(statistics.by_class, 1):
        if tp + fn:
            names = " or ".join(engine.spec.classes[class_id - 1] for class_id in codes.get_class_ids(code))
            cells[f"breast: F1 of {names}"] = f"{compute_f1(np.array([tp, fp, fn])):.3f}"
    return cells


def score_perturbation(engine: Engine, patches: Sequence[LabeledImage]) -> float:
    """Return mPQ+. Predictions of resized patches are resized to the truth by nearest pixels."""
    segmentations = zip(patches, validation.predict_segmentations(engine, patches), strict=True)
    pairs = ((p.labels, resize_labels(s.build_label_map(), p.labels.shape)) for p, s in segmentations)
    return metrics.compute_scores(metrics.match_instances(pairs))["mpq_plus"]


def print_columns(title: str, columns: dict[str, dict[str, str]]) -> None:
    row_names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in row_names]
    print(format_table([title, *columns], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Lizard regions, with split.csv")
    parser.add_argument("--other-organs", type=Path, help="a directory named other-organs, with monuseg and breast")
    parser.add_argument("--weights", nargs="+", default=SHIPPED_MODELS)
    options = parser.parse_args()
    patches = validation.extract_validation_patches(read_dataset(options.data, part="valid")[0])
    engines = {weights: load_engine(weights) for weights in options.weights}
    print_columns("valid, no TTA", {name: score_colon(engine, patches) for name, engine in engines.items()})
    if options.other_organs:
        directories = [options.other_organs / name for name in ("monuseg", "breast")]
        classes = next(iter(engines.values())).spec.classes
        split = read_labels(directories, load_recipe("teacher").data, classes=classes)
        print_columns("organ", {name: score_organs(e, split.valid, split.label_codes) for name, e in engines.items()})
    print_columns("valid, 8 views", {name: score_colon(load_engine(name, tta_count=8), patches) for name in engines})

    method_columns: dict[str, dict[str, str]] = {name: {} for name in engines}
    for name, column in method_columns.items():
        for method in "convnext", "baseline":
            engine = load_engine(name, postprocessing=asdict(PostprocessingConfig(method)))
            column[method] = format_main_scores(validation.match_patches(engine, patches))
    print_columns("published post-processing: PQ, mPQ+, R²", method_columns)

    perturbation_columns: dict[str, dict[str, str]] = {name: {} for name in engines}
    reference_scores: dict[str, float] = {}
    for label, perturb_image in PERTURBATIONS.items():
        perturbed = [replace(patch, image=perturb_image(patch.image)) for patch in patches]
        for name, engine in engines.items():
            score = score_perturbation(engine, perturbed)
            perturbation_columns[name][label] = f"{score - reference_scores.setdefault(name, score):+.3f}"
    print_columns("change of mPQ+", perturbation_columns)


if __name__ == "__main__":
    main()
