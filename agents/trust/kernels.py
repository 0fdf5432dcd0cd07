"""numba kernels: factors to trust, trust to visible ratings, visible ratings to predictions.

No array has shape (users, users). Trust is computed per pair on demand, and the visible ratings
are a prefix of each profile, so their mean comes from a prefix sum. The kernels call each other,
so they share one file: numba's cache is invalidated only by the file that defines a kernel.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from reticent.core.ratings import Floats, Indices
from reticent.core.threads import compile_kernel

CURVES = ("exponential", "linear", "piecewise", "uniform")
EXPONENTIAL, LINEAR, PIECEWISE, UNIFORM = range(4)
EPSILON = 1e-9
"""Rounding guard: (1 − 0.8) × 5 is just below 1, and a smaller deviation counts as zero."""
MEAN_SAMPLE_SIZE = 256
"""A viewer estimates the global mean from about this many evenly spaced users."""
VIEWER_PRIOR, OWNER_PRIOR, ITEM_PRIOR = 2.5, 6.0, 1.5
"""Pseudo-counts that shrink each bias to 0. The owner's is the largest, because that bias is not
corrected for the biases of the items that the owner rated."""
NO_SLOT = 2**32 - 1

Visibility = tuple[Indices, Indices, Floats]
"""For one viewer: the slot of each owner; and by slot, the count and mean of visible ratings."""

_kernel = compile_kernel(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
_inlined = njit(inline="always")


class ItemIndex(NamedTuple):
    """Inverted index: item `i` has `offsets[i]:offsets[i + 1]` of the next three arrays."""

    offsets: Indices
    owners: Indices
    values: Floats
    ranks: Indices
    prefix_offsets: Indices
    prefix_sums: Floats
    """`prefix_sums[prefix_offsets[u] + k]` is the sum of user `u`'s first `k` ratings."""


class TrustArrays(NamedTuple):
    """Factors U and Z, and the edges into viewer `v` as `trusters[offsets[v]:offsets[v + 1]]`."""

    rank: tuple[int, ...]
    owner_factors: Floats
    viewer_factors: Floats
    offsets: Indices
    trusters: Indices
    min_trust: Floats
    """Each owner's lower bound on trust along a declared edge."""


class PrivacyCurves(NamedTuple):
    """The map from trust to privacy. `curve` indexes `CURVES`; the arrays are by owner."""

    curve: int
    alpha: float
    gamma: float
    base_privacy: Floats
    threshold: Floats
    slope: Floats
    sizes: Indices


class PredictorOptions(NamedTuple):
    residual: bool
    negative_weights: bool
    shrinkage: float
    damping: float
    midpoint: float


@_kernel
def compute_prefix_sums(offsets: Indices, values: Floats) -> Floats:
    """Cumulative sums that restart at each offset, so rounding errors never cross users."""
    sums = values.copy()
    row = 0
    for index in range(len(sums)):
        if row < len(offsets) and index == offsets[row]:
            row += 1
        else:
            sums[index] += sums[index - 1]
    return sums


@_kernel
def _fill_trust(
    arrays: TrustArrays, viewer: int, edge_marks: Indices, owners: Indices, trust: Floats
) -> None:
    """Write each owner's trust in `viewer`, which is above 0. `edge_marks` is scratch space."""
    for edge in range(arrays.offsets[viewer], arrays.offsets[viewer + 1]):
        edge_marks[arrays.trusters[edge]] = viewer
    for index, owner in enumerate(owners):
        score = np.float32(0)
        for factor in range(len(arrays.rank)):
            score += arrays.owner_factors[owner, factor] * arrays.viewer_factors[viewer, factor]
        trust[index] = max(score, np.float32(-60))
    for index in range(len(owners)):
        trust[index] = 1 / (1 + np.float64(np.exp(-np.float32(trust[index]))))
    for index, owner in enumerate(owners):
        if edge_marks[owner] == viewer:
            trust[index] = max(trust[index], arrays.min_trust[owner])


@_kernel
def compute_trust(arrays: TrustArrays, owners: Indices, viewers: Indices) -> Floats:
    """Return T = g(U · Z) (Section 4.2.2) of `owners`, shape (n, k), in `viewers`, shape (n,)."""
    trust = np.empty(owners.shape)
    edge_marks = np.full(len(arrays.owner_factors), -1, np.int32)
    for row in range(len(viewers)):
        _fill_trust(arrays, viewers[row], edge_marks, owners[row], trust[row])
    return trust


