"""What is offered, to whom and when: everything except the price that demand depends on."""

import hashlib
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray

NO_KEY = 0
"""The `item_key` of a row without an item, and the `set_key` of a row that is in no choice set."""


class Offers(NamedTuple):
    """C-contiguous arrays with one row per offer. A column of None has no value in any row.

    Attributes:
        covariates: Encoded as in `Observations.covariates`.
        item_key: The result of `compute_key` for the item's id, or `NO_KEY`.
        list_price: The amount to which the item's prices are relative; NaN if there is none.
        local_time: The time that the price applies to, as Unix time plus the offset of the market's time zone, in
            seconds; NaN if it is unknown.
    """

    covariates: FloatArray
    item_key: IntArray | None = None
    list_price: FloatArray | None = None
    local_time: FloatArray | None = None

    def select_rows(self, rows: slice | IntArray | BoolArray) -> "Offers":
        """Return the offers selected by a slice, an index array or a mask."""
        return Offers._make(None if column is None else np.ascontiguousarray(column[rows]) for column in self)


def compute_key(identifier: str) -> int:
    """Return the positive 63-bit hash of an item id or a set id. Stored sources contain it, so it must not change."""
    digest = hashlib.blake2b(identifier.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 or 1
