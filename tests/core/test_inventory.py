"""The bid price and the inventory profile."""

import numpy as np
import pytest

from benchmarks import inventory as benchmark
from tldp_core.observations import Observations
from tldp_core.offers import Offers
from tldp_core.pricing.bid_prices import InventoryBatch, compute_plans
from tldp_core.pricing.inventory_estimation import estimate_dispersion, estimate_profile, list_item_histories
from tldp_core.pricing.inventory_profile import create_constant_profile
from tldp_core.pricing.objective import create_profit_objective

DAY = benchmark.DAY


def compute_exponential_plans(units, future_count, *, level=1.0, outcome="purchase", price_range=(0.2, 8.0)):
    """Return the plans for the demand `level` * exp(-price), whose optimal price is 1 plus the bid price."""
    ones = np.ones(len(units))
    batch = InventoryBatch(
        offers=Offers(np.empty((len(units), 0)), np.zeros(len(units), int)),
        objective=create_profit_objective(0 * ones),
        min_price=price_range[0] * ones,
        max_price=price_range[1] * ones,
        units=np.array(units, float),
        current_count=ones,
        future_count=future_count * ones,
        rate_variance=0 * ones,
        time_to_deadline=DAY * ones,
        local_deadline=DAY * ones,
    )
    predictor = benchmark.Predictor(lambda _item, _covariates, prices: level * np.exp(-prices), *np.zeros((2, 1)))
    return compute_plans(predictor, outcome, create_constant_profile(0), batch)


@pytest.mark.parametrize(("unit_count", "visitor_count"), [(1, 20), (5, 54), (30, 100)])
def test_few_units_earn_almost_the_exact_optimum(unit_count, visitor_count):
    assert 0 <= benchmark.compute_exact_loss(unit_count, visitor_count, "complete") < 0.2


@pytest.mark.parametrize("price_range", [(0.2, 8.0), (0.05, 50.0)])
def test_many_units_have_the_fluid_bid_price(price_range):
    plans = compute_exponential_plans([1e4, 5e4, 1e6], 1e6, price_range=price_range)
    assert plans.bid_price == pytest.approx([np.log(100) - 1, np.log(20) - 1, 0], abs=0.1)
    assert plans.units_left[2] == pytest.approx(1e6 * (1 - 1 / np.e), rel=0.01)
    assert np.isnan(plans.sell_out_margin[2])


def test_last_period_prices_to_clear_the_units():
    plans = compute_exponential_plans([100], 0, level=2000, outcome="units")
    assert 1 + plans.bid_price[0] == pytest.approx(np.log(20), abs=0.1)


def test_excess_demand_at_the_highest_price_sells_out_early():
    plans = compute_exponential_plans([100], 1000, price_range=(1.0, 1.0))
    assert plans.sell_out_margin[0] == pytest.approx(DAY * (1 - 100 * np.e / 1000), rel=0.05)


def test_bid_price_decreases_in_units_and_is_independent_of_other_items():
    units = np.geomspace(1, 200, 40)
    bid_prices = compute_exponential_plans(units, 300).bid_price
    assert np.all(np.diff(bid_prices) < 0.02)
    assert bid_prices[-1] < 1e-3
    assert [compute_exponential_plans([count], 300).bid_price[0] for count in units] == pytest.approx(bid_prices)


def test_profile_recovers_traffic_and_customer_mix():
    profile = benchmark.fit_profile(benchmark.create_flights(np.random.default_rng(0)), "complete")
    assert profile.get_traffic(15 * DAY) / profile.get_traffic(30 * DAY) == pytest.approx(np.e / (1 + np.e), abs=0.02)
    assert profile.forecast_quote_count(30 * DAY, 0, 0)[0] == pytest.approx(400 * np.exp(0.08), rel=0.15)
    assert profile.forecast_quote_count(15 * DAY, 15 * DAY, 500)[0] == pytest.approx(500 * np.e, rel=0.1)
    business_shares = profile.customers[:, :, 0].mean(axis=1)
    assert business_shares[0] > 0.4 > 0.1 > business_shares[-1]


def test_covariate_that_follows_time_is_projected_to_the_deadline():
    profile = benchmark.fit_profile(benchmark.create_festivals(np.random.default_rng(0)), "complete")
    assert profile.is_persistent.tolist() == [True, False]
    times = DAY * np.array([[16.0, 8.0, 0.0]])
    projection = profile.project_covariates(np.array([[0.5, 0.9]]), times[:, 0], times, np.array([0, 8, 15]))
    mean_slope = np.mean(1 / np.arange(15, 46))
    assert projection[0, :, 0] == pytest.approx([0.5, 0.5 + 8 * mean_slope, 1.0], abs=0.04)
    assert projection[0, 0, 1] < 0.1 < 0.9 < projection[0, 2, 1]


@pytest.mark.parametrize("seed", range(20))
def test_sparse_histories_with_missing_values_give_a_finite_profile(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([1, 3, 30, 900]))
    times = DAY * np.sort(rng.integers(0, rng.choice([1, 2, 50]), row_count)).astype(float)
    covariates = np.c_[times / (50 * DAY), rng.random(row_count), rng.integers(0, 3, row_count)]
    covariates[rng.random(covariates.shape) < rng.choice([0, 0.02])] = np.nan
    times[rng.random(row_count) < rng.choice([0, 0.1])] = np.nan
    zeros, keys = np.zeros(row_count), rng.integers(0, rng.choice([1, 5, 400]), row_count)
    observations = Observations(covariates, zeros, zeros, zeros, zeros > 0, item_key=keys, local_time=times)
    histories = list_item_histories(observations, is_own=True)
    profile = estimate_profile(histories, [0, 0, 3], lambda rows: np.nansum(rows, axis=1))
    assert np.all(np.diff(profile.traffic) > 0)
    assert np.isfinite(profile.covariate_paths).all()
    assert np.isfinite(profile.forecast_quote_count(DAY, 0, 0)).all()


def test_dispersion_is_recovered():
    rng = np.random.default_rng(0)
    means = rng.lognormal(2, 1, 5000)
    assert estimate_dispersion(rng.poisson(means * rng.gamma(4, 0.25, 5000)), means) == pytest.approx(0.25, abs=0.03)
