"""Queries on a market's items. Writes require the market's lock."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.key_lists import match_keys, select_by_keys
from tldp_pricing.store.tables import items

NO_ITEM_ID = ""
"""The id of the row that holds the references of the quotes without an item. It is not an item."""


@dataclass(slots=True)
class ItemRow:
    """A row of the `items` table. The field order must match the column order."""

    market_id: int
    item_id: str
    list_price: float | None = None
    """The list price of the latest request that had one."""
    source_list_price: float | None = None
    """The list price in the market's sources."""
    source_row_count: int = 0
    quote_count: int = 0
    last_price: float | None = None
    previous_price: float | None = None
    """The price of the quote before the latest."""
    last_ordinal: int | None = None
    """The ordinal of the item's latest quote, whose price is `last_price` and whose creation time is `quoted_at`."""
    quoted_at: float | None = None
    reference_quotes: float | None = None
    """The discounted number of closed quotes, from which the detectors estimate the item's normal sales."""
    reference_sales: float | None = None
    mean_log_price: float | None = None
    mean_log_amount: float | None = None
    """The mean log size of a sale."""

    @property
    def known_list_price(self) -> float | None:
        """The list price of a request that omits it."""
        return self.list_price or self.source_list_price


_SELECT_BY_ID = sa.select(items).where(items.c.market_id == sa.bindparam("market_id"), match_keys(items.c.item_id))
_QUOTE_COLUMNS = ("list_price", "quote_count", "last_price", "previous_price", "last_ordinal", "quoted_at")
_SOURCE_COLUMNS = ("source_list_price", "source_row_count")
_REFERENCE_COLUMNS = ("reference_quotes", "reference_sales", "mean_log_price", "mean_log_amount")


def read_items(connection: sa.Connection, market_id: int, item_ids: Collection[str]) -> dict[str, ItemRow]:
    """Return the market's items by id, omitting unknown `item_ids`."""
    return {row[1]: ItemRow(*row) for row in select_by_keys(connection, _SELECT_BY_ID, item_ids, market_id=market_id)}


def save_quoted_items(connection: sa.Connection, rows: Collection[ItemRow]) -> None:
    """Insert `rows`, or update the columns that quotes change."""
    upsert_rows(connection, items, list(rows), _QUOTE_COLUMNS)


def search_items(
    connection: sa.Connection, market_id: int, after: str, search: str | None, max_rows: int
) -> list[ItemRow]:
    """Return the first `max_rows` items whose id follows `after` and, ignoring case, contains `search`."""
    query = sa.select(items).where(items.c.market_id == market_id, items.c.item_id > after)
    if search:
        query = query.where(items.c.item_id.icontains(search, autoescape=True))
    return [ItemRow(*row) for row in connection.execute(query.order_by(items.c.item_id).limit(max_rows))]


def read_list_prices(connection: sa.Connection, market_id: int) -> list[tuple[str, float | None, int]]:
    """Return the id, the known list price and the quote count of each of the market's quoted items, by id."""
    columns = items.c
    list_price = sa.func.coalesce(columns.list_price, columns.source_list_price)
    query = sa.select(columns.item_id, list_price, columns.quote_count).order_by(columns.item_id)
    return list(connection.execute(query.where(columns.market_id == market_id, columns.quote_count > 0)).tuples())


def read_item_origins(connection: sa.Connection, market_id: int) -> Sequence[Any]:
    """Return the `item_id`, `is_quoted` and `is_in_sources` of each of the market's items."""
    columns = items.c
    is_in_sources = (columns.source_row_count > 0) | columns.source_list_price.is_not(None)
    query = sa.select(
        columns.item_id, (columns.quote_count > 0).label("is_quoted"), is_in_sources.label("is_in_sources")
    )
    return connection.execute(query.where(columns.market_id == market_id, columns.item_id != NO_ITEM_ID)).all()


def update_source_items(
    connection: sa.Connection, market_id: int, values_by_id: Mapping[str, tuple[float | None, int] | None]
) -> int:
    """Set `source_list_price` and `source_row_count` by item id, and return the change in the number of items.

    None means that the item is in no source, which deletes it if it was never quoted. Only changed rows are written.
    """
    stored_rows = read_items(connection, market_id, values_by_id.keys())
    changed_rows, removed_ids, new_count = [], [], 0
    for item_id, values in values_by_id.items():
        row, (list_price, row_count) = stored_rows.get(item_id), values or (None, 0)
        if values is None and not (row and row.quote_count):
            removed_ids += [item_id] if row else []
        elif row is None or (row.source_list_price, row.source_row_count) != (list_price, row_count):
            changed_rows.append(ItemRow(market_id, item_id, source_list_price=list_price, source_row_count=row_count))
            new_count += row is None
    if removed_ids:
        connection.execute(sa.delete(items).where(items.c.market_id == market_id, items.c.item_id.in_(removed_ids)))
    upsert_rows(connection, items, changed_rows, _SOURCE_COLUMNS)
    return new_count - len(removed_ids)


def save_references(connection: sa.Connection, rows: Collection[ItemRow]) -> None:
    """Insert `rows`, or update the columns that the detectors change."""
    upsert_rows(connection, items, list(rows), _REFERENCE_COLUMNS)
