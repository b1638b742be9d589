"""The calendar terms and the clusters of the elasticity regression."""

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_pricing.datasets.date_formats import SECONDS_PER_DAY

_MIN_CLUSTER_COUNT = 20
_MIN_ROWS_PER_BIN = 8
_MIN_SEASON_DAYS = 90
_MIN_TREND_DAYS = 400
_DAYS_PER_YEAR = 365.25
_SEASON_BIN_COUNTS = (12, 4)


def build_calendar_bins(local_times: FloatArray) -> list[tuple[IntArray, FloatArray]]:
    """Return the hour, weekday, season and trend, each as consecutive bin indices and a value within the bin.

    A term is omitted if the rows are too few for its bins. Rows without a time have their own bin in every term.
    """
    has_time = ~np.isnan(local_times)
    if not has_time.any():
        return []
    days = np.where(has_time, local_times, np.nanmin(local_times)) / SECONDS_PER_DAY
    elapsed_days, zeros = days - days.min(), np.zeros(len(days))
    terms = [(np.floor(days % 1 * 24), zeros), (np.floor(days % 7), zeros)]
    # Years are counted from the first row, so that a short history has no bin that is split between two years.
    phases = elapsed_days / _DAYS_PER_YEAR % 1
    bin_count = next((count for count in _SEASON_BIN_COUNTS if len(days) >= 2 * count * _MIN_ROWS_PER_BIN), 0)
    has_season = bin_count and elapsed_days.max() >= _MIN_SEASON_DAYS
    if has_season:
        terms.append((np.floor(phases * bin_count), phases))
    if not has_season or elapsed_days.max() >= _MIN_TREND_DAYS:
        terms.append((np.floor(elapsed_days / _DAYS_PER_YEAR), elapsed_days / _DAYS_PER_YEAR))
    binned_terms = [(np.unique(np.where(has_time, bins, -1), return_inverse=True)[1], values) for bins, values in terms]
    return [
        (bins, values)
        for bins, values in binned_terms
        if (bins.max() or values.any()) and bins.max() * _MIN_ROWS_PER_BIN < len(days)
    ]


def assign_clusters(observations: Observations) -> IntArray | None:
    """Return consecutive indices of the groups of rows that share a demand shock, or None if there are none.

    The groups are the longest of weeks, days and hours of which there are enough, or else the choice sets.
    """
    keys = None if observations.set_key is None else np.where(observations.set_key, observations.set_key, np.nan)
    if observations.local_time is not None:
        for days_per_period in (7, 1, 1 / 24):
            # 1970-01-01 was a Thursday, so the shift makes weeks start on Monday.
            periods = np.floor((observations.local_time / SECONDS_PER_DAY + 3) / days_per_period)
            if len(np.unique(periods[~np.isnan(periods)])) >= _MIN_CLUSTER_COUNT:
                keys = periods
                break
        else:
            keys = periods if keys is None else keys
    return None if keys is None else np.unique(keys, return_inverse=True, equal_nan=False)[1]


def compute_score_norm(scores: FloatArray, clusters: IntArray | None) -> float:
    """Return the standard deviation of the sum of `scores`: the larger of the clustered and the unclustered one."""
    norm = float(np.linalg.norm(scores))
    if clusters is None or (degrees_of_freedom := int(clusters.max())) < 1:
        return norm
    # The second factor approximates the ratio of Student's 97.5% quantile to the normal one.
    correction = (1 + 1 / degrees_of_freedom) ** 0.5 * (1 + 1.3 / degrees_of_freedom)
    return max(norm, correction * float(np.linalg.norm(np.bincount(clusters, scores))))
