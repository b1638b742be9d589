"""The distribution of a visit's outcome: Bernoulli for a purchase, and negative binomial for units."""

import numpy as np
from scipy.stats import nbinom

from tldp_core.arrays import FloatArray
from tldp_pricing.evaluation.businesses.definition import Business

_UNITS_SHAPE = 12
_MIN_MEAN = 1e-9
_TAIL_PROBABILITY = 1e-6


def compute_outcomes(business: Business, mean: FloatArray, quantile: FloatArray) -> FloatArray:
    """Return the outcomes at the uniform draws `quantile`, which all policies share to reduce noise."""
    if business.outcome == "purchase":
        return (quantile > 1 - mean).astype(np.float64)
    return np.asarray(np.maximum(nbinom.ppf(quantile, _UNITS_SHAPE, _compute_success_probability(mean)), 0))


def compute_outcome_probabilities(business: Business, mean: FloatArray) -> FloatArray:
    """Return the probability of 0, 1, 2, ... units for each entry of `mean`, with the shape (means, outcomes)."""
    if business.outcome == "purchase":
        return np.column_stack([1 - mean, mean])
    probability = _compute_success_probability(mean)
    units = np.arange(1, nbinom.isf(_TAIL_PROBABILITY, _UNITS_SHAPE, probability.min()) + 1)
    ratios = (1 - probability[:, None]) * (units + _UNITS_SHAPE - 1) / units
    return np.asarray(np.cumprod(np.column_stack([probability**_UNITS_SHAPE, ratios]), axis=1), np.float64)


def _compute_success_probability(mean: FloatArray) -> FloatArray:
    return np.asarray(_UNITS_SHAPE / (_UNITS_SHAPE + np.maximum(mean, _MIN_MEAN)))
