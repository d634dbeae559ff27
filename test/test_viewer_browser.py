"""The viewer in a real Chromium. The tests are skipped without one on PATH."""

import io
import json
import shutil

import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image
from scipy import ndimage, signal
from support import save_image, write_slide
from synthetic_results import write_regions
from viewer_support import (
    ViewerPage,
    copy_version_1_results,
    launch_chromium,
    run_viewer_command,
    run_viewer_thread,
    user_directories,  # noqa: F401
)

import nucensus
from nucensus.results.corrections import read_corrections

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)>"
SCALES_BY_INPUT = {
    # Screen pixels per 0.5 µm. The last two are version 1 results, and `rotated` is in the turned frame.
    "20x": (0.25, 0.5, 1, 2, 4),
    "40x": (0.25, 0.5, 1, 1.5, 4),
    "plain": (0.5, 3),
    "exif": (1, 4),
    "rotated": (1, 4),
    "slide": (2,),
}


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def predicted_directory(tmp_path_factory, patch):
    """Version 2 results for each kind of input, beside the version 1 results."""
    directory = tmp_path_factory.mktemp("viewer")
    results_directory = copy_version_1_results(directory)
    inputs_directory = directory / "new"
    save_image(patch[:200], inputs_directory / "plain.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(np.rot90(patch[:200]), inputs_directory / "exif.jpg", exif=exif, quality=95)
    # The tissue lies across the corner of four viewer tiles.
    canvas = np.pad(patch, ((384, 0), (384, 0), (0, 0)), constant_values=245)
    write_slide(inputs_directory / "20x.svs", canvas, 0.499, kind="svs")
    write_slide(inputs_directory / "40x.tif", np.asarray(Image.fromarray(canvas).resize((1216, 1216))), 0.263)
    assert not nucensus.predict_files([inputs_directory], results_directory, weights="fast", device="cpu")
    return results_directory


@pytest.fixture
def results_directory(tmp_path):
    return copy_version_1_results(tmp_path)


def capture_map(viewer):
    return np.asarray(Image.open(io.BytesIO(viewer.page.locator("#map").screenshot())).convert("RGB"), float)


def measure_outline_offset(viewer, scale):
    """Return the screen offset (y, x) at which the drawn nuclei cover the darkest pixels, and their mean contrast."""
    with_outlines = capture_map(viewer)
    viewer.press_keys("h")
    image = capture_map(viewer)
    viewer.press_keys("h")
    drawn_mask = ndimage.binary_fill_holes(np.abs(with_outlines - image).max(2) > 20)
    assert drawn_mask.any()
    brightness = image.mean(2)
    darkness = ndimage.uniform_filter(brightness, int(24 * scale) | 1) - brightness
    scores = signal.correlate(np.pad(darkness, 12), drawn_mask.astype(float), "valid", "fft") / drawn_mask.sum()
    return np.subtract(np.unravel_index(scores.argmax(), scores.shape), 12), scores[12, 12]


def test_outlines_lie_on_their_nuclei_at_every_zoom(browser, predicted_directory):
    results = nucensus.read_results(predicted_directory)
    with run_viewer_thread(predicted_directory) as url, ViewerPage(browser, url, 730, 380) as viewer:
        for name, scales in SCALES_BY_INPUT.items():
            x, y = results[name].to_dataframe()[["x", "y"]].median()
            pixels_per_20x_pixel = round(0.5 / results[name].mpp)
            for scale in scales:
                viewer.open_input(name, f"x={x}&y={y}&scale={scale / pixels_per_20x_pixel}")
                viewer.page.locator(".stage > :not(#map)").evaluate_all("all => all.forEach(e => e.hidden = true)")
                offset, contrast = measure_outline_offset(viewer, scale)
                case = name, scale, offset, contrast
                assert np.abs(offset).max() <= max(1, scale) and contrast > 8, case


def test_mouse_corrections_survive_a_killed_server(browser, results_directory, user_directories):  # noqa: F811
    with (
        run_viewer_command(results_directory, user_directories) as (url, process),
        ViewerPage(browser, url, 1440, 900) as viewer,
    ):
        page = viewer.page
        page.goto(url)
        page.get_by_role("link", name="image").click()
        viewer.wait_until_idle()
        before = viewer.get_counts()
        nucleus = nucensus.read_results(results_directory)["image"].to_dataframe().iloc[60]
        page.mouse.move(*viewer.convert_to_screen(nucleus.x, nucleus.y))
        expect(page.locator("#tooltip")).to_contain_text(f"{nucleus['class']} · confidence {nucleus.confidence:.2f}")
        viewer.click_position(nucleus.x, nucleus.y)
        assert "id 61" in viewer.get_text("#selection-details")
        viewer.click_button("eosinophil")
        viewer.click_button("Missed")
        viewer.click_position(230, 130)
        viewer.click_button("neutrophil")
        viewer.click_button("Area")
        viewer.drag_lasso((2, 200), (120, 200), (120, 254), (2, 254))
        deleted_count = int(viewer.get_text("#selection-title").split()[0])
        viewer.click_button("Delete")
        viewer.click_button("Zoom in")
        counts, link = viewer.get_counts(), page.url
        assert (counts["eosinophil"], counts["neutrophil"]) == (1, 1) and deleted_count > 3
        assert sum(counts.values()) == sum(before.values()) + 1 - deleted_count
        assert f"include {deleted_count + 2} corrections" in viewer.get_text("#count-basis")

        process.kill()
        process.wait()
        viewer.click_button("Undo")
        assert "Not undone: The server does not respond" in viewer.get_text("#page-error")
        with run_viewer_command(results_directory, user_directories) as (second_url, _):
            assert second_url == url
            page.goto("about:blank")
            page.goto(link)
            viewer.wait_until_idle()
            assert (viewer.get_counts(), page.url) == (counts, link)
            assert nucensus.read_results(results_directory)["image"].counts == counts
            viewer.click_button("Undo")
            assert sum(viewer.get_counts().values()) == sum(before.values()) + 1


def press_tab_until(viewer, selector):
    for _ in range(60):
        viewer.page.keyboard.press("Tab")
        if viewer.page.locator(selector).evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab does not reach {selector}")


def test_keyboard_reaches_every_correction(browser, results_directory):
    table = nucensus.read_results(results_directory)["image"].to_dataframe().sort_values("confidence", kind="stable")
    with run_viewer_thread(results_directory) as url, ViewerPage(browser, url) as viewer:
        page = viewer.page
        page.goto(url)
        press_tab_until(viewer, "a[href$=image]")
        viewer.press_keys("Enter")
        press_tab_until(viewer, "#class-name")
        page.keyboard.type("mast cell")
        # The keys are sent without a pause, and each must apply to the nucleus after the one before.
        viewer.press_keys("Enter")
        viewer.press_keys("n", "7", "c", "x", "n", "1", "z")
        points = read_corrections(results_directory / "image").points
        assert points[["x", "y"]].to_numpy().tolist() == table[["x", "y"]].to_numpy()[:3].tolist()
        assert points["class"].tolist() == ["mast cell", table["class"].iloc[1], None]

        viewer.press_keys("Escape", "f")
        viewer.press_keys("m", "Shift+ArrowRight", "Enter", "5")
        added = read_corrections(results_directory / "image").points.iloc[-1]
        assert (added.action, added["class"], round(added.y)) == ("add", "eosinophil", 128) and 130 < added.x < 134
        viewer.press_keys("s", "Enter")
        assert viewer.get_text("#selection-title") == "eosinophil · added"

        lymphocyte_count = viewer.get_counts()["lymphocyte"]
        viewer.press_keys(
            "Shift+Digit3", "a", "Enter", "ArrowLeft", "ArrowLeft", "Enter", "ArrowUp", "ArrowUp", "Enter"
        )
        selected_count = int(viewer.get_text("#selection-title").split()[0])
        viewer.press_keys("1")
        counts = viewer.get_counts()
        assert counts["neutrophil"] == selected_count > 2 and counts["lymphocyte"] == lymphocyte_count

        viewer.press_keys("?")
        expect(page.get_by_role("dialog")).to_be_visible()
        viewer.press_keys("Escape")
        page.keyboard.press("]")
        expect(page.locator("#name")).to_have_text("rotated")
        viewer.click_button("+ mast cell")
        assert viewer.get_counts()["mast cell"] == 0


def test_two_tabs_share_corrections_and_undo_their_own(browser, results_directory):
    with (
        run_viewer_thread(results_directory) as url,
        ViewerPage(browser, url) as first,
        ViewerPage(browser, url) as second,
    ):
        first.open_input("image")
        second.open_input("image")
        first.press_keys("n", "1")
        second.press_keys("n", "5")
        expect(first.page.locator("#count-basis")).to_contain_text("2 corrections")
        first.press_keys("z")
    assert read_corrections(results_directory / "image").points["class"].tolist() == ["eosinophil"]


def test_names_stay_text_and_a_moved_input_is_relocated_on_a_phone(browser, results_directory, tmp_path, run):
    name = MARKUP + "&#?" + "n" * 50
    for other_name in "rotated", "image", "stack":
        shutil.rmtree(results_directory / other_name)
    (results_directory / "slide").rename(results_directory / name)
    regions_path = write_regions(tmp_path / "regions.geojson", [(MARKUP, shapely.box(100, 100, 300, 300))])
    assert run("measure", results_directory, "--regions", regions_path).status == 0
    (results_directory / "bad").mkdir()
    (results_directory / "bad/failure.json").write_text(
        json.dumps({"format_version": 2, "input": "b", "error": MARKUP})
    )
    (tmp_path / "inputs").rename(tmp_path / "moved")

    with run_viewer_thread(results_directory) as url, ViewerPage(browser, url, 390, 844) as viewer:
        page = viewer.page

        def check_page():
            assert page.locator("img[src=x]").count() == 0
            assert page.evaluate("() => document.documentElement.scrollWidth") == 390

        page.goto(url)
        expect(page.locator("#failure-list")).to_have_text(f"bad: {MARKUP}")
        expect(page.locator("#inputs summary")).to_have_text("input moved")
        check_page()
        page.get_by_role("link", name=name).click()
        page.locator("#input-path").fill(str(tmp_path / "moved/image.png"))
        page.keyboard.press("Enter")
        expect(page.locator("#relocation-status")).to_contain_text("content differs")
        check_page()
        page.locator("#input-path").fill(str(tmp_path / "moved/slide.tif"))
        with page.expect_navigation():
            page.keyboard.press("Enter")
        viewer.wait_until_idle()
        expect(page.locator("#relocation")).to_be_hidden()

        page.locator("#hotspot-list button").first.wait_for()
        page.mouse.move(*viewer.convert_to_screen(100, 250))
        expect(page.locator(".map-label")).to_have_text(MARKUP)
        page.locator("#class-name").fill(MARKUP)
        viewer.click_button("Add class")
        viewer.press_keys("n", "7")
        assert viewer.get_counts()[MARKUP] == 1 and viewer.get_text("#name") == name
        check_page()


def test_low_zoom_shows_density_and_a_true_scale_bar(browser, predicted_directory):
    with run_viewer_thread(predicted_directory) as url, ViewerPage(browser, url) as viewer:
        viewer.open_input("40x", "x=960&y=960&scale=0.125")
        viewer.press_keys("-")
        expect(viewer.page.locator("#density-max")).not_to_be_empty()
        assert viewer.page.locator("#map canvas").count() == 0
        length_um = int(viewer.get_text("#scale-bar").removesuffix(" µm"))
        bar_width = viewer.page.locator("#scale-bar").bounding_box()["width"]
        assert bar_width / viewer.get_viewport()["scale"] * 0.263 == pytest.approx(length_um, rel=0.01)

        viewer.open_input("plain", "x=128&y=100&scale=2")
        viewer.press_keys("n")
        percentages = [int(text[:-1]) for text in viewer.page.locator("#class-buttons .number").all_inner_texts()]
        assert sum(percentages) == pytest.approx(100, abs=3)
        viewer.open_input("stack", patch=0)
        assert sum(viewer.get_counts().values()) == 120
