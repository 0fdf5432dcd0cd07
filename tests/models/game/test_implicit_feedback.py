"""Implicit feedback: decoys, top-N lists and membership inference."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

import reticent
from reticent.agents.recommenders.item_weights import fit_ease
from reticent.agents.strategies.decoys import compute_membership_features

COMPILED = {"run.solver": "compiled"}


def run_scenario(name="decoys", **keys):
    return reticent.run(
        name,
        overrides=COMPILED | {key.replace("__", "."): value for key, value in keys.items()},
        verbose=False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decoys", "exchange"])
def test_ranking_measures_match_scikit_learn(name):
    results = run_scenario(name)
    lists = results.recommendations
    held_out = results.predictions
    relevant = (
        held_out[held_out["rating"] >= (1 if name == "decoys" else 4)]
        .groupby("user")["item"]
        .agg(set)
    )
    items = sorted({*lists["item"], *held_out["item"]})
    expected = []
    for user, relevant_items in relevant.items():
        top = lists[lists["user"] == user].set_index("item")["rank"]
        scores = (11 - top).reindex(items, fill_value=0)
        expected.append(
            (
                ndcg_score([[item in relevant_items for item in items]], [scores], k=10),
                len(relevant_items & set(top.index)) / len(relevant_items),
            )
        )
    assert [results.summary["ndcg"], results.summary["top_recall"]] == pytest.approx(
        np.mean(expected, axis=0)
    )
    assert results.summary["top_coverage"] == lists["item"].nunique() / 500

    listed = lists.merge(results.private, on=["user", "item"])
    assert len(listed) and listed.filter(["borrowed", "decoy"]).any(axis=1).all()


def test_popularity_baseline_excludes_rated_items():
    game = reticent.start("decoys", overrides=COMPILED)
    game.run_model()
    train = game.population.dataset.train
    rated = game.population.training_ratings
    order = np.argsort(-train.item_sums(), kind="stable")
    for player, top_list in enumerate(game.compute_outcome().arms["popular"].lists):
        assert list(top_list) == list(
            order[~np.isin(order, rated.items[rated.get_slice(player)])][:10]
        )


def test_predictions_match_summary_and_better_baseline_is_reported():
    results = run_scenario("selfish")
    errors = (
        results.predictions[["predicted", "truthful", "biases"]]
        .sub(results.predictions["rating"], axis=0)
        .abs()
        .mean()
    )
    summary = results.summary
    assert list(errors) == pytest.approx(
        [summary["mae"], summary["truthful"]["mae"], summary["biases"]["mae"]]
    )
    assert any("biases alone beat even the truthful" in line for line in results.findings)


def test_decoy_count_matches_setting_and_neutral_weights_are_uninformative():
    results = run_scenario(users__decoys=0.5)
    assert (results.agents["decoys"] == np.ceil(results.agents["own_ratings"] / 2)).all()
    table = results.private
    assert (table["private"] == ~table["decoy"]).all()
    assert abs(table["neutral"].corr(table["private"])) < 0.03
    assert table["neutral"].median() == pytest.approx(2 / 3, abs=0.02)
    assert (
        results.summary["truthful"]["ndcg"]
        == run_scenario(users__decoys=0).summary["truthful"]["ndcg"]
    )


@pytest.mark.slow
def test_membership_attack_uses_weights_and_correction_reduces_distortion():
    runs = run_scenario(users__strategy="truthful"), run_scenario(), run_scenario("all-ones")
    truthful, game, all_ones = (
        reticent.audit(results, verbose=False).summary["membership_auc"] for results in runs
    )
    assert 1 == truthful > game > 0.6 and 0.75 > all_ones > 0.5
    corrected, uncorrected = (
        run_scenario(users__strategy="noise", users__noise=1, users__corrected=is_corrected)
        for is_corrected in (True, False)
    )
    assert corrected.summary["distortion"] < uncorrected.summary["distortion"] * 0.8


def test_ease_downdate_matches_refit():
    history = reticent.start("decoys", overrides=COMPILED).server.knowledge.history
    first, *others = np.flatnonzero(history.sizes)
    user_row = history.select_users(np.array([first]))
    rest = history.select_users(np.array(others))
    declared = user_row.with_values(np.random.default_rng(0).random(len(user_row)))
    downdated = compute_membership_features(
        declared, fit_ease(history, 50), history.item_sums(), user_row.values
    )
    refitted = compute_membership_features(declared, fit_ease(rest, 50), rest.item_sums())
    np.testing.assert_allclose(pd.DataFrame(downdated), pd.DataFrame(refitted), atol=2e-3)


def test_blurme_adds_items_of_opposite_class():
    rng = np.random.default_rng(0)
    genders = np.arange(60) % 2
    views = [(u, 20 * genders[u] + i) for u in range(60) for i in rng.choice(20, 6, replace=False)]
    results = run_scenario(
        "blurme",
        data__source=pd.DataFrame(views, columns=["user", "item"]),
        data__attributes=pd.DataFrame({"user": range(60), "gender": np.array([*"FM"])[genders]}),
        server__panel=0.5,
    )
    decoys = results.private.query("decoy").astype({"user": int, "item": int})
    assert len(decoys) >= 30 and (decoys["item"] // 20 != decoys["user"] % 2).all()


@pytest.mark.slow
def test_retrained_attacker_defeats_blurme():
    results = run_scenario("blurme", server__panel=0.4)
    summary = reticent.audit(results, verbose=False).summary
    assert summary["gender_auc"] > summary["gender_auc_true"]


@pytest.mark.slow
def test_click_file_needs_no_settings(tmp_path):
    run_scenario("truthful", server__history="training").private[["user", "item"]].to_csv(
        tmp_path / "clicks.csv", index=False
    )
    results = reticent.compare(data=tmp_path / "clicks.csv", overrides=COMPILED, verbose=False)
    assert list(results.parts) == ["selfish", "exchange", "truthful", "all-ones", "noise"]
    assert {"membership_auc", "ndcg_lost", "ndcg"} <= set(results.overview)
    assert "mae" not in results.overview
    assert "same membership AUC" in results.answer[0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mode", "pact"),
        ("mode", "trust"),
        ("server.recommender", "calibrated"),
        ("users.neutral", "tailored"),
        ("data.scale", [1, 5]),
    ],
)
def test_rating_only_settings_are_rejected(key, value):
    with pytest.raises(reticent.InputError, match=f"{key}.*implicit feedback"):
        run_scenario(**{key: value})


def test_decoys_require_implicit_feedback():
    with pytest.raises(reticent.InputError, match=r"users\.decoys.*data\.feedback"):
        run_scenario("selfish", users__decoys=1)


@pytest.mark.slow
def test_reference_values(real_data):
    keys = {
        "data.test": real_data / "ml-100k/u1.test",
        "server.history": "training",
        "server.penalty": 400,
    }
    keys |= {"users.strategy": "truthful", "users.decoys": 0}
    results = reticent.run("decoys", data=real_data / "ml-100k/u1.base", overrides=keys)
    assert results.agents["ndcg"].count() == 459
    for arm, expected in (
        (results.summary, [0.5659, 0.1912, 0.2337]),
        (results.summary["popular"], [0.3254, 0.0975, 0.0476]),
    ):
        assert [arm[name] for name in ("ndcg", "top_recall", "top_coverage")] == pytest.approx(
            expected, abs=1e-3
        )
