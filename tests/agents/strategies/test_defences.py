"""Noisy strategies, the server's correction, and the neutral profiles."""

from functools import cache

import numpy as np
import pytest

import reticent
from reticent import ServerAgent, Strategy
from reticent.agents.neutral import draw_neutral
from reticent.agents.recommenders.correlations import Similarity
from reticent.agents.recommenders.estimators import estimate_item_means
from reticent.core.cache import LruCache
from reticent.core.ratings import Ratings, Scale
from reticent.scenarios.components import STRATEGIES
from reticent.scenarios.schema import Behaviour

STARS = Scale(1, 5)
NOISY = ["noise", "uniform", "laplace", "randomised-response"]


def build_dense_ratings(values):
    users, items = np.indices(values.shape).reshape(2, -1)
    return Ratings.from_triples(users, items, values.ravel(), *values.shape)


def generate_stars(users, seed):
    rng = np.random.default_rng(seed)
    values = (
        np.linspace(2, 4.6, 40) + rng.normal(0, 0.4, (users, 1)) + rng.normal(0, 0.9, (users, 40))
    )
    return build_dense_ratings(np.clip(np.round(values), *STARS))


@pytest.fixture(scope="module")
def knowledge():
    return build_knowledge(generate_stars(100, seed=0), STARS)


@cache
def run_scenario(name="selfish", **settings):
    """Run on the synthetic data; `users__noise=2` sets `users.noise`."""
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    return reticent.run(name, overrides={"run.solver": "compiled"} | overrides, verbose=False)


def build_knowledge(history, scale):
    return ServerAgent.build_knowledge(
        history, Similarity("pearson", 100, scale, None, None), 0, LruCache()
    )


def create_strategy(**settings):
    return Strategy.from_setting(settings["strategy"], STRATEGIES, Behaviour(**settings))


def draw_declarations(value, knowledge, **settings):
    private = build_dense_ratings(np.full((5000, 40), value))
    rng = np.random.default_rng(0)
    return create_strategy(**settings)(private, knowledge, rng)


@pytest.mark.parametrize("strategy", ["noise", "uniform"])
def test_noise_has_the_stated_deviation(knowledge, strategy):
    declared = draw_declarations(4.0, knowledge, strategy=strategy, noise=1.5, clip=False)
    assert (declared.mean(), declared.std()) == pytest.approx((4, 1.5), abs=0.01)
    clipped = draw_declarations(4.0, knowledge, strategy=strategy, noise=1.5)
    np.testing.assert_array_equal(clipped, np.clip(declared, *STARS))


@pytest.mark.parametrize("strategy", ["laplace", "randomised-response"])
def test_epsilon_is_the_largest_log_ratio_between_two_ratings(knowledge, strategy):
    low, high = (
        np.histogram(
            draw_declarations(value, knowledge, strategy=strategy, epsilon=1.2), 5, (0.5, 5.5)
        )[0]
        for value in STARS
    )
    assert 1.1 < np.abs(np.log(low / high)).max() < 1.23


def test_randomised_response_answers_in_stars_and_rounds_without_bias(knowledge):
    declared = draw_declarations(3.25, knowledge, strategy="randomised-response", epsilon=1000)
    assert set(declared) == {3, 4}
    assert declared.mean() == pytest.approx(3.25, abs=0.005)


@pytest.mark.parametrize("strategy", NOISY)
def test_correction_recovers_item_means(knowledge, strategy):
    noise = create_strategy(strategy=strategy, noise=2, epsilon=2)
    private = generate_stars(2000, seed=1)
    rng = np.random.default_rng(0)
    declared = private.with_values(noise(private, knowledge, rng))
    estimates = noise.correction(knowledge)(declared)
    before, after = (
        np.abs(private.item_sums(values - private.values)).mean()
        for values in (declared.values, estimates)
    )
    assert after < before / 3


