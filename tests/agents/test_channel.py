"""Secure aggregation changes what the server receives, and nothing else."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import kstest
from small_games import generate_ratings, run_game, start_game

import reticent
from reticent.agents.server import ServerAgent

TYPES = {"noisy": {"share": 0.3, "strategy": "noise"}}
WEIGHTS = [[str(user), 1 + user % 3] for user in range(12)]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"run__solver": "cvxpy"},
        {"users__conceal": 0.4},
        {"users__types": TYPES},
        {"server__recommender": "weighted", "server__weights": WEIGHTS},
        {"mode": "exchange+pact", "cooperation__size": 4},
        {"mode": "coalition"},
    ],
)
def test_masking_does_not_change_declarations(changes):
    ratings = generate_ratings(0, users=12, items=15)
    masked = run_game(ratings, server__protocol="auto", **changes)
    unmasked = run_game(ratings, server__protocol="open", **changes)
    assert (masked.summary["protocol"], unmasked.summary["protocol"]) == ("masked", "open")
    pd.testing.assert_frame_equal(masked.declared, unmasked.declared, atol=1e-9, rtol=0)
    pd.testing.assert_frame_equal(masked.declared_by_round, unmasked.transcript, atol=1e-9, rtol=0)


def test_declarations_before_the_last_round_are_unreadable(monkeypatch):
    received, receive = [], ServerAgent.receive
    monkeypatch.setattr(
        ServerAgent, "receive", lambda server, sent: (received.append(sent), receive(server, sent))
    )
    game = start_game(generate_ratings(0, users=60, items=400, density=0.04))
    game.run_model()
    *early, last = received
    np.testing.assert_array_equal(last.ratings.values, game.players.declared)
    raters = last.ratings.item_sums()[last.ratings.items]
    assert len(early) > 2 and {1, 2, 3} <= set(raters)
    previous = np.uint64(0)
    for message in early:
        assert np.isnan(message.ratings.values).all()
        masked = message.masked
        truth = game.record.declared.rounds[message.round].ratings.values
        decoded = masked.values.view(np.int64) * masked.resolution
        np.testing.assert_allclose(decoded[raters == 1], truth[raters == 1], atol=1e-12)
        assert np.abs(decoded - truth)[raters > 1].min() > 1e-6
        # Each message, and its change since the last, is uniformly distributed.
        for values in masked.values, masked.values - previous:
            assert kstest(values[raters > 1] / 2**64, "uniform").pvalue > 1e-3
        previous = masked.values
    transcript = game.results().transcript
    assert (transcript["declared"].isna() == (transcript["round"] < game.round)).all()


class NextPlayer(reticent.ItemWeights):
    """Sets `neighbours` without declaring `needs_individual_declarations`."""

    def matrix(self, knowledge):
        self.neighbours = np.roll(np.arange(self.declared_items.n_users), -1)[:, None]
        return np.eye(len(knowledge.items))


@pytest.mark.parametrize(
    "change",
    [
        {"run.order": "random"},
        {"server.recommender": "neighbours"},
        {"server.recommender": NextPlayer},
    ],
)
def test_play_that_needs_individual_declarations_is_not_masked(change):
    settings = {"data.players": 8, "run.solver": "compiled", **change}
    assert reticent.run(settings, verbose=False).summary["protocol"] == "open"
    with pytest.raises(reticent.InputError, match='cannot be "masked"'):
        reticent.run(settings | {"server.protocol": "masked"})


@pytest.mark.parametrize("name", ["paper", "paper-sum", "two-players"])
def test_paper_scenarios_use_the_open_protocol(name):
    assert reticent.load_scenario(name).server.protocol == "open"
