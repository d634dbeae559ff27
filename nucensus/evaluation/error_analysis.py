"""Scores and errors overall, by class, by cohort and by sample."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from nucensus.evaluation.bootstrap import Resampling
from nucensus.evaluation.metrics import MatchStatistics
from nucensus.evaluation.score_terms import Scores, ScoreTerms, reduce_terms, sum_terms
from nucensus.formats.lizard import get_cohort
from nucensus.formats.tables import get_source_name, normalize_column_name

WORST_SAMPLE_COUNT = 8

# A metric is undefined for a sample in which this term is zero.
_REQUIRED_TERMS = {
    **dict.fromkeys(("pq", "dq", "sq"), "has_outlines"),
    **dict.fromkeys(("aji", "dice"), "has_nuclei"),
    "mpq": "has_classes",
    "detection_f1": "point_outcomes",
}


@dataclass(frozen=True)
class ScoredSamples:
    """The comparison of N patches or images with their truth.

    Attributes
    ----------
    names : list of str
        The name of each sample.
    source_names : list of str or None
        The image that each sample was cut from; None if that is unknown.
    statistics : MatchStatistics or None
        Present if the truth has outlines. Its classes are ``class_names``, then ``unscored_names``.
    """

    unit: Literal["patches", "images"]
    class_names: tuple[str, ...]
    terms: ScoreTerms
    names: list[str]
    source_names: list[str] | None = None
    statistics: MatchStatistics | None = None
    unscored_names: tuple[str, ...] = ()

    @classmethod
    def from_terms(cls, terms: ScoreTerms, class_names: Sequence[str], patch_names: Sequence[str] = ()) -> Self:
        """``patch_names`` are those of a ``patch_info.csv``. Without them, a patch's name is its index."""
        names = list(patch_names) or [str(index) for index in range(len(terms["has_counts"]))]
        return cls("patches", tuple(class_names), terms, names, list(map(get_source_name, patch_names)) or None)

    @classmethod
    def from_statistics(
        cls,
        statistics: MatchStatistics,
        class_names: Sequence[str],
        patch_names: Sequence[str] = (),
        unscored_names: tuple[str, ...] = (),
    ) -> Self:
        samples = cls.from_terms(statistics.compute_terms(len(class_names)), class_names, patch_names)
        return replace(samples, statistics=statistics, unscored_names=unscored_names)

    def find_trained_on(self, trained_on: Collection[str] | None) -> np.ndarray:
        """Return whether the source image of each sample is named in ``trained_on``."""
        keys = set(map(normalize_column_name, trained_on or ()))
        return np.array([normalize_column_name(name) in keys for name in self.source_names or [""] * len(self.names)])

    def compute_scores(self, mask: np.ndarray | None = None) -> Scores:
        return reduce_terms(sum_terms(self.terms, mask))

    def count_mistakes(self) -> np.ndarray:
        """Return each sample's false positives plus false negatives. A wrong class is one of each."""
        if "class_point_outcomes" in self.terms:
            class_mistakes = self.terms["class_point_outcomes"][..., 1:3].sum((1, 2))
            return np.maximum(class_mistakes, self.terms["point_outcomes"][:, 1:3].sum(1))
        if "point_outcomes" in self.terms:
            return self.terms["point_outcomes"][:, 1:3].sum(1)
        if self.statistics is not None:
            return self.statistics.by_class[..., 1:3].sum((1, 2)).astype(int)
        return np.zeros(len(self.names), int)


def analyze_errors(
    statistics: MatchStatistics, class_names: Sequence[str], patch_names: Sequence[str] = ()
) -> dict[str, Any]:
    """Return ``summarize_samples`` of the statistics of patches."""
    return summarize_samples(ScoredSamples.from_statistics(statistics, class_names, patch_names))


