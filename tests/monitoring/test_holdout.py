import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.lift_validity import (
    SCENARIOS,
    Scenario,
    accumulate_arm_statistics,
    create_one_time_sampler,
    create_panel_sampler,
    sample_repeat_quotes,
    simulate_first_verdict,
    simulate_lift_estimates,
)
from tests.harness import Server
from tldp_pricing.monitoring.arm_balance import OutcomeCounts
from tldp_pricing.monitoring.holdout import ArmStatistics, HoldoutExperiment, compute_critical_value, is_held_out
from tldp_pricing.monitoring.sample_size import estimate_sample_size

RUN_COUNT = 200


def build_arm(profits, quotes_per_customer=1):
    arm = ArmStatistics()
    for profit in profits:
        arm.add_customer(float(profit), +1, quotes_per_customer)
    return arm


def test_arm_moments_equal_sample_moments():
    profits = np.random.default_rng(0).lognormal(size=50) - 1
    arm = build_arm(profits)
    expected = profits.mean(), profits.var(ddof=1), stats.moment(profits, 3)
    assert (arm.mean, arm.variance, arm.third_moment) == pytest.approx(expected)


def test_removing_an_outlier_restores_arm_sums_exactly():
    profits = np.random.default_rng(0).lognormal(size=50) - 1
    arm = build_arm(profits)
    arm.add_customer(1e15, +1, 7)
    arm.add_customer(1e15, -1, 7)
    assert arm == build_arm(profits)


def test_vectorized_arm_sums_equal_incremental_sums():
    customers, profits = sample_repeat_quotes(np.random.default_rng(0))
    *_, (actual, _) = accumulate_arm_statistics(customers, profits, customers % 2 == 1, 5)
    expected, profit_totals, quote_counts = ArmStatistics(), np.bincount(customers, profits), np.bincount(customers)
    for profit_total, quote_count in zip(profit_totals[::2].tolist(), quote_counts[::2].tolist(), strict=True):
        if quote_count:
            expected.add_customer(profit_total, +1, quote_count)
    for field_name in ("customer_count", "buyer_count", "quote_count"):
        assert getattr(actual, field_name) == getattr(expected, field_name)
    for field_name in ("profit_sum", "profit_square_sum", "profit_cube_sum"):
        assert getattr(actual, field_name) == pytest.approx(getattr(expected, field_name))


def build_adjusted_experiment(treatment_shift=0.0):
    """Return an experiment whose profit is a control variate plus noise, with the variate shifted in one arm."""
    rng, experiment = np.random.default_rng(0), HoldoutExperiment(0.5)
    for arm, shift in (experiment.treatment, treatment_shift), (experiment.holdout, 0.0):
        for variate, noise in rng.normal([10, 0], [2, 1], (500, 2)).tolist():
            arm.add_customer(variate + noise, +1, 1, variate + shift)
    return experiment


def test_adjusted_moments_equal_residual_moments():
    variates, profits = np.random.default_rng(0).lognormal(size=(2, 50))
    arm = ArmStatistics()
    for variate, profit in zip(variates.tolist(), profits.tolist(), strict=True):
        arm.add_customer(profit, +1, 1, variate)
    *_, (vectorized_arm, _) = accumulate_arm_statistics(np.arange(50), profits, np.zeros(50, bool), 5, variates)
    arm.add_customer(1e15, +1, 1, 1e15)
    arm.add_customer(1e15, -1, 1, 1e15)
    residuals = profits - 0.7 * variates
    expected = residuals.mean(), residuals.var(ddof=1), stats.moment(residuals, 3)
    for adjusted in arm.subtract_control_variate(0.7), vectorized_arm.subtract_control_variate(0.7):
        assert (adjusted.mean, adjusted.variance, adjusted.third_moment) == pytest.approx(expected)


def test_adjustment_removes_explained_variance():
    lift = build_adjusted_experiment().estimate_lift()
    assert lift.variance_reduction == pytest.approx(0.8, abs=0.03)
    assert (lift.high - lift.low) / 2 == pytest.approx(compute_critical_value(500) * math.sqrt(2 / 500), rel=0.1)
    assert (lift.extra_profit_low, lift.extra_profit_high) == (500 * lift.low, 500 * lift.high)


def test_control_variate_that_depends_on_arm_is_not_used():
    lift = build_adjusted_experiment(treatment_shift=1.0).estimate_lift()
    assert (lift.verdict, lift.variance_reduction) == ("too early to tell", 0)


@pytest.mark.parametrize(
    ("holdout_unit", "is_per_item", "is_valid"),
    [("customer", True, False), ("store", True, False), ("item", False, False), ("item", True, True)],
)
def test_arms_that_share_inventory_have_no_verdict(holdout_unit, is_per_item, is_valid):
    experiment = HoldoutExperiment(0.5, 0, build_arm([4, 0] * 250), build_arm([2, 0] * 250), holdout_unit=holdout_unit)
    experiment.record_inventory_use(is_per_item=is_per_item)
    lift = experiment.estimate_lift()
    assert (lift.verdict, lift.extra_profit) == (("gain", 500) if is_valid else ("invalid", None))
    assert is_valid or "inventory" in lift.reason


