"""Resampling, and results that do not depend on the stored pixel size."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial import KDTree
from support import FAST, get_centroids, write_slide

from nucensus.imaging.resampling import ResampledPatches, ResampledReader
from nucensus.imaging.sources import ArraySource

PIXEL_SIZES = st.floats(0.1, 1.5)


@given(mpp=st.tuples(PIXEL_SIZES, PIXEL_SIZES), y=st.integers(0, 20), x=st.integers(0, 20))
def test_resampled_pixel_does_not_depend_on_window(patch, mpp, y, x):
    reader = ResampledReader(ArraySource(patch), mpp, 0.5)
    assert np.array_equal(reader.read(y, x, 25, 25), reader.read(0, 0, *reader.shape)[y : y + 25, x : x + 25])


@given(mpp=st.tuples(PIXEL_SIZES, PIXEL_SIZES))
def test_resampling_matches_pillow_lanczos(patch, mpp):
    reader = ResampledReader(ArraySource(patch), mpp, 0.5)
    height, width = reader.shape
    box = 0, 0, min(256, width * reader.scales[1]), min(256, height * reader.scales[0])
    expected = Image.fromarray(patch).resize((width, height), Image.Resampling.LANCZOS, box)
    assert np.abs(reader.read(0, 0, height, width) - np.asarray(expected, int)).mean() < 0.5


def test_large_step_averages_blocks(patch):
    expected = patch.reshape(16, 16, 16, 16, 3).mean((1, 3))
    assert np.abs(ResampledReader(ArraySource(patch), 0.5, 8).read(0, 0, 16, 16) - expected).max() <= 1


def test_resampled_patches_restore_label_maps(patch):
    patches = ResampledPatches(np.stack([patch, patch[::-1]]), 0.25, 0.5)
    assert patches[:].shape == (2, 128, 128, 3) and np.array_equal(patches[1], patches[:][1])
    label_map = np.arange(128 * 128).reshape(128, 128)
    assert np.array_equal(patches.restore_size(label_map), label_map.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize(
    ("kind", "name", "mpp", "levels"),
    [("svs", "a.svs", 0.263, (1, 4)), ("ome", "a.ome.tif", 0.194, (1, 2, 4)), ("tiff", "a.tiff", 0.25, (1, 4))],
)
def test_slide_coordinates_are_at_full_resolution(tmp_path, model, patch, kind, name, mpp, levels):
    enlarged = cv2.resize(patch, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_LANCZOS4)
    nuclei = model.predict(write_slide(tmp_path / name, enlarged, mpp, kind=kind, levels=levels))
    distances, _ = KDTree(get_centroids(model.predict(patch))).query(get_centroids(nuclei) * mpp / 0.5)
    assert nuclei.mpp == pytest.approx(mpp) and nuclei.instances is None
    assert (distances < 1.5).mean() > 0.85


@pytest.mark.parametrize("mpp", [None, 25400 / 72])
def test_slide_without_pixel_size_requires_mpp(run, tmp_path, patch, mpp):
    command = "predict", write_slide(tmp_path / "a.tif", patch, mpp), "-o", tmp_path / "out", *FAST
    assert run(*command).failed_with("a.tif", "--mpp")
    assert run(*command, "--mpp", 0.5).status == 0
