"""Parses columns as item ids or set ids. Unlike a category level, an id keeps its case, zeros and punctuation."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from tldp_core.arrays import IntArray
from tldp_core.offers import compute_key
from tldp_pricing.datasets.frames import encode_distinct
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.parsers import MISSING_VALUE_PATTERN
from tldp_pricing.errors import TldpError

ID_SEPARATOR = "/"
"""Joins the values of an id that has several columns."""
_ROUNDED_ID_PATTERN = r"^\d[.,]\d+E\+\d\d$"
"""Matches a barcode that a spreadsheet has saved in scientific notation, such as 4.00638E+12."""


class IdColumn(NamedTuple):
    """Dictionary-encoded ids. `codes` has each row's index into the sorted `ids`, or -1 for a missing id."""

    codes: IntArray
    ids: list[str]

    def compute_keys(self, prefix: str = "") -> IntArray:
        """Return the key of `prefix` followed by each row's id, or 0 for a missing id."""
        return np.array([*(compute_key(prefix + each) for each in self.ids), 0], np.int64)[self.codes]


def parse_ids(table: ParsedTable, column_names: Sequence[str], row_indices: IntArray | None = None) -> IdColumn:
    """Return the ids in `column_names` of the rows at `row_indices`, or of all rows.

    An id is missing if any of its columns is. Raises TldpError if different items would get the same id.
    """
    parts = [_parse_id_column(table, name) for name in column_names]
    ids, codes = parts[0]
    for values, part_codes in parts[1:]:
        pair_codes = np.where((codes < 0) | (part_codes < 0), -1, codes * len(values) + part_codes)
        pairs, codes = _compact_codes(pair_codes)
        ids = ids.gather(pairs // len(values)) + ID_SEPARATOR + values.gather(pairs % len(values))
    if row_indices is not None and len(row_indices) < len(codes):
        used_codes, codes = _compact_codes(codes[row_indices])
        ids = ids.gather(used_codes)
    elif row_indices is not None:
        codes = codes[row_indices]
    sorted_ids, sorted_codes = encode_distinct(ids)
    if len(sorted_ids) < len(ids):
        raise TldpError(
            f"different values of the columns {list(column_names)} give the same id when joined with "
            f"{ID_SEPARATOR!r}; remove that character from them"
        )
    return IdColumn(np.append(sorted_codes, -1)[codes], sorted_ids.to_list())


def _compact_codes(codes: IntArray) -> tuple[IntArray, IntArray]:
    """Return the distinct `codes` other than -1, and each row's index into them or -1."""
    distinct_codes, indices = np.unique(np.append(codes, -1), return_inverse=True)
    return distinct_codes[1:], indices[:-1] - 1


def _parse_id_column(table: ParsedTable, column_name: str) -> tuple[pl.Series, IntArray]:
    """Return the distinct ids in `column_name`, and each row's index into them or -1."""
    files = table.map_files(partial(_format_ids, column_name=column_name))
    ids, id_codes = encode_distinct(pl.concat([texts for texts, _ in files]))
    offsets = np.cumsum([len(texts) for texts, _ in files])
    row_codes = [
        np.append(file_codes, -1)[codes]
        for file_codes, (_, codes) in zip(np.split(id_codes, offsets[:-1]), files, strict=True)
    ]
    return ids, np.concatenate(row_codes)


def _format_ids(table: ParsedTable, column_name: str) -> tuple[pl.Series, IntArray]:
    """Return the id, or null, of each distinct cell of one file's column, and each row's index into them or -1."""
    column = table.get_column(column_name)
    cells, codes = encode_distinct(column.cast(pl.String))
    # macOS can save an accented letter in decomposed form.
    text = cells.str.strip_chars().str.normalize("NFC")
    text = text.set(text.str.contains(MISSING_VALUE_PATTERN), None)
    if column.dtype.is_float() or column.dtype.is_decimal():
        numbers = cells.cast(column.dtype)
        integers = numbers.cast(pl.Int128, strict=False)
        return integers.cast(pl.String).zip_with((integers == numbers).fill_null(False), text), codes
    if len(rounded_codes := text.str.contains(_ROUNDED_ID_PATTERN).arg_true()):
        row_index = int(np.isin(codes, rounded_codes).argmax())
        raise TldpError(
            f"line {table.line_numbers[row_index]}: a spreadsheet has rounded the id "
            f"{text[int(codes[row_index])]!r} in column {column_name!r}; format the column as text and export it again"
        )
    # pandas writes an integer column that has a missing value as 12.0.
    return text.str.strip_suffix(".0") if text.str.contains(r"^(?:0|[1-9]\d*)\.0$").all() else text, codes
