"""Measure the overhead of a sweep over the time of its games, on MovieLens 100K.

RETICENT_DATA=DIRECTORY python benchmarks/sweep.py
"""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import tomli_w
from timing import DATA, RETICENT, Rows, print_table, require_data, run_process, time_call

import reticent
from reticent.experiments.design import build_design, derive_replicate_seed
from reticent.experiments.runs import RunContext, run_scenario
from reticent.experiments.specs import RunSpec
from reticent.scenarios.study import load_study

SOURCE = DATA / "ml-100k"
STUDY: dict[str, Any] = {
    "scenarios": ["selfish", "exchange"],
    "replicates": 10,
    "grid": {"users.tolerance": [0.003, 0.01, 0.03, 0.1, 0.3]},
    "settings": {"run.solver": "compiled"},
}
run_sweep = partial(reticent.sweep, STUDY, data=SOURCE, verbose=False)


def time_games() -> float:
    """Return the total time of the study's correlations and rounds, run serially on all cores."""
    conditions = build_design(load_study(STUDY, {"data.source": SOURCE})).conditions
    context = RunContext()
    run_scenario(RunSpec(conditions[0].scenario, detailed=False), context)  # Imports and compiles.
    total = 0.0
    for replicate in range(STUDY["replicates"]):
        seed = derive_replicate_seed(0, replicate)
        for condition in conditions:
            spec = RunSpec(condition.scenario, detailed=False, seed=seed)
            seconds = run_scenario(spec, context).seconds
            total += seconds["correlations"] + seconds["game"]
    return total


def time_command(study: str | Path, out: Path, *options: str) -> float:
    arguments = study, "--data", SOURCE, "--out", out, "--no-report", *options
    return run_process(*RETICENT, "sweep", *arguments).seconds


def measure_peak_memory(function: Callable[[], object]) -> list[float]:
    """Return this process's peak resident megabytes in each quarter of the call."""
    samples = []
    finished = threading.Event()

    def sample_memory() -> None:
        while not finished.wait(0.05):
            samples.append(psutil.Process().memory_info().rss / 1e6)

    threading.Thread(target=sample_memory, daemon=True).start()
    function()
    finished.set()
    return [quarter.max() for quarter in np.array_split(samples, 4)]


def measure_overhead(directory: Path) -> Rows:
    yield "Work", "Time", "Against the games alone"
    study_path = directory / "study.toml"
    study_path.write_text(tomli_w.dumps(STUDY))
    game_seconds = time_games()
    api_seconds, results = time_call(partial(run_sweep, out=directory / "api", report=False))
    times = {
        "The rounds of 100 games": game_seconds,
        "The sweep, from Python": api_seconds,
        "Its games as it timed them, on one core each": results.timings["game_seconds"].sum(),
        "The sweep with one worker": time_call(partial(run_sweep, workers=1))[0],
        "The sweep as a whole command": time_command(study_path, directory / "command"),
        "That command again, with every run saved": time_command(study_path, directory / "command"),
    }
    for label, seconds in times.items():
        yield label, f"{seconds:.1f} s", f"{seconds / game_seconds:.2f}×"
    for reading in "each", "sum":
        option = f"--set=users.distortion={reading}"
        seconds = time_command("paper-coalition", directory / reading, option)
        yield f"The 1,000 games of the paper's Table 4, under `{reading}`", f"{seconds:.1f} s", ""


def main() -> None:
    require_data()
    with TemporaryDirectory() as directory:
        print_table(measure_overhead(Path(directory)))
    overrides = {"replicates": 2 * STUDY["replicates"]}
    peaks = measure_peak_memory(partial(run_sweep, workers=1, overrides=overrides))
    print("Peak memory in each quarter of 200 runs:", *(f"{peak:.0f}" for peak in peaks), "MB")


if __name__ == "__main__":
    main()
