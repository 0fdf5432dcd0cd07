"""Measures, intervals and formatting, against reference implementations and known values."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from reticent import InputError, Measure
from reticent.core.ratings import Ratings
from reticent.metrics.accuracy import recommend_popular_items
from reticent.metrics.catalogue import find_measure, resolve_custom_measures
from reticent.metrics.formatting import format_estimates, format_table, format_values
from reticent.metrics.intervals import compute_weighted_mean, estimate_means


@pytest.mark.parametrize("class_count", [2, 3])
def test_auc_matches_scikit_learn_with_tied_scores(class_count):
    rng = np.random.default_rng(0)
    classes = rng.integers(class_count, size=80)
    scores = rng.integers(5, size=(class_count, 80))
    columns = {f"age_auc:{label}": scores[label] for label in range(class_count)}
    columns["age_auc"] = classes.astype(float)
    expected = roc_auc_score(np.eye(class_count)[classes], scores.T, average="weighted")
    auc = find_measure("age_auc")
    assert auc.aggregate_players(columns, classes >= 0).value == pytest.approx(expected)
    assert np.isnan(auc.aggregate_players(columns, classes == 0).value)


def test_confidence_intervals_match_scipy():
    sample = np.random.default_rng(0).normal(size=12)
    expected = pytest.approx(tuple(stats.ttest_1samp(sample, 0).confidence_interval()))
    assert compute_weighted_mean(sample, np.ones(12)).compute_interval()[1:] == expected
    estimate = estimate_means(np.append(sample, np.nan))
    assert (estimate["low"], estimate["high"]) == expected


def test_popularity_baseline_skips_rated_items_and_pads():
    is_rated = np.random.default_rng(0).random((30, 8)) < 0.5
    users, items = is_rated.nonzero()
    counts = is_rated.sum(axis=0).astype(float)
    rated = Ratings.from_triples(users, items, np.ones(len(users)), 30, 8)
    for row, top_items in zip(is_rated, recommend_popular_items(counts, rated, 4), strict=True):
        expected = sorted(np.flatnonzero(~row), key=lambda item: -counts[item]) + [-1] * 4
        assert top_items.tolist() == expected[:4]


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (Measure("novelty"), "needs of_player"),
        (Measure("mae", of_player=len), "already in use"),
        (Measure("seed", of_player=len), "already in use"),
    ],
)
def test_invalid_custom_measure_is_rejected(measure, message):
    with pytest.raises(InputError, match=message):
        resolve_custom_measures([measure])


@pytest.mark.parametrize(
    ("mean", "margin", "expected"),
    [
        (70.5002, 1.234, "+70.5 ± 1.2"),
        (-0.0004, 0.031, "+0.00 ± 0.03"),
        (1234.5, 321.0, "+1,234 ± 321"),
        (2.0, float("nan"), "+2.00"),
        (1e-13, 1e-13, "0"),
    ],
)
def test_estimate_has_the_decimals_that_its_margin_supports(mean, margin, expected):
    assert format_estimates([mean], [margin], "+") == [expected]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1200, 0.0, None, "text"], ["1,200", "0", "–", "text"]),
        ([0.5, 12, np.nan], ["0.50", "12.00", "–"]),
        ([2e-6, 0], ["2.0e-06", "0.0e+00"]),
    ],
)
def test_values_share_one_number_format(values, expected):
    assert format_values(values) == expected


def test_table_merges_grid_parameters_and_drops_blank_columns():
    table = pd.DataFrame({"scenario": ["a"], "seed": 1234, "mae": 0.75, "failed": 0})
    assert format_table(table, {"dials": ["seed"]}).to_dict("records") == [
        {"Scenario": "a", "Setting": "seed = 1234", "MAE (rating points)": "0.7500"}
    ]
