"""Outliers: a mistyped amount counts as one large order, and a row with a mistyped price is ignored."""

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray

_SALES_PER_OUTLIER = 200
"""The outlier bounds ignore one in this many nonzero outcomes at each end."""
_MIN_ITEM_ROWS = 4
"""An item with fewer rows has no bound of its own."""
_MIN_PRICE_ROWS = 100
_ITEM_BOUND_FACTOR = 5.0


def compute_outlier_bounds(outcome: FloatArray) -> tuple[float, float]:
    """Return bounds half a range beyond the trimmed range of `outcome`. Zeros are not trimmed: sales may be rare."""
    sales = np.sort(outcome[outcome != 0])
    if not len(sales):
        return -1.0, 1.0
    trim_count = min(max(2, len(sales) // _SALES_PER_OUTLIER), (len(sales) + 2) // 4)
    low, high = sales[min(trim_count, len(sales) - 1 - trim_count)], sales[-1 - trim_count]
    if len(sales) < len(outcome):
        low, high = min(low, 0.0), max(high, 0.0)
    margin = (high - low or abs(high)) / 2
    return float(low - margin), float(high + margin)


def clip_outcomes(outcome: FloatArray, item_key: IntArray) -> FloatArray:
    """Return `outcome` within its outlier bounds.

    With items, the upper bound is a multiple of the item's own second highest outcome, or of the median sale if that is
    higher: a bound for all items would flatten the demand curves of the best sellers.
    """
    low, high = compute_outlier_bounds(outcome)
    if not item_key.any() or not (outcome > 0).any():
        return np.clip(outcome, low, high)
    _, codes, row_counts = np.unique(item_key, return_inverse=True, return_counts=True)
    highest, second_highest = np.zeros((2, len(row_counts)))
    np.maximum.at(highest, codes, outcome)
    is_highest = outcome == highest[codes]
    np.maximum.at(second_highest, codes[~is_highest], outcome[~is_highest])
    has_tie = np.bincount(codes[is_highest], minlength=len(row_counts)) > 1
    typical = np.where(has_tie | (row_counts < _MIN_ITEM_ROWS), highest, second_highest)
    return np.clip(outcome, low, _ITEM_BOUND_FACTOR * np.maximum(typical, np.median(outcome[outcome > 0]))[codes])


def find_isolated_prices(price: FloatArray, is_candidate: BoolArray) -> BoolArray:
    """Return the mask of the candidate rows whose price is an outlier among them. Such a row would decide the slope."""
    if np.count_nonzero(is_candidate) < _MIN_PRICE_ROWS:
        return np.zeros(len(price), np.bool_)
    low, high = compute_outlier_bounds(price[is_candidate])
    return is_candidate & ((price < low) | (price > high))
