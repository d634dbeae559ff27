"""The one pipeline behind the API, the commands and cluster workers: source, tiles, maps, nuclei, sink."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch

from nucensus import conic
from nucensus.detections import TileDetections
from nucensus.errors import InputError
from nucensus.imaging.resampling import ResampledPatches
from nucensus.imaging.sources import ImageSource
from nucensus.inference import inspection
from nucensus.inference.segmenter import MppSource, TiledSegmenter, validate_mpp
from nucensus.inference.stitching import InstanceMapStitcher
from nucensus.postprocessing.segmentation import InstanceSegmentation, segment_maps
from nucensus.runtime.predictor import MapPredictor, Tiles
from nucensus.runtime.threads import map_in_threads

if TYPE_CHECKING:
    from shapely import Geometry

type ProgressCallback = Callable[[int, int], object]
"""Receives the number of completed tiles and the total number of tiles. Only tiles with tissue count."""


@dataclass(frozen=True)
class PipelineOptions:
    """The settings for one input.

    ``mpp`` overrides the source's pixel size, and ``default_mpp`` applies only if the source states none.
    ``region``, in the input's pixels, restricts the analysis. ``run_qc`` enables the checks that reject an input.
    """

    mpp: float | None = None
    tile_size: int | None = None
    region: "Geometry | None" = None
    default_mpp: float | None = None
    run_qc: bool = True


class DetectionSink(Protocol):
    """Receives each tile's detections in row-major order. A resumed sink has the rows before ``first_row``."""

    first_row: int

    @property
    def nucleus_count(self) -> int: ...

    @property
    def mean_confidence(self) -> float | None: ...

    def add_tile(self, detections: TileDetections) -> None: ...


class PipelineOutput(NamedTuple):
    """``instances`` and ``classes`` are label maps at the input's size, or None for a slide."""

    instances: np.ndarray | None
    classes: np.ndarray | None
    warnings: list[str]


class ImagePipeline:
    """Segments one image or slide. The constructor validates the input, so a rejected one reaches no sink."""

    def __init__(self, predictor: MapPredictor, source: ImageSource, options: PipelineOptions) -> None:
        self.source = source
        self.segmenter = TiledSegmenter(
            predictor,
            source,
            mpp=options.mpp,
            default_mpp=options.default_mpp,
            tile_size=options.tile_size,
            region=options.region,
            run_qc=options.run_qc,
        )

    def count_tiles_per_row(self) -> list[int]:
        """Return, for each row of tiles, the number of tiles that contain tissue."""
        return self.segmenter.compute_tile_mask().sum(1).tolist()

    def segment_rows(self, first_row: int, stop_row: int | None = None) -> Iterator[TileDetections]:
        """Yield the detections of each tile in a range of rows. They equal those of a run over all rows."""
        return self.segmenter.segment_tiles(first_row, stop_row)

    def run(
        self,
        sink: DetectionSink,
        *,
        report_progress: ProgressCallback | None = None,
        tiles: Iterable[TileDetections] | None = None,
    ) -> PipelineOutput:
        """Pass the detections of every tile from row ``sink.first_row`` on to ``sink``.

        ``tiles`` replaces ``segment_rows(sink.first_row)``, for rows that other processes have segmented.
        """
        segmenter = self.segmenter
        stitcher = None if segmenter.is_slide else InstanceMapStitcher(segmenter.image)
        tile_mask = segmenter.compute_tile_mask()
        completed_count, total_count = int(tile_mask[: sink.first_row].sum()), int(tile_mask.sum())
        if report_progress:
            report_progress(completed_count, total_count)
        if tiles is None:
            tiles = self.segment_rows(sink.first_row)
        for has_tissue, detections in zip(tile_mask[sink.first_row :].ravel(), tiles, strict=True):
            if stitcher:
                stitcher.add_tile(detections)
            sink.add_tile(detections._replace(instances=None))
            if has_tissue and report_progress:
                completed_count += 1
                report_progress(completed_count, total_count)
        instances, classes = stitcher.build_maps() if stitcher else (None, None)
        warnings = inspection.collect_warnings(
            sink.nucleus_count, sink.mean_confidence, segmenter.mpp, segmenter.tissue, is_slide=segmenter.is_slide
        )
        return PipelineOutput(instances, classes, warnings)


