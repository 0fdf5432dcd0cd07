"""Control arms, which separate the effect of trust from that of exposure, and their scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from reticent.agents.recommenders.estimators import predict_from_biases
from reticent.agents.trust.visibility import InferredTrust, VisibilityPolicy
from reticent.core.progress import track_progress
from reticent.core.ratings import Floats, Mask, Ratings, Scale
from reticent.core.streams import create_rng
from reticent.metrics.accuracy import compute_accuracy
from reticent.metrics.intervals import Estimate, Statistic, compute_weighted_mean
from reticent.models.trust.model import TrustModel

SHUFFLE_GROUP_SIZE = 10


@dataclass(frozen=True, eq=False)
class Arm:
    """One method's predictions of the held-out ratings `test`."""

    test: Ratings
    predicted: Floats
    covered: Mask
    exposure: float

    @cached_property
    def errors(self) -> Floats:
        return np.abs(self.predicted - self.test.values)

    @property
    def coverage(self) -> Statistic:
        return compute_weighted_mean(self.covered.astype(float), np.ones(len(self.test)))

    def compute_mae(self, rows: Mask | bool = True) -> Statistic:
        return compute_weighted_mean(self.errors, np.ones(len(self.test)), rows)

    def compute_scores(self, scale: Scale) -> dict[str, float]:
        """Score all rows, fallbacks included, so that low coverage cannot improve accuracy."""
        return compute_accuracy(self.predicted, self.test, scale) | {
            "coverage": self.coverage.value,
            "mae_covered": self.compute_mae(self.covered).value,
            "exposure": self.exposure,
        }

    def estimate_mae_difference(self, other: Arm, *, covered_only: bool = False) -> Estimate:
        """Estimate this arm's MAE minus `other`'s, paired and clustered by user."""
        first, second = (
            arm.compute_mae(arm.covered if covered_only else True) for arm in (self, other)
        )
        return first.subtract_paired(second).compute_interval(self.test.users)


def evaluate_policy(model: TrustModel, policy: VisibilityPolicy, test: Ratings) -> Arm:
    """Run the scenario's predictor under `policy`."""
    population = model.population
    predicted, covered = policy.predict(test, population.settings, population.scale)
    return Arm(test, predicted, covered, policy.compute_exposure(population.pairs))


def evaluate_sorec(model: TrustModel, test: Ratings) -> Arm:
    """Predict with the server's factorisation of the ratings that it received."""
    predicted = model.server.sorec.predict(test.users, test.items)
    exposure = len(model.server.received) / len(model.population.ranked.ratings)
    return Arm(test, predicted, np.ones(len(test), dtype=bool), exposure)


def evaluate_controls(model: TrustModel, run: Arm, seed: int) -> dict[str, Arm]:
    """Return every control arm of `run`, by name."""
    policy = model.population.policy
    matched = match_exposure(policy, run.exposure, seed)
    policies = {
        "no-privacy": policy.with_uniform_privacy(0),
        "uniform": policy.with_uniform_privacy(policy.base_privacy),
        "same-exposure": matched,
        "shuffled": shuffle_trust(policy, seed),
    }
    arms = {
        name: evaluate_policy(model, policies[name], run.test)
        for name in track_progress(policies, "Control arms")
    }
    arms["sorec"] = evaluate_sorec(model, run.test)
    ratings, visible = policy.ranked.ratings, policy.ranked.select_visible(matched.base_privacy)
    predicted = predict_from_biases(visible, ratings, run.test, model.server.scale)
    covered = np.ones(len(run.test), dtype=bool)
    arms["biases"] = Arm(run.test, predicted, covered, len(visible) / len(ratings))
    return arms


def match_exposure(policy: VisibilityPolicy, exposure: float, seed: int) -> VisibilityPolicy:
    """Return uniform privacy with the given `exposure`, to the nearest rating.

    A single privacy level may not achieve it: at 0.5, all profiles of even size expose one more
    rating at once. Such ties are broken at random.
    """
    ratings = policy.ranked.ratings
    min_exposures = (policy.ranked.ranks + 1) / ratings.sizes[ratings.users]
    jitter = create_rng(seed, "trust", "same exposure").random(len(ratings))
    visible = np.argsort(min_exposures + 1e-12 * jitter)[: round(exposure * len(ratings))]
    counts = np.bincount(ratings.users[visible], minlength=ratings.n_users)
    return policy.with_uniform_privacy(1 - counts / np.maximum(ratings.sizes, 1))


def shuffle_trust(policy: VisibilityPolicy, seed: int) -> VisibilityPolicy:
    """Permute the viewers within groups of similar profile size, which preserves exposure."""
    rng = create_rng(seed, "trust", "shuffle")
    sizes = policy.ranked.ratings.sizes
    by_size = np.lexsort((rng.random(len(sizes)), sizes))
    groups = np.arange(len(sizes)) // SHUFFLE_GROUP_SIZE
    permutation = np.empty_like(by_size)
    permutation[by_size] = by_size[np.lexsort((rng.random(len(sizes)), groups))]
    viewer_factors = policy.inferred.viewer_factors[permutation]
    trusters = policy.inferred.trusters.select_users(permutation)
    shuffled = InferredTrust(policy.inferred.owner_factors, viewer_factors, trusters)
    return replace(policy, inferred=shuffled)


def compare_arms(arms: Mapping[str, Arm], scale: Scale) -> dict[str, dict[str, float]]:
    """Return each arm's scores, its MAE on the rows that all cover, and its MAE above `run`."""
    common = np.logical_and.reduce([arm.covered for arm in arms.values()])
    measures = {}
    for name, arm in arms.items():
        measures[name] = arm.compute_scores(scale) | {"mae_common": arm.compute_mae(common).value}
        if name != "run":
            difference = arm.estimate_mae_difference(arms["run"])
            measures[name] |= {"mae_above_run": difference.value, "margin": difference.margin}
    return measures
