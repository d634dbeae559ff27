"""The mask of usable tissue: glass, artifacts, fragments and regions."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import FAST, ROOT, make_feature, make_square, read_result_json, save_image, write_slide

from nucensus.errors import InputError
from nucensus.formats.annotations import read_named_regions
from nucensus.formats.slides import open_image_source
from nucensus.formats.tissue_files import read_tissue_mask
from nucensus.imaging.sources import ArraySource
from nucensus.imaging.tissue_mask import CellCode, TissueMask
from nucensus.inference import artifact_detection
from nucensus.inference.inspection import inspect_source
from nucensus.inference.tissue_detection import classify_cells, compute_absorbance

MM2_PER_PIXEL = 0.5**2 / 1e6
SECTION_MM2 = 512**2 * MM2_PER_PIXEL


def place_on_glass(tissue, color=(242, 242, 242), offset=256):
    """Return a 1024-px image with a 512-px section at ``offset``."""
    rgb = np.full((1024, 1024, 3), color, np.uint8)
    rgb[offset : offset + 512, offset : offset + 512] = tissue[:512, :512]
    return rgb


def draw_ring(rgb, color, radius, width, opacity=0.85):
    return cv2.addWeighted(cv2.circle(rgb.copy(), (512, 512), radius, color, width), opacity, rgb, 1 - opacity, 0)


def detect_tissue(rgb, mpp=0.5, **options):
    return inspect_source(ArraySource(rgb), mpp, **options).tissue


def compute_density(nuclei):
    return sum(nuclei.counts.values()) / nuclei.tissue_mm2


@pytest.fixture(scope="module")
def clean_density(model, tissue):
    return compute_density(model.predict(place_on_glass(tissue)))


@pytest.mark.parametrize("color", [(189, 184, 177), (243, 228, 238), (243, 228, 206), (215, 218, 236), (255,) * 3])
@pytest.mark.parametrize("offset", [256, 261])
def test_tinted_glass_is_not_tissue(tissue, color, offset):
    pasted = place_on_glass(tissue, color, offset)
    illuminated = (place_on_glass(tissue, (255, 255, 255), offset) * np.divide(color, 255)).astype(np.uint8)
    for rgb in pasted, illuminated:
        assert detect_tissue(rgb).area_mm2 == pytest.approx(SECTION_MM2, rel=0.04)


@pytest.mark.parametrize("padding", [0, 255])
def test_padding_beside_tinted_glass_is_not_tissue(tissue, padding):
    rgb = np.pad(place_on_glass(tissue, (243, 228, 206)), ((0, 0), (0, 1024), (0, 0)), constant_values=padding)
    assert detect_tissue(rgb).area_mm2 == pytest.approx(SECTION_MM2, rel=0.04)


def test_pale_fat_is_tissue():
    thumbnail = np.full((200, 200, 3), (232, 228, 235), np.uint8)
    thumbnail[100:181:10, 20:101] = thumbnail[100:181, 20:101:10] = 230, 217, 231
    usable = classify_cells(compute_absorbance(thumbnail), 8) == CellCode.USABLE
    assert usable[100:181, 20:101].all() and usable.sum() == 81**2


def test_pale_mucus_is_tissue(tissue):
    rgb = place_on_glass(tissue)
    rgb[256:768, 768:] = np.add((226, 222, 236), np.random.default_rng(0).normal(0, 4, (512, 256, 1)))
    assert detect_tissue(rgb).area_mm2 == pytest.approx(1.5 * SECTION_MM2, rel=0.04)


@pytest.mark.parametrize("color", [(30, 60, 170), (20, 120, 60), (20, 20, 20), (210, 30, 30), (110, 40, 140)])
def test_pen_is_excluded_from_counts_and_area(model, tissue, clean_density, color):
    rgb = draw_ring(place_on_glass(tissue), color, 440, 70)
    mask = detect_tissue(rgb)
    assert mask.area_mm2 == pytest.approx(SECTION_MM2, rel=0.04)
    assert mask.excluded_mm2["pen"] == pytest.approx(2 * np.pi * 440 * 70 * MM2_PER_PIXEL, rel=0.3)
    assert compute_density(model.predict(rgb)) == pytest.approx(clean_density, rel=0.05)


@pytest.mark.parametrize(("color", "width", "cause"), [((70, 70, 70), 10, "bubble"), ((20, 130, 110), 50, "pen")])
def test_mark_across_tissue_is_excluded(tissue, color, width, cause):
    mask = detect_tissue(draw_ring(place_on_glass(tissue), color, 150, width))
    angles = np.linspace(0, 2 * np.pi, 200)
    assert mask.contains_points(512 + 150 * np.cos(angles), 512 + 150 * np.sin(angles)).mean() < 0.05
    assert mask.excluded_mm2[cause] > 0.5 * 2 * np.pi * 150 * width * MM2_PER_PIXEL
    # Cells that are partly covered are excluded too, up to one on each side of the stroke.
    assert mask.area_mm2 > SECTION_MM2 - 2 * np.pi * 150 * (width + 2 * 16) * MM2_PER_PIXEL


@pytest.mark.parametrize("blur", [lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 3), lambda rgb: cv2.blur(rgb, (15, 15))])
def test_blurred_area_is_excluded_from_counts_and_area(model, tissue, clean_density, blur):
    rgb = place_on_glass(tissue)
    rgb[:512] = blur(rgb)[:512]
    # The blurred half is 16 x 32 cells, and its outline may be off by one cell.
    assert 14 * 30 <= detect_tissue(rgb).excluded_mm2["blur"] / (16**2 * MM2_PER_PIXEL) <= 18 * 34
    assert compute_density(model.predict(rgb)) == pytest.approx(clean_density, rel=0.05)


@pytest.mark.parametrize(("color", "width"), [((240, 150, 190), 80), ((150, 100, 190), 60), ((240, 220, 40), 160)])
def test_pale_pen_beside_tissue_adds_no_area(tissue, color, width):
    rgb = draw_ring(place_on_glass(tissue), color, 460, width)
    assert detect_tissue(rgb).area_mm2 == pytest.approx(SECTION_MM2, rel=0.04)


def test_artifacts_do_not_depend_on_block_size(tissue, monkeypatch):
    rgb = draw_ring(place_on_glass(tissue), (30, 60, 170), 250, 40)
    expected_codes = detect_tissue(rgb).codes
    monkeypatch.setattr(artifact_detection, "_BLOCK_UM", 150)
    assert (detect_tissue(rgb).codes != expected_codes).mean() < 0.002


def test_real_margin_ink_is_excluded(shared):
    with open_image_source(shared / "slides" / "CMU-1-Small-Region.svs") as source:
        mask = inspect_source(source, source.mpp).tissue
        red, green, _ = cv2.split(source.read(0, 0, 0, *source.shape).astype(np.int16))
    # The opening keeps the specks that are large enough to be outlined as nuclei.
    y, x = np.nonzero(cv2.morphologyEx(np.uint8(green - red > 50), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)))
    assert len(x) > 500 and mask.contains_points(x, y).mean() < 0.2


@pytest.mark.parametrize(("gap_um", "core_count"), [(100, 2), (75, 3)])
def test_tma_cores_are_separate_fragments(run, tmp_path, tissue, gap_um, core_count):
    radius, pitch = 180, 360 + 2 * gap_um
    is_core = cv2.circle(np.zeros((pitch, pitch), np.uint8), (pitch // 2,) * 2, radius, 1, -1) > 0
    rgb = np.tile(np.where(is_core[..., None], tissue[:pitch, :pitch], np.uint8(242)), (1, core_count, 1))
    assert run("predict", write_slide(tmp_path / "a.tif", rgb, 0.5), "-o", tmp_path / "out", *FAST).status == 0

    directory, core_area = tmp_path / "out" / "a", np.pi * radius**2
    assert read_result_json(directory)["tissue_mm2"] == pytest.approx(core_count * core_area * MM2_PER_PIXEL, rel=0.05)
    outlines, nuclei = read_named_regions(directory / "tissue.geojson"), pd.read_csv(directory / "nuclei.csv")
    assert len(outlines) == nuclei.fragment_id.nunique() == core_count
    for fragment_id, group in nuclei.groupby("fragment_id"):
        assert (group.x // pitch).nunique() == 1
        assert outlines[f"fragment_{fragment_id}"].contains(shapely.Point(group.x.mean(), group.y.mean()))


def test_lumen_near_another_fragment_is_filled():
    absorbance = np.zeros((50, 100), np.uint8)
    absorbance[5:45, 5:45] = absorbance[5:45, 55:95] = 100
    expected = absorbance > 0
    absorbance[20:32, 30:42] = 0
    assert np.array_equal(classify_cells(absorbance, 8) == CellCode.USABLE, expected)


def test_region_restricts_counts_and_area(run, tmp_path, tissue, model):
    features = [make_feature(make_square(100, 50, 300)), make_feature(make_square(100, 50, 100), "Ignore*")]
    (tmp_path / "regions").mkdir()
    (tmp_path / "regions" / "a.geojson").write_text(json.dumps(features))
    save_image(tissue, tmp_path / "a.png")
    result = run("predict", tmp_path / "a.png", "-o", tmp_path / "out", *FAST, "--region", tmp_path / "regions")
    assert result.status == 0
    inside_query = "100 <= x <= 400 and 50 <= y <= 350 and not (x < 200 and y < 150)"
    expected = model.predict(tissue).to_dataframe().query(inside_query)
    assert pd.read_csv(tmp_path / "out" / "a" / "nuclei.csv").x.tolist() == expected.x.tolist()
    record = read_result_json(tmp_path / "out" / "a")
    assert record["region_mm2"] == (300**2 - 100**2) * MM2_PER_PIXEL
    assert record["tissue_mm2"] == pytest.approx(record["region_mm2"], rel=0.01)


@pytest.mark.parametrize("region", [shapely.box(0, 0, 512, 1024), shapely.Point(256, 256).buffer(200)])
def test_glass_inside_region_is_not_tissue(tissue, region):
    mask = detect_tissue(place_on_glass(tissue), region=region)
    expected_mm2 = region.intersection(shapely.box(256, 256, 768, 768)).area * MM2_PER_PIXEL
    assert mask.area_mm2 == pytest.approx(expected_mm2, rel=0.04)
    assert mask.area_mm2 + sum(mask.excluded_mm2.values()) == pytest.approx(region.area * MM2_PER_PIXEL)


@given(seed=st.integers(0, 1000), shape=st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_fragment_outlines_ids_and_areas_agree(seed, shape):
    rng = np.random.default_rng(seed)
    codes = rng.choice(np.uint8(list(CellCode)), shape, p=(0.7, 0.02, 0.02, 0.02, 0.04, 0.2))
    mask = TissueMask(codes, 64, (shape[0] * 64, shape[1] * 64), 0.5)
    outlines = mask.trace_fragments()
    outline_areas = {fragment_id: outline.area * MM2_PER_PIXEL for fragment_id, outline in outlines.items()}
    assert outline_areas == pytest.approx(mask.compute_fragment_areas_mm2())
    x, y = rng.random((2, 200)) * np.array(mask.shape[::-1])[:, None]
    fragment_ids = mask.get_fragment_ids(x, y)
    assert fragment_ids[mask.contains_points(x, y)].all()
    for fragment_id, outline in outlines.items():
        assert outline.is_valid and (fragment_ids[shapely.contains_xy(outline, x, y)] == fragment_id).all()


def test_version_1_mask_gives_recorded_area():
    directory = ROOT / "test" / "fixtures" / "v1" / "results" / "slide"
    record = read_result_json(directory)
    shape = record["height"], record["width"]
    mask = read_tissue_mask(directory / "tissue.png", record["thumbnail_scale"], shape, record["mpp"])
    assert mask.area_mm2 == pytest.approx(record["tissue_mm2"])


@pytest.mark.parametrize(("size", "level", "expected_message"), [(30, 255, "does not fit"), (10, 7, "gray levels")])
def test_edited_mask_is_rejected(tmp_path, size, level, expected_message):
    Image.new("L", (size, size), level).save(tmp_path / "tissue.png")
    with pytest.raises(InputError, match=expected_message):
        read_tissue_mask(tmp_path / "tissue.png", 16, (160, 160), 0.5)
