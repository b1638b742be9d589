"""Intervals at any level, for the expected outcome and for a single outcome."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from tldp_core.arrays import FloatArray
from tldp_core.demand.types import Z_SCORE_90
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.demand_model.fitted_state import FittedState
from tldp_pricing.demand_model.prediction import PricedOffers

IntervalKind = Literal["expected", "outcome"]

_MIN_MEAN = 1e-12
_MIN_VARIANCE_RATIO = 1 + 1e-6
"""A negative binomial distribution needs a variance above its mean. At this ratio it is almost Poisson."""


class Interval(NamedTuple):
    """The lower and the upper bound for each row."""

    low: FloatArray
    high: FloatArray


def compute_interval(state: FittedState, rows: PricedOffers, level: float, kind: IntervalKind) -> Interval:
    """Return the central interval with probability `level`, for each of `rows`."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise InvalidInputError(f"level must be a number between 0 and 1, such as 0.9, got {level!r}")
    if kind not in ("expected", "outcome"):
        raise InvalidInputError(f"kind must be 'expected' or 'outcome', got {kind!r}")
    outcome_type, probabilities = state.metadata.outcome_type, np.array([[1 - level], [1 + level]]) / 2
    mean, low, high = rows.predict_bounds()
    # The estimator clips its interval to the outcome's range, so the wider side has the unclipped margin.
    variance = (np.maximum(high - mean, mean - low) / Z_SCORE_90) ** 2
    if kind == "outcome":
        if outcome_type == "purchase":
            return Interval(*(probabilities > 1 - mean).astype(np.float64))
        variance += _compute_noise_variance(state, rows, mean)
        if outcome_type == "units":
            is_integer = state.metadata.has_integer_outcomes
            return Interval(*_compute_quantity_quantiles(probabilities, mean, variance, is_integer=is_integer))
    bounds = mean + stats.norm.ppf(probabilities) * np.sqrt(variance)
    return Interval(
        *bounds.clip(-np.inf if outcome_type == "revenue" else 0, 1 if outcome_type == "purchase" else None)
    )


def _compute_noise_variance(state: FittedState, rows: PricedOffers, mean: FloatArray) -> FloatArray:
    model = state.estimator.best_model
    unit = state.estimator.spec.get_outcome_units(rows.offers)
    variance = model.likelihood.compute_variance(model.dispersion, model.standardize_outcome(mean / unit))
    return variance * (unit * model.outcome_scale) ** 2


def _compute_quantity_quantiles(
    probabilities: FloatArray, mean: FloatArray, variance: FloatArray, *, is_integer: bool
) -> FloatArray:
    """Return the quantiles of the negative binomial or the gamma distribution with this `mean` and `variance`."""
    mean = np.maximum(mean, _MIN_MEAN)
    ratio = np.maximum(variance / mean, _MIN_VARIANCE_RATIO if is_integer else _MIN_MEAN)
    if is_integer:
        return np.asarray(stats.nbinom.ppf(probabilities, mean / (ratio - 1), 1 / ratio))
    return np.asarray(stats.gamma.ppf(probabilities, mean / ratio, scale=ratio))
