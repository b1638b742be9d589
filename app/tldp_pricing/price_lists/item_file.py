"""A file with one item per row, whose columns are named as in a quote or as in the market's first source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.config.sources import DateOrder
from tldp_pricing.datasets import RowSelection, read_table
from tldp_pricing.datasets.identifiers import parse_ids
from tldp_pricing.datasets.offer_columns import read_item_ids, read_local_times
from tldp_pricing.errors import TldpError, format_suggestion
from tldp_pricing.price_lists.batch import print_message
from tldp_pricing.schemas import PriceListColumns

_MAX_PRINTED_MESSAGES = 10
_AMOUNT_DIGITS = 15


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How a file is read. The other attributes are the source keys of the same names.

    Attributes:
        key_columns: The columns that distinguish the rows of one item, such as a store.
        price_scale: The factor that converts the file's amounts; None if it was not given.
    """

    path: Path
    key_columns: Sequence[str] = ()
    price_scale: float | None = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_order: DateOrder | None = None


class ItemFile:
    """Reads the columns of a file as lists with one value per row. `rows` records the invalid rows."""

    def __init__(self, options: FileOptions, columns: PriceListColumns) -> None:
        if options.price_scale is not None and not 0 < options.price_scale < math.inf:
            raise TldpError(f"--price-scale must be above 0, got {options.price_scale:g}")
        self.options, self._columns = options, columns
        self.table = read_table(
            options.path, options.sheet, options.decimal, options.encoding, allows_single_column=True
        )
        self.rows = RowSelection(self.table)
        self._used_columns: set[str] = set()

    def find_column(self, *names: str | None) -> str | None:
        """Return the file's column for the first of `names` that it has, or None."""
        if name := next((name for name in names if name and self.table.has_column(name)), None):
            self._used_columns.add(column_name := self.table.get_column(name).name)
            return column_name
        return None

    def find_field(self, field: str) -> str | None:
        """Return the column that is named `field`, or as the first source names that field, or None."""
        return self.find_column(field, self._columns.source_fields.get(field))

    def require_column(self, purpose: str, *names: str | None) -> str:
        """Return `find_column(*names)`. Raises TldpError, which names the column's `purpose`, if there is none."""
        if column_name := self.find_column(*names):
            return column_name
        candidates = list(dict.fromkeys(filter(None, names)))
        raise TldpError(
            f"there is no column {' or '.join(map(repr, candidates))} for {purpose}; "
            + format_suggestion(candidates[0], self.table.column_names)
        )

    def read_item_ids(self) -> list[str]:
        """Return each row's item id, and skip the rows that have none."""
        source_names = self._columns.source_item_id
        # A column of a composite id can itself be named item_id.
        if len(source_names) > 1 and all(map(self.table.has_column, source_names)):
            names = tuple(self.require_column("the item", name) for name in source_names)
        else:
            alias = source_names[0] if len(source_names) == 1 else None
            names = (self.require_column("the item", "item_id", alias),)
        codes, ids = read_item_ids(self.rows, names)
        return [ids[code] if code >= 0 else "" for code in codes.tolist()]

    def read_key_values(self) -> dict[str, list[str]]:
        """Return the text of each key column, by name. A time is in ISO 8601, so that its format is irrelevant."""
        values = {}
        time_names = filter(None, ("effective_at", self._columns.source_fields.get("effective_at")))
        time_columns = {self.table.get_column(name).name for name in time_names if self.table.has_column(name)}
        for name in sorted(self.options.key_columns, key=str.casefold):
            column_name = self.require_column("--key", name)
            texts = self.read_times(column_name) if column_name in time_columns else self.read_text(column_name)
            values[column_name] = [text or "" for text in texts]
        return values

    def read_text(self, column_name: str) -> list[str | None]:
        """Return the cells of `column_name` verbatim, with None for a blank one."""
        codes, ids = parse_ids(self.table, [column_name])
        return [ids[code] if code >= 0 else None for code in codes.tolist()]

    def read_times(self, column_name: str) -> list[str | None]:
        """Return the cells of `column_name` in ISO 8601 on the market's wall clock, with None for a blank one."""
        times = read_local_times(self.rows, column_name, self._columns.timezone, self.options.date_order)
        return [None if text == "NaT" else text for text in times.astype("datetime64[s]").astype(str).tolist()]

    def read_amounts(self, column_name: str, missing_hint: str | None = None) -> FloatArray:
        """Return `RowSelection.read_numbers` in the market's currency. Raises TldpError if the unit is unknown."""
        values = self.rows.read_numbers(column_name, missing_hint)
        if (price_scale := self.options.price_scale) is not None:
            return np.array([float(f"{value:.{_AMOUNT_DIGITS}g}") for value in (values * price_scale).tolist()])
        if self._columns.is_source_converted:
            raise TldpError(
                f"the market's first source has another currency, unit or tax rate, so the unit of column "
                f"{column_name!r} is unknown; pass --price-scale, which is 1 if the file has the market's amounts"
            )
        return values

    def format_location(self, row_index: int) -> str:
        """Return the line of the row at `row_index`, and its file if there are several."""
        file_name, line_number = self.table.locate_line(int(self.table.line_numbers[row_index]))
        return f"{f'{file_name}, ' if file_name else ''}line {line_number}"

    def print_notes(self) -> None:
        """Print the ignored columns, and the warnings about the file."""
        if ignored_names := [name for name in self.table.column_names if name not in self._used_columns]:
            print_message(f"Ignored columns: {', '.join(map(repr, ignored_names))}.")
        for warning in (*self.table.warnings, *self.rows.warnings):
            print_message(f"Warning: {warning}.")

    def raise_for_failures(self, failures: dict[int, str], consequence: str) -> None:
        """Raise TldpError if rows were skipped or have `failures`, which are messages by row index."""
        messages = [str(skip) for skip in self.rows.skips]
        messages += [f"{self.format_location(index)}: {failures[index]}" for index in sorted(failures)]
        if row_count := int((~self.rows.keep_mask).sum()) + len(failures):
            shown_messages = messages[:_MAX_PRINTED_MESSAGES] + ["..."] * (len(messages) > _MAX_PRINTED_MESSAGES)
            summary = f"{row_count:,} of {len(self.rows.keep_mask):,} rows {consequence}:"
            raise TldpError("\n  ".join([summary, *shown_messages]))


def join_row_keys(item_ids: list[str], key_values: dict[str, list[str]]) -> list[str]:
    """Return the text that identifies each row within a batch."""
    return ["\0".join(parts) for parts in zip(item_ids, *key_values.values(), strict=True)]


def to_optional_numbers(values: FloatArray) -> list[float | None]:
    """Return `values` with None in place of NaN."""
    return [None if math.isnan(value) else value for value in values.tolist()]
