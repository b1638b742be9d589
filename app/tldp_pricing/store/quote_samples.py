"""The queries with which the detectors sample a market's quotes."""

from collections.abc import Sequence

import sqlalchemy as sa

from tldp_pricing.store.key_lists import match_keys, select_by_keys
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.store.tables import quotes

_columns, _earlier = quotes.c, quotes.alias("earlier").c
_IS_IN_MARKET = _columns.market_id == sa.bindparam("market_id")

_SELECT_BY_ORDINAL = sa.select(quotes).where(_IS_IN_MARKET, match_keys(_columns.ordinal))
# An offset, unlike a count, reads a bounded number of index entries for a customer with millions of quotes.
_NTH_EARLIER_ORDINAL = (
    sa.select(_earlier.ordinal)
    .where(_earlier.customer_id == _columns.customer_id, _earlier.market_id == _columns.market_id)
    .where(_earlier.ordinal < _columns.ordinal)
    .order_by(_earlier.customer_id, _earlier.market_id, _earlier.ordinal)
    .limit(1)
    .offset(sa.bindparam("offset"))
    .scalar_subquery()
)
_SELECT_REPEAT_CUSTOMERS = sa.select(_columns.customer_id).where(
    _IS_IN_MARKET,
    _columns.ordinal >= sa.bindparam("start"),
    _columns.ordinal < sa.bindparam("stop"),
    _NTH_EARLIER_ORDINAL.is_not(None),
)
_SELECT_EARLIER = (
    sa.select(quotes)
    .where(_IS_IN_MARKET, _columns.customer_id == sa.bindparam("customer_id"), _columns.ordinal < sa.bindparam("stop"))
    .order_by(_columns.ordinal.desc())
    .limit(sa.bindparam("max_rows"))
)
_SELECT_ITEM_COVARIATES = sa.select(_columns.covariates).where(
    _IS_IN_MARKET,
    _columns.ordinal
    == sa.select(sa.func.max(_earlier.ordinal))
    .where(
        _earlier.market_id == sa.bindparam("market_id"),
        _earlier.item_id == sa.bindparam("item_id"),
        _earlier.ordinal < sa.bindparam("stop"),
    )
    .scalar_subquery(),
)


def find_item_covariates(connection: sa.Connection, market_id: int, item_id: str, stop: int) -> str | None:
    """Return the covariates, as JSON, of the last quote of `item_id` with an ordinal below `stop`, or None."""
    parameters = {"market_id": market_id, "item_id": item_id, "stop": stop}
    return connection.execute(_SELECT_ITEM_COVARIATES, parameters).scalar()


def read_quotes_at(connection: sa.Connection, market_id: int, ordinals: Sequence[int]) -> list[QuoteRow]:
    """Return the quotes of `market_id` with `ordinals`, in any order."""
    return [QuoteRow(*row) for row in select_by_keys(connection, _SELECT_BY_ORDINAL, ordinals, market_id=market_id)]


def find_repeat_customers(connection: sa.Connection, market_id: int, start: int, stop: int, min_count: int) -> set[str]:
    """Return the customers that have a quote in `[start, stop)` with at least `min_count` earlier ones."""
    parameters = {"market_id": market_id, "start": start, "stop": stop, "offset": min_count - 1}
    return set(connection.execute(_SELECT_REPEAT_CUSTOMERS, parameters).scalars())


def read_earlier_quotes(
    connection: sa.Connection, market_id: int, customer_id: str, stop: int, max_rows: int
) -> list[QuoteRow]:
    """Return the last `max_rows` quotes of `customer_id` with an ordinal below `stop`, oldest first."""
    parameters = {"market_id": market_id, "customer_id": customer_id, "stop": stop, "max_rows": max_rows}
    return [QuoteRow(*row) for row in reversed(connection.execute(_SELECT_EARLIER, parameters).all())]
