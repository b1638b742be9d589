"""Items with their report totals, latest price change and inventory."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import sqlalchemy as sa

from tldp_pricing.markets.ledger.aggregation import Aggregator
from tldp_pricing.markets.ledger.dimensions import ITEM_DIMENSION
from tldp_pricing.markets.ledger.timeline import find_month_start, read_timeline, to_date, to_day
from tldp_pricing.markets.ledger.totals import add_sums
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.monitoring.fixed_point import FIXED_POINT_SCALE
from tldp_pricing.reporting.inventory import list_inventory
from tldp_pricing.reporting.period_report import Sums, compute_figures
from tldp_pricing.reporting.search import filter_names
from tldp_pricing.schemas import InventoryEntry, ReportGroup, ReportTotals
from tldp_pricing.store import item_ranking, items, ledger
from tldp_pricing.store.database import Store
from tldp_pricing.store.item_ranking import ItemFilter, SortKey, TotalsSelection

_MAX_AGGREGATION_STEPS = 4


class ItemPerformance(NamedTuple):
    """One item. `previous_price` is that of the quote before the latest, whose price is `price`."""

    item_id: str
    price: float | None
    previous_price: float | None
    list_price: float | None
    totals: ReportTotals
    inventory: InventoryEntry | None


class ItemQuery(NamedTuple):
    """The selection and order of an item list. `since` is the first local day of the totals."""

    since: date | None
    search_text: str
    item_filter: ItemFilter
    sort_key: SortKey
    is_descending: bool


def aggregate_pending_totals(aggregator: Aggregator, market_id: int) -> bool:
    """Aggregate the pending rows of `market_id`, which this module does not read. Return False if some remain."""
    return not all(aggregator.run_step(market_id) for _ in range(_MAX_AGGREGATION_STEPS))


def find_item_ids(store: Store, market_id: int, query: ItemQuery, max_rows: int) -> list[str]:
    """Return the ids of the first `max_rows` items of `market_id` that match `query`."""
    with store.begin_read() as connection:
        now = store.get_time(connection)
        candidate_ids = None
        if query.search_text or query.item_filter != "all":
            item_ids = item_ranking.read_item_ids(connection, market_id, query.item_filter, now)
            candidate_ids = filter_names(item_ids, query.search_text)
        totals = _select_totals(connection, market_id, query.since, now)
        return item_ranking.rank_items(
            connection, totals, candidate_ids, query.sort_key, is_descending=query.is_descending, max_rows=max_rows
        )


def read_performances(
    store: Store, market_id: int, item_ids: Sequence[str], since: date | None
) -> list[ItemPerformance]:
    """Return those of `item_ids` that exist, in order, with their totals from the local day `since`."""
    sums_by_id: dict[str, Sums] = {}
    with store.begin_read() as connection:
        rows = items.read_items(connection, market_id, item_ids)
        selection = _select_totals(connection, market_id, since, store.get_time(connection))
        for _, item_id, *sums in item_ranking.read_item_totals(connection, selection, item_ids):
            add_sums(sums_by_id, item_id, list(map(int, sums)))
    entries = list_inventory(store, market_id, len(item_ids), item_ids=list(item_ids)).inventory
    entries_by_id = {entry.item_id: entry for entry in entries}
    return [
        ItemPerformance(
            item_id,
            row.last_price,
            row.previous_price,
            row.known_list_price,
            ReportTotals(**compute_figures(sums_by_id.get(item_id, [0] * len(ledger.SUM_COLUMNS)), {})),
            entries_by_id.get(item_id),
        )
        for item_id in item_ids
        if (row := rows.get(item_id))
    ]


def read_item_days(store: Store, market_id: int, item_id: str, since: date | None) -> list[ReportGroup]:
    """Return the totals of `item_id` on each local day with activity from `since`, oldest first."""
    with store.begin_read() as connection:
        days = _list_days(connection, market_id, since, store.get_time(connection))
        selection = TotalsSelection(market_id, ITEM_DIMENSION, days, [], FIXED_POINT_SCALE)
        rows = item_ranking.read_item_totals(connection, selection, [item_id])
    return [
        ReportGroup(value=to_date(day).isoformat(), **compute_figures(list(map(int, sums)), {}))
        for day, _, *sums in sorted(rows)
    ]


def _list_days(connection: sa.Connection, market_id: int, since: date | None, now: float) -> range:
    timeline = read_timeline(connection, market_id, read_market_state(connection, market_id)[1])
    first_day = to_day(since) if since else timeline.find_day(ledger.read_definition_times(connection, market_id)[0])
    return range(first_day if since else find_month_start(first_day), timeline.find_day(now) + 1)


def _select_totals(connection: sa.Connection, market_id: int, since: date | None, now: float) -> TotalsSelection:
    """Use daily rows up to the first month boundary, and monthly rows from it, because the period ends now."""
    days = _list_days(connection, market_id, since, now)
    month_starts = [day for day in days if to_date(day).day == 1]
    leading_days = range(days.start, month_starts[0]) if month_starts else days
    return TotalsSelection(market_id, ITEM_DIMENSION, leading_days, month_starts, FIXED_POINT_SCALE)
