"""Convergence claims, the headline, group eligibility and Mesa's clock."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import mesa
import numpy as np
import pandas as pd
import pytest
from small_games import SOLVERS, SOLVERS_WITH_SLOW_CVXPY, generate_ratings, run_game, start_game

import reticent

RATINGS = generate_ratings(0, users=20, items=15)
MIXED_TYPES = {
    "honest": {"share": 0.2, "strategy": "truthful"},
    "noisy": {"share": 0.2, "strategy": "noise"},
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_zero_top_score_gives_tolerance_relative_to_scale_width(solver):
    ratings = RATINGS.assign(rating=(RATINGS["rating"] > 3) * (RATINGS["user"] != "0") * 1.0)
    game = start_game(ratings, server__recommender="ease", data__scale=[0, 1], run__solver=solver)
    game.run_model()
    results = game.results()
    assert results.converged and results.summary["certificate"]["violation"] < 1e-6
    assert game.inspect("0").constraints["limit"].max() == pytest.approx(0.01**0.5)


def test_violated_tolerance_is_not_converged(monkeypatch):
    game = start_game(RATINGS)
    game.run_model()
    monkeypatch.setattr(
        game.solver, "compute_max_errors", lambda players, *_: np.ones(len(players))
    )
    results = game.results()
    assert not results.converged and "exceeds its tolerance by 0.9" in results.findings[1]


@pytest.mark.parametrize("solver", SOLVERS_WITH_SLOW_CVXPY)
def test_changed_tolerance_resumes_play(solver):
    game = start_game(RATINGS, users__tolerance=0.5, run__solver=solver)
    game.run_model()
    game.results()
    for user in game.users:
        user.tolerance = 0.01
    assert game.running and not game.converged and not game.results().converged
    game.run_model()
    expected = run_game(RATINGS, users__tolerance=0.01)
    np.testing.assert_allclose(
        game.results().declared["declared"], expected.declared["declared"], atol=1e-5
    )
    assert game.results().converged


@pytest.mark.parametrize(
    ("user_count", "player_count", "is_qualified"),
    [(20, 20, True), (1000, 50, True), (200, 200, False)],
)
def test_headline_qualifies_accuracy_from_few_ratings(user_count, player_count, is_qualified):
    ratings = generate_ratings(0, users=user_count, items=20)
    results = run_game(ratings, data__test=0.2, data__players=player_count, run__precision=1e-3)
    (headline,) = results.answer
    assert (f"measured on only {results.summary['scored']} " in headline) == is_qualified


def test_headline_states_one_scored_rating_of_twenty():
    held_out = pd.DataFrame({"user": ["0", *map(str, range(100, 119))], "item": "new", "rating": 3})
    results = run_game(RATINGS, data__test=held_out)
    assert results.answer[0].endswith("measured on only 1 of 20 held-out ratings.")


def test_masking_is_rejected_if_recommender_needs_individual_declarations():
    assert start_game(RATINGS, server__recommender="neighbours").protocol == "open"
    with pytest.raises(reticent.InputError, match=r"server\.protocol.*individual declarations"):
        start_game(RATINGS, server__recommender="neighbours", server__protocol="masked")


def test_pact_size_defaults_to_all():
    assert run_game(RATINGS, mode="pact").agents["group"].value_counts().tolist() == [10]
    scenario = reticent.load_scenario({"mode": "pact"}, {"mode": "exchange"})
    assert scenario.cooperation.size == 2


@pytest.mark.parametrize("mode", ["pact", "exchange+pact"])
@pytest.mark.parametrize("keys", [{"cooperation__size": 2}, {"cooperation__groups": [["1", "2"]]}])
def test_pact_of_two_is_refused(mode, keys):
    with pytest.raises(reticent.InputError, match="2 members has no effect"):
        run_game(RATINGS, mode=mode, **keys)


@pytest.mark.parametrize("mode", ["pact", "coalition"])
@pytest.mark.parametrize("rule", ["random", "friends"])
def test_only_responsive_players_join(mode, rule):
    keys = {"cooperation__share": 1.0, "cooperation__size": 3, "cooperation__groups": rule}
    game = start_game(RATINGS, mode=mode, users__types=MIXED_TYPES, **keys)
    members = [user for user in game.users if user.group is not None]
    assert len(members) >= 9 and all(user.strategy.responds for user in members)


def test_listed_truthful_member_is_refused():
    types = {"honest": {"ids": ["2"], "strategy": "truthful"}}
    with pytest.raises(reticent.InputError, match="lists user '2'"):
        start_game(RATINGS, mode="pact", users__types=types, cooperation__groups=[["1", "2", "3"]])


def test_mesa_clock_and_events():
    game = start_game(RATINGS)
    fired_at = []

    def record_round():
        fired_at.append((game.time, game.round))

    game.schedule_event(record_round, at=1.5)
    game.run_for(0)
    assert game.round == 0
    for _ in range(2):
        game.run_until(4)
    assert fired_at == [(1.5, 1)] and game.round == game.steps == game.time == 4


def test_generator_seeds_the_game():
    first, same, other = (
        reticent.PrivacyGame(rng=np.random.default_rng(seed)).users[0].neutral for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_batch_run_passes_its_seeds():
    grid = {"data.players": 10, "run.solver": "compiled"}
    rows = mesa.batch_run(reticent.PrivacyGame, grid, rng=[1, 2, 1], display_progress=False)
    privacy = pd.DataFrame(rows)["privacy"]
    assert privacy[0] == privacy[2] != privacy[1]


@pytest.mark.slow
def test_threads_leave_no_warning_filter():
    def play_with_cvxpy(seed):
        return run_game(generate_ratings(seed), run__solver="cvxpy")

    play_with_cvxpy(0)  # Imports may add filters.
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        assert all(results.converged for results in executor.map(play_with_cvxpy, range(8)))
    assert warnings.filters == filters
