"""Runs the attacks on a game's trace, and estimates their success with confidence intervals."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from reticent.agents.recommenders.item_weights import fit_ease
from reticent.attacks import ATTACKS, KNOWN_ITEM_COUNT
from reticent.attacks.attackers import (
    compute_reconstruction_errors,
    detect_positives,
    infer_membership,
)
from reticent.attacks.attribute_inference import (
    CrossValidation,
    build_representations,
)
from reticent.attacks.evidence import AttackDataset
from reticent.attacks.features import ItemStatistics, to_weights
from reticent.attacks.linkage import compute_linkage_rates
from reticent.attacks.posterior import compute_spectra
from reticent.attacks.public_model import ATTACK_SCALE
from reticent.core.cache import LruCache, compute_digest
from reticent.core.errors import InputError
from reticent.core.ratings import Floats, Indices, Ratings
from reticent.core.streams import create_rng
from reticent.core.threads import isolate_warning_filters, limit_blas_threads
from reticent.data.attributes import select_attribute_classes
from reticent.metrics.catalogue import Columns, list_available_measures
from reticent.metrics.cohorts import build_cohort_masks, get_linked_clusters
from reticent.models.game.trace import GameTrace
from reticent.scenarios.components import get_label, get_name, resolve_component

log = logging.getLogger(__name__)

_MIN_COHORT_SIZE = 10
_MAX_PROFILES = 10_000
_MAX_PROFILE_RATINGS = 1_000_000
_PREDICT_METHODS = {"attacker": "predict", "classifier": "predict_proba"}
_ESTIMATE_COLUMNS = ["cohort", "measure", "value", "low", "high", "players"]


class Audit(NamedTuple):
    """The results of the attacks on one game."""

    columns: dict[str, Floats]
    """The per-player inputs of the attack measures. NaN for a player who was not attacked."""
    estimates: pd.DataFrame
    """`cohort`, `measure`, `value`, its confidence interval from `low` to `high`, and `players`."""
    target_errors: pd.DataFrame
    """The table `guesses`: each target's reconstruction errors or membership AUC."""
    attributes: list[str]
    custom_models: list[str]
    attacks: Collection[str]
    has_public_model: bool
    """False if the attackers could not use the recommender."""

    @property
    def overall_values(self) -> dict[str, float]:
        """Each measure's value over all players."""
        rows = self.estimates[self.estimates["cohort"] == "all"]
        return dict(zip(rows["measure"], rows["value"].tolist(), strict=True))


