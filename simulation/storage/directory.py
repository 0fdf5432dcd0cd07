"""The results directory: a summary, rerun files, Parquet tables and a subdirectory per part."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException

from reticent.core.errors import InputError
from reticent.core.files import compute_checksum, is_readable_file
from reticent.scenarios.loading import (
    SCENARIO_FILE,
    SUMMARY_FILE,
    flatten_keys,
    migrate_scenario,
    read_toml,
)
from reticent.scenarios.writing import STUDY_FILE
from reticent.storage.manifest import read_manifest, read_summary, write_manifest
from reticent.storage.results import FORMAT, LazyTables, Results

log = logging.getLogger(__name__)

# Reticent's subdirectories, and the device names of Windows.
_RESERVED = re.compile(r"figures|tables|inputs|audit(-\d+)?|con|prn|aux|nul|(com|lpt)\d", re.I)
_RERUN_FILE = re.compile(rf"{SCENARIO_FILE}|{STUDY_FILE}|inputs/[^/]+|[^/].*\.py")


def format_summary(summary: Mapping[str, Any]) -> str:
    """Return `summary` as strict JSON, in which a NaN or infinite value is null."""

    def to_json_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: to_json_value(element) for key, element in value.items()}
        if isinstance(value, list | tuple):
            return [to_json_value(element) for element in value]
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(to_json_value(summary), indent=2, allow_nan=False) + "\n"


def get_part_directories(results: Results) -> dict[str, str]:
    """Return a subdirectory name for each part, valid and distinct on any file system."""
    if "folders" in results.summary:
        return {name: _sanitize_name(saved) for name, saved in results.summary["folders"].items()}
    directories: dict[str, str] = {}
    for name in results.parts:
        used_names = set(map(str.casefold, directories.values()))
        directory = _sanitize_name(name)
        while _RESERVED.fullmatch(directory) or directory.casefold() in used_names:
            directory += "_"
        directories[name] = directory
    return directories


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w+=-]+", "_", name).encode()[:160].decode(errors="ignore")


def walk_parts(results: Results, directory: Path) -> Iterator[tuple[Results, Path]]:
    """Yield `results` and, recursively, each of its parts, together with their directories."""
    yield results, directory
    subdirectories = get_part_directories(results)
    for name, part_results in results.parts.items():
        yield from walk_parts(part_results, directory / subdirectories[name])


def write_results(results: Results, stage: Path) -> None:
    """Write the tables, rerun files and summaries of `results` and its parts, but no manifest."""
    for current, directory in walk_parts(results, stage):
        with ThreadPoolExecutor() as executor:
            paths = [directory / f"{name}.parquet" for name in current.tables]
            list(executor.map(_write_table, paths, current.tables.values()))
        for name, content in current.build_rerun_files().items():
            create_private_file(directory / name).write_bytes(content)
        summary = dict(current.summary)
        if current.parts:
            summary["folders"] = get_part_directories(current)
        if current.scenario is not None:
            summary["input_hashes"] = current.input_hashes
        directory.mkdir(exist_ok=True)
        (directory / SUMMARY_FILE).write_text(format_summary(summary), encoding="utf-8")


def write_manifests(results: Results, stage: Path) -> None:
    """Write the manifests of `results` and its parts, once `stage` holds every other file."""
    for current, directory in walk_parts(results, stage):
        write_manifest(current, directory, list(get_part_directories(current).values()))


def create_private_file(path: Path) -> Path:
    """Create an empty file that only its owner can read, since it may hold true ratings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    return path


def _write_table(path: Path, table: pd.DataFrame) -> None:
    table.to_parquet(create_private_file(path), index=False, write_page_checksum=True)


def load(folder: str | PathLike[str]) -> Results:
    """Open saved results of any supported format, without importing the custom code they name.

    Parameters
    ----------
    folder
        A directory written by `save`, or through the `out` argument of another function.

    Returns
    -------
    Results
        With `settings` instead of `scenario`. Each table is read on first access, which raises
        `InputError` if its file is missing, corrupt, or was replaced after this call.

    Raises
    ------
    InputError
        If the directory holds no readable results, or their format is newer than this version.
    """
    directory = Path(folder).resolve()
    summary_file = _SavedFile(directory / SUMMARY_FILE)
    summary = read_summary(directory)
    if summary["format"] not in range(1, FORMAT + 1):
        raise InputError(
            f"{directory} is in results format {summary['format']!r}, and this version reads "
            f"formats 1 to {FORMAT}."
        )
    if summary["format"] == 1 and summary["kind"] == "game":
        summary["protocol"] = "open"
    manifest = read_manifest(directory)
    tables = {
        name: partial(_SavedFile(directory / f"{_sanitize_name(name)}.parquet").read_table, shape)
        for name, shape in manifest["tables"].items()
    }
    parts = {
        name: load(directory / _sanitize_name(subdirectory))
        for name, subdirectory in summary.get("folders", {}).items()
    }
    settings = {}
    if SCENARIO_FILE in manifest["files"]:
        path = directory / SCENARIO_FILE
        settings = flatten_keys(migrate_scenario(read_toml(path)))
        if (checksum := manifest["files"][SCENARIO_FILE]) and checksum != compute_checksum(path):
            log.warning("%s was edited after saving, and may not describe the saved tables.", path)
    saved_files = {
        name: _SavedFile(directory / name).read_bytes
        for name in manifest["files"]
        if _RERUN_FILE.fullmatch(name) and (directory / name).resolve() == directory / name
    }
    summary_file.check_unchanged()  # A concurrent overwrite moves the summary first.
    return Results(summary, LazyTables(tables), None, parts, settings, directory, saved_files)


class _SavedFile:
    """A file that is read lazily, and only if it has not been replaced since construction."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._identity = self._get_identity()
        self._content: bytes | None = None

    def read_bytes(self) -> bytes:
        if self._content is None:
            self._content = self._read_with(Path.read_bytes)
        return self._content

    def read_table(self, shape: Mapping[str, Any] | None) -> pd.DataFrame:
        try:
            table = self._read_with(partial(pd.read_parquet, page_checksum_verification=True))
        except InputError:
            raise
        except (OSError, ValueError, ArrowException) as error:
            raise InputError(f"{self._path} is corrupt: {error}") from error
        if shape and (len(table) != shape["rows"] or not set(shape["columns"]) <= set(table)):
            raise InputError(f"{self._path} is corrupt: its shape differs from the manifest's.")
        return table

    def check_unchanged(self) -> None:
        if self._get_identity() != self._identity:
            raise InputError(
                f"{self._path} was replaced after these results were loaded. Load them again."
            )

    def _read_with[Content](self, reader: Callable[[Path], Content]) -> Content:
        if not is_readable_file(self._path):
            raise InputError(f"{self._path} is missing, so these results are incomplete.")
        content = reader(self._path)
        self.check_unchanged()
        return content

    def _get_identity(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
