"""`evaluate`, `export` and `server.retrain`."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import reticent

SETTINGS = {"run.solver": "compiled", "data.players": 80}


@cache
def run_scenario(scenario, *settings):
    return reticent.run(scenario, overrides=SETTINGS | dict(settings), verbose=False)


def evaluate_summary(run, model=None):
    return reticent.evaluate(run, model, verbose=False).summary


class ItemMean:
    training_sets: ClassVar[list] = []

    def __init__(self, offset=0.0):
        self.offset = offset

    def fit(self, pairs, ratings):
        self.training_sets.append(pairs.astype(str).assign(rating=ratings))
        self.means = pd.Series(ratings).groupby(pairs["item"].astype(str)).mean()

    def predict(self, pairs):
        return self.means.reindex(pairs["item"], fill_value=3).to_numpy() + self.offset


class Popularity:
    def fit(self, pairs, ratings):
        self.counts = pairs["item"].value_counts()

    def predict(self, pairs):
        return self.counts.reindex(pairs["item"]).to_numpy() * 10


def to_dict(table, column):
    return table.set_index(["user", "item"])[column].to_dict()


def test_model_is_trained_on_truth_and_on_declarations_and_scored_on_held_out_ratings():
    run = run_scenario("exchange")
    ItemMean.training_sets.clear()
    summary = evaluate_summary(run, ItemMean)
    truthful, declared = ItemMean.training_sets
    history, own = to_dict(run.history, "rating"), run.private[~run.private["borrowed"]]
    assert to_dict(truthful, "rating") == history | to_dict(own, "private")
    assert to_dict(declared, "rating") == history | to_dict(run.declared, "declared")
    predicted = run.predictions["item"].map(declared.groupby("item")["rating"].mean()).fillna(3)
    expected = (predicted - run.predictions["rating"]).abs().mean()
    assert summary["retrained_mae"] == pytest.approx(expected)
    assert summary["retrained_mae_lost"] == pytest.approx(
        expected - summary["truthful_retrained_mae"]
    )


def test_declarations_replace_players_true_history():
    run = run_scenario("selfish", ("server.history", "training"))
    ItemMean.training_sets.clear()
    evaluate_summary(run, ItemMean)
    trained = ItemMean.training_sets[1]
    assert len(trained) == len(run.history)
    assert to_dict(run.declared, "declared").items() <= to_dict(trained, "rating").items()


@pytest.mark.parametrize(("model", "measure"), [("als", "mae"), ("ease", "ndcg")])
def test_truthful_play_loses_nothing_and_beats_simple_baseline(model, measure):
    results = run_scenario("truthful", ("data.players", 160))
    truthful = evaluate_summary(results, model)
    assert truthful[f"retrained_{measure}_lost"] == 0
    run = results.summary
    if model == "als":
        assert truthful["retrained_mae"] < run["biases"]["mae"] + 0.005
    else:
        assert truthful["retrained_ndcg"] > run["popular"]["ndcg"]


def test_known_noise_is_corrected_first():
    run = run_scenario("noise", ("users.noise", 3.0), ("users.clip", False))
    older = replace(
        run,
        summary={key: value for key, value in run.summary.items() if key != "corrected"},
        tables={name: run.tables[name] for name in run.tables if name != "corrected"},
    )
    corrected, raw = evaluate_summary(run), evaluate_summary(older)
    assert corrected["retrained_mae"] < raw["retrained_mae"] - 0.05
    assert [any("uncorrected" in text for text in s["findings"]) for s in (corrected, raw)] == [
        False,
        True,
    ]


def test_validation_selects_among_candidates():
    selected = evaluate_summary(
        run_scenario("selfish"), lambda: [ItemMean(1), ItemMean(), ItemMean(-1)]
    )
    assert (
        selected["retrained_mae"]
        == evaluate_summary(run_scenario("selfish"), ItemMean)["retrained_mae"]
    )


def test_ranking_model_gets_no_mae():
    run = run_scenario("truthful")
    with pytest.raises(reticent.InputError, match="`predicts_ratings` to False"):
        evaluate_summary(run, Popularity)
    model = Popularity()
    model.predicts_ratings = False
    summary = evaluate_summary(run, model)
    assert "retrained_mae" not in summary
    assert summary["retrained_ndcg"] == pytest.approx(run.summary["popular"]["ndcg"], abs=0.02)


def test_custom_recommender_with_ranking_scores_gets_no_mae():
    def score_by_popularity(items, others, knowledge):
        return np.zeros((len(others.count), len(items))), others.count / others.count.max()

    run = run_scenario(
        "truthful", ("server.recommender", score_by_popularity), ("run.solver", "cvxpy")
    )
    assert np.isnan(run.summary["mae"])
    assert "nDCG" in run.answer[0]
    assert any("`predicts_ratings` to False" in finding for finding in run.findings)


@pytest.mark.parametrize("recommender", [ItemMean, lambda items, others, knowledge: others.count])
def test_recommender_that_is_not_affine_is_pointed_to_evaluate(recommender):
    with pytest.raises(reticent.InputError, match="reticent evaluate --model"):
        reticent.run(overrides={"server.recommender": recommender}, verbose=False)


def test_invalid_requests_are_refused():
    for run, model, message in (
        (run_scenario("decoys"), "als", "Use `ease`"),
        (run_scenario("selfish"), "svd", "Choose `als`, `ease`"),
        (run_scenario("selfish"), dict, "`fit` and `predict`"),
        (run_scenario("selfish"), ItemMean(np.nan), "one finite number"),
        (run_scenario("selfish", ("data.test", 0)), None, "no held-out ratings"),
    ):
        with pytest.raises(reticent.InputError, match=message):
            evaluate_summary(run, model)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["noise", "decoys"])
def test_command_matches_python_and_draws_a_report(command, scenario):
    reticent.save(run_scenario(scenario), "run", report=False)
    summary = json.loads(command("evaluate", "run", "--json").out)
    assert summary["scenarios"] == evaluate_summary(run_scenario(scenario))["scenarios"]
    assert Path("results/evaluation/figures/transfer.png").exists()
    assert command("report", "results/evaluation").status == 0
    assert "would replace" in command("evaluate", "run", "--out", "run", "--overwrite").err


@pytest.mark.slow
def test_study_retrains_each_run():
    study = {"scenarios": ["truthful", "selfish"], "settings": SETTINGS | {"server.retrain": "als"}}
    results = reticent.sweep(study, workers=1, verbose=False)
    expected = [0, evaluate_summary(run_scenario("selfish"))["retrained_mae_lost"]]
    assert list(results.runs["retrained_mae_lost"]) == pytest.approx(expected)
    assert "retrained_mae_lost" in results.overview


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recommender", "column"), [("calibrated", "retrained_ndcg"), ("ease", "ndcg")]
)
def test_comparison_shows_ndcg_of_ease_if_recommender_ranks_poorly(recommender, column):
    overrides = {
        "run.solver": "compiled",
        "server.recommender": recommender,
        "server.history": "training",
    }
    results = reticent.compare("selfish", overrides=overrides, verbose=False)
    assert {"ndcg", "retrained_ndcg"} & set(results.overview) == {column}
    has_caveat = any("nDCG of `ease`" in finding for finding in results.findings)
    assert has_caveat == (column == "retrained_ndcg")


def test_export_writes_training_and_test_data(command):
    run = run_scenario("noise")
    reticent.save(run, "run", report=False)
    directory = Path(command("export", "run").out.strip())
    ids = {"user": str, "item": str}
    train, test = (pd.read_csv(directory / name, dtype=ids) for name in ("train.csv", "test.csv"))
    expected = to_dict(run.history, "rating") | to_dict(run.corrected, "declared")
    assert to_dict(train, "rating") == pytest.approx(expected)
    assert to_dict(test, "rating") == to_dict(run.predictions, "rating")
    parts = [
        pd.read_table(directory / f"recbole/recbole.{n}.inter") for n in ("train", "valid", "test")
    ]
    assert list(parts[0]) == ["user_id:token", "item_id:token", "rating:float"]
    assert (len(parts[0]), len(parts[1]) + len(parts[2])) == (len(train), len(test))
    assert {path.stat().st_mode & 0o077 for path in directory.rglob("*.*")} == {0}
    assert "is not empty" in command("export", "run", "--out", directory).err


@pytest.mark.slow
def test_cover_costs_more_under_retrained_models_on_100k(real_data):
    run = reticent.run("cover", data=real_data / "ml-100k", verbose=False)
    assert evaluate_summary(run)["retrained_mae_lost"] > run.summary["mae_lost"] + 0.015
    assert (
        evaluate_summary(run, "ease")["retrained_ndcg_lost"] > 0.1 > abs(run.summary["ndcg_lost"])
    )
