"""Infers a covariate's type, range or levels from data."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.config.covariates import MAX_BOUND, MAX_LEVELS, UNORDERED_LEVELS_MESSAGE, Covariate, CovariateKind
from tldp_pricing.config.text import BOOLEAN_CODES, normalize_text
from tldp_pricing.datasets.frames import DETECTION_ROW_COUNT
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.parsers import find_missing
from tldp_pricing.errors import TldpError

MIN_NUMERIC_FRACTION = 0.9
"""A column is numeric if at least this fraction of its non-missing values are numbers."""
_TRIMMED_TAIL_FRACTION = 0.01
_MIN_VALUES_FOR_TRIMMING = 20
_MIN_RELATIVE_RANGE = 1e-14
"""A range that is narrower, relative to its maximum, is treated as a constant with rounding error."""
_ROUNDING_TOLERANCE = 1e-9


class ColumnSample(NamedTuple):
    """The rows at `row_indices` of one column of `table`. `factor` converts its numbers to the market's unit."""

    table: ParsedTable
    column_name: str
    row_indices: IntArray
    factor: float = 1.0

    def get_numbers(self) -> FloatArray:
        """Return the rows as numbers, with NaN for a missing or invalid value."""
        return self.table.parse_numbers(self.column_name)[self.row_indices] * self.factor


def resolve_covariate(
    covariate: Covariate, samples: Sequence[ColumnSample], known: Covariate | None = None
) -> Covariate:
    """Return `covariate` with its unset fields taken from `known`, if that has the same type, or else from `samples`.

    Raises TldpError if `samples` has no values, the resulting range is empty, or `monotonic` needs listed levels.
    """
    if covariate.is_resolved:
        return covariate
    resolved = _infer_declaration(covariate, samples, known)
    if covariate.monotonic and resolved.levels:
        raise TldpError(UNORDERED_LEVELS_MESSAGE)
    return resolved.model_copy(update={"monotonic": covariate.monotonic})


def _infer_declaration(covariate: Covariate, samples: Sequence[ColumnSample], known: Covariate | None) -> Covariate:
    if known and known.is_resolved and covariate.kind in (None, known.kind):
        if known.kind != "number":
            return known.model_copy(update={"optional": covariate.optional})
        return _fill_bounds(covariate.model_copy(update={"type": covariate.type or known.type}), *known.bounds)
    kind = covariate.kind or infer_kind(samples)
    if kind == "boolean":
        return Covariate(type=kind, optional=covariate.optional)
    if kind == "number" and len(values := _collect_numbers(samples)):
        return _fill_bounds(covariate, *_infer_bounds(values))
    if kind == "category" and (level_counts := _count_levels(samples)):
        levels = sorted((level for level, _ in level_counts.most_common(MAX_LEVELS)), key=get_natural_sort_key)
        return Covariate(levels=tuple(levels), optional=covariate.optional)
    raise TldpError(
        'no source has values from which to infer its type and range; set min and max, levels or type = "boolean"'
    )


def infer_kind(samples: Sequence[ColumnSample]) -> CovariateKind | None:
    """Return the covariate type of the values in `samples`, or None if all are missing."""
    if not all(map(_lacks_digits, samples)):
        number_count = sum(int(np.isfinite(sample.get_numbers()).sum()) for sample in samples)
        if number_count and (
            number_count >= MIN_NUMERIC_FRACTION * sum(len(sample.row_indices) for sample in samples)
            or number_count >= MIN_NUMERIC_FRACTION * sum(map(_count_values, samples))
        ):
            return "number"
    spellings = list(_count_levels(samples))
    if find_missing(pl.Series(spellings, dtype=pl.String)).all():
        return None
    levels = set(map(normalize_text, spellings)) - {"na"}
    # A column whose only value is "F" or "N" is more likely an abbreviated category than a boolean.
    return "boolean" if levels <= BOOLEAN_CODES.keys() and len("".join(levels)) > 1 else "category"


