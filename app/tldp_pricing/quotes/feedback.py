"""The writer's handlers for updates to existing quotes: feedback, marking as shown, and voiding."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tldp_core.observations import OutcomeType
from tldp_pricing.errors import (
    ConflictError,
    FeedbackConflictError,
    NotFoundError,
    QuoteNotFoundError,
    QuoteVoidedError,
    TldpError,
)
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.markets.money import compute_realized_profit
from tldp_pricing.quotes.alias_split import claim_quote, is_owned_by_other_id
from tldp_pricing.quotes.events import prefetch_events, record_event
from tldp_pricing.quotes.guardrails.feedback_outage import update_feedback_monitor
from tldp_pricing.quotes.guardrails.item_references import ItemReferences
from tldp_pricing.quotes.guardrails.revenue import review_revenue
from tldp_pricing.quotes.inventory.sales import prefetch_entries, update_outcome
from tldp_pricing.quotes.set_outcomes import add_siblings, settle_siblings, void_siblings
from tldp_pricing.quotes.watermark import advance_watermark, review_closed_quotes
from tldp_pricing.schemas import Feedback, FeedbackStatus, Shown
from tldp_pricing.store import quotes
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.quotes import QuoteRow

_MAX_ECHOED_ID_LENGTH = 200
"""An unknown quote id is truncated to this length in the error message."""


class FeedbackResult(NamedTuple):
    """The status of one feedback item, and its quote. `row` is None if `status` is "unknown"."""

    status: FeedbackStatus
    row: QuoteRow | None
    warnings: tuple[str, ...] = ()


def build_unknown_quote_error(quote_id: str) -> NotFoundError:
    """Return the error for a `quote_id` that matches no quote or alias."""
    return QuoteNotFoundError(
        f"quote_id: there is no quote {quote_id[:_MAX_ECHOED_ID_LENGTH]!r}; use the quote_id returned by POST /quote. "
        "If its market sets retention, an older quote has been deleted and accepts no feedback"
    )


def build_conflict_error(quote_id: str, row: QuoteRow) -> ConflictError:
    """Return the error for feedback under `quote_id` whose status on `row` is "conflict"."""
    if row.voided_at is not None:
        return QuoteVoidedError(f"quote_id: quote {quote_id!r} was voided and accepts no feedback")
    if is_owned_by_other_id(row, quote_id):
        return FeedbackConflictError(
            f"quote_id: quote {quote_id!r} has no sale to amend; send the quote_id under which the sale was reported"
        )
    units_text = f" and units {row.units or 0:g}" if row.revenue == 0 else ""
    return FeedbackConflictError(
        f"revenue: quote {quote_id!r} already has revenue {row.revenue:g}{units_text}; to replace it, set amend = true"
    )


def record_feedback(
    transaction: Transaction,
    calls: list[list[Feedback]],
    get_outcome: Callable[[int], OutcomeType],
    can_expire: Callable[[int], bool],
) -> list[list[FeedbackResult] | TldpError]:
    """Apply the feedback of `calls`, and return for each call one result per item, or one validation error.

    A call with a validation error changes nothing. `get_outcome` returns the outcome type of a market id.
    `can_expire` returns False during a market's grace period, when feedback on an overdue open quote is not late.
    """
    quote_ids = {feedback.quote_id for call in calls for feedback in call}
    with _lock_quotes(transaction, quote_ids) as (rows, locked_markets):
        outcomes = {market_id: get_outcome(market_id) for market_id in locked_markets}
        rows_by_market = defaultdict(list)
        for quote_row in rows.values():
            rows_by_market[quote_row.market_id].append(quote_row)
        references = {
            market.id: ItemReferences(market, rows_by_market[market.id]) for market in locked_markets.values()
        }

        def record_item(feedback: Feedback) -> FeedbackResult:
            if (row := rows.get(feedback.quote_id)) is None:
                return FeedbackResult("unknown", None)
            market = locked_markets[row.market_id]
            if feedback.event_id is not None:
                event_result = record_event(market, row, feedback, feedback.event_id)
                return FeedbackResult(event_result.status, row, event_result.warnings)
            status = _apply_feedback(market, rows, feedback, outcomes[market.id], can_expire=can_expire(market.id))
            row = rows[feedback.quote_id]
            is_reviewed = status in ("recorded", "late") and row.reason != "sold_out"
            warnings = review_revenue(market, row, references[market.id]) if is_reviewed else ()
            if row.set_id and status not in ("duplicate", "conflict"):
                warnings += settle_siblings(market, rows, row, amend=feedback.amend)
            return FeedbackResult(status, row, warnings)

        prefetch_events(locked_markets, rows, calls)
        return [
            _find_validation_error(call, rows, outcomes) or [record_item(feedback) for feedback in call]
            for call in calls
        ]


def mark_quotes_shown(transaction: Transaction, calls: list[list[str]]) -> list[Shown]:
    """Set `shown` on the quote ids of `calls`, and return each call's count of known ids and list of unknown ids."""
    with _lock_quotes(transaction, {quote_id for call in calls for quote_id in call}) as (rows, locked_markets):
        for row in rows.values():
            if not row.shown:
                # A quote that became void only because it expired unshown now takes its default outcome.
                has_expired_unshown = row.state == "void" and row.voided_at is None
                new_state = row.default_outcome if has_expired_unshown else row.state
                locked_markets[row.market_id].update_quote(row, shown=True, state=new_state)
    results = []
    for call in calls:
        unknown_ids = [quote_id for quote_id in call if quote_id not in rows]
        results.append(Shown(shown=len(call) - len(unknown_ids), unknown=unknown_ids))
    return results


