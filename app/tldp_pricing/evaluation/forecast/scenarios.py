"""Scenarios for the demand of the launched market. Each is the demand of one source, randomly deformed.

The market and its sources are assumed to deviate independently from a common demand. The size of those deviations has
a scaled inverse chi-squared prior, which the disagreement between the sources updates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.choice_sets import ChoiceSets, compute_odds
from tldp_pricing.evaluation.forecast.source_demand import SourceDemand


@dataclass(frozen=True)
class DifferencePrior:
    """The standard deviations, on a log scale, of one market's deviation from the common demand.

    Attributes:
        volume_std: Of a factor on the demand at every price.
        valuation_std: Of a factor on the price that every customer is willing to pay.
        sensitivity_std: Of a factor on the slope of demand in the log price.
        segment_std: Of a further factor on valuations, which is linear in the customer's covariates.
        own_history_factor: Multiplies all of them if the sources are the market's own history.
        degrees_of_freedom: The number of sources' worth of evidence that the prior counts for.
        max_distance: The limit on a scenario's deviation from its source, in multiples of the standard deviations.
    """

    volume_std: float = 0.15
    valuation_std: float = 0.08
    sensitivity_std: float = 0.12
    segment_std: float = 0.04
    own_history_factor: float = 0.3
    degrees_of_freedom: int = 4
    max_distance: float = 5.0


PRIOR = DifferencePrior()
SCENARIO_COUNT = 600
_COARSE_PRICE_COUNT = 13
_BISECTION_COUNT = 5
_FIXED_POINT_ITERATIONS = 4
_MIN_RELATIVE_PROFIT = 0.05
"""Before its logarithm is taken, a source's profit is raised to this fraction of the largest one."""


class ProfitMoments(NamedTuple):
    """For each scenario, moments of one random customer's profit, and the probability that it is not zero.

    `explained_variance` is the part of `variance` that the customer's covariates explain.
    """

    mean: FloatArray
    variance: FloatArray
    explained_variance: FloatArray
    sale_rate: FloatArray


