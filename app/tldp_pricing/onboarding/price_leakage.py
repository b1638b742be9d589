"""Detects columns that encode or revise the price, but are not monotonic functions of it.

Values alone cannot separate these from columns on which the price was based, such as a product or a list price.
Excluding one of those would confound the price effect, so the ambiguous cases also depend on the column's name.
"""

from collections.abc import Sequence

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.onboarding import name_rules
from tldp_pricing.onboarding.binning import (
    MIN_ANALYSIS_ROWS,
    AnalysisColumn,
    assign_bins,
    compute_agreement,
    compute_unit_ranks,
)

_MIN_AGREEMENT = 0.9
"""One column is a function of another if `compute_agreement` is at least this."""
_MAX_DUMMY_ERROR_FRACTION = 0.02
_MIN_ROWS_PER_PRICE = 5
_MIN_EXCESS_COPY_FRACTION = 0.25
"""A revised price equals the price in at least this fraction of the rows in which it would not do so by chance."""
_MIN_LATER_PRICE_CORRELATION = 0.5
_MAX_LIST_PRICE_VIOLATION_FRACTION = 0.01
_PRICE_TOLERANCE = 1e-6


def find_price_encodings(columns: Sequence[AnalysisColumn], prices: FloatArray) -> list[str]:
    """Return the names of the `columns` that are dummy variables of `prices`, experiment arms or price bands."""
    distinct_prices, price_codes = np.unique(prices, return_inverse=True)
    has_discrete_prices = len(distinct_prices) * _MIN_ROWS_PER_PRICE <= len(prices)
    price_bins = assign_bins(prices, is_category=has_discrete_prices)
    names, dummy_prices = [], {}
    for name, values, _ in columns:
        codes = assign_bins(values, is_category=True)
        if name_rules.is_price_band(name) and compute_agreement(price_bins, codes) >= _MIN_AGREEMENT:
            # A numeric column with many values is another price, which is constant within a period as the price is.
            if codes.max() < MIN_ANALYSIS_ROWS:
                names.append(name)
        elif name_rules.is_experiment_arm(name) and compute_agreement(codes, price_codes) >= _MIN_AGREEMENT:
            names.append(name)
        elif (price_code := _find_indicated_price(codes, price_codes)) is not None:
            dummy_prices[name] = float(distinct_prices[price_code])
    # A single indicator may be a customer group with a fixed price. Indicators of several prices are an encoding.
    is_encoding = len(set(dummy_prices.values())) > 1
    return names + [
        name
        for name, price in dummy_prices.items()
        if is_encoding or name_rules.contains_number(name, price) or name_rules.is_experiment_arm(name)
    ]


def _find_indicated_price(codes: IntArray, price_codes: IntArray) -> int | None:
    """Return the price code that occurs exactly where the binary column `codes` has its higher value, or None."""
    if codes.max() != 1 or np.count_nonzero(is_set := codes == 1) < _MIN_ROWS_PER_PRICE:
        return None
    price_code = int(np.bincount(price_codes[is_set]).argmax())
    error_count = np.count_nonzero(is_set != (price_codes == price_code))
    return price_code if error_count <= _MAX_DUMMY_ERROR_FRACTION * min(is_set.sum(), (~is_set).sum()) else None


def is_revised_price(column: AnalysisColumn, prices: FloatArray) -> bool:
    """Return True if `column` appears to be the price after a negotiation or a correction."""
    is_present = ~np.isnan(column.values)
    if column.is_category or is_present.sum() < MIN_ANALYSIS_ROWS or name_rules.is_reference_price(column.name):
        return False
    values, prices = column.values[is_present], prices[is_present]
    tolerances = _PRICE_TOLERANCE * np.abs(values)
    if name_rules.is_later_price(column.name):
        if compute_unit_ranks(values) @ compute_unit_ranks(prices) > _MIN_LATER_PRICE_CORRELATION:
            return True
    elif np.mean(values < prices - tolerances) <= _MAX_LIST_PRICE_VIOLATION_FRACTION:
        return False  # A column that is never below the price is a list price.
    sorted_prices = np.sort(prices)
    first_indices = np.searchsorted(sorted_prices, values - tolerances)
    chance = (np.searchsorted(sorted_prices, values + tolerances, side="right") - first_indices).mean() / len(prices)
    copy_fraction = np.mean(np.abs(values - prices) <= tolerances)
    return bool(copy_fraction - chance > _MIN_EXCESS_COPY_FRACTION * (1 - chance))
