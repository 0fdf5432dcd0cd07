"""What both models share: the Mesa base class and the seeded sampling of players."""

from collections.abc import Sequence
from dataclasses import replace

import mesa
import numpy as np
import pandas as pd
from numpy.random import Generator

from reticent.core.errors import InputError
from reticent.core.ratings import Indices, Mask, Ratings
from reticent.core.streams import create_rng
from reticent.data.dataset import Dataset
from reticent.scenarios.schema import Scenario

_MIN_PANEL_USERS = 5
_MIN_PANEL_RATINGS = 50


class Simulation(mesa.Model):
    """A seeded Mesa model whose memory can be released explicitly."""

    def __init__(self, seed: int) -> None:
        super().__init__(rng=create_rng(seed, "mesa"))

    def close(self) -> None:
        """Release the agents and their arrays now, without waiting for the cycle collector."""
        self.__dict__.clear()


def sample_users(
    eligible: Mask, count: int, rng: Generator, pool: Indices | None = None
) -> Indices:
    """Return the first `count` eligible users in a random permutation of `pool`.

    With the default pool of all users, a change to `eligible` changes few others in the sample.
    """
    order = rng.permutation(np.arange(len(eligible)) if pool is None else pool)
    return order[eligible[order]][:count]


def cap_ratings(ratings: Ratings, max_count: int | Indices, rng: Generator) -> Ratings:
    """Keep a random `max_count` of each user's ratings: one limit, or one for each rating."""
    ranks = ratings.rank_within_users(rng.random(len(ratings)))
    return ratings.select_entries(ranks < max_count)


def find_users(dataset: Dataset, user_ids: Sequence[str], key: str) -> Indices:
    """Return the indices of the users that the setting `key` names."""
    indices = dataset.users.get_indexer(pd.Index(list(user_ids), dtype="str"))
    for position in np.flatnonzero(indices < 0).tolist():
        raise InputError(
            f"{key} names user '{user_ids[position]}', who has no ratings in {dataset.name}."
        )
    return indices


def find_user(dataset: Dataset, user_id: str, key: str) -> int:
    return int(find_users(dataset, [user_id], key)[0])


def sample_game_players(scenario: Scenario, dataset: Dataset) -> tuple[Indices, Mask]:
    """Return the players' user indices, ascending, and a mask of the server's training users."""
    active = dataset.train.sizes > 0
    if active.sum() < 2:
        raise InputError(
            f"A game needs at least two players, but {active.sum()} user has training ratings."
        )
    named = find_users(dataset, scenario.named_users, "The scenario")
    for user in named[~active[named]]:
        raise InputError(
            f"The scenario names user '{dataset.users[user]}', all of whose ratings are held out. "
            "Lower data.test, or choose another seed."
        )
    eligible = active.copy()
    eligible[named] = False

    panel = np.zeros(len(active), dtype=bool)
    trains_on_panel = scenario.server.history == "panel"
    if trains_on_panel or scenario.data.without_panel:
        panel_size = round(scenario.server.panel * active.sum())
        panel[sample_users(eligible, panel_size, create_rng(scenario.seed, "panel"))] = True
    rating_count = dataset.train.sizes[panel].sum()
    if trains_on_panel and (panel.sum() < _MIN_PANEL_USERS or rating_count < _MIN_PANEL_RATINGS):
        raise InputError(
            f"The training users ({panel.sum()}) or their ratings ({rating_count}) are too few to "
            'learn from. Set server.history = "training", or raise server.panel.'
        )
    eligible &= ~panel

    available = len(named) + int(eligible.sum())
    count = available if scenario.data.players is None else scenario.data.players
    if count > available:
        raise InputError(f"data.players is {count:,}, but only {available:,} users can play.")
    if count < len(named):
        raise InputError(f"data.players is {count}, but the scenario names {len(named)} players.")
    if count < 2:
        raise InputError(
            f"A game needs at least two players, not {count}. See data.players and server.panel."
        )
    sampled = sample_users(eligible, count - len(named), create_rng(scenario.seed, "players"))
    return np.sort(np.r_[named, sampled]), panel if trains_on_panel else active


def sample_trust_players(scenario: Scenario, dataset: Dataset) -> tuple[Indices, Dataset]:
    """Return the users whose held-out ratings are predicted, and the data restricted to match.

    All other users keep their training ratings and their edges in the trust graph.
    """
    settings = scenario.data
    user_count = len(dataset.users)
    player_count = settings.players or user_count
    if player_count > user_count:
        raise InputError(f"data.players is {player_count:,}, but there are {user_count:,} users.")
    is_player = np.zeros(user_count, dtype=bool)
    is_player[find_users(dataset, settings.playing, "data.playing")] = True
    sample_size = max(player_count - int(is_player.sum()), 0)
    rng = create_rng(scenario.seed, "trust", "players")
    is_player[sample_users(~is_player, sample_size, rng, np.flatnonzero(~is_player))] = True

    train = dataset.train
    if settings.max_ratings is not None:
        limits = np.where(is_player, settings.max_ratings, train.sizes)[train.users]
        train = cap_ratings(train, limits, create_rng(scenario.seed, "trust", "kept"))
    test = dataset.test.select_entries(is_player[dataset.test.users])
    return np.flatnonzero(is_player), replace(dataset, train=train, test=test)
