"""The per-nucleus features and files of a result."""

import csv
import json
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.measure import label, regionprops
from support import ROOT, read_directory_files, save_image
from synthetic_results import build_tile

from nucensus.conic import CLASSES
from nucensus.errors import InputError
from nucensus.formats import geojson, geoparquet
from nucensus.formats.nuclei_text import NucleiTextEncoder
from nucensus.postprocessing.region_properties import TileFrame, build_tile_detections, compute_region_properties
from nucensus.postprocessing.segmentation import InstanceSegmentation
from nucensus.results.nuclei_reader import build_nuclei_table, iterate_outlines, read_nuclei_table
from nucensus.results.nuclei_writer import NucleiWriter

CLASS_NAMES = ("=A1", 'say "a", {b}\\', "µ")
seeds = st.integers(0, 2**32 - 1)


def measure_instances(instances):
    return compute_region_properties(
        instances.astype(np.int32), np.zeros((3, *instances.shape), np.uint8), np.ones(instances.shape, np.float32)
    )


def build_tiles(scale=1):
    """Return six rows of one tile each, of which the third is empty."""
    rng, tiles = np.random.default_rng(0), []
    for row, count in enumerate([30, 45, 0, 7, 60, 21]):
        points = (rng.uniform(10, 90, (count, 2)) + np.array([0, 100 * row])).round(2)
        tile = build_tile(points, rng.integers(1, 4, count), np.ones(count, np.int32), 3, rng, row)
        tiles.append(tile._replace(corners=(tile.corners * scale).round(2)))
    return tiles


def write_tiles(directory, tiles, resume_state=None, *, finish=True):
    """Write ``tiles`` from the row at which the writer resumes, and return that row and the saved states."""
    directory.mkdir(exist_ok=True)
    states = []
    with closing(NucleiWriter(directory, CLASS_NAMES, resume_state or {}, states.append)) as writer:
        for tile in tiles[writer.first_row :]:
            writer.add_tile(tile)
        if finish:
            writer.finish()
    return writer.first_row, json.loads(json.dumps(states))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(geoparquet, "ROW_GROUP_SIZE", 32)
    monkeypatch.setattr(geojson, "_BLOCK_BYTES", 3000)


def test_map_table_polygons_and_api_agree(predict, tmp_path, tissue, model):
    image = tissue[:400, :500]
    save_image(image, tmp_path / "in" / "a.png")
    assert predict("--tile-size", 256).status == 0
    directory, nuclei = tmp_path / "out" / "a", model.predict(image, tile_size=256)
    instances, table = tifffile.imread(directory / "instances.tif"), pd.read_csv(directory / "nuclei.csv")
    features = json.loads((directory / "nuclei.geojson").read_text())["features"]
    assert np.array_equal(instances, nuclei.instances) and instances.dtype == np.int32
    assert np.array_equal(tifffile.imread(directory / "classes.tif"), nuclei.classes)
    pd.testing.assert_frame_equal(table, nuclei.to_dataframe().astype({"class": str}), check_dtype=False)
    pd.testing.assert_frame_equal(read_nuclei_table(directory, CLASSES), nuclei.to_dataframe())
    assert table.id.tolist() == [feature["id"] for feature in features] == list(range(1, instances.max() + 1))
    assert table["class"].tolist() == [feature["properties"]["classification"]["name"] for feature in features]
    assert np.array_equal(table.area_um2, np.bincount(instances.ravel())[1:] / 4)
    polygons = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert np.abs(shapely.get_coordinates(shapely.centroid(polygons)) - table[["x", "y"]].to_numpy()).max() < 0.5
    assert all(map(np.array_equal, nuclei.outlines, map(shapely.get_coordinates, polygons)))
    assert nuclei.outlines[0].dtype == np.int32

    probabilities = table[[f"probability_{name}" for name in CLASSES]].to_numpy()
    assert probabilities.sum(1) == pytest.approx(1, abs=0.004)
    assert np.array_equal(probabilities[table.index, table["class"].map(CLASSES.index)], probabilities.max(1))
    regions = regionprops(instances)
    assert table.perimeter_um.tolist() == pytest.approx([r.perimeter_crofton / 2 for r in regions], abs=0.006)
    assert table.major_axis_um.tolist() == pytest.approx([r.axis_major_length / 2 for r in regions], abs=0.006)
    assert Image.open(directory / "overlay.png").size == image.shape[1::-1]
    (row,) = csv.DictReader((tmp_path / "out" / "counts.csv").read_text().splitlines())
    assert {name: int(row[name]) for name in nuclei.counts} == nuclei.counts


