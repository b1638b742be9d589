"""The inventory entries that one transaction reads and changes, under their market's lock."""

import math
from collections.abc import Iterable

import sqlalchemy as sa

from tldp_pricing.config import Market
from tldp_pricing.markets.inventory_state import InventoryState
from tldp_pricing.store import inventory
from tldp_pricing.store.inventory import MAX_CHECKPOINTS, CheckpointRow, InventoryRow


class InventoryBuffer:
    """Caches entries by item id. An `item_id` of None selects the entry of the quotes without an item."""

    def __init__(self, connection: sa.Connection, market_id: int, now: float) -> None:
        self._connection, self._market_id, self._now = connection, market_id, now
        self._entries: dict[str, InventoryRow | None] = {}
        self._updated_entries: dict[str, InventoryRow] = {}
        self._checkpoints: dict[tuple[str, int], CheckpointRow] = {}

    def prefetch_entries(self, item_ids: Iterable[str | None]) -> None:
        """Read the uncached entries of `item_ids` in one query."""
        keys = {item_id or "" for item_id in item_ids} - self._entries.keys()
        self._entries |= dict.fromkeys(keys)
        self._entries |= {row.item_id: row for row in inventory.read_entries(self._connection, self._market_id, keys)}

    def find_entry(self, item_id: str | None) -> InventoryRow | None:
        """Return the entry of `item_id`, which may have expired, or None."""
        if (item_id or "") not in self._entries:
            self.prefetch_entries([item_id])
        return self._entries[item_id or ""]

    def find_active_entry(self, item_id: str | None) -> InventoryRow | None:
        """Return the entry of `item_id` if it has not expired."""
        entry = self.find_entry(item_id)
        return entry if entry and self._now < entry.expires_at else None

    def mark_updated(self, entry: InventoryRow) -> None:
        """Schedule the new or changed `entry` for `flush_entries`."""
        self._entries[entry.item_id] = self._updated_entries[entry.item_id] = entry

    def add_checkpoint(self, entry: InventoryRow, ordinal: int | None = None) -> None:
        """Record the current state of `entry`, and the quote with `ordinal` as a sample of its covariates."""
        ring_index = entry.checkpoint_count % MAX_CHECKPOINTS
        self._checkpoints[entry.item_id, ring_index] = CheckpointRow(
            market_id=entry.market_id,
            item_id=entry.item_id,
            ring_index=ring_index,
            sequence_number=entry.checkpoint_count,
            period=entry.period,
            recorded_at=self._now,
            expires_at=entry.expires_at,
            units=entry.units,
            quote_count=entry.quote_count,
            ordinal=ordinal,
        )
        entry.checkpoint_count += 1
        self.mark_updated(entry)

    def flush_entries(self) -> None:
        """Write the pending entries and checkpoints."""
        inventory.save_entries(self._connection, [*self._updated_entries.values()], [*self._checkpoints.values()])
        self._updated_entries.clear()
        self._checkpoints.clear()


def compute_open_fraction(market: Market, state: InventoryState, age_seconds: float) -> float:
    """Return the fraction of a quote's expected sales that is still to be reported at `age_seconds`.

    With `silence = "void"`, every quote receives feedback, so its age is no evidence about its outcome.
    """
    if market.silence == "void" or age_seconds <= 0:
        return 1.0
    return math.exp(-age_seconds / max(state.mean_delay_seconds, 1e-9))


def compute_committed_units(entry: InventoryRow, market: Market, state: InventoryState, now: float) -> float:
    """Return the units that the open quotes of `entry` are expected to sell after `now`."""
    if entry.last_quote_at is None or now - entry.last_quote_at >= market.window:
        return 0.0
    return entry.committed_units * compute_open_fraction(market, state, now - entry.last_quote_at)


def compute_available_units(entry: InventoryRow, market: Market, state: InventoryState, now: float) -> float:
    """Return the units of `entry` that are not committed at `now`; negative if more are committed than on hand."""
    return entry.units - compute_committed_units(entry, market, state, now)
