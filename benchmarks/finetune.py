"""Fine-tune on a few clicks in ten breast images, and score on images of other patients.

`points` saves every fourth point as QuPath points, under three class names that the start model lacks.
`corrections` corrects 200 of the start model's errors, as in the viewer, and `new-class` gives 200 lymphocytes a new
class. The start model must not have been trained on the scored images: the part `valid` of BRCA-M2C, and with
--more-images some of its part `train`.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import nucensus
from nucensus.datasets.data_config import DataConfig
from nucensus.datasets.labeled_image import MATCH_DISTANCE
from nucensus.datasets.loading import read_labels
from nucensus.evaluation.point_matching import match_points
from nucensus.results.corrections import Edit, update_edits
from nucensus.results.nuclei_reader import read_nuclei_table
from nucensus.results.records import find_results
from nucensus.runtime.engine import load_engine
from nucensus.training.validation import compute_validation_scores

TRAINING_IMAGE_COUNT = 10
CORRECTION_COUNT = 200
NEW_CLASSES = {"tumour": "tumor cell", "stromal": "stromal cell", "lymphocyte": "immune cell"}
CORRECTED_CLASSES = {"tumour": "epithelial", "stromal": "connective", "lymphocyte": "lymphocyte"}
CONIC_CLASS_MAP = CORRECTED_CLASSES | {"lymphocyte": "any immune cell"}
SCORING_CLASS_MAPS = {
    "points": NEW_CLASSES,
    "corrections": CONIC_CLASS_MAP,
    "new-class": CORRECTED_CLASSES | {"lymphocyte": "TIL"},
}
IMMUNE_CLASSES = ("neutrophil", "lymphocyte", "plasma", "eosinophil")


def write_qupath_points(image_paths: Sequence[Path], dataset_directory: Path) -> None:
    dataset_directory.mkdir()
    for path in image_paths:
        points = pd.read_csv(path.with_suffix(".csv"))[::4]
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "MultiPoint", "coordinates": group[["x", "y"]].to_numpy().tolist()},
                "properties": {"objectType": "annotation", "classification": {"name": NEW_CLASSES[str(name)]}},
            }
            for name, group in points.groupby("class")
        ]
        shutil.copy(path, dataset_directory)
        (dataset_directory / f"{path.stem}.geojson").write_text(json.dumps(features))


def write_corrected_results(
    image_paths: Sequence[Path], results_directory: Path, weights: str, seed: int, new_class: str | None
) -> None:
    """Predict, then correct a sample of the misclassified and missed nuclei, or give lymphocytes a ``new_class``."""
    nucensus.predict_files(image_paths, results_directory, weights=weights, mpp=0.5, device="cpu")
    errors = []
    for _, result_directory, record in find_results(results_directory):
        points = pd.read_csv(Path(record.input).with_suffix(".csv"))
        nuclei = read_nuclei_table(result_directory, record.class_names)
        matches = dict(
            zip(*match_points(*(t[["x", "y"]].to_numpy() for t in (points, nuclei)), MATCH_DISTANCE), strict=True)
        )
        for index, (x, y, true_class) in enumerate(points[["x", "y", "class"]].to_numpy().tolist()):
            fields = {"class_name": CORRECTED_CLASSES[true_class], "input_digest": record.made_from.input}
            if new_class:
                if true_class != "lymphocyte":
                    continue
                fields["class_name"] = new_class
            if index not in matches:
                errors.append((result_directory, Edit(action="add", points=[(x, y)], **fields)))
                continue
            nucleus = nuclei.iloc[matches[index]]
            if ("lymphocyte" if nucleus["class"] in IMMUNE_CLASSES else nucleus["class"]) != fields["class_name"]:
                errors.append((result_directory, Edit(action="classify", points=[(nucleus.x, nucleus.y)], **fields)))
    for index in np.random.default_rng(seed).choice(len(errors), CORRECTION_COUNT, replace=False):
        result_directory, edit = errors[index]
        with update_edits(result_directory) as edits:
            edits.append(edit)


def score_model(weights: str, directory: Path, class_map: dict, image_groups: Sequence[Sequence[str]]) -> list[str]:
    """Return the detection F1 and the mean class F1 on each group of images."""
    engine = load_engine(weights, device="cpu")
    config = DataConfig(split="all", exhaustive_points=True, class_map=class_map)
    split = read_labels([directory], config, classes=engine.spec.classes)
    cells = []
    for names in image_groups:
        images = [image for image in split.train if image.source in names]
        scores = compute_validation_scores(engine, images, split.label_codes)
        cells += [f"{scores[key]:.3f}" for key in ("detection_f1", "class_f1")]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", choices=list(SCORING_CLASS_MAPS))
    parser.add_argument("data", type=Path, help="BRCA-M2C as NAME.jpg and NAME.csv, with split.csv")
    parser.add_argument("--weights", default="fast", help="the start model")
    parser.add_argument("--steps", default="300")
    parser.add_argument("--seed", type=int, default=0, help="selects the training images and the corrections")
    parser.add_argument("--more-images", type=int, default=0, help="also score this many images of the part train")
    parser.add_argument("--set", action="append", default=[], help="a recipe change")
    parser.add_argument("--keep", type=Path, help="copy the fine-tuned checkpoint to this file")
    options = parser.parse_args()

    parts = pd.read_csv(options.data / "split.csv").groupby("part").name.agg(sorted)
    names = np.random.default_rng(options.seed).permutation(parts["train"]).tolist()
    training_names = names[:TRAINING_IMAGE_COUNT]
    patients = {name.partition("_")[0] for name in training_names}
    more_names = [name for name in names if name.partition("_")[0] not in patients][: options.more_images]
    image_groups = [group for group in (parts["valid"], more_names) if group]
    image_paths = [options.data.resolve() / f"{name}.jpg" for name in training_names]

    with tempfile.TemporaryDirectory() as temporary_name:
        dataset_directory, run_directory = Path(temporary_name, "data"), Path(temporary_name, "run")
        if options.labels == "points":
            write_qupath_points(image_paths, dataset_directory)
        else:
            new_class = "TIL" if options.labels == "new-class" else None
            write_corrected_results(image_paths, dataset_directory, options.weights, options.seed, new_class)
        command = [sys.executable, "-m", "nucensus", "train", "finetune", "--data", dataset_directory]
        command += ["-o", run_directory, "--steps", options.steps, "--device", "cpu"]
        command += [f"--set={change}" for change in (f"network.start_from={options.weights}", *options.set)]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
        checkpoint = run_directory / "model.safetensors"
        class_map = SCORING_CLASS_MAPS[options.labels]
        rows = [
            ["start model", *score_model(options.weights, options.data, CONIC_CLASS_MAP, image_groups)],
            ["fine-tuned", *score_model(str(checkpoint), options.data, class_map, image_groups)],
        ]
        if options.keep:
            shutil.copy(checkpoint, options.keep)

    titles = [f"{title}, {len(group)} images" for group in image_groups for title in ("detection F1", "mean class F1")]
    for row in ["model", *titles], ["---"] * (1 + len(titles)), *rows:
        print(f"| {' | '.join(row)} |")
    print(f"\nTraining took {seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} CPU seconds).")


if __name__ == "__main__":
    main()
