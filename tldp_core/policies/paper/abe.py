"""Adaptive Binning and Exploration (Chen and Gallego 2020), with the constants of the TLDP paper's experiments.

Each bin of the covariate space samples evenly spaced prices, its arms, in round-robin order. When its observation
count reaches a threshold, it is bisected on every axis, and its children search an interval around its best arm.
A bin at the maximum depth charges the midpoint of its interval.
"""

import math
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray, KeyArray
from tldp_core.demand.types import DemandCurve
from tldp_core.jit import compile_kernel
from tldp_core.observations import Observations
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.paper.baseline import BaselinePolicy
from tldp_core.policies.paper.partition.space import (
    encode_as_numeric,
    get_normalized_price,
    normalize_price,
    normalize_prices,
    round_to_price_index,
)
from tldp_core.policies.paper.rewards import (
    calibrate_and_scale_reward,
    compute_margin_of_error,
    convert_to_demand_curve,
)
from tldp_core.price_grid import PriceGrid
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.random import draw_uniform

_CONCAVITY_CONSTANT = 0.1
"""The constant M in Chen and Gallego's split threshold."""
_MIN_HORIZON = 3
"""The smallest horizon for which log(log(horizon)) is positive."""
_MAX_COORDINATE = 1 - 1e-12
"""Covariates are clipped to this value, so that 1 falls in the last bin."""
_LEAF_BIN = -1
"""The bin index that stands for any bin at the maximum depth."""


class BinTree(NamedTuple):
    """A complete tree without its leaves, which need no statistics. The children of bin `b` start at `b * 2^d + 1`.

    Attributes:
        split_threshold: For each depth, the observation count at which a bin splits.
        child_half_width: For each depth, the half-width of the normalized price interval of a bin's children.
        observation_count: Shape (bins, arms).
        reward_sum: Shape (bins, arms).
    """

    split_threshold: FloatArray
    child_half_width: FloatArray
    observation_count: FloatArray
    reward_sum: FloatArray


class AbePolicy(BaselinePolicy):
    """The `abe` policy."""

    model: BinTree

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        # Chen and Gallego's symbols: d is the covariate count, T the horizon and k the depth.
        d, log_t = len(config.level_counts), math.log(max(config.constants.horizon, _MIN_HORIZON))
        k = np.arange(int(log_t / ((d + 4) * math.log(2))))
        log_factor = log_t + math.log(log_t) - (d + 2) * k * math.log(2)
        shape = (sum(2 ** (d * depth) for depth in range(len(k))), math.ceil(log_t))
        self.model = BinTree(
            split_threshold=np.ceil(2.0 ** (4 * k + 15) / (_CONCAVITY_CONSTANT**2 * log_t**3) * log_factor),
            child_half_width=2.0 ** -(k + 2) * log_t,
            observation_count=np.zeros(shape),
            reward_sum=np.zeros(shape),
        )

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        covariates = encode_as_numeric(batch.covariates, self.config.level_counts)
        price_indices = _select_price_indices(
            self.model, self.config.price_grid, covariates, batch.min_index, batch.max_index, batch.random_key
        )
        return PriceDecision(price_indices, price_indices)

    def add_observations(self, observations: Observations) -> None:
        covariates = encode_as_numeric(observations.covariates, self.config.level_counts)
        rewards = observations.compute_rewards(self.config.outcome_type)
        _add_rows(self.model, self.config.price_grid, self.reward_scale, covariates, observations.price, rewards)

    def predict_curve(self, covariates: FloatArray, unit_cost: float, prices: FloatArray) -> DemandCurve:
        """Interpolate the arms of the root bin, the only bin that always spans the whole price range."""
        # The slices are empty, and sum to 0, when the horizon is too short for the tree to have a root.
        counts, reward_sums = self.model.observation_count[:1].sum(axis=0), self.model.reward_sum[:1].sum(axis=0)
        normalized_prices, arm_prices = normalize_prices(self.config.price_grid, prices), np.linspace(0, 1, len(counts))
        mean_rewards = np.interp(normalized_prices, arm_prices, reward_sums / np.maximum(counts, 1))
        half_widths = np.interp(normalized_prices, arm_prices, compute_margin_of_error(counts))
        return convert_to_demand_curve(self.config, self.reward_scale, prices - unit_cost, mean_rewards, half_widths)


