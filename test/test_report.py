"""The reports, opened in Chromium with the network off, and the papers' figures."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import FAST, ROOT, read_directory_files, write_slide
from synthetic_results import write_regions, write_result

import nucensus
from nucensus import conic
from nucensus.imaging import palette
from nucensus.measurement.study import measure_results
from nucensus.report import input_pages
from nucensus.report.results_report import get_page_name, write_report

BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
VERSION_1 = ROOT / "test" / "fixtures" / "v1"
LONG_NAME = "P0231_" + "resection_" * 7 + "last"
MAIN_PANEL = "document.querySelector('.panel').panel"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, or on a request for anything but a local file."""
    page, errors = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("requestfailed", lambda request: errors.append(request.url))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or errors.append(request.url)
    )
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def results(tmp_path_factory, patch):
    """The measured and reported results of two images, blank glass, a slide, a stack and a corrupt file."""
    inputs = tmp_path_factory.mktemp("cohort")
    Image.fromarray(patch).save(inputs / "<b>bold.png")
    Image.fromarray(patch[:128]).save(inputs / f"{LONG_NAME}.png")
    Image.new("RGB", (64, 64), "white").save(inputs / "glass.png")
    (inputs / "corrupt.png").write_bytes(b"not a PNG")
    write_slide(inputs / "slide.tif", np.pad(patch, ((0, 0), (0, 256), (0, 0)), "symmetric"), 0.5)
    np.save(inputs / "stack.npy", np.stack([patch, patch[::-1], patch[:, ::-1]]))
    output_directory = tmp_path_factory.mktemp("results")
    nucensus.predict_files([inputs, inputs / "stack.npy"], output_directory, weights="fast")
    rows = ["name,patient,group", "<b>bold,007,<i>x", f"{LONG_NAME},p2,y", "slide,p3,y", "glass,p4,y", "corrupt,p5,y"]
    (inputs / "sheet.csv").write_text("\n".join(rows))
    measure_results(output_directory, sample_sheet=inputs / "sheet.csv")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(input_pages, "PATCHES_PER_FILE", 2)
        write_report(output_directory)
    return output_directory


def open_input_page(page, results, name, fragment=""):
    page.goto((results / "report" / get_page_name(name)).as_uri() + fragment)
    page.wait_for_function("document.querySelector('.panel')?.panel?.scene.image")


def get_view(page, index=0):
    return page.evaluate(f"document.querySelectorAll('.panel')[{index}].panel.getView()")


def move_mouse_to(page, x, y):
    """Move the mouse to a position in the pixels of the first panel's image."""
    page.locator(".map").first.scroll_into_view_if_needed()
    box, view = page.locator(".map").first.bounding_box(), get_view(page)
    page.mouse.move(box["x"] + (x - view["left"]) * view["scale"], box["y"] + (y - view["top"]) * view["scale"])


def read_main_panel(results, name):
    html = (results / "report" / get_page_name(name)).read_text(encoding="utf-8")
    return json.loads(html.split('<script type="application/json">')[1].split("</script>")[0])


def download_image(page, button):
    with page.expect_download() as download:
        button.click()
    return Image.open(download.value.path())


def test_cohort_page(page, results):
    page.goto((results / "report" / "index.html").as_uri())
    expect(page.locator(".error")).to_contain_text("corrupt.png")
    assert "no nuclei" in page.locator("tr", has_text="glass").locator(".flag").all_inner_texts()
    assert page.get_by_role("link", name="counts.csv").get_attribute("href") == "../counts.csv"
    expect(page.locator(".methods")).to_contain_text("using the model fast")
    expect(page.locator("ol")).to_contain_text("Lizard")

    densities = pd.read_csv(results / "counts.csv", index_col="name")["lymphocyte_per_mm2"].dropna()
    for expected_name in densities.idxmin(), densities.idxmax():
        page.get_by_role("button", name="lymphocyte (per mm²)").click()
        assert page.locator("tbody a").first.inner_text() == expected_name

    assert page.wait_for_selector(".xtick").text_content() == "<b>bold"
    get_bar_height = "document.querySelector('.barlayer .trace:last-child .point path').getBBox().height"
    bar_height = page.evaluate(get_bar_height)
    page.get_by_role("checkbox", name="lymphocyte").press("Space")
    expect(page.locator(".barlayer .trace")).to_have_count(5)
    assert page.evaluate(get_bar_height) == pytest.approx(bar_height, abs=1)
    assert download_image(page, page.get_by_role("button", name="Save PNG").first).width > 1000
    assert page.locator(".modebar-btn").count() == 0

    page.get_by_label("Measurement").select_option(label="nuclei")
    trace = page.evaluate("document.querySelectorAll('.group-charts .plot')[2].data[0]")
    counts = pd.read_csv(results / "counts.csv", index_col="name")["lymphocyte"]
    expected_counts = {"007": counts["<b>bold"], "p2": counts[LONG_NAME], "p3": counts["slide"], "p4": 0}
    assert dict(zip(trace["text"], trace["y"], strict=True)) == expected_counts
    assert page.locator(".group-charts .xtick").first.text_content() == "<i>x"

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")
    page.evaluate("document.querySelector('.table-container').scrollLeft = 500")
    name_box = page.locator("tbody th", has_text=LONG_NAME).bounding_box()
    assert 0 <= name_box["x"] < name_box["x"] + name_box["width"] < 195


