"""Assembles the `Results` of auditing a run or a comparison."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import pandas as pd

from reticent.attacks.audit import Audit, Auditor
from reticent.attacks.evidence import get_audit_skip_reason
from reticent.core.errors import InputError
from reticent.models.game.trace import GameTrace
from reticent.storage.disclosure_control import redact_settings
from reticent.storage.results import SYNTHETIC_CAVEAT, LazyTables, Results, Table, create_summary

_ROW_KEYS = ["scenario", "cohort"]
_HEADLINES = {
    "leakage_transcript": ("z.0%", "removes %s of its squared error about true ratings"),
    "membership_auc": (".2f", "tells real items from decoys with AUC %s, where 0.50 is chance"),
}


def audit_results(source: Results, auditor: Auditor, attacks: Collection[str]) -> Results:
    """Audit a run, or each run of a comparison, from its tables."""
    runs = source.parts if source.summary["kind"] == "comparison" else {source.name: source}
    audits = {}
    skip_reasons = {}
    for name, run in runs.items():
        if run.summary["kind"] == "trust":
            skip_reasons[name] = (
                "trust mode declares nothing to a server; its measure is `exposure`"
            )
        elif "transcript" not in run.tables:
            skip_reasons[name] = (
                "only a run or a comparison holds declarations; in a study, set `audit = true`"
            )
        elif reason := get_audit_skip_reason(trace := GameTrace.from_results(run)):
            skip_reasons[name] = reason
        else:
            audits[name] = auditor.audit_run(trace, attacks)
    if not audits:
        raise InputError(f"{source.name} cannot be audited: {next(iter(skip_reasons.values()))}.")
    return build_audit_results(source, audits, skip_reasons)


def build_audit_results(
    source: Results, audits: Mapping[str, Audit], skip_reasons: Mapping[str, str]
) -> Results:
    """Combine the `audits` of the runs of `source`. Both mappings are keyed by run name."""
    runs = source.parts or {source.name: source}
    estimates = _stack_tables({name: audit.estimates for name, audit in audits.items()})
    attributes = list(dict.fromkeys(name for audit in audits.values() for name in audit.attributes))
    values = {name: audit.overall_values for name, audit in audits.items()}

    attacks = next(iter(audits.values())).attacks
    findings = _describe_attacks(values, attributes[:1])
    if "reconstruction" in attacks and not any(_HEADLINES.keys() & run for run in values.values()):
        findings.insert(
            0, "No player has decoys, so the server knows that every declared item is real."
        )
    for name, audit in audits.items():
        prefix = f"{name}: " if len(runs) > 1 else ""
        findings += [prefix + caveat for caveat in _describe_caveats(runs[name], audit)]
    findings += [f"{name} is not audited: {reason}." for name, reason in skip_reasons.items()]
    has_attributes = "attributes" in next(iter(runs.values())).tables
    if "attribute" in attacks and not attributes and (has_attributes or not findings):
        findings.append("No attribute is inferred, because none has two sizeable classes.")
    if any(runs[name].summary["data"]["synthetic"] for name in audits):
        findings.append(SYNTHETIC_CAVEAT)

    summary = create_summary("audit", f"audit of {source.name}") | {
        "answer": findings[:1],
        "findings": findings,
        **({} if source.parts else values[source.name]),
        "scenarios": values,
        "attributes": attributes,
        "data": source.summary["data"],
        "settings": {name: redact_settings(runs[name].settings) for name in audits},
    }
    tables: dict[str, Table] = {
        "overview": partial(_build_overview, estimates, attributes),
        "secrecy": estimates,
    }
    if "reconstruction" in attacks:
        errors = {name: audit.target_errors for name, audit in audits.items()}
        tables["guesses"] = _stack_tables(errors)
    return Results(summary, LazyTables(tables))


def _stack_tables(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["scenario"]).reset_index(level=0).reset_index(drop=True)


def _build_overview(estimates: pd.DataFrame, attributes: list[str]) -> pd.DataFrame:
    """Give a single run a row for each measure, and a comparison one for each cohort."""
    if estimates["scenario"].nunique() == 1:
        table = estimates[estimates["cohort"] == "all"][["measure", "value", "low", "high"]]
        for cohort, rows in estimates.groupby("cohort", sort=False):
            if rows["players"].max() < estimates["players"].max() and cohort != "all":
                values = table["measure"].map(rows.set_index("measure")["value"])
                table.insert(len(table.columns), cohort, values, allow_duplicates=True)
        return table.reset_index(drop=True)
    measures = ["leakage", "leakage_transcript", "membership_auc", "linkage_rate"]
    measures += [
        f"{name}_auc{view}"
        for name in attributes[:1]
        for view in ("", "_clean", "_true", "_viewed")
    ]
    measures += [f"{name}_auc" for name in attributes[1:2]]
    wide = estimates.pivot_table("value", _ROW_KEYS, "measure", sort=False)
    wide = wide.reindex(columns=measures).dropna(axis=1, how="all").rename_axis(columns=None)
    table = estimates[_ROW_KEYS].drop_duplicates().merge(wide.reset_index(), on=_ROW_KEYS)
    return table.drop_duplicates(["scenario", *wide.columns], ignore_index=True)


def _describe_attacks(runs: Mapping[str, Mapping[str, float]], attributes: list[str]) -> list[str]:
    """State each attack's success, or its range over several runs."""
    claims = _HEADLINES | {
        f"{name}_auc": (
            ".2f",
            f"infers {name.replace('%', '%%')} with AUC %s, where 0.50 is chance",
        )
        for name in attributes
    }
    claims["linkage_rate"] = ".0%", "re-identifies %s of the players, given a few of their items"
    sentences: list[str] = []
    for measure, (spec, claim) in claims.items():
        if values := {name: run[measure] for name, run in runs.items() if measure in run}:
            extremes = dict.fromkeys(
                choose(values, key=values.__getitem__) for choose in (min, max)
            )
            template = "{:{}} ({})" if len(extremes) > 1 else "{:{}}"
            figures = " to ".join(template.format(values[name], spec, name) for name in extremes)
            subject = "The server" if sentences else "From what it received, the server"
            sentences.append(f"{subject} {claim % figures}.")
    return sentences


