"""The generator: any size, and MovieLens 100K's statistics at its default one."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import normalize

from reticent.core.errors import InputError
from reticent.data.source import read_source, split_source
from reticent.data.synthetic import MixtureSampler
from reticent.scenarios.data import Data

LEVELS = [0.1, 0.5, 0.9, 0.99]
# For each statistic: its value in MovieLens 100K, and how far the generator may be from it.
TARGETS = {
    "share of each star": ([0.061, 0.114, 0.271, 0.342, 0.212], {"abs": 0.005}),
    "ratings per user": ([23, 65, 244, 443], {"rel": 0.05}),
    "ratings per item": ([2, 27, 169, 369], {"rel": 0.1}),
    "spread of user means": (0.445, {"abs": 0.03}),
    "spread of item means": (0.781, {"abs": 0.05}),
    "popularity against mean": (0.516, {"abs": 0.08}),
    "baseline MAE": (0.745, {"abs": 0.025}),
    "gender from ratings": (0.79, {"abs": 0.04}),
    "gender from views": (0.77, {"abs": 0.04}),
}


def generate_source(**size):
    return read_source(Data(synthetic=size))


def build_profiles(ratings, values):
    shape = (ratings.n_users, ratings.n_items)
    return normalize(csr_array((values, ratings.items, ratings.offsets.astype(np.int32)), shape))


def compute_auc(ratings, values, labels):
    model, features = LogisticRegression(), 3**0.5 * build_profiles(ratings, values)
    return cross_val_score(model, features, labels, scoring="roc_auc").mean()


def compute_baseline_mae(source):
    dataset = split_source(source, Data(), seed=0)
    train, test = dataset.train, dataset.test
    mean, users = train.values.mean(), np.zeros(train.n_users)
    for _ in range(8):
        items = train.item_sums(train.values - mean - users[train.users]) / (train.item_sums() + 5)
        users = train.user_sums(train.values - mean - items[train.items]) / (train.sizes + 5)
    return np.abs((mean + users[test.users] + items[test.items]).clip(1, 5) - test.values).mean()


def compute_statistics(source):
    ratings, is_female = source.ratings, source.attributes["gender"] == "F"
    raters = ratings.item_sums()
    item_means = ratings.item_sums(ratings.values) / raters
    return {
        "share of each star": np.bincount(ratings.values.astype(int))[1:] / len(ratings),
        "ratings per user": np.quantile(ratings.sizes, LEVELS),
        "ratings per item": np.quantile(raters, LEVELS),
        "spread of user means": np.std(ratings.user_sums(ratings.values) / ratings.sizes),
        "spread of item means": np.std(item_means),
        "popularity against mean": np.corrcoef(np.log(raters), item_means)[0, 1],
        "baseline MAE": compute_baseline_mae(source),
        "gender from ratings": compute_auc(ratings, ratings.values, is_female),
        "gender from views": compute_auc(ratings, np.ones(len(ratings)), is_female),
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_any_seed_matches_the_target_statistics(seed):
    for name, value in compute_statistics(generate_source(seed=seed)).items():
        target, tolerance = TARGETS[name]
        assert value == pytest.approx(target, **tolerance), name


@pytest.mark.slow
def test_the_default_matches_the_real_movielens(real_data, read_data):
    real, actual = (
        compute_statistics(read_data(real_data / "ml-100k")),
        compute_statistics(generate_source()),
    )
    for name, (_, tolerance) in TARGETS.items():
        print(f"{name}: {np.round(real[name], 3)} real, {np.round(actual[name], 3)} generated")
        assert actual[name] == pytest.approx(real[name], **tolerance), name


@pytest.mark.parametrize(
    ("users", "items", "count"),
    [
        (1, 1, 1),
        (1, 9, 9),
        (9, 1, 9),
        (3, 4, 12),
        (5, 8, 20),
        (50, 60, 2999),
        (500, 500, 500),
        (200, 500, 14_000),
        (20, 30_000, 40_000),
        (6000, 3000, 600_000),
    ],
)
def test_the_size_is_met_exactly(users, items, count):
    source = generate_source(users=users, items=items, ratings=count)
    ratings, trust = source.ratings, source.trust
    assert (len(source.users), len(source.items), len(ratings)) == (users, items, count)
    assert ratings.sizes.min() >= 1 and ratings.item_sums().min() >= 1
    assert (np.diff(ratings.users.astype(np.int64) * items + ratings.items) > 0).all()
    assert set(ratings.values) <= {1, 2, 3, 4, 5}
    assert source.genres.shape == (items, 18) and source.genres.any(axis=1).all()
    assert source.attributes.index.equals(source.users) and source.attributes.notna().all(axis=None)
    assert (trust.trusters != trust.trusted).all() and (trust.trusted < users).all()


@pytest.mark.parametrize("count", [19, 201])
def test_infeasible_size_is_refused(count):
    with pytest.raises(InputError, match="at least 20 and allow at most 200"):
        generate_source(users=10, items=20, ratings=count)


def test_the_seed_fixes_the_data():
    assert generate_source().is_synthetic
    assert (
        generate_source(seed=4).digest
        == generate_source(seed=4).digest
        != generate_source(seed=5).digest
    )


@pytest.mark.slow
def test_gender_and_age_are_inferable():
    source = generate_source()
    ratings, (age, gender) = source.ratings, (source.attributes[key] for key in ("age", "gender"))
    item_means = ratings.item_sums(ratings.values) / ratings.item_sums()
    assert compute_auc(ratings, ratings.values - item_means[ratings.items], gender == "F") > 0.55
    assert compute_auc(ratings, ratings.values, age > age.median()) > 0.8


def test_trust_edges_join_users_with_similar_items():
    source = generate_source()
    profiles = build_profiles(source.ratings, np.ones(len(source.ratings)))
    similarity, (trusters, trusted, _) = (profiles @ profiles.T).toarray(), source.trust
    shuffled = np.random.default_rng(0).permutation(trusted)
    others = trusters != shuffled
    assert (
        similarity[trusters, trusted].mean() > 1.05 * similarity[trusters, shuffled][others].mean()
    )


@pytest.mark.parametrize("count", [5, 20], ids=["rejection", "exponential keys"])
def test_sample_distinct_matches_sampling_without_replacement(count):
    rng, users = np.random.default_rng(0), 4000
    weights, mixture = rng.random((2, 60)) ** 3, np.array([0.8, 0.2])
    probabilities = mixture @ (weights / weights.sum(axis=1, keepdims=True))
    reference = [rng.choice(60, count, replace=False, p=probabilities) for _ in range(users)]
    keys = MixtureSampler(weights, rng).sample_distinct(
        np.tile(mixture, (users, 1)), np.full(users, count), np.array([], dtype=int)
    )
    actual, expected = (
        np.bincount(np.ravel(drawn) % 60, minlength=60) for drawn in (keys, reference)
    )
    assert actual / users == pytest.approx(expected / users, abs=0.04)
