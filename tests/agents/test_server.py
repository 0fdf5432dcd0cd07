"""The server learns nothing about a player except the declarations."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from small_games import RECOMMENDERS, SOLVERS, generate_ratings, start_game

from reticent.agents.server import ServerAgent


def get_server_state(server):
    """Return the server's attributes, except the model that schedules it."""
    return {name: value for name, value in vars(server).items() if name != "model"}


def collect_arrays(value):
    arrays = []
    pickle.dumps(
        value, protocol=5, buffer_callback=lambda buffer: arrays.append(np.asarray(buffer))
    )
    return arrays


@pytest.mark.parametrize("recommender", RECOMMENDERS)
def test_initial_server_state_is_independent_of_true_ratings(recommender):
    ratings = generate_ratings(0, users=60, items=15)
    options = {"server__history": "panel", "server__recommender": recommender}
    first = start_game(ratings, **options)
    is_player = ratings["user"].isin(first.population.ids)
    changed = ratings.assign(rating=ratings["rating"].where(~is_player, 6 - ratings["rating"]))
    second = start_game(changed, users__neutral="midpoint", **options)
    assert (first.players.private.values != second.players.private.values).any()
    assert pickle.dumps(get_server_state(first.server)) == pickle.dumps(
        get_server_state(second.server)
    )


@pytest.mark.parametrize("strategy", ["noise", "uniform", "laplace", "randomised-response"])
def test_noise_correction_depends_only_on_received_messages(strategy):
    ratings = generate_ratings(0, users=60, items=15)
    first = start_game(ratings, server__history="panel", users__strategy=strategy)
    is_player = ratings["user"].isin(first.population.ids)
    changed = ratings.assign(rating=ratings["rating"].where(~is_player, 6 - ratings["rating"]))
    second = start_game(changed, server__history="panel", users__strategy=strategy)
    assert pickle.dumps(get_server_state(first.server)) == pickle.dumps(
        get_server_state(second.server)
    )

    first.step()
    sent = first.channel.transcript.rounds[1].ratings
    np.testing.assert_array_equal(sent.values, np.concatenate([u.declared for u in first.users]))
    second.server.receive(first.channel.transcript.rounds[1])
    assert (first.server.ratings.values != sent.values).all()
    np.testing.assert_array_equal(first.server.ratings.values, second.server.ratings.values)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "changes",
    [{}, {"mode": "exchange+coalition"}, {"users__conceal": 0.4}, {"users__strategy": "noise"}],
)
def test_the_server_receives_only_responses_and_shares_no_memory(solver, changes, monkeypatch):
    received, receive = [], ServerAgent.receive
    monkeypatch.setattr(
        ServerAgent,
        "receive",
        lambda server, message: (received.append(message), receive(server, message)),
    )
    ratings = generate_ratings(1, users=50, items=15)
    changes = {"server__history": "panel", "server__protocol": "open"} | changes
    game = start_game(ratings, data__players=8, run__solver=solver, **changes)
    players = game.players
    assert not received
    while game.running:
        responses = game.compute_responses().declared
        message_count = len(received)
        game.step()
        if len(received) > message_count and not game.groups:
            np.testing.assert_allclose(
                received[-1].ratings.values, responses[~np.isnan(responses)], atol=1e-8
            )
    assert len(received) == game.round - 1

    secrets = [players.private.values, players.neutral, players.target_ratings, players.declared]
    server_arrays = collect_arrays([get_server_state(game.server), received])
    assert any(array.shape == game.server.ratings.values.shape for array in server_arrays)
    assert not any(np.shares_memory(array, secret) for array in server_arrays for secret in secrets)
    assert b"PlayerState" not in pickle.dumps(get_server_state(game.server))
    assert not game.server.knowledge.history.sizes[game.population.users].any()
    assert len(game.server.ratings) == np.count_nonzero(~np.isnan(players.declared))


def test_a_finished_game_is_freed():
    game = start_game(generate_ratings(0))
    game.run_model()
    alive = weakref.ref(game)
    del game
    gc.collect()
    assert alive() is None
