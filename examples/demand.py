"""A market file for `tldp simulate examples/demand.py`: hotel rooms, with history from a city with higher valuations.

`tldp simulate` looks up the constants and functions below by name. Only `demand` and `PRICES` are required.
`x` is a matrix with one row per customer and one column per covariate, with values in [0, 1].
"""

import numpy as np

PRICES = (60, 260, 1)  # minimum, maximum, step
COST = 35
COVARIATES = 2  # lateness of the booking, and the city's occupancy rate
OUTCOME = "purchase"  # or "units" or "revenue"


def demand(x, price):
    """Return each customer's purchase probability (for other `OUTCOME` values, mean units or mean revenue)."""
    valuation = 90 + 60 * x[:, 0] + 90 * x[:, 1] ** 2
    return 0.6 / (1 + np.exp((price - valuation) / 15))


def customers(rng, count):
    """Sample `count` covariate rows. Default: uniform. `past_customers` is the equivalent for the history."""
    return rng.beta(2, 3, (count, COVARIATES))


def past_demand(x, price):
    """Return the mean outcome in the historical market. Default: `demand`."""
    return demand(x, price / 1.2)


def past_prices(rng, x):
    """Sample one historical price per row of `x`. Default: uniform over `PRICES`."""
    return np.clip(rng.normal(120 + 60 * x[:, 1], 25), 60, 260)


# An optional `outcomes(rng, mean)` samples outcomes from their means. The default is a Bernoulli sample for
# "purchase", a Poisson sample for "units", and `mean` itself for "revenue".
