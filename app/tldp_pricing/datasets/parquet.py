"""Reads a Parquet file, and converts its columns to the types that the parsers accept."""

import os
import re
from datetime import date, datetime, timedelta
from pathlib import Path

import polars as pl

from tldp_pricing.datasets.file_limits import validate_shape
from tldp_pricing.errors import TldpError

PARQUET_SIGNATURE = b"PAR1"
_POLARS_SWITCHES = ("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "POLARS_IMPORT_INTERVAL_AS_STRUCT")
"""Without these variables, polars panics on a schema with a zone such as +05:30 or with an INTERVAL column."""
_MAX_DECIMAL_PRECISION = 38
_MAX_INT64 = 2**63 - 1
_MIN_YEAR, _MAX_YEAR = 2, 9998
_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def read_parquet(path: Path) -> tuple[pl.DataFrame, dict[str, str], dict[str, float]]:
    """Return the supported columns of the Parquet file at `path`, the type of each other column by name, and the
    fixed UTC offset, in seconds, of each timestamp column that has one.

    Raises TldpError if the file is corrupt or too large.
    """
    for name in _POLARS_SWITCHES:
        os.environ.setdefault(name, "1")
    pl.Config.reload_env_vars()
    try:
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        schema = scan.collect_schema()
        validate_shape(scan.select(pl.len()).collect().item(), len(schema))
        indices = [index for index, dtype in enumerate(schema.dtypes()) if _is_readable(dtype)]
        converted = map(_convert_column, scan.select(pl.nth(indices)).collect().iter_columns())
        frame = pl.DataFrame({column.name: column for column in converted if column is not None})
    except _READ_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise TldpError(f"not a readable Parquet file ({cause}); export it again") from None
    unsupported_columns = {name: type(dtype).__name__ for name, dtype in schema.items() if name not in frame.schema}
    utc_offsets = {
        name: offset.total_seconds()
        for name, dtype in schema.items()
        if isinstance(dtype, pl.Datetime) and (offset := _parse_offset(dtype.time_zone)) is not None
    }
    return frame, unsupported_columns, utc_offsets


def _is_readable(dtype: pl.DataType) -> bool:
    if isinstance(dtype, pl.Decimal):
        return (dtype.precision or 0) <= _MAX_DECIMAL_PRECISION
    return not dtype.is_nested() and dtype not in (pl.Duration, pl.Object)


def _parse_offset(time_zone: str | None) -> timedelta | None:
    """Return the UTC offset of a `time_zone` such as "+05:30" or "Z", and None for a named zone."""
    if time_zone and re.fullmatch(r"Z|[-+](?:[01]\d|2[0-3]):?[0-5]\d", time_zone):
        return datetime.strptime(time_zone, "%z").utcoffset()
    return None


def _convert_column(column: pl.Series) -> pl.Series | None:
    """Return `column` with a type that can be cast to a string, or None if it has no such form."""
    if isinstance(column.dtype, pl.BaseExtension):
        storage = column.ext.storage()
        return _convert_column(storage) if _is_readable(storage.dtype) else None
    if column.dtype == pl.Binary:
        try:
            return column.cast(pl.String)
        except pl.exceptions.ComputeError:
            return None
    if isinstance(column.dtype, pl.Datetime) and (offset := _parse_offset(column.dtype.time_zone)) is not None:
        # polars cannot compute with a fixed offset, so the column becomes local times without a zone.
        utc_times = _convert_column(column.to_physical().cast(pl.Datetime(column.dtype.time_unit)))
        return None if utc_times is None else utc_times + offset
    # Databases store 'infinity' as the largest integer, which polars cannot format. It becomes a missing value.
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_unit == "ns":
        column = column.scatter((~column.to_physical().is_between(-_MAX_INT64, _MAX_INT64, "none")).arg_true(), None)
    elif column.dtype in (pl.Date, pl.Datetime):
        create_bound = date if column.dtype == pl.Date else datetime
        bounds = pl.Series([create_bound(_MIN_YEAR, 1, 1), create_bound(_MAX_YEAR, 1, 1)])
        if isinstance(column.dtype, pl.Datetime):
            bounds = bounds.dt.cast_time_unit(column.dtype.time_unit)
        column = column.scatter((~column.to_physical().is_between(*bounds.to_physical())).arg_true(), None)
    if isinstance(column.dtype, pl.Datetime):
        column.head(1).cast(pl.String)  # An unknown zone name raises here, instead of when the column is parsed.
    return column
