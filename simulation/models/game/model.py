"""The privacy game as a Mesa model, with its initial guess and its choice of solver."""

import logging
from collections.abc import Container, Sequence

import mesa
import numpy as np

from reticent.agents.channel import Channel, Declarations
from reticent.agents.cooperation.modes import Mode
from reticent.agents.group import GroupAgent
from reticent.agents.messages import Broadcast
from reticent.agents.players import PlayerState
from reticent.agents.recommenders.base import Recommender
from reticent.agents.recommenders.formula import Formula
from reticent.agents.server import ServerAgent
from reticent.agents.solvers.base import Solver, StepSizeController, apply_damping
from reticent.agents.solvers.numba.solver import CompiledSolver
from reticent.agents.user import UserAgent
from reticent.core.errors import InputError
from reticent.core.ratings import Floats
from reticent.core.streams import create_rng
from reticent.models.common import Simulation
from reticent.models.game.dynamics import (
    BestResponseProfile,
    GameRecord,
    compute_gauss_seidel_update,
    compute_jacobi_update,
    create_data_collector,
)
from reticent.models.game.population import Population
from reticent.scenarios.components import get_name, resolve_component
from reticent.scenarios.schema import Run, Scenario

log = logging.getLogger(__name__)

# Within these limits cvxpy plays a whole game in a few seconds.
_MAX_CVXPY_PLAYERS = 250
_MAX_CVXPY_MATRIX_ENTRIES = 2e7
_MAX_CVXPY_PROFILE_SIZE = 500


