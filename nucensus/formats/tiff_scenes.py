"""Grouping of a TIFF file's pages into scenes, pyramid levels, focal planes and channels."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import tifffile

from nucensus.errors import InputError
from nucensus.formats import scenes
from nucensus.formats.tiff_pages import Page, TiffPageDecoder, get_keyframe, get_tile_shape, has_color_samples
from nucensus.imaging.pyramids import iterate_probe_windows, list_possible_downsamples
from nucensus.imaging.sources import PixelSize

_KINDS_WITH_AXES = ("ome", "imagej", "shaped", "qpi")
_MACRO_SUBFILE_TYPE = 9
_MAX_COMPARED_DOWNSAMPLE = 32


@dataclass(eq=False)
class TiffImage:
    """An image at one resolution. ``planes[z][c]`` is the page of focal plane ``z`` and channel ``c``."""

    planes: list[list[Page]]
    name: str
    pixel_size: PixelSize | None
    channel_labels: Sequence[Any] = ()
    reduced_levels: list["TiffImage"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.page = self.planes[0][0]
        self.tags = get_keyframe(self.page)
        self.shape: tuple[int, int] = self.tags.imagelength, self.tags.imagewidth
        self.is_tiled: bool = self.tags.is_tiled


def list_tiff_images(tiff: tifffile.TiffFile) -> list[TiffImage]:
    """Return the file's full-resolution and associated images, each with its reduced levels."""
    first_series = tiff.series[0]
    if first_series.kind in _KINDS_WITH_AXES:
        images = [image for series in tiff.series for image in _split_series(series)]
    else:
        images = _list_page_images(tiff)
    if first_series.kind == "svs":
        images = _group_aperio_levels(images)
    else:
        images = [scene for image in _group_levels(images) for scene in _split_unrelated_planes(image)]
    if first_series.kind in ("svs", "bif"):
        for image in images:
            if image.is_tiled:
                image.pixel_size = _read_series_pixel_size(first_series) or image.pixel_size
    return images


def _list_page_images(tiff: tifffile.TiffFile) -> list[TiffImage]:
    levels = [level for series in tiff.series(kind="generic") for level in series.levels]
    pages = sorted((page for level in levels for page in level.pages if page is not None), key=lambda p: p.treeindex)
    pages = [page for page in pages if not get_keyframe(page).is_mask]
    if len(pages) == 3 and len({page.shape for page in pages}) == 1 and _is_single_channel(pages[0]):
        return [_create_image([pages])]
    return [_create_image([[page]]) for page in pages]


def _split_series(series: tifffile.TiffPageSeries) -> Iterator[TiffImage]:
    """Yield the levels of each scene in ``series``, finest first."""
    for scene_levels in zip(*map(_split_level, series.levels), strict=False):
        yield from scene_levels


def _split_level(level: tifffile.TiffPageSeries) -> list[TiffImage]:
    plane_sizes = {axis: size for axis, size in enumerate(level.shape) if size > 1}
    page_axis_count = sum(size > 1 for size in level.keyframe.shape)
    outer_axes = list(plane_sizes)[: len(plane_sizes) - page_axis_count]
    axes, shape = "".join(level.axes[axis] for axis in outer_axes), [plane_sizes[axis] for axis in outer_axes]
    pages = [page for page in level.pages if page is not None]
    if len(pages) < math.prod(shape):
        raise InputError(f"it has {len(pages)} of {math.prod(shape)} planes; a file of the set may be missing")
    if len(axes) == 1 and axes not in "ZT" and _is_single_channel(pages[0]):
        axes = "C"
    elif has_color_samples(pages[0]):
        axes = axes.replace("C", "I")  # Each page is a complete color image.
    labels = level.coords["C"].tolist() if "C" in level.axes and "C" in level.coords else []
    plane_indices = scenes.arrange_planes(axes, shape)
    scenes.validate_scene_count(len(plane_indices))
    return [
        _create_image([[pages[index] for index in channels] for channels in scene], level, labels)
        for scene in plane_indices
    ]


def _is_single_channel(page: Page) -> bool:
    return get_keyframe(page).samplesperpixel == 1 and not has_color_samples(page)


def _create_image(
    planes: list[list[Page]], series: tifffile.TiffPageSeries | None = None, labels: Sequence[Any] = ()
) -> TiffImage:
    tags = get_keyframe(planes[0][0])
    names = [series.name if series else "", str(tags.tags.valueof("PageName", ""))]
    if not tags.description.lstrip().startswith(("<", "{")):
        names.append(tags.description)
    if tags.subfiletype == _MACRO_SUBFILE_TYPE:
        names.append("macro")
    pixel_size = (_read_series_pixel_size(series) if series else None) or _read_tag_pixel_size(tags)
    return TiffImage(planes, "\n".join(names), pixel_size, labels)


