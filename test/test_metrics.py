"""The metrics on arrays, against plain reference calculations."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from nucensus import InputError, conic
from nucensus.evaluation import metrics, score_terms
from nucensus.evaluation.array_scoring import compute_metrics
from nucensus.evaluation.bootstrap import Resampling
from nucensus.evaluation.comparison import compare_samples, get_winner
from nucensus.evaluation.error_analysis import ScoredSamples
from nucensus.evaluation.point_matching import count_matches, match_points

SEEDS = st.integers(0, 10**6)


def make_block_labels(seed, noise=0.0):
    """Return blocks of nuclei with gaps in their ids. A fraction ``noise`` of pixels takes a neighbor's labels."""
    rng = np.random.default_rng(seed)
    ids = rng.choice([0, 0, 3, 7, 8, 50, 900, 70000], (6, 6)).repeat(8, 0).repeat(8, 1)
    labels = np.stack([ids, (ids % 3 + 1) * (ids > 0)], -1)
    is_moved = np.random.default_rng(seed + 1).random(ids.shape) < noise
    return np.where(is_moved[..., None], np.roll(labels, 8, 1), labels)


def list_masks(instances):
    return [instances == instance_id for instance_id in np.unique(instances) if instance_id]


def compute_reference_outcomes(y_true, y_pred):
    true_masks, predicted_masks = list_masks(y_true), list_masks(y_pred)
    ious = [(a & b).sum() / (a | b).sum() for a in true_masks for b in predicted_masks]
    ious = [iou for iou in ious if iou > 0.5]
    return [len(ious), len(predicted_masks) - len(ious), len(true_masks) - len(ious), sum(ious)]


def compute_reference_aji(y_true, y_pred):
    predicted_masks = list_masks(y_pred)
    intersection = union = 0
    used_indices = set()
    for true_mask in list_masks(y_true):
        ious = [(true_mask & mask).sum() / (true_mask | mask).sum() for mask in predicted_masks]
        if max(ious, default=0) == 0:
            union += true_mask.sum()
            continue
        index = int(np.argmax(ious))
        used_indices.add(index)
        intersection += (true_mask & predicted_masks[index]).sum()
        union += (true_mask | predicted_masks[index]).sum()
    union += sum(mask.sum() for index, mask in enumerate(predicted_masks) if index not in used_indices)
    return intersection / union


@given(SEEDS, st.floats(0, 0.7))
def test_matching_equals_reference(seed, noise):
    y_true, y_pred = make_block_labels(seed), make_block_labels(seed, noise)
    statistics = metrics.match_instances([(y_true, y_pred)], 3)
    assert statistics.binary[0] == pytest.approx(compute_reference_outcomes(y_true[..., 0], y_pred[..., 0]))
    for class_id in 1, 2, 3:
        masked_maps = (labels[..., 0] * (labels[..., 1] == class_id) for labels in (y_true, y_pred))
        assert statistics.by_class[0, class_id - 1] == pytest.approx(compute_reference_outcomes(*masked_maps))
    assert statistics.confusion[0, 1:].sum() == len(list_masks(y_true[..., 0]))


@given(SEEDS, st.floats(0, 0.9))
def test_aji_dice_dq_and_sq_equal_reference(seed, noise):
    y_true = make_block_labels(seed)[..., 0]
    pairs = [
        (y_true, make_block_labels(seed, noise)[..., 0]),
        (y_true, make_block_labels(seed + 5)[..., 0]),
        (y_true * (np.arange(48) < 10), np.roll(y_true, 3, 1) * (np.arange(48) < 20)),
        (y_true, 0 * y_true),
    ]
    rows = []
    for true_map, predicted_map in pairs:
        tp, fp, fn, iou_sum = compute_reference_outcomes(true_map, predicted_map)
        dice = 2 * ((true_map > 0) & (predicted_map > 0)).sum() / ((true_map > 0).sum() + (predicted_map > 0).sum())
        aji = compute_reference_aji(true_map, predicted_map)
        rows.append([aji, dice, tp / (tp + fp / 2 + fn / 2), iou_sum / max(tp, 1)])
    scores = compute_metrics(*zip(*pairs, strict=True))
    assert [scores[key] for key in ("aji", "dice", "dq", "sq")] == pytest.approx(np.mean(rows, 0), abs=1e-5)


