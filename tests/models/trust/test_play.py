import numpy as np
import pandas as pd
import pytest
from trust_fixtures import SCALE, SMALL, add_small_data, generate_case, load_inputs, to_sparse
from trust_reference import to_dense

import reticent
from reticent.agents.recommenders.estimators import predict_from_biases
from reticent.models.trust.controls import Arm
from reticent.reporting.report import build_sections
from reticent.scenarios.loading import apply_overrides
from reticent.scenarios.trust import THESIS

RATINGS = [[user, item, 1 + (user + item * item) % 5] for user in range(6) for item in range(8)]
INLINE_DATA = {"data.source": RATINGS, "data.trust": [[0, 1], [1, 2], [3, 0]]}
MATHTEXT_IDS = {
    "data.source": [[f"$_{{{user}$", item, rating] for user, item, rating in RATINGS],
    "data.trust": [["$_{0$", "$_{1$"]],
}


def run_trust(overrides=None, scenario="trust", out=None):
    overrides = add_small_data(overrides)
    return reticent.run(scenario, overrides=overrides, out=out, report=False, verbose=False)


@pytest.fixture(scope="module")
def results():
    return run_trust()


def test_the_overview_has_the_run_and_every_control_arm(results):
    arms, summary = results.overview.set_index("arm"), results.summary
    controls = ["no-privacy", "uniform", "same-exposure", "shuffled", "sorec", "biases"]
    assert list(arms.index) == ["run", *controls]
    assert arms[["mae", "coverage", "exposure", "mae_common"]].notna().all(axis=None)
    exposure = arms["exposure"]
    assert exposure["no-privacy"] == 1 and 0.75 < exposure["uniform"] == exposure["sorec"] <= 0.8
    for arm in "same-exposure", "shuffled", "biases":
        assert exposure[arm] == pytest.approx(summary["exposure"], abs=2e-3)
    np.testing.assert_allclose(arms["mae_above_run"][1:], arms["mae"][1:] - summary["mae"])
    assert "synthetic" in results.findings[0]
    assert max(map(len, repr(results).splitlines()[1:9])) <= 100


@pytest.mark.slow
def test_the_headline_gives_the_direction_of_a_significant_difference():
    overrides = {"trust.exposure": 0.4, "trust.hide": "unusual", "trust.levels": []}
    results = reticent.run("trust", overrides=overrides, verbose=False)
    control = results.overview.set_index("arm").loc["same-exposure"]
    assert control["mae_above_run"] > control["margin"]
    expected = f"{control['mae_above_run']:.4f} ± {control['margin']:.4f} lower than"
    assert expected in results.answer[0]


def test_the_tables_agree_with_the_summary_and_the_held_out_ratings(results):
    agents, summary = results.agents, results.summary
    errors = np.abs(results.trust_predictions["predicted"] - load_inputs()[1].test.values)
    assert errors.mean() == pytest.approx(summary["mae"])
    assert (agents["mae"] * agents["held_out"]).sum() == pytest.approx(errors.sum())
    exposure = np.average(agents["exposure"], weights=agents["ratings"])
    assert exposure == pytest.approx(summary["exposure"])
    assert agents["user"].dtype == results.trust_network["viewer"].dtype == "str"


@pytest.mark.parametrize("scenario", ["trust", "thesis"])
def test_the_saved_scenario_reproduces_the_results(scenario, tmp_path):
    user_privacy = pd.DataFrame({"user": ["1", "2"], "privacy": [0.9, 0.0]})
    overrides = {"trust.user_privacy": user_privacy, "trust.negative_weights": False}
    first = run_trust(overrides, scenario, tmp_path / "results")
    second = run_trust(scenario=tmp_path / "results" / "scenario.toml")
    assert first.converged
    # The loss is summed under fastmath, so its last bits can differ between identical runs.
    np.testing.assert_allclose(second.trust_steps["loss"], first.trust_steps["loss"], rtol=1e-13)
    for name in first.tables:
        expected, actual = (
            results.tables[name].drop(columns="loss", errors="ignore")
            for results in (first, second)
        )
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_explicit_keys_override_the_preset():
    thesis = reticent.load_scenario("thesis", {"trust.non_edges": 3})
    assert {key: getattr(thesis.trust, key) for key in THESIS} == THESIS | {"non_edges": 3}
    default = apply_overrides(thesis, {"trust.preset": "default"}).trust
    assert (default.predictor, default.non_edges) == ("residual", 3)


@pytest.mark.parametrize("curve", ["exponential", "linear", "piecewise"])
@pytest.mark.parametrize("target", [0.25, 0.55])
def test_p0_is_calibrated_to_the_target_exposure(curve, target):
    overrides = {"trust.exposure": target, "trust.curve": curve, "trust.levels": []}
    summary = run_trust(overrides).summary
    assert target - 0.01 < summary["exposure"] <= target
    assert summary["server_exposure"] <= target


def test_per_user_privacy_and_threshold_override_the_defaults(results):
    custom = run_trust(
        {"trust.user_privacy": [["1", 1], ["2", 0]], "trust.user_threshold": [["3", 0], ["4", 1]]}
    )
    agents = custom.agents.set_index("user")
    assert agents["exposure"][["1", "2", "3"]].tolist() == [0, 1, 1]
    assert agents["exposure"]["4"] < results.agents.set_index("user")["exposure"]["4"]
    assert agents["shown_to_server"]["1"] == 0
    assert agents["threshold"]["5"] == custom.summary["threshold"]


