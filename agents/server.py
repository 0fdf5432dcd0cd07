"""The server agent: training, noise correction, the broadcast and recommendations."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import mesa
import numpy as np

from reticent.agents.channel import Declarations, MaskedValues
from reticent.agents.messages import Broadcast
from reticent.agents.recommenders.base import Knowledge, Recommender, compute_smoothed_mean
from reticent.agents.recommenders.correlations import Similarity
from reticent.agents.recommenders.formula import Formula
from reticent.agents.solvers.numba.solver import compute_top_items, predict_ratings
from reticent.agents.strategies.mechanisms import Strategy
from reticent.core.cache import LruCache
from reticent.core.ratings import Floats, Indices, Mask, Ratings
from reticent.scenarios.components import RECOMMENDERS
from reticent.scenarios.schema import Server


class ServerAgent(mesa.Agent):
    """The recommender's operator. It holds only its training data and what the channel delivers.

    Parameters
    ----------
    model
        The game.
    knowledge
        The training data and its statistics.
    settings
        The scenario's `[server]` table.

    Attributes
    ----------
    recommender
        The fitted recommender, which is public.
    ratings
        Each player's declarations, corrected for any known noise. NaN while they are masked.
    """

    recommender: Recommender
    ratings: Ratings

    def __init__(self, model: mesa.Model, knowledge: Knowledge, settings: Server) -> None:
        super().__init__(model)
        self.knowledge = knowledge
        self.settings = settings

    @staticmethod
    def build_knowledge(
        history: Ratings, similarity: Similarity, seed: int, cache: LruCache, **fields: Any
    ) -> Knowledge:
        """Compute the statistics of `history`. `fields` are further attributes of `Knowledge`."""
        mean = float(history.values.mean())
        means = compute_smoothed_mean(history.item_sums(history.values), history.item_sums(), mean)
        spread = float(np.sqrt(np.mean(np.square(history.values - means[history.items]))))
        scale = similarity.scale
        return Knowledge(history, scale, mean, means, spread, seed, similarity, cache, **fields)

    def register_players(
        self, initial_ratings: Ratings, weights: Floats, strategies: Sequence[tuple[Mask, Strategy]]
    ) -> None:
        """Fit the recommender, and compute the first broadcast from `initial_ratings`.

        `strategies` pairs each strategy to correct for with the mask of the players who use it.
        """
        self._fit_recommender(initial_ratings, weights)
        self._corrections = [
            (np.flatnonzero(player_mask), correction)
            for player_mask, strategy in strategies
            if (correction := strategy.correction(self.knowledge))
        ]
        self._last_corrected: dict[int, tuple[Floats, Floats]] = {}
        self._aggregate_ratings(initial_ratings)

    @property
    def has_corrections(self) -> bool:
        """Whether `ratings` holds estimates in place of some players' noisy declarations."""
        return bool(self._corrections)

    def broadcast(self) -> Broadcast:
        """Return the aggregates of the declarations that were last received."""
        has_neighbours = self.recommender.neighbours is not None
        return Broadcast(self._total, self._count, self.ratings if has_neighbours else None)

    def receive(self, message: Declarations) -> None:
        """Replace the stored declarations and their aggregates by those of `message`."""
        has_same_items = len(message.ratings) == len(self.ratings)  # Items are only ever added.
        corrected = self.correct_declarations(message.ratings)
        self._aggregate_ratings(corrected, has_same_items, message.masked)

    def correct_declarations(self, declared: Ratings) -> Ratings:
        """Return `declared` with estimated true ratings instead of values with known noise."""
        values = declared.values.copy()
        for index, (player_indices, correction) in enumerate(self._corrections):
            noisy = declared.select_users(player_indices)
            last_input, estimates = self._last_corrected.get(index, (np.empty(0), np.empty(0)))
            if not np.array_equal(noisy.values, last_input):
                estimates = correction(noisy)
                self._last_corrected[index] = noisy.values, estimates
            values[declared.positions(player_indices)] = estimates
        return declared.with_values(values)

    def build_retrained_knowledge(self, user_indices: Indices) -> Knowledge:
        """Return the knowledge with the declarations as the training ratings of `user_indices`."""
        history = self.knowledge.history
        order = np.arange(history.n_users)
        order[user_indices] = history.n_users + np.arange(len(user_indices))
        history = Ratings.from_concatenation([history, self.ratings]).select_users(order)
        return replace(self.knowledge, history=history, cache=LruCache())

    def build_counterfactual_server(
        self, ratings: Ratings, knowledge: Knowledge | None = None
    ) -> Self:
        """Return a copy that has received `ratings`, and is refitted on `knowledge` if given."""
        server = copy(self)
        server.knowledge = knowledge or self.knowledge
        if knowledge is not None or self.recommender.neighbours is not None:
            server._fit_recommender(ratings, self.recommender.weights)
        server._aggregate_ratings(ratings)
        return server

    def predict(self, query: Ratings, compiled: bool) -> Floats:
        """Predict a rating for each player and item of `query`, shape (len(query),), unclipped."""
        if compiled and isinstance(self.recommender, Formula):
            return predict_ratings(self.recommender, self.broadcast(), self.ratings, query)
        predictions = np.empty(len(query))
        for player_index in np.flatnonzero(query.sizes).tolist():
            span = query.get_slice(player_index)
            predictions[span] = self.compute_scores(player_index)[query.items[span]]
        return predictions

    def recommend_items(
        self, count: int, compiled: bool, excluded: Ratings | None = None
    ) -> tuple[Indices, Floats]:
        """Compute each player's top-N list.

        Parameters
        ----------
        count
            The list's length N.
        compiled
            Whether to use the numba kernels, if the recommender allows it.
        excluded
            The items to omit for each player; by default the declared ones. This models a longer
            list that the player filters locally.

        Returns
        -------
        items, scores
            Both of shape (n_players, count), best first, and padded with −1 and NaN.
        """
        excluded = self.ratings if excluded is None else excluded
        if compiled and isinstance(self.recommender, Formula):
            broadcast = self.broadcast()
            return compute_top_items(self.recommender, broadcast, self.ratings, excluded, count)
        top_items = np.full((self.ratings.n_users, count), -1)
        top_scores = np.full(top_items.shape, np.nan)
        for player_index in range(self.ratings.n_users):
            scores = self.compute_scores(player_index)
            excluded_items = excluded.items[excluded.get_slice(player_index)]
            candidates = np.delete(np.arange(len(scores)), excluded_items)
            best = candidates[np.argsort(-scores[candidates], kind="stable")[:count]]
            top_items[player_index, : len(best)] = best
            top_scores[player_index, : len(best)] = scores[best]
        return top_items, top_scores

    def compute_scores(self, player_index: int) -> Floats:
        """Return one player's recommendation vector r, shape (n_items,)."""
        span = self.ratings.get_slice(player_index)
        items, declared = self.ratings.items[span], self.ratings.values[span]
        others = self.recommender.exclude_player(self.broadcast(), player_index, items, declared)
        return self.recommender.build_affine_map(items, others).predict(declared)

    def _fit_recommender(self, declared: Ratings, weights: Floats) -> None:
        settings = self.settings
        recommender = Recommender.from_setting(settings.recommender, RECOMMENDERS, settings)
        recommender.knowledge = self.knowledge
        recommender.declared_items = declared.with_values(np.ones(len(declared)))
        recommender.weights = weights if recommender.uses_player_weights else np.ones(len(weights))
        recommender.fit(self.knowledge)
        if recommender.neighbours is not None:  # Sums over neighbours cannot be taken under masks.
            recommender.needs_individual_declarations = True
        self.recommender = recommender

    def _aggregate_ratings(
        self, ratings: Ratings, has_same_items: bool = False, masked: MaskedValues | None = None
    ) -> None:
        self.ratings = ratings
        player_weights, n_items = self.recommender.weights, ratings.n_items
        weights = np.repeat(player_weights, ratings.sizes) if (player_weights != 1).any() else None
        self._total = np.zeros(n_items) if masked is None else masked.compute_totals(n_items)
        if masked is None or len(masked.items) < len(ratings):
            plaintext = ratings.values if masked is None else np.nan_to_num(ratings.values)
            self._total += ratings.item_sums(plaintext if weights is None else weights * plaintext)
        if not has_same_items:
            self._count = ratings.item_sums(weights)
