"""Reads the result of a SQL query into a table."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import polars as pl
import sqlalchemy as sa

from tldp_pricing.datasets import file_limits, frames
from tldp_pricing.datasets.number_reader import NumberFormat
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.sql_connection import connect_read_only
from tldp_pricing.errors import TldpError

QUERY_TIMEOUT_SECONDS = 300.0
_BATCH_ROWS = 10_000
_NUMERIC_TYPES = {int, float, Decimal}
_UNSUPPORTED_TYPES = {bytes, list, tuple, dict, timedelta}


class _ResultColumn:
    """Accumulates one column of a result. In SQLite, a column can contain both numbers and text."""

    def __init__(self) -> None:
        self.batches: list[pl.Series] = []
        self.numeric_batches: list[pl.Series] = []
        self.unsupported_type: str | None = None

    def append_values(self, values: Sequence[Any]) -> None:
        types = set(map(type, values)) - {type(None)}
        if unsupported_types := types & _UNSUPPORTED_TYPES:
            self.unsupported_type = unsupported_types.pop().__name__
            values, types = [None] * len(values), set()
        self.batches.append(batch := _build_series(values, types))
        if not types <= _NUMERIC_TYPES:
            numbers = [value if type(value) in _NUMERIC_TYPES else None for value in values]
            batch = _build_series(numbers, types & _NUMERIC_TYPES)
        self.numeric_batches.append(batch)


def read_query(query: str, variable_name: str, decimal: str | None = None) -> ParsedTable:
    """Return the result of `query` on the database whose URL is in the environment variable `variable_name`.

    Line numbers are 1-based row numbers. Raises TldpError if the query fails, would write, exceeds
    `QUERY_TIMEOUT_SECONDS` or a size limit, or returns no rows.
    """
    deadline = time.monotonic() + QUERY_TIMEOUT_SECONDS
    try:
        with (
            connect_read_only(variable_name, QUERY_TIMEOUT_SECONDS) as connection,
            # With no_parameters, the characters % and : in the query are not placeholders.
            connection.exec_driver_sql(query, execution_options={"no_parameters": True}) as result,
        ):
            names = list(result.keys())
            columns = _fetch_columns(result, len(names), deadline)
    except sa.exc.SQLAlchemyError as error:
        raise _build_timeout_error() if time.monotonic() > deadline else _build_query_error(error) from None
    if not columns or not columns[0].batches:
        raise TldpError("the query returned no rows")
    header = {str(index): name for index, name in enumerate(names) if not columns[index].unsupported_type}
    rows = pl.DataFrame({str(index): frames.concatenate_columns(each.batches) for index, each in enumerate(columns)})
    frame = frames.build_frame(frames.add_line_numbers(rows), header, is_ragged=pl.lit(False))
    numeric_cells = {
        name: frames.concatenate_columns(columns[int(index)].numeric_batches)
        for name, index in zip(frames.get_column_names(frame), header, strict=True)
    }
    unsupported_columns = {
        name: column.unsupported_type for name, column in zip(names, columns, strict=True) if column.unsupported_type
    }
    return ParsedTable(
        frame, NumberFormat(decimal=decimal, read_typed_cells=numeric_cells.__getitem__), unsupported_columns
    )


def _fetch_columns(result: sa.CursorResult[Any], column_count: int, deadline: float) -> list[_ResultColumn]:
    columns = [_ResultColumn() for _ in range(column_count)]
    row_count = byte_count = 0
    for rows in result.partitions(_BATCH_ROWS):
        for column, values in zip(columns, zip(*rows, strict=True), strict=True):
            column.append_values(values)
            byte_count += int(column.batches[-1].estimated_size())
        row_count += len(rows)
        file_limits.validate_total_size(row_count * column_count, byte_count)
        if time.monotonic() > deadline:
            raise _build_timeout_error()
    return columns


def _build_series(values: Sequence[Any], types: set[type]) -> pl.Series:
    if not types:
        return pl.Series(values=values, dtype=pl.Null)
    if types in ({int}, {float}, {bool}, {str}, {date}):
        return pl.Series(values=values)
    if types <= _NUMERIC_TYPES:
        return pl.Series(values=[None if value is None else float(value) for value in values], dtype=pl.Float64)
    if types == {datetime}:
        with suppress(OverflowError):
            return pl.Series(values=[value.astimezone(UTC) if value and value.tzinfo else value for value in values])
    return pl.Series(values=[None if value is None else str(value) for value in values], dtype=pl.String)


def _build_timeout_error() -> TldpError:
    return TldpError(f"the query exceeded the timeout of {QUERY_TIMEOUT_SECONDS:g} seconds; select fewer rows")


def _build_query_error(error: sa.exc.SQLAlchemyError) -> TldpError:
    driver_error = getattr(error, "orig", error)
    diagnostic = getattr(driver_error, "diag", None)
    cause = getattr(diagnostic, "message_primary", None) or str(driver_error).partition("\n")[0]
    if getattr(error, "connection_invalidated", False):
        # The driver's message can name the host.
        return TldpError("the connection to the database was lost during the query")
    return TldpError(f"the query failed ({cause}); it must be one valid, read-only SELECT statement")
