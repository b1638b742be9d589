"""Converts the rows of a file to quote requests."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from tldp_pricing.client import Ask
from tldp_pricing.errors import TldpError
from tldp_pricing.price_lists.batch import Batch
from tldp_pricing.price_lists.item_file import ItemFile, join_row_keys, to_optional_numbers
from tldp_pricing.schemas import PriceListColumns

_AMOUNT_FIELDS = ("list_price", "cost", "min_price", "max_price", "baseline_price")
_RATE_FIELDS = ("tax_rate", "discount")

_Columns = dict[str, Sequence[Any]]


class FileRequests(NamedTuple):
    """The distinct valid requests of a file.

    Attributes:
        requests: The requests by row index.
        failures: The cause of each invalid request, by row index.
        key_values: The values of the key columns, by name.
        quote_ids: The quote ids of all rows, including the invalid ones.
    """

    requests: dict[int, Ask]
    failures: dict[int, str]
    key_values: dict[str, list[str]]
    quote_ids: list[str]


def read_requests(file: ItemFile, batch: Batch, effective_at: datetime | None) -> FileRequests:
    """Return the requests of `file`. `effective_at`, if set, overrides the file's times.

    Raises TldpError if a required column is absent, most rows are invalid, or one item has different requests.
    """
    item_ids, key_values = file.read_item_ids(), file.read_key_values()
    quote_ids = list(map(batch.compute_quote_id, join_row_keys(item_ids, key_values)))
    fields = _read_fields(file, batch.columns) | {"item_id": item_ids, "quote_id": quote_ids}
    if effective_at:
        fields["effective_at"] = [effective_at] * len(item_ids)
    elif column_name := file.find_field("effective_at"):
        fields["effective_at"] = [text and datetime.fromisoformat(text) for text in file.read_times(column_name)]
    tables = {"covariates": _read_covariates(file, batch.columns)}
    if labels := {name: file.read_text(column) for name in batch.columns.labels if (column := file.find_column(name))}:
        tables["labels"] = dict(labels)
    file.rows.require_majority_kept()
    result, first_indices = FileRequests({}, {}, key_values, quote_ids), dict[str, int]()
    for index in file.rows.kept_indices.tolist():
        body = _select_row(fields, index) | {key: _select_row(columns, index) for key, columns in tables.items()}
        try:
            request = Ask.model_validate(body | {"market": batch.market, "shown": False})
        except ValidationError as error:
            details = error.errors()[0]
            result.failures[index] = f"{details['loc'][0]} is {details['input']!r}: {details['msg']}"
            continue
        if (
            result.requests.setdefault(first_index := first_indices.setdefault(quote_ids[index], index), request)
            != request
        ):
            raise TldpError(
                f"{file.format_location(first_index)} and {file.format_location(index)} have the item "
                f"{item_ids[index]!r} with different values; remove one or, to price both, name the column that "
                "distinguishes them with --key"
            )
    return result


def _select_row(columns: _Columns, index: int) -> dict[str, Any]:
    return {name: values[index] for name, values in columns.items() if values[index] is not None}


def _read_fields(file: ItemFile, columns: PriceListColumns) -> _Columns:
    fields: _Columns = {}
    if columns.requires_cost:
        file.require_column(
            'the cost, because the market has cost = "request"', "cost", columns.source_fields.get("cost")
        )
    for field in (*_AMOUNT_FIELDS, *_RATE_FIELDS):
        if not (column_name := file.find_field(field)):
            continue
        if field in _RATE_FIELDS:
            values = file.rows.read_numbers(column_name, None)
            is_percentage = file.table.get_column(column_name).cast(str).str.ends_with("%").fill_null(False).to_numpy()
            values = np.where(is_percentage, values / 100, values)
        else:
            is_required = field == "cost" and columns.requires_cost
            values = file.read_amounts(column_name, "add the missing costs" if is_required else None)
        # As in a source, a list price of 0 means that the item has none.
        fields[field] = to_optional_numbers(np.where((values == 0) & (field == "list_price"), np.nan, values))
    if column_name := file.find_column("customer_id"):
        fields["customer_id"] = file.read_text(column_name)
    return fields


def _read_covariates(file: ItemFile, columns: PriceListColumns) -> _Columns:
    covariates: _Columns = {}
    for name, covariate_type in columns.covariates.items():
        names, is_optional = (name, columns.source_covariates.get(name)), name in columns.optional_covariates
        if is_optional and not file.find_column(*names):
            continue
        column_name = file.require_column("a required covariate", *names)
        hint = None if is_optional else "add the missing values, or set optional = true on the covariate"
        if covariate_type == "money":
            covariates[name] = to_optional_numbers(file.read_amounts(column_name, hint))
        elif covariate_type == "number":
            covariates[name] = to_optional_numbers(file.rows.read_numbers(column_name, hint))
        else:
            codes, levels, _ = file.table.parse_categories(column_name)
            if hint:
                file.rows.skip_rows(codes < 0, f"{column_name} is blank", hint)
            covariates[name] = [levels[code] if code >= 0 else None for code in codes.tolist()]
    return covariates
