"""Custom agents, the removal of agents, and Mesa's tools on the model."""

import copy
import pickle
import tracemalloc

import mesa
import numpy as np
import pytest
from small_games import (
    SOLVERS_WITH_SLOW_CVXPY,
    build_settings,
    generate_ratings,
    run_game,
    start_game,
)

import reticent
from reticent.agents.solvers.numba.solver import CompiledSolver

RATINGS = generate_ratings(0, users=20, items=15)
CENTRED_RATINGS = RATINGS.assign(rating=RATINGS["rating"] - 3)


class TruthfulAgent(reticent.UserAgent):
    call_count = 0

    def respond(self, broadcast):
        self.call_count += 1
        return self.private


class ScaleCheckingAgent(reticent.UserAgent):
    def respond(self, broadcast):
        means = broadcast.total[self.items] / broadcast.count[self.items]
        assert (means >= -2).all() and (means <= 2).all()
        return super().respond(broadcast)


@pytest.mark.parametrize("solver", SOLVERS_WITH_SLOW_CVXPY)
@pytest.mark.parametrize("changes", [{}, {"run__order": "random"}, {"mode": "coalition"}])
def test_custom_agent_is_queried_in_every_round(solver, changes):
    def start_mixed_game(**keys):
        return start_game(
            RATINGS,
            users__types={"custom": {"share": 0.3, **keys}},
            run__solver=solver,
            run__precision=1e-6,
            **changes,
        )

    custom = start_mixed_game(agent=TruthfulAgent)
    built_in = start_mixed_game(strategy="truthful")
    custom.run_model()
    built_in.run_model()
    truthful = custom.agents_by_type[TruthfulAgent]
    assert len(truthful) == 6 and min(truthful.get("call_count")) >= custom.round
    assert max(truthful.get("privacy")) == max(truthful.get("distortion")) == 0
    np.testing.assert_allclose(custom.players.declared, built_in.players.declared, atol=1e-9)


@pytest.mark.slow
def test_only_custom_agents_are_queried_individually(real_data, monkeypatch):
    keys = {"users.types.custom": {"share": 0.1, "agent": TruthfulAgent}}
    game = reticent.start(data=real_data / "ml-100k", overrides=keys)
    queried = set()
    query_agent = CompiledSolver.query_agent

    def record_query(solver, player, broadcast):
        queried.add(player)
        return query_agent(solver, player, broadcast)

    monkeypatch.setattr(CompiledSolver, "query_agent", record_query)
    game.run_model()
    truthful = game.agents_by_type[TruthfulAgent]
    assert game.converged and queried == set(truthful.get("index")) and len(queried) == 75
    assert all((user.declared == user.private).all() for user in truthful)


def test_agent_can_be_modified_during_play():
    game = start_game(RATINGS)
    game.step()
    first, second = game.users[:2]
    first.respond = lambda broadcast: first.private
    second.tolerance = 100
    game.run_model()
    assert (first.privacy, second.disclosure) == (0, 0)


@pytest.mark.slow
def test_user_agent_uses_data_scale():
    game = start_game(CENTRED_RATINGS, users__agent=ScaleCheckingAgent, data__scale=[-2, 2])
    expected = run_game(CENTRED_RATINGS, data__scale=[-2, 2])
    user = game.user("3")
    assert np.isnan(user.declared).all() and np.isnan(user.privacy) and user.group is None
    game.run_model()
    rows = CENTRED_RATINGS[CENTRED_RATINGS["user"] == user.user]
    assert list(game.items[user.items]) == list(rows["item"])
    assert list(user.private) == list(rows["rating"])
    np.testing.assert_allclose(
        user.declared, expected.declared.query("user == '3'")["declared"], atol=1e-6
    )
    assert user.own_distortion == pytest.approx(expected.agents["own_distortion"][3], abs=1e-6)


def test_group_agent_uses_data_scale():
    class TruthfulGroup(reticent.GroupAgent):
        def respond(self, broadcast):
            assert (np.abs(broadcast.total) <= 2 * broadcast.count).all()
            return [member.private for member in self.members]

    results = run_game(CENTRED_RATINGS, mode=TruthfulGroup, data__scale=[-2, 2])
    members = results.agents.dropna(subset="group")
    assert len(members) == 10 and (members["privacy"] == 0).all()


