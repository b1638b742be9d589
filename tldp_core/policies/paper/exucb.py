"""Explore-then-UCB (Luo, Sun and Liu 2022), with the constants of the TLDP paper's experiments.

Episodes double in length. Each starts with an exploration phase of uniform random prices, from which least squares
estimates the coefficients of a linear valuation. In the rest of the episode, an upper confidence bound (UCB) selects
the price's offset from that valuation, among equal-width bins.
"""

import math
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray, KeyArray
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

_EPISODES_PER_HORIZON = 10
_EXPLORATION_EXPONENT = 2 / 3
"""An episode of n rounds explores for n to this power."""
_BIN_COUNT_FACTOR, _BIN_COUNT_EXPONENT = 20, 1 / 6
"""A UCB phase of n rounds has factor * n^exponent bins, and at most `_MAX_BIN_COUNT`."""
_MAX_BIN_COUNT = 2000
_BIN_RIDGE_PENALTY = 0.1
_REGRESSION_RIDGE_PENALTY = 1e-6
"""Keeps the normal equations solvable when an exploration phase has fewer rounds than coefficients."""
_BETA_DIVISOR = 40
"""Shrinks the theoretical confidence parameter beta."""
_UNOBSERVED_BIN_UCB = 1e9
"""Exceeds the UCB of every bin that has an observation."""
_EPISODE_LENGTH, _EXPLORATION_LENGTH, _BIN_COUNT, _ROUND_INDEX = range(4)


class Episode(NamedTuple):
    """The state of the current episode. Prices are normalized and rewards are scaled.

    Attributes:
        counters: Indexed by `_EPISODE_LENGTH`, `_EXPLORATION_LENGTH`, `_BIN_COUNT` and `_ROUND_INDEX`.
        gram_matrix: The exploration phase's sum of outer products of (1, covariates, reward / price).
        theta: The valuation's coefficient for each covariate.
        observation_count: The number of observations in each bin.
        squared_price_sum: The sum of squared prices in each bin.
        reward_sum: The sum of rewards in each bin, each multiplied by its price if `is_price_weighted`.
        is_price_weighted: A one-element array; see `ExUcbPolicy`.
    """

    counters: IntArray
    gram_matrix: FloatArray
    theta: FloatArray
    observation_count: FloatArray
    squared_price_sum: FloatArray
    reward_sum: FloatArray
    is_price_weighted: BoolArray