@dataclass(frozen=True)
class Scenarios:
    """Deformations of one source's `demand`. Each array has the shape (scenarios, 1) or (scenarios, rows)."""

    demand: SourceDemand
    volume_factor: FloatArray
    valuation_shift: FloatArray
    sensitivity_factor: FloatArray

    def __len__(self) -> int:
        return len(self.volume_factor)

    @classmethod
    def from_demand(cls, demand: SourceDemand, valuation_shifts: Sequence[float] = (0.0,)) -> Self:
        """Return one scenario for each of `valuation_shifts`, with no other deformation."""
        shifts = np.outer(valuation_shifts, np.ones(len(demand.table)))
        return cls(demand, np.ones((len(shifts), 1)), shifts, np.ones((len(shifts), 1)))

    def select_scenario(self, index: int) -> Self:
        """Return the scenario at `index` alone."""
        return replace(
            self,
            volume_factor=self.volume_factor[[index]],
            valuation_shift=self.valuation_shift[[index]],
            sensitivity_factor=self.sensitivity_factor[[index]],
        )

    def predict_demand(self, prices: FloatArray, selection: tuple[IntArray, ChoiceSets] | None = None) -> FloatArray:
        """Return the expected outcomes, of shape (scenarios, rows). `selection` is a result of `select_sets`."""
        indices, sets = selection or (slice(None), self.demand.customers.sets)
        means = self.volume_factor * sets.compute_probabilities(self._predict_solo_demand(prices, indices))
        return (
            means / np.maximum(sets.sum_by_row(means), 1.0) if self.demand.noise.outcome_type == "purchase" else means
        )

    def predict_profits(self, prices: FloatArray) -> FloatArray:
        """Return each row's expected profit at `prices`, with the shape (scenarios, rows)."""
        return self.demand.customers.compute_margins(prices) * self.predict_demand(prices)

    def compute_moments(self, prices: FloatArray) -> ProfitMoments:
        """Return the moments of the profit per customer at `prices`."""
        customers, noise, means = self.demand.customers, self.demand.noise, self.predict_demand(prices)
        margins, sets, weights = customers.compute_margins(prices), customers.sets, customers.set_weights
        if noise.outcome_type == "purchase":
            noise_variances, sale_rate = sets.compute_variances(margins, means), means @ customers.weights
        else:
            noise_variances = margins**2 * noise.compute_variances(means)
            sale_rate = np.full(len(self), np.mean(self.demand.source.observations.outcome != 0))
        profits = sets.sum_by_set(margins * means)
        mean = profits @ weights
        explained_variance = (profits - mean[:, None]) ** 2 @ weights
        variance = explained_variance + noise_variances @ weights + self.demand.residual_variance
        return ProfitMoments(mean + self.demand.residual_profit, variance, explained_variance, sale_rate)

    def compute_optimal_profits(self) -> FloatArray:
        """Return each scenario's profit per customer if every customer gets their most profitable allowed prices."""
        customers = self.demand.customers
        prices = (
            self._search_set_prices() if customers.sets.has_competition else self._search_prices(self.predict_profits)
        )
        return np.asarray(self.predict_profits(prices) @ customers.weights + self.demand.residual_profit)

    def _predict_solo_demand(self, prices: FloatArray, indices: IntArray | slice = slice(None)) -> FloatArray:
        """Return the outcomes of the rows at `indices`, if each were offered alone, before `volume_factor`."""
        pivot = self.demand.mean_position
        offsets = self.demand.compute_positions(prices, indices) - self.valuation_shift[:, indices] - pivot
        return self.demand.interpolate_demand(pivot + self.sensitivity_factor * offsets, indices)

    def _search_set_prices(self) -> FloatArray:
        """Return the best joint prices, by the fixed-point iteration of `tldp_core.pricing.choice_sets`."""
        customers, set_values = self.demand.customers, np.zeros(self.valuation_shift.shape)

        def compute_scores(set_values: FloatArray, prices: FloatArray) -> FloatArray:
            return (customers.compute_margins(prices) - set_values) * compute_odds(self._predict_solo_demand(prices))

        for _ in range(_FIXED_POINT_ITERATIONS):
            prices = self._search_prices(partial(compute_scores, set_values))
            probabilities = customers.sets.compute_probabilities(self._predict_solo_demand(prices))
            set_values = customers.sets.sum_by_row(customers.compute_margins(prices) * probabilities)
        return prices

    def _search_prices(self, compute_scores: Callable[[FloatArray], FloatArray]) -> FloatArray:
        """Return the allowed price with the highest score for each scenario and row."""
        grid, allowed = self.demand.customers.market.price.grid, self.demand.customers.allowed
        best_scores, best_fractions = np.full(self.valuation_shift.shape, -np.inf), np.zeros(self.valuation_shift.shape)

        def convert_to_prices(fractions: FloatArray) -> FloatArray:
            offsets = np.rint(fractions * (allowed.max_index - allowed.min_index)).astype(np.int64)
            return grid.get_prices(allowed.min_index + offsets)

        def evaluate_fractions(fractions: FloatArray) -> None:
            scores = compute_scores(convert_to_prices(fractions))
            np.copyto(best_fractions, fractions, where=scores > best_scores)
            np.maximum(best_scores, scores, out=best_scores)

        for fraction in np.linspace(0, 1, _COARSE_PRICE_COUNT):
            evaluate_fractions(np.array([fraction]))
        for step in 0.5 ** np.arange(1, _BISECTION_COUNT + 1) / (_COARSE_PRICE_COUNT - 1):
            for fractions in (best_fractions - step, best_fractions + step):
                evaluate_fractions(fractions.clip(0, 1))
        return convert_to_prices(best_fractions)


class SourceComparison(NamedTuple):
    """How the sources differ from each other.

    Attributes:
        profits: Each source's profit per customer at the launch's first prices.
        weights: Each source's fraction of the scenarios, which is lower for an imprecise one.
        prior_factor: `own_history_factor` or 1.
        sum_of_squares: The sources' squared deviations in log profit, in units of the variance under the prior.
    """

    profits: FloatArray
    weights: FloatArray
    prior_factor: float
    sum_of_squares: float

    @property
    def effective_count(self) -> float:
        return float(1 / (self.weights @ self.weights))

    @property
    def degrees_of_freedom(self) -> float:
        return PRIOR.degrees_of_freedom + self.effective_count - 1

    @property
    def difference_scale(self) -> float:
        """The posterior scale of a market's deviation, as a multiple of the standard deviations in `PRIOR`."""
        variance = (PRIOR.degrees_of_freedom + self.sum_of_squares) / self.degrees_of_freedom
        return self.prior_factor * float(np.sqrt(variance))


