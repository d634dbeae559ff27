"""Reruns into one output directory: skipping, backups, failures, provenance and damaged records."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from batch_support import cache_engines, crop_patch, read_counts_table, read_outputs  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support import FAST, ROOT, read_result_json, save_image

import nucensus
from nucensus.formats.manifest import open_managed_directory
from nucensus.jobs import prediction
from nucensus.results import records
from nucensus.results.result_index import ResultIndex

VERSION_1_RESULTS = ROOT / "test" / "fixtures" / "v1" / "results"


@pytest.fixture
def out(predict, tmp_path, patch):
    """An output directory with the finished results a and b."""
    for index, name in enumerate("ab"):
        save_image(crop_patch(patch, index), tmp_path / "in" / f"{name}.png")
    assert predict().status == 0
    return tmp_path / "out"


def list_skipped_names(result):
    return re.findall(r"(\S+): \d+ nuclei \(done before\)", result.out)


def test_result_with_other_settings_needs_overwrite(predict, out, tmp_path, patch):
    expected = read_outputs(out)
    assert list_skipped_names(predict()) == ["a", "b"]
    assert "another tta" in predict("--tta", 4).err
    assert "another postprocessing" in predict("--set", "postprocessing.threshold=0.9").err
    save_image(crop_patch(patch, 2), tmp_path / "in" / "a.png")
    assert "another input" in predict().err
    assert read_outputs(out) == expected
    result = predict("--overwrite")
    assert result.status == 0 and list_skipped_names(result) == []
    assert read_outputs(out).keys() == expected.keys() and read_outputs(out)["a/nuclei.csv"] != expected["a/nuclei.csv"]


def test_result_of_another_release_is_not_skipped(predict, out, monkeypatch):
    monkeypatch.setattr(prediction, "__version__", "99.0")
    assert "another version" in predict().err
    assert predict("--overwrite").status == 0
    assert set(read_counts_table(out)["version"]) == {99.0}


def test_skip_qc_reuses_checked_results_and_is_recorded(predict, out, tmp_path, patch):
    save_image(patch, tmp_path / "in" / "c.png")
    assert list_skipped_names(predict("--skip-qc")) == ["a", "b"]
    assert read_result_json(out / "c")["qc"] == "skipped"
    assert "another run_qc" in predict().err


@pytest.mark.parametrize("name", ["a/nuclei.geojson", "a/result.json", "counts.csv"])
@pytest.mark.parametrize("options", [(), ("--overwrite",)])
def test_edited_file_is_kept_as_backup(predict, out, name, options):
    expected = read_outputs(out)
    path = out / name
    edited_content = path.read_bytes() + b"\n"
    path.write_bytes(edited_content)
    (out / "a" / "overlay.png").unlink()
    (out / "a" / "corrections.json").write_bytes(b"corrections")
    assert predict(*options).status == 0
    user_files = {name.replace(".", ".backup-1."): edited_content, "a/corrections.json": b"corrections"}
    assert read_outputs(out) == expected | user_files


@pytest.mark.parametrize("content", [None, b'{"format_version": 2, "made_from": {', b"[]"])
def test_invalid_record_recomputes_only_its_input(predict, out, content):
    expected = read_outputs(out)
    (out / "a" / "result.json").unlink()
    if content:
        (out / "a" / "result.json").write_bytes(content)
        expected["a/result.backup-1.json"] = content
        assert [failure.name for failure in records.find_failures(out)] == ["a"]
    assert [result.name for result in records.find_results(out)] == ["b"]
    assert list_skipped_names(predict()) == ["b"]
    assert read_outputs(out) == expected


def test_record_of_later_format_is_left_alone(predict, out):
    (out / "a" / "result.json").write_text('{"format_version": 99}')
    assert "upgrade it" in predict("--overwrite").err
    assert read_result_json(out / "a") == {"format_version": 99}


def test_foreign_counts_table_needs_overwrite_and_is_kept(predict, tmp_path, patch):
    save_image(crop_patch(patch), tmp_path / "in" / "a.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "counts.csv").write_text("user data")
    assert predict().failed_with("--overwrite")
    assert predict("--overwrite").status == 0
    assert (tmp_path / "out" / "counts.backup-1.csv").read_text() == "user data"


@pytest.mark.parametrize(("name", "status"), [("thumbnail.jpg", 0), ("overlay.png", 1)])
def test_input_inside_result_directory_is_not_modified(run, tmp_path, patch, name, status):
    save_image(crop_patch(patch), tmp_path / "p1.png")
    save_image(crop_patch(patch, 1), tmp_path / "p1" / name)
    expected = (tmp_path / "p1" / name).read_bytes()
    for _ in range(2):
        assert run("predict", tmp_path, "-o", tmp_path, *FAST, "--overwrite").status == status
        assert (tmp_path / "p1" / name).read_bytes() == expected


def test_failure_is_recorded_until_input_is_repaired_or_deleted(predict, out, tmp_path, patch):
    for name in "b", "c", "d":
        (tmp_path / "in" / f"{name}.png").write_bytes(b"not an image")
    assert predict("--overwrite").status == 1
    failures = list(records.find_failures(out))
    assert [failure.name for failure in failures] == ["b", "c", "d"] and "b.png" in failures[0].record.error
    assert list(read_counts_table(out).index) == ["a"] and not (out / "b" / "result.json").exists()
    save_image(crop_patch(patch), tmp_path / "in" / "b.png")
    for name in "c", "d":
        (tmp_path / "in" / f"{name}.png").unlink()
    assert predict().status == 0 and not list(records.find_failures(out))


def test_rejected_rerun_keeps_finished_result(predict, out, tmp_path):
    expected = read_outputs(out)
    (tmp_path / "regions").mkdir()
    assert predict("--overwrite", "--region", tmp_path / "regions").status == 1
    assert read_outputs(out) == expected


def test_copy_of_result_survives_overwrite(predict, out):
    shutil.copytree(out / "a", out / "a_before")
    assert predict("--overwrite", "--tta", 4).status == 0
    assert read_result_json(out / "a_before")["made_from"]["tta"] == 1


def test_skipped_result_is_newer_than_touched_input(predict, out, tmp_path):
    for path in (out / "a").iterdir():
        os.utime(path, (0, 0))
    unchanged_time = (out / "b" / "result.json").stat().st_mtime_ns
    assert list_skipped_names(predict()) == ["a", "b"]
    for name in "result.json", "nuclei.csv":
        assert (out / "a" / name).stat().st_mtime >= (tmp_path / "in" / "a.png").stat().st_mtime
    assert (out / "b" / "result.json").stat().st_mtime_ns == unchanged_time


def test_counts_table_tells_models_apart(run, out, tmp_path, patch):
    save_image(crop_patch(patch), tmp_path / "c.png")
    options = "--weights", "fast", "--tta", 4, "--set", "threshold=0.6"
    assert run("predict", tmp_path / "c.png", "-o", out, *FAST, *options).status == 0
    table = read_counts_table(out)
    assert list(table["model"]) == ["fast", "fast", "fast + fast"] and list(table["tta"]) == [1, 1, 4]
    assert table["model_digest"].nunique() == 2 and not table["corrected"].any()
    record = records.read_result_record(out / "c")
    assert [member.name for member in record.members] == ["fast", "fast"]
    assert record.model["postprocessing"]["threshold"] == 0.6 and record.provenance.options["tta"] == 4
    assert record.provenance.device.startswith("cpu") and {"torch", "python"} <= record.provenance.libraries.keys()


def test_counts_table_follows_deleted_and_copied_results(run, out, tmp_path):
    shutil.move(out / "b", out / "renamed")
    assert run("predict", tmp_path / "in" / "a.png", "-o", out, *FAST).status == 0
    assert list(read_counts_table(out).index) == ["a", "renamed"]
    (out / ".nucensus-index.json").write_text("{")
    assert run("predict", tmp_path / "in", "-o", out, *FAST).status == 0
    assert list(read_counts_table(out).index) == ["a", "renamed"]


def test_adding_input_parses_no_other_record(run, out, tmp_path, patch, monkeypatch):
    parsed_names, read_record = set(), records.read_stored_record
    monkeypatch.setattr(records, "read_stored_record", lambda path: parsed_names.add(path.name) or read_record(path))
    save_image(crop_patch(patch), tmp_path / "c.png")
    assert run("predict", tmp_path / "c.png", "-o", out, *FAST).status == 0
    assert parsed_names == {"c"}


def test_output_directory_has_one_precision(predict, run, tmp_path, patch):
    save_image(crop_patch(patch), tmp_path / "in" / "a.png")
    assert predict("--precision", "float16").status == 0
    save_image(crop_patch(patch, 1), tmp_path / "b.png")
    command = "predict", tmp_path / "b.png", "-o", tmp_path / "out", *FAST
    assert run(*command, "--precision", "float32", "--overwrite").failed_with("float16", "float32")
    assert run(*command).status == 0
    assert read_result_json(tmp_path / "out" / "b")["provenance"]["precision"] == "float16"
    assert run(*command, tmp_path / "in", "--precision", "float32", "--overwrite").status == 0


def test_unsupported_precision_is_not_claimed(predict, tmp_path, patch, monkeypatch):
    save_image(crop_patch(patch), tmp_path / "in" / "a.png")
    monkeypatch.setattr("nucensus.runtime.devices.has_int8_operators", lambda: False)
    assert predict("--precision", "int8").failed_with("int8")
    assert predict().status == 0


def test_first_run_claims_precision_for_concurrent_runs(tmp_path):
    first, second = ResultIndex(tmp_path), ResultIndex(tmp_path)
    assert first.claim_precision("bfloat16", force=False) == "bfloat16"
    assert second.claim_precision("float32", force=False) == "bfloat16"


def test_version_1_records_open_with_every_field():
    results = list(records.find_results(VERSION_1_RESULTS))
    assert [result.name for result in results] == ["image", "rotated", "slide", "stack"]
    for _, directory, record in results:
        assert record.model_dump(exclude_unset=True, exclude={"members"}) == read_result_json(directory)


def test_version_1_results_stay_in_table_and_are_recomputed_without_loss(run, tmp_path, monkeypatch):
    shutil.copytree(VERSION_1_RESULTS, tmp_path, dirs_exist_ok=True)
    old_table, old_contents = read_counts_table(tmp_path), [p.read_bytes() for p in (tmp_path / "rotated").iterdir()]
    old_digest = read_result_json(tmp_path / "rotated")["made_from"]["weights"]
    monkeypatch.setattr("nucensus.jobs.batch.ModelSettings.compute_weights_digest", lambda _: old_digest)
    result = run("predict", VERSION_1_RESULTS.parent / "inputs" / "rotated.jpg", "-o", tmp_path, *FAST)
    assert result.status == 0 and "done before" not in result.out
    assert read_result_json(tmp_path / "rotated")["format_version"] == 2
    assert set(old_contents) <= {path.read_bytes() for path in (tmp_path / "rotated").iterdir()}
    assert read_counts_table(tmp_path)[old_table.columns].drop("rotated").equals(old_table.drop("rotated"))


def test_managed_directory_replaces_only_its_unchanged_files(tmp_path):
    (tmp_path / "index.html").write_text("user page")
    with open_managed_directory(tmp_path) as managed:
        for name in "index.html", "stale.html", "edited.html":
            managed.write_text(name, "first")
    (tmp_path / "edited.html").write_text("user edit")
    with open_managed_directory(tmp_path) as managed:
        managed.write_text("index.html", "second")
        managed.remove_stale_files()
    expected = {"index.html": b"second", "index.backup-1.html": b"user page", "edited.backup-1.html": b"user edit"}
    assert read_outputs(tmp_path) == expected


@pytest.mark.parametrize("name", ["../a.png", "/a.png", "C:\\a.png"])
def test_record_cannot_list_files_outside_its_directory(tmp_path, name):
    record = read_result_json(VERSION_1_RESULTS / "image") | {"files": [name]}
    (tmp_path / "result.json").write_text(json.dumps(record))
    with pytest.raises(nucensus.InputError, match="inside the directory"):
        records.read_result_record(tmp_path)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(st.characters(), max_size=4),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text(max_size=2), values, max_size=2),
    max_leaves=3,
)


def test_fuzzed_record_is_read_or_rejected(out):
    templates = [read_result_json(out / "a"), read_result_json(VERSION_1_RESULTS / "stack")]

    @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
    @given(st.data())
    def check_mutation(data):
        record = table = json.loads(json.dumps(data.draw(st.sampled_from(templates))))
        key = data.draw(st.sampled_from(list(table)))
        if isinstance(table[key], dict) and table[key] and data.draw(st.booleans()):
            table = table[key]
            key = data.draw(st.sampled_from(list(table)))
        table[key] = data.draw(JSON_VALUES)
        text = json.dumps(record).encode()
        position = data.draw(st.integers(0, len(text)))
        damaged_texts = [text, text, text[:position], text[:position] + b"[" * 10**5, text[position:]]
        (out / "a" / "result.json").write_bytes(data.draw(st.sampled_from(damaged_texts)))
        ResultIndex(out).write_counts_table([])
        names = [item.name for item in (*records.find_results(out), *records.find_failures(out))]
        assert sorted(names) == ["a", "b"] and "b" in read_counts_table(out).index

    check_mutation()


def test_random_operations_lose_no_user_file_and_match_fresh_runs(tmp_path, patch):
    fresh_outputs = {}

    def predict_directory(input_directory, output_directory, **options):
        return nucensus.predict_files(input_directory, output_directory, weights="fast", device="cpu", **options)

    def get_fresh_outputs(input_path, threshold):
        key = input_path.name, input_path.read_bytes(), threshold
        if key not in fresh_outputs:
            directory = Path(tempfile.mkdtemp(dir=tmp_path))
            predict_directory(input_path, directory, postprocessing={"threshold": threshold})
            fresh_outputs[key] = read_outputs(directory / input_path.stem)
        outputs = fresh_outputs[key]
        return outputs | {"result.json": outputs["result.json"] | {"input": str(input_path)}}

    class OutputDirectoryMachine(RuleBasedStateMachine):
        @initialize()
        def create_directories(self):
            root = Path(tempfile.mkdtemp(dir=tmp_path))
            self.input_directory, self.output_directory = root / "in", root / "out"
            self.user_contents = []
            self.threshold = 0.5
            self.write_input("a", 0)
            self.rerun(overwrite=False, threshold=0.5)

        def list_files(self):
            return sorted(path for path in self.output_directory.rglob("*") if path.is_file() and path.name != ".lock")

        def change_file(self, index, change):
            paths = self.list_files()
            if not paths:
                return
            path = paths[index % len(paths)]
            old_content = path.read_bytes()
            if old_content in self.user_contents:
                self.user_contents.remove(old_content)
            new_content = change(old_content)
            if new_content is None:
                path.unlink()
                return
            path.write_bytes(new_content)
            if not path.name.startswith("."):
                self.user_contents.append(new_content)

        @rule(name=st.sampled_from("ab"), crop_index=st.integers(0, 1))
        def write_input(self, name, crop_index):
            save_image(crop_patch(patch, crop_index), self.input_directory / f"{name}.png")

        @rule(index=st.integers(0, 99))
        def edit_file(self, index):
            self.change_file(index, lambda content: content + b"\n")

        @rule(index=st.integers(0, 99))
        def truncate_file(self, index):
            self.change_file(index, lambda content: content[: len(content) // 2])

        @rule(index=st.integers(0, 99))
        def delete_file(self, index):
            self.change_file(index, lambda _: None)

        @rule(name=st.sampled_from(["a/corrections.json", "b/nuclei.csv", "b/progress.json", "a/thumbnail.jpg"]))
        def create_user_file(self, name):
            path = self.output_directory / name
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                self.user_contents.append(f"user file {len(self.user_contents)}".encode())
                path.write_bytes(self.user_contents[-1])

        @rule(overwrite=st.booleans(), threshold=st.sampled_from([0.5, 0.7]))
        def rerun(self, overwrite, threshold):
            options = {"overwrite": overwrite, "postprocessing": {"threshold": threshold}}
            try:
                errors = predict_directory(self.input_directory, self.output_directory, **options)
            except nucensus.InputError as error:
                assert not overwrite and "counts.csv is not from" in str(error)
                return
            assert all(not overwrite and "--overwrite" in message for message in errors.values())
            table = read_counts_table(self.output_directory)
            for input_path in set(self.input_directory.iterdir()) - errors.keys():
                expected = get_fresh_outputs(input_path, threshold)
                outputs = read_outputs(self.output_directory / input_path.stem)
                assert {name: outputs[name] for name in expected} == expected
                assert table.loc[input_path.stem, "total"] == sum(expected["result.json"]["counts"].values())

        @invariant()
        def check_user_files(self):
            assert set(self.user_contents) <= {path.read_bytes() for path in self.list_files()}

    example_count = int(os.environ.get("FUZZ_EXAMPLES", 100)) // 8
    run_state_machine_as_test(
        OutputDirectoryMachine, settings=settings(max_examples=example_count, stateful_step_count=20)
    )


def test_stack_accepts_mpp_and_gets_warnings(run, tmp_path):
    np.save(tmp_path / "blank.npy", np.full((1, 256, 256, 3), 255, np.uint8))
    assert run("predict", tmp_path / "blank.npy", "-o", tmp_path / "out", *FAST, "--mpp", 0.25).status == 0
    row = read_counts_table(tmp_path / "out").loc["blank"]
    assert row["mpp"] == 0.25 and "no nuclei" in row["warnings"]
