"""The viewer's HTTP interface, its access control and its process."""

import io
import json
import shlex
import shutil
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import numpy as np
import psutil
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from starlette.testclient import TestClient
from support import FAST, save_image, wait_until
from synthetic_results import write_regions, write_result
from viewer_support import copy_version_1_results, run_viewer_command, user_directories  # noqa: F401

import nucensus
from nucensus.imaging.sources import ArraySource, ImageSource
from nucensus.results.corrections import apply_corrections, read_corrections
from nucensus.results.nuclei_reader import read_nuclei_table
from nucensus.results.records import read_result_record
from nucensus.viewer import input_image, routes, server
from nucensus.viewer.catalog import Catalog
from nucensus.viewer.image_tiles import TILE_SIZE, TileRenderer

ADDRESS = server.Address(port=8123)
WHOLE_IMAGE = [[0, 0], [256, 0], [256, 256], [0, 256]]


def create_client(results_directory, name="image"):
    """Return a client that calls the guarded application without a socket."""
    app = server.configure_server(Catalog(results_directory), ADDRESS).app
    client = TestClient(app, base_url=ADDRESS.url)
    client.params = {"name": name}
    return client


def get_json(client, endpoint, **parameters):
    response = client.get(f"api/{endpoint}", params=client.params.merge(parameters))
    assert response.status_code == 200, response.text
    return response.json()


def open_result(client, **parameters):
    while "result" not in (response := get_json(client, "result", **parameters)):
        pass
    return response["result"]


def get_first_tile(client, patch=0):
    response = client.get(
        "api/tile", params=client.params.merge({"patch": patch, "exponent": 0, "column": 0, "row": 0})
    )
    return Image.open(io.BytesIO(response.content))


def post_edit(client, action, **fields):
    response = client.post("api/edits", json={"action": action} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def get_counts(corrections):
    return {entry["name"]: entry["count"] for entry in corrections["classes"]}


@pytest.fixture
def results_directory(tmp_path):
    return copy_version_1_results(tmp_path)


@pytest.fixture
def client(results_directory):
    return create_client(results_directory)


def test_every_route_requires_the_token(client, results_directory):
    requests = [(method, route.path) for route in routes.router.routes for method in route.methods]
    requests += [("GET", "/static/api.js"), ("GET", "/leaflet/leaflet.js")]
    for method, path in requests:
        for prefix in "", "/" + "0" * 48, f"/{ADDRESS.token[:-1]}", f"/{ADDRESS.token}0", "/é":
            response = client.request(method, f"http://127.0.0.1:8123{prefix}{path}", json={"action": "add_class"})
            assert (response.status_code, ADDRESS.token in response.text) == (403, False), (method, prefix, path)
    assert client.get("static/api.js").status_code == client.get("").status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "viewer.invalid:8123"},
        {"Host": "127.0.0.1:8124"},
        {"Origin": "http://127.0.0.1:8124"},
        {"Origin": "null"},
    ],
)
def test_another_host_or_origin_is_rejected(client, results_directory, headers):
    assert client.get("api/inputs", headers=headers).status_code == 403
    assert client.post("api/edits", json={"action": "add_class", "class_name": "a"}, headers=headers).status_code == 403
    assert not list(results_directory.rglob("corrections.json"))


def test_only_results_and_their_inputs_are_served(client, results_directory, tmp_path, patch):
    shutil.copytree(results_directory / "image", tmp_path / "outside")
    for name in "../outside", str(tmp_path / "outside"):
        assert client.get("api/result", params={"name": name}).status_code == 404
    for path in "static/%2e%2e/server.py", "image/result.json", "docs", "openapi.json":
        assert client.get(path).status_code == 404
    save_image(patch[::-1], tmp_path / "private.png")
    response = client.post("api/input-path", json={"path": str(tmp_path / "private.png")})
    assert "content differs" in response.json()["error"]
    assert client.get("").headers["Content-Security-Policy"].startswith("default-src 'self';")


@pytest.mark.parametrize(
    ("request_body", "message"),
    [
        ({"action": "classify", "class_name": "unknown", "polygon": WHOLE_IMAGE}, "add it first"),
        ({"action": "delete", "position": [-50, -50]}, "no nucleus"),
        ({"action": "delete", "polygon": [[1, 1]] * 3}, "no nucleus"),
        ({"action": "add", "class_name": "plasma", "position": [256, 0]}, "inside the image"),
        ({"action": "add_class", "class_name": " Plasma"}, "already exists"),
        ({"action": "add_class", "class_name": " "}, "class_name"),
        ({"action": "add_class", "class_name": "a" * 81}, "80 characters"),
        ({"action": "add", "class_name": "plasma", "position": ["NaN", 1]}, "position"),
    ],
)
def test_invalid_edit_is_refused_with_its_cause(client, results_directory, request_body, message):
    response = client.post("api/edits", json=request_body)
    assert response.status_code in (400, 422) and message in response.json()["error"]
    assert not (results_directory / "image/corrections.json").exists()


