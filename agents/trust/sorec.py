"""SoRec: joint matrix factorisation of the ratings and the trust graph (Section 4.2.2).

    L = ½ Σ (r − g(U·V))² + ½ λ_C Σ (c* − g(U·Z))² + ½ λ (|U|² + |V|² + |Z|²)

U holds the users as raters and trusters, V the items, and Z the users as trusted. g is the
logistic function. Both sums have the same form, so one kernel computes either.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from reticent.core.errors import InputError
from reticent.core.ratings import Floats, Indices, Ratings, Scale, compute_offsets
from reticent.core.streams import create_rng
from reticent.core.threads import compile_kernel, map_parallel
from reticent.scenarios.trust import Trust

MOMENTUM = np.float32(0.5)
HIGH_CURVATURE, LOW_CURVATURE = 0.2, 0.025
"""The curvature assumed per loss term. It is low for the users' factors after the first, which
start small: with shorter steps they would take too long to separate communities."""
VALIDATION_SHARE = 0.05
MIN_VALIDATION_SIZE = 50
N_ITER_NO_CHANGE = 5
MIN_IMPROVEMENT = 1e-4
"""The smallest decrease in validation error that counts, as a share of the rating scale."""
THESIS_TOLERANCE = 1e-3
"""The thesis stops on a small change in training error, but gives no tolerance. This value favours
it: descent stops soon after the step size starts to grow, and the loss to oscillate."""


class Factors(NamedTuple):
    """The rows of one stacked array that belong to U, V and Z."""

    users: NDArray[Any]
    items: NDArray[Any]
    trusted: NDArray[Any]


def build_trust_targets(graph: Ratings, non_edges: int, rng: np.random.Generator) -> Ratings:
    """Return c* for each edge, and 0 for `non_edges` sampled pairs per edge.

    Without negative samples, nothing tells the model that most pairs have no trust.
    """
    size = graph.n_users
    indegree = graph.item_sums()[graph.items]
    targets = np.sqrt(indegree / (graph.sizes[graph.users] + indegree))
    trusters = np.repeat(graph.users, non_edges).astype(np.int64)
    sampled = (trusters + rng.integers(1, max(size, 2), len(trusters))) % size
    # The lowest bit marks a sample, so deduplication keeps the edge where a sample equals one.
    keys = np.sort(np.append(2 * graph.keys, 2 * (trusters * size + sampled) + 1))
    keys = keys[np.diff(keys >> 1, prepend=-1) > 0]
    values = np.zeros(len(keys))
    values[keys & 1 == 0] = targets
    rows, columns = np.divmod(keys >> 1, size)
    offsets = compute_offsets(np.bincount(rows, minlength=size))
    return Ratings(offsets, columns.astype(np.int32), values, size)


@dataclass(frozen=True, eq=False)
class SoRecLoss:
    """L as a function of one array of shape (row_count, rank) that stacks U, V and Z."""

    ratings: Ratings
    """Mapped to [0, 1]."""
    targets: Ratings
    graph_weight: float
    ridge: float

    @property
    def row_count(self) -> int:
        return 2 * self.targets.n_users + self.ratings.n_items

    def split_rows(self, stacked: NDArray[Any]) -> Factors:
        """Split `stacked` without copying it."""
        user_count = self.targets.n_users
        return Factors(*np.split(stacked, [user_count, user_count + self.ratings.n_items]))

    def count_terms(self) -> Floats:
        """Return the weighted number of loss terms that involve each row, shape (row_count,)."""
        users = self.graph_weight * self.targets.sizes
        users[: self.ratings.n_users] += self.ratings.sizes
        trusted = self.graph_weight * self.targets.item_sums()
        return np.concatenate([users, self.ratings.item_sums(), trusted])

    def __call__(self, stacked: Floats) -> tuple[float, Floats]:
        """Return the loss and its gradient (Eqs. 4.1 to 4.3), in the dtype of `stacked`."""
        gradient = self.ridge * stacked
        penalty = np.einsum("ij,ij->i", gradient, stacked).sum(dtype=float) / 2
        factors, gradients = self.split_rows(stacked), self.split_rows(gradient)
        truster_gradient = np.zeros_like(factors.users)  # Two threads cannot add to one array.
        # A tuple's length is a compile-time constant, so numba unrolls the loops over factors.
        rank = (0,) * stacked.shape[1]
        terms = [
            (self.ratings, 1.0, factors.items, gradients.users, gradients.items),
            (self.targets, self.graph_weight, factors.trusted, truster_gradient, gradients.trusted),
        ]
        calls: list[tuple[Any, ...]] = [
            (rank, entries.offsets, entries.items, entries.values, factors.users, *arguments)
            for entries, *arguments in terms
        ]
        errors = map_parallel(lambda arguments: _add_gradient(*arguments), calls)
        gradients.users[:] += truster_gradient
        return float(penalty + sum(errors)), gradient


@compile_kernel(nogil=True, fastmath=True, error_model="numpy")
def _add_gradient(
    rank: tuple[int, ...],
    offsets: Indices,
    columns: Indices,
    targets: Floats,
    left: Floats,
    weight: float,
    right: Floats,
    left_gradient: Floats,
    right_gradient: Floats,
) -> float:
    """Return ½ weight Σ (g(left · right) − target)², and add its gradient (Eqs. 4.1 to 4.3).

    `offsets`, `columns` and `targets` are a CSR matrix. `left` has shape (rows, len(rank)) and
    `right` (columns, len(rank)), as do their gradients.
    """
    total = 0.0
    slopes = np.empty(len(right), left.dtype)
    row_sum = np.empty(len(rank), left.dtype)
    for row in range(len(offsets) - 1):
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        # Three short loops let the processor overlap the reads from memory.
        for entry in range(size):
            column = np.uint32(columns[start + entry])
            score = left.dtype.type(0)
            for factor in range(len(rank)):
                score += left[row, factor] * right[column, factor]
            slopes[entry] = score
        for entry in range(size):
            fitted = 1 / (1 + np.exp(-max(slopes[entry], left.dtype.type(-60))))
            error = fitted - targets[start + entry]
            total += error * error
            slopes[entry] = weight * error * fitted * (1 - fitted)
        row_sum[:] = 0
        for entry in range(size):
            column, slope = np.uint32(columns[start + entry]), slopes[entry]
            for factor in range(len(rank)):
                row_sum[factor] += slope * right[column, factor]
                right_gradient[column, factor] += slope * left[row, factor]
        for factor in range(len(rank)):
            left_gradient[row, factor] += row_sum[factor]
    return weight * total / 2


def _iter_descent_steps(
    loss: SoRecLoss, noise: Floats, mean: float
) -> Iterator[tuple[Floats, float]]:
    """Yield factors and loss under preconditioned momentum, rejecting steps that raise the loss."""
    stacked = 0.05 * noise
    # SoRec has no bias terms. The first factor starts at the mean rating and substitutes for them.
    factors = loss.split_rows(stacked)
    factors.users[:, 0] = 1
    factors.items[:, 0] = logit(np.clip(mean, 0.01, 0.99))
    curvature = np.full_like(stacked, LOW_CURVATURE)
    curvature[:, 0] = loss.split_rows(curvature).items[:] = HIGH_CURVATURE
    term_counts = loss.count_terms().astype(stacked.dtype)[:, None]
    preconditioner = 1 / (1 + loss.ridge + curvature * term_counts)
    value, gradient = loss(stacked)
    velocity = np.zeros_like(stacked)
    step_size = 1.0
    while True:
        trial = _apply_momentum(stacked, gradient, preconditioner, np.float32(step_size), velocity)
        trial_value, trial_gradient = loss(trial)
        if trial_value <= value:
            stacked, value, gradient = trial, trial_value, trial_gradient
            step_size = min(1.05 * step_size, 1.0)
        else:
            velocity[:] = 0
            step_size /= 2
        yield stacked, value


@compile_kernel(fastmath=True)
def _apply_momentum(
    stacked: Floats, gradient: Floats, scaling: Floats, step_size: np.float32, velocity: Floats
) -> Floats:
    """Update `velocity` in place, and return `stacked + velocity`."""
    trial = np.empty_like(stacked)
    for row in range(len(stacked)):
        for factor in range(stacked.shape[1]):
            update = step_size * scaling[row, factor] * gradient[row, factor]
            velocity[row, factor] = MOMENTUM * velocity[row, factor] - update
            trial[row, factor] = stacked[row, factor] + velocity[row, factor]
    return trial


def _iter_thesis_steps(loss: SoRecLoss, noise: Floats) -> Iterator[tuple[Floats, float]]:
    """Yield factors and loss under the thesis's gradient descent (Algorithms 2 and 3)."""
    stacked = 0.001 * noise
    _, gradient = loss(stacked)
    for step in count():
        step_size = 0.1 if step <= 100 else min((100 + 1.5 * step) / 1000, 0.5)
        stacked = stacked - step_size * gradient
        if np.abs(stacked).max() > 1e9:
            raise InputError(
                f'trust.optimiser = "thesis" diverged at step {step + 1}. Lower trust.ridge or '
                'trust.graph_weight, or set trust.optimiser = "descent".'
            )
        value, gradient = loss(stacked)
        yield stacked, value


