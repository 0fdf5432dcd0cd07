"""Time the game against its alternatives, check that they agree, and print Markdown tables.

RETICENT_DATA=DIRECTORY python benchmarks/game.py [--beside PYTHON] [TABLE ...]
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from game_alternatives import (
    NumpyDecoyGame,
    NumpyRatingGame,
    build_dense_correlations,
    scan_correlations,
    time_clarabel,
)
from threadpoolctl import threadpool_limits
from timing import (
    DATA,
    RETICENT,
    ProcessResult,
    Rows,
    print_table,
    require_data,
    run_process,
    time_call,
    time_fastest,
)

from reticent import UserAgent, load_scenario
from reticent.core.ratings import Floats
from reticent.core.threads import get_thread_count
from reticent.data.source import DataCache
from reticent.models.game.formation import form_groups
from reticent.models.game.model import Game
from reticent.models.game.population import Population, build_population

Settings = dict[str, Any]

MAX_SOLVER_DIFFERENCE = 1e-5
ALL_USERS_PLAY = {"data.test": 0, "server.history": "training", "users.neutral": "midpoint"}
PAPER_SUM = {"server.recommender": "paper", "server.shrinkage": 0, "users.distortion": "sum"}
PACT = {"mode": "pact", "cooperation.size": "all", "cooperation.share": 1, "users.bounds": "scale"}
SOLVER_CASES = [
    ("MovieLens 100K, D = 0.1", "ml-100k", {}),
    ("The same, D = 0.01", "ml-100k", {"users.tolerance": 0.01}),
    ("The same, D = 1", "ml-100k", {"users.tolerance": 1}),
    ("The same, `paper` with `sum`, D = 2", "ml-100k", PAPER_SUM | {"users.tolerance": 2}),
    ("MovieLens 1M", "ml-1m", {}),
    ("ml-latest-small", "ml-latest-small", {}),
]
DECOYS = {"data.feedback": "views", "users.tolerance": 0.01}
PACT_USER_COUNTS = (3_000, 30_000)
SCALE_SHAPES = ((13_849, 10_239, 1_980_000), (138_493, 10_239, 19_800_000))
"""Users, items and ratings: a tenth of the paper's MovieLens 20M, and all of it."""


class TruthfulAgent(UserAgent):
    def respond(self, broadcast: Any) -> Any:
        return self.private


def load_population(data: str, settings: Settings) -> Population:
    return build_population(load_scenario({"data.source": DATA / data} | settings), DataCache())


def build_synthetic_settings(users: int, items: int, ratings: int) -> Settings:
    sizes = {"users": users, "items": items, "ratings": ratings}
    return {"data.source": "synthetic"} | {f"data.synthetic.{key}": sizes[key] for key in sizes}


def run_game(population: Population) -> Game:
    game = Game(population)
    game.run_model()
    assert game.converged
    return game


def time_game(population: Population) -> tuple[float, Game]:
    return time_fastest(partial(run_game, population))


def compute_difference(declared: Floats, game: Game) -> float:
    difference = float(np.abs(declared - game.players.declared).max())
    assert difference < MAX_SOLVER_DIFFERENCE, difference
    return difference


def time_alternative(
    play: Callable[[int], Floats], game: Game, game_seconds: float
) -> tuple[list[str], float]:
    """Time `play(thread_count)` on one thread and on all; also return its error against `game`."""
    cells = []
    for thread_count in 1, get_thread_count():
        with threadpool_limits(None if thread_count == 1 else 1):
            seconds, declared = time_fastest(partial(play, thread_count))
        difference = compute_difference(declared, game)
        cells += [f"{seconds:.2f} s", f"{seconds / game_seconds:.0f}×"]
    return cells, difference


ALTERNATIVE_COLUMNS = ("Compiled", "NumPy and DAQP", "Ratio", "On threads", "Ratio")


def measure_solvers() -> Rows:
    yield "Game", *ALTERNATIVE_COLUMNS, "Floor", "Passes", "Agree to"
    run_game(load_population("ml-100k", {}))  # Compiles the kernels.
    for label, data, settings in SOLVER_CASES:
        yield label, *compare_with_numpy(load_population(data, ALL_USERS_PLAY | settings))


