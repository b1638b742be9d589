"""A frame whose columns are parsed on demand, each at most once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import cache
from typing import Self, TypeVar

import numpy as np
import polars as pl

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_pricing.config.text import BOOLEAN_CODES, normalize_text
from tldp_pricing.datasets import frames, parsers
from tldp_pricing.datasets.number_reader import NumberFormat, NumberReader
from tldp_pricing.errors import TldpError, format_suggestion

_Result = TypeVar("_Result")


class ParsedTable:
    """Applies the functions of `parsers` to the columns of `frame`, by column name, and caches the results.

    Names are matched by `find_column`, which raises TldpError. `parse_numbers` raises AmbiguousNumberError if the
    column's decimal mark is needed and unknown. Callers must not mutate the cached arrays.

    Attributes:
        unsupported_columns: The type of each column of the file that `frame` omits, by name.
        decimal_marks: The decimal mark of each string column that `parse_numbers` has read and that has one.
        utc_offsets: The fixed UTC offset, in seconds, of each timestamp column that `frame` has without its zone.
        warnings: Messages about the rows and columns of the file that `frame` omits.
    """

    def __init__(
        self,
        frame: pl.DataFrame,
        number_format: NumberFormat | None = None,
        unsupported_columns: Mapping[str, str] | None = None,
    ) -> None:
        """Wrap `frame`, which has the layout of `frames`. Use `from_frame` for any other frame."""
        self.frame = frame
        self.unsupported_columns = type_names = dict(unsupported_columns or {})
        self.warnings = [f"ignored column {name!r} of the unsupported type {type_names[name]}" for name in type_names]
        self.utc_offsets: dict[str, float] = {}
        self.line_numbers: IntArray = frame[frames.LINE_COLUMN].cast(pl.Int64).to_numpy()
        self.is_ragged: BoolArray = frame[frames.RAGGED_COLUMN].to_numpy()
        number_reader = NumberReader(frame, number_format or NumberFormat())
        self.decimal_marks = number_reader.marks

        # These closures do not reference `self`. Without a reference cycle, the frame is freed right after a load.
        @cache
        def get_column(name: str) -> pl.Series:
            if name in type_names:
                raise TldpError(f"column {name!r} has the unsupported type {type_names[name]}; export numbers or text")
            return frame.get_column(frames.find_column(frame, name))

        self.get_column = get_column
        self.has_column = cache(lambda name: name in type_names or bool(frames.find_matching_columns(frame, name)))
        self.parse_numbers: Callable[[str], FloatArray] = cache(
            lambda name: number_reader.parse_column(get_column(name), name)
        )
        self.find_missing: Callable[[str], BoolArray] = cache(lambda name: parsers.find_missing(get_column(name)))
        self.parse_sold_flags: Callable[[str], FloatArray] = cache(
            lambda name: parsers.parse_sold_flags(get_column(name))
        )
        self.parse_categories: Callable[[str], parsers.CategoricalColumn] = cache(
            lambda name: parsers.parse_categories(get_column(name))
        )

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, number_format: NumberFormat | None = None) -> Self:
        """Wrap the scalar columns of an in-memory `frame`; `line_numbers` are 1-based row numbers."""
        scalar_frame = frame.select(pl.nth(frames.find_scalar_columns(frame.schema)))
        return cls(frames.convert_typed_frame(scalar_frame), number_format)

    @property
    def column_names(self) -> list[str]:
        return frames.get_column_names(self.frame)

    def map_files(self, function: Callable[["ParsedTable"], _Result]) -> list[_Result]:
        """Return the result of `function` for the table of each file, in row order."""
        return [function(self)]

    def locate_line(self, line_number: int) -> tuple[str | None, int]:
        """Return the file name, if the table has several files, and the line in it of one of `line_numbers`."""
        return None, line_number

    def require_column(self, name: str) -> None:
        """Raise TldpError unless every file of the table has exactly one readable column `name`."""
        self.get_column(name)

    def match_rows(self, column_name: str, values: Sequence[str]) -> BoolArray:
        """Return a mask of the rows whose `column_name` equals one of `values`; "" matches a missing value."""
        if self.get_column(column_name).dtype in (pl.Date, pl.Datetime):
            return _match_timestamps(self.get_column(column_name), values)
        column = self.parse_categories(column_name)
        expected = {normalize_text(value) for value in values}
        expected |= {literal for literal, code in BOOLEAN_CODES.items() if ("true" if code else "false") in expected}
        mask = np.array([*(level in expected for level in column.normalized_levels), "" in expected])[column.codes]
        # A decimal that no cell spells is compared numerically, so that 9.5 matches "9,50" but "1.1" excludes "1.10".
        unmatched = expected.difference(column.normalized_levels)
        if decimals := [float(value) for value in unmatched if "." in value and value.replace(".", "", 1).isdecimal()]:
            mask |= np.isin(self.parse_numbers(column_name), decimals)
        return np.asarray(mask)

    def format_unmatched_value(self, column_name: str, value: str) -> str:
        """Return the message for a `value` that matches no row of `column_name`, with the closest level."""
        suggestion = format_suggestion(value, self.parse_categories(column_name).levels)
        return f"no row has {value!r} in column {column_name!r}; {suggestion}"


def _match_timestamps(column: pl.Series, values: Sequence[str]) -> BoolArray:
    """Match ISO 8601 `values`. A date matches its whole day, and a time without a zone is in the column's zone."""
    timestamps = column.cast(pl.Datetime("us")) if column.dtype == pl.Date else column.dt.cast_time_unit("us")
    local_times = timestamps.dt.replace_time_zone(None)
    mask = timestamps.is_null() & ("" in values)
    for value in values:
        with suppress(ValueError):
            expected = datetime.fromisoformat(value)
            if len(value) <= len(date.min.isoformat()):
                mask |= local_times.dt.date() == expected.date()
            elif expected.tzinfo is None:
                mask |= local_times == expected
            elif timestamps.dtype != local_times.dtype:
                mask |= timestamps.dt.epoch("us") == round(expected.timestamp() * 1e6)
    return mask.fill_null(False).to_numpy()
