"""EASE, item-kNN and custom item weights, against their definitions and across solvers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from small_games import assert_solvers_agree, generate_ratings, run_game, start_game

import reticent
from reticent.core import memory

IMPLICIT = {"data__feedback": "views", "data__scale": None}


def create_recommender(matrix, **attributes):
    return type(
        "CustomWeights",
        (reticent.ItemWeights,),
        {"matrix": lambda self, knowledge: matrix(knowledge)} | attributes,
    )


def make_random_weights(seed, kind):
    def matrix(knowledge):
        rng, count = np.random.default_rng(seed), len(knowledge.items)
        weights = rng.normal(size=(count, count)) * (
            rng.random((count, count)) < (0.05 if kind == "sparse" else 1)
        )
        if kind == "low rank":
            weights = rng.normal(size=(count, 2)) @ rng.normal(size=(2, count))
        if kind == "repeated":
            weights = weights[:, rng.integers(3, size=count)] * rng.choice([1, -1, 0], count)
        return csr_array(weights) if kind in ("sparse", "repeated") else weights

    return matrix


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "sparse", "low rank", "repeated", "ease"])
@given(
    seed=st.integers(0, 10_000),
    tolerance=st.sampled_from([0, 1e-6, 1e-3, 0.05]),
    form=st.sampled_from(["views", "scores", "ratings", "means"]),
    distortion=st.sampled_from(["each", "each", "sum"]),
    conceal=st.sampled_from([0, 0, 0.3]),
)
def test_both_solvers_agree_on_signed_weights(kind, seed, tolerance, form, distortion, conceal):
    attributes = {
        "predicts_ratings": form in ("ratings", "means"),
        "damping": 0.2 if form == "means" else None,
    }
    game = start_game(
        generate_ratings(seed, users=9, items=90, density=0.15),
        server__recommender="ease"
        if kind == "ease"
        else create_recommender(make_random_weights(seed, kind), **attributes),
        users__tolerance=tolerance,
        users__distortion=distortion,
        users__conceal=conceal,
        **IMPLICIT if form == "views" else {},
    )
    assert_solvers_agree(game, 2)
    game.stop()
    actual, expected = (
        game.server.recommend_items(5, compiled, game.population.training_ratings)[1]
        for compiled in (True, False)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("users", [12, 80])
@pytest.mark.parametrize("penalty", [0.01, 30])
def test_ease_matches_its_closed_form(users, penalty):
    game = start_game(
        generate_ratings(0, users, 150, 0.2), server__recommender="ease", server__penalty=penalty
    )
    X = game.server.knowledge.history.matrix().toarray()
    P = np.linalg.inv(X.T @ X + penalty * np.eye(X.shape[1]))
    B = np.eye(len(P)) - P / np.diag(P)
    game.run_model()
    for user in game.users[:5]:
        problem = game.inspect(user.user)
        scores = np.delete(user.private @ B[user.items], user.items)
        np.testing.assert_allclose(
            problem.A, np.delete(B[user.items], user.items, axis=1).T, atol=1e-4
        )
        assert problem.constraints["limit"].iloc[0] == pytest.approx(
            0.1 * scores.max(), rel=1e-3, abs=1e-5
        )
    results = game.results()
    assert np.isnan(results.summary["mae"])
    assert results.agents["distortion"].max() == pytest.approx(0.01)


def test_item_knn_is_a_weighted_mean_over_neighbours():
    game = start_game(
        generate_ratings(1, 40, 30),
        server__recommender="item-knn",
        server__neighbours=4,
        server__shrinkage=3,
    )
    game.run_model()
    user = game.users[0]
    all_items = np.arange(30)
    rho = game.server.knowledge.correlations.block(all_items, all_items)
    means = game.server.knowledge.item_means
    for item in np.delete(all_items, user.items):
        nearest = np.argsort(-rho[item], kind="stable")[:4]
        weights = np.where(np.isin(user.items, nearest), rho[item, user.items], 0)
        residuals = user.declared - means[user.items]
        expected = means[item] + weights @ residuals / (weights.sum() + 0.1)
        assert game.server.compute_scores(0)[item] == pytest.approx(expected)


def test_dense_sparse_and_labelled_matrices_agree():
    ratings = generate_ratings(2, 12, 20)
    dense = make_random_weights(0, "dense")

    def build_labelled(knowledge):
        return (
            pd.DataFrame(dense(knowledge), knowledge.items, knowledge.items)
            .iloc[::-1, ::-1]
            .rename(columns=int)
        )

    first, *others = (
        run_game(ratings, server__recommender=create_recommender(matrix))
        for matrix in (dense, lambda k: csr_array(dense(k)), build_labelled)
    )
    assert first.summary["solver"] == "compiled" and first.summary["constrained"] > 0.5
    for other in others:
        pd.testing.assert_frame_equal(first.declared, other.declared, atol=1e-9)
    with pytest.raises(reticent.InputError, match=r"shape \(20, 20\)"):
        run_game(ratings, server__recommender=create_recommender(lambda knowledge: np.eye(3)))


def test_weights_that_exceed_free_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "get_free_memory", lambda: 1e8)
    with pytest.raises(reticent.InputError, match=r"EASE's weights.*data\.min_item_ratings"):
        run_game(generate_ratings(0, 30, 4000, 0.05), server__recommender="ease")


@pytest.mark.parametrize("seed", [43, 54, 89, 3516])
def test_zero_tolerance_is_met_with_nearly_parallel_constraints(seed):
    ratings = generate_ratings(seed, users=9, items=90, density=0.15)
    game = start_game(ratings, server__recommender="ease", users__tolerance=0)
    game.run_model()
    assert game.converged and game.results().summary["certificate"]["violation"] < 1e-5
