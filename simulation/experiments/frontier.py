"""The privacy–utility trade-off as tables, for comparisons and for studies."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from reticent.core.errors import InputError, format_suggestion
from reticent.experiments.curves import (
    SELFISH_CURVE,
    Axes,
    interpolate_loss,
    is_on_selfish_curve,
    match_leakage,
)
from reticent.metrics.catalogue import MEASURES, Columns
from reticent.metrics.cohorts import (
    build_cohort_masks,
    build_size_bands,
    compute_contrasts,
    get_interval_clusters,
)
from reticent.metrics.formatting import format_grid_points
from reticent.metrics.intervals import estimate_means
from reticent.storage.results import Results

if TYPE_CHECKING:
    from reticent.experiments.design import Layout

Row = dict[str, Any]

_LEAKAGE_MEASURES = ["leakage", "leakage_transcript", "membership_auc"]
_INTERVAL_COLUMNS = {
    "change": ["low", "high"],
    "leakage": ["leakage_low", "leakage_high"],
    "loss": ["loss_low", "loss_high"],
}
_TABLE_SCHEMAS = {  # The key columns within a condition, and the columns with an interval.
    "by_size": (["measure", "cohort"], ["change"]),
    "same_leakage": (["curve", "cohort"], ["change"]),
    "points": ([], ["leakage", "loss"]),
}


def build_tradeoff_tables(
    layout: Layout, read_columns: Callable[[int, int], Columns], axes: Axes, *, over_players: bool
) -> dict[str, pd.DataFrame]:
    """Build those of the tables `by_size`, `same_leakage` and `points` that have rows.

    Parameters
    ----------
    layout
        The conditions, their baselines and the points of the reference curves.
    read_columns
        Returns a run's per-player columns, given its index in `[*conditions, *curve_points]` and
        its replicate.
    axes
        The measures of leakage and of accuracy loss.
    over_players
        Whether the confidence intervals are over the players of a single replicate. Otherwise
        each value is a mean over the replicates, with its interval over those.
    """
    rows: dict[str, list[Row]] = defaultdict(list)
    for replicate in range(layout.replicate_count):
        for name, index, row in _iter_rows(layout, read_columns, replicate, axes):
            rows[name].append({"index": index, **row})

    labels = layout.build_labels()
    curve_labels = pd.DataFrame(
        {"scenario": scenario.name, "is_curve": True, **point}
        for scenario, point in layout.curve_points
    )
    point_labels = pd.concat([labels.assign(is_curve=False), curve_labels], ignore_index=True)
    tables = {}
    for name, (keys, estimated) in _TABLE_SCHEMAS.items():
        if name not in rows:
            continue
        table = pd.DataFrame(rows[name]).set_index("index")
        if not over_players:
            table = _average_replicates(table, keys, estimated, layout.replicate_count)
        table = table.drop(columns="interpolation_error", errors="ignore").sort_index(kind="stable")
        if name == "same_leakage":
            selfish = layout.curve_points[0].scenario
            is_selfish = np.array(
                [is_on_selfish_curve(scenario, selfish) for scenario, _ in layout.conditions]
            )
            table["on_curve"] = is_selfish[table.index] & (table["curve"] == SELFISH_CURVE)
        row_labels = (point_labels if name == "points" else labels).loc[table.index]
        tables[name] = pd.concat([row_labels, table], axis=1).reset_index(drop=True)
    return tables


def compute_point(players: Columns, axes: Axes) -> Row | None:
    """Return a run's `leakage` and `loss` with intervals over players, or None if it lacks one."""
    if not all(measure.is_available(players) for measure in axes):
        return None
    everyone = build_cohort_masks(players)["all"]
    clusters = get_interval_clusters(players)
    point: Row = {}
    for name, measure in axes._asdict().items():
        estimate = measure.aggregate_players(players, everyone).compute_interval(clusters)
        if np.isnan(estimate.value):
            return None
        point.update(zip([name, *_INTERVAL_COLUMNS[name]], estimate, strict=True))
    return point


def has_same_players(first: Columns, second: Columns) -> bool:
    return bool(first and second) and np.array_equal(first["user"], second["user"])


def _iter_rows(
    layout: Layout, read_columns: Callable[[int, int], Columns], replicate: int, axes: Axes
) -> Iterator[tuple[str, int, Row]]:
    """Yield each row of one replicate, after its table's name and its run's index."""
    curves: dict[str, list[Columns]] = defaultdict(list)
    for index, (scenario, _) in enumerate(layout.curve_points, len(layout.conditions)):
        players = read_columns(index, replicate)
        if point := compute_point(players, axes):
            curves[scenario.name].append(players)
            yield "points", index, point
    for index, (scenario, _) in enumerate(layout.conditions):
        if not (layout.is_audited or scenario.is_cooperative):
            continue
        players = read_columns(index, replicate)
        if (baseline := layout.baselines[index]) is not None:
            for row in _iter_size_rows(players, read_columns(baseline, replicate), axes):
                yield "by_size", index, row
        if point := compute_point(players, axes):
            yield "points", index, point
            for name, curve in curves.items():
                for row in _iter_matched_rows(players, curve, axes):
                    yield "same_leakage", index, {"curve": name, **row}