class StackPipeline:
    """Segments a stack of patches. The constructor validates the input, so nothing is written for a rejected one."""

    def __init__(self, predictor: MapPredictor, patches: Tiles, options: PipelineOptions) -> None:
        if options.region is not None:
            raise InputError("a stack consists of whole patches, so --region cannot apply to it")
        given_mpp = validate_mpp(options.mpp) or validate_mpp(options.default_mpp, "--default-mpp")
        self.predictor, self.patches = predictor, patches
        self.mpp = given_mpp or conic.MPP
        self.mpp_source: MppSource = "given" if given_mpp else "assumed"
        self.qc_status = inspection.inspect_stack(patches, self.mpp, run_qc=options.run_qc)
        self._confidence_sum, self._detection_count = 0.0, 0

    def __len__(self) -> int:
        return len(self.patches)

    @property
    def mean_confidence(self) -> float | None:
        """The mean confidence of the nuclei that ``run`` has yielded, to three decimals, or None if there are none."""
        return round(self._confidence_sum / self._detection_count, 3) if self._detection_count else None

    def run[Output](self, encode: Callable[[InstanceSegmentation], Output]) -> Iterator[Output]:
        """Yield ``encode(segmentation)`` for each patch, in the patch's pixels. ``encode`` runs in worker threads."""
        patches = ResampledPatches(self.patches, self.mpp, self.predictor.spec.mpp)
        source_indices = patches.reader.from_input(0), patches.reader.from_input(1)

        def encode_patch(segmentation: InstanceSegmentation, probability: np.ndarray) -> tuple[Output, np.ndarray]:
            confidences = segmentation.compute_confidences(probability)
            if patches.reader.scale != 1:
                segmentation = segmentation.resample(*source_indices)
            return encode(segmentation), confidences

        for output, confidences in _map_patches(self.predictor, patches, encode_patch):
            self._confidence_sum += float(confidences.sum())
            self._detection_count += len(confidences)
            yield output

    def collect_warnings(self, nucleus_count: int) -> list[str]:
        """Return the warnings for the completed stack, whose patches together have ``nucleus_count`` nuclei."""
        return inspection.collect_warnings(nucleus_count, self.mean_confidence, self.mpp)


def segment_patches[Output](
    predictor: MapPredictor, patches: Tiles, encode: Callable[[InstanceSegmentation], Output]
) -> Iterator[Output]:
    """Yield ``encode(segmentation)`` for each of ``patches``, which have the model's pixel size, without any checks."""
    return _map_patches(predictor, patches, lambda segmentation, _: encode(segmentation))


def _map_patches[Output](
    predictor: MapPredictor, patches: Tiles, encode: Callable[[InstanceSegmentation, np.ndarray], Output]
) -> Iterator[Output]:
    """Yield ``encode(segmentation, probability)`` for each patch. ``encode`` runs in worker threads."""
    patch_shape = patches[0].shape[:2]
    relative_area = max(1, math.prod(patch_shape) // conic.PATCH_SIZE**2)
    batch_size = max(1, predictor.batch_size // relative_area)
    if not predictor.on_gpu:
        batch_size = min(batch_size, math.ceil(len(patches) / torch.get_num_threads()))
    config = predictor.spec.postprocessing

    def segment_batch(start: int) -> Sequence[Output]:
        batch_maps = predictor.predict_watershed_inputs(patches[start : start + batch_size])
        return [encode(segment_maps(maps, config, patch_shape), maps.probability) for maps in batch_maps]

    starts = range(0, len(patches), batch_size)
    return chain.from_iterable(map_in_threads(segment_batch, starts, on_gpu=predictor.on_gpu))
