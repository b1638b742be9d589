"""Projection of young sales to the outcome horizon."""

import numpy as np
import pytest

from tldp_pricing.training.development import INTERVAL_COUNT, SaleHistories, find_intervals, project_event_profits


def simulate_subscriptions(max_completed_intervals, sale_count=20_000):
    """Return sales that renew once per interval, at a rate that falls with price, and their complete payments."""
    rng = np.random.default_rng(0)
    prices, plans = rng.uniform(10, 30, sale_count), rng.integers(2, size=sale_count)
    renewal_rates = 1 - prices / 200 - 0.03 * plans
    payments = prices[:, None] * np.cumprod(rng.random((sale_count, INTERVAL_COUNT)) < renewal_rates[:, None], axis=1)
    completed_intervals = rng.integers(max_completed_intervals + 1, size=sale_count)
    reported_payments = payments * (np.arange(INTERVAL_COUNT) < completed_intervals[:, None])
    covariates = np.column_stack([plans, np.full(sale_count, np.nan)])
    return SaleHistories(prices, prices, prices - 2, covariates, completed_intervals, reported_payments), payments


def test_interval_includes_its_end():
    ages = np.array([-1.0, 0, 10, 10.5, 240, 241])
    assert find_intervals(ages, 10.0 * INTERVAL_COUNT).tolist() == [0, 0, 0, 1, INTERVAL_COUNT - 1, INTERVAL_COUNT]


@pytest.mark.parametrize("max_completed_intervals", [8, INTERVAL_COUNT])
def test_young_sales_are_valued_at_the_age_of_the_oldest(max_completed_intervals):
    sales, payments = simulate_subscriptions(max_completed_intervals)
    projected, expected = project_event_profits(sales, [2, 0]), payments[:, :max_completed_intervals].sum(axis=1)
    is_oldest, is_young = sales.completed_intervals == max_completed_intervals, sales.completed_intervals < 4
    assert projected[is_oldest] == pytest.approx(expected[is_oldest])
    for is_in_segment in (sales.relative_price < 15, sales.relative_price > 25, sales.covariates[:, 0] == 1):
        selected = is_young & is_in_segment
        assert projected[selected].mean() == pytest.approx(expected[selected].mean(), rel=0.07)


def test_reported_events_count_before_any_cohort_exists():
    sales, _ = simulate_subscriptions(0, sale_count=50)
    sales.event_profits[3, 0] = -20
    assert project_event_profits(sales, [2, 0]).tolist() == [0, 0, 0, -20] + [0] * 46
