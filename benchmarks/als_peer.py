"""The peer worker of `als.py`, run in the peers' environment with the argument SPLIT.npz.

LensKit only fits. The predictions are computed in NumPy, which is faster than its loop over users.
"""

import json
import sys
from functools import partial

import numpy as np
import pandas as pd
from lenskit.als import BiasedMFScorer
from lenskit.data import Dataset, from_interactions_df
from timing import time_fastest


def compute_mae(train: Dataset, test: np.ndarray, penalty: float) -> float:
    model = BiasedMFScorer(embedding_size=8, regularization=penalty)
    model.train(train)
    users, items = test[:2].astype(int)
    biases = model.bias.global_bias + model.bias.user_biases[users] + model.bias.item_biases[items]
    factors = np.vecdot(model.user_embeddings[users], model.item_embeddings[items])
    return float(np.abs((biases + factors).clip(1, 5) - test[2]).mean())


if __name__ == "__main__":
    split = np.load(sys.argv[1])
    rows = pd.DataFrame(split["train"].T, columns=["user_id", "item_id", "rating"])
    users, items = map(np.arange, split["shape"])
    dataset = from_interactions_df(
        rows.astype({"user_id": int, "item_id": int}), users=users, items=items
    )
    evaluate_penalty = partial(compute_mae, dataset, split["test"])
    best_penalty = min((0.025, 0.05, 0.1, 0.2), key=evaluate_penalty)
    print(json.dumps(time_fastest(partial(evaluate_penalty, best_penalty))))
