"""The `sales_drop` alarm: its start, the exclusion of suspect quotes, price probes, and its resolution."""

import math

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.customer_weight import compute_weight
from tldp_pricing.monitoring.feedback_outage import MIN_BACKFILL_FRACTION
from tldp_pricing.monitoring.sales_drop import (
    HOLDOUT_ARM,
    TREATMENT_ARM,
    ClosedQuote,
    find_dropped_segment,
    restart_monitors,
)
from tldp_pricing.monitoring.suspect_drop import Resolution, SuspectDrop, compute_probe_price
from tldp_pricing.quotes.excluded_ranges import close_range, open_range, readmit_open_range
from tldp_pricing.quotes.guardrails.alarm_log import clear_alarm, raise_alarm
from tldp_pricing.quotes.guardrails.item_references import NEUTRAL_REFERENCE, ItemReferences
from tldp_pricing.quotes.guardrails.local_calendar import list_calendar_factors, list_local_days
from tldp_pricing.quotes.guardrails.segments import Segmenter
from tldp_pricing.schemas import AlarmEvidence
from tldp_pricing.store.quotes import QuoteRow

NOTICE_SECONDS = 86_400
"""A drop that is accepted as real stays listed for this long."""

_EXPLANATIONS = {
    "reported": "The no-sale outcomes were reported, so the drop is real, and the model trains on it.",
    "suspect": "Feedback may be missing, so the quotes since then are excluded from training and from the lift.",
    "lower_valuations": "Lower prices earned more, so the drop is real, and the model trains on it.",
    "lower_volume": "It lasted for a week and lower prices earned no more, so the model trains on it.",
}


def detect_sales_drop(market: LockedMarket, closed_rows: list[QuoteRow]) -> None:
    """Update the sales detector with `closed_rows`, which the watermark just passed."""
    state, detectors = market.state, market.state.detectors
    other_ranges = [each for each in state.feedback_monitor.excluded_ranges if each.cause != "sales_drop"]
    segmenter = Segmenter(market.definition)
    item_references = ItemReferences(market, closed_rows) if state.item_count else None
    days, calendar_factors = list_local_days(market, closed_rows), list_calendar_factors(market, closed_rows)
    for row, day, calendar_factor in zip(closed_rows, days, calendar_factors, strict=True):
        has_outcome = row.state == "settled" or row.is_unanswered
        if (
            not has_outcome
            or row.covariates is None
            or any(each.contains_ordinal(row.ordinal) for each in other_ranges)
        ):
            continue
        reference = item_references.find_reference(row) if item_references else NEUTRAL_REFERENCE
        weight, log_price = compute_weight(row.run_length), _compute_log_price(row)
        if item_references and not detectors.suspect_drop:
            item_references.add_quote(row, weight, log_price)
        if reference is None:
            continue
        quote = ClosedQuote(
            ordinal=_get_probe_ordinal(row),
            created_at=row.created_at,
            segments=segmenter.list_segments(row),
            weight=weight,
            log_price=log_price - reference.log_price,
            is_sale=row.state == "settled" and row.is_sale,
            has_feedback=row.state == "settled",
            is_policy_price=row.reason == "policy",
            exposure=reference.sale_rate,
            day=day,
            calendar_factor=calendar_factor,
            shock_variance=detectors.calendar.get_shock_variance(day),
        )
        if drop := detectors.suspect_drop:
            if resolution := drop.add_quote(quote, detectors.segments, market.now):
                _resolve_drop(market, drop, resolution, row.ordinal)
        elif segment := find_dropped_segment(detectors.segments, detectors.day_totals, quote):
            _start_drop(market, segment)
    if item_references:
        item_references.save_references()
    experiment = state.experiment
    for arm, outcomes in (TREATMENT_ARM, experiment.treatment_outcomes), (HOLDOUT_ARM, experiment.holdout_outcomes):
        outcomes.possibly_lost_sales = detectors.segments[arm].possibly_lost_sales if arm in detectors.segments else 0.0
    alarm = state.alarms.find_alarm("sales_drop")
    if alarm and not detectors.suspect_drop and abs(market.now - alarm.started_at) > NOTICE_SECONDS:
        clear_alarm(market, "sales_drop")


def find_probe_price(market: LockedMarket, row: QuoteRow) -> float | None:
    """Return the unrounded probe price that replaces the policy's `row.price`, or None if `row` is not a probe."""
    drop = market.state.detectors.suspect_drop
    if drop is None or row.reason != "policy" or not drop.is_probe(_get_probe_ordinal(row)):
        return None
    segments = Segmenter(market.definition).list_segments(row)
    return compute_probe_price(row.price, row.gross_cost) if drop.probed_segment in segments else None


def accept_drop(market: LockedMarket) -> None:
    """Treat the current sales as normal: readmit the excluded quotes, and estimate new reference rates."""
    readmit_open_range(market, "sales_drop")
    market.state.detectors.suspect_drop = None
    market.state.detectors.segments.clear()


def _start_drop(market: LockedMarket, segment: str) -> None:
    detectors = market.state.detectors
    monitor = detectors.segments[segment]
    drop = SuspectDrop.from_monitor(segment, monitor, market.now, market.state.quote_count)
    _raise_drop_alarm(market, drop, "suspect" if monitor.is_suspect else "reported")
    if monitor.is_suspect:
        detectors.suspect_drop = drop
        open_range(market, monitor.onset_ordinal, "sales_drop")
        restart_monitors(detectors.segments.values())
    else:
        accept_drop(market)


def _resolve_drop(market: LockedMarket, drop: SuspectDrop, resolution: Resolution, ordinal: int) -> None:
    if resolution != "recovered":
        _raise_drop_alarm(market, drop, resolution)
        accept_drop(market)
        return
    if excluded_range := market.state.feedback_monitor.find_open_range("sales_drop"):
        close_range(market, excluded_range, ordinal + 1)
        backfill_count = MIN_BACKFILL_FRACTION * max(drop.missing_sales, 1.0)
        excluded_range.backfill_sale_count = excluded_range.sale_count + backfill_count
    market.state.detectors.suspect_drop = None
    clear_alarm(market, "sales_drop")


def _raise_drop_alarm(market: LockedMarket, drop: SuspectDrop, explanation: str) -> None:
    observed, expected = round(drop.observed_sales[drop.segment]), round(drop.expected_sales[drop.segment])
    detail = (
        f"Sales fell with no price increase in {drop.segment}: {observed:,} were reported, and {expected:,} expected."
    )
    market.state.alarms.clear_alarm("sales_drop")
    evidence: AlarmEvidence = {
        "segment": drop.segment,
        "sales": observed,
        "expected_sales": expected,
        "explanation": explanation,
    }
    raise_alarm(market, "sales_drop", f"{detail} {_EXPLANATIONS[explanation]}", evidence)


def _get_probe_ordinal(row: QuoteRow) -> int:
    """Return the first ordinal of the choice set of `row`, whose quotes are probes together, or else its own."""
    return row.ordinal - (row.set_index or 0)


def _compute_log_price(row: QuoteRow) -> float:
    return math.log(row.charged_price) if row.charged_price > 0 else 0.0
