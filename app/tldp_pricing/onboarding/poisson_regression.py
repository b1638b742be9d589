"""Poisson pseudo-maximum likelihood with fixed effects. It assumes a log-linear mean, and no distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.onboarding.calendar_controls import compute_score_norm

_MAX_ITERATIONS = 60
_STEP_TOLERANCE = 0.01
"""The iteration stops when the slope changes by less than this many standard errors."""
_MIN_ITERATIONS = 4
_MAX_LOG_STEP = 2.0
"""The largest change of any row's log mean in one Newton step."""
_MIN_RESIDUAL_VARIANCE = 1e-10
"""A regressor with a smaller weighted residual variance is collinear with the fixed effects."""
_MIN_STANDARD_ERROR = 1e-6
_MAX_LEVERAGE = 0.75
_MIN_POSITIVE_OUTCOMES = 10
_MIN_DIVISOR = 1e-300


class SlopeEstimate(NamedTuple):
    """A regression coefficient and its heteroscedasticity-consistent standard error."""

    slope: float
    standard_error: float


def fit_poisson_slope(
    outcomes: FloatArray,
    regressor: FloatArray,
    control: FloatArray,
    factors: Sequence[IntArray],
    clusters: IntArray | None = None,
) -> SlopeEstimate | None:
    """Fit log E[outcome] = slope * `regressor` + a multiple of `control` + an intercept per level of each factor.

    `outcomes` must be non-negative. The result is None if too few are positive, or if the slope has no finite estimate.
    The errors of rows with equal `clusters` may be correlated.
    """
    if np.count_nonzero(outcomes) < _MIN_POSITIVE_OUTCOMES:
        return None
    means, slope = np.full(len(outcomes), outcomes.mean()), 0.0
    outcome_sums = [np.bincount(levels, outcomes) for levels in factors]
    for iteration in range(_MAX_ITERATIONS):
        # Each pass is one sweep of iterative proportional fitting, and of weighted backfitting of both regressors.
        for levels, sums in zip(factors, outcome_sums, strict=True):
            means = means * (sums / np.maximum(np.bincount(levels, means), _MIN_DIVISOR))[levels]
            weight_sums = np.maximum(sums, _MIN_DIVISOR)
            regressor = regressor - (np.bincount(levels, means * regressor) / weight_sums)[levels]
            control = control - (np.bincount(levels, means * control) / weight_sums)[levels]
        if (control_information := means @ control**2) > _MIN_RESIDUAL_VARIANCE * means.sum():
            regressor = regressor - control * (means @ (control * regressor)) / control_information
            means, _ = _apply_newton_step(outcomes, means, control)
        information = float(means @ regressor**2)
        if information <= _MIN_RESIDUAL_VARIANCE * means.sum():
            return None
        means, step = _apply_newton_step(outcomes, means, regressor)
        slope += step
        standard_error = max(float(np.linalg.norm(regressor * (outcomes - means))) / information, _MIN_STANDARD_ERROR)
        if iteration >= _MIN_ITERATIONS and abs(step) < _STEP_TOLERANCE * standard_error:
            return SlopeEstimate(slope, _compute_standard_error(outcomes, means, regressor, factors, clusters))
    return None


def _apply_newton_step(outcomes: FloatArray, means: FloatArray, regressor: FloatArray) -> tuple[FloatArray, float]:
    """Return the new means and the change of the coefficient of `regressor`."""
    is_active = means > 0
    max_step = _MAX_LOG_STEP / np.abs(regressor[is_active]).max()
    step = float(np.clip(regressor @ (outcomes - means) / (means @ regressor**2), -max_step, max_step))
    return means * np.exp(step * regressor * is_active), step


def _compute_standard_error(
    outcomes: FloatArray,
    means: FloatArray,
    regressor: FloatArray,
    factors: Sequence[IntArray],
    clusters: IntArray | None,
) -> float:
    """Return the HC3 standard error. The leverage is approximated by treating the factors as orthogonal."""
    information = float(means @ regressor**2)
    leverage = means * (regressor**2 / information - (len(factors) - 1) / means.sum())
    for levels in factors:
        leverage += means / np.maximum(np.bincount(levels, means), _MIN_DIVISOR)[levels]
    scores = regressor * (outcomes - means) / (1 - leverage.clip(0, _MAX_LEVERAGE))
    return max(compute_score_norm(scores, clusters) / information, _MIN_STANDARD_ERROR)
