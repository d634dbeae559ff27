"""Reading QuPath's GeoJSON annotations and regions."""

import gzip
import json
import zipfile

import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_feature, make_square

from nucensus.errors import InputError
from nucensus.formats import annotations
from nucensus.formats.annotations import clip_region, read_annotations, read_named_regions, read_region

TUMOR = make_feature(make_square(0, 0, 100), "Tumor")
RING = [[200, 0], [250, 0], [250, 50], [200, 50], [200, 0]]


@pytest.fixture
def write_geojson(tmp_path):
    def write(*features):
        path = tmp_path / "a.geojson"
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return path

    return write


def build_feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def read_region_areas(path):
    return {name: geometry.area for name, geometry in read_named_regions(path).items()}


@pytest.mark.parametrize(
    "feature",
    [
        make_feature(make_square(0, 0, 500), kind="tile"),
        make_feature(make_square(0, 0, 500), kind="cell"),
        build_feature(make_square(0, 0, 500)) | {"id": "PathTileObject"},
        make_feature(make_square(0, 0, 500), "Region*"),
        build_feature(make_square(50, 50, 500), classification={"names": ["Tumor", "Necrosis*"]}),
        make_feature({"type": "MultiPoint", "coordinates": [[300, 300]]}, "Tumor"),
        build_feature(None, objectType="root"),
    ],
)
def test_region_omits_tiles_detections_points_and_ignored_classes(write_geojson, feature):
    assert read_region_areas(write_geojson(TUMOR, feature)) == {"Tumor": 100**2}


def test_regions_merge_by_class_and_subtract_ignore_class(write_geojson):
    path = write_geojson(
        TUMOR,
        make_feature(make_square(50, 0, 100), "Tumor"),
        build_feature(make_square(300, 0, 10), name="margin"),
        build_feature(make_square(400, 0, 20)),
        make_feature(make_square(0, 0, 10), "Ignore*"),
    )
    assert read_region_areas(path) == {"Tumor": 150 * 100 - 10**2, "margin": 10**2, "unclassified": 20**2}


@pytest.mark.parametrize("type_property", [{"objectType": "tmaCore"}, {"object_type": "tma_core"}])
def test_each_present_tma_core_is_a_region(write_geojson, type_property):
    path = write_geojson(
        build_feature(make_square(0, 0, 10), name="A-1", classification={"name": "Tumor"}, **type_property),
        build_feature(make_square(20, 0, 10), name="A-2", isMissing=True, **type_property),
        build_feature(make_square(40, 0, 20), name="A-3", isMissing=False, **type_property),
    )
    assert read_region_areas(path) == {"A-1": 100, "A-3": 400}


@pytest.mark.parametrize(
    "feature",
    [
        make_feature({"type": "LineString", "coordinates": RING}),
        make_feature({"type": "MultiLineString", "coordinates": [RING]}),
        build_feature(make_square(200, 0, 50)) | {"id": "tumour cells"},
        build_feature(make_square(200, 0, 50)) | {"id": "detection area"},
        make_feature({"type": "Polygon", "coordinates": [[[*point, 7] for point in RING]]}),
    ],
)
def test_region_includes_closed_polylines_and_free_text_ids(write_geojson, feature):
    assert read_region(write_geojson(TUMOR, feature)).area == 100**2 + 50**2


def test_open_polyline_is_named_in_error(write_geojson):
    with pytest.raises(InputError, match=r"annotation 2 \('Stroma'\) is an open line"):
        read_region(write_geojson(TUMOR, make_feature({"type": "LineString", "coordinates": RING[:-1]}, "Stroma")))


def test_self_intersecting_outline_keeps_both_lobes(write_geojson):
    bow_tie = {"type": "Polygon", "coordinates": [[[0, 0], [10, 10], [10, 0], [0, 10], [0, 0]]]}
    assert read_region(write_geojson(make_feature(bow_tie))).area == 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_windows_encodings_give_same_regions(tmp_path, encoding):
    text = json.dumps([make_feature(make_square(0, 0, 100), "Épithélium")], ensure_ascii=False, indent=2)
    (tmp_path / "a.json").write_text(text, encoding=encoding, newline="\r\n")
    assert read_region_areas(tmp_path / "a.json") == {"Épithélium": 100**2}


