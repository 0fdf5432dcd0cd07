"""Re-identification of a player's declared profile from a few known items.

After Narayanan and Shmatikov, "Robust De-anonymization of Large Sparse Datasets".
"""

import numpy as np

from reticent.attacks.evidence import AttackDataset
from reticent.attacks.features import to_weights
from reticent.core.ratings import Floats, Indices, Ratings
from reticent.core.streams import create_rng
from reticent.core.threads import map_parallel

_SCORES_PER_BATCH = 2_000_000


def compute_linkage_rates(
    dataset: AttackDataset, known_item_count: int, is_implicit: bool
) -> Floats:
    """Return, for each target, the probability that the attacker picks the target's profile.

    The attacker knows `known_item_count` random true items, and scores every declared profile by
    the sum of 1 / log(1 + raters) over the known items that it has. Ties are broken at random.
    On implicit feedback it multiplies each term by the declared weight, if that links more targets.
    """
    declared, targets = dataset.view.declared, dataset.view.targets
    keys = create_rng(dataset.seed, "audit", "linkage").random(len(dataset.private))
    private = dataset.private.with_values(keys).select_users(targets)
    known = private.select_entries(private.rank_within_users(private.values) < known_item_count)
    weights = [np.ones(len(declared))]
    if is_implicit:
        weights.append(to_weights(declared).values.clip(0, 1))
    attacks = (link_profiles(known, declared.with_values(values), targets) for values in weights)
    return max(attacks, key=np.sum)


def link_profiles(known: Ratings, declared: Ratings, targets: Indices) -> Floats:
    """Return the success probability for each user of `known`, who is `targets` in `declared`."""
    rarities = (
        declared.values / np.log1p(declared.item_sums(declared.values).clip(1))[declared.items]
    )
    raters_by_item = declared.matrix(rarities).T.tocsr()
    queries = known.matrix(np.ones(len(known)))

    def link_batch(rows: Indices) -> Floats:
        scores = (queries[rows] @ raters_by_item).toarray()
        is_best = scores >= scores.max(axis=1, keepdims=True) - 1e-9
        return is_best[np.arange(len(rows)), targets[rows]] / is_best.sum(axis=1)

    batch_count = min(1 + len(targets) * declared.n_users // _SCORES_PER_BATCH, len(targets))
    return np.concatenate(
        map_parallel(link_batch, np.array_split(np.arange(len(targets)), batch_count))
    )
