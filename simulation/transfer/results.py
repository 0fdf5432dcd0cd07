"""Assembles the `Results` of retraining a model on a run, or on each run of a comparison."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from reticent.core.cache import LruCache
from reticent.core.errors import InputError
from reticent.metrics.catalogue import MEASURES, Columns
from reticent.metrics.cohorts import build_cohort_masks, extract_columns, get_interval_clusters
from reticent.metrics.formatting import format_estimates
from reticent.scenarios.components import get_name
from reticent.storage.disclosure_control import redact_settings
from reticent.storage.manifest import read_agents_table
from reticent.storage.results import SYNTHETIC_CAVEAT, Results, create_summary
from reticent.transfer.datasets import TransferData, describe_missing_corrections, select_game_runs
from reticent.transfer.evaluation import evaluate_transfer

_ESTIMATE_COLUMNS = ["scenario", "cohort", "measure", "value", "low", "high"]


def evaluate_results(source: Results, setting: Any) -> Results:
    """Retrain the model `setting`, a value of `server.retrain`, on each game of `source`."""
    runs = select_game_runs(source)
    cache = LruCache()
    rows: list[tuple] = []
    frames = []
    for name, run in runs.items():
        if run.predictions.empty:
            raise InputError(f"{name} has no held-out ratings to score. Set data.test above 0.")
        columns = evaluate_transfer(TransferData.from_results(run), setting, cache)
        agents = read_agents_table(run)
        frames.append(pd.DataFrame({"scenario": name, "user": agents["user"], **columns}))
        rows += [(name, *row) for row in _estimate_measures(extract_columns(agents), columns)]
    estimates = pd.DataFrame(rows, columns=_ESTIMATE_COLUMNS)
    overall = estimates[estimates["cohort"] == "all"]

    findings = [describe_transfer(overall, setting)]
    findings += [caveat for run in runs.values() for caveat in describe_missing_corrections(run)]
    findings += [f"{name} did not converge." for name, run in runs.items() if not run.converged]
    if source.summary["data"]["synthetic"]:
        findings.append(SYNTHETIC_CAVEAT)
    values = {
        name: dict(zip(table["measure"], table["value"], strict=True))
        for name, table in overall.groupby("scenario", sort=False)
    }
    summary = create_summary("evaluation", f"evaluation of {source.name}") | {
        "findings": findings,
        "model": get_name(setting),
        **({} if source.parts else values[source.name]),
        "scenarios": values,
        "data": source.summary["data"],
        "settings": {name: redact_settings(run.settings) for name, run in runs.items()},
    }
    tables = {
        "overview": _build_overview(overall),
        "transfer": estimates,
        "players": pd.concat(frames, ignore_index=True),
    }
    return Results(summary, tables)


def _estimate_measures(players: Columns, retrained: Mapping[str, np.ndarray]) -> Iterator[tuple]:
    """Yield the retrained model's measures, then the same loss under the game's recommender."""
    columns = {**players, **retrained}
    measure = MEASURES[next(iter(retrained))]
    names = [*retrained, f"{measure.name.removeprefix('retrained_')}_lost"]
    clusters = get_interval_clusters(players)
    for cohort, mask in build_cohort_masks(players).items():
        for name in filter(columns.__contains__, names):
            statistic = measure.aggregate_players(columns | {measure.name: columns[name]}, mask)
            if statistic.sample_mask.any():
                yield cohort, name, *statistic.compute_interval(clusters)


def _build_overview(estimates: pd.DataFrame) -> pd.DataFrame:
    columns = {}
    for name, rows in estimates.groupby("measure", sort=False):
        margins = rows["high"] - rows["value"] if str(name).endswith("_lost") else np.nan
        columns[name] = pd.Series(format_estimates(rows["value"], margins), rows["scenario"])
    return (
        pd.DataFrame(columns).reindex(estimates["scenario"].unique()).reset_index(names="scenario")
    )


def describe_transfer(estimates: pd.DataFrame, setting: Any) -> str:
    """State the retrained model's loss, or its range over the scenarios of `estimates`."""
    losses = estimates[estimates["measure"].str.fullmatch("retrained_.*_lost")]
    if losses.empty:
        return "No player has a relevant held-out item, so nDCG is not measured."
    extremes = losses.loc[list(dict.fromkeys([losses["value"].idxmin(), losses["value"].idxmax()]))]
    figures = format_estimates(extremes["value"], extremes["high"] - extremes["value"])
    if len(losses) > 1:
        figures = [
            f"{text} ({name})" for text, name in zip(figures, extremes["scenario"], strict=True)
        ]
    unit = MEASURES[losses["measure"].iloc[0]].unit
    return (
        f"Retrained on the declarations instead of true ratings, {get_name(setting)} loses "
        f"{' to '.join(figures)} of {unit}."
    )
