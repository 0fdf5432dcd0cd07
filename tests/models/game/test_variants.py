"""User types, concealment, the `crowd` neutral profile, starts, seasons and damping."""

import numpy as np
import pandas as pd
import pytest
from small_games import (
    SOLVERS,
    SOLVERS_WITH_SLOW_CVXPY,
    ReferenceModel,
    generate_ratings,
    pivot_ratings,
    run_game,
)

import reticent
from reticent.agents.solvers.base import StepSizeController


@pytest.mark.parametrize("solver", SOLVERS)
def test_types_inherit_settings_and_form_cohorts(solver):
    ratings = generate_ratings(0, users=20, items=12)
    types = {
        "open": {"share": 0.25, "strategy": "truthful"},
        "silent": {"ids": ["3", "4"], "strategy": "neutral", "neutral": 2},
        "varied": {"share": 0.3, "tolerance": {"log-uniform": [0.001, 0.1]}, "shape": "convex"},
    }
    results = run_game(
        ratings, users__types=types, run__solver=solver, mode="coalition", run__precision=1e-6
    )
    agents = dict(list(results.agents.groupby("type")))
    assert {kind: len(rows) for kind, rows in agents.items()} == {
        "open": 5,
        "silent": 2,
        "varied": 6,
        "others": 7,
    }
    assert (agents["open"]["privacy"] == 0).all()
    assert set(results.declared.query("user in ['3', '4']")["declared"]) == {2}
    assert agents["varied"]["tolerance"].between(0.001, 0.1).all()
    assert agents["varied"]["tolerance"].is_unique
    assert (agents["others"]["tolerance"] == 0.01).all()
    reference = ReferenceModel(results, ratings)
    for player in [*agents["varied"].index, *agents["others"].index]:
        assert reference.compute_violation(player, reference.declared) <= 1e-5
    privacy = results.measures.query("arm == 'run' and name == 'privacy'").set_index("cohort")
    assert privacy.loc["varied", "value"] == pytest.approx(agents["varied"]["privacy"].mean())


def test_utility_shape_does_not_change_selfish_play():
    ratings = generate_ratings(0)
    assert run_game(ratings, users__shape="concave").declared.equals(run_game(ratings).declared)


@pytest.mark.parametrize("solver", SOLVERS_WITH_SLOW_CVXPY)
@pytest.mark.parametrize("order", ["simultaneous", "random"])
@pytest.mark.parametrize("distortion", ["each", "sum"])
def test_concealment_is_measured_against_the_full_true_profile(solver, order, distortion):
    ratings = generate_ratings(4, users=10, items=25, density=0.6)
    options = {"run__solver": solver, "run__order": order, "users__distortion": distortion}
    results = run_game(ratings, users__conceal=0.6, users__tolerance=0.03, **options)
    reference = ReferenceModel(results, ratings)
    agents = results.agents
    assert results.converged
    assert len(results.declared) == len(ratings) - agents["withheld"].sum()
    requested = np.floor(0.6 * agents["own_ratings"] + 1e-9)
    assert (agents["withheld"] <= requested).all()
    assert 0 < agents["withheld"].sum() < requested.sum()
    for player in range(10):
        assert reference.compute_violation(player, reference.declared) <= 1e-6
    final = set(zip(results.declared["user"], results.declared["item"], strict=True))
    assert set(zip(results.transcript["user"], results.transcript["item"], strict=True)) == final


@pytest.mark.parametrize("solver", SOLVERS)
def test_crowd_profile_converges_to_other_players_means(solver):
    ratings = generate_ratings(2)
    results = run_game(ratings, users__neutral="crowd", run__solver=solver, run__precision=1e-7)
    reference = ReferenceModel(results, ratings)
    total, count = (
        np.nansum(reference.declared, axis=0),
        (~np.isnan(reference.declared)).sum(axis=0),
    )
    assert results.converged
    np.testing.assert_allclose(
        reference.neutral, (total - reference.declared + 5 * reference.mean) / (count + 4)
    )


def test_every_order_and_start_reaches_unique_equilibrium():
    ratings = generate_ratings(5, users=40, items=20)
    first = run_game(ratings, run__starts=6)
    assert list(first.starts["start"][:5]) == [
        "item-mean",
        "lowest",
        "highest",
        "midpoint",
        "random",
    ]
    assert first.starts["same"].all()
    for changes in (
        {"run__order": "sequential"},
        {"run__order": "random"},
        {"run__start": "lowest"},
    ):
        other = run_game(ratings, **changes)
        assert not np.allclose(
            other.transcript["declared"][:300], first.transcript["declared"][:300]
        )
        np.testing.assert_allclose(
            other.declared["declared"], first.declared["declared"], atol=1e-6
        )