@pytest.mark.parametrize("strategy", NOISY)
def test_correction_lowers_mae_and_leaves_declarations_unchanged(strategy):
    settings = {"users__strategy": strategy, "users__noise": 2, "users__epsilon": 1.5}
    corrected, raw = run_scenario(**settings), run_scenario(**settings, users__corrected=False)
    assert corrected.summary["mae"] < raw.summary["mae"] - 0.01
    assert corrected.declared.equals(raw.declared)


def test_correction_is_the_same_in_any_order_of_play():
    sequential_mae = run_scenario("noise", run__order="sequential").summary["mae"]
    assert sequential_mae == pytest.approx(run_scenario("noise").summary["mae"])


def test_negligible_noise_costs_no_accuracy():
    summary = run_scenario("noise", users__noise=1e-3).summary
    assert summary["mae"] == pytest.approx(summary["truthful"]["mae"], abs=5e-4)


def sample_neutral(rule, ratings, knowledge):
    return draw_neutral(rule, ratings, knowledge, np.random.default_rng(0))


def test_plausible_ignores_true_ratings(knowledge):
    one, other = (
        sample_neutral("plausible", generate_stars(50, seed), knowledge) for seed in (1, 2)
    )
    np.testing.assert_array_equal(one, other)


def test_plausible_preserves_item_means_and_variance_and_cancels_per_user(knowledge):
    ratings = generate_stars(4000, seed=1)
    item_means = estimate_item_means(knowledge.history, ratings.item_sums(), STARS).means[
        ratings.items
    ]
    plausible, noisy_mean = (
        sample_neutral(rule, ratings, knowledge) - item_means
        for rule in ("plausible", "noisy-mean")
    )
    assert (
        np.abs(ratings.item_sums(plausible)).max()
        < 0.06 * 4000
        < np.abs(ratings.item_sums(noisy_mean)).max()
    )
    assert plausible.std() == pytest.approx(noisy_mean.std(), rel=0.05)
    assert ratings.user_sums(plausible).std() < ratings.user_sums(noisy_mean).std() / 4


def test_each_better_profile_needs_less_disclosure():
    rules = ("noisy-mean", "plausible", "tailored")
    noisy_mean, plausible, tailored = (
        run_scenario(users__neutral=rule).summary["disclosure"] for rule in rules
    )
    assert noisy_mean > plausible > 2 * tailored


@pytest.mark.parametrize("rule", ["plausible", "tailored"])
def test_a_single_rating_still_gets_noise(knowledge, rule):
    single = Ratings(np.arange(501), np.full(500, 15, np.int32), np.full(500, 3.0), 40)
    assert sample_neutral(rule, single, knowledge).std() > 0.5 * knowledge.spread


@pytest.mark.parametrize("scale", [Scale(0, 1), Scale(3, 5)])
def test_constant_training_ratings_are_handled(scale):
    ratings = build_dense_ratings(np.full((2, 1), float(scale.low)))
    knowledge = build_knowledge(ratings, scale)
    for rule in ("plausible", "tailored"):
        assert sample_neutral(rule, ratings, knowledge) == pytest.approx(scale.low)
    for noise in (create_strategy(strategy=name) for name in NOISY):
        declared = ratings.with_values(noise(ratings, knowledge, np.random.default_rng(0)))
        assert noise.correction(knowledge)(declared) == pytest.approx(scale.low, abs=0.01)


def test_custom_noise_gets_the_same_correction():
    def add_noise(ratings, knowledge, rng):
        return np.clip(ratings.values + rng.normal(0, 2, len(ratings)), *knowledge.scale)

    assert (
        run_scenario(users__strategy=add_noise).summary["mae"]
        == run_scenario("noise").summary["mae"]
    )


def test_harmful_correction_is_skipped():
    def declare_user_mean(ratings, knowledge, rng):
        return (ratings.user_sums(ratings.values) / np.maximum(ratings.sizes, 1))[ratings.users]

    corrected, raw = (
        run_scenario(users__strategy=declare_user_mean, users__corrected=c) for c in (True, False)
    )
    assert corrected.summary["mae"] <= raw.summary["mae"]