@compile_kernel
def _find_bin(tree: BinTree, covariates: FloatArray) -> tuple[int, float, float]:
    """Return the index of the unsplit bin that contains `covariates`, and its normalized price interval."""
    split_threshold, child_half_width, observation_count, reward_sum = tree
    bin_index, lower, upper = 0, 0.0, 1.0
    for depth in range(len(split_threshold)):
        counts = observation_count[bin_index]
        if counts.sum() < split_threshold[depth]:
            return bin_index, lower, upper
        mean_rewards = np.where(counts > 0, reward_sum[bin_index] / counts, -np.inf)
        best_price = lower + (upper - lower) * mean_rewards.argmax() / (len(mean_rewards) - 1)
        lower, upper = max(best_price - child_half_width[depth], 0.0), min(best_price + child_half_width[depth], 1.0)
        for coordinate in covariates:
            bin_index = 2 * bin_index + int(min(coordinate, _MAX_COORDINATE) * 2 ** (depth + 1)) % 2
        bin_index += 1
    return _LEAF_BIN, lower, upper


@compile_kernel
def select_price_index(
    tree: BinTree, grid: PriceGrid, covariates: FloatArray, min_index: int, max_index: int, random_key: np.uint64
) -> int:
    """Return the price index, from `min_index` to `max_index`, of the arm with the fewest observations.

    Ties are broken at random, which approximates round-robin order without counting open quotes.
    """
    bin_index, lower, upper = _find_bin(tree, covariates)
    selected_index = min(max(round_to_price_index(grid, (lower + upper) / 2), min_index), max_index)
    if bin_index == _LEAF_BIN:
        return selected_index
    counts, min_count = tree.observation_count[bin_index], np.inf
    for arm in range(len(counts)):
        price_index = round_to_price_index(grid, lower + (upper - lower) * arm / (len(counts) - 1))
        jittered_count = counts[arm] + draw_uniform(random_key, arm)
        if min_index <= price_index <= max_index and jittered_count < min_count:
            selected_index, min_count = price_index, jittered_count
    return selected_index


@compile_kernel
def update_model(tree: BinTree, grid: PriceGrid, covariates: FloatArray, price: float, reward: float) -> None:
    """Add a scaled `reward` to the arm nearest to `price`. A `price` outside the grid's range is ignored."""
    bin_index, lower, upper = _find_bin(tree, covariates)
    normalized_price = normalize_price(grid, price)
    if bin_index == _LEAF_BIN or not 0 <= normalized_price <= 1:
        return
    counts, nearest_arm, min_distance = tree.observation_count[bin_index], 0, np.inf
    for arm in range(len(counts)):
        price_index = round_to_price_index(grid, lower + (upper - lower) * arm / (len(counts) - 1))
        distance = abs(get_normalized_price(grid, price_index) - normalized_price)
        # On a short ladder, several arms round to the same price.
        if distance < min_distance or (distance == min_distance and counts[arm] < counts[nearest_arm]):
            nearest_arm, min_distance = arm, distance
    counts[nearest_arm] += 1
    tree.reward_sum[bin_index, nearest_arm] += reward


@compile_kernel
def _select_price_indices(
    tree: BinTree, grid: PriceGrid, covariates: FloatArray, min_index: IntArray, max_index: IntArray, keys: KeyArray
) -> IntArray:
    return np.array(
        [select_price_index(tree, grid, covariates[i], min_index[i], max_index[i], keys[i]) for i in range(len(keys))]
    )


@compile_kernel
def _add_rows(
    tree: BinTree, grid: PriceGrid, scale: FloatArray, covariates: FloatArray, prices: FloatArray, rewards: FloatArray
) -> None:
    for i in range(len(covariates)):
        update_model(tree, grid, covariates[i], prices[i], calibrate_and_scale_reward(scale, rewards[i]))
