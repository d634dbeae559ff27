"""The paired comparison of two predictions of one truth."""

from collections.abc import Collection
from typing import Any

import numpy as np

from nucensus.errors import InputError
from nucensus.evaluation.bootstrap import Resampling
from nucensus.evaluation.error_analysis import ScoredSamples
from nucensus.evaluation.score_terms import reduce_terms, sum_terms


def compare_samples(
    samples_a: ScoredSamples, samples_b: ScoredSamples, trained_on: Collection[str] | None = None
) -> dict[str, Any]:
    """Return the result of ``nucensus compare --json``: each score of A and B, and B minus A with a 95% interval.

    If ``trained_on`` names some of the source images, ``unseen`` repeats the comparison without them.
    """
    if samples_a.class_names != samples_b.class_names:
        raise InputError(
            f"A is scored on the classes {', '.join(samples_a.class_names)} and B on "
            f"{', '.join(samples_b.class_names)}; name the truth's classes in a classes.txt"
        )
    if (samples_a.unit, len(samples_a.names)) != (samples_b.unit, len(samples_b.names)):
        raise InputError(
            f"A has {len(samples_a.names)} {samples_a.unit} and B has {len(samples_b.names)} {samples_b.unit}"
        )
    if len(samples_a.names) < 2:
        raise InputError(f"a comparison needs at least 2 {samples_a.unit} to estimate the noise, got 1")
    comparison = _compare_subset(samples_a, samples_b, np.arange(len(samples_a.names)))
    is_trained_on = samples_a.find_trained_on(trained_on)
    if is_trained_on.any():
        comparison["trained_on"] = {samples_a.unit: int(is_trained_on.sum())}
        if len(unseen_indices := np.flatnonzero(~is_trained_on)) > 1:
            comparison["unseen"] = _compare_subset(samples_a, samples_b, unseen_indices)
    return comparison


def _compare_subset(samples_a: ScoredSamples, samples_b: ScoredSamples, indices: np.ndarray) -> dict[str, Any]:
    shared_keys = samples_a.terms.keys() & samples_b.terms.keys()
    terms_a = {key: samples_a.terms[key][indices] for key in shared_keys}
    terms_b = {key: samples_b.terms[key][indices] for key in shared_keys}
    source_names = np.array(samples_a.source_names)[indices] if samples_a.source_names else ()
    has_sources = len(set(source_names)) > 1
    resampling = Resampling.from_names(source_names if has_sources else indices)
    scores_a, scores_b = reduce_terms(sum_terms(terms_a)), reduce_terms(sum_terms(terms_b))
    resampled_a, resampled_b = resampling.resample_scores(terms_a), resampling.resample_scores(terms_b)

    def tabulate_difference(score_a: np.ndarray, score_b: np.ndarray, resampled: np.ndarray) -> dict[str, float]:
        lower, upper = resampling.compute_difference_interval(score_b - score_a, resampled)
        row = {
            "score_a": score_a,
            "score_b": score_b,
            "difference": score_b - score_a,
            "ci_lower": lower,
            "ci_upper": upper,
        }
        return {key: float(value) for key, value in row.items()}

    comparison: dict[str, Any] = {
        key: tabulate_difference(score_a, scores_b.overall[key], resampled_b.overall[key] - resampled_a.overall[key])
        for key, score_a in scores_a.overall.items()
    }
    comparison["classes"] = {name: {} for name in samples_a.class_names}
    for key, class_scores_a in scores_a.by_class.items():
        resampled = resampled_b.by_class[key] - resampled_a.by_class[key]
        for index, name in enumerate(samples_a.class_names):
            row = tabulate_difference(class_scores_a[index], scores_b.by_class[key][index], resampled[:, index])
            comparison["classes"][name][key] = row
    comparison["bootstrap"] = {
        "unit": "images" if has_sources else samples_a.unit,
        "count": resampling.group_count,
        samples_a.unit: len(indices),
    }
    return comparison


def get_winner(row: dict[str, float]) -> str | None:
    """Return "A" or "B" if the interval of a difference excludes 0, otherwise None."""
    if row["ci_lower"] > 0:
        return "B"
    return "A" if row["ci_upper"] < 0 else None
