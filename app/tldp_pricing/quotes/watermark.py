"""Advancing a market's watermark to its oldest open quote.

Sales are reported immediately, but most no-sale outcomes are known only at expiry. Training on outcomes in order of
arrival would overestimate demand, so quotes become training data in ordinal order.
"""

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.quotes.checkpoints import save_checkpoint_if_due
from tldp_pricing.quotes.excluded_ranges import continue_readmission, readmit_backfilled_ranges
from tldp_pricing.quotes.guardrails.customer_runs import record_run_lengths
from tldp_pricing.quotes.guardrails.experiment import review_experiment
from tldp_pricing.quotes.guardrails.feedback_loss import detect_feedback_loss
from tldp_pricing.quotes.guardrails.feedback_outage import detect_outage
from tldp_pricing.quotes.guardrails.sales import detect_sales_drop
from tldp_pricing.quotes.inventory.sales import release_unanswered_quotes
from tldp_pricing.schemas import MAX_BATCH_SIZE
from tldp_pricing.store import quotes

MAX_QUOTES_PER_STEP = MAX_BATCH_SIZE
"""The limit, per market and transaction, on expired quotes and on the watermark's advance. It bounds the lock time."""


def advance_watermark(market: LockedMarket) -> None:
    """Advance the watermark over at most `MAX_QUOTES_PER_STEP` closed quotes; set `has_backlog` if more may follow.

    During a readmission, run its next step instead, so that the detectors never see partly recounted totals.
    """
    state = market.state
    if state.feedback_monitor.is_readmitting:
        continue_readmission(market)
        state.has_backlog = True
        return
    market.flush_quotes()
    stop = min(state.watermark + MAX_QUOTES_PER_STEP, state.quote_count)
    closed_rows = quotes.read_through_first_open(market.connection, market.id, state.watermark, stop)
    first_open_ordinal = closed_rows.pop().ordinal if closed_rows and closed_rows[-1].state == "open" else None
    state.has_backlog = first_open_ordinal is None and stop < state.quote_count
    new_watermark = stop if first_open_ordinal is None else first_open_ordinal
    if new_watermark > state.watermark:
        if state.ledger.maturity_ordinal is None and market.definition.outcome_horizon:
            state.ledger.maturity_ordinal = state.watermark
        last_created_at = closed_rows[-1].created_at
        if state.inventory:
            release_unanswered_quotes(market, closed_rows)
            closed_rows = [row for row in closed_rows if row.reason != "sold_out"]
        record_run_lengths(market, closed_rows)
        state.watermark = new_watermark
        market.count_observations(closed_rows, +1)
        detect_outage(market, closed_rows)
        detect_feedback_loss(market, closed_rows)
        detect_sales_drop(market, closed_rows)
        save_checkpoint_if_due(market, last_created_at)
    review_closed_quotes(market)


def review_closed_quotes(market: LockedMarket) -> None:
    """Update what depends on the quotes below the watermark, after any of them may have changed."""
    readmit_backfilled_ranges(market)
    if not market.state.feedback_monitor.is_readmitting:
        review_experiment(market)
