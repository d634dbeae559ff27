"""OME-Zarr images and slides (OME-NGFF 0.1 to 0.5) in a local directory."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr
from zarr.errors import ZarrUserWarning

from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats import images, scenes
from nucensus.imaging.pyramids import PyramidLevel, PyramidSource, infer_downsamples
from nucensus.imaging.sources import ImageSource, PixelSize
from nucensus.imaging.tile_grid import TileGrid, get_glass_value

_MIN_TILE_SIZE = 256


@dataclass
class _ZarrImage:
    """``plane_indices[z, c]`` is the flat index of a plane along the axes that precede y and x."""

    name: str
    shape: tuple[int, int]
    pixel_size: PixelSize | None
    arrays: list[zarr.Array]
    axes: str
    plane_indices: np.ndarray
    channel_labels: list[str]
    is_tiled: bool = True


def count_zarr_scenes(path: Path) -> int:
    return len(scenes.select_scenes(_list_images(path)))


def open_zarr_source(path: Path, series: str | int | None) -> ImageSource:
    """Return a slide, or an image that is decoded into memory."""
    all_images = _list_images(path)
    all_scenes = scenes.select_scenes(all_images)
    scene_index = scenes.find_scene_index(len(all_scenes), series)
    scene = all_scenes[scene_index]
    scenes.validate_slide_size(scene.shape)
    channels = scenes.find_rgb_channels(scene.plane_indices.shape[1], scene.channel_labels)
    # A level that also reduces the z axis has other focal planes.
    arrays = [array for array in scene.arrays if array.shape[:-2] == scene.arrays[0].shape[:-2]]
    downsamples = infer_downsamples([array.shape[-2:] for array in arrays], [array.chunks[-2:] for array in arrays])
    focal_planes = [
        [
            PyramidLevel(downsample, [_create_grid(path, arrays[index], scene.axes, plane[channels])])
            for index, downsample in downsamples.items()
        ]
        for plane in scene.plane_indices
    ]
    source = PyramidSource(focal_planes)
    source.is_slide = len(scene.arrays) > 1 or max(scene.shape) > scenes.MAX_IMAGE_SIDE
    source.stated_pixel_size = scene.pixel_size
    source.series_name = scenes.get_scene_names(len(all_scenes))[scene_index]
    source.notes = {**source.notes, **scenes.describe_skipped_images(len(all_images), len(all_scenes))}
    return source if source.is_slide else images.load_source(source)


def _list_images(path: Path) -> list[_ZarrImage]:
    root = zarr.open(path, mode="r")
    # zarr warns about each file that is not a node, such as the OME-XML.
    with warnings.catch_warnings(action="ignore", category=ZarrUserWarning):
        groups = list(_find_image_groups(root)) if isinstance(root, zarr.Group) else []
    if not groups:
        raise InputError("this Zarr store is not OME-Zarr: it has no multiscales metadata")
    # bioformats2raw numbers its groups in the order of the images in this file.
    xml_path = path / "OME" / "METADATA.ome.xml"
    elements = ElementTree.parse(xml_path).iterfind("{*}Image") if xml_path.is_file() else ()
    names = {str(index): element.get("Name", "") for index, element in enumerate(elements)}
    return [image for group in groups for image in _split_group(group, names.get(group.path, group.basename))]


def _get_metadata(group: zarr.Group) -> Any:
    attributes = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _find_image_groups(group: zarr.Group) -> Iterator[zarr.Group]:
    """Yield the images of a collection or plate. The masks in an image's ``labels`` group are not visited."""
    if "multiscales" in _get_metadata(group):
        yield group
        return
    for _, child in sorted(group.groups(), key=lambda item: (len(item[0]), item[0])):
        yield from _find_image_groups(child)


def _split_group(group: zarr.Group, name: str) -> list[_ZarrImage]:
    metadata = _get_metadata(group)
    multiscale = metadata["multiscales"][0]
    arrays = [zarr.open_array(group.store_path / dataset["path"], mode="r") for dataset in multiscale["datasets"]]
    axis_entries = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    axes = "".join("C" if axis.get("type") == "channel" else axis["name"][0].upper() for axis in axis_entries)
    if not axes.endswith("YX") or len(axes) != arrays[0].ndim:
        raise InputError(f"expected OME-Zarr axes that end in YX, got {axes} for an array of shape {arrays[0].shape}")
    transforms = multiscale["datasets"][0].get("coordinateTransformations", [])
    transforms = [*transforms, *multiscale.get("coordinateTransformations", [])]
    scales = [transform["scale"] for transform in transforms if transform["type"] == "scale"]
    lengths = {axis: math.prod(scale[axis] for scale in scales) if scales else 0 for axis in (-2, -1)}
    pixel_size = scenes.build_pixel_size(
        *(scenes.convert_to_micrometers(length, axis_entries[axis].get("unit")) for axis, length in lengths.items())
    )
    labels = [channel.get("label", "") for channel in metadata.get("omero", {}).get("channels", [])]
    *plane_shape, height, width = arrays[0].shape
    scenes.validate_scene_count(math.prod(plane_shape) // 3)
    name = f"{name}\n{multiscale.get('name', '')}"
    return [
        _ZarrImage(name, (height, width), pixel_size, arrays, axes[:-2], plane_indices, labels)
        for plane_indices in scenes.arrange_planes(axes[:-2], plane_shape)
    ]


def _create_grid(path: Path, array: zarr.Array, axes: str, channel_planes: np.ndarray) -> TileGrid:
    """Return the grid of the three planes whose flat indices are ``channel_planes``."""
    plane_index = np.unravel_index(channel_planes, array.shape[:-2])
    channels = plane_index[axes.index("C")]
    selection = [slice(None) if axis == "C" else int(index[0]) for axis, index in zip(axes, plane_index, strict=True)]
    # An absent chunk is glass, whatever the store's fill value.
    metadata = replace(array.metadata, fill_value=get_glass_value(array.dtype))
    array = zarr.Array(zarr.AsyncArray(metadata, array.store_path))
    tile_height, tile_width = (size * -(-_MIN_TILE_SIZE // size) for size in array.chunks[-2:])

    def decode_tile(row: int, column: int) -> np.ndarray:
        rows = slice(row * tile_height, (row + 1) * tile_height)
        columns = slice(column * tile_width, (column + 1) * tile_width)
        with wrap_read_errors(path):
            planes = np.asarray(array[*selection, rows, columns])
        return np.stack([planes[channel] for channel in channels], -1)

    shape = array.shape[-2], array.shape[-1]
    return TileGrid(shape, (tile_height, tile_width), 3, array.dtype.newbyteorder("="), decode_tile)