class Game(Simulation):
    """Best-response dynamics between user agents and a server, played to a Nash equilibrium.

    `step()` plays one round, and `run_model()` plays until convergence or `run.max_rounds`.

    Parameters
    ----------
    population
        The players, their groups and the server's training results.
    start_index
        Selects the initial guess at the declarations. 0 is `run.start`.
    collect_agents
        Whether `datacollector` keeps a row for each agent in each round.

    Attributes
    ----------
    users : list[UserAgent]
        One agent for each player.
    server : ServerAgent
        Aggregates the declarations and makes the recommendations.
    groups : list[GroupAgent]
        The group agents that respond. Coalitions are added once selfish play has converged.
    items : pandas.Index
        The id of each item, by item index.
    converged : bool
        Whether the last round met the stopping rule.
    datacollector : mesa.DataCollector
        Holds the table `convergence`.
    """

    def __init__(
        self, population: Population, start_index: int = 0, collect_agents: bool = False
    ) -> None:
        scenario = population.scenario
        knowledge = population.knowledge
        super().__init__(scenario.seed)
        self.population = population
        self.settings = scenario.run
        self.items = population.dataset.items
        self.converter = population.converter
        self.mode = Mode.from_scenario(scenario)
        profiles = self.mode.prepare_profiles(population.profiles, knowledge)
        self.players = PlayerState(profiles, knowledge, scenario.users.distortion == "sum")
        self.players.declared[:] = _build_initial_guess(self.players, self.settings, start_index)
        self.record = GameRecord(self.players)
        self.datacollector = create_data_collector(collect_agents)
        self.channel = Channel(profiles.private.sizes, scenario.seed)
        self.server = ServerAgent(self, knowledge, scenario.server)
        agent_classes = [_resolve_agent_class(behaviour.agent) for behaviour in profiles.behaviours]
        self.users = [
            agent_classes[type_index](self, self.players, index)
            for index, type_index in enumerate(profiles.type_indices.tolist())
        ]
        self.groups: list[GroupAgent] = []
        self._pending_groups: list[GroupAgent] = []
        self._register_players()
        self._create_groups(range(profiles.groups.max() + 1))
        self.record.opening = self.server.broadcast()
        self.running = True
        self.converged = False

    def step(self) -> None:
        """Play one round (Section 3.2). The last round only confirms that no player would move."""
        if not self.running:
            return
        self.drop_removed_players()
        broadcast = self.server.broadcast()
        responses = self.respond(broadcast)
        if not self.has_converged(responses):
            self.server.receive(self.channel.deliver_message(self.declare(responses)))
        self._finish_round(responses)

    def respond(self, broadcast: Broadcast) -> BestResponseProfile:
        """Return all responses. Pending groups start to respond once selfish play converges."""
        responses = self._compute_update(broadcast)
        if self.has_converged(responses) and self._pending_groups:
            log.info("Selfish play has converged; %d groups respond", len(self._pending_groups))
            self.groups = self._pending_groups
            self._pending_groups = []
            self._step_controller = StepSizeController()
            responses = self._compute_update(broadcast)
        return responses

    def has_converged(self, responses: BestResponseProfile) -> bool:
        """Apply the stopping rule: no undamped move exceeds `run.precision`."""
        return self.round > 0 and responses.gap <= self.settings.precision

    def declare(self, responses: BestResponseProfile) -> Declarations:
        """Apply the responses, damped if play oscillates, and return the round's message."""
        if self.round:
            self._step_controller.update_step_size(responses.move)
        self._step_size = responses.step_size or self._step_controller.step_size
        players = self.players
        players.declared[:] = apply_damping(responses.declared, players.declared, self._step_size)
        max_moves = np.maximum.reduceat(np.abs(responses.move), players.private.offsets[:-1])
        settled = (max_moves <= self.settings.precision) & (self.round > 0)
        message = Declarations(self.round + 1, players.copy_declarations(), settled)
        self.record.declared.add_round(message)
        return message

    def stop(self) -> None:
        """End play. Under secure aggregation, the server now receives the final declarations."""
        self.running = False
        if self.channel.masked_players.any():
            self._send_declarations(self.round)

    def compute_responses(self) -> BestResponseProfile:
        """Return all responses to the current declarations, without declaring them."""
        if self.converged:
            return self._last_responses
        return compute_jacobi_update(self.solver, self.groups, self.server.broadcast())

    @property
    def round(self) -> int:
        """The number of rounds played."""
        return len(self.record.rounds)

    def deregister_agent(self, agent: mesa.Agent) -> None:
        """Handle `agent.remove()`. The arrays follow in `drop_removed_players`."""
        super().deregister_agent(agent)
        self.users = [user for user in self.users if user is not agent]
        self.groups = [group for group in self.groups if group is not agent]
        self._pending_groups = [group for group in self._pending_groups if group is not agent]
        self.resume_play()

    def resume_play(self) -> None:
        """Withdraw any convergence after a change to the players, so that `step` plays again."""
        self.running = self.round < self.settings.max_rounds
        self.converged = False

    def drop_removed_players(self) -> None:
        """Delete the players of removed agents from the state, the record and the server."""
        if len(self.users) == len(self.players):
            return
        if len(self.users) < 2:
            raise InputError("A game needs at least two players, and the others were removed.")
        remaining = np.array([user.index for user in self.users])
        self.population = self.population.select_players(remaining)
        self.players = self.players.select_players(remaining)
        self.record.retain_players(remaining)
        self.channel.transcript.retain_players(remaining)
        for index, user in enumerate(self.users):
            user.bind_state(self.players, index)
        self._register_players()
        self._create_groups({group.number for group in self.groups + self._pending_groups})
        if self.round:
            self._send_declarations(max(self.channel.transcript.rounds))

    def _register_players(self) -> None:
        """Register the players with the server and the channel, and choose their solver."""
        players = self.players
        type_indices = players.profiles.type_indices
        corrected = [
            (type_indices == type_index, strategy)
            for type_index, strategy in enumerate(players.strategies)
            if strategy.settings.corrected and type_index in type_indices
        ]
        guess = _build_initial_guess(players, self.settings, 0) if self.round else players.declared
        opening = players.private.with_values(guess.copy()).drop_missing()
        self.server.register_players(opening, self.population.weights, corrected)
        recommender = self.server.recommender
        players.weights = self.channel.weights = recommender.weights
        self.protocol = _choose_protocol(self.population.scenario, recommender)
        self.channel.masked_players = players.responsive & (self.protocol == "masked")
        self.solver = choose_solver(self.settings, players, self.users, recommender)
        self._step_controller = StepSizeController()
        if not recommender.predicts_ratings:
            truthful = self.server.build_counterfactual_server(players.profiles.true_ratings)
            _, top_scores = truthful.recommend_items(1, isinstance(self.solver, CompiledSolver))
            players.set_score_units(top_scores[:, 0])

    def _create_groups(self, group_numbers: Container[int]) -> None:
        """Replace the group agents by new ones for `group_numbers`."""
        group_class = self.mode.group_agent
        if group_class is None:
            return
        for group in self.groups + self._pending_groups:
            super().deregister_agent(group)
        groups = [
            group_class(self, number, members, self.solver)
            for number, members in enumerate(self.players.profiles.members)
            if number in group_numbers
        ]
        is_pending = group_class.waits_for_convergence and not self.groups
        self.groups = [] if is_pending else groups
        self._pending_groups = groups if is_pending else []

    def _send_declarations(self, round_number: int) -> None:
        """Send the current declarations again, unmasked if play has stopped."""
        settled = np.full(len(self.players), self.converged)
        message = Declarations(round_number, self.players.copy_declarations(), settled)
        self.server.receive(self.channel.deliver_message(message, final=not self.running))

    def _compute_update(self, broadcast: Broadcast) -> BestResponseProfile:
        """Respond in `run.order`. A simultaneous update confirms sequential convergence."""
        if self.settings.order == "simultaneous":
            return compute_jacobi_update(self.solver, self.groups, broadcast)
        rng = None
        if self.settings.order == "random":
            rng = create_rng(self.population.scenario.seed, "order", self.round)
        step_size = self._step_controller.step_size
        update = compute_gauss_seidel_update(self.solver, self.groups, broadcast, step_size, rng)
        if not self.has_converged(update):
            return update
        check = compute_jacobi_update(self.solver, self.groups, broadcast)
        return check if self.has_converged(check) else update._replace(gap=check.gap)

    def _finish_round(self, responses: BestResponseProfile) -> None:
        self.converged = self.has_converged(responses)
        self._last_responses = responses
        phase = self.groups[0].phase if self.groups else "selfish"
        step_size = 0.0 if self.converged else self._step_size
        self.record.add_round(phase, responses, step_size, self.solver, self.server)
        if self.converged or self.round >= self.settings.max_rounds:
            self.stop()
        self.datacollector.collect(self)
        log.info("Round %d: the largest move is %.2g", self.round, responses.gap)


