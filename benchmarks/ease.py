"""Time EASE on MovieLens 1M as implicit feedback: fitting, top-10 recommendation and nDCG.

    RETICENT_DATA=DIRECTORY python benchmarks/ease.py ENVIRONMENT

ENVIRONMENT is a virtual environment for the peer libraries. Each implementation starts from the
same split in memory, with the same penalty, and uses every core. The minimum time is reported.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import DATA, Rows, install_peers, print_table, require_data, run_process, time_fastest

from reticent import Recommender, load_scenario
from reticent.agents.messages import Broadcast
from reticent.agents.recommenders.item_weights import Ease
from reticent.agents.solvers.numba.solver import compute_top_items
from reticent.core.cache import LruCache
from reticent.data.source import DataCache
from reticent.metrics.accuracy import compute_player_ranking
from reticent.models.game.population import Population, build_population

PENALTY = 500
SETTINGS = {
    "data.source": DATA / "ml-1m",
    "data.feedback": "views",
    "server.history": "training",
    "server.penalty": PENALTY,
    "users.decoys": 0,
}
PEERS = {"numpy": "NumPy and SciPy", "lenskit": "LensKit", "cornac": "Cornac"}


def evaluate_ease(population: Population) -> float:
    """Fit our EASE with an empty cache, and return its mean nDCG."""
    train = population.training_ratings
    knowledge = replace(population.knowledge, cache=LruCache())
    model = Recommender.from_setting(Ease, {}, population.scenario.server)
    model.knowledge = knowledge
    model.declared_items = train
    model.weights = population.weights
    model.fit(knowledge)
    counts = train.item_sums()
    top_items, _ = compute_top_items(model, Broadcast(counts, counts), train, train, 10)
    return float(np.nanmean(compute_player_ranking(top_items, population.held_out, counts)["ndcg"]))


def compare_implementations(peer_python: Path, split_path: Path) -> Rows:
    yield "Implementation", "Time", "Against ours", "nDCG"
    population = build_population(load_scenario(SETTINGS), DataCache())
    train, test = population.training_ratings, population.held_out
    np.savez(
        split_path,
        train=[train.users, train.items],
        test=[test.users, test.items],
        shape=[train.n_users, train.n_items],
        penalty=PENALTY,
    )
    evaluate_ease(population)  # Compiles the kernels.
    seconds, ndcg = time_fastest(lambda: evaluate_ease(population))
    yield "Reticent", f"{seconds:.2f} s", "1×", f"{ndcg:.4f}"
    for peer, label in PEERS.items():
        process = run_process(
            peer_python, Path(__file__).with_name("ease_peers.py"), peer, split_path
        )
        peer_seconds, peer_ndcg = json.loads(process.stdout.splitlines()[-1])
        assert abs(peer_ndcg - ndcg) < 1e-3, (label, peer_ndcg)
        yield label, f"{peer_seconds:.2f} s", f"{peer_seconds / seconds:.1f}×", f"{peer_ndcg:.4f}"


if __name__ == "__main__":
    require_data()
    python = install_peers(Path(sys.argv[1]))
    with TemporaryDirectory() as directory:
        print_table(compare_implementations(python, Path(directory, "split.npz")))