def _lacks_digits(sample: ColumnSample) -> bool:
    """Return True if the column is text without any digit. Its levels show that faster than parsing each row does."""
    column = sample.table.get_column(sample.column_name)
    if column.dtype != pl.String or column.head(DETECTION_ROW_COUNT).str.contains("[0-9]").any():
        return False
    return not any(map(str.isdigit, "".join(sample.table.parse_categories(sample.column_name).normalized_levels)))


def _count_values(sample: ColumnSample) -> int:
    return int((~sample.table.find_missing(sample.column_name)[sample.row_indices]).sum())


def _count_levels(samples: Sequence[ColumnSample]) -> Counter[str]:
    spellings: dict[str, str] = {}
    level_counts: Counter[str] = Counter()
    for sample in samples:
        column = sample.table.parse_categories(sample.column_name)
        sample_counts = column.select_rows(sample.row_indices).count_levels()
        for code in np.flatnonzero(sample_counts):
            level = spellings.setdefault(column.normalized_levels[code], column.levels[code])
            level_counts[level] += int(sample_counts[code])
    return level_counts


def get_natural_sort_key(level: str) -> tuple[int, str]:
    """Return a case-insensitive sort key for `level` that orders "2" before "10"."""
    return (len(level) if level.isdigit() else 0, normalize_text(level))


def remove_outliers(values: FloatArray) -> FloatArray:
    """Return `values` without those that are outside the trimmed range by more than the width of that range.

    Otherwise one data entry error would compress all other values into a small part of the scaled range.
    """
    # The second pass handles a column in which almost all values are equal.
    for use_distinct_values in (False, True):
        reference = np.unique(values) if use_distinct_values else values
        can_trim = len(reference) >= _MIN_VALUES_FOR_TRIMMING
        tail_count = max(int(_TRIMMED_TAIL_FRACTION * len(reference)), 1) if can_trim else 0
        partitioned = np.partition(reference, tail_count)
        lower = partitioned[tail_count]
        partitioned.partition(-1 - tail_count)
        upper = partitioned[-1 - tail_count]
        if lower < upper:
            return np.asarray(values[(values >= lower - (upper - lower)) & (values <= upper + (upper - lower))])
    return values


def _infer_bounds(values: FloatArray) -> tuple[float, float]:
    """Return the range of `values` without outliers, rounded outwards to two significant digits of its width."""
    inliers = remove_outliers(values.clip(-MAX_BOUND / 10, MAX_BOUND / 10))
    lower, upper = float(inliers.min()), float(inliers.max())
    if upper - lower < max(abs(upper) * _MIN_RELATIVE_RANGE, 10 / MAX_BOUND):
        return (0.0, 1.0) if 0 <= lower <= 1 else (min(0.0, 2 * lower), max(0.0, 2 * upper))
    decimal_places = 1 - math.floor(math.log10(upper - lower))
    unit = 10.0**-decimal_places
    return (
        round(math.floor(lower / unit + _ROUNDING_TOLERANCE) * unit, decimal_places),
        round(math.ceil(upper / unit - _ROUNDING_TOLERANCE) * unit, decimal_places),
    )


def _collect_numbers(samples: Sequence[ColumnSample]) -> FloatArray:
    values = np.concatenate([np.empty(0), *(sample.get_numbers() for sample in samples)])
    return values[~is_missing] if (is_missing := np.isnan(values)).any() else values


def _fill_bounds(covariate: Covariate, default_min: float, default_max: float) -> Covariate:
    min_value = default_min if covariate.min is None else covariate.min
    max_value = default_max if covariate.max is None else covariate.max
    if min_value >= max_value:
        raise TldpError(f"the inferred range, {min_value:g} to {max_value:g}, is empty; set both min and max")
    return Covariate(
        type="money" if covariate.is_money else None, min=min_value, max=max_value, optional=covariate.optional
    )
