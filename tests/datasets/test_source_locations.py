"""Globs, directories, compressed files and range filters."""

import bz2
import gzip
import io
import lzma
import zipfile
from datetime import UTC, date, datetime

import polars as pl
import pytest

from tldp_pricing.config import Market, parse_config
from tldp_pricing.datasets import FileCache, file_limits, file_sets, load_market
from tldp_pricing.errors import TldpError

CSV = b"price,sold\n10,1\n20,0\n"


def parse_market(directory, keys):
    text = '[markets.shop]\nprice = { min = 1, max = 99 }\n[[markets.shop.sources]]\nprice = "price"\nsold = "sold"\n'
    return parse_config(text + keys, directory / "tldp.toml").markets["shop"]


def load_source(directory, keys):
    return load_market("shop", parse_market(directory, keys), FileCache(), {})[1][0]


def load_prices(directory, keys):
    return load_source(directory, keys).observations.price.tolist()


def compress_zip(content, names=("a.csv", "__MACOSX/._a.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", compress_zip)]
)
def test_compressed_file_is_read_up_to_size_limit(tmp_path, monkeypatch, suffix, compress):
    path, keys = tmp_path / f"a.csv.{suffix}", f'path = "a.csv.{suffix}"'
    path.write_bytes(compress(CSV))
    assert load_prices(tmp_path, keys) == [10, 20]
    path.write_bytes(compress(CSV)[:-9])
    with pytest.raises(TldpError, match=rf"a\.csv\.{suffix}: cannot be decompressed"):
        load_source(tmp_path, keys)
    monkeypatch.setattr(file_limits, "MAX_FILE_BYTES", 1000)
    path.write_bytes(compress(CSV + b"10,1\n" * 200))
    with pytest.raises(TldpError, match="after decompression"):
        load_source(tmp_path, keys)


def test_glob_aligns_columns_and_parses_each_file_separately(tmp_path):
    (directory := tmp_path / "[shop]").mkdir()
    (directory / "a.csv").write_text("price,sold\n1.125,1\n2.5,0\n")
    (directory / "b.csv.gz").write_bytes(gzip.compress(b"Title\nSold;note;PRICE\nyes;x;3,125\nno;y;4,5\nno;y;oops\n"))
    (directory / "c.csv").write_text("price,sold\n")
    pl.DataFrame({"price": [5], "sold": [True]}).write_parquet(directory / "d.parquet")
    (directory / "e.csv").symlink_to(directory / "a.csv")
    (directory / "_SUCCESS").touch()
    source = load_source(directory, 'path = "*"')
    assert source.observations.price.tolist() == [1.125, 2.5, 3.125, 4.5, 5]
    assert source.observations.outcome.tolist() == [1, 0, 1, 0, 1]
    (skip,) = source.skips
    assert str(skip) == "price is not a number in 1 row (b.csv.gz, line 5)"
    assert skip.to_json() == {"reason": "price is not a number (first in b.csv.gz)", "rows": 1, "first_lines": [5]}


def test_existing_file_is_not_a_glob(tmp_path):
    (tmp_path / "a[1].csv").write_bytes(CSV)
    (tmp_path / "a1.csv").write_bytes(CSV + b"30,1\n")
    assert load_prices(tmp_path, 'path = "a[1].csv"') == [10, 20]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("price,other\n1,1\n", r"b\.csv: there is no column 'sold'"),
        ("price;sold\n1.234;1\n", r"b\.csv: line 2: '1.234' in column 'price' is ambiguous"),
        ("price,sold\n£5,1\n", r"€ in a\.csv and £ in b\.csv"),
        ("", r"b\.csv: the file is empty"),
    ],
)
def test_error_names_member_file(tmp_path, content, message):
    (tmp_path / "a.csv").write_text("price,sold\n€10,1\n€20,0\n")
    (tmp_path / "b.csv").write_text(content)
    with pytest.raises(TldpError, match=message):
        load_source(tmp_path, 'path = "*.csv"')


def test_file_set_limits(tmp_path, monkeypatch):
    for keys, message in [('path = "*.csv"', "no file matches"), ('path = "."', "no Parquet file")]:
        with pytest.raises(TldpError, match=message):
            load_source(tmp_path, keys)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_bytes(CSV)
    for module, name, limit, message in [
        (file_limits, "MAX_TABLE_BYTES", 10, "GB of values"),
        (file_sets, "MAX_FILE_COUNT", 1, "limit of 1 files"),
    ]:
        monkeypatch.setattr(module, name, limit)
        with pytest.raises(TldpError, match=message):
            load_source(tmp_path, 'path = "*.csv"')


