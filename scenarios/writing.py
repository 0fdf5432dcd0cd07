"""Serialising scenarios and studies to TOML files that replay identically."""

import tomllib
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import tomli_w

from reticent.scenarios.components import UNIMPORTABLE_PREFIX, get_import_path, is_custom
from reticent.scenarios.fields import Frame, ScaledValue, is_frame_like
from reticent.scenarios.loading import SCENARIO_FILE, dump_settings, flatten_keys
from reticent.scenarios.schema import Scenario
from reticent.scenarios.study import Study

STUDY_FILE = "study.toml"


class _Serializer:
    """Converts settings to TOML, and collects the DataFrames that the text refers to.

    `saved_frames` has the table to save for each frame. A key whose frame it lacks is left out.
    """

    def __init__(self, saved_frames: Mapping[Frame, Any] | None = None) -> None:
        self._saved_frames = saved_frames
        self._paths: dict[Frame, str] = {}

    def format_toml(self, values: Mapping[str, Any]) -> str:
        return tomli_w.dumps(self._convert_value(values, ""))

    def build_files(self, name: str, values: Mapping[str, Any]) -> dict[str, bytes]:
        files = {name: self.format_toml(values).encode()}
        for frame, table in (self._saved_frames or {}).items():
            if frame in self._paths:
                files[self._paths[frame]] = table.to_parquet()
        return files

    def _convert_value(self, value: Any, key: str) -> Any:
        if is_frame_like(value):
            value = Frame(value)
        if isinstance(value, Mapping):
            converted = {name: self._convert_value(item, name) for name, item in value.items()}
            return {name: item for name, item in converted.items() if item is not None}
        if isinstance(value, list | tuple):
            items = (self._convert_value(item, key) for item in value)
            return [f"{UNIMPORTABLE_PREFIX}None" if item is None else item for item in items]
        if isinstance(value, Frame):
            return self._assign_path(value, key.rpartition(".")[2])
        if isinstance(value, ScaledValue):
            return value.to_text()
        if isinstance(value, PathLike):
            return fspath(value)
        return get_import_path(value) if is_custom(value) else value

    def _assign_path(self, frame: Frame, key: str) -> str | None:
        if self._saved_frames is not None and frame not in self._saved_frames:
            return None
        path = f"inputs/{key}.parquet"
        if path in self._paths.values():
            path = f"inputs/{key}-{len(self._paths) + 1}.parquet"
        return self._paths.setdefault(frame, path)


def format_scenario(scenario: Scenario) -> str:
    """Return TOML with every default spelled out, and each DataFrame as a path under `inputs/`."""
    return _Serializer().format_toml(_get_saved_values(scenario))


def to_dotted_settings(scenario: Scenario) -> dict[str, Any]:
    """Return the values of `format_scenario` by dotted key."""
    return flatten_keys(tomllib.loads(format_scenario(scenario)))


def build_scenario_files(scenario: Scenario, saved_frames: Mapping[Frame, Any]) -> dict[str, bytes]:
    """Return `scenario.toml` and the DataFrames that it refers to, by relative path."""
    return _Serializer(saved_frames).build_files(SCENARIO_FILE, _get_saved_values(scenario))


def build_study_files(
    study: Study, saved_frames: Mapping[Frame, Any], data_hashes: Mapping[str, str]
) -> dict[str, bytes]:
    """Return a self-contained `study.toml` and the DataFrames that it refers to, by relative path.

    `data_hashes` has, by scenario name, the hash of the data that a rerun must read.
    """
    scenarios = []
    for entry in study.entries:
        values = dump_settings(entry.scenario, only_set=True) | {"name": entry.scenario.name}
        values["data"] = values.get("data", {}) | {"hash": data_hashes.get(entry.scenario.name)}
        scenarios.append(values | {"grid": entry.grid})
    options = dump_settings(study.options) | {
        "scenarios": scenarios,
        "settings": None,
        "grid": study.grid,
        "baseline": study.baselines,
        "baseline_at": study.baseline_at,
    }
    return _Serializer(saved_frames).build_files(STUDY_FILE, options)


def _get_saved_values(scenario: Scenario) -> dict[str, Any]:
    values: dict[str, Any] = dump_settings(scenario)
    values["data"]["hash"] = None  # It is in the summary, where it does not bind an edited copy.
    return values
