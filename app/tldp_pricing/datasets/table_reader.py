"""Reads a file into a table: detects the format and the header, and removes title, totals and empty rows."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from tldp_pricing.datasets.combined_table import CombinedTable
from tldp_pricing.datasets.compression import SIGNATURE_BYTES, decompress_file
from tldp_pricing.datasets.delimited_text import read_delimited_text
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.file_limits import validate_file, validate_total_size
from tldp_pricing.datasets.file_sets import is_file_set, list_member_files
from tldp_pricing.datasets.frames import (
    DETECTION_ROW_COUNT,
    EMPTY_FILE_MESSAGE,
    LINE_COLUMN,
    RawTable,
    build_frame,
    convert_typed_frame,
    find_matching_columns,
    get_column_names,
)
from tldp_pricing.datasets.number_reader import NumberFormat
from tldp_pricing.datasets.parquet import PARQUET_SIGNATURE, read_parquet
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.parsers import parse_numbers
from tldp_pricing.datasets.row_selection import MAX_REPORTED_LINES, SkippedRows
from tldp_pricing.datasets.workbook import read_workbook
from tldp_pricing.errors import TldpError

_PartitionValues = Mapping[str, str | None]

_ZIP_SIGNATURE = b"PK\3\4"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
"""The container format of xls files and of encrypted xlsx files."""
_TOTALS_LABEL_PATTERN = r"(?i)^(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale)\s*:?$"
_MAX_FOOTER_ROWS = 4
"""A totals row must be among this many last rows, which allows for footnotes below it."""
_COMPARED_HEADER_COLUMNS = 3
"""A row is a repeated header if it equals the header in this many leading columns."""


def read_table(
    path: Path,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    *,
    allows_single_column: bool = False,
) -> ParsedTable:
    """Return the data rows at `path`: a CSV, TSV, Parquet or xlsx file, a glob, or a directory of Parquet files.

    `sheet`, `decimal` and `encoding` are the source keys of those names. Raises TldpError, prefixed with `path`, if
    a file is unreadable or too large, or if there are no rows. Text without a separator is an error unless
    `allows_single_column`.
    """
    read_file = partial(
        _read_file, sheet=sheet, decimal=decimal, encoding=encoding, allows_single_column=allows_single_column
    )
    with prefix_errors(path):
        if is_file_set(path):
            return _read_file_set(path, read_file)
        table = read_file(path, {})
        if table.frame.is_empty():
            raise TldpError("the file has a header and no rows; export it again")
        return table


def _read_file_set(path: Path, read_file: Callable[[Path, _PartitionValues], ParsedTable]) -> ParsedTable:
    tables = {}
    cell_count = byte_count = 0
    for member in list_member_files(path):
        with prefix_errors(member.name):
            table = read_file(member.path, member.partition_values)
        cell_count += table.frame.height * len(table.column_names)
        byte_count += int(table.frame.estimated_size())
        validate_total_size(cell_count, byte_count)
        if not table.frame.is_empty():
            tables[member.name] = table
    if not tables:
        raise TldpError("every file has a header and no rows; export them again")
    return CombinedTable(tables)


def _read_file(
    path: Path,
    partition_values: _PartitionValues,
    *,
    sheet: str | None,
    decimal: str | None,
    encoding: str | None,
    allows_single_column: bool,
) -> ParsedTable:
    validate_file(path)
    with path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    if signature.startswith(PARQUET_SIGNATURE):
        frame, unsupported_columns, utc_offsets = read_parquet(path)
        frame = _add_partition_columns(convert_typed_frame(frame), partition_values)
        table = ParsedTable(frame, NumberFormat(decimal=decimal), unsupported_columns)
        table.utc_offsets = utc_offsets
        return table
    if signature.startswith(_OLE_SIGNATURE):
        raise TldpError("xls and password-protected workbooks are unsupported; save it as xlsx with no password")
    if (content := decompress_file(path, signature)) is not None:
        raw_table = read_delimited_text(content, encoding, allows_single_column=allows_single_column)
        del content
    elif signature.startswith(_ZIP_SIGNATURE):
        raw_table = read_workbook(path, sheet)
    else:
        raw_table = read_delimited_text(path.read_bytes(), encoding, allows_single_column=allows_single_column)
    return _build_table(raw_table, decimal, partition_values)


def _add_partition_columns(frame: pl.DataFrame, partition_values: _PartitionValues) -> pl.DataFrame:
    """Return `frame` with a constant column for each key of `partition_values` that is not already a column."""
    return frame.with_columns(
        pl.lit(value, pl.String).alias(key)
        for key, value in partition_values.items()
        if not find_matching_columns(frame, key)
    )


def _build_table(raw_table: RawTable, decimal: str | None, partition_values: _PartitionValues) -> ParsedTable:
    cells = pl.exclude(LINE_COLUMN)
    frame = raw_table.frame
    if frame.width > 1:
        if not raw_table.is_trimmed:
            frame = frame.with_columns(cells.str.strip_chars().replace("", None))
        frame = frame.filter(pl.any_horizontal(cells.is_not_null()))
    if frame.is_empty():
        raise TldpError(EMPTY_FILE_MESSAGE)
    header_index = _find_header_index(frame.head(DETECTION_ROW_COUNT).drop(LINE_COLUMN).rows())
    header_row = frame.drop(LINE_COLUMN).row(header_index, named=True)
    header = {column: name for column, name in header_row.items() if name is not None}
    excess_columns = []
    if raw_table.field_count:
        columns = list(header_row)
        header_width = columns.index(list(header)[-1]) + 1
        excess_columns = columns[max(raw_table.field_count, header_width) :]
    is_ragged = pl.any_horizontal(False, *(pl.col(column).is_not_null() for column in excess_columns))
    is_repeated_header = pl.all_horizontal(
        pl.col(column).eq_missing(name) for column, name in list(header.items())[:_COMPARED_HEADER_COLUMNS]
    )
    body = frame.slice(header_index + 1)
    totals_lines = _find_totals_lines(body)
    ignored_lines = {
        "text above the header": frame[LINE_COLUMN].head(header_index),
        "a repeated header": body.filter(is_repeated_header)[LINE_COLUMN],
        "a totals label": totals_lines,
    }
    is_data_row = ~is_repeated_header & ~pl.col(LINE_COLUMN).is_in(totals_lines.implode())
    data_frame = build_frame(body.filter(is_data_row), header, is_ragged)
    number_format = NumberFormat(
        decimal=decimal,
        prefers_point=raw_table.separator == ",",
        read_typed_cells=_create_typed_cell_reader(raw_table, data_frame, list(header)),
    )
    table = ParsedTable(_add_partition_columns(data_frame, partition_values), number_format)
    table.warnings += raw_table.warnings
    for reason, lines in ignored_lines.items():
        if len(lines):
            table.warnings.append(f"ignored {SkippedRows(reason, len(lines), tuple(lines[:MAX_REPORTED_LINES]))}")
    return table


def _create_typed_cell_reader(
    raw_table: RawTable, frame: pl.DataFrame, raw_names: list[str]
) -> Callable[[str], pl.Series] | None:
    """Return `NumberFormat.read_typed_cells` for `frame`, whose columns are `raw_names` in `raw_table`."""
    if (read_numeric_cells := raw_table.read_numeric_cells) is None:
        return None
    raw_names_by_name = dict(zip(get_column_names(frame), raw_names, strict=True))
    lock = threading.Lock()  # Columns are parsed concurrently, but the workbook must be read once.

    def read_typed_cells(name: str) -> pl.Series:
        if name not in raw_names_by_name:  # A partition column has no cells.
            return pl.Series(dtype=pl.Float64).extend_constant(None, frame.height)
        with lock:
            return read_numeric_cells()[raw_names_by_name[name]].gather(frame[LINE_COLUMN] - 1)

    return read_typed_cells


def _find_header_index(rows: list[tuple[str | None, ...]]) -> int:
    """Return the index of the first row that is more than half as wide as the widest row.

    A wider non-numeric row below it takes precedence, since column groups or export metadata may precede the header.
    """
    row_values = [[cell for cell in row if cell is not None] for row in rows]
    max_width = max(map(len, row_values))
    header_index = next(index for index, values in enumerate(row_values) if 2 * len(values) > max_width)
    for index in range(header_index + 1, len(row_values) - 1):
        if len(row_values[index]) > len(row_values[header_index]):
            if _compute_numeric_fraction(row_values[index]) > 0:
                break
            header_index = index
        elif len(row_values[header_index]) > 2:
            break
    header = row_values[header_index]
    if all(any(map(str.isdigit, name)) for name in header) and _compute_numeric_fraction(header) == 1:
        raise TldpError("the first row contains numbers instead of column names; add a header row")
    return header_index


def _compute_numeric_fraction(values: list[str]) -> float:
    return float(np.isfinite(parse_numbers(pl.Series(values))).mean())


def _find_totals_lines(rows: pl.DataFrame) -> pl.Series:
    """Return the line number of the final totals row, or no line if `rows` has none."""
    has_totals_label = pl.coalesce(pl.exclude(LINE_COLUMN)).str.contains(_TOTALS_LABEL_PATTERN)
    totals_lines = rows.tail(DETECTION_ROW_COUNT).filter(has_totals_label)[LINE_COLUMN]
    is_footer = len(totals_lines) == 1 and totals_lines[0] in rows[LINE_COLUMN].tail(_MAX_FOOTER_ROWS)
    return totals_lines if is_footer else totals_lines.clear()
