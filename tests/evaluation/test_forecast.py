"""`tldp forecast` on markets with known demand. benchmarks/forecast_coverage.py measures the coverage."""

import json
from datetime import date

import numpy as np
import polars as pl
import pytest

from tests.evaluation.catalogue_log import CATALOGUE_CONFIG, WEEKEND_FACTOR, compute_profits, write_catalogue_log
from tldp_pricing.config import parse_config
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.forecast import LaunchPeriod, build_report, read_inputs, run_forecast
from tldp_pricing.evaluation.forecast.customers import move_to_launch
from tldp_pricing.evaluation.forecast.learning import list_checkpoints

MARKET_KEYS = "price = { min = 10, max = 40, step = 0.5 }\ncost = 8\n"
DAY_SECONDS = 86_400


def compute_sale_probability(prices, volume=0.5):
    return volume / (1 + np.exp((prices - 24) / 3))


def write_source(directory, name="a", volume=0.5, keys="", prices=None):
    """Write a history with 3,000 rows, and return its config table."""
    rng = np.random.default_rng(list(name.encode()))
    prices = rng.uniform(10, 40, 3000).round(1) if prices is None else prices
    is_sold = rng.random(len(prices)) < compute_sale_probability(prices, volume)
    pl.DataFrame({"price": prices, "sold": is_sold, "rival": 18.0}).write_csv(directory / f"{name}.csv")
    return f'[[markets.shop.sources]]\npath = "{name}.csv"\nprice = "price"\nsold = "sold"\n{keys}\n'


def run_config(directory, config_text, customer_count=200, period=None):
    market = parse_config(config_text, directory / "tldp.toml").markets["shop"]
    return run_forecast(read_inputs("shop", market), customer_count, period)


def compute_forecast(directory, keys, sources, customer_count=200):
    return run_config(directory, f"[markets.shop]\n{MARKET_KEYS}{keys}\n{sources}", customer_count).forecast


def compute_relative_width(estimate):
    return (estimate.high - estimate.low) / estimate.mean


def test_forecast_matches_known_demand_in_another_currency_and_tax(tmp_path):
    source = write_source(tmp_path, keys='own = true\ncurrency = "EUR"\nprice_scale = 160\ntax_rate = 0\nname = "<b>"')
    keys = 'currency = "JPY"\nprice = { min = 2000, max = 8000 }\ncost = 1280\ntax_rate = 0.25\nbaseline_price = 5600\n'
    run = run_config(tmp_path, f"[markets.shop]\n{keys}{source}", 1000)
    forecast, prices = run.forecast, np.linspace(10, 40, 301)
    true_profits = 1000 * 160 * (prices - 8) * compute_sale_probability(prices)
    assert forecast.baseline_profit.mean == pytest.approx(np.interp(28, prices, true_profits), rel=0.2)
    assert forecast.profit.mean + forecast.exploration_cost == pytest.approx(true_profits.max(), rel=0.1)
    assert 0 < forecast.exploration_cost < 0.05 * forecast.profit.mean
    assert forecast.extra_profit.mean == pytest.approx(forecast.profit.mean - forecast.baseline_profit.mean)
    assert forecast.profit.low < forecast.profit.mean < forecast.profit.high
    assert forecast.bad_case.profit < 0.95 * forecast.profit.mean
    assert json.loads(json.dumps(forecast.to_json(), allow_nan=False))["currency"] == "JPY"
    html = build_report(run).render_html()
    assert all(text in html for text in ("¥5,600", "25% tax", "&lt;b&gt; by 160"))


def test_interval_widens_from_own_history_to_disagreeing_sources(tmp_path):
    source_sets = [
        write_source(tmp_path, keys="own = true"),
        write_source(tmp_path) + write_source(tmp_path, "b"),
        write_source(tmp_path),
        write_source(tmp_path) + write_source(tmp_path, "c", volume=0.2),
    ]
    forecasts = [compute_forecast(tmp_path, "baseline_price = 20", sources) for sources in source_sets]
    assert np.all(np.diff([compute_relative_width(forecast.baseline_profit) for forecast in forecasts]) > 0)


def test_holdout_and_traffic_fraction_scale_extra_profit_and_verdict(tmp_path):
    source, keys = write_source(tmp_path), "baseline_price = 28\nholdout = 0.5\n"
    full = compute_forecast(tmp_path, keys, source, 400)
    ramp = compute_forecast(tmp_path, keys + "traffic_fraction = 0.1", source, 4000)
    assert full.policy_customers == ramp.policy_customers == 200
    assert ramp.extra_profit.mean == pytest.approx(full.extra_profit.mean)
    assert ramp.baseline_profit.mean == pytest.approx(10 * full.baseline_profit.mean)
    assert ramp.customers_to_verdict == 10 * full.customers_to_verdict


def test_price_limits_bind_policy_and_baseline_at_unclamped_value(tmp_path):
    keys = """baseline_price = 20
        covariates = { rival = { min = 0, max = 5 } }
        price_limits = [{ relative_to = "rival", min = 1.5, max = 1.5 }]"""
    forecast = compute_forecast(tmp_path, keys, write_source(tmp_path))
    assert (forecast.mean_initial_price, forecast.mean_baseline_price) == pytest.approx((27, 27))
    assert (forecast.extra_profit.high, forecast.exploration_cost) == pytest.approx((0, 0), abs=1e-6)
    assert forecast.customers_to_verdict is None


