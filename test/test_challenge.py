"""The challenge entry, and stacks of patches."""

import json
import shutil
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from batch_support import cache_engines, read_counts_table, read_outputs  # noqa: F401
from check_output import SEGMENTATION, check_output
from support import FAST, ROOT, SAMPLE, read_itk, wait_until, write_itk

import nucensus
from nucensus import cli, conic
from nucensus.formats.atomic import lock_directory
from nucensus.formats.checkpoints import load_checkpoint, save_checkpoint
from nucensus.inference.pipeline import StackPipeline
from nucensus.jobs import challenge_entry


@pytest.fixture
def process(run, tmp_path):
    def run_process(*options):
        directories = "--input", tmp_path / "in", "--output", tmp_path / "out"
        return run(*directories, *(() if "--tta" in options else ("--tta", 1)), *options, entry=cli.process_main)

    (tmp_path / "in").mkdir()
    return run_process


def test_sample_patch_passes_container_check_with_empty_stderr(tmp_path):
    command = [sys.executable, ROOT / "process.py", "--input", SAMPLE.parent, "--output", tmp_path]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stderr == b""
    check_output(tmp_path)
    image = read_itk(tmp_path / SEGMENTATION)
    assert (image.shape, image.dtype) == ((1, 256, 256, 2), np.int32)


@pytest.mark.parametrize(("count", "vector"), [(1, False), (1, True), (3, False), (3, True)])
def test_scalar_and_vector_mha_match_api(process, tmp_path, patch, model, count, vector):
    stack = np.stack([np.rot90(patch, rotation) for rotation in range(count)])
    write_itk(tmp_path / "in" / "images" / "deep" / "Ünï code.MHA".lower(), stack, vector=vector, compressed=vector)
    (tmp_path / "in" / "inputs.json").write_text("[]")
    assert process(*FAST, "--seg-folder", ".").status == 0
    labels, counts = model.predict_stack(stack)
    assert np.array_equal(read_itk(tmp_path / "out" / "pred_seg.mha"), labels)
    assert json.loads((tmp_path / "out" / "lymphocyte-count.json").read_text()) == counts[:, 2].tolist()


@pytest.mark.parametrize("weights", ["fast", "accurate"])
def test_patch_result_is_independent_of_batch(patch, weights):
    single_labels, _ = nucensus.load(weights, device="cpu").predict_stack(patch[None])
    stack = np.stack([np.zeros_like(patch), patch, patch[::-1], np.full_like(patch, 255), patch])
    labels, _ = nucensus.load(weights, device="cpu", batch_size=2).predict_stack(stack)
    assert single_labels.max() > 50
    assert np.array_equal(labels[1], single_labels[0]) and np.array_equal(labels[4], single_labels[0])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.float32),
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16),
        lambda x: x.astype(">u2") * 257,
        lambda x: np.asfortranarray(x),
        lambda x: x.transpose(0, 3, 1, 2),
    ],
)
def test_other_dtypes_match_uint8(run, tmp_path, patch, model, convert):
    np.save(tmp_path / "stack.npy", convert(patch[None]))
    assert run("predict", tmp_path / "stack.npy", "-o", tmp_path / "out", *FAST).status == 0
    expected = model.predict_stack(patch[None])[0]
    assert np.array_equal(np.load(tmp_path / "out" / "pred_seg.npy"), expected)
    assert np.array_equal(read_itk(tmp_path / "out" / SEGMENTATION), expected)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda x: (x - 128.0) / 50, "not clearly"),
        (lambda x: x / 100, "not clearly"),
        (lambda x: np.concatenate([x / 255, x]), "not clearly"),
        (lambda x: x * np.nan, "not clearly"),
        (lambda x: x[..., 0], "colour H&E"),
        (lambda x: x[..., [1, 1, 1]], "greyscale"),
        (lambda x: x[:, :100], "(N, 256, 256, 3)"),
        (lambda x: x[:0], "(N, 256, 256, 3)"),
        (lambda x: x.astype(object), "cannot be read"),
    ],
)
def test_ambiguous_stack_is_rejected(run, tmp_path, patch, convert, cause):
    np.save(tmp_path / "stack.npy", convert(patch[None]))
    assert run("predict", tmp_path / "stack.npy", "-o", tmp_path / "out", *FAST).failed_with("stack.npy", cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("weights", ["fast", "accurate"])
def test_blank_patches_have_no_nuclei(weights):
    glass = np.random.default_rng(0).normal(238, 2, (256, 256, 3)).astype(np.uint8)
    stack = np.stack([glass, *(np.full_like(glass, level) for level in (0, 128, 255))])
    labels, counts = nucensus.load(weights).predict_stack(stack)
    assert not labels.any() and not counts.any()


def test_input_directory_needs_exactly_one_stack(process, tmp_path, patch):
    assert process().failed_with("found none")
    for name in "a.mha", "b.mha":
        write_itk(tmp_path / "in" / name, patch[None])
    assert process().failed_with("found 2", "a.mha, b.mha")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("compressed", "corrupt", "cause"),
    [
        (False, lambda data: data[:-9], "truncated"),
        (True, lambda data: data[:-9], "truncated"),
        (True, lambda data: data[:9000] + bytes(50) + data[9050:], "stack.mha"),
        (False, lambda data: data.replace(b"256 256 1", b"256 256 90000000"), "the limit"),
        (False, lambda data: b"hello", "not a MetaImage"),
    ],
)
def test_corrupt_stack_is_rejected(process, tmp_path, patch, compressed, corrupt, cause):
    path = write_itk(tmp_path / "in" / "stack.mha", patch[None], compressed=compressed)
    path.write_bytes(corrupt(path.read_bytes()))
    assert process().failed_with(cause)


