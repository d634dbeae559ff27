"""95% intervals of scores and of their differences, from a seeded bootstrap over groups of samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nucensus.evaluation.score_terms import Scores, ScoreTerms, reduce_terms, sum_terms

RESAMPLE_COUNT = 2000
_UPPER_TAIL = 0.975
_ONE_SIGMA_QUANTILES = (0.1587, 0.8413)
_MAX_WEIGHTS_PER_CHUNK = 2_000_000


class Resampling(NamedTuple):
    """The group of each sample, as 0 to G - 1. A group is drawn whole, since its samples are not independent."""

    group_indices: np.ndarray

    @classmethod
    def from_names(cls, group_names: Sequence[str] | np.ndarray) -> "Resampling":
        return cls(np.unique(group_names, return_inverse=True)[1])

    @property
    def group_count(self) -> int:
        return int(self.group_indices.max()) + 1

    def resample_scores(self, terms: ScoreTerms) -> Scores:
        """Return the scores of each resample. The seed is fixed, so calls with different ``terms`` are paired."""
        rng, group_count = np.random.default_rng(0), self.group_count
        group_terms = {key: np.zeros((group_count, *term.shape[1:])) for key, term in terms.items()}
        for key, term in terms.items():
            np.add.at(group_terms[key], self.group_indices, term)
        chunk_size = max(1, _MAX_WEIGHTS_PER_CHUNK // group_count)
        probabilities = np.full(group_count, 1 / group_count)
        chunks = []
        for start in range(0, RESAMPLE_COUNT, chunk_size):
            weights = rng.multinomial(group_count, probabilities, min(chunk_size, RESAMPLE_COUNT - start))
            chunks.append(sum_terms(group_terms, weights))
        return reduce_terms({key: np.concatenate([chunk[key] for chunk in chunks]) for key in terms})

    def compute_critical_value(self) -> float:
        """Return the half-width of a 95% interval, in bootstrap standard errors.

        With few groups, 1.96 gives intervals that are too narrow. This is Student's t with Bessel's correction, at
        Kish's effective number of groups, which is lower when their sizes differ.
        """
        from scipy.special import stdtrit

        sizes = np.bincount(self.group_indices)
        effective_count = max(2, sizes.sum() ** 2 / np.square(sizes).sum())
        return float(stdtrit(effective_count - 1, _UPPER_TAIL) * np.sqrt(effective_count / (effective_count - 1)))

    def compute_percentile_interval(self, resampled: np.ndarray) -> np.ndarray:
        """Return the (2, ...) bounds of the expanded percentile interval of (resamples, ...) values."""
        from scipy.special import ndtr

        tail = ndtr(-self.compute_critical_value())
        return np.quantile(resampled, [tail, 1 - tail], axis=0)

    def compute_difference_interval(self, difference: np.ndarray, resampled: np.ndarray) -> np.ndarray:
        """Return the (2, ...) bounds that contain both the percentile interval and the t interval of a difference.

        The first follows a skewed distribution. The second keeps its coverage with so few groups that all resamples
        may have the same sign by chance.
        """
        lower, upper = self.compute_percentile_interval(resampled)
        # Quantiles estimate the standard error, since a rare class gives R² extreme values in a few resamples.
        low_quantile, high_quantile = np.quantile(resampled, _ONE_SIGMA_QUANTILES, axis=0)
        half_width = self.compute_critical_value() * (high_quantile - low_quantile) / 2
        return np.array([np.minimum(lower, difference - half_width), np.maximum(upper, difference + half_width)])
