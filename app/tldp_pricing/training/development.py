"""Projection of the profit that a sale will still earn before the outcome horizon.

The horizon is divided into equal age intervals. For each interval, a ridge regression on the sales that have passed
it predicts the profit of its events, as in the additive method of claims reserving. The regressors include the
price and its interactions, because cancellations and defaults depend on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import FloatArray, IntArray

INTERVAL_COUNT = 24
MIN_COHORT_SALES = 30
"""An interval that fewer sales have passed is not projected, so every sale is valued up to the same age."""
_MAX_LEVEL_COLUMNS = 100
_MAX_INTERACTIONS = 30
_PRICE_DEGREE = 3
# Each penalty is a number of pseudo-observations with no effect of a standardized regressor.
_PRICE_PENALTIES = (1.0, 10.0, 100.0)
_COVARIATE_PENALTY = 20.0
_INTERACTION_PENALTY = 100.0
_MIN_RELATIVE_DEVIATION = 1e-9
"""A regressor that varies by less than this fraction of its mean is constant, apart from rounding error."""


@dataclass(frozen=True)
class SaleHistories:
    """The events of a set of sales, one row per sale.

    Attributes:
        relative_price: The price, divided by the list price if there is one.
        scale: The positive amount to which a sale's events are proportional, such as price times units.
        first_profit: The profit of the first outcome.
        covariates: The encoded covariates.
        completed_intervals: The number of age intervals that the sale has passed.
        event_profits: The profit of the events that were reported in each of the `INTERVAL_COUNT` intervals.
    """

    relative_price: FloatArray
    scale: FloatArray
    first_profit: FloatArray
    covariates: FloatArray
    completed_intervals: IntArray
    event_profits: FloatArray

    @staticmethod
    def concatenate_rows(parts: Sequence["SaleHistories"]) -> "SaleHistories":
        """Return the rows of `parts`, which must not be empty, in order."""
        return SaleHistories(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))


def find_intervals(ages: FloatArray, horizon_seconds: float) -> IntArray:
    """Return the interval that contains each of `ages`, or `INTERVAL_COUNT` beyond the horizon.

    An interval includes its end, so the result is also the number of intervals that a sale of that age has passed.
    """
    return np.asarray(np.clip(np.ceil(ages * INTERVAL_COUNT / horizon_seconds) - 1, 0, INTERVAL_COUNT), np.int64)


def project_event_profits(sales: SaleHistories, level_counts: Sequence[int]) -> FloatArray:
    """Return each sale's event profit at the horizon: reported for the intervals it has passed, else predicted.

    `level_counts` has the number of levels of each categorical covariate, and 0 for the others.
    """
    profits = sales.event_profits.copy()
    covariates = _build_covariate_columns(sales, level_counts)
    prices = _standardize_columns(sales.relative_price[:, None])[:, 0]
    design, penalties = _build_design(prices, covariates)
    for interval in range(INTERVAL_COUNT):
        has_passed = sales.completed_intervals > interval
        if has_passed.sum() < MIN_COHORT_SALES:
            break
        targets = profits[has_passed, interval] / sales.scale[has_passed]
        if has_passed.all() or not targets.any():
            continue
        cohort_design, is_young = design[has_passed], ~has_passed
        coefficients = np.linalg.solve(cohort_design.T @ cohort_design + np.diag(penalties), cohort_design.T @ targets)
        # A polynomial must not be extrapolated to prices that the cohort did not pay.
        young_prices = np.clip(prices[is_young], prices[has_passed].min(), prices[has_passed].max())
        predictions = _build_design(young_prices, covariates[is_young])[0] @ coefficients
        profits[is_young, interval] = np.clip(predictions, targets.min(), targets.max()) * sales.scale[is_young]
    return np.asarray(profits.sum(axis=1))


def _build_covariate_columns(sales: SaleHistories, level_counts: Sequence[int]) -> FloatArray:
    """Return the standardized numeric covariates, first profit, and indicators of the most frequent levels."""
    columns, levels = [], []
    for index, level_count in enumerate(level_counts):
        values = sales.covariates[:, index]
        is_known = ~np.isnan(values)
        if level_count:
            counts = np.bincount(values[is_known].astype(np.int64))
            levels += [(-counts[code], index, code) for code in np.flatnonzero(counts >= MIN_COHORT_SALES)]
        elif is_known.any():
            columns.append(np.where(is_known, values, values[is_known].mean()))
    columns += [sales.covariates[:, index] == code for _, index, code in sorted(levels)[:_MAX_LEVEL_COLUMNS]]
    return _standardize_columns(np.column_stack([sales.first_profit / sales.scale, *columns]))


def _build_design(prices: FloatArray, covariates: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the design matrix, and the ridge penalty of each of its columns."""
    interactions = covariates[:, :_MAX_INTERACTIONS] * prices[:, None]
    design = np.hstack([np.vander(prices, _PRICE_DEGREE + 1, increasing=True), covariates, interactions])
    penalties = [0.0, *_PRICE_PENALTIES]
    penalties += [_COVARIATE_PENALTY] * covariates.shape[1] + [_INTERACTION_PENALTY] * interactions.shape[1]
    return design, np.array(penalties)


def _standardize_columns(matrix: FloatArray) -> FloatArray:
    means, deviations = matrix.mean(axis=0), matrix.std(axis=0)
    is_varying = deviations > _MIN_RELATIVE_DEVIATION * np.abs(means)
    return np.asarray((matrix - means) / np.where(is_varying, deviations, np.inf))
