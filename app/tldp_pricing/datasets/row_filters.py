"""Applies a source's `where`, `where_not` and `max_rows` to its table."""

import numpy as np

from tldp_core.arrays import BoolArray, IntArray
from tldp_core.random import sample_row_indices
from tldp_pricing.config import FileSource
from tldp_pricing.config.sources import DateOrder
from tldp_pricing.config.value_ranges import ValueRange
from tldp_pricing.datasets.dates import parse_dates
from tldp_pricing.datasets.identifiers import parse_ids
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.row_selection import MAX_EXAMPLE_LENGTH, RowSelection
from tldp_pricing.errors import TldpError


def select_source_rows(source: FileSource, table: ParsedTable) -> RowSelection:
    """Return the rows of `table` that `source` selects. Raises TldpError if no row matches.

    A row with a value that cannot be compared with a range is selected and marked as skipped, so that it is reported.
    """
    mask = np.ones(table.frame.height, np.bool_)
    warnings = list(table.warnings)
    invalid_values = []
    for key, conditions in (("where", source.where), ("where_not", source.where_not)):
        for column_name, condition in conditions.items():
            table.require_column(column_name)
            is_invalid = np.zeros_like(mask)
            if isinstance(condition, ValueRange):
                matches, is_invalid = _match_range(table, column_name, condition, source.date_order)
                invalid_values.append((column_name, "a date" if condition.has_dates else "a number", is_invalid))
            else:
                matches = table.match_rows(column_name, condition)
            if not matches.any() and not is_invalid.any():
                message = f"{key}: {_format_unmatched_condition(table, column_name, condition)}"
                if key == "where":
                    raise TldpError(message)
                warnings.append(message)
            mask &= (matches if key == "where" else ~matches) | is_invalid
    row_indices = np.flatnonzero(mask)
    if not len(row_indices):
        raise TldpError("where and where_not exclude every row; remove a condition")
    if source.max_rows and source.set_id:
        row_indices = _sample_sets(table, source.set_id, row_indices, source.max_rows)
    elif source.max_rows:
        # The sample is random because every nth row could always be the same store or weekday.
        row_indices = row_indices[sample_row_indices(len(row_indices), source.max_rows)]
    rows = RowSelection(table, row_indices)
    rows.warnings.extend(warnings)
    for column_name, expected, is_invalid in invalid_values:
        if is_invalid[row_indices].any():
            first_index = int(row_indices[is_invalid[row_indices]][0])
            example = str(table.get_column(column_name)[first_index])[:MAX_EXAMPLE_LENGTH]
            hint = f"correct values such as {example!r}" + (", as YYYY-MM-DD" if expected == "a date" else "")
            rows.skip_rows(is_invalid[row_indices], f"{column_name} is not {expected}", hint)
    return rows


def _sample_sets(table: ParsedTable, column_name: str, row_indices: IntArray, max_rows: int) -> IntArray:
    """Return about `max_rows` of `row_indices`, as whole choice sets."""
    codes = parse_ids(table, [column_name], row_indices).codes
    set_ids, codes = np.unique(np.where(codes < 0, -1 - row_indices, codes), return_inverse=True)
    set_count = max(len(set_ids) * max_rows // len(row_indices), 1)
    return row_indices[np.isin(codes, np.arange(len(set_ids))[sample_row_indices(len(set_ids), set_count)])]


def _match_range(
    table: ParsedTable, column_name: str, value_range: ValueRange, date_order: DateOrder | None
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the rows in `value_range`, and of the rows whose value is invalid rather than missing."""
    values = parse_dates(table, column_name, date_order) if value_range.has_dates else table.parse_numbers(column_name)
    min_value, max_value = value_range.numeric_bounds
    return (min_value <= values) & (values <= max_value), np.isnan(values) & ~table.find_missing(column_name)


def _format_unmatched_condition(table: ParsedTable, column_name: str, condition: ValueRange | tuple[str, ...]) -> str:
    if isinstance(condition, ValueRange):
        return f"no value of column {column_name!r} is in the range {condition}"
    return table.format_unmatched_value(column_name, condition[0])
