"""One-to-one matching of true and predicted points, and the F1 scores that follow from it."""

from typing import NamedTuple

import numpy as np

from nucensus.errors import InputError

MATCH_RADIUS_UM = 3.0
"""The default maximum distance of a match: 6 pixels at 0.5 µm/px."""

_MAX_COST_MATRIX_SIZE = 25_000_000


class PointStatistics(NamedTuple):
    """Counts of true positives, false positives and false negatives, which add up over images.

    ``detection`` (3,) ignores classes. ``by_class`` (L, 3) has a row for each of the L true labels.
    """

    detection: np.ndarray
    by_class: np.ndarray


def match_points(true_points: np.ndarray, predicted_points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the predicted indices of a maximum one-to-one matching of points at most ``radius`` apart.

    Of all maximum matchings, the one with the lowest total distance is returned.

    >>> match_points(np.array([[0, 0], [4, 0]]), np.array([[3, 0], [7, 0], [50, 50]]), radius=3)
    (array([0, 1]), array([0, 1]))
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    true_tree = KDTree(np.reshape(true_points, (-1, 2)))
    predicted_tree = KDTree(np.reshape(predicted_points, (-1, 2)))
    edges = true_tree.sparse_distance_matrix(predicted_tree, radius, output_type="ndarray")
    if not len(edges):
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    node_count = true_tree.n + predicted_tree.n
    graph = coo_array((np.ones(len(edges)), (edges["i"], edges["j"] + true_tree.n)), (node_count, node_count))
    component_ids = connected_components(graph, directed=False)[1][edges["i"]]

    is_isolated = np.bincount(component_ids)[component_ids] == 1
    true_indices, predicted_indices = [edges["i"][is_isolated]], [edges["j"][is_isolated]]
    order = np.flatnonzero(~is_isolated)
    order = order[np.argsort(component_ids[order], kind="stable")]
    for component in np.split(edges[order], np.flatnonzero(np.diff(component_ids[order])) + 1):
        row_ids, rows = np.unique(component["i"], return_inverse=True)
        column_ids, columns = np.unique(component["j"], return_inverse=True)
        if len(row_ids) * len(column_ids) > _MAX_COST_MATRIX_SIZE:
            raise InputError(f"the match radius links {len(row_ids):,} true points into one cluster; reduce it")
        # Each match earns more than any sum of distances costs, so the number of matches is maximized first.
        costs = np.zeros((len(row_ids), len(column_ids)))
        costs[rows, columns] = component["v"] - (radius + 1) * (len(row_ids) + 1)
        rows, columns = linear_sum_assignment(costs)
        is_edge = costs[rows, columns] < 0
        true_indices.append(row_ids[rows[is_edge]])
        predicted_indices.append(column_ids[columns[is_edge]])
    matched_true, matched_predicted = np.concatenate(true_indices), np.concatenate(predicted_indices)
    order = np.argsort(matched_true)
    return matched_true[order], matched_predicted[order]


def count_matches(
    matches: tuple[np.ndarray, np.ndarray],
    true_labels: np.ndarray,
    predicted_classes: np.ndarray,
    class_sets: np.ndarray,
) -> PointStatistics:
    """Count the outcomes of a matching, overall and by true label.

    Parameters
    ----------
    matches : tuple of ndarray
        The result of ``match_points``.
    true_labels : ndarray
        The label of each true point, 1 to L. Label 0 has no class: the point and its match count for detection only.
    predicted_classes : ndarray
        The class id of each predicted point, 1 to C.
    class_sets : ndarray
        Boolean (L, C): whether label l + 1 accepts class c + 1. ``np.eye(C, dtype=bool)`` if the labels are classes.

    Returns
    -------
    PointStatistics
        A prediction that is not correct is a false positive of each label that accepts its class.
    """
    true_indices, predicted_indices = matches
    true_labels, predicted_classes = np.asarray(true_labels, np.intp), np.asarray(predicted_classes, np.intp)
    label_count, class_count = class_sets.shape
    accepts = np.zeros((label_count + 1, class_count + 1), bool)
    accepts[0] = True
    accepts[1:, 1:] = class_sets
    is_correct = accepts[true_labels[true_indices], predicted_classes[predicted_indices]]
    incorrect_classes = np.delete(predicted_classes, predicted_indices[is_correct])

    tp = np.bincount(true_labels[true_indices[is_correct]], minlength=label_count + 1)
    fp = accepts @ np.bincount(incorrect_classes, minlength=class_count + 1)
    fn = np.bincount(true_labels, minlength=label_count + 1) - tp
    match_count = len(true_indices)
    detection = np.array([match_count, len(predicted_classes) - match_count, len(true_labels) - match_count])
    return PointStatistics(detection, np.column_stack([tp, fp, fn])[1:])


def compute_f1(outcomes: np.ndarray) -> np.ndarray:
    """Return the F1 score of (..., 3) true positives, false positives and false negatives; 0 if all are 0.

    >>> compute_f1(np.array([3, 1, 1]))
    np.float64(0.75)
    """
    tp, fp, fn = np.moveaxis(outcomes, -1, 0)[:3]
    return 2 * tp / np.maximum(2 * tp + fp + fn, 1)
