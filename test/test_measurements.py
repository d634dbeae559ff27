"""Each measurement against a plain reference calculation, and against constructed cases."""

import json

import measurement_reference as reference
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from synthetic_results import CELL_SIZE, write_regions, write_result

from nucensus.measurement.hotspots import find_hotspot
from nucensus.measurement.polygon_scan import MaskIntegral, find_points_inside
from nucensus.measurement.proximity import compute_intraepithelial_mask, count_neighbors
from nucensus.measurement.study import measure_results

CLASS_NAMES = ("epithelial", "lymphocyte", "plasma")
seeds = st.integers(0, 2**32 - 1)


def build_random_polygon(rng, size):
    """Return a valid geometry that usually has several parts and holes."""
    outline = shapely.make_valid(shapely.Polygon(rng.uniform(0, size, (9, 2))), method="structure")
    return outline.difference(shapely.Point(rng.uniform(0, size, 2)).buffer(size / 8))


def build_ring(center_x, radius, count):
    angles = np.arange(count) * 2 * np.pi / count
    return np.column_stack([center_x + radius * np.cos(angles), radius * np.sin(angles)])


def classify_points(epithelial_points, other_points):
    points = np.vstack([epithelial_points, other_points]).astype(float)
    is_epithelial = np.arange(len(points)) < len(epithelial_points)
    return compute_intraepithelial_mask(*points.T, np.ones(len(points), int), is_epithelial)[~is_epithelial].tolist()


@given(seeds)
def test_polygon_scans_match_shapely(seed):
    rng = np.random.default_rng(seed)
    geometry, mask = build_random_polygon(rng, 100), rng.random((8, 8)) < 0.6
    x, y = rng.uniform(-10, 110, 300), np.sort(rng.uniform(-10, 110, 300))
    assert find_points_inside(geometry, x, y).tolist() == np.flatnonzero(shapely.contains_xy(geometry, x, y)).tolist()
    expected_area = reference.compute_tissue_area(mask, 12.5, geometry)
    assert MaskIntegral(mask, 12.5).compute_area(geometry) == pytest.approx(expected_area, abs=1e-4)


def test_adjacent_regions_share_no_nucleus_on_their_border():
    y, x = np.mgrid[:10, :10].reshape(2, -1).astype(float)
    triangles = [shapely.Polygon([(0, 0), (10, 10), corner]) for corner in ((0, 10), (10, 0))]
    members = np.concatenate([find_points_inside(triangle, x, y) for triangle in triangles])
    assert sorted(members) == list(range(100))


@given(seeds, st.integers(0, 90), st.sampled_from([7.0, 50.0]))
def test_neighborhoods_match_reference(seed, count, radius):
    rng = np.random.default_rng(seed)
    points, class_indices = rng.uniform(0, 110, (count, 2)), rng.choice(3, count, p=(0.7, 0.2, 0.1))
    fragment_ids = 1 + (points[:, 0] > 85)
    expected_counts = reference.compute_adjacency(points, fragment_ids, radius) @ np.eye(3)[class_indices]
    assert np.array_equal(count_neighbors(*points.T, fragment_ids, class_indices, 3, radius), expected_counts)
    expected_mask = reference.compute_intraepithelial(points, fragment_ids, class_indices == 0)
    assert np.array_equal(compute_intraepithelial_mask(*points.T, fragment_ids, class_indices == 0), expected_mask)


def test_intraepithelial_includes_a_sheet_and_a_single_layer():
    sheet = np.mgrid[:100:12, :100:12].reshape(2, -1).T
    assert classify_points(sheet, [(41, 43), (44, 40), (105, 50)]) == [True, True, False]
    layer = [(x, 0) for x in range(0, 100, 10)]
    assert classify_points(layer, [(45, 1), (45, 8), (120, 0)]) == [True, False, False]


