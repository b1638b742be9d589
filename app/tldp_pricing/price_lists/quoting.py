"""Prices the rows of a file, and writes the price list."""

import re
from collections.abc import Sequence
from datetime import datetime
from http import HTTPStatus
from typing import BinaryIO

import polars as pl

from tldp_pricing.client import Quote, Refused
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.formulas import escape_formulas
from tldp_pricing.errors import QuoteIdReusedError, TldpError
from tldp_pricing.price_lists.batch import Batch, format_count, format_examples, print_message, track_chunks
from tldp_pricing.price_lists.item_file import FileOptions, ItemFile
from tldp_pricing.price_lists.price_summary import print_price_summary
from tldp_pricing.price_lists.quote_requests import FileRequests, read_requests

MAX_REFUSED_ROWS = 200
"""Each refused row costs one more request, so a file with more of them is abandoned."""


def write_price_list(batch: Batch, options: FileOptions, effective_at: datetime | None, output: BinaryIO) -> None:
    """Quote the file of `options` in `batch`, write the prices to `output` as CSV, and print a summary.

    Raises TldpError before any output if the file is unusable or conflicts with an earlier run, and after the
    output if some rows have no price.
    """
    file = ItemFile(options, batch.columns)
    with prefix_errors(options.path):
        file_requests = read_requests(file, batch, effective_at)
        file.print_notes()
        requests = file_requests.requests
        # Stored rows are sent first, so that a changed file is detected before it adds a quote to the batch.
        indices = sorted(requests, key=lambda index: requests[index].quote_id not in batch.stored_quotes)
        quotes: dict[int, Quote] = {}
        for chunk in track_chunks(indices, "Quoting"):
            quotes |= _request_quotes(batch, file, file_requests, chunk)
        quotes = dict(sorted(quotes.items()))
        item_ids = [requests[index].item_id or "" for index in quotes]
        if quotes:
            key_values = {
                name: [values[index] for index in quotes] for name, values in file_requests.key_values.items()
            }
            output.write(_format_csv(item_ids, list(quotes.values()), key_values))
            output.flush()
            # A quote that was never printed stays unshown, so it expires as void instead of as a declined offer.
            for shown_quotes in track_chunks(list(quotes.values()), "Confirming"):
                batch.client.shown(*(quote.quote_id for quote in shown_quotes))
                batch.client.flush()
            print_price_summary(item_ids, list(quotes.values()))
        _print_batch_notes(batch, file_requests, len(file.rows.kept_indices), list(quotes.values()))
        file.raise_for_failures(file_requests.failures, "have no price. Correct them and run the same command again")


def _request_quotes(
    batch: Batch, file: ItemFile, file_requests: FileRequests, chunk: Sequence[int]
) -> dict[int, Quote]:
    """Return the quotes of the rows in `chunk`, and add the rows that the service refuses to the failures."""
    requests, failures, indices = file_requests.requests, file_requests.failures, list(chunk)
    while indices:
        try:
            return dict(zip(indices, batch.client.quote_batch([requests[index] for index in indices]), strict=True))
        except Refused as error:
            match = re.fullmatch(r"quotes\[(\d+)\][:.] ?(.*)", error.detail, re.DOTALL)
            is_reused = error.problem_name == QuoteIdReusedError.problem_name
            if not (is_reused or error.status == HTTPStatus.UNPROCESSABLE_ENTITY) or not (match or len(indices) == 1):
                raise
            index = indices.pop(int(match[1]) if match else 0)
            if is_reused:
                raise TldpError(
                    f"{file.format_location(index)}: batch {batch.id!r} has already priced the item "
                    f"{requests[index].item_id!r} with other values. Restore the file and the options of that run to "
                    "get its prices, or use a new --batch-id"
                ) from None
            failures[index] = f"item {requests[index].item_id!r}: {match[2] if match else error.detail}"
            if len(failures) > MAX_REFUSED_ROWS:
                file.raise_for_failures(failures, "were refused before the run stopped, so no price list was written")
    return {}


def _format_csv(item_ids: list[str], quotes: list[Quote], key_values: dict[str, list[str]]) -> bytes:
    columns: dict[str, Sequence[object]] = {
        "item_id": item_ids,
        "price": [quote.price for quote in quotes],
        "reason": [quote.reason for quote in quotes],
        "quote_id": [quote.quote_id for quote in quotes],
    }
    columns |= {name: values for name, values in key_values.items() if name not in columns}
    return escape_formulas(pl.LazyFrame(columns)).collect().write_csv(float_scientific=False).encode()


def _print_batch_notes(batch: Batch, file_requests: FileRequests, row_count: int, quotes: list[Quote]) -> None:
    if repeated_count := row_count - len(file_requests.requests.keys() | file_requests.failures.keys()):
        print_message(f"Ignored {format_count(repeated_count, 'duplicate row')}.")
    if stored_count := sum(quote.quote_id in batch.stored_quotes for quote in quotes):
        print_message(
            f"Batch {batch.id!r} already existed: {format_count(stored_count, 'price')} from an earlier run, and "
            f"{len(quotes) - stored_count:,} new. For new prices, use a new --batch-id."
        )
    file_ids = set(file_requests.quote_ids)
    if absent_ids := sorted(
        each.item_id or "" for each in batch.stored_quotes.values() if each.quote_id not in file_ids
    ):
        print_message(
            f"Warning: an earlier run of this batch priced {format_count(len(absent_ids), 'item')} that this file "
            f"lacks ({format_examples(absent_ids)}). Those quotes stay in the batch."
        )
