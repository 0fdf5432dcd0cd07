"""Inspection of a game in progress, which the dashboard and `best_responses` rely on."""

import numpy as np
import pandas as pd
import pytest

import reticent


@pytest.mark.parametrize(
    "overrides",
    [
        {"mode": "coalition", "cooperation.min_gain": 1e-3, "data.players": 10},
        {"users.conceal": 0.5, "run.order": "sequential"},
        {"users.conceal": 0.5, "run.solver": "cvxpy", "data.players": 6},
        {"users.neutral": "crowd", "run.order": "random", "run.max_rounds": 4},
    ],
)
def test_inspection_does_not_change_the_results(small, play, overrides):
    game = reticent.start(small, overrides=overrides)
    while game.running:
        game.step()
        results = game.results()
        game.inspect(results.agents["user"].iloc[0])
    expected = play(overrides)
    for table in "convergence", "declared", "agents":
        pd.testing.assert_frame_equal(results.tables[table], expected.tables[table], atol=1e-9)


@pytest.mark.parametrize("recommender", ["calibrated", "neighbours", "factorization"])
def test_inspection_states_the_quadratic_program_on_the_rating_scale(small, play, recommender):
    ratings = play().private[["user", "item"]].assign(rating=play().private["private"] - 3)
    overrides = {"server.recommender": recommender, "users.tolerance": 1e-4, "run.precision": 1e-8}
    game = reticent.start(small, data=ratings, overrides=overrides)
    game.run_model()
    results = game.results()
    user = results.agents.sort_values("disclosure")["user"].iloc[-1]
    inspection = game.inspect(user)

    saved = results.private.query("user == @user").set_index("item")
    assert inspection.ratings["private"].equals(saved["private"])
    assert list(inspection.ratings["delta"]) == pytest.approx(list(saved["delta"]), abs=1e-4)
    errors = inspection.A @ (inspection.ratings["response"] - inspection.ratings["private"])
    assert list(errors[inspection.constraints.index]) == pytest.approx(
        list(inspection.constraints["error"]), abs=1e-6
    )
    top = results.recommendations.query("user == @user").dropna(subset="item").set_index("item")
    scores = (inspection.A @ inspection.ratings["declared"] + inspection.b).clip(-2, 2)
    assert list(scores[top.index]) == pytest.approx(list(top["score"]), abs=1e-5)
    assert inspection.constraints["binds"].iloc[0]
    assert not inspection.constraints.query("not binds")["multiplier"].any()


@pytest.mark.parametrize("distortion", ["each", "sum"])
def test_lagrange_multipliers_equal_the_sensitivity_to_the_bound(small, distortion):
    def inspect_first_player(limit):
        overrides = {"users.tolerance": limit**2, "users.distortion": distortion}
        game = reticent.start(small, overrides=overrides)
        inspection = game.inspect(game.population.ids[0])
        assert inspection.ratings["declared"].isna().all()
        return inspection, np.square(
            inspection.ratings["response"] - inspection.ratings["neutral"]
        ).sum()

    inspection, before = inspect_first_player(0.05)
    _, after = inspect_first_player(0.05 + 1e-6)
    assert before > 0
    assert inspection.constraints["multiplier"].sum() == pytest.approx(
        (before - after) / 1e-6, rel=1e-3
    )


def test_best_responses_intersect_at_the_nash_equilibrium(two_players):
    for run in two_players.parts.values():
        first, second = (table for _, table in run.responses.groupby("user"))
        assert (first["item"].iloc[0], second["item"].iloc[0]) == ("A", "C")
        assert np.interp(2.37829, first["against"], first["response"]) == pytest.approx(
            3.20716, abs=1e-4
        )
        assert np.interp(3.20716, second["against"], second["response"]) == pytest.approx(
            2.37829, abs=1e-4
        )

    # The only constraint row is c (0.3, 0.6) / 2 if the other declares c, and p − t is (1, 2).
    c = first["against"].to_numpy()
    analytic = 3 + np.maximum(0, 1 - np.sqrt(2) / (0.75 * c))
    assert list(first["response"]) == pytest.approx(list(analytic), abs=1e-6)
