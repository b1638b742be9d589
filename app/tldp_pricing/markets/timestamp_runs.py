"""The ordinal ranges in which quote timestamps are sorted, so that time filters stay correct after a clock step."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

from tldp_pricing.store.engine import STORE_TIMEOUT_SECONDS

MAX_INVERSION_SECONDS = 2 * STORE_TIMEOUT_SECONDS
"""Within a run, a timestamp is at most this much below an earlier one: a transaction reads the time before it locks."""
_MAX_RUNS = 32


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class TimestampRuns:
    """A partition of a market's ordinals into runs. A new run starts whenever the clock has stepped backwards."""

    start_ordinals: list[int] = field(default_factory=lambda: [0])
    """The first ordinal of each of the latest runs. Quotes below the first entry are in no known order."""
    max_timestamp: float = 0.0
    """The highest `created_at` in the last run."""

    def add_quotes(self, first_ordinal: int, timestamp: float) -> None:
        """Record that the quotes from `first_ordinal` on were created at the Unix time `timestamp`."""
        if timestamp < self.max_timestamp - MAX_INVERSION_SECONDS:
            self.start_ordinals = [*self.start_ordinals, first_ordinal][-_MAX_RUNS:]
            self.max_timestamp = timestamp
        else:
            self.max_timestamp = max(self.max_timestamp, timestamp)
