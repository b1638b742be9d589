"""Detection of the log's rows in a source, where they would leak the evaluated outcomes into training."""

from typing import NamedTuple

import numpy as np
import polars as pl

from tldp_core.arrays import BoolArray, FloatArray
from tldp_pricing.datasets import LoadedSource, ParsedTable
from tldp_pricing.datasets.decimal_marks import AmbiguousNumberError

_MIN_UNIQUE_FRACTION = 0.95
"""A set of columns identifies rows if at least this fraction of the rows is unique."""
_MIN_CONTAINED_FRACTION = 0.99
"""Without identifying columns, matches count only if they cover this fraction of the log."""
_SIGNIFICANT_DIGITS = 9
"""Two exports of the same number can differ in later digits."""


class LoadedFile(NamedTuple):
    """A loaded source, the table that it was read from, and that table's file digest and sheet name."""

    source: LoadedSource
    table: ParsedTable
    table_key: tuple[str, str | None]


def find_duplicate_rows(source_file: LoadedFile, log_file: LoadedFile) -> BoolArray:
    """Return a mask of the rows of `source_file` that are in `log_file`.

    Rows are matched by line number if both come from the same table, and by content otherwise.
    """
    if source_file.table_key == log_file.table_key:
        return np.isin(source_file.source.line_numbers, log_file.source.line_numbers)
    source_keys, log_keys = _get_key_columns(source_file, log_file), _get_key_columns(log_file, source_file)
    if not (_has_unique_rows(source_keys) and _has_unique_rows(log_keys)):
        common_names = [
            name
            for name in log_file.table.column_names
            if source_file.table.has_column(name) and log_file.table.has_column(name)
        ]
        source_keys += [_normalize_column(source_file, name) for name in common_names]
        log_keys += [_normalize_column(log_file, name) for name in common_names]
    is_match = _hash_occurrences(source_keys).is_in(_hash_occurrences(log_keys).implode()).to_numpy()
    # Low-cardinality rows, such as a price and a sold flag, also match by chance.
    is_log_contained = is_match.sum() >= _MIN_CONTAINED_FRACTION * len(log_file.source.line_numbers)
    if is_log_contained or (_has_unique_rows(source_keys) and _has_unique_rows(log_keys)):
        return is_match
    return np.zeros(len(is_match), np.bool_)


def _get_key_columns(file: LoadedFile, other_file: LoadedFile) -> list[pl.Series]:
    """Return the price and outcome of `file`, and its covariates that have values in both files."""
    observations, other_covariates = file.source.observations, other_file.source.observations.covariates
    is_common = ~np.isnan(observations.covariates).all(axis=0) & ~np.isnan(other_covariates).all(axis=0)
    columns = (observations.price, observations.outcome, *observations.covariates[:, is_common].T)
    return [_round_values(column) for column in columns]


def _normalize_column(file: LoadedFile, name: str) -> pl.Series:
    """Return column `name` of the loaded rows as strings that do not depend on the file's number format or case."""
    row_indices = np.searchsorted(file.table.line_numbers, file.source.line_numbers)
    categories = file.table.parse_categories(name)
    levels = pl.Series([*categories.normalized_levels, ""])
    labels = levels.gather(categories.codes[row_indices] % len(levels))
    try:
        numbers = file.table.parse_numbers(name)
    except AmbiguousNumberError:
        return labels
    return pl.Series(numbers[row_indices], nan_to_null=True).cast(pl.String).fill_null(labels)


def _round_values(values: FloatArray) -> pl.Series:
    return pl.Series(values, nan_to_null=True).round_sig_figs(_SIGNIFICANT_DIGITS)


def _hash_rows(columns: list[pl.Series]) -> pl.Series:
    return pl.DataFrame({str(index): column for index, column in enumerate(columns)}).hash_rows()


def _has_unique_rows(columns: list[pl.Series]) -> bool:
    return _hash_rows(columns).n_unique() >= _MIN_UNIQUE_FRACTION * len(columns[0])


def _hash_occurrences(columns: list[pl.Series]) -> pl.Series:
    """Hash each row with its index among equal rows, so that one log row matches at most one source row."""
    frame = pl.DataFrame({"row_hash": _hash_rows(columns)})
    return frame.with_columns(occurrence=pl.int_range(pl.len()).over("row_hash")).hash_rows()
