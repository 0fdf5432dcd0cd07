"""The claims of docs/audit.md that one run on MovieLens can check."""

import pytest
from audits import audit_measures

import reticent

pytestmark = pytest.mark.slow


@pytest.fixture
def play_100k(play, real_data):
    return lambda scenario: play(scenario, data__source=str(real_data / "ml-100k"))


def test_attackers_match_reference_on_100k(play_100k):
    truthful = reticent.audit(play_100k("truthful"), attributes="gender", verbose=False).summary
    assert truthful["leakage"] > 0.99
    assert truthful["gender_auc_true"] >= 0.76
    assert truthful["gender_auc_shuffled"] == pytest.approx(0.5, abs=0.06)
    assert abs(audit_measures(play_100k("neutral"))["leakage"]) < 0.02


def test_gender_is_inferred_from_true_ratings_of_1m(play, real_data):
    run = play("truthful", data__source=str(real_data / "ml-1m"))
    assert audit_measures(run)["gender_auc_true"] >= 0.85


def test_cover_hides_gender_at_low_mae_cost(play_100k):
    cover = play_100k("cover")
    measures = audit_measures(cover)
    assert measures["gender_auc"] <= 0.60
    assert measures["linkage_rate"] == pytest.approx(0.08, abs=0.02)
    assert cover.summary["mae"] <= play_100k("selfish").summary["mae"] + 0.05


def test_tailored_loses_little_at_low_leakage(play_100k):
    run = play_100k("tailored")
    assert audit_measures(run)["leakage"] <= 0.3
    assert run.summary["mae"] <= run.summary["truthful"]["mae"] + 0.02


def test_masking_removes_transcript_leakage(play, real_data):
    masked, unmasked = (
        audit_measures(play(data__source=str(real_data / "ml-100k"), server__protocol=protocol))
        for protocol in ("masked", "open")
    )
    assert masked["leakage_transcript"] < masked["leakage"] + 0.03
    assert unmasked["leakage_transcript"] > 0.54


def test_model_based_attack_and_linkage_on_100k(play, real_data):
    measures = audit_measures(
        play("free", data__source=str(real_data / "ml-100k"), users__tolerance=0.015)
    )
    assert measures["leakage"] > 0.315  # It is 0.302 without the model-based features.
    assert measures["linkage_rate"] == pytest.approx(0.89, abs=0.02)
