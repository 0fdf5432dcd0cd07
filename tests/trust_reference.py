"""A dense reference implementation of trust mode, against which the kernels are tested."""

import math
from fractions import Fraction

import numpy as np

from reticent.agents.trust.kernels import ITEM_PRIOR, MEAN_SAMPLE_SIZE, OWNER_PRIOR, VIEWER_PRIOR


def to_dense(ratings, values=None):
    dense = np.full((ratings.n_users, ratings.n_items), np.nan)
    dense[ratings.users, ratings.items] = ratings.values if values is None else values
    return dense


def compute_privacy(policy, owner, viewer, edges):
    base_privacy, threshold = policy.base_privacy[owner], policy.threshold[owner]
    score = policy.inferred.owner_factors[owner] @ policy.inferred.viewer_factors[viewer]
    trust = 1 / (1 + math.exp(-float(score)))
    if policy.friend_floor and (owner, viewer) in edges:
        trust = max(trust, threshold)
    if policy.curve == "uniform":
        return base_privacy
    if policy.curve == "exponential":
        return base_privacy ** (trust / threshold)
    if policy.curve == "linear":
        return max(1 - (1 - base_privacy) * trust / threshold, 0)
    if trust >= threshold:
        return policy.alpha * (1 - trust) + (1 - policy.alpha) * base_privacy
    return min(policy.gamma * (1 - trust) + base_privacy, 1)


def select_visible(policy, viewer, edges):
    """Return users × items, with NaN where `viewer` sees no rating."""
    ratings = policy.ranked.ratings
    visible, ranks = to_dense(ratings), to_dense(ratings, policy.ranked.ranks)
    for owner in set(range(ratings.n_users)) - {viewer}:
        privacy = Fraction(compute_privacy(policy, owner, viewer, edges)).limit_denominator(10**7)
        count = math.floor((1 - privacy) * int(ratings.sizes[owner]))
        visible[owner, ranks[owner] >= count] = np.nan
    return visible


def predict(visible, viewer, items, settings, scale):
    """Return the predictions from the matrix `visible`, and whether each has a neighbour."""
    is_known = ~np.isnan(visible)
    counts, sums = is_known.sum(axis=1), np.nansum(visible, axis=1)
    stride = math.ceil(len(visible) / MEAN_SAMPLE_SIZE)
    sample = slice(viewer % stride, None, stride)
    mean = scale.midpoint
    if counts[sample].any():
        weights = 1 / (counts[sample] + VIEWER_PRIOR)
        mean = weights @ sums[sample] / (weights @ counts[sample])
    others = np.arange(len(visible)) != viewer
    if settings.predictor == "residual":
        means = (sums + OWNER_PRIOR * mean) / (counts + OWNER_PRIOR)
        support = (1 - 1 / (counts + OWNER_PRIOR))[others] @ is_known[others]
        biases = np.nansum((visible - means[:, None])[others], axis=0) / (support + ITEM_PRIOR)
        viewer_bias = np.nansum(visible[viewer] - mean - biases) / (counts[viewer] + VIEWER_PRIOR)
        means[viewer] = mean + viewer_bias
        shrinkage, damping = settings.shrinkage, settings.damping
    else:
        means = np.where(counts > 0, sums / np.maximum(counts, 1), mean)
        biases = np.zeros(visible.shape[1])
        shrinkage = damping = 0
    residuals = visible - means[:, None] - biases
    weights = np.zeros(len(visible))
    for owner in np.flatnonzero(others):
        co_rated = is_known[viewer] & is_known[owner]
        x, y = residuals[viewer, co_rated], residuals[owner, co_rated]
        if min(np.linalg.norm(x), np.linalg.norm(y)) > 1e-9:
            pearson = x @ y / np.linalg.norm(x) / np.linalg.norm(y)
            if pearson > 1e-9 or (settings.negative_weights and pearson < -1e-9):
                weights[owner] = pearson * co_rated.sum() / (co_rated.sum() + shrinkage)
    totals = np.abs(weights) @ is_known[:, items]
    corrections = weights @ np.nan_to_num(residuals[:, items])
    corrections /= np.where(totals, totals + damping, 1)
    return np.clip(means[viewer] + biases[items] + corrections, *scale), totals > 0
