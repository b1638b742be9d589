"""Detects a column that gives the currency of each row."""

from collections.abc import Collection

import numpy as np

from tldp_core.arrays import IntArray
from tldp_pricing.config.currencies import is_currency_code
from tldp_pricing.datasets import ParsedTable
from tldp_pricing.datasets.frames import DETECTION_ROW_COUNT, find_matching_columns
from tldp_pricing.onboarding import name_rules

_MAX_CURRENCY_COUNT = 200


def find_currency_column(table: ParsedTable, excluded_columns: Collection[str] = ()) -> str | None:
    """Return the column whose name denotes a currency or, failing that, whose values are all ISO 4217 codes."""
    names = [
        name
        for name in table.column_names
        if name not in excluded_columns and find_matching_columns(table.frame, name) == [name]
    ]
    for name in sorted(filter(name_rules.is_currency, names), key=len):
        levels = table.parse_categories(name).levels
        # Digits indicate an amount or an exchange rate, unless they are the numeric codes of ISO 4217.
        if 0 < len(levels) <= _MAX_CURRENCY_COUNT and not any(_is_amount(level) for level in levels):
            return name
    for name in names:
        first_values = table.frame[name].drop_nulls().head(DETECTION_ROW_COUNT)
        if len(first_values) and all(_is_code(value) for value in first_values):
            levels = table.parse_categories(name).levels
            if all(map(_is_code, levels)):
                return name
    return None


def list_currencies(table: ParsedTable, column_name: str, row_indices: IntArray) -> list[str]:
    """Return the distinct values of `column_name` at `row_indices`, sorted."""
    column = table.parse_categories(column_name).select_rows(row_indices)
    return sorted(column.levels[code] for code in np.flatnonzero(column.count_levels()))


def get_currency_code(level: str) -> str | None:
    """Return `level` as an ISO 4217 code, or None if it is another label, such as a symbol."""
    return level.upper() if is_currency_code(level.upper()) else None


def _is_code(value: object) -> bool:
    # "ALL", the Albanian lek, is far more often a category.
    return isinstance(value, str) and value != "ALL" and is_currency_code(value)


def _is_amount(level: str) -> bool:
    return any(map(str.isdigit, level)) and not (level.isdigit() and len(level) <= len("978"))
