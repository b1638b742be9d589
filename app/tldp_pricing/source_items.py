"""The items of a source, and their default list prices."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np

from tldp_core.arrays import FloatArray, IntArray, NamedArrays

STORED_KEYS = ("items.ids", "items.list_prices", "items.row_counts")
"""The keys of the items in a source's archive. Stores contain these keys, so they must never change."""


@dataclass(frozen=True)
class SourceItems:
    """The distinct items of a source, whose observations contain only the hashes of the ids.

    Attributes:
        list_prices: The list price of each item's latest row, in the market's currency; NaN if the market has none.
        row_counts: The number of each item's usable rows, which can be 0.
    """

    ids: list[str]
    list_prices: FloatArray
    row_counts: IntArray

    def to_arrays(self) -> NamedArrays:
        """Return the attributes under `STORED_KEYS`. The ids are JSON, because a string array has a fixed width."""
        ids = np.frombuffer(json.dumps(self.ids).encode(), np.uint8)
        return dict(zip(STORED_KEYS, (ids, self.list_prices, self.row_counts), strict=True))

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self | None:
        """Invert `to_arrays`, or return None if `arrays` has no items."""
        if STORED_KEYS[0] not in arrays:
            return None
        ids, list_prices, row_counts = (arrays[key] for key in STORED_KEYS)
        return cls(json.loads(ids.tobytes()), list_prices, row_counts)


def compute_typical_prices(prices: FloatArray, item_keys: IntArray | None) -> FloatArray:
    """Return, for each row, the median of its item's positive `prices`, or NaN if the item has none.

    The median of an even count is the higher middle value, so it is a price that was charged and not the mean of a
    regular and a promotional price. Without `item_keys`, all rows are one item.
    """
    values = np.where(prices > 0, prices, np.nan)
    keys = np.zeros(len(prices), np.int64) if item_keys is None else item_keys
    # NaN sorts last within each item. numpy's stable sort is a radix sort for integers of up to 16 bits.
    codes = keys - keys.min(initial=0)
    if codes.max(initial=0) > len(codes):
        codes = np.unique(keys, return_inverse=True)[1]
    order, row_counts = np.argsort(values), np.bincount(codes)
    for shift in range(0, len(row_counts).bit_length(), 16):
        order = order[np.argsort((codes >> shift).astype(np.uint16)[order], kind="stable")]
    median_indices = row_counts.cumsum() - row_counts + np.bincount(codes, prices > 0).astype(np.int64) // 2
    return np.asarray(values[order[median_indices.clip(max=len(order) - 1)]][codes])


def fill_list_prices(list_prices: FloatArray | None, prices: FloatArray, item_keys: IntArray | None) -> FloatArray:
    """Return `list_prices`, with the item's typical list price, or else its typical price, in place of NaN."""
    if list_prices is None:
        return compute_typical_prices(prices, item_keys)
    for values in (list_prices, prices):
        if (is_missing := np.isnan(list_prices)).any():
            list_prices = np.where(is_missing, compute_typical_prices(values, item_keys), list_prices)
    return list_prices
