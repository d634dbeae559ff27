"""Input quality control, and the warnings of a finished result."""

import cv2
import numpy as np
import pytest
from skimage import data
from support import FAST, read_result_json, save_image, write_slide

from nucensus.errors import InputError
from nucensus.formats.images import read_image
from nucensus.formats.slides import open_image_source
from nucensus.formats.stacks import read_patches
from nucensus.imaging.sources import ArraySource
from nucensus.inference.inspection import collect_warnings, inspect_source, inspect_stack


def inspect_array(rgb, mpp=0.5, **options):
    return inspect_source(ArraySource(np.ascontiguousarray(rgb)), mpp, **options)


def resize_image(rgb, factor):
    return cv2.resize(rgb, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC if factor > 1 else cv2.INTER_AREA)


def scale_stain(rgb, strength):
    return (255 * (rgb / 255) ** strength).astype(np.uint8)


def convert_to_gray(rgb):
    return np.dstack([cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)] * 3)


INVALID_INPUTS = {
    "40x as 20x": (lambda rgb: resize_image(rgb, 2), 0.5, "--mpp 0.25 fits"),
    "40x as 10x": (lambda rgb: resize_image(rgb, 2), 1, "--mpp 0.25 fits"),
    "10x as 20x": (lambda rgb: resize_image(rgb, 0.5), 0.5, "--mpp 1 fits"),
    "20x as 40x": (lambda rgb: rgb, 0.25, "--mpp 0.5 fits"),
    "BGR": (lambda rgb: rgb[..., ::-1], 0.5, "RGB order"),
    "GRB": (lambda rgb: rgb[..., [1, 0, 2]], 0.5, "RGB order|not look like H&E"),
    "grayscale": (convert_to_gray, 0.5, "greyscale"),
    "fluorescence": (lambda rgb: (255 - convert_to_gray(rgb)) * np.uint8([0, 0, 1]), 0.5, "fluorescence"),
    "DAPI": (lambda rgb: (255 - rgb[:256, :256]) * np.uint8([0, 0, 1]), 0.5, "fluorescence"),
    "DAB": (lambda _: data.immunohistochemistry(), 0.5, "not look like H&E"),
    "portrait": (lambda _: data.astronaut(), 0.5, "not look like H&E"),
    "tenth of the density": (lambda rgb: scale_stain(rgb, 0.1), 0.5, "too faint"),
    "tenth of the contrast": (lambda rgb: 255 - (255 - rgb) // 10, 0.5, "too faint"),
}
VALID_INPUTS = {
    "200 px": (lambda rgb: rgb[:200, :200], 0.5),
    "40x": (lambda rgb: resize_image(rgb, 2), 0.25),
    "small 40x tile": (lambda rgb: resize_image(rgb, 2)[:256, :256], 0.25),
    "10x": (lambda rgb: resize_image(rgb, 0.5), 1),
    "blurred": (lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 3), 0.5),
    "very blurred": (lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 5), 0.5),
    "pale": (lambda rgb: scale_stain(rgb, 0.4), 0.5),
    "sparse": (lambda rgb: np.pad(rgb[:64, :64], ((300, 300), (300, 300), (0, 0)), constant_values=240), 0.5),
    "black padding": (lambda rgb: np.pad(rgb[:256, :256], ((0, 300), (0, 300), (0, 0))), 0.5),
    "white": (lambda rgb: np.full_like(rgb, 255), 0.5),
    "black": (np.zeros_like, 0.5),
    "mucus": (
        lambda rgb: np.uint8(np.random.default_rng(0).normal(0, 6, (512, 512, 1)) + np.array((220, 205, 225))),
        0.5,
    ),
    "noisy glass": (lambda rgb: np.random.default_rng(0).integers(225, 250, rgb.shape, np.uint8), 0.5),
}


@pytest.mark.parametrize("name", INVALID_INPUTS)
def test_invalid_input_is_rejected_with_cause(tissue, name):
    transform, mpp, expected_message = INVALID_INPUTS[name]
    with pytest.raises(InputError, match=expected_message):
        inspect_array(transform(tissue), mpp)
    with pytest.raises(InputError, match=expected_message):
        inspect_stack([np.ascontiguousarray(transform(tissue))], mpp)


@pytest.mark.parametrize("name", VALID_INPUTS)
def test_valid_input_passes(tissue, name):
    transform, mpp = VALID_INPUTS[name]
    assert inspect_array(transform(tissue), mpp).qc_status == inspect_stack([transform(tissue)], mpp) == "passed"


def test_small_image_is_not_checked(patch):
    bgr = np.ascontiguousarray(patch[:199, :, ::-1])
    assert inspect_array(bgr).qc_status == inspect_stack([bgr], 0.5) == "not_checked"


def test_reference_data_pass(shared):
    patches = read_patches(shared / "golden" / "images.mha")
    assert inspect_stack(patches, 0.5) == "passed"
    with open_image_source(shared / "slides" / "CMU-1-Small-Region.svs") as source:
        assert inspect_source(source, source.mpp).qc_status == "passed"


def test_large_tumor_nuclei_pass_and_real_40x_is_rejected(shared):
    for path in sorted(shared.glob("other-organs/breast/TCGA-AC-*.jpg")):
        assert inspect_array(read_image(path).rgb).qc_status == "passed"
    with pytest.raises(InputError, match=r"--mpp 0\.25 fits"):
        inspect_array(read_image(shared / "other-organs" / "monuseg" / "TCGA-21-5784.tif").rgb)


def test_predict_rejects_only_invalid_inputs(predict, tmp_path, patch):
    save_image(patch, tmp_path / "in" / "valid.png")
    write_slide(tmp_path / "in" / "mistagged.tif", resize_image(patch, 2), 0.5)
    np.save(tmp_path / "in" / "stack.npy", resize_image(patch, 2).reshape(2, 256, 2, 256, 3).swapaxes(1, 2)[0])
    result = predict()
    assert result.status == 1 and result.err.count("--mpp 0.25 fits") == 2
    assert [path.parent.name for path in (tmp_path / "out").glob("*/nuclei.csv")] == ["valid"]
    assert read_result_json(tmp_path / "out" / "valid")["qc"] == "passed"


def test_skip_qc_counts_rejected_input_and_is_recorded(run, tmp_path, patch):
    save_image(patch[..., [1, 0, 2]], tmp_path / "a.png")
    assert run("predict", tmp_path / "a.png", "-o", tmp_path / "out", *FAST, "--skip-qc").status == 0
    record = read_result_json(tmp_path / "out" / "a")
    assert record["qc"] == "skipped" and record["excluded_mm2"]["pen"] == 0
    assert record["tissue_mm2"] == pytest.approx(128**2 / 1e6, rel=0.05)


def test_warnings_flag_doubtful_results(patch):
    def collect_flags(*arguments, **options):
        return [warning.partition(":")[0] for warning in collect_warnings(*arguments, **options)]

    sharp, blurred = (inspect_array(rgb).tissue for rgb in (patch, cv2.GaussianBlur(patch, (0, 0), 4)))
    assert collect_flags(100, 0.8, 0.5, sharp) == []
    assert collect_flags(100, 0.8, 0.5, sharp, is_slide=True) == ["little tissue"]
    assert collect_flags(100, 0.4, 0.5) == ["low confidence"]
    assert collect_flags(0, None, 0.5, blurred) == ["no nuclei", "little tissue", "out of focus"]
