"""The quote list, the page of one quote, and the search across markets."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from tldp_pricing.dashboard.formatting import is_visible_amount
from tldp_pricing.dashboard.market_view import Context, MarketView, get_integer, get_search_text
from tldp_pricing.errors import NotFoundError
from tldp_pricing.reporting.explanations import find_explanation
from tldp_pricing.reporting.records import find_record
from tldp_pricing.reporting.search import filter_names, list_customer_ids, search_records
from tldp_pricing.schemas import Contribution, Explanation
from tldp_pricing.service import Service
from tldp_pricing.store import id_search

PAGE_SIZE = 50
MAX_SEARCH_RESULTS = 20
"""The limit on the markets in each section of a search, and on the quotes of each market."""


class WaterfallStep(NamedTuple):
    """A contribution, and the left edge and width of its bar as percentages of the chart's width."""

    contribution: Contribution
    left: float
    width: float


def build_list_context(view: MarketView) -> Context:
    """Return the variables of quotes.html, for the query parameters `find` and `before`."""
    view.check_quote_access()
    text, before = get_search_text(view.query), get_integer(view.query, "before")
    page = search_records(view.service.store, view.runtime.id, view.runtime.name, text, PAGE_SIZE, before)
    return {"quotes": page.quotes, "next_ordinal": page.next, "search_text": text}


def build_quote_context(view: MarketView) -> Context:
    """Return the variables of quote.html. Raises `NotFoundError` unless the market has the quote `id` of the query."""
    view.check_quote_access()
    store, quote_id = view.service.store, view.query.get("id", "").replace("\0", "")
    record = find_record(store, quote_id)
    if record is None or record.market != view.runtime.name:
        raise NotFoundError("This market has no quote with that id. It may be older than the retention period.")
    try:
        explanation = find_explanation(store, record.quote_id)
    except NotFoundError:  # The customer was erased.
        explanation = None
    with store.begin_read() as connection:
        alias_ids = id_search.read_alias_ids(connection, record.quote_id, MAX_SEARCH_RESULTS)
    return {
        "quote": record,
        "currency": record.currency or view.model.market.currency,
        "explanation": explanation,
        "steps": _build_waterfall(explanation) if explanation else [],
        "is_excluded": view.state.feedback_monitor.find_excluded_range(record.ordinal) is not None,
        "alias_ids": alias_ids,
        "linked_ids": list_customer_ids(store, record.customer_id)[1:] if record.customer_id else [],
    }


def _build_waterfall(explanation: Explanation) -> Sequence[WaterfallStep]:
    contributions = [
        each
        for each in explanation.contributions
        if is_visible_amount(each.value, explanation.price, explanation.currency)
    ]
    levels = list(accumulate((each.value for each in contributions), initial=0.0))
    scale = 100 / (max(levels) - min(levels) or 1)
    return [
        WaterfallStep(contribution, scale * (min(edges) - min(levels)), scale * abs(contribution.value))
        for contribution, edges in zip(contributions, pairwise(levels), strict=True)
    ]


def build_search_context(service: Service, text: str, *, includes_quotes: bool) -> Context:
    """Return the variables of search.html: the markets, items and, with `includes_quotes`, quotes that match `text`."""
    store, runtimes = service.store, {runtime.id: runtime for runtime in service.markets.list_active_markets()}
    customer_ids, record = (list_customer_ids(store, text), find_record(store, text)) if includes_quotes else ([], None)
    with store.begin_read() as connection:
        quoted_market_ids = id_search.find_customer_markets(connection, customer_ids)
        item_market_ids = id_search.find_item_markets(connection, list(runtimes), text) if text else []
    quoted_runtimes = [
        runtime
        for runtime in runtimes.values()
        if runtime.model and (runtime.id in quoted_market_ids or (record and record.market == runtime.name))
    ]
    names = [runtime.name for runtime in runtimes.values()]
    return {
        "search_text": text,
        "market_names": filter_names(names, text)[:MAX_SEARCH_RESULTS],
        "item_market_names": [runtimes[market_id].name for market_id in item_market_ids[:MAX_SEARCH_RESULTS]],
        "catalogue_names": [each.name for each in runtimes.values() if each.state.item_count][:MAX_SEARCH_RESULTS],
        "quote_results": [
            (
                each.name,
                each.get_model().market,
                search_records(store, each.id, each.name, text, MAX_SEARCH_RESULTS, None),
            )
            for each in quoted_runtimes[:MAX_SEARCH_RESULTS]
        ],
    }
