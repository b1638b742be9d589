"""A market's summary: its lift, totals and time series. It reads running totals and the latest quotes."""

from tldp_pricing.dashboard import trend_charts
from tldp_pricing.dashboard.formatting import compute_ratio
from tldp_pricing.dashboard.market_view import Context, MarketView
from tldp_pricing.monitoring.fixed_point import from_fixed_point
from tldp_pricing.reporting.inventory import list_inventory, read_inventory_history
from tldp_pricing.reporting.phases import list_phases
from tldp_pricing.reporting.records import list_records
from tldp_pricing.reporting.status import read_checkpoints

LISTED_QUOTE_COUNT = 5
MIN_DAILY_CHART_AGE_DAYS = 3
"""A younger market is charted from its checkpoints, which have a finer resolution than reports."""


def build_context(view: MarketView) -> Context:
    """Return the variables of market.html."""
    store, market_id, market = view.service.store, view.runtime.id, view.model.market
    phases, checkpoints = list_phases(store, market_id), read_checkpoints(store, view.runtime)
    report = view.build_report("day", view.since)
    is_daily = (view.now - phases[0].started_at).days >= MIN_DAILY_CHART_AGE_DAYS
    entries = list_inventory(store, market_id, 1, item_ids=[""]).inventory
    closed_totals = view.state.training_totals
    quotes = list_records(store, market_id, LISTED_QUOTE_COUNT).quotes
    return view.build_totals_context(report.total) | {
        "phases": phases,
        "lift_phase_number": max((number for number, phase in enumerate(phases, 1) if phase.lift), default=0),
        "lift_chart": trend_charts.plot_lift(market, checkpoints, phases),
        "mean_price": compute_ratio(from_fixed_point(closed_totals.price_sum), closed_totals.quote_count),
        "is_daily": is_daily,
        "trends": (
            trend_charts.plot_daily_totals(market, report.groups, view.since, view.now.date())
            if is_daily
            else trend_charts.plot_checkpoints(market, checkpoints)
        ),
        "inventory": entries[0] if entries else None,
        "inventory_chart": (
            trend_charts.plot_inventory(market, read_inventory_history(store, market_id, None)) if entries else None
        ),
        "quotes": quotes if view.is_admin else [],
        "has_customer_ids": any(quote.customer_id for quote in quotes),
    }
