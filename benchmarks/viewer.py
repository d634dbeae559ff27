"""Time the viewer in Chromium on a synthetic slide with a million nuclei, and measure the server's memory.

    python benchmarks/viewer.py WORK_DIRECTORY [--nuclei 1000000]

The slide and its result are generated once in WORK_DIRECTORY, which needs about 3 GB. The slide repeats the sample
patch as a 20x JPEG pyramid, and the result repeats the nuclei that the `fast` model finds in that patch.
"""

import argparse
import math
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import tifffile
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "test")]

from viewer_support import ViewerPage, launch_chromium, run_viewer_command  # noqa: E402

from nucensus.detections import SHAPE_DECIMALS, TileDetections  # noqa: E402
from nucensus.formats.manifest import compute_digest  # noqa: E402
from nucensus.results.nuclei_reader import iterate_outlines, read_nuclei_table  # noqa: E402
from nucensus.results.nuclei_writer import NucleiWriter  # noqa: E402
from nucensus.results.records import format_record, read_result_record  # noqa: E402

PATCH_RESULT = ROOT / "test/fixtures/v1/results/image"
PATCH_SIZE = 256
PATCHES_PER_TILE_SIDE = 3
THUMBNAIL_SCALE = 16
PAN_COUNT = 10

# Resolves with the milliseconds from `start` until every tile of the selected layers is loaded and a frame is painted.
WAIT_SCRIPT = """async ({fragment, selector}) => {
    const start = fragment ? performance.now() : 0;
    if (fragment) await new Promise(resolve => {
        addEventListener("hashchange", resolve, {once: true});
        location.hash = fragment;
    });
    const waitForFrame = () => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
    const isReady = () => {
        const tiles = [...document.querySelectorAll(selector)];
        const hasDensity = fragment || document.getElementById("density-max").textContent;
        return hasDensity && tiles.length && tiles.every(tile => tile.classList.contains("leaflet-tile-loaded"));
    };
    while (!isReady()) await new Promise(resolve => setTimeout(resolve, 10));
    await waitForFrame();
    return performance.now() - start;
}"""