def test_image_page(page, results):
    open_input_page(page, results, "<b>bold")
    assert page.locator("h1").inner_text() == "<b>bold"
    table = pd.read_csv(results / "<b>bold" / "nuclei.csv")
    nucleus = table[table["x"].between(60, 200) & table["y"].between(60, 200)].nlargest(1, "solidity").iloc[0]
    move_mouse_to(page, nucleus["x"], nucleus["y"])
    tooltip = page.locator(".tooltip")
    expect(tooltip).to_contain_text(f"{nucleus['class']}, confidence {nucleus['confidence']:.2f}, ")
    expect(tooltip).to_contain_text(f"{nucleus['area_um2']:.0f} µm², id {nucleus['id']}")

    view = get_view(page)
    page.mouse.wheel(0, 60)
    page.wait_for_function("scrollY > 0")
    assert get_view(page) == view
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    page.keyboard.up("Control")
    page.wait_for_function(f"{MAIN_PANEL}.getView().scale > {view['scale']}")

    view = get_view(page)
    page.locator(".map").press("ArrowRight")
    page.wait_for_function(f"{MAIN_PANEL}.getView().left > {view['left']}")
    count_visible = f"{MAIN_PANEL}.scene.listVisibleNuclei().length"
    page.get_by_role("checkbox", name="lymphocyte").press("Space")
    assert page.evaluate(count_visible) == (table["class"] != "lymphocyte").sum()
    assert download_image(page, page.get_by_role("button", name="Save PNG")).height > 2 * view["height"] + 80
    page.locator(".map").press("o")
    assert page.evaluate(count_visible) == 0

    page.set_viewport_size({"width": 390, "height": 800})
    open_input_page(page, results, LONG_NAME)
    assert get_view(page)["scale"] * 256 > 350
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_slide_page(page, results):
    open_input_page(page, results, "slide")
    table = pd.read_csv(results / "slide" / "nuclei.csv")
    measurements = pd.read_csv(results / "measurements" / "inputs.csv").query("name == 'slide' and hotspot_count > 0")
    shapes = page.evaluate(f"{MAIN_PANEL}.data.shapes")
    hotspot_centers = [shape["circle"][:2] for shape in shapes if shape["kind"] == "hotspot"]
    assert hotspot_centers == measurements[["hotspot_x", "hotspot_y"]].to_numpy().tolist()

    move_mouse_to(page, 50, 60)
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(".status").first).to_contain_text("nuclei per mm². It is in close-up")
    assert "#close-up-" in page.url

    page.wait_for_function("document.querySelector('#close-up-1').panel")
    close_up = page.evaluate("document.querySelector('#close-up-1').panel.data")
    left, top, width, height = close_up["box"]
    features = json.loads((results / "slide" / "nuclei.geojson").read_text())["features"]
    box = shapely.box(left, top, left + width, top + height)
    assert len(close_up["nuclei"]["outlines"]) == sum(
        shapely.geometry.shape(f["geometry"]).intersects(box) for f in features
    )
    densities = page.evaluate(f"{MAIN_PANEL}.data.densities[0]")
    assert np.mean(densities) == pytest.approx(len(table) / (256 * 512 * 0.25e-6), rel=1e-3)


def test_absent_class_has_an_empty_density_map(page, tmp_path):
    directory = write_result(tmp_path / "a", [(50, 50), (300, 50)], [3, 3], np.ones((30, 30), bool))
    Image.new("RGB", (30, 30), "white").save(directory / "thumbnail.jpg")
    write_report(tmp_path)
    open_input_page(page, tmp_path, "a")
    count_colored_bins = f"""(({{width, height}}, context) => context.getImageData(0, 0, width, height).data
        .filter((alpha, index) => index % 4 === 3 && alpha).length)(
        {MAIN_PANEL}.scene.density.canvas, {MAIN_PANEL}.scene.density.canvas.getContext('2d'))"""
    assert page.evaluate(count_colored_bins) == 2
    page.get_by_label("Density").select_option(label="eosinophil")
    assert page.evaluate(count_colored_bins) == 0
    expect(page.locator(".status")).to_have_text("No eosinophil nuclei were found.")


