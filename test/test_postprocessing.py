"""Conversion of maps into nuclei, their outlines, and test-time augmentation."""

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import label, regionprops
from support import read_itk

from nucensus import InputError, conic
from nucensus.config import PostprocessingConfig
from nucensus.evaluation import metrics
from nucensus.label_maps import count_nuclei
from nucensus.networks import Maps
from nucensus.postprocessing.contours import extract_outlines
from nucensus.postprocessing.region_properties import compute_region_properties
from nucensus.postprocessing.segmentation import TileMaps, postprocess_maps, segment_maps
from nucensus.postprocessing.watershed import compute_flood_levels, run_slope_watershed
from nucensus.runtime.tta import predict_with_tta
from nucensus.training.targets import compute_hover_maps

seeds = st.integers(0, 10**6)


def create_smooth_noise(seed, *shape):
    noise = np.random.default_rng(seed).normal(size=shape)
    return 8 * ndimage.gaussian_filter(noise, 2, axes=(-2, -1)).astype("f4")


def segment_planes(planes, **settings):
    return run_slope_watershed(planes[0], compute_flood_levels(planes[1:], 0), PostprocessingConfig(**settings))


def compute_pq(y_true, y_pred):
    return metrics.compute_scores(metrics.match_instances(zip(y_true, y_pred, strict=True)))["pq"]


@given(seeds)
def test_central_counts_and_confidences_match_reference(seed):
    probability = create_smooth_noise(seed, 80, 96).clip(0, 1)
    types = np.exp(create_smooth_noise(seed + 2, 7, 20, 24))
    maps = TileMaps(probability, create_smooth_noise(seed + 1, 2, 80, 96), types / types.sum(0))
    segmentation = segment_maps(maps, PostprocessingConfig(min_area=1))
    counts, center = segmentation.count_central_nuclei(), slice(conic.COUNT_MARGIN, -conic.COUNT_MARGIN)
    assert counts.tolist() == count_nuclei(segmentation.build_label_map()[center, center], 6).tolist()
    assert 0 < counts.sum() < len(segmentation.classes)
    means = ndimage.mean(probability, segmentation.instances, np.arange(len(segmentation.classes)) + 1)
    assert segmentation.compute_confidences(probability) == pytest.approx(means * segmentation.scores.max(1))


@pytest.mark.parametrize("method", ["slope", "convnext", "baseline"])
def test_touching_nuclei_are_separated_and_classified(method):
    labels = np.zeros((64, 64, 2), np.int32)
    labels[10:26, 10:26], labels[10:26, 26:42], labels[26:42, 10:26], labels[55, 55] = (1, 1), (2, 2), (3, 2), (4, 1)
    types = np.eye(3)[labels[..., 1]].transpose(2, 0, 1)
    predicted = postprocess_maps(1 - types[0], compute_hover_maps(labels[..., 0]), types, method=method)
    assert predicted[[18, 18, 34, 55], [18, 34, 18, 55]].tolist() == [[1, 1], [2, 2], [3, 2], [0, 0]]
    assert compute_pq([labels], [predicted]) > 0.78


def test_class_factors_and_min_certainty_apply():
    probability = np.zeros((32, 32), "f4")
    probability[2:10, 2:10], probability[20:28, 20:28] = 0.9, 0.6
    types = np.full((3, 8, 8), np.reshape([0.1, 0.5, 0.4], (3, 1, 1)), "f4")
    maps = TileMaps(probability, np.zeros((2, 32, 32), "f4"), types)
    assert segment_maps(maps, PostprocessingConfig()).classes.tolist() == [1, 1]
    assert segment_maps(maps, PostprocessingConfig(min_certainty=0.7, class_factors=(1, 2))).classes.tolist() == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probability": np.zeros((32, 48, 1))}, r"probability must have shape \(H, W\), got \(32, 48, 1\)"),
        ({"probability": np.full((32, 48), -4)}, "sigmoid"),
        ({"probability": "map.npy"}, "numeric array"),
        ({"hv": np.zeros((32, 48, 2))}, r"hv must have shape \(2, 32, 48\).*got \(32, 48, 2\)"),
        ({"hv": np.full((2, 32, 48), np.nan)}, "NaN"),
        ({"types": np.zeros((32, 48, 7))}, r"types must have shape .* got \(32, 48, 7\)"),
        ({"types": np.zeros((7, 8, 11))}, "integer stride"),
        ({"types": np.zeros((32, 48))}, "types must have shape"),
        ({"types": np.zeros((1, 32, 48))}, "types must have shape"),
        ({"treshold": 0.4}, "did you mean threshold"),
        ({"class_factors": [1.0, 2.0]}, "one value per class: 6, not 2"),
    ],
)
def test_invalid_maps_and_settings_are_rejected(arguments, message):
    valid_arguments = {"probability": np.zeros((32, 48)), "hv": np.zeros((2, 32, 48)), "types": np.zeros((7, 8, 12))}
    assert not postprocess_maps(**valid_arguments).any()
    with pytest.raises(InputError, match=message):
        postprocess_maps(**valid_arguments | arguments)


