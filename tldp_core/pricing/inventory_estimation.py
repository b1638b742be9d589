"""Estimation of an `InventoryProfile` from the histories of items."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_core.pricing.inventory_profile import (
    CUSTOMERS_PER_INTERVAL,
    MAX_HORIZON_SECONDS,
    MAX_RATE_SHAPE,
    InventoryProfile,
    create_constant_profile,
)
from tldp_core.random import sample_row_indices

MAX_HISTORIES = 200
"""The limit on the items that one source, or the market itself, contributes."""
_MAX_ROWS = 8_000
_MIN_ITEM_COUNT = 3
_KNOT_FRACTIONS = np.linspace(0, 1, 13) ** 1.5
"""The knots as fractions of a long selling period. They are denser near the deadline, where change is fastest."""
_PRIOR_QUOTE_COUNT = 20.0
"""The weight of uniform traffic in each interval."""
_FIT_ITERATIONS = 20
_MAX_STEP_VARIANCE_RATIO = 0.5
"""The limit on a persistent covariate's mean squared step, relative to its variance. Independent values have 2."""
_MIN_TREND_SCORE = 2.5
_MIN_POOL_ROWS = 128


class ItemHistory(NamedTuple):
    """A sample of one item's quotes in one selling period, oldest first.

    Attributes:
        covariates: Encoded as in `Observations.covariates`.
        time_to_deadline: In seconds; NaN if the deadline is unknown.
        quote_counts: The number of the item's quotes before each row.
        final_quote_count: The item's quotes up to the deadline, if all are known.
        is_own: The item was sold in this market, so its quote rate is comparable.
    """

    covariates: FloatArray
    time_to_deadline: FloatArray
    quote_counts: FloatArray
    final_quote_count: float | None = None
    is_own: bool = True


def list_item_histories(
    observations: Observations, *, is_own: bool, active_item_keys: Collection[int] = ()
) -> list[ItemHistory]:
    """Return the histories of up to `MAX_HISTORIES` items. An item's deadline is one mean interval after its last row.

    An item has no deadline if it is in `active_item_keys`, or if it lasts to the end of the data and others do not.
    """
    if not (row_count := len(observations)):
        return []
    keys = np.zeros(row_count, np.int64) if observations.item_key is None else observations.item_key
    times = np.full(row_count, np.nan) if observations.local_time is None else observations.local_time
    order = np.lexsort((times, keys))
    bounds = np.r_[0, np.flatnonzero(np.diff(keys[order])) + 1, row_count]
    groups = [order[bounds[index] : bounds[index + 1]] for index in sample_row_indices(len(bounds) - 1, MAX_HISTORIES)]
    last_times, intervals = np.array([times[rows[-1]] for rows in groups]), np.full(len(groups), np.nan)
    for index, rows in enumerate(groups):
        distinct_times, key = np.unique(times[rows]), int(keys[rows[0]])
        if key and key not in active_item_keys and len(distinct_times) > 1:
            intervals[index] = np.ptp(distinct_times) / (len(distinct_times) - 1)
    has_ended = last_times + 3 * intervals < np.fmax.reduce(times)
    is_staggered = bool(has_ended.sum() >= max(_MIN_ITEM_COUNT, len(groups) / 4))
    deadlines = np.where(has_ended | (not is_staggered), last_times + intervals, np.nan)
    histories = []
    for rows, deadline in zip(groups, deadlines, strict=True):
        sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS // len(groups))).astype(np.int64)]
        counts = np.searchsorted(times[rows], times[sample]).astype(np.float64)
        covariates = observations.covariates[sample]
        histories.append(ItemHistory(covariates, deadline - times[sample], counts, len(rows), is_own))
    return histories


def estimate_profile(
    histories: Sequence[ItemHistory], level_counts: Sequence[int], score_customers: Callable[[FloatArray], FloatArray]
) -> InventoryProfile:
    """Return the profile of `histories`. `score_customers` returns the typical demand of each row of covariates."""
    profile = create_constant_profile(len(level_counts))
    if not histories:
        return profile
    dated_histories = [history for history in histories if history.time_to_deadline[0] > history.time_to_deadline[-1]]
    profile = profile._replace(is_persistent=_find_persistent_covariates(histories))
    if dated_histories:
        horizon = np.quantile([history.time_to_deadline[0] for history in dated_histories], 0.9)
        knots = np.append(horizon * _KNOT_FRACTIONS, MAX_HORIZON_SECONDS)
        profile = _fit_traffic(profile._replace(knots=knots), dated_histories)
        profile = _fit_covariate_paths(profile, dated_histories, np.array(level_counts) == 0)
    return profile._replace(customers=_select_customers(profile, histories, score_customers))


def estimate_dispersion(outcomes: FloatArray, means: FloatArray) -> float:
    """Return the moment estimate of `InventoryProfile.dispersion`, with the largest `means` down-weighted."""
    weights = 1 / (1 + means) ** 2
    return float(np.clip(weights @ ((outcomes - means) ** 2 - outcomes) / (weights @ means**2 + 1e-9), 0, 2))


def _find_persistent_covariates(histories: Sequence[ItemHistory]) -> BoolArray:
    """Return the mask `is_persistent`. A missing value counts as a level outside the range."""
    rows = [np.nan_to_num(history.covariates, nan=-1.0) for history in histories]
    steps = np.concatenate([np.diff(each, axis=0) for each in rows])
    step_variance = (steps**2).sum(axis=0) / max(len(steps), 1)
    mask: BoolArray = step_variance <= _MAX_STEP_VARIANCE_RATIO * np.concatenate(rows).var(axis=0)
    return mask


