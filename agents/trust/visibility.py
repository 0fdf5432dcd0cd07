"""Which ratings each owner exposes to each viewer, and the predictions that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from reticent.agents.trust import kernels
from reticent.core.ratings import Floats, Indices, Mask, Ratings, Scale
from reticent.core.streams import create_rng
from reticent.core.threads import map_parallel
from reticent.scenarios.trust import Trust

PAIR_SAMPLE_SIZE = 2_000_000
MIN_OWNERS_PER_VIEWER = 64
BATCH_COUNT = 16
MIN_SLOPE = -1e100
"""Replaces the infinite slope of a curve whose P0 or threshold is 0."""


class UserPairs(NamedTuple):
    """Row `n` of `owners` lists other users, each of which is paired with `viewers[n]`."""

    owners: Indices
    viewers: Indices


def sample_pairs(user_count: int, seed: int) -> UserPairs:
    """Pair each user with its successors in a random cycle: all pairs up to about 1,400 users.

    Every user is owner and viewer equally often, so a few popular users cannot skew a mean.
    """
    width = min(user_count - 1, max(MIN_OWNERS_PER_VIEWER, PAIR_SAMPLE_SIZE // user_count))
    cycle = create_rng(seed, "trust", "pairs").permutation(user_count).astype(np.uint32)
    successors = sliding_window_view(np.tile(cycle, 2)[1:], width)[:user_count]
    return UserPairs(successors[np.argsort(cycle)], np.arange(user_count))


@dataclass(frozen=True, eq=False)
class RankedRatings:
    """Ratings in order of exposure: a user who exposes `k` exposes those with a rank below `k`."""

    ratings: Ratings
    ranks: Indices

    @classmethod
    def from_ratings(cls, ratings: Ratings, hide: str, rng: np.random.Generator) -> Self:
        """Rank last the ratings that `trust.hide` selects, and break ties at random."""
        keys = rng.random(len(ratings))
        if hide != "random":
            rater_counts = ratings.item_sums()[ratings.items]
            priority = -rater_counts if hide == "rarest" else _compute_deviations(ratings)
            keys[np.lexsort((keys, priority))] = np.arange(len(ratings))
        return cls(ratings, ratings.rank_within_users(keys))

    def select_visible(self, privacy: Floats) -> Ratings:
        """Copy the ratings that remain when each user hides the share `privacy`, shape (users,)."""
        counts = count_visible(self.ratings.sizes, np.arange(self.ratings.n_users), privacy)
        return self.ratings.select_entries(self.ranks < counts[self.ratings.users])

    @cached_property
    def item_index(self) -> kernels.ItemIndex:
        ratings = self.ratings
        prefix_offsets = ratings.offsets[:-1] + np.arange(ratings.n_users)
        ranked_values = np.zeros(len(ratings) + ratings.n_users)
        ranked_values[prefix_offsets[ratings.users] + self.ranks + 1] = ratings.values
        by_item = ratings.with_values(np.arange(len(ratings), dtype=float)).transpose()
        order = by_item.values.astype(np.int64)
        return kernels.ItemIndex(
            by_item.offsets,
            by_item.items.astype(np.uint32),
            ratings.values[order],
            self.ranks[order].astype(np.int32),
            prefix_offsets.astype(np.uint32),
            kernels.compute_prefix_sums(prefix_offsets, ranked_values),
        )


def _compute_deviations(ratings: Ratings) -> Floats:
    """Return the distance from the leave-one-out item mean, smoothed by one global mean."""
    global_mean = ratings.values.sum() / max(len(ratings), 1)
    other_sums = ratings.item_sums(ratings.values)[ratings.items] - ratings.values
    return np.abs(ratings.values - (other_sums + global_mean) / ratings.item_sums()[ratings.items])


def count_visible(sizes: Indices, owners: Indices, privacy: Floats) -> Indices:
    """Return floor((1 − privacy) × sizes[owners]), in the shape of `owners`."""
    counts = np.empty(owners.shape, np.int32)
    flat_owners = owners.astype(np.uint32, copy=False).ravel()
    sizes = sizes.astype(np.int32, copy=False)
    kernels.count_visible(sizes, flat_owners, privacy.ravel(), counts.ravel())
    return counts


@dataclass(frozen=True, eq=False)
class InferredTrust:
    """The server's broadcast: SoRec's factors U and Z, each of shape (users, rank)."""

    owner_factors: Floats
    viewer_factors: Floats
    trusters: Ratings
    """The transposed trust graph: each viewer's slice lists the owners with an edge to it."""

    def compute_trust(
        self, owners: Indices, viewers: Indices, min_trust: Floats | None = None
    ) -> Floats:
        """Return g(U_owner · Z_viewer), in the shape of `owners`.

        Parameters
        ----------
        owners, viewers
            Shapes (n,) or (n, k), and (n,). Row `i` of `owners` is paired with `viewers[i]`.
        min_trust
            Each user's lower bound on trust along a declared edge, shape (users,).
        """
        rows = np.ascontiguousarray(owners[:, None] if owners.ndim == 1 else owners, np.uint32)
        trust = kernels.compute_trust(self.to_arrays(min_trust), rows, viewers.astype(np.int64))
        return trust.reshape(owners.shape)

    def to_arrays(self, min_trust: Floats | None) -> kernels.TrustArrays:
        return kernels.TrustArrays(
            (0,) * self.owner_factors.shape[1],
            self.owner_factors,
            self.viewer_factors,
            self.trusters.offsets,
            self.trusters.items,
            np.zeros(len(self.owner_factors)) if min_trust is None else min_trust,
        )


