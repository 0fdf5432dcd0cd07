"""Attribute inference over several representations."""

from dataclasses import replace

import numpy as np
import pytest
from audits import audit_measures, build_attack_dataset
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

import reticent
from reticent.attacks.attackers import detect_positives
from reticent.attacks.attribute_inference import (
    CrossValidation,
    Representation,
    build_representations,
    predict_by_ridge,
)


def test_batched_ridge_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    profiles, queries, targets = rng.random((3, 60, 5))
    masks = rng.random((60, 3)) < 0.7
    actual = predict_by_ridge(csr_array(profiles), targets, masks, csr_array(queries))
    for column, train in enumerate(masks.T):
        expected = Ridge(3).fit(profiles[train], targets[train]).predict(queries)
        np.testing.assert_allclose(actual[:, column], expected - targets[train].mean(0), atol=1e-3)


@pytest.mark.parametrize("classifier", [None, LogisticRegression()])
def test_stacking_finds_the_signal_and_ignores_own_label(classifier):
    rng = np.random.default_rng(0)
    classes = rng.integers(2, size=200)
    features = rng.normal(size=(3, 200, 4))
    features[1, :, 0] += 2 * classes
    representations = {
        name: Representation(csr_array(x), csr_array(x))
        for name, x in zip("abc", features, strict=True)
    }
    validation = CrossValidation.from_clusters(classes, np.arange(200), 0, classifier)
    scores = validation.predict_stacked(representations)
    aucs = {name: roc_auc_score(classes, values[:, 1]) for name, values in scores.items()}
    assert aucs["stacked"] > aucs["b"] - 0.01 > 0.85
    flipped = replace(validation, classes=np.where(validation.folds == 0, 1 - classes, classes))
    rows = validation.folds == 0
    np.testing.assert_allclose(
        flipped.predict_stacked(representations)["stacked"][rows],
        scores["stacked"][rows],
        atol=0.01,
    )


@pytest.mark.slow
def test_shuffled_labels_give_chance_auc(play):
    dataset = build_attack_dataset(play("exchange"))
    players = np.arange(len(dataset.user_ids))
    representations = build_representations(dataset, players, is_implicit=False)
    assert len(representations) == 7
    aucs = []
    for seed in range(40):
        classes = (np.random.default_rng(seed).permutation(players) < 50).astype(int)
        validation = CrossValidation.from_clusters(classes, dataset.clusters, seed, None)
        aucs.append(
            roc_auc_score(classes, validation.predict_stacked(representations)["stacked"][:, 1])
        )
    assert np.mean(aucs) == pytest.approx(0.5, abs=2.02 * np.std(aucs, ddof=1) / np.sqrt(40))


@pytest.mark.slow
def test_swapped_profiles_fool_only_the_clean_attacker(play):
    run = play("truthful")
    genders = run.attributes.set_index("user")["gender"]
    first, second = (users.index for _, users in genders.groupby(genders))
    count = min(len(first), len(second))
    first, second = list(first[:count]), list(second[:count])
    swaps = dict(zip(first + second, second + first, strict=True))
    swapped = run.declared.replace({"user": swaps})
    attributes = run.attributes[run.attributes["user"].isin(swaps)].set_index("user")
    attributes = attributes.reindex(run.agents["user"]).reset_index()
    tables = {"declared": swapped, "transcript": run.transcript.replace({"user": swaps})}
    run = replace(run, tables={**run.tables, **tables, "attributes": attributes})
    audit = reticent.audit(run, attacks="attribute", attributes="gender", verbose=False)
    assert audit.summary["gender_auc_clean"] < 0.4 < 0.6 < audit.summary["gender_auc"]
    assert any("clearly below 0.5" in finding for finding in audit.findings)


def test_threshold_admits_at_most_one_percent_of_negatives():
    scores = np.r_[np.arange(250.0), 247, 248]
    is_detected = detect_positives(scores, np.arange(252) >= 250)
    assert list(np.flatnonzero(is_detected)) == [248, 249, 251]
    assert not detect_positives(np.zeros(10), np.arange(10) < 5).any()


@pytest.mark.slow
def test_membership_tpr_is_near_false_positive_rate_only_when_decoys_are_credible(play):
    truthful = audit_measures(play("decoys", users__strategy="truthful"))
    assert truthful["membership_tpr"] == 1
    assert 0.005 < audit_measures(play("decoys", users__strategy="neutral"))["membership_tpr"] < 0.1
