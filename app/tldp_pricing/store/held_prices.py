"""Counts of the prices that a market holds for its customers."""

import sqlalchemy as sa

from tldp_pricing.store.customers import DATED_KEY_LENGTH, DATED_KEY_PREFIX
from tldp_pricing.store.tables import items, last_prices


def count_held_prices(
    connection: sa.Connection, market_id: int, min_ordinal: int, since: float
) -> dict[tuple[float, float | None], int]:
    """Return the number of holds that started after the Unix time `since`, by price and by their item's list price.

    Holds from quotes below `min_ordinal` are excluded. This scans the table, so it must not run in a request.
    """
    columns = last_prices.c
    list_price = sa.func.coalesce(items.c.list_price, items.c.source_list_price)
    is_dated = columns.item_id.startswith(DATED_KEY_PREFIX)
    item_id = sa.case((is_dated, sa.func.substr(columns.item_id, DATED_KEY_LENGTH + 1)), else_=columns.item_id)
    is_same_item = (items.c.market_id == columns.market_id) & (items.c.item_id == item_id)
    query = (
        sa.select(columns.price, list_price, sa.func.count())
        .select_from(last_prices.outerjoin(items, is_same_item))
        .where(columns.market_id == market_id, columns.ordinal >= min_ordinal, columns.held_since > since)
        .group_by(columns.price, list_price)
    )
    return {(row[0], row[1]): row[2] for row in connection.execute(query).all()}
