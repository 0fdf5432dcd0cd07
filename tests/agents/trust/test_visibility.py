from dataclasses import replace

import numpy as np
import pytest
import trust_reference as reference
from trust_fixtures import generate_case, to_sparse

from reticent.agents.trust.visibility import RankedRatings, count_visible, sample_pairs
from reticent.models.trust.controls import match_exposure, shuffle_trust

OWNERS, VIEWERS = np.nonzero(~np.eye(30, dtype=bool))


def apply_curve(curve, privacy, threshold, trust):
    policy = replace(
        generate_case(0, curve=curve).policy,
        base_privacy=np.full(30, float(privacy)),
        threshold=np.full(30, float(threshold)),
    )
    return policy.compute_privacy(np.zeros(len(trust), int), np.array(trust))


@pytest.mark.parametrize("curve", ["exponential", "linear", "piecewise"])
@pytest.mark.parametrize("seed", range(3))
def test_visible_counts_are_the_floor_of_the_allowed_share(curve, seed):
    policy, edges, _ = generate_case(seed, curve=curve)
    pairs = zip(OWNERS, VIEWERS, strict=True)
    privacy = np.array([reference.compute_privacy(policy, *pair, edges) for pair in pairs])
    allowed = (1 - privacy) * policy.ranked.ratings.sizes[OWNERS]
    counts = policy.count_visible(OWNERS, VIEWERS)
    assert (counts <= allowed + 1e-9).all() and (counts > allowed - 1).all()


@pytest.mark.parametrize(
    ("curve", "privacy", "expected"),
    [
        ("exponential", 0.25, [1, 0.5, 0.25, 1 / 16, 1 / 32]),
        ("linear", 0.25, [1, 0.625, 0.25, 0, 0]),
        # α = 0.7 and γ = 0.4. Unclipped, the first two would be 1.2 and 1.12.
        ("piecewise", 0.8, [1, 1, 0.66, 0.38, 0.24]),
    ],
)
def test_curves_on_worked_examples(curve, privacy, expected):
    assert apply_curve(curve, privacy, 0.4, [0, 0.2, 0.4, 0.8, 1]) == pytest.approx(expected)


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_privacy_0_hides_nothing_and_privacy_1_everything(threshold):
    trust = [0, 1e-9, 0.5, 1]
    assert (apply_curve("exponential", 0, threshold, trust) == 0).all()
    assert (apply_curve("exponential", 1, threshold, trust) == 1).all()
    assert (apply_curve("linear", 1, threshold, trust) == 1).all()


@pytest.mark.parametrize("curve", ["exponential", "linear"])
def test_threshold_0_hides_nothing(curve):
    assert (apply_curve(curve, 0.9, 0, [0, 1e-9, 1]) == 0).all()


def test_visible_counts_are_exact_despite_rounding():
    sizes = np.arange(2000)
    for percent in range(101):
        counts = count_visible(sizes, sizes, np.full(len(sizes), percent / 100))
        np.testing.assert_array_equal(counts, sizes * (100 - percent) // 100)


def test_friend_floor_gives_declared_friends_at_most_the_base_privacy():
    policy, edges, _ = generate_case(1)
    owners, friends = np.array(sorted(edges)).T
    min_counts = count_visible(policy.ranked.ratings.sizes, owners, policy.base_privacy[owners])
    assert (policy.count_visible(owners, friends) >= min_counts).all()
    assert (replace(policy, friend_floor=False).count_visible(owners, friends) < min_counts).any()


@pytest.mark.parametrize(("hide", "hidden_item"), [("rarest", 3), ("unusual", 1)])
def test_hide_selects_the_rating_that_is_hidden_first(hide, hidden_item):
    matrix = np.array([[4, 1, 3, 3], [4, 5, 3, 0], [4, 5, 0, 0], [4, 5, 3, 0]])
    ratings = to_sparse(matrix > 0, matrix)
    for seed in range(5):
        ranked = RankedRatings.from_ratings(ratings, hide, np.random.default_rng(seed))
        visible = ranked.select_visible(np.array([0.25, 1, 1, 1]))
        assert set(range(4)) - set(visible.items) == {hidden_item}


@pytest.mark.parametrize("hide", ["random", "rarest", "unusual"])
def test_rank_ties_are_broken_at_random(hide):
    ratings = to_sparse(np.ones((400, 4), bool))
    ranks = RankedRatings.from_ratings(ratings, hide, np.random.default_rng(0)).ranks
    assert np.abs(ranks.reshape(400, 4).mean(axis=0) - 1.5).max() < 0.2


def test_exposure_is_exact_for_few_users():
    policy = generate_case(2).policy
    sizes = policy.ranked.ratings.sizes
    expected = policy.count_visible(OWNERS, VIEWERS).sum() / sizes[OWNERS].sum()
    assert policy.compute_exposure(sample_pairs(30, 0)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_sampled_exposure_is_close_for_many_users():
    policy = generate_case(2, user_count=2500).policy
    pairs = sample_pairs(2500, 0)
    assert pairs.owners.shape[1] < 1000 and (pairs.owners != pairs.viewers[:, None]).all()
    users = np.arange(2500)
    all_pairs = pairs._replace(owners=(users[:, None] + users[1:]) % 2500)
    expected = policy.compute_exposure(all_pairs)
    assert policy.compute_exposure(pairs) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("target", [0, 0.13, 0.49, 0.5, 0.51, 1])
def test_uniform_privacy_matches_an_exposure_to_the_nearest_rating(target):
    policy = generate_case(3).policy
    exposure = match_exposure(policy, target, 0).compute_exposure(sample_pairs(30, 0))
    assert abs(exposure - target) <= 0.5 / len(policy.ranked.ratings) + 1e-12


def test_shuffling_permutes_viewers_of_similar_profile_size():
    policy = generate_case(4, user_count=300).policy
    shuffled = shuffle_trust(policy, 0)
    sizes = policy.ranked.ratings.sizes
    indices = {row.tobytes(): index for index, row in enumerate(policy.inferred.viewer_factors)}
    permutation = np.array([indices[row.tobytes()] for row in shuffled.inferred.viewer_factors])
    assert sorted(permutation) == list(range(300))
    assert (permutation != np.arange(300)).mean() > 0.8
    assert np.abs(sizes[permutation] - sizes).mean() < 0.5
    owners, viewers = np.divmod(np.arange(300 * 300), 300)
    np.testing.assert_array_equal(
        shuffled.compute_trust(owners, viewers), policy.compute_trust(owners, permutation[viewers])
    )
