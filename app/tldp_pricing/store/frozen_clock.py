"""The test clock. Its time is a row in the store, so replicas share it and a restart preserves it."""

from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from tldp_pricing.clock import Clock
from tldp_pricing.errors import PastTimeError, TldpError
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.migration import lock_schema
from tldp_pricing.store.tables import markets, test_clock

_MIN_TIME = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TIME = datetime(2200, 1, 1, tzinfo=UTC)
"""Until this time, a float64 Unix timestamp has microsecond resolution."""
_SELECT_TIME = sa.select(test_clock.c.now)


@dataclass(frozen=True)
class FrozenClock:
    """A `Clock` that changes only through `set_time`. `start_time`, in Unix seconds, applies to a new store only."""

    start_time: float

    def get_time(self, connection: sa.Connection, real_time: float) -> float:
        stored_time = connection.execute(_SELECT_TIME).scalar()
        return self.start_time if stored_time is None else float(stored_time)


def has_test_clock(connection: sa.Connection) -> bool:
    """Return whether the store, which may have the schema of an earlier release, was created with a test clock."""
    return sa.inspect(connection).has_table(test_clock.name) and connection.execute(_SELECT_TIME).first() is not None


def read_store_time(store: Store, connection: sa.Connection) -> float:
    """Return the domain time of a store of any release and either type of clock, in Unix seconds."""
    if has_test_clock(connection):
        return float(connection.execute(_SELECT_TIME).scalar_one())
    return store.get_real_time(connection)


def to_timestamp(time: datetime, parameter_name: str) -> float:
    """Return the aware `time` in Unix seconds. Raises `TldpError` if it is outside the test clock's range."""
    if not _MIN_TIME <= time < _MAX_TIME:
        raise TldpError(
            f"{parameter_name} must be in the years {_MIN_TIME.year} to {_MAX_TIME.year - 1}, got {time.isoformat()}"
        )
    return time.timestamp()


def format_timestamp(timestamp: float) -> str:
    """Return the Unix time `timestamp` in RFC 3339 format."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat().replace("+00:00", "Z")


def bind_clock(transaction: Transaction, clock: Clock) -> None:
    """Mark a store without markets as a test store if `clock` is frozen.

    Raises `TldpError` if the store was created with the other type of clock.
    """
    connection = transaction.connection
    lock_schema(connection)
    stored_time = connection.execute(_SELECT_TIME).scalar()
    if not isinstance(clock, FrozenClock):
        if stored_time is not None:
            raise TldpError(
                "the store was created with --test-clock and cannot be served on the real clock. "
                f"Pass --test-clock {format_timestamp(stored_time)}, or specify another store with --database."
            )
    elif stored_time is None:
        if connection.execute(sa.select(markets.c.id).limit(1)).first():
            raise TldpError(
                "the store was created on the real clock, and --test-clock would expire its open quotes. "
                "Specify a new store with --database."
            )
        connection.execute(sa.insert(test_clock).values(id=1, now=clock.start_time))


def set_time(transaction: Transaction, timestamp: float) -> None:
    """Set the test clock to the Unix time `timestamp`. Raises `PastTimeError` if that is in the clock's past."""
    connection = transaction.connection
    current_time = connection.execute(_SELECT_TIME.with_for_update()).scalar_one()
    if timestamp < current_time:
        raise PastTimeError(
            f"now: the test clock only moves forward; it is at {format_timestamp(current_time)}, "
            f"got {format_timestamp(timestamp)}"
        )
    connection.execute(sa.update(test_clock).values(now=timestamp))
