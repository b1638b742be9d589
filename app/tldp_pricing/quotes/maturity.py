"""Admission of quotes to the lift once they reach the market's `outcome_horizon`.

A price can earn less at first and more over the horizon. A lift that included young quotes would compare first
payments, and could confirm a loss that does not exist.
"""

import math
from itertools import takewhile

import sqlalchemy as sa

from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import MarketState
from tldp_pricing.quotes.watermark import MAX_QUOTES_PER_STEP, review_closed_quotes
from tldp_pricing.store import quote_samples
from tldp_pricing.store.database import Transaction


def has_maturing_quotes(
    connection: sa.Connection, market_id: int, state: MarketState, definition: MarketDefinition, now: float
) -> bool:
    """Return True if `advance_maturity` would change the market at the Unix time `now`."""
    ordinal = state.ledger.maturity_ordinal
    if ordinal is None or definition.outcome_horizon is None:
        return ordinal is not None
    rows = quote_samples.read_quotes_at(connection, market_id, [ordinal]) if ordinal < state.watermark else []
    return any(row.created_at < now - definition.outcome_horizon for row in rows)


def advance_maturity(transaction: Transaction, *, market_id: int) -> None:
    """Add up to `MAX_QUOTES_PER_STEP` closed quotes that are older than the horizon to the lift."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        market = locked_markets[market_id]
        state, horizon_seconds = market.state, market.definition.outcome_horizon
        if (start := state.ledger.maturity_ordinal) is None:
            return
        cutoff = market.trusted_now - horizon_seconds if horizon_seconds else math.inf
        rows = market.read_quote_range(start, min(start + MAX_QUOTES_PER_STEP, state.watermark))
        rows = list(takewhile(lambda row: row.created_at < cutoff, rows))
        state.ledger.maturity_ordinal = start + len(rows)
        market.count_matured_quotes(rows)
        if horizon_seconds is None and state.ledger.maturity_ordinal == state.watermark:
            state.ledger.maturity_ordinal = None  # The config no longer has a horizon.
        review_closed_quotes(market)