def test_legacy_code_page_is_named_in_error(tmp_path):
    text = json.dumps(make_feature(make_square(0, 0, 100), "Épithélium"), ensure_ascii=False)
    (tmp_path / "a.json").write_text(text, encoding="cp1252")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_region(tmp_path / "a.json")


def test_compressed_exports_are_read(tmp_path):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(json.dumps(TUMOR).encode()))
    with zipfile.ZipFile(tmp_path / "a.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.geojson", json.dumps(TUMOR))
        archive.writestr("__MACOSX/._a.geojson", "")
    assert read_region(tmp_path / "a.geojson.gz").area == read_region(tmp_path / "a.ZIP").area == 100**2
    with pytest.raises(InputError, match="is compressed"):
        read_region((tmp_path / "a.geojson.gz").rename(tmp_path / "a.geojson"))


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(annotations, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(b" " * 2**21 + b"[]"))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_annotations(tmp_path / "a.geojson.gz")


@pytest.mark.parametrize("origin", [(256, 256), (0, 150)])
def test_region_in_canvas_coordinates_is_rejected_with_origin(origin):
    y, x = origin
    with pytest.raises(InputError, match=f"origin x={x}, y={y}"):
        clip_region(shapely.box(x, y, x + 512, y + 512), (512, 512), origin)


@pytest.mark.parametrize("bounds", [(-20, -20, 300, 300), (-1000, -1000, 2000, 2000)])
def test_region_may_extend_past_image(bounds):
    expected = shapely.box(0, 0, min(512, bounds[2]), min(512, bounds[3]))
    assert clip_region(shapely.box(*bounds), (512, 512)).equals(expected)


KEYS = st.sampled_from(
    "type features geometry geometries coordinates properties classification name names objectType id "  # noqa: SIM905
    "nucleusGeometry childObjects isMissing".split()
)
GEOMETRY_TYPES = st.sampled_from(
    ["Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon", "GeometryCollection"]
)
NUMBERS = st.integers(0, 4) | st.floats() | st.integers()
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | GEOMETRY_TYPES | st.sampled_from(["tmaCore", "Ignore*", ""]),
    lambda children: st.lists(children, max_size=4) | st.dictionaries(KEYS, children, max_size=4),
    max_leaves=10,
)
LINES = st.lists(st.lists(st.integers(0, 4), min_size=2, max_size=2) | st.lists(NUMBERS, max_size=4), max_size=6)
GEOMETRIES = st.fixed_dictionaries(
    {"type": GEOMETRY_TYPES, "coordinates": LINES | st.lists(LINES | st.lists(LINES, max_size=2), max_size=2)}
)
FEATURES = st.fixed_dictionaries({"geometry": GEOMETRIES, "properties": st.dictionaries(KEYS, VALUES, max_size=3)})


def assert_region_or_input_error(path):
    try:
        region = clip_region(read_region(path), (100, 100))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert region.is_valid and 0 < region.area <= 100**2


@settings(max_examples=150)
@given(document=VALUES | st.lists(FEATURES | st.just(TUMOR), max_size=3))
def test_fuzzed_structure_gives_region_or_input_error(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "structure.geojson"
    path.write_text(json.dumps(document))
    assert_region_or_input_error(path)


@given(edits=st.lists(st.tuples(st.integers(0, 10**4), st.binary(max_size=3)), min_size=1, max_size=3))
def test_fuzzed_bytes_give_region_or_input_error(tmp_path_factory, edits):
    content = bytearray(json.dumps([TUMOR]).encode())
    for position, replacement in edits:
        index = position % len(content)
        content[index : index + 1] = replacement
    path = tmp_path_factory.getbasetemp() / "bytes.geojson"
    path.write_bytes(content)
    assert_region_or_input_error(path)


def test_deep_nesting_gives_input_error(tmp_path):
    (tmp_path / "a.json").write_text("[" * 5000 + "]" * 5000)
    with pytest.raises(InputError, match="recursion"):
        read_annotations(tmp_path / "a.json")
