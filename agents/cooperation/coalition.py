"""The agent for a coalition: a group that plays one joint best response (Section 4.2.2)."""

from typing import Any, Literal, NamedTuple

import mesa
import numpy as np

from reticent.agents.cooperation.joint_problem import JointPoint, JointProblem, compute_dual_bound
from reticent.agents.group import GroupAgent
from reticent.agents.messages import Broadcast
from reticent.agents.solvers.base import Responses, Solver, StepSizeController, apply_damping
from reticent.core.errors import InputError
from reticent.core.ratings import Floats, Indices, Mask
from reticent.scenarios.schema import MAX_COALITION_SIZE

_SELFISH_TOLERANCE = 1e-9
_MAX_SELFISH_ROUNDS = 500


class CoalitionStatus(NamedTuple):
    """The result of a coalition's last response."""

    outcome: Literal["gains", "free", "weak", "capped", "failed"]
    """`gains`, or the reason for no gain: `free` (selfish disclosure is 0), `weak` (the dual bound
    is below `min_gain`), `capped` (no feasible point saves that much), `failed` (no solution)."""
    gain: float = 0.0
    """The relative decrease in disclosure from selfish play. For `weak`, an upper bound on it."""


class CoalitionAgent(GroupAgent):
    """Chooses its members' declarations jointly, given the declarations of all other players."""

    waits_for_convergence = True
    phase = "coalition"
    needs_responsive_members = True

    def __init__(self, model: mesa.Model, number: int, players: Indices, solver: Solver) -> None:
        if len(players) > MAX_COALITION_SIZE:
            raise InputError(
                f"A coalition has {len(players):,} members; the limit is {MAX_COALITION_SIZE:,}."
            )
        super().__init__(model, number, players, solver)
        self.status = CoalitionStatus("free")
        self._min_gain = model.mode.settings.min_gain
        self._is_minimax = model.mode.settings.objective == "worst"
        self._step_tolerance = model.settings.precision
        self._state = solver.players
        self._positions = self._state.private.positions(self.players)
        indices = self._state.profiles.server_indices[self.players]
        self._influence = np.array(
            [solver.recommender.get_influence_weights(index, indices) for index in indices]
        )
        self._equilibrium: Floats | None = None
        self._last_searched_bound = np.inf

    @property
    def linked(self) -> bool:  # type: ignore[override]
        """Without a gain, the members declare their selfish responses and are independent."""
        return self.status.outcome == "gains"

    def get_controlled_mask(self, players: Indices) -> Mask:
        """Also exclude players with D = 0, whose feasible set no partner can change."""
        state = self.solver.players
        return super().get_controlled_mask(players) & (
            state.error_bound[players] > state.min_error_bound
        )

    def build_table_row(self) -> dict[str, Any]:
        return self.status._asdict()

    def compute_joint_response(self, broadcast: Broadcast, selfish: Floats) -> Responses | None:
        """Return the joint response, or None if it does not improve on the `selfish` responses."""
        was_gaining = self.status.outcome == "gains"
        # Hysteresis, so that the outcome does not oscillate when the gain is near the threshold.
        min_gain = self._min_gain / 4 if was_gaining else self._min_gain
        if len(self.players) < 2:
            self.status = CoalitionStatus("weak")
            return None
        if not was_gaining and not self._should_search(broadcast, selfish):
            return None

        initial = self._equilibrium if was_gaining else selfish
        self._equilibrium = self._find_selfish_equilibrium(initial, broadcast)
        if self._equilibrium is None:
            self.status = CoalitionStatus("failed")
            return None
        baseline = self._evaluate_declarations(self._equilibrium, broadcast)
        if not baseline.disclosures.any():
            self.status = CoalitionStatus("free")
            return None

        problem = JointProblem(
            evaluate_point=lambda x: self._evaluate_declarations(self._to_declared(x), broadcast),
            caps=baseline.disclosures,
            exponents=self._state.exponent[self.players],
            is_minimax=self._is_minimax,
            step_tolerance=self._step_tolerance,
        )
        current = self._state.declared[self._positions]
        best = None
        if was_gaining and (np.isnan(current) == np.isnan(self._equilibrium)).all():  # Warm start.
            best = problem.find_local_optimum(self._evaluate_declarations(current, broadcast))
        best = best or problem.find_local_optimum(baseline)
        if best is None:
            self.status = CoalitionStatus("failed")
            return None
        gain = float(1 - best.disclosures.sum() / baseline.disclosures.sum())
        if gain < min_gain:
            self.status = CoalitionStatus("capped")
            return None
        self.status = CoalitionStatus("gains", gain)
        max_errors = np.array([np.abs(errors).max() for errors in best.errors])
        return Responses(self._to_declared(best.x), max_errors)

    def _should_search(self, broadcast: Broadcast, selfish: Floats) -> bool:
        """Screen with the dual bound, which needs no solver. Sets `status` if it rules out gain."""
        point = self._build_point(selfish, broadcast)
        disclosure = float(point.disclosures.sum())
        if not disclosure:
            self.status = CoalitionStatus("free")
            return False
        active_sets = [self.solver.get_active_set(member) for member in self.players]
        bound = compute_dual_bound(point, active_sets, self._min_gain * disclosure) / disclosure
        if bound < self._min_gain:
            self.status = CoalitionStatus("weak", bound)
            return False
        if self.status.outcome == "capped" and abs(bound / self._last_searched_bound - 1) < 0.01:
            return False  # The problem has barely changed since the last unsuccessful search.
        self._last_searched_bound = bound
        return True

    def _find_selfish_equilibrium(
        self, initial: Floats | None, broadcast: Broadcast
    ) -> Floats | None:
        """Return the members' Nash equilibrium for fixed outsiders, or None if not found."""
        declared = self._state.declared[self._positions] if initial is None else initial
        controller = StepSizeController()
        for _ in range(_MAX_SELFISH_ROUNDS):
            with self._state.restore_declarations_after(self.players):
                updated = self._state.apply_declarations(self.players, declared, broadcast)
                response = self.solver.respond(self.players, updated).declared
            step = np.nan_to_num(response - declared)
            has_revealed_items = (np.isnan(declared) != np.isnan(response)).any()
            if np.abs(step).max() <= _SELFISH_TOLERANCE and not has_revealed_items:
                return response
            declared = apply_damping(response, declared, controller.update_step_size(step))
        return None

    def _build_point(self, declared: Floats, broadcast: Broadcast) -> JointPoint:
        x = declared - self._state.target_ratings[self._positions]
        problems = [member.build_problem(broadcast) for member in self.members]
        return JointPoint(x[~np.isnan(x)], problems, self._influence)

    def _evaluate_declarations(self, declared: Floats, broadcast: Broadcast) -> JointPoint:
        """Build the point at the aggregates that `declared` would produce."""
        with self._state.restore_declarations_after(self.players):
            updated = self._state.apply_declarations(self.players, declared, broadcast)
            return self._build_point(declared, updated)

    def _to_declared(self, x: Floats) -> Floats:
        declared = self._state.target_ratings[self._positions]
        declared[~np.isnan(declared)] += x
        return declared
