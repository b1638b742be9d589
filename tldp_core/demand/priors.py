"""The default normal priors of a model's coefficients."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.features import FAMILY_COLUMN, INTERCEPT, PREDICTOR_COLUMN, SLOPE
from tldp_core.demand.response_curves import (
    LEVEL,
    MIXTURE_GAP,
    SENSITIVITY,
    SHIFT,
    VALUATION,
    ResponseCurve,
    compute_log_price_scale,
)
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT

RELATED_DISTANCE, UNCHANGED_DISTANCE = 1.0, 0.15
"""Multipliers of the expected difference from a source: for a related market, and for one assumed equal to it."""

# Standard deviations. The rows are the linear predictors, the shape and the warp. The columns are the families:
#   intercept, trend, slope, spline, interaction, indicator, context, selected, selected copy
_DEFAULT_STDS = np.array([
    [0.7,  0,    0.2,  0.1,  0.05, 0.2,  0.05, 0.5,  0.15],
    [0.02, 0,    0.15, 0.03, 0.02, 0.1,  0.08, 0.2,  0.05],
    [0.7,  0,    0.07, 0.05, 0.03, 0.07, 0,    0.4,  0.15],
    [0.3,  0,    0,    0,    0,    0,    0,    0.3,  0.1],
    [1.0,  0,    0.15, 0,    0,    0,    0,    0,    0],
    [0.4,  0,    0.03, 0,    0,    0,    0,    0,    0],
    [0.5,  0,    0,    0,    0,    0,    0,    0,    0],
    [0,    0.4,  0,    0.15, 0,    0,    0,    0,    0],
    [0,    0.3,  0,    0.03, 0,    0,    0,    0,    0],
])  # fmt: skip
_CUBIC_STDS = np.array([
    [1.0,  0,    0.3,  0.1,  0.1,  0.3,  0.08, 0.7,  0.2],
    [1.0,  0,    0.3,  0.05, 0.05, 0.2,  0.05, 0.7,  0.2],
    [1.0,  0,    0.1,  0.05, 0.05, 0.1,  0,    0.7,  0.2],
    [0.3,  0,    0,    0,    0,    0,    0,    0,    0],
    *[[0] * 9] * 3,
    [0,    0.01, 0,    0.15, 0,    0,    0,    0,    0],
    [0,    0.01, 0,    0.01, 0,    0,    0,    0,    0],
])  # fmt: skip
_TRANSFER_STD_FRACTIONS = np.array([0.15, 0.06, 0.06, 0.06, 0.06, 0.2, 0.2, 0.06, 0.06])
"""For each family, the expected difference between related markets as a fraction of the default deviation."""
_RELATED_INTERCEPT_FACTORS = {LEVEL: 0.6, SENSITIVITY: 1.3, SHIFT: 2.5}
"""Multiply that difference for these intercepts, because valuations differ most between markets."""

_SHAPE_CURVATURE_TERM, _SHAPE_SCALE_TERM = 0, 1
_REDUNDANT_TERM_STD = 0.01
_MAX_UNSHRUNK_SLOPES = 5
"""With more numeric covariates, their slopes share the prior variance of this many."""

_INTERCEPT_MEANS = {
    ResponseCurve.LOGISTIC: {SENSITIVITY: 1.1},
    ResponseCurve.LOGISTIC_MIXTURE: {SENSITIVITY: 2.0, SHIFT: 0.2, MIXTURE_GAP: 0.7},
    ResponseCurve.EXPONENTIAL: {SENSITIVITY: 0.6},
    ResponseCurve.COUNT_MIXTURE: {LEVEL: 0.7, SENSITIVITY: 2.0, SHIFT: 0.2, MIXTURE_GAP: 0.7},
    ResponseCurve.CUBIC: {},
    ResponseCurve.PEAK: {LEVEL: -1.5, SENSITIVITY: 0.8},
}
_UNANCHORED_STD_FACTOR = 2.0
_CEILING_FACTOR, _MAX_CEILING = 2.2, 0.77
"""The expected sale rate at a price of zero, as a multiple of the observed sale rate, and its limit."""
_VALUATION_MARGIN = 0.1
"""The expected distance, on the price axis, from the typical price of a sale up to the valuation."""
_CURVATURE_MEAN = 0.4
"""Between 0, where the link is linear in log price, and 1, where it is about linear in price."""
_PEAK_SCALE_MEAN = -0.2


class PriorAnchor(NamedTuple):
    """The observed sale rate, and the median price of the sales on the price axis.

    Prices are usually set near the valuations. Without that prior, a fit to a narrow range of prices cannot tell many
    buyers with low valuations from few buyers with high ones. The default values are those of a model with no anchor.
    """

    sale_rate: float = 0.5 / _CEILING_FACTOR
    axis_price: float = -_VALUATION_MARGIN


def compute_default_variances(
    curve: ResponseCurve,
    terms: FloatArray,
    inherited_count: int = 0,
    source_distance: float = RELATED_DISTANCE,
    *,
    is_anchored: bool = True,
) -> FloatArray:
    """Return the prior variance of each of `terms`, of which the first `inherited_count` come from a source."""
    predictors, families = terms[:, PREDICTOR_COLUMN].astype(np.int64), terms[:, FAMILY_COLUMN].astype(np.int64)
    stds = (_CUBIC_STDS if curve == ResponseCurve.CUBIC else _DEFAULT_STDS)[predictors, families]
    if curve != ResponseCurve.PEAK:
        stds[_SHAPE_SCALE_TERM] = _REDUNDANT_TERM_STD  # the sensitivity already scales the shape function
    stds[:inherited_count] *= source_distance * _TRANSFER_STD_FRACTIONS[families[:inherited_count]]
    if not curve.is_revenue:
        for predictor, factor in _RELATED_INTERCEPT_FACTORS.items():
            stds[:inherited_count][((families == INTERCEPT) & (predictors == predictor))[:inherited_count]] *= factor
    if curve != ResponseCurve.CUBIC:
        # A peak curve and an inherited intercept have no anchor.
        can_be_anchored = (families == INTERCEPT) & ((predictors == LEVEL) | (predictors == SHIFT))
        is_unanchored = (curve.is_revenue or not is_anchored) | (np.arange(len(terms)) < inherited_count)
        stds[can_be_anchored & is_unanchored] *= _UNANCHORED_STD_FACTOR
    is_slope = families == SLOPE
    numeric_count = max(int(np.sum(is_slope & (predictors == VALUATION))), 1)
    is_shrunk = is_slope & ((predictors != VALUATION) | (np.arange(len(terms)) < inherited_count))
    stds[is_shrunk] *= min(_MAX_UNSHRUNK_SLOPES / numeric_count, 1.0) ** 0.5
    return np.asarray(stds**2)


def compute_default_means(curve: ResponseCurve, term_count: int, min_price: float, anchor: PriorAnchor) -> FloatArray:
    """Return the prior means of a model with no source. `min_price` is relative to the market's highest price."""
    means = np.zeros(term_count)
    for predictor, mean in _INTERCEPT_MEANS[curve].items():
        means[SHARED_TERM_COUNT + predictor] = mean
    means[SHARED_TERM_COUNT + SHIFT] += 0 if curve.is_revenue else anchor.axis_price + _VALUATION_MARGIN
    if curve.outcome_type == "purchase":
        ceiling = min(_CEILING_FACTOR * anchor.sale_rate, _MAX_CEILING)
        means[SHARED_TERM_COUNT + LEVEL] = np.log(ceiling / (1 - ceiling))
    if curve == ResponseCurve.PEAK:
        means[_SHAPE_SCALE_TERM] = _PEAK_SCALE_MEAN
    elif not curve.is_revenue:
        curvature = _CURVATURE_MEAN * min(compute_log_price_scale(min_price), 1.0)
        means[_SHAPE_CURVATURE_TERM] = curvature / 2 if curve == ResponseCurve.EXPONENTIAL else curvature
    return means
