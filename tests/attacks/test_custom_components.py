"""An audit's results depend on what a component does, not on its identity or name."""

import numpy as np
import pytest

import reticent
from reticent.agents.recommenders.formula import Calibrated

pytestmark = pytest.mark.slow
COMPILED = {"run.solver": "compiled"}


class ShrinkingAttacker:
    def __init__(self, weight):
        self.weight = weight

    def fit(self, features, ratings):
        pass

    def predict(self, features):
        return self.weight * features.get("declared", features["item_level"]).to_numpy()


class Renamed(Calibrated):
    pass


def audit_scenario(scenario, overrides):
    results = reticent.run(scenario, overrides=COMPILED | overrides, verbose=False)
    return reticent.audit(results, verbose=False)


def test_each_attacker_instance_gets_its_own_leakage():
    weights = np.linspace(0.05, 1, 24)
    study = {
        "scenarios": ["truthful"],
        "settings": {"data.players": 60},
        "grid": {"server.attacker": [ShrinkingAttacker(weight) for weight in weights]},
    }
    runs = reticent.sweep(study, workers=2, verbose=False).runs
    # On true ratings the squared error is proportional to (1 − weight)².
    relative_errors = (1 - runs["leakage"]) / (1 - runs["leakage"][0])
    np.testing.assert_allclose(relative_errors, ((1 - weights) / 0.95) ** 2, atol=1e-6)


def test_binding_row_attack_ignores_how_recommender_is_named():
    path = f"{Calibrated.__module__}:Calibrated"
    audits = [
        audit_scenario("selfish", {"server.protocol": "open", "server.recommender": recommender})
        for recommender in ("calibrated", path, Calibrated, Renamed)
    ]
    assert len({audit.summary["leakage_transcript"] for audit in audits}) == 1


def test_epsilon_adds_up_over_an_exchange():
    keys = {"mode": "exchange", "cooperation.size": 6, "users.epsilon": 1.0}
    estimates = audit_scenario("laplace", keys).secrecy.query("measure == 'epsilon_rating'")
    by_cohort = estimates.set_index("cohort")["high"].to_dict()
    assert by_cohort == pytest.approx({"all": 6, "members": 6, "outsiders": 1})
