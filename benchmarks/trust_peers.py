"""The peer worker of `trust.py`, run in the peers' environment: PEER SPLIT.npz OUTPUT.npz."""

import multiprocessing
import os
import sys
from time import perf_counter
from typing import Any

import numpy as np

Split = dict[str, np.ndarray]
Output = tuple[np.ndarray, float, float]
"""Predictions (NaN where there is none), the setup seconds and the timed seconds."""

_shared: dict[str, Any] = {}


def run_lenskit(split: Split) -> Output:
    """Call the scorer directly in one process per core, which is faster than a pipeline."""
    os.environ.update(LK_NUM_THREADS="1", LK_NUM_BACKEND_THREADS="1")
    import pandas as pd
    from lenskit.data import ItemList, from_interactions_df
    from lenskit.knn import UserKNNScorer
    from lenskit.logging import LoggingConfig

    LoggingConfig().apply()
    ratings = {"user_id": split["users"], "item_id": split["items"], "rating": split["values"]}
    start_time = perf_counter()
    scorer = UserKNNScorer(max_nbrs=50)
    scorer.train(from_interactions_df(pd.DataFrame(ratings)))
    users, offsets = np.unique(split["test_users"], return_index=True)
    lists = [ItemList(item_ids=items) for items in np.split(split["test_items"], offsets[1:])]
    _shared.update(scorer=scorer, users=users.tolist(), lists=lists, known=set(split["users"]))
    with multiprocessing.get_context("fork").Pool(int(split["cores"])) as pool:
        setup_end = perf_counter()
        scores = pool.map(_score_user, range(len(users)), chunksize=100)
        return np.concatenate(scores), setup_end - start_time, perf_counter() - setup_end


def _score_user(index: int) -> np.ndarray:
    user, items = _shared["users"][index], _shared["lists"][index]
    if user not in _shared["known"]:
        return np.full(len(items), np.nan)
    return _shared["scorer"](user, items).scores()


def run_cornac(split: Split, **settings: float) -> Output:
    from cornac.data import Dataset, GraphModality
    from cornac.models import SoRec

    def zip_columns(*names: str) -> list[tuple[Any, ...]]:
        return list(zip(*(split[name].tolist() for name in names), strict=True))

    start_time = perf_counter()
    train = Dataset.from_uir(zip_columns("users", "items", "values"))
    graph = GraphModality(data=[(*edge, 1.0) for edge in zip_columns("trusters", "trusted")])
    train.add_modalities(user_graph=graph.build(id_map=train.uid_map))
    setup_end = perf_counter()
    model = SoRec(k=10, seed=0, **settings).fit(train)
    seconds = perf_counter() - setup_end
    predicted = [
        model.score(train.uid_map[user], train.iid_map[item])
        if user in train.uid_map and item in train.iid_map
        else np.nan
        for user, item in zip_columns("test_users", "test_items")
    ]
    return np.array(predicted, dtype=float), setup_end - start_time, seconds


def run_tuned_cornac(split: Split) -> Output:
    """Use the lowest-MAE setting of 17 tried on Epinions, which also needs few iterations."""
    return run_cornac(split, max_iter=5, learning_rate=0.02, lambda_c=0.1, lambda_reg=0.001)


if __name__ == "__main__":
    peer, split_path, output_path = sys.argv[1:]
    peers = {"lenskit": run_lenskit, "cornac": run_cornac, "cornac-tuned": run_tuned_cornac}
    predicted, setup, seconds = peers[peer](dict(np.load(split_path)))
    np.savez(output_path, predicted=predicted, setup=setup, seconds=seconds)
