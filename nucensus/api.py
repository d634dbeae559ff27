"""The Python interface: load a model, and predict with it."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from nucensus import conic
from nucensus.detections import FEATURE_DECIMALS, TileDetections
from nucensus.errors import InputError
from nucensus.formats.checkpoints import load_checkpoint, resolve_weights_path
from nucensus.formats.stacks import PatchStack, read_patches
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ImageSource, create_array_source
from nucensus.inference.pipeline import ImagePipeline, PipelineOptions, StackPipeline
from nucensus.inference.segmenter import resolve_pixel_size
from nucensus.inference.stitching import stitch_network_maps
from nucensus.inference.tiling import validate_tile_size
from nucensus.postprocessing.segmentation import TileMaps
from nucensus.results.nuclei import Nuclei
from nucensus.runtime.engine import Engine
from nucensus.runtime.ensemble import Member, Weights, load_members

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from shapely import Geometry

log = logging.getLogger(__name__)

_CONFIDENCE_COLUMN = list(FEATURE_DECIMALS).index("confidence")


class Model:
    """A model or an ensemble, ready on its device. ``nucensus.load`` creates one.

    A model is thread-safe. Its pickle contains the weights, so it can be sent to other processes and machines.

    Attributes
    ----------
    class_names : tuple of str
        The names of class ids 1, 2 and so on.
    mpp : float
        The pixel size in µm to which every input is resampled.
    precision : str
        The precision in which the network runs.
    postprocessing : dict
        The post-processing settings in effect, as keywords for ``postprocess_maps``.

    Examples
    --------
    >>> model = load("fast")
    >>> model.class_names[:2], model.mpp
    (('neutrophil', 'epithelial'), 0.5)
    """

    def __init__(
        self, members: Sequence[Member], checkpoint_contents: Sequence[bytes], engine_options: Mapping[str, Any]
    ) -> None:
        # The engine's networks are specific to its device and cannot be pickled, so the checkpoint files are kept.
        self._pickle_arguments = [member.name for member in members], checkpoint_contents, engine_options
        self.engine = Engine.from_members(members, **engine_options)
        self.class_names = self.engine.spec.classes
        self.mpp = self.engine.spec.mpp
        self.precision = self.engine.precision

    @property
    def postprocessing(self) -> dict[str, Any]:
        return asdict(self.engine.spec.postprocessing)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_model, self._pickle_arguments

    def __repr__(self) -> str:
        return f"<Model {' + '.join(name for name, _ in self.engine.member_specs)} on {self.engine}>"

    def predict(
        self,
        image: "ArrayLike | str | os.PathLike",
        mpp: float | None = None,
        *,
        tile_size: int | None = None,
        region: "Geometry | Mapping[str, Any] | str | os.PathLike | None" = None,
        series: str | int | None = None,
        run_qc: bool = True,
    ) -> Nuclei:
        """Find the nuclei in an image or a slide.

        Parameters
        ----------
        image : (H, W, 3) array or path
            RGB pixels, or an image or slide file.
        mpp : float, optional
            The pixel size in µm. The default is the file's, or 0.5 for an image that states none.
        tile_size : int, optional
            The side of a tile in the model's pixels: a multiple of 16 from 128 to 4096.
        region : shapely geometry, GeoJSON geometry or path, optional
            The area to analyze, in the image's pixels. A path is a GeoJSON file of annotations.
        series : str or int, optional
            The name or index of a scene, for a file that has several.
        run_qc : bool
            Whether to reject an input that fails quality control.

        Returns
        -------
        Nuclei

        Raises
        ------
        InputError
            If the input cannot be read or fails quality control.

        Examples
        --------
        >>> import shapely
        >>> model = load("fast")
        >>> nuclei = model.predict("sample/patch.png", mpp=0.5)
        >>> nuclei.instances.shape
        (256, 256)
        >>> 0 < len(model.predict("sample/patch.png", region=shapely.box(0, 0, 128, 256))) < len(nuclei)
        True
        """
        options = PipelineOptions(mpp=mpp, tile_size=tile_size, region=_convert_region(region), run_qc=run_qc)
        sink = _MemorySink()
        with _open_source(image, series) as source:
            pipeline = ImagePipeline(self.engine, source, options)
            output = pipeline.run(sink)
            background = Path(image) if isinstance(image, str | os.PathLike) else source.read(0, 0, 0, *source.shape)
        _log_warnings(output.warnings)
        return Nuclei.from_tiles(
            sink.tiles,
            class_names=self.class_names,
            mpp=pipeline.segmenter.mpp,
            tissue_mm2=pipeline.segmenter.tissue.area_mm2,
            shape=source.shape,
            instances=output.instances,
            classes=output.classes,
            image=background,
            series=series,
        )

    def predict_stack(
        self,
        patches: "ArrayLike | str | os.PathLike",
        mpp: float | None = None,
        *,
        run_qc: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Segment and count a stack of challenge patches.

        Parameters
        ----------
        patches : (N, 256, 256, 3) array or path
            RGB patches, or an ``.mha`` or ``.npy`` file of them.
        mpp : float, optional
            The pixel size in µm. The default is 0.5.
        run_qc : bool
            Whether to reject a stack that fails quality control.

        Returns
        -------
        labels : (N, 256, 256, 2) int32 ndarray
            Instance ids and class ids.
        counts : (N, classes) int64 ndarray
            The number of nuclei of each class that have a pixel in the central 224 x 224.

        Examples
        --------
        >>> labels, counts = load("fast").predict_stack("sample/patch.mha")
        >>> labels.shape, counts.shape
        ((1, 256, 256, 2), (1, 6))
        """
        if isinstance(patches, str | os.PathLike):
            stack = read_patches(Path(patches))
        else:
            stack = PatchStack(np.asarray(patches))
        pipeline = StackPipeline(self.engine, stack, PipelineOptions(mpp=mpp, run_qc=run_qc))
        labels = np.empty((len(stack), conic.PATCH_SIZE, conic.PATCH_SIZE, 2), np.int32)
        counts = np.empty((len(stack), len(self.class_names)), np.int64)
        results = pipeline.run(lambda patch: (patch.build_label_map(), patch.count_central_nuclei()))
        for index, result in enumerate(results):
            labels[index], counts[index] = result
        _log_warnings(pipeline.collect_warnings(int(counts.sum())))
        return labels, counts

    def predict_maps(
        self,
        image: "ArrayLike | str | os.PathLike",
        mpp: float | None = None,
        *,
        tile_size: int | None = None,
        series: str | int | None = None,
    ) -> TileMaps:
        """Return the network's three maps for an image, without quality control or a tissue mask.

        Parameters
        ----------
        image, mpp, tile_size, series
            As for ``predict``. The limit is 64 megapixels at the model's pixel size.

        Returns
        -------
        TileMaps
            ``probability`` (H, W), ``hv`` (2, H, W) and ``types`` (1 + classes, H, W), in float32. H and W are the
            image's size after resampling to the model's pixel size.

        Examples
        --------
        >>> from nucensus.postprocessing.segmentation import postprocess_maps
        >>> model = load("fast")
        >>> maps = model.predict_maps("sample/patch.png")
        >>> [array.shape for array in maps]
        [(256, 256), (2, 256, 256), (7, 256, 256)]
        >>> postprocess_maps(*maps, **model.postprocessing).shape
        (256, 256, 2)
        """
        tile_size = validate_tile_size(tile_size) or self.engine.default_tile_size
        with _open_source(image, series) as source:
            reader = ResampledReader(source, resolve_pixel_size(source, mpp).pixel_size, self.mpp)
            return stitch_network_maps(self.engine, reader, tile_size)