def _describe_caveats(run: Results, audit: Audit) -> Iterator[str]:
    yield from _describe_privacy_budgets(audit.estimates)
    overall = audit.estimates[audit.estimates["cohort"] == "all"].set_index("measure")
    for name in audit.attributes:
        if (overall["high"].reindex([f"{name}_auc", f"{name}_auc_clean"]) < 0.5).any():
            yield (
                f"An AUC for {name} is clearly below 0.5. That is no protection, since an attacker "
                "can invert its predictions."
            )
    if not audit.has_public_model:
        yield (
            "The tables do not determine this recommender, so the attackers could not use it. "
            "`compare` audits a run with its recommender."
        )
    if audit.custom_models:
        yield f"The server attacks with the custom {' and '.join(audit.custom_models)}."
    elif "server.attacker" in run.settings or "server.classifier" in run.settings:
        yield "These attackers are built in. To use the scenario's own, name it in the command."
    if len(audit.target_errors) < len(run.agents):
        yield f"The attack is on {len(audit.target_errors):,} of {len(run.agents):,} players."
    if run.settings["server.history"] == "training":
        yield (
            "Under `training` history the server already holds every true rating, so these "
            "figures are for a server whose history excludes the attacked players."
        )
    if not run.converged:
        yield "Play did not converge, so the final declarations are not an equilibrium."


def _describe_privacy_budgets(estimates: pd.DataFrame) -> Iterator[str]:
    """State ε for all players, or else for each cohort that has a finite one."""
    ratings = estimates[estimates["measure"] == "epsilon_rating"].to_dict("records")
    profiles = estimates[estimates["measure"] == "epsilon_profile"].to_dict("records")
    for rating, profile in zip(ratings, profiles, strict=True):
        subject = "ε" if rating["cohort"] == "all" else f"For {rating['cohort']}, ε"
        bound = "up to " if rating["low"] < rating["high"] else ""
        yield (
            f"{subject} is {bound}{rating['high']:g} for each true rating, which adds up to "
            f"{profile['value']:,.4g} for the median profile and {profile['high']:,.4g} for the "
            "longest. It does not cover which items were rated."
        )
        if rating["cohort"] == "all":
            return
