"""The field types and validators that the schemas share."""

import re
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationInfo

from reticent.core.errors import format_suggestion
from reticent.core.files import is_present

_SCALED_VALUE = re.compile(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?) on 1[-–]5\s*")


class Settings(BaseModel):
    """A table of a settings file. Each key's docstring is its entry in the manual's reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


@dataclass(frozen=True)
class UsedWhen:
    """Field metadata: the field has an effect only if its sibling `key` has one of `values`."""

    key: str
    values: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Frame:
    """A DataFrame or sparse matrix given instead of a file. Compared by the identity of `data`."""

    data: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and other.data is self.data

    def __hash__(self) -> int:
        return id(self.data)

    @cached_property
    def table(self) -> Any:
        """The data as a DataFrame. A matrix gives the row, column and value of each entry."""
        if hasattr(self.data, "columns"):
            return copy(self.data)  # Copy-on-write: later edits to `data` do not reach results.
        import pandas as pd

        entries = self.data.tocoo()
        return pd.DataFrame({"0": entries.row, "1": entries.col, "2": entries.data})


Rows = tuple[tuple[str | int | float, ...], ...]
Table = Path | Frame | Rows
"""The source of a table: an absolute path, in-memory data, or rows written in the scenario."""


def is_frame_like(value: Any) -> bool:
    """Return whether `value` is a DataFrame or a sparse matrix, without importing either."""
    return hasattr(value, "columns") or hasattr(value, "tocoo")


def is_number(value: Any) -> bool:
    """Return whether `value` is a finite int or float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def as_table(value: Any, info: ValidationInfo) -> Table:
    """Accept a path (relative to the context's `directory`), a DataFrame, a matrix or rows."""
    if isinstance(value, Frame):
        return value
    if isinstance(value, str | PathLike):
        directory = (info.context or {}).get("directory", Path())
        return Path(directory, Path(fspath(value)).expanduser()).resolve()
    if is_frame_like(value):
        return Frame(value)
    if isinstance(value, list | tuple) and value:
        rows = [tuple(row) for row in value if isinstance(row, list | tuple)]
        has_scalar_cells = all(isinstance(cell, str | int | float) for row in rows for cell in row)
        if has_scalar_cells and len(rows) == len(value) and len(set(map(len, rows))) == 1:
            return tuple(rows)
    raise ValueError(
        "should be a file's path, a DataFrame, a sparse matrix or a list of equally long rows"
    )


def create_table_validator(*names: str) -> PlainValidator:
    """Return a validator that accepts one of `names`, or a table whose file exists."""

    def validate_value(value: Any, info: ValidationInfo) -> str | Table:
        if isinstance(value, str) and value in names:
            return value
        table = as_table(value, info)
        if isinstance(table, Path) and not is_present(table):
            hint = format_suggestion(str(value), names)
            raise ValueError(f"is neither a known name nor an existing file ({table}). {hint}")
        return table

    return PlainValidator(validate_value)


def as_id(value: Any) -> str:
    """Convert a user id, given as a string or an integer, to a string."""
    if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__index__")):
        raise ValueError(f"should hold ids, not {value!r}")
    return str(value)


def as_tuple(value: Any) -> Any:
    """Convert a TOML list to the tuple that frozen settings need."""
    return tuple(value) if isinstance(value, list) else value


TableField = Annotated[Table, PlainValidator(as_table)]
Ids = Annotated[tuple[Annotated[str, BeforeValidator(as_id)], ...], BeforeValidator(as_tuple)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


class ScaledValue(float):
    """A value in rating units, written as `"0.1 on 1-5"`, that follows the scale's width."""

    exponent = 1

    @classmethod
    def parse_value(cls, value: Any) -> Self | float | None:
        """Return a finite scaled value or plain float, or None if `value` is neither."""
        if isinstance(value, str) and (match := _SCALED_VALUE.fullmatch(value)):
            value = cls(match[1])
        if not is_number(value):
            return None
        return value if isinstance(value, cls) else float(value)

    def to_text(self) -> str:
        return f"{float(self)!r} on 1-5"


class SquaredScaledValue(ScaledValue):
    """A value in squared rating units, such as a tolerance."""

    exponent = 2


def create_scaled_validator(minimum: float) -> PlainValidator:
    """Return a validator that accepts a plain number or a `ScaledValue` of at least `minimum`."""

    def validate_value(value: Any) -> float:
        number = ScaledValue.parse_value(value)
        if number is None or not minimum <= number <= 1e100:
            raise ValueError(
                f'should be a number of at least {minimum:g} or as "1 on 1-5", not {value!r}'
            )
        return number

    return PlainValidator(validate_value)


def rescale_settings[Value](value: Value, width: float, is_relative: bool = False) -> Value:
    """Convert each `ScaledValue` in `value`, at any depth, to a float on a scale of `width`.

    If `is_relative`, tolerances are fractions of the user's top score: a scale of width 1.
    """
    result: Any = value
    if isinstance(value, ScaledValue):
        if is_relative and isinstance(value, SquaredScaledValue):
            width = 1
        result = float(f"{value * (width / 4) ** value.exponent:.15g}")
    elif isinstance(value, Settings):
        rescaled = {key: rescale_settings(field, width, is_relative) for key, field in value}
        result = replace_values(value, rescaled)
    elif isinstance(value, dict):
        result = {key: rescale_settings(item, width, is_relative) for key, item in value.items()}
    return result


def replace_values[Model: Settings](settings: Model, values: dict[str, Any]) -> Model:
    """Return a copy with new `values`, in which unset keys still count as unset.

    A user type thus still inherits them, and a default still follows a later override.
    """
    replaced = settings.model_copy()
    vars(replaced).update(values)
    return replaced
