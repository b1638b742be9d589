"""Queries that select a market's quotes by creation time and by column values."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.store.tables import quotes

_INDEXED_COLUMNS = ("customer_id", "item_id")
_SELECT_CREATED_AT = sa.select(quotes.c.created_at).where(
    quotes.c.market_id == sa.bindparam("market_id"), quotes.c.ordinal == sa.bindparam("ordinal")
)


class QuoteFilter(NamedTuple):
    """Conditions on quotes. A bound or column value that is None is ignored."""

    since: float | None
    """The inclusive lower bound on `created_at`."""
    until: float | None
    """The exclusive upper bound on `created_at`."""
    column_values: Mapping[str, str | None]


def bisect_ordinals(connection: sa.Connection, market_id: int, ordinals: range, timestamp: float) -> int:
    """Return the index in `ordinals` of the first quote with `created_at >= timestamp`, assuming sorted timestamps."""

    def read_created_at(ordinal: int) -> float:
        created_at = connection.execute(_SELECT_CREATED_AT, {"market_id": market_id, "ordinal": ordinal}).scalar()
        return -math.inf if created_at is None else float(created_at)  # Retention deletes the oldest quotes.

    return bisect_left(ordinals, timestamp, key=read_created_at)


def build_range_query(
    market_id: int, ordinals: range, column_values: Mapping[str, str | None]
) -> sa.Select[*tuple[Any, ...]]:
    """Return a query for the quotes in `ordinals` with the `column_values` that are not None, highest ordinal first."""
    values = {name: value for name, value in column_values.items() if value is not None}
    query, keys = sa.select(quotes), quotes.c
    if indexed_name := next(filter(values.__contains__, _INDEXED_COLUMNS), None):
        # SQLite prefers a scan of the whole range to an index, unless the index has every column that a table supplies.
        index = quotes.alias("indexed")
        keys = index.c
        is_same_quote = (keys.market_id == quotes.c.market_id) & (keys.ordinal == quotes.c.ordinal)
        query = query.join_from(index, quotes, is_same_quote).where(keys[indexed_name] == values.pop(indexed_name))
    return query.where(
        keys.market_id == market_id,
        keys.ordinal >= ordinals.start,
        keys.ordinal < ordinals.stop,
        *(quotes.c[name] == value for name, value in values.items()),
    ).order_by(keys.ordinal.desc())


def read_matching_quotes(
    connection: sa.Connection, market_id: int, ordinals: range, quote_filter: QuoteFilter, max_rows: int
) -> list[QuoteRow]:
    """Return up to `max_rows` quotes in `ordinals` that match `quote_filter`, highest ordinal first."""
    columns = quotes.c
    query = build_range_query(market_id, ordinals, quote_filter.column_values)
    if quote_filter.since is not None:
        query = query.where(columns.created_at >= quote_filter.since)
    if quote_filter.until is not None:
        query = query.where(columns.created_at < quote_filter.until)
    return [QuoteRow(*row) for row in connection.execute(query.limit(max_rows))]
