"""Converts a pandas or polars frame to polars columns, without importing pandas or requiring pyarrow."""

import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from tldp_pricing.demand_model.errors import InvalidInputError

Frame: TypeAlias = Any
"""A pandas DataFrame, or a polars DataFrame or LazyFrame."""


class ConvertedFrame(NamedTuple):
    """A frame's columns, with string names. `index_labels` is the pandas index, or None."""

    columns: list[pl.Series]
    row_count: int
    index_labels: Sequence[object] | None


def is_pandas_instance(value: object, class_name: str) -> bool:
    """Return True if `value` is an instance of the pandas class `class_name`."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], class_name))


def convert_frame(frame: Frame, frame_name: str, required_names: Collection[str] | None = None) -> ConvertedFrame:
    """Return the columns of `frame`, or only `required_names` if all of them match exactly.

    Raises InvalidInputError, prefixed with `frame_name`, for another type or a duplicate column name.
    """
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, pl.DataFrame) and not is_pandas_instance(frame, "DataFrame"):
        raise InvalidInputError(f"{frame_name} must be a pandas or polars DataFrame, got {type(frame).__name__}")
    names = [str(label) for label in frame.columns]
    is_subset = required_names is not None and set(required_names) <= set(names)
    selected = [(index, name) for index, name in enumerate(names) if not is_subset or name in (required_names or ())]
    for name, column_count in Counter(name for _, name in selected).items():
        if column_count > 1:
            raise InvalidInputError(f"{frame_name}: {column_count} columns are named {name!r}; rename all but one")
    if isinstance(frame, pl.DataFrame):
        return ConvertedFrame([_decode_categories(frame.to_series(index)) for index, _ in selected], len(frame), None)
    columns = [_convert_pandas_column(frame.iloc[:, index]).alias(name) for index, name in selected]
    return ConvertedFrame(columns, len(frame), frame.index)


def convert_row_to_frame(row_or_frame: Frame) -> Frame:
    """Return a mapping or a pandas Series as a frame with one row, and any other value unchanged."""
    if is_pandas_instance(row_or_frame, "Series"):
        return row_or_frame.to_frame().T
    if isinstance(row_or_frame, Mapping):
        columns = {str(name): _convert_objects([value]) for name, value in row_or_frame.items()}
        return pl.DataFrame(columns or {"": [None]})
    return row_or_frame


def create_frame_like(frame: Frame, columns: Mapping[str, Any], *, keeps_index: bool = False) -> Frame:
    """Return `columns` as a frame of the library of `frame`; with `keeps_index`, with its pandas index."""
    if is_pandas_instance(frame, "DataFrame"):
        return sys.modules["pandas"].DataFrame(columns, index=frame.index if keeps_index else None)
    return pl.DataFrame(columns)


def _decode_categories(column: pl.Series) -> pl.Series:
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum, pl.Null) else column


def _convert_pandas_column(column: Any) -> pl.Series:
    if column.dtype.kind == "M" and getattr(column.dtype, "tz", None):
        return _convert_pandas_column(column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if isinstance(column.dtype, np.dtype):
        if column.dtype.kind in "biuf":
            return pl.Series(column.to_numpy(), nan_to_null=True)
        if column.dtype.kind in "mM":
            return pl.Series(column.to_numpy().astype(f"{column.dtype.kind}8[us]"))
    try:
        codes, distinct_values = column.factorize()
    except (TypeError, NotImplementedError):
        # The cells are unhashable, such as lists. `ParsedTable` drops a column of this type.
        return pl.Series([None] * len(column), dtype=pl.Binary)
    # A missing value has the code -1, which selects the appended None.
    return _convert_objects([*distinct_values, None]).gather(codes)


def _convert_objects(values: Sequence[object]) -> pl.Series:
    """Return `values` as booleans, as floats, or as strings, which keep every digit of a large integer."""
    value_types = {type(value) for value in values if value is not None}
    strings = pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
    if value_types and value_types <= {bool, np.bool_}:
        return strings == "True"
    non_integer_types = [each for each in value_types if not issubclass(each, int | np.integer)]
    if non_integer_types and all(issubclass(each, float | np.floating | Decimal) for each in non_integer_types):
        return strings.cast(pl.Float64, strict=False) if bool not in value_types else strings
    return strings
