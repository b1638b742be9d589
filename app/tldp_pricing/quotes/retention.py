"""Deletion of the quotes that are older than their market's `retention`.

Quotes are deleted in ordinal order, and only after the totals, the lift and the reports have counted them. None of
those is recomputed from quotes, so a deletion does not change them.
"""

from collections.abc import Collection
from itertools import takewhile

import sqlalchemy as sa

from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import customer_links, ledger, price_summaries, retention
from tldp_pricing.store.database import Transaction

_MAX_QUOTES_PER_STEP = 500
"""Bounds the time for which a deletion blocks the market's quotes."""


def has_outdated_quotes(
    connection: sa.Connection, market_id: int, state: MarketState, definition: MarketDefinition, now: float
) -> bool:
    """Return True if the oldest quote of `market_id` is closed, and older than the retention at the Unix time `now`."""
    if definition.retention is None:
        return False
    rows = retention.read_quote_ages(connection, market_id, _find_closed_ordinals(state)[:1])
    return any(row.created_at < now - definition.retention for row in rows)


def delete_outdated_quotes(transaction: Transaction, *, market_id: int, now: float) -> int:
    """Delete one batch of the quotes that are beyond the retention at the Unix time `now`, and return its size."""
    connection = transaction.connection
    customer_links.lock_links(connection)
    with lock_markets(transaction, [market_id]) as locked_markets:
        market = locked_markets[market_id]
        if (retention_seconds := market.definition.retention) is None:
            return 0
        ordinals = _find_closed_ordinals(market.state)[:_MAX_QUOTES_PER_STEP]
        # Aggregation reads the covariates of the quotes that it has not counted, and of those with a pending entry.
        limits = (
            ordinals.stop,
            market.state.ledger.aggregated_ordinal,
            ledger.find_min_entry_ordinal(connection, market_id),
        )
        ordinals = range(ordinals.start, min(limit for limit in limits if limit is not None))
        rows = retention.read_quote_ages(connection, market_id, ordinals)
        if rows := list(takewhile(lambda row: row.created_at < now - retention_seconds, rows)):
            stop = market.state.ledger.first_retained_ordinal = rows[-1].ordinal + 1
            retention.delete_quotes(connection, market_id, range(ordinals.start, stop))
            # An alias that becomes a quote keeps the model of a quote that can be a whole retention older.
            price_summaries.delete_replaced_summaries(connection, market_id, rows[-1].created_at - retention_seconds)
            _delete_customers(connection, market_id, {row.customer_id for row in rows if row.customer_id}, stop)
    return len(rows)


def _find_closed_ordinals(state: MarketState) -> range:
    """Return the retained ordinals that training and the lift have counted."""
    maturity_ordinal = state.ledger.maturity_ordinal
    return range(state.ledger.first_retained_ordinal, state.watermark if maturity_ordinal is None else maturity_ordinal)


def _delete_customers(connection: sa.Connection, market_id: int, customer_ids: Collection[str], stop: int) -> None:
    """Delete the rows of `customer_ids` that no quote from the ordinal `stop` on needs. Linked ids go together."""
    groups = retention.read_customer_groups(connection, customer_ids)
    retention.delete_last_prices(connection, market_id, set().union(*groups), stop)
    retention.delete_experiment_units(connection, market_id, retention.find_unquoted_ids(connection, groups, market_id))
    retention.delete_unquoted_links(connection, groups)
