"""The default policy: a demand estimator with transfer, a price optimizer, and a refit schedule.

All training happens in `refit`. Between refits, `add_observations` only updates a CUSUM that can bring the next refit
forward. docs/guided.md has the equations.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from tldp_core.arrays import FloatArray, KeyArray, NamedArrays
from tldp_core.blas import limit_blas_threads
from tldp_core.demand import ensemble, item_training
from tldp_core.demand.change_detection import Cusum
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.model import FittedModel
from tldp_core.demand.residual_cells import list_partition_cells
from tldp_core.demand.serialization import deserialize_tuple, serialize_tuple
from tldp_core.demand.training_data import DemandSpec, create_training_data
from tldp_core.demand.types import DemandCurve, PartitionCells
from tldp_core.observations import Observations, Source, concatenate_observations, create_empty_observations
from tldp_core.offers import Offers
from tldp_core.policies.base import MAX_CATALOGUE_REFIT_OBSERVATIONS, MAX_REFIT_OBSERVATIONS, PolicyConfig, SourceReport
from tldp_core.policies.refit import SETTINGS, RefitState, train_members
from tldp_core.policies.source_statistics import build_source_reports, create_statistics, update_statistics
from tldp_core.policies.transfer import MIN_TRANSFER_ROWS
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.optimizer import PriceOptimizer
from tldp_core.pricing.price_support import (
    create_cold_start_support,
    estimate_price_support,
    extend_item_support,
    extend_price_support,
)
from tldp_core.random import sample_row_indices


class GuidedPolicy:
    """Thompson sampling from an ensemble of demand models; see `Policy` for the methods."""

    uses_recent_only: ClassVar[bool] = True

    def __init__(
        self, config: PolicyConfig, estimator: DemandEstimator, state: RefitState, observation_count: int = 0
    ) -> None:
        self._config, self._observation_count = config, observation_count
        self._install_fit(estimator, state)

    def _install_fit(self, estimator: DemandEstimator, state: RefitState) -> None:
        self._estimator, self._state, self._cusum, config = estimator, state, Cusum(), self._config
        self._optimizer = PriceOptimizer(estimator, config.price_grid, state.support, explores=config.explores)
        self._mean_optimizer = PriceOptimizer(estimator, config.price_grid, state.support, explores=False)

    @classmethod
    def from_sources(cls, config: PolicyConfig, sources: Sequence[Source]) -> Self:
        spec, no_observations = _create_demand_spec(config), create_empty_observations(len(config.level_counts))
        sources = [_sample_source(source) for source in sources]
        with limit_blas_threads():
            statistics = create_statistics(config, sources)
        history = concatenate_observations([no_observations, *(source.observations for source in sources)])
        support = estimate_price_support(create_training_data(spec, history))
        owner_price = 1.0 if spec.is_relative else config.baseline_price or 0.0
        has_owner_prices = len(history) > 0 or owner_price > 0
        if not len(history) and has_owner_prices:
            support = create_cold_start_support(owner_price / spec.reference_price, spec.min_relative_price)
        state = RefitState(support, statistics, SETTINGS.cusum_threshold)
        return cls(config, DemandEstimator.from_sources(spec, sources, has_owner_prices=has_owner_prices), state)

    @classmethod
    def from_state(cls, config: PolicyConfig, state: NamedArrays, load_sources: Callable[[], Sequence[Source]]) -> Self:
        estimator = DemandEstimator.from_arrays(_create_demand_spec(config), state)
        refit_state = deserialize_tuple(RefitState, state["refit_state"])
        policy = cls(config, estimator, refit_state, int(state["observation_count"]))
        policy._cusum = Cusum(*state["cusum"].tolist())
        return policy

    def export_state(self) -> NamedArrays:
        return {
            "observation_count": np.array(self._observation_count),
            "cusum": np.array(self._cusum),
            "refit_state": serialize_tuple(self._state),
            **self._estimator.to_arrays(),
        }

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        return self._optimizer.select_prices(batch)

    def select_optimal_prices(self, batch: PricingBatch) -> PriceDecision:
        return self._mean_optimizer.select_prices(batch)

    def predict_demand(self, offers: Offers, prices: FloatArray) -> FloatArray:
        return self._estimator.predict_demand(offers, prices)

    def sample_demand(self, offers: Offers, prices: FloatArray, random_key: KeyArray) -> FloatArray:
        return self._optimizer.sample_demand(offers, prices, random_key)

    def find_supported_prices(self, offers: Offers) -> tuple[FloatArray, FloatArray]:
        return self._optimizer.find_supported_prices(offers)

    @property
    def max_refit_observations(self) -> int:
        return MAX_CATALOGUE_REFIT_OBSERVATIONS if self._is_catalogue else MAX_REFIT_OBSERVATIONS

    def add_observations(self, observations: Observations) -> None:
        self._observation_count += len(observations)
        self._cusum = self._estimator.update_cusum(self._cusum, observations)

    def is_refit_due(self) -> bool:
        return self._is_refit_scheduled() or self._has_cusum_alarm() or self._is_item_update_due()

    def refit(
        self,
        sources: Sequence[Source],
        recent_observations: Observations,
        open_observations: Observations | None = None,
    ) -> None:
        if open_observations is None:
            open_observations = recent_observations.select_rows(slice(0))
        if not len(recent_observations) + len(open_observations):
            return
        with limit_blas_threads():
            if (
                self._is_catalogue
                and not self._is_refit_scheduled(len(open_observations))
                and not self._has_cusum_alarm()
            ):
                cusum = self._cusum
                self._install_fit(*self._compute_item_update(recent_observations, open_observations))
                self._cusum = cusum
                return
            policy = self._replay_refits(recent_observations)
            estimator, state = policy._compute_refit(recent_observations, open_observations)
            interval = min(max(state.comparison_count / 2, MIN_TRANSFER_ROWS), ensemble.SETTINGS.max_training_rows)
            if self._observation_count - state.comparison_count >= interval and len(recent_observations):
                latest = recent_observations.select_rows(slice(-SETTINGS.comparison_rows, None))
                statistics = update_statistics(state.source_statistics, self._config, estimator, sources, latest)
                state = state._replace(comparison_count=self._observation_count, source_statistics=statistics)
        self._install_fit(estimator, state)

    def predict_curve(self, covariates: FloatArray, unit_cost: float, prices: FloatArray) -> DemandCurve:
        curve = self.predict_interval(Offers(covariates.reshape(1, -1)), prices[None])
        return DemandCurve(*(values[0] for values in curve))

    def predict_interval(self, offers: Offers, prices: FloatArray) -> DemandCurve:
        curves = np.array(self._estimator.predict_interval(offers, prices))
        if self._config.outcome_type != "revenue":
            # A residual correction may increase with the price. Average the lower and upper decreasing envelopes.
            order = np.argsort(prices, axis=1)[None]
            ascending = np.take_along_axis(curves, order, axis=2)
            lower_envelope = np.minimum.accumulate(ascending, axis=2)
            upper_envelope = np.maximum.accumulate(ascending[..., ::-1], axis=2)[..., ::-1]
            np.put_along_axis(curves, order, (lower_envelope + upper_envelope) / 2, axis=2)
        return DemandCurve(*curves)

    def get_source_reports(self) -> list[SourceReport]:
        return build_source_reports(self._state.source_statistics, self._estimator)

    def get_partition_cells(self) -> PartitionCells:
        return list_partition_cells(self._estimator.best_model.cells, self._config.level_counts)

    @property
    def _new_observation_count(self) -> int:
        return self._observation_count - self._state.refit_count

    @property
    def _is_catalogue(self) -> bool:
        return self._estimator.spec.is_relative or bool(len(self._state.support.item_keys))

    def _is_refit_scheduled(self, open_count: int = 0) -> bool:
        state = self._state
        interval = SETTINGS.growth_fraction * (state.fitted_row_count - state.change_point_count)
        new_count = max(self._new_observation_count, self._observation_count + open_count - state.fitted_row_count)
        return new_count >= min(max(interval, SETTINGS.min_interval), SETTINGS.max_interval)

    def _is_item_update_due(self) -> bool:
        item_count, fit_count = len(self._state.support.item_keys), self._state.item_fit_count
        interval = max(SETTINGS.item_growth_fraction * fit_count, item_count / SETTINGS.items_per_observation)
        return bool(item_count) and self._observation_count - fit_count >= min(
            max(interval, SETTINGS.min_interval), SETTINGS.max_interval
        )

    def _has_cusum_alarm(self) -> bool:
        return self._new_observation_count >= SETTINGS.min_interval and self._cusum.peak > self._state.cusum_threshold

    def _replay_refits(self, observations: Observations) -> "GuidedPolicy":
        """Return the policy after the intermediate refits that a long run of new `observations` skipped.

        Each price depended on the outcomes before it. In one fit to all rows, a shift in demand and the prices that
        followed it can look like demand that does not depend on the price.
        """
        first_count = self._observation_count - len(observations)
        start_count = max(self._state.refit_count, first_count)

        def compute_interval(state: RefitState) -> float:
            row_count = state.refit_count - max(state.change_point_count, first_count)
            growth = max(row_count / SETTINGS.replay_growth_divisor, row_count - SETTINGS.replay_warmup_rows)
            return max(growth, SETTINGS.min_replay_interval)

        if self._observation_count - start_count <= 2 * compute_interval(self._state):
            return self
        policy = GuidedPolicy(self._config, self._estimator, self._state._replace(refit_count=start_count), start_count)
        for start in range(start_count - first_count, len(observations), SETTINGS.min_interval):
            if policy._has_cusum_alarm() or policy._new_observation_count >= compute_interval(policy._state):
                policy._install_fit(*policy._compute_refit(observations.select_rows(slice(start))))
            policy.add_observations(observations.select_rows(slice(start, start + SETTINGS.min_interval)))
        return policy

    def _compute_refit(
        self, observations: Observations, open_observations: Observations | None = None
    ) -> tuple[DemandEstimator, RefitState]:
        open_count = len(open_observations or ())
        if open_observations:
            observations = concatenate_observations([observations, open_observations])
        data = create_training_data(self._estimator.spec, observations)
        count = self._observation_count
        state = self._state._replace(refit_count=count, fitted_row_count=count + open_count, item_fit_count=count)
        members, state = train_members(self._estimator.members, state, data, observations.is_policy_price)
        has_new_change_point = state.change_point_count != self._state.change_point_count
        if self._has_cusum_alarm() and not self._is_refit_scheduled() and not has_new_change_point:
            threshold = 2 * state.cusum_threshold
        else:
            threshold = max(state.cusum_threshold / 2, SETTINGS.cusum_threshold)
        state = state._replace(cusum_threshold=threshold, support=extend_price_support(state.support, data))
        return DemandEstimator(self._estimator.spec, members), state

    def _compute_item_update(
        self, observations: Observations, open_observations: Observations
    ) -> tuple[DemandEstimator, RefitState]:
        """Update the item effects with the observations since their last update, keeping the shared coefficients."""
        spec, new_count = self._estimator.spec, self._observation_count - self._state.item_fit_count
        new_data = create_training_data(
            spec, observations.select_rows(slice(max(len(observations) - new_count, 0), None))
        )
        open_data = create_training_data(spec, open_observations)

        def update_model(model: FittedModel) -> FittedModel:
            return item_training.set_open_rows(item_training.add_closed_rows(model, new_data), open_data)

        support = extend_item_support(extend_item_support(self._state.support, new_data), open_data)
        state = self._state._replace(item_fit_count=self._observation_count, support=support)
        return DemandEstimator(spec, ensemble.map_weighted_models(self._estimator.members, update_model)), state


def _create_demand_spec(config: PolicyConfig) -> DemandSpec:
    grid, relative_bounds = config.price_grid, config.relative_bounds
    bounds = relative_bounds or (grid.min_price, grid.max_price)
    return DemandSpec(config.outcome_type, config.level_counts, *bounds, is_relative=bool(relative_bounds))


def _sample_source(source: Source) -> Source:
    if len(source.observations) <= SETTINGS.max_source_rows or source.observations.item_key is not None:
        return source
    rows = sample_row_indices(len(source.observations), SETTINGS.max_source_rows)
    return replace(source, observations=source.observations.select_rows(rows))
