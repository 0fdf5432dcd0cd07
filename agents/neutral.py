"""Neutral profiles: what a player would declare if recommendations did not matter.

Each rule maps (ratings, knowledge, rng) to one neutral value per rating, shape (len(ratings),).
"""

from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from reticent.agents.components import Component, require_finite, with_capabilities
from reticent.agents.recommenders.base import Knowledge
from reticent.agents.recommenders.estimators import (
    compute_principal_components,
    estimate_item_means,
    project_onto_components,
)
from reticent.core.ratings import Floats, Ratings
from reticent.scenarios.components import NEUTRALS

_IMPLICIT_NOISE_STD = 0.35
_NOISE_INFLATION = 1.05
"""Cancelling the noise reduces its variance. This restores the training data's."""
_CANCELLATION_PRIOR = 4
"""Noise cancels only partly in a short profile, which would otherwise be left with none."""
_RESIDUAL_WEIGHT = 0.15
"""The fraction of each rating's residual that `tailored` keeps, which the item means need."""


def draw_neutral(rule: Any, ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    """Apply the `users.neutral` setting `rule`, and clip its values to the scale."""
    if isinstance(rule, float):
        return np.full(len(ratings), rule)
    values = Component.from_setting(rule, NEUTRALS, None)(ratings, knowledge, rng)
    values = require_finite(values, len(ratings), "A neutral profile", "rating")
    return np.clip(values, *knowledge.scale)


def draw_plausible(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    """Draw each item's expected rating plus noise, independently of the true ratings.

    The noise cancels over a profile, since the recommender is most sensitive to the user's mean.
    Under implicit feedback, the mean is the user's fraction of real items, for decoys too.
    """
    if knowledge.is_implicit:
        real_fractions = ratings.user_sums(ratings.values) / ratings.sizes
        return rng.normal(real_fractions[ratings.users], _IMPLICIT_NOISE_STD)
    item_means = _estimate_public_means(ratings, knowledge)
    centres = _compensate_clipping(item_means, knowledge)[ratings.items]
    samples = centres + rng.normal(0, _NOISE_INFLATION * knowledge.spread, len(ratings))
    clipped = np.clip(samples, *knowledge.scale)
    excess = ratings.user_sums(clipped - item_means[ratings.items])
    unclipped_counts = ratings.user_sums(clipped == samples)
    return samples - np.repeat(excess / (unclipped_counts + _CANCELLATION_PRIOR), ratings.sizes)


@with_capabilities(supports_implicit_feedback=False)
def draw_tailored(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    """Keep the true ratings' projection on the principal components of ρ, and add noise off it.

    This is not strictly neutral: it reveals the user's mean and leading taste components.
    """
    components = knowledge.get_or_compute(
        "principal components", lambda: compute_principal_components(knowledge.correlations)
    )
    item_means = _estimate_public_means(ratings, knowledge)[ratings.items]
    residuals = ratings.values - item_means
    projection = project_onto_components(ratings, residuals, components)
    means = item_means + projection + _RESIDUAL_WEIGHT * (residuals - projection)
    means = np.clip(means, *knowledge.scale)
    samples = _compensate_clipping(means, knowledge)
    samples = samples + rng.normal(0, _NOISE_INFLATION * knowledge.spread, len(ratings))
    # The components span all of a short profile, so full cancellation would leave it no noise.
    cancellation = np.repeat(ratings.sizes / (ratings.sizes + _CANCELLATION_PRIOR), ratings.sizes)
    for _ in range(2):  # Clipping undoes part of each pass.
        noise = np.clip(samples, *knowledge.scale) - means
        samples -= cancellation * project_onto_components(ratings, noise, components)
    return samples


@with_capabilities(supports_implicit_feedback=False)
def draw_noisy_mean(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    """Draw the item mean plus independent noise with the training data's residual variance."""
    return knowledge.item_means[ratings.items] + rng.normal(0, knowledge.spread, len(ratings))


def draw_uniform(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    return rng.uniform(*knowledge.scale, len(ratings))


def get_midpoint(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    return np.full(len(ratings), knowledge.scale.midpoint)


@with_capabilities(supports_implicit_feedback=False)
def get_item_means(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    return knowledge.item_means[ratings.items]


@with_capabilities(supports_implicit_feedback=False, follows_crowd=True)
def get_initial_crowd_means(ratings: Ratings, knowledge: Knowledge, rng: Generator) -> Floats:
    """Return the item means, which each broadcast replaces by the other players' (Remark 3)."""
    return knowledge.item_means[ratings.items]


def _estimate_public_means(ratings: Ratings, knowledge: Knowledge) -> Floats:
    return estimate_item_means(knowledge.history, ratings.item_sums(), knowledge.scale).means


def _compensate_clipping(means: Floats, knowledge: Knowledge) -> Floats:
    """Return the centres at which the noise, once clipped to the scale, has these `means`."""
    low, high = knowledge.scale
    std = _NOISE_INFLATION * knowledge.spread
    if not std:
        return means
    centres = np.linspace(low - std, high + std, 65)
    quantiles = std * ndtri((np.arange(200) + 0.5) / 200)
    return np.interp(means, np.clip(centres[:, None] + quantiles, low, high).mean(axis=1), centres)
