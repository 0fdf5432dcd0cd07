"""The schema of the `[trust]` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from reticent.scenarios.fields import (
    Count,
    Fraction,
    Positive,
    Settings,
    TableField,
    UsedWhen,
    as_id,
    as_tuple,
    is_number,
)

THESIS = {
    "predictor": "resnick",
    "negative_weights": True,
    "friend_floor": False,
    "non_edges": 0,
    "optimiser": "thesis",
    # The thesis states no regularisation. Without early stopping it needs a stronger one.
    "ridge": 0.1,
    # The thesis changes its step size after 100 iterations, so its runs lasted at least that long.
    "min_steps": 100,
}


def _validate_threshold(value: Any) -> float | str:
    if is_number(value) and 0 <= value <= 1:
        return float(value)
    if isinstance(value, str) and value == "mean":
        return value
    raise ValueError(f"should be a number from 0 to 1, or 'mean', not {value!r}")


Levels = Annotated[tuple[Fraction, ...], BeforeValidator(as_tuple), Field(max_length=50)]


class Trust(Settings):
    """The trust model (`mode = "trust"`): how many ratings each user reveals to each other."""

    preset: Literal["default", "thesis"] = "default"
    """`thesis` follows Bunea's text, faults included. It changes the defaults of `predictor`,
    `negative_weights`, `friend_floor`, `non_edges`, `optimiser`, `ridge` and `min_steps`; a key
    that the scenario sets takes precedence."""
    privacy: Fraction = 0.2
    """P0: the fraction of a user's ratings that is hidden from the server, and from a viewer whose
    trust equals the threshold."""
    threshold: Annotated[float | Literal["mean"], PlainValidator(_validate_threshold)] = "mean"
    """The trust at which privacy equals `privacy`: a number, or the `mean` over all pairs."""
    user_privacy: TableField | None = None
    """A table of user, P0. An unlisted user takes `privacy`."""
    user_threshold: TableField | None = None
    """A table of user, threshold. An unlisted user takes `threshold`."""
    exposure: Fraction | None = None
    """The target fraction of ratings that the average viewer sees. If set, the server sees this
    fraction, and P0 is calibrated to it instead of taken from `privacy`."""
    curve: Literal["exponential", "linear", "piecewise"] = "exponential"
    """The map from trust to privacy: `exponential` (Eq. 4.4), `linear` through the same two points,
    or `piecewise` (Eq. 2.24)."""
    alpha: Annotated[Fraction, UsedWhen("curve", ("piecewise",))] = 0.5
    """Under `piecewise`, privacy at or above the threshold is α (1 − trust) + (1 − α) P0."""
    gamma: Annotated[Fraction, UsedWhen("curve", ("piecewise",))] = 0.5
    """Under `piecewise`, privacy below the threshold is γ (1 − trust) + P0, and at most 1."""
    hide: Literal["random", "rarest", "unusual"] = "random"
    """Which ratings a user hides first: random ones, those of the items with the fewest raters, or
    those furthest from the other users' ratings of the item."""
    friend_floor: bool = True
    """Whether trust along a declared edge is at least the truster's threshold."""
    predictor: Literal["residual", "resnick"] = "residual"
    """`residual` applies Resnick's formula, with shrunk weights, to the residuals of user and item
    biases. `resnick` applies it to mean-centred ratings."""
    negative_weights: bool = False
    """Whether users whose ratings correlate negatively with the viewer's count as neighbours."""
    shrinkage: Annotated[float, Field(ge=0), UsedWhen("predictor", ("residual",))] = 100.0
    """Under `residual`, a weight over n co-rated items is multiplied by n / (n + shrinkage)."""
    damping: Annotated[float, Field(ge=0), UsedWhen("predictor", ("residual",))] = 0.25
    """Under `residual`, the weight of the bias baseline relative to the neighbours' weights."""
    factors: Annotated[int, Field(ge=1, le=200)] = 10
    """The rank of the matrix factorisation that infers trust (SoRec)."""
    graph_weight: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """λ_C: the weight of the trust graph in the factorisation's loss, relative to the ratings."""
    ridge: Annotated[Positive, Field(le=1e6)] = 0.02
    """λ: the L2 regularisation of the factors."""
    non_edges: Annotated[int, Field(ge=0, le=20)] = 1
    """The number of negative samples (pairs without an edge) for each declared edge."""
    optimiser: Literal["descent", "thesis"] = "descent"
    """`descent` never increases the loss, and stops early on validation error. `thesis` has the
    initialisation, step size schedule and stopping rule of Section 4.2.4."""
    min_steps: Count = 10
    """The minimum number of iterations of the factorisation, unless `max_steps` is lower."""
    max_steps: Count = 500
    """The maximum number of iterations of the factorisation."""
    levels: Levels = (0.001, 0.05, 0.5, 0.9)
    """Further values of P0, evaluated with trust held fixed to plot accuracy against exposure. An
    empty list skips them."""
    focus: Annotated[str, BeforeValidator(as_id)] | None = None
    """The user whose ego network is plotted. Unset: one with about a dozen friends."""

    @model_validator(mode="after")
    def _apply_preset(self) -> Self:
        if self.preset == "thesis":
            # These stay unset, so that they follow the preset if an override changes it.
            vars(self).update({key: THESIS[key] for key in THESIS.keys() - self.model_fields_set})
        return self
