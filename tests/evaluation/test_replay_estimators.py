"""Replay's estimators on simulated logs with known demand. benchmarks/replay_coverage.py runs more trials."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.replay_coverage import PRICES, SCENARIOS, run_trial
from tldp_core.observations import Observations
from tldp_pricing.evaluation.replay.estimators import ProfitEstimator
from tldp_pricing.evaluation.replay.outcome_model import ALL_ROWS, fit_outcome_model
from tldp_pricing.evaluation.replay.simulation import split_into_batches


def fit_scenario(name, row_count=3000):
    scenario = SCENARIOS[name]
    return scenario, fit_outcome_model(scenario.outcome_type, scenario.generate_log(row_count, 0), (0, 0, 0), 0)


def test_intervals_have_coverage_power_and_few_false_positives():
    trials = {
        name: np.array([run_trial(scenario, 1500, seed) for seed in range(10)]) for name, scenario in SCENARIOS.items()
    }
    coverage = np.array([flags[:, [0, 1, 3, 4]].mean(axis=0) for flags in trials.values()])
    assert coverage.mean(axis=0).min() >= 0.9
    assert coverage.min() >= 0.7
    detection_counts = {name: (flags[:, 2] * flags[:, 5]).sum() for name, flags in trials.items()}
    assert sum(count for name, count in detection_counts.items() if name.startswith("no gain")) <= 1
    assert detection_counts["logistic"] >= 8, "the intervals are too wide to detect a true gain"


def test_doubly_robust_estimate_corrects_misspecified_model():
    scenario, model = fit_scenario("logistic", 60_000)
    model.regression.fold_coefficients[1] = 0  # Remove the price slope.
    prices = np.full(60_000, 26.0)
    true_profit, estimator = scenario.compute_expected_profit(model.log.covariates, prices), ProfitEstimator(model)
    assert estimator.estimate_model_based(prices, 0).row_values.sum() > 1.5 * true_profit
    assert estimator.estimate_doubly_robust(prices, 0).row_values.sum() == pytest.approx(true_profit, rel=0.2)


def test_logged_prices_have_zero_gain():
    _, model = fit_scenario("units")
    estimator = ProfitEstimator(model)
    gain = estimator.compute_interval(estimator.estimate_model_based(model.log.price, 0) - estimator.logged_profit)
    assert (gain.low, gain.high) == pytest.approx((0, 0), abs=1e-6)


def test_intervals_widen_under_extrapolation():
    _, model = fit_scenario("rare sales")
    estimator = ProfitEstimator(model)
    inside, outside = (
        estimator.compute_interval(estimator.estimate_model_based(np.full(3000, price), 0)) for price in (22.0, 45.0)
    )
    assert (outside.high - outside.low) / outside.estimate > 3 * (inside.high - inside.low) / inside.estimate


def test_best_single_price_is_near_optimal():
    scenario, model = fit_scenario("logistic")
    best_price = ProfitEstimator(model).search_prices(PRICES, 0).best_single_price
    profits = {price: scenario.compute_expected_profit(model.log.covariates, np.full(3000, price)) for price in PRICES}
    assert profits[best_price] > 0.97 * max(profits.values())


def test_price_support_is_estimated_per_segment():
    rng = np.random.default_rng(0)
    risk = rng.choice(3, 3000, p=[0.08, 0.1, 0.82])
    prices = rng.uniform(3, np.array([8, 10, 12])[risk]).round(1)
    covariates = np.column_stack([risk, rng.random(3000)])
    log = Observations(covariates, prices, np.zeros(3000), 1.0 * (rng.random(3000) < 0.2), np.zeros(3000, bool))
    logging_policy = fit_outcome_model("purchase", log, (3, 0), 0).logging_policy
    for price, expected_mask in [(7, risk < 0), (9, risk < 1), (11, risk < 2), (13, risk < 3)]:
        assert (logging_policy.is_outside_support(np.full(3000, price)) == expected_mask).all()
    assert logging_policy.compute_importance_weights(np.full(3000, 7.0)).mean() == pytest.approx(1)


@pytest.mark.parametrize("name", ["logistic", "units", "revenue"])
def test_sampled_outcomes_match_logged_mean_and_std(name):
    _, model = fit_scenario(name)
    samples, logged = model.sample_outcomes(ALL_ROWS, model.log.price, np.random.default_rng(0)), model.log.outcome
    assert (samples.mean(), samples.std()) == pytest.approx((logged.mean(), logged.std()), rel=0.08)


def test_fitted_values_are_invariant_to_currency_scale():
    _, model = fit_scenario("units", 1000)
    scaled_log = replace(model.log, price=model.log.price * 1024, cost=model.log.cost * 1024)
    assert fit_outcome_model("units", scaled_log, (0, 0, 0), 0).fitted_values == pytest.approx(model.fitted_values)


def test_batches_cover_each_row_once():
    row_indices = [index for rows in split_into_batches(30_007) for index in range(rows.start, rows.stop)]
    assert row_indices == list(range(30_007))
