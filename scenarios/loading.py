"""Loading validated settings from TOML files, shipped names, dictionaries and overrides."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from reticent.core.errors import InputError, format_suggestion
from reticent.core.files import compute_checksum, is_present, is_readable_file
from reticent.scenarios.data import SAMPLING_KEYS
from reticent.scenarios.fields import Frame, Settings, is_frame_like
from reticent.scenarios.schema import Scenario

SCENARIO_FILE = "scenario.toml"
SUMMARY_FILE = "summary.json"
MANIFEST_FILE = "manifest.json"
SCENARIO_DIRECTORY = Path(__file__).parent
STUDY_DIRECTORY = SCENARIO_DIRECTORY / "studies"

_MIN_SAVED_KEY_COUNT = 50
_FORMAT_2_KEYS = {
    "cooperation.slack",
    "data.feedback",
    "data.missing",
    "data.split",
    "run.measures",
    "users.blur",
    "users.bounds",
    "users.decoys",
}

ScenarioLike = str | PathLike[str] | Scenario | Mapping[str, Any]


def load_scenario(
    source: ScenarioLike = "selfish", overrides: Mapping[str, Any] | None = None
) -> Scenario:
    """Load and validate a scenario, without reading its data or importing its components.

    Parameters
    ----------
    source
        A shipped name, the path of a TOML file, a dictionary of settings, or a scenario.
        Paths in a file are relative to that file.
    overrides
        Values by dotted key, such as `{"users.tolerance": 0.5}`, that replace those of `source`.
        Paths are relative to the working directory.

    Returns
    -------
    Scenario
        Immutable settings. Defaults that depend on the data or the mode resolve at play.

    Raises
    ------
    InputError
        If the file cannot be read, or a key is unknown or has an invalid value.
    """
    overrides = expand_overrides(overrides or {})
    if isinstance(source, Scenario):
        return apply_overrides(source, overrides)
    if isinstance(source, Mapping):
        return apply_overrides(Scenario(), {**flatten_keys(source), **overrides})
    path = locate_file(source, "scenario", SCENARIO_DIRECTORY)
    if not (file_values := read_toml(path)):
        raise InputError(f"{path} sets nothing. Start from `reticent scenarios selfish`.")
    values = {"name": path.stem, **migrate_scenario(file_values)}
    for key in overrides:
        # An overridden value need not be valid. Deeper keys stay, since their table may need them.
        table_name, _, field = key.partition(".")
        if isinstance(values.get(table_name), dict):
            values[table_name].pop(field, None)
    scenario = validate_settings(Scenario, values, directory=path.parent, origin=str(source))
    scenario = apply_overrides(scenario, _check_saved_inputs(path, scenario, overrides))
    return apply_overrides(scenario, overrides, module_directory=path.parent)


def locate_file(source: str | PathLike[str], kind: str, shipped_directory: Path) -> Path:
    """Return the file that a shipped name or a path refers to. `kind` is for the error message."""
    shipped_files = find_shipped_files(shipped_directory)
    if isinstance(source, str) and source in shipped_files:
        return shipped_files[source]
    path = Path(source).expanduser()
    if not is_readable_file(path):
        hint = format_suggestion(path.stem, shipped_files)
        raise InputError(f"'{source}' is neither a file nor a shipped {kind}. {hint}")
    return path


def read_toml(path: Path) -> dict[str, Any]:
    if not is_present(path):
        raise InputError(f"{path} is missing.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {_describe_toml_error(error)}") from error


def _describe_toml_error(error: tomllib.TOMLDecodeError) -> str:
    # Text copied from a web page or a PDF often has spaces that only look like ASCII ones.
    character = error.doc[error.pos : error.pos + 1]
    if not character.isascii() and unicodedata.category(character) in ("Zs", "Cf"):
        name = "a non-breaking space" if character in "\xa0\u202f" else "an invisible character"
        return (
            f"line {error.lineno}, column {error.colno} has {name} (U+{ord(character):04X}). "
            "Delete it, or replace it with an ordinary space."
        )
    hint = "Strings need quotes, numbers a decimal point, and Windows paths 'single quotes'."
    return f"{error}. {hint}"


def migrate_scenario(values: dict[str, Any]) -> dict[str, Any]:
    """Give a scenario saved in format 1 the open protocol under which it was played.

    Neither format has a version key, and both spell out every key that they know. A majority vote
    over the keys keeps the answer stable when a saved file is edited.
    """
    keys = flatten_keys(values).keys()
    is_saved = len(keys) >= _MIN_SAVED_KEY_COUNT
    is_format_1 = 2 * len(keys & _FORMAT_2_KEYS) < len(_FORMAT_2_KEYS)
    if is_saved and is_format_1 and "server" in values and "server.protocol" not in keys:
        return values | {"server": values["server"] | {"protocol": "open"}}
    return values


def apply_overrides(
    scenario: Scenario, overrides: Mapping[str, Any], module_directory: Path = Path()
) -> Scenario:
    """Return a validated copy with `overrides`, whose modules are sought in `module_directory`."""
    if not overrides:
        return scenario
    values = dump_settings(scenario, only_set=True)
    overrides = expand_overrides(overrides)
    data_keys = {key.removeprefix("data.") for key in overrides if key.startswith("data.")}
    if data_keys.difference(SAMPLING_KEYS):
        values.get("data", {}).pop("hash", None)
    for key, value in overrides.items():
        *table_names, field = key.split(".")
        table = values
        for name in table_names:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        is_numpy_value = type(value).__module__ == "numpy" and hasattr(value, "tolist")
        table[field] = value.tolist() if is_numpy_value else value
    return validate_settings(Scenario, values, module_directory=module_directory)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` strings. A value is TOML, a number such as `.5`, or else a string."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator or not key.strip():
            raise InputError(f"'{assignment}' should read key=value, as in users.tolerance=0.5.")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            is_number = re.fullmatch(r"[-+]?(\.\d+|\d+\.)(e[-+]?\d+)?", text.strip())
            overrides[key.strip()] = float(text) if is_number else text.strip()
    return overrides


def add_data_override(overrides: Mapping[str, Any] | None, data: Any) -> dict[str, Any]:
    """Return `overrides` with the `data` argument, if given, as `data.source`."""
    return {**(overrides or {}), **({} if data is None else {"data.source": data})}


def expand_overrides(overrides: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested tables to dotted keys, so that an override replaces only the keys it names.

    A tolerance range is one value, and an empty `users.types` removes every type.
    """
    expanded: dict[str, Any] = {}
    for key, value in overrides.items():
        name = f"{prefix}{key}"
        is_value = name.endswith(".tolerance") or (name == "users.types" and not value)
        if _is_key_table(value) and not is_value:
            expanded |= expand_overrides(value, f"{name}.")
        else:
            expanded[name] = value
    return expanded


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested tables to one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if _is_key_table(value):
            flat |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _is_key_table(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_frame_like(value)  # A dok_array is a Mapping too.


def dump_settings(settings: Any, *, only_set: bool = False) -> Any:
    """Convert settings to nested dictionaries. A user type keeps only the keys that it sets."""
    if isinstance(settings, dict):
        return {key: dump_settings(value, only_set=True) for key, value in settings.items()}
    if not isinstance(settings, Settings):
        return settings
    return {
        key: dump_settings(value, only_set=only_set)
        for key, value in settings
        if not only_set or key in settings.model_fields_set
    }


def validate_settings[Model: Settings](
    model: type[Model],
    values: Mapping[str, Any],
    *,
    directory: Path = Path(),
    module_directory: Path | None = None,
    origin: str = "",
) -> Model:
    """Validate `values`, or raise one `InputError` that names `origin` and each invalid key."""
    context = {"directory": directory, "module_directory": module_directory or directory}
    try:
        return model.model_validate(values, context=context)
    except ValidationError as error:
        messages = dict.fromkeys(_describe_invalid_key(model, detail) for detail in error.errors())
        raise InputError((f"{origin}: " if origin else "") + " ".join(messages)) from None


def _list_dotted_keys(model: type[Settings], prefix: str = "") -> list[str]:
    """Return every key of a schema, with `*` for the name of a user type."""
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        value_type = (None, *get_args(field.annotation))[-1]
        for path, annotation in (f"{name}.", field.annotation), (f"{name}.*.", value_type):
            if isinstance(annotation, type) and issubclass(annotation, Settings):
                keys += _list_dotted_keys(annotation, prefix + path)
    return keys


def _describe_invalid_key(model: type[Settings], detail: Any) -> str:
    """Convert one of pydantic's error details to a sentence that names the dotted key."""
    location = [str(element) for element in detail["loc"]]
    type_name = "".join(location[2:3]) or "NAME"
    known_keys = [key.replace("*", type_name) for key in _list_dotted_keys(model)]
    if detail["type"] == "extra_forbidden":
        key = ".".join(location)
        if isinstance(detail["input"], dict) and detail["input"]:
            key = next(iter(flatten_keys(detail["input"], f"{key}.")), key)
        matches = [known for known in known_keys if known.endswith("." + key.split(".")[-1])]
        hint = f"Did you mean '{matches[0]}'?" if matches else format_suggestion(key, known_keys)
        return f"Unknown key '{key}'. {hint}"
    while len(location) > 1 and ".".join(location) not in known_keys:
        location.pop()  # Pydantic appends list indices and the branches of unions.
    if detail["type"] == "value_error":
        reason = str(detail["ctx"]["error"])
    elif detail["type"] == "model_type":
        reason = f"should be a table of keys, not {detail['input']!r}"
    else:
        reason = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r}"
    return f"{'.'.join(location)} {reason}".strip() + ("" if reason.endswith((".", "?")) else ".")


