import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tldp_pricing.config import Market, load_config, parse_config
from tldp_pricing.config.toml_format import format_toml_key, format_toml_string
from tldp_pricing.errors import TldpError

SHOP_TOML = "[markets.shop]\nprice = { min = 10, max = 40 }\n"
SOURCE_TOML = '[[markets.shop.sources]]\npath = "past.csv"\nprice = "p"\n'


def test_documented_example_loads_and_round_trips_through_json(tmp_path):
    documentation = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
    (tmp_path / "tldp.toml").write_text(re.search(r"```toml\n(.*?)```", documentation, re.S)[1], encoding="utf-8-sig")
    north, south = load_config(tmp_path / "tldp.toml").markets.values()
    assert (north.window, north.cost, south.cost, south.hold) == (1800, 8, "request", 86_400)
    assert north.sources[0].path == tmp_path / "offers.csv"
    assert (south.source_markets, south.sources[0].name) == (["north"], "north")
    for market in (north, south):
        stored = Market.model_validate_json(market.model_dump_json())
        assert stored.price.grid.size == market.price.grid.size
        assert stored == market


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no market is defined"),
        ("[markets.shop", "not valid TOML"),
        (SHOP_TOML + "cost =\xa01", "line 3, column 7): 'cost =\\xa01'"),
        ("x = " + "[" * 5000 + "]" * 5000, "TOML"),
        ("[market.shop]", "did you mean 'markets'"),
        ("[markets.shop]", "markets.shop.price: is required"),
        ("[markets.shop]\nprice = 5", "must be a table"),
        ("[markets.shop]\nprice = { min = 5 }", "set min and max"),
        ("[markets.shop]\nprice = { min = 5, max = 1 }", "swap them"),
        ("[markets.shop]\nprice = { min = 0, max = 1 }", "prices above 0"),
        ("[markets.shop]\nprice = { min = 1, max = inf }", "price.max"),
        ('[markets.shop]\nprice = { min = "1", max = 2 }', "no quotes"),
        ("[markets.shop]\nprice = { min = 1, max = 2, step = 1e-300 }", "larger step"),
        ("[markets.shop]\nprice = { min = 1, max = 1.5, ending = 0.99 }", "widen the range"),
        ("[markets.shop]\nprice = { min = 1, ladder = [2] }", "ladder cannot be combined"),
        (SHOP_TOML.replace("shop", '"a/b"'), "slash"),
        (SHOP_TOML + 'widnow = "5m"', "markets.shop: unknown key 'widnow'; did you mean 'window'"),
        (SHOP_TOML + "window = 30", 'such as "30m"'),
        (SHOP_TOML + '[defaults]\nhold = "0s"', "defaults.hold: must be above 0"),
        (SHOP_TOML + "[defaults]\nsead = 1", "defaults: unknown key 'sead'"),
        (SHOP_TOML + 'policy = "giuded"', "did you mean 'guided'"),
        (SHOP_TOML + "seed = -1", "seed"),
        (SHOP_TOML + "holdout = 10", "holdout: must be less than 1"),
        (SHOP_TOML + "cost = 50", "every price is below the cost"),
        (SHOP_TOML + "cost = nan", "cost: must be a number"),
        (SHOP_TOML + 'outcome = "units"', "silence"),
        (SHOP_TOML + 'outcome = "revenue"\nsilence = "void"\ncost = 1', "remove cost"),
        (SHOP_TOML + "covariates.a = { min = 1, max = 1 }", "covariates.a: min"),
        (SHOP_TOML + 'covariates.a = { levels = ["x", "X "] }', "duplicate"),
        (SHOP_TOML + 'covariates.a = { levels = ["x"], max = 1 }', "remove the keys of the other type"),
        (SHOP_TOML + "".join(f"covariates.c{i} = {{}}\n" for i in range(201)), "limit of 200"),
        (SHOP_TOML + SOURCE_TOML, "sources[1]: set exactly one of sold, units and revenue"),
        (SHOP_TOML + (SOURCE_TOML + 'sold = "s"\n') * 2, "duplicate source name 'past'"),
        (SHOP_TOML + SOURCE_TOML + 'sold = "s"\ncolumns = { a = "b" }', "not a covariate"),
        (SHOP_TOML + 'outcome = "units"\nsilence = "void"\n' + SOURCE_TOML + 'sold = "s"', "needs units or revenue"),
        (SHOP_TOML + SOURCE_TOML.replace("[[", "[").replace("]]", "]"), "double brackets"),
        (SHOP_TOML + 'sources = [{ market = "shop" }]', "its own outcomes"),
        (SHOP_TOML + SHOP_TOML.replace("shop", "b") + 'sources = [{ market = "shpo" }]', "did you mean 'shop'"),
        (
            SHOP_TOML
            + SHOP_TOML.replace("shop", "b")
            + 'outcome = "units"\nsilence = "void"\nsources = [{ market = "shop" }]',
            "same outcome",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_config_error_names_file_key_and_fix(text, expected_message):
    with pytest.raises(TldpError, match=rf"^shop\.toml: .*{re.escape(expected_message)}"):
        parse_config(text, Path("shop.toml"))


def test_missing_or_non_utf8_file_raises_error_with_fix(tmp_path):
    with pytest.raises(TldpError, match="tldp init"):
        load_config(tmp_path / "tldp.toml")
    (tmp_path / "tldp.toml").write_text(SHOP_TOML, encoding="utf-16")
    with pytest.raises(TldpError, match="save it as UTF-8"):
        load_config(tmp_path / "tldp.toml")


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_toml_key_and_string_formatting_round_trips(text):
    assert tomllib.loads(f"{format_toml_key(text)} = {format_toml_string(text)}") == {text: text}
