"""Statistical disclosure control: a shared report reveals no true rating, user id or local path."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from reticent.scenarios.loading import find_shipped_files, read_toml
from reticent.scenarios.schema import Scenario
from reticent.storage.results import LazyTables, Results

MIN_RATER_COUNT = 10
"""An item's true mean is displayed only if it averages at least this many ratings."""
_MIN_PLAYER_COUNT = 20
"""Among fewer players, an unlabelled point can still be re-identified."""

_USER_ID_KEY = "trust.focus"
_NUMERIC_KEY_SUFFIXES = (".scale", "uniform", ".levels", ".missing", ".tolerance")
# Format 1 quoted errors and settings within its findings, and saved them in no separate field.
_FORMAT_1_QUOTATION = re.compile(
    r"(?<=has each error\.) The first: .*|(?<=^Settings were changed): .*", re.S
)


def redact_value(key: str, value: Any) -> str:
    """Return a setting's value as text without data rows, user ids or directory names."""
    if key == _USER_ID_KEY:
        return "not shown"
    if isinstance(value, list | tuple | dict):
        is_numeric = key.endswith(_NUMERIC_KEY_SUFFIXES)
        return str(value) if is_numeric else f"{len(value):,} listed, not shown"
    if hasattr(value, "shape") and value.shape:
        return "a table, not shown"
    if isinstance(value, bool):
        return str(value).lower()
    # The ellipsis keeps a local path distinct from the name of a downloadable data set.
    return re.sub(r".*[/\\]", "…/", str(getattr(value, "__name__", value)))


def redact_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the redacted values of the settings that affect a run."""
    # Not validated: saved settings may name a custom mode that must not be imported.
    scenario = Scenario.model_construct(mode=settings.get("mode", ""))
    unused: tuple[str, ...] = ("trust.",) if scenario.is_game else ("server.", "users.", "run.")
    if not scenario.is_cooperative:
        unused += ("cooperation.",)
    if settings.get("data.source") != "synthetic":
        unused += ("data.synthetic.",)
    return {
        key: redact_value(key, value)
        for key, value in settings.items()
        if not key.startswith(unused) and key not in ("name", _USER_ID_KEY) and value != []
    }


def redact_results(results: Results) -> Results:
    """Replace grid values that may name users or files with pseudonyms such as `list 1`."""
    pseudonyms = {
        key: {
            str(value): f"{category} {number}"
            for number, value in enumerate(results.conditions[key].dropna().unique(), start=1)
            if (category := _classify_sensitive_value(key, str(value)))
        }
        for key in results.summary.get("dials", ())
    }

    def redact_table(name: str) -> pd.DataFrame:
        table = results.tables[name]
        keys = [key for key in pseudonyms if pseudonyms[key] and key in table]
        return table.assign(
            **{key: table[key].astype("str").replace(pseudonyms[key]) for key in keys}
        )

    tables = LazyTables({name: partial(redact_table, name) for name in results.tables})
    findings = [_FORMAT_1_QUOTATION.sub("", finding) for finding in results.findings]
    return replace(results, summary=results.summary | {"findings": findings}, tables=tables)


def _classify_sensitive_value(key: str, text: str) -> str | None:
    if key == _USER_ID_KEY:
        return "user"
    if text.startswith(("[", "{")):  # The table `conditions` stores lists and tables as text.
        return None if key.endswith(_NUMERIC_KEY_SUFFIXES) else "list"
    return "file" if re.search(r"[/\\]", text) else None


def is_fictional(results: Results) -> bool:
    """Return whether the ratings are synthetic, or those of the shipped two-player example."""
    if results.parts:
        return all(map(is_fictional, results.parts.values()))
    example = read_toml(find_shipped_files()["two-players"])["data"]["source"]
    return results.settings.get("data.source") in ("synthetic", example)


def can_plot_players(results: Results) -> bool:
    """Return whether individual players may be plotted as unlabelled points."""
    if results.parts:
        runs = (run for run in results.parts.values() if "agents" in run.tables)
        return all(map(can_plot_players, runs))
    return results.summary["players"] >= _MIN_PLAYER_COUNT or is_fictional(results)


def select_publishable_items(results: Results, min_raters: int = MIN_RATER_COUNT) -> pd.DataFrame:
    """Return the items whose true mean reveals no rating, as a mean at either bound would."""
    items = results.items
    low, high = results.summary["data"]["scale"]
    is_interior = items["true_mean"].between(low + 1e-9, high - 1e-9)
    return items[(items["raters"] >= min_raters) & (is_interior | (min_raters <= 1))]
