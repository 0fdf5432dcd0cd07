"""The manifest, which alone decides which files of a results directory may be replaced.

Format 1 has no manifest and lacks some columns; this module reconstructs both.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reticent.core.errors import InputError
from reticent.core.files import compute_checksum, is_present
from reticent.scenarios.loading import MANIFEST_FILE, SCENARIO_FILE, SUMMARY_FILE

if TYPE_CHECKING:
    import pandas as pd

    from reticent.storage.results import Results

REPORT_FILE = "report.html"
_SUMMARY_KEYS = {"format", "kind", "name", "status", "findings", "versions", "data"}
_MANIFEST_KEYS = ("kind", "name", "files", "tables", "parts")
_UNMATCHED_CHECKSUM = ""  # Matches no content, so the file is never deleted.


class FileState(Enum):
    """How a listed file compares with its checksum, which decides what overwriting does to it."""

    UNCHANGED = auto()  # Deleted.
    UNVERIFIED = auto()  # Has no checksum: moved to a backup directory.
    MODIFIED = auto()  # Moved to a backup directory only if a new file needs its path.


def read_summary(directory: Path) -> dict[str, Any]:
    """Return the content of `summary.json`. Raise `InputError` if it is missing or invalid."""
    is_present(directory / SUMMARY_FILE)  # Reports a permission error as such.
    try:
        summary = json.loads((directory / SUMMARY_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{directory} holds no results: {SUMMARY_FILE} cannot be read.") from error
    if not isinstance(summary, dict) or not summary.keys() >= _SUMMARY_KEYS:
        raise InputError(f"{directory} holds no results: {SUMMARY_FILE} lacks required keys.")
    return summary


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest, inferred from the summary if `manifest.json` is missing or invalid.

    Its keys are `kind`, `name`, `files` (checksums by relative path), `tables` (`rows` and
    `columns` by name), and the subdirectory names `parts` and `audits`.
    """
    try:
        saved = json.loads((directory / MANIFEST_FILE).read_text(encoding="utf-8"))
        manifest = {key: saved[key] for key in _MANIFEST_KEYS}
        if "audits" in saved:
            return manifest | {"audits": saved["audits"]}
    except OSError, ValueError, KeyError, TypeError:
        manifest = _infer_manifest(directory)
    # Versions before 0.3 listed no report, figure or audit.
    figures = {
        f"figures/{path.name}": _UNMATCHED_CHECKSUM for path in directory.glob("figures/*.png")
    }
    files = {REPORT_FILE: None} | figures | manifest["files"]
    return manifest | {"files": files, "audits": ["audit"]}


def format_manifest(manifest: dict[str, Any]) -> str:
    """Return the content of `manifest.json`."""
    return json.dumps({key: manifest[key] for key in (*_MANIFEST_KEYS, "audits")}, indent=1)


def write_manifest(results: Results, stage: Path, parts: list[str]) -> None:
    """List the files of the complete staging directory `stage`, except those of its parts."""
    paths = (path.relative_to(stage) for path in sorted(stage.rglob("*")) if path.is_file())
    files = {
        path.as_posix(): compute_checksum(stage / path)
        for path in paths
        if path.parts[0] not in parts
    }
    tables = {
        name: {"rows": len(table), "columns": list(table.columns)}
        for name, table in results.tables.items()
    }
    contents = {"files": files, "tables": tables, "parts": parts, "audits": []}
    _write_json(stage, results.summary | contents)


def record_reports(stage: Path, directory: Path) -> None:
    """Write into `stage` the manifests of `directory`, updated with the reports in `stage`."""
    for report in list(stage.rglob(REPORT_FILE)):
        manifest = read_manifest(directory / report.parent.relative_to(stage))
        for name in list(filter(is_report_file, manifest["files"])):
            del manifest["files"][name]
        for path in report, *sorted(report.parent.glob("figures/*.png")):
            manifest["files"][path.relative_to(report.parent).as_posix()] = compute_checksum(path)
        _write_json(report.parent, manifest)


def mark_as_user_file(staged_path: Path) -> None:
    """Keep `staged_path` in its staged manifest, but so that overwriting never deletes it."""
    stage = next(parent for parent in staged_path.parents if (parent / MANIFEST_FILE).is_file())
    manifest = read_manifest(stage)
    manifest["files"][staged_path.relative_to(stage).as_posix()] = _UNMATCHED_CHECKSUM
    _write_json(stage, manifest)


def _write_json(stage: Path, manifest: dict[str, Any]) -> None:
    (stage / MANIFEST_FILE).write_text(format_manifest(manifest), encoding="utf-8")


def is_report_file(name: str) -> bool:
    """Return whether the manifest entry `name` is the report or one of its figures."""
    return name == REPORT_FILE or Path(name).full_match("figures/*.png")


def get_results_kind(directory: Path) -> str | None:
    """Return the kind of results in `directory`, or None if it holds none."""
    try:
        return str(read_manifest(directory)["kind"])
    except InputError:
        return None


