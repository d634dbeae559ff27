"""Assignment of point labels to outlined nuclei."""

from collections import Counter

import cv2
import numpy as np
from scipy.spatial import KDTree

from nucensus.datasets.labeled_image import MATCH_DISTANCE, PointLabels, get_values_at
from nucensus.datasets.raw_labels import CLASSLESS, DELETED, LabelCrop
from nucensus.label_maps import UNANNOTATED

DUPLICATE_DISTANCE_UM = 0.75
UNOUTLINED_RADIUS_UM = 6
"""Pixels this close to a point without an outline may belong to its nucleus, so they are not background."""


def compute_centroids(instances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids in an instance map and their (n, 2) x, y centroids."""
    rows, columns = np.nonzero(instances)
    ids, indices, areas = np.unique(instances[rows, columns], return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(indices, axis, len(ids)) for axis in (columns, rows)])
    return ids, sums / areas[:, None] + 0.5


def find_instance_ids(instances: np.ndarray, coordinates: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the id of the instance under each point, or else of an unclaimed one within ``max_distance``, or 0."""
    point_ids = get_values_at(instances, coordinates).astype(np.int64)
    ids, centroids = compute_centroids(instances)
    is_free = ~np.isin(ids, point_ids)
    missed = np.flatnonzero(point_ids == 0)
    if is_free.any() and len(missed):
        distances, nearest = KDTree(centroids[is_free]).query(coordinates[missed])
        order = np.argsort(distances, kind="stable")
        closest = order[np.unique(nearest[order], return_index=True)[1]]
        closest = closest[distances[closest] <= max_distance]
        point_ids[missed[closest]] = ids[is_free][nearest[closest]]
    return point_ids


def draw_discs(shape: tuple[int, ...], coordinates: np.ndarray, radius: float) -> np.ndarray:
    """Return an int32 map in which the disc around point i has the value i + 1."""
    discs = np.zeros(shape[:2], np.int32)
    for value, (x, y) in enumerate(coordinates.astype(int).tolist(), 1):
        cv2.circle(discs, (x, y), round(radius), value, cv2.FILLED)
    return discs


def attach_points(crop: LabelCrop, points: PointLabels, mpp: float, excluded: Counter[str]) -> LabelCrop:
    """Give each outline in ``crop`` the class of its point, and keep the other points as ``LabelCrop.points``."""
    duplicates = KDTree(points.coordinates).query_pairs(DUPLICATE_DISTANCE_UM / mpp, output_type="ndarray")
    is_unique = np.ones(len(points.codes), bool)
    is_unique[duplicates[:, 0]] = False
    excluded["points that a later point repeats"] += int((~is_unique).sum())
    coordinates, codes = points.coordinates[is_unique], points.codes[is_unique]

    labels = crop.labels.copy()
    instances, code_map = labels[..., 0], labels[..., 1]
    point_ids = find_instance_ids(instances, coordinates, MATCH_DISTANCE * 0.5 / mpp)
    point_ids[codes == DELETED] = 0
    is_class_label = (point_ids > 0) & (codes != CLASSLESS)
    new_codes = np.zeros(int(instances.max()) + 1, code_map.dtype)
    new_codes[point_ids[is_class_label]] = codes[is_class_label]
    conflicting_ids = point_ids[is_class_label & (new_codes[point_ids] != codes)]
    new_codes[conflicting_ids] = CLASSLESS
    excluded["points that give one outline different classes"] += int(np.isin(point_ids, conflicting_ids).sum())
    np.copyto(code_map, new_codes[instances], where=new_codes[instances] > 0)

    is_free = point_ids == 0
    if not is_free.any():
        return crop._replace(labels=labels)
    is_near_point = draw_discs(labels.shape, coordinates[is_free], UNOUTLINED_RADIUS_UM / mpp) > 0
    code_map[is_near_point & (instances == 0)] = UNANNOTATED
    if not instances.any():
        code_map[:] = UNANNOTATED
    return crop._replace(labels=labels, points=points._replace(coordinates=coordinates[is_free], codes=codes[is_free]))
