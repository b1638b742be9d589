"""Each item's own history, which the detectors compare a quote with, so that a new mix of items raises no alarm."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import median
from typing import NamedTuple

from pydantic_core import from_json

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.store import items, quote_samples
from tldp_pricing.store.items import ItemRow
from tldp_pricing.store.quotes import QuoteRow

MIN_REFERENCE_SALES = 3
"""An item's quotes are tested once it has this many sales."""
MAX_REFERENCE_SALES = 200
"""Beyond this many sales, an item's older quotes are discounted."""
_MIN_COMPARED_ITEMS = 5


class SalesReference(NamedTuple):
    """An item's earlier sales per quote, and the mean log price of those quotes."""

    sale_rate: float
    log_price: float


NEUTRAL_REFERENCE = SalesReference(1.0, 0.0)
"""The reference of every quote in a market without items."""


class ItemReferences:
    """The histories of the items of `rows`. The quotes without an item share the history of `NO_ITEM_ID`."""

    def __init__(self, market: LockedMarket, rows: Iterable[QuoteRow]) -> None:
        self._market = market
        self._item_ids = {row.item_id or items.NO_ITEM_ID for row in rows}

    @cached_property
    def _items(self) -> dict[str, ItemRow]:
        """Read in one query at the first use, because most feedback needs no history."""
        market = self._market
        stored_items = items.read_items(market.connection, market.id, self._item_ids)
        return {item_id: stored_items.get(item_id) or ItemRow(market.id, item_id) for item_id in self._item_ids}

    def find_reference(self, row: QuoteRow) -> SalesReference | None:
        """Return the reference of the item of `row`, or None if it has too few sales."""
        item = self._items[row.item_id or items.NO_ITEM_ID]
        if (sales := item.reference_sales or 0.0) < MIN_REFERENCE_SALES:
            return None
        # One sale is subtracted, because an item whose first sales were early by chance qualifies sooner.
        return SalesReference((sales - 1) / (item.reference_quotes or sales), item.mean_log_price or 0.0)

    def compute_relative_amount(self, row: QuoteRow) -> float | None:
        """Return the size of the sale `row` as a multiple of its item's typical one; None if that is unknown."""
        item, amount = self._items[row.item_id or items.NO_ITEM_ID], compute_sale_amount(self._market, row)
        if item.mean_log_amount is None or amount is None:
            return None
        return amount / math.exp(item.mean_log_amount)

    def add_quote(self, row: QuoteRow, weight: float, log_price: float) -> None:
        """Add the closed quote `row` to the history of its item."""
        item = self._items[row.item_id or items.NO_ITEM_ID]
        quote_count, sales = (item.reference_quotes or 0.0) + weight, item.reference_sales or 0.0
        item.mean_log_price = _update_mean(item.mean_log_price, log_price, weight / quote_count)
        if row.state == "settled" and row.is_sale:
            sales += weight
            if amount := compute_sale_amount(self._market, row):
                item.mean_log_amount = _update_mean(item.mean_log_amount, math.log(amount), weight / sales)
        discount = MAX_REFERENCE_SALES / max(sales, MAX_REFERENCE_SALES)
        item.reference_quotes, item.reference_sales = discount * quote_count, discount * sales

    def save_references(self) -> None:
        """Write the histories to the store."""
        items.save_references(self._market.connection, self._items.values())


def _update_mean(mean: float | None, value: float, step: float) -> float:
    return value if mean is None else mean + step * (value - mean)


def compute_sale_amount(market: LockedMarket, row: QuoteRow) -> float | None:
    """Return the size of the sale `row`: its revenue in a revenue market, and otherwise its revenue over its price."""
    amount = abs(row.revenue or 0.0) / (1 if market.definition.outcome == "revenue" else row.charged_price)
    return amount if 0 < amount < math.inf else None


def estimate_scale_change(market: LockedMarket, rows: Sequence[QuoteRow], name: str, stop: int) -> float | None:
    """Return the median ratio of covariate `name` in `rows` to its value in each item's last quote below `stop`.

    The result is None if too few of `rows` have such a quote.
    """
    ratios = []
    for row in rows:
        earlier_json = row.item_id and quote_samples.find_item_covariates(
            market.connection, market.id, row.item_id, stop
        )
        if not earlier_json or not row.covariates:
            continue
        try:
            ratios.append(abs(float(from_json(row.covariates)[name]) / float(from_json(earlier_json)[name])))
        except (KeyError, TypeError, ValueError, ArithmeticError):
            continue
    return median(ratios) if len(ratios) >= _MIN_COMPARED_ITEMS else None
