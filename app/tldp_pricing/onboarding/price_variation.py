"""Estimates the price variation that the covariates do not explain, and the price elasticity.

The regression is separate from the demand model and unconstrained, so that it can report a positive elasticity.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_pricing.onboarding.binning import MIN_ANALYSIS_ROWS, assign_bins
from tldp_pricing.onboarding.calendar_controls import assign_clusters, build_calendar_bins, compute_score_norm
from tldp_pricing.onboarding.poisson_regression import fit_poisson_slope

_MIN_ROWS_PER_CELL = 5
"""Discrete covariates are crossed into one interaction term while its cells average more than this many rows."""
_BACKFITTING_ITERATIONS = 5
_Z_SCORE_95 = 1.96
_RELATIVE_PRICE_TOLERANCE = 1e-9
"""A smaller residual standard deviation, relative to the mean price, is rounding error."""
_CENTERING_DECIMALS = 9
_MIN_DIVISOR = 1e-300


class PriceVariation(NamedTuple):
    """The result of `estimate_price_variation`.

    Attributes:
        residual_cv: The residual standard deviation of the price, divided by the mean absolute price.
        unexplained_fraction: The fraction of the price variance that the covariates do not explain.
        elasticity: The price elasticity of the outcome; None if it cannot be estimated.
        margin_of_error: The half-width of the 95% confidence interval of `elasticity`.
    """

    residual_cv: float
    unexplained_fraction: float
    elasticity: float | None = None
    margin_of_error: float | None = None


def estimate_price_variation(observations: Observations, level_counts: Sequence[int]) -> PriceVariation | None:
    """Partial the covariates and the calendar out of the price, and regress the outcome on the price residuals.

    The regression is log-linear, so its slope is the elasticity on a price range of any width. If a price is not
    positive or an outcome is negative, it is linear, and the elasticity is evaluated at the means.

    `level_counts` is the number of levels of each covariate, or 0 if it is numeric. The result is None if fewer than
    `MIN_ANALYSIS_ROWS` residual degrees of freedom remain.
    """
    row_count = len(observations)
    terms = _build_terms(observations.covariates, level_counts)
    if observations.local_time is not None:
        terms += [_create_term(*each) for each in build_calendar_bins(observations.local_time)]
    degrees_of_freedom = row_count - 1 - sum(term.parameter_count for term in terms)
    if degrees_of_freedom < MIN_ANALYSIS_ROWS:
        return None
    price_residuals = _compute_residuals(observations.price, terms)
    sum_of_squares, mean_price = float(price_residuals @ price_residuals), float(np.abs(observations.price).mean())
    if sum_of_squares <= row_count * (_RELATIVE_PRICE_TOLERANCE * mean_price) ** 2:
        return PriceVariation(0.0, 0.0)
    residual_variance = sum_of_squares / degrees_of_freedom
    residual_cv = residual_variance**0.5 / mean_price
    unexplained_fraction = min(residual_variance / float(observations.price.var()), 1.0)
    if (mean_outcome := float(observations.outcome.mean())) <= 0:
        return PriceVariation(residual_cv, unexplained_fraction)
    if observations.price.min() > 0 and observations.outcome.min() >= 0:
        return PriceVariation(residual_cv, unexplained_fraction, *_estimate_constant_elasticity(observations, terms))
    outcome_residuals = _compute_residuals(observations.outcome, terms)
    slope = float(price_residuals @ outcome_residuals) / sum_of_squares
    # This is the heteroscedasticity-consistent (HC1) standard error.
    scores = price_residuals * (outcome_residuals - slope * price_residuals)
    standard_error = (
        compute_score_norm(scores, assign_clusters(observations))
        / sum_of_squares
        * (row_count / degrees_of_freedom) ** 0.5
    )
    elasticity_scale = mean_price / mean_outcome
    return PriceVariation(
        residual_cv, unexplained_fraction, slope * elasticity_scale, _Z_SCORE_95 * standard_error * elasticity_scale
    )


class _BinnedTerm(NamedTuple):
    """An additive term with an intercept for each bin, and a slope for each bin in which `centered_values` varies."""

    bin_indices: IntArray
    centered_values: FloatArray

    @property
    def parameter_count(self) -> int:
        return int(self.bin_indices.max() + np.count_nonzero(np.bincount(self.bin_indices, self.centered_values**2)))

    def compute_fitted_values(self, target: FloatArray) -> FloatArray:
        bin_indices, centered_values = self
        sums_of_squares = np.maximum(np.bincount(bin_indices, centered_values**2), _MIN_DIVISOR)
        slopes = np.bincount(bin_indices, centered_values * target) / sums_of_squares
        return np.asarray(_compute_bin_means(bin_indices, target) + slopes[bin_indices] * centered_values)


def _estimate_constant_elasticity(
    observations: Observations, terms: Sequence[_BinnedTerm]
) -> tuple[float, float] | tuple[None, None]:
    log_prices = np.log(observations.price)
    residuals = _compute_residuals(log_prices, terms)
    # The fitted log price is a control for confounding within a bin, which the bin's intercept cannot absorb.
    estimate = fit_poisson_slope(
        observations.outcome,
        residuals,
        log_prices - residuals,
        [term.bin_indices for term in terms],
        assign_clusters(observations),
    )
    return (estimate.slope, _Z_SCORE_95 * estimate.standard_error) if estimate else (None, None)


def _compute_bin_means(bin_indices: IntArray, values: FloatArray) -> FloatArray:
    return np.asarray((np.bincount(bin_indices, values) / np.bincount(bin_indices))[bin_indices], np.float64)


def _create_term(bin_indices: IntArray, values: FloatArray) -> _BinnedTerm:
    return _BinnedTerm(bin_indices, (values - _compute_bin_means(bin_indices, values)).round(_CENTERING_DECIMALS))


def _build_terms(covariates: FloatArray, level_counts: Sequence[int]) -> list[_BinnedTerm]:
    row_count = len(covariates)
    terms, cell_indices = [], np.zeros(row_count, np.int64)
    for values, level_count in zip(covariates.T, level_counts, strict=True):
        bin_indices = assign_bins(values, is_category=bool(level_count))
        term = _create_term(bin_indices, np.nan_to_num(values))
        # A price list is often a lookup table over several discrete covariates, which needs their interaction.
        if not term.centered_values.any():
            crossed_indices = np.unique(cell_indices * (bin_indices.max() + 1) + bin_indices, return_inverse=True)[1]
            if crossed_indices.max() * _MIN_ROWS_PER_CELL < row_count:
                cell_indices = crossed_indices
                continue
        terms.append(term)
    return [*terms, _BinnedTerm(cell_indices, np.zeros(row_count))]


def _compute_residuals(target: FloatArray, terms: Sequence[_BinnedTerm]) -> FloatArray:
    residuals = target - target.mean()
    for _ in range(_BACKFITTING_ITERATIONS):
        for term in terms:
            residuals -= term.compute_fitted_values(residuals)
    return np.asarray(residuals)
