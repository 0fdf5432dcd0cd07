"""Executing one `RunSpec`, with its audit, to a `RunResult`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from reticent.core.cache import LruCache
from reticent.core.errors import InputError
from reticent.core.progress import suppress_logging
from reticent.data.dataset import Source
from reticent.data.source import DataCache
from reticent.experiments.specs import Input, RunSpec, check_inputs
from reticent.metrics.catalogue import find_measure
from reticent.metrics.cohorts import aggregate_cohorts, build_cohort_masks
from reticent.scenarios.compatibility import adapt_to_data, describe_unused_settings
from reticent.scenarios.components import get_name
from reticent.scenarios.data import Data
from reticent.scenarios.schema import Scenario
from reticent.storage.results import Results, attach_audit

if TYPE_CHECKING:
    from reticent.attacks.audit import Audit

FAILED, NOT_CONVERGED = "failed", "not-converged"


@dataclass
class RunResult:
    """The outcome of one `RunSpec`. All fields but the last two are JSON-serialisable."""

    status: str
    """`converged`, `not-converged` or `failed`."""
    error: str | None = None
    solver: str | None = None
    audit_skip_reason: str | None = None
    """Why the audit did not run, if one was requested."""
    measures: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    """Values by arm, cohort and measure name."""
    custom_measures: list[dict[str, Any]] = field(default_factory=list)
    """The definition of each custom measure, as `Measure.to_dict` returns it."""
    by_round: dict[str, list[float]] = field(default_factory=dict)
    """A game's `gap` and mean `privacy` in each round."""
    seconds: dict[str, float] = field(default_factory=dict)
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """A game's per-player measures, shape (n_players,), from which any cohort is aggregated."""
    details: Results | None = None
    """The run's own tables and findings, if the spec is `detailed`."""

    def get_details(self) -> Results:
        assert self.details is not None, "only a detailed spec's result has details"
        return self.details


class RunContext(DataCache):
    """The inputs of a sequence of runs, and the work that they share. Not thread-safe."""

    def __init__(self, inputs: Mapping[str, Input] | None = None) -> None:
        super().__init__()
        self.inputs = {} if inputs is None else inputs
        self.source_digest: str | None = None
        """The key in `inputs` of the current run's data set, if it has been read."""

    def get_source(self, settings: Data) -> Source:
        if self.source_digest is None:
            return super().get_source(settings)
        source = self.inputs[self.source_digest]
        assert isinstance(source, Source)
        return source


def run_scenario(spec: RunSpec, context: RunContext) -> RunResult:
    """Run `spec` in this process, and let any error propagate."""
    context.source_digest = spec.source_digest
    scenario = spec.resolve_scenario(context.inputs)
    check_inputs(scenario)
    run_model = _run_game if scenario.is_game else _run_trust_model
    with nullcontext() if spec.detailed else suppress_logging():
        return run_model(spec, scenario, context)


def try_run_scenario(spec: RunSpec, context: RunContext) -> RunResult:
    """Run `spec` in this process, and return any error as a result with the status `failed`."""
    start_time = perf_counter()
    try:
        result = run_scenario(spec, context)
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit):
            raise error.__cause__ from None  # Compiled code wraps an interrupt in SystemError.
        prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        result = RunResult(FAILED, f"{prefix}{error}")
    result.seconds["cell"] = perf_counter() - start_time
    return result


def describe_skipped_audit(reason: str) -> str:
    return f"The privacy audit was skipped, because {reason}."


# The models and the attacks are imported on first use: each takes seconds, and few runs need all.
def _run_trust_model(spec: RunSpec, scenario: Scenario, context: RunContext) -> RunResult:
    from reticent.models.trust.play import play_trust

    dataset = context.get_dataset(scenario)
    adapt_to_data(scenario, dataset.scale.width, dataset.is_implicit)  # Rejects unsuitable data.
    return _build_result(spec, play_trust(scenario, dataset))


def _run_game(spec: RunSpec, scenario: Scenario, context: RunContext) -> RunResult:
    from reticent.attacks.evidence import get_audit_skip_reason
    from reticent.models.game.play import play_game

    results, columns, trace = play_game(scenario, context, detailed=spec.detailed)
    result = _build_result(spec, results)
    result.columns = dict(columns)
    result.by_round = {name: results.convergence[name].tolist() for name in ("gap", "privacy")}
    if spec.retrain and scenario.server.retrain is not None and results.summary["scored"]:
        _add_transfer(result, results, scenario, context)
    if not spec.audit and scenario.server.attacker is None and scenario.server.classifier is None:
        return result

    result.audit_skip_reason = get_audit_skip_reason(trace)
    if result.audit_skip_reason is not None:
        results.summary["findings"].append(describe_skipped_audit(result.audit_skip_reason))
        return result
    from reticent.attacks.audit import Auditor

    auditor = context.get_or_compute("auditor", scenario.seed, Auditor)
    _add_audit(result, auditor.audit_run(trace, spec.attacks, brief=True))
    return result


def _build_result(spec: RunSpec, results: Results) -> RunResult:
    summary = results.summary
    result = RunResult(
        summary["status"],
        solver=summary.get("solver"),
        custom_measures=summary.get("own_measures", []),
        seconds=dict(summary["seconds"]),
    )
    for arm, cohort, name, value in results.measures.to_numpy().tolist():
        result.measures.setdefault(arm, {}).setdefault(cohort, {})[name] = value
    overall = result.measures["run"]["all"]
    for name, value in (summary | summary.get("certificate", {})).items():
        if isinstance(value, int | float) and find_measure(name):
            overall[name] = float(value)
    if "outcome" in results.tables.get("coalitions", ()):
        overall["coalitions_gaining"] = float((results.coalitions["outcome"] == "gains").mean())
    if spec.detailed:
        summary["findings"] += describe_unused_settings([results.scenario or spec.scenario])
        result.details = results
    return result


def _add_transfer(
    result: RunResult, results: Results, scenario: Scenario, context: RunContext
) -> None:
    from reticent.transfer.datasets import TransferData
    from reticent.transfer.evaluation import evaluate_transfer

    cache = context.get_or_compute("transfer", scenario.seed, LruCache)
    columns = evaluate_transfer(TransferData.from_results(results), scenario.server.retrain, cache)
    result.columns |= columns
    measures = [measure for measure in map(find_measure, columns) if measure]
    cohorts = build_cohort_masks(result.columns)
    for cohort, values in aggregate_cohorts(result.columns, measures, cohorts).items():
        result.measures["run"][cohort] |= values
    summary = results.summary
    summary |= {name: result.measures["run"]["all"][name] for name in columns}
    value, truthful, _ = (summary[name] for name in columns)
    summary["findings"].append(
        f"Retrained on the declarations, {get_name(scenario.server.retrain)} has "
        f"{measures[-1].unit} {value:.3f} against {truthful:.3f} from true ratings."
    )


def _add_audit(result: RunResult, audit: Audit) -> None:
    from reticent.attacks.results import build_audit_results

    result.columns |= audit.columns
    by_cohort = result.measures["run"]
    for cohort, name, value, *_ in audit.estimates.to_numpy().tolist():
        by_cohort[cohort][name] = value
        if cohort in ("members", "outsiders"):
            by_cohort["all"][f"{cohort}_{name}"] = value
    if (details := result.details) is not None:
        audit_results = build_audit_results(details, {details.name: audit}, {})
        result.details = attach_audit(details, audit_results)
