"""Conversion of a source's currency and tax rate to those of its market."""

import pytest
from numpy.testing import assert_allclose

from tests.harness import Server
from tests.rollout.helpers import apply_config_text, open_store, read_stored_market
from tldp_pricing.config import parse_config
from tldp_pricing.errors import TldpError
from tldp_pricing.store.database import Store
from tldp_pricing.training.sources import load_sources

FILE_CONFIG = """
[markets.poland]
policy = "tldp"
currency = "PLN"
tax_rate = 0.23
price = { min = 30, max = 160 }
covariates = { basket = { type = "money", min = 0, max = 1000 }, visits = { min = 0, max = 10 } }
[[markets.poland.sources]]
path = "past.csv"
price = "price"
sold = "sold"
cost = "cost"
currency = "EUR"
tax_rate = 0.19
price_scale = 4
"""
ORIGIN_CONFIG = """
[markets.germany]
policy = "tldp"
currency = "EUR"
tax_rate = 0.19
price = { min = 10, max = 40 }
cost = 5
covariates.basket = { type = "money", min = 0, max = 238 }
"""
TARGET_CONFIG = """
[markets.poland]
policy = "tldp"
currency = "PLN"
tax_rate = 0.23
price = { min = 49.2, max = 160 }
covariates.basket = { type = "money", min = 0, max = 984 }
sources = [{ market = "germany", price_scale = 4 }]
"""


@pytest.fixture
def store(tmp_path):
    (tmp_path / "past.csv").write_text("price,sold,cost,basket,visits\n11.9,1,5,119,2\n23.8,0,6,238,4\n")
    return open_store(tmp_path)


def read_observations(store):
    with store.begin_read() as connection:
        return load_sources(connection, read_stored_market(store, "poland")[2])[0].observations


def test_file_amounts_are_converted(store):
    apply_config_text(store, FILE_CONFIG)
    observations = read_observations(store)
    assert_allclose([observations.price, observations.cost / 1.23], [[49.2, 98.4], [20, 24]])
    assert_allclose(observations.covariates, [[0.492, 0.2], [0.984, 0.4]])


def test_source_without_tax_rate_has_market_tax_rate(store):
    apply_config_text(store, FILE_CONFIG.replace("tax_rate = 0.19", ""))
    assert_allclose(read_observations(store).price, [47.6, 95.2])


@pytest.mark.parametrize("is_file_deleted", [False, True])
def test_market_tax_change_converts_rows_again(tmp_path, store, is_file_deleted):
    apply_config_text(store, FILE_CONFIG)
    if is_file_deleted:
        (tmp_path / "past.csv").unlink()
    apply_config_text(store, FILE_CONFIG.replace("0.23", "0.1"))
    observations = read_observations(store)
    assert_allclose([observations.price, observations.cost], [[44, 88], [22, 26.4]])
    assert_allclose(observations.covariates, [[0.44, 0.2], [0.88, 0.4]])


def test_money_range_is_inferred_from_converted_values(store):
    apply_config_text(store, FILE_CONFIG.replace(", min = 0, max = 1000", ""))
    basket = read_stored_market(store, "poland")[1].covariates["basket"]
    assert (basket.type, basket.bounds) == ("money", (490, 990))


def test_market_source_is_converted_with_its_current_tax_rate(tmp_path):
    with Server(tmp_path, ORIGIN_CONFIG) as server:
        request = {"market": "germany", "covariates": {"basket": 119}, "min_price": 11.9, "max_price": 11.9}
        quote = server.http.post("/quote", json=request).raise_for_status().json()
        server.http.post(
            "/feedback?wait=true", json={"quote_id": quote["quote_id"], "revenue": 11.9}
        ).raise_for_status()
    store = Store(f"sqlite:///{tmp_path}/tldp.db")
    apply_config_text(store, ORIGIN_CONFIG + TARGET_CONFIG)
    observations = read_observations(store)
    assert_allclose([observations.price, observations.cost, observations.covariates[0]], [[49.2], [24.6], [0.5]])
    apply_config_text(store, ORIGIN_CONFIG.replace("tax_rate = 0.19", "") + TARGET_CONFIG)
    assert_allclose(read_observations(store).price, [11.9 * 4 * 1.23])


@pytest.mark.parametrize(
    "config",
    [FILE_CONFIG.replace("price_scale = 4", ""), ORIGIN_CONFIG + TARGET_CONFIG.replace(", price_scale = 4", "")],
)
def test_different_currency_requires_price_scale(tmp_path, config):
    with pytest.raises(TldpError, match="price_scale to the number of PLN per EUR"):
        parse_config(config, tmp_path / "tldp.toml")


def test_market_without_currency_cannot_pool_currencies(tmp_path):
    sources = [f'{{ path = "{code}", price = "p", sold = "s", currency = "{code}" }}' for code in ("EUR", "GBP")]
    with pytest.raises(TldpError, match="the sources are in EUR and GBP"):
        parse_config(f"[markets.a]\nprice = {{ min = 1, max = 2 }}\nsources = [{', '.join(sources)}]", tmp_path / "a")


def test_money_range_is_inferred_again_after_price_scale_changes(store):
    config = FILE_CONFIG.replace(", min = 0, max = 1000", "")
    apply_config_text(store, config)
    apply_config_text(store, config.replace("price_scale = 4", "price_scale = 6"))
    assert read_stored_market(store, "poland")[1].covariates["basket"].bounds == (730, 1480)


@pytest.mark.parametrize("declaration", ['{ type = "money" }', "{}"])
def test_inherited_money_range_is_converted(store, declaration):
    apply_config_text(
        store, ORIGIN_CONFIG + TARGET_CONFIG.replace('{ type = "money", min = 0, max = 984 }', declaration)
    )
    basket = read_stored_market(store, "poland")[1].covariates["basket"]
    assert (basket.type, basket.bounds) == ("money", pytest.approx((0, 984)))
