"""The `feedback_loss` alarm of a market in which a quote without feedback is void."""

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.feedback_loss import FeedbackLossMonitor
from tldp_pricing.quotes.excluded_ranges import close_range, open_range, readmit_open_range
from tldp_pricing.quotes.guardrails.alarm_log import clear_alarm, raise_alarm
from tldp_pricing.store.quotes import QuoteRow


def detect_feedback_loss(market: LockedMarket, closed_rows: list[QuoteRow]) -> None:
    """Update the detector with `closed_rows`, which the watermark just passed."""
    detectors, feedback_monitor = market.state.detectors, market.state.feedback_monitor
    if market.definition.silence != "void":
        if detectors.feedback_loss.quote_count:
            detectors.feedback_loss = FeedbackLossMonitor()
            _end_alarm(market, market.state.quote_count)
        return
    monitor, outage_ranges = detectors.feedback_loss, feedback_monitor.list_outage_ranges()
    is_purchase_market = market.definition.outcome == "purchase"
    for row in closed_rows:
        has_feedback, was_active = row.state == "settled", monitor.is_active
        if row.run_length is not None or row.is_set_duplicate or not (has_feedback or row.is_unanswered):
            continue
        if any(each.contains_ordinal(row.ordinal) for each in outage_ranges):
            continue
        monitor.add_quote(row.ordinal, has_feedback=has_feedback, is_purchase=is_purchase_market and row.is_sale)
        if monitor.is_active and not was_active:
            open_range(market, monitor.onset_ordinal, "feedback_loss")
            finding = "Feedback became much less frequent" if monitor.has_no_sale else "Only sales are reported"
            detail = (
                f"{finding}, and a quote without feedback is void. The reported outcomes may be unrepresentative, "
                "so the quotes are excluded from training and from the lift."
            )
            raise_alarm(market, "feedback_loss", detail, {"expected_feedback_fraction": monitor.fraction})
        elif was_active and not monitor.is_active:
            _end_alarm(market, row.ordinal + 1)


def accept_feedback_loss(market: LockedMarket) -> None:
    """Readmit the excluded quotes, and take the current fraction of feedback as normal."""
    readmit_open_range(market, "feedback_loss")
    market.state.detectors.feedback_loss = FeedbackLossMonitor(has_no_sale=True)
    clear_alarm(market, "feedback_loss")


def _end_alarm(market: LockedMarket, end_ordinal: int) -> None:
    if excluded_range := market.state.feedback_monitor.find_open_range("feedback_loss"):
        close_range(market, excluded_range, end_ordinal)
    clear_alarm(market, "feedback_loss")
