"""The features of a log's rows in the outcome model and the logging policy: covariates, cost, item and time."""

from collections.abc import Iterator

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_pricing.evaluation.replay.folds import FOLD_COUNT, Folds

_MAX_CATEGORICAL_ITEMS = 200
"""With more items, an item is described by its means alone."""
_LOG_TRANSFORM_SCALE = 0.05
"""Outcomes above this fraction of their mean are averaged on a logarithmic scale, because items' volumes differ."""
_DAY_SECONDS = 86_400
_WEEK_DAYS = 7
_YEAR_DAYS = 365.25


def build_features(
    log: Observations, level_counts: tuple[int, ...], folds: Folds
) -> tuple[FloatArray, tuple[int, ...]]:
    """Return the covariates of `log` followed by its other varying features, and the level count of each column."""
    extra_features = [(column, count) for column, count in _list_extra_features(log, folds) if _is_varying(column)]
    return (
        np.column_stack([log.covariates, *(column for column, _ in extra_features)]),
        (*level_counts, *(count for _, count in extra_features)),
    )


def _is_varying(column: FloatArray) -> bool:
    values = column[~np.isnan(column)]
    return not np.allclose(values, values[:1], rtol=1e-12, atol=1e-12)


def _list_extra_features(log: Observations, folds: Folds) -> Iterator[tuple[FloatArray, int]]:
    yield log.cost, 0
    if log.list_price is not None:
        yield np.log(log.list_price), 0
    if log.item_key is not None:
        item_keys, item_index = np.unique(log.item_key, return_inverse=True)
        if len(item_keys) <= _MAX_CATEGORICAL_ITEMS:
            yield item_index.astype(np.float64), len(item_keys)
        # With the item's mean price as a control, differences between items do not count as an effect of price.
        outcomes = np.arcsinh(log.outcome / (_LOG_TRANSFORM_SCALE * np.abs(log.outcome).mean() or 1.0))
        for values in (outcomes, log.price) if len(item_keys) > 1 else ():
            yield _compute_item_means(values, item_index, folds.fold_index), 0
    if log.local_time is not None:
        days = log.local_time / _DAY_SECONDS
        yield days, 0
        yield np.floor(days) % _WEEK_DAYS, _WEEK_DAYS
        for period_days in (1, _YEAR_DAYS):
            angles = 2 * np.pi * (days % period_days) / period_days
            yield from ((np.sin(angles), 0), (np.cos(angles), 0))


def _compute_item_means(values: FloatArray, item_index: IntArray, fold_index: IntArray) -> FloatArray:
    """Return the mean of `values` in each row's item outside its fold. The overall mean counts as one more row."""
    cell_index = item_index * FOLD_COUNT + fold_index
    sums = np.bincount(item_index, values)[item_index] - np.bincount(cell_index, values)[cell_index]
    row_counts = np.bincount(item_index)[item_index] - np.bincount(cell_index)[cell_index]
    return np.asarray((sums + values.mean()) / (row_counts + 1))
