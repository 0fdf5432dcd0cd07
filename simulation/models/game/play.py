"""Plays a scenario to completion, with any further seasons and starts."""

import logging
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from reticent.data.source import DataCache
from reticent.models.game.formation import form_groups
from reticent.models.game.model import Game, get_start_name
from reticent.models.game.outcome import Outcome
from reticent.models.game.population import build_population
from reticent.models.game.privacy_game import PrivacyGame
from reticent.models.game.results import aggregate_measures, build_game_results
from reticent.models.game.trace import GameTrace
from reticent.scenarios.schema import Scenario
from reticent.storage.results import Results

log = logging.getLogger(__name__)

_SEASON_MEASURES = ("privacy", "own_privacy", "disclosure", "constrained", "mae", "rmse", "ndcg")


class GameRun(NamedTuple):
    """A finished game."""

    results: Results
    columns: dict[str, np.ndarray]
    """Each per-player measure, shape (n_players,)."""
    trace: GameTrace
    """The input of an audit."""


def play_game(scenario: Scenario, cache: DataCache, *, detailed: bool = True) -> GameRun:
    """Play `scenario`. Unless `detailed`, skip the findings and the check against cvxpy."""
    times = [perf_counter()]
    population = form_groups(build_population(scenario, cache))
    log.info("Playing %s with %s players", scenario.name, f"{len(population.users):,}")
    times.append(perf_counter())
    game = PrivacyGame(population)
    times.append(perf_counter())
    game.run_model()
    times.append(perf_counter())

    outcome = game.compute_outcome()
    tables = {}
    if scenario.run.seasons > 1:
        outcome, tables["seasons"] = _play_seasons(outcome)
    if scenario.run.starts > 1:
        rows = (_play_start(outcome.game, index) for index in range(scenario.run.starts))
        tables["starts"] = pd.DataFrame(rows)

    results = build_game_results(outcome, detailed, tables)
    stages = "load", "correlations", "game"
    results.summary["seconds"] = dict(zip(stages, np.diff(times).tolist(), strict=True))
    columns = {"user": np.asarray(outcome.game.population.ids, str), **outcome.all_columns}
    trace = GameTrace.from_game(outcome.game, columns, results.tables.get("attributes"))
    outcome.game.close()
    return GameRun(results, columns, trace)


def _play_seasons(outcome: Outcome) -> tuple[Outcome, pd.DataFrame]:
    """Retrain and replay after the first season. Return the last outcome and `seasons`."""
    population = outcome.game.population
    truthful = outcome.game.server.build_counterfactual_server(
        population.profiles.true_ratings,
        outcome.truthful.build_retrained_knowledge(population.users),
    )
    rows = [_summarize_season(1, outcome)]
    for season in range(2, population.scenario.run.seasons + 1):
        log.info("Season %d: the server retrains on the declarations", season)
        population = outcome.game.population
        knowledge = outcome.game.server.build_retrained_knowledge(population.users)
        outcome.game.close()
        # The neutral profiles are kept, because fresh noise in each season would average out.
        game = PrivacyGame(replace(population, knowledge=knowledge))
        game.run_model()
        outcome = game.compute_outcome(truthful)
        rows.append(_summarize_season(season, outcome))
    return outcome, pd.DataFrame(rows)


def _summarize_season(season: int, outcome: Outcome) -> dict[str, float]:
    measures = aggregate_measures(outcome, outcome.columns)
    return {
        "season": season,
        "converged": outcome.is_certified,
        "rounds": outcome.game.round,
        **{name: measures["run", "all"][name] for name in _SEASON_MEASURES},
        "truthful_mae": measures["truthful", "all"]["mae"],
    }


def _play_start(first_game: Game, start_index: int) -> dict[str, object]:
    """Replay from another initial guess, and return its row of `starts`."""
    population = first_game.population
    name = get_start_name(first_game.settings, start_index)
    game = first_game
    if start_index:
        log.info("Replaying from the start `%s`", name)
        game = Game(population, start_index)
        game.run_model()
    distance = float(np.nanmax(np.abs(game.players.declared - first_game.players.declared)))
    max_distance = min(100 * game.settings.precision, 0.01 * population.knowledge.scale.width)
    row = {
        "start": name,
        "converged": game.converged,
        "rounds": game.round,
        "privacy": game.record.rounds[-1].players["privacy"].mean(),
        "distance": distance,
        "same": game.converged and first_game.converged and distance <= max_distance,
    }
    if start_index:
        game.close()
    return row
