"""Reported profit, goals and monotonic prices, without a service."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import isotonic_regression

from tldp_core.observations import Observations, Source
from tldp_core.offers import Offers
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.policies.reference import create_reference_batch
from tldp_core.price_grid import create_ladder_grid, create_step_grid
from tldp_core.pricing.decision import PriceDecision
from tldp_core.pricing.goal import Goal
from tldp_core.pricing.monotonicity import fit_isotonic, fit_monotonic_knots, select_monotonic_prices
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.pricing.sale_rate import solve_multiplier
from tldp_core.pricing.sale_value import fit_sale_value

COST = 8.0
CONFIG = PolicyConfig("purchase", create_step_grid(10, 0.25, 121), (0, 3), COST)


def create_sales(row_count, get_value, list_prices=None, seed=0):
    """Return sales of one unit whose profit is `get_value(rng, covariates, prices)`."""
    rng = np.random.default_rng(seed)
    covariates = np.column_stack([rng.random(row_count), rng.integers(3, size=row_count)])
    prices = rng.uniform(15, 30, row_count) if list_prices is None else list_prices * rng.uniform(0.7, 1.3, row_count)
    ones, profit = np.ones(row_count), get_value(rng, covariates, prices)
    return Observations(covariates, prices, COST * ones, ones, ones > 0, list_price=list_prices, profit=profit)


def predict_values(sales, sources=(), offers=None, prices=None):
    """Return the fitted value of each row of `sales`, or of `offers` at `prices`."""
    model = fit_sale_value(sales, sources, CONFIG.level_counts, is_relative=sales.list_price is not None)
    offers, prices = (sales.offers, sales.price) if offers is None else (offers, prices)
    objective = model.adjust_objective(offers, create_profit_objective(np.full(len(prices), COST)))
    return objective.compute_values("purchase", prices[:, None], np.ones((len(prices), 1)))[:, 0]


def create_batch(config, covariates):
    return create_reference_batch(config, Offers(covariates), np.full(len(covariates), COST))


@pytest.fixture(scope="module")
def history():
    offers = create_sales(1500, lambda rng, x, p: rng.random(len(p)))
    sale_probability = 0.8 / (1 + np.exp((offers.price - 18 - 10 * offers.covariates[:, 0]) / 3))
    return replace(offers, outcome=(offers.profit < sale_probability) * 1.0, profit=None)


@pytest.fixture(scope="module")
def restore_policy(history):
    """A function that returns the one fitted policy under a changed config."""
    state = ObjectivePolicy.from_sources(CONFIG, [Source("history", history, is_target_history=True)]).export_state()
    return lambda **changes: ObjectivePolicy.from_state(replace(CONFIG, **changes), state, list)


def test_profit_equal_to_rounded_margin_fits_no_model():
    sales = create_sales(500, lambda rng, x, p: (p - COST).round(2))
    assert fit_sale_value(sales, [], CONFIG.level_counts, is_relative=False) is None
    sales.profit[7] *= 1000
    assert fit_sale_value(sales, [], CONFIG.level_counts, is_relative=False) is None


def test_subscription_value_is_recovered_despite_outliers():
    sales = create_sales(2000, lambda rng, x, p: (p - COST) * (12 - 0.3 * p + 2 * (x[:, 1] == 2)))
    expected = sales.profit.copy()
    sales.profit[:2] = 1e9, -1e7
    np.testing.assert_allclose(predict_values(sales), expected, rtol=0.02)


def test_rare_large_losses_are_not_outliers():
    sales = create_sales(5000, lambda rng, x, p: np.where(rng.random(len(p)) < 0.01, -500, p - COST))
    assert predict_values(sales).mean() == pytest.approx(sales.profit.mean(), abs=1)


def test_catalogue_value_has_fixed_fee_and_item_effects():
    items = np.arange(3000) % 30
    list_prices = 20.0 + 5 * items
    sales = create_sales(3000, lambda rng, x, p: p - COST - 3 - 0.2 * list_prices * (items == 4), list_prices)
    sales = replace(sales, item_key=items + 1)
    np.testing.assert_allclose(predict_values(sales) / list_prices, sales.profit / list_prices, atol=0.03)


def test_source_profit_applies_until_the_market_reports_its_own():
    source = Source("history", create_sales(1000, lambda rng, x, p: 3 * (p - COST)))
    own_sales = create_sales(8000, lambda rng, x, p: 2 * (p - COST), seed=1)
    arguments = [source], Offers(np.array([[0.5, 1.0]])), np.array([18.0])
    assert predict_values(replace(own_sales, profit=None), *arguments) == pytest.approx(30, rel=0.02)
    assert predict_values(own_sales, *arguments) == pytest.approx(20, rel=0.03)


def test_goal_is_equivalent_to_a_change_of_cost(history, restore_policy):
    batch = create_batch(CONFIG, history.covariates[:50])

    def select_prices(unit_cost, **fields):
        changed = batch._replace(objective=create_profit_objective(np.full(50, unit_cost)), **fields)
        return restore_policy().select_prices(changed).price_index.tolist()

    def select_goal_prices(requests=batch, **changes):
        return restore_policy(**changes).select_prices(requests).price_index.tolist()

    assert select_goal_prices(goal=Goal(revenue_weight=1)) == select_prices(COST / 2) != select_prices(COST)
    assert select_goal_prices(goal=Goal(sale_value=4), tax_rate=0.25) == select_prices(COST - 5)
    taxed_batch = batch._replace(tax_rate=np.full(50, 0.5))
    assert select_goal_prices(taxed_batch, goal=Goal(sale_value=4)) == select_prices(COST - 6)
    assert select_prices(COST, opportunity_cost=np.full(50, 2.0)) == select_prices(COST + 2)


def test_all_layers_survive_a_snapshot(history):
    config = replace(CONFIG, goal=Goal(min_sale_rate=0.7), monotonic_directions=(1, -1))
    reported = replace(history, profit=history.outcome * (2 * history.price - 20)).select_rows(slice(400))
    policy = ObjectivePolicy.from_sources(config, [Source("history", reported, is_target_history=True)])
    restored = ObjectivePolicy.from_state(config, policy.export_state(), list)
    batch = create_batch(config, history.covariates[:100])
    assert restored.sale_rate == policy.sale_rate
    assert policy.sale_rate.multiplier > 0
    np.testing.assert_array_equal(restored.select_prices(batch), policy.select_prices(batch))


@pytest.mark.parametrize(("min_rate", "expected_multiplier"), [(0.1, 0), (0.4, 2), (0.598, 3.98), (0.9, 3.94)], ids=str)
def test_multiplier_is_the_smallest_that_reaches_the_rate(min_rate, expected_multiplier):
    solution = solve_multiplier(lambda multiplier: min(0.2 + 0.1 * multiplier, 0.6), min_rate, 0, 5)
    assert solution.multiplier == pytest.approx(expected_multiplier, abs=0.01)
    assert solution.max_rate == 0.6


def test_isotonic_fit_matches_scipy():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(20, 9)), rng.uniform(0.1, 5, 9)
    expected = [isotonic_regression(row, weights=weights).x for row in values]
    np.testing.assert_allclose(fit_isotonic(values, weights), expected)


@pytest.mark.parametrize("seed", range(5))
def test_any_price_function_becomes_monotonic(seed):
    """The price is a hash of the covariates and the random key, so it has no order of its own."""
    rng, directions, level_counts = np.random.default_rng(seed), (1, -1, 0, 1), (0, 30, 0, 3)
    config = replace(CONFIG, price_grid=create_ladder_grid(rng.uniform(10, 40, 200)), level_counts=level_counts)
    customers = np.column_stack([rng.random(200) ** 3, rng.integers(30, size=200), rng.random(200), np.arange(200) % 3])
    knots = fit_monotonic_knots(directions, level_counts, customers)
    customers[rng.random(customers.shape) < 0.1] = np.nan

    def select_prices(batch):
        noise = np.sin(np.nan_to_num(batch.covariates) @ [1e3, 77, 5e2, 31] + batch.random_key % 1000)
        return PriceDecision(*[(100 + 60 * noise).astype(np.int64)] * 2)

    for index, values in [(0, np.sort(rng.random(30))), (1, range(30)), (3, range(3))]:
        prices = []
        for value in values:
            covariates = customers.copy()
            covariates[:, index] = value
            prices.append(select_monotonic_prices(select_prices, create_batch(config, covariates), directions, knots))
        steps = directions[index] * np.diff(prices, axis=0)
        assert steps.min() == 0 < steps.max()


def test_monotonic_additive_prices_are_unchanged():
    covariates = np.random.default_rng(0).random((300, 2))
    batch, knots = create_batch(CONFIG, covariates), fit_monotonic_knots((1, -1), (0, 0), covariates)

    def select_prices(batch):
        return PriceDecision(*[np.rint(50 + np.nan_to_num(batch.covariates) @ [60, -40]).astype(np.int64)] * 2)

    np.testing.assert_allclose(
        select_monotonic_prices(select_prices, batch, (1, -1), knots), select_prices(batch), atol=2
    )
