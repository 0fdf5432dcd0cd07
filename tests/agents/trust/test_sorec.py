import numpy as np
import pytest
from scipy.special import expit
from trust_fixtures import SCALE, load_inputs, to_sparse
from trust_reference import to_dense

from reticent.agents.trust.sorec import N_ITER_NO_CHANGE, SoRecLoss, build_trust_targets, fit_sorec
from reticent.core.errors import InputError
from reticent.core.ratings import Scale
from reticent.models.trust.model import build_trust_graph
from reticent.scenarios.trust import Trust


def generate_loss(seed):
    """Return a loss over seven raters and two users without ratings, and random factors."""
    rng = np.random.default_rng(seed)
    ratings = to_sparse(rng.random((7, 5)) < 0.6, rng.random((7, 5)))
    graph = to_sparse((rng.random((9, 9)) < 0.3) & ~np.eye(9, dtype=bool))
    loss = SoRecLoss(ratings, build_trust_targets(graph, 1, rng), 1.7, 0.3)
    return loss, rng.normal(size=(loss.row_count, 3))


def compute_trust_matrix(fit):
    factors = fit.trust_stopping.best_factors
    return expit(factors.users @ factors.trusted.T)


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_matches_the_thesis_formula(seed):
    loss, factors = generate_loss(seed)
    users, items, trusted = loss.split_rows(factors)
    rating_error = np.nansum((to_dense(loss.ratings) - expit(users[:7] @ items.T)) ** 2)
    graph_error = np.nansum((to_dense(loss.targets) - expit(users @ trusted.T)) ** 2)
    expected = (rating_error + 1.7 * graph_error + 0.3 * (factors**2).sum()) / 2
    assert loss(factors)[0] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_matches_finite_differences(seed):
    loss, factors = generate_loss(seed)
    steps = 1e-6 * np.eye(factors.size).reshape(-1, *factors.shape)
    expected = [(loss(factors + step)[0] - loss(factors - step)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(loss(factors)[1].ravel(), expected, atol=1e-7)


def test_single_precision_agrees_with_double():
    loss, _ = generate_loss(0)
    factors = np.random.default_rng(0).normal(size=(loss.row_count, 10))
    np.testing.assert_allclose(loss(factors.astype("f4"))[1], loss(factors)[1], atol=1e-5)


def test_targets_are_weighted_by_degree_and_negative_samples_avoid_edges():
    edges = np.zeros((40, 40), bool)
    edges[0, 1:30] = edges[2:5, 1] = True
    targets = to_dense(build_trust_targets(to_sparse(edges), 2, np.random.default_rng(0)))
    assert targets[0, 1] == pytest.approx(np.sqrt(4 / (29 + 4)))
    assert targets[2, 1] == pytest.approx(np.sqrt(4 / (1 + 4)))
    np.testing.assert_array_equal(targets > 0, edges)
    assert (targets == 0).any() and np.isnan(targets.diagonal()).all()


def infer_trust(edges):
    rng = np.random.default_rng(0)
    ratings = to_sparse(rng.random((len(edges), 40)) < 0.4, rng.integers(1, 6, (len(edges), 40)))
    return compute_trust_matrix(fit_sorec(ratings, to_sparse(edges), SCALE, Trust(), 0))


def test_trust_is_directed_from_truster_to_trusted():
    edges = np.zeros((200, 200), bool)
    edges[:180, 180:] = np.random.default_rng(0).random((180, 20)) < 0.5
    trust = infer_trust(edges)
    assert trust[:180, 180:].mean() > 0.7 and trust[180:, :180].mean() < 0.3


def test_trust_recovers_communities_of_equal_popularity():
    same_community = np.arange(200)[:, None] % 2 == np.arange(200) % 2
    is_sampled = np.random.default_rng(0).random((200, 200)) < 0.2
    edges = same_community & is_sampled & ~np.eye(200, dtype=bool)
    trust = infer_trust(edges)
    assert trust[same_community & ~edges].mean() > trust[~same_community].mean() + 0.2


@pytest.fixture(scope="module")
def dataset():
    return load_inputs()[1]


def fit_dataset(dataset, **settings):
    return fit_sorec(dataset.train, build_trust_graph(dataset), SCALE, Trust(**settings), 0)


def test_mean_trust_is_high_without_negative_sampling(dataset):
    assert compute_trust_matrix(fit_dataset(dataset, non_edges=1)).mean() < 0.45
    assert compute_trust_matrix(fit_dataset(dataset, non_edges=0)).mean() > 0.5


def test_descent_is_monotone_and_the_thesis_schedule_is_not(dataset):
    settings = {"min_steps": 300, "max_steps": 300, "graph_weight": 10.0}
    assert (np.diff(fit_dataset(dataset, **settings).losses) <= 0).all()
    assert (np.diff(fit_dataset(dataset, **settings, optimiser="thesis").losses) > 0).any()


def test_early_stopping_keeps_the_best_validation_step(dataset):
    fit = fit_dataset(dataset, min_steps=3)
    assert fit.converged and len(fit.losses) >= 3 + N_ITER_NO_CHANGE
    for stopping in fit.rating_stopping, fit.trust_stopping:
        assert stopping.errors[stopping.best_step - 1] == min(stopping.errors[2:])
    assert fit.rating_stopping.best_step != fit.trust_stopping.best_step


def test_the_thesis_stopping_rule_stops_immediately_without_min_steps(dataset):
    fit = fit_dataset(dataset, preset="thesis", min_steps=1)
    assert len(fit.losses) == 2
    assert np.abs(compute_trust_matrix(fit) - 0.5).max() < 1e-4


def test_predictions_are_equivariant_to_the_rating_scale(dataset):
    train = dataset.train
    original = fit_dataset(dataset).predict(train.users, train.items)
    rescaled = train.with_values(5 * train.values - 15)
    fit = fit_sorec(rescaled, build_trust_graph(dataset), Scale(-10, 10), Trust(), 0)
    np.testing.assert_allclose(fit.predict(train.users, train.items), 5 * original - 15, atol=1e-4)


def test_divergence_raises_an_input_error(dataset):
    with pytest.raises(InputError, match="diverged"):
        fit_dataset(dataset, preset="thesis", ridge=1000.0)
