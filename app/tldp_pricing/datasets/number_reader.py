"""Reads a table's columns as numbers, each with its own decimal mark. The frame's text is never rewritten."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray
from tldp_pricing.datasets import decimal_marks, parsers
from tldp_pricing.datasets.frames import LINE_COLUMN

_TRUNCATED_NUMBER_PATTERN = r"^-?0\.000\d{6}$"
"""Matches a small number that lost precision in a workbook's text, which has nine decimal places."""


@dataclass(frozen=True, kw_only=True)
class NumberFormat:
    """What is known about the numbers in a table's string columns.

    Attributes:
        decimal: The configured decimal mark, which overrides detection.
        prefers_point: Whether the file format suggests decimal points.
        expected_marks: The decimal mark that a column had in earlier data, by column name.
        read_typed_cells: Returns the numeric cells of a workbook's column, and null for its text cells. It is slow.
    """

    decimal: str | None = None
    prefers_point: bool = True
    expected_marks: Mapping[str, str] = field(default_factory=dict)
    read_typed_cells: Callable[[str], pl.Series] | None = None


class NumberReader:
    """Parses the columns of `frame`. `marks` has the decimal mark of each parsed column that has one."""

    def __init__(self, frame: pl.DataFrame, number_format: NumberFormat) -> None:
        self._frame, self._format = frame, number_format
        self.marks: dict[str, str] = {}

    def parse_column(self, column: pl.Series, name: str) -> FloatArray:
        """Return `column`, requested as `name`, as floats. Raises AmbiguousNumberError if its mark is unknown."""
        if column.dtype != pl.String or not decimal_marks.has_separator(column):
            return parsers.parse_numbers(column)
        if self._format.read_typed_cells and not self._is_independent_of_cell_types(column):
            typed_numbers = parsers.parse_numbers(self._format.read_typed_cells(column.name))
            return np.where(np.isnan(typed_numbers), self._parse_text(self._select_text(column), name), typed_numbers)
        return self._parse_text(column, name)

    def _is_independent_of_cell_types(self, column: pl.Series) -> bool:
        if column.str.contains(_TRUNCATED_NUMBER_PATTERN).any():
            return False
        is_plain = column.cast(pl.Float64, strict=False).null_count() == column.null_count()
        if is_plain and self._format.decimal != "," and decimal_marks.detect_decimal_marks(column) == {"."}:
            return True
        return decimal_marks.find_ambiguous_rows(column).is_empty()

    def _select_text(self, column: pl.Series) -> pl.Series:
        """Return `column` with nulls for a workbook's numeric cells, which do not show the locale of its text."""
        if self._format.read_typed_cells is None:
            return column
        return column.set(self._format.read_typed_cells(column.name).is_not_null(), None)

    @cached_property
    def _table_marks(self) -> set[str]:
        columns = [self._select_text(column) for column in self._frame.iter_columns() if column.dtype == pl.String]
        return decimal_marks.detect_table_marks(columns)

    def _parse_text(self, column: pl.Series, name: str) -> FloatArray:
        mark = self._format.decimal or self._resolve_mark(column, name)
        if mark:
            self.marks[name] = mark
        return parsers.parse_numbers(column, mark or ".")

    def _resolve_mark(self, column: pl.Series, name: str) -> str | None:
        marks = decimal_marks.detect_decimal_marks(column) | set(self._format.expected_marks.get(name, ""))
        if len(marks) == 1:
            return marks.pop()
        row_indices = decimal_marks.find_ambiguous_rows(column)
        if row_indices.is_empty() or not decimal_marks.is_numeric_text(column):
            return None
        prefers_point = self._format.prefers_point
        if not marks and (
            mark := decimal_marks.infer_decimal_mark(column, lambda: self._table_marks, prefers_point=prefers_point)
        ):
            return mark
        raise decimal_marks.AmbiguousNumberError(column, row_indices[0], self._frame[LINE_COLUMN][row_indices[0]])