def test_failed_run_leaves_no_file(process, tmp_path, patch, monkeypatch):
    def run_until_disk_full(self, encode, run=StackPipeline.run):
        yield next(run(self, encode))
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(StackPipeline, "run", run_until_disk_full)
    write_itk(tmp_path / "in" / "stack.mha", np.stack([patch] * 2))
    assert process(*FAST).failed_with("No space left")
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


@pytest.fixture
def expected_outputs(process, tmp_path, patch):
    """The files of the fast model for the stack in the input directory. The output directory does not exist."""
    write_itk(tmp_path / "in" / "stack.mha", patch[None])
    assert process(*FAST).status == 0
    return read_outputs((tmp_path / "out").rename(tmp_path / "expected"))


def save_with_classes(path, class_names, order=range(6)):
    """Save the fast model with its class number ``order[i]`` at index ``i``, under the name ``class_names[i]``."""
    spec, network = load_checkpoint("fast")
    state = network.state_dict()
    for key, tensor in state.items():
        if key.startswith(network.TYPE_LAYER):
            state[key] = tensor[[0, *(index + 1 for index in order)]]
    factors = spec.postprocessing.class_factors or (1.0,) * 6
    postprocessing = replace(spec.postprocessing, class_factors=tuple(factors[index] for index in order))
    save_checkpoint(path, replace(spec, classes=tuple(class_names), postprocessing=postprocessing), state, bits=32)
    return path


@pytest.mark.parametrize("order", [range(6), np.argsort(conic.CLASSES).tolist()])
def test_challenge_classes_get_challenge_ids_in_any_order_or_case(process, expected_outputs, tmp_path, order):
    class_names = [conic.CLASSES[index].capitalize() for index in order]
    weights = save_with_classes(tmp_path / "own.safetensors", class_names, order)
    assert process("--weights", weights, "--device", "cpu").status == 0
    assert read_outputs(tmp_path / "out") == expected_outputs


def test_rerun_leaves_one_segmentation_and_one_set_of_counts(process, expected_outputs, tmp_path):
    weights = save_with_classes(tmp_path / "own.safetensors", "abcdef")
    assert process("--weights", weights, "--seg-folder", ".").status == 0
    assert process(*FAST).status == 0
    assert read_outputs(tmp_path / "out") == expected_outputs
    (tmp_path / "out" / "saved").mkdir()
    (tmp_path / "out" / "saved" / "pred_seg.mha").write_text("user copy")
    assert process(*FAST).failed_with("saved/pred_seg.mha", "second segmentation")


