"""Market deletion and erasure cover every table, including future ones: the rows are built from the definitions."""

from functools import partial

import pytest
import sqlalchemy as sa

from tests.rollout.helpers import apply_config
from tldp_pricing.config import parse_config
from tldp_pricing.quotes.erasure import erase_customer
from tldp_pricing.rollout.market_deletion import delete_market
from tldp_pricing.store import blobs, tables

CONFIG = '[defaults]\npolicy = "tldp"\nprice = { min = 10, max = 40 }\n[markets.shop]\n[markets.other]\n'
MARKET_ID, OTHER_MARKET_ID = 1, 2
PERSONAL_TEXT = '{"name": "forget-me"}'
"""The customer's id, and the value of every text column, some of which must be JSON."""
SHARED_TABLES = {"markets", "configs", "config_versions", "revoked_sessions", "test_clock"}
"""The tables whose rows outlive a market."""
IMPERSONAL_TABLES = SHARED_TABLES | {
    *("definitions", "sources", "histories", "price_summaries", "checkpoints", "phases", "report_totals"),
    *("items", "inventory", "inventory_checkpoints"),
}
IMPERSONAL_COLUMNS = {
    "quotes": {"id", "request_options", "reason", "model_version", "default_outcome", "state", "currency"}
    | {"owner_id", "no_sale_alias_id", "item_id", "set_id"},
    "aliases": {"id", "quote_id", "request_options", "reason"},
}
"""An erasure keeps these tables and columns. docs/responsible.md lists the exceptions that a caller can create."""


def insert_row(connection, table, **values):
    defaults = {str: PERSONAL_TEXT, bytes: PERSONAL_TEXT.encode(), bool: False, int: 0, float: 0.0}
    row = {column.name: defaults[column.type.python_type] for column in table.c}
    row |= {
        name: value
        for name, value in {"market_id": MARKET_ID, "model_version": "tldp-1.1.0", **values}.items()
        if name in row
    }
    connection.execute(sa.insert(table), row)


def fill_tables(transaction):
    connection = transaction.connection
    connection.execute(sa.delete(tables.snapshots).where(tables.snapshots.c.market_id == MARKET_ID))
    for table in tables.metadata.sorted_tables:
        if table is tables.blobs:
            insert_row(connection, table, expires_at=None)
        elif table is tables.histories:
            insert_row(connection, table, blob_id=None)
        elif table is tables.sources:
            metadata = '"name": "", "is_target_history": false, "digest": "", "row_count": 0, "skipped_row_count": 0'
            insert_row(connection, table, metadata_json=f'{{{metadata}, "skips": []}}')
        elif table.name not in {"markets", "definitions", "configs", "config_versions"}:
            insert_row(connection, table)
    insert_row(connection, tables.customer_links, customer_id="linked")


def read_rows(store, table):
    with store.begin_read() as connection:
        return connection.execute(sa.select(table)).all()


@pytest.fixture(autouse=True)
def _fill_store(store, writer, tmp_path):
    apply_config(store, parse_config(CONFIG, tmp_path / "tldp.toml"))
    apply_config(store, parse_config(CONFIG.replace("[markets.shop]", ""), tmp_path / "tldp.toml"))
    writer.run_transaction(fill_tables)


def test_market_deletion_leaves_only_shared_tables_and_other_markets(store, writer):
    assert delete_market(store, writer, "shop") == 1
    remaining_tables = {
        table.name
        for table in tables.metadata.sorted_tables
        if any(row._mapping.get("market_id") != OTHER_MARKET_ID for row in read_rows(store, table))
    }
    assert remaining_tables == SHARED_TABLES
    assert [row.market_id for row in read_rows(store, tables.snapshots)] == [OTHER_MARKET_ID]


def test_market_deletion_keeps_the_links_of_a_customer_of_another_market(store, writer):
    values = {"market_id": OTHER_MARKET_ID, "id": "other", "customer_id": "linked"}
    writer.run_transaction(lambda transaction: insert_row(transaction.connection, tables.quotes, **values))
    delete_market(store, writer, "shop")
    assert len(read_rows(store, tables.customer_links)) == 2


def test_erasure_leaves_only_impersonal_columns(store, writer):
    writer.run_transaction(partial(erase_customer, customer_id="linked"))
    blobs.delete_unused_blobs(store, writer)
    remaining_columns = {
        f"{table.name}.{name}"
        for table in tables.metadata.sorted_tables
        if table.name not in IMPERSONAL_TABLES
        for row in read_rows(store, table)
        for name, value in row._mapping.items()
        if "forget-me" in str(value) and name not in IMPERSONAL_COLUMNS.get(table.name, ())
    }
    assert remaining_columns == set()
