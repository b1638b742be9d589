"""The sale rate of a market or an item, without the quotes that an alarm has set aside."""

from typing import NamedTuple

from tldp_pricing.markets.state import read_market_state
from tldp_pricing.store.database import Store
from tldp_pricing.store.sale_counts import count_quotes_and_sales


class SaleCounts(NamedTuple):
    """A number of quotes, and the number of them that sold."""

    quote_count: int = 0
    sale_count: int = 0


def count_excluded_quotes(
    store: Store, market_id: int, latest_quote_count: int | None = None, item_id: str | None = None
) -> SaleCounts:
    """Count the market's quotes in excluded ranges, among its last `latest_quote_count` and of `item_id` if given."""
    quote_count = sale_count = 0
    with store.begin_read() as connection:
        _, state = read_market_state(connection, market_id)
        min_ordinal = 0 if latest_quote_count is None else state.quote_count - latest_quote_count
        for excluded in sorted(state.feedback_monitor.excluded_ranges, key=lambda each: each.start_ordinal):
            stop = state.quote_count if excluded.end_ordinal is None else excluded.end_ordinal
            if not (ordinals := range(max(excluded.start_ordinal, min_ordinal), stop)):
                continue
            min_ordinal = stop  # Ranges can overlap.
            if item_id is None and ordinals.start == excluded.start_ordinal:
                # The range stores its sale count below the watermark, so a long outage needs no scan.
                counted_ordinals = ordinals[: max(state.watermark - ordinals.start, 0)]
                quote_count, sale_count = quote_count + len(counted_ordinals), sale_count + excluded.sale_count
                ordinals = ordinals[len(counted_ordinals) :]
            counts = count_quotes_and_sales(connection, market_id, ordinals, item_id)
            quote_count, sale_count = quote_count + counts[0], sale_count + counts[1]
    return SaleCounts(quote_count, sale_count)


def compute_sale_rate(totals: SaleCounts, excluded: SaleCounts) -> float | None:
    """Return the sales per quote of `totals` without `excluded`, or None if no quote remains.

    A period's sales can belong to earlier quotes, and so can its reversals, so the ratio is clipped to [0, 1].
    """
    quote_count = totals.quote_count - excluded.quote_count
    return min(max((totals.sale_count - excluded.sale_count) / quote_count, 0), 1) if quote_count > 0 else None
