"""The solver interface, which computes responses to a broadcast, and the damping of updates."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from reticent.agents.components import require_finite
from reticent.agents.messages import Broadcast
from reticent.agents.players import PlayerState
from reticent.agents.recommenders.base import Recommender
from reticent.agents.solvers.cvxpy import ActiveSet, BestResponseProblem
from reticent.core.progress import track_progress
from reticent.core.ratings import Floats, Indices, Mask

_MIN_STEP_SIZE = 1 / 32


class Responder(Protocol):
    """What a solver needs of a user agent."""

    model: Any
    active_set: ActiveSet
    max_error: float

    @property
    def has_default_response(self) -> bool: ...

    def respond(self, broadcast: Broadcast) -> Floats: ...

    def compute_best_response(self, broadcast: Broadcast) -> Floats: ...

    def build_problem(self, broadcast: Broadcast) -> BestResponseProblem: ...


class Responses(NamedTuple):
    declared: Floats
    """The players' proposed declarations, concatenated."""
    max_error: Floats
    """The square root of each best response's distortion. NaN for any other response."""


class Solver:
    """The reference solver: each agent solves its own quadratic program with cvxpy."""

    name = "cvxpy"
    fallbacks = 0
    """The number of problems that a faster solver passed back to the agents."""

    def __init__(
        self, players: PlayerState, users: Sequence[Responder], recommender: Recommender
    ) -> None:
        self.players = players
        self.users = users
        self.recommender = recommender

    def respond(self, players: Indices, broadcast: Broadcast) -> Responses:
        """Return the responses of `players` (ascending indices), without declaring them."""
        tracked = track_progress(players, "Player responses")
        responses = [self.query_agent(player, broadcast) for player in tracked]
        declared, errors = zip(*responses, strict=True)
        return Responses(np.concatenate(declared), np.array(errors))

    def query_agent(self, player: int, broadcast: Broadcast) -> tuple[Floats, float]:
        """Return one agent's response on the game's scale, and its `max_error`."""
        user = self.users[player]
        if user.has_default_response:
            return user.compute_best_response(broadcast), user.max_error
        response = user.respond(user.model.converter.to_data(broadcast))
        withheld = np.isnan(self.players.target_ratings[self.players.private.get_slice(player)])
        return convert_custom_response(user, response, withheld, "item"), np.nan

    def get_default_response_mask(self, players: Indices) -> Mask:
        """Return which of `players` use the built-in `respond`."""
        users = (self.users[player] for player in players.tolist())
        return np.array([user.has_default_response for user in users], dtype=bool)

    def get_optimizing_mask(self, players: Indices) -> Mask:
        """Return which of `players` play best responses."""
        is_responsive = np.isfinite(self.players.error_bound[players])
        return self.get_default_response_mask(players) & is_responsive

    def compute_sequential_responses(
        self, order: Indices, broadcast: Broadcast, step_size: float
    ) -> Responses | None:
        """Return all responses of one Gauss–Seidel sweep, or None if there is no fast path.

        In the sweep, each player in `order` moves by `step_size` before the next one responds.
        """
        return None

    def get_active_set(self, player: int) -> ActiveSet:
        """Return the constraints that were active in the player's last response."""
        return self.users[player].active_set

    def compute_max_errors(
        self, players: Indices, broadcast: Broadcast, declared: Floats, truth: Floats
    ) -> Floats:
        """Return each player's largest recommendation error under `declared`, against `truth`."""
        max_errors = np.empty(len(players))
        for index, player in enumerate(players):
            problem = BestResponseProblem.from_player(
                self.players, player, self.recommender, broadcast, (declared, truth)
            )
            errors = problem.compute_errors(np.zeros(len(problem.true_minus_neutral)))
            max_errors[index] = np.abs(errors).max()
        return max_errors


def convert_custom_response(agent: Any, response: Any, withheld: Mask, unit: str) -> Floats:
    """Validate what a custom `respond` returned, and convert it to the game's scale."""
    if np.shape(response) == withheld.shape:
        response = np.where(withheld, 0, response)
    values = require_finite(response, len(withheld), f"{type(agent).__name__}.respond", unit)
    return np.where(withheld, np.nan, agent.model.converter.to_game(values))


class StepSizeController:
    """Reduces the step size while best-response dynamics overshoot or cycle."""

    def __init__(self) -> None:
        self.step_size = 1.0
        self._last_move: Floats | None = None
        self._norms: list[float] = []

    def update_step_size(self, move: Floats) -> float:
        """Return the step size for `move`, one round's responses minus the declarations."""
        norm = float(np.sqrt(np.einsum("k,k", move, move)))
        if self._last_move is not None and len(self._norms) >= 2 and norm * self._norms[-1] > 0:
            earlier_norm, last_norm = self._norms[-2:]
            cosine = float(np.einsum("k,k", move, self._last_move)) / (norm * last_norm)
            overshoots = cosine * norm < -0.6 * last_norm
            cycles = cosine < 0.9 and norm > 0.9 * earlier_norm
            if overshoots or cycles:
                self._set_step_size(max(self.step_size / 2, _MIN_STEP_SIZE))
            elif self.step_size < 1 and cosine > 0.995:  # A steady direction allows a longer step.
                self._set_step_size(min(1.0, self.step_size * 1.5))
        self._last_move = move
        self._norms.append(norm)
        return self.step_size

    def _set_step_size(self, step_size: float) -> None:
        self.step_size = step_size
        self._norms.clear()  # Judge a step size only by the rounds that used it.


def apply_damping(response: Floats, current: Floats, step_size: float) -> Floats:
    """Move from `current` toward `response`. A newly revealed item takes the full step."""
    if step_size >= 1:
        return response
    return response - (1 - step_size) * np.nan_to_num(response - current)
