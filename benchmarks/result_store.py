"""Time the skipping of finished images, and the addition of one image to a growing output directory.

python benchmarks/result_store.py [LARGEST_RESULT_COUNT]

One result is computed and then copied for each input, so the setup runs the network once. Times exclude start-up:
imports and a first prediction happen before them.
"""

import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nucensus
from nucensus.results.records import read_result_record
from nucensus.results.result_directory import ResultDirectory

SAMPLE_PATH = Path(__file__).parents[1] / "sample" / "patch.png"
REPEAT_COUNT = 3


def measure_seconds(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall time and the CPU time of one call."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    errors = function()
    assert not errors, errors
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def copy_results(template_directory: Path, input_directory: Path, output_directory: Path, indices: range) -> None:
    record = read_result_record(template_directory)
    for index in indices:
        input_path = shutil.copy(SAMPLE_PATH, input_directory / f"{index}.png")
        result_directory = shutil.copytree(template_directory, output_directory / str(index))
        ResultDirectory(result_directory).write_record(record.model_copy(update={"input": str(input_path)}))


def main() -> None:
    largest_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    logging.getLogger("nucensus").setLevel(logging.ERROR)
    predict = partial(nucensus.predict_files, weights="fast", device="cpu")
    print("| finished images | skip all, s (CPU s) | add one, s (CPU s) |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        input_directory, output_directory = root / "in", root / "out"
        input_directory.mkdir()
        predict(SAMPLE_PATH, root / "template")
        previous_count = 0
        for count in largest_count // 100, largest_count // 10, largest_count:
            copy_results(root / "template" / "patch", input_directory, output_directory, range(previous_count, count))
            previous_count = count
            skip_times = [measure_seconds(partial(predict, input_directory, output_directory)) for _ in range(2)]
            add_times = []
            for repeat in range(REPEAT_COUNT):
                new_path = shutil.copy(SAMPLE_PATH, root / f"new-{count}-{repeat}.png")
                add_times.append(measure_seconds(partial(predict, new_path, output_directory)))
            cells = [f"{wall:.2f} ({cpu:.2f})" for wall, cpu in (min(skip_times), min(add_times))]
            print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
