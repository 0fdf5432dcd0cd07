"""Cohorts of players, their aggregated measures, and paired contrasts with a baseline run."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from reticent.core.ratings import Indices, Mask
from reticent.metrics.catalogue import ATTACK_MEASURES, Auc, Columns, Measure, Rate
from reticent.metrics.intervals import Estimate, Statistic

UNTYPED = "others"
_MIN_MEMBERS_FOR_TERCILES = 30
_MIN_GROUPS_FOR_CLUSTERING = 10


class Contrast(NamedTuple):
    """A cohort's measure against the same users in the baseline run. Fields are saved columns."""

    cohort: str
    measure: str
    players: int
    value: float
    baseline_value: float
    change: Estimate


def extract_columns(agents: pd.DataFrame) -> dict[str, np.ndarray]:
    """Convert the table `agents` to NumPy arrays. An outsider's `group` is −1."""
    return {
        str(name): column.to_numpy(int, na_value=-1)
        if name == "group"
        else np.asarray(column, str if name in ("user", "type") else None)
        for name, column in agents.items()
    }


def build_cohort_masks(players: Columns) -> dict[str, Mask]:
    """Return the non-empty cohorts: all, members and outsiders if a group formed, and each type."""
    is_member = players["group"] >= 0
    masks = {"all": np.ones(len(is_member), dtype=bool)}
    if is_member.any():
        masks |= {"members": is_member, "outsiders": ~is_member}
    if type_names := set(players["type"].tolist()) - {UNTYPED}:
        masks |= {name: players["type"] == name for name in (UNTYPED, *sorted(type_names))}
    return {cohort: mask for cohort, mask in masks.items() if mask.any()}


def build_size_bands(players: Columns) -> dict[str, Mask]:
    """Split the group members into terciles by their number of ratings."""
    is_member = players["group"] >= 0
    if is_member.sum() < _MIN_MEMBERS_FOR_TERCILES:
        return {}
    sizes = players["own_ratings"]
    low, high = np.quantile(sizes[is_member], (1 / 3, 2 / 3))
    masks = {
        "light": sizes <= low,
        "middling": (low < sizes) & (sizes <= high),
        "heavy": sizes > high,
    }
    return {name: is_member & mask for name, mask in masks.items() if (is_member & mask).any()}


def get_linked_clusters(players: Columns) -> Indices:
    """Return cluster labels: one for each group with linked ratings, one for each other player."""
    player_indices = np.arange(len(players["group"]))
    return np.where(players["linked"], len(player_indices) + players["group"], player_indices)


def get_interval_clusters(*runs: Columns) -> Indices:
    """Return the clusters for a confidence interval: the groups of the first run that has any.

    Members of a few large groups that share only aggregates are treated as independent.
    """
    players = next((run for run in runs if run["group"].max() >= 0), runs[0])
    if players["group"].max() + 1 >= _MIN_GROUPS_FOR_CLUSTERING:
        players = {**players, "linked": players["group"] >= 0}
    return get_linked_clusters(players)


def aggregate_cohorts(
    players: Columns, measures: Iterable[Measure], cohort_masks: dict[str, Mask]
) -> dict[str, dict[str, float]]:
    """Return the value of each measure, by cohort and then by measure name."""
    values: dict[str, dict[str, float]] = {cohort: {} for cohort in cohort_masks}
    for measure in measures:
        for cohort, mask in cohort_masks.items():
            values[cohort][measure.name] = measure.aggregate_players(players, mask).value
    return values


def aggregate_paired(measure: Measure, mask: Mask, *runs: Columns) -> list[Statistic]:
    """Aggregate `measure` in each run. Attacks sample players, so only the overlap is used."""
    if measure in ATTACK_MEASURES or isinstance(measure, Auc | Rate):
        mask = mask & ~np.isnan([run[measure.name] for run in runs]).any(axis=0)
    return [measure.aggregate_players(run, mask) for run in runs]


def compute_contrasts(
    players: Columns, baseline: Columns, measures: Iterable[Measure], cohort_masks: dict[str, Mask]
) -> Iterator[Contrast]:
    """Yield a contrast for each measure and cohort. The change is NaN if `baseline` lacks it."""
    clusters = get_interval_clusters(players, baseline)
    for measure in measures:
        for cohort, mask in cohort_masks.items():
            if measure.is_available(baseline):
                current, reference = aggregate_paired(measure, mask, players, baseline)
            else:
                current = measure.aggregate_players(players, mask)
                reference = current._replace(value=np.nan)
            change = current.subtract_paired(reference).compute_interval(clusters)
            count = int(current.sample_mask.sum())
            yield Contrast(cohort, measure.name, count, current.value, reference.value, change)
