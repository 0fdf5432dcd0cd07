"""A game's headline, and the caveats that its tables cannot show."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from reticent.metrics.catalogue import MEASURES
from reticent.models.game.outcome import Outcome
from reticent.storage.results import SYNTHETIC_CAVEAT, Results

# The headline qualifies an accuracy that rests on fewer of the held-out ratings than this.
_MIN_SCORED_COUNT = 100
_MIN_SCORED_SHARE = 0.1
_PROTOCOLS = {
    "masked": "Under secure aggregation, the server saw only sums until the final declarations.",
    "open": "Without secure aggregation, the server saw every declaration of every round.",
}


def build_findings(results: Results, outcome: Outcome) -> list[str]:
    """Return the headline, followed by the caveats."""
    return [
        _build_headline(results.summary, outcome),
        *_describe_convergence(results, outcome),
        *_describe_accuracy(results.summary, outcome),
        *_describe_disclosure(results),
        *_describe_groups(results, outcome),
        *_describe_provenance(results.summary),
        *outcome.game.population.dataset.notes,
    ]


def _build_headline(summary: Mapping[str, Any], outcome: Outcome) -> str:
    if outcome.in_play:
        state = "are still playing after"
    else:
        state = "reach an equilibrium in" if outcome.is_certified else "have not converged after"
    rounds = "1 round" if summary["rounds"] == 1 else f"{summary['rounds']} rounds"
    play = f"{summary['players']:,} players {state} {rounds}"
    name = "ndcg" if np.isnan(summary["mae"]) else "mae"
    if np.isnan(summary[name]):
        distance = summary["privacy_per_rating"] ** 0.5
        return f"{play}, with declared ratings {distance:.2f} from the truth (root mean square)."
    headline = (
        f"{play}, with {MEASURES[name].label} {summary[name]:.3f} against "
        f"{summary['truthful'][name]:.3f} from true ratings"
    )
    scored = summary["scored"]
    held_out = summary["data"]["held_out"]
    if scored < max(_MIN_SCORED_COUNT, _MIN_SCORED_SHARE * held_out):
        total = f" of {held_out:,}" if scored < held_out else ""
        noun = "rating" if held_out == 1 else "ratings"
        return f"{headline}, measured on only {scored:,}{total} held-out {noun}."
    return f"{headline}."


def _describe_convergence(results: Results, outcome: Outcome) -> Iterator[str]:
    certificate = results.summary["certificate"]
    precision = outcome.game.settings.precision
    gap = f"a best response differs from a declaration by {certificate['gap']:.2g}"
    if outcome.in_play:
        yield f"Still playing: {gap}."
    elif not outcome.game.converged:
        yield (
            f"Play has not converged: {gap}, and run.precision is {precision:g}. This is not a "
            "certified Nash equilibrium. Raise run.max_rounds to allow more rounds."
        )
    elif not outcome.is_certified:
        yield (
            "Play has not converged: the declarations are stable, but a recommendation exceeds its "
            f"tolerance by {certificate['violation']:.2g}. Lower run.precision from {precision:g}."
        )
    elif not results.converged:
        yield "An earlier game on which this one depends did not converge."
    if (starts := results.tables.get("starts")) is not None and not starts["same"].all():
        yield (
            f"Of {len(starts)} starts, {starts['converged'].sum()} converge and "
            f"{starts['same'].sum()} reach this equilibrium; declarations differ by up to "
            f"{starts['distance'].max():.2g}."
        )
    if "seasons" in results.tables:
        yield f"These figures describe the last of {len(results.seasons)} seasons."


def _describe_accuracy(summary: Mapping[str, Any], outcome: Outcome) -> Iterator[str]:
    """Report the unscored ratings, and any simple baseline that beats the truthful server."""
    if not summary["scored"]:
        yield "No rating of a player is held out, so accuracy is not measured."
    is_rating_data = summary["data"]["feedback"] == "ratings"
    if is_rating_data and outcome.truthful.recommender.predicts_ratings != outcome.predicts_ratings:
        yield (
            "The recommender's scores are far from the rating scale, so they have no MAE. Set its "
            "`predicts_ratings` to False if it only ranks items, or to True to get its MAE."
        )
    all_players = np.ones(summary["players"], dtype=bool)
    for name, arm, label in (
        ("mae", "biases", "User and item biases alone"),
        ("ndcg", "popular", "The most popular items"),
    ):
        if np.isnan(summary[name]):
            continue
        measure = MEASURES[name]
        baseline = measure.aggregate_players(outcome.arms[arm].columns, all_players)
        truthful = measure.aggregate_players(outcome.arms["truthful"].columns, all_players)
        difference = baseline.subtract_paired(truthful).compute_interval()
        if difference.get_sign(truthful.value) == (1 if measure.better == "higher" else -1):
            yield (
                f"{label} beat even the truthful recommender, by {abs(difference.value):.3f} ± "
                f"{difference.margin:.3f} of {measure.label}."
            )
    yield from describe_scoring(summary)


def describe_scoring(summary: Mapping[str, Any]) -> Iterator[str]:
    """State how many held-out ratings were scored, and why the rest were not."""
    labels = {
        "untrained": "users with no training rating",
        "panel": "the server's training users",
        "not_drawn": "users who do not play",
    }
    unscored = summary["unscored"]
    reasons = [f"{count:,} are by {labels[key]}" for key, count in unscored.items() if count]
    if reasons:
        counts = f"{summary['scored']:,} of {summary['data']['held_out']:,}"
        yield f"{counts} held-out ratings are scored: {'; '.join(reasons)}."


def _describe_disclosure(results: Results) -> Iterator[str]:
    if results.agents["responds"].any():
        yield _PROTOCOLS[results.summary["protocol"]]
        yield "`privacy` is a distance from the truth: an audit measures what the server learns."


def _describe_groups(results: Results, outcome: Outcome) -> Iterator[str]:
    summary = results.summary
    scenario = outcome.game.population.scenario
    if not summary["groups"]:
        if "courtship" in results.tables:
            yield "No two neighbours both expect to gain, so no pair formed."
        elif scenario.is_cooperative:
            yield "No group formed, so all players played selfishly."
        return
    if summary["shares_ratings"]:
        shared = "item lists" if outcome.game.population.dataset.is_implicit else "ratings"
        verb = "learn" if "held_out_borrowed" in summary else "learn from"
        yield f"Partners {verb} each other's {shared} before play."
    elif "price_gap" in summary["certificate"]:
        yield "A pact shares only sums and Lagrange multipliers: no member learns another's rating."
    if "coalitions" in results.tables:
        yield _describe_coalitions(results.coalitions, scenario.cooperation.min_gain)


def _describe_coalitions(coalitions: pd.DataFrame, min_gain: float) -> str:
    """State what the coalitions gained, or why they gained nothing."""
    total = len(coalitions)
    has_gain = coalitions["outcome"] == "gains"
    threshold = f"{100 * min_gain:g}%"
    explanations = {
        "weak": "the members' declarations move each other's recommendations too little to save "
        f"{threshold} of their disclosure",
        "free": "the members disclose nothing even when selfish",
        "capped": f"no joint choice was found that saves {threshold} and harms no member",
        "failed": "the solver found no solution",
    }
    clauses = []
    for name, count in coalitions["outcome"][~has_gain].value_counts().items():
        scope = f"in {count:,} of {total:,} groups " if total > 1 else ""
        clauses.append(scope + explanations[str(name)])
    if not has_gain.any():
        return f"Joint optimisation brings no measurable gain: {'; '.join(clauses)}."
    gains = coalitions["gain"][has_gain]
    subject = f"In {len(gains):,} of {total:,} coalitions, members" if total > 1 else "The members"
    saving = f"{100 * gains.mean():.3g}% less{' on average' if len(gains) > 1 else ''}"
    gain = (
        f"{subject} disclose {saving} than selfish play would against the same outsiders "
        "(a local optimum)"
    )
    return f"{'; '.join([gain, *clauses])}."


def _describe_provenance(summary: Mapping[str, Any]) -> Iterator[str]:
    if components := [f"{label} ({key})" for key, label in summary["own_parts"]]:
        yield f"Custom components: {', '.join(components)}."
    if (check := summary.get("solver_check")) and check["agents"]:
        yield (
            f"The compiled solver agrees with cvxpy to {check['difference']:.1g} on a sample of "
            f"{check['agents']} players."
        )
        if summary["fallbacks"]:
            yield f"The compiled solver fell back to cvxpy for {summary['fallbacks']} problems."
    if summary["data"]["synthetic"]:
        yield SYNTHETIC_CAVEAT