def compare_sources(demands: Sequence[SourceDemand], prices: Sequence[FloatArray]) -> SourceComparison:
    """Compare the profits of `demands`, each at its entry in `prices`."""
    lower, profits, upper = np.transpose(
        [
            Scenarios.from_demand(demand, [-PRIOR.valuation_std, 0, PRIOR.valuation_std]).compute_moments(each).mean
            for demand, each in zip(demands, prices, strict=True)
        ]
    )
    prior_factor = PRIOR.own_history_factor if all(demand.source.is_target_history for demand in demands) else 1.0
    valuation_effect = (upper - lower).sum() / 2 / (np.abs(profits).sum() or 1.0)
    prior_variance = prior_factor**2 * (PRIOR.volume_std**2 + valuation_effect**2)
    precisions = 1 / (prior_variance + np.array([demand.volume_error for demand in demands]) ** 2)
    weights = precisions / precisions.sum()
    log_profits = np.log(np.maximum(profits, _MIN_RELATIVE_PROFIT * np.abs(profits).max() or 1.0))
    variance = weights @ (log_profits - weights @ log_profits) ** 2
    return SourceComparison(profits, weights, prior_factor, float(variance / (weights @ weights) / prior_variance))


def draw_scenarios(
    demand: SourceDemand, weight: float, comparison: SourceComparison, rng: np.random.Generator
) -> Scenarios:
    """Return the fraction `weight` of all scenarios, as antithetic pairs of deformations of `demand`."""
    pair_count, source_count = max(round(weight * SCENARIO_COUNT / 2), 1), comparison.effective_count
    chi_squares = rng.chisquare(comparison.degrees_of_freedom, (pair_count, 1))
    variances = (PRIOR.degrees_of_freedom + comparison.sum_of_squares) / chi_squares
    # The market deviates from the sources' mean with the variance `variances * (1 + 1 / source_count)`. The choice
    # between the sources already contributes their own variance to that.
    remainders = variances * (1 + 1 / source_count) - comparison.sum_of_squares / source_count
    distances = comparison.prior_factor * np.sqrt(np.maximum(remainders, variances / source_count))
    distances = np.tile(np.minimum(distances, PRIOR.max_distance), (2, 1))
    covariates = _standardize_covariates(demand.customers.rows.covariates)
    draws = rng.normal(size=(pair_count, 3 + covariates.shape[1]))
    volume_draws, valuation_draws, sensitivity_draws, segment_draws = np.hsplit(np.vstack([draws, -draws]), [1, 2, 3])
    volume_stds = np.hypot(PRIOR.volume_std * distances, demand.volume_error)
    valuation_stds = PRIOR.valuation_std * distances
    segment_stds = np.hypot(PRIOR.segment_std * distances, demand.segment_error)
    # Subtracting half of each variance gives a factor the mean 1, so that uncertainty does not raise the forecast.
    valuation_shifts = valuation_stds * valuation_draws - valuation_stds**2 / 2
    return Scenarios(
        demand=demand,
        volume_factor=np.exp(volume_stds * volume_draws - volume_stds**2 / 2),
        valuation_shift=valuation_shifts + segment_stds * (segment_draws @ covariates.T),
        sensitivity_factor=np.exp(
            np.hypot(PRIOR.sensitivity_std * distances, demand.sensitivity_error) * sensitivity_draws
        ),
    )


def _standardize_covariates(covariates: FloatArray) -> FloatArray:
    """Return centered columns whose variances sum to at most 1."""
    columns = np.nan_to_num(covariates)
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    return np.asarray((columns - columns.mean(axis=0)) / (columns.std(axis=0) * np.sqrt(columns.shape[1])))
