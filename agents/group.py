"""The group agent: a Mesa agent that responds on behalf of a group's members."""

from collections.abc import Sequence
from typing import Any, Self, cast

import mesa
import numpy as np

from reticent.agents.messages import Broadcast
from reticent.agents.solvers.base import Responses, Solver, convert_custom_response
from reticent.agents.user import UserAgent
from reticent.core.progress import track_progress
from reticent.core.ratings import Floats, Indices


class GroupAgent(mesa.Agent):
    """Makes the joint decision of one group, without access to any outsider's ratings.

    To define a cooperation mode, override `respond` and pass the subclass as `mode`, or set it as
    the `group_agent` of a `Mode`. The game creates one instance for each group.

    Parameters
    ----------
    model
        The game.
    number
        The group's number, as in the column `group` of the table `agents`.
    players
        The members' player indices, ascending.
    solver
        Computes the members' selfish best responses.
    """

    waits_for_convergence = False
    """Whether it responds only after selfish play has converged."""
    needs_responsive_members = False
    """Whether it acts only through best responses, so that other players cannot be members."""
    min_size = 2
    """The smallest group in which it has an effect."""
    phase = "joint"
    """The `phase`, in the table `convergence`, of the rounds in which it responds."""
    linked = True
    """Whether one member's declaration may depend on another's ratings."""
    price_gap: float | None = None
    """The residual of its Lagrange multipliers, if any. Convergence requires a small one."""

    def __init__(self, model: mesa.Model, number: int, players: Indices, solver: Solver) -> None:
        super().__init__(model)
        self.number = number
        self.size = len(players)
        self.solver = solver
        self.players = players[self.get_controlled_mask(players)]
        """The indices of the members that it controls. The others respond individually."""

    @property
    def members(self) -> list[UserAgent]:
        """The agents of the members that it controls."""
        return [cast(UserAgent, self.solver.users[player]) for player in self.players]

    def get_controlled_mask(self, players: Indices) -> Any:
        """Return a mask of the `players` that it controls: by default, those that optimise."""
        return self.solver.get_optimizing_mask(players)

    def respond(self, broadcast: Broadcast) -> Sequence[Floats] | None:
        """Return the members' next declarations, on the data's scale.

        Parameters
        ----------
        broadcast
            The `total` and `count` of all declarations, shape (n_items,).

        Returns
        -------
        Sequence[Floats] or None
            For each of `members`, one rating for each of its `items`. With None, the members play
            their selfish best responses.
        """
        raise NotImplementedError(f"{type(self).__name__} must define respond.")

    def compute_joint_response(self, broadcast: Broadcast, selfish: Floats) -> Responses | None:
        """Return the joint response on the game's scale, given the concatenated `selfish` ones."""
        if not len(self.players):
            return None
        declarations = self.respond(self.model.converter.to_data(broadcast))
        if declarations is None:
            return None
        response = np.concatenate([np.ravel(declaration) for declaration in declarations])
        declared = convert_custom_response(self, response, np.isnan(selfish), "member and item")
        return Responses(declared, np.full(len(self.players), np.nan))

    @classmethod
    def compute_group_responses(
        cls, groups: Sequence[Self], solver: Solver, players: Indices, broadcast: Broadcast
    ) -> Responses:
        """Return the responses of `players`, which must include every member of `groups`."""
        declared, errors = solver.respond(players, broadcast)
        ratings = solver.players.private.select_users(players)
        for group in track_progress(groups, "Group responses"):
            member_indices = np.searchsorted(players, group.players)
            positions = ratings.positions(member_indices)
            if joint_response := group.compute_joint_response(broadcast, declared[positions]):
                declared[positions], errors[member_indices] = joint_response
        return Responses(declared, errors)

    def build_table_row(self) -> dict[str, Any]:
        """Return its row of the table `coalitions`, or an empty dict for no such table."""
        return {}
