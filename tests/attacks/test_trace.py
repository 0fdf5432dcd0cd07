"""A trace built in memory gives the same audit as one read from saved results."""

import pandas as pd
import pytest

import reticent
from reticent.attacks.audit import Auditor
from reticent.data.source import DataCache
from reticent.metrics.cohorts import extract_columns
from reticent.models.game.play import play_game
from reticent.models.game.trace import GameTrace

SETTINGS = {"run.solver": "compiled", "data.players": 90}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "overrides"),
    [
        ("selfish", {"server.protocol": "open", "data.scale": [-1.5, 5]}),
        ("exchange", {"server.history": "training"}),
        ("concealment", {"run.seasons": 2}),
        ("free", {"server.recommender": "factorization", "server.factors": 4}),
        ("decoys", {"mode": "exchange"}),
    ],
)
def test_audit_is_identical_from_memory_and_from_disk(scenario, overrides, tmp_path):
    run = play_game(reticent.load_scenario(scenario, SETTINGS | overrides), DataCache())
    reticent.save(run.results, tmp_path / "run", report=False)
    saved_trace = GameTrace.from_results(reticent.load(tmp_path / "run"))
    actual = Auditor().audit_run(run.trace, brief=True)
    expected = Auditor().audit_run(saved_trace, brief=True)
    pd.testing.assert_frame_equal(actual.estimates, expected.estimates, check_exact=True)
    pd.testing.assert_frame_equal(actual.target_errors, expected.target_errors, check_exact=True)


def test_run_columns_match_agents_table():
    run = play_game(reticent.load_scenario("exchange", SETTINGS), DataCache(), detailed=False)
    expected = extract_columns(run.results.agents)
    pd.testing.assert_frame_equal(pd.DataFrame(run.columns), pd.DataFrame(expected))