@_kernel
def apply_curve(curves: PrivacyCurves, owners: Indices, levels: Floats) -> None:
    """Overwrite trust `levels` by the privacy of `owners`, both shape (n,) (Eq. 4.4 or 2.24)."""
    if curves.curve == EXPONENTIAL:
        for index, owner in enumerate(owners):
            levels[index] = np.exp(curves.slope[owner] * levels[index])
    elif curves.curve == LINEAR:
        for index, owner in enumerate(owners):
            levels[index] = max(1 + curves.slope[owner] * levels[index], 0.0)
    elif curves.curve == PIECEWISE:
        for index, owner in enumerate(owners):
            distrust = 1 - levels[index]
            base_privacy = curves.base_privacy[owner]
            if levels[index] >= curves.threshold[owner]:
                levels[index] = curves.alpha * distrust + (1 - curves.alpha) * base_privacy
            else:
                levels[index] = min(curves.gamma * distrust + base_privacy, 1.0)
    else:
        for index, owner in enumerate(owners):
            levels[index] = curves.base_privacy[owner]


@_kernel
def count_visible(sizes: Indices, owners: Indices, privacy: Floats, counts: Indices) -> None:
    """Write floor((1 − privacy) × sizes[owners]) to `counts`, shape (n,) (Section 4.3)."""
    for index, owner in enumerate(owners):
        counts[index] = int((1 - privacy[index]) * sizes[owner] + EPSILON)


