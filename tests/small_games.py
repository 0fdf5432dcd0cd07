"""Seeded small games, and an independent dense reference implementation of the model."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import reticent
from reticent.agents.solvers.base import Solver

RECOMMENDERS = ["calibrated", "paper", "weighted", "neighbours", "factorization"]
SOLVERS = ["cvxpy", "compiled"]
SOLVERS_WITH_SLOW_CVXPY = [pytest.param("cvxpy", marks=pytest.mark.slow), "compiled"]


def generate_ratings(seed, users=7, items=9, density=0.55):
    rng = np.random.default_rng(seed)
    rated = rng.random((users, items)) < density
    rated[np.arange(users), rng.integers(items, size=users)] = True
    user, item = np.nonzero(rated)
    preference = rng.normal(size=(users, 2)) @ rng.normal(size=(2, items))
    rating = np.clip(np.round(3.3 + preference[user, item] + rng.normal(0, 0.5, len(user))), 1, 5)
    return pd.DataFrame({"user": user.astype(str), "item": item.astype(str), "rating": rating})


def build_settings(**changes):
    """Return the settings of a small game. `users__tolerance=1` sets `users.tolerance`."""
    values = {
        "data.test": 0,
        "data.scale": [1, 5],
        "server.history": "training",
        "server.shrinkage": 0,
        "server.neighbours": 3,
        "server.factors": 2,
        "server.ridge": 0.5,
        "users.neutral": "random",
        "users.tolerance": 0.01,
        "run.precision": 1e-8,
        "run.max_rounds": 400,
        "run.solver": "compiled",
    }
    return values | {key.replace("__", "."): value for key, value in changes.items()}


def run_game(ratings, **changes):
    return reticent.run(build_settings(**changes), data=ratings, verbose=False)


def start_game(ratings, **changes):
    return reticent.start(build_settings(**changes), data=ratings)


def pivot_ratings(table, column, users, items):
    """Return a users × items array, with NaN where there is no rating."""
    wide = table.pivot(index="user", columns="item", values=column)
    return wide.reindex(index=users, columns=items).to_numpy(dtype=float, copy=True)


def compute_reference_correlations(history, measure, shrinkage):
    n_items = history.shape[1]
    rho = np.zeros((n_items, n_items))
    for k in range(n_items):
        for other in range(n_items):
            both = ~np.isnan(history[:, k] + history[:, other])
            x, y, n = history[both, k], history[both, other], both.sum()
            if k == other or not n:
                continue
            if measure == "euclidean":
                rho[k, other] = 1 / (1 + np.linalg.norm(x - y)) * n / (n + shrinkage)
            elif np.ptp(x) > 0 and np.ptp(y) > 0:
                rho[k, other] = max(0, np.corrcoef(x, y)[0, 1]) * n / (n + shrinkage)
    return rho


class ReferenceModel:
    """The model with loops and dense arrays, built from a run's tables alone."""

    def __init__(self, results, ratings, weights=None):
        self.settings = results.settings
        self.users = list(results.agents["user"])
        self.items = sorted(set(ratings["item"]), key=int)
        history = results.history
        history = pivot_ratings(history, "rating", history["user"].unique(), self.items)
        self.mean = np.nanmean(history)
        self.rho = compute_reference_correlations(
            history, self.settings["server.similarity"], self.settings["server.shrinkage"]
        )
        self.private = pivot_ratings(results.private, "private", self.users, self.items)
        self.neutral = pivot_ratings(results.private, "neutral", self.users, self.items)
        self.declared = pivot_ratings(results.declared, "declared", self.users, self.items)
        self.limits = np.sqrt(results.agents["tolerance"].to_numpy())
        self.weights = np.ones(len(self.users)) if weights is None else weights

    def predict_scores(self, player, own, declared):
        """Return r for every item, if `player` declares `own` and the others `declared`."""
        rated = ~np.isnan(own)
        others = np.delete(declared, player, axis=0)
        total, count = np.nansum(others, axis=0), np.sum(~np.isnan(others), axis=0)
        similarity_term = own[rated] @ self.rho[rated] / rated.sum()
        match self.settings["server.recommender"]:
            case "calibrated":
                m, w = (total + 5 * self.mean) / (count + 5), self.rho[rated] + 0.01
                return m * (own[rated] @ w + 0.3 * self.mean) / (m[rated] @ w + 0.3 * self.mean)
            case "paper":
                return total / len(others) * similarity_term
            case "weighted":
                weights = np.delete(self.weights, player)
                mass = weights @ ~np.isnan(others)
                return (
                    weights @ np.nan_to_num(others) / np.where(mass > 0, mass, 1) * similarity_term
                )
            case "neighbours":
                size = min(self.settings["server.neighbours"], len(others))
                shared = (~np.isnan(others) & ~np.isnan(declared[player])).sum(axis=1)
                nearest = [j for j in np.argsort(-shared, kind="stable")[:size] if shared[j]]
                return np.nansum(others[nearest], axis=0) / size * similarity_term

    def compute_errors(self, player, declared, truth=None):
        truth = self.private[player] if truth is None else truth
        change = self.predict_scores(player, declared[player], declared)
        change = (change - self.predict_scores(player, truth, declared))[
            np.isnan(self.private[player])
        ]
        return change.sum(keepdims=True) if self.settings["users.distortion"] == "sum" else change

    def compute_violation(self, player, declared):
        return np.abs(self.compute_errors(player, declared)).max(initial=0) - self.limits[player]

    def compute_disclosure(self, player, declared):
        weighted = self.settings["users.utility"] == "rating-weighted"
        squares = (declared[player] - self.neutral[player]) ** 2
        return np.nansum(squares * (self.private[player] if weighted else 1))

    def solve_best_response(self, player, declared):
        """Return the optimal disclosure and declarations, from SLSQP as an independent solver."""
        rated = ~np.isnan(declared[player])
        private, neutral = self.private[player, rated], self.neutral[player, rated]

        def replace_declaration(own):
            changed = declared.copy()
            changed[player, rated] = own
            return changed

        def compute_slack(own):
            errors = self.compute_errors(player, replace_declaration(own))
            return np.r_[self.limits[player] - errors, self.limits[player] + errors, 1]

        best = minimize(
            lambda own: self.compute_disclosure(player, replace_declaration(own)),
            private,
            method="SLSQP",
            bounds=list(
                zip(np.minimum(private, neutral), np.maximum(private, neutral), strict=True)
            ),
            constraints={"type": "ineq", "fun": compute_slack},
            options={"ftol": 1e-12, "maxiter": 500},
        )
        assert compute_slack(best.x).min() > -1e-7
        return best.fun, replace_declaration(best.x)


def assert_solvers_agree(game, rounds, sample=slice(None)):
    """Compare with cvxpy in every round, since later rounds reuse bounds from earlier ones."""
    players = np.arange(len(game.users))[sample]
    for _ in range(rounds):
        broadcast = game.server.broadcast()
        declared, errors = game.solver.respond(np.arange(len(game.users)), broadcast)
        expected = Solver.respond(game.solver, players, broadcast)
        np.testing.assert_allclose(
            declared[game.players.private.positions(players)], expected.declared, atol=1e-5
        )
        np.testing.assert_allclose(errors[players], expected.max_error, atol=1e-6)
        game.step()
    assert game.solver.fallbacks == 0
