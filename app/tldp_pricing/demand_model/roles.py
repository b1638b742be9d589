"""Completes the column roles from the training frames, as `tldp init` does, and validates them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from tldp_pricing.config.sources import DateOrder
from tldp_pricing.datasets import ColumnRoles, ParsedTable, find_column
from tldp_pricing.datasets.dates import parse_local_times
from tldp_pricing.demand_model.errors import InvalidInputError, convert_errors
from tldp_pricing.demand_model.input_rows import InputRows
from tldp_pricing.demand_model.parameters import ColumnParameters
from tldp_pricing.onboarding.role_detection import (
    DetectedColumn,
    detect_item_column,
    detect_list_price_column,
    detect_timestamp_column,
)

_DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy")


def resolve_roles(parameters: ColumnParameters, inputs: Sequence[InputRows]) -> ColumnRoles:
    """Return the roles of `parameters`, with those detected in the longest of `inputs` among their shared columns."""
    roles, longest = parameters.roles, max(inputs, key=lambda rows: rows.row_count)
    for rows in inputs:
        _validate_columns(rows, [*roles.column_names, *filter(rows.table.has_column, parameters.covariates or ())])
    table = longest.table
    excluded = [find_column(table.frame, name) for name in roles.column_names]
    excluded += [name for name in table.column_names if not all(rows.table.has_column(name) for rows in inputs)]
    detectors: dict[str, Callable[[], DetectedColumn | None]] = {
        "timestamp": lambda: detect_timestamp_column(table, excluded, roles.date_order),
        "item_id": lambda: detect_item_column(table, excluded, longest.parse_numbers(roles.price)),
        "list_price": lambda: detect_list_price_column(table, excluded) if roles.item_id else None,
    }
    for role in parameters.detectable_roles:
        with convert_errors(longest.name):
            column = detectors[role]()
        if column:
            excluded.append(column.name)
            update: dict[str, Any] = {role: (column.name,) if role == "item_id" else column.name}
            roles = replace(roles, **update)
    return replace(roles, is_relative=bool(roles.item_id or roles.list_price))


def infer_date_order(roles: ColumnRoles, inputs: Sequence[InputRows]) -> DateOrder | None:
    """Return the order of day and month that the valid timestamps of `inputs` have, or None if there is no single one.

    A frame to predict often has one date, which cannot show the order.
    """
    if roles.date_order or not roles.timestamp:
        return roles.date_order
    columns = [
        column.unique() for rows in inputs if (column := rows.table.get_column(roles.timestamp)).dtype == pl.String
    ]
    if not columns:
        return None
    table = ParsedTable.from_frame(pl.DataFrame({"time": pl.concat(columns)}))
    is_blank = table.find_missing("time")
    orders = [
        order for order in _DATE_ORDERS if (is_blank | np.isfinite(parse_local_times(table, "time", None, order))).all()
    ]
    return orders[0] if len(orders) == 1 else None


def _validate_columns(rows: InputRows, column_names: list[str]) -> None:
    rows.require_columns(column_names)
    columns = [find_column(rows.table.frame, name) for name in column_names]
    for column in columns:
        if columns.count(column) > 1:
            raise InvalidInputError(f"column {column!r} is passed twice; pass a different column to each parameter")
