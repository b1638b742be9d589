"""Validation of `currency`, `tax_rate`, `min_margin` and `price_limits`."""

import pytest

from tldp_pricing.config import Market, load_config
from tldp_pricing.errors import TldpError


def load_market(directory, settings, price="{ min = 10, max = 40 }"):
    path = directory / "tldp.toml"
    covariates = '{ rival = { min = 0, max = 50 }, plan = { levels = ["a"] } }'
    path.write_text(f"[markets.shop]\nprice = {price}\ncovariates = {covariates}\n{settings}")
    return load_config(path).markets["shop"]


@pytest.mark.parametrize(
    ("currency", "price", "expected_prices"),
    [
        ("EUR", "{ min = 10, max = 40 }", [10, 10.01]),
        ("jpy", "{ min = 10, max = 40 }", [10, 11]),
        ("KWD", "{ min = 10, max = 40 }", [10, 10.001]),
        ("JPY", "{ min = 10, max = 40, step = 5 }", [10, 15]),
        ("JPY", "{ min = 100, max = 400, ending = 80 }", [180, 280]),
        ("JPY", "{ ladder = [100, 400] }", [100, 400]),
    ],
)
def test_currency_sets_default_step(tmp_path, currency, price, expected_prices):
    market = load_market(tmp_path, f'currency = "{currency}"', price)
    assert market.currency == currency.upper()
    assert [market.price.get_price(index) for index in range(2)] == expected_prices
    assert Market.model_validate_json(market.model_dump_json()) == market


def test_price_floor_has_no_floating_point_error(tmp_path):
    assert load_market(tmp_path, "cost = 19\ntax_rate = 0.1").default_price_floor == 20.9
    assert load_market(tmp_path, "cost = 3\nmin_margin = 0.9").default_price_floor == 30


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ('currency = "ZLOTY"', "ISO 4217"),
        ("tax_rate = 23", "0.23 for 23%"),
        ("min_margin = 20", "0.2 for 20%"),
        ("cost = 35\ntax_rate = 0.2", "tax_rate = 0.2, which is 42"),
        ("cost = 25\nmin_margin = 0.5", "min_margin = 0.5, which is 50"),
        ("cost = 20\ntax_rate = 0.2\nbaseline_price = 22", "24 with tax_rate 0.2"),
        ('outcome = "revenue"\nsilence = "void"\nmin_margin = 0.2', "min_margin = 0.2 does not apply"),
        ('price_limits = [{ relative_to = "rival" }]', "set min or max"),
        ('price_limits = [{ relative_to = "rival", min = 2, max = 1 }]', "swap them"),
        ('price_limits = [{ relative_to = "rivl", max = 1 }]', "'rivl' is not a covariate"),
        ('price_limits = [{ relative_to = "plan", max = 1 }]', "must be a numeric covariate"),
    ],
)
def test_invalid_setting_is_rejected(tmp_path, settings, expected_message):
    with pytest.raises(TldpError, match=expected_message):
        load_market(tmp_path, settings)