@given(seeds, st.booleans())
def test_shape_features_match_reference(seed, is_connected):
    values = np.random.default_rng(seed).integers(0, 3, (11, 14))
    instances = label(values, connectivity=1) if is_connected else values
    measured = measure_instances(instances)
    rows, columns = np.indices(instances.shape)
    for index, region in enumerate(regionprops(instances)):
        assert measured.perimeter[index] == pytest.approx(region.perimeter_crofton)
        assert measured.major_axis[index] == pytest.approx(region.axis_major_length, abs=1e-6)
        assert measured.minor_axis[index] == pytest.approx(region.axis_minor_length, abs=1e-6)
        hull = shapely.MultiPoint(region.coords).convex_hull
        assert measured.solidity[index] == region.area / shapely.intersects_xy(hull, rows, columns).sum()
        if region.eccentricity > 0.01:
            major_axis = np.linalg.eigh(np.cov(region.coords.T[::-1]))[1][:, 1]
            angle = measured.orientation[index]
            assert abs(major_axis @ (np.cos(angle), np.sin(angle))) == pytest.approx(1)


def test_first_eight_columns_keep_the_bytes_of_version_1(patch):
    directory = ROOT / "test" / "fixtures" / "v1" / "results" / "image"
    instances, table = tifffile.imread(directory / "instances.tif"), pd.read_csv(directory / "nuclei.csv")
    scores = np.eye(len(CLASSES))[table["class"].map(CLASSES.index)] * table[["confidence"]].to_numpy()
    frame = TileFrame(0, 0, 0, (slice(0, 256), slice(0, 256)), (1, 1), 0.5)
    probability = np.ones(instances.shape, np.float32)
    tile = build_tile_detections(InstanceSegmentation(instances, scores), patch.transpose(2, 0, 1), probability, frame)
    encoder = NucleiTextEncoder(CLASSES)
    text = encoder.csv_header + encoder.encode_csv_rows(1, tile.classes, tile.stack_columns())
    expected_lines = (directory / "nuclei.csv").read_bytes().splitlines()
    assert [b",".join(line.split(b",")[:8]) for line in text.splitlines()] == expected_lines


def test_disc_has_circularity_and_solidity_1():
    measured = measure_instances(np.hypot(*np.mgrid[-10:11, -10:11]) < 7.3)
    assert 4 * np.pi * measured.area / measured.perimeter**2 == pytest.approx([1], abs=0.05)
    assert measured.solidity == 1


@given(st.lists(st.floats(-1e7, 1e7), min_size=13, max_size=13), st.integers(1, 2**31 - 1))
def test_csv_numbers_equal_repr(numbers, first_id):
    decimals = [3, 2, 2, 2, 3, 3, 2, 2, 2, 3, 1, 0, 3]
    values = [float(np.round(number, count)) for number, count in zip(numbers, decimals, strict=True)]
    values[11] = abs(int(values[11]))
    line = NucleiTextEncoder(["a"]).encode_csv_rows(first_id, np.array([1]), np.array([values]))
    assert bytes(line).decode() == ",".join(map(str, [first_id, "a", *values])) + "\n"


@pytest.mark.parametrize("scale", [1, 1.901])
def test_parquet_and_text_files_hold_the_same_table(tmp_path, scale):
    tiles = build_tiles(scale)
    write_tiles(tmp_path, tiles)
    expected = build_nuclei_table(tiles, CLASS_NAMES, outlines=True)
    bounds = (20, 120, 70, 330)
    expected_ids = expected["id"][shapely.intersects(expected["geometry"].to_numpy(), shapely.box(*bounds))].tolist()
    for _ in "parquet", "text":
        pd.testing.assert_frame_equal(read_nuclei_table(tmp_path, CLASS_NAMES, outlines=True), expected)
        assert read_nuclei_table(tmp_path, CLASS_NAMES, columns=["x"], bounds=bounds)["id"].tolist() == expected_ids
        corners = [outlines.corners for outlines in iterate_outlines(tmp_path)]
        assert len(corners) > 1 and np.array_equal(np.vstack(corners), np.vstack([tile.corners for tile in tiles]))
        (tmp_path / "nuclei.parquet").unlink(missing_ok=True)


