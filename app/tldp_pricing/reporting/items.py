"""A market's items as API records, with pagination and search."""

from datetime import UTC, datetime

from tldp_pricing.schemas import Item, ItemPage
from tldp_pricing.store import items
from tldp_pricing.store.database import Store


def list_items(
    store: Store, market_id: int, limit: int, *, after: str | None = None, search: str | None = None
) -> ItemPage:
    """Return at most `limit` items of `market_id` in order of id, after the id `after`, whose id contains `search`."""
    with store.begin_read() as connection:
        rows = items.search_items(connection, market_id, after or items.NO_ITEM_ID, search, limit + 1)
    records = [
        Item(
            item_id=row.item_id,
            list_price=row.known_list_price,
            last_price=row.last_price,
            quoted_at=None if row.quoted_at is None else datetime.fromtimestamp(row.quoted_at, UTC),
            quote_count=row.quote_count,
            source_row_count=row.source_row_count,
        )
        for row in rows[:limit]
    ]
    return ItemPage(items=records, next=records[-1].item_id if len(rows) > limit else None)
