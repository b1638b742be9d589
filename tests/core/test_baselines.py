import numpy as np
import pytest

from tests.core.fixtures import create_batch, create_observations, run_simulation
from tldp_core.policies.base import PaperConstants, PolicyConfig
from tldp_core.policies.paper.abe import AbePolicy
from tldp_core.policies.paper.exucb import ExUcbPolicy
from tldp_core.price_grid import create_ladder_grid, create_step_grid

UNIT_GRID = create_step_grid(0, 0.001, 1001)


def create_config(covariate_count, horizon=10_000, grid=UNIT_GRID):
    return PolicyConfig("revenue", grid, (0,) * covariate_count, constants=PaperConstants(horizon, reward_max=1))


def test_abe_samples_arms_in_round_robin_order():
    config = create_config(2)
    quoted_prices = run_simulation(AbePolicy(config), config, np.full((30, 2), 0.5), lambda _, prices: prices, 1)
    for cycle_prices in quoted_prices.reshape(3, 10):
        assert np.sort(cycle_prices) == pytest.approx(np.linspace(0, 1, 10), abs=0.001)


def test_abe_samples_every_arm_when_arms_share_a_ladder_price():
    config = create_config(0, grid=create_ladder_grid([1, 2, 3]))
    quoted_prices = run_simulation(AbePolicy(config), config, np.empty((20, 0)), lambda _, prices: prices, 1)
    assert np.unique(quoted_prices, return_counts=True)[1].tolist() == [6, 8, 6]


def test_abe_splits_at_threshold_and_narrows_interval_around_best_arm():
    config, rng = create_config(0, horizon=20), np.random.default_rng(0)
    policy, log_horizon = AbePolicy(config), np.log(20)
    split_threshold = int(np.ceil(2**15 / (0.01 * log_horizon**3) * (log_horizon + np.log(log_horizon))))
    prices = rng.choice([0, 0.5, 1], split_threshold)
    observations = create_observations(np.empty((split_threshold, 0)), prices, prices)
    batch = create_batch(config, np.empty((50, 0)))
    policy.add_observations(observations.select_rows(slice(-1)))
    assert set(policy.select_prices(batch).price_index) <= {0, 500, 1000}
    policy.add_observations(observations.select_rows(slice(-1, None)))
    expected_index = round(1000 * (1 - log_horizon / 8))  # The midpoint of [1 - log_horizon / 4, 1].
    assert set(policy.select_prices(batch).price_index) == {expected_index}


def test_abe_counts_observations_per_child_bin():
    policy, row_count = AbePolicy(create_config(1)), 50_000
    covariates = np.tile([0.1, 0.1, 0.1, 1.0], row_count // 4)[:, None]
    policy.add_observations(create_observations(covariates, np.full(row_count, 0.5), np.ones(row_count)))
    root_count = policy.model.split_threshold[0]
    expected_counts = [root_count, 0.75 * (row_count - root_count), 0.25 * (row_count - root_count)]
    assert policy.model.observation_count.sum(axis=1) == pytest.approx(expected_counts, abs=1)


def test_exucb_recovers_linear_demand_coefficients():
    config, covariates = create_config(2), np.random.default_rng(0).random((3000, 2))
    policy = ExUcbPolicy(config)
    run_simulation(policy, config, covariates, lambda rows, prices: prices * (0.2 + rows @ [0.3, -0.1]))
    assert policy.model.theta == pytest.approx([0.3, -0.1], abs=1e-4)


def test_unweighted_exucb_selects_lower_prices():
    config, covariates = create_config(0), np.empty((10_000, 0))
    weighted_prices, unweighted_prices = (
        run_simulation(policy, config, covariates, lambda _, prices: 0.2 + 0.1 * prices)
        for policy in (ExUcbPolicy(config), ExUcbPolicy(config, is_price_weighted=False))
    )
    assert unweighted_prices.mean() < weighted_prices.mean() - 0.1
