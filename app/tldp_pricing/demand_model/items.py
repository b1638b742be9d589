"""The items of the training data, and their default list prices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.demand.item_effects import find_keys
from tldp_core.observations import Observations
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.schemas import MAX_ITEMS


class ItemCatalog(NamedTuple):
    """One entry per item. Only the hashes of the ids are kept.

    Attributes:
        keys: The result of `compute_key` for each id, ascending.
        list_prices: The list price of the item's latest row; the target frame takes precedence over the sources.
        row_counts: The item's rows in all frames.
    """

    keys: IntArray = np.empty(0, np.int64)
    list_prices: FloatArray = np.empty(0)
    row_counts: IntArray = np.empty(0, np.int64)

    def find_entries(self, keys: IntArray) -> tuple[FloatArray, IntArray]:
        """Return the list price and the row count of each of `keys`; NaN and 0 for an unknown item."""
        list_prices, row_counts = np.full(len(keys), np.nan), np.zeros(len(keys), np.int64)
        indices, is_found = find_keys(self.keys, keys)
        list_prices[is_found], row_counts[is_found] = self.list_prices[indices], self.row_counts[indices]
        return list_prices, row_counts


def build_item_catalog(parts: Sequence[Observations]) -> ItemCatalog:
    """Return the items of `parts`, of which the first takes precedence. Raises InvalidInputError for too many."""
    keys, list_prices = [], []
    for part in reversed(parts):
        if part.item_key is None or part.list_price is None:
            return ItemCatalog()
        times = np.zeros(len(part)) if part.local_time is None else np.nan_to_num(part.local_time, nan=-np.inf)
        order = np.argsort(times, kind="stable")
        keys.append(part.item_key[order])
        list_prices.append(part.list_price[order])
    unique_keys, codes, row_counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    if len(unique_keys) > MAX_ITEMS:
        raise InvalidInputError(f"item_id has {len(unique_keys):,} distinct values; the limit is {MAX_ITEMS:,}")
    latest_prices = np.empty(len(unique_keys))
    latest_prices[codes] = np.concatenate(list_prices)  # The last assignment to an index takes effect.
    return ItemCatalog(unique_keys, latest_prices, row_counts)
