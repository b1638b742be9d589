"""Later events on a quote, such as renewals, refunds and defaults.

An event adds revenue and profit. It changes neither the quote's state nor its first outcome, so demand, inventory
and the revenue detectors are unaffected, and the model needs no rebuild.
"""

import hashlib
import math
from dataclasses import replace
from typing import NamedTuple

from tldp_pricing.amounts import remove_tax
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.quotes.alias_split import is_owned_by_other_id
from tldp_pricing.schemas import Feedback, FeedbackStatus
from tldp_pricing.store.events import EventRow
from tldp_pricing.store.quotes import QuoteRow

MAX_EVENTS_PER_QUOTE = 1000


class EventResult(NamedTuple):
    """The status of an event. For a conflict, the only item of `warnings` is its cause."""

    status: FeedbackStatus
    warnings: tuple[str, ...] = ()


def prefetch_events(
    locked_markets: dict[int, LockedMarket], rows: dict[str, QuoteRow], calls: list[list[Feedback]]
) -> None:
    """Load the stored events of every quote in `rows` for which `calls` contain an event."""
    ordinals_by_market: dict[int, set[int]] = {}
    for call in calls:
        for feedback in call:
            if feedback.event_id is not None and (row := rows.get(feedback.quote_id)):
                ordinals_by_market.setdefault(row.market_id, set()).add(row.ordinal)
    for market_id, ordinals in ordinals_by_market.items():
        locked_markets[market_id].events.load_events(ordinals)


def record_event(market: LockedMarket, row: QuoteRow, feedback: Feedback, event_id: str) -> EventResult:
    """Add `feedback` to `row` as the event `event_id`, unless it is a duplicate or a conflict."""
    quote_id, revenue, profit = feedback.quote_id, feedback.revenue, feedback.profit
    if profit is None:
        profit = remove_tax(revenue, row.tax_rate) - row.cost * (feedback.units or 0.0)
    if is_owned_by_other_id(row, quote_id):
        return _build_conflict(
            f"quote_id: quote {quote_id!r} has no sale; send the quote_id under which the sale was reported"
        )
    if row.voided_at is not None:
        return _build_conflict(f"quote_id: quote {quote_id!r} was voided and accepts no events")
    event_key, quote_events = _compute_event_key(event_id), market.events.get_events(row.ordinal)
    status: FeedbackStatus
    if event := quote_events.get(event_key):
        if (event.revenue, event.profit) == (revenue, profit):
            return EventResult("duplicate")
        if not feedback.amend:
            return _build_conflict(
                f"event_id: event {event_id!r} of quote {quote_id!r} already has revenue {event.revenue:.15g} and "
                f"profit {event.profit:.15g}; use a new event_id or, to replace the amounts, set amend = true"
            )
        status, event = "amended", replace(event, revenue=revenue, profit=profit)
    elif len(quote_events) >= MAX_EVENTS_PER_QUOTE:
        return _build_conflict(
            f"event_id: quote {quote_id!r} already has the maximum of {MAX_EVENTS_PER_QUOTE:,} events; "
            "add the amounts to an earlier event, with amend = true"
        )
    else:
        is_within_horizon = market.trusted_now - row.created_at <= (market.definition.outcome_horizon or math.inf)
        stored_id = None if row.covariates is None else event_id
        status = "recorded"
        event = EventRow(market.id, row.ordinal, event_key, stored_id, revenue, profit, market.now, is_within_horizon)
    market.events.save_event(event)
    market.update_quote(
        row,
        event_revenue=math.fsum(entry.revenue for entry in quote_events.values()),
        event_profit=math.fsum(entry.profit for entry in quote_events.values()),
        horizon_event_profit=math.fsum(entry.profit for entry in quote_events.values() if entry.is_within_horizon),
    )
    market.state.ledger.latest_event_at = market.now
    if event.is_within_horizon:
        market.state.ledger.event_count += 1
        market.state.ledger.record_reported_profit(row.ordinal)
    if row.is_sale:
        return EventResult(status)
    warning = (
        f"event_id: quote {quote_id!r} has no sale, so the model ignores its events; report the sale without an "
        "event_id, with units = 1 if its revenue is 0"
    )
    return EventResult(status, (warning,))


def _build_conflict(message: str) -> EventResult:
    return EventResult("conflict", (message,))


def _compute_event_key(event_id: str) -> int:
    # Stored events depend on this hash: after a change, a retried event would be added again.
    digest = hashlib.blake2b(event_id.encode(), digest_size=8, person=b"tldp event").digest()
    return int.from_bytes(digest, signed=True)
