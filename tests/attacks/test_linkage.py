"""Re-identification from known items."""

import tracemalloc

import numpy as np
import pytest
from audits import audit_measures

from reticent.attacks.linkage import link_profiles
from reticent.core.ratings import Ratings


def build_lists(lists, item_count):
    users = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    items = np.concatenate(lists)
    return Ratings.from_triples(users, items, np.ones(len(items)), len(lists), item_count)


def test_rare_items_outweigh_common_ones_and_ties_are_shared():
    declared = build_lists([[0], [1], [1, 2], [1, 2], [1]], 4)
    known = build_lists([[0, 1], [0, 1], [2], [3]], 4)
    assert list(link_profiles(known, declared, np.arange(4))) == [1, 0, 0.5, 0.2]


@pytest.mark.slow
def test_memory_is_bounded_for_many_users():
    lists = np.random.default_rng(0).integers(50, size=(100_000, 1)) + np.arange(4)
    declared, targets = build_lists(lists, 60), np.arange(500)
    tracemalloc.start()
    link_profiles(declared.select_users(targets), declared, targets)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(targets) * declared.n_users / 2


@pytest.mark.slow
def test_only_changing_the_item_list_lowers_linkage(play):
    rates = {
        name: audit_measures(play(name))["linkage_rate"] for name in ("selfish", "noise", "cover")
    }
    assert rates["selfish"] == rates["noise"] > 0.6
    assert rates["cover"] < 1 / 6 + 0.03


def test_decoys_with_weight_zero_do_not_lower_linkage(play):
    with_decoys, without = (
        audit_measures(play("decoys", users__strategy="truthful", users__decoys=count))
        for count in (1, 0)
    )
    assert with_decoys["linkage_rate"] == pytest.approx(without["linkage_rate"], abs=0.03)
