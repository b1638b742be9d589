"""Tracks which rows of a table are used, and the reason for each skipped row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_pricing.datasets.identifiers import IdColumn, parse_ids
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.errors import TldpError

MAX_REPORTED_LINES = 5
MAX_EXAMPLE_LENGTH = 50
"""A cell value in an error message is truncated to this many characters."""
WARNING_ROW_FRACTION = 0.05
"""An anomaly produces a warning if it affects more than this fraction of the kept rows."""


@dataclass(frozen=True)
class SkippedRows:
    """The rows that were skipped for one `reason`.

    Attributes:
        first_lines: At most `MAX_REPORTED_LINES` line numbers, all in one file.
        file_name: That file, which is the first with such a row, if the source is a glob or a directory.
    """

    reason: str
    row_count: int
    first_lines: tuple[int, ...]
    file_name: str | None = None

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.first_lines)) + (", ..." if self.row_count > len(self.first_lines) else "")
        plural = "s" if self.row_count > 1 else ""
        file_prefix = f"{self.file_name}, " if self.file_name else ""
        return f"{self.reason} in {self.row_count:,} row{plural} ({file_prefix}line{plural} {lines})"

    def to_json(self) -> dict[str, Any]:
        """Return the fields under the public keys of the API and of `tldp check --json`."""
        reason = f"{self.reason} (first in {self.file_name})" if self.file_name else self.reason
        return {"reason": reason, "rows": self.row_count, "first_lines": list(self.first_lines)}


class RowSelection:
    """The rows of `table` at `row_indices`, or all rows. Every mask and returned array has one entry per selected row.

    Attributes:
        keep_mask: False for each selected row that has been skipped.
        skips: The skipped rows by reason. A row is counted under its first reason only.
        warnings: Messages about anomalies that do not prevent loading.
    """

    def __init__(self, table: ParsedTable, row_indices: IntArray | None = None) -> None:
        self.table = table
        self.row_indices: IntArray = np.arange(table.frame.height) if row_indices is None else row_indices
        self.keep_mask: BoolArray = np.ones(len(self.row_indices), np.bool_)
        self.skips: list[SkippedRows] = []
        self.warnings: list[str] = []
        self._hints_by_reason: dict[str, str] = {}
        self._ids_by_columns: dict[tuple[str, ...], IdColumn] = {}
        self.skip_rows(
            table.is_ragged[self.row_indices], "more fields than the header", "quote fields that contain the separator"
        )

    @property
    def line_numbers(self) -> IntArray:
        return self.table.line_numbers[self.row_indices]

    @property
    def kept_indices(self) -> IntArray:
        """The table indices of the rows that have not been skipped."""
        return self.row_indices[self.keep_mask]

    def skip_rows(self, mask: BoolArray, reason: str, hint: str) -> None:
        """Skip the rows in `mask`. `hint` is the fix that `require_majority_kept` suggests for `reason`."""
        mask = mask & self.keep_mask
        if mask.any():
            locations = [self.table.locate_line(int(line)) for line in self.line_numbers[mask][:MAX_REPORTED_LINES]]
            file_name = locations[0][0]
            first_lines = tuple(line for name, line in locations if name == file_name)
            self.skips.append(SkippedRows(reason, int(mask.sum()), first_lines, file_name))
            self._hints_by_reason[reason] = hint
            self.keep_mask &= ~mask

    def read_ids(self, column_names: tuple[str, ...]) -> IdColumn:
        """Return the result of `parse_ids` for the selected rows, which is computed once."""
        if column_names not in self._ids_by_columns:
            self._ids_by_columns[column_names] = parse_ids(self.table, column_names, self.row_indices)
        return self._ids_by_columns[column_names]

    def read_numbers(self, column_name: str, missing_hint: str | None) -> FloatArray:
        """Return `column_name` as numbers, and skip the rows with an invalid value.

        Rows with a missing value are skipped with `missing_hint`, or kept if it is None.
        """
        return self.read_values(column_name, self.table.parse_numbers(column_name), "a number", missing_hint)

    def read_sold_flags(self, column_name: str, missing_hint: str) -> FloatArray:
        """Return `column_name` as 0 or 1, and skip the rows with an invalid value or, with `missing_hint`, none."""
        flags = self.table.parse_sold_flags(column_name)
        return self.read_values(column_name, flags, "1/0, yes/no or true/false", missing_hint)

    def read_values(self, column_name: str, parsed: FloatArray, expected: str, missing_hint: str | None) -> FloatArray:
        """Return the selected rows of `parsed`, and skip those in which `column_name` is not what `expected` names."""
        values = parsed[self.row_indices]
        if (is_unparsed := np.isnan(values) & self.keep_mask).any():
            is_missing = self.table.find_missing(column_name)[self.row_indices]
            if missing_hint:
                self.skip_rows(is_unparsed & is_missing, f"{column_name} is blank", missing_hint)
            if (is_invalid := is_unparsed & ~is_missing).any():
                first_index = int(self.row_indices[is_invalid][0])
                example = str(self.table.get_column(column_name)[first_index])[:MAX_EXAMPLE_LENGTH]
                hint = f"correct values such as {example!r}, or select another column"
                self.skip_rows(is_invalid, f"{column_name} is not {expected}", hint)
        return values

    def require_majority_kept(self) -> None:
        """Raise TldpError, with the most frequent reason, if more than half of the selected rows are skipped."""
        if 2 * self.keep_mask.sum() < len(self.keep_mask):
            largest_skip = max(self.skips, key=lambda skip: skip.row_count)
            hint = self._hints_by_reason[largest_skip.reason]
            raise TldpError(f"most of its {len(self.keep_mask):,} rows cannot be used: {largest_skip}; {hint}")

    def warn_if_frequent(self, mask: BoolArray, message: str) -> None:
        """Add `message` to `warnings` if `mask` covers more than `WARNING_ROW_FRACTION` of the kept rows."""
        if (fraction := (mask & self.keep_mask).sum() / max(self.keep_mask.sum(), 1)) > WARNING_ROW_FRACTION:
            self.warnings.append(f"in {fraction:.0%} of rows, {message}")
