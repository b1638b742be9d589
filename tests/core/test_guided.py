"""The behaviour of the default policy on simulated markets."""

import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from benchmarks.ablations import MARKET_ABLATIONS
from benchmarks.demand_fit import encode_frame
from benchmarks.markets import HistorySpec, Market, make_uniform_sampler
from benchmarks.regret import GuidedAgent, compute_profit_loss, create_unbounded_batch
from tests.core.fixtures import create_observations
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.training_data import DemandSpec
from tldp_core.observations import Observations, Source, concatenate_observations, create_empty_observations
from tldp_core.offers import Offers
from tldp_core.policies import guided
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.price_grid import create_ladder_grid, create_step_grid
from tldp_core.pricing.objective import Objective, create_profit_objective
from tldp_core.pricing.optimizer import PriceOptimizer
from tldp_core.pricing.price_support import FULL_SUPPORT


def compute_demand(x, price, elapsed):
    return 0.8 * expit((25 + 40 * x[:, 0] - price) / 7)


def scale_valuations(factor):
    return lambda x, price, elapsed: compute_demand(x, price / factor, elapsed)


MARKET = Market("purchase", (0, 0), make_uniform_sampler(2), compute_demand, 5, 100, histories=(HistorySpec(4_000),))
COLD_START_MARKET = replace(MARKET, histories=())
CONFOUNDED_HISTORY = HistorySpec(4_000, sample_prices=lambda rng, x, confounder: 0.3 * confounder, confounder_std=0.35)
COVARIATES = np.random.default_rng(9).random((400, 2))


def create_agent(market, seed=0):
    return GuidedAgent(market, market.sample_histories(np.random.default_rng(seed)), seed)


