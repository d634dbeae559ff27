"""The corrections file, and its application to a nuclei table."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import ROOT

from nucensus.errors import InputError
from nucensus.results.corrections import (
    Edit,
    TurnedFrame,
    apply_corrections,
    compute_prediction_digest,
    read_corrections,
    read_edits,
    replay_edits,
    update_edits,
)
from nucensus.results.records import read_result_record

V1_RESULT = ROOT / "test/fixtures/v1/results/image"
V1_RECORD = read_result_record(V1_RESULT)
RECORD = V1_RECORD.model_copy(update={"format_version": 2})


def make_table(*centroids):
    x, y = np.array(centroids, float).reshape(-1, 2).T
    classes = pd.Categorical(["a"] * len(x), ["a", "b"])
    return pd.DataFrame({"id": np.arange(len(x)) + 1, "class": classes, "x": x, "y": y, "area_um2": 20.0})


def make_edit(action, class_name=None, *points, input_digest=RECORD.made_from.input, **fields):
    return Edit(action=action, class_name=class_name, points=points, input_digest=input_digest, **fields)


def apply_edits(table, *edits):
    return apply_corrections(table, replay_edits(edits, RECORD), 0.5)


@pytest.fixture
def result_directory(tmp_path):
    return shutil.copytree(V1_RESULT, tmp_path / "image")


def test_each_action_changes_the_table():
    corrected = apply_edits(
        make_table((10, 10), (30, 10), (50, 10), (70, 10)),
        make_edit("add_class", "unused"),
        make_edit("classify", "b", (10, 10), (50, 10)),
        make_edit("confirm", "a", (30, 10)),
        make_edit("delete", None, (50, 10), (200, 200)),
        make_edit("add", "new", (90, 10)),
    )
    assert corrected[["id", "class", "correction", "x"]].to_numpy().tolist() == [
        [1, "b", "reclassified", 10],
        [2, "a", "confirmed", 30],
        [4, "a", "", 70],
        [5, "new", "added", 90],
    ]
    assert list(corrected["class"].cat.categories) == ["a", "b", "unused", "new"]
    assert np.isnan(corrected["area_um2"].iloc[-1])


def test_corrections_apply_to_a_new_prediction():
    edits = make_edit("classify", "b", (10, 10), (40, 40)), make_edit("add", "b", (70, 70))
    corrected = apply_edits(make_table((71, 69), (100, 100), (12, 11)), *edits)
    assert corrected[["x", "class", "correction"]].to_numpy().tolist() == [
        [71, "b", "reclassified"],
        [100, "a", ""],
        [12, "b", "reclassified"],
        [40, "b", "added"],
    ]


def test_missed_nucleus_matches_only_a_later_prediction():
    table = make_table((10, 10))
    marked = make_edit("add", "b", (13, 10), prediction_digest=compute_prediction_digest(RECORD))
    assert list(apply_edits(table, marked, make_edit("classify", "c", (13, 10)))["class"]) == ["a", "c"]
    assert list(apply_edits(table, make_edit("add", "b", (13, 10), prediction_digest="earlier"))["class"]) == ["b"]


def test_class_takes_the_spelling_of_the_model():
    corrections = replay_edits([make_edit("add", "Plasma", (1, 1))], RECORD)
    assert (corrections.class_names, corrections.points["class"][0]) == (("plasma",), "plasma")


def test_edits_of_another_input_or_patch_are_not_applied():
    edits = make_edit("delete", None, (5, 5), input_digest="other"), make_edit("delete", None, (5, 5), patch=1)
    assert len(apply_edits(make_table((5, 5)), *edits)) == 1
    assert replay_edits(edits, RECORD).inactive_count == 1


positions = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), unique=True, max_size=12)


@given(positions, positions)
def test_each_labeled_position_yields_one_nucleus(centroids, points):
    corrected = apply_edits(make_table(*centroids), make_edit("classify", "b", *points))
    assert (corrected["class"] == "b").sum() == len(points)
    assert corrected["id"].is_unique


@pytest.mark.parametrize("orientation", range(2, 9))
def test_turned_points_convert_to_the_stored_frame(orientation):
    stored = Image.new("L", (7, 4))
    stored.putpixel((1, 3), 255)
    stored.getexif()[0x0112] = orientation
    turned = ImageOps.exif_transpose(stored)
    point = np.argwhere(np.asarray(turned))[0, ::-1] + 0.5
    frame = TurnedFrame(orientation=orientation, width=turned.width, height=turned.height)
    edits = [make_edit("delete", None, tuple(point), turned_frame=frame)]
    assert replay_edits(edits, RECORD).points[["x", "y"]].to_numpy().tolist() == [[1.5, 3.5]]
    assert replay_edits(edits, V1_RECORD).points[["x", "y"]].to_numpy().tolist() == [point.tolist()]


def test_concurrent_writers_lose_no_edit(result_directory):
    def append_edit(index):
        with update_edits(result_directory) as edits:
            edits.append(make_edit("add", "a", (index, 0)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_edit, range(20)))
    assert sorted(read_corrections(result_directory).points["x"]) == list(range(20))


def test_interrupted_write_keeps_earlier_edits(result_directory, monkeypatch):
    with update_edits(result_directory) as edits:
        edits.append(make_edit("add_class", "a"))

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"), update_edits(result_directory) as edits:
        edits.clear()
    assert [edit.class_name for edit in read_edits(result_directory)] == ["a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 1, "edits": [', "cannot be read"),
        ('{"format_version": 2, "edits": []}', "upgrade Nucensus"),
        ('{"format_version": 1, "edits": [{"action": "add", "input_digest": ""}]}', "requires a class_name"),
    ],
)
def test_unreadable_file_is_reported_and_not_replaced(result_directory, content, message):
    path = result_directory / "corrections.json"
    path.write_text(content)
    with pytest.raises(InputError, match=message), update_edits(result_directory):
        pass
    assert path.read_text() == content
