"""The distribution of an outcome about its mean, with one class per outcome type.

`dispersion` is a pair of parameters whose meaning each class defines. Outcomes and means are standardised.
"""

from typing import Protocol

import numpy as np
from scipy.special import gammaincc

from tldp_core.arrays import FloatArray
from tldp_core.observations import OutcomeType

_EPSILON = 1e-7
_PRIOR_ROW_COUNT = 2
"""The weight, in rows, of the previous dispersion in a new estimate."""
_CUSUM_SHIFT = 0.5
"""The shift in the log odds or the log quantity that the CUSUM tests for."""
_MAX_CUSUM_SHIFT = 0.3
"""The upper bound on that shift, in standard deviations of one outcome."""


class Likelihood(Protocol):
    """The variance, log likelihood and scores of an outcome type."""

    misspecification_variance: float
    """Added to the dispersion in model comparisons, so that small errors are not significant when noise is low."""

    def compute_standardization(self, outcome: FloatArray) -> tuple[float, float]:
        """Return the center and the scale that standardise `outcome`."""

    def compute_variance(self, dispersion: FloatArray, mean: FloatArray) -> FloatArray:
        """Return each row's outcome variance."""

    def compute_log_likelihood(self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray) -> FloatArray:
        """Return each row's log likelihood, up to a constant that does not depend on `mean`."""

    def estimate_dispersion(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray, weight: FloatArray, parameter_count: float
    ) -> FloatArray:
        """Return the moment estimate after a fit with `parameter_count` effective parameters."""

    def damp_newton_step(self, step: FloatArray) -> FloatArray:
        """Return a Newton step on the link scale, shortened where it would overshoot."""

    def compute_shift_scores(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each row's score and Fisher information for the shift that the CUSUM tests for."""


class BernoulliLikelihood:
    """A sale or no sale. `dispersion` is unused."""

    misspecification_variance = 0.0

    def compute_standardization(self, outcome: FloatArray) -> tuple[float, float]:
        return 0.0, 1.0

    def compute_variance(self, dispersion: FloatArray, mean: FloatArray) -> FloatArray:
        return (mean + _EPSILON) * (1 - mean + _EPSILON)

    def compute_log_likelihood(self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray) -> FloatArray:
        return np.log(np.abs(1 - outcome - mean) + _EPSILON)

    def estimate_dispersion(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray, weight: FloatArray, parameter_count: float
    ) -> FloatArray:
        return dispersion

    def damp_newton_step(self, step: FloatArray) -> FloatArray:
        return step

    def compute_shift_scores(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return _CUSUM_SHIFT * ((outcome > 0) - mean), _CUSUM_SHIFT**2 * mean * (1 - mean)


class QuasiNegativeBinomialLikelihood:
    """A quantity, not necessarily an integer, with the variance `dispersion[0] * mean + dispersion[1] * mean**2`."""

    misspecification_variance = 0.0
    _MEAN_FLOOR_FRACTION = 0.1
    _UPDATE_FACTOR_BOUNDS = (0.3, 5)
    _DISPERSION_BOUNDS = (1e-3, 1e3)

    def compute_standardization(self, outcome: FloatArray) -> tuple[float, float]:
        return 0.0, float(outcome.mean()) or 1.0

    def compute_variance(self, dispersion: FloatArray, mean: FloatArray) -> FloatArray:
        return np.asarray((mean + _EPSILON) * (dispersion[0] + dispersion[1] * mean))

    def compute_log_likelihood(self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray) -> FloatArray:
        linear, quadratic = dispersion
        log_overdispersion = np.log1p(quadratic / linear * mean)
        log_odds = np.log(mean + _EPSILON) - log_overdispersion
        return np.asarray(outcome * log_odds / linear - log_overdispersion / quadratic)

    def estimate_dispersion(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray, weight: FloatArray, parameter_count: float
    ) -> FloatArray:
        squared_errors, _ = _compute_unbiased_squared_errors(mean, outcome, weight, parameter_count)
        # Without a floor, one sale in a row whose mean is near zero would dominate the estimate.
        variance = self.compute_variance(dispersion, mean + self._MEAN_FLOOR_FRACTION * mean.mean())
        root_weight = np.sqrt(weight)
        regressors = np.column_stack([mean, mean**2]) * dispersion / variance[:, None] * root_weight[:, None]
        update_factors = np.linalg.solve(
            regressors.T @ regressors + _PRIOR_ROW_COUNT * np.eye(2),
            regressors.T @ (squared_errors / variance * root_weight) + _PRIOR_ROW_COUNT,
        )
        updated = dispersion * np.clip(update_factors, *self._UPDATE_FACTOR_BOUNDS)
        return np.asarray(np.clip(updated, *self._DISPERSION_BOUNDS))

    def damp_newton_step(self, step: FloatArray) -> FloatArray:
        # For sales at ten times the forecast, Newton's step is 9 and the correct one is log(10).
        return np.minimum(step, np.log1p(np.abs(step)))

    def compute_shift_scores(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        std = np.sqrt(mean * (dispersion[0] + dispersion[1] * mean) + 1e-9)
        shift = np.minimum(_CUSUM_SHIFT * mean / std, _MAX_CUSUM_SHIFT)
        return np.clip(shift * (outcome - mean) / std, -1.0, 1.0), shift**2


class NormalLikelihood:
    """A revenue with the constant variance `dispersion[0]`."""

    misspecification_variance = 0.25
    _MIN_VARIANCE = 1e-4

    def compute_standardization(self, outcome: FloatArray) -> tuple[float, float]:
        center = float(outcome.mean())
        return center, float(outcome.std()) or abs(center) or 1.0

    def compute_variance(self, dispersion: FloatArray, mean: FloatArray) -> FloatArray:
        return np.full(len(mean), dispersion[0])

    def compute_log_likelihood(self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray) -> FloatArray:
        return np.asarray(-0.5 * (outcome - mean) ** 2 / dispersion[0])

    def estimate_dispersion(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray, weight: FloatArray, parameter_count: float
    ) -> FloatArray:
        squared_errors, residual_dof = _compute_unbiased_squared_errors(mean, outcome, weight, parameter_count)
        sum_of_squares = np.average(squared_errors, weights=weight) * residual_dof + _PRIOR_ROW_COUNT * dispersion[0]
        return np.array([max(sum_of_squares / (residual_dof + _PRIOR_ROW_COUNT), self._MIN_VARIANCE), 0.0])

    def damp_newton_step(self, step: FloatArray) -> FloatArray:
        return step

    def compute_shift_scores(
        self, dispersion: FloatArray, mean: FloatArray, outcome: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        std = np.sqrt(dispersion[0] + self.misspecification_variance)
        return np.clip(_MAX_CUSUM_SHIFT * (outcome - mean) / std, -1.0, 1.0), np.full(len(mean), _MAX_CUSUM_SHIFT**2)


LIKELIHOODS: dict[OutcomeType, Likelihood] = {
    "purchase": BernoulliLikelihood(),
    "units": QuasiNegativeBinomialLikelihood(),
    "revenue": NormalLikelihood(),
}


def impute_censored_quantities(mean: FloatArray, variance: FloatArray, lower_bound: FloatArray) -> FloatArray:
    """Return the expectation of each gamma-distributed quantity, given that it is at least `lower_bound`."""
    scale = variance / (mean + _EPSILON)
    shape, threshold = (mean + _EPSILON) / scale, lower_bound / scale
    tail_mean = mean * gammaincc(shape + 1, threshold) / np.maximum(gammaincc(shape, threshold), 1e-300)
    return np.asarray(np.maximum(tail_mean, lower_bound))


def _compute_unbiased_squared_errors(
    mean: FloatArray, outcome: FloatArray, weight: FloatArray, parameter_count: float
) -> tuple[FloatArray, float]:
    """Return the squared errors corrected for the fitted parameters, and the residual degrees of freedom."""
    total_weight = float(weight.sum())
    residual_dof = max(total_weight - parameter_count, 1.0)
    return (outcome - mean) ** 2 * total_weight / residual_dof, residual_dof
