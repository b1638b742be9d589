"""The distribution of the delay until a report, estimated from right-truncated delays.

Only the reported quotes enter the estimate, so it does not depend on the level of demand or on changes in it.

Reference: Lagakos, Barraj and De Gruttola (1988), Nonparametric analysis of truncated survival data, with application
to AIDS.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from tldp_core.arrays import FloatArray
from tldp_pricing.training.delays.feed_time import FeedTimes

_PRICE_SLOPES = np.arange(-15, 16) / 5
_SLOPE_PRIOR = (softmax(-(_PRICE_SLOPES**2) / 2) + (_PRICE_SLOPES == 0)) / 2
"""Half of the prior is on a delay that does not depend on the price, and the rest is standard normal."""
_MIN_PRICE_SLOPE = 0.1
"""A smaller estimate is set to 0, which keeps tied delays tied."""
_RISK_PSEUDOCOUNT = 0.5
"""Keeps a hazard below 1, so that the report of one old quote cannot make every exposure 0."""
_TAIL_POINTS = (np.arange(32) + 0.5) / 32
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class DelayEstimate(NamedTuple):
    """The distribution function at each quote's price, as a multiple of its value at the highest observed age.

    Attributes:
        age_cdf: At the quote's age.
        window_cdf: At the end of the window, or at the highest observed age if that is earlier.
        tail_fraction: The fraction of the unobserved tail that precedes the end of the quote's window.
        log_coverage: The extrapolated log of the coverage, which is the fraction of reports that are no later than
            the highest observed age. It is 0 once that age reaches the window.
        log_coverage_deviation: The standard deviation of that extrapolation.
    """

    age_cdf: FloatArray
    window_cdf: FloatArray
    tail_fraction: FloatArray
    log_coverage: float
    log_coverage_deviation: float

    def compute_exposure(self, coverage: float = 1.0) -> FloatArray:
        """Return the probability that each quote's report has arrived, given that it arrives within the window."""
        total = self.window_cdf + self.tail_fraction * (1 / coverage - 1)
        return np.divide(self.age_cdf, total, out=np.zeros(len(total)), where=total > 0)


class _RiskSets:
    """For each distinct delay d, the reports with `delay <= d <= age`: they could have had delay d, and no more."""

    def __init__(self, delay: FloatArray, age: FloatArray) -> None:
        self.delays, self._first_index, self.report_counts = np.unique(delay, return_inverse=True, return_counts=True)
        self._end_index = np.searchsorted(self.delays, np.maximum(age, delay), side="right")
        self.sizes = self._sum_members(np.ones(len(delay)))

    def _sum_members(self, values: FloatArray) -> FloatArray:
        size = len(self.delays) + 1
        changes = np.bincount(self._first_index, values, size) - np.bincount(self._end_index, values, size)
        return np.cumsum(changes, dtype=np.float64)[:-1]

    def estimate_cdf(self) -> FloatArray:
        """Return the product-limit estimate in reverse time: 0, followed by its value at each distinct delay."""
        factors = 1 - self.report_counts / (self.sizes + _RISK_PSEUDOCOUNT)
        return np.asarray(np.r_[0.0, np.cumprod(factors[:0:-1])[::-1], 1.0])

    def compute_log_rank_statistic(self, covariate: FloatArray) -> float:
        """Return the chi-squared statistic for a dependence of the delay on `covariate`."""
        means = self._sum_members(covariate) / self.sizes
        variances = np.maximum(self._sum_members(covariate**2) / self.sizes - means**2, 0)
        tie_factors = (self.sizes - self.report_counts) / np.maximum(self.sizes - 1, 1)
        score = covariate.sum() - self.report_counts @ means
        return float(score**2 / (self.report_counts @ (variances * tie_factors) + 1e-6))


def estimate_delays(times: FeedTimes, log_price: FloatArray, window_seconds: float) -> DelayEstimate:
    """Fit an accelerated failure time model, in which a delay is proportional to `exp(slope * log_price)`.

    `log_price` is centred. No delay may exceed `window_seconds`.
    """
    is_reported, period = ~np.isnan(times.delay), times.batch_period
    # A delay of n batches stands for any delay up to n + 1 periods. A low-discrepancy sequence spreads it evenly.
    delay = times.delay[is_reported] + period * (np.arange(1, is_reported.sum() + 1) * _GOLDEN_RATIO % 1)
    horizon = window_seconds + period
    age = np.where(times.age < 0, -1.0, np.minimum(times.age + period, horizon))

    def build_risk_sets(slope: float) -> _RiskSets:
        speed = np.exp(-slope * log_price[is_reported])
        return _RiskSets(delay * speed, age[is_reported] * speed)

    statistics = np.array(
        [build_risk_sets(slope).compute_log_rank_statistic(log_price[is_reported]) for slope in _PRICE_SLOPES]
    )
    slope = float(softmax(np.log(_SLOPE_PRIOR) - statistics / 2) @ _PRICE_SLOPES)
    slope = slope if abs(slope) >= _MIN_PRICE_SLOPE else 0.0
    risk_sets, speed = build_risk_sets(slope), np.exp(-slope * log_price)
    cdf, max_age = risk_sets.estimate_cdf(), float((age * speed)[is_reported].max())
    age_cdf, window_cdf = (cdf[np.searchsorted(risk_sets.delays, x * speed, side="right")] for x in (age, horizon))
    if not 0 < max_age < window_seconds or age.max() >= window_seconds:
        return DelayEstimate(age_cdf, window_cdf, np.zeros(len(age)), 0.0, 0.0)
    tail_position = np.clip((window_seconds * speed - max_age) / (window_seconds - max_age), 0, 1)
    third_cdf = cdf[np.searchsorted(risk_sets.delays, max_age * np.arange(1, 4) / 3, side="right")]
    middle_mass, last_mass = np.diff(third_cdf)
    decay = min((last_mass + 1 / len(delay)) / (middle_mass + 1 / len(delay)), 1.0)
    coverage = _extrapolate_coverage(last_mass, decay, window_seconds / max_age)
    return DelayEstimate(age_cdf, window_cdf, 1 - (1 - tail_position) ** 2, *coverage)


def _extrapolate_coverage(last_mass: float, decay: float, window_ratio: float) -> tuple[float, float]:
    """Return the mean and the standard deviation of the log coverage, for a window of `window_ratio` highest ages.

    The last third of the observed ages has `last_mass`. Each further third has `decay` times the mass of the previous
    one, tapered to 0 at the window.
    """
    remaining_thirds = 3 * (window_ratio - 1)
    mean_height = np.mean(decay ** (remaining_thirds * _TAIL_POINTS + 0.5) * (1 - _TAIL_POINTS))
    log_coverage = -float(np.log1p(last_mass * remaining_thirds * mean_height))
    # The second term allows for a mode that has not appeared yet, as at the end of a trial period.
    return log_coverage, -log_coverage / 2 + float(np.log(window_ratio)) ** 2 / 6