def compute_input_hashes(scenario: Scenario, data_hash: str) -> dict[str, str]:
    """Return the hashes that a replay checks: of the data, and of each other file by its key."""
    hashes = {
        key: compute_checksum(path)
        for key, path in scenario.files_by_key.items()
        if not key.startswith("data.") and path.is_file()
    }
    # A DataFrame of attributes is saved without its unused columns, which changes the hash.
    return hashes if isinstance(scenario.data.attributes, Frame) else hashes | {"data": data_hash}


def _check_saved_inputs(
    path: Path, scenario: Scenario, overridden_keys: Collection[str]
) -> dict[str, str]:
    """Refuse to replay the file at `path` if one of its input files has changed since saving.

    Returns the override that makes the reader check the data, if `path` is a saved scenario.
    """
    hashes = _read_input_hashes(path)
    for key, file in scenario.files_by_key.items():
        is_checked = key in hashes and key not in overridden_keys and is_readable_file(file)
        if is_checked and compute_checksum(file) != hashes[key]:
            raise InputError(
                f"{file} has changed since {path} was saved. To run on its current content, "
                f"pass it again with --set {key}=PATH."
            )
    is_external = isinstance(scenario.data.source, Path | str)
    if "data" in hashes and is_external and scenario.data.source != "synthetic":
        return {"data.hash": hashes["data"]}
    return {}


