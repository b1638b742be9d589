"""Detects a list of orders, which omits the customers who did not buy and therefore cannot show demand."""

import numpy as np

from tldp_core.arrays import FloatArray, IntArray

_MIN_ROWS = 10
_INTEGER_TOLERANCE = 0.01
_MIN_INTEGER_FRACTION = 0.9
_MAX_ZEROS_PER_SINGLE_UNIT = 0.02
"""This allows for a few cancelled orders. Poisson totals with a mean of 5 have 0.2 zeros for each total of 1."""
_MAX_MEDIAN_QUANTITY = 4
_MAX_BULK_MEDIAN_QUANTITY = 10
_MIN_BULK_SINGLE_UNIT_FRACTION = 0.08
"""Up to `_MAX_BULK_MEDIAN_QUANTITY`, quantities resemble orders if this fraction of them is 1."""
_CONCLUSIVE_SINGLE_UNIT_COUNT = 50
"""With this many totals of 1, the absence of zeros is not due to chance."""


def could_be_order_list(quantities: FloatArray, row_indices: IntArray) -> bool:
    """Return True if the rows at `row_indices` have small integer `quantities` and practically no zeros.

    `quantities` covers the whole table, because a short selection from period totals can lack zeros by chance.
    """
    selected = quantities[row_indices]
    return _has_order_quantities(selected) and (
        _count_single_units(selected) >= _CONCLUSIVE_SINGLE_UNIT_COUNT or _has_order_quantities(quantities)
    )


def _count_single_units(quantities: FloatArray) -> int:
    return int((np.abs(quantities - 1) < _INTEGER_TOLERANCE).sum())


def _has_order_quantities(quantities: FloatArray) -> bool:
    positive = quantities[np.isfinite(quantities) & (quantities > 0)]
    single_unit_count = _count_single_units(positive)
    if len(positive) < _MIN_ROWS or (quantities == 0).sum() > _MAX_ZEROS_PER_SINGLE_UNIT * single_unit_count:
        return False
    is_integer = np.abs(positive - positive.round().clip(min=1)) < _INTEGER_TOLERANCE
    has_frequent_single_units = single_unit_count >= _MIN_BULK_SINGLE_UNIT_FRACTION * len(positive)
    max_median = _MAX_BULK_MEDIAN_QUANTITY if has_frequent_single_units else _MAX_MEDIAN_QUANTITY
    return bool(is_integer.mean() >= _MIN_INTEGER_FRACTION and np.median(positive.round()) <= max_median)
