"""The checks that every policy in the registry must pass."""

import io
from itertools import pairwise

import numpy as np
import pytest

from tests.core.fixtures import create_batch, create_observations, sample_covariates
from tldp_core.observations import Source, concatenate_observations
from tldp_core.policies import POLICIES, get_policy_class
from tldp_core.policies.base import PaperConstants, PolicyConfig
from tldp_core.price_grid import create_ladder_grid, create_step_grid

CONFIGS = {
    "mixed-covariates": PolicyConfig("purchase", create_step_grid(5, 0.25, 61), (0, 4, 0), default_cost=2, seed=1),
    "ladder": PolicyConfig("units", create_ladder_grid([4.99, 7.99, 9.99, 19.99]), (0,), default_cost=1, seed=1),
    "no-covariates": PolicyConfig(
        "revenue", create_step_grid(0, 1e-6, 100_000_001), (), seed=1, constants=PaperConstants(horizon=300)
    ),
    "many-covariates": PolicyConfig("purchase", create_step_grid(1, 0.01, 900), (0,) * 49 + (300,), seed=1),
    "single-price": PolicyConfig("purchase", create_step_grid(9.99, 0.01, 1), (0,), seed=1),
}


@pytest.fixture(params=POLICIES)
def policy_class(request):
    return get_policy_class(request.param)


@pytest.fixture(params=CONFIGS)
def config(request):
    return CONFIGS[request.param]


def sample_observations(config, row_count, seed):
    rng, grid = np.random.default_rng(seed), config.price_grid
    price = grid.get_prices(rng.integers(grid.size, size=row_count))
    is_sale = rng.random(row_count) < 1.1 - price / grid.max_price
    outcomes = {"purchase": is_sale, "units": is_sale * rng.poisson(3, row_count), "revenue": is_sale * price}
    covariates = sample_covariates(rng, config.level_counts, row_count, missing_fraction=0.1)
    return create_observations(covariates, price, outcomes[config.outcome_type], config.default_cost)


def create_sources(config):
    return [Source("history", sample_observations(config, 500, seed=1))]


def train_policy(policy_class, config):
    policy = policy_class.from_sources(config, create_sources(config))
    observations = sample_observations(config, 400, seed=2)
    policy.add_observations(observations)
    policy.refit(create_sources(config), observations)
    return policy


def get_state_bytes(policy):
    return {name: np.asarray(array).tobytes() for name, array in policy.export_state().items()}


def select_indices(policy, config, covariates, first_ordinal=0):
    return policy.select_prices(create_batch(config, covariates, first_ordinal)).price_index.tolist()


def test_prices_are_within_request_bounds(policy_class, config):
    bounds = np.sort(np.random.default_rng(0).integers(config.price_grid.size, size=(2, 300)), axis=0)
    bounds[1, :50] = bounds[0, :50]
    covariates = sample_observations(config, 300, seed=3).covariates
    batch = create_batch(config, covariates, min_index=bounds[0], max_index=bounds[1])
    for policy in (policy_class.from_sources(config, []), train_policy(policy_class, config)):
        for indices in policy.select_prices(batch):
            assert ((bounds[0] <= indices) & (indices <= bounds[1])).all()


def test_price_selection_is_deterministic_independent_of_batching_and_pure(policy_class, config):
    policy, other_policy = train_policy(policy_class, config), train_policy(policy_class, config)
    covariates, initial_state = sample_observations(config, 40, seed=3).covariates, get_state_bytes(policy)
    individual_indices = [select_indices(other_policy, config, covariates[[i]], i)[0] for i in range(len(covariates))]
    assert individual_indices == select_indices(policy, config, covariates)
    assert get_state_bytes(policy) == initial_state


@pytest.mark.parametrize("has_source", [False, True])
def test_state_is_independent_of_observation_batching(policy_class, config, has_source):
    policy, batched_policy = (policy_class.from_sources(config, create_sources(config) * has_source) for _ in range(2))
    observations = sample_observations(config, 700, seed=2)
    policy.add_observations(observations)
    for start, stop in pairwise([0, 1, 2, 2, 77, 300, 301, 700]):
        batched_policy.add_observations(observations.select_rows(slice(start, stop)))
    assert get_state_bytes(policy) == get_state_bytes(batched_policy)


def test_restored_policy_continues_identically(policy_class, config):
    policy, file, observations = train_policy(policy_class, config), io.BytesIO(), sample_observations(config, 300, 4)
    np.savez(file, allow_pickle=False, **policy.export_state())
    file.seek(0)
    restored = policy_class.from_state(config, dict(np.load(file)), lambda: create_sources(config))
    policy.add_observations(observations)
    restored.add_observations(observations)
    assert get_state_bytes(restored) == get_state_bytes(policy)
    expected_indices = select_indices(policy, config, observations.covariates)
    assert select_indices(restored, config, observations.covariates) == expected_indices
    assert restored.get_source_reports() == policy.get_source_reports()


def test_curve_partition_and_reports_are_well_formed(policy_class, config):
    prices = config.price_grid.get_prices(np.linspace(0, config.price_grid.size - 1, 7).astype(int))
    covariates = sample_observations(config, 1, seed=5).covariates[0]
    for policy in (policy_class.from_sources(config, create_sources(config)), train_policy(policy_class, config)):
        curve, cells = policy.predict_curve(covariates, config.default_cost, prices), policy.get_partition_cells()
        assert np.isfinite(curve).all()
        assert ((curve.low <= curve.mean) & (curve.mean <= curve.high)).all()
        assert cells.center.shape == (len(cells.radius), len(config.level_counts) + 1)
        assert len(policy.get_source_reports()) == 1


def test_policy_beats_random_prices_on_step_demand(policy_class):
    if policy_class is get_policy_class("abe"):
        pytest.xfail("with the paper's constants, abe explores for tens of thousands of rounds")
    config, rng = PolicyConfig("purchase", create_step_grid(1, 0.1, 91), (0,), seed=1), np.random.default_rng(0)
    policy, batches = policy_class.from_sources(config, []), []
    for first_ordinal in range(0, 8000, 20):
        covariates = rng.random((20, 1))
        price = config.price_grid.get_prices(np.array(select_indices(policy, config, covariates, first_ordinal)))
        batches.append(create_observations(covariates, price, price < 6))
        policy.add_observations(batches[-1])
        if policy.is_refit_due():
            policy.refit([], concatenate_observations(batches))
    random_price_reward = np.arange(1, 6, 0.1).sum() / 91
    assert concatenate_observations(batches[-100:]).compute_rewards("purchase").mean() > 1.5 * random_price_reward
