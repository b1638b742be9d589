"""The shortcuts for regular input give the same result as the general parsers."""

import numpy as np
import polars as pl
import pytest

from tldp_pricing.config import parse_config
from tldp_pricing.datasets import FileCache, ParsedTable, load_market, read_table
from tldp_pricing.datasets.dates import parse_local_times
from tldp_pricing.errors import TldpError
from tldp_pricing.source_items import compute_typical_prices


@pytest.mark.parametrize("timezone", [None, "Europe/Berlin"])
@pytest.mark.parametrize(
    "suffixes", [[""], [".25", ""], ["Z"], ["+01:00", "-05:30"], [" CET", " PM"], [" unknown", ""]]
)
def test_iso_timestamps_match_general_parser(suffixes, timezone):
    values = [f"2024-{month}-05 03:04:05{suffix}" for month in ("01", "07") for suffix in suffixes] + [None]
    regular, irregular = (
        parse_local_times(ParsedTable.from_frame(pl.DataFrame({"time": each})), "time", timezone)
        for each in (values, [*values, "5 March 2024"])
    )
    np.testing.assert_array_equal(regular, irregular[:-1])


@pytest.mark.parametrize(
    ("time", "expected_hours"),
    [("12:30:00 AM", 0.5), ("12:30:00 p.m.", 12.5), ("13:00:00 PM", 13), ("12:00:00.0pm CET", 11)],
)
def test_iso_timestamps_with_am_or_pm(time, expected_hours):
    table = ParsedTable.from_frame(pl.DataFrame({"time": ["2024-01-05 00:00:00", f"2024-01-05 {time}"]}))
    midnight, actual = parse_local_times(table, "time", "UTC")
    assert actual - midnight == expected_hours * 3600


@pytest.mark.parametrize("row", ["a b,1", " a b,1", "a b ,1", "a b,\t1", "a b,1 ", '"a b ",1', "a b\xa0,1"])
@pytest.mark.parametrize("line_ending", ["", "\r\n"])
def test_cells_are_trimmed(tmp_path, row, line_ending):
    (tmp_path / "a.csv").write_bytes(f"name,price\n{row}{line_ending}".encode())
    assert read_table(tmp_path / "a.csv").frame.select("name", "price").rows() == [("a b", "1")]


@pytest.mark.parametrize("key_step", [1, 2**40])
def test_typical_prices_are_upper_medians_for_many_items(key_step):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"key": key_step * rng.integers(-1, 90_000, 200_000), "price": rng.normal(2, size=200_000)})
    median = pl.col("price").filter(pl.col("price") > 0).quantile(0.5, "higher").over("key")
    actual = compute_typical_prices(frame["price"].to_numpy(), frame["key"].to_numpy())
    np.testing.assert_array_equal(actual, frame.select(median).to_series().to_numpy())


def test_concurrent_inference_keeps_covariate_order_and_errors(tmp_path, monkeypatch):
    monkeypatch.setattr("tldp_pricing.datasets.source_loader._MIN_CONCURRENT_ROWS", 0)
    (tmp_path / "a.csv").write_text("price,sold,age,plan,empty\n10,1,20,pro,-\n20,0,40,basic,-\n")

    def load_covariates(keys):
        text = f"""[markets.m]
            price = {{ min = 5, max = 25 }}
            covariates = {{ {keys} }}
            sources = [{{ path = "a.csv", price = "price", sold = "sold" }}]"""
        return load_market("m", parse_config(text, tmp_path / "tldp.toml").markets["m"], FileCache(), {})[0].covariates

    plan, age = load_covariates("plan = {}, age = {}").values()
    assert (plan.levels, age.bounds) == (("basic", "pro"), (20, 40))
    with pytest.raises(TldpError, match="covariate 'empty': no source has values"):
        load_covariates("age = {}, empty = {}")
