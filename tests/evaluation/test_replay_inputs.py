"""Loading of a replay's log, and removal of its rows from the sources."""

import numpy as np
import polars as pl
import pytest

from tests.evaluation.catalogue_log import CATALOGUE_CONFIG, write_catalogue_log
from tldp_pricing.config import parse_config
from tldp_pricing.datasets import FileCache, load_market
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.replay import build_log_source, read_inputs

RNG = np.random.default_rng(0)
OFFERS = pl.DataFrame(
    {
        "town": ["north", "south", "east"] * 200,
        "income": RNG.uniform(0, 100, 600).round(3),
        "price": RNG.choice([10.5, 15.5, 20.5], 600),
        "sold": RNG.integers(0, 2, 600),
    }
)
NORTH_OFFERS = OFFERS.filter(town="north")


def load_inputs(
    directory,
    log,
    source=OFFERS,
    *,
    market_keys="covariates.income = {}",
    source_keys="",
    overrides=None,
    where=(),
    **source_csv_options,
):
    log.write_csv(directory / "log.csv")
    source.write_csv(directory / "source.csv", **source_csv_options)
    config_text = f"""[markets.m]
        price = {{ min = 5, max = 25 }}
        sources = [{{ path = "source.csv", price = "price", sold = "sold" {source_keys} }}]
        {market_keys}"""
    market, file_cache = parse_config(config_text, directory / "tldp.toml").markets["m"], FileCache()
    log_source = build_log_source(directory / "log.csv", market, file_cache, overrides or {}, where)
    return read_inputs("m", market, log_source, file_cache)


@pytest.mark.parametrize("market_keys", ["covariates.income = {}", ""], ids=["unique rows", "low-cardinality rows"])
@pytest.mark.parametrize("is_separate_file", [False, True], ids=["same file", "separate file"])
def test_log_rows_are_removed_from_source(tmp_path, market_keys, is_separate_file):
    if is_separate_file:
        source = OFFERS.sample(fraction=1, shuffle=True, seed=1)
        inputs = load_inputs(tmp_path, NORTH_OFFERS, source, market_keys=market_keys, separator=";", decimal_comma=True)
    else:
        inputs = load_inputs(tmp_path, OFFERS, market_keys=market_keys, where=["town=north"])
    assert [(usage.row_count, usage.duplicate_row_count) for usage in inputs.sources] == [(400, 200)]
    assert sorted(inputs.training_sources[0].observations.price) == sorted(
        OFFERS.filter(pl.col("town") != "north")["price"]
    )
    assert inputs.log.price.tolist() == NORTH_OFFERS["price"].to_list()


def test_partial_duplicates_are_detected_after_price_scaling(tmp_path):
    source = OFFERS.head(300).with_columns(pl.col("price") * 100)
    inputs = load_inputs(tmp_path, NORTH_OFFERS, source, source_keys=", price_scale = 0.01")
    assert inputs.sources[0].duplicate_row_count == 100
    assert inputs.log.price.max() == 20.5


def test_coincidental_matches_are_not_removed(tmp_path):
    inputs = load_inputs(tmp_path, NORTH_OFFERS, OFFERS.filter(town="south"), market_keys="")
    assert inputs.sources[0].duplicate_row_count == 0
    low_cardinality_offers = OFFERS.select("price", "sold")
    inputs = load_inputs(tmp_path, low_cardinality_offers.head(300), low_cardinality_offers.tail(300), market_keys="")
    assert inputs.sources[0].duplicate_row_count == 0


def test_source_identical_to_log_is_excluded(tmp_path):
    inputs = load_inputs(tmp_path, OFFERS)
    assert (inputs.training_sources, inputs.sources[0].row_count, len(inputs.log)) == ([], 0, 600)


def test_filtered_source_keeps_items_list_prices_and_ambiguous_dates(tmp_path):
    log = write_catalogue_log(tmp_path, item_count=20, day_count=13)
    market, file_cache = parse_config(CATALOGUE_CONFIG, tmp_path / "tldp.toml").markets["shop"], FileCache()
    # Only the log's day shows that the day precedes the month.
    log_source = build_log_source(tmp_path / "log.csv", market, file_cache, {}, ["day=13/01/2024"])
    inputs = read_inputs("shop", market, log_source, file_cache)
    original = load_market("shop", market, FileCache(), {})[1][0].observations
    filtered = inputs.training_sources[0].observations
    for name in ("item_key", "list_price", "local_time"):
        assert getattr(filtered, name).tolist() == getattr(original, name)[:240].tolist()
    assert [inputs.item_ids[key] for key in inputs.log.item_key] == log["sku"][240:].to_list()


def test_column_overrides_and_repeated_filters_are_applied(tmp_path):
    log = OFFERS.rename({"price": "rate", "sold": "won"}).with_columns(fee=pl.Series([2, 2, 30] * 200))
    overrides = {"price": "rate", "sold": "won", "cost": "fee"}
    inputs = load_inputs(tmp_path, log, overrides=overrides, where=["town=north", "town=east"])
    assert inputs.log.cost.tolist() == [2] * 200
    assert inputs.skip_reasons == ["the cost is above the market's highest price in 200 rows"]


@pytest.mark.parametrize(
    ("log", "options", "expected_message"),
    [
        (NORTH_OFFERS.head(10), {}, "10 usable rows"),
        (NORTH_OFFERS.with_columns(sold=0), {}, "same outcome"),
        (NORTH_OFFERS, {"where": ["town"]}, "COL=VALUE"),
        (NORTH_OFFERS, {"where": ["town=nort"]}, "did you mean 'north'"),
        (NORTH_OFFERS, {"overrides": {"price": "prise"}}, "did you mean 'price'"),
        (NORTH_OFFERS, {"market_keys": 'cost = "request"'}, "--cost"),
        (
            OFFERS.with_columns(page=pl.int_range(pl.len()) // 2, sold=0),
            {"overrides": {"set_id": "page"}, "market_keys": 'policy = "tldp"'},
            'need a market with policy = "guided"',
        ),
        (OFFERS, {"source_keys": ", price_scale = 1.1"}, "--price-scale"),
    ],
)
def test_invalid_log_raises_error_with_cause(tmp_path, log, options, expected_message):
    with pytest.raises(TldpError, match=expected_message):
        load_inputs(tmp_path, log, **options)
