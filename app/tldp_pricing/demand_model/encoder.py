"""Encodes the rows of a frame to predict as the estimator's offers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.offers import Offers
from tldp_pricing.datasets import encode_covariates
from tldp_pricing.datasets.identifiers import IdColumn, parse_ids
from tldp_pricing.datasets.offer_columns import read_item_ids, read_local_times
from tldp_pricing.demand_model.errors import convert_errors
from tldp_pricing.demand_model.fitted_state import FittedState
from tldp_pricing.demand_model.frame_conversion import Frame
from tldp_pricing.demand_model.input_rows import InputRows
from tldp_pricing.schemas import MAX_AMOUNT

_DEFAULT_LIST_PRICE_COLUMN = "list_price"
"""Has the list prices of new items if the model was fitted without a list price column."""


class EncodedFrame(NamedTuple):
    """A frame's `rows` and their `offers`.

    Attributes:
        items: The item ids; None in a model without items.
        set_codes: The number of each row's choice set, or -1 if it is in none. None if sets are not read.
    """

    rows: InputRows
    offers: Offers
    items: IdColumn | None
    set_codes: IntArray | None


def encode_frame(
    state: FittedState, frame: Frame, other_columns: Sequence[str] = (), *, reads_sets: bool = True
) -> EncodedFrame:
    """Encode `frame`, which must also have `other_columns`. Raises InvalidInputError for an invalid column or value."""
    metadata, roles = state.metadata, state.metadata.roles
    timestamp = roles.timestamp if state.calendar_effects else None
    set_id = roles.set_id if reads_sets else None
    list_price_column = roles.list_price or _DEFAULT_LIST_PRICE_COLUMN
    column_names = [*other_columns, *metadata.covariates, *roles.item_id, *filter(None, (timestamp, set_id))]
    rows = InputRows(frame, "frame", [*column_names, *[list_price_column] * roles.is_relative], metadata.decimal_marks)
    rows.require_columns(column_names)
    with convert_errors(rows.name):
        items = read_item_ids(rows, roles.item_id) if roles.item_id else None
        item_keys = items.compute_keys() if items else None
        offers = Offers(
            encode_covariates(rows, metadata.covariates),
            item_keys,
            _read_list_prices(state, rows, list_price_column, item_keys) if roles.is_relative else None,
            read_local_times(rows, timestamp, roles.timezone, roles.date_order)
            if timestamp and rows.row_count
            else None,
        )
        return EncodedFrame(rows, offers, items, parse_ids(rows.table, [set_id]).codes if set_id else None)


def _read_list_prices(state: FittedState, rows: InputRows, column_name: str, item_keys: IntArray | None) -> FloatArray:
    list_prices = np.full(rows.row_count, np.nan) if item_keys is None else state.items.find_entries(item_keys)[0]
    has_column_role = state.metadata.roles.list_price is not None
    if rows.table.has_column(column_name) and (has_column_role or np.isnan(list_prices).any()):
        values = rows.read_numbers(column_name, None)
        rows.skip_rows(values > MAX_AMOUNT, f"{column_name} is beyond {MAX_AMOUNT:g}", "correct the list prices")
        # Without the role, a known item's effects are relative to its typical price, so that price must be kept.
        list_prices = np.where(
            (values >= 1 / MAX_AMOUNT) & (has_column_role | np.isnan(list_prices)), values, list_prices
        )
    reason = "there is no list price" if item_keys is None else "the item is not in the training data"
    rows.skip_rows(np.isnan(list_prices), reason, f"pass a list price above 0 in the column {column_name!r}")
    return list_prices