def load(
    weights: Weights = "accurate",
    *,
    tta: int = 1,
    device: str = "auto",
    batch_size: int | None = None,
    precision: str = "auto",
    postprocessing: Mapping[str, Any] | None = None,
) -> Model:
    """Load a model or an ensemble.

    Parameters
    ----------
    weights : str, path, or a sequence of them
        A shipped model's name, a checkpoint file, a training run's directory or a cross-validation directory.
        Several checkpoints form an ensemble, whose maps are averaged.
    tta : {1, 4, 8}
        The number of flipped and transposed views to average.
    device : str
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    batch_size : int, optional
        The number of 256-px patches in one forward pass.
    precision : {"auto", "float32", "bfloat16", "float16", "int8"}
        ``auto`` is float16 on a GPU, bfloat16 on a CPU that has it, and float32 otherwise. int8 is for x86 CPUs.
    postprocessing : mapping, optional
        Settings that override the checkpoint's; see ``postprocess_maps``.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If a checkpoint or a setting is invalid, or the members of an ensemble differ in classes or pixel size.

    Examples
    --------
    >>> load(["fast", "accurate"], postprocessing={"threshold": 0.4}).postprocessing["threshold"]
    0.4
    """
    engine_options = {
        "tta_count": tta,
        "device": device,
        "batch_size": batch_size,
        "precision": precision,
        "postprocessing": dict(postprocessing or {}),
    }
    members = load_members(weights)
    return Model(members, [resolve_weights_path(member.name).read_bytes() for member in members], engine_options)


def _restore_model(names: list[str], checkpoint_contents: list[bytes], engine_options: dict[str, Any]) -> Model:
    members = []
    with TemporaryDirectory() as directory:
        for index, (name, content) in enumerate(zip(names, checkpoint_contents, strict=True)):
            path = Path(directory, f"{index}.safetensors")
            path.write_bytes(content)
            members.append(Member(name, *load_checkpoint(path)))
    return Model(members, checkpoint_contents, engine_options)


class _MemorySink:
    first_row = 0

    def __init__(self) -> None:
        self.tiles: list[TileDetections] = []
        self.nucleus_count = 0
        self._confidence_sum = 0.0

    @property
    def mean_confidence(self) -> float | None:
        return self._confidence_sum / self.nucleus_count if self.nucleus_count else None

    def add_tile(self, detections: TileDetections) -> None:
        self.tiles.append(detections)
        self.nucleus_count += len(detections.classes)
        self._confidence_sum += float(detections.features[:, _CONFIDENCE_COLUMN].sum())


def _open_source(image: "ArrayLike | str | os.PathLike", series: str | int | None) -> ImageSource:
    if not isinstance(image, str | os.PathLike):
        return create_array_source(np.asarray(image))
    from nucensus.formats.slides import open_image_source

    return open_image_source(Path(image), series)


def _convert_region(region: Any) -> "Geometry | None":
    if region is None:
        return None
    if isinstance(region, str | os.PathLike):
        from nucensus.formats.annotations import read_region

        return read_region(Path(region))
    import shapely

    try:
        geometry = region if isinstance(region, shapely.Geometry) else shapely.geometry.shape(region)
    except (AttributeError, KeyError, TypeError, ValueError, shapely.errors.ShapelyError) as error:
        raise InputError(
            f"region must be a shapely geometry, a GeoJSON geometry or the path of a GeoJSON file, got {region!r:.80}"
        ) from error
    return shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def _log_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
