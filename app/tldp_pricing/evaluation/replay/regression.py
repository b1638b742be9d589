"""The parametric part of the outcome model: a generalized linear model with a price spline and Gaussian priors."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import OutcomeType
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.replay.folds import FOLD_COUNT


@dataclass(frozen=True)
class _RegressionSettings:
    """Tuning values of the regression.

    Attributes:
        max_features: The maximum number of customer features.
        max_levels: A categorical covariate gets indicators for this many of its most frequent levels.
        clip_quantile: A numeric covariate is winsorized at this quantile and at its complement.
        knot_count: The number of spline knots, at quantiles of the logged price.
        min_relative_price_scale: The minimum price scale, as a fraction of the mean price.
        intercept_std: The prior standard deviation of the intercept.
        feature_std: The prior standard deviation of a feature's coefficient.
        slope_std: The prior standard deviation of the price slope, in units of the slope's expected magnitude.
        knot_std: The prior standard deviation of the slope change at a knot, in the same units.
        interaction_std: The total prior standard deviation of the price interactions, in the same units.
        min_interaction_count: `interaction_std` is divided among at least this many interactions.
        max_log_mean: The cap on the linear predictor of the log link, which prevents overflow.
        min_dispersion: The lower bound of the dispersion, which is 0 for a perfect fit.
        max_iterations: The maximum number of Newton steps.
        tolerance: The squared Newton decrement below which the fit has converged.
        max_step_std: The maximum standard deviation of one step's change to the linear predictor.
    """

    max_features: int = 60
    max_levels: int = 12
    clip_quantile: float = 0.005
    knot_count: int = 8
    min_relative_price_scale: float = 0.01
    intercept_std: float = 10.0
    feature_std: float = 1.0
    slope_std: float = 5.0
    knot_std: float = 0.4
    interaction_std: float = 0.5
    min_interaction_count: int = 3
    max_log_mean: float = 20.0
    min_dispersion: float = 1e-9
    max_iterations: int = 40
    tolerance: float = 1e-3
    max_step_std: float = 1.5


_SETTINGS = _RegressionSettings()


def apply_inverse_link(outcome_type: OutcomeType, linear_predictor: FloatArray, sets: ChoiceSets) -> FloatArray:
    """Return the mean outcome. The link is multinomial logit for `purchase`, log for `units`, and else the identity."""
    if outcome_type == "revenue":
        return linear_predictor
    if outcome_type == "purchase":
        return sets.compute_probabilities(expit(linear_predictor))
    return np.exp(np.minimum(linear_predictor, _SETTINGS.max_log_mean))


def compute_mean_jacobian(
    outcome_type: OutcomeType, design_matrix: FloatArray, mean: FloatArray, sets: ChoiceSets
) -> FloatArray:
    """Return the derivatives of `mean` by the coefficients of `design_matrix`."""
    if sets.has_competition:
        return np.asarray((design_matrix - sets.sum_by_row(design_matrix.T * mean).T) * mean[:, None])
    return design_matrix * _compute_variance(outcome_type, mean)[:, None]


def _compute_variance(outcome_type: OutcomeType, mean: FloatArray) -> FloatArray:
    """Return the variance function which, for these canonical links, is the derivative by the linear predictor."""
    if outcome_type == "revenue":
        return np.ones_like(mean)
    return mean * (1 - mean) if outcome_type == "purchase" else mean


@dataclass(frozen=True)
class Design:
    """The regression's columns: intercept, standardized price, spline hinges, features, and price times features."""

    features: FloatArray
    price_mean: float
    price_scale: float
    knots: FloatArray

    def build_matrix(self, rows: IntArray | slice, prices: FloatArray) -> FloatArray:
        """Return the design matrix of the log's `rows` at `prices`."""
        scaled_prices = ((prices - self.price_mean) / self.price_scale)[:, None]
        # Each hinge is zero on the side of the median price. The outermost two are zero on all logged rows, so the
        # prior alone determines their variance, which widens the intervals under extrapolation.
        directions = np.where(np.arange(len(self.knots)) < len(self.knots) / 2, -1.0, 1.0)
        hinges = np.maximum(directions * (scaled_prices - self.knots), 0)
        features = self.features[rows]
        return np.hstack([np.ones_like(scaled_prices), scaled_prices, hinges, features, scaled_prices * features])

    def compute_prior_precision(self, slope_magnitude: float) -> FloatArray:
        """Return each column's prior precision. The priors of the price terms scale with `slope_magnitude`."""
        feature_count = self.features.shape[1]
        interaction_count = max(feature_count, _SETTINGS.min_interaction_count)
        stds = [
            _SETTINGS.intercept_std,
            _SETTINGS.slope_std * slope_magnitude,
            *[_SETTINGS.knot_std * slope_magnitude] * len(self.knots),
            *[_SETTINGS.feature_std] * feature_count,
            *[_SETTINGS.interaction_std * slope_magnitude / np.sqrt(interaction_count)] * feature_count,
        ]
        return np.reciprocal(np.square(stds, dtype=np.float64))


