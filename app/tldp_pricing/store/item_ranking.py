"""Queries that sort and filter a market's items by their prices, inventory and report totals."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from tldp_pricing.store.items import NO_ITEM_ID
from tldp_pricing.store.ledger import SUM_COLUMNS
from tldp_pricing.store.tables import inventory, items, report_totals

ItemFilter = Literal["all", "moved", "sell_out", "left_over"]
SortKey = Literal[
    "item_id", "price", "list_price", "change", "stock", "quote_count", "sale_count", "units", "revenue", "profit"
]

_MAX_BOUND_IDS = 2000
"""Up to this many candidates are looked up by key. More are matched against the order of all items."""

_items, _stock, _totals = items.c, inventory.c, report_totals.c
_IS_ITEM_INVENTORY = (_stock.market_id == _items.market_id) & (_stock.item_id == _items.item_id)
_ITEM_SORT_COLUMNS: dict[str, sa.ColumnElement[Any]] = {
    "item_id": _items.item_id,
    "price": _items.last_price,
    "list_price": sa.func.coalesce(_items.list_price, _items.source_list_price),
    "change": sa.func.abs(_items.last_price / sa.func.nullif(_items.previous_price, 0, type_=sa.Double) - 1),
    "stock": _stock.units,
}


class TotalsSelection(NamedTuple):
    """The rows of `report_totals` that cover a period. The days are listed so that queries can seek on each."""

    market_id: int
    dimension: str
    days: Sequence[int]
    month_starts: Sequence[int]
    fraction_scale: int

    def select_columns(self, *columns: Any, item_ids: Collection[str] | None = None) -> list[sa.Select[Any]]:
        """Return one query for `columns` of the daily rows and one for the monthly rows, restricted to `item_ids`."""
        query = sa.select(*columns).where(_totals.market_id == self.market_id, _totals.dimension == self.dimension)
        if item_ids is not None:
            query = query.where(_totals.value.in_(item_ids))
        return [
            query.where(_totals.is_monthly == is_monthly, _totals.first_day.in_(first_days))
            for is_monthly, first_days in ((False, self.days), (True, self.month_starts))
        ]


def read_item_ids(connection: sa.Connection, market_id: int, item_filter: ItemFilter, now: float) -> list[str]:
    """Return the ids of the items of `market_id` that match `item_filter` at the Unix time `now`, in any order."""
    will_sell_out = (_stock.units <= 0) | _stock.expected_sell_out_at.is_not(None) | (_stock.expected_units_left < 1)
    has_current_stock = _IS_ITEM_INVENTORY & (_stock.expires_at > now)
    conditions = {
        "all": sa.true(),
        "moved": _items.last_price != _items.previous_price,
        "sell_out": has_current_stock & will_sell_out,
        "left_over": has_current_stock & ~will_sell_out,
    }
    # One concatenated row is several times faster to fetch than a row per item. Ids contain no control characters.
    query = sa.select(sa.func.aggregate_strings(_items.item_id, "\n")).where(conditions[item_filter])
    text = connection.execute(query.where(_items.market_id == market_id, _items.item_id != NO_ITEM_ID)).scalar()
    return text.split("\n") if text else []


def rank_items(
    connection: sa.Connection,
    totals: TotalsSelection,
    candidate_ids: Collection[str] | None,
    sort_key: SortKey,
    *,
    is_descending: bool,
    max_rows: int,
) -> list[str]:
    """Return the first `max_rows` of `candidate_ids`, or of all items if it is None, by `sort_key` with nulls last."""
    bound_ids, candidate_set = candidate_ids, None
    if candidate_ids is not None and len(candidate_ids) > _MAX_BOUND_IDS:
        bound_ids, candidate_set = None, set(candidate_ids)
    item_ids: list[str] = []
    for query in _build_ranking_queries(totals, bound_ids, sort_key, is_descending):
        with connection.execute(query if candidate_set else query.limit(max_rows)) as result:
            for item_id in result.scalars():
                if candidate_set is None or item_id in candidate_set:
                    item_ids.append(item_id)
                if len(item_ids) == max_rows:
                    return item_ids
    return item_ids


def _build_ranking_queries(
    totals: TotalsSelection, item_ids: Collection[str] | None, sort_key: SortKey, is_descending: bool
) -> Iterator[sa.Select[Any] | sa.CompoundSelect[Any]]:
    """Yield queries whose concatenated results are the ids of the items in order, with ties ordered by id."""
    sort_order = sa.desc if is_descending else sa.asc
    item_query = sa.select(_items.item_id).where(_items.market_id == totals.market_id, _items.item_id != NO_ITEM_ID)
    if item_ids is not None:
        item_query = item_query.where(_items.item_id.in_(item_ids))
    if (sort_column := _ITEM_SORT_COLUMNS.get(sort_key)) is not None:
        if sort_key == "stock":
            item_query = item_query.outerjoin(inventory, _IS_ITEM_INVENTORY)
        yield item_query.order_by(sort_order(sort_column).nulls_last(), _items.item_id)
        return
    amount: sa.ColumnElement[Any] = (
        _totals[sort_key]
        if sort_key in SUM_COLUMNS
        else _totals[f"{sort_key}_whole"] + _totals[f"{sort_key}_fraction"] / float(totals.fraction_scale)
    )
    # Grouping dominates the time, so it omits zero amounts. The items without a total are read only if they are needed.
    queries = totals.select_columns(_totals.value, amount.label("amount"), item_ids=item_ids)
    rows = sa.union_all(*(query.where(amount != 0) for query in queries)).subquery()
    total, groups = sa.func.sum(rows.c.amount), sa.select(rows.c.value).group_by(rows.c.value)
    leading, trailing = (total > 0, total < 0) if is_descending else (total < 0, total > 0)
    yield groups.having(leading).order_by(sort_order(total), rows.c.value)
    yield item_query.except_(groups.having(total != 0)).order_by("item_id")
    yield groups.having(trailing).order_by(sort_order(total), rows.c.value)


def read_item_totals(connection: sa.Connection, totals: TotalsSelection, item_ids: Collection[str]) -> Sequence[Any]:
    """Return `first_day`, `value` and `SUM_COLUMNS` of each row of `totals` for `item_ids`."""
    queries = totals.select_columns(*_totals[("first_day", "value", *SUM_COLUMNS)], item_ids=item_ids)
    return connection.execute(sa.union_all(*queries)).all()