@pytest.mark.parametrize("scenario", ["trust", "thesis"])
def test_privacy_0_equals_no_privacy_and_privacy_1_exposes_nothing(scenario):
    arms = run_trust({"trust.privacy": 0}, scenario).overview.set_index("arm")
    assert arms.loc["run", "mae"] == arms.loc["no-privacy", "mae"]
    private = run_trust({"trust.privacy": 1}, scenario)
    assert private.summary["exposure"] == private.summary["coverage"] == 0
    assert private.overview["mae"].notna().all()


def test_self_loops_are_ignored_and_users_without_ratings_affect_only_trust():
    edges = INLINE_DATA["data.trust"]
    base = run_trust(INLINE_DATA)
    self_loop = run_trust(INLINE_DATA | {"data.trust": [*edges, [2, 2]]})
    pd.testing.assert_frame_equal(base.agents, self_loop.agents)
    non_raters = run_trust(INLINE_DATA | {"data.trust": [*edges, [99, 4], [4, 98]]})
    assert non_raters.agents["user"].tolist() == base.agents["user"].tolist()
    assert non_raters.summary["threshold"] != base.summary["threshold"]


def test_only_players_ratings_are_predicted(results):
    subset = run_trust({"data.players": 20, "data.playing": ["7"]})
    assert subset.summary["players"] == len(subset.agents) == 20
    assert "7" in set(subset.agents["user"])
    is_player = results.trust_predictions["user"].isin(subset.agents["user"])
    expected = results.trust_predictions[is_player].reset_index(drop=True)
    pd.testing.assert_frame_equal(subset.trust_predictions, expected)
    assert run_trust({"data.max_ratings": 5}).agents["ratings"].max() == 5


def test_unused_game_settings_are_reported(results):
    *findings, warning = run_trust({"users.tolerance": 0.3}).findings
    assert "mode = trust" in warning and "users.tolerance" in warning
    assert findings == results.findings


def test_reaching_max_steps_is_reported_as_not_converged():
    results = run_trust({"trust.max_steps": 3})
    assert not results.converged and "trust.max_steps" in results.findings[-1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.source": RATINGS}, "data.trust"),
        (INLINE_DATA | {"data.trust": [[1, 1], [2, 77]]}, "data.trust"),
        ({"trust.user_privacy": [["1", 20]]}, "user_privacy gives user '1' the value 20"),
        ({"trust.user_threshold": [["1", -1]]}, "user_threshold"),
        ({"trust.threshold": "median"}, "from 0 to 1, or 'mean'"),
        ({"trust.focus": "nobody"}, "trust.focus names user 'nobody'"),
        ({"data.players": 121}, "data.players"),
        ({"trust.curve": "piecewise", "trust.exposure": 0.99}, "0.99 is outside the range"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(overrides, message):
    with pytest.raises(reticent.InputError, match=message):
        run_trust(overrides)


def test_the_biases_control_is_the_ridge_regression_fit():
    policy, _, queries = generate_case(0)
    ratings = policy.ranked.ratings
    intercept = np.ones((len(ratings), 1))
    design = np.hstack([intercept, np.eye(30)[ratings.users], np.eye(20)[ratings.items]])
    penalty = np.diag([0, *[3] * 30, *[1.5] * 20])
    weights = np.linalg.solve(design.T @ design + penalty, design.T @ ratings.values)
    expected = (weights[0] + weights[1:31, None] + weights[31:])[~np.isnan(to_dense(queries))]
    predicted = predict_from_biases(ratings, ratings, queries, SCALE)
    np.testing.assert_allclose(predicted, expected, atol=0.01)


def test_the_mae_difference_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    test = to_sparse(np.ones((80, 10), bool))
    signs = []
    for _ in range(1000):
        # The offset keeps every error positive.
        predicted = 20 + rng.normal(size=(2, 80))[:, test.users] + rng.normal(size=(2, 800))
        covered = rng.random((2, 800)) < 0.7
        first, second = (Arm(test, predicted[arm], covered[arm], 1.0) for arm in range(2))
        signs.append(first.estimate_mae_difference(second, covered_only=True).get_sign())
    assert 0.03 < np.mean(np.abs(signs)) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "figure_count"),
    [
        (SMALL, 4),
        (MATHTEXT_IDS, 3),
        ({"data.test": 0}, 3),
        ({"trust.privacy": 1, "trust.threshold": 0, "trust.levels": []}, 4),
    ],
)
def test_every_figure_renders_from_saved_results(overrides, figure_count, tmp_path):
    run_trust(overrides, out=tmp_path / "results")
    saved = reticent.load(tmp_path / "results")
    figures = [figure for section in build_sections(saved) for figure in section.figures]
    assert len(figures) == figure_count
    for figure in figures:
        figure(saved).draw_without_rendering()


@pytest.mark.slow
def test_on_epinions_the_default_predictor_is_no_worse_than_biases(real_data):
    results = run_trust({"data.source": real_data / "epinions", "trust.levels": []})
    arms = results.overview.set_index("arm")
    assert arms.loc["biases", "exposure"] == pytest.approx(arms.loc["run", "exposure"], abs=1e-5)
    assert arms.loc["run", "mae"] <= arms.loc["biases", "mae"]