def void_quotes(transaction: Transaction, quote_ids: list[str]) -> list[QuoteRow | TldpError]:
    """Void each of `quote_ids` permanently, and return its row, or a `NotFoundError` if the id is unknown."""
    with _lock_quotes(transaction, set(quote_ids)) as (rows, locked_markets):
        for quote_id in filter(rows.__contains__, quote_ids):
            market = locked_markets[rows[quote_id].market_id]
            row = claim_quote(market, rows, quote_id)
            if row.voided_at is None:
                update_outcome(market, row, state="void", voided_at=transaction.now)
                void_siblings(market, rows, row)
    return [rows.get(quote_id) or build_unknown_quote_error(quote_id) for quote_id in quote_ids]


@contextmanager
def _lock_quotes(
    transaction: Transaction, quote_ids: Collection[str]
) -> Iterator[tuple[dict[str, QuoteRow], dict[int, LockedMarket]]]:
    """Yield the existing quotes among `quote_ids` and their locked markets, then advance the affected watermarks."""
    connection = transaction.connection
    quotes_by_id, market_versions = quotes.find_versioned_quotes(connection, quote_ids)
    with lock_markets(transaction, {row.market_id for row, _ in quotes_by_id.values()}) as locked_markets:
        if any(market.version != market_versions.get(market.id) for market in locked_markets.values()):
            # Another replica may have updated the rows before the locks were acquired.
            quotes_by_id = quotes.find_quotes(connection, quotes_by_id.keys())
        rows = {quote_id: row for quote_id, (row, _) in quotes_by_id.items()}
        add_siblings(connection, rows)
        prefetch_entries(locked_markets, rows.values())
        yield rows, locked_markets
        for market in locked_markets.values():
            market.events.flush_events()
        advancing_market_ids = {
            row.market_id for row in rows.values() if row.ordinal == locked_markets[row.market_id].state.watermark
        }
        for market in locked_markets.values():
            if market.id in advancing_market_ids:
                advance_watermark(market)
            else:
                review_closed_quotes(market)


def _find_validation_error(
    call: list[Feedback], rows: dict[str, QuoteRow], outcomes: dict[int, OutcomeType]
) -> TldpError | None:
    for feedback in call:
        if feedback.event_id is not None:
            continue
        if feedback.revenue < 0 and (row := rows.get(feedback.quote_id)) and outcomes[row.market_id] != "revenue":
            return TldpError(
                f"revenue must be at least 0, got {feedback.revenue:g} for quote {feedback.quote_id!r}; "
                "for a refund, send the net revenue with amend = true, or the negative amount with an event_id"
            )
    return None


def _apply_feedback(
    market: LockedMarket, rows: dict[str, QuoteRow], feedback: Feedback, outcome: OutcomeType, *, can_expire: bool
) -> FeedbackStatus:
    """Store `feedback` on its quote in `rows`, unless it is a duplicate or a conflict, and return its status."""
    quote_id, revenue, units, profit = feedback.quote_id, feedback.revenue, feedback.units, feedback.profit
    row, is_sale = rows[quote_id], bool(revenue or units)
    if profit is None:
        profit = compute_realized_profit(
            outcome, price=row.charged_price, cost=row.cost, revenue=revenue, units=units, tax_rate=row.tax_rate
        )
    is_repeated = _has_feedback_under_id(row, quote_id)
    if row.voided_at is not None and not (is_sale and is_owned_by_other_id(row, quote_id)):
        return "conflict"
    if is_repeated:
        if not feedback.amend:
            return "duplicate" if (revenue, is_sale) == (row.revenue, bool(row.revenue or row.units)) else "conflict"
        if (revenue, units, profit) == (row.revenue, row.units, row.profit):
            return "duplicate"
    elif row.revenue is not None and not is_sale:
        # Another id has reported the quote's outcome, and a page reload is no additional observation.
        return "conflict" if feedback.amend and row.is_sale else "duplicate"

    status: FeedbackStatus = "amended"
    if not is_repeated and row.reason == "sold_out":
        status = "recorded"  # The quote was void from the start, so its feedback is not late.
    elif not is_repeated:
        is_late = row.state != "open" and row.revenue is None and row.voided_at is None
        is_late = is_late or (can_expire and market.now > row.expires_at)
        update_feedback_monitor(market, row.ordinal, is_late=is_late)
        status = "late" if is_late else "recorded"
    if is_sale:
        row = claim_quote(market, rows, quote_id)
        if feedback.profit is not None:
            market.state.ledger.record_reported_profit(row.ordinal)
    update_outcome(
        market,
        row,
        state="settled",
        shown=True,
        feedback_at=market.now,
        revenue=revenue,
        units=units,
        profit=profit,
        is_free_sale=is_sale and not revenue,
        no_sale_alias_id=None if is_sale or quote_id == row.id else quote_id,
    )
    return status


def _has_feedback_under_id(row: QuoteRow, quote_id: str) -> bool:
    """Return True if the feedback on `row` was, or may have been, reported under `quote_id`."""
    if row.revenue is None:
        return False
    if row.owner_id is not None:
        return quote_id == row.owner_id
    # Release 0.1.0 did not store the id under which a sale was reported.
    return bool(row.revenue or row.units) or quote_id == (row.no_sale_alias_id or row.id)