class ExUcbPolicy(BaselinePolicy):
    """The `exucb` policy.

    Luo et al. weight each reward by its price, so that a bin's mean estimates its demand. The TLDP paper's experiments
    omit the weight, which biases the policy toward low prices; `is_price_weighted=False` reproduces them.
    """

    model: Episode

    def __init__(self, config: PolicyConfig, *, is_price_weighted: bool = True) -> None:
        super().__init__(config)
        covariate_count = len(config.level_counts)
        self.model = Episode(
            counters=np.zeros(4, np.int64),
            gram_matrix=np.zeros((covariate_count + 2, covariate_count + 2)),
            theta=np.zeros(covariate_count),
            observation_count=np.zeros(_MAX_BIN_COUNT),
            squared_price_sum=np.zeros(_MAX_BIN_COUNT),
            reward_sum=np.zeros(_MAX_BIN_COUNT),
            is_price_weighted=np.array([is_price_weighted]),
        )
        _start_episode(self.model, math.ceil(config.constants.horizon / (2**_EPISODES_PER_HORIZON - 1)))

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
        episode, normalized_prices = self.model, normalize_prices(self.config.price_grid, prices).clip(0, 1)
        origin, bin_width = _compute_bin_layout(episode, encode_as_numeric(covariates, self.config.level_counts))
        bins = np.minimum((normalized_prices - origin) // bin_width, episode.counters[_BIN_COUNT] - 1).astype(np.int64)
        precisions = _BIN_RIDGE_PENALTY + episode.squared_price_sum[bins]
        mean_rewards = normalized_prices * episode.reward_sum[bins] / precisions
        half_widths = compute_margin_of_error(episode.observation_count[bins])
        return convert_to_demand_curve(self.config, self.reward_scale, prices - unit_cost, mean_rewards, half_widths)


@compile_kernel
def _start_episode(episode: Episode, round_count: int) -> None:
    counters = episode.counters
    counters[_EPISODE_LENGTH], counters[_ROUND_INDEX] = round_count, 0
    counters[_EXPLORATION_LENGTH] = math.ceil(round_count**_EXPLORATION_EXPONENT)
    ucb_round_count = max(round_count - counters[_EXPLORATION_LENGTH], 1)
    counters[_BIN_COUNT] = min(math.ceil(_BIN_COUNT_FACTOR * ucb_round_count**_BIN_COUNT_EXPONENT), _MAX_BIN_COUNT)
    episode.gram_matrix[:] = episode.observation_count[:] = episode.squared_price_sum[:] = episode.reward_sum[:] = 0


@compile_kernel
def _compute_bin_layout(episode: Episode, covariates: FloatArray) -> tuple[float, float]:
    """Return the normalized price at which the first bin starts for `covariates`, and the bin width."""
    valuation = theta_l1_norm = 0.0
    for covariate, coefficient in zip(covariates, episode.theta):  # noqa: B905 (numba's zip has no `strict`)
        valuation += covariate * coefficient
        theta_l1_norm += abs(coefficient)
    return valuation - theta_l1_norm, (1 + 2 * theta_l1_norm) / episode.counters[_BIN_COUNT]


@compile_kernel
def select_price_index(
    episode: Episode, grid: PriceGrid, covariates: FloatArray, min_index: int, max_index: int, random_key: np.uint64
) -> int:
    """Return a price index from `min_index` to `max_index`: uniform while exploring, then that of the maximum UCB."""
    counters, _, _, observation_count, squared_price_sum, reward_sum, _ = episode
    selected_index, max_ucb = min_index + int(draw_uniform(random_key, 0) * (max_index - min_index + 1)), -np.inf
    if counters[_ROUND_INDEX] < counters[_EXPLORATION_LENGTH]:
        return selected_index
    bin_count, ucb_round_count = counters[_BIN_COUNT], counters[_EPISODE_LENGTH] - counters[_EXPLORATION_LENGTH]
    penalty = _BIN_RIDGE_PENALTY * bin_count
    log_term = 2 * math.log(ucb_round_count) + bin_count * math.log((penalty + counters[_ROUND_INDEX]) / penalty)
    beta = max(1.0, (math.sqrt(penalty) + math.sqrt(log_term)) ** 2) / _BETA_DIVISOR
    origin, bin_width = _compute_bin_layout(episode, covariates)
    for candidate_bin in range(bin_count):
        midpoint = origin + (candidate_bin + 0.5) * bin_width
        if not 0 < midpoint < 1:
            continue
        price_index = round_to_price_index(grid, midpoint)
        # On a coarse grid the rounded price may lie in another bin, which is the one that `update_model` updates.
        normalized_price = get_normalized_price(grid, price_index)
        bin_index = min(int((normalized_price - origin) / bin_width), bin_count - 1)
        precision = _BIN_RIDGE_PENALTY + squared_price_sum[bin_index]
        if observation_count[bin_index]:
            ucb = normalized_price * (reward_sum[bin_index] / precision + math.sqrt(beta / precision))
        else:
            # The random tie-break prevents concurrent open quotes from all selecting the same bin.
            ucb = _UNOBSERVED_BIN_UCB + draw_uniform(random_key, candidate_bin + 1)
        if min_index <= price_index <= max_index and ucb > max_ucb:
            selected_index, max_ucb = price_index, ucb
    return selected_index


@compile_kernel
def _update_gram_matrix(episode: Episode, covariates: FloatArray, response: float) -> None:
    row = np.ones(len(covariates) + 2)
    for i in range(len(covariates)):
        row[i + 1] = covariates[i]
    row[-1] = response
    for i in range(len(row)):
        for j in range(len(row)):
            episode.gram_matrix[i, j] += row[i] * row[j]


@compile_kernel
def _fit_valuation(episode: Episode) -> None:
    """Set `theta` to the least-squares coefficients of the exploration phase, without the intercept."""
    term_count = len(episode.theta) + 1
    normal_matrix = episode.gram_matrix[:term_count, :term_count] + _REGRESSION_RIDGE_PENALTY * np.eye(term_count)
    coefficients = np.linalg.solve(normal_matrix, episode.gram_matrix[:term_count, term_count])
    for i in range(term_count - 1):
        episode.theta[i] = coefficients[i + 1]


@compile_kernel
def update_model(episode: Episode, grid: PriceGrid, covariates: FloatArray, price: float, reward: float) -> None:
    """Add one observation with a scaled `reward`, and advance the round. A `price` outside the range is ignored."""
    counters, normalized_price = episode.counters, normalize_price(grid, price)
    if not 0 <= normalized_price <= 1:
        return
    if counters[_ROUND_INDEX] >= counters[_EXPLORATION_LENGTH]:
        origin, bin_width = _compute_bin_layout(episode, covariates)
        bin_index = min(int((normalized_price - origin) / bin_width), counters[_BIN_COUNT] - 1)
        episode.observation_count[bin_index] += 1
        episode.squared_price_sum[bin_index] += normalized_price * normalized_price
        episode.reward_sum[bin_index] += normalized_price * reward if episode.is_price_weighted[0] else reward
    elif normalized_price > 0:
        _update_gram_matrix(episode, covariates, reward / normalized_price)
    counters[_ROUND_INDEX] += 1
    if counters[_ROUND_INDEX] == counters[_EPISODE_LENGTH]:
        _start_episode(episode, 2 * counters[_EPISODE_LENGTH])
    elif counters[_ROUND_INDEX] == counters[_EXPLORATION_LENGTH]:
        _fit_valuation(episode)


@compile_kernel
def _select_price_indices(
    episode: Episode, grid: PriceGrid, covariates: FloatArray, min_index: IntArray, max_index: IntArray, keys: KeyArray
) -> IntArray:
    price_indices = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        price_indices[i] = select_price_index(episode, grid, covariates[i], min_index[i], max_index[i], keys[i])
    return price_indices


@compile_kernel
def _add_rows(
    episode: Episode,
    grid: PriceGrid,
    scale: FloatArray,
    covariates: FloatArray,
    prices: FloatArray,
    rewards: FloatArray,
) -> None:
    for i in range(len(covariates)):
        update_model(episode, grid, covariates[i], prices[i], calibrate_and_scale_reward(scale, rewards[i]))
