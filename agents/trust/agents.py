"""The Mesa agents of trust mode, and the arrays that the user agents share."""

from dataclasses import dataclass, field

import mesa
import numpy as np
from scipy.special import expit

from reticent.agents.trust.sorec import SoRecFit, fit_sorec
from reticent.agents.trust.visibility import (
    InferredTrust,
    RankedRatings,
    UserPairs,
    VisibilityPolicy,
)
from reticent.core.errors import InputError
from reticent.core.ratings import Floats, Indices, Ratings, Scale
from reticent.scenarios.trust import Trust


@dataclass(eq=False)
class TrustPopulation:
    """The state of all users in flat arrays, of which each `TrustUser` owns a slice."""

    ranked: RankedRatings
    user_privacy: Floats
    user_threshold: Floats
    """Per-user P0 and threshold, shape (users,); NaN selects the default."""
    pairs: UserPairs
    settings: Trust
    scale: Scale
    default_privacy: float = field(init=False)
    default_threshold: float = field(init=False)
    inferred: InferredTrust = field(init=False)
    policy: VisibilityPolicy = field(init=False)

    def __post_init__(self) -> None:
        target = self.settings.exposure
        self.default_privacy = self.settings.privacy if target is None else 1 - target

    def select_server_ratings(self) -> Ratings:
        """Copy the ratings that remain when each user hides the share P0."""
        return self.ranked.select_visible(_fill_missing(self.user_privacy, self.default_privacy))

    def receive(self, inferred: InferredTrust) -> None:
        """Set `policy` from the server's broadcast."""
        self.inferred = inferred
        if isinstance(self.settings.threshold, str):
            self.default_threshold = float(inferred.compute_trust(*self.pairs).mean())  # Eq. 5.1.
        else:
            self.default_threshold = self.settings.threshold
        if self.settings.exposure is not None:
            self.default_privacy = self._calibrate_privacy(self.settings.exposure)
        self.policy = self.build_policy()

    def build_policy(
        self, privacy: float | None = None, threshold: float | None = None
    ) -> VisibilityPolicy:
        """Build the policy. `privacy` and `threshold` replace the defaults, not per-user values."""
        privacy = self.default_privacy if privacy is None else privacy
        threshold = self.default_threshold if threshold is None else threshold
        return VisibilityPolicy(
            self.ranked,
            self.inferred,
            _fill_missing(self.user_privacy, privacy),
            _fill_missing(self.user_threshold, threshold),
            self.settings.curve,
            self.settings.alpha,
            self.settings.gamma,
            self.settings.friend_floor,
        )

    def _calibrate_privacy(self, target: float) -> float:
        """Find by bisection the smallest P0 whose exposure is at most `target`."""
        trust = self.build_policy().compute_trust(*self.pairs)

        def compute_exposure(privacy: float) -> float:
            return self.build_policy(privacy).compute_exposure(self.pairs, trust)

        min_exposure, max_exposure = compute_exposure(1), compute_exposure(0)
        if not min_exposure <= target <= max_exposure:
            raise InputError(
                f"trust.exposure = {target:g} is outside the range {min_exposure:.4f} to "
                f"{max_exposure:.4f} that P0 can give with this trust.curve and per-user settings."
            )
        low, high = -750.0, 40.0  # Log odds, because the exponential curve can need a tiny P0.
        for _ in range(24):
            middle = (low + high) / 2
            if compute_exposure(expit(middle)) > target:
                low = middle
            else:
                high = middle
        return float(expit(high))


def _fill_missing(values: Floats, default: float) -> Floats:
    return np.where(np.isnan(values), default, values)


class TrustUser(mesa.Agent):
    """Owns a profile, exposes part of it to each viewer, and predicts from visible ratings."""

    def __init__(self, model: mesa.Model, population: TrustPopulation, index: int) -> None:
        super().__init__(model)
        self._population = population
        self.index = index

    @property
    def items(self) -> Indices:
        return self._population.ranked.ratings.items[self._slice]

    @property
    def private(self) -> Floats:
        return self._population.ranked.ratings.values[self._slice]

    def compute_trust(self, viewer: TrustUser) -> float:
        """Return this user's trust in `viewer`."""
        pair = np.array([self.index]), np.array([viewer.index])
        return float(self._population.policy.compute_trust(*pair)[0])

    def compute_privacy(self, viewer: TrustUser) -> float:
        """Return the share of this user's ratings that is hidden from `viewer`."""
        if viewer is self:
            return 0.0
        trust = np.array([self.compute_trust(viewer)])
        return float(self._population.policy.compute_privacy(np.array([self.index]), trust)[0])

    def select_visible(self, viewer: TrustUser) -> tuple[Indices, Floats]:
        """Return the items and ratings of this user that `viewer` may see."""
        if viewer is self:
            return self.items.copy(), self.private.copy()
        pair = np.array([self.index]), np.array([viewer.index])
        count = self._population.policy.count_visible(*pair)[0]
        visible = self._population.ranked.ranks[self._slice] < count
        return self.items[visible], self.private[visible]

    def predict(self, items: Indices) -> Floats:
        """Predict this user's ratings of `items` from the ratings that the others expose."""
        population = self._population
        ratings = population.ranked.ratings
        distinct, inverse = np.unique(items, return_inverse=True)
        if not np.isin(distinct, np.arange(ratings.n_items)).all():
            raise IndexError(f"items must be indices from 0 to {ratings.n_items - 1}.")
        users, values = np.full(len(distinct), self.index), np.zeros(len(distinct))
        queries = Ratings.from_triples(users, distinct, values, ratings.n_users, ratings.n_items)
        predicted, _ = population.policy.predict(queries, population.settings, population.scale)
        return predicted[inverse]

    @property
    def _slice(self) -> slice:
        return self._population.ranked.ratings.get_slice(self.index)


class TrustServer(mesa.Agent):
    """Infers trust from the declared graph and the ratings it receives, and holds no others."""

    received: Ratings
    sorec: SoRecFit

    def __init__(
        self, model: mesa.Model, graph: Ratings, scale: Scale, settings: Trust, seed: int
    ) -> None:
        super().__init__(model)
        self.graph, self.scale, self.seed = graph, scale, seed
        # Per-user settings are private.
        self.settings = settings.model_copy(update={"user_privacy": None, "user_threshold": None})

    def infer_trust(self, received: Ratings) -> InferredTrust:
        """Fit SoRec. Users without ratings affect the fit, but are left out of the broadcast."""
        self.received = received
        self.sorec = fit_sorec(received, self.graph, self.scale, self.settings, self.seed)
        raters = np.arange(received.n_users)
        factors = self.sorec.trust_stopping.best_factors
        owner_factors, viewer_factors = factors.users[raters], factors.trusted[raters]
        owner_factors.flags.writeable = viewer_factors.flags.writeable = False
        trusters = self.graph.select_users(raters).transpose().select_users(raters)
        return InferredTrust(owner_factors, viewer_factors, trusters)
