"""The last price quoted to each customer, and the deletion of a customer's rows."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace

import sqlalchemy as sa

from tldp_pricing.store.bulk import split_into_chunks, upsert_rows
from tldp_pricing.store.key_lists import match_keys
from tldp_pricing.store.tables import CUSTOMER_TABLES, last_prices

LastPriceKey = tuple[str, str]
"""The `customer_id` and `item_id` of a `LastPrice`."""
_LAST_PRICE_CHUNK_SIZE = 100
"""A query looks up every combination of a chunk's customers and items."""
DATED_KEY_PREFIX = "\n"
"""Starts the `item_id` of a `LastPrice` for one `effective_at`. No item id contains a control character."""
DATED_KEY_LENGTH = 17
"""The number of characters that precede the item id in such a key."""


@dataclass(slots=True)
class LastPrice:
    """The most recent price quoted to a customer for an item. An id that the request omitted is the empty string."""

    customer_id: str
    market_id: int
    price: float
    ordinal: int
    held_since: float | None
    """Start of the price hold in Unix seconds; None if the price starts no hold, such as a baseline price."""
    item_id: str = ""


_SELECT_ROWS = sa.select(*(last_prices.c[each.name] for each in fields(LastPrice)))
_SELECT_LAST_PRICES = _SELECT_ROWS.where(
    match_keys(last_prices.c.customer_id, "customer_ids"),
    last_prices.c.market_id == sa.bindparam("market_id"),
    match_keys(last_prices.c.item_id, "item_ids"),
)


def build_dated_key(key: LastPriceKey, effective_at: float) -> LastPriceKey:
    """Return the key of the last price of the customer and item in `key` for the Unix time `effective_at`."""
    return key[0], f"{DATED_KEY_PREFIX}{effective_at:0{DATED_KEY_LENGTH - len(DATED_KEY_PREFIX)}.0f}{key[1]}"


def read_last_prices(
    connection: sa.Connection, market_id: int, keys: set[LastPriceKey]
) -> dict[LastPriceKey, LastPrice]:
    """Return the market's last prices, omitting `keys` that have none."""
    rows = []
    for chunk in split_into_chunks(sorted(keys), _LAST_PRICE_CHUNK_SIZE):
        customer_ids, item_ids = (list(set(ids)) for ids in zip(*chunk, strict=True))
        parameters = {"market_id": market_id, "customer_ids": customer_ids, "item_ids": item_ids}
        rows += [LastPrice(*row) for row in connection.execute(_SELECT_LAST_PRICES, parameters).all()]
    return {key: row for row in rows if (key := (row.customer_id, row.item_id)) in keys}


def save_last_prices(connection: sa.Connection, rows: Collection[LastPrice]) -> None:
    """Insert or update `rows`."""
    upsert_rows(connection, last_prices, list(rows), ("price", "ordinal", "held_since"))


def merge_last_prices(connection: sa.Connection, market_ids: Collection[int], old_id: str, new_id: str) -> None:
    """Move the last prices of the customer `old_id` to `new_id`. If both have one, the later hold is kept."""
    is_in_markets = last_prices.c.market_id.in_(market_ids)
    query = _SELECT_ROWS.where(last_prices.c.customer_id.in_([old_id, new_id]), is_in_markets)
    rows = [LastPrice(*row) for row in connection.execute(query).all()]
    rows.sort(key=lambda row: (row.held_since is not None, row.ordinal))
    connection.execute(sa.delete(last_prices).where(last_prices.c.customer_id == old_id))
    save_last_prices(
        connection, {(row.market_id, row.item_id): replace(row, customer_id=new_id) for row in rows}.values()
    )


def delete_customer(connection: sa.Connection, customer_id: str) -> None:
    """Delete the rows of `customer_id`, other than quotes, in all markets."""
    for table in CUSTOMER_TABLES:
        connection.execute(sa.delete(table).where(table.c.customer_id == customer_id))
