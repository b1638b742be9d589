"""Piecewise linear functions of one input, represented by their values at a few knots."""

import numpy as np

from tldp_core.arrays import FloatArray

_QUANTILES = (0.03, 0.15, 0.32, 0.5, 0.68, 0.85, 0.97)
_MIN_QUANTILE_ROWS = 50
"""Quantiles of fewer values are noisy, and would reveal the values of individual customers."""


def select_knots(column: FloatArray, min_value: float, max_value: float) -> FloatArray:
    """Return ascending knots from `min_value` to `max_value` that are dense where `column`, which may have NaN, is."""
    values = column[~np.isnan(column)]
    if len(values) < _MIN_QUANTILE_ROWS:
        return np.unique(np.linspace(min_value, max_value, len(_QUANTILES)))
    quantiles = np.quantile(values, _QUANTILES, method="nearest")
    return np.unique(np.clip([min_value, *quantiles, max_value], min_value, max_value))


def compute_knot_weights(knots: FloatArray, column: FloatArray) -> FloatArray:
    """Return each knot's interpolation weight, summed over the values of `column` that are not NaN."""
    values = column[~np.isnan(column)]
    return np.array([np.interp(values, knots, unit_vector).sum() for unit_vector in np.eye(len(knots))])