def summarize_samples(samples: ScoredSamples, trained_on: Collection[str] | None = None) -> dict[str, Any]:
    """Return the result of ``nucensus evaluate --json``. docs/evaluation.md lists its keys."""
    scores = samples.compute_scores()
    summary: dict[str, Any] = _convert_scores(scores) | {samples.unit: len(samples.names)}
    summary["classes"] = _tabulate_classes(samples, scores)
    if samples.statistics is not None:
        matched, spurious, missed, _ = samples.statistics.binary.sum(0).astype(int).tolist()
        split, merged = samples.statistics.split_merged.sum(0).tolist()
        summary["errors"] = {
            "matched": matched,
            "missed": missed,
            "spurious": spurious,
            "split": split,
            "merged": merged,
        }
        if "class_outcomes" in samples.terms:
            summary["confusion"] = samples.statistics.confusion.sum(0).tolist()
    elif "point_outcomes" in samples.terms:
        matched, spurious, missed = samples.terms["point_outcomes"].sum(0).tolist()
        summary["errors"] = {"matched": matched, "missed": missed, "spurious": spurious}
    if "errors" in summary:
        summary["worst"] = _list_worst_samples(samples)
    if samples.unscored_names and samples.class_names:
        summary["unscored_classes"] = list(samples.unscored_names)
    if samples.source_names and len(set(samples.source_names)) > 1:
        summary |= _summarize_sources(samples, samples.source_names)
    if (is_trained_on := samples.find_trained_on(trained_on)).any():
        for key, mask in ("trained_on", is_trained_on), ("unseen", ~is_trained_on):
            subset_scores = _convert_scores(samples.compute_scores(mask)) if mask.any() else {}
            summary[key] = {samples.unit: int(mask.sum())} | subset_scores
    return summary


def _convert_scores(scores: Scores) -> dict[str, Any]:
    return {key: float(value) for key, value in scores.overall.items()}


def _tabulate_classes(samples: ScoredSamples, scores: Scores) -> dict[str, dict[str, float]]:
    columns = dict(scores.by_class)
    if "true_count" in samples.terms:
        columns |= {key: samples.terms[f"{key}_count"].sum(0).round().astype(int) for key in ("true", "predicted")}
    return {
        name: {key: column[index].item() for key, column in columns.items()}
        for index, name in enumerate(samples.class_names)
    }


def _list_worst_samples(samples: ScoredSamples) -> list[dict[str, Any]]:
    """A patch with two nuclei can score 0 by chance, so the order is by the number of mistakes, not by score."""
    mistake_counts = samples.count_mistakes()
    indices = np.argsort(-mistake_counts, kind="stable")[:WORST_SAMPLE_COUNT].tolist()
    index_key = "patch" if samples.unit == "patches" else "image"
    rows = []
    for index in indices:
        row = {index_key: index, "name": samples.names[index], "mistakes": int(mistake_counts[index])}
        if "pq" in samples.terms and samples.terms["has_outlines"][index]:
            row["pq"] = float(samples.terms["pq"][index])
        if mistake_counts[index]:
            rows.append(row)
    return rows


def _summarize_sources(samples: ScoredSamples, source_names: Sequence[str]) -> dict[str, Any]:
    """Return ``intervals`` over the source images and, if their names have shared prefixes, ``cohorts``."""
    resampling = Resampling.from_names(source_names)
    resampled = resampling.resample_scores(samples.terms).overall
    intervals = {key: resampling.compute_percentile_interval(values).tolist() for key, values in resampled.items()}
    cohort_names = np.array([get_cohort(name) for name in source_names])
    if len(set(cohort_names)) == resampling.group_count:
        return {"intervals": intervals}
    cohorts = {
        str(name): _convert_scores(samples.compute_scores(cohort_names == name)) for name in np.unique(cohort_names)
    }
    return {"intervals": intervals, "cohorts": cohorts}


def tabulate_samples(samples: ScoredSamples, trained_on: Collection[str] | None = None) -> list[list[object]]:
    """Return a header and a row for each sample. An undefined score is None."""
    terms, scores = samples.terms, reduce_terms(samples.terms)
    columns: dict[str, Any] = {"index": range(len(samples.names)), "name": samples.names}
    if samples.source_names:
        columns["source"] = samples.source_names
        if trained_on is not None:
            columns["trained_on"] = np.where(samples.find_trained_on(trained_on), "true", "false").tolist()
    for key, values in scores.overall.items():
        if key in _REQUIRED_TERMS:
            is_defined = terms[_REQUIRED_TERMS[key]].reshape(len(values), -1).any(1)
            columns[key] = np.where(is_defined, values.round(6).astype(object), np.array(None)).tolist()
    outcomes = terms.get("point_outcomes", samples.statistics and samples.statistics.binary)
    if outcomes is not None:
        columns |= dict(zip(("matched", "spurious", "missed"), outcomes[:, :3].astype(int).T.tolist(), strict=True))
        columns["mistakes"] = samples.count_mistakes().tolist()
    for index, name in enumerate(samples.class_names):
        for key in "true", "predicted":
            counts = terms[f"{key}_count"][:, index].tolist()
            columns[f"{key}_{name}"] = [int(count) if count.is_integer() else count for count in counts]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]
