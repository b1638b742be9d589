"""A market's inventory entries and their histories, as API responses."""

from datetime import UTC, datetime

from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.inventory_buffer import compute_committed_units
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.schemas import InventoryEntry, InventoryHistory, InventoryPage, InventoryPoint
from tldp_pricing.store import inventory
from tldp_pricing.store.database import Store
from tldp_pricing.store.inventory import InventoryRow


def list_inventory(
    store: Store, market_id: int, limit: int, *, after: str | None = None, item_ids: list[str] | None = None
) -> InventoryPage:
    """Return up to `limit` entries whose item id follows `after`, or else the existing entries of `item_ids`."""
    with store.begin_read() as connection:
        now, (_, state) = store.get_time(connection), read_market_state(connection, market_id)
        if state.inventory is None:
            return InventoryPage(inventory=[], next=None)
        market = read_market_definition(connection, market_id, state)
        if item_ids is None:
            rows = inventory.list_entries(connection, market_id, after, limit + 1)
        else:
            rows_by_id = {row.item_id: row for row in inventory.read_entries(connection, market_id, item_ids)}
            rows = [rows_by_id[item_id] for item_id in item_ids if item_id in rows_by_id]
    entries = [
        _build_entry(row, compute_committed_units(row, market, state.inventory, now), now) for row in rows[:limit]
    ]
    return InventoryPage(inventory=entries, next=rows[limit - 1].item_id if len(rows) > limit else None)


def read_inventory_history(store: Store, market_id: int, item_id: str | None) -> InventoryHistory:
    """Return the units of one entry over time; no points if `item_id` has no entry."""
    with store.begin_read() as connection:
        now, entries = store.get_time(connection), inventory.read_entries(connection, market_id, [item_id or ""])
        checkpoints = inventory.read_checkpoints(connection, market_id, [item_id or ""])
    if not entries:
        return InventoryHistory(item_id=item_id, history=[])
    points = [(checkpoint.recorded_at, checkpoint.units) for checkpoint in checkpoints]
    points.append((max(min(now, entries[0].expires_at), points[-1][0]), entries[0].units))
    return InventoryHistory(
        item_id=item_id,
        history=[
            InventoryPoint(at=_to_datetime(at), units=max(units, 0.0))
            for index, (at, units) in enumerate(points)
            if index == 0 or points[index - 1] != (at, units)
        ],
    )


def _build_entry(row: InventoryRow, committed_units: float, now: float) -> InventoryEntry:
    is_active, units = now < row.expires_at and row.units > 0, max(row.units, 0.0)
    units_left = None if row.expected_units_left is None else min(row.expected_units_left, units)
    return InventoryEntry(
        item_id=row.item_id or None,
        state="active" if is_active else "sold_out" if now < row.expires_at else "expired",
        units=units,
        oversold_units=max(0.0, -row.units),
        committed_units=min(committed_units, units),
        expires_at=_to_datetime(row.expires_at),
        counted_at=_to_datetime(row.counted_at),
        expected_quote_count=(
            None if row.expected_quote_count is None else max(row.expected_quote_count - row.quotes_since_count, 0.0)
        ),
        bid_price=row.bid_price if is_active else None,
        expected_units_left=units_left if is_active else units,
        expected_sell_out_at=_to_datetime(row.expected_sell_out_at) if is_active and row.expected_sell_out_at else None,
    )


def _to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