@given(seeds)
def test_nuclei_are_connected_ordered_and_cover_mask(seed):
    planes = create_smooth_noise(seed, 3, 50, 70)
    instances = segment_planes(planes, min_area=1)
    assert np.array_equal(instances > 0, planes[0] > 0.5)
    assert np.array_equal(label(instances, connectivity=1), instances)


@given(seeds)
def test_nucleus_does_not_depend_on_distant_pixels(seed):
    planes = create_smooth_noise(seed, 3, 40, 90)
    planes[0, :, 44:46] = 0
    altered_planes = np.concatenate([planes[..., :45], planes[..., 45:] * 50], -1)
    left_halves = (label(segment_planes(maps)[:, :45], connectivity=1) for maps in (planes, altered_planes))
    assert np.array_equal(*left_halves)


def test_baseline_method_matches_official_output_and_slope_method_scores_as_well(shared):
    arrays, truth = np.load(shared / "golden" / "maps.npz"), np.load(shared / "golden" / "labels.npy")
    types = np.eye(7, dtype="f4")[arrays["tp"]].transpose(0, 3, 1, 2)
    patch_maps = list(zip(arrays["np"], arrays["hv"], types, strict=True))
    official = read_itk(shared / "golden" / "pred_seg.mha")
    baseline, slope = ([postprocess_maps(*maps, method=name) for maps in patch_maps] for name in ("baseline", "slope"))
    assert compute_pq(official, baseline) >= 0.99
    assert compute_pq(truth, slope) >= compute_pq(truth, official) - 0.01


@pytest.mark.parametrize("tta_count", [4, 8])
def test_tta_inverts_flips_and_transposes(tta_count):
    def predict_exact_maps(image):
        hv = torch.from_numpy(compute_hover_maps(image[0, 0].numpy().astype(int)))[None]
        return Maps(image[:, :1].clone(), hv, image.clone())

    instances = torch.from_numpy(label(create_smooth_noise(0, 32, 48) > 0)).float().expand(1, 3, 32, 48)
    single_view, averaged = (predict_with_tta(predict_exact_maps, instances, count) for count in (1, tta_count))
    for expected, actual in zip(single_view, averaged, strict=True):
        assert torch.allclose(expected, actual, atol=1e-6)


@given(seeds)
def test_outlines_are_valid_and_features_match_scikit_image(seed):
    instances = label(np.random.default_rng(seed).random((14, 19)) > 0.4, connectivity=1).astype(np.int32)
    properties = compute_region_properties(instances, np.zeros((3, 14, 19), np.uint8), np.ones((14, 19), "f4"))
    outlines, _ = extract_outlines(np.stack([instances] * 2, -1))
    for index, region in enumerate(regionprops(instances)):
        polygon = shapely.Polygon(outlines[index])
        assert polygon.is_valid and polygon.area == ndimage.binary_fill_holes(region.image).sum()
        assert np.array([properties.y[index], properties.x[index]]) / region.area == pytest.approx(region.centroid)
        assert properties.eccentricity[index] == pytest.approx(region.eccentricity, abs=1e-6)


def test_hematoxylin_feature_is_optical_density():
    pure_stain = 256 * 10 ** (-0.5 * np.array([0.65, 0.70, 0.29])) - 1
    planes = pure_stain.round().astype(np.uint8).reshape(3, 1, 1)
    properties = compute_region_properties(np.ones((1, 1), np.int32), planes, np.ones((1, 1), "f4"))
    assert properties.haematoxylin == pytest.approx([0.5], abs=0.01)
