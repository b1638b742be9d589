"""Prices that are monotonic in some covariates by construction, whatever the underlying price function does.

A request is priced at each knot of each monotonic covariate, with the other monotonic covariates at fixed reference
values and with the request's own random key. Isotonic regression makes each covariate's prices monotonic, and the
result is the sum of their interpolated effects. Each effect depends on one monotonic covariate only, so the sum is
monotonic in all of them, and rounding and clipping preserve that.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.knots import compute_knot_weights, select_knots

_MAX_LEVEL_KNOTS = 12
"""A category with more levels is interpolated between some of them, as a number is."""


class MonotonicKnots(NamedTuple):
    """The knots of all monotonic covariates, with one entry per knot. Each covariate's last knot is NaN, for missing.

    Attributes:
        covariate_index: The covariate that the knot belongs to.
        value: The encoded value of that covariate.
        weight: The number of customers near the knot, plus 1.
        reference_value: The covariate's median, at which it is fixed while another covariate varies.
    """

    covariate_index: IntArray
    value: FloatArray
    weight: FloatArray
    reference_value: FloatArray


def fit_monotonic_knots(
    directions: Sequence[int], level_counts: Sequence[int], covariates: FloatArray
) -> MonotonicKnots:
    """Return the knots of each covariate whose entry of `directions` is not 0, for customers with `covariates`."""
    entries: list[tuple[float, float, float, float]] = []
    for index in np.flatnonzero(directions).tolist():
        column, level_count = covariates[:, index], level_counts[index]
        if not level_count:
            knots = select_knots(column, 0, 1)
        elif level_count <= _MAX_LEVEL_KNOTS:
            knots = np.arange(float(level_count))
        else:
            knots = np.unique(select_knots(column, 0, level_count - 1).round())
        weights = compute_knot_weights(knots, column) + 1
        median = knots[np.searchsorted(weights.cumsum(), weights.sum() / 2)]
        entries += [(index, *knot, median) for knot in zip([*knots, np.nan], [*weights, 1.0], strict=True)]
    indices, *columns = np.array(entries).reshape(-1, len(MonotonicKnots._fields)).T.copy()
    return MonotonicKnots(indices.astype(np.int64), *columns)


def select_monotonic_prices(
    select_prices: Callable[[PricingBatch], PriceDecision],
    batch: PricingBatch,
    directions: Sequence[int],
    knots: MonotonicKnots,
) -> PriceDecision:
    """Return an approximation of `select_prices(batch)` that is monotonic in the covariates with `knots`.

    `directions` has one entry per covariate: 1 for increasing, -1 for decreasing, and 0 for unconstrained.
    `select_prices` receives one copy of `batch` per knot and one for the reference values, concatenated.
    """
    row_count, knot_count = len(batch.random_key), len(knots.value)
    variants = batch.select_rows(np.tile(np.arange(row_count), knot_count + 1))
    covariates = variants.covariates.reshape(knot_count + 1, *batch.covariates.shape)
    covariates[:, :, knots.covariate_index] = knots.reference_value
    covariates[np.arange(knot_count), :, knots.covariate_index] = knots.value[:, None]
    decision = select_prices(variants)
    # The axes are the stage of the decision, the request and the variant.
    indices = np.array(decision, np.float64).reshape(len(decision), knot_count + 1, row_count).transpose(0, 2, 1)
    total = indices[..., -1].copy()
    for covariate_index in np.unique(knots.covariate_index).tolist():
        entries = np.flatnonzero(knots.covariate_index == covariate_index)
        ordered, column, direction = entries[:-1], batch.covariates[:, covariate_index], directions[covariate_index]
        increasing = fit_isotonic(direction * indices[..., ordered], knots.weight[ordered])
        prices = direction * _interpolate_increasing(knots.value[ordered], increasing, np.nan_to_num(column))
        total += np.where(np.isnan(column), indices[..., entries[-1]], prices) - indices[..., -1]
    return PriceDecision(*np.clip(np.rint(total).astype(np.int64), batch.min_index, batch.max_index))


def fit_isotonic(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted least squares fit to `values` that does not decrease along the last axis.

    Entry k is the maximum over i <= k of the minimum over j >= k of the weighted mean of the entries i to j.
    """
    result = np.full(values.shape, -np.inf)
    for start in range(len(weights)):
        means = np.cumsum(values[..., start:] * weights[start:], axis=-1) / np.cumsum(weights[start:])
        minima = np.minimum.accumulate(means[..., ::-1], axis=-1)[..., ::-1]
        np.maximum(result[..., start:], minima, out=result[..., start:])
    return result


def _interpolate_increasing(knots: FloatArray, values: FloatArray, column: FloatArray) -> FloatArray:
    """Interpolate each request's own `values`, of shape (stages, requests, knots), at its entry of `column`."""
    positions = np.interp(column, knots, np.arange(len(knots)))
    rows, lower_knots = np.arange(len(column)), positions.astype(np.int64)
    lower, upper = values[:, rows, lower_knots], values[:, rows, np.minimum(lower_knots + 1, len(knots) - 1)]
    # Without the minimum, a rounding error could exceed the value at the next knot.
    result: FloatArray = np.minimum(lower + (positions - lower_knots) * (upper - lower), upper)
    return result
