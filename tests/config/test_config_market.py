"""The checks that apply to a market in a config file, but not to its stored definition."""

import tomllib
from pathlib import Path

import pytest

from tldp_pricing.config import Market, parse_config
from tldp_pricing.errors import TldpError

PRICE_KEY = "price = { min = 10, max = 40 }\n"


@pytest.mark.parametrize(
    ("default_keys", "market_keys", "expected_message"),
    [
        ("", PRICE_KEY + "baseline_price = 0.25", "baseline_price 0.25 is far outside the price range"),
        ("", PRICE_KEY + "baseline_price = 2499", "baseline_price 2499 is far outside the price range"),
        ("", PRICE_KEY + "cost = 12\nbaseline_price = 11", "baseline_price 11 is below the cost of 12"),
        ("baseline_price = 2.99", "price = { ladder = [300, 500] }", r"markets\.shop: baseline_price 2.99.*defaults"),
        ("", PRICE_KEY + "tldp = { c_r = 0.5 }", r'\(c_r\) has no effect with policy = "guided"'),
        ("tldp = { horizon = 500 }", PRICE_KEY, r"markets\.shop: the tldp table \(horizon\)"),
    ],
)
def test_invalid_setting_is_rejected_only_in_config_file(default_keys, market_keys, expected_message):
    with pytest.raises(TldpError, match=expected_message):
        parse_config(f"[defaults]\n{default_keys}\n[markets.shop]\n{market_keys}", Path("tldp.toml"))
    market = Market.model_validate(tomllib.loads(f"{default_keys}\n{market_keys}"))
    assert Market.model_validate_json(market.model_dump_json()) == market


@pytest.mark.parametrize(
    "market_keys",
    [
        PRICE_KEY + "baseline_price = 5",
        PRICE_KEY + "baseline_price = 80",
        PRICE_KEY + "cost = 12\nbaseline_price = 12",
        PRICE_KEY + 'cost = "request"\nbaseline_price = 20',
        PRICE_KEY + 'outcome = "revenue"\nsilence = "void"\nbaseline_price = 0',
        'price = { min = -9, max = -1 }\noutcome = "revenue"\nsilence = "void"\nbaseline_price = -1',
        PRICE_KEY + 'policy = "tldp"\ntldp = { c_r = 0.5 }',
        PRICE_KEY + "tldp = {}",
    ],
)
def test_plausible_setting_is_accepted(market_keys):
    assert list(parse_config(f"[markets.shop]\n{market_keys}", Path("tldp.toml")).markets) == ["shop"]
