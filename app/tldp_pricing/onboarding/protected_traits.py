"""Detects columns that are functions of a protected trait, such as the logarithm or a band of the age."""

from collections.abc import Mapping, Sequence

import numpy as np

from tldp_pricing.onboarding.binning import (
    MIN_ANALYSIS_ROWS,
    AnalysisColumn,
    assign_bins,
    compute_agreement,
    compute_explained_variance,
    compute_unit_ranks,
)
from tldp_pricing.onboarding.name_rules import LOCATION_PROXY_TRAIT

_MIN_DETERMINATION = 0.9
"""The explained variance or the agreement from which a column is a function of the trait."""
_MAX_INTEGER_BINS = 120
"""An integer trait with a narrower range, such as an age, has one bin for each value."""


def find_derived_traits(columns: Sequence[AnalysisColumn], traits: Mapping[str, str]) -> dict[str, str]:
    """Map the name of each of `columns` that is a function of a protected column to the name of that column.

    `traits` has the trait of each protected column, by name.
    """
    origins: dict[str, str] = {}
    for origin in columns:
        # A postcode determines every regional column, and those are too coarse to be proxies.
        if traits.get(origin.name, LOCATION_PROXY_TRAIT) != LOCATION_PROXY_TRAIT:
            for column in columns:
                if column.name not in traits and _is_function_of(column, origin):
                    origins.setdefault(column.name, origin.name)
    return origins


def _is_function_of(column: AnalysisColumn, origin: AnalysisColumn) -> bool:
    is_present = ~np.isnan(column.values) & ~np.isnan(origin.values)
    if is_present.sum() < MIN_ANALYSIS_ROWS:
        return False
    values, origin_values = column.values[is_present], origin.values[is_present]
    is_small_integer = bool(
        (origin_values == np.floor(origin_values)).all() and np.ptp(origin_values) < _MAX_INTEGER_BINS
    )
    bin_indices = assign_bins(origin_values, is_category=origin.is_category or is_small_integer)
    if column.is_category:
        return compute_agreement(bin_indices, assign_bins(values, is_category=True)) >= _MIN_DETERMINATION
    ranks = compute_unit_ranks(values)
    # The rank correlation detects a monotonic function in a table that is too small for bin means.
    rank_determination = 0.0 if origin.is_category else float(ranks @ compute_unit_ranks(origin_values)) ** 2
    return max(rank_determination, compute_explained_variance(bin_indices, ranks)) >= _MIN_DETERMINATION
