import gc
import weakref
from dataclasses import replace

import mesa
import numpy as np
import pytest
import trust_reference as reference
from trust_fixtures import load_inputs, run_model

from reticent.core.ratings import Ratings
from reticent.models.trust.model import infer_mutual_trust


@pytest.fixture(scope="module")
def inputs():
    return load_inputs({"trust.privacy": 0.5, "trust.user_privacy": [["1", 0.9]]})


@pytest.fixture(scope="module")
def model(inputs):
    return run_model(*inputs)


def collect_references(root, visited):
    """Return the objects reachable from `root` without passing through the Mesa model."""
    if id(root) not in visited and not isinstance(root, mesa.Model | type):
        visited[id(root)] = root
        if isinstance(root, list | tuple):
            children = root
        elif isinstance(root, np.ndarray):
            children = [root.base]
        else:
            children = getattr(root, "__dict__", {}).values()
        for child in children:
            collect_references(child, visited)
    return visited.values()


def test_the_server_references_only_the_ratings_that_it_received(inputs, model):
    _, dataset = inputs
    references = list(collect_references(model.server, {}))
    rating_ids = {id(value) for value in references if isinstance(value, Ratings)}
    assert rating_ids == {id(model.server.received), id(model.server.graph)}
    for array in (value for value in references if isinstance(value, np.ndarray)):
        assert not np.shares_memory(array, dataset.train.values)
    assert model.server.settings.user_privacy is None
    expected = dataset.train.sizes // 2
    user = dataset.users.get_loc("1")
    expected[user] = dataset.train.sizes[user] // 10
    np.testing.assert_array_equal(model.server.received.sizes, expected)


def test_ratings_hidden_from_the_server_do_not_affect_trust(inputs, model):
    scenario, dataset = inputs
    train = dataset.train
    is_hidden = np.isnan(reference.to_dense(model.server.received)[train.users, train.items])

    def fit_inverted(mask):
        values = np.where(mask, 6 - train.values, train.values)
        changed = replace(dataset, train=train.with_values(values), test=train)
        return run_model(scenario, changed).population.inferred.owner_factors

    expected = model.population.inferred.owner_factors
    np.testing.assert_array_equal(fit_inverted(is_hidden), expected)
    assert (fit_inverted(~is_hidden) != expected).any()


def test_individual_agents_agree_with_the_batch_kernel(inputs, model):
    scenario, dataset = inputs
    assert len(model.agents) == len(dataset.users) + 1
    batch, _ = model.population.policy.predict(dataset.test, scenario.trust, dataset.scale)
    for viewer in model.users[:5]:
        visible = np.full((len(dataset.users), len(dataset.items)), np.nan)
        for owner in model.users:
            items, values = owner.select_visible(viewer)
            visible[owner.index, items] = values
            assert len(items) <= (1 - owner.compute_privacy(viewer)) * len(owner.items) + 1e-9
        rows = dataset.test.get_slice(viewer.index)
        items = dataset.test.items[rows]
        expected, _ = reference.predict(visible, viewer.index, items, scenario.trust, dataset.scale)
        np.testing.assert_allclose(batch[rows], expected, atol=1e-10)
        np.testing.assert_allclose(viewer.predict(items[::-1]), expected[::-1], atol=1e-10)
    with pytest.raises(IndexError):
        model.users[0].predict(np.array([len(dataset.items)]))


def test_users_see_all_their_own_ratings_at_privacy_1():
    for user in run_model(*load_inputs({"trust.privacy": 1})).users:
        np.testing.assert_array_equal(user.select_visible(user), (user.items, user.private))


def test_visibility_follows_the_owners_trust_in_the_viewer():
    ratings = [[user, item, 1 + (user * item) % 5] for user in range(60) for item in range(20)]
    edges = [[truster, trusted] for truster in range(5, 60) for trusted in range(5)]
    overrides = {"data.source": ratings, "data.trust": edges, "trust.friend_floor": False}
    scenario, dataset = load_inputs(overrides | {"trust.privacy": 0.5, "trust.threshold": 0.5})
    model = run_model(scenario, dataset)
    trusted, truster = (model.users[dataset.users.get_loc(user)] for user in ("0", "30"))
    assert truster.compute_trust(trusted) > 0.7 and trusted.compute_trust(truster) < 0.4
    assert len(truster.select_visible(trusted)[0]) > len(truster.items) / 2
    assert len(trusted.select_visible(truster)[0]) < len(trusted.items) / 2


def test_the_mean_threshold_is_the_mean_trust_over_pairs(model):
    inferred = model.population.inferred
    trust = 1 / (1 + np.exp(-inferred.owner_factors @ inferred.viewer_factors.T))
    expected = trust[~np.eye(len(trust), dtype=bool)].mean()
    assert model.population.default_threshold == pytest.approx(expected, abs=1e-6)


def test_a_finished_model_is_garbage_collected(inputs):
    model_reference = weakref.ref(run_model(*inputs))
    gc.collect()
    assert model_reference() is None


def test_mutual_trust_is_the_minimum_and_ignores_held_out_ratings(inputs, model):
    scenario, dataset = inputs
    users = np.arange(0, 99, 3)
    candidates = np.arange(1, 33)
    player = np.zeros(32, dtype=int)
    forward = model.population.policy.compute_trust(player, users[candidates])
    backward = model.population.policy.compute_trust(users[candidates], player)
    assert (forward != backward).any()
    changed = replace(dataset, test=dataset.test.with_values(6 - dataset.test.values))
    mutual = infer_mutual_trust(scenario, changed, users)(0, candidates)
    np.testing.assert_array_equal(mutual, np.minimum(forward, backward))
