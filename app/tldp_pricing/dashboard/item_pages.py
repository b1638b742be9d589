"""The item list, and the page of one item."""

from typing import get_args

from tldp_pricing.dashboard import trend_charts, what_if
from tldp_pricing.dashboard.market_view import Context, MarketView, get_integer, get_search_text
from tldp_pricing.errors import NotFoundError
from tldp_pricing.reporting import item_performance
from tldp_pricing.reporting.inventory import read_inventory_history
from tldp_pricing.schemas import MAX_ITEMS
from tldp_pricing.store.item_ranking import ItemFilter, SortKey

PAGE_SIZE = 50
MAX_CHARTED_QUOTES = 500
LISTED_QUOTE_COUNT = 10
_DEFAULT_SORT_KEYS: dict[ItemFilter, SortKey] = {
    "all": "profit",
    "moved": "change",
    "sell_out": "profit",
    "left_over": "stock",
}


def build_list_context(view: MarketView) -> Context:
    """Return the variables of items.html, for the query parameters `find`, `show`, `sort`, `order` and `page`."""
    store, market_id, query = view.service.store, view.runtime.id, view.query
    item_filter: ItemFilter = next((name for name in _DEFAULT_SORT_KEYS if name == query.get("show")), "all")
    sort_key = next((key for key in get_args(SortKey) if key == query.get("sort")), _DEFAULT_SORT_KEYS[item_filter])
    item_query = item_performance.ItemQuery(
        view.since, get_search_text(query), item_filter, sort_key, is_descending=query.get("order") != "ascending"
    )
    page_number = min(get_integer(query, "page") or 1, MAX_ITEMS // PAGE_SIZE)
    is_complete = item_performance.aggregate_pending_totals(view.service.ledger_worker.aggregator, market_id)
    item_ids = item_performance.find_item_ids(store, market_id, item_query, page_number * PAGE_SIZE + 1)
    page_ids = item_ids[(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE]
    return {
        "items": item_performance.read_performances(store, market_id, page_ids, view.since),
        "item_query": item_query,
        "is_complete": is_complete,
        "has_inventory": view.state.inventory is not None,
        "page_number": page_number,
        "has_next_page": len(item_ids) > page_number * PAGE_SIZE,
    }


def build_item_context(view: MarketView) -> Context:
    """Return the variables of item.html. Raises `NotFoundError` unless the market has the item `id` of the query."""
    store, market_id, market = view.service.store, view.runtime.id, view.model.market
    item_id = view.query.get("id", "").replace("\0", "")
    item_performance.aggregate_pending_totals(view.service.ledger_worker.aggregator, market_id)
    if not item_id or not (items := item_performance.read_performances(store, market_id, [item_id], view.since)):
        raise NotFoundError("This market has no item with that id.")
    quotes = view.list_latest_quotes(MAX_CHARTED_QUOTES, item_id=item_id)
    days = item_performance.read_item_days(store, market_id, item_id, view.since)
    fields = what_if.build_form_fields(view, {"item_id": item_id}, quotes[0] if quotes else None)
    charted_quotes = [quote for quote in quotes if not view.start_time or quote.created_at >= view.start_time]
    return view.build_totals_context(items[0].totals, item_id) | {
        "item": items[0],
        "quotes": quotes[:LISTED_QUOTE_COUNT],
        "price_chart": trend_charts.plot_quoted_prices(market, charted_quotes)
        if view.is_admin
        else trend_charts.plot_paid_prices(market, days),
        "sales_chart": trend_charts.plot_daily_totals(market, days, view.since, view.now.date()).sales,
        "inventory_chart": trend_charts.plot_inventory(market, read_inventory_history(store, market_id, item_id)),
        "prediction": what_if.predict_price(view, fields),
    }
