"""Transfer Learning for Dynamic Pricing: Algorithm 1 of Wang, Jiang, Zhao and Yu (ICML 2025, arXiv 2501.18836).

An upper-confidence-bound policy over balls in the joint space of covariates and price. A ball is initialised with the
source rows that it contains, and gets child balls once its observation count reaches a threshold. `docs/policies.md`
lists the equations and the extensions for a live market.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from tldp_core.arrays import FloatArray, IntArray, KeyArray, NamedArrays
from tldp_core.demand.types import DemandCurve
from tldp_core.jit import compile_kernel
from tldp_core.observations import Observations, Source, concatenate_observations, create_empty_observations
from tldp_core.policies.base import PartitionCells, PolicyConfig, SourceReport
from tldp_core.policies.paper.partition.balls import (
    ROOT_BALL,
    Partition,
    ZoomingParameters,
    allocate_partition,
    find_containing_balls,
    update_pre_indices,
)
from tldp_core.policies.paper.partition.source_tree import SourceTree, build_source_tree
from tldp_core.policies.paper.partition.space import AXIS_MIDPOINT, MISSING_COORDINATE, encode_points, normalize_prices
from tldp_core.policies.paper.partition.zooming import (
    ZoomingModel,
    compute_zooming_parameters,
    create_root_partition,
    select_price_index,
    update_model,
)
from tldp_core.policies.paper.rewards import (
    calibrate_and_scale_reward,
    compute_margin_of_error,
    convert_to_demand_curve,
    create_reward_scale,
    scale_rewards,
)
from tldp_core.policies.transfer import estimate_transfer_statistics
from tldp_core.price_grid import PriceGrid
from tldp_core.pricing.decision import PriceDecision, PricingBatch

_FIRST_REFIT_ROUND = 250
_REFIT_GROWTH_FACTOR = 4
"""The next refit is due when the round count has grown by this factor."""
_STATISTIC_NAMES = ("overlap", "kappa", "gamma")


@dataclass
class TldpPolicy:
    """The `tldp` policy.

    Attributes:
        transfer_statistics: One row of `_STATISTIC_NAMES` per source, and a last row for the pooled sources. NaN
            marks a value that is not estimated yet.
        horizon: The paper's n_Q. It doubles whenever `round_count` reaches it.
        round_count: The number of target observations added.
    """

    uses_recent_only: ClassVar[bool] = False

    config: PolicyConfig
    source_tree: SourceTree
    partition: Partition
    reward_scale: FloatArray
    transfer_statistics: FloatArray
    horizon: int
    round_count: int = 0
    next_refit_round: int = _FIRST_REFIT_ROUND

    def __post_init__(self) -> None:
        self._update_parameters()

    @property
    def model(self) -> ZoomingModel:
        return ZoomingModel(self.partition, self.source_tree, self.parameters)

    @classmethod
    def from_sources(cls, config: PolicyConfig, sources: Sequence[Source]) -> Self:
        source_tree, reward_scale = _index_sources(config, sources)
        statistics = _estimate_source_statistics(config, sources, np.empty((0, len(config.level_counts))))
        partition = create_root_partition(source_tree, config.price_grid)
        return cls(config, source_tree, partition, reward_scale, statistics, horizon=config.constants.horizon)

    @classmethod
    def from_state(cls, config: PolicyConfig, state: NamedArrays, load_sources: Callable[[], Sequence[Source]]) -> Self:
        partition = allocate_partition(len(config.level_counts) + 1)
        for name, column in partition._asdict().items():
            column[..., : state["size"][0]] = state[name]
        horizon, round_count, next_refit_round = state["counters"].tolist()
        return cls(
            config,
            source_tree=_index_sources(config, load_sources())[0],
            partition=partition,
            reward_scale=state["reward_scale"].copy(),
            transfer_statistics=state["transfer_statistics"],
            horizon=horizon,
            round_count=round_count,
            next_refit_round=next_refit_round,
        )

    def export_state(self) -> NamedArrays:
        ball_count = self.partition.size[0]
        return {name: column[..., :ball_count].copy() for name, column in self.partition._asdict().items()} | {
            "reward_scale": self.reward_scale.copy(),
            "transfer_statistics": self.transfer_statistics,
            "counters": np.array([self.horizon, self.round_count, self.next_refit_round]),
        }

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        price_indices = _select_price_indices(
            self.partition, self.parameters.c_i, batch.covariates, batch.min_index, batch.max_index, batch.random_key
        )
        return PriceDecision(price_indices, price_indices)

    def add_observations(self, observations: Observations) -> None:
        remaining_rounds = self.horizon - self.round_count
        if len(observations) > remaining_rounds:
            self.add_observations(observations.select_rows(slice(remaining_rounds)))
            self.add_observations(observations.select_rows(slice(remaining_rounds, None)))
            return
        rewards = observations.compute_rewards(self.config.outcome_type)
        _add_rows(
            self.partition,
            self.source_tree,
            self.parameters,
            self.config.price_grid,
            self.reward_scale,
            observations.covariates,
            observations.price,
            rewards,
        )
        self.round_count += len(rewards)
        if self.round_count == self.horizon:
            self.horizon *= 2
            self._update_parameters()

    def is_refit_due(self) -> bool:
        return self.round_count >= self.next_refit_round and len(self.source_tree.points) > 0

    def refit(self, sources: Sequence[Source], recent_observations: Observations) -> None:
        """Re-estimate kappa and gamma against the covariates of `recent_observations`."""
        self.transfer_statistics = _estimate_source_statistics(self.config, sources, recent_observations.covariates)
        self.next_refit_round = _REFIT_GROWTH_FACTOR * self.round_count
        self._update_parameters()

    def predict_curve(self, covariates: FloatArray, unit_cost: float, prices: FloatArray) -> DemandCurve:
        """Use, at each price, the mean reward of the containing ball that has the narrowest interval."""
        partition, balls = self.partition, find_containing_balls(self.partition, covariates)
        normalized_prices = normalize_prices(self.config.price_grid, prices).clip(0, 1)
        radii, counts = partition.radius[balls], np.maximum(partition.observation_count[balls], 1)
        half_widths = compute_margin_of_error(counts) + self.parameters.c_i * radii
        contains_price = np.abs(normalized_prices[:, None] - partition.center[-1, balls]) <= radii
        narrowest = np.where(contains_price, half_widths, np.inf).argmin(axis=1)
        mean_rewards = partition.reward_sum[balls] / counts
        return convert_to_demand_curve(
            self.config, self.reward_scale, prices - unit_cost, mean_rewards[narrowest], half_widths[narrowest]
        )

    def get_source_reports(self) -> list[SourceReport]:
        return [
            SourceReport(*(None if np.isnan(value) else value for value in row))
            for row in self.transfer_statistics[:-1].tolist()
        ]

    def get_partition_cells(self) -> PartitionCells:
        state = self.export_state()
        centers, level_counts = state["center"].T.copy(), np.array([*self.config.level_counts, 0])
        centers[centers == MISSING_COORDINATE] = np.nan
        centers = np.where(level_counts > 0, (centers + 0.5) / np.maximum(level_counts, 1), centers)
        centers[ROOT_BALL] = np.where(level_counts > 0, np.nan, AXIS_MIDPOINT)
        counts = state["observation_count"]
        return PartitionCells(centers, state["radius"], counts, state["reward_sum"] / np.maximum(counts, 1))

    def _update_parameters(self) -> None:
        constants = self.config.constants
        _, kappa, gamma = np.nan_to_num(self.transfer_statistics[-1], nan=1.0).tolist()
        self.parameters = compute_zooming_parameters(
            d=len(self.config.level_counts),
            n_q=self.horizon,
            n_p=len(self.source_tree.points),
            gamma=gamma if constants.gamma is None else constants.gamma,
            kappa=kappa if constants.kappa is None else constants.kappa,
            c_i=constants.c_i,
            c_r=constants.c_r,
        )
        update_pre_indices(self.partition, self.parameters)


def _pool_sources(config: PolicyConfig, sources: Sequence[Source]) -> Observations:
    if len(sources) == 1:
        return sources[0].observations
    empty_observations = create_empty_observations(len(config.level_counts))
    return concatenate_observations([empty_observations, *(source.observations for source in sources)])


def _index_sources(config: PolicyConfig, sources: Sequence[Source]) -> tuple[SourceTree, FloatArray]:
    """Return the tree of the source rows that are inside the price range, and the reward scale of those rows."""
    observations = _pool_sources(config, sources)
    points = encode_points(config.price_grid, observations.covariates, observations.price)
    rewards = observations.compute_rewards(config.outcome_type)
    is_in_range = (points[:, -1] >= 0) & (points[:, -1] <= 1)
    if not is_in_range.all():
        points, rewards = points[is_in_range], rewards[is_in_range]
    reward_scale = create_reward_scale(config, rewards)
    return build_source_tree(points, scale_rewards(reward_scale, rewards)), reward_scale


def _estimate_source_statistics(
    config: PolicyConfig, sources: Sequence[Source], target_covariates: FloatArray
) -> FloatArray:
    """Return the array described at `TldpPolicy.transfer_statistics`."""
    reports = [estimate_transfer_statistics(config, source.observations, target_covariates) for source in sources]
    if len(sources) == 1:
        reports.append(reports[0])
    else:
        reports.append(estimate_transfer_statistics(config, _pool_sources(config, sources), target_covariates))
    return np.array([[getattr(report, name) for name in _STATISTIC_NAMES] for report in reports], np.float64)


@compile_kernel
def _select_price_indices(
    partition: Partition, c_i: float, covariates: FloatArray, min_index: IntArray, max_index: IntArray, keys: KeyArray
) -> IntArray:
    price_indices = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        price_indices[i] = select_price_index(partition, c_i, covariates[i], min_index[i], max_index[i], keys[i])
    return price_indices


@compile_kernel
def _add_rows(
    partition: Partition,
    source_tree: SourceTree,
    parameters: ZoomingParameters,
    grid: PriceGrid,
    scale: FloatArray,
    covariates: FloatArray,
    prices: FloatArray,
    rewards: FloatArray,
) -> None:
    # Built here because numba dispatches on a nested tuple more slowly, which matters for single-row calls.
    model = ZoomingModel(partition, source_tree, parameters)
    for i in range(len(covariates)):
        update_model(model, grid, covariates[i], prices[i], calibrate_and_scale_reward(scale, rewards[i]))