def _read_series_pixel_size(series: tifffile.TiffPageSeries) -> PixelSize | None:
    scales, units = series.coord_scales, series.coord_units
    return scenes.build_pixel_size(*(scenes.convert_to_micrometers(scales.get(axis), units.get(axis)) for axis in "YX"))


def _read_tag_pixel_size(page: tifffile.TiffPage) -> PixelSize | None:
    pixels_per_um = page.get_resolution("micrometer")
    return scenes.build_pixel_size(*(1 / count if count else 0 for count in reversed(pixels_per_um)))


def _group_aperio_levels(images: list[TiffImage]) -> list[TiffImage]:
    """An SVS file has one scan. Its tiled pages are the levels, and pages of equal shape are focal planes."""
    scan_images = [image for image in images if not scenes.get_associated_kind(image.name)]
    scan_images = [image for image in scan_images if image.is_tiled] or scan_images[:1]
    levels: dict[tuple[int, int], TiffImage] = {}
    for image in scan_images:
        level = levels.setdefault(image.shape, image)
        if level is not image:
            level.planes += image.planes
    ordered_levels = [levels[shape] for shape in sorted(levels, reverse=True)]
    for base in ordered_levels[:1]:
        base.reduced_levels = ordered_levels[1:]
    return ordered_levels[:1] + [image for image in images if image not in scan_images]


def _group_levels(images: list[TiffImage]) -> list[TiffImage]:
    """Attach each reduced image to the nearest earlier image that it reduces."""
    bases: list[TiffImage] = []
    for image in images:
        if base := next((base for base in reversed(bases) if _is_reduced_level(image, base)), None):
            base.reduced_levels.append(image)
        else:
            bases.append(image)
        scenes.validate_scene_count(len(bases))
    # A page that is marked as reduced, but reduces no earlier image, is an associated image.
    if not all(_is_marked_reduced(base) for base in bases):
        for base in filter(_is_marked_reduced, bases):
            base.name += "\npreview"
    return bases


def _is_marked_reduced(image: TiffImage) -> bool:
    return image.tags.is_reduced or image.tags.is_subifd or bool(re.match(r"level=[1-9]", image.tags.description))


def _is_reduced_level(image: TiffImage, base: TiffImage) -> bool:
    """Compare contents, because a smaller page may be a level, a label or another scene, however it is marked."""
    finer = base.reduced_levels[-1] if base.reduced_levels else base
    is_smaller = image.shape != base.shape and image.shape[0] <= finer.shape[0] and image.shape[1] <= finer.shape[1]
    if not is_smaller or scenes.get_associated_kind(image.name):
        return False
    if image.tags.is_subifd:
        return image.page.parent is base.page.parent and image.page.treeindex[0] == base.page.treeindex[0]
    if image.tags.dtype != base.tags.dtype or image.tags.samplesperpixel != base.tags.samplesperpixel:
        return False
    downsamples = list_possible_downsamples(finer.shape, image.shape, get_tile_shape(image.page))
    return any(
        downsample > _MAX_COMPARED_DOWNSAMPLE or _has_same_content(image.page, finer.page, downsample)
        for downsample in downsamples[:4]
    )


def _split_unrelated_planes(image: TiffImage) -> list[TiffImage]:
    """Return a scene for each plane unless the planes show one field, because ImageJ calls any stack a z-stack."""
    if all(_has_same_content(first[0], second[0], probe_size=128) for first, second in pairwise(image.planes)):
        return [image]

    def select_plane(level: TiffImage, index: int) -> TiffImage:
        reduced_levels = [select_plane(reduced, index) for reduced in level.reduced_levels]
        return replace(level, planes=[level.planes[index]], reduced_levels=reduced_levels)

    return [select_plane(image, index) for index in range(len(image.planes))]


def _has_same_content(page: Page, other_page: Page, downsample: float = 1, probe_size: int = 32) -> bool:
    """Return whether coarse probes of ``page`` match those of ``other_page`` reduced by ``downsample``."""
    grid, other_grid = TiffPageDecoder(page).create_grid(), TiffPageDecoder(other_page).create_grid()
    shape = np.clip(np.divide(other_grid.shape, downsample).astype(int), 1, grid.shape).tolist()
    differences, peaks = [], []
    for window in iterate_probe_windows(shape, probe_size, 6):
        probes = grid.read(*window), other_grid.read(*(int(value * downsample) for value in window))
        probe, other_probe = (cv2.resize(p.astype(np.float32), (4, 4), interpolation=cv2.INTER_AREA) for p in probes)
        differences.append(np.abs(probe - other_probe).mean())
        peaks.append(other_probe.max())
    return bool(max(differences) <= 0.05 * max(peaks))
