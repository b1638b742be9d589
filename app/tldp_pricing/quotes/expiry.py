"""The transaction that closes quotes whose feedback window has ended."""

from collections.abc import Callable, Collection

from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.quotes.watermark import MAX_QUOTES_PER_STEP, advance_watermark
from tldp_pricing.store import quotes
from tldp_pricing.store.database import Transaction


def expire_overdue_quotes(
    transaction: Transaction, market_ids: Collection[int], can_expire: Callable[[int], bool]
) -> set[int]:
    """Close up to `MAX_QUOTES_PER_STEP` overdue quotes in each of `market_ids`, and advance the watermarks.

    A market for which `can_expire` returns False only advances its watermark. Returns the ids of the markets that
    need another call.
    """
    unfinished_ids = set()
    with lock_markets(transaction, market_ids) as locked_markets:
        for market in locked_markets.values():
            if can_expire(market.id):
                state_counts = quotes.expire_overdue_quotes(
                    market.connection, market.id, market.now, MAX_QUOTES_PER_STEP
                )
                market.state.expired_count += state_counts["expired"]
                market.state.void_count += state_counts["void"]
                if state_counts.total() == MAX_QUOTES_PER_STEP:
                    unfinished_ids.add(market.id)
            advance_watermark(market)
            if market.state.has_backlog:
                unfinished_ids.add(market.id)
    return unfinished_ids
