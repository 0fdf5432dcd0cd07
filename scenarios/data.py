"""The schema of a scenario's `[data]` table."""

from contextlib import suppress
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationInfo

from reticent.scenarios.fields import (
    Count,
    Ids,
    Settings,
    Table,
    TableField,
    as_table,
    as_tuple,
    create_table_validator,
)

DATA_SETS = (
    "synthetic",
    "ml-100k",
    "ml-1m",
    "ml-20m",
    "ml-latest-small",
    "hetrec2011",
    "filmtrust",
    "epinions",
)

SAMPLING_KEYS = ("players", "playing", "without_panel", "max_ratings")
"""The keys that select players and ratings without changing what is read."""


def _parse_test(value: Any, info: ValidationInfo) -> float | Table:
    if not isinstance(value, int | float):
        return as_table(value, info)
    if not 0 <= value < 1:
        raise ValueError("should be a share of at least 0 and below 1, or a file")
    return float(value)


def _parse_scale(value: Any) -> tuple[float, float]:
    ends = as_tuple(value)
    if isinstance(ends, tuple) and len(ends) == 2 and all(isinstance(end, Real) for end in ends):
        low, high = map(float, ends)
        if -1e100 < low < high < 1e100:
            return low, high
    raise ValueError(f"should be the lowest rating and then the highest, as [1, 5], not {value!r}")


_ROLES = ("user", "item", "rating", "time", "label")

type Column = str | int
type Columns = tuple[Column, ...] | tuple[tuple[str, Column], ...] | Literal["adjacency"]
"""Roles are stored as (role, column) pairs, so that the setting stays one hashable value."""


def _is_column(value: Any) -> bool:
    return isinstance(value, str) or (type(value) is int and value >= 1)


def _parse_columns(value: Any) -> Columns:
    match value:
        case str("adjacency"):
            return "adjacency"
        case [_, _, *others] if len(others) <= 2 and all(map(_is_column, value)):
            return tuple(value)
        case dict() | [[str(), _], *_]:
            with suppress(TypeError, ValueError):
                roles = dict(value)
                if roles and roles.keys() <= set(_ROLES) and all(map(_is_column, roles.values())):
                    return tuple((role, roles[role]) for role in _ROLES if role in roles)
    raise ValueError(
        'should give columns by name or by position from 1: in order, as ["who", "what", "stars"], '
        f"or by role ({', '.join(_ROLES)}), as {{user = 1, item = 3, time = 2}}. "
        f'It may also be "adjacency", but not {value!r}'
    )


def _parse_missing(value: Any) -> tuple[float | str, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if all(isinstance(item, str | Real) and not isinstance(item, bool) for item in values):
        return values
    raise ValueError(f'should list numbers or strings, as [-1] or [0, "?"], not {value!r}')


def _parse_encoding(value: Any) -> str:
    try:
        "a".encode(value)
    except LookupError, TypeError, ValueError:
        raise ValueError(f'should name an encoding, such as "latin-1", not {value!r}') from None
    return str(value)


class Synthetic(Settings):
    """The size of the generated data, if `data.source` is `synthetic`."""

    users: Count = 943
    """The number of users."""
    items: Count = 1682
    """The number of items."""
    ratings: Count = 100_000
    """The number of ratings: at least one per user and per item, and at most users × items."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The generator's seed, separate so that replicates share one data set, like a real one."""


class Data(Settings):
    """The data set, its train/test split and the selection of players."""

    source: Annotated[str | Table, create_table_validator(*DATA_SETS)] = "synthetic"
    """A data set's name, directory or archive, a ratings file, or rows of user, item, rating."""
    feedback: Literal["auto", "ratings", "views"] = "auto"
    """`views` is implicit feedback: a row is an interaction, whatever its rating, unless it is
    labelled 0. `auto` selects it for a table in which no column could hold ratings."""
    test: Annotated[float | Table, PlainValidator(_parse_test)] = 0.2
    """The share of ratings held out, or a file of held-out ratings."""
    split: Literal["random", "time", "global-time"] = "random"
    """Whether that share is random, each user's latest, or the latest overall (one cut-off)."""
    players: Count | None = None
    """The number of players, sampled from outside the training users (`panel`). Unset: all."""
    playing: Ids = ()
    """Users who always play, besides those named in groups and types."""
    without_panel: bool = False
    """Exclude the training users from play under `training` history too, to match `panel`."""
    max_ratings: Count | None = None
    """The maximum number of training ratings per player, sampled at random."""
    min_user_ratings: Count = 1
    """Drop users with fewer ratings, held-out ones included."""
    min_item_ratings: Count = 1
    """Drop items with fewer ratings. The two filters repeat until both hold (a k-core)."""
    scale: Annotated[tuple[float, float], PlainValidator(_parse_scale)] | None = None
    """The lowest and highest rating. Unset: the data set's own, else the range observed."""
    columns: Annotated[Columns, PlainValidator(_parse_columns)] | None = None
    """The columns of the ratings and of a held-out file, by header name or by position from 1:
    a list of user, item and any rating and time, or a table by role, such as `{time = 3}`.
    `adjacency` reads lines of a user followed by that user's items."""
    missing: Annotated[tuple[float | str, ...], PlainValidator(_parse_missing)] = ()
    """Values in the rating column that mean "not rated", such as `[-1]`. Their rows are skipped."""
    missing_ids: Annotated[tuple[float | str, ...], PlainValidator(_parse_missing)] | None = None
    """Ids that mean "unknown", such as `["NA"]`. Their rows are skipped; a number applies to users
    only. Unset, such an id with far more rows than any other is refused. `[]` accepts it."""
    encoding: Annotated[str, PlainValidator(_parse_encoding)] | None = None
    """The encoding of every text file of data, such as `latin-1`. Unset: UTF-8."""
    trust: TableField | None = None
    """Rows of truster, trusted. Known data sets bring their own."""
    genres: TableField | None = None
    """Rows of item, genres. Known data sets bring their own."""
    attributes: TableField | None = None
    """A row for each user, with a header: the id, then attributes such as gender."""
    hash: str | None = None
    """The hash that the data must have, as in a summary's `data.hash`. Saved scenarios and studies
    set it. Overriding a key that changes what is read unsets it."""
    synthetic: Synthetic = Field(default_factory=Synthetic)

    @property
    def has_column_list(self) -> bool:
        """Whether `columns` lists the columns in order, so that a rating is never detected."""
        return isinstance(self.columns, tuple) and _is_column(self.columns[0])

    @property
    def selected_columns(self) -> dict[str, Column]:
        """The entries of `columns`, by role."""
        entries: Any = self.columns if isinstance(self.columns, tuple) else ()
        return dict(zip(_ROLES, entries, strict=False) if self.has_column_list else entries)
