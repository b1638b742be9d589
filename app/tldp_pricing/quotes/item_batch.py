"""The items that one market's requests name in one transaction: list prices, the item limit and last prices."""

from collections.abc import Collection, Iterable

from tldp_pricing.errors import TldpError
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.schemas import MAX_ITEMS, Ask
from tldp_pricing.store import items
from tldp_pricing.store.items import ItemRow
from tldp_pricing.store.quotes import QuoteRow


class ItemBatch:
    """Caches the rows of `item_ids`. The list prices of an API call are staged until the whole call is validated."""

    def __init__(self, locked_market: LockedMarket, item_ids: Collection[str]) -> None:
        self._locked_market = locked_market
        self._rows = items.read_items(locked_market.connection, locked_market.id, item_ids)
        self._updated_rows: dict[str, ItemRow] = {}
        self._staged_list_prices: dict[str, float | None] = {}
        self._staged_new_count = 0

    def stage_request(self, request: Ask) -> float | None:
        """Return the list price of `request`: its own, or else its item's last known one, or else None.

        Raises `TldpError` if the item is new and the market has `MAX_ITEMS` items.
        """
        if (item_id := request.item_id) is None:
            return request.list_price
        row = self._rows.get(item_id)
        if row is None and item_id not in self._staged_list_prices:
            if self._locked_market.state.item_count + self._staged_new_count >= MAX_ITEMS:
                raise TldpError(
                    f"item_id {item_id!r} is new, and market {request.market!r} has the maximum of {MAX_ITEMS:,} "
                    "items; price further items in another market"
                )
            self._staged_new_count += 1
        list_price = self._staged_list_prices[item_id] = request.list_price or self._staged_list_prices.get(item_id)
        return list_price or (row.known_list_price if row else None)

    def commit_staged(self) -> None:
        """Create the staged items, and set their list prices."""
        for item_id, list_price in self._staged_list_prices.items():
            row = self._rows.get(item_id) or ItemRow(self._locked_market.id, item_id)
            self._rows[item_id] = self._updated_rows[item_id] = row
            row.list_price = list_price or row.list_price
        self._locked_market.state.add_items(self._staged_new_count)
        self.discard_staged()

    def discard_staged(self) -> None:
        """Discard the items and list prices of a rejected call."""
        self._staged_list_prices.clear()
        self._staged_new_count = 0

    def save_items(self, new_quotes: Iterable[QuoteRow]) -> None:
        """Record the priced `new_quotes`, which are in ordinal order, in their items, and write the changed items."""
        for quote in new_quotes:
            if quote.item_id:
                row = self._updated_rows[quote.item_id]
                row.quote_count += 1
                quote.previous_price = row.previous_price = row.last_price
                row.last_price, row.last_ordinal, row.quoted_at = quote.price, quote.ordinal, quote.created_at
        items.save_quoted_items(self._locked_market.connection, self._updated_rows.values())
