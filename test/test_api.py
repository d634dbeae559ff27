"""The Python API: regions, pickling, maps, stacks at other pixel sizes, and ensembles."""

import ctypes
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from support import compute_match_fraction, get_centroids, stack_label_maps

import nucensus
from nucensus.config import ModelSpec, PostprocessingConfig
from nucensus.formats.checkpoints import load_checkpoint, save_checkpoint
from nucensus.networks import build_network
from nucensus.postprocessing.segmentation import postprocess_maps


@pytest.fixture(scope="module")
def expected_labels(model, patch):
    return stack_label_maps(model.predict(patch))


def save_fast_variant(path, class_order=None, **spec_changes):
    """Save the fast model with other settings, or with its classes permuted by ``class_order``."""
    spec, network = load_checkpoint("fast")
    state_dict = network.state_dict()
    if class_order:
        for key in "weight", "bias":
            name = f"{network.TYPE_LAYER}.{key}"
            state_dict[name] = state_dict[name][[0, *(index + 1 for index in class_order)]]
        factors = spec.postprocessing.class_factors
        config = replace(spec.postprocessing, class_factors=factors and tuple(factors[index] for index in class_order))
        spec = replace(spec, classes=tuple(spec.classes[index].title() for index in class_order), postprocessing=config)
    path.parent.mkdir(exist_ok=True)
    save_checkpoint(path, replace(spec, **spec_changes), state_dict, bits=32)
    return path


def test_region_can_be_geometry_or_geojson_mapping(model, patch):
    region = shapely.Polygon([(0, 0), (250, 10), (20, 240)])
    centroids = get_centroids(model.predict(patch))
    expected = centroids[shapely.contains_xy(region, *centroids.T)]
    for argument in region, region.__geo_interface__:
        assert np.array_equal(get_centroids(model.predict(patch, region=argument)), expected)
    assert len(model.predict(patch, region=shapely.Polygon([(0, 0), (256, 256), (256, 0), (0, 256)]))) > 10
    for argument in [(0, 0), (9, 9)], {"type": "Polygon"}, shapely.Point(5, 5):
        with pytest.raises(nucensus.InputError, match="region"):
            model.predict(patch, region=argument)


def test_pickled_model_keeps_weights_and_settings(tmp_path, patch):
    path = save_fast_variant(tmp_path / "model.safetensors")
    model = nucensus.load(path, device="cpu", postprocessing={"min_area": 80})
    expected = model.predict(patch)
    path.unlink()
    restored_model = pickle.loads(pickle.dumps(model))
    assert np.array_equal(restored_model.predict(patch).instances, expected.instances)
    assert np.bincount(expected.instances.ravel()).min() >= 80


def test_library_does_not_configure_allocator(patch, monkeypatch):
    load_library, library_names = ctypes.CDLL.__init__, []

    def record_library(self, name, *args, **kwargs):
        library_names.append(name)
        load_library(self, name, *args, **kwargs)

    monkeypatch.setattr(ctypes.CDLL, "__init__", record_library)
    nucensus.load("fast", device="cpu").predict(patch)
    assert None not in library_names  # `mallopt` is reached through the handle of the process itself.


@pytest.mark.parametrize("tile_size", [None, 128])
def test_postprocessed_maps_match_prediction(model, patch, tile_size):
    image = patch[:150, :203]
    maps = model.predict_maps(image, tile_size=tile_size)
    assert [array.shape for array in maps] == [(150, 203), (2, 150, 203), (7, 150, 203)]
    labels = postprocess_maps(*maps, **model.postprocessing)
    expected = stack_label_maps(model.predict(image, tile_size=tile_size, run_qc=False))
    assert compute_match_fraction(labels, expected) == 1 and np.array_equal(labels[..., 1], expected[..., 1])


def test_stack_is_resampled_to_model_pixel_size(model, patch, expected_labels, tmp_path):
    enlarged = cv2.resize(patch, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)[:256, :256]
    labels, counts = model.predict_stack(enlarged[None], mpp=0.25, run_qc=False)
    assert compute_match_fraction(labels[0, ::2, ::2], expected_labels[:128, :128]) > 0.8
    # The same network, declared to work at twice the pixel size, must halve a stack at the default 0.5 µm/px.
    coarse_model = nucensus.load(save_fast_variant(tmp_path / "coarse.safetensors", mpp=1.0), device="cpu")
    coarse_labels, coarse_counts = coarse_model.predict_stack(enlarged[None], run_qc=False)
    assert np.array_equal(coarse_labels, labels) and np.array_equal(coarse_counts, counts)


def test_ensemble_of_one_model_matches_that_model(patch, model, expected_labels):
    ensemble = nucensus.load(["fast"] * 3, device="cpu")
    assert ensemble.postprocessing == model.postprocessing
    assert np.array_equal(stack_label_maps(ensemble.predict(patch)), expected_labels)


def test_cross_validation_directory_pairs_classes_by_name(tmp_path, patch, model, expected_labels):
    save_fast_variant(tmp_path / "fold0" / "model.safetensors")
    save_fast_variant(tmp_path / "fold1" / "model.safetensors", [3, 0, 5, 1, 2, 4])
    ensemble = nucensus.load(tmp_path, device="cpu")
    assert len(ensemble.engine.member_specs) == 2
    assert (ensemble.class_names, ensemble.postprocessing) == (model.class_names, model.postprocessing)
    assert np.array_equal(stack_label_maps(ensemble.predict(patch)), expected_labels)
    (tmp_path / "fold2").mkdir()
    with pytest.raises(nucensus.InputError, match=r"fold2.model\.safetensors does not exist"):
        nucensus.load(tmp_path)


def test_ensemble_averages_maps_of_different_architectures(tmp_path, patch, model):
    spec = ModelSpec("convnext-hovernet", {"widths": [16, 24, 32, 48]}, postprocessing=PostprocessingConfig("baseline"))
    path = tmp_path / "other.safetensors"
    save_checkpoint(path, spec, build_network(spec).state_dict())
    image = patch[:40, :72]
    member_maps = model.predict_maps(image), nucensus.load(path, device="cpu").predict_maps(image)
    ensemble = nucensus.load(["fast", path], device="cpu")
    assert ensemble.postprocessing["threshold"] == model.postprocessing["threshold"]
    for averaged, first, second in zip(ensemble.predict_maps(image), *member_maps, strict=True):
        assert np.allclose(averaged, (first + second) / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("spec_changes", "message"), [({"mpp": 0.25}, "same pixel size"), ({"classes": tuple("abcdef")}, "same classes")]
)
def test_incompatible_members_are_rejected(tmp_path, spec_changes, message):
    with pytest.raises(nucensus.InputError, match=rf"{message}.*fast.*other\.safetensors"):
        nucensus.load(["fast", save_fast_variant(tmp_path / "other.safetensors", **spec_changes)])
