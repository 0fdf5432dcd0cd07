"""Properties of selfish play on small random games, checked against the reference model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_games import SOLVERS, ReferenceModel, generate_ratings, run_game, start_game

seeds = st.integers(0, 10_000)
games = st.fixed_dictionaries(
    {
        "server__recommender": st.sampled_from(["calibrated", "paper", "weighted", "neighbours"]),
        "server__similarity": st.sampled_from(["pearson", "euclidean"]),
        "server__shrinkage": st.sampled_from([0, 3]),
        "users__distortion": st.sampled_from(["each", "sum"]),
        "users__utility": st.sampled_from(["linear", "rating-weighted"]),
        "users__neutral": st.sampled_from(["plausible", "random", "item-mean", "midpoint"]),
        "users__tolerance": st.sampled_from([1e-4, 0.01, 0.2]),
        "mode": st.sampled_from(["selfish", "exchange", "pooled"]),
        "run__order": st.sampled_from(["simultaneous", "sequential", "random"]),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
@given(seed=seeds, game=games)
def test_result_is_nash_equilibrium(solver, seed, game):
    ratings = generate_ratings(seed, users=5, items=8)
    results = run_game(ratings, seed=seed, run__solver=solver, **game)
    reference = ReferenceModel(results, ratings)
    assert results.converged
    assert "reach an equilibrium" in results.findings[0]
    assert results.summary["solver"] == solver
    assert results.private["delta"].between(-1e-9, 1 + 1e-9).all()
    for player, reported in enumerate(results.agents["distortion"]):
        assert reference.compute_violation(player, reference.declared) <= 1e-6
        max_error = np.abs(reference.compute_errors(player, reference.declared)).max(initial=0)
        assert np.sqrt(reported) == pytest.approx(max_error, abs=1e-6)
        optimum, _ = reference.solve_best_response(player, reference.declared)
        assert reference.compute_disclosure(player, reference.declared) <= optimum + 1e-4


@pytest.mark.slow
@given(seed=seeds, game=games)
def test_disclosure_is_monotone_in_tolerance(seed, game):
    ratings = generate_ratings(seed)
    disclosures = []
    for tolerance in (0, 1e-4, 0.01, 0.1, 1, 100):
        model = start_game(ratings, **game | {"users__tolerance": tolerance})
        disclosures.append(model.players.compute_disclosure(model.compute_responses().declared))
    assert (np.diff(disclosures, axis=0) <= 1e-7).all()


@pytest.mark.parametrize("mode", ["selfish", "exchange", "coalition", "pooled"])
def test_result_is_deterministic_and_independent_of_row_order(mode):
    ratings = generate_ratings(3, users=40, items=15)
    options = {"mode": mode, "data__test": 0.2, "server__history": "panel", "run__precision": 1e-4}
    first = run_game(ratings, **options)
    for rows in (ratings, ratings.sample(frac=1, random_state=1)):
        rerun = run_game(rows, **options)
        for name, table in first.tables.items():
            pd.testing.assert_frame_equal(table, rerun.tables[name], check_exact=True)
    assert not first.declared.equals(run_game(ratings, seed=1, **options).declared)


def test_mode_and_tolerance_change_neither_players_nor_neutral_profiles():
    ratings = generate_ratings(4, users=40, items=15)
    options = {"data__test": 0.2, "server__history": "panel", "users__neutral": "plausible"}
    selfish = run_game(ratings, **options).private
    exchange = run_game(ratings, mode="exchange", users__tolerance=0.5, **options).private
    columns = ["user", "item", "private", "neutral"]
    own_rows = exchange[~exchange["borrowed"]].reset_index(drop=True)
    pd.testing.assert_frame_equal(selfish[columns], own_rows[columns])


def test_interior_solution_matches_closed_form_of_section_4_1():
    ratings = generate_ratings(8, users=6, items=10).assign(rating=5.0)
    options = {"server__similarity": "euclidean", "users__neutral": 1, "users__distortion": "sum"}
    results = run_game(ratings, server__recommender="paper", users__tolerance=100, **options)
    reference = ReferenceModel(results, ratings)
    checked_count = 0
    for player, private in enumerate(reference.private):
        rated = ~np.isnan(private)
        totals = np.nansum(np.delete(reference.declared, player, axis=0), axis=0)
        beta = (
            reference.rho[rated][:, ~rated]
            @ totals[~rated]
            / rated.sum()
            / (len(reference.users) - 1)
        )
        x = beta * (beta @ (private[rated] - 1) - 10) / (beta @ beta)
        if ((x > 0) & (x < 4)).all():
            checked_count += 1
            np.testing.assert_allclose(reference.declared[player, rated], 1 + x, atol=1e-5)
    assert checked_count


@pytest.mark.parametrize("solver", SOLVERS)
def test_unconverged_certificate_matches_reference(solver):
    ratings = generate_ratings(1)
    results = run_game(
        ratings, run__max_rounds=1, run__solver=solver, server__recommender="weighted"
    )
    reference = ReferenceModel(results, ratings)
    certificate = results.summary["certificate"]
    players = range(len(reference.users))
    best = [reference.solve_best_response(player, reference.declared) for player in players]
    gains = [
        reference.compute_disclosure(player, reference.declared) - best[player][0]
        for player in players
    ]
    assert results.summary["status"] == "not-converged"
    assert certificate["gap"] == pytest.approx(
        max(np.nanmax(np.abs(declared - reference.declared)) for _, declared in best), abs=1e-4
    )
    assert certificate["gain"] == pytest.approx(max(gains), abs=1e-4)
    assert certificate["violation"] == pytest.approx(
        max(reference.compute_violation(player, reference.declared) for player in players), abs=1e-6
    )
    assert min(certificate.values()) > 1e-3
