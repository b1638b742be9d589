import numpy as np
import pytest

from tests.core.fixtures import create_batch, create_observations, run_simulation, sample_covariates
from tests.core.reference_tldp import ReferenceTldp
from tldp_core.observations import Source
from tldp_core.policies.base import PaperConstants, PolicyConfig
from tldp_core.policies.paper.partition.balls import MAX_BALL_COUNT
from tldp_core.policies.paper.partition.source_tree import build_source_tree, query_ball
from tldp_core.policies.paper.rewards import REWARD_MAX_INDEX
from tldp_core.policies.paper.tldp import TldpPolicy
from tldp_core.price_grid import create_ladder_grid, create_step_grid

UNIT_GRID = create_step_grid(0, 0.01, 101)
LADDER_GRID = create_ladder_grid([5, 5.5, 7, 9.99, 10, 12.5, 19, 20])


def create_sources(covariates, prices, outcomes, cost=0.0):
    return [Source("history", create_observations(covariates, prices, outcomes, cost))]


@pytest.mark.parametrize(
    ("level_counts", "missing_fraction", "source_row_count", "grid", "constants"),
    [
        ((), 0, 0, create_step_grid(0, 1 / 64, 65), PaperConstants(500, 1, 1, 1, 0.25, 1)),
        ((0,), 0, 0, create_step_grid(3, 0.25, 41), PaperConstants(500, 1, 1, 0.5, 0.25, 1)),
        ((0,), 0, 3000, create_step_grid(0, 1 / 32, 33), PaperConstants(500, 0.5, 0.8, 1, 0.125, 1)),
        ((0, 0), 0, 2000, create_step_grid(1, 0.01, 30), PaperConstants(500, 1, 1, 2.5, 0.25, 1)),
        ((0, 3), 0.2, 2500, LADDER_GRID, PaperConstants(500, 2, 0.2, 1, 0.25, 1)),
        ((2, 0, 0), 0.1, 100, LADDER_GRID, PaperConstants(500, 0, 1, 0.3, 0.5, 1)),
    ],
)
def test_prices_and_partition_match_reference_implementation(
    level_counts, missing_fraction, source_row_count, grid, constants
):
    rng = np.random.default_rng(source_row_count + len(level_counts))
    prices = grid.get_prices(np.arange(grid.size))
    normalized_prices = (prices - prices[0]) / (prices[-1] - prices[0])

    def sample_rewards(covariates, price_indices):
        means = 0.8 - np.abs(normalized_prices[price_indices] - np.nansum(covariates, axis=-1) % 1)
        # Sums of multiples of 1/64 are exact, so they do not depend on the order of summation.
        return np.round(64 * (means + rng.normal(0, 0.1, np.shape(price_indices)))) / 64

    source_covariates = sample_covariates(rng, level_counts, source_row_count, missing_fraction)
    source_indices = rng.integers(grid.size, size=source_row_count)
    source_rewards = sample_rewards(source_covariates, source_indices)
    config = PolicyConfig("revenue", grid, level_counts, constants=constants)
    policy = TldpPolicy.from_sources(config, create_sources(source_covariates, prices[source_indices], source_rewards))
    source_points = np.column_stack([source_covariates, normalized_prices[source_indices]])
    source_rows = list(zip(source_points.tolist(), source_rewards.tolist(), strict=True))
    reference = ReferenceTldp(len(level_counts), source_rows, normalized_prices.tolist(), constants)

    for ordinal, covariates in enumerate(sample_covariates(rng, level_counts, 400, missing_fraction)):
        min_index, max_index = sorted(rng.integers(grid.size, size=2)) if ordinal % 3 == 0 else (0, grid.size - 1)
        batch = create_batch(config, covariates[None], ordinal, min_index, max_index)
        rewards = sample_rewards(covariates, np.arange(grid.size))
        price_indices = policy.select_prices(batch).price_index
        allowed_indices = range(min_index, max_index + 1)
        expected_index = reference.run_round(covariates.tolist(), allowed_indices, batch.random_key[0], rewards.item)
        assert price_indices[0] == expected_index
        decimal_prices = prices[price_indices].round(2 if grid.step == 0.01 else 10)
        policy.add_observations(create_observations(covariates[None], decimal_prices, rewards[price_indices]))

    state, expected_balls = policy.export_state(), reference.active_balls
    assert len(expected_balls) > 3
    assert state["center"].T.tolist() == np.nan_to_num([ball.center for ball in expected_balls], nan=-1).tolist()
    for name in ("radius", "source_count", "observation_count", "reward_sum"):
        assert state[name].tolist() == [getattr(ball, name) for ball in expected_balls], name


@pytest.mark.parametrize("row_count", [0, 1, 31, 32, 33, 5000])
def test_query_ball_matches_linear_scan(row_count):
    rng = np.random.default_rng(row_count)
    points, rewards = rng.integers(17, size=(row_count, 3)) / 16, rng.random(row_count)
    tree = build_source_tree(points, rewards)
    for radius in (0.5, 0.25, 0.125, 0.0625):
        center = rng.integers(17, size=3) / 16
        is_in_ball = np.abs(points - center).max(axis=1) <= radius
        assert query_ball(tree, center, radius) == (is_in_ball.sum(), pytest.approx(rewards[is_in_ball].sum()))


