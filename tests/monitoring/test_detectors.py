"""The detectors' arithmetic, on seeded streams and without a service."""

import numpy as np
import pytest

from tldp_pricing.monitoring.arm_balance import OutcomeCounts, check_outcome_balance, check_sample_ratio
from tldp_pricing.monitoring.covariate_drift import CovariateScale
from tldp_pricing.monitoring.customer_weight import FULL_WEIGHT_RUN_LENGTH, compute_weight, extend_run_lengths
from tldp_pricing.monitoring.feedback_outage import FeedbackMonitor
from tldp_pricing.monitoring.revenue_drift import RevenueScale
from tldp_pricing.monitoring.sales_drop import (
    ALL_QUOTES,
    HOLDOUT_ARM,
    TREATMENT_ARM,
    ClosedQuote,
    DayTotals,
    find_dropped_segment,
)
from tldp_pricing.monitoring.suspect_drop import SuspectDrop

DAY_SECONDS = 86_400


def create_quote(ordinal, is_sale, log_price=3.0, segments=(ALL_QUOTES,)):
    return ClosedQuote(ordinal, 60.0 * ordinal, list(segments), 1.0, log_price, bool(is_sale), bool(is_sale), True)


def find_alarm_ordinal(sale_rates, log_prices=None, seed=0):
    monitors, sales = {}, np.random.default_rng(seed).random(len(sale_rates)) < sale_rates
    for ordinal, is_sale in enumerate(sales):
        if find_dropped_segment(
            monitors, DayTotals(), create_quote(ordinal, is_sale, 3.0 if log_prices is None else log_prices[ordinal])
        ):
            return ordinal
    return None


@pytest.mark.parametrize("mean_rate", [0.02, 0.4])
def test_daily_conversion_cycle_raises_no_sales_alarm(mean_rate):
    assert find_alarm_ordinal(mean_rate * (1 + 0.25 * np.sin(2 * np.pi * np.arange(60_000) / 1440))) is None


@pytest.mark.parametrize(("ratio", "max_expected_sales"), [(0.0, 45), (0.4, 200)])
def test_sales_drop_is_detected_within_bounded_expected_sales(ratio, max_expected_sales):
    for seed in range(5):
        ordinal = find_alarm_ordinal(np.repeat([0.2, 0.2 * ratio], 3_000), seed=seed)
        assert 0 < 0.2 * (ordinal - 3_000) < max_expected_sales


def test_sales_drop_after_price_increase_raises_no_alarm():
    assert find_alarm_ordinal(np.repeat([0.4, 0.1], 3_000), np.repeat([3.0, 3.3], 3_000)) is None


def resolve_drop(rate_by_arm, probe_factor):
    """Return the resolution of a drop from a rate of 0.4 over 20 days; probes sell `probe_factor` times more."""
    rng, monitors = np.random.default_rng(0), {}
    for ordinal in range(4_000):
        arm = HOLDOUT_ARM if ordinal % 2 else TREATMENT_ARM
        find_dropped_segment(
            monitors, DayTotals(), create_quote(ordinal, rng.random() < 0.4, segments=(ALL_QUOTES, arm))
        )
    drop = SuspectDrop(ALL_QUOTES, 0.0, 0, 0.5, {ALL_QUOTES: 0.0}, {ALL_QUOTES: 0.0})
    for ordinal in range(10_000):
        arm = HOLDOUT_ARM if ordinal % 2 else TREATMENT_ARM
        rate = rate_by_arm[arm] * (probe_factor if arm == TREATMENT_ARM and drop.is_probe(ordinal) else 1)
        quote = create_quote(ordinal, rng.random() < rate, segments=(ALL_QUOTES, arm))
        if resolution := drop.add_quote(
            quote._replace(is_policy_price=arm == TREATMENT_ARM), monitors, ordinal * DAY_SECONDS / 500
        ):
            return resolution
    return None


@pytest.mark.parametrize(
    ("treatment_rate", "holdout_rate", "probe_factor", "expected"),
    [
        (0.4, 0.4, 1.2, "recovered"),
        (0.1, 0.1, 4.0, "lower_valuations"),
        (0.15, 0.15, 1.2, "lower_volume"),
        (0.05, 0.3, 1.2, None),
        (0.0, 0.0, 1.0, None),
    ],
)
def test_suspect_drop_resolution(treatment_rate, holdout_rate, probe_factor, expected):
    assert resolve_drop({TREATMENT_ARM: treatment_rate, HOLDOUT_ARM: holdout_rate}, probe_factor) == expected