def test_empty_patch_scores_zero_and_full_patch_needs_no_background():
    empty, full = np.zeros((64, 64, 2), int), np.ones((64, 64, 2), int)
    scores = compute_metrics([empty, full], [empty, full])
    expected = {"pq": 0.5, "mpq": 1, "mpq_plus": 1 / 6, "r2": 1, "aji": 1, "dice": 1}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_splits_and_merges_are_counted_separately():
    one_nucleus = np.ones((40, 40, 2), int)
    two_nuclei = one_nucleus.copy()
    two_nuclei[20:, :, 0] = 2
    statistics = metrics.match_instances([(one_nucleus, two_nuclei), (two_nuclei, one_nucleus)])
    assert statistics.split_merged.tolist() == [[1, 0], [0, 1]]


@given(SEEDS, st.sampled_from([1, 0.1, 1000]))
def test_r2_equals_scikit_learn(seed, scale):
    counts = np.random.default_rng(seed).integers(0, 2, (3, 2, 8))
    scores = score_terms.reduce_terms(score_terms.sum_terms(score_terms.compute_count_terms(counts * scale)))
    assert scores.by_class["r2"] == pytest.approx(r2_score(counts[:, 0], counts[:, 1], multioutput="raw_values"))


def test_nucleus_with_one_central_pixel_is_counted():
    labels = np.zeros((256, 256, 2), int)
    labels[10:17, 10:17], labels[240:, 100:110], labels[239:, 230:240] = (1, 2), (2, 3), (9, 6)
    assert conic.count_central_nuclei(labels).tolist() == [0, 1, 0, 0, 0, 1]


@given(SEEDS, st.integers(0, 5), st.integers(0, 5))
def test_point_matching_equals_exhaustive_search(seed, true_count, predicted_count):
    rng = np.random.default_rng(seed)
    true_points, predicted_points = rng.integers(0, 9, (true_count, 2)), rng.integers(0, 9, (predicted_count, 2))
    distances = np.linalg.norm(true_points[:, None] - predicted_points, axis=2)
    candidates = []
    for assignment in itertools.permutations(range(max(true_count, predicted_count)), true_count):
        pairs = [distances[row, column] for row, column in enumerate(assignment) if column < predicted_count]
        candidates.append((-sum(distance <= 4 for distance in pairs), sum(d for d in pairs if d <= 4)))
    rows, columns = match_points(true_points, predicted_points, 4)
    assert len(set(rows)) == len(set(columns)) == len(rows)
    assert (-len(rows), distances[rows, columns].sum()) == pytest.approx(min(candidates))


def test_class_sets_accept_any_member_and_classless_points_accept_all():
    class_sets = np.array([[True, True, False], [False, False, True]])
    matches = np.arange(4), np.arange(4)
    statistics = count_matches(matches, np.array([1, 1, 2, 0, 2]), np.array([2, 3, 3, 1, 1, 1]), class_sets)
    assert statistics.detection.tolist() == [4, 2, 1]
    assert statistics.by_class.tolist() == [[1, 2, 1], [1, 1, 1]]


def make_three_nuclei():
    labels = np.zeros((30, 60, 2), int)
    for index in range(3):
        labels[10:20, 5 + 20 * index : 15 + 20 * index] = index + 1
    return labels


def test_compute_metrics_pairs_and_merges_classes_by_name():
    y_true = make_three_nuclei()
    y_pred = np.stack([y_true[..., 0], np.array([0, 3, 2, 1])[y_true[..., 1]]], -1)
    names = {"true_classes": ["a", "b", "c"], "predicted_classes": ["C", "b", "a"]}
    assert compute_metrics(y_true, y_pred, **names)["mpq_plus"] == pytest.approx(1, abs=1e-5)
    assert compute_metrics(y_true, y_true, **names)["mpq_plus"] == pytest.approx(1 / 3, abs=1e-5)
    merged = compute_metrics(y_true, y_true, **names, merge={"outer": ["a", "c"]})
    assert list(merged["classes"]) == ["outer", "b"]
    assert merged["mpq_plus"] == pytest.approx(1, abs=1e-5)


def test_compute_metrics_ignores_nuclei_outside_the_mask():
    y_pred = make_three_nuclei()
    y_true = y_pred * (y_pred[..., :1] == 1)
    mask = np.broadcast_to(np.arange(60) < 27, (30, 60))
    assert compute_metrics(y_true, y_pred)["errors"]["spurious"] == 2
    assert compute_metrics(y_true, y_pred, mask=mask)["pq"] == pytest.approx(1, abs=1e-5)