@pytest.mark.parametrize("response", [None, [1.0], "text", np.nan])
def test_invalid_response_is_rejected(response):
    class InvalidAgent(reticent.UserAgent):
        def respond(self, broadcast):
            return self.private * response if isinstance(response, float) else response

    with pytest.raises(reticent.InputError, match=r"InvalidAgent\.respond must return \d+ finite"):
        run_game(RATINGS, users__agent=InvalidAgent)


@pytest.mark.parametrize("solver", SOLVERS_WITH_SLOW_CVXPY)
@pytest.mark.parametrize("rounds", [0, 2, 400])
@pytest.mark.parametrize("mode", ["selfish", "coalition"])
def test_removed_agent_has_no_effect_on_equilibrium(solver, rounds, mode):
    keys = {
        "run__solver": solver,
        "users__neutral": "midpoint",
        "server__recommender": "paper",
        "mode": mode,
    }
    keys |= {"server__similarity": [[k, k + 1, 0.5] for k in range(14)], "run__precision": 1e-6}
    keys |= {"cooperation__groups": [["1", "2"], ["5", "6"]]}
    game = start_game(RATINGS, **keys)
    for _ in range(rounds):
        game.step()
    for user in game.users[3:5]:
        user.remove()
    game.run_model()
    results = game.results()
    expected = run_game(RATINGS[~RATINGS["user"].isin(["3", "4"])], **keys)
    assert results.converged and len(game.users) == results.summary["players"] == 18
    np.testing.assert_allclose(
        results.declared["declared"], expected.declared["declared"], atol=1e-3
    )
    assert not {"3", "4"} & {*results.transcript["user"], *results.rounds["user"]}


def test_removed_player_leaves_graph_and_matching():
    keys = {"cooperation__groups": "stable", "cooperation__graph": "small-world"}
    game = start_game(RATINGS, mode="exchange", cooperation__share=1.0, **keys)
    game.run_model()
    before = game.results()
    removed = before.courtship["user"][0]
    game.user(removed).remove()
    game.run_model()
    after = game.results()
    assert after.edges.equals(
        before.edges[(before.edges != removed).all(axis=1)].reset_index(drop=True)
    )
    assert removed not in {*after.courtship["user"], *after.courtship["other"]}
    gains = after.courtship.merge(before.courtship, on=["user", "other"])
    assert len(gains) and gains["expected_gain_x"].equals(gains["expected_gain_y"])


@pytest.mark.parametrize("solver", SOLVERS_WITH_SLOW_CVXPY)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda game: pickle.loads(pickle.dumps(game))]
)
def test_copied_game_is_independent(solver, duplicate):
    types = {"noisy": {"share": 0.2, "strategy": "noise"}}
    game = start_game(
        RATINGS,
        run__solver=solver,
        mode="exchange+coalition",
        users__types=types,
        run__precision=1e-4,
    )
    game.step()
    game.results()
    game_copy = duplicate(game)
    game_copy.run_model()
    assert (game.round, game.running, game_copy.converged) == (1, True, True)
    game.run_model()
    assert game_copy.results().declared.equals(game.results().declared)


def test_snapshot_does_not_copy_correlations():
    game = start_game(generate_ratings(0, users=20, items=400))
    game.step()
    tracemalloc.start()
    snapshot = game.create_snapshot()
    copied_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    game.step()
    assert snapshot.round == 1
    assert copied_bytes < 1_000_000  # It is 0.6 MB, and the correlations would add 1 MB.


def test_mesa_data_collector_and_batch_run():
    game = reticent.PrivacyGame(build_settings(), RATINGS, collect_agents=True)
    game.run_model()
    assert game.datacollector.get_model_vars_dataframe().equals(game.results().convergence)
    agent_rows = game.datacollector.get_agent_vars_dataframe().dropna()
    assert list(agent_rows["privacy"]) == list(game.results().rounds["privacy"])

    grid = {"scenario": "two-players", "mode": "selfish", "users.tolerance": [2, 100]}
    rows = mesa.batch_run(reticent.PrivacyGame, grid, display_progress=False)
    assert [row["disclosure"] for row in rows] == pytest.approx(
        [(0.21457 + 1.07366) / 2, 0], abs=1e-4
    )