def test_viewer_list_and_exports_agree_after_random_edits(client, results_directory):
    rng = np.random.default_rng(0)
    post_edit(client, "add_class", class_name="=A1")
    for action in rng.choice(["classify", "confirm", "delete", "add"], 24).tolist():
        position = rng.uniform(0, 200, 2)
        target = {"position": position.tolist()}
        if action != "add":
            target = {"polygon": (position + np.divide(WHOLE_IMAGE, 4)).tolist()}
        client.post("api/edits", json={"action": action, "class_name": str(rng.choice(["=A1", "plasma"]))} | target)
    corrections = get_json(client, "corrections")
    assert all(corrections["state_counts"].values())
    [row] = [row for row in get_json(client, "inputs")["inputs"] if row["name"] == "image"]
    assert get_counts(corrections) == dict(row["counts"]) == nucensus.read_results(results_directory)["image"].counts


def test_area_skips_hidden_classes_and_is_one_undo_step(client):
    before = get_counts(get_json(client, "corrections"))
    saved = post_edit(client, "confirm", polygon=WHOLE_IMAGE, hidden=[2])
    assert saved["nucleus_count"] == sum(before.values()) - before["lymphocyte"]
    assert get_counts(saved["corrections"]) == before
    assert get_json(client, "least-confident")["predicted_class"] == "lymphocyte"
    undone = client.delete("api/edits", params={"name": "image", "edit_id": saved["id"]}).json()
    assert not any(undone["corrections"]["state_counts"].values())


def test_review_follows_ascending_confidence(client, results_directory):
    table = read_nuclei_table(results_directory / "image", read_result_record(results_directory / "image").class_names)
    expected_ids = table.sort_values("confidence", kind="stable")["id"].tolist()
    assert [get_json(client, "least-confident", skip=index)["id"] for index in range(12)] == expected_ids[:12]
    assert get_json(client, "least-confident", skip=len(table)) is None


def test_outlines_are_joined_by_id_across_row_groups(results_directory, monkeypatch):
    monkeypatch.setattr("nucensus.viewer.nuclei_files.ROW_GROUP_SIZE", 7)
    path = results_directory / "image/nuclei.geojson"
    collection = json.loads(path.read_text())
    expected = [feature["geometry"]["coordinates"][0] for feature in collection["features"]]
    np.random.default_rng(0).shuffle(collection["features"])
    path.write_text(json.dumps(collection, indent=1))
    task = Catalog(results_directory).open_result("image", 0)
    vertex_counts, vertices = task.future.result().get_nuclei().stored.read_outlines(np.arange(len(expected)))
    assert [ring.tolist() for ring in np.split(vertices, vertex_counts.cumsum()[:-1])] == expected
    assert task.index_progress == 1
    second_task = Catalog(results_directory).open_result("image", 0)
    assert second_task.future.result() and second_task.index_progress is None


def test_corrections_of_a_rotated_version_1_result_survive_the_predict_command(results_directory, run, monkeypatch):
    monkeypatch.chdir(results_directory.parent)
    client = create_client(results_directory, "rotated")
    post_edit(client, "add_class", class_name="new")
    saved = post_edit(client, "classify", class_name="new", polygon=[[0, 0], [100, 0], [100, 160], [0, 160]])
    arguments = shlex.split(saved["corrections"]["commands"]["predict"])[1:]
    arguments[arguments.index("--weights") + 1] = "fast"
    assert run(*arguments).status == 0

    directory = results_directory / "rotated"
    record = read_result_record(directory)
    assert (record.format_version, record.height, open_result(client)["height"]) == (2, 256, 256)
    table = apply_corrections(read_nuclei_table(directory, record.class_names), read_corrections(directory), record.mpp)
    states = table.loc[table["class"] == "new", "correction"]
    assert len(states) == saved["nucleus_count"] == get_counts(get_json(client, "corrections"))["new"]
    assert (states == "reclassified").mean() > 0.6