def encode_features(covariates: FloatArray, level_counts: tuple[int, ...]) -> list[FloatArray]:
    """Return standardized numeric columns, followed by centered indicators of levels and of missing values."""
    numeric_columns, indicators = [], []
    for column, level_count in zip(covariates.T, level_counts, strict=True):
        is_missing = np.isnan(column)
        indicators.append(is_missing)
        if level_count:
            levels_by_frequency = np.argsort(-np.bincount(column[~is_missing].astype(np.int64)), kind="stable")
            indicators += [column == level for level in levels_by_frequency[: _SETTINGS.max_levels]]
        elif not is_missing.all():
            quantiles = [_SETTINGS.clip_quantile, 0.5, 1 - _SETTINGS.clip_quantile]
            lower, median, upper = np.quantile(column[~is_missing], quantiles, method="nearest")
            numeric_columns.append(np.where(is_missing, median, np.clip(column, lower, upper)))
    features = [_standardize_column(column) for column in numeric_columns if np.ptp(column)]
    indicators.sort(key=lambda indicator: -indicator.std())
    # The factor 2 gives a balanced indicator unit variance.
    return features + [2 * (indicator - indicator.mean()) for indicator in indicators if indicator.std()]


def _standardize_column(column: FloatArray) -> FloatArray:
    return np.asarray((column - column.mean()) / column.std())


def build_design(features: Iterable[FloatArray], prices: FloatArray, expected_prices: FloatArray) -> Design:
    """Return the design for a log with `prices` and the encoded `features`, of which it uses the first ones.

    `expected_prices` is included as a feature, so only price variation among similar customers identifies the slope.
    """
    features = chain([_standardize_column(expected_prices)] if np.ptp(expected_prices) else [], features)
    price_mean = float(prices.mean())
    price_scale = float(max(prices.std(), _SETTINGS.min_relative_price_scale * abs(price_mean))) or 1.0
    knots = (np.quantile(prices, np.linspace(0, 1, _SETTINGS.knot_count)) - price_mean) / price_scale
    feature_matrix = np.column_stack([np.empty((len(prices), 0)), *islice(features, _SETTINGS.max_features)])
    return Design(feature_matrix, price_mean, price_scale, knots)


class GaussianPrior(NamedTuple):
    """An independent Gaussian prior on each coefficient."""

    mean: FloatArray
    precision: FloatArray


@dataclass(frozen=True)
class RegressionFit:
    """A fitted regression. Column k of `fold_coefficients` excludes fold k; `covariance` uses all rows."""

    fold_coefficients: FloatArray
    covariance: FloatArray
    prior_precision: FloatArray
    dispersion: float


def fit_regression(
    outcome_type: OutcomeType,
    design_matrix: FloatArray,
    targets: FloatArray,
    *,
    offset: FloatArray,
    prior: GaussianPrior,
    fold_index: IntArray,
    sets: ChoiceSets,
) -> RegressionFit:
    """Find the posterior mode by Newton's method, then remove each fold's rows with one further Newton step.

    `offset` is added to each row's linear predictor. The rows of each of `sets` must be in one fold.
    """
    coefficients, dispersion = prior.mean, 1.0
    for _ in range(_SETTINGS.max_iterations):
        mean = apply_inverse_link(outcome_type, offset + design_matrix @ coefficients, sets)
        jacobian, residuals = compute_mean_jacobian(outcome_type, design_matrix, mean, sets), targets - mean
        if outcome_type != "purchase":
            total_variance = _compute_variance(outcome_type, mean).sum()
            dispersion = max(float(np.sum(residuals**2) / total_variance), _SETTINGS.min_dispersion)
        hessian = design_matrix.T @ jacobian / dispersion + np.diag(prior.precision)
        gradient = design_matrix.T @ residuals / dispersion - prior.precision * (coefficients - prior.mean)
        step = np.linalg.solve(hessian, gradient)
        if step @ gradient < _SETTINGS.tolerance:
            break
        if outcome_type != "revenue":  # With a nonlinear link, an undamped step can diverge.
            step = step / max(1.0, float(np.std(design_matrix @ step)) / _SETTINGS.max_step_std)
        coefficients = coefficients + step
    fold_coefficients = []
    for fold in range(FOLD_COUNT):
        fold_mask = fold_index == fold
        remaining_hessian = hessian - design_matrix[fold_mask].T @ jacobian[fold_mask] / dispersion
        fold_gradient = design_matrix[fold_mask].T @ residuals[fold_mask] / dispersion
        fold_coefficients.append(coefficients - np.linalg.solve(remaining_hessian, fold_gradient))
    covariance = np.linalg.inv(hessian).astype(np.float64)
    return RegressionFit(np.column_stack(fold_coefficients), covariance, prior.precision, dispersion)
