"""The events of one locked market that a transaction has read or changed."""

from collections.abc import Collection

import sqlalchemy as sa

from tldp_pricing.store import events
from tldp_pricing.store.events import EventRow


class EventBuffer:
    """Batches the reads and writes of events, so that a feedback batch needs one statement for each."""

    def __init__(self, connection: sa.Connection, market_id: int) -> None:
        self._connection, self._market_id = connection, market_id
        self._events_by_ordinal: dict[int, dict[int, EventRow]] = {}
        self._pending_events: dict[tuple[int, int], EventRow] = {}

    def load_events(self, ordinals: Collection[int]) -> None:
        """Read the events of those `ordinals` that are not in memory."""
        missing_ordinals = {ordinal for ordinal in ordinals if ordinal not in self._events_by_ordinal}
        stored_events = events.read_events(self._connection, self._market_id, missing_ordinals)
        for ordinal in missing_ordinals:
            self._events_by_ordinal[ordinal] = {event.event_key: event for event in stored_events.get(ordinal, ())}

    def get_events(self, ordinal: int) -> dict[int, EventRow]:
        """Return the events of the quote `ordinal` by `event_key`, including pending ones."""
        if ordinal not in self._events_by_ordinal:
            self.load_events([ordinal])
        return self._events_by_ordinal[ordinal]

    def save_event(self, event: EventRow) -> None:
        """Add or replace `event`. `flush_events` writes it."""
        self.get_events(event.ordinal)[event.event_key] = event
        self._pending_events[event.ordinal, event.event_key] = event

    def move_events(self, ordinal: int, new_ordinal: int) -> None:
        """Assign the events of the quote `ordinal` to the new quote `new_ordinal`."""
        self.flush_events()
        self._events_by_ordinal.pop(ordinal, None)
        events.move_events(self._connection, self._market_id, ordinal, new_ordinal)

    def flush_events(self) -> None:
        """Write the pending events to the store."""
        events.save_events(self._connection, self._pending_events.values())
        self._pending_events.clear()
