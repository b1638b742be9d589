"""Currency detection in `tldp init`, and the conversion warnings of `tldp check`."""

import numpy as np
import polars as pl
import pytest

from tests.onboarding.test_init import ROW_COUNT, generate_config, generate_offers
from tldp_pricing.config import parse_config
from tldp_pricing.datasets import FileCache, load_market
from tldp_pricing.onboarding.config_check import check_config


def generate_mixed_offers(column="currency", labels=("EUR", "GBP")):
    """Return offers in two currencies with equal prices. The basket is 100 times larger in the second currency."""
    is_second = np.arange(ROW_COUNT) % 2
    basket = np.random.default_rng(5).uniform(10, 50, ROW_COUNT).round(2) * 100**is_second
    return generate_offers(**{column: np.array(labels)[is_second], "basket": basket})


@pytest.mark.parametrize(
    ("column", "labels", "expected_currencies"),
    [
        ("currency", ("eur", "gbp"), ["EUR", "GBP"]),
        ("unit", ("EUR", "GBP"), ["EUR", "GBP"]),
        ("Währung", ("£", "€"), [None, None]),
    ],
)
def test_init_creates_one_market_per_currency(tmp_path, column, labels, expected_currencies):
    text, config = generate_config(tmp_path, generate_mixed_offers(column, labels))
    assert "SEVERAL CURRENCIES" in text
    assert list(config.markets) == [f"past-{label}" for label in labels]
    assert [market.currency for market in config.markets.values()] == expected_currencies
    for market, expected_bounds in zip(config.markets.values(), [(10, 50), (1000, 5000)], strict=True):
        resolved, (source,) = load_market("shop", market, FileCache(), {})
        assert (len(source.observations), list(resolved.covariates)) == (ROW_COUNT / 2, ["visits", "basket"])
        assert resolved.covariates["basket"].bounds == expected_bounds


def test_init_pools_markets_only_within_one_currency(tmp_path):
    offers = generate_mixed_offers().with_columns(region=pl.Series(["a", "a", "b", "c"] * (ROW_COUNT // 4)))
    offers[0, "currency"] = None
    text, config = generate_config(tmp_path, offers, "region")
    assert "currency is blank in 1 row" in text
    row_counts = {check.name: [source.row_count for source in check.sources] for check in check_config(config)}
    assert row_counts == {"a-EUR": [499, 500], "a-GBP": [500, 500], "b": [500, 499], "c": [500, 500]}


def test_init_sets_single_currency_and_asks_about_tax(tmp_path):
    text, config = generate_config(tmp_path, generate_offers(currency=["PLN"] * ROW_COUNT))
    assert (config.markets["past"].currency, config.markets["past"].tax_rate) == ("PLN", 0)
    assert "DO THE PRICES INCLUDE TAX?" in text
    assert parse_config(text.replace("# tax_rate", "tax_rate"), tmp_path / "a").markets["past"].tax_rate == 0.2


@pytest.mark.parametrize(
    ("source_keys", "expected_warnings"),
    [
        ('where = { currency = "EUR" }, currency = "EUR", price_scale = 4, tax_rate = 0', []),
        ('where = { currency = "EUR" }, currency = "EUR", price_scale = 4', ["has no tax_rate"]),
        ('where = { currency = "EUR" }', ["is loaded as PLN", "cover 16% of the market's range"]),
        ("price_scale = 4", ["mixes the currencies EUR, GBP"]),
    ],
)
def test_check_warns_about_conversion(tmp_path, source_keys, expected_warnings):
    generate_mixed_offers().write_csv(tmp_path / "past.csv")
    text = (
        '[markets.shop]\ncurrency = "PLN"\ntax_rate = 0.23\ncost = 5\nprice = { min = 10, max = 200 }\n'
        f'sources = [{{ path = "past.csv", price = "price", sold = "sold", {source_keys} }}]'
    )
    (check,) = check_config(parse_config(text, tmp_path / "tldp.toml"))
    for warning, expected in zip(check.warnings, expected_warnings, strict=True):
        assert expected in warning


def test_check_warns_about_market_source_outside_range(tmp_path):
    text = """
    [defaults]
    cost = 1
    [markets]
    germany = { price = { min = 10, max = 40 } }
    japan = { price = { min = 1600, max = 6400 }, sources = [{ market = "germany" }] }
    """
    _, check = check_config(parse_config(text, tmp_path / "tldp.toml"))
    assert "cover 0%" in check.warnings[0]
