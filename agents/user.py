"""The user agent: a Mesa agent that holds one private rating profile."""

from typing import Any

import mesa
import numpy as np

from reticent.agents.messages import Broadcast
from reticent.agents.players import PlayerState
from reticent.agents.solvers.cvxpy import ActiveSet, BestResponseProblem, solve_best_response
from reticent.agents.strategies.mechanisms import Strategy
from reticent.core.ratings import Floats, Indices


class UserAgent(mesa.Agent):
    """A player that minimises its disclosure, subject to a tolerance on its recommendations.

    To change its behaviour, override `respond` and pass the subclass as `users.agent`. All ratings
    are on the data's scale, with one value for each of `items`; NaN marks a withheld rating. In a
    `PrivacyGame`, every per-player measure, such as `privacy`, is also an attribute. Calling
    `remove()` takes the player out of the game and its results.

    Parameters
    ----------
    model
        The game, which creates its own agents.
    players
        The state of all players, of which this agent owns one slice.
    index
        The player's index in `players` and in `model.users`.
    """

    active_set = ActiveSet()
    """The constraints that were active in the last best response. They warm-start the next."""
    max_error = np.nan
    """The largest change that the last best response caused in any recommendation."""

    def __init__(self, model: mesa.Model, players: PlayerState, index: int) -> None:
        super().__init__(model)
        self.bind_state(players, index)

    def bind_state(self, players: PlayerState, index: int) -> None:
        """Make this agent a view of player `index` in `players`."""
        self._players = players
        self.index = index

    def respond(self, broadcast: Broadcast) -> Floats:
        """Return the next declaration: by default the best response (Eq. 10 to 12).

        Parameters
        ----------
        broadcast
            The `total` and `count` of all declarations, this player's included, shape (n_items,).

        Returns
        -------
        Floats
            One finite rating for each of `items`. Values for withheld items are ignored.
        """
        converter = self.model.converter
        return converter.to_data(self.compute_best_response(converter.to_game(broadcast)))

    def compute_best_response(self, broadcast: Broadcast) -> Floats:
        """Solve the quadratic program on the game's scale, revealing items until it is feasible."""
        while self.strategy.responds:
            problem = self.build_problem(broadcast)
            if response := solve_best_response(problem, self.active_set.rows):
                x, self.max_error, self.active_set = response
                return problem.to_declaration(x)
            if not self._players.reveal_items(self.index):
                raise ArithmeticError(f"No solver found player {self.index}'s best response.")
        return self._players.target_ratings[self._slice].copy()

    def build_problem(self, broadcast: Broadcast) -> BestResponseProblem:
        """Return the best-response problem against a broadcast on the game's scale."""
        recommender = self.model.server.recommender
        return BestResponseProblem.from_player(self._players, self.index, recommender, broadcast)

    @property
    def has_default_response(self) -> bool:
        """Whether `respond` is not overridden, so that a solver may compute it in a batch."""
        return getattr(self.respond, "__func__", None) is _DEFAULT_RESPOND

    @property
    def user(self) -> str:
        """The user's id in the data."""
        return str(self._players.profiles.ids[self.index])

    @property
    def items(self) -> Indices:
        """The indices of the player's items in the broadcast and in `model.items`."""
        return self._players.private.items[self._slice].copy()

    @property
    def private(self) -> Floats:
        """The true ratings p."""
        return self.model.converter.to_data(self._players.private.values[self._slice])

    @property
    def neutral(self) -> Floats:
        """The neutral profile t, from which disclosure is measured."""
        return self.model.converter.to_data(self._players.get_neutral(self._slice))

    @property
    def declared(self) -> Floats:
        """The last declaration q, before any correction by the server. All NaN before round 1."""
        declared = self.model.converter.to_data(self._players.declared[self._slice])
        return declared if self.model.round else np.full_like(declared, np.nan)

    @property
    def tolerance(self) -> float:
        """D, the bound on a recommendation's squared error. Changing it resumes play."""
        return float(self._players.tolerance[self.index])

    @tolerance.setter
    def tolerance(self, tolerance: float) -> None:
        if tolerance != self.tolerance:
            self._players.set_tolerance(self.index, tolerance)
            self.model.resume_play()

    @property
    def strategy(self) -> Strategy:
        """The strategy of the player's type."""
        return self._players.strategies[self._players.profiles.type_indices[self.index]]

    @property
    def group(self) -> int | None:
        """The player's group number, or None for an outsider."""
        number = int(self._players.profiles.groups[self.index])
        return number if number >= 0 else None

    def __getattr__(self, name: str) -> Any:
        model: Any = vars(self).get("model")
        if name not in getattr(model, "measure_names", ()) or model.players is not self._players:
            return object.__getattribute__(self, name)
        return model.get_measure(name)[self.index].item()

    @property
    def _slice(self) -> slice:
        return self._players.private.get_slice(self.index)


_DEFAULT_RESPOND = UserAgent.respond


def overrides_respond(agent_class: Any) -> bool:
    """Return whether `agent_class`, a value of `users.agent`, has a custom `respond`."""
    return getattr(agent_class, "respond", _DEFAULT_RESPOND) is not _DEFAULT_RESPOND
