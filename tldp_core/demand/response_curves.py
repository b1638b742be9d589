"""Mean functions: from a customer's linear predictors and a price to the expected outcome.

Prices here are relative, that is, divided by the market's highest price, so nothing depends on the currency.
Cached kernels cannot take objects, so this is the one module that dispatches on a `ResponseCurve` value.
"""

import math
from enum import IntEnum

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.shape_functions import (
    SHAPE_ROW,
    WARP_ROW,
    interpolate_table,
    tabulate_increasing_functions,
    tabulate_unconstrained_spline,
)
from tldp_core.jit import compile_kernel
from tldp_core.observations import OutcomeType


class ResponseCurve(IntEnum):
    """The mean functions. A mixture adds a second component of customers with lower valuations."""

    LOGISTIC = 0
    LOGISTIC_MIXTURE = 1
    EXPONENTIAL = 2
    COUNT_MIXTURE = 3
    CUBIC = 4
    PEAK = 5

    @property
    def outcome_type(self) -> OutcomeType:
        return next(outcome_type for outcome_type, curves in RESPONSE_CURVES.items() if self in curves)

    @property
    def is_mixture(self) -> bool:
        return self in (ResponseCurve.LOGISTIC_MIXTURE, ResponseCurve.COUNT_MIXTURE)

    @property
    def is_revenue(self) -> bool:
        return self >= ResponseCurve.CUBIC


RESPONSE_CURVES: dict[OutcomeType, tuple[ResponseCurve, ...]] = {
    "purchase": (ResponseCurve.LOGISTIC, ResponseCurve.LOGISTIC_MIXTURE),
    "units": (ResponseCurve.EXPONENTIAL, ResponseCurve.COUNT_MIXTURE),
    "revenue": (ResponseCurve.CUBIC, ResponseCurve.PEAK),
}
"""The candidate curves of each outcome type, simplest first."""

LEVEL, VALUATION, SENSITIVITY, SHIFT, MIXTURE_WEIGHT, MIXTURE_GAP, MIXTURE_SENSITIVITY = range(7)
"""The indices of the linear predictors, each a weighted sum of terms in the covariates."""
PREDICTOR_COUNT = 7

# A gradient holds the mean's derivative by each linear predictor, followed by these entries.
SHAPE, WARP = 7, 8
"""The derivatives by the values of the shape and warp functions. Their terms use these as predictor indices."""
SHAPE_INPUT, WARP_INPUT = 9, 10
"""The arguments at which those two functions were evaluated."""
OFFSET = 11
"""The derivative by the residual correction."""
GRADIENT_SIZE = 12

MIN_RELATIVE_RANGE = 1e-6
"""The lower bound on the width of a price range, which is zero in a market with one price."""
_MIN_RELATIVE_PRICE = 1e-30
_MIN_LOG_PRICE_SCALE = 0.7
_WIDE_RANGE_MIN_PRICE = 0.01
"""Below this relative minimum, the price axis is centred in proportion to the geometric mean of the range."""
_GEOMETRIC_CENTER_FACTOR = 5.05
"""Makes the axis center continuous at `_WIDE_RANGE_MIN_PRICE`."""
_MAX_LINEAR_PRICE, _MAX_LOG_PRICE = 3.0, 30.0
_MAX_LOGIT, _MAX_LOG_FACTOR, _MAX_LOG_DEMAND = 40.0, 12.0, 8.0
"""Bounds on exponents, which prevent overflow."""
_SPLINE_HALF_WIDTH = 1.25