def test_compute_metrics_scores_points():
    points = pd.DataFrame({"x": [11, 30, 58], "y": [15, 14, 2], "class": ["a", "a", "b"]})
    scores = compute_metrics(points, make_three_nuclei(), predicted_classes=["a", "b", "c"])
    assert scores["detection_f1"] == pytest.approx(2 / 3)
    assert {name: row["f1"] for name, row in scores["classes"].items()} == pytest.approx({"a": 2 / 3, "b": 0})
    assert "pq" not in scores


@pytest.mark.parametrize(
    ("y_pred", "options", "cause"),
    [
        (np.zeros((30, 61, 2)), {}, "not the same patches"),
        (np.zeros((2, 30, 60, 2)), {}, "y_true has 1 images and y_pred has 2"),
        (np.full((30, 60, 2), 0.5), {}, "whole numbers"),
        (np.zeros((1, 30, 60, 3)), {}, r"shape \(H, W\) or \(H, W, 2\)"),
        (np.zeros((30, 60, 2)), {"mask": np.ones((3, 3))}, "mask has shape"),
        (np.zeros((30, 60, 2)), {"merge": {"x": ["tumor"]}}, "cannot merge tumor"),
        (np.zeros((30, 60, 2)), {"merge": {"x": ["plasma"], "y": ["plasma"]}}, "merged into both"),
    ],
)
def test_compute_metrics_rejects_invalid_arguments(y_pred, options, cause):
    with pytest.raises(InputError, match=cause):
        compute_metrics(make_three_nuclei(), y_pred, **options)


def test_resampled_scores_equal_scores_of_repeated_patches():
    statistics = metrics.match_instances((make_block_labels(seed), make_block_labels(seed, 0.3)) for seed in range(4))
    resampled = Resampling.from_names(["a", "a", "b", "a"]).resample_scores(statistics.compute_terms()).overall
    resamples = [0, 1, 3, 0, 1, 3], [0, 1, 2, 3], [2, 2]
    expected = [metrics.compute_scores(statistics.select(np.array(indices))) for indices in resamples]
    for key in metrics.METRIC_TITLES:
        assert np.unique(resampled[key].round(5)) == pytest.approx(np.unique([row[key] for row in expected]), abs=2e-5)


def simulate_prediction(rng, true_counts, image_indices, recall=0.75):
    """Return the samples of a model whose recall varies by source image, so that its patches are correlated."""
    image_recalls = np.clip(rng.normal(recall, 0.08, image_indices.max() + 1), 0, 1)[image_indices, None]
    tp = rng.binomial(true_counts, image_recalls)
    fp = rng.poisson(0.2 * true_counts)
    by_class = np.stack([tp, fp, true_counts - tp, tp * rng.normal(0.8, 0.02, tp.shape)], -1)
    binary = by_class.sum(1)
    areas = np.column_stack([binary[:, 3], binary[:, :3].sum(1), 2 * binary[:, 3], (tp + fp + true_counts).sum(1)])
    terms = score_terms.compute_outline_terms(binary, by_class, areas)
    terms |= score_terms.compute_count_terms(np.stack([true_counts, tp + fp], 1))
    return ScoredSamples.from_terms(terms, ["common", "rare"], [f"image{index}-0" for index in image_indices])


def list_winners(image_count, recall_b, trial_count):
    rng = np.random.default_rng(image_count)
    winners = {key: [] for key in metrics.METRIC_TITLES}
    for _ in range(trial_count):
        image_indices = np.repeat(np.arange(image_count), rng.integers(1, 12, image_count))
        true_counts = rng.poisson(rng.gamma(2, (20, 2), (image_count, 2))[image_indices])
        samples = [simulate_prediction(rng, true_counts, image_indices, recall) for recall in (0.75, recall_b)]
        comparison = compare_samples(*samples)
        for key in winners:
            winners[key].append(get_winner(comparison[key]))
    return winners


@pytest.mark.parametrize("image_count", [5, 24])
def test_comparison_of_equally_good_predictions_rarely_reports_a_difference(image_count):
    for key, winners in list_winners(image_count, 0.75, 200).items():
        assert 200 - winners.count(None) <= 16, key


def test_comparison_detects_a_real_difference():
    assert list_winners(24, 0.9, 20)["mpq_plus"].count("B") >= 18
