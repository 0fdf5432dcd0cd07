"""A coalition's joint problem (Section 4.2.2, Eq. 20), by sequential convex programming.

With x the concatenation of the members' q − t, and d_i(x) member i's disclosure:

    minimise    Σ d_i(x)^e_i, or the largest term
    subject to  each member's bounds and distortion constraints, at the aggregates that x produces
                d_i(x) ≤ cap_i, the member's disclosure at the selfish equilibrium

One member's declarations scale another's constraint rows. That coupling makes the problem
non-convex, and is the only source of gain. Each iteration linearises it and solves a convex
subproblem with a proximal term. A point is accepted only if it satisfies the exact constraints.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from reticent.agents.solvers.cvxpy import ActiveSet, BestResponseProblem, find_largest, try_solve
from reticent.core.progress import track_progress
from reticent.core.ratings import Floats, Indices, compute_offsets

_FEASIBILITY_TOLERANCE = 1e-7
"""Absolute for a distortion constraint, relative for a cap."""
_MAX_ITERATIONS = 60
_MAX_BOUND_REFINEMENTS = 3
_CAP_PENALTY = 1e3
_TIE_BREAK_WEIGHT = 1e-3
_NEARLY_ACTIVE_FRACTION = 0.99
_MAX_QDLDL_ROWS = 500
"""More rows form a block that is dense enough for a supernodal factorisation to be faster."""
_CLARABEL_OPTIONS = [
    {"solver": "CLARABEL", "accept_unknown": True, "max_threads": 1}
    | dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
    for tolerance in (1e-10, 1e-8)
]


@dataclass(frozen=True, eq=False)
class JointPoint:
    """A value of x, with each member's problem at the aggregates that it produces."""

    x: Floats
    problems: Sequence[BestResponseProblem]
    influence: Floats
    """Entry (i, j) is the weight of member j's ratings in the totals that member i receives."""

    @cached_property
    def members(self) -> list[tuple[BestResponseProblem, slice]]:
        """Each member's problem and slice of x."""
        offsets = compute_offsets(np.array([len(problem.costs) for problem in self.problems]))
        spans = (slice(*ends) for ends in pairwise(offsets))
        return list(zip(self.problems, spans, strict=True))

    @cached_property
    def member_indices(self) -> Indices:
        """The member of each entry of x."""
        sizes = [len(problem.costs) for problem in self.problems]
        return np.repeat(np.arange(len(sizes)), sizes)

    @cached_property
    def unique_items(self) -> tuple[Indices, Indices]:
        """The items that any member declares, and each entry of x's index into them."""
        items = np.concatenate([problem.items[problem.declared_mask] for problem in self.problems])
        return np.unique(items, return_inverse=True)

    @cached_property
    def errors(self) -> list[Floats]:
        return [problem.compute_errors(self.x[span]) for problem, span in self.members]

    @cached_property
    def disclosures(self) -> Floats:
        return np.array([problem.compute_disclosure(self.x[s]) for problem, s in self.members])

    def concatenate_field(self, name: str) -> Floats:
        """Return a per-variable field of the members' problems, in the layout of x."""
        return np.concatenate([getattr(problem, name) for problem in self.problems])

    def is_feasible(self, caps: Floats) -> bool:
        within_caps = (self.disclosures <= caps * (1 + _FEASIBILITY_TOLERANCE) + 1e-12).all()
        return bool(within_caps) and all(
            np.abs(errors).max() <= problem.error_bound + _FEASIBILITY_TOLERANCE
            for errors, problem in zip(self.errors, self.problems, strict=True)
        )


