from dataclasses import replace

import numpy as np
import pytest
import trust_reference as reference
from trust_fixtures import SCALE, generate_case, to_sparse

from reticent.agents.trust.visibility import RankedRatings
from reticent.core.threads import limit_threads
from reticent.scenarios.trust import Trust

PREDICTORS = [
    Trust(),
    Trust(negative_weights=True, shrinkage=0.0, damping=0.0),
    Trust(predictor="resnick"),
    Trust(preset="thesis"),
]


def assert_matches_reference(case, settings, viewers):
    policy, edges, queries = case
    predicted, covered = policy.predict(queries, settings, SCALE)
    assert covered.any() and not covered.all()
    for viewer in viewers:
        rows = queries.get_slice(viewer)
        visible = reference.select_visible(policy, viewer, edges)
        expected, expected_covered = reference.predict(
            visible, viewer, queries.items[rows], settings, SCALE
        )
        np.testing.assert_allclose(predicted[rows], expected, atol=1e-10)
        np.testing.assert_array_equal(covered[rows], expected_covered)


@pytest.mark.parametrize("settings", PREDICTORS)
@pytest.mark.parametrize("curve", ["exponential", "linear", "piecewise", "uniform"])
@pytest.mark.parametrize("seed", [0, 1])
def test_predictions_match_the_reference(settings, curve, seed):
    case = generate_case(seed, curve=curve, friend_floor=bool(seed))
    assert_matches_reference(case, settings, range(30))


@pytest.mark.parametrize("settings", PREDICTORS[::2])
def test_predictions_match_the_reference_when_the_global_mean_is_sampled(settings):
    assert_matches_reference(generate_case(2, user_count=600), settings, [0, 1, 2, 301, 599])


@pytest.mark.parametrize("settings", PREDICTORS)
def test_hidden_ratings_do_not_affect_a_viewers_predictions(settings):
    policy, edges, queries = generate_case(3)
    ratings = policy.ranked.ratings
    before, _ = policy.predict(queries, settings, SCALE)
    rng = np.random.default_rng(0)
    for viewer in range(ratings.n_users):
        visible = reference.select_visible(policy, viewer, edges)
        is_hidden = np.isnan(visible[ratings.users, ratings.items])
        values = np.where(is_hidden, rng.uniform(1, 5, len(ratings)), ratings.values)
        ranked = RankedRatings(ratings.with_values(values), policy.ranked.ranks)
        after, _ = replace(policy, ranked=ranked).predict(queries, settings, SCALE)
        rows = queries.get_slice(viewer)
        np.testing.assert_array_equal(after[rows], before[rows])
        assert (after != before).any(), "other viewers see some of the changed ratings"


def predict_resnick(rows, **settings):
    """Return user 0's prediction for the last item and its coverage, with no privacy."""
    matrix = np.array(rows, dtype=float)
    ratings = to_sparse(matrix > 0, matrix)
    ranked = RankedRatings(ratings, ratings.rank_within_users(ratings.values))
    policy = replace(generate_case(0, *matrix.shape).policy, ranked=ranked).with_uniform_privacy(0)
    queries = to_sparse(matrix == 0)
    predicted, covered = policy.predict(queries, Trust(predictor="resnick", **settings), SCALE)
    return predicted[0], covered[0]


def test_resnicks_formula_on_a_worked_example():
    # Both users have mean 3, and the neighbour rated the item 4.
    assert predict_resnick([[2, 4, 0], [1, 4, 4]]) == (pytest.approx(4), True)


def test_negative_weights_count_only_when_enabled():
    rows = [[2, 4, 0], [4, 1, 4]]
    assert predict_resnick(rows) == (3, False)
    assert predict_resnick(rows, negative_weights=True) == (pytest.approx(2), True)


def test_zero_variance_gives_no_neighbour_despite_rounding():
    assert not predict_resnick([[2, 4, 1, 0], [3, 3, 3, 3]], negative_weights=True)[1]
    assert not predict_resnick([[1.1, 1.1, 1.1, 0], [1, 2, 2, 5]], negative_weights=True)[1]


def test_predictions_are_clipped_to_the_scale():
    assert predict_resnick([[4, 5, 5, 0], [1, 3, 3, 5]]) == (SCALE.high, True)


def test_predictions_are_independent_of_other_queries_and_of_the_thread_count():
    policy, _, queries = generate_case(4)
    expected, _ = policy.predict(queries, Trust(), SCALE)
    subset = np.arange(len(queries)) % 3 == 0
    with limit_threads(1):
        predicted, _ = policy.predict(queries.select_entries(subset), Trust(), SCALE)
    np.testing.assert_allclose(predicted, expected[subset], atol=1e-12)
