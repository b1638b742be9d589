"""The effect of a quote's outcome on its inventory entry.

The change is the difference between the units of the new and of the stored outcome, and both are written in one
transaction. A repeated request therefore changes nothing, on any replica and after any crash.
"""

from collections.abc import Iterable
from typing import Any

from tldp_pricing.markets.inventory_buffer import compute_open_fraction
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.markets.money import infer_units_sold
from tldp_pricing.store.inventory import InventoryRow
from tldp_pricing.store.quotes import QuoteRow

_UNIT_DIGITS = 9
"""Units are rounded to this many decimals, so that fractional sales reach exactly 0."""
_WHOLE_UNIT_TOLERANCE = 0.01
"""Units inferred from a rounded revenue are whole if they are this close to an integer."""


def prefetch_entries(locked_markets: dict[int, LockedMarket], rows: Iterable[QuoteRow]) -> None:
    """Read the entries of `rows` with one query per market that has inventory."""
    for market in locked_markets.values():
        if market.state.inventory:
            market.inventory.prefetch_entries(row.item_id for row in rows if row.market_id == market.id)


def update_outcome(market: LockedMarket, row: QuoteRow, **field_values: Any) -> None:
    """Set the feedback or void in `field_values` on `row`, and apply the change in units sold to its entry."""
    if (state := market.state.inventory) is None or (entry := _find_entry(market, row)) is None:
        market.update_quote(row, **field_values)
        return
    old_units, is_first_outcome = _count_units_sold(market, row), row.revenue is None
    _release_commitment(market, entry, row)
    market.update_quote(row, **field_values)
    units = _count_units_sold(market, row)
    if is_first_outcome and row.expires_at <= entry.counted_at:
        return  # The sale took place within the quote's window, so the count already reflects it.
    if units != old_units:
        was_available = entry.units > 0
        entry.units = round(entry.units + old_units - units, _UNIT_DIGITS)
        market.inventory.mark_updated(entry)
        if was_available != (entry.units > 0):
            market.inventory.add_checkpoint(entry)
    if is_first_outcome and units:
        state.add_sale(min(max(market.now - row.created_at, 0.0), market.definition.window), units)
    if is_first_outcome or units != old_units:
        # In a `units` market, a report of 0 units while none was available is no evidence of low demand either.
        is_limited = row.state == "settled" and entry.units <= 0 and (units or market.definition.outcome == "units")
        if bool(is_limited) != bool(row.is_censored):
            market.update_quote(row, is_censored=bool(is_limited) or None)


def release_unanswered_quotes(market: LockedMarket, closed_rows: list[QuoteRow]) -> None:
    """Release the units committed to those `closed_rows` that had no feedback, unless commitments decay with age."""
    if market.definition.silence != "void":
        return
    rows = [row for row in closed_rows if row.committed_units]
    market.inventory.prefetch_entries(row.item_id for row in rows)
    for row in rows:
        if entry := _find_entry(market, row):
            _release_commitment(market, entry, row)


def _find_entry(market: LockedMarket, row: QuoteRow) -> InventoryRow | None:
    entry = market.inventory.find_entry(row.item_id)
    return entry if entry and row.created_at >= entry.min_created_at else None


def _release_commitment(market: LockedMarket, entry: InventoryRow, row: QuoteRow) -> None:
    if row.committed_units and (state := market.state.inventory):
        fraction = compute_open_fraction(market.definition, state, (entry.last_quote_at or 0.0) - row.created_at)
        entry.committed_units = max(round(entry.committed_units - fraction * row.committed_units, _UNIT_DIGITS), 0.0)
        market.inventory.mark_updated(entry)
        market.update_quote(row, committed_units=None)


def _count_units_sold(market: LockedMarket, row: QuoteRow) -> float:
    if row.state != "settled":
        return 0.0
    units = infer_units_sold(row.charged_price, row.revenue or 0.0, row.units, market.definition.outcome)
    is_rounded = row.units is None and abs(units - round(units)) < _WHOLE_UNIT_TOLERANCE
    return float(round(units)) if is_rounded else units