def run_symmetric_pair(rating, neutral, tolerance, **changes):
    """Play two players with one item each. An error is (q − p) times the other's declaration."""
    rows = {
        "data.source": [["1", "A", rating], ["2", "B", rating]],
        "server.similarity": [["A", "B", 1]],
    }
    overrides = rows | {"mode": "selfish", "users.neutral": neutral, "users.tolerance": tolerance}
    return reticent.run("two-players", overrides=overrides | changes, verbose=False)


def test_several_equilibria_are_reported():
    # q (5 − q) = 4.5 has the roots 1.18 and 3.82, and both players at 1 is a third equilibrium.
    results = run_symmetric_pair(5, 1, 4.5**2, **{"run.starts": 3})
    assert results.starts["converged"].all()
    assert list(results.starts["same"]) == [True, False, True]
    assert any("2 reach this equilibrium" in line for line in results.findings)


def test_damping_converges_on_two_cycle():
    # The response 0 + 6 / q sends q to 6 / q and back. Its fixed point is √6.
    results = run_symmetric_pair(0, 5, 36, **{"data.scale": [0, 5], "run.start": "highest"})
    assert results.converged
    assert results.convergence["damping"].between(0.01, 0.99).any()
    np.testing.assert_allclose(results.declared["declared"], 6**0.5, atol=1e-6)


@pytest.mark.parametrize(
    ("matrix", "damped"),
    [([[0.95, 0], [0, 0.5]], False), ([[0, 1.5], [-1.5, 0]], True), ([[-6, 0], [0, 0.3]], True)],
)
def test_step_size_shrinks_only_for_oscillation(matrix, damped):
    controller = StepSizeController()
    point = np.ones(2)
    step_sizes = []
    for _ in range(200):
        move = np.array(matrix) @ point - point
        step_sizes.append(controller.update_step_size(move))
        point = point + step_sizes[-1] * move
    assert np.abs(point).max() < 1e-4
    assert (min(step_sizes) < 1) == damped


@pytest.mark.parametrize("recommender", ["calibrated", "factorization"])
def test_seasons_retrain_on_the_declarations(recommender):
    ratings = generate_ratings(6, users=40, items=15)
    options = {"server__recommender": recommender, "server__history": "panel", "data__test": 0.2}
    first, second = run_game(ratings, **options), run_game(ratings, run__seasons=2, **options)
    assert list(second.seasons["privacy"]) == [first.summary["privacy"], second.summary["privacy"]]
    assert second.summary["privacy"] != first.summary["privacy"]
    assert second.private["neutral"].equals(first.private["neutral"])
    expected = pd.concat([first.history, first.declared.rename(columns={"declared": "rating"})])
    layout = ratings["user"].unique(), ratings["item"].unique()
    np.testing.assert_array_equal(
        pivot_ratings(second.history, "rating", *layout), pivot_ratings(expected, "rating", *layout)
    )


def test_player_count_and_rating_cap_are_applied():
    ratings = generate_ratings(0, users=60, items=15)
    results = run_game(
        ratings, server__history="panel", data__players=10, data__max_ratings=3, data__playing=["7"]
    )
    assert len(results.agents) == 10
    assert "7" in set(results.agents["user"])
    assert results.agents["own_ratings"].max() == 3
    assert results.history["user"].nunique() == 12
    assert not set(results.history["user"]) & set(results.agents["user"])


@pytest.mark.parametrize("solver", SOLVERS)
def test_unconverged_game_is_measured_on_declared_items(solver):
    ratings = generate_ratings(4, users=10, items=25, density=0.6)
    options = {"users__conceal": 0.6, "users__tolerance": 0.03, "run__start": "lowest"}
    results = run_game(ratings, run__max_rounds=1, run__solver=solver, **options)
    reference = ReferenceModel(results, ratings)
    assert results.summary["certificate"]["gap"] == 4  # A player has yet to reveal an item.
    expected = [
        np.square(reference.compute_errors(player, reference.declared)).max()
        for player in range(10)
    ]
    np.testing.assert_allclose(results.agents["distortion"], expected, atol=1e-6)
