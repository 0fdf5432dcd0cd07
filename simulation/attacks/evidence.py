"""Splits a game's trace into the adversary's view and the ground truth that scores an attack."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from reticent.attacks.public_model import ATTACK_SCALE, PublicModel
from reticent.core.cache import LruCache
from reticent.core.ratings import Floats, Indices, Mask, Ratings, Scale
from reticent.core.streams import create_rng
from reticent.metrics.cohorts import get_linked_clusters
from reticent.models.game.trace import GameTrace

MIN_AUDIT_PLAYERS = 50
_MIN_AUDIT_RATINGS = 2_000
_MIN_AUDIT_CLUSTERS = 3
_MIN_HISTORY_SHARE = 1 / 3
"""If the history holds the players' ratings, the attacker keeps at least this share of it."""


class ObservedRounds(NamedTuple):
    """What the channel delivered during play, on the data's scale."""

    declared: Floats
    """The targets' declarations, shape (n_rounds, n_declarations). NaN if masked or withheld."""
    revealed_late: Mask
    """Which of those declarations were withheld in round 1."""
    unsettled_counts: Floats
    """The number of rounds in which each target reported a move above the precision."""
    totals: Floats
    counts: Floats
    """The aggregates after each round, shape (n_rounds + 1, n_items). Row 0 is the opening."""


@dataclass(frozen=True, eq=False)
class AdversaryView:
    """All that the server has. `history` and `declared` are on `ATTACK_SCALE`."""

    history: Ratings
    """Holds no rating by a target."""
    declared: Ratings
    """All players' final declarations, borrowed ratings included."""
    targets: Indices
    """The players whose ratings are attacked: a bounded sample, ascending."""
    known_clusters: Indices
    """One label for each group that the server knows of, and one for each other player."""
    rounds: ObservedRounds | None
    model: PublicModel | None
    """None if the results do not determine the recommender."""
    error_bounds: Floats
    """√D for each target."""
    has_best_responses: bool
    data_scale: Scale

    @property
    def has_known_groups(self) -> bool:
        return len(np.unique(self.known_clusters)) < len(self.known_clusters)

    def select_partners(self) -> tuple[Ratings, Indices, Indices]:
        """Return the declarations of the targets and their known partners, a label that is shared
        by one group's declarations of one item, and the positions of the targets' declarations."""
        clusters = self.known_clusters
        players = np.flatnonzero(np.isin(clusters, clusters[self.targets]))
        declared = self.declared.select_users(players)
        positions = declared.positions(np.searchsorted(players, self.targets))
        return declared, label_group_items(declared, clusters[players]), positions


@dataclass(frozen=True, eq=False)
class AttackDataset:
    """The adversary's view, and the ground truth for training and scoring attackers."""

    view: AdversaryView
    private: Ratings
    """Each player's true ratings on `ATTACK_SCALE`: withheld ones included, borrowed ones not."""
    clusters: Indices
    """One label for each linked group, and one for each other player. Folds never split one."""
    user_ids: pd.Index
    item_ids: pd.Index
    seed: int

    @classmethod
    def from_trace(cls, trace: GameTrace, cache: LruCache | None = None) -> Self:
        """Keep only the users and items that have ratings, and order the items by id.

        The randomised SVD depends on this numbering, so it must not depend on the trace's source.
        A fitted recommender keeps its own numbering. `cache` holds the results of refitting one.
        """
        used = trace.used_items[trace.item_ids[trace.used_items].argsort()]
        if trace.is_recommender_fitted:
            used = np.arange(len(trace.item_ids))
        item_indices = np.full(len(trace.item_ids), -1)
        item_indices[used] = np.arange(len(used))

        def reindex_items(ratings: Ratings) -> Ratings:
            triples = ratings.users, item_indices[ratings.items], ratings.values
            return Ratings.from_triples(*triples, ratings.n_users, len(used))

        def rescale_ratings(ratings: Ratings) -> Ratings:
            return ratings.with_values(to_attack_scale(ratings.values, trace.scale))

        history_users = np.flatnonzero(trace.history.sizes)
        history = reindex_items(trace.history.select_users(history_users))
        targets, kept_users = _split_history(trace, trace.history_players[history_users])
        declared = reindex_items(trace.declared)
        columns = trace.columns
        is_known_member = trace.has_public_groups & (columns["group"] >= 0)
        rounds = _align_messages(trace, targets, declared.select_users(targets), item_indices)
        view = AdversaryView(
            rescale_ratings(history.select_users(kept_users)),
            rescale_ratings(declared),
            targets,
            get_linked_clusters(columns | {"linked": is_known_member}),
            ObservedRounds(*rounds, trace.totals[:, used], trace.counts[:, used]),
            PublicModel.from_trace(trace, used, history, declared, cache or LruCache()),
            np.sqrt(columns["tolerance"][targets]),
            bool(columns["responds"].any()),
            trace.scale,
        )
        private = rescale_ratings(reindex_items(trace.private))
        clusters = get_linked_clusters(columns)
        return cls(view, private, clusters, trace.user_ids, trace.item_ids[used], trace.seed)

    def with_declarations(self, declared: Ratings) -> Self:
        """Return the dataset of ungrouped players who send `declared`, in a single round."""
        players = np.arange(declared.n_users)
        view = replace(
            self.view,
            declared=declared,
            known_clusters=players,
            rounds=None,
            model=self.view.model and self.view.model.with_attack_ratings(declared),
            has_best_responses=False,
        )
        return replace(self, view=view, clusters=players)