class Auditor:
    """Audits games in sequence, and reuses the result of a built-in attack on identical input.

    Parameters
    ----------
    attributes
        The attributes to infer. By default, gender and age, or else the first two suitable ones.
    attacker, classifier
        Custom models. By default, the scenario's if the game was played in this process, or else
        the built-in ones.
    known_item_count
        The number of a target's items that the linkage attack knows.
    """

    def __init__(
        self,
        attributes: Sequence[str] | None = None,
        attacker: Any = None,
        classifier: Any = None,
        known_item_count: int = KNOWN_ITEM_COUNT,
    ) -> None:
        self._attributes = attributes
        self._models = {"attacker": attacker, "classifier": classifier}
        self._known_item_count = known_item_count
        self._background_cache = LruCache(1)
        self._model_cache = LruCache(1)
        self._spectra_cache = LruCache(2)
        self._attack_cache = LruCache()

    @limit_blas_threads()
    @isolate_warning_filters()
    def audit_run(
        self, trace: GameTrace, attacks: Collection[str] = ATTACKS, *, brief: bool = False
    ) -> Audit:
        """Run `attacks`. `brief` infers only the first attribute, without the shuffled control."""
        models = {
            key: getattr(trace.server_settings, key, None) if model is None else model
            for key, model in self._models.items()
        }
        classes = select_attribute_classes(trace.attributes, self._attributes)
        log.info("Auditing %s", trace.name)
        dataset = AttackDataset.from_trace(trace, self._model_cache)
        targets = dataset.view.targets
        target_columns: dict[str, Floats] = {}
        errors: dict[str, Floats] = {}
        if "reconstruction" in attacks:
            attack = self._attack_membership if trace.is_implicit else self._attack_ratings
            target_columns, errors = attack(dataset, models["attacker"])
        if "linkage" in attacks:
            rates = compute_linkage_rates(dataset, self._known_item_count, trace.is_implicit)
            target_columns = target_columns | {"linkage_rate": rates}
        columns = _expand_columns(target_columns, targets, len(dataset.user_ids))
        labels = {"user": dataset.user_ids[targets], "ratings": dataset.private.sizes[targets]}

        attributes = []
        names = list(classes) if "attribute" in attacks else []
        for name in names[:1] if brief else names:
            if attribute_columns := self._infer_attribute(
                dataset, name, classes[name].codes, models["classifier"], brief, trace.is_implicit
            ):
                columns |= attribute_columns
                attributes.append(name)

        rows = [
            *_estimate_measures(trace.columns, columns, dataset.clusters),
            *_summarize_privacy_budgets(trace.columns),
        ]
        estimates = pd.DataFrame(rows, columns=_ESTIMATE_COLUMNS)
        custom = [f"{get_label(m)} ({key})" for key, m in models.items() if m is not None]
        target_errors = pd.DataFrame(labels | errors)
        has_model = dataset.view.model is not None
        return Audit(columns, estimates, target_errors, attributes, custom, attacks, has_model)

    def _attack_ratings(self, dataset: AttackDataset, attacker: Any) -> tuple[dict, dict]:
        """Return the targets' columns for the measures, and those for the table `guesses`."""
        errors = self._reconstruct_ratings(dataset, attacker)
        private, rng = dataset.private, create_rng(dataset.seed, "audit", "null")
        random_ratings = private.with_values(rng.choice(dataset.view.history.values, len(private)))
        null_errors = self._reconstruct_ratings(dataset.with_declarations(random_ratings), None)

        def compute_leakage(errors: dict[str, Floats], name: str) -> Floats:
            # With the floor, ratings that are predictable without declarations have not leaked.
            return 1 - np.maximum(errors[name], 1e-9) / np.maximum(errors["without"], 1e-9)

        columns = {
            "blind_error": np.maximum(errors["without"], 1e-9),
            "leakage": compute_leakage(errors, "final"),
            "leakage_transcript": compute_leakage(errors, "transcript"),
            "leakage_p90": compute_leakage(errors, "transcript"),
            "leakage_p90_null": compute_leakage(null_errors, "final"),
        }
        view = dataset.view
        squared_unit = (view.data_scale.width / ATTACK_SCALE.width) ** 2
        to_mse = squared_unit / dataset.private.sizes[view.targets]
        return columns, {f"mse_{name}": to_mse * values for name, values in errors.items()}

    def _reconstruct_ratings(self, dataset: AttackDataset, attacker: Any) -> dict[str, Floats]:
        view, model = dataset.view, dataset.view.model

        def compute_errors(statistics: ItemStatistics, resolved: Any) -> dict[str, Floats]:
            spectra = None
            if model is not None and view.has_best_responses:
                lists = compute_digest(model.declared.offsets, model.declared.items, view.targets)
                spectra = self._spectra_cache.get_or_compute(
                    (model.cache_key, lists), lambda: compute_spectra(model, view.targets)
                )
            return compute_reconstruction_errors(dataset, statistics, spectra, resolved)

        return self._run_attack(dataset, attacker, ItemStatistics.from_history, compute_errors)

    def _attack_membership(self, dataset: AttackDataset, attacker: Any) -> tuple[dict, dict]:
        columns = self._run_attack(
            dataset,
            attacker,
            lambda history: fit_ease(to_weights(history)),
            partial(infer_membership, dataset),
        )
        return columns, {"membership_auc": columns["membership_auc"]}

    def _run_attack(
        self,
        dataset: AttackDataset,
        attacker: Any,
        fit_background: Callable[[Ratings], Any],
        attack: Callable[[Any, Any], dict[str, Floats]],
    ) -> dict[str, Floats]:
        view = dataset.view
        history_key = compute_digest(view.history)
        labels = dataset.clusters, view.known_clusters, view.targets
        digest = compute_digest(view.declared, *(view.rounds or ()), dataset.private, *labels)

        def compute_result() -> dict[str, Floats]:
            background = self._background_cache.get_or_compute(
                history_key, lambda: fit_background(view.history)
            )
            return attack(background, resolve_attack_model(attacker, "attacker"))

        model_key = view.model and (view.model.cache_key, view.has_best_responses)
        return self._memoize(
            (history_key, digest, dataset.seed, model_key), attacker, compute_result
        )

    def _memoize[Value](
        self, key: Hashable, custom_model: Any, compute: Callable[[], Value]
    ) -> Value:
        """Cache only the built-in models' results: a custom model has no reliable cache key."""
        if custom_model is not None:
            return compute()
        return self._attack_cache.get_or_compute(key, compute)

    def _infer_attribute(
        self,
        dataset: AttackDataset,
        name: str,
        codes: Indices,
        classifier: Any,
        brief: bool,
        is_implicit: bool,
    ) -> dict[str, Floats]:
        """Return the columns of each measure of one attribute, from its class `codes`."""
        rng = create_rng(dataset.seed, "audit", "profiles")
        players = rng.permutation(np.flatnonzero(codes >= 0))[:_MAX_PROFILES]
        sizes = dataset.private.sizes[players]
        players = np.sort(players[np.cumsum(sizes) <= _MAX_PROFILE_RATINGS])
        _, classes = np.unique(codes[players], return_inverse=True)
        if len(np.unique(dataset.clusters[players])) < 3:  # Nearly all are in one group.
            return {}
        model = resolve_attack_model(classifier, "classifier")

        def predict_scores(source: AttackDataset, labels: Indices) -> dict[str, Floats]:
            view, clusters = source.view, source.clusters[players]
            validation = CrossValidation.from_clusters(labels, clusters, source.seed, model)
            inputs = view.declared, source.private, view.known_clusters, validation.folds
            return self._memoize(
                (compute_digest(*inputs, players, labels), view.model and view.model.cache_key),
                classifier,
                lambda: validation.predict_stacked(
                    build_representations(source, players, is_implicit)
                ),
            )

        declared = predict_scores(dataset, classes)
        # True ratings link no players, so this attack is the same under every mode.
        true = predict_scores(dataset.with_declarations(dataset.private), classes)
        attacks = {
            "": (classes, declared["stacked"]),
            "_clean": (classes, declared["clean"]),
            "_true": (classes, true["stacked"]),
            "_viewed": (classes, declared["items"]),
        }
        if not brief:
            shuffled = rng.permutation(classes)
            attacks["_shuffled"] = shuffled, predict_scores(dataset, shuffled)["stacked"]

        columns: dict[str, Floats] = {}
        for suffix, (labels, scores) in attacks.items():
            measure = f"{name}_auc{suffix}"
            columns[measure] = labels.astype(float)
            columns |= {f"{measure}:{code}": column for code, column in enumerate(scores.T)}
        is_detected = [
            detect_positives(column, classes == code)
            for code, column in enumerate(declared["stacked"].T)
        ]
        columns[f"{name}_tpr"] = np.array(is_detected, float)[classes, np.arange(len(classes))]
        return _expand_columns(columns, players, len(codes))


