"""The comparison of prices between groups of customers."""

from tldp_pricing.dashboard import price_charts
from tldp_pricing.dashboard.formatting import is_visible_amount
from tldp_pricing.dashboard.market_view import Context, MarketView
from tldp_pricing.dashboard.partition_chart import plot_partition
from tldp_pricing.reporting.audit import MIN_READER_GROUP_SIZE, compute_audit

MAX_CHARTED_QUOTES = 1000


def build_context(view: MarketView) -> Context:
    """Return the variables of audit.html. The query parameter `by` selects the label or covariate."""
    store, market_id, market = view.service.store, view.runtime.id, view.model.market
    names = [*market.labels, *market.covariates]
    name = view.query["by"] if view.query.get("by") in names else next(iter(names), None)
    sample = price_charts.select_quote_sample(view.list_latest_quotes(MAX_CHARTED_QUOTES, since=view.start_time))
    covariate_name = name if name in market.covariates and sample.quotes else None
    min_size = 1 if view.is_admin else MIN_READER_GROUP_SIZE
    audit = compute_audit(store, market_id, name, since=view.start_time, min_group_size=min_size) if name else None
    price_scale = max((group.mean_price for group in audit.groups), default=0) if audit else 0
    return {
        "group_names": names,
        "audit": audit,
        "contributions": [
            each
            for each in (audit.contributions if audit else ())
            if is_visible_amount(each.value, price_scale, market.currency)
        ],
        "price_histogram": sample.quotes and price_charts.plot_price_histogram(market, sample),
        "covariate_chart": covariate_name
        and price_charts.plot_price_by_covariate(market, view.model.encoder, covariate_name, sample.quotes),
        "partition_chart": covariate_name and plot_partition(view.model, covariate_name),
    }