def _choose_protocol(scenario: Scenario, recommender: Recommender) -> str:
    """Return `masked` if secure aggregation is possible and not turned off, or else `open`."""
    requested = scenario.server.protocol
    if requested == "masked" and recommender.needs_individual_declarations:
        raise InputError(
            'server.protocol cannot be "masked": server.recommender needs individual declarations.'
        )
    can_mask = (
        scenario.run.order == "simultaneous" and not recommender.needs_individual_declarations
    )
    return "masked" if can_mask and requested != "open" else "open"


def _resolve_agent_class(setting: object) -> type[UserAgent]:
    agent_class = UserAgent if setting is None else resolve_component(setting)
    if not (isinstance(agent_class, type) and issubclass(agent_class, UserAgent)):
        raise InputError(
            f"users.agent should be a subclass of reticent.UserAgent, not {get_name(setting)}."
        )
    return agent_class


def get_start_name(settings: Run, start_index: int) -> str:
    """Name an initial guess: `run.start`, then the other fixed guesses, then random ones."""
    fixed = ("lowest", "highest", "midpoint", "item-mean")
    names = [settings.start, *(name for name in fixed if name != settings.start)]
    return names[start_index] if start_index < len(names) else "random"


def _build_initial_guess(players: PlayerState, settings: Run, start_index: int) -> Floats:
    """Guess the declarations, which the first broadcast needs. NaN marks a withheld rating."""
    knowledge = players.knowledge
    items = players.private.items
    scale = knowledge.scale
    match get_start_name(settings, start_index):
        case "item-mean":
            guess: Floats | float = knowledge.item_means[items]
        case "random":
            guess = create_rng(knowledge.seed, "start", start_index).uniform(*scale, len(items))
        case name:
            guess = {"lowest": scale.low, "highest": scale.high, "midpoint": scale.midpoint}[name]
    return np.where(np.isnan(players.target_ratings), np.nan, guess)


def choose_solver(
    settings: Run, players: PlayerState, users: Sequence[UserAgent], recommender: Recommender
) -> Solver:
    """Apply `run.solver`. `auto` selects cvxpy for small games and for custom recommenders."""
    if not isinstance(recommender, Formula):
        if settings.solver == "compiled":
            raise InputError('This custom recommender needs run.solver = "cvxpy".')
        return Solver(players, users, recommender)
    private = players.private
    game_count = settings.starts * settings.seasons * (4 if players.has_crowd_neutral else 1)
    is_small = (
        len(players) * game_count <= _MAX_CVXPY_PLAYERS
        and len(private) * private.n_items <= _MAX_CVXPY_MATRIX_ENTRIES
        and private.sizes.max() <= _MAX_CVXPY_PROFILE_SIZE
    )
    if settings.solver == "cvxpy" or (settings.solver == "auto" and is_small):
        return Solver(players, users, recommender)
    return CompiledSolver(players, users, recommender)


def check_against_cvxpy(game: Game, sample_size: int) -> dict[str, float]:
    """Solve a seeded sample of best responses with cvxpy, and compare with the game's solver."""
    solver = game.solver
    is_optimizing = solver.get_optimizing_mask(np.arange(len(game.players)))
    # cvxpy takes seconds for one very long profile.
    eligible = is_optimizing & (game.players.private.sizes <= _MAX_CVXPY_PROFILE_SIZE)
    rng = create_rng(game.population.scenario.seed, "check")
    sample = np.sort(rng.permutation(np.flatnonzero(eligible))[:sample_size])
    if not len(sample):
        return {"agents": 0, "difference": np.nan}
    broadcast = game.server.broadcast()
    actual = solver.respond(sample, broadcast).declared
    for player in sample:  # Only a warm start: the agent still checks every constraint.
        game.users[player].active_set = solver.get_active_set(player)
    expected = Solver.respond(solver, sample, broadcast).declared
    return {"agents": len(sample), "difference": float(np.nanmax(np.abs(actual - expected)))}
