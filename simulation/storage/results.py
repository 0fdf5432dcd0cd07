"""The `Results` object that every command returns, and builders for its common fields."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from html import escape
from importlib.metadata import version
from pathlib import Path
from textwrap import fill
from typing import Any

import pandas as pd

from reticent.core.errors import format_suggestion
from reticent.data.dataset import Source
from reticent.data.used_columns import select_used_columns
from reticent.metrics.formatting import format_table
from reticent.scenarios.components import get_local_sources
from reticent.scenarios.loading import compute_input_hashes
from reticent.scenarios.schema import Scenario
from reticent.scenarios.study import Study
from reticent.scenarios.writing import build_scenario_files, build_study_files, to_dotted_settings

FORMAT = 2
SYNTHETIC_CAVEAT = "The data is synthetic: these figures describe no real users."
_LINE_WIDTH = 100
_RECORDED_PACKAGES = (
    "reticent mesa cvxpy daqp clarabel numba numpy scipy pandas pyarrow scikit-learn networkx"
)

Table = pd.DataFrame | Callable[[], pd.DataFrame]


class LazyTables(Mapping[str, pd.DataFrame]):
    """Tables by name, each built or read on first access."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = dict(tables)

    def __getitem__(self, name: str) -> pd.DataFrame:
        table = self._tables[name]
        if not isinstance(table, pd.DataFrame):
            table = self._tables[name] = table()
        return table

    def __reduce__(self) -> tuple[type, tuple[dict[str, pd.DataFrame]]]:
        return type(self), (dict(self),)  # Pickle the tables, not the model that builds them.

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)


@dataclass(eq=False, repr=False)
class Results:
    """The summary and tables of a run, audit, comparison, study or reproduction.

    Each table is also an attribute, such as `results.agents`. Every kind has the table `overview`,
    which the terminal, Jupyter and the top of the report display.

    Attributes
    ----------
    summary
        Scalar measures, findings and provenance, as saved in `summary.json`.
    tables
        DataFrames by name.
    scenario
        The scenario of a single run. It is None for loaded results; use `settings`.
    parts
        The runs of a comparison, or the studies of a reproduction, by name.
    settings
        The settings of a single run as plain values by dotted key, as in `scenario.toml`.
    directory
        The directory from which the results were loaded, or None.
    saved_files
        For loaded results, a reader of each file that a rerun needs, by relative path.
    study
        The definition of a study, unless the results were loaded.
    study_scenarios
        That study's scenario at each grid point, in the order of the table `conditions`.
    """

    summary: dict[str, Any]
    tables: Mapping[str, pd.DataFrame]
    scenario: Scenario | None = None
    parts: Mapping[str, Results] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    directory: Path | None = None
    saved_files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    study: Study | None = None
    study_scenarios: Sequence[Scenario] = ()

    def __post_init__(self) -> None:
        self.input_hashes: dict[str, str] = {}
        # Input files and custom modules are recorded now, since they may change before `save`.
        if self.scenario is not None:
            self.settings = to_dotted_settings(self.scenario)
            self.input_hashes = compute_input_hashes(self.scenario, self.summary["data"]["hash"])
        self._module_sources = {
            name: source
            for scenario in self._list_scenarios()
            for _, component in scenario.custom_components
            for name, source in get_local_sources(component).items()
        }

    @property
    def name(self) -> str:
        """The name of the scenario or experiment."""
        return str(self.summary["name"])

    @property
    def findings(self) -> list[str]:
        """Sentences that interpret the results, including any caveats."""
        return list(self.summary["findings"])

    @property
    def answer(self) -> list[str]:
        """The headline findings: one or two sentences."""
        return list(self.summary.get("answer", self.findings[:1]))

    @property
    def details(self) -> list[str]:
        """The findings that are not in `answer`."""
        return [finding for finding in self.findings if finding not in self.answer]

    @property
    def converged(self) -> bool:
        """False if a game stopped before it reached a certified equilibrium."""
        return self.summary["status"] != "not-converged"

    @property
    def input_files(self) -> set[Path]:
        """The data files and custom modules that the scenarios refer to."""
        paths = {path for scenario in self._list_scenarios() for path in scenario.files}
        paths |= {source.path for source in self._module_sources.values()}
        return paths.union(*(results.input_files for results in self.parts.values()))

    def build_rerun_files(self) -> dict[str, bytes]:
        """Return `scenario.toml` or `study.toml`, and the files that it needs, by relative path."""
        files = {name: read_bytes() for name, read_bytes in self.saved_files.items()}
        files |= {name: source.content for name, source in self._module_sources.items()}
        frames = select_used_columns(self._list_scenarios())
        if self.scenario is not None:
            files |= build_scenario_files(self.scenario, frames)
        if self.study is not None:
            files |= build_study_files(self.study, frames, self.summary["data_hashes"])
        return files

    def _list_scenarios(self) -> list[Scenario]:
        return list(self.study_scenarios) if self.scenario is None else [self.scenario]

    def __getattr__(self, name: str) -> pd.DataFrame:
        tables = self.__dict__.get("tables", {})
        if name not in tables:
            raise AttributeError(
                f"These results have no '{name}'. {format_suggestion(name, tables)}"
            )
        return tables[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    def __repr__(self) -> str:
        overview = format_table(self.overview, self.summary)
        lines = [self.name, *(fill(finding, _LINE_WIDTH) for finding in self.answer)]
        lines.append(overview.to_string(index=False, line_width=_LINE_WIDTH))
        lines += [fill(finding, _LINE_WIDTH) for finding in self.details]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        details = "".join(f"<li>{escape(finding)}</li>" for finding in self.details)
        overview = format_table(self.overview, self.summary).to_html(index=False, border=0)
        # These classes stop Jupyter from typesetting an id such as $x_1$.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><h4>{escape(self.name)}</h4>'
            f"<p>{escape(' '.join(self.answer))}</p>{overview}<ul>{details}</ul></div>"
        )


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect results."""
    versions = {name: version(name) for name in _RECORDED_PACKAGES.split()}
    return {"python": platform.python_version(), **versions}


def create_summary(kind: str, name: str, *, converged: bool = True) -> dict[str, Any]:
    """Return the fields common to all summaries. `kind` is `game`, `comparison` and so on."""
    return {
        "format": FORMAT,
        "kind": kind,
        "name": name,
        "status": "converged" if converged else "not-converged",
        "findings": [],
        "versions": dict(get_versions()),
    }


def build_findings_fields(
    answer: list[str], short: list[str], details: list[str]
) -> dict[str, Any]:
    """Return a summary's findings fields. The terminal prints the first `short_form` findings."""
    findings = list(dict.fromkeys([*answer, *short, *details]))
    return {"answer": answer, "findings": findings, "short_form": len({*answer, *short})}


