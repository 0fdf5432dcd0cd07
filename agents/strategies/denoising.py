"""The server's estimate of true ratings that reach it through a known noise mechanism."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from reticent.agents.recommenders.base import PRIOR_RATING_COUNT, Knowledge
from reticent.agents.recommenders.estimators import (
    estimate_item_means,
    estimate_user_biases,
    fit_biases,
)
from reticent.core.ratings import Floats, Ratings

log = logging.getLogger(__name__)

Mechanism = Callable[[Ratings, Knowledge, np.random.Generator], Floats]

_SAMPLE_COUNT = 200_000
_SAMPLE_PROFILE_SIZE = 100
_BIN_COUNT = 200
_ITERATIONS = 4


@dataclass(frozen=True, eq=False)
class Denoiser:
    """Estimates true ratings under the model rating = item mean + user bias + residual."""

    knowledge: Knowledge
    declared_grid: Floats
    unbiased_grid: Floats
    """An unbiased estimate of the true rating for each value of `declared_grid`."""
    noise_variance: float
    """The variance of such an estimate."""
    uncancelled_fraction: Floats | float = 1.0
    """For each item, the fraction of that variance that remains in the item's total."""

    def __call__(self, declared: Ratings) -> Floats:
        values = np.interp(declared.values, self.declared_grid, self.unbiased_grid)
        unbiased, counts = declared.with_values(values), declared.item_sums()
        prior = estimate_item_means(self.knowledge.history, counts, self.knowledge.scale)
        variance = prior.residual_variance + self.noise_variance
        item_variance = prior.residual_variance + self.uncancelled_fraction * self.noise_variance
        item_penalty = item_variance / prior.error_variances
        user_penalty = variance / prior.user_bias_variance

        def shrink_to_prior(totals: Floats) -> Floats:
            return (totals + item_penalty * prior.means) / (counts + item_penalty)

        means, _ = fit_biases(unbiased, prior.means, user_penalty, _ITERATIONS, shrink_to_prior)
        user_biases = np.repeat(estimate_user_biases(unbiased, means, user_penalty), declared.sizes)
        residuals = values - means[declared.items] - user_biases
        # The recommender shrinks its input, so posterior means would be shrunk twice. The estimates
        # therefore keep the variance of real ratings, and rare items' means are expanded.
        reliability = prior.residual_variance / variance
        expansion = (1 - reliability) * PRIOR_RATING_COUNT / (counts + 2)
        means += expansion * (means - self.knowledge.mean)
        return means[declared.items] + user_biases + np.sqrt(reliability) * residuals


def fit_denoiser(mechanism: Mechanism, knowledge: Knowledge) -> Denoiser | None:
    """Calibrate a denoiser by simulating `mechanism` on the training data; None if it does harm.

    Simulation accounts for clipping, and for any distribution of the noise.
    """
    history, rng = knowledge.history, np.random.default_rng(0)
    sample = rng.choice(len(history), _SAMPLE_COUNT)
    truth = history.values[sample]
    offsets = np.arange(0, _SAMPLE_COUNT + 1, _SAMPLE_PROFILE_SIZE)
    profiles = Ratings(offsets, history.items[sample], truth, history.n_items)
    declared = mechanism(profiles, knowledge, rng)
    edges = np.unique(np.quantile(declared, np.linspace(0, 1, _BIN_COUNT), method="nearest"))
    bins = np.unique(np.searchsorted(edges, declared), return_inverse=True)[1]
    declared_grid = np.bincount(bins, declared) / np.bincount(bins)
    posterior_means = np.bincount(bins, truth) / np.bincount(bins)
    explained = np.clip(posterior_means[bins].var() / (truth.var() or 1), 1e-6, 1)
    unbiased_grid = truth.mean() + (posterior_means - truth.mean()) / explained
    denoiser = Denoiser(knowledge, declared_grid, unbiased_grid, truth.var() * (1 / explained - 1))

    # A mechanism that mixes a user's ratings violates the model, so validate on real profiles.
    users = np.flatnonzero((history.sizes > 0) & (history.offsets[:-1] < _SAMPLE_COUNT))
    profiles = history.select_users(users)
    declared = mechanism(profiles, knowledge, rng)
    raw_mse = np.square(declared - profiles.values).mean()
    denoised_mse = np.square(denoiser(profiles.with_values(declared)) - profiles.values).mean()
    is_harmful = denoised_mse > 1.25 * raw_mse + 1e-4 * knowledge.scale.width**2
    if is_harmful and len(profiles) >= _SAMPLE_PROFILE_SIZE:
        log.info("Denoising this strategy raises the error on the training data, so it is skipped")
        return None
    return denoiser