def test_predict_does_not_trust_files_that_process_replaced(process, run, tmp_path, patch):
    np.save(tmp_path / "a.npy", patch[None])
    command = "predict", tmp_path / "a.npy", "-o", tmp_path / "out", *FAST
    assert run(*command).status == 0
    expected = read_outputs(tmp_path / "out")
    write_itk(tmp_path / "in" / "stack.mha", np.full((1, 256, 256, 3), 255, np.uint8))
    assert process(*FAST).status == 0 and not (tmp_path / "out" / "pred_seg.npy").exists()
    assert "done before" not in run(*command).out
    outputs = read_outputs(tmp_path / "out")
    assert {name: outputs[name] for name in expected} == expected
    assert len(list((tmp_path / "out").rglob("pred_seg.mha"))) == len(read_counts_table(tmp_path / "out")) == 1


def test_second_run_waits_for_first(process, expected_outputs, tmp_path):
    is_locked, files_while_locked = threading.Event(), []

    def hold_lock():
        with lock_directory(tmp_path / "out"):
            is_locked.set()
            wait_until(is_waiting.is_set)
            files_while_locked.extend(read_outputs(tmp_path / "out"))

    def wait_for_lock(*arguments, **options):
        is_waiting.set()
        return lock_directory(*arguments, **options)

    is_waiting, thread = threading.Event(), threading.Thread(target=hold_lock)
    thread.start()
    is_locked.wait()
    with mock.patch.object(challenge_entry, "lock_directory", wait_for_lock):
        assert process(*FAST).status == 0
    thread.join()
    assert not files_while_locked and read_outputs(tmp_path / "out") == expected_outputs


def test_process_does_not_reject_patch_for_quality(process, tmp_path, patch):
    write_itk(tmp_path / "in" / "stack.mha", patch[None, :, :, ::-1].copy())
    result = process(*FAST)
    assert result.status == 0 and not result.err


@pytest.fixture
def upload_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(challenge_entry, "MODEL_DIRECTORIES", (tmp_path / "upload", tmp_path / "built-in"))
    (tmp_path / "upload").mkdir()
    return tmp_path / "upload"


def test_packed_ensemble_runs_when_uploaded(run, process, expected_outputs, upload_directory, tmp_path):
    assert run("pack", "fast", "fast", "-o", tmp_path / "model.tar.gz").status == 0
    with tarfile.open(tmp_path / "model.tar.gz") as archive:
        archive.extractall(upload_directory, filter="data")
    assert "01-fast.safetensors + 02-fast.safetensors" in process("--device", "cpu").out
    assert read_outputs(tmp_path / "out") == expected_outputs
    assert run("pack", SAMPLE, "-o", tmp_path / "bad.tar.gz").status == 1 and not (tmp_path / "bad.tar.gz").exists()


@pytest.mark.parametrize("directory_name", ["upload", "built-in"])
def test_model_of_uploaded_training_run_is_used(process, upload_directory, tmp_path, patch, directory_name):
    shutil.copytree(ROOT / "test" / "fixtures" / "v1" / "run", tmp_path / directory_name / "run")
    write_itk(tmp_path / "in" / "stack.mha", patch[None])
    assert "model run/model.safetensors on" in process().out


@pytest.mark.parametrize("name", ["best.pth", "export/model.onnx", "model.zip"])
def test_upload_without_checkpoint_is_rejected(process, upload_directory, tmp_path, patch, name):
    (upload_directory / name).parent.mkdir(exist_ok=True)
    (upload_directory / name).touch()
    write_itk(tmp_path / "in" / "stack.mha", patch[None])
    assert process().failed_with(name, "nucensus convert")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--tta", 3), "1, 4 or 8"),
        (("--device", "gpu"), "auto, cpu, cuda"),
        (("--device", "cuda:99"), "not available"),
        (("--seg-folder", "../elsewhere"), "inside the output"),
        (("--weights", "best"), "accurate, fast"),
        (("--weights", SAMPLE), "Nucensus checkpoint"),
    ],
)
def test_invalid_option_gets_one_line(process, tmp_path, patch, options, cause):
    write_itk(tmp_path / "in" / "stack.mha", patch[None])
    assert process(*options).failed_with(cause)


def test_cli_imports_neither_torch_nor_numpy():
    code = "import sys, nucensus.cli; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