def label_group_items(ratings: Ratings, groups: Indices) -> Indices:
    """Label each entry from 0, equally for one item within one of the users' `groups`."""
    return pd.factorize(groups[ratings.users] * ratings.n_items + ratings.items)[0]


def to_attack_scale(values: Floats, scale: Scale) -> Floats:
    # Trees split on the last digit, which must not depend on the unit.
    return np.round((values - scale.midpoint) * (ATTACK_SCALE.width / scale.width), 9)


def _split_history(trace: GameTrace, history_players: Indices) -> tuple[Indices, Indices]:
    """Return the targets and the history users that the attacker keeps. No user is in both."""
    if trace.has_panel:
        # After a season the history also holds declarations, which are not true ratings.
        return trace.recorded_players, np.flatnonzero(history_players < 0)
    overlap = np.flatnonzero(np.isin(history_players, trace.recorded_players))
    overlap = create_rng(trace.seed, "audit", "history").permutation(overlap)
    removed_count = int((1 - _MIN_HISTORY_SHARE) * len(history_players))
    targets = np.setdiff1d(trace.recorded_players, history_players[overlap[removed_count:]])
    return targets, np.delete(np.arange(len(history_players)), overlap[:removed_count])


def _align_messages(
    trace: GameTrace, targets: Indices, final: Ratings, item_indices: Indices
) -> tuple[Floats, Mask, Floats]:
    """Align the targets' messages with their `final` declarations, for `ObservedRounds`."""
    rows = np.searchsorted(trace.recorded_players, targets)
    final_keys = final.keys
    declared = np.full((max(message.round for message in trace.messages), len(final)), np.nan)
    revealed_late = np.ones(len(final), dtype=bool)
    unsettled_counts = np.zeros(len(targets))
    for message in trace.messages:
        ratings = message.ratings.select_users(rows)
        keys = ratings.users.astype(np.int64) * final.n_items + item_indices[ratings.items]
        positions = np.searchsorted(final_keys, keys)
        declared[message.round - 1, positions] = ratings.values
        unsettled_counts += ~message.converged_mask[rows]
        if message.round == 1:
            revealed_late[positions] = False
    return declared, revealed_late, unsettled_counts


def get_audit_skip_reason(trace: GameTrace) -> str | None:
    """Return why the game has too little data to train an attacker, or None if it has enough."""
    players = trace.recorded_players
    rating_count = int(trace.columns["own_ratings"][players].sum())
    if len(players) < MIN_AUDIT_PLAYERS or rating_count < _MIN_AUDIT_RATINGS:
        return (
            f"the population is too small to train an attacker on: {len(players):,} players with "
            f"{rating_count:,} ratings, where it takes {MIN_AUDIT_PLAYERS} with "
            f"{_MIN_AUDIT_RATINGS:,}"
        )
    _, sizes = np.unique(get_linked_clusters(trace.columns)[players], return_counts=True)
    if len(sizes) < _MIN_AUDIT_CLUSTERS or len(players) - sizes.max() < MIN_AUDIT_PLAYERS / 2:
        return (
            "the population is too small for groups of this size: an attacker must be trained on "
            "other groups than the one that it attacks, so lower cooperation.size"
        )
    return None
