"""The start and the end of a feedback outage, during which the market quotes its safeguard price."""

import logging
from statistics import median_low

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.feedback_outage import MAX_UNCONNECTED_QUOTES, compute_outage_threshold
from tldp_pricing.monitoring.sales_drop import restart_monitors
from tldp_pricing.quotes.excluded_ranges import close_range, open_range, readmit_range
from tldp_pricing.quotes.guardrails.local_calendar import list_calendar_factors
from tldp_pricing.store import quotes
from tldp_pricing.store.quotes import QuoteRow

_MARGIN_SAMPLE_SIZE = 200
"""The safeguard margin is the median over at most this many of the latest sales."""
_MARGIN_SCAN_QUOTES = 20_000
"""The number of quotes before an outage that are searched for those sales."""

logger = logging.getLogger(__name__)


def detect_outage(market: LockedMarket, closed_rows: list[QuoteRow]) -> None:
    """Count the unanswered quotes in `closed_rows`, which just closed, and start an outage at the threshold."""
    state, monitor = market.state, market.state.feedback_monitor
    if monitor.is_in_outage:
        return
    previous_ends = (each.end_ordinal or 0 for each in monitor.list_outage_ranges())
    start_ordinal = max(monitor.feedback_end_ordinal, *previous_ends, 0)
    # A price list is quoted at once, so feedback on its first items shows that its last ones were merely unsold.
    item_start_ordinal = max(start_ordinal, monitor.feedback_quote_count)
    unanswered_rows = [
        row
        for row in closed_rows
        if row.ordinal >= (item_start_ordinal if row.item_id else start_ordinal)
        and row.is_unanswered
        and row.run_length is None
    ]
    if not unanswered_rows:
        return
    if not monitor.expired_since_feedback:
        monitor.calendar_discount = 0.0
    monitor.expired_since_feedback += len(unanswered_rows)
    monitor.calendar_discount += sum(max(1 - each, 0.0) for each in list_calendar_factors(market, unanswered_rows))
    totals, definition = state.training_totals, market.definition
    # Where no feedback voids a quote, the training totals omit the quotes that the sale rate must count.
    quote_count = totals.quote_count + (state.void_count if definition.silence == "void" else 0)
    sale_rate = monitor.estimate_sale_rate(totals.sale_count, quote_count)
    threshold = compute_outage_threshold(sale_rate)
    if not monitor.feedback_end_ordinal and not definition.sources:
        threshold = min(threshold, MAX_UNCONNECTED_QUOTES)
    if monitor.expired_since_feedback - monitor.calendar_discount < threshold:
        return
    logger.error(
        "no feedback on the last %d quotes; excluding them from training",
        monitor.expired_since_feedback,
        extra={"market": market.name},
    )
    monitor.safeguard_margin = _estimate_safeguard_margin(market, start_ordinal)
    open_range(market, start_ordinal, "silence", sale_rate=sale_rate)
    restart_monitors(state.detectors.segments.values())


def update_feedback_monitor(market: LockedMarket, ordinal: int, *, is_late: bool) -> None:
    """Record the first feedback on the quote with `ordinal`, and end the current outage if there is one."""
    monitor, quote_count = market.state.feedback_monitor, market.state.quote_count
    was_mostly_late = monitor.is_mostly_late
    monitor.record_feedback(ordinal, quote_count, is_late=is_late)
    if monitor.is_mostly_late and not was_mostly_late:
        monitor.mostly_late_since = market.now
    if not (outage_range := monitor.find_open_range("silence")):
        return
    logger.info("feedback has resumed", extra={"market": market.name})
    if not is_late and monitor.is_false_alarm(ordinal):
        readmit_range(market, outage_range)
    else:
        # Late feedback gives no upper bound on the ordinals with lost feedback, so all open quotes are excluded too.
        close_range(market, outage_range, quote_count if is_late else ordinal)


def _estimate_safeguard_margin(market: LockedMarket, stop: int) -> float | None:
    """Return the median margin over gross cost of the latest sales below ordinal `stop`, or else `source_margin`."""
    settled_rows = quotes.read_latest_quotes(
        market.connection, market.id, stop - _MARGIN_SCAN_QUOTES, stop, _MARGIN_SCAN_QUOTES, state="settled"
    )
    margins = [row.price - row.gross_cost for row in settled_rows if row.is_sale][:_MARGIN_SAMPLE_SIZE]
    return median_low(margins) if margins else market.state.feedback_monitor.source_margin
