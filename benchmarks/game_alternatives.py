"""Tuned alternative implementations of the game, and a lower bound on the time of a round.

In every quadratic program, `x` is the declaration minus the neutral profile, and `offset` is the
true profile minus the neutral one.
"""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import cvxpy as cp
import daqp
import numba
import numpy as np

from reticent.agents.recommenders.item_weights import get_ease_model
from reticent.core.ratings import Floats, Indices
from reticent.models.game.model import Game
from reticent.models.game.population import Population

MAX_NEW_ROWS = 16


def build_dense_correlations(population: Population) -> Floats:
    items = np.arange(population.knowledge.history.n_items)
    blocks = [
        population.knowledge.correlations.block(rows, items).astype(np.float32)
        for rows in np.array_split(items, 1 + len(items) // 500)
    ]
    return np.concatenate(blocks)


class NumpyRatingGame:
    """Best-response dynamics by a loop over agents: float32 scans, constraint generation and DAQP.

    It warm-starts constraint rows and Lagrange multipliers from the previous round, and passes DAQP
    a least-distance problem, which needs no Hessian. It supports `calibrated` with `each`, and
    `paper` with `sum`.
    """

    def __init__(self, population: Population, correlations: Floats) -> None:
        self.correlations = correlations
        self.knowledge = population.knowledge
        self.private = population.profiles.private
        self.neutral = population.profiles.neutral
        self.settings = population.scenario.run
        self.error_bound = float(np.sqrt(population.profiles.tolerance[0]))
        self.is_summed = population.scenario.users.distortion == "sum"
        self.rater_counts = self.private.item_sums()
        self.rows = [np.empty(0, dtype=int)] * self.private.n_users
        self.duals = [np.empty(0)] * self.private.n_users

    def play(self, thread_count: int) -> Floats:
        """Return the declarations at the Nash equilibrium."""
        self.declared = self.knowledge.item_means[self.private.items]
        respond = self._respond_sum if self.is_summed else self._respond_each
        with ThreadPoolExecutor(thread_count) as pool:
            map_players = pool.map if thread_count > 1 else map
            for round_index in range(self.settings.max_rounds):
                self.totals = self.private.item_sums(self.declared)
                self.item_means = (self.totals + 5 * self.knowledge.mean) / (self.rater_counts + 5)
                self.item_means_32 = self.item_means.astype(np.float32)
                self.weighted_totals = self.correlations @ self.totals if self.is_summed else None
                solutions = map_players(respond, range(self.private.n_users))
                responses = self.neutral + np.concatenate(list(solutions))
                change = np.abs(responses - self.declared).max()
                if round_index and change <= self.settings.precision:
                    break
                self.declared = responses
        return self.declared

    def _respond_each(self, player: int) -> Floats:
        span = self.private.get_slice(player)
        items = self.private.items[span]
        offset = self.private.values[span] - self.neutral[span]
        prior = 0.3 * self.knowledge.mean
        other_totals = self.totals[items] - self.declared[span] + 5 * self.knowledge.mean
        other_means = other_totals / (self.rater_counts[items] + 4)
        block = self.correlations[items]
        norm = other_means.astype(np.float32) @ block + np.float32(0.01 * other_means.sum() + prior)
        gain = self.item_means_32 / norm
        gain[items] = 0
        rows = self.rows[player]
        x = np.zeros(len(items))
        while True:
            if len(rows):
                weights = block[:, rows].T.astype(float, order="C") + 0.01
                row_gain = self.item_means[rows] / (weights @ other_means + prior)
                matrix = weights * row_gain[:, None]
                x = self._solve_player(player, matrix, offset)
            hidden = offset - x
            errors = np.abs(
                (hidden.astype(np.float32) @ block + np.float32(0.01 * hidden.sum())) * gain
            )
            errors[rows] = 0
            violated = np.flatnonzero(errors > self.error_bound - 1e-5)
            if not len(violated):
                break
            rows = np.concatenate([rows, _select_most_violated(violated, errors, MAX_NEW_ROWS)])
        if len(rows) > 2 * MAX_NEW_ROWS:  # Retain only the active and nearly active rows.
            is_retained = np.abs(matrix @ hidden) > 0.9 * self.error_bound
            rows = rows[is_retained]
            self.duals[player] = self.duals[player][np.r_[np.ones(len(x), bool), is_retained]]
        self.rows[player] = rows
        return x

    def _respond_sum(self, player: int) -> Floats:
        span = self.private.get_slice(player)
        items = self.private.items[span]
        offset = self.private.values[span] - self.neutral[span]
        rated_totals = self.correlations[items].take(items, axis=1) @ self.totals[items]
        divisor = (self.private.n_users - 1) * len(items)
        row = (self.weighted_totals[items] - rated_totals) / divisor
        if abs(row @ offset) <= self.error_bound:
            return np.zeros(len(items))
        return self._solve_player(player, row[None], offset)

    def _solve_player(self, player: int, matrix: Floats, offset: Floats) -> Floats:
        bounds = np.minimum(offset, 0), np.maximum(offset, 0)
        x, self.duals[player] = _solve_least_distance(
            matrix, offset, *bounds, self.error_bound, self.duals[player]
        )
        return x


class NumpyDecoyGame:
    """The same loop on implicit feedback, where players are independent and one round suffices."""

    def __init__(self, population: Population) -> None:
        self.profiles = population.profiles
        items = np.arange(self.profiles.private.n_items)
        weights = get_ease_model(population.knowledge).weights.block(items, items)
        self.weights = weights.astype(np.float32)

    def play(self, thread_count: int) -> Floats:
        with ThreadPoolExecutor(thread_count) as pool:
            map_players = pool.map if thread_count > 1 else map
            solutions = map_players(self._solve_player, range(self.profiles.private.n_users))
            return self.profiles.neutral + np.concatenate(list(solutions))

    def _solve_player(self, player: int) -> Floats:
        span = self.profiles.private.get_slice(player)
        items = self.profiles.private.items[span]
        true_values = self.profiles.private.values[span]
        neutral = self.profiles.neutral[span]
        offset = true_values - neutral
        block = self.weights[items]
        true_items = items[true_values > 0]
        scores = true_values.astype(np.float32) @ block
        scores[true_items] = -np.inf
        top_score = true_values @ block[:, scores.argmax()]
        error_bound = np.sqrt(self.profiles.tolerance[player]) * top_score
        rows = np.empty(0, dtype=int)
        x = np.zeros(len(items))
        duals = np.empty(0)
        while True:
            errors = np.abs((offset - x).astype(np.float32) @ block)
            errors[true_items] = errors[rows] = 0
            violated = np.flatnonzero(errors > error_bound * (1 - 1e-4))
            if not len(violated):
                return x
            rows = np.concatenate([rows, _select_most_violated(violated, errors, 3 * MAX_NEW_ROWS)])
            matrix = block[:, rows].T.astype(float, order="C")
            bounds = -neutral, 1 - neutral
            x, duals = _solve_least_distance(matrix, offset, *bounds, error_bound, duals)


def _select_most_violated(violated: Indices, errors: Floats, max_count: int) -> Indices:
    if len(violated) <= max_count:
        return violated
    return violated[np.argpartition(-errors[violated], max_count)[:max_count]]


def _solve_least_distance(
    matrix: Floats, offset: Floats, low: Floats, high: Floats, error_bound: float, duals: Floats
) -> tuple[Floats, Floats]:
    """Minimise |x|² for low ≤ x ≤ high and |matrix (offset − x)| ≤ error_bound; return x, duals."""
    center = matrix @ offset
    upper = np.concatenate([high, center + error_bound])
    lower = np.concatenate([low, center - error_bound])
    start = np.zeros(len(upper))
    start[: len(duals)] = duals
    x, _, status, details = daqp.solve(
        None, None, matrix, upper, lower, dual_start=start, primal_tol=1e-9, iter_limit=100_000
    )
    assert status == 1, f"DAQP ended with status {status}"
    return x, details["lam"]


def time_clarabel(game: Game, players: Indices) -> tuple[float, float]:
    """Solve with all constraint rows; return the mean seconds and the largest difference."""
    broadcast = game.server.broadcast()
    seconds = difference = 0.0
    for player in players:
        expected = game.solver.respond(player[None], broadcast).declared
        start_time = perf_counter()
        problem = game.users[player].build_problem(broadcast)
        rows = np.delete(np.arange(len(broadcast.total)), problem.items)
        x = cp.Variable(len(problem.true_minus_neutral))
        errors = problem.get_rows(rows) @ (problem.true_minus_neutral - x)
        constraints = [
            x >= problem.low,
            x <= problem.high,
            errors <= problem.error_bound,
            errors >= -problem.error_bound,
        ]
        cp.Problem(cp.Minimize(cp.sum_squares(x)), constraints).solve(solver="CLARABEL")
        seconds += perf_counter() - start_time
        difference = max(difference, np.abs(problem.to_declaration(x.value) - expected).max())
    return seconds / len(players), difference


@numba.njit(parallel=True, fastmath=True)
def scan_correlations(
    offsets: Indices, items: Indices, values: Floats, correlations: Floats
) -> Floats:
    """The lower bound: one multiply-add per rating and catalogue item, on every core."""
    outputs = np.zeros(len(offsets) - 1, dtype=np.float32)
    for player in numba.prange(len(outputs)):
        sums = np.zeros(len(correlations), dtype=np.float32)
        for rating in range(offsets[player], offsets[player + 1]):
            row, value = correlations[items[rating]], np.float32(values[rating])
            for item in range(len(sums)):
                sums[item] += value * row[item]
        outputs[player] = sums[player % len(sums)]
    return outputs
