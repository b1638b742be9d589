"""The transaction that replaces the units on hand."""

from collections.abc import Sequence

from tldp_pricing.config.timezones import to_unix_time
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.inventory_state import InventoryState, supports_bid_prices
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.schemas import MAX_ITEMS, InventoryCount
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.frozen_clock import format_timestamp
from tldp_pricing.store.inventory import InventoryRow

_INITIAL_DELAY_FRACTION = 0.25
"""The mean delay of a sale, as a fraction of the market's `window`, before any sale is reported."""
_MIN_RATE_QUOTES = 3


def save_counts(transaction: Transaction, *, market_id: int, counts: Sequence[InventoryCount]) -> TldpError | None:
    """Create or replace one entry per item of `counts`, or else change nothing and return the first error."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        market = locked_markets[market_id]
        market.inventory.prefetch_entries(count.item_id for count in counts)
        if error := _find_error(market, counts):
            return error
        if counts and market.state.inventory is None:
            market.state.inventory = InventoryState(_INITIAL_DELAY_FRACTION * market.definition.window)
        for count in counts:
            _save_count(market, count)
    return None


def _find_error(market: LockedMarket, counts: Sequence[InventoryCount]) -> TldpError | None:
    definition = market.definition
    if not supports_bid_prices(definition):
        return TldpError(
            'inventory needs policy = "guided" and outcome = "purchase" or "units", but market '
            f"{market.name!r} has policy = {definition.policy!r} and outcome = {definition.outcome!r}"
        )
    first_indices: dict[str | None, int] = {}
    for index, count in enumerate(counts):
        if (first_index := first_indices.setdefault(count.item_id, index)) != index:
            subject = f"item_id {count.item_id!r}" if count.item_id else "the entry without item_id"
            return TldpError(f"inventory[{index}]: {subject} repeats inventory[{first_index}]; send one entry per item")
        if (expires_at := to_unix_time(count.expires_at, definition.timezone)) <= market.now:
            return TldpError(
                f"inventory[{index}].expires_at must be after the current time, {format_timestamp(market.now)}, "
                f"got {format_timestamp(expires_at)}"
            )
    new_count = sum(market.inventory.find_entry(count.item_id) is None for count in counts)
    if market.state.inventory and market.state.inventory.entry_count + new_count > MAX_ITEMS:
        return TldpError(f"inventory: market {market.name!r} would exceed the maximum of {MAX_ITEMS:,} entries")
    return None


def _save_count(market: LockedMarket, count: InventoryCount) -> None:
    expires_at = to_unix_time(count.expires_at, market.definition.timezone)
    if (entry := market.inventory.find_entry(count.item_id)) is None:
        entry, needs_checkpoint = InventoryRow(market.id, count.item_id or "", 0.0, expires_at, market.now), True
        if market.state.inventory:
            market.state.inventory.entry_count += 1
    else:
        has_expired = entry.expires_at <= market.now
        # A count that only follows sales adds no checkpoint, so frequent counts do not displace older checkpoints.
        needs_checkpoint = has_expired or count.units > max(entry.units, 0) or count.units == 0 < entry.units
        if has_expired or entry.units <= 0 < count.units:
            _start_period(entry)
        if has_expired:
            entry.min_created_at = entry.expires_at
    entry.units, entry.expires_at, entry.counted_at = count.units, expires_at, market.now
    entry.expected_quote_count, entry.quotes_since_count = count.expected_quote_count, 0
    entry.bid_price = entry.expected_units_left = entry.expected_sell_out_at = None
    market.inventory.mark_updated(entry)
    if needs_checkpoint:
        market.inventory.add_checkpoint(entry)


def _start_period(entry: InventoryRow) -> None:
    """Restart the traffic count, because a checkout may request no prices while an item is unavailable."""
    duration = (entry.last_quote_at or 0.0) - (entry.first_quote_at or 0.0)
    if entry.quote_count >= _MIN_RATE_QUOTES and duration > 0:
        entry.previous_quote_rate = (entry.quote_count - 1) / duration
    entry.period += 1
    entry.first_quote_at, entry.committed_units = None, 0.0
    entry.quote_count = entry.sampled_quote_count = 0