def write_repeated_slide(path: Path, patch: np.ndarray, size: int) -> None:
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in 1, 4, 16:
            reduced = np.asarray(Image.fromarray(patch).reduce(downsample))
            tile = imagecodecs.jpeg8_encode(np.tile(reduced, (downsample, downsample, 1)), 80)
            level_size = size // downsample
            tiff.write(
                iter([tile] * math.ceil(level_size / PATCH_SIZE) ** 2),
                shape=(level_size, level_size, 3),
                dtype="uint8",
                tile=(PATCH_SIZE, PATCH_SIZE),
                compression="jpeg",
                photometric="ycbcr",
                subfiletype=int(downsample > 1),
                resolution=(2e4 / downsample,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )


def write_repeated_result(work_directory: Path, nucleus_count: int) -> None:
    """Write ``slide.tif`` and ``results/slide``. Ids follow 768-pixel tiles, as those of a prediction do."""
    record = read_result_record(PATCH_RESULT)
    table = read_nuclei_table(PATCH_RESULT, record.class_names)
    [outlines] = iterate_outlines(PATCH_RESULT)
    tiles_per_side = math.ceil(math.sqrt(nucleus_count / len(table)) / PATCHES_PER_TILE_SIDE)
    size = tiles_per_side * PATCHES_PER_TILE_SIDE * PATCH_SIZE
    patch = np.asarray(Image.open(ROOT / "sample/patch.png").convert("RGB"))
    slide_path, directory = work_directory / "slide.tif", work_directory / "results/slide"
    directory.mkdir(parents=True, exist_ok=True)
    write_repeated_slide(slide_path, patch, size)

    class_count, rng = len(record.class_names), np.random.default_rng(0)
    features = table[["confidence", "x", "y", "area_um2", "eccentricity", "haematoxylin"]].to_numpy()
    with closing(NucleiWriter(directory, record.class_names, {})) as writer:
        for tile_row, tile_column, row, column in np.ndindex(*[tiles_per_side] * 2, *[PATCHES_PER_TILE_SIDE] * 2):
            origin = (np.array([tile_column, tile_row]) * PATCHES_PER_TILE_SIDE + (column, row)) * PATCH_SIZE
            detections = TileDetections(
                row=tile_row,
                classes=table["class"].cat.codes.to_numpy(np.int64) + 1,
                features=(features + np.array([0, *origin, 0, 0, 0])).round(3),
                corners=(outlines.corners + origin).astype(np.int32),
                offsets=outlines.offsets,
                shapes=rng.uniform(0, 9, (len(table), len(SHAPE_DECIMALS))).round(1),
                probabilities=rng.dirichlet(np.ones(class_count), len(table)).round(3),
                fragment_ids=np.ones(len(table), np.int32),
            )
            writer.add_tile(detections)
        writer.finish()
    repeats = size // PATCH_SIZE
    thumbnail = np.tile(np.asarray(Image.fromarray(patch).reduce(THUMBNAIL_SCALE)), (repeats, repeats, 1))
    Image.fromarray(thumbnail).save(directory / "thumbnail.jpg")
    Image.new("L", thumbnail.shape[:2], 255).save(directory / "tissue.png")
    changes = {
        "format_version": 2,
        "input": str(slide_path),
        "kind": "slide",
        "height": size,
        "width": size,
        "tissue_mm2": (size * record.mpp / 1000) ** 2,
        "counts": dict(zip(record.class_names, writer.counts.tolist(), strict=True)),
        "made_from": record.made_from.model_copy(update={"input": compute_digest([slide_path])}),
    }
    (directory / "result.json").write_text(format_record(record.model_copy(update=changes)))


def get_cpu_seconds() -> float:
    """Return the CPU time of the server and the browser, which are the descendants of this process."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def read_peak_megabytes(process_id: int) -> float:
    lines = Path(f"/proc/{process_id}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def print_row(label: str, durations: list[float], cpu_start: float) -> None:
    cpu_seconds = (get_cpu_seconds() - cpu_start) / len(durations)
    print(f"| {label} | {statistics.median(durations):.2f} | {max(durations):.2f} | {cpu_seconds:.2f} |", flush=True)


def time_first_view(viewer: ViewerPage, label: str) -> None:
    cpu_start = get_cpu_seconds()
    viewer.page.goto(f"{viewer.url}view?input=slide", wait_until="domcontentloaded")
    print_row(label, [viewer.page.evaluate(WAIT_SCRIPT, {"selector": "img.leaflet-tile"}) / 1000], cpu_start)


def time_pans(viewer: ViewerPage, size: int, scale: float, rng: np.random.Generator) -> None:
    """Each pan jumps to a new random position, so that no tile is reused. The image tiles are included."""

    def pan_randomly() -> float:
        x, y = rng.uniform(0.1, 0.9, 2) * size
        arguments = {"fragment": f"x={x:.0f}&y={y:.0f}&scale={scale}", "selector": ".leaflet-tile"}
        return viewer.page.evaluate(WAIT_SCRIPT, arguments) / 1000

    pan_randomly()  # This one also zooms.
    cpu_start = get_cpu_seconds()
    print_row(f"pan to a new field at {20 * scale:g}x", [pan_randomly() for _ in range(PAN_COUNT)], cpu_start)


def time_corrections(viewer: ViewerPage) -> None:
    viewer.press_keys("n", "c")
    durations, cpu_start = [], get_cpu_seconds()
    for _ in range(PAN_COUNT):
        start = time.perf_counter()
        viewer.press_keys("c")
        durations.append(time.perf_counter() - start)
    print_row("save a correction and show the next nucleus", durations, cpu_start)


def run_benchmark(work_directory: Path, home_directory: Path) -> None:
    results_directory = work_directory / "results"
    record = read_result_record(results_directory / "slide")
    (results_directory / "slide/corrections.json").unlink(missing_ok=True)
    print(f"{record.nucleus_count:,} nuclei on {record.width:,} x {record.height:,} px; {psutil.cpu_count()} cores\n")
    print("| step | median (s) | maximum (s) | mean CPU time of server and browser (s) |\n| --- | --- | --- | --- |")
    peaks = {}
    with launch_chromium() as browser:
        browser.new_page().goto("about:blank")
        start, cpu_start = time.perf_counter(), get_cpu_seconds()
        with run_viewer_command(results_directory, home_directory) as (url, server):
            print_row("start the server", [time.perf_counter() - start], cpu_start)
            with ViewerPage(browser, url, 1440, 900) as viewer:
                time_first_view(viewer, "first view, with the density map")
                rng = np.random.default_rng(0)
                for scale in 2, 1, 0.5:
                    time_pans(viewer, record.width or 0, scale, rng)
                time_corrections(viewer)
                peaks["viewing and correcting"] = read_peak_megabytes(server.pid)

        # Version 1 has no nuclei.parquet, so the viewer indexes its CSV and GeoJSON.
        legacy_directory = home_directory / "results/slide"
        shutil.copytree(
            results_directory / "slide",
            legacy_directory,
            ignore=shutil.ignore_patterns("*.parquet", "*corrections*"),
            copy_function=lambda source, target: Path(target).symlink_to(source),
        )
        for label in (
            "without nuclei.parquet: indexing and first view",
            "without nuclei.parquet: first view once indexed",
        ):
            with (
                run_viewer_command(legacy_directory.parent, home_directory) as (url, server),
                ViewerPage(browser, url, 1440, 900) as viewer,
            ):
                time_first_view(viewer, label)
                peaks.setdefault("indexing", read_peak_megabytes(server.pid))
    print("\nPeak memory of the server: " + ", ".join(f"{peak:.0f} MB {label}" for label, peak in peaks.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--nuclei", type=int, default=1_000_000)
    arguments = parser.parse_args()
    work_directory = arguments.work_directory.resolve()
    if not (work_directory / "results/slide/result.json").exists():
        write_repeated_result(work_directory, arguments.nuclei)
    with tempfile.TemporaryDirectory(dir=work_directory) as home_directory:
        run_benchmark(work_directory, Path(home_directory))


if __name__ == "__main__":
    main()