def compare_with_numpy(population: Population) -> Iterator[str]:
    seconds, game = time_game(population)
    correlations = build_dense_correlations(population)
    cells, difference = time_alternative(
        lambda thread_count: NumpyRatingGame(population, correlations).play(thread_count),
        game,
        seconds,
    )
    ratings = population.profiles.private
    arrays = ratings.items, ratings.values, correlations
    scan_correlations(ratings.offsets[:2], *arrays)  # Compiles it.
    scan_seconds, _ = time_fastest(partial(scan_correlations, ratings.offsets, *arrays), 1)
    yield from (f"{seconds:.3f} s", *cells, f"{scan_seconds:.3f} s")
    yield from (f"{seconds / scan_seconds:.0f} in {game.round} rounds", f"{difference:.0e}")


def measure_cvxpy() -> Rows:
    yield "Solver", "Per agent and round", "Against Clarabel", "Agrees with the compiled one to"
    population = load_population("ml-100k", ALL_USERS_PLAY)
    run_game(population)  # Compiles the kernels.
    compiled_seconds, game = time_game(population)
    cvxpy_population = load_population("ml-100k", ALL_USERS_PLAY | {"run.solver": "cvxpy"})
    cvxpy_seconds, cvxpy_game = time_game(cvxpy_population)
    difference = compute_difference(cvxpy_game.players.declared, game)
    # Sample evenly by profile size, because the largest profiles dominate the time.
    by_size = np.argsort(game.players.private.sizes)
    sample = by_size[len(by_size) // 80 :: len(by_size) // 40]
    baseline, baseline_difference = time_clarabel(game, sample)
    assert baseline_difference < 1e-2, baseline_difference
    solve_count = game.round * len(game.players)
    for label, seconds, agreement in [
        ("cvxpy and Clarabel, all rows", baseline, f"{baseline_difference:.0e}"),
        ("Our cvxpy path", cvxpy_seconds / solve_count, f"{difference:.0e}"),
        ("Our compiled solver", compiled_seconds / solve_count, ""),
    ]:
        yield label, f"{1e3 * seconds:.4g} ms", f"{baseline / seconds:,.0f}×", agreement


def measure_variants() -> Rows:
    yield "Variant", "Rounds", "A round", "Against the default"
    types = {
        "open": {"share": 0.2, "strategy": "truthful"},
        "wary": {"share": 0.3, "tolerance": {"log-uniform": [0.01, 1]}},
    }
    variants = {
        "The default game": {},
        "`neighbours`": {"server.recommender": "neighbours", "users.tolerance": 1e-4},
        "`factorization`": {"server.recommender": "factorization"},
        "`weighted`, with weights": {
            "server.recommender": "weighted",
            "server.weights": [[str(user), 1 + user % 3] for user in range(1, 944)],
            "users.tolerance": 1e-3,
        },
        "Three types": {"users.types": types},
        "A tenth with a custom `respond`": {
            "users.types.custom": {"share": 0.1, "agent": TruthfulAgent}
        },
        "`crowd`": {"users.neutral": "crowd", "run.max_rounds": 500},
        "`sequential`": {"run.order": "sequential"},
        "`random` order": {"run.order": "random"},
        "Concealing half": {"users.conceal": 0.5},
        "`exchange`": {"mode": "exchange"},
        "`pooled`": {"mode": "pooled", "cooperation.size": 50, "cooperation.share": 1},
    }
    default_seconds = None
    for label, settings in variants.items():
        population = form_groups(load_population("ml-100k", settings))
        times = []
        for _ in range(3):
            game = Game(population)
            times.append(time_call(game.run_model)[0] / game.round)
        seconds = min(times)
        default_seconds = default_seconds or seconds
        yield label, str(game.round), f"{1e3 * seconds:.0f} ms", f"{seconds / default_seconds:.1f}×"


def measure_pacts() -> Rows:
    yield "Data", "Players", "Selfish", "One pact of all", "Ratio"
    cases = [("MovieLens 100K", "ml-100k", {}), ("MovieLens 1M", "ml-1m", {})]
    for user_count in PACT_USER_COUNTS:
        cases.append(
            ("Synthetic", "", build_synthetic_settings(user_count, 3000, 100 * user_count))
        )
    for label, data, settings in cases:
        selfish = form_groups(load_population(data, settings))
        pact = form_groups(load_population(data, settings | PACT))
        run_game(selfish)  # Compiles the kernels.
        selfish_seconds, pact_seconds = time_game(selfish)[0], time_game(pact)[0]
        times = f"{selfish_seconds:.2f} s", f"{pact_seconds:.2f} s"
        yield label, f"{len(selfish.users):,}", *times, f"{pact_seconds / selfish_seconds:.1f}×"


def measure_decoys() -> Rows:
    yield "Implicit feedback", *ALTERNATIVE_COLUMNS, "Agree to"
    for label, data in ("MovieLens 100K", "ml-100k"), ("MovieLens 1M", "ml-1m"):
        population = load_population(data, DECOYS)
        run_game(population)  # Fits EASE, which both implementations then reuse.
        seconds, game = time_game(population)
        cells, difference = time_alternative(NumpyDecoyGame(population).play, game, seconds)
        yield label, f"{seconds:.3f} s", *cells, f"{difference:.0e}"


def run_command(settings: Settings) -> ProcessResult:
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    return run_process(*RETICENT, "run", "selfish", "--json", *options)


def measure_scale() -> Rows:
    stage_columns = "Correlations", "Game", "Per rating and item"
    yield "Data", "Ratings", "Items", "Rounds", *stage_columns, "Whole process", "Peak memory"
    run_command({"run.solver": "compiled"})  # Compiles the kernels.
    cases = {
        f"Synthetic, {shape[0]:,} users": build_synthetic_settings(*shape) for shape in SCALE_SHAPES
    }
    cases["Epinions"] = {"data.source": str(DATA / "epinions")}
    for label, settings in cases.items():
        process = run_command(ALL_USERS_PLAY | settings)
        summary = json.loads(process.stdout)
        rating_count, item_count = summary["data"]["ratings"], summary["data"]["items"]
        seconds = summary["seconds"]
        yield (
            label,
            f"{rating_count:,}",
            f"{item_count:,}",
            str(summary["rounds"]),
            f"{seconds['correlations']:.1f} s",
            f"{seconds['game']:.1f} s",
            f"{1e9 * seconds['game'] / rating_count / item_count:.2f} ns",
            f"{process.seconds:.0f} s",
            f"{process.peak_bytes / 2**30:.1f} GB",
        )
    population = load_population("ml-100k", ALL_USERS_PLAY)
    run_game(population)
    seconds, game = time_game(population)
    times = f"{seconds:.2f} s", f"{1e9 * seconds / 100_000 / 1682:.2f} ns"
    yield "MovieLens 100K, warm", "100,000", "1,682", str(game.round), "", *times, "", ""


# Uses only the public API, so that any version of the package can run it.
TIME_RUN_SCRIPT = """
import json, sys, time, reticent
game_times, run_times = [], []
while len(run_times) < 3 or sum(run_times[1:]) < 4:
    start_time = time.perf_counter()
    results = reticent.run("selfish", overrides=json.loads(sys.argv[1]), verbose=False)
    run_times.append(time.perf_counter() - start_time)
    game_times.append(results.summary["seconds"]["game"])
print(json.dumps([min(game_times), min(run_times)]))
"""


def compare_installations(other_python: Path) -> Rows:
    """Time the game stage and the whole `reticent.run` here and under `other_python`."""
    yield "Game", "Game stage", "Other", "Ratio", "`reticent.run`", "Other", "Ratio"
    cases = [(label, data, ALL_USERS_PLAY | settings) for label, data, settings in SOLVER_CASES]
    cases += [("Pact, MovieLens 100K", "ml-100k", PACT), ("Decoys, the same", "ml-100k", DECOYS)]
    for label, data, settings in cases:
        overrides = json.dumps({"data.source": str(DATA / data)} | settings)
        times, other_times = (
            json.loads(run_process(python, "-c", TIME_RUN_SCRIPT, overrides).stdout)
            for python in (sys.executable, other_python.absolute())
        )
        row = [label]
        for seconds, other_seconds in zip(times, other_times, strict=True):
            row += [f"{seconds:.3f} s", f"{other_seconds:.3f} s", f"{seconds / other_seconds:.2f}×"]
        yield row


# `scale` is first, because a child's peak memory includes its parent's.
TABLES = {
    "scale": measure_scale,
    "solvers": measure_solvers,
    "cvxpy": measure_cvxpy,
    "variants": measure_variants,
    "pacts": measure_pacts,
    "decoys": measure_decoys,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="compare with this Python's installation")
    parser.add_argument("tables", nargs="*", choices=TABLES, help="default: all, unless --beside")
    options = parser.parse_args()
    require_data()
    if options.beside:
        print_table(compare_installations(options.beside))
    for name in options.tables or ([] if options.beside else TABLES):
        print_table(TABLES[name]())


if __name__ == "__main__":
    main()