@pytest.mark.parametrize("seed", range(5))
def test_run_lengths_do_not_depend_on_batching(seed):
    rng = np.random.default_rng(seed)
    sale_flags = np.repeat(rng.random(30) < 0.5, rng.integers(1, 40, 30)).tolist()
    run_lengths = []
    while len(run_lengths) < len(sale_flags):
        start, stop = max(len(run_lengths) - FULL_WEIGHT_RUN_LENGTH - 1, 0), len(run_lengths) + rng.integers(1, 20)
        run_lengths += extend_run_lengths(sale_flags[start:stop], run_lengths[start:], counts_sales=True)
    assert run_lengths == extend_run_lengths(sale_flags, [], counts_sales=True)


def test_total_weight_of_endless_run_is_bounded():
    assert sum(map(compute_weight, extend_run_lengths([False] * 10_000, [], counts_sales=False))) < 20
    assert extend_run_lengths([True] * 100, [], counts_sales=False) == [None] * 100


@pytest.mark.parametrize("factor", [100, 0.01, 1000])
@pytest.mark.parametrize("changed_count", [0, 20, 30])
def test_covariate_unit_change_is_detected_and_reversed(factor, changed_count):
    rng, scale = np.random.default_rng(0), CovariateScale(declared_max=1e9)
    for _ in range(200):
        scale.add_block(rng.lognormal(3, 1, 50).tolist())
        assert scale.drift_factor is None
    scale.add_block((rng.lognormal(3, 1, 50) * np.where(np.arange(50) < changed_count, factor, 1)).tolist())
    scale.add_block((factor * rng.lognormal(3, 1, 50)).tolist())
    assert scale.drift_factor is not None
    scale.add_block(rng.lognormal(3, 1, 50).tolist())
    assert scale.drift_factor is None


@pytest.mark.parametrize("quotes_per_hour", [10, 100, 5_000])
@pytest.mark.parametrize("rounding", [np.floor, np.asarray])
def test_hour_of_day_is_not_drift(quotes_per_hour, rounding):
    hours, scale = rounding((15 + np.arange(30 * quotes_per_hour) / quotes_per_hour) % 24), CovariateScale(24.0)
    for block in hours.reshape(-1, 50):
        scale.add_block(block.tolist())
        assert scale.drift_factor is None


def test_heavy_tailed_revenue_drifts_only_in_new_unit():
    rng, scale = np.random.default_rng(0), RevenueScale()
    for ordinal, amount in enumerate(rng.lognormal(3, 1.3, 20_000)):
        scale.add_sale(ordinal, amount, is_unit_price=False)
        assert not scale.is_drifting
    for ordinal, amount in enumerate(100 * rng.lognormal(3, 1.3, 30), 20_000):
        scale.add_sale(ordinal, amount, is_unit_price=False)
    assert scale.is_drifting
    assert scale.min_ordinal == pytest.approx(20_000, abs=5)


def test_sample_ratio_holds_under_continuous_monitoring():
    for seed in range(20):
        holdout_sizes = np.cumsum(np.random.default_rng(seed).random(20_000) < 0.1)
        assert not any(
            check_sample_ratio(n - holdout_sizes[n - 1], holdout_sizes[n - 1], 0.1) for n in range(1, 20_000, 37)
        )
    assert check_sample_ratio(280, 720, 0.2).alarm_kind == "sample_ratio"


@pytest.mark.parametrize(
    ("holdout", "expected_text"),
    [
        (OutcomeCounts(expired_count=600, sale_count=400), "no-sale outcomes are reported"),
        (OutcomeCounts(reported_no_sale_count=600, sale_count=400, mismatch_count=300), "other than the price"),
        (OutcomeCounts(void_count=80, reported_no_sale_count=520, sale_count=400), "void"),
    ],
)
def test_outcome_imbalance_names_its_cause(holdout, expected_text):
    treatment = OutcomeCounts(reported_no_sale_count=700, sale_count=300)
    assert expected_text in check_outcome_balance(treatment, holdout, 1.0).reason
    assert check_outcome_balance(treatment, OutcomeCounts(reported_no_sale_count=500, sale_count=500), 1.0) is None


def test_resent_feedback_is_not_mostly_late_but_persistent_delay_is():
    monitor = FeedbackMonitor()
    monitor.record_feedback(0, 1, is_late=False)
    for ordinal in range(1, 1_000):
        monitor.record_feedback(ordinal, 2_000, is_late=True)
    assert not monitor.is_mostly_late
    for ordinal in range(2_000, 2_050):
        monitor.record_feedback(ordinal, ordinal + 100, is_late=True)
    assert monitor.is_mostly_late
