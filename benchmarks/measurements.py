"""The cost of measuring and of the per-nucleus files, and the agreement of measurements with the true nuclei.

python benchmarks/measurements.py DATA [--section scale|writing|agreement] [--weights NAME] [--overlays DIRECTORY]
"""

import csv
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from common import NUCENSUS, PATCH_SIZE, ROOT, create_argument_parser, format_table, measure_command
from PIL import Image
from skimage.measure import label

import nucensus
from nucensus.conic import CLASSES, MPP
from nucensus.detections import TileDetections
from nucensus.formats.lizard import read_mat
from nucensus.measurement.proximity import compute_intraepithelial_mask
from nucensus.postprocessing.region_properties import TileFrame, build_tile_detections
from nucensus.postprocessing.segmentation import InstanceSegmentation
from nucensus.results.nuclei_writer import NucleiWriter
from nucensus.results.records import format_record
from nucensus.results.result_reader import open_result

MIN_NUCLEUS_COUNT = 10
"""An image contributes to a class's features and fractions only if both sides have this many nuclei of the class."""
MIN_IMAGE_COUNT = 8
TILE_SIZE = 768
SHAPE_FEATURES = ("area_um2", "perimeter_um", "major_axis_um", "minor_axis_um", "eccentricity", "solidity")


def benchmark_scale(directory: Path) -> None:
    """Measure slides of 30 x 22 mm with a million nuclei in 125 mm² of tissue, and 20 overlapping regions."""
    sys.path.insert(0, str(ROOT / "test"))
    from synthetic_results import CELL_SIZE, write_regions, write_result

    rng = np.random.default_rng(0)
    rows, columns = np.ogrid[:2750, :3750]
    mask = (np.hypot(rows - 1375, columns % 1875 - 937) < 564) & (rng.random((2750, 3750)) < 0.98)
    cells = np.sort(rng.choice(np.flatnonzero(mask), 1_000_000, replace=False))
    points = (np.column_stack(np.divmod(cells, 3750)[::-1]) + rng.uniform(0, 0.99, (len(cells), 2))) * CELL_SIZE
    is_gland = np.sin(points / 80).prod(1) > 0
    class_ids = np.where(is_gland & (rng.random(len(cells)) < 0.95), 2, rng.choice([1, 3, 4, 5, 6], len(cells)))
    result_directory = write_result(directory / "1" / "slide", points, class_ids, mask)
    angles = np.linspace(0, 2 * np.pi, 2000, endpoint=False)
    outline = 7000 * (1 + 0.2 * np.sin(17 * angles))[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    annotations = [(f"region_{index}", shapely.Polygon(outline + rng.choice(points))) for index in range(20)]
    regions_path = write_regions(directory / "regions.geojson", annotations)
    for index in range(10):
        shutil.copytree(result_directory, directory / "10" / f"slide_{index}", copy_function=os.link)

    def measure_directory(name: str, *options: str) -> object:
        return measure_command(*NUCENSUS, "measure", directory / name, "--regions", regions_path, *options)

    measure_directory("1")  # Fills Numba's cache.
    table = [
        ["1", "", measure_directory("1")],
        ["10", "", measure_directory("10")],
        ["1", "`--margin-um 500 --fragments`", measure_directory("1", "--margin-um", "500", "--fragments")],
    ]
    print(format_table(["slides", "options", "time, peak memory"], table))


def build_detections(
    rgb: np.ndarray, instances: np.ndarray, class_ids: np.ndarray, **lookups: object
) -> TileDetections:
    """Measure the ids 1..n of ``instances`` as the pipeline would."""
    segmentation = InstanceSegmentation(instances, np.eye(len(CLASSES), dtype=np.float32)[class_ids - 1])
    frame = TileFrame(0, 0, 0, (slice(0, rgb.shape[0]), slice(0, rgb.shape[1])), (1, 1), MPP)
    probability = np.ones(instances.shape, np.float32)
    return build_tile_detections(segmentation, rgb.transpose(2, 0, 1), probability, frame, **lookups)


def benchmark_writing(directory: Path, image_paths: Sequence[Path]) -> None:
    """Compare the CPU time of features, outlines and all three files with that of predicting with ``fast``."""
    model = nucensus.load("fast", device="cpu")
    images = [np.asarray(Image.open(path).convert("RGB")) for path in image_paths]
    padding = (0, TILE_SIZE), (0, TILE_SIZE), (0, 0)
    images = [np.pad(image, padding, "symmetric")[:TILE_SIZE, :TILE_SIZE].copy() for image in images[::2]]
    patch_count = len(images) * (TILE_SIZE // PATCH_SIZE) ** 2
    model.predict(images[0], MPP, run_qc=False)
    start = time.process_time()
    predictions = [model.predict(image, MPP, run_qc=False) for image in images]
    prediction_ms = (time.process_time() - start) * 1e3 / patch_count
    class_ids = [nuclei.to_dataframe()["class"].cat.codes.to_numpy() + 1 for nuclei in predictions]
    inputs = [(image, nuclei.instances, ids) for image, nuclei, ids in zip(images, predictions, class_ids, strict=True)]
    for round_count in 1, 10:  # The first pass loads the kernels.
        start = time.process_time()
        tiles = [build_detections(*arguments) for arguments in inputs * round_count]
        feature_ms = (time.process_time() - start) * 1e3 / patch_count / round_count
        start = time.process_time()
        with closing(NucleiWriter(directory, CLASSES, {})) as writer:
            for tile in tiles:
                writer.add_tile(tile)
            writer.finish()
        writing_ms = (time.process_time() - start) * 1e3 / patch_count / round_count
    header = ["nuclei per patch", "features and outlines", "the three files", "prediction with `fast`", "ratio"]
    times = [f"{milliseconds:.2f} ms" for milliseconds in (feature_ms, writing_ms, prediction_ms)]
    ratio = f"{(feature_ms + writing_ms) / prediction_ms:.1%}"
    print(format_table(header, [[round(sum(map(len, class_ids)) / patch_count), *times, ratio]]))


def keep_largest_components(instances: np.ndarray) -> np.ndarray:
    """Keep one component of each id. A few of Lizard's ids also mark distant pixels, which would inflate the axes."""
    components = label(instances.astype(np.int64))
    _, first_pixels, areas = np.unique(components, return_index=True, return_counts=True)
    largest_components = pd.Series(areas).groupby(instances.ravel()[first_pixels]).idxmax()
    return instances * np.isin(components, largest_components)


def write_true_result(predicted_directory: Path, true_directory: Path, image_path: Path, label_path: Path) -> None:
    """Write the labels as a result with the tissue mask of the prediction."""
    reader = open_result(predicted_directory)
    tissue = reader.read_tissue_mask()
    instances, class_map = read_mat(label_path)
    instances = keep_largest_components(instances)
    ids, first_pixels, indices = np.unique(instances, return_index=True, return_inverse=True)
    assert ids[0] == 0 and class_map is not None
    detections = build_detections(
        np.asarray(Image.open(image_path).convert("RGB")),
        indices.reshape(instances.shape).astype(np.int32),
        class_map.ravel()[first_pixels[1:]].astype(int),
        contains_points=tissue.contains_points,
        get_fragment_ids=tissue.get_fragment_ids,
    )
    true_directory.mkdir(parents=True)
    shutil.copy(predicted_directory / "tissue.png", true_directory)
    with closing(NucleiWriter(true_directory, CLASSES, {})) as writer:
        writer.add_tile(detections)
        writer.finish()
    counts = dict(zip(CLASSES, writer.counts.tolist(), strict=True))
    (true_directory / "result.json").write_text(format_record(reader.record.model_copy(update={"counts": counts})))


def format_agreement(y_true: pd.Series, y_pred: pd.Series, *, is_angle: bool) -> str:
    """Return Pearson's r and the ratio of the means or, for axes, the median absolute difference."""
    is_known = y_true.notna() & y_pred.notna()
    y_true, y_pred = y_true[is_known], y_pred[is_known]
    if len(y_true) < MIN_IMAGE_COUNT or y_true.nunique() < 2 or y_pred.nunique() < 2:
        return ""
    if is_angle:
        return f"{((y_pred - y_true + 90) % 180 - 90).abs().median():.0f}°"
    return f"{y_true.corr(y_pred):.2f} ({y_pred.mean() / y_true.mean():.2f})"


def benchmark_agreement(directory: Path, data: Path, image_paths: Sequence[Path], weights: str) -> None:
    failures = nucensus.predict_files(image_paths, directory / "predicted", weights=weights, mpp=MPP, run_qc=False)
    assert not failures, failures
    for path in image_paths:
        label_path = next(data.rglob(f"{path.stem}.mat"))
        write_true_result(directory / "predicted" / path.stem, directory / "true" / path.stem, path, label_path)
    tables = []
    for name in "true", "predicted":
        table = nucensus.measure_results(directory / name).inputs.set_index(["class", "name"])
        epithelial_counts = table.loc["epithelial", "nucleus_count"].reindex(table.index, level="name")
        table["near_epithelium_count / nucleus_count"] = table["near_epithelium_count"] / table["nucleus_count"]
        table["intraepithelial_count / epithelial nuclei"] = table["intraepithelial_count"] / epithelial_counts
        tables.append(table)
    is_frequent = np.minimum(*(table["nucleus_count"] for table in tables)) >= MIN_NUCLEUS_COUNT
    count_columns = ["nucleus_count", "per_mm2", "per_100_epithelial", "hotspot_count", "near_epithelium_count"]
    count_columns += ["intraepithelial_count", "intraepithelial_count / epithelial nuclei"]
    features = (*SHAPE_FEATURES, "haematoxylin", "orientation_deg")
    feature_columns = [f"{name}_{statistic}" for name in features for statistic in ("mean", "std")]
    neighbor_columns = [f"neighbor_fraction_{name}_50um" for name in CLASSES]
    rows = []
    for column in [*count_columns, "near_epithelium_count / nucleus_count", *feature_columns, *neighbor_columns]:
        y_true, y_pred = (table[column].where(is_frequent | (column in count_columns)) for table in tables)
        is_angle = column == "orientation_deg_mean"
        rows.append(
            [f"`{column}`", *(format_agreement(y_true[name], y_pred[name], is_angle=is_angle) for name in CLASSES)]
        )
    rows.append([f"images with {MIN_NUCLEUS_COUNT} nuclei", *(is_frequent[name].sum() for name in CLASSES)])
    print(f"{weights}, {len(image_paths)} images\n\n" + format_table(["measurement", *CLASSES], rows))


def draw_intraepithelial_overlays(results_directory: Path, output_directory: Path) -> None:
    """Save a plot of each result with a circle around each intraepithelial nucleus of another class."""
    import matplotlib.pyplot as plt

    output_directory.mkdir(parents=True, exist_ok=True)
    for name, nuclei in nucensus.read_results(results_directory).items():
        table = nuclei.to_dataframe()
        x, y, is_epithelial = table["x"].to_numpy(), table["y"].to_numpy(), (table["class"] == "epithelial").to_numpy()
        is_inside = compute_intraepithelial_mask(x * MPP, y * MPP, table["fragment_id"].to_numpy(), is_epithelial)
        axes = nuclei.plot()
        is_marked = is_inside & ~is_epithelial
        axes.scatter(x[is_marked], y[is_marked], s=220, facecolors="none", edgecolors="black", linewidths=2)
        plt.savefig(output_directory / f"{name}.png")
        plt.close()


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--section", action="append", choices=["scale", "writing", "agreement"])
    parser.add_argument("--weights", default="accurate", help="the model of the agreement table")
    parser.add_argument("--overlays", type=Path, help="a directory for plots of the intraepithelial nuclei")
    arguments = parser.parse_args()
    sections = arguments.section or ["scale", "writing", "agreement"]
    with (arguments.data / "split.csv").open(newline="") as file:
        names = {row["name"] for row in csv.DictReader(file) if row["part"] == "valid"}
    image_paths = sorted(p for p in arguments.data.rglob("*") if p.stem in names and p.suffix in (".png", ".webp"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if "scale" in sections:
            benchmark_scale(directory)
        if "writing" in sections:
            benchmark_writing(directory, image_paths)
        if "agreement" in sections:
            benchmark_agreement(directory, arguments.data, image_paths, arguments.weights)
            if arguments.overlays:
                draw_intraepithelial_overlays(directory / "predicted", arguments.overlays)


if __name__ == "__main__":
    main()
