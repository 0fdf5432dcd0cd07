"""95% confidence intervals, over replicates or over players."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri, stdtrit

from reticent.core.ratings import Floats, Indices, Mask

_MIN_RELATIVE_DIFFERENCE = 1e-4
"""A smaller difference is within the convergence tolerance, whatever its confidence interval."""


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    def get_sign(self, reference: float = 0.0) -> int:
        return int(get_significant_sign(self.low, self.high, reference))


class Statistic(NamedTuple):
    """A statistic of the players in `sample_mask`, with each player's influence function value."""

    value: float
    influence: Floats
    sample_mask: Mask

    def subtract_paired(self, other: Statistic, factor: float = 1.0) -> Statistic:
        """Return `self - factor * other`, paired by player so that shared variation cancels."""
        return Statistic(
            self.value - factor * other.value,
            self.influence - factor * other.influence,
            self.sample_mask | other.sample_mask,
        )

    def compute_interval(self, clusters: Indices | None = None) -> Estimate:
        """Return the interval over the sampling of players. A cluster is one observation."""
        influence: np.ndarray = self.influence[self.sample_mask]
        if clusters is not None:
            _, cluster_indices = np.unique(clusters[self.sample_mask], return_inverse=True)
            influence = np.bincount(cluster_indices, influence)
        margin = float(_compute_margin(influence, np.array(len(influence))))
        return Estimate(self.value, self.value - margin, self.value + margin)


def compute_weighted_mean(values: Floats, weights: Floats, mask: Mask | bool = True) -> Statistic:
    """Average the rows in `mask` that have a value and a positive weight. NaN if none has."""
    sample_mask = mask & (weights > 0) & ~np.isnan(values)
    influence = np.zeros(len(values))
    if not sample_mask.any():
        return Statistic(np.nan, influence, sample_mask)
    values, weights = values[sample_mask], weights[sample_mask]
    mean = float((weights * values).sum() / weights.sum())
    influence[sample_mask] = weights * (values - mean) / weights.sum()
    return Statistic(mean, influence, sample_mask)


def compute_quantile(values: Floats, level: float, mask: Mask) -> Statistic:
    """Return the quantile of the values in `mask`, with influence values by Woodruff's method."""
    sample_mask = mask & ~np.isnan(values)
    influence = np.zeros(len(values))
    if not sample_mask.any():
        return Statistic(np.nan, influence, sample_mask)
    sample = values[sample_mask]
    bandwidth = ndtri(0.975) * np.sqrt(level * (1 - level) / len(sample))
    levels = np.clip([level - bandwidth, level, level + bandwidth], 0, 1)
    low, quantile, high = np.quantile(sample, levels)
    inverse_density = (high - low) / (levels[2] - levels[0])
    influence[sample_mask] = (level - (sample <= quantile)) * inverse_density / len(sample)
    return Statistic(float(quantile), influence, sample_mask)


def compute_rate_interval(estimate: Estimate, trial_count: float) -> Estimate:
    """Return the Clopper–Pearson interval of a rate, given its cluster-robust `estimate`.

    Dependent trials count as fewer, following Korn and Graubard, "Confidence Intervals for
    Proportions with Small Expected Number of Positive Counts Estimated from Survey Data".
    """
    rate = min(estimate.value, 1.0)
    if 0 < rate < 1 and estimate.margin > 0:
        trial_count = min(trial_count, rate * (1 - rate) * (ndtri(0.975) / estimate.margin) ** 2)
    successes, failures = rate * trial_count, (1 - rate) * trial_count
    low = betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return Estimate(rate, float(low), float(high))


def estimate_means(samples: Floats) -> dict[str, Floats]:
    """Return `mean`, `low`, `high` and the sample size `n` along the last axis, ignoring NaN."""
    is_observed = ~np.isnan(samples)
    count = is_observed.sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(is_observed, samples, 0).sum(axis=-1) / count
        influence = np.where(is_observed, samples - mean[..., None], 0) / count[..., None]
    margin = _compute_margin(influence, count)
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "n": count}


def get_significant_sign(low: ArrayLike, high: ArrayLike, reference: ArrayLike) -> Floats:
    """Return ±1 where an interval excludes 0 and numerical noise in `reference`, else 0."""
    threshold = _MIN_RELATIVE_DIFFERENCE * np.abs(reference) + 1e-9
    return np.subtract(np.greater(low, threshold), np.less(high, -threshold), dtype=float)


def _compute_margin(influence: Floats, count: Indices) -> Floats:
    degrees_of_freedom = np.where(count > 1, count - 1, np.nan)
    variance = np.square(influence).sum(axis=-1) * count / degrees_of_freedom
    return stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance)
