"""Plain, slow calculations of each measurement, which share no code with the product."""

from itertools import combinations

import numpy as np
import shapely
from scipy import stats
from scipy.spatial.distance import cdist


def compute_tissue_area(mask, cell_size, geometry):
    rows, columns = np.nonzero(mask)
    cells = shapely.box(columns * cell_size, rows * cell_size, (columns + 1) * cell_size, (rows + 1) * cell_size)
    return shapely.area(shapely.intersection(cells, geometry)).sum()


def compute_adjacency(points, fragment_ids, radius):
    is_adjacent = (cdist(points, points) <= radius) & (fragment_ids[:, None] == fragment_ids)
    np.fill_diagonal(is_adjacent, False)
    return is_adjacent


def compute_intraepithelial(points, fragment_ids, is_epithelial):
    distances, is_adjacent = cdist(points, points), compute_adjacency(points, fragment_ids, 30)
    others = np.flatnonzero(~is_epithelial)
    is_between, stroma, links = np.zeros(len(points), bool), set(), []
    for index in others:
        nearby = np.flatnonzero(is_adjacent[index] & is_epithelial)
        for first, second in combinations(nearby, 2):
            a, b, c = distances[index, first], distances[index, second], distances[first, second]
            is_between[index] |= (
                c <= 15 and np.degrees(np.arccos(max((a * a + b * b - c * c) / (2 * a * b), -1))) >= 135
            )
        triples = [
            triple
            for triple in combinations(nearby, 3)
            if all(distances[pair] <= 30 for pair in combinations(triple, 2))
        ]
        if not triples or not shapely.intersects_xy(shapely.polygons(points[triples]), *points[index]).any():
            stroma.add(index)
        for other in np.flatnonzero(is_adjacent[index] & ~is_epithelial):
            center = (points[index] + points[other]) / 2
            if (np.hypot(*(points[nearby] - center).T) > distances[index, other] / 2).all():
                links.append((index, other))
    while reached := {other for index, other in links if index in stroma} - stroma:
        stroma |= reached
    return is_between | ~np.isin(np.arange(len(points)), list(stroma))


def count_in_fields(centers, points):
    return (cdist(centers, points) <= 275).sum(1)


def compute_hotspot_count(points):
    if not len(points):
        return 0
    grid = np.arange(points.min() // 25 - 11, points.max() // 25 + 13) * 25
    return count_in_fields(np.dstack(np.meshgrid(grid, grid)).reshape(-1, 2), points).max()


def annotate_nuclei(table, mpp_xy, radii):
    """Return ``table`` with each nucleus's position in µm, its relation to the epithelium and its neighbors."""
    points, fragment_ids = table[["x", "y"]].to_numpy() * mpp_xy, table["fragment_id"].to_numpy()
    is_epithelial = (table["class"] == "epithelial").to_numpy()
    table = table.assign(x_um=points[:, 0], y_um=points[:, 1])
    table["near"] = is_epithelial | (compute_adjacency(points, fragment_ids, 50) & is_epithelial).any(1)
    table["inside"] = compute_intraepithelial(points, fragment_ids, is_epithelial)
    for radius in radii:
        is_adjacent = compute_adjacency(points, fragment_ids, radius)
        for name in table["class"].unique():
            table[f"{name}_{radius}um"] = is_adjacent[:, table["class"] == name].sum(1)
    return table


def compute_row(region_table, tissue_mm2, class_name, class_names, radii):
    """Return the measurements of one class, but for the hotspot, from the annotated nuclei of a region."""
    table = region_table[region_table["class"] == class_name]
    epithelial_count = (region_table["class"] == "epithelial").sum()
    row = {
        "nucleus_count": len(table),
        "tissue_mm2": tissue_mm2,
        "per_mm2": len(table) / tissue_mm2 if tissue_mm2 else np.nan,
        "per_100_epithelial": 100 * len(table) / epithelial_count if epithelial_count else np.nan,
        "near_epithelium_count": table["near"].sum(),
        "intraepithelial_count": table["inside"].sum(),
    }
    features = ["confidence", "area_um2", "eccentricity", "haematoxylin", "perimeter_um", "major_axis_um"]
    for feature in [*features, "minor_axis_um", "solidity", *(f"probability_{name}" for name in class_names)]:
        row[f"{feature}_mean"], row[f"{feature}_std"] = table[feature].mean(), table[feature].std()
    angles = table["orientation_deg"].to_numpy()
    row["orientation_deg_mean"] = stats.circmean(angles, 90, -90) if len(table) else np.nan
    row["orientation_deg_std"] = stats.circstd(angles, 90, -90) if len(table) > 1 else np.nan
    for radius in radii:
        totals = {f"{name}_{radius}um": table[f"{name}_{radius}um"].sum() for name in class_names}
        for column, total in totals.items():
            row[f"neighbor_fraction_{column}"] = total / sum(totals.values()) if any(totals.values()) else np.nan
    return row
