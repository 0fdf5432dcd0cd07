"""Coalitions, checked against the reference model and a grid search."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_games import SOLVERS, ReferenceModel, generate_ratings, run_game

import reticent


def find_selfish_equilibrium(reference, members):
    """Return the members' Nash equilibrium against the outsiders' final declarations."""
    declared = reference.declared
    for _ in range(60):
        previous = declared
        for member in members:
            declared = reference.solve_best_response(member, declared)[1]
        if np.nanmax(np.abs(declared - previous)) < 1e-6:
            return declared
    raise AssertionError("The reference model did not converge in 60 rounds.")


@pytest.mark.slow
@given(
    seed=st.integers(0, 10_000),
    recommender=st.sampled_from(["calibrated", "paper", "weighted", "neighbours"]),
    objective=st.sampled_from(["sum", "worst"]),
    distortion=st.sampled_from(["each", "sum"]),
    groups=st.sampled_from([[["0", "1"]], [["0", "2"], ["1", "3"]], [["0", "1", "3"]]]),
    mode=st.sampled_from(["coalition", "coalition", "exchange+coalition"]),
    order=st.sampled_from(["simultaneous", "sequential"]),
)
def test_constraints_and_caps_hold_with_outsiders_responding(
    seed, recommender, objective, distortion, groups, mode, order
):
    ratings = generate_ratings(seed, users=5, items=7, density=0.45)
    results = run_game(
        ratings,
        mode=mode,
        server__recommender=recommender,
        server__similarity="euclidean",
        users__distortion=distortion,
        users__tolerance=0.05,
        cooperation__groups=groups,
        cooperation__objective=objective,
        run__precision=1e-6,
        run__order=order,
    )
    reference = ReferenceModel(results, ratings)
    assert results.converged
    for player, group in enumerate(results.agents["group"]):
        assert reference.compute_violation(player, reference.declared) <= 1e-5
        if pd.isna(group):
            min_disclosure, _ = reference.solve_best_response(player, reference.declared)
            assert reference.compute_disclosure(player, reference.declared) <= min_disclosure + 1e-4
    for group in groups:
        members = [reference.users.index(user) for user in group]
        equilibrium = find_selfish_equilibrium(reference, members)
        for member in members:
            assert (
                reference.compute_disclosure(member, reference.declared)
                <= reference.compute_disclosure(member, equilibrium) + 2e-4
            )


def search_grid(private, rho, tolerance, caps, loss):
    """Minimise `loss` on ever finer grids of δ, for two players who rate A, B and B, C (Eq. 7)."""
    true_minus_neutral = private - 3.0
    centre, width = np.full(4, 0.5), 0.5
    best = np.inf
    offsets = np.array(list(product(np.linspace(-1, 1, 19), repeat=4)))
    for _ in range(22):
        delta = np.clip(centre + width * offsets, 0, 1)
        x = delta * true_minus_neutral
        q = 3 + x
        deviation = true_minus_neutral - x
        first_error = q[:, 3] * (rho["AC"] * deviation[:, 0] + rho["BC"] * deviation[:, 1]) / 2
        second_error = q[:, 0] * (rho["AB"] * deviation[:, 2] + rho["AC"] * deviation[:, 3]) / 2
        disclosures = (x**2).reshape(-1, 2, 2).sum(axis=2)
        is_feasible = (np.maximum(first_error**2, second_error**2) <= tolerance) & (
            disclosures <= caps
        ).all(axis=1)
        losses = np.where(is_feasible, loss(disclosures), np.inf)
        if losses.min() < best:
            best, centre = losses.min(), delta[losses.argmin()]
        width *= 0.7
    return best


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "shape", "loss"),
    [
        ("sum", "linear", lambda d: d.sum(axis=-1)),
        ("worst", "linear", lambda d: d.max(axis=-1)),
        ("sum", "concave", lambda d: (d**2).sum(axis=-1)),
        ("sum", "convex", lambda d: np.sqrt(d).sum(axis=-1)),
    ],
)
@pytest.mark.parametrize(
    ("private", "tolerance"), [((4, 5, 1, 1), 2), ((5, 5, 5, 5), 2), ((5, 4, 1, 2), 0.5)]
)
def test_the_objective_matches_a_grid_search(objective, shape, loss, private, tolerance):
    rho = {"AB": 0.4, "AC": 0.3, "BC": 0.6}
    overrides = {
        "data.source": [
            [*pair, rating] for pair, rating in zip(["1A", "1B", "2B", "2C"], private, strict=True)
        ],
        "users.tolerance": tolerance,
        "users.shape": shape,
        "cooperation.objective": objective,
        "run.solver": "compiled",
    }
    runs = reticent.compare("two-players", overrides=overrides, verbose=False).parts
    caps, joint = (
        runs[name].agents["disclosure"].to_numpy() for name in ("selfish", "two-players")
    )
    best = search_grid(np.array(private), rho, tolerance, caps, loss)
    assert loss(joint) <= best + 1e-5
    assert loss(joint) == pytest.approx(best, rel=5e-3)
    assert loss(joint) < 0.995 * loss(caps)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_pair_in_a_large_game_keeps_its_selfish_declarations_and_reports_why(solver):
    ratings = generate_ratings(0, users=60, items=25)
    options = {"cooperation__groups": [["0", "1"]], "run__solver": solver, "run__precision": 1e-3}
    results = run_game(ratings, mode="coalition", **options)
    assert results.declared.equals(run_game(ratings, **options).declared)
    assert list(results.coalitions["outcome"]) == ["weak"]
    assert any("no measurable gain" in line and "too little" in line for line in results.findings)


@pytest.mark.slow
@given(seed=st.integers(0, 10_000))
def test_the_dual_bound_is_at_least_the_achieved_gain(seed):
    ratings = generate_ratings(seed, users=12, items=8)
    options = {"mode": "coalition", "cooperation__groups": [["0", "1"]], "run__precision": 1e-6}
    bound = run_game(ratings, cooperation__min_gain=0.999, **options).coalitions["gain"][0]
    gain = run_game(ratings, cooperation__min_gain=1e-7, **options).coalitions["gain"][0]
    assert gain <= 1.05 * bound + 1e-6