def resolve_attack_model(setting: Any, key: str) -> Any:
    """Return the `attacker` or `classifier` for an instance, class or import path, or None."""
    component = resolve_component(setting)
    model = component() if isinstance(component, type) else component
    method = _PREDICT_METHODS[key]
    if setting is not None and not (hasattr(model, "fit") and hasattr(model, method)):
        raise InputError(f"The {key} {get_name(setting)} needs the methods `fit` and `{method}`.")
    return model


def _expand_columns(
    columns: dict[str, Floats], players: Indices, player_count: int
) -> dict[str, Floats]:
    """Extend columns that cover only `players` to all players, with NaN for the others."""
    expanded = {name: np.full(player_count, np.nan) for name in columns}
    for name, values in columns.items():
        expanded[name][players] = values
    return expanded


def _estimate_measures(
    players: Columns, attack_columns: Columns, clusters: Indices
) -> Iterator[tuple]:
    columns = {**players, **attack_columns}
    measures = [m for m in list_available_measures(columns) if m.name in attack_columns]
    for measure in sorted(measures, key=lambda measure: measure.name != "leakage"):
        for cohort, members in build_cohort_masks(players).items():
            statistic = measure.aggregate_players(columns, members)
            if (count := int(statistic.sample_mask.sum())) >= _MIN_COHORT_SIZE:
                value, low, high = measure.compute_interval(statistic, columns, clusters)
                yield cohort, measure.name, value, low, min(high, 1.0), count


def _summarize_privacy_budgets(players: Columns) -> Iterator[tuple]:
    """Yield the median, minimum and maximum ε of a true rating and of a profile, by cohort."""
    # Sequential composition: every member of a linked group may release the rating.
    _, clusters = np.unique(get_linked_clusters(players), return_inverse=True)
    rating_epsilon = np.bincount(clusters, players["epsilon"])[clusters]
    rating_counts = players["declared_ratings"] - players["borrowed"]
    for cohort, members in build_cohort_masks(players).items():
        epsilon = rating_epsilon[members]
        if np.isfinite(epsilon).all():
            budgets = {
                "epsilon_rating": epsilon,
                "epsilon_profile": epsilon * rating_counts[members],
            }
            for name, budget in budgets.items():
                yield cohort, name, np.median(budget), budget.min(), budget.max(), len(budget)
