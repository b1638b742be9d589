"""Reads the optional columns of an offer: its item, list price, time and choice set."""

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_pricing.config.fields import CONTROL_CHARACTERS
from tldp_pricing.config.sources import DateOrder
from tldp_pricing.datasets.dates import parse_local_times
from tldp_pricing.datasets.identifiers import IdColumn
from tldp_pricing.datasets.row_selection import RowSelection
from tldp_pricing.source_items import SourceItems, compute_typical_prices

MAX_ITEM_ID_LENGTH = 200


def read_item_ids(rows: RowSelection, column_names: tuple[str, ...]) -> IdColumn:
    """Return the item ids of the selected rows, and skip the rows whose id is missing or invalid."""
    items = rows.read_ids(column_names)
    label = " or ".join(column_names)
    rows.skip_rows(items.codes < 0, f"{label} is blank", "add the missing item ids")
    is_invalid = np.array([*(not _is_valid_id(each) for each in items.ids), False])[items.codes]
    reason = f"{label} has a control character or more than {MAX_ITEM_ID_LENGTH} characters"
    rows.skip_rows(is_invalid, reason, "correct the ids, or select another column")
    return items


def _is_valid_id(item_id: str) -> bool:
    """Return True if a quote request can contain `item_id`."""
    return len(item_id) <= MAX_ITEM_ID_LENGTH and not CONTROL_CHARACTERS.search(item_id)


def read_local_times(rows: RowSelection, column_name: str, timezone: str, date_order: DateOrder | None) -> FloatArray:
    """Return the local times of the selected rows, and skip the rows with an invalid one. A missing time is NaN."""
    times = parse_local_times(rows.table, column_name, timezone, date_order)
    times = rows.read_values(column_name, times, "a date such as 2024-03-31 or 2024-03-31 14:30", None)
    rows.warn_if_frequent(np.isnan(times), f"{column_name} is blank, so the time is unknown")
    return times


def skip_invalid_sets(rows: RowSelection, observations: Observations, column_name: str) -> None:
    """Skip each choice set that has several sales, or whose skipped row may be its sale.

    Without the chosen row, the other rows would look like a customer who bought nothing.
    """
    if observations.set_key is None:
        return
    _, codes = np.unique(observations.set_key, return_inverse=True)
    is_in_set = observations.set_key != 0
    rows.skip_rows(
        is_in_set & (np.bincount(codes, observations.outcome > 0) > 1)[codes],
        f"more than one row with the same {column_name} is a sale",
        "set_id must identify offers of which the customer buys at most one",
    )
    has_kept_sale = np.bincount(codes, rows.keep_mask & (observations.outcome > 0)) > 0
    has_lost_sale = (np.bincount(codes, ~rows.keep_mask & (observations.outcome != 0)) > 0) & ~has_kept_sale
    rows.skip_rows(
        is_in_set & has_lost_sale[codes],
        f"the chosen row with the same {column_name} is skipped",
        "correct the other skipped rows",
    )


def order_kept_rows(rows: RowSelection, observations: Observations) -> IntArray:
    """Return the indices of the kept `observations`, oldest first and with the rows of each choice set adjacent.

    Rows without a time are first, and rows with equal times keep their order.
    """
    indices = np.flatnonzero(rows.keep_mask)
    if observations.local_time is None and observations.set_key is None:
        return indices
    leading_indices = indices
    if observations.set_key is not None:
        set_keys = observations.set_key[indices]
        _, first_indices, codes = np.unique(set_keys, return_index=True, return_inverse=True)
        leading_indices = np.where(set_keys == 0, indices, indices[first_indices][codes])
    sort_keys = [leading_indices.astype(np.float64)]
    if observations.local_time is not None:
        sort_keys.append(np.nan_to_num(observations.local_time[leading_indices], nan=-np.inf))
    return indices[np.lexsort(sort_keys)]


def summarize_items(items: IdColumn, list_prices: FloatArray | None, kept_indices: IntArray) -> SourceItems:
    """Return the distinct `items`. `kept_indices` are the usable rows, oldest first."""
    kept_codes = items.codes[kept_indices]
    row_counts = np.bincount(kept_codes, minlength=len(items.ids))
    latest_prices = np.full(len(items.ids) + 1, np.nan)
    if list_prices is not None:
        # The last assignment to an index takes effect. An item without a usable row keeps its typical list price.
        is_unused = np.append(row_counts == 0, False)[items.codes]
        latest_prices[items.codes[is_unused]] = compute_typical_prices(list_prices[is_unused], items.codes[is_unused])
        latest_prices[kept_codes] = list_prices[kept_indices]
    indices = [index for index, each in enumerate(items.ids) if _is_valid_id(each)]
    return SourceItems([items.ids[index] for index in indices], latest_prices[indices], row_counts[indices])
