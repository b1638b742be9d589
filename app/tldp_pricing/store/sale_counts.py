"""The query for the number of quotes and sales in a range of ordinals."""

import sqlalchemy as sa

from tldp_pricing.store.quote_search import build_range_query
from tldp_pricing.store.quotes import IS_SALE
from tldp_pricing.store.tables import quotes


def count_quotes_and_sales(
    connection: sa.Connection, market_id: int, ordinals: range, item_id: str | None
) -> tuple[int, int]:
    """Count the stored quotes in `ordinals`, or only those of `item_id`, and the sales among them that are not void."""
    counts = sa.func.count(), sa.func.count().filter(quotes.c.state == "settled", IS_SALE)
    query = build_range_query(market_id, ordinals, {"item_id": item_id}).with_only_columns(*counts).order_by(None)
    quote_count, sale_count = connection.execute(query).one()
    return quote_count, sale_count