def test_geopandas_queries_the_parquet_file_by_area(tmp_path):
    import geopandas

    write_tiles(tmp_path, build_tiles())
    frame = geopandas.read_parquet(tmp_path / "nuclei.parquet", bbox=(0, 300, 100, 400))
    assert frame["id"].tolist() == list(range(76, 83)) and frame.crs is None and frame.is_valid.all()
    metadata = pq.read_metadata(tmp_path / "nuclei.parquet")
    last_group = metadata.row_group(metadata.num_row_groups - 1)
    assert metadata.num_row_groups == 6 and last_group.column(last_group.num_columns - 3).statistics.min > 500


@pytest.mark.parametrize("scale", [1, 1.901])
def test_resumed_files_equal_uninterrupted_files(tmp_path, scale):
    tiles = build_tiles(scale)
    write_tiles(tmp_path / "expected", tiles)
    for row in range(1, 5):
        _, states = write_tiles(tmp_path / f"{row}", tiles[:5], finish=False)
        assert write_tiles(tmp_path / f"{row}", tiles, states[row - 1])[0] == row
        assert read_directory_files(tmp_path / f"{row}") == read_directory_files(tmp_path / "expected")


@pytest.mark.parametrize("damage", [lambda text: text[:300], lambda text: text.replace(b",perimeter_um", b"\n" * 13)])
def test_truncated_or_outdated_partial_file_restarts_at_row_0(tmp_path, damage):
    write_tiles(tmp_path / "expected", build_tiles())
    _, states = write_tiles(tmp_path / "resumed", build_tiles(), finish=False)
    (path,) = (tmp_path / "resumed").glob("*nuclei.csv*")
    path.write_bytes(damage(path.read_bytes()))
    assert write_tiles(tmp_path / "resumed", build_tiles(), states[-1])[0] == 0
    assert read_directory_files(tmp_path / "resumed") == read_directory_files(tmp_path / "expected")


def test_parquet_write_error_reaches_the_caller(tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(geoparquet.GeoParquetWriter, "add_rows", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_tiles(tmp_path, build_tiles())
    assert not (tmp_path / "nuclei.csv").exists()


def test_result_without_nuclei_is_read_back(tmp_path):
    write_tiles(tmp_path, [])
    for _ in "parquet", "text":
        table = read_nuclei_table(tmp_path, CLASS_NAMES, outlines=True, bounds=(0, 0, 9, 9))
        assert table.empty and list(table) == list(build_nuclei_table([], CLASS_NAMES, outlines=True))
        (tmp_path / "nuclei.parquet").unlink(missing_ok=True)


def test_sorted_table_and_reindented_outlines_are_joined_by_id(tmp_path):
    directory = shutil.copytree(ROOT / "test" / "fixtures" / "v1" / "results" / "image", tmp_path / "image")
    expected = read_nuclei_table(directory, CLASSES, outlines=True)
    pd.read_csv(directory / "nuclei.csv").sort_values("area_um2").iloc[:, ::-1].to_csv(directory / "nuclei.csv")
    collection = json.loads((directory / "nuclei.geojson").read_text())
    collection["features"].reverse()
    collection["crs"] = {"properties": {"name": "pixels"}}
    (directory / "nuclei.geojson").write_text(json.dumps(collection, indent=4, sort_keys=True))
    pd.testing.assert_frame_equal(read_nuclei_table(directory, CLASSES, outlines=True), expected)

    del collection["features"][0]
    (directory / "nuclei.geojson").write_text(json.dumps(collection))
    with pytest.raises(InputError, match="no outline, such as id 120"):
        read_nuclei_table(directory, CLASSES, outlines=True)
    with pytest.raises(InputError, match="class 'connective' is not one of"):
        read_nuclei_table(directory, CLASSES[:-1])
