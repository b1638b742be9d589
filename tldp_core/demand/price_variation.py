"""How much a model's rows say about the price elasticity, without relying on the form of the model."""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.context import DAY_RANGE, TIME, WEEKDAY, WEEKEND
from tldp_core.demand.features import FIRST_FACTOR_COLUMN
from tldp_core.demand.response_curves import OFFSET
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT
from tldp_core.demand.solver import Solver
from tldp_core.demand.training_data import TrainingData

_SAMPLE_SIZE = 5_000
_MIN_PRICE = 1e-3
_RIDGE = 1e-3
_BETWEEN_DAY_WEIGHT = 0.05
_MIN_WEEKDAY_PRICE_STD = 0.025
_MIDNIGHT_TOLERANCE = 1e-6


def compute_price_information(solver: Solver) -> float:
    """Return the Fisher information on a constant elasticity, from the price variation that no term explains."""
    return _compute_information(solver, None)


def compute_historical_information(solver: Solver) -> float:
    """Return the result of `compute_price_information` for prices that people set.

    People raise prices on days when they expect demand, so variation between days is weak evidence.
    """
    times = solver.data.covariates[:, len(solver.data.level_counts) + TIME]
    if np.isnan(times).any():
        return solver.model.price_information
    within_days = _compute_information(solver, np.floor(times * DAY_RANGE + _MIDNIGHT_TOLERANCE))
    return within_days + _BETWEEN_DAY_WEIGHT * max(solver.model.price_information - within_days, 0.0)


def follows_weekdays(data: TrainingData) -> bool:
    """Return True if the weekday explains a part of the log prices in `data` that the weekend does not."""
    if not data.is_estimable[WEEKDAY]:
        return False
    weekdays = data.covariates[:, len(data.level_counts) + WEEKDAY]
    is_dated = ~np.isnan(weekdays)
    log_prices = np.log(np.maximum(data.price[is_dated], _MIN_PRICE))
    weekday_means, weekend_means = (
        _compute_group_means(
            data.covariates[is_dated, len(data.level_counts) + column], log_prices, np.ones(len(log_prices))
        )
        for column in (WEEKDAY, WEEKEND)
    )
    return bool(np.std(weekday_means - weekend_means) > _MIN_WEEKDAY_PRICE_STD)


def _compute_group_means(groups: FloatArray, values: FloatArray, weight: FloatArray) -> FloatArray:
    codes = np.unique(groups, return_inverse=True)[1]
    return np.asarray((np.bincount(codes, weight * values) / (np.bincount(codes, weight) + 1e-300))[codes])


def _compute_information(solver: Solver, groups: FloatArray | None) -> float:
    """With `groups`, only the variation within each group of rows counts."""
    weight = solver.scaled_derivatives[OFFSET] ** 2
    log_prices, rows = (
        np.log(np.maximum(solver.data.price, _MIN_PRICE)),
        slice(None, None, 1 + len(weight) // _SAMPLE_SIZE),
    )
    if groups is not None:
        log_prices -= _compute_group_means(groups, log_prices, weight)
    root_weight = np.sqrt(weight[rows])
    _, distinct_terms = np.unique(solver.terms[SHARED_TERM_COUNT:, FIRST_FACTOR_COLUMN:], axis=0, return_index=True)
    design, target = (
        solver.design[SHARED_TERM_COUNT + distinct_terms, rows] * root_weight,
        log_prices[rows] * root_weight,
    )
    residuals = target - np.linalg.solve(design @ design.T + _RIDGE * np.eye(len(design)), design @ target) @ design
    return float(residuals @ residuals) * len(weight) / len(residuals)
