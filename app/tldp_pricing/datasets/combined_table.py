"""The concatenation of the tables of several files."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray
from tldp_pricing.datasets import frames
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.file_limits import validate_shape
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.parsers import CURRENCY_PATTERN
from tldp_pricing.errors import TldpError

_MAX_FILE_WARNINGS = 10
_Result = TypeVar("_Result")


class CombinedTable(ParsedTable):
    """The rows of `tables`, which is keyed by file name. Columns are aligned by name, and an absent one is null.

    Numbers are parsed per file, because each file has its own decimal mark. `line_numbers` continue from one file to
    the next, so that they identify a row; `locate_line` maps them back.
    """

    def __init__(self, tables: Mapping[str, ParsedTable]) -> None:
        self._tables = tables
        self._file_names = list(tables)
        self._line_offsets = [0, *accumulate(int(table.line_numbers[-1]) for table in tables.values())]
        unsupported_columns = {
            name: type_name for table in tables.values() for name, type_name in table.unsupported_columns.items()
        }
        super().__init__(_concatenate_frames(list(tables.values()), self._line_offsets), None, unsupported_columns)
        self.parse_numbers = cache(partial(_parse_numbers, tables))
        warnings = [
            f"{file_name}: {warning}"
            for file_name, table in tables.items()
            for warning in table.warnings
            if warning not in self.warnings
        ]
        self.warnings += warnings[:_MAX_FILE_WARNINGS]
        if len(warnings) > _MAX_FILE_WARNINGS:
            self.warnings.append(f"{len(warnings) - _MAX_FILE_WARNINGS:,} more warnings about its files are omitted")

    def map_files(self, function: Callable[[ParsedTable], _Result]) -> list[_Result]:
        results = []
        for file_name, table in self._tables.items():
            with prefix_errors(file_name):
                results.append(function(table))
        return results

    def locate_line(self, line_number: int) -> tuple[str | None, int]:
        index = bisect_left(self._line_offsets, line_number) - 1
        return self._file_names[index], line_number - self._line_offsets[index]

    def require_column(self, name: str) -> None:
        super().require_column(name)
        for file_name, table in self._tables.items():
            with prefix_errors(file_name):
                table.require_column(name)


def _concatenate_frames(tables: list[ParsedTable], line_offsets: list[int]) -> pl.DataFrame:
    names_by_key: dict[tuple[str, int], str] = {}
    columns_by_name: dict[str, dict[int, pl.Series]] = defaultdict(dict)
    for index, table in enumerate(tables):
        occurrence_counts: dict[str, int] = defaultdict(int)
        for column in table.frame.iter_columns():
            key = frames.normalize_column_name(column.name)
            occurrence_counts[key] += 1
            name = names_by_key.setdefault((key, occurrence_counts[key]), column.name)
            while index in columns_by_name[name]:
                name += " "
            is_line_column = name == frames.LINE_COLUMN
            columns_by_name[name][index] = column.cast(pl.Int64) + line_offsets[index] if is_line_column else column
    row_counts = [table.frame.height for table in tables]
    validate_shape(sum(row_counts), len(columns_by_name) - 2)
    return pl.DataFrame(
        {
            name: frames.concatenate_columns(
                [
                    columns[index] if index in columns else pl.Series(dtype=pl.Null).extend_constant(None, row_count)
                    for index, row_count in enumerate(row_counts)
                ]
            )
            for name, columns in columns_by_name.items()
        }
    )


def _parse_numbers(tables: Mapping[str, ParsedTable], name: str) -> FloatArray:
    if not any(table.has_column(name) for table in tables.values()):
        next(iter(tables.values())).require_column(name)
    arrays, files_by_currency = [], {}
    for file_name, table in tables.items():
        if not table.has_column(name):
            arrays.append(np.full(table.frame.height, np.nan))
            continue
        with prefix_errors(file_name):
            arrays.append(numbers := table.parse_numbers(name))
        if (column := table.get_column(name)).dtype == pl.String:
            amounts = column.filter(np.isfinite(numbers)).head(frames.DETECTION_ROW_COUNT)
            for currency in amounts.str.extract(CURRENCY_PATTERN, 0).drop_nulls().head(1):
                files_by_currency[currency.strip()] = file_name
    if len(files_by_currency) > 1:
        examples = " and ".join(f"{currency} in {file_name}" for currency, file_name in files_by_currency.items())
        raise TldpError(f"column {name!r} has amounts in {examples}; declare one source per currency")
    return np.concatenate(arrays)
