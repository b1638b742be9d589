"""Estimators of the total profit of a set of prices on the log's customers, with 95% confidence intervals.

Each estimate is a sum of the outcome model's predictions and weighted residuals. To first order, its error is a
weighted sum of the outcomes' noise plus a term from the priors, so its variance needs no resampling.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.replay.folds import compute_effective_count
from tldp_pricing.evaluation.replay.outcome_model import ALL_ROWS, OutcomeModel

_UPPER_QUANTILE = 0.975
_MIN_DEGREES_OF_FREEDOM = 3.0
_ELASTICITY_STEP = 0.25
"""The half-width of the central difference for the elasticity, in units of the design's price scale."""
_MAX_SEARCH_ROWS = 1500
_MAX_CANDIDATE_PRICES = 40
_ANTITHETIC_DRAW_PAIRS = 40


@dataclass(frozen=True)
class Interval:
    """A point estimate and its 95% confidence interval. The field names are keys of `tldp replay --json`."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class LinearizedEstimate:
    """An estimated total and its first-order dependence on the data.

    Attributes:
        row_values: Each row's contribution to the total.
        outcome_gradient: The derivative by each logged outcome, with the outcome model fixed.
        coefficient_gradient: The derivative by each regression coefficient.
        upward_bias: The winner's curse: the overestimate from selecting the prices with the same outcome model.
        downward_bias: The winner's curse of any subtracted estimate.
    """

    row_values: FloatArray
    outcome_gradient: FloatArray
    coefficient_gradient: FloatArray
    upward_bias: float = 0.0
    downward_bias: float = 0.0

    def __sub__(self, other: Self) -> "LinearizedEstimate":
        return LinearizedEstimate(
            self.row_values - other.row_values,
            self.outcome_gradient - other.outcome_gradient,
            self.coefficient_gradient - other.coefficient_gradient,
            self.upward_bias + other.downward_bias,
            self.downward_bias + other.upward_bias,
        )


class PriceSearchResult(NamedTuple):
    """The outcome model's optimal single price, and the winner's curse in total profit of two ways to price."""

    best_single_price: float
    single_price_bias: float
    personalized_price_bias: float


class ProfitEstimator:
    """Estimates from `model`. A `prices` argument has one entry per row of the log."""

    def __init__(self, model: OutcomeModel) -> None:
        self.model = model
        self._design_matrix = model.design.build_matrix(ALL_ROWS, model.log.price)
        self._logged_jacobian = model.compute_jacobian(ALL_ROWS, model.log.price, model.fitted_values)
        self._logged_margins = model.compute_margins(ALL_ROWS, model.log.price)
        self.logged_profit = LinearizedEstimate(
            self._logged_margins * model.log.outcome, self._logged_margins, np.zeros(self._design_matrix.shape[1])
        )

    def estimate_model_based(self, prices: FloatArray, selection_bias: float) -> LinearizedEstimate:
        """Return the logged profit plus the predicted change at `prices`, with `selection_bias` as its upward bias."""
        return self._build_estimate(prices, self._logged_margins, selection_bias)

    def estimate_doubly_robust(self, prices: FloatArray, selection_bias: float) -> LinearizedEstimate:
        """Return the predicted profit at `prices` plus the importance-weighted residuals."""
        importance_weights = self.model.logging_policy.compute_importance_weights(prices)
        residual_weights = importance_weights * self.model.compute_margins(ALL_ROWS, prices)
        return self._build_estimate(prices, residual_weights, selection_bias)

    def estimate_elasticity(self) -> Interval:
        """Return the price elasticity of the total outcome, from a central difference around the logged prices."""
        model, price_step = self.model, _ELASTICITY_STEP * self.model.design.price_scale
        totals = []
        for prices in (model.log.price + price_step, model.log.price - price_step):
            demand = model.predict_demand(ALL_ROWS, prices)
            coefficient_gradient = model.compute_jacobian(ALL_ROWS, prices, demand).sum(axis=0)
            totals.append(LinearizedEstimate(demand, np.zeros(len(demand)), coefficient_gradient))
        difference = self.compute_interval(totals[0] - totals[1])
        scale = abs(model.design.price_mean) / (2 * price_step) / (float(np.abs(model.log.outcome).sum()) or 1.0)
        return Interval(difference.estimate * scale, difference.low * scale, difference.high * scale)

    def compute_interval(self, total: LinearizedEstimate) -> Interval:
        """Return the 95% interval of `total`, clustered by price spell and widened by its winner's curse."""
        fit, spell_index = self.model.regression, self.model.folds.spell_index
        influence = fit.covariance @ total.coefficient_gradient
        weights = total.outcome_gradient + self._design_matrix @ influence / (fit.dispersion * self.model.outcome_scale)
        errors = weights * self.model.residuals
        variance = float(np.sum(self.model.sets.sum_by_set(errors) ** 2))
        # The ratio of the cluster-robust variance to the variance under independent customers.
        design_effect = max(float(np.sum(np.bincount(spell_index, errors) ** 2) / (variance or 1.0)), 1.0)
        if self.model.outcome_type == "purchase":
            # Residuals alone underestimate the variance at prices with no observed sale.
            variance = (variance + self.model.sets.compute_variances(weights, self.model.fitted_values).sum()) / 2
        degrees_of_freedom = max(compute_effective_count(np.bincount(spell_index, weights**2)), _MIN_DEGREES_OF_FREEDOM)
        standard_error = np.sqrt(design_effect * variance + influence**2 @ fit.prior_precision)
        margin_of_error = float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * standard_error)
        lower_margin = margin_of_error + total.upward_bias * design_effect**0.5
        upper_margin = margin_of_error + total.downward_bias * design_effect**0.5
        estimate = float(total.row_values.sum())
        return Interval(estimate, estimate - lower_margin, estimate + upper_margin)

    def search_prices(self, allowed_prices: FloatArray, seed: int) -> PriceSearchResult:
        """Optimize over the `allowed_prices` inside the log's support, or take the nearest if there are none.

        The winner's curse is Efron's optimism: the mean model error at the price that is optimal under each random
        draw of that error. The service does not price greedily, so the value is conservative. In choice sets,
        the optimism is summed over the items, each of which is optimized with the others at the best single price.
        """
        model, support, rng = self.model, self.model.logging_policy, np.random.default_rng(seed)
        set_count = len(model.sets)
        candidates = _select_candidate_prices(allowed_prices, support.min_price.min(), support.max_price.max())
        sample_size = min(set_count, _MAX_SEARCH_ROWS * set_count // len(model.log))
        rows, sets = model.sets.select_sets(rng.choice(set_count, sample_size, replace=False))
        covariance = model.regression.covariance
        cholesky_factor = np.linalg.cholesky((covariance + covariance.T) / 2)
        draws = cholesky_factor @ rng.normal(size=(len(covariance), _ANTITHETIC_DRAW_PAIRS))
        draws = np.hstack([draws, -draws])
        price_table = np.outer(candidates, np.ones(len(rows)))
        profits, errors = self._evaluate_candidates(rows, sets, price_table, draws)
        best_price = float(candidates[profits.mean(axis=1).argmax()])
        single_price_bias = _estimate_optimism(profits.mean(axis=1), errors.mean(axis=1))
        is_unsupported = (price_table < support.min_price[rows]) | (price_table > support.max_price[rows])
        personalized_bias = 0.0
        for position in range(sets.sizes.max()):
            is_varied = sets.positions == position
            if sets.has_competition:
                profits, errors = self._evaluate_candidates(
                    rows, sets, np.where(is_varied, price_table, best_price), draws
                )
            is_excluded = sets.sum_by_set(is_unsupported & is_varied) > 0
            personalized_bias += _estimate_optimism(np.where(is_excluded, -np.inf, profits), errors)
        return PriceSearchResult(best_price, set_count * single_price_bias, set_count * personalized_bias)

    def _evaluate_candidates(
        self, rows: IntArray, sets: ChoiceSets, price_table: FloatArray, draws: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each set's profit at each row of `price_table`, and its error under each coefficient draw."""
        model, profits = self.model, np.empty((len(price_table), len(sets)))
        errors = np.empty((*profits.shape, draws.shape[1]))
        for index, prices in enumerate(price_table):
            margins, demand = model.compute_margins(rows, prices), model.predict_demand(rows, prices)
            profits[index] = sets.sum_by_set(margins * demand)
            errors[index] = sets.sum_by_set(margins * model.compute_jacobian(rows, prices, demand).T).T @ draws
        return profits, errors

    def _build_estimate(
        self, prices: FloatArray, residual_weights: FloatArray, selection_bias: float
    ) -> LinearizedEstimate:
        model = self.model
        margins, demand = model.compute_margins(ALL_ROWS, prices), model.predict_demand(ALL_ROWS, prices)
        jacobian = model.compute_jacobian(ALL_ROWS, prices, demand)
        return LinearizedEstimate(
            row_values=margins * demand + residual_weights * model.residuals,
            outcome_gradient=residual_weights,
            coefficient_gradient=margins @ jacobian - residual_weights @ self._logged_jacobian,
            upward_bias=selection_bias,
        )


def _select_candidate_prices(allowed_prices: FloatArray, min_price: float, max_price: float) -> FloatArray:
    prices = allowed_prices[(allowed_prices >= min_price) & (allowed_prices <= max_price)]
    if not len(prices):
        return allowed_prices[[np.abs(allowed_prices - (min_price + max_price) / 2).argmin()]]
    return prices[np.unique(np.linspace(0, len(prices) - 1, _MAX_CANDIDATE_PRICES).round().astype(np.int64))]


def _estimate_optimism(profits: FloatArray, errors: FloatArray) -> float:
    """Return the mean of `errors` at the price (first axis) with the highest profit under each draw (last axis)."""
    best_indices = (profits[..., None] + errors).argmax(axis=0)
    # If the true profit is constant in price, `profits` is itself one draw of the error. The simulated draw then
    # accounts for only half of the variance that drives the selection, which the factor sqrt(2) corrects.
    return 2**0.5 * max(float(np.take_along_axis(errors, best_indices[None], axis=0).mean()), 0.0)
