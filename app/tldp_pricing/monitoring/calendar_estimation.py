"""Estimation of a `SalesCalendar` from dated offers.

Each table of offers has its own slowly varying level, and each of its items has its own sale rate, so neither a trend
nor a change in the mix of items is attributed to the calendar.
"""

import math
from collections.abc import Sequence

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_pricing.monitoring.sales_calendar import (
    DAY_SECONDS,
    DAYS_PER_WEEK,
    DAYS_PER_YEAR,
    HOUR_SECONDS,
    HOURS_PER_DAY,
    PRIOR_SHOCK_VARIANCE,
    SalesCalendar,
)

_PAST_DAYS, _FUTURE_DAYS = 1_100, 400
"""Only offers within this many days of the present are used. An offer's `effective_at` may be in the future."""
_MAX_TABLE_ROWS = 500_000
"""A larger table is sampled."""
_ITERATION_COUNT = 4
_PRIOR_SALES = 20.0
"""The pseudo-count that shrinks the factor of an hour or a date towards 1."""
_PRIOR_DAY_COUNT = 2.0
"""The pseudo-count of `PRIOR_SHOCK_VARIANCE`."""
_MIN_SHOCK_VARIANCE = 0.05**2
_IS_WEEKEND = np.isin(np.arange(DAYS_PER_WEEK), (2, 3))  # 1 January 1970 was a Thursday.
_WEEKDAY_COVARIANCE = 0.12**2 * np.eye(DAYS_PER_WEEK) + 0.3**2 * np.outer(_IS_WEEKEND, _IS_WEEKEND)
"""The prior covariance of the weekdays' log factors."""
_LEVEL_BANDWIDTH_DAYS, _DATE_BANDWIDTH_DAYS = 7, 3
_MIN_DATE_AGE_DAYS = 300
"""A later day describes the current level, and not the same date of an earlier year."""
_HOLIDAY_Z_SCORE = 3.0
"""A single date that is this many standard deviations below the surrounding ones has its own factor."""
_HOLIDAY_SHIFT_DAYS = 2
"""That factor also applies this many days earlier and later, because a holiday on a fixed weekday changes its date."""