def test_observations_outside_price_range_are_ignored():
    config = PolicyConfig("purchase", create_step_grid(10, 1, 11), ())
    policy = TldpPolicy.from_sources(config, create_sources(np.empty((4, 0)), [9.9, 10, 20, 25], [1, 1, 0, 1]))
    policy.add_observations(create_observations(np.empty((2, 0)), [5, 20.5], [1, 1]))
    assert policy.get_partition_cells().observation_count.tolist() == [2]
    assert policy.get_partition_cells().value.tolist() == [10 / 20 / 2]


def test_horizon_doubles_when_reached_and_allows_smaller_balls():
    config = PolicyConfig("revenue", UNIT_GRID, (), constants=PaperConstants(horizon=100, c_r=1, reward_max=1))
    policy = TldpPolicy.from_sources(config, [])
    run_simulation(policy, config, np.empty((100, 0)), lambda _, prices: prices)
    assert policy.get_partition_cells().radius.min() == 0.5
    run_simulation(policy, config, np.empty((5000, 0)), lambda _, prices: prices)
    assert policy.horizon == 6400
    assert policy.get_partition_cells().radius.min() == 0.125


def test_ball_count_is_capped_without_dropping_observations():
    config = PolicyConfig("revenue", UNIT_GRID, (10**6,), constants=PaperConstants(reward_max=1))
    policy, row_count = TldpPolicy.from_sources(config, []), MAX_BALL_COUNT + 500
    covariates = np.arange(row_count, dtype=float)[:, None]
    policy.add_observations(create_observations(covariates, np.full(row_count, 0.5), np.ones(row_count)))
    assert len(policy.get_partition_cells().radius) == MAX_BALL_COUNT
    assert policy.get_partition_cells().observation_count.sum() == row_count


@pytest.mark.parametrize("outlier_index", [0, 1, 150, 2000])
def test_estimated_reward_max_is_robust_to_one_outlier(outlier_index):
    rng, config = np.random.default_rng(0), PolicyConfig("revenue", UNIT_GRID, ())
    batch_multipliers = iter(np.where(np.arange(8000) == outlier_index, 1e6, 1).reshape(-1, 10))

    def sample_revenues(_, prices):
        return next(batch_multipliers) * (500 * prices**2 + rng.normal(0, 20, len(prices)))

    policy = TldpPolicy.from_sources(config, [])
    quoted_prices = run_simulation(policy, config, np.empty((8000, 0)), sample_revenues)
    assert 250 < policy.reward_scale[REWARD_MAX_INDEX] < 600
    assert quoted_prices[-2000:].mean() > 0.8


@pytest.mark.parametrize(
    ("outcome_type", "default_cost", "has_source", "expected_reward_max"),
    [("purchase", 4, False, 16), ("units", 4, True, 6 * 98), ("revenue", 0, True, 98)],
)
def test_reward_max_defaults_to_max_margin_or_source_quantile(
    outcome_type, default_cost, has_source, expected_reward_max
):
    sources = create_sources(np.empty((100, 0)), np.full(100, 10), [*range(1, 100), 1e9], cost=4) if has_source else []
    config = PolicyConfig(outcome_type, create_step_grid(5, 1, 16), (), default_cost)
    assert TldpPolicy.from_sources(config, sources).reward_scale[REWARD_MAX_INDEX] == expected_reward_max


def test_refit_estimates_gamma_and_increases_min_radius():
    rng = np.random.default_rng(0)
    config = PolicyConfig("revenue", UNIT_GRID, (0, 0), constants=PaperConstants(horizon=500))
    sources = create_sources(rng.beta(4, 1, (20_000, 2)), rng.random(20_000), rng.random(20_000))
    observations = create_observations(rng.random((400, 2)), rng.random(400), rng.random(400))
    policy = TldpPolicy.from_sources(config, sources)
    initial_min_radius = policy.parameters.min_radius
    assert policy.get_source_reports()[0].gamma is None
    policy.add_observations(observations)
    assert policy.is_refit_due()
    policy.refit(sources, observations)
    assert not policy.is_refit_due()
    assert policy.get_source_reports()[0].gamma > 3
    assert policy.parameters.min_radius > initial_min_radius


def test_exported_state_excludes_source_rows():
    rng, config = np.random.default_rng(0), PolicyConfig("revenue", UNIT_GRID, (0,))
    policy = TldpPolicy.from_sources(config, create_sources(rng.random((50_000, 1)), *rng.random((2, 50_000))))
    assert sum(array.nbytes for array in policy.export_state().values()) < 5000


def test_predicted_curve_matches_source_demand():
    rng, config = np.random.default_rng(0), PolicyConfig("purchase", create_step_grid(10, 0.1, 101), (0,))

    def sample_purchases(_, prices):
        return rng.random(len(prices)) < (22 - prices) / 12

    source_prices, source_covariates = rng.uniform(10, 20, 50_000), rng.random((50_000, 1))
    sources = create_sources(source_covariates, source_prices, sample_purchases(source_covariates, source_prices))
    policy = TldpPolicy.from_sources(config, sources)
    run_simulation(policy, config, rng.random((1000, 1)), sample_purchases)
    curve_prices = np.array([12.0, 15, 18])
    curve, expected_demand = policy.predict_curve(np.array([0.5]), 0.0, curve_prices), (22 - curve_prices) / 12
    assert curve.mean == pytest.approx(expected_demand, abs=0.1)
    assert (curve.low < expected_demand).all()
    assert (curve.high > expected_demand).all()