def _iter_size_rows(players: Columns, baseline: Columns, axes: Axes) -> Iterator[Row]:
    """Yield the group members' changes from the baseline, by tercile of profile size."""
    if not has_same_players(players, baseline):
        return
    bands = build_size_bands(players)
    measures = [*axes, MEASURES["own_privacy_per_rating"]]
    available = [measure for measure in measures if measure.is_available(players)]
    for contrast in compute_contrasts(players, baseline, available, bands):
        change, low, high = contrast.change
        ratings = np.median(players["own_ratings"][bands[contrast.cohort]])
        yield contrast._asdict() | {"change": change, "low": low, "high": high, "ratings": ratings}


def _iter_matched_rows(players: Columns, curve: list[Columns], axes: Axes) -> Iterator[Row]:
    if not has_same_players(players, curve[0]):
        return
    for cohort, mask in build_cohort_masks(players).items():
        matched = match_leakage(players, curve, axes, mask)
        change, low, high = matched.change.compute_interval(get_interval_clusters(players))
        error = matched.interpolation_error
        interval = {"change": change, "low": low - error, "high": high + error}
        yield {"cohort": cohort, "players": int(mask.sum())} | matched._asdict() | interval


def _average_replicates(
    table: pd.DataFrame, keys: list[str], estimated: list[str], replicate_count: int
) -> pd.DataFrame:
    """Average rows over replicates. A value is NaN if any replicate's is, as beyond a curve."""
    bounds = [column for name in estimated for column in _INTERVAL_COLUMNS[name]]
    groups = table.drop(columns=bounds).groupby(["index", *keys], sort=False)
    means = groups.mean(skipna=False).assign(replicates=groups.size())
    for name in estimated:
        samples = np.full((len(means), replicate_count), np.nan)
        samples[groups.ngroup(), groups.cumcount()] = table[name]
        margin = estimate_means(samples)["high"] - means[name] + means.get("interpolation_error", 0)
        low, high = _INTERVAL_COLUMNS[name]
        means[low] = means[name] - margin
        means[high] = means[name] + margin
    return means.reset_index(keys)


def loss_at_leakage(
    results: Results, leakage: float | None = None, cohort: str = "all"
) -> pd.DataFrame:
    """Interpolate the accuracy that each mechanism of an audited study loses at one leakage.

    Each replicate's curve is a monotone cubic, as in `same_leakage`, and is never extrapolated.

    Parameters
    ----------
    results
        An audited study with a numeric grid key.
    leakage
        The level to evaluate at. The default is 0.3, or on implicit feedback an AUC of 0.83.
    cohort
        The players whose leakage and loss are used.

    Returns
    -------
    pandas.DataFrame
        `mechanism`, `scenario`, the leakage `measure`, and the mean `loss` with its 95% confidence
        interval from `low` to `high`. Every replicate must span `leakage` to yield a row.
    """
    level = get_default_leakage(results) if leakage is None else leakage
    rows = []
    for name, runs in iter_mechanisms(results, cohort):
        for measure in runs.columns.intersection(_LEAKAGE_MEASURES):
            losses = [
                interpolate_loss(curve[measure].tolist(), curve["loss"].tolist(), level)
                if level <= curve[measure].max()
                else np.nan
                for _, curve in runs.dropna(subset=measure).groupby("replicate")
            ]
            if losses and not np.isnan(losses).any():
                estimate = estimate_means(np.array(losses))
                values = [float(estimate[key]) for key in ("mean", "low", "high")]
                rows.append((name, runs["scenario"].iloc[0], measure, *values))
    return pd.DataFrame(rows, columns=["mechanism", "scenario", "measure", "loss", "low", "high"])


def get_default_leakage(results: Results) -> float:
    return 0.83 if "membership_auc" in results.tables["runs"] else 0.3


def iter_mechanisms(results: Results, cohort: str = "all") -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each mechanism's name and its runs, with their accuracy `loss` and their `dial`.

    `dial` is the numeric grid key with the most values. The other keys distinguish mechanisms.
    """
    table, grid_columns = results.measures, results.summary["dials"]
    cohorts = table["cohort"].unique()
    if cohort not in cohorts:
        hint = format_suggestion(cohort, cohorts)
        raise InputError(f"These results have no cohort '{cohort}'. {hint}")
    table = table[table["cohort"] == cohort]
    keys = ["scenario", *grid_columns, "replicate"]
    cells = table.groupby(keys, sort=False, dropna=False).ngroup()
    values = table.assign(cell=cells).pivot(index="cell", columns=["arm", "name"], values="value")
    runs = table[keys].groupby(cells).first().join(values["run"])
    uses_mae = "mae" in runs and "ndcg_lost" not in results.summary.get("axes", ())
    if ("truthful", "mae" if uses_mae else "ndcg") not in values:
        return
    runs["loss"] = runs["mae"] - values["truthful", "mae"] if uses_mae else runs["ndcg_lost"]
    for scenario, group in runs.dropna(subset="loss").groupby("scenario", sort=False):
        varied = [key for key in grid_columns if group[key].nunique() > 1]
        numeric = [key for key in varied if group[key].dtype.kind in "if"]
        parameter = max(numeric, key=lambda key: group[key].nunique(), default=None)
        settings = format_grid_points(group, [key for key in varied if key != parameter])
        names = np.array([f"{scenario}, {text}" if text else str(scenario) for text in settings])
        labelled = group.assign(dial=group[parameter] if parameter else 0)
        for name, curve in labelled.groupby(names, sort=False):
            yield str(name), curve
