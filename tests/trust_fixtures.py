"""Small inputs for the tests of trust mode."""

from typing import NamedTuple

import numpy as np

from reticent.agents.trust.visibility import InferredTrust, RankedRatings, VisibilityPolicy
from reticent.core.ratings import Ratings, Scale
from reticent.data.source import read_source, split_source
from reticent.models.trust.model import TrustModel
from reticent.scenarios.loading import load_scenario

SCALE = Scale(1.0, 5.0)
SMALL = {"data.synthetic.users": 120, "data.synthetic.items": 150, "data.synthetic.ratings": 4000}


class RandomCase(NamedTuple):
    policy: VisibilityPolicy
    edges: set[tuple[int, int]]
    queries: Ratings
    """Every user and item that has no rating."""


def to_sparse(mask, values=1.0):
    users, items = np.nonzero(mask)
    values = np.broadcast_to(values, mask.shape)[users, items]
    return Ratings.from_triples(users, items, values, *mask.shape)


def generate_case(seed, user_count=30, item_count=20, curve="exponential", friend_floor=True):
    rng = np.random.default_rng(seed)
    shape = user_count, item_count
    is_rated = rng.random(shape) < rng.random((user_count, 1)) * rng.random(item_count) * 1.5
    is_rated[0] = is_rated[:, 0] = False  # A user and an item with no ratings.
    graph = (rng.random((user_count, user_count)) < 0.15) & ~np.eye(user_count, dtype=bool)
    ratings = to_sparse(is_rated, rng.integers(1, 6, shape))
    ranked = RankedRatings.from_ratings(ratings, "random", rng)
    factors = rng.normal(0, 0.7, (2, user_count, 10)).astype("f4")
    inferred = InferredTrust(*factors, to_sparse(graph.T))
    privacy = rng.choice([0.2, 0.5, 0.8], user_count)
    threshold = rng.uniform(0.2, 0.8, user_count)
    policy = VisibilityPolicy(ranked, inferred, privacy, threshold, curve, 0.7, 0.4, friend_floor)
    return RandomCase(policy, set(zip(*np.nonzero(graph), strict=True)), to_sparse(~is_rated))


def add_small_data(overrides=None):
    overrides = overrides or {}
    return overrides if "data.source" in overrides else SMALL | overrides


def load_inputs(overrides=None):
    scenario = load_scenario("trust", add_small_data(overrides))
    return scenario, split_source(read_source(scenario.data), scenario.data, scenario.seed)


def run_model(scenario, dataset):
    model = TrustModel(scenario, dataset)
    model.step()
    return model