@dataclass(eq=False)
class EarlyStopping:
    """The error after each step, and the factors of the best step, counted from 1."""

    errors: list[float] = field(default_factory=list)
    best_step: int = 0
    best_factors: Factors = field(init=False)

    def update(self, error: float, factors: Factors, min_step: int) -> bool:
        """Record a step, and return whether the error since `min_step` has stopped improving."""
        self.errors.append(error)
        eligible = self.errors[min_step - 1 :]
        if not eligible or error == min(eligible):
            self.best_step = len(self.errors)
            self.best_factors = factors
        earlier, recent = eligible[:-N_ITER_NO_CHANGE], eligible[-N_ITER_NO_CHANGE:]
        return bool(earlier) and min(recent) > min(earlier) - MIN_IMPROVEMENT


@dataclass(frozen=True, eq=False)
class SoRecFit:
    """A fitted model. Ratings and trust each use the factors of their own best step."""

    rating_stopping: EarlyStopping
    trust_stopping: EarlyStopping
    is_trained: Factors
    """Masks of the rows that occur in the loss."""
    scale: Scale
    mean: float
    """The mean training rating, mapped to [0, 1]."""
    losses: list[float]
    converged: bool

    def predict(self, users: Indices, items: Indices) -> Floats:
        """Predict ratings, shape (n,). An untrained user or item gets the mean rating."""
        factors = self.rating_stopping.best_factors
        fitted = _predict_entries(factors.users, factors.items, users, items)
        is_trained = self.is_trained.users[users] & self.is_trained.items[items]
        return self.scale.low + self.scale.width * np.where(is_trained, fitted, self.mean)


