"""A market's mutable state: one JSON document, read and rewritten under the market's row lock.

Field names are stored JSON keys. Unknown keys are rejected, so renaming a field without a migration raises an error
instead of resetting the field to its default.
"""

import secrets
from dataclasses import dataclass, field

import sqlalchemy as sa
from pydantic import ConfigDict, TypeAdapter, with_config

from tldp_pricing.markets.inventory_state import InventoryState
from tldp_pricing.markets.ledger_state import LedgerState
from tldp_pricing.markets.open_training import OpenTraining
from tldp_pricing.markets.timestamp_runs import TimestampRuns
from tldp_pricing.monitoring.alarms import ActiveAlarms
from tldp_pricing.monitoring.detectors import DetectorStates
from tldp_pricing.monitoring.feedback_outage import FeedbackMonitor
from tldp_pricing.monitoring.fixed_point import to_fixed_point
from tldp_pricing.monitoring.holdout import HoldoutExperiment
from tldp_pricing.store import markets
from tldp_pricing.store.quotes import QuoteRow

LEASE_SECONDS = 5
"""A lease expires unless it is renewed, so a replica that crashes during a job blocks the others only this long."""
_SEED_BITS = 63
"""The seed fits a signed 64-bit integer."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class QuoteTotals:
    """Sums over a set of quotes. `revenue`, `profit` and `price_sum` are in fixed-point units."""

    quote_count: int = 0
    sale_count: int = 0
    revenue: int = 0
    profit: int = 0
    price_sum: int = 0

    def add_quote(self, row: QuoteRow, sign: int) -> None:
        """Add `row` to the sums (`sign` = +1) or subtract it (`sign` = -1)."""
        self.quote_count += sign
        self.price_sum += sign * to_fixed_point(row.price)
        self.sale_count += sign * row.is_sale
        self.add_amounts(row, sign)

    def add_amounts(self, row: QuoteRow, sign: int) -> None:
        """Like `add_quote`, but change only `revenue` and `profit`."""
        self.revenue += sign * to_fixed_point(row.total_revenue)
        self.profit += sign * to_fixed_point(row.total_profit)


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class MarketState:
    """The counters, ordinals and version numbers of one market. Quote ordinals are sequential in commit order."""

    is_active: bool = True
    """The market is in the config. A removed market keeps its quotes and still accepts feedback on them."""
    definition_version: int = 0
    seed: int = field(default_factory=lambda: secrets.randbits(_SEED_BITS))
    """Used if the config sets no `seed`."""
    is_paused: bool = False
    is_stopped: bool = False
    """The pause was caused by the stop-loss, so open quotes are still honoured."""
    min_hold_ordinal: int = 0
    """Quotes with a lower ordinal precede the latest pause or resume, and their prices are not held."""
    has_customer_links: bool = False
    """The store may contain linked customer ids. If not, quoting skips their lookup."""

    quote_count: int = 0
    """Also the ordinal of the next quote."""
    settled_totals: QuoteTotals = field(default_factory=QuoteTotals)
    expired_count: int = 0
    void_count: int = 0
    item_count: int = 0
    """The number of the market's rows in the `items` table."""
    has_pending_items: bool = False
    """Some items of the current sources are not yet in that table."""

    watermark: int = 0
    """Every quote with a lower ordinal is closed. Those quotes are the training data."""
    has_backlog: bool = False
    """The watermark stopped at the limit of one transaction, not at an open quote."""
    training_totals: QuoteTotals = field(default_factory=QuoteTotals)
    excluded_count: int = 0
    """The number of trainable quotes below the watermark that are in an excluded range."""
    revision: int = 0
    """Incremented when data that the model was trained on changes, which triggers a full retraining."""
    checkpoint_watermark: int = 0
    checkpoint_at: float = 0.0
    """The Unix time of the latest checkpoint."""

    snapshot_version: int = 0
    """Incremented when the stored model or the definition is replaced."""
    lease_expires_at: float = 0.0
    """The Unix time until which one replica holds the training lease."""

    feedback_monitor: FeedbackMonitor = field(default_factory=FeedbackMonitor)
    experiment: HoldoutExperiment = field(default_factory=HoldoutExperiment)
    timestamp_runs: TimestampRuns = field(default_factory=TimestampRuns)
    open_training: OpenTraining = field(default_factory=OpenTraining)
    ledger: LedgerState = field(default_factory=LedgerState)
    inventory: InventoryState | None = None
    alarms: ActiveAlarms = field(default_factory=ActiveAlarms)
    detectors: DetectorStates = field(default_factory=DetectorStates)

    @property
    def open_count(self) -> int:
        return self.quote_count - self.settled_totals.quote_count - self.expired_count - self.void_count

    def add_items(self, item_count: int) -> None:
        """Count new items. From the first one, the detectors measure each quote relative to its item."""
        if item_count and not self.item_count:
            self.detectors.clear_references()
        self.item_count += item_count

    def retract_open_quote(self, ordinal: int) -> None:
        """Trigger a retraining if the quote `ordinal`, which is above the watermark, may be in the model."""
        self.revision += self.open_training.record_retraction(ordinal)

    def set_paused(self, is_paused: bool) -> None:
        """Pause or resume at the operator's request. A change releases the held prices."""
        if self.is_paused != is_paused or self.is_stopped:
            self.is_paused, self.is_stopped, self.min_hold_ordinal = is_paused, False, self.quote_count

    @staticmethod
    def from_json(state_json: str | bytes) -> "MarketState":
        """Parse `state_json`. Raises `pydantic.ValidationError` on an unknown key or an invalid value."""
        return _STATE_ADAPTER.validate_json(state_json)

    def to_json(self) -> str:
        """Serialize the state for the column `markets.state_json`."""
        return _STATE_ADAPTER.dump_json(self).decode()


_STATE_ADAPTER = TypeAdapter(MarketState)


def read_market_state(connection: sa.Connection, market_id: int) -> tuple[str, MarketState]:
    """Return the name and the state of the existing market `market_id`, without locking it."""
    (row,) = markets.read_markets(connection, [market_id])
    return row.name, MarketState.from_json(row.state_json)