def test_stack_page_shows_any_patch_with_both_counts(page, results):
    open_input_page(page, results, "stack", "#patch=1")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("figcaption")).to_have_text("Patch 2")
    assert page.url.endswith("#patch=2")
    labels = np.load(results / "stack" / "pred_seg.npy")[2]
    central_count = pd.read_csv(results / "stack" / "pred_count.csv")["lymphocyte"][2]
    total_count = len(np.unique(labels[labels[..., 1] == 3, 0]))
    expect(page.get_by_label(f"lymphocyte ({central_count} central of {total_count})")).to_be_checked()
    assert page.evaluate(f"{MAIN_PANEL}.data.shapes[0].rings[0][0]") == [16, 16]


def test_scores_page(page, run, results, tmp_path, patch):
    y_true = np.load(results / "stack" / "pred_seg.npy")[:2]
    y_pred = y_true.copy()
    y_pred[0] *= y_true[0, ..., :1] != 5
    y_pred[1] *= y_true[1, ..., :1] > 10
    for name, array in ("images", np.stack([patch, patch[::-1]])), ("labels", y_true), ("y_pred", y_pred):
        np.save(tmp_path / f"{name}.npy", array)
    (tmp_path / "scores.html").write_text("<title>Evaluation · Nucensus</title>", encoding="utf-8")
    assert run("evaluate", tmp_path, tmp_path / "y_pred.npy", "--report", tmp_path / "scores.html").status == 0
    page.goto((tmp_path / "scores.html").as_uri())
    page.wait_for_function("[...document.querySelectorAll('.panel')].every((element) => element.panel?.scene.image)")
    headings = [text.split(",")[0] for text in page.locator("h3", has_text="mistakes").all_inner_texts()]
    assert headings == ["1. Patch 1: 10 mistakes", "2. Patch 0: 1 mistakes"]
    assert np.sum(page.evaluate("document.querySelector('.plot').data[0].text"), 0)[0] == 11
    assert page.evaluate(f"{MAIN_PANEL}.data.nuclei.styles").count("mistake") == 10
    initial_view = get_view(page)
    page.locator(".map").first.press("+")
    page.wait_for_function(f"{MAIN_PANEL}.getView().scale > {initial_view['scale']}")
    assert get_view(page, 1) == pytest.approx(get_view(page), abs=0.5)
    assert get_view(page, 2) == pytest.approx(initial_view, abs=0.5)


def test_report_is_unchanged_after_inputs_move_and_links_survive_a_new_input(run, tmp_path, patch):
    inputs, results = tmp_path / "in", tmp_path / "out"
    inputs.mkdir()
    Image.fromarray(patch[:128, :128]).save(inputs / "b.png")
    write_slide(inputs / "c.tif", patch, 0.5)
    assert run("predict", inputs, "-o", results, *FAST).status == run("report", results).status == 0
    original_files = read_directory_files(results / "report")
    inputs.rename(tmp_path / "moved")
    write_result(results / "a", [(50, 50)], [3], np.ones((8, 8), bool))
    assert run("report", results).status == 0
    files = read_directory_files(results / "report")
    assert {name for name in original_files if files[name] != original_files[name]} == {
        "index.html",
        ".nucensus-manifest.json",
    }

    shutil.rmtree(results / "report")
    assert run("report", results).status == 0
    assert all("has moved" in (results / "report" / get_page_name(name)).read_text("utf-8") for name in "bc")
    shutil.rmtree(results / "b")
    assert run("report", results).status == 0
    assert not (results / "report" / get_page_name("b")).exists()
    assert run("report", tmp_path / "absent").failed_with("no finished result")


def test_report_keeps_files_of_the_user(run, tmp_path):
    write_result(tmp_path / "a", [(50, 50)], [3], np.ones((8, 8), bool))
    (tmp_path / "report").mkdir()
    for name in "index.html", "notes.html":
        (tmp_path / "report" / name).write_text(f"my {name}")
    assert run("report", tmp_path).status == 0
    (tmp_path / "report" / get_page_name("a")).write_text("my edit")
    assert run("report", tmp_path).status == 0
    assert {b"my index.html", b"my notes.html", b"my edit"} <= set(read_directory_files(tmp_path / "report").values())


