"""The lookups by customer, item and key: their results on each backend, and the indexes that SQLite uses."""

import pytest
import sqlalchemy as sa

from tldp_pricing.store import items, quote_samples, quotes, retention, tables
from tldp_pricing.store.quote_search import QuoteFilter, read_matching_quotes
from tldp_pricing.store.sale_counts import count_quotes_and_sales

UNUSUAL_IDS = ['"a",\\ {b}', "007", "NULL", "żółć 🙂"]


def insert_quote(connection, **values):
    required_values = {column.name: column.type.python_type() for column in tables.quotes.c if not column.nullable}
    connection.execute(sa.insert(tables.quotes), required_values | values)


def list_matching_ids(connection, **column_values):
    rows = read_matching_quotes(connection, 1, range(100), QuoteFilter(0, None, column_values), 10)
    return [row.id for row in rows]


@pytest.mark.parametrize(
    ("run_query", "expected", "index_name"),
    [
        (lambda connection: retention.find_quoted_customers(connection, ["a", "b", "c"], 1), {"a"}, "quotes_customer"),
        (lambda connection: retention.find_quoted_customers(connection, ["b", "c"], None), {"b"}, "quotes_customer"),
        (lambda connection: list_matching_ids(connection, customer_id="a"), ["3", "0"], "quotes_customer"),
        (lambda connection: list_matching_ids(connection, customer_id="a", item_id="x"), ["0"], "quotes_customer"),
        (lambda connection: list_matching_ids(connection, item_id="x", state="open"), ["2", "0"], "quotes_item"),
        (lambda connection: count_quotes_and_sales(connection, 1, range(100), "x"), (2, 0), "quotes_item"),
        (lambda connection: list(quotes.find_open_quotes(connection, [2, 9])), [2], "quotes_held"),
    ],
)
def test_lookup_uses_index(run_query, expected, index_name):
    engine, plans = sa.create_engine("sqlite://"), []
    tables.metadata.create_all(engine)

    def record_plan(_connection, cursor, statement, parameters, *_):
        plans.extend(row[-1] for row in cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters).fetchall())

    with engine.connect() as connection:
        for ordinal, row in enumerate([(1, "a", "x"), (2, "b", "x"), (1, None, "x"), (1, "a", "y")]):
            values = dict(zip(("market_id", "customer_id", "item_id"), row, strict=True))
            insert_quote(connection, ordinal=ordinal, id=str(ordinal), request_key=ordinal, state="open", **values)
        sa.event.listen(connection, "before_cursor_execute", record_plan)
        assert run_query(connection) == expected
    engine.dispose()
    assert any(index_name in plan for plan in plans), plans
    assert not any("PRIMARY KEY" in plan and "ordinal=?" not in plan for plan in plans), plans


def test_key_list_matches_exactly_its_strings_and_integers(store):
    request_keys = [-(2**63), 2**63 - 1, 2**63 - 2, 7]
    with store.engine.begin() as connection:
        for ordinal, (quote_id, request_key) in enumerate(zip(UNUSUAL_IDS, request_keys, strict=True)):
            insert_quote(connection, market_id=1, ordinal=ordinal, id=quote_id, request_key=request_key, state="open")
        items.save_quoted_items(connection, [items.ItemRow(1, item_id) for item_id in UNUSUAL_IDS])
    with store.begin_read() as connection:
        assert quotes.find_quotes(connection, {*UNUSUAL_IDS, "7"}).keys() == set(UNUSUAL_IDS)
        assert items.read_items(connection, 1, ["7", "null", UNUSUAL_IDS[0]]).keys() == {UNUSUAL_IDS[0]}
        assert quotes.find_open_quotes(connection, request_keys[:2]).keys() == set(request_keys[:2])
        assert [row.id for row in quote_samples.read_quotes_at(connection, 1, [1, 9])] == ["007"]
