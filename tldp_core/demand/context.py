"""The context covariates, which the model derives from an offer's time and list price.

They follow the declared covariates in every covariate matrix, with values in [0, 1]. A model uses only those that its
training rows can estimate, so it never extrapolates a season or a trend.
"""

import math
from dataclasses import dataclass

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray
from tldp_core.jit import compile_kernel
from tldp_core.offers import Offers

HOUR, WEEKDAY, WEEKEND, SEASON, TIME, LIST_PRICE = 0, 2, 3, 4, 8, 9
"""The first column of each context covariate. The hour has a sine and a cosine, and the season has two of each."""
CONTEXT_COUNT = 10
CONTEXT_LEVEL_COUNTS = tuple(7 * (column == WEEKDAY) for column in range(CONTEXT_COUNT))
IS_SPLITTABLE = np.array([column < SEASON for column in range(CONTEXT_COUNT)])
"""Trees split on neither the date nor the list price, because they would memorise single weeks and items."""

_SECONDS_PER_DAY, _DAYS_PER_YEAR = 86_400, 365.2425
_EPOCH_WEEKDAY, _SATURDAY = 3, 5
DAY_RANGE = 2**23
"""The `TIME` column maps this many days, centred on 1970, to [0, 1]."""
_LOG_PRICE_RANGE = 128.0
_NO_VALUES = np.empty(0)


@dataclass(frozen=True)
class ContextSettings:
    """What the training rows must cover for a model to estimate each effect.

    Attributes:
        min_hour_days: The span that the hour needs.
        min_weekday_days: The span that the weekday needs.
        min_trend_days: The span that the trend needs.
        min_season_months: The calendar months that the season needs.
        min_distinct_values: The distinct hours, days or list prices that the hour, the trend or the list price needs.
    """

    min_hour_days: int = 3
    min_weekday_days: int = 13
    min_trend_days: int = 120
    min_season_months: int = 11
    min_distinct_values: int = 4


SETTINGS = ContextSettings()


def append_context(offers: Offers) -> FloatArray:
    """Return the covariates of `offers` followed by the context columns, which are NaN where they are unknown."""
    local_time = _NO_VALUES if offers.local_time is None else offers.local_time
    return _append_context(
        offers.covariates, local_time, _NO_VALUES if offers.list_price is None else offers.list_price
    )


@compile_kernel
def _append_context(covariates: FloatArray, local_time: FloatArray, list_price: FloatArray) -> FloatArray:
    row_count, first = covariates.shape
    output = np.full((row_count, first + CONTEXT_COUNT), np.nan)
    for i in range(row_count):
        for j in range(first):
            output[i, j] = covariates[i, j]
        if len(list_price) and list_price[i] > 0:
            output[i, first + LIST_PRICE] = 0.5 + math.log(list_price[i]) / _LOG_PRICE_RANGE
        if not len(local_time) or not math.isfinite(local_time[i]):
            continue
        days = local_time[i] / _SECONDS_PER_DAY
        weekday = (np.floor(days) + _EPOCH_WEEKDAY) % 7
        output[i, first + WEEKDAY], output[i, first + WEEKEND] = weekday, weekday >= _SATURDAY
        output[i, first + TIME] = 0.5 + days / DAY_RANGE
        for column, cycles in (HOUR, days), (SEASON, days / _DAYS_PER_YEAR), (SEASON + 2, 2 * days / _DAYS_PER_YEAR):
            angle = 2 * math.pi * (cycles % 1)
            output[i, first + column] = (1 + math.sin(angle)) / 2
            output[i, first + column + 1] = (1 + math.cos(angle)) / 2
    return output


def find_estimable_columns(covariates: FloatArray) -> BoolArray:
    """Return, for each context column of `covariates`, whether the rows cover enough of it to estimate its effect."""
    context, is_estimable = covariates[:, -CONTEXT_COUNT:], np.zeros(CONTEXT_COUNT, np.bool_)

    def count_distinct(values: FloatArray) -> int:
        return len(np.unique(values[~np.isnan(values)]))

    is_estimable[LIST_PRICE] = count_distinct(context[:, LIST_PRICE]) >= SETTINGS.min_distinct_values
    days = (context[~np.isnan(context[:, TIME]), TIME] - 0.5) * DAY_RANGE
    if not len(days) or (span_days := np.ptp(days)) < SETTINGS.min_hour_days:
        return is_estimable
    is_estimable[HOUR:WEEKDAY] = count_distinct(np.rint(24 * days) % 24) >= SETTINGS.min_distinct_values
    distinct_days = np.unique(np.floor(days))
    # The dates of monthly or yearly totals fall on varying weekdays, which say nothing about demand.
    has_weeks = span_days >= SETTINGS.min_weekday_days and np.diff(distinct_days).min() < CONTEXT_LEVEL_COUNTS[WEEKDAY]
    for column in WEEKDAY, WEEKEND:
        is_estimable[column] = has_weeks and count_distinct(context[:, column]) > 1
    is_estimable[SEASON:TIME] = count_distinct(np.floor(12 * days / _DAYS_PER_YEAR) % 12) >= SETTINGS.min_season_months
    is_estimable[TIME] = span_days >= SETTINGS.min_trend_days and len(distinct_days) >= SETTINGS.min_distinct_values
    return is_estimable
