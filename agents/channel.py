"""The channel from the players to the server, and its transcript: all that an audit reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reticent.core.ratings import Floats, Indices, Mask, Ratings
from reticent.core.streams import create_rng

_MAX_RECORDED_PLAYERS = 2_000
_MAX_RECORDED_RATINGS = 100_000


class MaskedValues(NamedTuple):
    """Weighted declarations in fixed point, plus masks that cancel per item modulo 2^64."""

    items: Indices
    values: NDArray[np.uint64]
    resolution: float

    def compute_totals(self, n_items: int) -> Floats:
        return _sum_by_item(self.items, self.values, n_items).view(np.int64) * self.resolution


class Declarations(NamedTuple):
    """One round's messages: a slice of `ratings` per player, with NaN for what is `masked`."""

    round: int
    ratings: Ratings
    converged_mask: Mask
    """The players whose update was within the convergence tolerance."""
    masked: MaskedValues | None = None


class Transcript:
    """Each round's messages from a seeded sample of the players, without the masked values."""

    def __init__(self, profile_sizes: Indices, seed: int) -> None:
        order = create_rng(seed, "transcript").permutation(len(profile_sizes))
        sample = order[:_MAX_RECORDED_PLAYERS]
        sample = sample[np.cumsum(profile_sizes[sample]) <= _MAX_RECORDED_RATINGS]
        self.player_indices = np.sort(sample)
        self.rounds: dict[int, Declarations] = {}

    def add_round(self, message: Declarations) -> None:
        # A new dictionary, so that a shallow copy of the transcript does not change.
        self.rounds = self.rounds | {message.round: _select_players(message, self.player_indices)}

    def retain_players(self, player_indices: Indices) -> None:
        """Drop all other players, and renumber the remaining ones."""
        rows = np.flatnonzero(np.isin(self.player_indices, player_indices))
        self.rounds = {key: _select_players(message, rows) for key, message in self.rounds.items()}
        self.player_indices = np.searchsorted(player_indices, self.player_indices[rows])


class Channel:
    """Delivers declarations in the clear, as in the paper, or by simulated secure aggregation."""

    masked_players: Mask
    """The players who mask. One who declares only once has no earlier round to hide."""
    weights: Floats

    def __init__(self, profile_sizes: Indices, seed: int) -> None:
        self.transcript = Transcript(profile_sizes, seed)
        self._bit_generator = create_rng(seed, "masks").bit_generator

    def deliver_message(self, message: Declarations, *, final: bool = False) -> Declarations:
        """Record and return the message as the server receives it. The `final` one is unmasked."""
        if self.masked_players.any() and not final:
            message = self._mask_message(message)
        message.ratings.values.setflags(write=False)
        self.transcript.add_round(message)
        return message

    def _mask_message(self, message: Declarations) -> Declarations:
        ratings = message.ratings
        is_masked: Mask | slice = slice(None)
        if not self.masked_players.all():
            is_masked = np.repeat(self.masked_players, ratings.sizes)
        items, values = ratings.items[is_masked], ratings.values[is_masked]
        if (self.weights != 1).any():
            values = values * np.repeat(self.weights, ratings.sizes)[is_masked]
        # The finest resolution at which the largest possible total does not overflow.
        max_total = max(values.max(), -values.min()) * ratings.n_users
        resolution = 2.0 ** (np.frexp(max_total)[1] - 62)
        masks = self._bit_generator.random_raw(len(items))
        # Each item's last mask cancels the others.
        last_index = np.full(ratings.n_items, -1)
        last_index[items] = np.arange(len(items))
        is_declared = last_index >= 0
        masks[last_index[is_declared]] -= _sum_by_item(items, masks, ratings.n_items)[is_declared]
        masks += (values / resolution).astype(np.int64).view(np.uint64)
        plaintext = ratings.values.copy()
        plaintext[is_masked] = np.nan
        masked = MaskedValues(items, masks, resolution)
        return message._replace(ratings=ratings.with_values(plaintext), masked=masked)


def _sum_by_item(items: Indices, values: NDArray[np.uint64], n_items: int) -> NDArray[np.uint64]:
    sums = np.zeros(n_items, np.uint64)
    np.add.at(sums, items, values)
    return sums


def _select_players(message: Declarations, player_indices: Indices) -> Declarations:
    is_everyone = len(player_indices) == message.ratings.n_users
    ratings = message.ratings if is_everyone else message.ratings.select_users(player_indices)
    return Declarations(message.round, ratings, message.converged_mask[player_indices])
