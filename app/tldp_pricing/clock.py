"""The source of domain time: quote timestamps, expiry deadlines, price holds and checkpoints.

Timeouts, leases and replica heartbeats use real time instead, so they keep working under any `Clock`.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sqlalchemy import Connection


class Clock(Hashable, Protocol):
    """Maps real time to domain time. An instance is injected into `Store`, and is hashable and picklable."""

    def get_time(self, connection: "Connection", real_time: float) -> float:
        """Return the domain time in Unix seconds.

        `real_time` is the store's wall-clock time in Unix seconds: the system time on SQLite and the server's time
        on PostgreSQL. `connection` is the caller's open transaction, for a clock whose state is in the store.
        """
        ...


@dataclass(frozen=True)
class RealTimeClock:
    """The default clock: domain time equals real time, and no query is executed."""

    def get_time(self, connection: "Connection", real_time: float) -> float:
        return real_time
