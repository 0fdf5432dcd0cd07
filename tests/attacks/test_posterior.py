"""The model-based reconstruction attack."""

import numpy as np
import pytest
from audits import build_attack_dataset

import reticent
from reticent.attacks.posterior import compute_spectra, estimate_residuals


def test_low_rank_posterior_matches_dense_formula():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(30, 6)))[0]
    gains, loadings, observed = rng.random((1, 6)), rng.normal(size=(30, 4)), rng.normal(size=30)
    projection = basis * gains @ basis.T
    complement, prior = np.eye(30) - projection, np.eye(30) + loadings @ loadings.T
    covariance = projection @ prior @ projection + complement @ complement
    expected = projection @ observed, prior @ projection @ np.linalg.solve(covariance, observed)
    np.testing.assert_allclose(estimate_residuals(basis, gains, loadings, observed), expected)


@pytest.mark.parametrize(
    "recommender",
    ["calibrated", "paper", "weighted", "neighbours", "factorization", "item-knn", "ease"],
)
def test_spectra_match_constraint_matrix_of_saved_recommender(play, recommender, tmp_path):
    run = play("truthful", server__recommender=recommender, data__players=60)
    reticent.save(run, tmp_path / "run", report=False)
    model = build_attack_dataset(reticent.load(tmp_path / "run")).view.model
    players = np.arange(5)
    for player, spectrum in zip(players, compute_spectra(model, players), strict=True):
        rows = model.build_affine_map(player).get_rows(np.arange(model.declared.n_items))
        expected = np.linalg.svdvals(rows)[:3] ** 2
        assert expected[0] > 0
        np.testing.assert_allclose(
            spectrum.eigenvalues[::-1][:3], expected, rtol=0.02, atol=1e-6 * expected[0]
        )


class ModelBasedAttacker:
    """Predicts the declared value only if it receives the model-based features."""

    def fit(self, features, ratings):
        pass

    def predict(self, features):
        return features["declared" if "posterior_weak" in features else "item_level"]


def copy_ratings(ratings, knowledge, rng):
    return ratings.values


def predict_user_mean(items, others, knowledge):
    shape = len(others.total), len(items)
    return np.full(shape, 1 / len(items)), np.zeros(shape[0])


@pytest.mark.slow
def test_custom_recommender_is_attacked_in_its_run_and_reported_as_missing_later():
    keys = {"server.recommender": predict_user_mean, "server.attacker": ModelBasedAttacker}
    run = reticent.run(
        overrides=keys | {"users.neutral": copy_ratings, "data.players": 60}, verbose=False
    )
    later = reticent.audit(run, verbose=False)
    assert run.summary["leakage"] > 0.99 > 0.1 > later.summary["leakage"]
    assert any("could not use it" in finding for finding in later.findings)
    assert not any("could not use it" in finding for finding in run.findings)