def fit_sorec(
    ratings: Ratings, graph: Ratings, scale: Scale, settings: Trust, seed: int
) -> SoRecFit:
    """Minimise SoRec's loss (Section 4.2.4).

    Ratings and graph are validated separately: the ratings alone could stop the descent before
    the trust factors have learned more than popularity.

    Parameters
    ----------
    ratings, scale
        Users × items, and the range that is mapped to [0, 1].
    graph
        Trusters × trusted users. Users without ratings come last.
    settings, seed
        The hyperparameters, and the seed of the negative samples, splits and initial factors.
    """
    is_thesis = settings.optimiser == "thesis"
    ratings = ratings.with_values((ratings.values - scale.low) / (scale.width or 1))
    mean = float(ratings.values.mean()) if len(ratings) else 0.5
    targets = build_trust_targets(graph, settings.non_edges, create_rng(seed, "trust", "strangers"))
    share = 0 if is_thesis else VALIDATION_SHARE
    ratings, validation_ratings = _split_validation(ratings, share, seed, "ratings aside")
    targets, validation_targets = _split_validation(targets, share, seed, "targets aside")
    loss = SoRecLoss(ratings, targets, settings.graph_weight, settings.ridge)
    shape = loss.row_count, settings.factors
    noise = 2 * create_rng(seed, "trust", "start").random(shape, "f4") - 1
    steps = _iter_thesis_steps(loss, noise) if is_thesis else _iter_descent_steps(loss, noise, mean)
    monitored_ratings = ratings if is_thesis else validation_ratings

    losses: list[float] = []
    rating_stopping, trust_stopping = EarlyStopping(), EarlyStopping()
    for step, (stacked, value) in enumerate(steps, start=1):
        losses.append(value)
        factors = loss.split_rows(stacked)
        # An empty validation set follows the other's error. If both are empty, both use the loss.
        errors = _compute_errors(factors, monitored_ratings, validation_targets)
        errors = errors or [value / (losses[0] or 1)]
        min_step = step if is_thesis else settings.min_steps
        ratings_stalled = rating_stopping.update(errors[0], factors, min_step)
        trust_stalled = trust_stopping.update(errors[-1], factors, min_step)
        if is_thesis:
            should_stop = step > 1 and float(np.ptp(rating_stopping.errors[-2:])) < THESIS_TOLERANCE
        else:
            should_stop = ratings_stalled and trust_stalled
        converged = should_stop and step >= settings.min_steps
        if converged or step == settings.max_steps:
            break
    is_trained = loss.split_rows(loss.count_terms() > 0)
    return SoRecFit(rating_stopping, trust_stopping, is_trained, scale, mean, losses, converged)


def _split_validation(
    entries: Ratings, share: float, seed: int, stream: str
) -> tuple[Ratings, Ratings]:
    """Return training and validation entries. Every column keeps a training entry."""
    is_validation = create_rng(seed, "trust", stream).random(len(entries)) < share
    is_validation &= entries.item_sums(~is_validation)[entries.items] > 0
    if is_validation.sum() < MIN_VALIDATION_SIZE:
        is_validation[:] = False
    return entries.select_entries(~is_validation), entries.select_entries(is_validation)


def _compute_errors(factors: Factors, ratings: Ratings, targets: Ratings) -> list[float]:
    """Return the MAE on `ratings` and the RMSE on `targets`, omitting either if it is empty."""
    errors = []
    for entries, columns, power in (ratings, factors.items, 1), (targets, factors.trusted, 2):
        if len(entries):
            fitted = _predict_entries(factors.users, columns, entries.users, entries.items)
            errors.append(float(np.mean(np.abs(fitted - entries.values) ** power) ** (1 / power)))
    return errors


def _predict_entries(left: Floats, right: Floats, rows: Indices, columns: Indices) -> Floats:
    scores = np.einsum("ij,ij->i", left.take(rows, axis=0), right.take(columns, axis=0))
    return expit(scores, dtype=float)