def tabulate_shape_functions(curve: ResponseCurve, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the shape table of `curve` for `coefficients`, and its derivatives by each shared coefficient."""
    if curve == ResponseCurve.CUBIC:
        return tabulate_unconstrained_spline(coefficients)
    return tabulate_increasing_functions(coefficients)


@compile_kernel
def compute_log_price_scale(min_price: float) -> float:
    """Return the change in log price per unit of the price axis, for a range from the relative `min_price` to 1."""
    return max(1 - min_price, -math.log(max(min_price, _MIN_RELATIVE_PRICE)) / 4, _MIN_LOG_PRICE_SCALE)


@compile_kernel
def transform_price(curve: int, price: float, min_price: float) -> float:
    """Return the relative `price` on the model's axis: linear from -1 to 1 for revenue, and otherwise logarithmic."""
    if curve >= ResponseCurve.CUBIC:
        width = max(1 - min_price, MIN_RELATIVE_RANGE)
        return min(max(2 * (price - min_price) / width - 1, -_MAX_LINEAR_PRICE), _MAX_LINEAR_PRICE)
    is_wide_range = min_price <= _WIDE_RANGE_MIN_PRICE
    center = _GEOMETRIC_CENTER_FACTOR * math.sqrt(min_price) if is_wide_range else 0.5 + 0.5 * min_price
    log_price = math.log(max(price, _MIN_RELATIVE_PRICE) / center) / compute_log_price_scale(min_price)
    return min(max(log_price, -_MAX_LOG_PRICE), _MAX_LOG_PRICE)


@compile_kernel
def transform_prices(curve: int, prices: FloatArray, min_price: float) -> FloatArray:
    """Apply `transform_price` to each of `prices`."""
    axis_prices = np.empty(len(prices))
    for i in range(len(prices)):
        axis_prices[i] = transform_price(curve, prices[i], min_price)
    return axis_prices


@compile_kernel
def _compute_logistic(logit: float) -> float:
    return 1 / (1 + math.exp(-min(max(logit, -_MAX_LOGIT), _MAX_LOGIT)))


@compile_kernel
def _compute_bounded_exp(exponent: float) -> float:
    return math.exp(min(max(exponent, -_MAX_LOG_FACTOR), _MAX_LOG_FACTOR))


@compile_kernel
def _compute_demand_mean(
    curve: int, predictors: FloatArray, log_price_ratio: float, shape: float, offset: float, gradient: FloatArray
) -> float:
    sensitivity = _compute_bounded_exp(predictors[SENSITIVITY])
    # A quantity, unlike a probability, need not saturate at low prices.
    is_exponential = curve == ResponseCurve.EXPONENTIAL
    if is_exponential:
        first_component = math.exp(min(max(-sensitivity * shape, -_MAX_LOGIT), _MAX_LOG_DEMAND))
    else:
        first_component = _compute_logistic(-sensitivity * shape)
    mixture_weight = second_component = second_sensitivity = 0.0
    if curve == ResponseCurve.LOGISTIC_MIXTURE or curve == ResponseCurve.COUNT_MIXTURE:
        mixture_weight = _compute_logistic(predictors[MIXTURE_WEIGHT])
        second_sensitivity = sensitivity * _compute_bounded_exp(predictors[MIXTURE_SENSITIVITY])
        second_component = _compute_logistic(-second_sensitivity * (log_price_ratio + predictors[MIXTURE_GAP]))
    is_probability = curve < ResponseCurve.EXPONENTIAL
    level = _compute_logistic(predictors[LEVEL]) if is_probability else _compute_bounded_exp(predictors[LEVEL])
    uncorrected_mean = level * (first_component + mixture_weight * (second_component - first_component))
    factor = _compute_bounded_exp(offset) if offset else 1.0
    normalizer = 1 + uncorrected_mean * (factor - 1) if is_probability else 1.0
    mean, outer_derivative = uncorrected_mean * factor / normalizer, level * factor / normalizer**2
    saturation = 1.0 if is_exponential else 1 - first_component
    gradient[LEVEL] = mean / normalizer * (1 - level) if is_probability else mean
    gradient[SHAPE] = -outer_derivative * (1 - mixture_weight) * first_component * saturation * sensitivity
    gradient[MIXTURE_WEIGHT] = (
        outer_derivative * (second_component - first_component) * mixture_weight * (1 - mixture_weight)
    )
    gradient[MIXTURE_GAP] = (
        -outer_derivative * mixture_weight * second_component * (1 - second_component) * second_sensitivity
    )
    gradient[MIXTURE_SENSITIVITY] = gradient[MIXTURE_GAP] * (log_price_ratio + predictors[MIXTURE_GAP])
    gradient[SENSITIVITY] = gradient[SHAPE] * shape + gradient[MIXTURE_SENSITIVITY]
    gradient[OFFSET] = mean * (1 - mean) if is_probability else mean
    return mean


@compile_kernel
def _compute_cubic_mean(
    shape_table: FloatArray, predictors: FloatArray, axis_price: float, offset: float, gradient: FloatArray
) -> float:
    # The first four predictors are the coefficients of the Legendre polynomials of degree 0 to 3.
    gradient[LEVEL], gradient[VALUATION], gradient[SENSITIVITY] = 1.0, axis_price, 1.5 * axis_price**2 - 0.5
    gradient[SHIFT], gradient[SHAPE] = axis_price * (2.5 * axis_price**2 - 1.5), 1.0
    gradient[SHAPE_INPUT], gradient[OFFSET] = _SPLINE_HALF_WIDTH * axis_price, 1.0
    mean: float = offset + interpolate_table(shape_table, SHAPE_ROW, gradient[SHAPE_INPUT])[0]
    for predictor in range(PREDICTOR_COUNT):
        mean += predictors[predictor] * gradient[predictor]
    return mean


@compile_kernel
def compute_mean(
    curve: int, shape_table: FloatArray, predictors: FloatArray, axis_price: float, offset: float, gradient: FloatArray
) -> float:
    """Return the standardised mean outcome, and write its `GRADIENT_SIZE` derivatives into `gradient`.

    `axis_price` comes from `transform_price`. `offset` is the residual correction, which is added to the log odds,
    the log quantity or the revenue.
    """
    gradient[:] = 0.0
    if curve == ResponseCurve.CUBIC:
        return _compute_cubic_mean(shape_table, predictors, axis_price, offset, gradient)
    valuation, warp_slope = interpolate_table(shape_table, WARP_ROW, predictors[VALUATION])
    log_price_ratio = axis_price - valuation - predictors[SHIFT]
    shape, shape_slope = interpolate_table(shape_table, SHAPE_ROW, log_price_ratio)
    if curve == ResponseCurve.PEAK:
        height = _compute_bounded_exp(predictors[SENSITIVITY]) * math.exp(-min(2 * shape**2, _MAX_LOGIT))
        mean: float = predictors[LEVEL] + height + offset
        gradient[LEVEL], gradient[SENSITIVITY] = 1.0, height
        gradient[SHAPE], gradient[OFFSET] = -4 * shape * height, 1.0
    else:
        mean = _compute_demand_mean(curve, predictors, log_price_ratio, shape, offset, gradient)
    gradient[SHIFT] = gradient[WARP] = -gradient[SHAPE] * shape_slope - gradient[MIXTURE_GAP]
    gradient[VALUATION] = gradient[SHIFT] * warp_slope
    gradient[SHAPE_INPUT], gradient[WARP_INPUT] = log_price_ratio, predictors[VALUATION]
    return mean


@compile_kernel
def compute_means(
    curve: int, shape_table: FloatArray, predictors: FloatArray, axis_prices: FloatArray, offsets: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Apply `compute_mean` to each row, and return the means and the gradients, of shape (rows, `GRADIENT_SIZE`)."""
    means, gradients = np.empty(len(axis_prices)), np.empty((len(axis_prices), GRADIENT_SIZE))
    for i in range(len(axis_prices)):
        means[i] = compute_mean(curve, shape_table, predictors[i], axis_prices[i], offsets[i], gradients[i])
    return means, gradients
