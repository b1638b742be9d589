"""Random components that several businesses share."""

from itertools import accumulate

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.businesses.definition import Visits

DAYS_PER_YEAR = 365.25


def sample_days(rng: np.random.Generator, start_day: int, end_day: int, daily_rate: float, step: float) -> FloatArray:
    """Return the sorted times of Poisson arrivals in [`start_day`, `end_day`), rounded down to multiples of `step`."""
    step_days = np.arange(start_day, end_day, step, dtype=np.float64)
    return np.repeat(step_days, rng.poisson(daily_rate * step, len(step_days)))


def sample_shocks(rng: np.random.Generator, period: FloatArray, deviation: float, correlation: float) -> FloatArray:
    """Return each row's value of an AR(1) process over the integer part of `period`."""
    period_index = np.floor(period - np.floor(period.min())).astype(np.int64)
    innovations = rng.normal(0, deviation * np.sqrt(1 - correlation**2), period_index.max() + 1)
    shocks = np.array(list(accumulate(innovations, lambda previous, innovation: correlation * previous + innovation)))
    return np.asarray(shocks[period_index])


def compute_annual_peak(day: FloatArray, peak_day: float | FloatArray, width_days: float) -> FloatArray:
    """Return a Gaussian function of the day of the year, which is 1 at `peak_day`."""
    distance = (day - peak_day + DAYS_PER_YEAR / 2) % DAYS_PER_YEAR - DAYS_PER_YEAR / 2
    return np.exp(-0.5 * (distance / width_days) ** 2)


def create_product_visits(day: FloatArray, covariates: FloatArray, list_price: float, cost: FloatArray) -> Visits:
    """Return the visits of a business with one product."""
    return Visits(day, np.zeros(len(day), np.int64), covariates, np.full(len(day), list_price), cost.round(2))


def create_item_visits(
    day: FloatArray, item_index: IntArray, covariates: FloatArray, list_prices: FloatArray, cost_ratios: FloatArray
) -> Visits:
    """Return the visits of a catalogue. `list_prices` and `cost_ratios` have one entry per item."""
    costs = (list_prices * cost_ratios).round(2)
    return Visits(day, item_index, covariates, list_prices.round(2)[item_index], costs[item_index])
