"""The source keys timestamp, item_id, list_price, set_id and profit."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from tldp_core.observations import Source
from tldp_core.offers import compute_key
from tldp_pricing.config import Market
from tldp_pricing.datasets import FileCache, ParsedTable, load_market, read_table
from tldp_pricing.datasets.dates import parse_local_times
from tldp_pricing.datasets.identifiers import parse_ids
from tldp_pricing.errors import TldpError
from tldp_pricing.training.sources import serialize_source

RELATIVE_PRICE = {"min": 0.5, "max": 1.5, "relative_to": "list_price"}


def load_source(directory, text, market_keys=None, **source_keys):
    (directory / "history.csv").write_text(text)
    location = {} if "query" in source_keys else {"path": directory / "history.csv"}
    source = {"price": "price", "sold": "sold"} | location | source_keys
    market = Market.model_validate({"price": RELATIVE_PRICE, "sources": [source]} | (market_keys or {}))
    return load_market("shop", market, FileCache(), {})[1][0]


def parse_times(values, date_order=None):
    table = ParsedTable.from_frame(pl.DataFrame({"when": values}))
    return format_times(parse_local_times(table, "when", "Europe/Berlin", date_order))


def format_times(times):
    return [None if np.isnan(each) else f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d %H:%M:%S}" for each in times]


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        (
            "2024-03-25 00:00:00",
            "2024-03-25|2024/3/25|20240325|25.03.2024|25.3.24|25 March 2024|Mar 25th, 2024|Monday, 25 March 2024|"
            "25-Mar-24|25MAR2024|25. März 2024|25 de marzo de 2024|2024年3月25日|45376|2024-W13|25/03/2024 12:00 AM",
        ),
        (
            "2024-03-25 14:30:00",
            "2024-03-25 14:30|2024-03-25T14:30:00.000|3/25/2024 2:30 PM|March 25, 2024 at 2:30 p.m.|20240325T143000|"
            "202403251430|2024-03-25T13:30:00Z|2024-03-25 19:00:00+05:30|2024-03-25 08:30-05|2024-03-25 13:30 UTC|"
            "Mon, 25 Mar 2024 13:30:00 GMT|Mon Mar 25 14:30:00 2024|2024-03-25 09:30 EDT|1711373400|1711373400000|"
            "45376.604166667",
        ),
        ("2024-07-01 00:00:00", "2024-07|July 2024|2024-06-30T22:00:00Z"),
        (None, "|soon|12|2024-02-30|2024-03-25 25:00|9999-12-31|2024-03-25 14:30 XYZ|25 Foo 2024"),
    ],
)
def test_timestamp_formats(expected, values):
    values = values.split("|")
    assert dict(zip(values, parse_times(values), strict=True)) == dict.fromkeys(values, expected)


@pytest.mark.parametrize("time", ["14:30 ", "14:30:00", "2:30 PM ", "2:30:00 p.m. ", "14:30 Uhr "])
def test_zone_names_are_not_read_as_am_or_pm(time):
    offsets = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "MEZ": 1, "MESZ": 2, "AEST": 10, "AEDT": 11, "EST": -5}
    expected = parse_times([f"2024-03-25 14:30{offset:+03}:00" for offset in offsets.values()])
    assert None not in expected
    assert parse_times([f"2024-03-25 {time}{zone}" for zone in offsets]) == expected


def test_ambiguous_date_order_names_the_column_and_the_key():
    with pytest.raises(TldpError, match=r"line 2: '01/02/2024' in column 'when' is ambiguous.*date_order"):
        parse_times(["01/01/2024", "01/02/2024"])
    with pytest.raises(TldpError, match="the year could be first or last"):
        parse_times(["24/03/01", "24/03/15", "24/03/28"])
    assert parse_times(["01/02/2024"], "dmy") == parse_times(["24/02/01"], "ymd") == ["2024-02-01 00:00:00"]
    assert parse_times(["01/02/2024", "01/13/2024"])[0] == "2024-01-02 00:00:00"


def test_typed_timestamps_are_converted_to_the_market_zone():
    column = pl.Series([datetime(2024, 3, 25, 13, 30, tzinfo=UTC)]).dt.convert_time_zone("America/New_York")
    assert parse_times(column) == parse_times([datetime.fromisoformat("2024-03-25 14:30")]) == ["2024-03-25 14:30:00"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["007", "90.750", " Ab ", "ab", "1.0", "N/A"], ["007", "1.0", "90.750", "Ab", "ab"]),
        ([12.0, 4006381333931.0, 1.5, None, float("nan")], ["1.5", "12", "4006381333931"]),
        (["12.0", "", "7.0"], ["12", "7"]),
        (["Ka\u0308se", "Käse"], ["Käse"]),
    ],
)
def test_ids_are_the_strings_that_a_quote_sends(values, expected):
    assert parse_ids(ParsedTable.from_frame(pl.DataFrame({"sku": values})), ["sku"]).ids == expected


def test_workbook_cells_give_ids_and_times(tmp_path):
    times = [datetime.fromisoformat(text) for text in ("2024-02-01", "2024-02-03 14:30")]
    pl.DataFrame({"sku": [12.0, 4006381333931.0], "when": times}).write_excel(tmp_path / "sales.xlsx")
    table = read_table(tmp_path / "sales.xlsx")
    assert parse_ids(table, ["sku"]).ids == ["12", "4006381333931"]
    assert format_times(parse_local_times(table, "when", "Europe/Berlin")) == list(map(str, times))


@pytest.mark.parametrize("file_name", ["offset_zone.parquet", "z_zone.parquet"])
def test_fixed_offset_of_a_parquet_column_is_applied(file_name):
    path = Path(__file__).parent / "fixtures" / file_name
    table = read_table(path)
    (name,) = table.utc_offsets
    unix_times = pl.read_parquet(path)[name].dt.epoch("s").to_numpy()
    assert_allclose(parse_local_times(table, name, "Asia/Tokyo"), unix_times + 9 * 3600, rtol=0, atol=1)


def test_ids_that_would_merge_items_are_rejected():
    table = ParsedTable.from_frame(pl.DataFrame({"a": ["x/y", "x"], "b": ["z", "y/z"], "ean": ["1", "4.00638E+12"]}))
    with pytest.raises(TldpError, match="give the same id"):
        parse_ids(table, ["a", "b"])
    with pytest.raises(TldpError, match="line 2: a spreadsheet has rounded the id"):
        parse_ids(table, ["ean"])


def test_typical_price_ignores_promotions_and_miskeyed_rows(tmp_path):
    rows = ["1,a,10,1", "1,a,8,1", "1,a,10,0", "1,a,1000,0", "1,a,10,0", "2,a,300,0", ",a,10,0"]
    source = load_source(tmp_path, "\n".join(["store,sku,price,sold", *rows]), item_id=["store", "sku"])
    assert source.observations.list_price.tolist() == [10, 10, 10, 10, 300]
    assert source.observations.item_key.tolist() == [compute_key("1/a")] * 4 + [compute_key("2/a")]
    assert [skip.first_lines for skip in source.skips] == [(8,), (5,)]


def test_rows_are_ordered_converted_and_stored_with_their_items(tmp_path):
    text = "day,sku,list,price,sold,profit\n2024-03-02,a,12,11,1,3\n2024-03-01,a,10,9,0,\n2024-03-03,b,50,5,0,0\n"
    keys = {"timestamp": "day", "item_id": "sku", "list_price": "list", "profit": "profit"}
    source = load_source(tmp_path, text, {"tax_rate": 0.25}, price_scale=2, tax_rate=0, **keys)
    assert source.line_numbers.tolist() == [3, 2]
    assert_allclose(source.observations.list_price, [25, 30])
    assert_allclose(source.observations.profit, [np.nan, 7.5])
    stored = serialize_source(Source("history", source.observations), 0, [], items=source.items)
    items = stored.read_items()
    assert (items.ids, items.list_prices.tolist(), items.row_counts.tolist()) == (["a", "b"], [30, 125], [2, 0])
    assert_allclose(stored.to_source().observations.local_time, source.observations.local_time)


def test_choice_sets_stay_whole(tmp_path):
    rows = ["1,10,0", "2,10,0", "1,10,1", "2,10,0", "3,99,1", "3,10,0", "4,10,1", "4,10,1", "5,99,0", "5,10,0"]
    text = "\n".join(["page,price,sold", *rows])
    assert load_source(tmp_path, text, set_id="page").line_numbers.tolist() == [2, 4, 3, 5, 11]
    text = "page,price,sold\n" + "".join(f"{index // 3},10,{int(index % 3 == 0)}\n" for index in range(300))
    set_keys = load_source(tmp_path, text, set_id="page", max_rows=30).observations.set_key
    assert np.unique(set_keys, return_counts=True)[1].tolist() == [3] * 10


def test_query_has_items_and_timestamps(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "sales.db")) as connection, connection:
        connection.execute("CREATE TABLE sales (day, sku, price, sold)")
        connection.execute("INSERT INTO sales VALUES ('2024-03-02', 12.0, 5, 1), ('2024-03-01', 7, 9, 0)")
    monkeypatch.setenv("SALES_URL", f"sqlite:///{tmp_path / 'sales.db'}")
    keys = {"query": "SELECT * FROM sales", "database_url_env": "SALES_URL", "timestamp": "day", "item_id": "sku"}
    assert load_source(tmp_path, "", **keys).observations.item_key.tolist() == [compute_key("7"), compute_key("12")]
