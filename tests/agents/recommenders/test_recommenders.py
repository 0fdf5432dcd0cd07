"""The contract of every recommender, and the item correlations."""

import numpy as np
import pandas as pd
import pytest
from small_games import (
    RECOMMENDERS,
    SOLVERS,
    ReferenceModel,
    generate_ratings,
    pivot_ratings,
    run_game,
    start_game,
)

import reticent


def build_mean_offset_map(items, others, knowledge):
    """A custom recommender: the item's mean, plus the player's mean offset from such means."""
    means = (others.total + knowledge.mean) / (others.count + 1)
    return np.full((len(means), len(items)), 1 / len(items)), means - means[items].mean()


@pytest.mark.parametrize("recommender", [*RECOMMENDERS, build_mean_offset_map])
def test_play_converges_and_server_matches_affine_map(recommender):
    ratings = generate_ratings(5, users=12, items=20, density=0.4)
    options = {"server__recommender": recommender, "data__test": 0.2, "users__tolerance": 0.003}
    games = [
        start_game(ratings, run__solver=solver, mode="exchange", **options)
        for solver in (["auto"] if callable(recommender) else SOLVERS)
    ]
    for game in games:
        game.run_model()
        certificate = game.results().summary["certificate"]
        assert game.converged
        assert certificate["gap"] <= 1e-8
        assert max(certificate["gain"], certificate["violation"]) <= 1e-6
        np.testing.assert_allclose(game.players.declared, games[0].players.declared, atol=1e-6)
    assert game.results().summary["constrained"] > 0.5

    all_items = np.arange(20)
    query = game.population.held_out
    predicted = game.server.predict(query, compiled=True)
    _, top_scores = game.server.recommend_items(3, compiled=True)
    for user in game.users:
        affine = user.build_problem(game.server.broadcast()).declared_map
        scores = affine.get_rows(all_items) @ user.declared + affine.predict(0 * user.declared)
        span = query.get_slice(user.index)
        np.testing.assert_allclose(predicted[span], scores[query.items[span]], atol=1e-9)
        best = np.sort(np.delete(scores, user.items))[::-1][:3]
        np.testing.assert_allclose(top_scores[user.index, : len(best)], best, atol=1e-9)


@pytest.mark.parametrize("recommender", [*RECOMMENDERS, build_mean_offset_map])
def test_jacobian_matches_finite_differences(recommender):
    game = start_game(generate_ratings(6), server__recommender=recommender, run__solver="cvxpy")
    game.step()
    user = game.users[0]
    all_items = np.arange(9)
    others = game.server.recommender.exclude_player(
        game.server.broadcast(), 0, user.items, user.declared
    )
    affine = game.server.recommender.build_affine_map(user.items, others)
    jacobian = affine.compute_total_jacobian(user.declared, all_items, all_items)
    for item in all_items:
        perturbed = type(others)(others.total + 1e-6 * (all_items == item), others.count)
        after = game.server.recommender.build_affine_map(user.items, perturbed).predict(
            user.declared
        )
        expected = (after - affine.predict(user.declared)) / 1e-6
        np.testing.assert_allclose(jacobian[:, item], expected, atol=1e-5)


