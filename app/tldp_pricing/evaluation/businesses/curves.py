"""Demand curves. `price` is a multiple of the list price, and `level` scales the whole curve."""

import numpy as np
from scipy.special import ndtr

from tldp_core.arrays import FloatArray


def compute_linear_demand(price: FloatArray, level: FloatArray, choke_price: FloatArray) -> FloatArray:
    """Valuations are uniform between 0 and `choke_price`."""
    return level * np.maximum(1 - price / choke_price, 0)


def compute_weibull_demand(price: FloatArray, level: FloatArray, scale: FloatArray, shape: FloatArray) -> FloatArray:
    """Valuations have a Weibull distribution."""
    return np.asarray(level * np.exp(-((price / scale) ** shape)))


def compute_mixture_demand(
    price: FloatArray, level: FloatArray, low_median: FloatArray, high_median: FloatArray, high_fraction: FloatArray
) -> FloatArray:
    """Valuations are a mixture of two lognormal distributions, so profit can have two local maxima."""
    low_survival, high_survival = ndtr(np.log(low_median / price) / 0.3), ndtr(np.log(high_median / price) / 0.35)
    return np.asarray(level * ((1 - high_fraction) * low_survival + high_fraction * high_survival))


def compute_kinked_demand(
    price: FloatArray, level: FloatArray, kink_price: FloatArray, lower_slope: FloatArray, upper_slope: FloatArray
) -> FloatArray:
    """Log demand falls by `lower_slope` per unit of price below `kink_price`, and by `upper_slope` above it."""
    excess = price - kink_price
    return level * np.exp(-np.where(excess < 0, lower_slope, upper_slope) * excess)


def compute_reference_demand(
    price: FloatArray, level: FloatArray, slope: FloatArray, loss_aversion: FloatArray
) -> FloatArray:
    """Demand is linear, and `loss_aversion` times as steep above the list price, which is the reference price."""
    return level * np.maximum(1 - slope * np.where(price > 1, loss_aversion, 1) * (price - 1), 0)


def compute_triangular_demand(price: FloatArray, level: FloatArray, low: FloatArray, high: FloatArray) -> FloatArray:
    """Valuations have a symmetric triangular distribution between `low` and `high`."""
    position = np.clip((price - low) / (high - low), 0, 1)
    return level * np.where(position < 0.5, 1 - 2 * position**2, 2 * (1 - position) ** 2)