def test_paper_policy_without_baseline_is_compared_with_best_single_price(tmp_path):
    forecast = compute_forecast(tmp_path, 'policy = "abe"', write_source(tmp_path))
    assert (forecast.baseline, forecast.mean_baseline_price) == ("best_single_price", pytest.approx(20, abs=2))
    assert forecast.extra_profit.mean < 0 < forecast.exploration_cost


def test_reported_profit_replaces_margin(tmp_path):
    source = write_source(tmp_path)
    history = pl.read_csv(tmp_path / "a.csv")
    history.with_columns(net=(pl.col("price") - 14) * pl.col("sold") - 0.5).write_csv(tmp_path / "a.csv")
    margin, reported = (
        compute_forecast(tmp_path, "baseline_price = 20", source + keys).baseline_profit.mean
        for keys in ("", 'profit = "net"')
    )
    assert reported == pytest.approx(margin * (20 - 14) / (20 - 8) - 0.5 * 200, rel=0.05)


def test_revenue_market_with_negative_prices_has_finite_forecast(tmp_path):
    rng = np.random.default_rng(0)
    prices = rng.uniform(-1, 1, 1000)
    pl.DataFrame({"price": prices, "y": 5 - 4 * prices**2 + rng.normal(size=1000)}).write_csv(tmp_path / "a.csv")
    config_text = """[markets.shop]
        outcome = "revenue"
        silence = "void"
        price = { min = -1, max = 1 }
        baseline_price = -0.5
        sources = [{ path = "a.csv", price = "price", revenue = "y", own = true }]"""
    run = run_config(tmp_path, config_text, 100)
    assert (run.forecast.profit.mean, run.forecast.baseline_profit.mean) == pytest.approx((500, 400), rel=0.06)
    assert "nan" not in build_report(run).render_html()


def test_constant_source_price_produces_warning(tmp_path):
    forecast = compute_forecast(tmp_path, "baseline_price = 30", write_source(tmp_path, prices=np.full(500, 20.0)))
    assert "says little about the effect of price" in forecast.warnings[0]
    assert any("100% of the baseline prices are outside" in warning for warning in forecast.warnings)


def test_catalogue_forecast_uses_list_prices_and_launch_period(tmp_path):
    log = write_catalogue_log(tmp_path)
    year, weekend = (
        run_config(tmp_path, CATALOGUE_CONFIG, period=period).forecast
        for period in (None, LaunchPeriod(date(2024, 3, 2), 2))
    )
    true_profit = 200 * compute_profits(log, log["list"].to_numpy()).mean()
    assert (year.baseline, year.baseline_profit.mean) == ("list_price", pytest.approx(true_profit, rel=0.12))
    assert year.mean_initial_price / year.mean_baseline_price == pytest.approx(0.9, abs=0.07)
    expected_ratio = 7 * WEEKEND_FACTOR / (5 + 2 * WEEKEND_FACTOR)
    assert weekend.baseline_profit.mean / year.baseline_profit.mean == pytest.approx(expected_ratio, rel=0.15)


@pytest.mark.parametrize("day_count", [1, 7, 10, 365])
def test_launch_times_are_in_period_and_keep_hour_and_weekday(day_count):
    rng = np.random.default_rng(0)
    times = rng.integers(1.5e9, 1.6e9, 500).astype(float)
    moved = move_to_launch(times, times.max(), LaunchPeriod(date(1970, 1, 11), day_count), rng)
    assert 10 <= moved.min() / DAY_SECONDS <= moved.max() / DAY_SECONDS < 10 + day_count
    assert not np.any((moved - times) % (min(day_count, 7) * DAY_SECONDS))


@pytest.mark.parametrize("customer_count", [0.3, 200, 201, 1e12])
def test_checkpoints_increase_to_customer_count(customer_count):
    checkpoints = list_checkpoints(customer_count)
    assert (checkpoints[0], checkpoints[-1]) == (0, customer_count)
    assert np.all(np.diff(checkpoints) > 0)


@pytest.mark.parametrize(
    ("keys", "source_options", "expected_message"),
    [
        ("", None, "has no sources"),
        ('cost = "request"', {}, "has no cost column"),
        ("", {"volume": 0.005}, "at least 30 sales"),
        ('sources = [{ market = "other" }]\n[markets.other]\nprice.ladder = [1]', None, "no store has the market"),
        ("", {"keys": 'set_id = "rival"', "volume": 0}, "choice set of 3,000 rows"),
        ("traffic_fraction = 0\nbaseline_price = 20", {}, "traffic_fraction = 0"),
    ],
)
def test_unusable_market_raises_error_with_cause(tmp_path, keys, source_options, expected_message):
    source = "" if source_options is None else write_source(tmp_path, **source_options)
    with pytest.raises(TldpError, match=expected_message):
        run_config(tmp_path, f"[markets.shop]\nprice = {{ min = 10, max = 40 }}\n{keys}\n{source}")