@dataclass(frozen=True, eq=False)
class JointProblem:
    """The module's problem. `caps` and `exponents` have shape (member_count,)."""

    evaluate_point: Callable[[Floats], JointPoint]
    caps: Floats
    exponents: Floats
    is_minimax: bool
    step_tolerance: float

    def compute_loss(self, point: JointPoint) -> float:
        losses = point.disclosures**self.exponents
        if self.is_minimax:
            return float(losses.max() + _TIE_BREAK_WEIGHT * losses.sum())
        return float(losses.sum())

    def find_local_optimum(self, point: JointPoint) -> JointPoint | None:
        """Iterate from `point`, and return the best feasible iterate.

        Returns None if no iterate is feasible, or if the first subproblem cannot be solved.
        """
        best = point if point.is_feasible(self.caps) else None
        proximal_weight = 0.0
        previous_norm = np.inf
        working_sets = [np.empty(0, dtype=int) for _ in point.problems]
        for iteration in track_progress(range(_MAX_ITERATIONS), "Coalition iterations (limit)"):
            for member, problem in enumerate(point.problems):
                new_rows = _find_tight_rows(point.errors[member], problem.error_bound)
                working_sets[member] = np.union1d(working_sets[member], new_rows)
            step = self._solve_subproblem(point, working_sets, proximal_weight)
            if step is None:
                return best if iteration else None
            low, high = point.concatenate_field("low"), point.concatenate_field("high")
            point = self.evaluate_point(np.clip(point.x + step, low, high))
            is_feasible = point.is_feasible(self.caps)
            # A smaller decrease is solver noise, which would keep the game from converging.
            max_loss = np.inf if best is None else self.compute_loss(best) * (1 - 1e-9)
            if is_feasible and self.compute_loss(point) < max_loss:
                best = point
            step_norm = float(np.abs(step).max())
            if step_norm <= (max(self.step_tolerance, 1e-6) if is_feasible else 1e-9):
                break
            if step_norm > 0.7 * previous_norm and not is_feasible:
                proximal_weight = 2 * proximal_weight + 0.25
            previous_norm = step_norm
        return best

    def _solve_subproblem(
        self, point: JointPoint, working_sets: list[Indices], proximal_weight: float
    ) -> Floats | None:
        """Return the step in x that solves the problem linearised at `point`, or None."""
        import cvxpy as cp

        # A cap of 0 fixes all of that member's variables at 0.
        has_positive_cap = (self.caps > 0)[point.member_indices]
        low = point.concatenate_field("low") * has_positive_cap - point.x
        high = point.concatenate_field("high") * has_positive_cap - point.x
        free = np.flatnonzero(high > low)
        fixed_step = np.where(high > low, 0.0, low)
        step = cp.Variable(len(free), bounds=[low[free], high[free]])

        own_jacobian, total_jacobian, aggregation = _compute_error_jacobians(point, working_sets)
        total_step = cp.Variable(aggregation.shape[0])
        errors = np.concatenate([point.errors[i][rows] for i, rows in enumerate(working_sets)])
        error_bounds = np.repeat(
            [problem.error_bound for problem in point.problems], list(map(len, working_sets))
        )
        new_errors = cp.Variable(len(errors), bounds=[-error_bounds, error_bounds])
        own_change = own_jacobian[:, free] @ step + own_jacobian @ fixed_step
        constraints = [
            total_step == aggregation[:, free] @ step + aggregation @ fixed_step,
            new_errors == errors + own_change + total_jacobian @ total_step,
        ]

        objective = self._build_objective(point, free, step, proximal_weight)
        subproblem = cp.Problem(cp.Minimize(objective), constraints)
        method = {"direct_solve_method": "faer" if len(errors) > _MAX_QDLDL_ROWS else "qdldl"}
        if not any(try_solve(subproblem, options | method) for options in _CLARABEL_OPTIONS):
            return None
        full_step = fixed_step.copy()
        full_step[free] = step.value
        return full_step

    def _build_objective(
        self, point: JointPoint, free: Indices, step: Any, proximal_weight: float
    ) -> Any:
        """Return the subproblem's objective in `step`, the cvxpy variable for `point.x[free]`.

        For conditioning, it is the change in loss, in units of a member's mean loss at the caps.
        """
        import cvxpy as cp

        x = point.x[free]
        costs = point.concatenate_field("costs")[free]
        member_indices = point.member_indices[free]
        members = np.unique(member_indices)
        disclosures = point.disclosures
        unit = float((self.caps**self.exponents).mean())
        floored = np.maximum(disclosures, 1e-6 * self.caps.sum())
        derivatives = self.exponents * floored ** (self.exponents - 1)
        disclosure_changes = cp.hstack(
            [
                2 * (costs * x)[span] @ step[span]
                + cp.sum_squares(cp.multiply(np.sqrt(costs[span]), step[span]))
                for span in (slice(*np.searchsorted(member_indices, [i, i + 1])) for i in members)
            ]
        )
        weights = derivatives[member_indices] * costs / unit
        squared_norm = weights @ cp.square(step)
        loss = 2 * (weights * x) @ step + squared_norm
        if self.is_minimax:
            losses = disclosures**self.exponents
            loss_changes = cp.multiply(derivatives[members], disclosure_changes)
            max_loss = cp.max((losses - losses.max())[members] + loss_changes)
            loss = max_loss / unit + _TIE_BREAK_WEIGHT * loss
        # A cap often leaves a member one feasible point, where an exact penalty is more stable.
        excess = (disclosures - self.caps)[members] + disclosure_changes
        violation = cp.sum(cp.pos(cp.multiply(derivatives[members] / unit, excess)))
        return loss + proximal_weight * squared_norm + _CAP_PENALTY * violation


