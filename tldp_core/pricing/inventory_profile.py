"""How a market's traffic and covariates change as an item approaches its deadline. Times are in seconds."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray

MAX_HORIZON_SECONDS = 1e12
CUSTOMERS_PER_INTERVAL = 16
MAX_RATE_SHAPE = 10.0
"""A prior rate counts for at most this many quotes, so an item's own traffic soon outweighs it."""
_MIN_EXPOSURE_FRACTION, _MAX_MIN_EXPOSURE_SECONDS = 0.03, 86_400.0
"""An item's first quotes are spread over this part of its selling period, so that one burst is not extrapolated."""


class InventoryProfile(NamedTuple):
    """Piecewise linear functions of the time to the deadline, and a prior on an item's quote rate.

    Attributes:
        knots: Times to the deadline, ascending from 0 to `MAX_HORIZON_SECONDS`.
        traffic: The expected quotes between each knot and the deadline, for an item whose mean rate is 1.
        mean_rate: The mean of the gamma prior on an item's quotes per second; 0 if it is unknown.
        rate_shape: The shape of that prior.
        is_persistent: For each covariate, True if an item's consecutive quotes have about the same value.
        covariate_paths: The value of each persistent covariate at each knot, up to a constant per item.
        customers: Covariate rows that represent each interval between knots, by ascending demand.
        dispersion: The demand of one quote in a `units` market has the variance `mean + dispersion * mean**2`.
    """

    knots: FloatArray
    traffic: FloatArray
    mean_rate: float
    rate_shape: float
    is_persistent: BoolArray
    covariate_paths: FloatArray
    customers: FloatArray
    dispersion: float

    def get_traffic(self, time_to_deadline: float) -> float:
        """Return `traffic` at `time_to_deadline`."""
        return float(np.interp(time_to_deadline, self.knots, self.traffic))

    def forecast_quote_count(
        self, time_to_deadline: float, elapsed_seconds: float, quote_count: int, previous_rate: float | None = None
    ) -> tuple[float, float]:
        """Return the mean of an item's remaining quotes, and the squared coefficient of variation of its rate.

        The item had `quote_count` quotes in the last `elapsed_seconds`. Its `previous_rate`, from an earlier selling
        period, replaces the market's prior.
        """
        prior_rate, shape = (previous_rate, MAX_RATE_SHAPE) if previous_rate else (self.mean_rate, self.rate_shape)
        start = time_to_deadline + elapsed_seconds
        start_traffic, remaining_traffic = self.get_traffic(start), self.get_traffic(time_to_deadline)
        min_seconds = min(_MIN_EXPOSURE_FRACTION * start, _MAX_MIN_EXPOSURE_SECONDS)
        exposure, min_exposure = (
            start_traffic - remaining_traffic,
            start_traffic - self.get_traffic(start - min_seconds),
        )
        if prior_rate:
            count = shape + quote_count
            exposure = shape / prior_rate + max(exposure, min(min_exposure, quote_count / prior_rate))
        else:
            count, exposure = quote_count, max(exposure, min_exposure, 1e-9)
        return count / exposure * remaining_traffic, 1 / max(count, 1)

    def find_times(self, time_to_deadline: FloatArray, traffic_fractions: FloatArray) -> FloatArray:
        """Return the times to the deadline by which `traffic_fractions` (items, points) of the traffic has arrived."""
        remaining_traffic = np.interp(time_to_deadline, self.knots, self.traffic)[:, None] * (1 - traffic_fractions)
        times: FloatArray = np.interp(remaining_traffic, self.traffic, self.knots)
        return times

    def project_covariates(
        self, covariates: FloatArray, time_to_deadline: FloatArray, future_times: FloatArray, customer_indices: IntArray
    ) -> FloatArray:
        """Return the covariates of quotes at `future_times` (items, points), with shape (items, points, covariates).

        `covariates` is one current quote of each item. `customer_indices` selects a row of `customers` for each point.
        """
        intervals = np.clip(np.searchsorted(self.knots, future_times) - 1, 0, len(self.customers) - 1)
        projection = np.where(self.is_persistent, covariates[:, None], self.customers[intervals, customer_indices])
        for column in np.flatnonzero(self.covariate_paths.any(axis=0)):
            path = self.covariate_paths[:, column]
            offset = (covariates[:, column] - np.interp(time_to_deadline, self.knots, path))[:, None]
            projection[:, :, column] = np.clip(np.interp(future_times, self.knots, path) + offset, 0, 1)
        return projection


def create_constant_profile(covariate_count: int) -> InventoryProfile:
    """Return the profile of a market without data: traffic is uniform, and future quotes equal the current one."""
    knots = np.array([0.0, MAX_HORIZON_SECONDS])
    return InventoryProfile(
        knots=knots,
        traffic=knots,
        mean_rate=0.0,
        rate_shape=0.0,
        is_persistent=np.ones(covariate_count, np.bool_),
        covariate_paths=np.zeros((2, covariate_count)),
        customers=np.zeros((1, CUSTOMERS_PER_INTERVAL, covariate_count)),
        dispersion=0.0,
    )
