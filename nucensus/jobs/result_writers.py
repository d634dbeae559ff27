"""The output files and the record fields of one image, slide or stack."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from nucensus.detections import TileDetections
from nucensus.formats import challenge_files
from nucensus.formats.challenge_files import SEGMENTATION_DIRECTORY, EncodedPatchPrediction
from nucensus.formats.image_writer import write_image
from nucensus.inference.pipeline import ImagePipeline, StackPipeline
from nucensus.jobs.progress import track_progress
from nucensus.postprocessing.segmentation import InstanceSegmentation
from nucensus.results.nuclei_writer import NUCLEI_FILE_NAMES, NucleiWriter

type TileSource = Callable[[int], Iterable[TileDetections]]
"""Returns the detections of every tile from the given tile row onward."""

_IMAGE_FILE_NAMES = ("instances.tif", "classes.tif", "overlay.png")
_CLASS_LIST_FILE_NAME = "classes.txt"


class StackWriter:
    """Segments a stack into the challenge's files."""

    def __init__(self, pipeline: StackPipeline, label: str, *, write_npy: bool = False) -> None:
        self.pipeline = pipeline
        self.label = label
        self.write_npy = write_npy
        self.class_mapping = challenge_files.map_to_challenge_classes(pipeline.predictor.spec.classes)
        self.class_names = self.class_mapping.class_names
        prediction_files = challenge_files.list_prediction_files(self.class_names, write_npy=write_npy)
        self.file_names = [*prediction_files, _CLASS_LIST_FILE_NAME]

    def _encode_patch(self, segmentation: InstanceSegmentation) -> EncodedPatchPrediction:
        return self.class_mapping.encode_patch(segmentation.build_label_map(), segmentation.count_central_nuclei())

    def _segment_patches(self) -> Iterator[EncodedPatchPrediction]:
        with track_progress(self.label, "patches") as report_progress:
            for completed_count, patch in enumerate(self.pipeline.run(self._encode_patch), 1):
                report_progress(completed_count, len(self.pipeline))
                yield patch

    def write_challenge_files(
        self, directory: Path, segmentation_directory: str = SEGMENTATION_DIRECTORY
    ) -> np.ndarray:
        """Write only the files that the platform expects, and return the central counts of each patch."""
        return challenge_files.write_predictions(
            directory,
            self._segment_patches(),
            len(self.pipeline),
            self.class_names,
            segmentation_directory=segmentation_directory,
            write_npy=self.write_npy,
        )

    def write_files(self, directory: Path, *_: object) -> dict[str, Any]:
        """Write ``file_names`` to ``directory``, and return the fields of the record."""
        totals = self.write_challenge_files(directory).sum(0).tolist()
        class_list = "".join(f"{name}\n" for name in self.class_names)
        (directory / _CLASS_LIST_FILE_NAME).write_text(class_list, encoding="utf-8", newline="")
        return {
            "kind": "stack",
            "patches": len(self.pipeline),
            "mpp": self.pipeline.mpp,
            "mpp_source": self.pipeline.mpp_source,
            "counts": dict(zip(self.class_names, totals, strict=True)),
            "mean_confidence": self.pipeline.mean_confidence,
            "qc": self.pipeline.qc_status,
            "warnings": self.pipeline.collect_warnings(sum(totals)),
        }


class ImageWriter:
    """Segments an image or a slide. ``tile_source`` supplies tiles that other processes have segmented."""

    def __init__(
        self,
        pipeline: ImagePipeline,
        class_names: tuple[str, ...],
        label: str,
        region_geojson: bytes | None,
        tile_source: TileSource | None = None,
    ) -> None:
        self.pipeline = pipeline
        self.class_names = class_names
        self.label = label
        self.region_geojson = region_geojson
        self.tile_source = tile_source
        image_names = ["thumbnail.jpg"] if pipeline.source.is_slide else _IMAGE_FILE_NAMES
        region_names = ["region.geojson"] if region_geojson else []
        self.file_names = [*NUCLEI_FILE_NAMES, "tissue.png", "tissue.geojson", *image_names, *region_names]

    def write_files(
        self, directory: Path, resume_state: dict[str, Any], save_progress: Callable[[dict[str, Any]], None]
    ) -> dict[str, Any]:
        """Write ``file_names`` to ``directory``, and return the fields of the record. Only a slide is resumable."""
        from nucensus.formats.tissue_files import encode_tissue_geojson
        from nucensus.imaging.palette import draw_overlay

        pipeline, segmenter, source = self.pipeline, self.pipeline.segmenter, self.pipeline.source
        writer = NucleiWriter(directory, self.class_names, resume_state, save_progress if source.is_slide else None)
        with closing(writer), track_progress(self.label, "tiles") as report_progress:
            tiles = self.tile_source(writer.first_row) if self.tile_source else None
            output = pipeline.run(writer, report_progress=report_progress, tiles=tiles)
            tissue = segmenter.tissue
            write_image(directory / "tissue.png", tissue.codes)
            (directory / "tissue.geojson").write_bytes(encode_tissue_geojson(tissue))
            if self.region_geojson:
                (directory / "region.geojson").write_bytes(self.region_geojson)
            if output.instances is None or output.classes is None:
                write_image(directory / "thumbnail.jpg", segmenter.thumbnail)
            else:
                image = source.read(0, 0, 0, *source.shape)
                overlay = draw_overlay(image, output.instances, output.classes, self.class_names)
                for name, pixels in zip(_IMAGE_FILE_NAMES, (output.instances, output.classes, overlay), strict=True):
                    write_image(directory / name, pixels)
            writer.finish()
        return {
            "kind": "slide" if source.is_slide else "image",
            "height": source.shape[0],
            "width": source.shape[1],
            "origin_xy": source.origin[::-1],
            "orientation": source.orientation,
            "mpp": segmenter.mpp,
            "mpp_xy": segmenter.pixel_size[::-1],
            "mpp_source": segmenter.mpp_source,
            "notes": dict(source.notes),
            "thumbnail_scale": tissue.scale,
            "tissue_mm2": round(tissue.area_mm2, 6),
            "region_mm2": None if tissue.region_mm2 is None else round(tissue.region_mm2, 6),
            "excluded_mm2": {cause: round(area, 6) for cause, area in tissue.excluded_mm2.items()},
            "counts": dict(zip(self.class_names, writer.counts.tolist(), strict=True)),
            "mean_confidence": None if writer.mean_confidence is None else round(writer.mean_confidence, 3),
            "qc": segmenter.qc_status,
            "warnings": output.warnings,
        }
