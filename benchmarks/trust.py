"""Time trust mode against LensKit's UserKNN and Cornac's SoRec, on one split of Epinions.

    RETICENT_DATA=DIRECTORY python benchmarks/trust.py --peers ENVIRONMENT

ENVIRONMENT is a virtual environment for the peer libraries, and is created if missing. Each
implementation runs once, in its own process and on every core, after loading its data and code.
Memory is that process's peak, data and libraries included. Needs a Unix system.
"""

# A child's peak memory starts from its parent's, so large libraries are imported in functions.
import argparse
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from timing import DATA, Rows, install_peers, print_table, require_data, run_process, time_call

OVERRIDES = {
    "resnick": {"trust.predictor": "resnick", "trust.privacy": 0.0},
    "resnick-private": {"trust.predictor": "resnick"},
    "default-private": {},
    "sorec": {"trust.privacy": 0.0},
    "full-run": {},
}
TASKS = {
    "Predicting every held-out rating": {
        "lenskit": "LensKit UserKNN, no privacy",
        "resnick": "Reticent Resnick, no privacy",
        "resnick-private": "Reticent Resnick, trust-driven privacy",
        "default-private": "Reticent default, trust-driven privacy",
    },
    "Fitting SoRec at rank 10": {
        "cornac-tuned": "Cornac, tuned (5 passes)",
        "cornac": "Cornac, its defaults (100 passes)",
        "sorec": "Reticent, its defaults",
    },
    "A whole run": {"full-run": "Reticent, with all controls"},
}
"""The implementations of each task. Speed is relative to the first."""


def load_inputs(data: str, overrides: dict[str, Any]) -> tuple[Any, Any]:
    from reticent.data.source import read_source, split_source
    from reticent.scenarios.loading import load_scenario

    scenario = load_scenario("trust", {"data.source": data, **overrides})
    return scenario, split_source(read_source(scenario.data), scenario.data, scenario.seed)


def export_split(data: str) -> dict[str, Any]:
    from reticent.models.trust.model import build_trust_graph

    _, dataset = load_inputs(data, {})
    train, test, graph = dataset.train, dataset.test, build_trust_graph(dataset)
    return (
        {"users": train.users, "items": train.items, "values": train.values}
        | {"test_users": test.users, "test_items": test.items, "test_values": test.values}
        | {"trusters": graph.users, "trusted": graph.items}
        | {"scale": dataset.scale, "cores": os.cpu_count()}
    )


def run_reticent(name: str, data: str) -> tuple[Any, float, float]:
    """Return the predictions (NaN where uncovered), the setup seconds and the timed seconds."""
    import numpy as np

    from reticent.models.trust.model import TrustModel
    from reticent.models.trust.play import play_trust

    scenario, dataset = load_inputs(data, OVERRIDES[name])
    test = dataset.test
    if name == "full-run":
        seconds, results = time_call(lambda: play_trust(scenario, dataset))
        return results.trust_predictions["predicted"].to_numpy(), 0.0, seconds
    setup_seconds, model = time_call(lambda: TrustModel(scenario, dataset))
    if name == "sorec":
        seconds, _ = time_call(lambda: model.server.infer_trust(dataset.train))
        return model.server.sorec.predict(test.users, test.items), setup_seconds, seconds
    setup_seconds += time_call(model.step)[0]
    policy = model.population.policy
    if not scenario.trust.privacy:
        policy = policy.with_uniform_privacy(0)
    options = scenario.trust, dataset.scale
    # The first call builds the item index.
    first_user = test.select_entries(test.users == 0)
    setup_seconds += time_call(lambda: policy.predict(first_user, *options))[0]
    seconds, (predicted, covered) = time_call(lambda: policy.predict(test, *options))
    return np.where(covered, predicted, np.nan), setup_seconds, seconds


def run_worker(name: str, data: str, output_path: str) -> None:
    import numpy as np

    if name == "split":
        np.savez(output_path, **export_split(data))
    else:
        run_reticent(name, "synthetic")  # Loads the compiled kernels.
        predicted, setup_seconds, seconds = run_reticent(name, data)
        np.savez(output_path, predicted=predicted, setup=setup_seconds, seconds=seconds)


def format_results(directory: Path, peak_bytes: Mapping[str, int]) -> Rows:
    import numpy as np

    yield "Task", "Implementation", "Time", "Speed", "Setup", "Peak", "Coverage", "MAE, common rows"
    split = np.load(directory / "split.npz")
    for task, labels in TASKS.items():
        outputs = {name: dict(np.load(directory / f"{name}.npz")) for name in labels}
        common = np.all([~np.isnan(output["predicted"]) for output in outputs.values()], axis=0)
        baseline_seconds = next(iter(outputs.values()))["seconds"]
        for name, output in outputs.items():
            errors = np.abs(np.clip(output["predicted"], *split["scale"]) - split["test_values"])
            yield (
                task,
                labels[name],
                f"{output['seconds']:.2f} s",
                f"{baseline_seconds / output['seconds']:.1f}×",
                f"{output['setup']:.1f} s",
                f"{peak_bytes[name] / 1e6:.0f} MB",
                f"{1 - np.isnan(errors).mean():.1%}",
                f"{errors[common].mean():.4f}",
            )


def compare_implementations(data: Path | str, peer_python: Path, directory: Path) -> None:
    worker = sys.executable, __file__, "--worker"
    peer_worker = peer_python, Path(__file__).with_name("trust_peers.py")
    split_path = directory / "split.npz"
    run_process(*worker, "split", data, split_path)
    # Compile first, so that the compiler's memory is not measured.
    run_process(*worker, "full-run", "synthetic", directory / "full-run.npz")
    peak_bytes = {}
    for name in (name for labels in TASKS.values() for name in labels):
        print(f"Running {name}", file=sys.stderr)
        command = (*worker, name, data) if name in OVERRIDES else (*peer_worker, name, split_path)
        peak_bytes[name] = run_process(*command, directory / f"{name}.npz").peak_bytes
    print_table(format_results(directory, peak_bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path("build/trust-peers"))
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_worker(*options.worker)
    elif "RETICENT_DATA" not in os.environ:
        print("Skipped: set RETICENT_DATA to the directory that holds epinions.")
    else:
        require_data()
        with TemporaryDirectory() as directory:
            compare_implementations(
                DATA / "epinions", install_peers(options.peers), Path(directory)
            )


if __name__ == "__main__":
    main()
