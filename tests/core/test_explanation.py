"""Price summaries and group comparisons, on price functions whose attribution is known."""

from dataclasses import replace

import numpy as np
import pytest

from tldp_core.explanation.groups import compare_groups
from tldp_core.explanation.summary import summarize_prices
from tldp_core.observations import Observations
from tldp_core.policies.base import PolicyConfig
from tldp_core.price_grid import create_step_grid
from tldp_core.pricing.decision import PriceDecision

ROW_COUNT, STEP, SECONDS_PER_DAY = 1000, 0.001, 86_400
CONFIG = PolicyConfig("purchase", create_step_grid(0, STEP, 10**6), (0, 3, 0))


@pytest.fixture
def customers():
    rng, ones = np.random.default_rng(0), np.ones(ROW_COUNT)
    basket = rng.random(ROW_COUNT)
    # The last covariate is almost a copy of the first, and has no effect.
    covariates = np.column_stack([basket, rng.integers(3, size=ROW_COUNT), 0.99 * basket])
    covariates[::10, 1] = np.nan
    local_time = 1.8e9 + rng.uniform(0, 30 * SECONDS_PER_DAY, ROW_COUNT)
    return Observations(covariates, ones, rng.uniform(5, 9, ROW_COUNT), ones, ones > 0, local_time=local_time)


def summarize_function(get_prices, config, customers):
    def select_prices(batch):
        return PriceDecision(*[np.rint(get_prices(batch.offers, batch.objective.unit_cost) / STEP).astype(int)] * 2)

    return summarize_prices(select_prices, config, customers)


def test_additive_price_is_attributed_exactly(customers):
    def get_terms(offers, cost):
        basket, level, _ = offers.covariates.T
        is_thursday = offers.local_time // SECONDS_PER_DAY % 7 == 0
        return np.column_stack(
            [10 * basket, np.nan_to_num(level**2, nan=-3), 0 * cost, cost / 2, 0 * cost, is_thursday]
        )

    summary = summarize_function(lambda *inputs: 20 + np.nansum(get_terms(*inputs), axis=1), CONFIG, customers)
    terms = get_terms(customers.offers, customers.cost)
    contributions = summary.compute_contributions(customers.offers, customers.cost)
    assert summary.mean_price == pytest.approx(20 + terms.sum(axis=1).mean(), abs=0.01)
    np.testing.assert_allclose(contributions, terms - terms.mean(axis=0), atol=0.01)
    assert not contributions[:, 2].any()


def test_catalogue_contributions_scale_with_the_list_price(customers):
    def get_prices(offers, cost):
        return offers.list_price * (0.9 + 0.2 * np.nan_to_num(offers.covariates[:, 0]))

    customers = replace(customers, list_price=np.linspace(20, 200, ROW_COUNT))
    summary = summarize_function(get_prices, replace(CONFIG, relative_bounds=(0.7, 1.3)), customers)
    prices, basket = get_prices(customers.offers, None), customers.covariates[:, 0]
    contributions = summary.compute_contributions(customers.offers, customers.cost)
    assert summary.mean_price == pytest.approx(prices.mean(), abs=0.02)
    np.testing.assert_allclose(summary.mean_price + contributions.sum(axis=1), prices, atol=0.02)
    np.testing.assert_allclose(contributions[:, 0], 0.2 * (basket - basket.mean()) * customers.list_price, atol=0.02)


def test_gap_ignores_a_small_extreme_group():
    groups = np.repeat([0, 1, 2], [40, 40, 1])
    contributions = np.array([[1.0, 2.0], [0.0, -1.0], [50.0, 0.0]])[groups]
    sales = np.where(groups == 2, np.nan, np.arange(81) % 4 == 0)
    comparison = compare_groups(groups, 10 + contributions.sum(axis=1), sales, contributions)
    assert (comparison.highest_group, comparison.lowest_group) == (0, 1)
    np.testing.assert_array_equal(comparison.gap_contributions, [1, 3])
    np.testing.assert_array_equal(comparison.sale_rates, [0.25, 0.25, np.nan])
