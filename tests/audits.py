"""Helpers that audit a run's results."""

from reticent.attacks.audit import Auditor
from reticent.attacks.evidence import AttackDataset
from reticent.models.game.trace import GameTrace


def build_attack_dataset(results):
    return AttackDataset.from_trace(GameTrace.from_results(results))


def audit_measures(results):
    """Return a brief audit's values by measure, prefixed by any cohort other than `all`."""
    estimates = Auditor().audit_run(GameTrace.from_results(results), brief=True).estimates
    names = (estimates["cohort"] + "_" + estimates["measure"]).str.removeprefix("all_")
    return dict(zip(names, estimates["value"], strict=True))