def test_intraepithelial_excludes_lumen_and_stroma_between_glands():
    glands = np.vstack([build_ring(center_x, radius, 40) for center_x in (-59, 59) for radius in (42, 50)])
    septum = [(0, y) for y in range(-48, 49, 12)]
    assert classify_points(glands, [(-105, 3), (59, 0), *septum]) == [True] + [False] * (1 + len(septum))
    assert classify_points(glands, [(0, 1)]) == [True]  # Without the other nuclei, the septum is not detected.


@given(seeds, st.integers(1, 60))
def test_hotspot_matches_reference(seed, count):
    points = np.random.default_rng(seed).uniform(0, 1200, (count, 2))
    hotspot = find_hotspot(*points.T)
    assert hotspot.nucleus_count == reference.compute_hotspot_count(points)
    assert hotspot.nucleus_count == reference.count_in_fields([(hotspot.x, hotspot.y)], points)


def test_distances_include_their_limits():
    assert find_hotspot(np.array([0.0, 550]), np.zeros(2)) == (2, 275, 0)
    assert find_hotspot(np.array([0.0, 550.01]), np.zeros(2)).nucleus_count == 1
    x = np.array([0.1, 50.1, 100.11])
    assert count_neighbors(x, np.zeros(3), np.ones(3), np.zeros(3), 1, 50.0).ravel().tolist() == [1, 1, 0]