def simulate_rounds(agent, round_count, demand=None, seed=1):
    rng, market = np.random.default_rng(seed), agent.market
    for _ in range(round_count // 20):
        covariates = market.sample_covariates(rng, 20)
        price = agent.select_prices(covariates)
        outcome = market.sample_outcomes(rng, (demand or market.demand)(covariates, price, 0))
        agent.record_outcomes(covariates, price, outcome)
    return agent


def compute_current_loss(agent, demand=None):
    """Return the percentage of the optimal profit that the agent's current prices lose."""
    market = replace(agent.market, demand=demand or agent.market.demand)
    prices = np.linspace(market.min_price, market.max_price, 100)
    optimal_profit = np.max([market.compute_profit(COVARIATES, np.full(400, price), 0) for price in prices], axis=0)
    return 100 * (
        1 - market.compute_profit(COVARIATES, agent.select_prices(COVARIATES), 0).sum() / optimal_profit.sum()
    )


def round_trip_policy(config, policy):
    file = io.BytesIO()
    np.savez(file, **policy.export_state())
    state = np.load(io.BytesIO(file.getvalue()))
    return GuidedPolicy.from_state(config, state, lambda: pytest.fail("from_state loaded the sources"))


def test_matching_source_gives_low_initial_loss():
    assert compute_current_loss(create_agent(MARKET)) < 2.5


def test_cold_start_prices_have_triangular_distribution():
    fractions = np.histogram(create_agent(COLD_START_MARKET).select_prices(COVARIATES), 5, (5, 100))[0] / 400
    assert fractions == pytest.approx([0.08, 0.24, 0.36, 0.24, 0.08], abs=0.05)


def test_cold_start_converges():
    assert compute_current_loss(simulate_rounds(create_agent(COLD_START_MARKET), 2_000)) < 4


def test_lower_valuations_than_source_are_priced_and_reported():
    market = replace(MARKET, demand=scale_valuations(0.7), histories=(HistorySpec(4_000, compute_demand),))
    agent = simulate_rounds(create_agent(market), 2_000)
    (report,) = agent.policy.get_source_reports()
    assert compute_current_loss(agent) < 3
    assert report.difference.price_factor == pytest.approx(0.7, abs=0.075)
    assert report.difference.volume_factor == pytest.approx(1, abs=0.125)
    assert report.difference.relative_error < 0.2
    assert min(report.overlap, report.kappa, report.trust) > 0.7


def test_trust_concentrates_on_matching_source():
    reversed_history = HistorySpec(4_000, lambda x, price, elapsed: compute_demand(1 - x, price, elapsed))
    agent = simulate_rounds(create_agent(replace(MARKET, histories=(HistorySpec(2_000), reversed_history))), 1_000)
    matching_report, reversed_report = agent.policy.get_source_reports()
    assert matching_report.trust > 0.9
    assert reversed_report.trust < 0.1


@pytest.mark.parametrize(
    "history",
    [HistorySpec(4_000, lambda x, price, elapsed: compute_demand(1 - x, 0.6 * price, elapsed)), CONFOUNDED_HISTORY],
    ids=["unrelated", "confounded"],
)
def test_misleading_source_loses_little_more_than_cold_start(history):
    loss = compute_profit_loss(replace(MARKET, histories=(history,)), GuidedAgent, 0, round_count=4_000)
    assert loss < 4 + compute_profit_loss(COLD_START_MARKET, GuidedAgent, 0, round_count=4_000)


def train_on_baseline_prices(history):
    agent = create_agent(COLD_START_MARKET)
    (columns,) = replace(MARKET, histories=(history,)).sample_histories(np.random.default_rng(0))
    agent.batches.append(agent.create_observations(*columns, is_policy_price=False))
    agent.policy.add_observations(agent.batches[0])
    agent.policy.refit([], agent.batches[0])
    return agent


def test_policy_recovers_from_confounded_baseline_prices():
    agent = train_on_baseline_prices(replace(CONFOUNDED_HISTORY, row_count=3_000))
    assert compute_current_loss(simulate_rounds(agent, 2_000)) < 5


def test_shadow_mode_trains_on_baseline_prices():
    assert compute_current_loss(train_on_baseline_prices(HistorySpec(4_000))) < 2.5


@pytest.mark.parametrize("seed", range(4))
def test_valuation_drop_is_tracked_online_and_by_retraining(seed):
    agent = simulate_rounds(create_agent(MARKET), 3_000, seed=2 * seed + 1)
    simulate_rounds(agent, 800, scale_valuations(0.6), seed=2 * seed + 2)
    retrained_agent, observations = create_agent(MARKET), concatenate_observations(agent.batches)
    retrained_agent.policy.add_observations(observations)
    retrained_agent.policy.refit(retrained_agent.sources, observations)
    assert compute_current_loss(agent, scale_valuations(0.6)) < 4
    assert compute_current_loss(retrained_agent, scale_valuations(0.6)) < 4


def test_large_matching_source_has_low_exploration_cost():
    assert compute_profit_loss(replace(MARKET, histories=(HistorySpec(20_000),)), GuidedAgent, 0) < 0.5


def test_valuation_drop_is_detected_after_ten_million_observations():
    agent = simulate_rounds(create_agent(MARKET), 2_000)
    state = dict(agent.policy.export_state())
    state["observation_count"] = state["observation_count"] + 10**7
    agent.policy = GuidedPolicy.from_state(agent.config, state, list)
    agent.policy.refit(agent.sources, concatenate_observations(agent.batches))
    stationary_policy = round_trip_policy(agent.config, agent.policy)
    simulate_rounds(agent, 600, scale_valuations(0.6), seed=2)
    assert compute_current_loss(agent, scale_valuations(0.6)) < 5
    assert not stationary_policy.is_refit_due()
    stationary_policy.add_observations(
        concatenate_observations([agent.batches[99]] * (guided.SETTINGS.max_interval // 20))
    )
    assert stationary_policy.is_refit_due()


def test_prices_leave_segment_support_in_bounded_steps():
    history = HistorySpec(4_000, sample_prices=lambda rng, x, _: rng.random(len(x)) * np.where(x[:, 1] > 0.5, 0.2, 1))
    agent = create_agent(replace(MARKET, demand=scale_valuations(1.5), histories=(history,)))
    narrow_segment, max_prices = COVARIATES[COVARIATES[:, 1] > 0.55], []
    assert agent.select_prices(COVARIATES[COVARIATES[:, 1] < 0.45]).max() > 60
    for seed in range(30):
        max_prices.append(agent.select_prices(narrow_segment).max())
        simulate_rounds(agent, 20, seed=seed)
    assert np.diff([24, *np.maximum.accumulate(max_prices)]).max() < 0.051 * 95
    assert max_prices[-1] > 55


@pytest.mark.parametrize("outcome_type", ["units", "revenue"])
@pytest.mark.parametrize("factor", [100, 1e6, -1e300])
def test_single_outlier_has_bounded_effect(outcome_type, factor):
    def compute_mean(x, price, elapsed):
        return 5 * compute_demand(x, price, elapsed) * (price if outcome_type == "revenue" else 1)

    noise_scale = 20 if outcome_type == "revenue" else 0.3
    market = replace(COLD_START_MARKET, outcome=outcome_type, demand=compute_mean, noise_scale=noise_scale)
    agent = simulate_rounds(create_agent(market), 200)
    agent.record_outcomes(COVARIATES[:1], np.array([90.0]), factor * compute_mean(COVARIATES[:1], 30.0, 0))
    assert compute_current_loss(simulate_rounds(agent, 1_000, seed=2)) < 8


def test_prices_are_invariant_to_currency():
    scaled_market = replace(MARKET, demand=scale_valuations(1e5), min_price=5e5, max_price=1e7, cost=2e5)
    prices, scaled_prices = (
        simulate_rounds(create_agent(market), 400).select_prices(COVARIATES)
        for market in (replace(MARKET, cost=2), scaled_market)
    )
    np.testing.assert_allclose(prices * 1e5, scaled_prices)


def test_price_increases_with_cost_and_request_bounds_override_support():
    agent = create_agent(MARKET)
    batch = create_unbounded_batch(agent.grid, COVARIATES)
    costly_batch = batch._replace(objective=create_profit_objective(np.full(400, 20.0)))
    indices, costly_indices = (agent.policy.select_prices(each).price_index for each in (batch, costly_batch))
    assert np.mean(costly_indices > indices) > 0.95
    bounded_batch = batch._replace(min_index=np.full(400, 9_000), max_index=np.full(400, 9_003))
    assert set(agent.policy.select_prices(bounded_batch).price_index) <= {9_000, 9_001, 9_002, 9_003}


@pytest.mark.parametrize("revenue_factor", [1.0, 0.8])
def test_optimizer_matches_exhaustive_search_of_predictions(revenue_factor):
    agent, covariates = create_agent(MARKET), COVARIATES[:40]
    estimator = DemandEstimator.fit(DemandSpec("purchase", (0, 0), 5.0, 100.0), agent.sources[0].observations)
    objective = Objective(np.full(40, 10.0), np.full(40, revenue_factor), np.zeros(40))
    optimizer = PriceOptimizer(estimator, agent.grid, FULL_SUPPORT, explores=False)
    decision = optimizer.select_prices(create_unbounded_batch(agent.grid, covariates)._replace(objective=objective))
    prices = np.tile(agent.grid.get_prices(np.arange(agent.grid.size)), (40, 1))
    values = objective.compute_values("purchase", prices, estimator.predict_demand(Offers(covariates), prices))
    assert decision.price_index.tolist() == decision.optimal_index.tolist()
    np.testing.assert_allclose(values[np.arange(40), decision.optimal_index], values.max(axis=1), rtol=1e-3)


def test_optimal_index_excludes_exploration():
    agent = create_agent(MARKET)
    decision = agent.policy.select_prices(create_unbounded_batch(agent.grid, np.full((200, 2), 0.5)))
    assert len(set(decision.optimal_index)) <= 2  # one per active ensemble member
    assert len(set(decision.price_index)) > 20


def test_curve_decreases_and_interval_covers_true_demand():
    policy, prices = create_agent(MARKET).policy, np.linspace(5, 100, 40)
    curves = np.array([policy.predict_curve(row, 0.0, prices) for row in COVARIATES[:40]])
    expected = np.array([compute_demand(row[None], prices, 0) for row in COVARIATES[:40]])
    assert np.all(np.diff(curves) <= 0)
    assert np.mean((curves[:, 1] <= expected) & (expected <= curves[:, 2])) > 0.75
    assert np.mean(curves[:, 2] - curves[:, 1]) < 0.2


def test_residual_cells_capture_narrow_revenue_peaks():
    def compute_revenue(x, price, elapsed):
        return 10 - price / 30 + 8.0 * ((np.abs(price - 70) < 6) & (x[:, 0] > 0.5) | (np.abs(price - 25) < 6))

    agent = create_agent(replace(MARKET, outcome="revenue", demand=compute_revenue, noise_scale=1.0))
    cells = agent.policy.get_partition_cells()
    assert compute_current_loss(agent) < 5
    assert len(cells.observation_count) > 0
    assert cells.radius.shape == cells.center.shape == (len(cells.observation_count), 3)


def test_boosting_fits_many_small_effects_without_overfitting():
    rng = np.random.default_rng(0)
    config, prices = PolicyConfig("units", create_step_grid(5, 1, 16), (0, 0)), np.linspace(5, 20, 30)
    covariates, price, effects = rng.random((6000, 2)), rng.uniform(5, 20, 6000), rng.lognormal(0, 0.5, (8, 8))

    def compute_log_error(levels):
        observations = create_observations(covariates, price, rng.poisson(levels * 1000 / price**1.5))
        policy = round_trip_policy(config, GuidedPolicy.from_sources(config, [Source("history", observations)]))
        curves = np.array([policy.predict_curve(row, 0.0, prices).mean for row in covariates[:60]])
        assert np.all(np.diff(curves) <= 0)
        return np.abs(np.log(curves * prices**1.5 / 1000 / levels[:60, None])).mean()

    row_levels = effects[tuple((8 * covariates).astype(int).T)]
    boosted_error = compute_log_error(row_levels)
    assert compute_log_error(np.ones(6000)) < 0.02
    with MARKET_ABLATIONS["boosting"]():
        assert boosted_error < 0.7 * compute_log_error(row_levels)


def test_restored_policy_is_bit_identical_after_split_updates_and_refit():
    agent = simulate_rounds(create_agent(MARKET), 200)
    observations, restored = concatenate_observations(agent.batches), round_trip_policy(agent.config, agent.policy)
    agent.policy.add_observations(observations)
    for i in range(200):
        restored.add_observations(observations.select_rows(slice(i, i + 1)))
    for _ in range(2):
        actual, expected = (
            [array.tobytes() for array in each.export_state().values()] for each in (restored, agent.policy)
        )
        assert actual == expected
        for policy in restored, agent.policy:
            policy.refit(agent.sources, concatenate_observations([observations, observations]))


def test_hundreds_of_levels_and_missing_values_are_estimated():
    level_effects = np.random.default_rng(0).normal(0, 0.3, 200)

    def sample_covariates(rng, count):
        numeric = np.where(rng.random(count) < 0.3, np.nan, rng.random(count))
        return np.column_stack([numeric, rng.integers(200, size=count)])

    def compute_level_demand(x, price, elapsed):
        return compute_demand(np.nan_to_num(x, nan=0.1), price / np.exp(level_effects[x[:, 1].astype(int)]), elapsed)

    market = Market(
        "purchase", (0, 200), sample_covariates, compute_level_demand, 5, 100, histories=(HistorySpec(15_000),)
    )
    assert compute_profit_loss(market, GuidedAgent, 0, round_count=100) < 9


GRIDS = [
    create_step_grid(5, 1, 1),
    create_ladder_grid([1, 2, 5, 9]),
    create_step_grid(0.01, 0.01, 10**8),
    create_step_grid(99, 0.01, 200),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("outcome_type", ["purchase", "units", "revenue"])
@pytest.mark.parametrize("seed", [*range(12), 82, 130])
def test_extreme_finite_inputs_give_valid_prices_and_curves(outcome_type, seed):
    rng, grid = np.random.default_rng(seed), GRIDS[seed % 4]
    config = PolicyConfig(outcome_type, grid, [(), (0,), (0, 3, 0)][seed % 3])

    def sample_observations(count):
        columns = (rng.integers(level_count or 2, size=count) for level_count in config.level_counts)
        covariates = np.column_stack([np.empty((count, 0)), *columns])
        covariates[rng.random(covariates.shape) < rng.choice([0, 0.3, 1])] = np.nan
        price = rng.choice([grid.min_price, grid.max_price, 0, 1e-300, 1e300][: rng.choice([1, 2, 5])], count)
        outcome = rng.choice([[0.0], [1.0], [0, 1.0], [0, 1e-300, 1, 1e300, -1e300]][rng.integers(4)], count)
        return Observations(covariates, price, np.zeros(count), outcome, rng.random(count) < rng.choice([0, 0.5, 1]))

    histories = [sample_observations(count) for count in rng.choice([0, 1, 300], seed // 4 % 3)]
    sources = [Source("s", replace(rows, price=rows.price.clip(grid.min_price, grid.max_price))) for rows in histories]
    policy, recent = GuidedPolicy.from_sources(config, sources), create_empty_observations(len(config.level_counts))
    for count in 1, 20, 200:
        recent = concatenate_observations([recent, observations := sample_observations(count)])
        policy.add_observations(observations)
        policy.refit(sources, recent)
        policy = round_trip_policy(config, policy)
        indices = policy.select_prices(create_unbounded_batch(grid, observations.covariates)).price_index
        assert 0 <= indices.min() <= indices.max() < grid.size
        curve = policy.predict_curve(observations.covariates[0], 0.0, np.array([grid.min_price, grid.max_price]))
        assert np.isfinite(curve).all()
    assert len(policy.get_source_reports()) == len(sources)


def test_policy_does_not_import_lightgbm():
    code = "import sys, tldp_core.policies.guided; assert 'lightgbm' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_low_risk_loan_rates_stay_near_their_support(data_directory):
    frame = pl.read_csv(data_directory / "loans.csv", infer_schema_length=None).filter(province="Gauteng")
    covariate_names = ["risk", "itcscore", "dormancy", "grossincome"]
    spec, observations = encode_frame(frame, "purchase", covariate_names, "offer4", "tookup")
    grid = create_step_grid(spec.min_price, 0.01, round((spec.max_price - spec.min_price) / 0.01) + 1)
    policy = GuidedPolicy.from_sources(
        PolicyConfig("purchase", grid, spec.level_counts), [Source("gauteng", observations)]
    )
    batch = create_unbounded_batch(grid, observations.covariates[(frame["risk"] == "LOW").to_numpy()])
    assert grid.get_prices(policy.select_prices(batch).price_index).max() < 7.75 + 0.6


def test_predicted_quantity_is_capped_near_observed_maximum():
    def compute_elastic_demand(x, price, elapsed):
        return 50 * (price / 80) ** -3.0

    history = HistorySpec(2_000, sample_prices=lambda rng, x, _: rng.uniform(0.6, 1, len(x)))
    agent = create_agent(replace(MARKET, outcome="units", demand=compute_elastic_demand, histories=(history,)))
    predicted = agent.policy.predict_curve(COVARIATES[0], 0.0, np.array([5.0, 80.0])).mean
    assert predicted[1] == pytest.approx(50, rel=0.1)
    assert 100 < predicted[0] < 1.5 * agent.sources[0].observations.outcome.max()


@pytest.mark.parametrize("volume_factor", [3, 10, 100])
def test_market_with_higher_volume_than_source_is_priced_optimally(volume_factor):
    def scale_volume(factor):
        return lambda x, price, elapsed: factor * 60 * np.exp(-price / 30)

    history = HistorySpec(3_000, scale_volume(1))
    market = replace(MARKET, outcome="units", demand=scale_volume(volume_factor), cost=10, histories=(history,))
    assert np.mean([compute_profit_loss(market, GuidedAgent, seed, round_count=1_000) for seed in range(2)]) < 2.5
