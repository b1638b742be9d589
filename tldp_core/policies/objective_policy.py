"""The `guided` policy with the owner's objective: reported profit, a `Goal`, and monotonic covariates.

Callers pass the objective of price minus cost, and this layer replaces it. docs/objectives.md describes the methods.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from tldp_core.arrays import FloatArray, KeyArray, NamedArrays
from tldp_core.blas import limit_blas_threads
from tldp_core.demand.serialization import deserialize_tuple, serialize_tuple
from tldp_core.observations import Observations, Source, create_empty_observations
from tldp_core.offers import Offers
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.policies.reference import create_reference_batch, select_reference_rows
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.goal import Goal
from tldp_core.pricing.monotonicity import MonotonicKnots, fit_monotonic_knots, select_monotonic_prices
from tldp_core.pricing.objective import Objective
from tldp_core.pricing.sale_rate import SaleRateSolution, solve_multiplier
from tldp_core.pricing.sale_value import SaleValueModel, fit_sale_value
from tldp_core.random import sample_row_indices

_SALE_RATE_ROWS = 1_000
"""The number of prices in one evaluation of the sale rate. With monotonic covariates it is a quarter of this."""
_CALIBRATION_ROWS = 10_000
_CALIBRATION_PRIOR_SALES = 50
_RATE_MARGIN_STDS = 0.5
"""A minimum sale rate is exceeded by this many standard errors, so that it is met more often than not."""


class ObjectivePolicy(GuidedPolicy):
    """A `GuidedPolicy` whose prices maximise the owner's objective.

    Attributes:
        sale_rate: The multiplier of `Goal.min_sale_rate`.
    """

    sale_rate = SaleRateSolution()
    _sale_value: SaleValueModel | None = None
    _monotonic_knots: MonotonicKnots | None = None

    @classmethod
    def from_sources(cls, config: PolicyConfig, sources: Sequence[Source]) -> Self:
        policy = super().from_sources(config, _convert_sources(config, sources))
        policy._fit_objective(sources, create_empty_observations(len(config.level_counts)))
        return policy

    @classmethod
    def from_state(cls, config: PolicyConfig, state: NamedArrays, load_sources: Callable[[], Sequence[Source]]) -> Self:
        policy = super().from_state(config, state, load_sources)
        if "sale_rate" in state:
            policy.sale_rate = deserialize_tuple(SaleRateSolution, state["sale_rate"])
        if "sale_value" in state:
            policy._sale_value = deserialize_tuple(SaleValueModel, state["sale_value"])
        if any(config.monotonic_directions):
            policy._monotonic_knots = deserialize_tuple(MonotonicKnots, state["monotonic_knots"])
        return policy

    def export_state(self) -> NamedArrays:
        parts = {
            "sale_rate": self.sale_rate if self._config.goal.min_sale_rate else None,
            "sale_value": self._sale_value,
            "monotonic_knots": self._monotonic_knots,
        }
        return {**super().export_state(), **{key: serialize_tuple(part) for key, part in parts.items() if part}}

    @property
    def is_cold_start(self) -> bool:
        """True if the demand model has no information yet."""
        return self._estimator.best_model.is_cold_start

    @property
    def fit_id(self) -> int:
        """A number that changes with each refit on new observations."""
        return self._state.refit_count

    def refit(
        self,
        sources: Sequence[Source],
        recent_observations: Observations,
        open_observations: Observations | None = None,
    ) -> None:
        config = self._config
        super().refit(
            _convert_sources(config, sources),
            _convert_outcomes(config, recent_observations),
            open_observations and _convert_outcomes(config, open_observations),
        )
        self._fit_objective(sources, recent_observations)

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        return self.apply_monotonicity(self._select_explored_prices, batch)

    def select_optimal_prices(self, batch: PricingBatch) -> PriceDecision:
        return self.apply_monotonicity(self._select_mean_prices, batch)

    def adjust_objective(
        self,
        offers: Offers,
        profit: Objective,
        *,
        tax_rate: FloatArray | None = None,
        random_key: KeyArray | None = None,
    ) -> Objective:
        """Return what the prices of `offers` maximise, given the objective `profit` of price minus cost.

        Args:
            offers: The offers.
            profit: Its `unit_cost` includes tax, and must not include an opportunity cost.
            tax_rate: The tax rate of each offer. None means the market's.
            random_key: If given, the value of a sale is a posterior sample, for exploration.
        """
        objective = self.predict_profit_objective(offers, profit, random_key)
        if (goal := self._config.goal) == Goal():
            return objective
        gross_factor = 1 + (self._config.tax_rate if tax_rate is None else tax_rate)
        return objective._replace(
            unit_cost=objective.unit_cost - goal.sale_value * gross_factor - self.sale_rate.multiplier,
            revenue_factor=objective.revenue_factor + goal.revenue_weight,
        )

    def predict_profit_objective(
        self, offers: Offers, profit: Objective, random_key: KeyArray | None = None
    ) -> Objective:
        """Return the part of `adjust_objective` that is expected profit, without the market's `Goal`."""
        if self._sale_value is None:
            return profit
        return self._sale_value.adjust_objective(offers, profit, random_key if self._config.explores else None)

    def adjust_batch(self, batch: PricingBatch, *, explores: bool = False) -> PricingBatch:
        """Return `batch` with the result of `adjust_objective`, less its opportunity cost, as its objective."""
        objective = self.adjust_objective(
            batch.offers, batch.objective, tax_rate=batch.tax_rate, random_key=batch.random_key if explores else None
        )
        if batch.opportunity_cost is not None:
            objective = objective._replace(unit_cost=objective.unit_cost + batch.opportunity_cost)
        return batch if objective is batch.objective else batch._replace(objective=objective, opportunity_cost=None)

    def apply_monotonicity(
        self, select_prices: Callable[[PricingBatch], PriceDecision], batch: PricingBatch
    ) -> PriceDecision:
        """Return `select_prices(batch)`, made monotonic by `select_monotonic_prices` if the config requires it."""
        if self._monotonic_knots is None:
            return select_prices(batch)
        return select_monotonic_prices(select_prices, batch, self._config.monotonic_directions, self._monotonic_knots)

    def _select_mean_prices(self, batch: PricingBatch) -> PriceDecision:
        return super().select_optimal_prices(self.adjust_batch(batch))

    def _select_explored_prices(self, batch: PricingBatch) -> PriceDecision:
        decision = super().select_prices(self.adjust_batch(batch))
        if self._sale_value is None or not self._config.explores:
            return decision
        explored = super().select_prices(self.adjust_batch(batch, explores=True))
        return decision._replace(price_index=explored.price_index)

    def _fit_objective(self, sources: Sequence[Source], observations: Observations) -> None:
        config = self._config
        if config.outcome_type != "revenue":
            with limit_blas_threads():
                self._sale_value = fit_sale_value(
                    observations, sources, config.level_counts, is_relative=bool(config.relative_bounds)
                )
        is_monotonic = any(config.monotonic_directions)
        if not is_monotonic and not config.goal.min_sale_rate:
            return
        rows = select_reference_rows(config, observations, sources)
        if is_monotonic:
            self._monotonic_knots = fit_monotonic_knots(
                config.monotonic_directions, config.level_counts, rows.covariates
            )
        self.sale_rate = SaleRateSolution()
        if config.goal.min_sale_rate and len(rows) and not self.is_cold_start:
            rows = rows.select_rows(sample_row_indices(len(rows), _SALE_RATE_ROWS // (4 if is_monotonic else 1)))
            self.sale_rate = self._solve_sale_rate(rows, observations.select_rows(slice(-_CALIBRATION_ROWS, None)))

    def _solve_sale_rate(self, reference_rows: Observations, observations: Observations) -> SaleRateSolution:
        """`self.sale_rate.multiplier` must be 0. The predictions are calibrated on `observations`."""
        config, target = self._config, self._config.goal.min_sale_rate
        batch = create_reference_batch(config, reference_rows.offers, reference_rows.cost)
        predicted_sales = self.predict_demand(observations.offers, observations.price[:, None]).sum()
        calibration = (observations.outcome.sum() + _CALIBRATION_PRIOR_SALES) / (
            predicted_sales + _CALIBRATION_PRIOR_SALES
        )

        def predict_rate(multiplier: float) -> float:
            decision = self.select_prices(batch._replace(opportunity_cost=np.full(len(reference_rows), -multiplier)))
            prices = config.price_grid.get_prices(decision.price_index)
            return float(calibration * self.predict_demand(batch.offers, prices[:, None]).mean())

        prices = config.price_grid.get_prices(batch.max_index)[:, None]
        values = self.adjust_batch(batch).objective.compute_values(config.outcome_type, prices, np.ones(prices.shape))
        variance = target * (1 - target) if config.outcome_type == "purchase" else target
        margin = _RATE_MARGIN_STDS * math.sqrt(variance / max(len(observations), _SALE_RATE_ROWS))
        return solve_multiplier(predict_rate, target, margin, float(np.maximum(np.abs(values), prices).mean()))


def _convert_outcomes(config: PolicyConfig, observations: Observations) -> Observations:
    """In a revenue market, replace each outcome with its reported profit, which is then the predicted amount."""
    if config.outcome_type != "revenue" or observations.profit is None:
        return observations
    return replace(
        observations, outcome=np.where(np.isnan(observations.profit), observations.outcome, observations.profit)
    )


def _convert_sources(config: PolicyConfig, sources: Sequence[Source]) -> list[Source]:
    convert = partial(_convert_outcomes, config)
    return [replace(source, observations=convert(source.observations)) for source in sources]