def list_audits(directory: Path) -> list[Path]:
    """Return the audit directories that the manifest lists, oldest first."""
    paths = _iter_contained_paths(directory, read_manifest(directory)["audits"])
    return [path for path in paths if get_results_kind(path) == "audit"]


def list_managed_files(directory: Path) -> dict[Path, FileState]:
    """Return the state of each file in the manifests of `directory`, its parts and audits."""
    if get_results_kind(directory) is None:
        return {}
    manifest = read_manifest(directory)
    checksums = {directory / name: checksum for name, checksum in manifest["files"].items()}
    files = {
        path: _get_file_state(path, checksums[path])
        for path in _iter_contained_paths(directory, manifest["files"])
        if path.is_file()
    }
    if "inferred" not in manifest:
        files[directory / MANIFEST_FILE] = FileState.UNCHANGED
    # An audit describes the results that contain it, so it is removed with them.
    for subdirectory in (
        *_iter_contained_paths(directory, manifest["parts"]),
        *list_audits(directory),
    ):
        files |= list_managed_files(subdirectory)
    return files


def _get_file_state(path: Path, checksum: str | None) -> FileState:
    if checksum is None:
        return FileState.UNVERIFIED
    return FileState.UNCHANGED if checksum == compute_checksum(path) else FileState.MODIFIED


def _iter_contained_paths(directory: Path, names: Iterable[str]) -> Iterator[Path]:
    """Skip the names that involve a symbolic link or `..`, which Reticent never writes."""
    paths = (directory / name for name in names)
    return (path for path in paths if path.resolve() == path and directory in path.parents)


# The required and the optional tables of format 1, by kind of results.
_FORMAT_1_TABLES = {
    "game": (
        "measures agents convergence rounds declared private history recommendations transcript "
        "items item_rounds",
        "attributes edges coalitions courtship seasons starts responses",
    ),
    "trust": (
        "measures agents trust_predictions trust_curve trust_distribution trust_levels "
        "trust_network trust_steps",
        "",
    ),
    "comparison": ("comparison measures", "gains secrecy"),
    "audit": ("secrecy guesses", ""),
    "study": ("runs conditions measures means differences timings changes", "by_round players"),
    "reproduction": (
        "measures",
        "paper_accuracy paper_pairs paper_tolerance paper_rounds paper_exchange paper_coalition "
        "thesis_sizes thesis_accuracy thesis_overlaps thesis_distribution thesis_thresholds",
    ),
}


def _infer_manifest(directory: Path) -> dict[str, Any]:
    """List the files that format 1 saved for this kind of results, without checksums."""
    summary = read_summary(directory)
    kind = summary["kind"]
    required, optional = map(str.split, _FORMAT_1_TABLES.get(kind, ("", "")))
    tables = ["overview", *required]
    tables += [name for name in optional if (directory / f"{name}.parquet").is_file()]
    files = [SUMMARY_FILE, *(f"{name}.parquet" for name in tables)]
    exports = ["overview"]
    if kind == "study":
        exports += ["means", "differences"]
        files.append("tables/runs.csv")
    files += [f"tables/{name}.{suffix}" for name in exports for suffix in ("csv", "md", "tex")]
    if kind in ("game", "trust"):
        files.append(SCENARIO_FILE)
        with suppress(OSError):
            text = (directory / SCENARIO_FILE).read_text(encoding="utf-8", errors="replace")
            files += re.findall(r'= "(inputs/\w+\.parquet)"', text)
    return {
        "kind": kind,
        "name": summary["name"],
        "files": dict.fromkeys(files),
        "tables": dict.fromkeys(tables),
        "parts": list(summary.get("folders", {}).values()),
        "inferred": True,
    }


def read_agents_table(results: Results) -> pd.DataFrame:
    """Return a game's table `agents`. Format 1 lacks `responds`, `linked` and `epsilon`."""
    agents, settings = results.agents, results.settings
    if "responds" in agents:
        return agents

    def get_player_setting(key: str) -> pd.Series:
        default = settings[f"users.{key}"]
        return agents["type"].map(lambda name: settings.get(f"users.types.{name}.{key}", default))

    # Format 1 recorded only component names, and these lists are fixed by that version.
    is_linked = agents["group"].notna()
    if settings["mode"] == "coalition":
        coalitions = results.tables.get("coalitions")
        is_linked &= coalitions is not None and agents["group"].isin(
            coalitions["group"][coalitions["outcome"] == "gains"]
        )
    strategies = get_player_setting("strategy")
    has_epsilon = strategies.isin(["laplace", "randomised-response"])
    return agents.assign(
        responds=strategies == "best-response",
        linked=is_linked.astype(bool),
        epsilon=get_player_setting("epsilon").where(has_epsilon, float("inf")),
    )


def read_totals_table(results: Results) -> pd.DataFrame:
    """Return a game's table `totals`. In format 1 it needs a transcript of every player."""
    if "totals" in results.tables:
        return results.totals
    by_item = results.transcript.groupby(["round", "item"])["declared"]
    totals = by_item.agg(total="sum", count="size").reset_index()
    return totals if results.transcript["user"].nunique() == len(results.agents) else totals[:0]
