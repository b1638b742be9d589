"""Forecasts from the sales totals of items that share the shocks and the drift of their periods."""

import numpy as np
import pytest

from tldp_core.demand import context
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.training_data import DemandSpec
from tldp_core.observations import Observations
from tldp_core.offers import Offers

DAY_SECONDS, START_TIME = 86_400, 1_577_836_800
ITEM_COUNT, VOLUME = 12, 200
ITEM_KEYS = np.arange(1, ITEM_COUNT + 1)


def forecast_multipliers(period_multipliers, period_days=7, *, has_future_time=True):
    """Fit periods whose demand has `period_multipliers`, and return the forecast multipliers of the next 12."""
    rng, period_count = np.random.default_rng(0), len(period_multipliers)
    period, item = np.indices((period_count + 12, ITEM_COUNT)).reshape(2, -1)
    local_time = START_TIME + DAY_SECONDS * period_days * period * 1.0
    offers = Offers(np.empty((len(item), 0)), ITEM_KEYS[item], np.ones(len(item)), local_time)
    is_past = period < period_count
    past, future, price = (
        offers.select_rows(is_past),
        offers.select_rows(~is_past),
        rng.uniform(0.7, 1.3, is_past.sum()),
    )
    units = rng.poisson(VOLUME * period_multipliers[period[is_past]] * price**-2) * 1.0
    columns = {"item_key": past.item_key, "list_price": past.list_price, "local_time": past.local_time}
    observations = Observations(past.covariates, price, 0 * price, units, np.zeros(len(price), bool), **columns)
    estimator = DemandEstimator.fit(DemandSpec("units", (), 0.7, 1.3, is_relative=True), observations)
    future = future if has_future_time else future._replace(local_time=None)
    return estimator.predict_demand(future, np.ones((len(future.item_key), 1)))[:, 0] / VOLUME


def test_forecast_is_mean_of_weekly_shocks_without_spurious_season():
    multipliers = np.tile([0.4, 2.5, 2.5, 0.4, 1.0], 14)
    assert forecast_multipliers(multipliers) == pytest.approx(multipliers.mean(), rel=0.1)


@pytest.mark.parametrize("has_future_time", [True, False])
def test_forecast_keeps_latest_level_after_shift(has_future_time):
    multipliers = forecast_multipliers(np.repeat([1.0, 1.5], [40, 20]), has_future_time=has_future_time)
    assert multipliers == pytest.approx(1.5, rel=0.08)


def test_forecast_from_three_years_keeps_latest_level():
    assert forecast_multipliers(np.array([1.0, 1.2, 1.4]), period_days=365) == pytest.approx(1.4, rel=0.06)


def test_forecast_for_new_item_is_mean_of_items():
    rng, item = np.random.default_rng(0), np.repeat(np.arange(300), 6)
    volumes, price = 50 * rng.lognormal(0, 0.8, 300), rng.uniform(0.7, 1.3, len(item))
    units, no_covariates = rng.poisson(volumes[item] * price**-2) * 1.0, np.empty((len(item), 0))
    columns = {"item_key": item + 1, "list_price": np.ones(len(item))}
    observations = Observations(no_covariates, price, 0 * price, units, np.zeros(len(item), bool), **columns)
    estimator = DemandEstimator.fit(DemandSpec("units", (), 0.7, 1.3, is_relative=True), observations)
    forecast = estimator.predict_demand(Offers(np.empty((1, 0)), np.array([999]), np.ones(1)), np.ones((1, 1)))
    assert forecast.item() == pytest.approx(volumes.mean(), rel=0.1)


@pytest.mark.parametrize(("period_days", "has_weekday"), [(1, True), (30, False), (365, False)])
def test_weekday_is_estimable_only_from_days_of_one_week(period_days, has_weekday):
    offers = Offers(np.empty((20, 0)), local_time=START_TIME + DAY_SECONDS * period_days * np.arange(20.0))
    assert context.find_estimable_columns(context.append_context(offers))[context.WEEKDAY] == has_weekday
