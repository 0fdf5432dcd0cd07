"""The result tables of a trust run. None contains a true rating."""

from dataclasses import replace

import numpy as np
import pandas as pd

from reticent.agents.trust.agents import TrustPopulation
from reticent.agents.trust.kernels import CURVES
from reticent.core.progress import track_progress
from reticent.core.ratings import Indices, Ratings
from reticent.core.streams import create_rng
from reticent.data.dataset import Dataset
from reticent.metrics.accuracy import divide_or_nan
from reticent.models.trust.controls import Arm, evaluate_policy
from reticent.models.trust.model import TrustModel

MAX_NETWORK_FRIENDS, MAX_NETWORK_NON_FRIENDS = 12, 6
MIN_FOCUS_RATINGS = 20
"""A smaller profile shows little difference between viewers."""


def build_agents_table(
    model: TrustModel, dataset: Dataset, players: Indices, run: Arm
) -> pd.DataFrame:
    """One row per player. `exposure` is the share seen by others; `view`, the share of theirs."""
    policy, pairs = model.population.policy, model.population.pairs
    sizes = dataset.train.sizes
    counts = policy.count_visible(*pairs)
    owner_totals = np.bincount(pairs.owners.ravel(), counts.ravel())
    table = {
        "user": dataset.users,
        "ratings": sizes,
        "held_out": run.test.sizes,
        "trusts": np.bincount(policy.inferred.trusters.items, minlength=len(sizes)),
        "trusted_by": policy.inferred.trusters.sizes,
        "base_privacy": policy.base_privacy,
        "threshold": policy.threshold,
        "shown_to_server": model.server.received.sizes,
        "exposure": divide_or_nan(owner_totals, sizes * counts.shape[1]),
        "view": divide_or_nan(counts.sum(axis=1), sizes[pairs.owners].sum(axis=1)),
        "mae": divide_or_nan(run.test.user_sums(run.errors), run.test.sizes),
        "coverage": divide_or_nan(run.test.user_sums(run.covered), run.test.sizes),
    }
    return pd.DataFrame(table).iloc[players].reset_index(drop=True)


def build_predictions_table(dataset: Dataset, run: Arm) -> pd.DataFrame:
    ids = {"user": dataset.users[run.test.users], "item": dataset.items[run.test.items]}
    return pd.DataFrame({**ids, "predicted": run.predicted, "covered": run.covered})


def build_curve_table(population: TrustPopulation) -> pd.DataFrame:
    """Privacy against trust under each curve, at the default P0 and threshold."""
    threshold = population.default_threshold
    trust = np.union1d(np.linspace(0, 1, 201), [threshold, max(threshold - 1e-9, 0)])
    policy = replace(
        population.policy,
        base_privacy=np.array([population.default_privacy], dtype=float),
        threshold=np.array([threshold], dtype=float),
    )
    owners = np.zeros(len(trust), dtype=int)
    privacy = {name: replace(policy, curve=name).compute_privacy(owners, trust) for name in CURVES}
    return pd.DataFrame({"trust": trust, **privacy})


def build_distribution_table(population: TrustPopulation, bin_count: int = 50) -> pd.DataFrame:
    """Histograms of inferred trust over all pairs and over declared edges, as shares."""
    inferred = population.inferred
    edges = np.linspace(0, 1, bin_count + 1)
    trust = {
        "pairs": inferred.compute_trust(*population.pairs),
        "friends": inferred.compute_trust(inferred.trusters.items, inferred.trusters.users),
    }
    shares = {name: np.histogram(values, edges)[0] / values.size for name, values in trust.items()}
    return pd.DataFrame({"low": edges[:-1], "high": edges[1:], **shares})


def build_levels_table(model: TrustModel, test: Ratings) -> pd.DataFrame:
    """Accuracy at each P0 in `trust.levels` with trust held fixed, and under uniform privacy."""
    population = model.population
    levels = sorted(set(population.settings.levels))
    arms = [("run", level, population.build_policy(level)) for level in levels]
    # Evenly spaced uniform levels give a reference curve across all exposures.
    for level in np.linspace(0.05, 0.95, len(levels)):
        arms.append(("uniform", level, population.policy.with_uniform_privacy(level)))
    rows = [
        {"arm": name, "base_privacy": level}
        | evaluate_policy(model, policy, test).compute_scores(population.scale)
        for name, level, policy in track_progress(arms, "Privacy levels")
    ]
    return pd.DataFrame(rows, columns=["arm", "base_privacy", "exposure", "mae", "coverage"])


def build_network_table(
    model: TrustModel, dataset: Dataset, focus: int | None, seed: int
) -> pd.DataFrame:
    """What user `focus` exposes to a sample of declared friends and of other users."""
    graph = model.population.inferred.trusters.transpose()
    if focus is None:
        degree_distance = np.abs(graph.sizes[: len(model.users)] - MAX_NETWORK_FRIENDS)
        missing_ratings = np.maximum(MIN_FOCUS_RATINGS - dataset.train.sizes, 0)
        focus = int(np.argmin(degree_distance + missing_ratings))
    owner = model.users[focus]
    friends = graph.items[graph.get_slice(focus)]
    others = create_rng(seed, "trust", "network").permutation(len(model.users))
    others = others[others != focus]
    is_friend = np.isin(others, friends)
    sample = np.append(
        others[is_friend][:MAX_NETWORK_FRIENDS], others[~is_friend][:MAX_NETWORK_NON_FRIENDS]
    )
    viewers = [model.users[index] for index in sample]
    table = {
        "user": dataset.users[np.full(len(sample), focus)],
        "viewer": dataset.users[sample],
        "friend": np.isin(sample, friends),
        "trust": [owner.compute_trust(viewer) for viewer in viewers],
        "privacy": [owner.compute_privacy(viewer) for viewer in viewers],
        "shown": [len(owner.select_visible(viewer)[0]) for viewer in viewers],
        "ratings": len(owner.items),
    }
    return pd.DataFrame(table)


def build_steps_table(model: TrustModel) -> pd.DataFrame:
    fit = model.server.sorec
    steps = np.arange(1, len(fit.losses) + 1)
    errors = {"ratings_error": fit.rating_stopping.errors, "trust_error": fit.trust_stopping.errors}
    return pd.DataFrame({"step": steps, "loss": fit.losses, **errors})