def _read_input_hashes(path: Path) -> dict[str, str]:
    """Return the saved hashes if `path` is the unedited scenario file of a results directory."""
    summary, manifest = (_read_json(path.with_name(name)) for name in (SUMMARY_FILE, MANIFEST_FILE))
    if path.name != SCENARIO_FILE or "hash" not in summary.get("data", ()):
        return {}
    if manifest.get("files", {}).get(SCENARIO_FILE) not in (None, compute_checksum(path)):
        return {}
    return summary.get("input_hashes", {"data": summary["data"]["hash"]})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def find_shipped_files(directory: Path = SCENARIO_DIRECTORY) -> dict[str, Path]:
    """Return the TOML files of one of the package's directories, by name."""
    return dict(sorted((path.stem, path) for path in directory.glob("*.toml")))


def shipped_scenarios() -> dict[str, str]:
    """List the scenarios that come with the package.

    Returns
    -------
    dict
        A one-line description for each name that `run`, `compare` and `load_scenario` accept.
    """
    return _read_descriptions(SCENARIO_DIRECTORY)


def shipped_studies() -> dict[str, str]:
    """List the studies that come with the package.

    Returns
    -------
    dict
        A one-line description for each name that `sweep` accepts.
    """
    return _read_descriptions(STUDY_DIRECTORY)


def shipped_text(name: str) -> str:
    """Read a shipped scenario or study, as a template for a custom one.

    Parameters
    ----------
    name
        A key of `shipped_scenarios()` or `shipped_studies()`.

    Returns
    -------
    str
        The TOML source, with its comments.
    """
    files = find_shipped_files(STUDY_DIRECTORY) | find_shipped_files()
    if name not in files:
        hint = format_suggestion(name, files)
        raise InputError(f"No scenario or study is called '{name}'. {hint}")
    return files[name].read_text(encoding="utf-8")


def _read_descriptions(directory: Path) -> dict[str, str]:
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for name, path in find_shipped_files(directory).items()
    }
