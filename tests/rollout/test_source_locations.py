"""Reloads of sources that are globs, directories or queries."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from tests.rollout.helpers import apply_config, apply_config_text, open_store, read_stored_market
from tldp_pricing.rollout.config_plan import build_plan

CONFIG = """
[markets.shop]
policy = "tldp"
price = { min = 10, max = 30 }
[[markets.shop.sources]]
name = "past"
price = "price"
sold = "sold"
where = { price = { min = 10 } }
"""


@pytest.mark.parametrize(
    "location",
    ['path = "lake"', 'path = "lake/*.parquet"', 'query = "select * from offers"\ndatabase_url_env = "WAREHOUSE_URL"'],
)
def test_reload_follows_content_and_retains_rows_of_invalid_source(tmp_path, monkeypatch, caplog, location):
    database_path = tmp_path / "secret.db"
    monkeypatch.setenv("WAREHOUSE_URL", f"sqlite:///{database_path}")
    frame = pl.DataFrame({"price": range(10, 30), "sold": [1, 0] * 10})

    def write_parts(part_count):
        for path in [*tmp_path.glob("lake/*"), database_path]:
            path.unlink(missing_ok=True)
        for index in range(part_count):
            frame.write_parquet(tmp_path / f"lake/{index}.parquet", mkdir=True)
            with closing(sqlite3.connect(database_path)) as connection, connection:
                connection.execute("create table if not exists offers (price, sold)")
                connection.executemany("insert into offers values (?, ?)", frame.rows())

    write_parts(2)
    store = open_store(tmp_path)
    config = apply_config_text(store, CONFIG + location)
    assert build_plan(store, config).changes == {"shop": None}
    for part_count, expected in [(3, (60, [])), (0, (60, ["past"])), (1, (60, ["past"])), (4, (80, []))]:
        write_parts(part_count)
        apply_config(store, config)
        state, _, (metadata,) = read_stored_market(store, "shop")
        alarms = [record.subject for record in state.alarms.records if record.kind == "source_invalid"]
        assert (metadata.row_count, alarms) == expected
    assert "secret" not in caplog.text
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("tldp.db*"))
