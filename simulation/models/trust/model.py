"""The Mesa model of trust-driven privacy."""

import logging

import numpy as np

from reticent.agents.cooperation.grouping import Preference
from reticent.agents.trust.agents import TrustPopulation, TrustServer, TrustUser
from reticent.agents.trust.visibility import RankedRatings, sample_pairs
from reticent.core.errors import InputError
from reticent.core.ratings import Floats, Indices, Mask, Ratings
from reticent.core.streams import create_rng
from reticent.data.dataset import Dataset
from reticent.data.relations import read_user_values
from reticent.models.common import Simulation
from reticent.scenarios.fields import Table
from reticent.scenarios.schema import Scenario

log = logging.getLogger(__name__)


class TrustModel(Simulation):
    """One server agent, and one user agent per user of `dataset`, in the same order."""

    def __init__(self, scenario: Scenario, dataset: Dataset) -> None:
        super().__init__(scenario.seed)
        settings, seed = scenario.trust, scenario.seed
        self.server = TrustServer(self, build_trust_graph(dataset), dataset.scale, settings, seed)
        order_rng = create_rng(seed, "trust", "order")
        self.population = TrustPopulation(
            RankedRatings.from_ratings(dataset.train, settings.hide, order_rng),
            _read_user_shares(settings.user_privacy, dataset, "trust.user_privacy"),
            _read_user_shares(settings.user_threshold, dataset, "trust.user_threshold"),
            sample_pairs(len(dataset.users), seed),
            settings,
            dataset.scale,
        )
        self.users = [TrustUser(self, self.population, user) for user in range(len(dataset.users))]

    def step(self) -> None:
        """Run the whole protocol (Section 4.1), after which users can expose and predict."""
        ratings = self.population.select_server_ratings()
        log.info("Inferring trust from %s ratings and the trust graph", f"{len(ratings):,}")
        broadcast = self.server.infer_trust(ratings)
        self.population.receive(broadcast)
        self.running = False


def build_trust_graph(dataset: Dataset) -> Ratings:
    """Return trusters × trusted users, without self-loops. Users without ratings come last."""
    if dataset.trust is None:
        raise InputError(
            f"Inferring trust needs a trust graph, and {dataset.name} has none. Set data.trust to "
            "a file with rows of truster, trusted, or use epinions, filmtrust or synthetic."
        )
    trusters, trusted, non_raters = dataset.trust
    is_edge: Mask = trusters != trusted
    trusters, trusted = trusters[is_edge], trusted[is_edge]
    if not (np.maximum(trusters, trusted) < len(dataset.users)).any():
        raise InputError(
            "No row of data.trust joins two users who have ratings. Its first two columns must "
            f"hold the same user ids as the ratings, such as '{dataset.users[0]}'."
        )
    size = len(dataset.users) + len(non_raters)
    return Ratings.from_triples(trusters, trusted, np.ones(len(trusters)), size, size)


def _read_user_shares(table: Table | None, dataset: Dataset, key: str) -> Floats:
    """Return a value in [0, 1] for each user, or NaN for a user that `table` omits."""
    if table is None:
        return np.full(len(dataset.users), np.nan)
    shares = read_user_values(dataset.with_encoding(table), dataset.users, key)
    invalid = np.flatnonzero((shares < 0) | (shares > 1))
    if len(invalid):
        raise InputError(
            f"{key} gives user '{dataset.users[invalid[0]]}' the value {shares[invalid[0]]:g}. "
            "It must be from 0 to 1."
        )
    return shares


def infer_mutual_trust(scenario: Scenario, dataset: Dataset, users: Indices) -> Preference:
    """Return min(T_ij, T_ji) as a partner preference for the game. Player `i` is `users[i]`."""
    model = TrustModel(scenario, dataset)
    model.step()
    policy = model.population.policy
    model.close()

    def compute_preference(player: int, candidates: Indices) -> Floats:
        first, second = np.full(len(candidates), users[player]), users[candidates]
        return np.minimum(policy.compute_trust(first, second), policy.compute_trust(second, first))

    return compute_preference
