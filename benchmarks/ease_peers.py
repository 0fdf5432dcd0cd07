"""The peer worker of `ease.py`, run in the peers' environment with the arguments PEER SPLIT.npz.

The libraries only fit. Top-10 recommendation and nDCG are computed in NumPy for all users at once,
which is faster than the libraries' loops.
"""

import json
import sys
from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array
from timing import time_fastest

Fit = Callable[[], np.ndarray]
"""Fits EASE, and returns the item × item weights."""


def prepare_numpy(train: csr_array, penalty: float) -> Fit:
    def fit() -> np.ndarray:
        dense = train.toarray()
        gram = dense.T @ dense
        gram[np.diag_indices(len(gram))] += penalty
        inverse = lapack.spotri(lapack.spotrf(gram.T, overwrite_a=True)[0], overwrite_c=True)[0]
        diagonal = inverse.diagonal().copy()
        weights = (inverse + inverse.T) / -diagonal
        np.fill_diagonal(weights, 0)
        return weights

    return fit


def prepare_lenskit(train: csr_array, penalty: float) -> Fit:
    import pandas as pd
    from lenskit.data import from_interactions_df
    from lenskit.knn import EASEScorer

    rows = pd.DataFrame(dict(zip(("user_id", "item_id"), train.nonzero(), strict=True)))
    data = from_interactions_df(rows, items=np.arange(train.shape[1]))

    def fit() -> np.ndarray:
        scorer = EASEScorer(regularization=penalty)
        scorer.train(data)
        return np.asarray(scorer.weights)

    return fit


def prepare_cornac(train: csr_array, penalty: float) -> Fit:
    from cornac.data import Dataset
    from cornac.models import EASE

    ids = [{n: n for n in range(count)} for count in train.shape]
    data = Dataset(*train.shape, *ids, (*train.nonzero(), np.ones(train.nnz)))
    return lambda: EASE(lamb=penalty, posB=False, verbose=False).fit(data).B


def compute_ndcg(weights: np.ndarray, train: csr_array, test: csr_array) -> float:
    scores = train @ np.ascontiguousarray(weights, np.float32)
    scores[train.nonzero()] = -np.inf
    top = np.argpartition(scores, -10)[:, -10:]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)
    discounts = 1 / np.log2(np.arange(10) + 2)
    relevant = np.diff(test.indptr)
    gains = np.take_along_axis(test.astype(bool).toarray(), top, 1) @ discounts
    return float(np.mean((gains / discounts.cumsum()[np.clip(relevant, 1, 10) - 1])[relevant > 0]))


if __name__ == "__main__":
    split = np.load(sys.argv[2])
    train, test = (
        csr_array(
            (np.ones(split[name].shape[1], np.float32), tuple(split[name])), tuple(split["shape"])
        )
        for name in ("train", "test")
    )
    peers = {"numpy": prepare_numpy, "lenskit": prepare_lenskit, "cornac": prepare_cornac}
    fit = peers[sys.argv[1]](train, float(split["penalty"]))
    print(json.dumps(time_fastest(lambda: compute_ndcg(fit(), train, test), 6)))