def _fit_traffic(profile: InventoryProfile, histories: Sequence[ItemHistory]) -> InventoryProfile:
    """Fit Poisson counts with one factor per item and one per interval, and a gamma prior to the items' factors."""
    counts, durations = np.zeros((2, len(histories), len(profile.knots) - 1))
    for index, history in enumerate(histories):
        times, quote_counts = history.time_to_deadline[::-1], history.quote_counts[::-1]
        if history.final_quote_count is not None:
            times, quote_counts = np.r_[0.0, times], np.r_[history.final_quote_count, quote_counts]
        counts[index] = -np.diff(np.interp(profile.knots, times, quote_counts))
        durations[index] = np.diff(np.clip(profile.knots, times[0], times[-1]))
    is_observed, factors = durations.sum(axis=0) > 0, np.ones(durations.shape[1])
    for _ in range(_FIT_ITERATIONS):
        rates = counts.sum(axis=1) / (durations @ factors)
        factors = (counts.sum(axis=0) + _PRIOR_QUOTE_COUNT) / (rates @ durations + _PRIOR_QUOTE_COUNT)
        factors /= np.average(factors, weights=durations.sum(axis=0))
    factors = _fill_intervals(factors, is_observed)
    profile = profile._replace(traffic=np.r_[0.0, np.cumsum(factors * np.diff(profile.knots))])

    is_own = np.array([history.is_own for history in histories])
    item_counts, exposures = counts.sum(axis=1)[is_own], (durations @ factors)[is_own]
    if len(item_counts) < _MIN_ITEM_COUNT or not item_counts.any():
        return profile
    mean_rate = item_counts.sum() / exposures.sum()
    expected_counts = mean_rate * exposures
    rate_variance = ((item_counts - expected_counts) ** 2 - item_counts).sum() / (expected_counts**2).sum()
    return profile._replace(mean_rate=float(mean_rate), rate_shape=1 / max(float(rate_variance), 1 / MAX_RATE_SHAPE))


def _fit_covariate_paths(
    profile: InventoryProfile, histories: Sequence[ItemHistory], is_numeric: BoolArray
) -> InventoryProfile:
    """Fit the path of each persistent numeric covariate whose steps within items have a consistent direction."""
    steps = np.concatenate([np.diff(history.covariates, axis=0) for history in histories])
    starts = np.concatenate([history.time_to_deadline[:-1] for history in histories])
    ends = np.concatenate([history.time_to_deadline[1:] for history in histories])
    overlaps = np.diff(np.clip(profile.knots, ends[:, None], starts[:, None]), axis=1)
    has_trend = np.abs(np.nansum(steps, axis=0)) > _MIN_TREND_SCORE * np.sqrt(np.nansum(steps**2, axis=0))
    paths = np.zeros((len(profile.knots), len(is_numeric)))
    for column in np.flatnonzero(is_numeric & profile.is_persistent & has_trend):
        is_valid = np.isfinite(steps[:, column]) & (starts > ends)
        if not is_valid.any():
            continue
        durations = overlaps[is_valid].sum(axis=0)
        changes = (steps[is_valid, column] / (ends - starts)[is_valid]) @ overlaps[is_valid]
        slopes = _fill_intervals(changes / np.maximum(durations, 1e-9), durations > 0)
        paths[1:, column] = np.cumsum(slopes * np.diff(profile.knots))
    return profile._replace(covariate_paths=paths)


def _fill_intervals(values: FloatArray, is_observed: BoolArray) -> FloatArray:
    """Return `values` with each unobserved interval interpolated from the observed ones."""
    filled: FloatArray = np.interp(np.arange(len(values)), np.flatnonzero(is_observed), values[is_observed])
    return filled


def _select_customers(
    profile: InventoryProfile, histories: Sequence[ItemHistory], score_customers: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    """Return `customers`: the rows at evenly spaced quantiles of demand, which have less error than a random sample."""
    interval_count = len(profile.knots) - 1
    if profile.is_persistent.all():
        return np.zeros((interval_count, CUSTOMERS_PER_INTERVAL, len(profile.is_persistent)))
    own_histories = [history for history in histories if history.is_own]
    if sum(len(history.covariates) for history in own_histories) >= 4 * _MIN_POOL_ROWS:
        histories = own_histories
    covariates = np.concatenate([history.covariates for history in histories])
    times = np.concatenate([history.time_to_deadline for history in histories])
    scores = score_customers(np.where(profile.is_persistent, covariates[len(covariates) // 2], covariates))
    quantiles = (np.arange(CUSTOMERS_PER_INTERVAL) + 0.5) / CUSTOMERS_PER_INTERVAL
    customers = []
    for interval in range(interval_count):
        rows = _find_pool_rows(times, profile.knots[interval], profile.knots[interval + 1])
        customers.append(covariates[rows[np.argsort(scores[rows])][(quantiles * len(rows)).astype(np.int64)]])
    return np.array(customers)


def _find_pool_rows(times: FloatArray, min_time: float, max_time: float) -> IntArray:
    """Return the rows in or nearest to an interval, or all rows if few have a time to the deadline."""
    if np.isfinite(times).sum() < 4 * _MIN_POOL_ROWS:
        return np.arange(len(times))
    distances = np.maximum(np.maximum(min_time - times, times - max_time), 0)
    return np.flatnonzero(distances <= np.sort(distances)[_MIN_POOL_ROWS])
