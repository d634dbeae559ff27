"""TIFF images and slides, read through tifffile: plain TIFF, BigTIFF, OME-TIFF, Aperio SVS and QPTIFF."""

import logging
import math
from pathlib import Path

import tifffile

from nucensus.formats import images, scenes
from nucensus.formats.tiff_pages import Page, TiffPageDecoder, get_tile_shape, has_color_samples
from nucensus.formats.tiff_scenes import TiffImage, list_tiff_images
from nucensus.imaging.color_profiles import SLIDE_PROFILE_NOTE
from nucensus.imaging.pyramids import PyramidLevel, PyramidSource, infer_downsamples
from nucensus.imaging.sources import ImageSource
from nucensus.imaging.tile_grid import TileGrid

_MAX_SLIDE_STRIP_PIXELS = 1 << 22

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # A corrupt file raises one InputError instead.


class TiffSource(PyramidSource):
    """One scene of ``tiff``, which is closed with the source."""

    def __init__(self, tiff: tifffile.TiffFile, scene: TiffImage) -> None:
        self._tiff = tiff
        scenes.validate_slide_size(scene.shape)
        self.is_slide = _is_slide(tiff, scene)
        if not self.is_slide:
            images.validate_image_size(*scene.shape)
        levels = [scene, *(level for level in scene.reduced_levels if self.is_slide and _has_layout_of(level, scene))]
        downsamples = infer_downsamples([level.shape for level in levels], [get_tile_shape(v.page) for v in levels])
        usable_levels = {downsample: levels[index] for index, downsample in downsamples.items()}
        decoder = TiffPageDecoder(scene.page)
        focal_planes = [_build_levels(usable_levels, plane_index) for plane_index in range(len(scene.planes))]
        super().__init__(focal_planes, premultiplied=decoder.is_premultiplied)
        self.stated_pixel_size = scene.pixel_size
        self.orientation = images.normalize_orientation(scene.tags.tags.valueof("Orientation"))
        top, left = decoder.find_stored_origin()
        if top or left:
            self.add_note("sparse_tiles", f"the stored tiles start at x={left}, y={top}; coordinates start at 0, 0")

    def close(self) -> None:
        super().close()
        self._tiff.close()


def count_tiff_scenes(path: Path) -> int:
    with tifffile.TiffFile(path) as tiff:
        return len(scenes.select_scenes(list_tiff_images(tiff)))


def open_tiff_source(path: Path, series: str | int | None) -> ImageSource:
    """Return a slide, or an image that is decoded into memory."""
    tiff = tifffile.TiffFile(path)
    try:
        all_images = list_tiff_images(tiff)
        all_scenes = scenes.select_scenes(all_images)
        scene_index = scenes.find_scene_index(len(all_scenes), series)
        source = TiffSource(tiff, all_scenes[scene_index])
        source.series_name = scenes.get_scene_names(len(all_scenes))[scene_index]
        source.notes = {**source.notes, **scenes.describe_skipped_images(len(all_images), len(all_scenes))}
        profile = all_scenes[scene_index].tags.iccprofile
    except BaseException:
        tiff.close()
        raise
    if not source.is_slide:
        with source:
            return images.load_source(source, profile)
    if profile:
        source.add_note("icc_profile", SLIDE_PROFILE_NOTE)
    return source


def list_ome_files(path: Path) -> list[Path]:
    """Return the other files of a multi-file OME-TIFF, which lie in the same directory."""
    with tifffile.TiffFile(path) as tiff:
        if not tiff.is_ome:
            return []
        pages = [page for series in tiff.series if series.is_multifile for page in series.pages if page is not None]
        names = {page.parent.filename for page in pages} - {tiff.filename}
        return [path.with_name(name) for name in sorted(names)]


def _is_slide(tiff: tifffile.TiffFile, scene: TiffImage) -> bool:
    if tiff.series[0].kind in ("svs", "qpi", "bif") and scene.is_tiled:
        return True
    if scene.is_tiled:
        return bool(scene.reduced_levels) or max(scene.shape) > scenes.MAX_IMAGE_SIDE
    has_small_strips = math.prod(get_tile_shape(scene.page)) <= _MAX_SLIDE_STRIP_PIXELS
    return has_small_strips and math.prod(scene.shape) > images.MAX_PIXELS


def _has_layout_of(level: TiffImage, scene: TiffImage) -> bool:
    has_same_planes = list(map(len, level.planes)) == list(map(len, scene.planes))
    return has_same_planes and level.tags.dtype == scene.tags.dtype


def _build_levels(stored_levels: dict[float, TiffImage], plane_index: int) -> list[PyramidLevel]:
    """Return the stored levels and, between them, the levels that the codec can decode directly."""
    labels = stored_levels[1].channel_labels
    levels = []
    next_downsamples = [*list(stored_levels)[1:], math.inf]
    for (downsample, image), next_downsample in zip(stored_levels.items(), next_downsamples, strict=True):
        pages = image.planes[plane_index]
        if len(pages) > 1 or not has_color_samples(pages[0]):
            levels.append(PyramidLevel(downsample, _create_channel_grids(pages, list(labels))))
            continue
        decoder = TiffPageDecoder(pages[0])
        levels.append(PyramidLevel(downsample, [decoder.create_grid()]))
        levels += [
            PyramidLevel(downsample * reduction, [decoder.create_grid(reduction)], decoder.build_kernel(reduction))
            for reduction in decoder.list_reductions()
            if downsample * reduction < next_downsample
        ]
    return levels


def _create_channel_grids(pages: list[Page], labels: list) -> list[TileGrid]:
    """Return grids in RGB order for channels that are stored as pages, or as samples without a color model."""
    decoders = [TiffPageDecoder(page) for page in pages]
    channels = scenes.find_rgb_channels(sum(decoder.channel_count for decoder in decoders), labels)
    if len(decoders) == 1:
        return [decoders[0].create_grid(channels=channels)]
    return [decoders[channel].create_grid() for channel in channels]