@dataclass(frozen=True, eq=False)
class VisibilityPolicy:
    """How many ratings each owner exposes to each viewer, computed on demand and never stored.

    `base_privacy` (P0) and `threshold` have shape (users,). Methods take `owners` and `viewers`
    in the shapes of `InferredTrust.compute_trust`.
    """

    ranked: RankedRatings
    inferred: InferredTrust
    base_privacy: Floats
    threshold: Floats
    curve: str
    alpha: float
    gamma: float
    friend_floor: bool

    def compute_trust(self, owners: Indices, viewers: Indices) -> Floats:
        """Return the inferred trust, with `friend_floor` applied."""
        return self.inferred.compute_trust(owners, viewers, self._min_trust)

    def compute_privacy(self, owners: Indices, trust: Floats) -> Floats:
        """Return the share of ratings that each owner hides at the given `trust`."""
        levels = np.maximum(trust, 1e-30, dtype=float, order="C")
        flat_owners = owners.astype(np.uint32, copy=False).ravel()
        kernels.apply_curve(self._curves, flat_owners, levels.ravel())
        return levels

    def count_visible(
        self, owners: Indices, viewers: Indices, trust: Floats | None = None
    ) -> Indices:
        """Count what each owner exposes to another user. Pass `trust` to avoid recomputing it."""
        trust = self.compute_trust(owners, viewers) if trust is None else trust
        return count_visible(self._curves.sizes, owners, self.compute_privacy(owners, trust))

    def compute_exposure(self, pairs: UserPairs, trust: Floats | None = None) -> float:
        """Return the share of the other users' ratings that the average viewer sees."""
        total = self.count_visible(*pairs, trust).sum()
        return float(total / (len(self.ranked.ratings) * pairs.owners.shape[1]))

    def with_uniform_privacy(self, privacy: float | Floats) -> Self:
        """Return the policy that ignores trust: owners hide the share `privacy` from everyone."""
        base_privacy = np.full(len(self.base_privacy), privacy, dtype=float)
        return replace(self, base_privacy=base_privacy, curve="uniform")

    def predict(self, queries: Ratings, settings: Trust, scale: Scale) -> tuple[Floats, Mask]:
        """Predict by user-based collaborative filtering on the ratings that each viewer sees.

            prediction = b + Σ w (r − b) / (damping + Σ |w|)

        w is the Pearson correlation of two users' residuals from the baseline b (Eqs. 2.3, 2.4).
        Under `resnick`, b is the user's mean; under `residual`, the global mean plus user and item
        biases. All are estimated from visible ratings: a bias fitted by the server would depend
        on hidden ones, and reveal an item's only rating exactly.

        Parameters
        ----------
        queries
            The items to predict for each user. Its values are not read.
        settings, scale
            The predictor's options, and the range to which predictions are clipped.

        Returns
        -------
        predicted, covered
            Shape (len(queries),). Where `covered` is false, no neighbour exists and b is used.
        """
        residual = settings.predictor == "residual"
        shrinkage, damping = (settings.shrinkage, settings.damping) if residual else (0.0, 0.0)
        options = kernels.PredictorOptions(
            residual, settings.negative_weights, shrinkage, damping, float(scale.midpoint)
        )
        ratings = self.ranked.ratings
        baseline = np.empty(len(queries))
        correction = np.full(len(queries), np.nan)
        inputs = self.ranked.item_index, self.inferred.to_arrays(self._min_trust), self._curves
        csr = (ratings.offsets, ratings.items, ratings.values), (queries.offsets, queries.items)
        viewers = np.flatnonzero(queries.sizes)
        map_parallel(
            lambda batch: kernels.predict(*inputs, options, batch, *csr, baseline, correction),
            [viewers[start::BATCH_COUNT].copy() for start in range(min(BATCH_COUNT, len(viewers)))],
        )
        return np.clip(baseline + np.nan_to_num(correction), *scale), ~np.isnan(correction)

    @property
    def _min_trust(self) -> Floats | None:
        return self.threshold if self.friend_floor else None

    @cached_property
    def _curves(self) -> kernels.PrivacyCurves:
        # The exponential and linear curves pass through (0, 1) and (threshold, P0).
        privacy = self.base_privacy
        with np.errstate(all="ignore"):
            change = np.log(privacy) if self.curve == "exponential" else privacy - 1
            slope = np.where(change == 0, 0, np.maximum(change / np.abs(self.threshold), MIN_SLOPE))
        curve = kernels.CURVES.index(self.curve)
        sizes = self.ranked.ratings.sizes.astype(np.int32)
        return kernels.PrivacyCurves(
            curve, self.alpha, self.gamma, privacy, self.threshold, slope, sizes
        )