def describe_data(dataset: Source) -> dict[str, Any]:
    """Return the summary's `data` field."""
    return {
        "name": dataset.name,
        "synthetic": dataset.is_synthetic,
        "feedback": "views" if dataset.is_implicit else "ratings",
        "users": len(dataset.users),
        "items": len(dataset.items),
        "ratings": len(dataset.ratings),
        "held_out": 0 if dataset.held_out is None else int(dataset.held_out.sum()),
        "scale": list(dataset.scale),
        "hash": dataset.digest,
    }


def build_measures_table(measures: Mapping[tuple[str, str], Mapping[str, float]]) -> pd.DataFrame:
    """Return the long-format table `measures`, from values by (arm, cohort) and measure name."""
    rows = [
        (arm, cohort, name, float(value))
        for (arm, cohort), values in measures.items()
        for name, value in values.items()
    ]
    return pd.DataFrame(rows, columns=["arm", "cohort", "name", "value"])


def attach_audit(run: Results, audit: Results) -> Results:
    """Return `run` with the tables and findings of `audit`, which replace an earlier audit's."""
    tables = {name: partial(run.tables.__getitem__, name) for name in run.tables}
    tables.pop("guesses", None)
    for name in filter(audit.tables.__contains__, ("secrecy", "guesses")):
        tables[name] = partial(audit.tables.__getitem__, name)
    summary = run.summary | audit.summary["scenarios"].get(run.name, {})
    summary["attributes"] = audit.summary["attributes"]
    summary["findings"] = list(dict.fromkeys([*run.findings, *audit.findings]))
    if not run.parts:
        summary["answer"] = [*run.answer[:1], *audit.answer]
    return replace(run, summary=summary, tables=LazyTables(tables))
