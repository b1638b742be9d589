"""Queries that limit the deadline of an open quote to one `window` after its creation, or after the current time.

A later deadline results from a shortened `window` or a backward clock step, and would block the watermark.
"""

import sqlalchemy as sa

from tldp_pricing.store.tables import quotes

CLOCK_TOLERANCE_SECONDS = 2
"""A smaller difference between two clock readings is not treated as a clock step."""


def has_excessive_deadline(
    connection: sa.Connection, market_id: int, ordinals: range, now: float, window_seconds: float
) -> bool:
    """Return True if `limit_deadlines` would change a quote."""
    conditions, _ = _build_repair(market_id, ordinals, now, window_seconds)
    return connection.execute(sa.select(quotes.c.ordinal).where(conditions).limit(1)).first() is not None


def limit_deadlines(
    connection: sa.Connection, market_id: int, ordinals: range, now: float, window_seconds: float
) -> None:
    """Lower each excessive `expires_at` among the market's open quotes in `ordinals`. Requires the market's lock."""
    conditions, max_deadline = _build_repair(market_id, ordinals, now, window_seconds)
    connection.execute(sa.update(quotes).where(conditions).values(expires_at=max_deadline))


def _build_repair(
    market_id: int, ordinals: range, now: float, window_seconds: float
) -> tuple[sa.ColumnElement[bool], sa.ColumnElement[float]]:
    """Return the condition that selects the quotes to repair, and the expression for their new deadline."""
    columns = quotes.c
    is_future = columns.created_at > now + CLOCK_TOLERANCE_SECONDS
    max_deadline = sa.case((is_future, now + window_seconds), else_=columns.created_at + window_seconds)
    conditions = sa.and_(
        columns.market_id == market_id,
        columns.ordinal >= ordinals.start,
        columns.ordinal < ordinals.stop,
        columns.state.concat("") == "open",  # The expression forces a primary key scan instead of the partial index.
        columns.expires_at > max_deadline,
    )
    return conditions, max_deadline
