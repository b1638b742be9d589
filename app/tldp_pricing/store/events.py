"""Queries on the later events of quotes. Writes require the market's lock."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tldp_pricing.store.bulk import split_into_chunks, upsert_rows
from tldp_pricing.store.tables import quote_events

_columns = quote_events.c


@dataclass(slots=True)
class EventRow:
    """A row of the `quote_events` table. The field order must match the column order."""

    market_id: int
    ordinal: int
    event_key: int
    """A hash of `event_id`, which keeps retries idempotent after erasure."""
    event_id: str | None
    """None after erasure."""
    revenue: float
    profit: float
    reported_at: float
    """The Unix time of the first report. An amendment does not change it."""
    is_within_horizon: bool
    """The event is included in the quote's `horizon_event_profit`."""


def read_events(connection: sa.Connection, market_id: int, ordinals: Collection[int]) -> dict[int, list[EventRow]]:
    """Return the events, oldest first, of each of `ordinals` that has any."""
    events_by_ordinal: dict[int, list[EventRow]] = {}
    for chunk in split_into_chunks(ordinals):
        query = sa.select(quote_events).where(_columns.market_id == market_id, _columns.ordinal.in_(chunk))
        for row in connection.execute(query.order_by(_columns.reported_at, _columns.event_id)).all():
            events_by_ordinal.setdefault(row.ordinal, []).append(EventRow(*row))
    return events_by_ordinal


def read_event_profits(connection: sa.Connection, market_id: int, start: int, stop: int) -> Sequence[Any]:
    """Return the `ordinal`, `reported_at` and `profit` of each event of the quotes in `[start, stop)`."""
    query = sa.select(*_columns["ordinal", "reported_at", "profit"]).where(
        _columns.market_id == market_id, _columns.ordinal >= start, _columns.ordinal < stop
    )
    return connection.execute(query.order_by(_columns.ordinal, _columns.event_key)).all()


def save_events(connection: sa.Connection, rows: Collection[EventRow]) -> None:
    """Insert `rows`, or update their amounts."""
    upsert_rows(connection, quote_events, list(rows), ("revenue", "profit"))


def move_events(connection: sa.Connection, market_id: int, ordinal: int, new_ordinal: int) -> None:
    """Assign the events of the quote `ordinal` to the quote `new_ordinal`."""
    statement = sa.update(quote_events).where(_columns.market_id == market_id, _columns.ordinal == ordinal)
    connection.execute(statement.values(ordinal=new_ordinal))


def anonymize_events(connection: sa.Connection, market_id: int, ordinals: Collection[int]) -> None:
    """Clear `event_id` in the events of `ordinals`, because a caller may have derived it from personal data."""
    for chunk in split_into_chunks(ordinals):
        statement = sa.update(quote_events).where(_columns.market_id == market_id, _columns.ordinal.in_(chunk))
        connection.execute(statement.values(event_id=None))
