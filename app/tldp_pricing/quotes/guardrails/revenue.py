"""The alarms about reported revenue: `input_drift` for a new unit, and `revenue_mismatch`."""

import math

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.markets.money import has_revenue_mismatch
from tldp_pricing.monitoring.revenue_drift import RevenueScale
from tldp_pricing.quotes.excluded_ranges import close_range, extend_range, open_range
from tldp_pricing.quotes.guardrails.alarm_log import clear_alarm, raise_alarm
from tldp_pricing.quotes.guardrails.item_references import ItemReferences
from tldp_pricing.schemas import MAX_AMOUNT
from tldp_pricing.store.quotes import QuoteRow

REVENUE_SUBJECT = "revenue"
"""The subject of the `input_drift` alarm about revenue. A covariate's subject has the prefix `covariates.`."""


def review_revenue(market: LockedMarket, row: QuoteRow, references: ItemReferences) -> tuple[str, ...]:
    """Update the revenue detectors with the first feedback on `row`, and return the warnings for its receipt."""
    if not row.revenue:
        return ()
    warnings = _detect_drift(market, row, abs(row.revenue), references)
    if market.definition.outcome == "purchase":
        _detect_mismatch(market, row, row.revenue)
    return warnings


def accept_revenue_scale(market: LockedMarket) -> None:
    """Estimate the scale of revenue again from the next sales."""
    market.state.detectors.revenue_scale = RevenueScale()


def _compute_revenue_per_price(row: QuoteRow, revenue: float) -> float:
    """Return `revenue` divided by the charged price of the units of `row`, which default to 1."""
    return revenue / (row.charged_price * (row.units or 1))


def _detect_drift(market: LockedMarket, row: QuoteRow, revenue: float, references: ItemReferences) -> tuple[str, ...]:
    outcome, scale = market.definition.outcome, market.state.detectors.revenue_scale
    amount = revenue if outcome == "revenue" else _compute_revenue_per_price(row, revenue)
    is_unit_price = outcome == "purchase" or (outcome == "units" and row.units is not None)
    if market.state.item_count and not is_unit_price:
        amount = references.compute_relative_amount(row) or 0.0
    if not 0 < amount < math.inf:
        return ()
    is_outlier = scale.add_sale(row.ordinal, amount, is_unit_price=is_unit_price)
    excluded_range = market.state.feedback_monitor.find_open_range("input_drift", REVENUE_SUBJECT)
    if not scale.is_drifting:
        if excluded_range:
            close_range(market, excluded_range, scale.max_ordinal + 1)
            clear_alarm(market, "input_drift", REVENUE_SUBJECT)
        return ()
    if not is_outlier:
        return ()
    factor = math.exp(min(scale.deviation, math.log(1e300)))
    if excluded_range:
        extend_range(market, excluded_range, scale.min_ordinal)
    else:
        open_range(market, scale.min_ordinal, "input_drift", subject=REVENUE_SUBJECT)
        detail = (
            f"Reported revenue is about {factor:.3g} times its earlier scale. "
            "The affected quotes are excluded from training and from the lift."
        )
        raise_alarm(market, "input_drift", detail, {"field": REVENUE_SUBJECT, "factor": factor}, REVENUE_SUBJECT)
    return (f"revenue: {row.revenue:g} is about {factor:.3g} times this market's earlier scale; check its unit",)


def _detect_mismatch(market: LockedMarket, row: QuoteRow, revenue: float) -> None:
    state, is_mismatch = market.state, has_revenue_mismatch(row)
    if not is_mismatch and row.reason in ("holdout", "excluded"):
        return  # A checkout that ignores the quoted price also charges the baseline price.
    monitor, scale = state.detectors.revenue_mismatch, row.list_price or 1.0
    # Relative to the list price, the amounts of different items are comparable.
    price, amount = (min(each / scale, MAX_AMOUNT) for each in (row.charged_price, revenue / (row.units or 1)))
    monitor.add_sale(row.ordinal, price, amount, is_mismatch=is_mismatch)
    run, excluded_range = monitor.run, state.feedback_monitor.find_open_range("revenue_mismatch")
    alarm = state.alarms.find_alarm("revenue_mismatch")
    can_exclude = alarm and not (excluded_range or alarm.is_acknowledged)
    # A caller that has never reported the price may send a constant for every sale, unless a repair shows otherwise.
    if can_exclude and run and run.is_price_ignored and (run.follows_matches or not monitor.is_active):
        open_range(market, run.min_ordinal, "revenue_mismatch")
        excluded_range = state.feedback_monitor.find_open_range("revenue_mismatch")
    if not monitor.is_active:
        if excluded_range and run:
            close_range(market, excluded_range, run.max_ordinal + 1)
            monitor.run = None
        clear_alarm(market, "revenue_mismatch")
    elif is_mismatch and run:
        ratio = _compute_revenue_per_price(row, revenue)
        detail = (
            f"The revenue of {monitor.fraction:.0%} of recent sales is not the quoted price. "
            f"The latest was {ratio:.3g} times the price."
        )
        if excluded_range:
            detail += " It does not vary with the price, so the quotes are excluded from training and from the lift."
            extend_range(market, excluded_range, run.min_ordinal)
        raise_alarm(market, "revenue_mismatch", detail, {"fraction": monitor.fraction, "revenue_per_price": ratio})
