"""Degenerate games give finite, correct results, and invalid ones a clear error.

Any warning fails a test.
"""

import numpy as np
import pandas as pd
import pytest
from small_games import (
    RECOMMENDERS,
    SOLVERS_WITH_SLOW_CVXPY,
    ReferenceModel,
    generate_ratings,
    run_game,
)

import reticent
from reticent.core import memory

pytestmark = pytest.mark.parametrize("solver", SOLVERS_WITH_SLOW_CVXPY)
MEASURES = ["privacy", "own_privacy", "ceiling", "disclosure", "distortion", "own_distortion"]


def assert_finite(results):
    assert results.converged
    assert np.isfinite(results.agents[MEASURES].to_numpy()).all()
    assert np.isfinite(results.private["delta"]).all()
    assert results.summary["certificate"]["violation"] <= 1e-6


@pytest.mark.parametrize("distortion", ["each", "sum"])
@pytest.mark.parametrize("recommender", ["calibrated", "weighted"])
def test_zero_tolerance_allows_moves_in_null_space(solver, recommender, distortion):
    ratings = generate_ratings(2, users=6, items=10, density=0.7)
    options = {"server__recommender": recommender, "users__distortion": distortion}
    results = run_game(ratings, users__tolerance=0, run__solver=solver, mode="coalition", **options)
    reference = ReferenceModel(results, ratings)
    assert_finite(results)
    assert results.summary["privacy"] > 0.1
    for player in range(6):
        assert reference.compute_violation(player, reference.declared) <= 1e-6
        reference.limits[player] = 1e-7
        optimum, _ = reference.solve_best_response(player, reference.declared)
        assert reference.compute_disclosure(player, reference.declared) == pytest.approx(
            optimum, abs=2e-3
        )


def test_zero_tolerance_with_full_rank_constraints_is_truthful(solver):
    ratings = generate_ratings(0, users=25, items=30, density=0.2)
    results = run_game(
        ratings, users__tolerance=0, run__solver=solver, server__similarity="euclidean"
    )
    assert results.summary["privacy"] < 1e-12


def test_huge_tolerance_gives_neutral_profiles(solver):
    results = run_game(
        generate_ratings(0), users__tolerance=1e12, run__solver=solver, mode="coalition"
    )
    assert_finite(results)
    assert list(results.declared["declared"]) == list(results.private["neutral"])
    assert results.summary["constrained"] == 0
    assert results.summary["privacy"] == results.summary["ceiling"]


@pytest.mark.parametrize("distortion", ["each", "sum"])
@pytest.mark.parametrize("recommender", RECOMMENDERS)
def test_extreme_profile_sizes_give_finite_results(solver, recommender, distortion):
    extra = [("90", "0", 5), *(("91", str(item), 1 + item % 5) for item in range(10))]
    ratings = pd.concat(
        [generate_ratings(1), pd.DataFrame(extra, columns=["user", "item", "rating"])]
    )
    options = {"server__recommender": recommender, "users__distortion": distortion}
    results = run_game(ratings, run__solver=solver, **options)
    assert_finite(results)
    with_every_item = results.agents.set_index("user").loc["91"]
    assert with_every_item["disclosure"] == with_every_item["distortion"] == 0
    assert "91" not in set(results.recommendations["user"])


@pytest.mark.parametrize("recommender", RECOMMENDERS)
@pytest.mark.parametrize("constant", [0.0, 3.0, -2.0])
def test_constant_ratings_give_zero_disclosure(solver, recommender, constant):
    ratings = generate_ratings(1, users=10).assign(rating=constant)
    options = {"data__scale": [constant, 9], "data__test": 0.2, "users__neutral": "plausible"}
    results = run_game(
        ratings,
        server__recommender=recommender,
        run__solver=solver,
        mode="exchange+coalition",
        **options,
    )
    assert_finite(results)
    assert set(results.declared["declared"]) == {constant}
    assert results.summary["disclosure"] == 0
    assert results.summary["mae"] == pytest.approx(0, abs=1e-4)


def test_all_zero_history_gives_finite_results(solver):
    ratings = generate_ratings(1, users=60).assign(rating=0.0)
    ratings.loc[ratings["user"].isin(["1", "2"]), "rating"] = 4.0
    options = {"data__scale": [0, 10], "server__history": "panel", "data__playing": ["1", "2"]}
    assert_finite(
        run_game(ratings, run__solver=solver, users__utility="rating-weighted", **options)
    )


def test_negative_scale_is_converted_in_every_table(solver):
    ratings = generate_ratings(3, users=10)
    options = {"run__solver": solver, "data__test": 0.2, "users__utility": "rating-weighted"}
    low, high = (
        run_game(
            ratings.eval(f"rating = rating - {offset}"),
            data__scale=[1 - offset, 5 - offset],
            users__neutral=4 - offset,
            **options,
        )
        for offset in (11, 1)
    )
    assert low.summary["mae"] == pytest.approx(high.summary["mae"])
    for table, column in [
        ("declared", "declared"),
        ("transcript", "declared"),
        ("private", "neutral"),
        ("history", "rating"),
        ("recommendations", "score"),
        ("items", "declared_mean"),
        ("items", "true_mean"),
        ("item_rounds", "declared_mean"),
        ("declared_by_round", "declared"),
        ("private", "private"),
        ("predictions", "rating"),
        ("predictions", "predicted"),
    ]:
        np.testing.assert_allclose(
            low.tables[table][column] + 10, high.tables[table][column], atol=1e-9
        )
    np.testing.assert_allclose(low.totals.eval("total + 10 * count"), high.totals["total"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__players": 1}, "at least two players"),
        ({"data__players": 99}, "only 7 users can play"),
        (
            {"mode": "coalition", "cooperation__groups": [["1", "zed"]]},
            "'zed', who has no ratings",
        ),
        (
            {"mode": "exchange", "cooperation__groups": [["1", "2"], ["2", "3"]]},
            "'2' more than once",
        ),
        ({"server__history": "panel"}, "too few to learn.*training"),
        ({"server__similarity": "jaccard"}, "data.genres"),
        ({"users__neutral": 9}, "outside the scale"),
        ({"mode": "exchange", "cooperation__graph": "trust"}, "data.trust"),
        ({"mode": "exchange", "cooperation__groups": lambda *_: [[0, 1], [1, 2]]}, "two groups"),
        ({"users__neutral": lambda *_: [1.0]}, "one for each rating"),
    ],
)
def test_invalid_settings_are_rejected(solver, changes, message):
    with pytest.raises(reticent.InputError, match=message):
        run_game(generate_ratings(0), run__solver=solver, **changes)


def test_single_user_is_rejected(solver):
    with pytest.raises(reticent.InputError, match="at least two players"):
        run_game(generate_ratings(0, users=1), run__solver=solver)


def test_memory_error_states_estimate_and_remedy(solver, monkeypatch):
    monkeypatch.setattr(memory, "get_free_memory", lambda: 1e8)
    sizes = {"data.synthetic.items": 6000, "data.synthetic.users": 2000, "run.solver": solver}
    with pytest.raises(reticent.InputError, match=r"correlations.* GB.*data\.min_item_ratings"):
        reticent.run({"server.similarity": "jaccard"} | sizes, verbose=False)
    with pytest.raises(reticent.InputError, match=r"A game on .* GB.*cooperation\.size"):
        reticent.run({"mode": "exchange", "cooperation.size": 400} | sizes, verbose=False)