def estimate_calendar(tables: Sequence[Observations], now: float) -> SalesCalendar:
    """Return the calendar of the rows of `tables` that have a `local_time`. `now` is the current Unix time."""
    days = int(now // DAY_SECONDS) + np.arange(-_PAST_DAYS, _FUTURE_DAYS)
    totals = [each for table in tables if (each := _sum_by_hour(table, int(days[0]), len(days))) is not None]
    if not totals:
        return SalesCalendar()
    hourly_sales, hourly_exposure = np.stack(totals, axis=1)
    hour_factors = _estimate_hour_factors(hourly_sales, hourly_exposure)
    sales, exposure = hourly_sales.sum(axis=2), hourly_exposure @ hour_factors
    weekday_factors, weekday_variances, shock_variance = _estimate_weekday_factors(days, sales, exposure)
    exposure *= weekday_factors[days % DAYS_PER_WEEK]
    earlier = slice(_PAST_DAYS - _MIN_DATE_AGE_DAYS)
    return SalesCalendar(
        hour_factors.round(3).tolist(),
        weekday_factors.round(3).tolist(),
        _estimate_date_percentages(days[earlier], sales[:, earlier], exposure[:, earlier], shock_variance),
        (shock_variance + weekday_variances).round(4).tolist(),
    )


def _sum_by_hour(table: Observations, first_day: int, day_count: int) -> FloatArray | None:
    """Return the sales and the exposure, with shape (2, days, hours), or None if those days have no sale.

    The exposure of a row is the mean sale rate of its item.
    """
    if table.local_time is None:
        return None
    hours = table.local_time // HOUR_SECONDS - first_day * HOURS_PER_DAY
    rows = np.flatnonzero((hours >= 0) & (hours < day_count * HOURS_PER_DAY))
    if len(rows) > _MAX_TABLE_ROWS:
        rows = np.random.default_rng(0).choice(rows, _MAX_TABLE_ROWS, replace=False)
    weights = np.ones(len(rows)) if table.weight is None else table.weight[rows]
    sales = weights * (table.outcome[rows] != 0)
    if not sales.any():
        return None
    item_keys = np.zeros(len(rows), np.int64) if table.item_key is None else table.item_key[rows]
    item_indices = np.unique(item_keys, return_inverse=True)[1]
    item_rates = _divide(np.bincount(item_indices, sales), np.bincount(item_indices, weights))
    exposure = np.multiply(weights, item_rates[item_indices])
    sums = [np.bincount(hours[rows].astype(np.int64), each, day_count * HOURS_PER_DAY) for each in (sales, exposure)]
    return np.reshape(sums, (2, day_count, HOURS_PER_DAY))


def _estimate_hour_factors(sales: FloatArray, exposure: FloatArray) -> FloatArray:
    """Compare each hour with the rest of its own day. The arguments have the shape (tables, days, hours)."""
    factors = np.ones(HOURS_PER_DAY)
    for _ in range(_ITERATION_COUNT):
        day_rates = _divide(sales.sum(axis=2), exposure @ factors)
        sums = np.array([sales.sum(axis=(0, 1)), np.tensordot(day_rates, exposure)])
        observed, expected = sums + (np.roll(sums, 1, axis=1) + np.roll(sums, -1, axis=1)) / 2 + _PRIOR_SALES
        factors = observed / expected
    return factors


def _estimate_weekday_factors(
    days: IntArray, sales: FloatArray, exposure: FloatArray
) -> tuple[FloatArray, FloatArray, float]:
    """Return the weekdays' factors, the posterior variances of their logarithms, and the variance of a day's shock.

    Each day is compared with the surrounding days of its table. `sales` and `exposure` have the shape (tables, days).
    """
    kernel = _create_kernel(_LEVEL_BANDWIDTH_DAYS)
    kernel[len(kernel) // 2] = 0

    def sum_surrounding_days(values: FloatArray) -> FloatArray:
        return np.array([np.convolve(row, kernel, "same") for row in values])

    surrounding_sales = sum_surrounding_days(sales)
    is_usable = (exposure > 0) & (surrounding_sales >= 1)
    weekdays, observed = np.broadcast_to(days % DAYS_PER_WEEK, sales.shape)[is_usable], sales[is_usable]
    factors, variances, shock_variance = np.ones(DAYS_PER_WEEK), np.diag(_WEEKDAY_COVARIANCE), PRIOR_SHOCK_VARIANCE
    for _ in range(_ITERATION_COUNT if is_usable.any() else 0):
        levels = _divide(surrounding_sales, sum_surrounding_days(exposure * factors[days % DAYS_PER_WEEK]))
        baseline = (exposure * levels)[is_usable]
        noise_variances = 1 / (baseline * factors[weekdays]) + 1 / surrounding_sales[is_usable]
        precisions = 1 / (shock_variance + noise_variances)
        weekday_precisions = np.bincount(weekdays, precisions, DAYS_PER_WEEK)
        mean_ratios = _divide(
            np.bincount(weekdays, precisions * observed / baseline, DAYS_PER_WEEK), weekday_precisions
        )
        covariance = np.linalg.inv(np.linalg.inv(_WEEKDAY_COVARIANCE) + np.diag(weekday_precisions))
        factors = np.exp(covariance @ (weekday_precisions * np.log(np.maximum(mean_ratios, 0.01))))
        factors /= np.average(factors[weekdays], weights=baseline)
        variances = np.diag(covariance)
        # The method of moments, in which a day counts less if it has few sales or has determined its weekday's factor.
        squared_residuals = np.minimum((observed / (baseline * factors[weekdays]) - 1) ** 2, 1 + 9 * noise_variances)
        degrees_of_freedom = 1 - variances[weekdays] * precisions
        weights = (PRIOR_SHOCK_VARIANCE / (PRIOR_SHOCK_VARIANCE + noise_variances)) ** 2
        excess = weights @ (squared_residuals - degrees_of_freedom * noise_variances)
        estimate = (excess + _PRIOR_DAY_COUNT * PRIOR_SHOCK_VARIANCE) / (
            weights @ degrees_of_freedom + _PRIOR_DAY_COUNT
        )
        shock_variance = max(float(estimate), _MIN_SHOCK_VARIANCE)
    return factors, variances, shock_variance


def _estimate_date_percentages(
    days: IntArray, sales: FloatArray, exposure: FloatArray, shock_variance: float
) -> list[int]:
    """Return the relative sale rate on each date of the year. `sales` and `exposure` have the shape (tables, days)."""
    if not sales.any():
        return []
    dates, date_count = (days % DAYS_PER_YEAR).astype(np.int64), math.ceil(DAYS_PER_YEAR)
    observed = np.bincount(dates, sales.sum(axis=0), date_count)
    expected = np.bincount(dates, _divide(sales.sum(axis=1), exposure.sum(axis=1)) @ exposure, date_count)
    kernel = _create_kernel(_DATE_BANDWIDTH_DAYS)
    smooth_observed, smooth_expected = (
        np.convolve(np.pad(each, len(kernel) // 2, "wrap"), kernel, "valid") + _PRIOR_SALES
        for each in (observed, expected)
    )
    factors = smooth_observed / smooth_expected
    means = factors * expected
    # The square root of a Poisson count has a variance of 1/4, and a multiplicative shock adds to that.
    is_holiday = np.sqrt(means) - np.sqrt(observed) > _HOLIDAY_Z_SCORE * np.sqrt(1 + shock_variance * means) / 2
    holiday_factors = np.where(is_holiday, (observed + 1) / (expected + 1), np.inf)
    for shift in range(-_HOLIDAY_SHIFT_DAYS, _HOLIDAY_SHIFT_DAYS + 1):
        factors = np.minimum(factors, np.roll(holiday_factors, shift))
    return [math.ceil(100 * factor) for factor in factors]


def _create_kernel(bandwidth_days: int) -> FloatArray:
    """Return Gaussian weights with a peak of 1, over three standard deviations on each side."""
    return np.exp(-0.5 * np.linspace(-3, 3, 6 * bandwidth_days + 1) ** 2)


def _divide(numerators: FloatArray | IntArray, denominators: FloatArray | IntArray) -> FloatArray:
    """Return the quotients, with 0 where the denominator is 0."""
    return np.asarray(np.divide(numerators, denominators, out=np.zeros(numerators.shape), where=denominators > 0))
