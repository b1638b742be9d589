"""The simulation loops that run a policy against simulated customers."""

from collections.abc import Callable, Sequence

import numpy as np

from tldp_core.arrays import FloatArray, IntArray, KeyArray
from tldp_core.jit import compile_kernel
from tldp_core.observations import Observations, Source
from tldp_core.policies import get_policy_class
from tldp_core.policies.base import MAX_REFIT_OBSERVATIONS, PaperConstants, PolicyConfig
from tldp_core.policies.paper import abe, exucb
from tldp_core.policies.paper.partition import zooming
from tldp_core.policies.paper.partition.space import encode_as_numeric
from tldp_core.policies.paper.rewards import calibrate_and_scale_reward
from tldp_core.policies.paper.tldp import TldpPolicy
from tldp_core.price_grid import PriceGrid, create_step_grid, get_price
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys

UNWEIGHTED_EXUCB = "exucb-unweighted"
"""The name, in `run_tabular_simulation`, of ExUCB as the paper's experiments implement it."""
_GUIDED_BATCH_SIZE = 20


def run_simulation(
    policy_name: str,
    config: PolicyConfig,
    sources: Sequence[Source],
    covariates: FloatArray,
    sample_outcomes: Callable[[slice, IntArray], FloatArray],
    *,
    batch_size: int,
) -> IntArray:
    """Return the price index for each row of `covariates`, updating the policy after every `batch_size` rows.

    `sample_outcomes(rows, price_indices)` returns the outcomes of one batch. Refits run when due, as in the service.
    """
    policy, round_count = get_policy_class(policy_name).from_sources(config, sources), len(covariates)
    price_indices, unit_costs = np.zeros(round_count, np.int64), np.full(round_count, config.default_cost)
    requests = PricingBatch(
        covariates,
        create_profit_objective(unit_costs),
        min_index=np.zeros(round_count, np.int64),
        max_index=np.full(round_count, config.price_grid.size - 1, np.int64),
        random_key=create_random_keys(config.seed, 0, round_count),
    )
    observations = Observations(
        covariates, np.empty(round_count), unit_costs, np.empty(round_count), np.ones(round_count, np.bool_)
    )
    for start in range(0, round_count, batch_size):
        rows = slice(start, start + batch_size)
        price_indices[rows] = policy.select_prices(requests.select_rows(rows)).price_index
        observations.price[rows] = config.price_grid.get_prices(price_indices[rows])
        observations.outcome[rows] = sample_outcomes(rows, price_indices[rows])
        policy.add_observations(observations.select_rows(rows))
        if policy.is_refit_due():
            recent_rows = slice(max(rows.stop - MAX_REFIT_OBSERVATIONS, 0), rows.stop)
            policy.refit(sources, observations.select_rows(recent_rows))
    return price_indices


def create_normalized_config(
    price_count: int, level_counts: tuple[int, ...], seed: int, constants: PaperConstants
) -> PolicyConfig:
    """Return the paper's setting: a `revenue` market with `price_count` evenly spaced prices from 0 to 1."""
    grid = create_step_grid(0, 1 / (price_count - 1), price_count)
    return PolicyConfig("revenue", grid, level_counts, seed=seed, constants=constants)


def run_tabular_simulation(
    policy_name: str, config: PolicyConfig, sources: Sequence[Source], covariates: FloatArray, reward_table: FloatArray
) -> IntArray:
    """Return the price indices for one horizon of a `revenue` market; `reward_table` has the shape (rounds, prices).

    The paper's policies update after every round, in a compiled loop. Other policies use `run_simulation`.
    """
    grid, keys = config.price_grid, create_random_keys(config.seed, 0, len(covariates))
    if policy_name == "tldp":
        tldp_policy = TldpPolicy.from_sources(config, sources)
        return _simulate_tldp(tldp_policy.model, grid, tldp_policy.reward_scale, covariates, keys, reward_table)
    numeric_covariates = encode_as_numeric(covariates, config.level_counts)
    if policy_name == "abe":
        abe_policy = abe.AbePolicy(config)
        return _simulate_abe(abe_policy.model, grid, abe_policy.reward_scale, numeric_covariates, keys, reward_table)
    if policy_name in ("exucb", UNWEIGHTED_EXUCB):
        policy = exucb.ExUcbPolicy(config, is_price_weighted=policy_name == "exucb")
        return _simulate_exucb(policy.model, grid, policy.reward_scale, numeric_covariates, keys, reward_table)

    def get_rewards(rows: slice, price_indices: IntArray) -> FloatArray:
        return gather_rewards(reward_table[rows], price_indices)

    return run_simulation(policy_name, config, sources, covariates, get_rewards, batch_size=_GUIDED_BATCH_SIZE)


def gather_rewards(reward_table: FloatArray, price_indices: IntArray) -> FloatArray:
    """Return `reward_table[i, price_indices[i]]` for each `i`."""
    return reward_table[np.arange(len(price_indices)), price_indices]


# The three loops differ only in the kernels that they call: numba cannot cache a kernel that takes a function.
@compile_kernel
def _simulate_tldp(
    model: zooming.ZoomingModel,
    grid: PriceGrid,
    scale: FloatArray,
    covariates: FloatArray,
    keys: KeyArray,
    rewards: FloatArray,
) -> IntArray:
    price_indices, partition, c_i = np.empty(len(keys), np.int64), model.partition, model.parameters.c_i
    for t in range(len(keys)):
        price_indices[t] = zooming.select_price_index(partition, c_i, covariates[t], 0, grid.size - 1, keys[t])
        reward = calibrate_and_scale_reward(scale, rewards[t, price_indices[t]])
        zooming.update_model(model, grid, covariates[t], get_price(grid, price_indices[t]), reward)
    return price_indices


@compile_kernel
def _simulate_abe(
    tree: abe.BinTree, grid: PriceGrid, scale: FloatArray, covariates: FloatArray, keys: KeyArray, rewards: FloatArray
) -> IntArray:
    price_indices = np.empty(len(keys), np.int64)
    for t in range(len(keys)):
        price_indices[t] = abe.select_price_index(tree, grid, covariates[t], 0, grid.size - 1, keys[t])
        reward = calibrate_and_scale_reward(scale, rewards[t, price_indices[t]])
        abe.update_model(tree, grid, covariates[t], get_price(grid, price_indices[t]), reward)
    return price_indices


@compile_kernel
def _simulate_exucb(
    episode: exucb.Episode,
    grid: PriceGrid,
    scale: FloatArray,
    covariates: FloatArray,
    keys: KeyArray,
    rewards: FloatArray,
) -> IntArray:
    price_indices = np.empty(len(keys), np.int64)
    for t in range(len(keys)):
        price_indices[t] = exucb.select_price_index(episode, grid, covariates[t], 0, grid.size - 1, keys[t])
        reward = calibrate_and_scale_reward(scale, rewards[t, price_indices[t]])
        exucb.update_model(episode, grid, covariates[t], get_price(grid, price_indices[t]), reward)
    return price_indices