def test_damaged_results_affect_no_other_page(run, tmp_path):
    for name in "abc":
        write_result(tmp_path / name, [(50, 50)], [3], np.ones((8, 8), bool))
    (tmp_path / "a" / "result.json").write_text("{")
    (tmp_path / "b" / "nuclei.parquet").write_text("")
    assert run("report", tmp_path).failed_with("b has no page", "nuclei.parquet")
    index = (tmp_path / "report" / "index.html").read_text("utf-8")
    assert index.count('class="error"') == 2
    assert get_page_name("c") in index


@pytest.fixture
def version_1_results(tmp_path):
    results = shutil.copytree(VERSION_1 / "results", tmp_path / "results")
    for name, file_name in ("rotated", "rotated.jpg"), ("slide", "slide.tif"):
        record = json.loads((results / name / "result.json").read_text())
        record["input"] = str(VERSION_1 / "inputs" / file_name)
        (results / name / "result.json").write_text(json.dumps(record))
    return results


def test_version_1_nuclei_are_joined_by_id(version_1_results):
    assert not write_report(version_1_results).page_errors
    original_panel = read_main_panel(version_1_results, "image")
    assert len(original_panel["nuclei"]["outlines"]) == 120
    table_path, geojson_path = (version_1_results / "image" / f"nuclei.{suffix}" for suffix in ("csv", "geojson"))
    pd.read_csv(table_path).sort_values("class").to_csv(table_path, index=False)
    geojson_path.write_text(json.dumps(json.loads(geojson_path.read_text()), indent=2))
    write_report(version_1_results)
    assert read_main_panel(version_1_results, "image") == original_panel


def test_version_1_rotated_image_lies_under_its_outlines(page, version_1_results):
    write_report(version_1_results)
    open_input_page(page, version_1_results, "rotated")
    with page.expect_download() as download:
        page.evaluate(f"nucensus.saveImage({MAIN_PANEL}.scene.image.src, 'image')")
    brightness = np.asarray(Image.open(download.value.path()).convert("L"))
    is_nucleus = np.asarray(Image.open(version_1_results / "rotated" / "classes.tif")) > 0
    assert brightness[is_nucleus].mean() < brightness[~is_nucleus].mean() - 40


def test_region_and_reduction_are_stated(run, monkeypatch, tmp_path, patch):
    Image.fromarray(patch).save(tmp_path / "a.png")
    region_path = write_regions(tmp_path / "region.geojson", [("Tumor", shapely.box(20, 30, 200, 180))])
    assert run("predict", tmp_path / "a.png", "-o", tmp_path / "out", "--region", region_path, *FAST).status == 0
    monkeypatch.setattr(input_pages, "MAX_IMAGE_SIZE", 128)
    write_report(tmp_path / "out")
    region = read_main_panel(tmp_path / "out", "a")["shapes"][0]
    assert (region["label"], shapely.Polygon(region["rings"][0]).bounds) == ("selected region", (20, 30, 200, 180))
    html = (tmp_path / "out" / "report" / get_page_name("a")).read_text("utf-8")
    assert all(text in html for text in ("inside the selected region", "is reduced to 128", 'id="close-up-1"'))


def test_overlay_legend_covers_the_emptiest_corner_and_keeps_the_size(patch):
    instances = np.zeros((256, 256), int)
    for instance_id, (y, x) in enumerate([(5, 5), (240, 5), (240, 240)], 1):
        instances[y : y + 10, x : x + 10] = instance_id
    overlay = palette.draw_overlay(patch, instances, instances, conic.CLASSES)
    assert overlay.shape == patch.shape
    rows, columns = np.nonzero((overlay != palette.draw_overlay(patch, instances, instances)).any(-1))
    assert rows.max() < 64 and columns.min() > 160
    assert set(palette.get_class_colors(3)) <= set(map(tuple, overlay[rows, columns].tolist()))


def test_class_colors_differ_from_each_other_and_from_the_stains():
    from skimage.color import deltaE_ciede2000, rgb2lab

    stain_colors = [(70, 35, 110), (160, 100, 170), (225, 140, 190)]
    lab = rgb2lab(np.array([*palette.get_class_colors(6), *stain_colors], np.uint8))
    assert all(deltaE_ciede2000(lab[first], lab[second]) > 20 for second in range(9) for first in range(min(second, 6)))
    assert len(set(palette.get_class_colors(254))) == 254


def test_paper_figures_are_drawn(run, labeled_directory, tmp_path):
    (labeled_directory / "classes.txt").write_text("\n".join(conic.CLASSES))
    assert run("figures", labeled_directory, "-o", tmp_path / "figures", "--weights", "fast").status == 0
    for name in "stains", "classes", "predictions":
        assert np.asarray(Image.open(tmp_path / "figures" / f"{name}.png").convert("L")).std() > 20
