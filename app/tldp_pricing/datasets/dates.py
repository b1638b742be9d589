"""Parses a column as timestamps or calendar dates."""

import re
from functools import partial

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray
from tldp_pricing.config.sources import DateOrder
from tldp_pricing.datasets.date_formats import SECONDS_PER_DAY, parse_timestamp_parts
from tldp_pricing.datasets.frames import encode_distinct
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.errors import TldpError

_VALID_TIMES = (-631_152_000, 7_258_118_400)
"""The years 1950 to 2199. A date such as 1900-01-01 or 9999-12-31 is a placeholder."""
_SERIAL_RANGE = (29_221, 73_051)
"""The years 1980 to 2099 as a spreadsheet's serial day numbers."""
_SERIAL_EPOCH = 25_569
_UNIX_RANGE = (6e8, 4.2e9)
_UNIX_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_ISO_EPOCH = "1970-01-01 00:00:00"
_PERIOD_SUFFIX_PATTERN = r"(?i)^[\d.,\s]*[ap]m?\b"
"""Matches AM or PM after the seconds. Its effect depends on the hour, so it cannot be parsed separately."""
_MAX_SPAN_RATIO = 4
"""Two-digit years may be first if reading them as last makes the dates span this many times as long."""


class AmbiguousDateError(TldpError):
    """The order of day, month and year in a column cannot be determined."""


def parse_local_times(
    table: ParsedTable, column_name: str, timezone: str | None, date_order: DateOrder | None = None
) -> FloatArray:
    """Return `column_name` as seconds since 1970 on the wall clock of `timezone`; NaN if missing or invalid.

    A value without a zone is already a local time. If `timezone` is None, each value keeps its own wall clock.
    Raises AmbiguousDateError if `date_order` is needed and None.
    """
    times = _parse_files(table, column_name, timezone, date_order)
    return np.where((_VALID_TIMES[0] <= times) & (times < _VALID_TIMES[1]), times, np.nan)


def parse_dates(table: ParsedTable, column_name: str, date_order: DateOrder | None = None) -> FloatArray:
    """Return `column_name` as days since 1970-01-01, or NaN. A timestamp has the date of its own time zone."""
    return np.floor(_parse_files(table, column_name, None, date_order) / SECONDS_PER_DAY)


def _parse_files(table: ParsedTable, column_name: str, timezone: str | None, order: DateOrder | None) -> FloatArray:
    # Each file of a table can have its own column type and date order.
    return np.concatenate(table.map_files(partial(_parse_file, name=column_name, timezone=timezone, order=order)))


def _parse_file(table: ParsedTable, *, name: str, timezone: str | None, order: DateOrder | None) -> FloatArray:
    column = table.get_column(name)
    if column.is_empty():
        return np.empty(0)
    if column.dtype == pl.Date:
        return _count_seconds(column.cast(pl.Datetime("ms")))
    if isinstance(column.dtype, pl.Datetime):
        if timezone and column.dtype.time_zone:
            column = column.dt.convert_time_zone(timezone)
        times = _count_seconds(column)
        return _convert_zone(times, np.full(len(times), table.utc_offsets.get(column.name, np.nan)), timezone)
    if column.dtype == pl.String and (iso_parts := _parse_iso_timestamps(column)):
        return _convert_zone(*iso_parts, timezone)
    text = column.cast(pl.String).fill_null("")
    if column.dtype.is_float():
        text = text.str.strip_suffix(".0")
    values = text.unique(maintain_order=True)
    parts = parse_timestamp_parts(values)
    dates = parts[order].to_numpy() if order else _resolve_order(parts, values, text, table, name)
    times, offsets = dates + parts["time"].to_numpy(), parts["offset"].to_numpy()
    numbers = values.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
    is_serial = (_SERIAL_RANGE[0] <= numbers) & (numbers < _SERIAL_RANGE[1])
    times[is_serial] = np.round((numbers[is_serial] - _SERIAL_EPOCH) * SECONDS_PER_DAY)
    for unit in _UNIX_UNITS_PER_SECOND:
        is_unix_time = np.isnan(times) & (_UNIX_RANGE[0] * unit <= numbers) & (numbers < _UNIX_RANGE[1] * unit)
        times, offsets = np.where(is_unix_time, numbers / unit, times), np.where(is_unix_time, 0.0, offsets)
    times = _convert_zone(times, offsets, timezone)
    return text.replace_strict(values, pl.Series(times), return_dtype=pl.Float64).to_numpy()


