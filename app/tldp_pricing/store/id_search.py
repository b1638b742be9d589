"""Queries that find the markets and quotes in which an id occurs."""

from collections.abc import Collection

import sqlalchemy as sa

from tldp_pricing.store.tables import aliases, items, quotes


def find_customer_markets(connection: sa.Connection, customer_ids: Collection[str]) -> list[int]:
    """Return the ids of the markets that have quoted any of `customer_ids`."""
    query = sa.select(quotes.c.market_id).where(quotes.c.customer_id.in_(customer_ids)).distinct()
    return sorted(connection.execute(query).scalars())


def find_item_markets(connection: sa.Connection, market_ids: Collection[int], item_id: str) -> list[int]:
    """Return those of `market_ids` that have the item `item_id`."""
    query = sa.select(items.c.market_id).where(items.c.market_id.in_(market_ids), items.c.item_id == item_id)
    return sorted(connection.execute(query).scalars())


def read_alias_ids(connection: sa.Connection, quote_id: str, max_rows: int) -> list[str]:
    """Return up to `max_rows` other ids of the quote `quote_id`."""
    query = sa.select(aliases.c.id).where(aliases.c.quote_id == quote_id).order_by(aliases.c.id).limit(max_rows)
    return list(connection.execute(query).scalars())