@pytest.mark.parametrize(("holdout_unit", "is_balanced"), [("customer", False), ("store", True)])
def test_void_rates_of_large_units_may_differ_by_chance(holdout_unit, is_balanced):
    arms = [build_arm(range(1, 21), quotes_per_customer=5000) for _ in range(2)]
    outcomes = [OutcomeCounts(void_count=void_count, sale_count=100_000) for void_count in (5000, 10_000)]
    experiment = HoldoutExperiment(0.5, 0, *arms, *outcomes, holdout_unit=holdout_unit, quote_square_sum=40 * 5000**2)
    assert (experiment.find_imbalance() is None) == is_balanced


def test_margin_of_equal_arms_is_mixture_boundary_times_standard_error():
    lift = HoldoutExperiment(0.5, 0, build_arm([4, 0] * 250), build_arm([2, 0] * 250)).estimate_lift()
    standard_error, boundary = math.sqrt((4 + 1) / 499), math.sqrt(9 / 8 * math.log(9 / 0.05**2))
    assert (lift.verdict, lift.difference) == ("gain", 1)
    assert (lift.high - 1, 1 - lift.low) == pytest.approx((boundary * standard_error,) * 2, rel=0.01)


@pytest.mark.parametrize("holdout_profits", [[], [0], [0] * 9])
def test_arm_below_min_buyers_yields_no_interval(holdout_profits):
    lift = HoldoutExperiment(0.005, 0, build_arm([100] * 1000), build_arm(holdout_profits)).estimate_lift()
    assert (lift.verdict, lift.low, lift.high) == ("too early to tell", None, None)


def test_treatment_arm_with_zero_sales_yields_loss_verdict():
    experiment = HoldoutExperiment(0.2, 0, build_arm([0] * 900), build_arm([5, 5, 5, 0] * 50))
    assert experiment.estimate_lift().verdict == "loss"


def test_critical_value_increases_with_quotes_per_customer():
    assert (
        stats.t.ppf(0.975, 9)
        < compute_critical_value(500)
        < compute_critical_value(500, 50_000)
        < compute_critical_value(10, 50_000)
    )


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(Scenario(create_one_time_sampler(4000, 0.3), 0.5, 50), id="equal_arms"),
        pytest.param(Scenario(create_one_time_sampler(10_000, 0.02), 0.2, 50), id="low_sale_rate"),
        pytest.param(Scenario(create_one_time_sampler(10_000, 0.3, 2), 0.05, 50), id="heavy_tail"),
        pytest.param(Scenario(create_one_time_sampler(10_000, 0.3), 0.1, 50, 1 / 5), id="unequal_variances"),
        pytest.param(Scenario(create_panel_sampler(400, 50, 0), 0.5, 50), id="homogeneous_panel"),
        pytest.param(SCENARIOS["83 heterogeneous stores for 120 weeks, 20% held out"], id="heterogeneous_panel"),
    ],
)
def test_false_positive_rate_is_at_most_alpha_under_repeated_evaluation(scenario):
    rng = np.random.default_rng(1)
    false_positive_count = sum(simulate_first_verdict(scenario, 0, rng) is not None for _ in range(RUN_COUNT))
    assert false_positive_count <= 0.05 * RUN_COUNT


@pytest.mark.parametrize(
    ("true_lift", "holdout_fraction", "sale_rate"), [(0.2, 0.1, 0.3), (0.1, 0.5, 0.6), (0.2, 0.2, 0.1)]
)
def test_estimated_sample_size_reaches_target_power(true_lift, holdout_fraction, sale_rate):
    profit_cv = math.sqrt(math.exp(0.3**2) / sale_rate - 1)
    sample_size = estimate_sample_size(true_lift, holdout_fraction, profit_cv, sale_rate)
    rng = np.random.default_rng(2)

    def estimate_power(customer_count):
        scenario = Scenario(create_one_time_sampler(customer_count, sale_rate), holdout_fraction, 1)
        verdicts = [next(simulate_lift_estimates(scenario, true_lift, rng)).verdict for _ in range(RUN_COUNT)]
        return verdicts.count("gain") / RUN_COUNT

    assert estimate_power(sample_size // 2) < 0.75 <= estimate_power(sample_size)


def test_service_aggregates_profit_per_customer(tmp_path):
    config = '[markets.m]\npolicy = "abe"\nprice = { min = 1, max = 9 }\nholdout = 0.5\nbaseline_price = 3'
    customer_ids, period_count = [f"c{index}" for index in range(60)], 20
    revenues = np.random.default_rng(3).integers(1, 9, (period_count, len(customer_ids)))
    requests = [{"market": "m", "customer_id": customer_id} for customer_id in customer_ids]
    with Server(tmp_path, config) as server:
        for period_revenues in revenues.tolist():
            quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
            revenue_by_id = {quote["quote_id"]: revenue for quote, revenue in zip(quotes, period_revenues, strict=True)}
            server.send_feedback(quotes, lambda quote, revenue_by_id=revenue_by_id: revenue_by_id[quote["quote_id"]])
        reported_lift = server.get_market("m")["lift"]
    is_holdout = np.array([is_held_out(customer_id, 0.5) for customer_id in customer_ids])
    totals = revenues.sum(axis=0)
    treatment, holdout = build_arm(totals[~is_holdout], period_count), build_arm(totals[is_holdout], period_count)
    assert reported_lift == HoldoutExperiment(0.5, 0, treatment, holdout).estimate_lift().model_dump()