def _find_tight_rows(errors: Floats, error_bound: float) -> Indices:
    """Return the active rows and a few nearly active ones. Others enter once they are violated."""
    magnitudes = np.abs(errors)
    active_count = int(np.count_nonzero(np.abs(magnitudes - error_bound) <= 1e-4 * error_bound))
    is_candidate = magnitudes >= _NEARLY_ACTIVE_FRACTION * error_bound
    return find_largest(magnitudes * is_candidate, active_count + 8)


def _compute_error_jacobians(
    point: JointPoint, working_sets: list[Indices]
) -> tuple[sparse.csr_array, ...]:
    """Return J, K and S such that a step changes the working sets' errors by (J + K S) @ step.

    S maps the step to the change in the item totals. Keeping that change as a variable keeps a
    large group's matrices sparse. If all members receive the same totals, S has one block and J
    subtracts each member's own contribution to them; otherwise S has a block for each member.
    """
    items, item_indices = point.unique_items
    weights = point.influence.max(axis=0)
    has_shared_totals = bool((point.influence + np.diag(weights) == weights).all())
    own_blocks, total_blocks = [], []
    for member, (problem, span) in enumerate(point.members):
        own_block = problem.get_rows(working_sets[member])
        total_block = problem.compute_total_jacobian(point.x[span], working_sets[member], items)
        if has_shared_totals:
            own_block = own_block - total_block[:, item_indices[span]] * weights[member]
        own_blocks.append(sparse.csr_array(own_block))
        total_blocks.append(sparse.csr_array(total_block))

    def build_aggregation(member_weights: Floats) -> sparse.csr_array:
        entries = (member_weights[point.member_indices], (item_indices, np.arange(len(point.x))))
        return sparse.csr_array(entries, shape=(len(items), len(point.x)))

    if has_shared_totals:
        total_jacobian = sparse.vstack(total_blocks, "csr")
        aggregation = build_aggregation(weights)
    else:
        total_jacobian = sparse.block_diag(total_blocks, "csr")
        aggregation = sparse.vstack([build_aggregation(row) for row in point.influence], "csr")
    used = np.union1d(total_jacobian.indices, [0])
    return sparse.block_diag(own_blocks, "csr"), total_jacobian[:, used], aggregation[used]


def compute_dual_bound(
    point: JointPoint, active_sets: Sequence[ActiveSet], threshold: float
) -> float:
    """Return an upper bound on the disclosure that the first convex subproblem can save.

    By weak duality, any multipliers with the correct signs on the active rows give such a bound.

    Parameters
    ----------
    point
        The members' selfish best responses.
    active_sets
        Each member's active set at `point`. Its multipliers are the initial ones.
    threshold
        Refinement of the multipliers stops once the bound is below this value.
    """
    items, item_indices = point.unique_items
    costs, low, high = (point.concatenate_field(name) for name in ("costs", "low", "high"))
    multipliers, own_jacobians, total_jacobians = [], [], []
    for (problem, span), active_set in zip(point.members, active_sets, strict=True):
        is_active = active_set.multipliers != 0
        rows = active_set.rows[is_active]
        multipliers.append(active_set.multipliers[is_active])
        own_jacobians.append(problem.get_rows(rows))
        total_jacobians.append(problem.compute_total_jacobian(point.x[span], rows, items))

    bound = np.inf
    for _ in range(_MAX_BOUND_REFINEMENTS + 1):
        # The Lagrangian is Σ c x² + linear_term · x, plus a constant.
        total_terms = np.array(list(map(np.matmul, multipliers, total_jacobians, strict=True)))
        linear_term = (point.influence.T @ total_terms)[point.member_indices, item_indices]
        for member, (_, span) in enumerate(point.members):
            linear_term[span] += multipliers[member] @ own_jacobians[member]
        minimizer = np.clip(-linear_term / (2 * costs), low, high)
        saving = (point.x - minimizer) @ (costs * (point.x + minimizer) + linear_term)
        bound = min(bound, float(saving))
        if bound < threshold:
            break
        # A Newton step for each member: least squares on the gradient in the free variables.
        weights = ((low < minimizer) & (minimizer < high)) / np.sqrt(costs)
        gradient = weights * (2 * costs * point.x + linear_term)
        for member, (_, span) in enumerate(point.members):
            step = np.linalg.lstsq((own_jacobians[member] * weights[span]).T, -gradient[span])[0]
            updated = multipliers[member] + step
            multipliers[member] = np.where(updated * multipliers[member] > 0, updated, 0.0)
    return max(bound, 0.0)
