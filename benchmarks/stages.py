"""The pipeline on a loaded model, with the CPU time of each stage, for the benchmarks that run in one process."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

from common import PATCH_MM2

from nucensus.formats.slides import open_image_source
from nucensus.formats.stacks import read_patches
from nucensus.imaging.resampling import ResampledReader
from nucensus.inference import pipeline, segmenter
from nucensus.inference.pipeline import ImagePipeline, PipelineOptions, StackPipeline
from nucensus.jobs.result_writers import StackWriter
from nucensus.postprocessing.segmentation import WatershedInput
from nucensus.results.nuclei_writer import NucleiWriter
from nucensus.runtime.engine import Engine
from nucensus.runtime.predictor import MapPredictor, Tiles

STAGES = {
    "read": [(ResampledReader, "read")],
    "network": [(Engine, "predict_watershed_inputs")],
    "join": [(segmenter, "join_blocks")],
    "watershed": [(segmenter, "segment_maps"), (pipeline, "segment_maps")],
    "features": [(segmenter, "build_tile_detections")],
    "write": [(NucleiWriter, "add_tile")],
}


class Timing(NamedTuple):
    """One run over ``patch_count`` patches of tissue. ``stage_seconds`` is CPU time, summed over threads."""

    patch_count: float
    seconds: float
    cpu_seconds: float
    stage_seconds: dict[str, float]

    @property
    def patches_per_second(self) -> float:
        return self.patch_count / self.seconds

    def get_milliseconds_per_patch(self) -> dict[str, float]:
        """Return the CPU time of each stage, and of everything else as ``other``."""
        seconds = {stage: self.stage_seconds.get(stage, 0) for stage in STAGES}
        seconds["other"] = self.cpu_seconds - sum(seconds.values())
        return {stage: 1000 * value / self.patch_count for stage, value in seconds.items()}


class InstantPredictor(MapPredictor):
    """A network that takes no time: it returns the maps that ``engine`` gave for the first tiles of each shape.

    The pipeline treats it as a GPU, so its rate is the host's ceiling.
    """

    on_gpu = True
    batch_size = 32

    def __init__(self, engine: Engine) -> None:
        self.spec, self.default_tile_size, self._engine = engine.spec, engine.default_tile_size, engine
        self._maps_by_shape: dict[tuple[int, ...], Sequence[WatershedInput]] = {}

    def predict_maps(self, tiles: Tiles) -> Any:
        shape = tiles[0].shape
        if len(self._maps_by_shape.get(shape, ())) < len(tiles):
            self._maps_by_shape[shape] = self._engine.predict_watershed_inputs(tiles)
        return self._maps_by_shape[shape][: len(tiles)]


@contextmanager
def _record_stages() -> Iterator[dict[str, list[float]]]:
    durations: dict[str, list[float]] = defaultdict(list)

    def wrap_function(stage: str, function: Callable) -> Callable:
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = function(*args, **kwargs)
            durations[stage].append(time.thread_time() - start)
            return result

        return call_timed

    with ExitStack() as stack:
        for stage, targets in STAGES.items():
            for owner, name in targets:
                stack.enter_context(patch.object(owner, name, wrap_function(stage, getattr(owner, name))))
        yield durations


def _time_run(run: Callable[[Path], float]) -> Timing:
    with TemporaryDirectory() as output_directory, _record_stages() as durations:
        start, cpu_start = time.perf_counter(), time.process_time()
        patch_count = run(Path(output_directory))
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Timing(patch_count, seconds, cpu_seconds, {stage: sum(values) for stage, values in durations.items()})


def time_stack(predictor: MapPredictor, path: Path) -> Timing:
    """Time reading a stack, segmenting it and writing the challenge's files."""

    def run(output_directory: Path) -> float:
        stack_pipeline = StackPipeline(predictor, read_patches(path), PipelineOptions(run_qc=False))
        StackWriter(stack_pipeline, path.name).write_challenge_files(output_directory, "images")
        return len(stack_pipeline)

    return _time_run(run)


def time_slide(predictor: MapPredictor, path: Path, *, run_qc: bool = True) -> Timing:
    """Time opening a slide, detecting its tissue, segmenting it and writing the per-nucleus files."""

    def run(output_directory: Path) -> float:
        with open_image_source(path) as source:
            image_pipeline = ImagePipeline(predictor, source, PipelineOptions(run_qc=run_qc))
            with closing(NucleiWriter(output_directory, predictor.spec.classes, {}, lambda state: None)) as writer:
                image_pipeline.run(writer)
                writer.finish()
        return image_pipeline.segmenter.tissue.area_mm2 / PATCH_MM2

    return _time_run(run)
