"""The part of a market's state that tracks reports, later events, maturity and retention."""

from dataclasses import dataclass

from pydantic import ConfigDict, with_config

MIN_REFIT_EVENTS = 20
MAX_REFIT_EVENTS = 20_000
_REFIT_EVENT_FRACTION = 0.05
"""A refit is due once the event count has grown by this fraction, within the two limits above."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class LedgerState:
    """Field names are stored JSON keys.

    Attributes:
        aggregated_ordinal: The quotes with a lower ordinal are counted in the table `report_totals`.
        totals_version: Incremented by every write to that table, which invalidates a concurrent aggregation.
        maturity_ordinal: The quotes with a lower ordinal are older than `outcome_horizon`. None without a horizon.
        first_retained_ordinal: The quotes with a lower ordinal have been deleted.
        first_profit_ordinal: The lowest ordinal with a reported profit or an event; None if there is none.
        event_count: The number of recorded and amended events.
        latest_event_at: The Unix time of the latest event.
        fitted_event_count: The `event_count` that the latest refit or rebuild read.
    """

    aggregated_ordinal: int = 0
    totals_version: int = 0
    maturity_ordinal: int | None = None
    first_retained_ordinal: int = 0
    first_profit_ordinal: int | None = None
    event_count: int = 0
    latest_event_at: float = 0.0
    fitted_event_count: int = 0

    @property
    def is_refit_due(self) -> bool:
        """Whether enough events have arrived since the latest refit to justify another one."""
        threshold = min(max(_REFIT_EVENT_FRACTION * self.fitted_event_count, MIN_REFIT_EVENTS), MAX_REFIT_EVENTS)
        return self.event_count - self.fitted_event_count >= threshold

    def is_mature(self, ordinal: int) -> bool:
        """Return True if the closed quote `ordinal` is old enough to count in the lift."""
        return self.maturity_ordinal is None or ordinal < self.maturity_ordinal

    def record_reported_profit(self, ordinal: int) -> None:
        """Record that the caller reported a profit or an event for the quote `ordinal`."""
        if self.first_profit_ordinal is None or ordinal < self.first_profit_ordinal:
            self.first_profit_ordinal = ordinal