def test_coalition_works_with_custom_recommender():
    def build_paper_map(items, others, knowledge):
        rho = knowledge.correlations.block(np.arange(3), items)
        return others.total[:, None] * rho / len(items), np.zeros(3)

    results = reticent.run(
        "two-players", overrides={"server.recommender": build_paper_map}, verbose=False
    )
    assert list(results.agents["disclosure"]) == pytest.approx([0.14224, 0.91929], abs=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("recommender", ["calibrated", "paper", "weighted", "neighbours"])
def test_accuracy_and_own_distortion_match_reference_model(solver, recommender):
    ratings = generate_ratings(7, users=10, items=14, density=0.6)
    held_out = ratings[ratings.groupby("user").cumcount() % 4 == 3]
    weights = np.linspace(0.5, 3, 10)
    results = run_game(
        ratings,
        mode="exchange",
        data__test=held_out,
        server__recommender=recommender,
        server__weights=[[str(user), weight] for user, weight in enumerate(weights.tolist())],
        run__solver=solver,
    )
    reference = ReferenceModel(results, ratings, weights)
    actual = pivot_ratings(held_out, "rating", reference.users, reference.items)
    truth = pivot_ratings(
        results.private.query("not borrowed"), "private", reference.users, reference.items
    )
    assert results.summary["held_out_borrowed"] > 0
    for summary, declared in (
        (results.summary, reference.declared),
        (results.summary["truthful"], truth),
    ):
        predicted = np.clip(
            [reference.predict_scores(u, declared[u], declared) for u in range(10)], 1, 5
        )
        assert summary["mae"] == pytest.approx(np.nanmean(np.abs(predicted - actual)), abs=1e-6)
        assert summary["rmse"] ** 2 == pytest.approx(
            np.nanmean((predicted - actual) ** 2), abs=1e-6
        )
        hits = ((predicted >= 4) & (actual >= 4)).sum()
        assert summary["recall"] == pytest.approx(hits / (actual >= 4).sum())
    for player, reported in enumerate(results.agents["own_distortion"]):
        errors = reference.compute_errors(player, reference.declared, truth[player])
        assert reported == pytest.approx(np.square(errors).max(initial=0), abs=1e-6)


def test_factorization_is_a_ridge_fit_to_the_declarations():
    game = start_game(generate_ratings(9, users=20, items=12), server__recommender="factorization")
    game.run_model()
    formula, user = game.server.recommender, game.users[3]
    design = np.vstack([formula.factors[:, user.items].T, np.diag(np.sqrt(formula.penalties))])
    target = np.r_[user.declared - formula.base[user.items], np.zeros(3)]
    expected = formula.base + np.linalg.lstsq(design, target)[0] @ formula.factors
    np.testing.assert_allclose(game.server.compute_scores(3), expected, atol=1e-6)


def compute_correlations(ratings, **changes):
    game = start_game(ratings, **changes)
    all_items = np.arange(len(game.population.dataset.items))
    return game.server.knowledge.correlations.block(all_items, all_items)


@pytest.mark.parametrize("measure", ["pearson", "euclidean"])
@pytest.mark.parametrize("density", [0.04, 0.5])
def test_correlations_from_ratings(measure, density):
    ratings = generate_ratings(1, users=40, items=60, density=density)
    ratings["rating"] = 1 + (ratings["rating"] - 1) * 0.7  # Not exact in binary.
    options = {"server__similarity": measure, "server__shrinkage": 4}
    actual = compute_correlations(ratings, **options)
    np.testing.assert_allclose(
        actual, ReferenceModel(run_game(ratings, **options), ratings).rho, atol=1e-7
    )
    np.testing.assert_array_equal(actual, actual.T)


def test_correlations_from_genres_and_from_a_file(tmp_path):
    ratings = pd.DataFrame({"user": list("1122"), "item": list("ABCD"), "rating": [1, 2, 3, 4]})
    genres = pd.DataFrame({"item": list("ABC"), "genres": ["x|y", "y|z", "x|y"]})
    expected = [[0, 1 / 3, 1, 0], [1 / 3, 0, 1 / 3, 0], [1, 1 / 3, 0, 0], [0, 0, 0, 0]]
    jaccard = compute_correlations(ratings, server__similarity="jaccard", data__genres=genres)
    np.testing.assert_allclose(jaccard, expected, atol=1e-7)
    (tmp_path / "rho.csv").write_text(f"B,A,{1 / 3}\nA,C,1\nC,B,{1 / 3}\n")
    from_file = compute_correlations(ratings, server__similarity=tmp_path / "rho.csv")
    np.testing.assert_allclose(from_file, expected, atol=1e-7)


def test_a_tailored_profile_is_the_same_under_factorization():
    ratings = generate_ratings(0, users=40, items=30)
    calibrated, factorized = (
        run_game(ratings, users__neutral="tailored", server__recommender=name).private["neutral"]
        for name in ("calibrated", "factorization")
    )
    assert calibrated.equals(factorized)