@pytest.mark.parametrize("path", ["lake", "lake/**/*.parquet", "lake/city=*"])
def test_hive_partitions_are_columns(tmp_path, path):
    frame = pl.DataFrame(
        {
            "city": ["New York", "New York", "New York", None, None],
            "day": [date(2026, 1, day) for day in (1, 2, 3, 2, 2)],
            "price": [10, 20, 30, 40, 50],
            "sold": [1, 0, 1, 0, 1],
        }
    )
    for (city, day), rows in frame.partition_by("city", "day", as_dict=True, include_key=False).items():
        directory = tmp_path / f"lake/city={'New%20York' if city else '__HIVE_DEFAULT_PARTITION__'}/day={day}"
        rows.write_parquet(directory / "0.parquet", mkdir=True)
    frame.write_parquet(tmp_path / "lake/_temporary/0.parquet", mkdir=True)
    keys = f'path = "{path}"\nwhere = '
    assert load_prices(tmp_path, keys + '{ city = "New York", day = { min = 2026-01-02 } }') == [20, 30]
    assert load_prices(tmp_path, keys + '{ city = "" }') == [40, 50]


@pytest.mark.parametrize(
    "days",
    [
        ["2026-01-01", "2026-01-02", "2026-01-13T23:59:00+02:00", "2026-01-14", None],
        ["01.01.2026", "02.01.2026", "13.01.2026 23:59", "14.01.2026", "n/a"],
        ["1/1/2026", "1/2/2026", "1/13/2026 11:59 PM", "1/14/2026", ""],
        ["1 Jan 2026", "January 2, 2026", "13-Jan-2026", "20260114", None],
        [*(datetime(2026, 1, day, 23, 59, tzinfo=UTC) for day in (1, 2, 13, 14)), None],
    ],
)
def test_date_range_includes_both_days(tmp_path, days):
    pl.DataFrame({"day": days, "price": [1, 2, 3, 4, 5], "sold": [0, 1, 0, 1, 0]}).write_parquet(tmp_path / "a")
    condition = '{ day = { min = 2026-01-02, max = "2026-01-13" } }'
    assert load_prices(tmp_path, f'path = "a"\nwhere = {condition}') == [2, 3]
    assert load_prices(tmp_path, f'path = "a"\nwhere_not = {condition}') == [1, 4, 5]


def test_range_reports_invalid_and_ambiguous_values(tmp_path):
    (tmp_path / "a.csv").write_text("price,sold,size,day\n1,1,9,01/02/2026\n2,0,10,\n3,1,x,\n4,1,11,\n")
    source = load_source(tmp_path, 'path = "a.csv"\nwhere = { size = { max = 10 } }')
    assert source.observations.price.tolist() == [1, 2]
    assert list(map(str, source.skips)) == ["size is not a number in 1 row (line 4)"]
    with pytest.raises(TldpError, match="line 2: '01/02/2026' in column 'day' is ambiguous"):
        load_source(tmp_path, 'path = "a.csv"\nwhere = { day = { min = 2026-01-01 } }')
    with pytest.raises(TldpError, match="no value of column 'price' is in the range min = 50"):
        load_source(tmp_path, 'path = "a.csv"\nwhere = { price = { min = 50 } }')


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("{}", "needs min, max or both"),
        ("{ min = 2, max = 1 }", "must not be above"),
        ("{ min = 2, max = 2026-01-01 }", "both be numbers"),
        ('{ min = "yesterday" }', r"where\.x\.min: must be a number"),
        ("{ min = 2026-01-01T10:00:00 }", "without a time"),
        ("{ from = 1 }", "unknown key 'from'"),
    ],
)
def test_invalid_range_is_rejected(tmp_path, condition, message):
    with pytest.raises(TldpError, match=message):
        parse_market(tmp_path, f'path = "a"\nwhere = {{ x = {condition} }}')


def test_range_survives_serialization(tmp_path):
    market = parse_market(tmp_path, 'path = "a"\nwhere = { x = { min = 0 }, y = { max = 2026-01-01 }, z = 1 }')
    assert Market.model_validate_json(market.model_dump_json()).sources == market.sources