@pytest.mark.parametrize("is_stack", [False, True])
def test_predict_command_recomputes_the_same_result(tmp_path, patch, run, is_stack):
    if is_stack:
        np.save(tmp_path / "in.npy", patch[None])
        arguments = [tmp_path / "in.npy"]
    else:
        save_image(patch, tmp_path / "in/patient 1/it's.png")
        regions_path = write_regions(tmp_path / "region.geojson", [("tumor", shapely.box(0, 0, 200, 120))])
        arguments = [tmp_path / "in", "--region", regions_path, "--mpp", 0.46]
    assert run("predict", *arguments, "-o", tmp_path / "out", *FAST).status == 0
    client = create_client(tmp_path / "out")
    before = get_json(client, "inputs")
    words = shlex.split(before["commands"]["predict"])
    words[words.index("--weights") + 1] = "fast"
    assert run(*words[1:]).status == 0
    assert get_json(client, "inputs") == before and not (tmp_path / "counts.csv").exists()


def test_moved_inputs_are_found_from_one_new_path(results_directory, tmp_path):
    (tmp_path / "inputs").rename(tmp_path / "moved")
    client = create_client(results_directory, "slide")
    assert "not there" in open_result(client)["input_problem"]
    assert get_first_tile(client).size == (384, 384)  # From the stored thumbnail.
    assert "give its path" in client.post("api/edits", json={"action": "delete", "polygon": WHOLE_IMAGE}).text
    assert client.post("api/input-path", json={"path": str(tmp_path / "moved")}).status_code == 200
    assert open_result(client)["input_problem"] is open_result(client, name="image")["input_problem"] is None
    assert open_result(create_client(results_directory))["input_path"] == str(tmp_path / "moved/image.png")


@pytest.mark.parametrize("max_blocking_bytes", [0, 2**30])
def test_replaced_input_is_not_shown(results_directory, tmp_path, patch, monkeypatch, max_blocking_bytes):
    monkeypatch.setattr(input_image, "_MAX_BLOCKING_DIGEST_BYTES", max_blocking_bytes)
    save_image(patch[::-1], tmp_path / "inputs/image.png")
    client = create_client(results_directory)
    wait_until(lambda: open_result(client)["input_problem"])
    assert get_first_tile(client).size == (1, 1)


def test_each_patch_of_a_stack_has_its_own_pixels_and_corrections(tmp_path, patch, run):
    patches = np.stack([patch, np.full_like(patch, 255), patch[::-1]])
    np.save(tmp_path / "stack.npy", patches)
    assert run("predict", tmp_path / "stack.npy", "-o", tmp_path / "out", *FAST).status == 0
    client = create_client(tmp_path / "out", "stack")
    assert np.abs(np.asarray(get_first_tile(client, patch=2), int) - patches[2]).mean() < 6
    client.post("api/edits", params={"name": "stack", "patch": 2}, json={"action": "delete", "polygon": WHOLE_IMAGE})
    totals = [sum(get_counts(get_json(client, "corrections", patch=index)).values()) for index in range(3)]
    assert totals[0] > 50 and totals[1:] == [0, 0]
    assert "from 0 to 2" in client.get("api/corrections", params={"name": "stack", "patch": 3}).json()["error"]


@pytest.mark.parametrize("has_parquet", [True, False])
def test_result_without_nuclei_opens(tmp_path, has_parquet):
    directory = write_result(tmp_path / "out/empty", [], np.zeros(0, int), np.ones((8, 8), bool))
    if not has_parquet:
        (directory / "nuclei.parquet").unlink()
    client = create_client(tmp_path / "out", "empty")
    assert open_result(client)["width"] == 128 and get_json(client, "least-confident") is None
    assert client.get("api/nuclei", params={"name": "empty", "x": 0, "y": 0, "size": 512}).content == bytes(8)
    assert client.get("api/density").headers["X-Max-Per-Mm2"] == "0.0"


