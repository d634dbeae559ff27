"""The steps before and after segmentation that decide whether its counts can be trusted."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from nucensus.errors import InputError
from nucensus.formats.annotations import clip_region
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ArraySource, ImageSource
from nucensus.imaging.tissue_mask import TissueMask
from nucensus.inference import quality_control, tissue_detection
from nucensus.inference.artifact_detection import detect_artifacts
from nucensus.inference.quality_control import MAX_CROP_COUNT, MIN_CHECKED_SIZE, Sample

if TYPE_CHECKING:
    from shapely import Geometry

MIN_SLIDE_TISSUE_MM2 = 0.5
MIN_IMAGE_TISSUE_MM2 = 0.002
MIN_MEAN_CONFIDENCE = 0.55
MAX_BLUR_FRACTION = 0.25
"""A warning is issued if blur excludes more than this fraction of the tissue."""

type QcStatus = Literal["passed", "skipped", "not_checked"]


class Inspection(NamedTuple):
    """The tissue mask of an input, the RGB thumbnail on the same grid, and the outcome of quality control."""

    tissue: TissueMask
    thumbnail: np.ndarray
    qc_status: QcStatus


def inspect_source(
    source: ImageSource, mpp: float, *, region: "Geometry | None" = None, run_qc: bool = True
) -> Inspection:
    """Find the usable tissue of ``source`` at the pixel size ``mpp``, and raise ``InputError`` if it fails QC.

    Artifact detection is valid only for H&E at the right scale. It is therefore omitted for an input that fails
    with ``run_qc=False``, and for one that is too small to check.
    """
    if region is not None:
        region = clip_region(region, source.shape, source.origin)
    reader = _create_thumbnail_reader(source, mpp)
    thumbnail = tissue_detection.read_thumbnail(reader)
    absorbance = tissue_detection.compute_absorbance(thumbnail)
    is_checked = min(source.shape) >= MIN_CHECKED_SIZE
    artifacts = None
    if is_checked:
        is_stained = absorbance > 0
        white_point = tissue_detection.estimate_white_point(thumbnail, is_stained)
        artifacts = detect_artifacts(source, mpp, is_stained, reader.scale, white_point)
        unmarked_absorbance = absorbance * ~(artifacts.pen | artifacts.bubble)

        def read_sample(assumed_mpp: float) -> Sample:
            sample = quality_control.sample_crops(source, assumed_mpp, unmarked_absorbance, reader.scale)
            if sample.effective_count >= 1:
                return sample
            # Other stains can be taken for pen, and a faint stain for glass.
            texture = quality_control.compute_texture(thumbnail)
            return quality_control.sample_crops(source, assumed_mpp, texture, reader.scale)

        if rejection := quality_control.assess_input(read_sample, mpp):
            if run_qc:
                raise InputError(rejection.format_message(mpp))
            artifacts = None
    codes = tissue_detection.classify_cells(absorbance, reader.mpp, artifacts)
    tissue = TissueMask(codes, reader.scale, source.shape, mpp, region)
    return Inspection(tissue, thumbnail, "skipped" if not run_qc else "passed" if is_checked else "not_checked")


def inspect_stack(patches: Sequence[np.ndarray] | np.ndarray, mpp: float, *, run_qc: bool = True) -> QcStatus:
    """Raise ``InputError`` if a sample of the uint8 RGB ``patches``, at the pixel size ``mpp``, fails QC."""
    if not run_qc:
        return "skipped"
    if not len(patches) or min(patches[0].shape[:2]) < MIN_CHECKED_SIZE:
        return "not_checked"
    indices = np.linspace(0, len(patches) - 1, min(len(patches), MAX_CROP_COUNT)).round().astype(int)
    readers = [_create_thumbnail_reader(ArraySource(patches[index]), mpp) for index in indices]
    textures = [quality_control.compute_texture(tissue_detection.read_thumbnail(reader)) for reader in readers]
    crop_count = 2 * MAX_CROP_COUNT // len(indices)

    def read_sample(assumed_mpp: float) -> Sample:
        samples = [
            quality_control.sample_crops(reader.source, assumed_mpp, texture, reader.scale, crop_count)
            for reader, texture in zip(readers, textures, strict=True)
        ]
        crops = [crop for sample in samples for crop in sample.crops]
        return Sample(crops, sum(sample.effective_count for sample in samples))

    if rejection := quality_control.assess_input(read_sample, mpp):
        raise InputError(rejection.format_message(mpp))
    return "passed"


def _create_thumbnail_reader(source: ImageSource, mpp: float) -> ResampledReader:
    cell_um = max(tissue_detection.CELL_UM, max(source.shape) * mpp / tissue_detection.MAX_CELLS_PER_SIDE)
    return ResampledReader(source, mpp, cell_um)


def collect_warnings(
    nucleus_count: int,
    mean_confidence: float | None,
    mpp: float,
    tissue: TissueMask | None = None,
    *,
    is_slide: bool = False,
) -> list[str]:
    """Return the warnings for a finished result. Each starts with a short flag, followed by ``": "``.

    ``tissue`` is None for a stack of patches.
    """
    warnings = []
    if not nucleus_count:
        location = f" in {tissue.area_mm2:.3g} mm² of usable tissue" if tissue else ""
        warnings.append(f"no nuclei: none found{location} at {mpp:g} µm/px")
    if mean_confidence is not None and mean_confidence < MIN_MEAN_CONFIDENCE:
        warnings.append(f"low confidence: the mean is {mean_confidence:.2f}, under {MIN_MEAN_CONFIDENCE}")
    if tissue:
        min_area_mm2 = MIN_SLIDE_TISSUE_MM2 if is_slide else MIN_IMAGE_TISSUE_MM2
        if tissue.area_mm2 < min_area_mm2:
            warnings.append(f"little tissue: {tissue.area_mm2:.3g} mm² is usable, under {min_area_mm2} mm²")
        blur_mm2 = tissue.excluded_mm2["blur"]
        if blur_mm2 > MAX_BLUR_FRACTION * (blur_mm2 + tissue.area_mm2):
            fraction = blur_mm2 / (blur_mm2 + tissue.area_mm2)
            warnings.append(f"out of focus: {fraction:.0%} of the tissue is too blurred to classify, and is excluded")
    return warnings
