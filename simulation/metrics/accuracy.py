"""Rating prediction accuracy (Eq. 24 and 25) and top-N ranking quality on held-out data.

Top-N lists are arrays of item indices, shape (n_players, N), padded with −1.
"""

import numpy as np

from reticent.core.ratings import Floats, Indices, Mask, Ratings, Scale
from reticent.metrics.catalogue import ACCURACY_MEASURES


def is_relevant(ratings: Floats, scale: Scale) -> Mask:
    """Return whether each rating lies in the top quarter of `scale`."""
    return ratings >= scale.high - scale.width * (0.25 + 1e-9)


def resembles_ratings(predictions: Floats, ratings: Floats, scale: Scale) -> bool:
    """Return whether `predictions` err by less than half the scale, as even a constant does."""
    return bool(np.abs(predictions - ratings).sum() <= len(ratings) * scale.width / 2)


def divide_or_nan(numerator: Floats | Indices, denominator: Floats | Indices) -> Floats:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_player_accuracy(
    predictions: Floats, held_out: Ratings, scale: Scale
) -> dict[str, np.ndarray]:
    """Return each player's `ACCURACY` measures and their weights. An undefined value is NaN."""
    errors = np.abs(np.clip(predictions, *scale) - held_out.values)
    relevant = is_relevant(held_out.values, scale)
    recommended = is_relevant(predictions, scale)
    hit_counts = held_out.user_sums(relevant & recommended)
    relevant_counts = held_out.user_sums(relevant)
    recommended_counts = held_out.user_sums(recommended)
    return {
        "held_out": held_out.sizes,
        "liked": relevant_counts.astype(int),
        "recommended": recommended_counts.astype(int),
        "mae": divide_or_nan(held_out.user_sums(errors), held_out.sizes),
        "rmse": np.sqrt(divide_or_nan(held_out.user_sums(errors**2), held_out.sizes)),
        "precision": divide_or_nan(hit_counts, recommended_counts),
        "recall": divide_or_nan(hit_counts, relevant_counts),
        "f1": divide_or_nan(2 * hit_counts, relevant_counts + recommended_counts),
    }


def compute_accuracy(predictions: Floats, held_out: Ratings, scale: Scale) -> dict[str, float]:
    """Return the `ACCURACY` measures over all players."""
    columns = compute_player_accuracy(predictions, held_out, scale)
    mask = np.ones(held_out.n_users, dtype=bool)
    return {
        measure.name: measure.aggregate_players(columns, mask).value
        for measure in ACCURACY_MEASURES
    }


def compute_player_ranking(
    top_items: Indices, relevant: Ratings, item_popularity: Floats
) -> dict[str, np.ndarray]:
    """Return each player's `RANKING` measures. With no `relevant` item, nDCG and recall are NaN.

    `item_popularity`, shape (n_items,), is the fraction of users who have each item.
    """
    is_listed = top_items >= 0
    relevant_keys = np.r_[relevant.keys, -1]  # The sentinel matches no listed item.
    listed_keys = np.arange(len(top_items))[:, None] * relevant.n_items + top_items
    matched_keys = relevant_keys[np.searchsorted(relevant_keys[:-1], listed_keys)]
    hits = is_listed & (matched_keys == listed_keys)
    discounts = 1 / np.log2(np.arange(top_items.shape[1]) + 2)
    ideal_dcg = np.r_[0, discounts.cumsum()][np.minimum(relevant.sizes, len(discounts))]
    popularity_sums = (item_popularity[top_items] * is_listed).sum(axis=1)
    return {
        "ndcg": divide_or_nan((hits * discounts).sum(axis=1), ideal_dcg),
        "top_recall": divide_or_nan(hits.sum(axis=1), relevant.sizes),
        "top_popularity": divide_or_nan(popularity_sums, is_listed.sum(axis=1)),
    }


def compute_catalogue_coverage(top_items: Indices, n_items: int) -> float:
    return np.count_nonzero(np.bincount(top_items[top_items >= 0])) / n_items


def recommend_popular_items(rater_counts: Floats, rated: Ratings, length: int) -> Indices:
    """Return top-N lists of the most popular items not in `rated`, with ties broken by index."""
    ranking = np.argsort(-rater_counts, kind="stable")
    rank_keys = rated.keys - rated.items + np.argsort(ranking)[rated.items]
    # A rated item with k unrated items ranked above it shifts list positions k onwards by one.
    rated_above = np.arange(len(rated)) - rated.offsets[rated.users]
    unrated_above = np.sort(rank_keys) % rated.n_items - rated_above
    position_keys = (rated.users.astype(np.int64) * length + unrated_above)[unrated_above < length]
    skip_counts = np.bincount(position_keys, minlength=rated.n_users * length).reshape(-1, length)
    ranks = skip_counts.cumsum(axis=1) + np.arange(length)
    return np.r_[ranking, -1][np.minimum(ranks, len(ranking))]
