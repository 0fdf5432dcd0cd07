"""Confidence intervals of attack rates and percentiles."""

import numpy as np
import pytest
from scipy.stats import binomtest, norm

from reticent.metrics.catalogue import MEASURES


def estimate_measure(name, values, clusters):
    columns, measure = {name: values}, MEASURES[name]
    statistic = measure.aggregate_players(columns, np.ones(len(values), dtype=bool))
    return measure.compute_interval(statistic, columns, clusters)


@pytest.mark.parametrize("success_count", [0, 3, 250, 500])
def test_rate_of_independent_players_has_clopper_pearson_interval(success_count):
    estimate = estimate_measure(
        "linkage_rate", 1.0 * (np.arange(500) < success_count), np.arange(500)
    )
    expected = binomtest(success_count, 500).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=3e-4)


def test_rate_counts_a_group_of_equal_outcomes_once():
    groups = np.arange(1000) // 5
    estimate = estimate_measure("linkage_rate", 1.0 * (groups < 40), groups)
    assert (estimate.low, estimate.high) == pytest.approx(
        binomtest(40, 200).proportion_ci(), abs=1e-3
    )


def test_percentile_interval_has_nominal_coverage():
    rng, groups = np.random.default_rng(0), np.arange(600) // 2
    estimates = [
        estimate_measure("leakage_p90", rng.normal(size=300)[groups], groups) for _ in range(400)
    ]
    coverage = np.mean([low < norm.ppf(0.9) < high for _, low, high in estimates])
    assert coverage == pytest.approx(0.95, abs=0.04)
