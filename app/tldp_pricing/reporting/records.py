"""Stored quotes as API records: lookup by id, and filtered pagination."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import sqlalchemy as sa
from pydantic_core import from_json

from tldp_pricing.markets.state import MarketState, read_market_state
from tldp_pricing.markets.timestamp_runs import MAX_INVERSION_SECONDS
from tldp_pricing.schemas import Page, QuoteEvent, QuoteState, Reason, Record
from tldp_pricing.store import events, quotes
from tldp_pricing.store.database import Store
from tldp_pricing.store.events import EventRow
from tldp_pricing.store.quote_search import QuoteFilter, bisect_ordinals, read_matching_quotes
from tldp_pricing.store.quotes import QuoteRow

MAX_SCANNED_QUOTES = 100_000
"""The number of quotes scanned for one page. This bounds latency: a selective filter returns a short page instead."""
_TIMESTAMP_ROUNDING_SECONDS = 5e-7
"""The maximum error from rounding a stored timestamp to the microsecond resolution of a record."""


def build_record(row: QuoteRow, market_name: str, event_rows: Sequence[EventRow] = ()) -> Record:
    """Convert `row` to its API representation. An expired quote has a revenue and profit of 0."""
    return Record(
        quote_id=row.id,
        market=market_name,
        ordinal=row.ordinal,
        state=row.state,
        reason=row.reason,
        price=row.price,
        currency=row.currency,
        covariates=from_json(row.covariates or "{}"),
        labels=from_json(row.labels or "{}"),
        customer_id=row.customer_id,
        item_id=row.item_id,
        list_price=row.list_price,
        effective_at=None if row.effective_at is None else datetime.fromtimestamp(row.effective_at, UTC),
        previous_price=row.previous_price,
        set_id=row.set_id,
        cost=row.cost,
        tax_rate=row.tax_rate or 0.0,
        discount=row.discount or 0.0,
        policy_price=row.policy_price,
        bid_price=row.bid_price,
        is_censored=bool(row.is_censored),
        is_sale_reversed=row.state == "settled" and row.owner_id is not None and not row.is_sale,
        lowest_allowed=row.min_allowed_price,
        highest_allowed=row.max_allowed_price,
        shown=row.shown,
        warnings=from_json(row.warnings or "[]"),
        revenue=_add_event_amount(0.0 if row.state == "expired" else row.revenue, row.event_revenue),
        units=row.units,
        profit=_add_event_amount(0.0 if row.state == "expired" else row.profit, row.event_profit),
        events=list(map(build_event, event_rows)),
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=datetime.fromtimestamp(row.expires_at, UTC),
        feedback_at=None if row.feedback_at is None else datetime.fromtimestamp(row.feedback_at, UTC),
        policy=row.model_version.partition("-")[0],
        model_version=row.model_version,
    )


def build_event(event: EventRow) -> QuoteEvent:
    """Convert `event` to its API representation."""
    reported_at = datetime.fromtimestamp(event.reported_at, UTC)
    return QuoteEvent(event_id=event.event_id, revenue=event.revenue, profit=event.profit, reported_at=reported_at)


def read_quote_events(connection: sa.Connection, market_id: int, rows: Sequence[QuoteRow]) -> dict[int, list[EventRow]]:
    """Return the events of `rows` by ordinal, omitting the quotes that have none."""
    return events.read_events(connection, market_id, [row.ordinal for row in rows if row.event_revenue is not None])


def _add_event_amount(amount: float | None, event_amount: float | None) -> float | None:
    return amount if event_amount is None else (amount or 0.0) + event_amount


def find_record(store: Store, quote_id: str) -> Record | None:
    """Return the record whose id or alias is `quote_id`, or None."""
    with store.begin_read() as connection:
        quotes_by_id = quotes.find_quotes(connection, [quote_id])
        if quote_id not in quotes_by_id:
            return None
        row, _ = quotes_by_id[quote_id]
        market_name, _ = read_market_state(connection, row.market_id)
        events_by_ordinal = read_quote_events(connection, row.market_id, [row])
    return build_record(row, market_name, events_by_ordinal.get(row.ordinal, ()))


def list_records(
    store: Store,
    market_id: int,
    limit: int,
    *,
    before: int | None = None,
    state: QuoteState | None = None,
    reason: Reason | None = None,
    customer_id: str | None = None,
    item_id: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> Page:
    """Return at most `limit` records of `market_id` with an ordinal below `before`, newest first.

    `state`, `reason`, `customer_id` and `item_id` are equality filters. `since` (inclusive) and `until` (exclusive)
    bound the creation time; a naive datetime is UTC. `next` is the following page's `before`, or None at the end.
    """
    quote_filter = QuoteFilter(
        to_min_timestamp(since) if since else None,
        to_min_timestamp(until) if until else None,
        {"state": state, "reason": reason, "customer_id": customer_id, "item_id": item_id},
    )
    rows: list[QuoteRow] = []
    next_cursor, scan_budget = None, MAX_SCANNED_QUOTES
    with store.begin_read() as connection:
        market_name, market_state = read_market_state(connection, market_id)
        start = market_state.watermark if state == "open" else 0
        stop = market_state.quote_count if before is None else min(before, market_state.quote_count)
        for candidates in find_candidate_ranges(connection, market_id, market_state, range(start, stop), quote_filter):
            # customer_id and item_id are indexed, so those filters need no scan limit.
            ordinals = candidates if customer_id or item_id else candidates[max(0, len(candidates) - scan_budget) :]
            scan_budget -= len(ordinals)
            rows += read_matching_quotes(connection, market_id, ordinals, quote_filter, limit + 1 - len(rows))
            if len(rows) > limit or len(ordinals) < len(candidates):
                next_cursor = rows[limit - 1].ordinal if len(rows) > limit else ordinals.start
                break
        events_by_ordinal = read_quote_events(connection, market_id, rows[:limit])
    records = [build_record(row, market_name, events_by_ordinal.get(row.ordinal, ())) for row in rows[:limit]]
    return Page(quotes=records, next=next_cursor)


def find_candidate_ranges(
    connection: sa.Connection, market_id: int, state: MarketState, ordinals: range, quote_filter: QuoteFilter
) -> Iterator[range]:
    """Yield the subranges of `ordinals` that may satisfy the time bounds of `quote_filter`, highest first."""
    ordinals = range(max(ordinals.start, state.ledger.first_retained_ordinal), ordinals.stop)
    since, until, stop = quote_filter.since, quote_filter.until, ordinals.stop
    for run_start in reversed(state.timestamp_runs.start_ordinals):
        run = range(max(run_start, ordinals.start), stop)
        stop = min(stop, run_start)
        if since is not None:
            run = run[bisect_ordinals(connection, market_id, run, since - MAX_INVERSION_SECONDS) :]
        if until is not None:
            run = run[: bisect_ordinals(connection, market_id, run, until + MAX_INVERSION_SECONDS)]
        if run:
            yield run
    if unsorted_ordinals := range(ordinals.start, stop):
        yield unsorted_ordinals


def to_min_timestamp(record_time: datetime) -> float:
    """Return the lowest Unix time that rounds to `record_time`."""
    aware_time = record_time if record_time.tzinfo else record_time.replace(tzinfo=UTC)
    return aware_time.timestamp() - _TIMESTAMP_ROUNDING_SECONDS