def _parse_iso_timestamps(text: pl.Series) -> tuple[FloatArray, FloatArray] | None:
    """Return the times and UTC offsets of `text` if each value starts with YYYY-MM-DD HH:MM:SS, and otherwise None.

    Such values are mostly distinct, so this is much faster than passing each to `parse_timestamp_parts`.
    """
    example = text.drop_nulls().first()
    if not isinstance(example, str) or not (match := re.match(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d", example)):
        return None
    has_suffix = (text.str.len_bytes() > len(_ISO_EPOCH)).any()
    prefixes = text.str.head(len(_ISO_EPOCH)) if has_suffix else text
    timestamps = prefixes.str.to_datetime(f"%Y-%m-%d{match[1]}%H:%M:%S", time_unit="ms", strict=False, cache=False)
    times = _count_seconds(timestamps)
    # %Y also accepts a two-digit year, which is then before the valid range.
    if timestamps.null_count() > text.null_count() or (times < _VALID_TIMES[0]).any():
        return None
    if not has_suffix:
        return times, np.full(len(times), np.nan)
    suffixes, codes = encode_distinct(text.str.slice(len(_ISO_EPOCH)))
    if suffixes.str.contains(_PERIOD_SUFFIX_PATTERN).any():
        return None
    parts = parse_timestamp_parts(_ISO_EPOCH + suffixes)
    return times + (parts["ymd"] + parts["time"]).to_numpy()[codes], parts["offset"].to_numpy()[codes]


def _resolve_order(
    parts: pl.DataFrame, values: pl.Series, text: pl.Series, table: ParsedTable, name: str
) -> FloatArray:
    """Return the dates of `parts` in the only order that fits them. `values` are the distinct strings of `text`."""
    day_first, month_first, year_first = (parts[order].to_numpy() for order in ("dmy", "mdy", "ymd"))
    has_day_first = (np.isnan(month_first) & ~np.isnan(day_first)).any()
    has_month_first = (np.isnan(day_first) & ~np.isnan(month_first)).any()
    preferred, other = (day_first, month_first) if has_day_first else (month_first, day_first)
    dates = np.where(np.isnan(preferred), other, preferred)
    is_ambiguous = (np.abs(day_first - month_first) > 0) & (has_day_first == has_month_first)
    cause, orders = "the day or the month could be first", '"dmy" or "mdy"'
    has_short_year = parts["has_order"].fill_null(False).to_numpy() & ~np.isnan(year_first + dates)
    if has_short_year.any() and np.ptp(dates[has_short_year]) > _MAX_SPAN_RATIO * np.ptp(year_first[has_short_year]):
        is_ambiguous, cause, orders = has_short_year, "the year could be first or last", '"ymd", "dmy" or "mdy"'
    if is_ambiguous.any():
        value = values[int(is_ambiguous.argmax())]
        raise AmbiguousDateError(
            f"line {table.line_numbers[(text == value).arg_true()[0]]}: {value!r} in column {name!r} is ambiguous, "
            f"because {cause}; write dates as YYYY-MM-DD, or set date_order (--date-order) to {orders}"
        )
    return dates


def _convert_zone(times: FloatArray, offsets: FloatArray, timezone: str | None) -> FloatArray:
    """Return `times`, which have the UTC `offsets` or NaN for none, on the wall clock of `timezone`."""
    if timezone is None or np.isnan(offsets).all():
        return times
    milliseconds = pl.Series((times - offsets) * 1000).round().cast(pl.Int64, strict=False)
    local_times = _count_seconds(milliseconds.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(timezone))
    return np.where(np.isnan(offsets), times, local_times)


def _count_seconds(timestamps: pl.Series) -> FloatArray:
    milliseconds = timestamps.dt.replace_time_zone(None).dt.epoch("ms").cast(pl.Float64).to_numpy()
    return np.asarray(milliseconds / 1000)