def test_overlays_show_regions_hotspots_and_exclusions(client, results_directory, tmp_path, run):
    assert get_json(client, "overlays")["measured"] == "never"
    for name in "rotated", "slide", "stack":
        shutil.rmtree(results_directory / name)
    codes = np.array(Image.open(results_directory / "image/tissue.png").convert("L"))
    codes[0, :3] = 90
    Image.fromarray(codes).save(results_directory / "image/tissue.png")
    regions_path = write_regions(tmp_path / "regions.geojson", [("tumor", shapely.box(20, 20, 200, 200))])
    assert run("measure", results_directory, "--regions", regions_path).status == 0
    overlays = get_json(client, "overlays")
    assert [region["properties"]["name"] for region in overlays["regions"]] == ["tumor"]
    assert {hotspot["class"]: hotspot["hotspot_count"] for hotspot in overlays["hotspots"]}["lymphocyte"] == 52
    assert ([entry["cause"] for entry in overlays["exclusions"]], overlays["measured"]) == (["pen"], "current")
    alpha = np.asarray(Image.open(io.BytesIO(client.get("api/exclusions").content)))[..., 3]
    assert np.array_equal(alpha > 0, codes == 90)
    post_edit(client, "delete", polygon=WHOLE_IMAGE)
    assert get_json(client, "overlays")["measured"] == "outdated"


def test_density_is_per_square_millimeter_of_the_visible_classes(client):
    mean_density = 120 / 0.016384
    assert mean_density < float(client.get("api/density").headers["X-Max-Per-Mm2"]) < 1.5 * mean_density
    hidden = client.get("api/density", params={"name": "image", "hidden": [1, 2, 3, 5]})
    assert not np.asarray(Image.open(io.BytesIO(hidden.content)))[..., 3].any()


class GridSource(ImageSource):
    """A huge slide with white lines every 1,024 pixels, whose second level has a fractional downsample."""

    shape = 200_003, 200_003
    downsamples = 1, 4.0007

    def read(self, level, y, x, height, width):
        centers = (np.arange(x, x + width) + 0.5) * self.downsamples[level]
        profile = np.clip(255 - 6 * np.abs(centers % 1024 - 512), 0, 255).astype(np.uint8)
        return np.ascontiguousarray(np.broadcast_to(profile[None, :, None], (height, width, 3)))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 5])
def test_tiles_do_not_drift_across_a_large_slide(exponent):
    column = 190_000 // (TILE_SIZE << exponent)
    tile = TileRenderer(GridSource.shape, GridSource(), None, 16).render_tile(exponent, column, 3)
    centers = (column * TILE_SIZE + np.arange(TILE_SIZE) + 0.5) * 2**exponent
    offsets = centers % 1024 - 512
    expected = np.clip(255 - 6 * np.abs(offsets), 0, 255)
    difference = np.average(offsets, weights=np.asarray(tile)[0, :, 0]) - np.average(offsets, weights=expected)
    assert abs(difference) < 0.25 * 2**exponent


@given(st.integers(1, 1100), st.integers(1, 40), st.integers(0, 5))
def test_tiles_cover_an_image_of_any_size(width, height, exponent):
    source = ArraySource(np.full((height, width, 3), 77, np.uint8))
    renderer = TileRenderer(source.shape, source, None, 16)
    tiles = [tile for column in range(4) if (tile := renderer.render_tile(exponent, column, 0))]
    assert sum(tile.width for tile in tiles) == max(1, width >> exponent)
    assert all((np.asarray(tile) == 77).all() for tile in tiles)


def test_directory_without_results_is_refused(run, tmp_path):
    assert run("view", tmp_path, "--no-browser").failed_with("holds no results")


def test_occupied_port_is_an_error_or_replaces_the_stored_address(run, results_directory):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        stored = server.Address(port=other_program.getsockname()[1])
        assert run("view", results_directory, "--no-browser", "--port", stored.port).failed_with("--port", "in use")
        listener, address = server._bind_socket(stored, None)
        listener.close()
    assert address.port != stored.port and address.token != stored.token


def test_process_listens_on_loopback_without_torch(results_directory, user_directories, run, monkeypatch):  # noqa: F811
    with run_viewer_command(results_directory, user_directories) as (url, process):
        for name in "slide", "stack":
            response = httpx2.get(f"{url}api/nuclei?name={name}&x=0&y=0&size=512", trust_env=False, timeout=200)
            assert response.status_code == 200
        details = psutil.Process(process.pid)
        addresses = [connection.laddr for connection in details.net_connections() if connection.status == "LISTEN"]
        assert addresses == [("127.0.0.1", urlsplit(url).port)]
        assert not any("libtorch" in mapping.path for mapping in details.memory_maps())

        opened_urls = []
        monkeypatch.setattr("webbrowser.open", opened_urls.append)
        assert f"already running at {url}" in run("view", results_directory).out
        redirect_path = Path(urlsplit(opened_urls[0]).path)
        assert url in redirect_path.read_text() and urlsplit(url).path not in opened_urls[0]
        assert stat.S_IMODE(redirect_path.parent.stat().st_mode) == 0o700
    assert process.returncode == 0
