"""Detects the item, list price and timestamp columns of a history."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.random import sample_row_indices
from tldp_pricing.config.sources import DateOrder
from tldp_pricing.datasets import ParsedTable
from tldp_pricing.datasets.dates import parse_local_times
from tldp_pricing.datasets.frames import find_matching_columns
from tldp_pricing.onboarding import name_rules
from tldp_pricing.onboarding.binning import MAX_ANALYSIS_ROWS, compute_explained_variance

_MIN_VALID_FRACTION = 0.9
"""A column with fewer valid values may be filled only for sales, like a payment date."""
_MIN_ROWS_PER_ITEM = 2
_MIN_UNNAMED_ITEM_COUNT = 10
_MIN_EXPLAINED_PRICE_VARIANCE = 0.8
_MIN_ITEM_PRICE_RATIO = 2.0
"""Without a telling name, the 90th percentile of item prices must be at least this multiple of the 10th."""
_DATE_SAMPLE_SIZE = 200


class DetectedColumn(NamedTuple):
    """The column `name` that was selected for a role, and the other columns that could have it."""

    name: str
    alternatives: list[str]


def detect_timestamp_column(
    table: ParsedTable, excluded_columns: Collection[str], date_order: DateOrder | None = None
) -> DetectedColumn | None:
    """Return the column that most likely has the time of each offer, or None. Its date order can be ambiguous."""
    sample_indices = sample_row_indices(table.frame.height, _DATE_SAMPLE_SIZE)
    orders: list[DateOrder] = [date_order] if date_order else ["dmy", "mdy"]
    names = []
    for name in _list_candidates(table, excluded_columns):
        sample = table.get_column(name).gather(sample_indices).alias("sample")
        is_numeric = sample.cast(pl.String).str.contains(r"^-?\d*[.,]?\d*$").all()
        if name_rules.is_unrelated_time(name) or (is_numeric and not name_rules.rank_offer_time(name)):
            continue
        sample_table = ParsedTable.from_frame(sample.to_frame())
        for order in orders:
            times = parse_local_times(sample_table, "sample", None, order)
            if np.isfinite(times).mean() >= _MIN_VALID_FRACTION and np.nanmin(times) < np.nanmax(times):
                names.append(name)
                break
    names.sort(key=lambda name: -name_rules.rank_offer_time(name))
    return DetectedColumn(names[0], names[1:]) if names else None


def detect_item_column(
    table: ParsedTable, excluded_columns: Collection[str], prices: FloatArray, market_column: str | None = None
) -> DetectedColumn | None:
    """Return the column that most likely identifies items, or None. `prices` has one entry per row of `table`.

    A column qualifies by its name or, if none does, by dividing the rows into groups with very different prices.
    """
    sample_indices = np.flatnonzero(prices > 0)
    if len(sample_indices) < _MIN_VALID_FRACTION * np.isfinite(prices).sum():
        return None
    sample_indices = sample_indices[sample_row_indices(len(sample_indices), MAX_ANALYSIS_ROWS)]
    candidates = _list_candidates(table, excluded_columns)
    item_counts = {name: _count_items(table, name, market_column) for name in candidates if name_rules.is_item(name)}
    if not any(item_counts.values()):
        item_counts = {
            name: _count_items(table, name, market_column)
            for name in candidates
            if not name_rules.is_other_entity(name) and _separates_prices(table, name, sample_indices, prices)
        }
    names = [name for name, item_count in item_counts.items() if item_count]
    # An id outranks a description of the same items, because descriptions get edited.
    names.sort(key=lambda name: (name_rules.is_description(name), -item_counts[name]))
    return DetectedColumn(names[0], names[1:]) if names else None


def detect_list_price_column(table: ParsedTable, excluded_columns: Collection[str]) -> DetectedColumn | None:
    """Return the column that is named as a list price and contains positive numbers, or None."""
    names = [
        name
        for name in _list_candidates(table, excluded_columns)
        if name_rules.is_list_price(name) and np.mean(table.parse_numbers(name) > 0) >= _MIN_VALID_FRACTION
    ]
    return DetectedColumn(names[0], names[1:]) if names else None


def _list_candidates(table: ParsedTable, excluded_columns: Collection[str]) -> list[str]:
    return [
        name
        for name in table.column_names
        if name not in excluded_columns and find_matching_columns(table.frame, name) == [name]
    ]


def _count_items(table: ParsedTable, name: str, market_column: str | None) -> int:
    """Return the number of distinct values of the column `name`, or 0 if they cannot be items within a market."""
    column = table.get_column(name)
    item_count = column.drop_nulls().n_unique()
    if column.count() < _MIN_VALID_FRACTION * len(column) or not 1 < item_count <= len(column) / _MIN_ROWS_PER_ITEM:
        return 0
    if market_column:
        pairs = pl.DataFrame({"market": table.get_column(market_column), "item": column}).drop_nulls()
        if pairs.n_unique() == pairs["market"].n_unique():
            return 0
    return item_count


def _separates_prices(table: ParsedTable, name: str, row_indices: IntArray, prices: FloatArray) -> bool:
    """Return True if the column `name` has labels that explain most of a wide price distribution, but not all."""
    column = table.get_column(name).gather(row_indices)
    text = column.cast(pl.String).fill_null("")
    is_numeric = text.str.contains(r"^\W*[\d.,]*\W*$").all()
    if column.dtype.is_temporal() or (is_numeric and not name_rules.is_key(name)):
        return False
    codes = text.rank("dense").cast(pl.Int64).to_numpy() - 1
    if codes.max() + 1 < _MIN_UNNAMED_ITEM_COUNT:
        return False
    log_prices = np.log(prices[row_indices])
    means = np.bincount(codes, log_prices) / np.bincount(codes)
    return bool(
        np.ptp(np.quantile(means, (0.1, 0.9))) >= np.log(_MIN_ITEM_PRICE_RATIO)
        and compute_explained_variance(codes, log_prices) >= _MIN_EXPLAINED_PRICE_VARIANCE
        and not np.allclose(means[codes], log_prices)
    )