@pytest.mark.parametrize(("seed", "mpp_xy"), [(0, (0.5, 0.5)), (1, (0.45, 0.6))])
def test_tables_match_reference(tmp_path, seed, mpp_xy):
    rng, radii, size = np.random.default_rng(seed), (20, 120), 64 * CELL_SIZE
    mask = rng.random((64, 64)) < 0.9
    mask[:, 30:41] = False
    parts = {}
    for name in "a", "b":
        points = rng.uniform(0, size, (1300, 2))
        points = points[mask[tuple(points.T[::-1].astype(int) // CELL_SIZE)]]
        class_ids = rng.choice([1, 2, 3], len(points), p=(0.7, 0.25, 0.05))
        directory = write_result(tmp_path / name, points, class_ids, mask, class_names=CLASS_NAMES, mpp_xy=mpp_xy)
        table = reference.annotate_nuclei(pd.read_csv(directory / "nuclei.csv"), mpp_xy, radii)
        assert table["fragment_id"].nunique() == 2 and table[table["class"] != "epithelial"]["inside"].any()
        tumor, stroma, extra = (build_random_polygon(rng, size) for _ in range(3))
        glass = shapely.box(31 * CELL_SIZE, 5, 39 * CELL_SIZE, 500)
        annotations = [("Tumor", tumor), ("Stroma", stroma), ("Tumor", extra), ("Glass", glass)]
        write_regions(tmp_path / "regions" / f"{name}.geojson", annotations)
        geometries = {"all": shapely.box(0, 0, size, size), "Tumor": tumor | extra, "Stroma": stroma, "Glass": glass}
        halves = shapely.box(0, 0, 35 * CELL_SIZE, size), shapely.box(35 * CELL_SIZE, 0, size, size)
        for region, geometry in (geometries | {"fragment_1": halves[0], "fragment_2": halves[1]}).items():
            area_mm2 = reference.compute_tissue_area(mask, CELL_SIZE, geometry) * np.prod(mpp_xy) / 1e6
            parts[name, region] = table[shapely.intersects_xy(geometry, table["x"], table["y"])], area_mm2
    (tmp_path / "sheet.csv").write_text("name,patient\na,007\nb,007\n")
    tables = measure_results(
        tmp_path,
        regions=tmp_path / "regions",
        sample_sheet=tmp_path / "sheet.csv",
        fragments=True,
        neighbor_radii_um=radii,
    )

    def assert_row_matches(row, region_parts):
        tables, areas = zip(*region_parts, strict=True)
        expected = reference.compute_row(pd.concat(tables), sum(areas), row["class"], CLASS_NAMES, radii)
        points = [table[table["class"] == row["class"]][["x_um", "y_um"]].to_numpy() for table in tables]
        expected["hotspot_count"] = max(map(reference.compute_hotspot_count, points))
        measured = {column: row[column] for column in row if column in expected}
        assert measured == pytest.approx(expected, abs=2e-6, rel=1e-6, nan_ok=True)
        center = np.multiply([(row["hotspot_x"], row["hotspot_y"])], mpp_xy)
        hotspot_points = points[row.get("hotspot_name") == "b"]
        assert reference.count_in_fields(center, hotspot_points) == row["hotspot_count"]

    assert len(tables.inputs) == 2 * 6 * 3 and len(tables.patients) == 4 * 3
    for row in tables.inputs.to_dict("records"):
        assert_row_matches(row, [parts[row["name"], row["region"]]])
    (wide_row,) = tables.patients_wide.to_dict("records")
    for row in tables.patients.to_dict("records"):
        assert_row_matches(row, [parts[name, row["region"]] for name in "ab"])
        assert row["patient"] == wide_row["patient"] == "007"
        assert wide_row[f"{row['region']}__tissue_mm2"] == row["tissue_mm2"]
        for column in "nucleus_count", "per_mm2", "solidity_std":
            assert wide_row[f"{row['region']}__{row['class']}__{column}"] == pytest.approx(row[column], nan_ok=True)


@pytest.mark.parametrize("mpp_xy", [(0.5, 0.5), (0.25, 0.4)])
def test_margins_are_bands_along_the_drawn_border(tmp_path, mpp_xy):
    points = np.random.default_rng(0).uniform(0, 1024, (2000, 2)).round(2)
    write_result(tmp_path / "a", points, [2] * 2000, np.ones((64, 64), bool), mpp_xy=mpp_xy)
    tumor = shapely.box(-400, 300, 700, 800).difference(shapely.box(300, 500, 400, 600))
    path = write_regions(tmp_path / "regions.geojson", [("Tumor", tumor)])
    tables = measure_results(tmp_path, regions=path, margin_um=20)
    rows = tables.inputs[tables.inputs["class"] == "epithelial"].set_index("region")
    border_um = shapely.transform(tumor.boundary, lambda vertices: vertices * mpp_xy)
    grid = np.mgrid[1:1024:4, 2:1024:4].reshape(2, -1).T + np.random.default_rng(1).uniform(-1, 1, (256**2, 2))
    for region, is_inner in ("Tumor_inner_margin", True), ("Tumor_outer_margin", False):
        is_in_band = [
            shapely.dwithin(border_um, shapely.points(xy * mpp_xy), 20) & (shapely.contains_xy(tumor, xy) == is_inner)
            for xy in (points, grid)
        ]
        assert rows.loc[region, "nucleus_count"] == is_in_band[0].sum()
        assert rows.loc[region, "tissue_mm2"] == pytest.approx(
            is_in_band[1].mean() * rows["tissue_mm2"]["all"], rel=0.02
        )
    features = json.loads(tables.get_regions_path("a").read_text())["features"]
    assert [feature["properties"]["name"] for feature in features] == list(rows.index[1:])


def test_region_area_excludes_unusable_and_unpredicted_tissue(tmp_path):
    codes = np.full((10, 10), 255, np.uint8)
    codes[:2], codes[2:, 6:] = 120, 30  # Blurred, and outside the predicted region.
    files = ["nuclei.parquet", "tissue.png", "region.geojson"]
    write_result(tmp_path / "a", [], [], codes, files=files, tissue_mm2=100 * 128 / 4e6)
    write_regions(tmp_path / "a" / "region.geojson", [("ROI", shapely.box(0, 0, 100, 160))])
    path = write_regions(tmp_path / "regions.geojson", [("Tumor", shapely.box(90, 0, 150, 100))])
    areas = measure_results(tmp_path, regions=path).inputs.groupby("region")["tissue_mm2"].first()
    assert areas.to_dict() == pytest.approx({"all": 100 * 128 / 4e6, "Tumor": 10 * 68 / 4e6})
