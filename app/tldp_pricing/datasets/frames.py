"""The frame layout of this package, which is the user's columns and two metadata columns, and column lookup."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from tldp_core.arrays import IntArray
from tldp_pricing.config.text import normalize_text
from tldp_pricing.errors import TldpError, format_suggestion

# The NUL prefix prevents a collision with a file's header, from which NUL characters are removed.
LINE_COLUMN = "\0line"
"""Each row's 1-based line number in its file."""
RAGGED_COLUMN = "\0ragged"
"""True where a row has more fields than the header, so that its values may be in the wrong columns."""
DETECTION_ROW_COUNT = 100
"""The number of rows that are inspected to detect the separator, the header or a totals row."""
EMPTY_FILE_MESSAGE = "the file is empty; export it again"


class RawTable(NamedTuple):
    """A file's cells as strings, including any title and header rows.

    Attributes:
        frame: `LINE_COLUMN`, followed by one column per field.
        separator: The field separator; None for a workbook.
        field_count: The most frequent number of fields in a row; None for a workbook.
        read_numeric_cells: Returns a workbook's numeric cells, with nulls for its other cells.
        warnings: Messages about content that `frame` omits.
        is_trimmed: True if no cell is an empty string or has surrounding whitespace; False if that is unknown.
    """

    frame: pl.DataFrame
    separator: str | None = None
    field_count: int | None = None
    read_numeric_cells: Callable[[], pl.DataFrame] | None = None
    warnings: tuple[str, ...] = ()
    is_trimmed: bool = False


def add_line_numbers(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with its 1-based row numbers in `LINE_COLUMN`, as the first column."""
    return frame.with_row_index(LINE_COLUMN, 1)


def find_scalar_columns(schema: pl.Schema) -> list[int]:
    """Return the indices of the columns of `schema` whose type can be cast to a string."""
    return [
        index
        for index, dtype in enumerate(schema.dtypes())
        if not dtype.is_nested() and dtype not in (pl.Binary, pl.Duration, pl.Object)
    ]


def build_frame(rows: pl.DataFrame, header: dict[str, str], is_ragged: pl.Expr) -> pl.DataFrame:
    """Return the metadata columns and the columns of `rows` that are keys of `header`, renamed to its values."""
    columns = {
        LINE_COLUMN: rows[LINE_COLUMN],
        RAGGED_COLUMN: rows.with_columns(is_ragged.alias(RAGGED_COLUMN))[RAGGED_COLUMN],
    }
    for original_name, name in header.items():
        # A trailing space, which lookups ignore, disambiguates a duplicate name or one that polars treats as a regex.
        while name in columns or re.fullmatch(r"\*|\^.*\$", name, re.DOTALL):
            name += " "
        columns[name] = rows.get_column(original_name)
    return pl.DataFrame(columns)


def convert_typed_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, which already has column names and scalar types, with the metadata columns."""
    frame = frame.cast({pl.Categorical: pl.String, pl.Enum: pl.String})
    return build_frame(add_line_numbers(frame), {name: name for name in frame.columns}, is_ragged=pl.lit(False))


def get_column_names(frame: pl.DataFrame) -> list[str]:
    """Return the column names of `frame`, excluding the metadata columns."""
    return [name for name in frame.columns if name not in (LINE_COLUMN, RAGGED_COLUMN)]


def concatenate_columns(columns: Sequence[pl.Series]) -> pl.Series:
    """Return the concatenation of `columns`. Different types become one numeric type if possible, or else String."""
    dtypes = {column.dtype for column in columns} - {pl.Null()}
    if len(dtypes) == 1:
        dtype = dtypes.pop()
    elif dtypes and all(each.is_numeric() for each in dtypes):
        dtype = pl.Int128() if all(each.is_integer() for each in dtypes) else pl.Float64()
        # Casting through a string converts the Float32 9.99 to the Float64 9.99.
        columns = [column.cast(pl.String) if column.dtype == pl.Float32 else column for column in columns]
    else:
        dtype = pl.String()
    return pl.concat([column.cast(dtype) for column in columns])


def encode_distinct(text: pl.Series) -> tuple[pl.Series, IntArray]:
    """Return the sorted distinct strings of `text`, and each row's index into them, which is -1 for a null."""
    values = text.unique().drop_nulls().sort()
    return values, text.cast(pl.Enum(values)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()


def normalize_column_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, spaces and underscores."""
    return re.sub(r"[ _]", "", normalize_text(name))


def find_matching_columns(frame: pl.DataFrame, name: str) -> list[str]:
    """Return the columns that match `name` exactly or, if none does, ignoring case, spaces and underscores."""
    for normalize in (str.strip, normalize_text, normalize_column_name):
        expected = normalize(name)
        if matches := [column for column in get_column_names(frame) if normalize(column) == expected]:
            return matches
    return []


def find_column(frame: pl.DataFrame, name: str) -> str:
    """Return the one column of `frame` that matches `name`. Raises TldpError if none or several match."""
    matches = find_matching_columns(frame, name)
    if not matches:
        raise TldpError(f"there is no column {name!r}; {format_suggestion(name, get_column_names(frame))}")
    if len(matches) > 1:
        raise TldpError(f"{len(matches)} columns are named {name!r}; rename all but one")
    return matches[0]
