"""Statements that delete a market's rows. The caller must hold the market's lock."""

import sqlalchemy as sa

from tldp_pricing.store import retention, snapshots
from tldp_pricing.store.tables import CUSTOMER_TABLES, MARKET_TABLES, aliases, quotes


def delete_oldest_quotes(connection: sa.Connection, market_id: int, max_count: int) -> int:
    """Delete at most `max_count` quotes of `market_id`, with their aliases and customers. Return the number.

    The caller must also hold the lock on links.
    """
    is_in_market = quotes.c.market_id == market_id
    query = sa.select(quotes.c.ordinal, quotes.c.id, quotes.c.customer_id).where(is_in_market)
    rows = connection.execute(query.order_by(quotes.c.ordinal).limit(max_count)).all()
    if not rows:
        return 0
    connection.execute(sa.delete(aliases).where(aliases.c.quote_id.in_([row.id for row in rows])))
    customer_ids = {row.customer_id for row in rows if row.customer_id}
    for table in CUSTOMER_TABLES:  # Their primary keys start with customer_id.
        if table in MARKET_TABLES:
            connection.execute(
                sa.delete(table).where(table.c.customer_id.in_(customer_ids), table.c.market_id == market_id)
            )
    connection.execute(sa.delete(quotes).where(is_in_market, quotes.c.ordinal <= rows[-1].ordinal))
    retention.delete_unquoted_links(connection, retention.read_customer_groups(connection, customer_ids))
    return len(rows)


def delete_other_rows(connection: sa.Connection, market_id: int, max_count: int) -> int:
    """Delete at most `max_count` rows that refer to `market_id`, and return the number.

    The snapshot, the sources, and the source rows that no other market uses are deleted first, and not counted.
    """
    snapshots.delete_snapshot(connection, market_id)
    snapshots.save_sources(connection, market_id, [])
    snapshots.delete_unused_histories(connection)
    row_count = 0
    for table in MARKET_TABLES:
        keys = sa.select(*table.primary_key).where(table.c.market_id == market_id).limit(max_count - row_count)
        statement = sa.delete(table).where(sa.tuple_(*table.primary_key).in_(keys.correlate(None)))
        row_count += connection.execute(statement).rowcount
    return row_count