@_kernel
def predict(
    index: ItemIndex,
    arrays: TrustArrays,
    curves: PrivacyCurves,
    options: PredictorOptions,
    viewers: Indices,
    training: tuple[Indices, Indices, Floats],
    queries: tuple[Indices, Indices],
    baseline: Floats,
    correction: Floats,
) -> None:
    """Evaluate Resnick's formula (Eq. 2.3) on the ratings visible to each viewer (Section 4.4).

    Parameters
    ----------
    index, arrays, curves, options
        Read-only inputs, shared between threads.
    viewers
        The users whose queries are answered, shape (viewer_count,).
    training, queries
        CSR arrays by user: (offsets, items, values) and (offsets, items).
    baseline, correction
        Outputs, shape (query_count,), whose sum is the prediction. `correction` is not written
        where the viewer has no neighbour.
    """
    training_offsets, training_items, training_values = training
    query_offsets, query_items = queries
    user_count = len(index.prefix_offsets)
    viewer_prior, owner_prior = (VIEWER_PRIOR, OWNER_PRIOR) if options.residual else (0.0, 0.0)
    stride = -(-user_count // MEAN_SAMPLE_SIZE)
    # Each owner relevant to the viewer gets a slot. Slot 0 is the viewer, with nothing visible.
    slots = np.full(user_count, NO_SLOT, np.uint32)
    owners = np.empty(user_count + 1, np.uint32)
    counts = np.zeros(user_count, np.int32)
    means = np.zeros(user_count)
    levels = np.empty(user_count)
    moments = np.empty((user_count, 4))
    edge_marks = np.full(user_count, -1, np.int32)
    for viewer in viewers:
        profile = slice(training_offsets[viewer], training_offsets[viewer + 1])
        rows = slice(query_offsets[viewer], query_offsets[viewer + 1])
        items, values = training_items[profile], training_values[profile]
        slots[viewer], owners[0] = 0, viewer
        slot_count = candidate_count = _assign_slots(index, query_items[rows], slots, owners, 1)
        if options.residual:
            slot_count = _assign_slots(index, items, slots, owners, slot_count)
        needs_mean = options.residual or not len(items)
        mean_sample = range(viewer % stride, user_count if needs_mean else 0, stride)
        for owner in mean_sample:
            if slots[owner] == NO_SLOT:
                slots[owner], owners[slot_count] = slot_count, owner
                slot_count += 1

        if curves.curve != UNIFORM:
            _fill_trust(arrays, viewer, edge_marks, owners[:slot_count], levels)
        apply_curve(curves, owners[:slot_count], levels)
        count_visible(curves.sizes, owners[:slot_count], levels, counts)
        counts[0] = 0

        total = weight = 0.0
        for owner in mean_sample:
            count = len(items) if owner == viewer else counts[slots[owner]]
            total += index.prefix_sums[index.prefix_offsets[owner] + count] / (count + VIEWER_PRIOR)
            weight += count / (count + VIEWER_PRIOR)
        mean = total / weight if weight else options.midpoint
        for slot in range(slot_count):
            total = index.prefix_sums[np.uint32(index.prefix_offsets[owners[slot]] + counts[slot])]
            means[slot] = (total + owner_prior * mean) / max(counts[slot] + owner_prior, 1)

        visibility = slots, counts, means
        biases = _estimate_item_biases(index, visibility, items, options.residual)
        viewer_mean = mean + (values - biases - mean).sum() / max(len(items) + viewer_prior, 1)
        residuals = values - viewer_mean - biases
        _fill_moments(index, visibility, items, residuals, biases, moments[:candidate_count])
        biases = _estimate_item_biases(index, visibility, query_items[rows], options.residual)
        baseline[rows] = viewer_mean + biases
        _fill_corrections(
            index, visibility, query_items[rows], biases, moments, options, correction[rows]
        )
        for assigned in owners[:slot_count]:
            slots[assigned] = NO_SLOT


@_inlined
def _get_entries(index: ItemIndex, item: int) -> range:
    # Unsigned, so that numba omits its check for negative indices.
    return range(np.uint64(index.offsets[item]), np.uint64(index.offsets[item + 1]))


@_kernel
def _assign_slots(
    index: ItemIndex, items: Indices, slots: Indices, owners: Indices, slot_count: int
) -> int:
    """Assign a slot to each rater of `items` that has none, and return the new `slot_count`."""
    for item in items:
        for entry in _get_entries(index, item):
            owner = index.owners[entry]
            slot = slots[owner]
            owners[np.uint32(slot_count)] = owner
            slots[owner] = min(slot, np.uint32(slot_count))
            slot_count += slot == NO_SLOT
    return slot_count


@_kernel
def _estimate_item_biases(
    index: ItemIndex, visibility: Visibility, items: Indices, residual: bool
) -> Floats:
    """Return the shrunk bias of each item from its visible ratings; zeros unless `residual`."""
    slots, counts, means = visibility
    biases = np.zeros(len(items))
    for position in range(len(items) if residual else 0):
        total = weight = 0.0
        for entry in _get_entries(index, items[position]):
            slot = slots[index.owners[entry]]
            visible = index.ranks[entry] < counts[slot]
            total += visible * (index.values[entry] - means[slot])
            # The rating is part of its owner's mean, so its weight is below 1.
            weight += visible * (1 - 1 / (counts[slot] + OWNER_PRIOR))
        biases[position] = total / (weight + ITEM_PRIOR)
    return biases


@_kernel
def _fill_moments(
    index: ItemIndex,
    visibility: Visibility,
    items: Indices,
    residuals: Floats,
    biases: Floats,
    moments: Floats,
) -> None:
    """Write Eq. 2.4's Σxy, Σx², Σy² and the co-rated count to `moments`, shape (slots, 4)."""
    slots, counts, means = visibility
    moments[:] = 0
    for position, item in enumerate(items):
        for entry in _get_entries(index, item):
            slot = slots[index.owners[entry]]
            if slot < len(moments) and index.ranks[entry] < counts[slot]:
                owner_residual = index.values[entry] - means[slot] - biases[position]
                moments[slot, 0] += residuals[position] * owner_residual
                moments[slot, 1] += residuals[position] * residuals[position]
                moments[slot, 2] += owner_residual * owner_residual
                moments[slot, 3] += 1


@_kernel
def _fill_corrections(
    index: ItemIndex,
    visibility: Visibility,
    items: Indices,
    biases: Floats,
    moments: Floats,
    options: PredictorOptions,
    correction: Floats,
) -> None:
    """Write the Pearson-weighted mean of the neighbours' residuals for each item (Eq. 2.3)."""
    slots, counts, means = visibility
    for position, item in enumerate(items):
        total = total_weight = 0.0
        for entry in _get_entries(index, item):
            slot = slots[index.owners[entry]]
            min_variance = min(moments[slot, 1], moments[slot, 2])
            if (index.ranks[entry] < counts[slot]) & (min_variance > EPSILON**2):
                weight = moments[slot, 0] / np.sqrt(moments[slot, 1] * moments[slot, 2])
                weight *= (abs(weight) if options.negative_weights else weight) > EPSILON
                weight *= moments[slot, 3] / (moments[slot, 3] + options.shrinkage)
                total += weight * (index.values[entry] - means[slot] - biases[position])
                total_weight += abs(weight)
        if total_weight > 0:
            correction[position] = total / (total_weight + options.damping)
