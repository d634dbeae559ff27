"""Rasterization of outlines, points and regions. Labels that are only points do not need shapely."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from nucensus.datasets.labeled_image import PointLabels, get_values_at
from nucensus.datasets.point_assignment import attach_points
from nucensus.datasets.raw_labels import DELETED, LabelCrop, LabelFrame, encode_class_names
from nucensus.errors import InputError
from nucensus.formats.images import validate_image_size
from nucensus.label_maps import UNANNOTATED, stack_labels

if TYPE_CHECKING:
    from shapely import Geometry

GAP_UM = 24
"""Without a region, gaps between outlines of up to twice this width are background."""

CONTEXT_UM = 48
"""The tissue that is read around points outside any region."""

MAX_OUTLINE_CROP_SIZE = 4096
MAX_POINT_CROP_SIZE = 1024
"""Labels outside regions that span more pixels than these are cropped by grid cells of that size."""

type Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""


@dataclass
class VectorLabels:
    """The labels of one image in its own pixels. Every nucleus inside ``regions`` has a label.

    ``is_partial`` says that the gaps between outlines outside regions are not background. ``deleted_points`` mark
    detections that are not nuclei.
    """

    outlines: list["Geometry"] = field(default_factory=list)
    outline_names: list[str | None] = field(default_factory=list)
    points: list[Sequence[float]] = field(default_factory=list)
    point_names: list[str | None] = field(default_factory=list)
    deleted_points: list[Sequence[float]] = field(default_factory=list)
    regions: list["Geometry"] = field(default_factory=list)
    ignored: list["Geometry"] = field(default_factory=list)
    is_partial: bool = False

    def transform(self, convert: Callable[[np.ndarray], np.ndarray]) -> "VectorLabels":
        """Return the labels with ``convert``, a function of (n, 2) x, y arrays, applied to every coordinate."""
        return replace(
            self,
            outlines=_transform_geometries(self.outlines, convert),
            points=convert(np.reshape(self.points, (-1, 2))).tolist(),
            deleted_points=convert(np.reshape(self.deleted_points, (-1, 2))).tolist(),
            regions=_transform_geometries(self.regions, convert),
            ignored=_transform_geometries(self.ignored, convert),
        )


def _transform_geometries(
    geometries: list["Geometry"], convert: Callable[[np.ndarray], np.ndarray]
) -> list["Geometry"]:
    if not geometries:
        return []
    import shapely

    return list(shapely.transform(geometries, convert))


class LabelRasterizer:
    """Draws ``labels`` on ``frame``, counting those that it cannot use in ``excluded``."""

    def __init__(self, labels: VectorLabels, frame: LabelFrame, excluded: Counter[str]) -> None:
        labels = labels.transform(frame.convert_coordinates)
        self.frame, self.excluded, self.is_partial = frame, excluded, labels.is_partial
        self.class_names, codes = encode_class_names([*labels.outline_names, *labels.point_names])
        self.outline_codes, point_codes = np.split(codes, [len(labels.outlines)])
        self.point_codes = np.r_[point_codes, np.full(len(labels.deleted_points), DELETED)]
        self.points = np.reshape([*labels.points, *labels.deleted_points], (-1, 2))
        self.outlines, self.ignored = labels.outlines, labels.ignored
        self.bounds = np.reshape([outline.bounds for outline in self.outlines], (-1, 4))
        self.regions: list[Geometry] = []
        if labels.regions:
            import shapely

            self.regions = list(shapely.get_parts(shapely.union_all(labels.regions)))
        extent = np.array(frame.shape[::-1])
        outside_count = ((self.bounds[:, 2:] < 0) | (self.bounds[:, :2] > extent)).any(1).sum()
        if outside_count := outside_count + ((self.points < -1) | (self.points > extent + 1)).any(1).sum():
            height, width = frame.input_shape
            raise InputError(
                f"{outside_count} labels lie outside the image ({width} x {height} pixels), so they do not fit it"
            )
        self.points = np.clip(self.points, 0, extent - 1e-3)

    def draw_crops(self, *, is_exhaustive: bool = False) -> Iterator[LabelCrop]:
        """Yield a crop for each region, then crops around the other labels.

        With ``is_exhaustive``, an image without regions is one region.
        """
        is_free_outline, is_free_point = np.ones(len(self.outlines), bool), np.ones(len(self.points), bool)
        if is_exhaustive and not self.regions:
            box = self._clip_box(np.array([0, 0, *self.frame.shape[::-1]]))
            yield self._draw_crop(box, is_free_outline, is_free_point, np.ones(self.frame.shape, bool))
            return
        for region in self.regions:
            import shapely

            shapely.prepare(region)
            has_outline = shapely.intersects(region, np.array(self.outlines, object))
            has_point = shapely.intersects_xy(region, *self.points.T)
            is_free_outline &= ~has_outline
            is_free_point &= ~has_point
            box = self._clip_box(np.array(region.bounds))
            yield self._draw_crop(box, has_outline, has_point, _rasterize_mask([region], box))
        if self.regions and not self.is_partial:
            self.excluded["outlines outside every region"] += int(is_free_outline.sum())
            is_free_outline[:] = False
        yield from self._draw_free_crops(is_free_outline, is_free_point)

    def _draw_free_crops(self, has_outline: np.ndarray, has_point: np.ndarray) -> Iterator[LabelCrop]:
        is_free = np.r_[has_outline, has_point]
        if not is_free.any():
            return
        bounds = np.concatenate([self.bounds, np.tile(self.points, 2)])
        is_sparse = has_point.any() or self.is_partial
        margin = round((CONTEXT_UM if is_sparse else GAP_UM) / self.frame.mpp)
        cell_size = MAX_POINT_CROP_SIZE if is_sparse else MAX_OUTLINE_CROP_SIZE
        origin = bounds[is_free, :2].min(0)
        cells = (bounds[:, :2] - origin) // cell_size
        for cell in np.unique(cells[is_free], axis=0):
            is_member = is_free & (cells == cell).all(1)
            tight_box = np.r_[bounds[is_member, :2].min(0), bounds[is_member, 2:].max(0)]
            box = self._clip_box(tight_box + np.array([-margin, -margin, margin, margin]))
            # The surroundings of labels that belong to another crop are ignored in this one.
            foreign_bounds = bounds[is_free & ~is_member] + np.array([-1, -1, 1, 1]) * margin / 4
            member_outlines, member_points = np.split(is_member, [len(self.outlines)])
            yield self._draw_crop(box, member_outlines, member_points, None, foreign_bounds)

    def _clip_box(self, bounds: np.ndarray) -> Box:
        rounded = np.r_[np.floor(bounds[:2]), np.ceil(bounds[2:])]
        left, top, right, bottom = np.clip(rounded, 0, self.frame.shape[::-1] * 2).astype(int).tolist()
        if right == left or bottom == top:
            raise InputError("a region lies outside the image, so the labels do not fit it")
        validate_image_size(bottom - top, right - left)
        return left, top, right, bottom

    def _draw_crop(
        self,
        box: Box,
        has_outline: np.ndarray,
        has_point: np.ndarray,
        region_mask: np.ndarray | None,
        ignored_bounds: np.ndarray | None = None,
    ) -> LabelCrop:
        left, top, right, bottom = box
        instances = np.zeros((bottom - top, right - left), np.int32)
        members = np.flatnonzero(has_outline)
        for instance_id, member in enumerate(members, 1):
            _fill_geometry(instances, self.outlines[member], instance_id, box)
        is_ignored = _rasterize_mask(self.ignored + self.regions * (region_mask is None), box)
        if ignored_bounds is not None:
            windows = np.clip(ignored_bounds - (left, top) * 2, 0, instances.shape[::-1] * 2).astype(int)
            for x0, y0, x1, y1 in windows[(windows[:, 2:] > windows[:, :2]).all(1)]:
                is_ignored[y0:y1, x0:x1] |= instances[y0:y1, x0:x1] == 0

        is_known = instances > 0
        if region_mask is not None:
            is_known |= region_mask
        elif len(members) and not self.is_partial:
            is_known = _compute_annotated_mask(is_known, self.frame.mpp)
        instances[is_ignored] = 0
        code_map = np.r_[0, self.outline_codes[members]][instances]
        code_map[is_ignored | ~is_known] = UNANNOTATED
        crop = LabelCrop(top, left, stack_labels(instances, code_map))
        drawn_count = int(np.count_nonzero(np.bincount(instances.ravel())[1:]))
        self.excluded["outlines that are ignored, covered or smaller than a pixel"] += len(members) - drawn_count

        coordinates, codes = self.points[has_point] - (left, top), self.point_codes[has_point]
        is_used = ~get_values_at(is_ignored, coordinates)
        self.excluded["points in ignored areas"] += int((~is_used).sum())
        no_pixels = np.zeros(instances.shape, bool)
        masks = (no_pixels, ~is_ignored) if region_mask is None else (region_mask & ~is_ignored, no_pixels)
        points = PointLabels(coordinates[is_used], codes[is_used], *masks)
        if is_used.any():
            crop = attach_points(crop, points, self.frame.mpp, self.excluded)
        if crop.points is None and self.is_partial and region_mask is None:
            crop = crop._replace(points=points._replace(coordinates=coordinates[:0], codes=codes[:0]))
        return crop


def _rasterize_mask(geometries: Sequence["Geometry"], box: Box) -> np.ndarray:
    left, top, right, bottom = box
    mask = np.zeros((bottom - top, right - left), bool)
    for geometry in geometries:
        _fill_geometry(mask, geometry, True, box)
    return mask


def _fill_geometry(target: np.ndarray, geometry: "Geometry", value: int, box: Box) -> None:
    """Set the pixels of ``target``, which covers ``box``, whose centers lie inside ``geometry``."""
    import shapely

    left, top = box[:2]
    x0, y0, x1, y1 = np.clip(np.subtract(geometry.bounds, (left, top) * 2), 0, target.shape[::-1] * 2)
    rows, columns = np.arange(int(y0), int(np.ceil(y1))), np.arange(int(x0), int(np.ceil(x1)))
    is_inside = shapely.contains_xy(geometry, columns + left + 0.5, rows[:, None] + top + 0.5)
    target[int(y0) : int(y0) + len(rows), int(x0) : int(x0) + len(columns)][is_inside] = value


def _compute_annotated_mask(is_nucleus: np.ndarray, mpp: float) -> np.ndarray:
    """Return the nuclei with the gaps between them and a 1.5 µm rim: a closing by two distance transforms."""
    gap = round(GAP_UM / mpp)
    is_near = cv2.distanceTransform((~is_nucleus).astype(np.uint8), cv2.DIST_L2, 5) <= gap
    return cv2.distanceTransform(is_near.astype(np.uint8), cv2.DIST_L2, 5) > gap - round(1.5 / mpp)
