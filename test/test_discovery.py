"""Which files are inputs, and which result name, region and pixel size each one gets."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
from batch_support import cache_engines, crop_patch, read_counts_table  # noqa: F401
from slide_writers import create_zarr_group, write_dicom_series, write_zarr_image
from support import FAST, make_square, read_result_json, save_image, write_slide

import nucensus
from nucensus.formats.discovery import find_inputs
from nucensus.results.records import find_failures


def list_names(*paths):
    return [item.relative_path.as_posix() for item in find_inputs(paths)]


def predict_paths(output_directory, *paths, **options):
    assert nucensus.predict_files(paths, output_directory, weights="fast", device="cpu", **options) == {}
    return list(read_counts_table(output_directory).index)


def test_predict_names_every_image_and_reports_corrupt_one(predict, tmp_path, patch):
    for name in "a.png", "a.jpg", "sub/a.png", "report.png", "measurements.png", "=1+1.png", "bad.png", "._a.png":
        save_image(crop_patch(patch), tmp_path / "in" / name)
    save_image(np.full((40, 40, 3), 255, np.uint8), tmp_path / "in" / "white.png")
    for name in ".DS_Store", "Thumbs.db", "notes.txt":
        (tmp_path / "in" / name).write_text("x")
    corrupt_path = tmp_path / "in" / "bad.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:3000])
    result = predict()
    assert result.status == 1 and "bad.png" in result.err and "truncated" in result.err
    table = read_counts_table(tmp_path / "out")
    assert sorted(table.index) == ["'=1+1", "a_jpg", "a_png", "measurements_png", "report_png", "sub/a", "white"]
    assert "no nuclei" in table.loc["white", "warnings"]


def test_file_name_that_is_not_utf8_has_result(tmp_path, patch):
    save_image(crop_patch(patch), tmp_path / "in" / os.fsdecode(b"caf\xe9.png"))
    for _ in range(2):
        assert len(predict_paths(tmp_path / "out", tmp_path / "in")) == 1


def test_links_are_counted_once_under_real_path(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "b.png").touch()
    (tmp_path / "latest").symlink_to("run")
    (tmp_path / "a.png").symlink_to("run/b.png")
    (tmp_path / "run" / "loop").symlink_to("..")
    assert list_names(tmp_path) == ["run/b.png"]


def test_system_directories_and_special_files_are_skipped(tmp_path):
    for name in "$RECYCLE.BIN/a.png", "@eaDir/a.png", "case/preview.jpg", "case.mrxs", "c.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "b.png")
    assert list_names(tmp_path) == ["c.png", "case.mrxs"]
    with pytest.raises(nucensus.InputError, match="neither a regular file"):
        find_inputs([tmp_path / "b.png"])


def test_unreadable_entries_are_named_and_others_finish(predict, tmp_path, patch, monkeypatch):
    def scan_with_permissions(path, scandir=os.scandir):
        if str(path).endswith("in/lost+found"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    save_image(crop_patch(patch), tmp_path / "in" / "a.png")
    (tmp_path / "in" / "lost+found").mkdir()
    (tmp_path / "in" / "dangling.svs").symlink_to("absent.svs")
    (tmp_path / "in" / "cycle.png").symlink_to("cycle.png")
    (tmp_path / "in" / "d.vsi").write_bytes(b"II*\0")
    monkeypatch.setattr(os, "scandir", scan_with_permissions)
    assert predict().status == 1
    assert list(read_counts_table(tmp_path / "out").index) == ["a"]
    assert [failure.name for failure in find_failures(tmp_path / "out")] == ["cycle", "d", "dangling", "lost+found"]


def test_every_tiff_suffix_is_read(tmp_path, patch):
    (tmp_path / "in").mkdir()
    for name in "a.tif", "b.qptiff", "c.ome.tf2":
        write_slide(tmp_path / "in" / name, patch[:128, :128], 0.5, kind="ome" if "ome" in name else "tiff")
    assert predict_paths(tmp_path / "out", tmp_path / "in") == ["a", "b", "c"]


def test_outputs_inside_input_directory_are_not_inputs(tmp_path, patch):
    save_image(crop_patch(patch), tmp_path / "a.png")
    predict_paths(tmp_path / "out", tmp_path)
    save_image(crop_patch(patch, 1), tmp_path / "out" / "a" / "overlay.png")
    predict_paths(tmp_path / "out", tmp_path)
    (tmp_path / "out" / "a" / "result.json").unlink()
    assert predict_paths(tmp_path / "out", tmp_path) == ["a"]


def test_input_keeps_one_row_across_calls(tmp_path, patch):
    first, second, out = tmp_path / "study" / "x", tmp_path / "study" / "y", tmp_path / "out"
    save_image(crop_patch(patch), first / "a.png")
    save_image(crop_patch(patch, 1), second / "a.png")
    assert predict_paths(out, first) == ["a"]
    names = predict_paths(out, first, second)
    assert len(names) == 2
    assert predict_paths(out, second / "a.png") == names
    assert predict_paths(out, tmp_path / "study") == names
    shutil.move(tmp_path / "study", tmp_path / "moved")
    assert predict_paths(out, tmp_path / "moved") == names
    assert read_result_json(out / "a")["input"] == str(tmp_path / "moved" / "x" / "a.png")


def test_equal_file_names_in_one_call_get_parent_directories(tmp_path, patch):
    paths = [tmp_path / directory / "a.png" for directory in "xy"]
    for path in paths:
        save_image(crop_patch(patch), path)
    assert predict_paths(tmp_path / "out", *paths, paths[0]) == ["x/a_png", "y/a_png"]


def test_equal_file_names_in_two_calls_need_name(run, tmp_path, patch):
    for index, patient in enumerate(["P1", "P2"]):
        save_image(crop_patch(patch, index), tmp_path / patient / "HE.png")
    options = "-o", tmp_path / "out", *FAST, "--overwrite"
    assert run("predict", tmp_path / "P1" / "HE.png", *options).status == 0
    for argument in "P2/HE.png", "P2":
        assert run("predict", tmp_path / argument, *options).failed_with("another input", "P1/HE.png", "--name")
    assert run("predict", tmp_path / "P2", *options, "--name", "P2").status == 0
    assert list(read_counts_table(tmp_path / "out").index) == ["HE", "P2/HE"]
    assert run("predict", tmp_path / "P1" / "HE.png", *options, "--name", "P1").failed_with("already has a result")


@pytest.mark.parametrize("has_first_result", [False, True])
def test_region_of_one_input_is_not_used_for_another(run, tmp_path, patch, has_first_result):
    for index, name in enumerate(["HE.png", "patient2/HE.png"]):
        save_image(crop_patch(patch, index), tmp_path / "in" / name)
    (tmp_path / "regions").mkdir()
    (tmp_path / "regions" / "HE.geojson").write_text(json.dumps(make_square(0, 0, 48)))
    options = "-o", tmp_path / "out", *FAST, "--region", tmp_path / "regions"
    arguments = [tmp_path / "in"]
    if has_first_result:
        assert run("predict", tmp_path / "in" / "HE.png", *options).status == 0
        arguments = [tmp_path / "in" / "patient2", "--name", "patient2"]
    result = run("predict", *arguments, *options)
    assert result.status == 1 and "regions/patient2/HE.geojson does not exist" in result.err
    assert list(read_counts_table(tmp_path / "out").index) == ["HE"]
    assert (tmp_path / "out" / "HE" / "region.geojson").exists()


@pytest.fixture
def mixed_directory(tmp_path, patch):
    """An image that states no pixel size, and a slide that states 0.499 µm/px."""
    save_image(crop_patch(patch), tmp_path / "in" / "plain.png")
    write_slide(tmp_path / "in" / "stated.svs", patch[:128, :128], 0.499, kind="svs")


def test_mpp_does_not_override_stated_size_among_several_inputs(predict, mixed_directory, run, tmp_path):
    result = predict("--mpp", 0.25)
    assert result.status == 1 and "states 0.499 µm/px and --mpp is 0.25" in result.err
    assert list(read_counts_table(tmp_path / "out").index) == ["plain"]
    assert run("predict", tmp_path / "in" / "stated.svs", "-o", tmp_path / "out", *FAST, "--mpp", 0.25).status == 0


def test_default_mpp_applies_only_without_stated_size(predict, mixed_directory, tmp_path):
    assert predict("--default-mpp", 0.4).status == 0
    assert read_counts_table(tmp_path / "out")["mpp"].to_dict() == {"plain": 0.4, "stated": 0.499}
    result = predict("--default-mpp", 0.3)
    assert "another default_mpp" in result.err and "stated" in result.out and "done before" in result.out


def test_sample_sheet_gives_mpp_per_input(predict, mixed_directory, tmp_path):
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text("Name;MPP\r\nplian;0,4\r\nstated;0,45\r\n", encoding="utf-8-sig")
    assert predict("--sample-sheet", sheet_path).failed_with("no row for plain", "plian")
    sheet_path.write_text("Name;MPP\r\nplain;0,4\r\nstated.svs;0,45\r\nlater;\r\n", encoding="utf-8-sig")
    assert predict("--sample-sheet", sheet_path).status == 0
    assert read_counts_table(tmp_path / "out")["mpp"].to_dict() == {"plain": 0.4, "stated": 0.45}


def test_each_scene_has_its_own_row(predict, tmp_path, patch):
    def write_scenes(scene_count):
        with tifffile.TiffWriter(tmp_path / "in" / "a.ome.tif", ome=True) as tiff:
            for index in range(scene_count):
                tiff.write(crop_patch(patch, index), metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})

    write_scenes(2)
    assert predict().status == 0
    assert list(read_counts_table(tmp_path / "out").index) == ["a/scene_1", "a/scene_2"]
    write_scenes(1)
    assert predict().failed_with("other scenes", "--overwrite")
    assert predict("--overwrite").status == 0
    assert list(read_counts_table(tmp_path / "out").index) == ["a"]


def test_dicom_series_that_gains_file_is_one_changed_input(predict, tmp_path, patch):
    write_dicom_series(tmp_path / "in", patch[:128, :128], [2])
    assert predict().status == 0
    write_dicom_series(tmp_path / "in", patch[:128, :128], [1])
    assert predict().failed_with("a result with another input", "--overwrite")
    assert predict("--overwrite").status == 0
    assert list(read_counts_table(tmp_path / "out")["mpp"]) == [0.25]


def test_zarr_image_is_one_input_and_every_chunk_is_hashed(predict, tmp_path, patch):
    def write_image(index):
        planes = crop_patch(patch, index).transpose(2, 0, 1)
        write_zarr_image(create_zarr_group(tmp_path / "in" / "a.ome.zarr"), planes, labels=["Red", "Green", "Blue"])

    write_image(0)
    assert predict().status == 0 and list(read_counts_table(tmp_path / "out").index) == ["a"]
    write_image(1)
    assert predict().failed_with("a result with another input")
