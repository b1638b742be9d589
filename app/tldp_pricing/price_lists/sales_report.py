"""Reports the sales in a file as feedback on the quotes of a batch."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.client import Feedback
from tldp_pricing.config.text import normalize_text
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.errors import TldpError
from tldp_pricing.price_lists.batch import Batch, format_count, format_examples, print_message, track_chunks
from tldp_pricing.price_lists.item_file import FileOptions, ItemFile, join_row_keys, to_optional_numbers
from tldp_pricing.schemas import MAX_AMOUNT, PRICE_LIST_ID_PREFIX, ListedQuote

MissingAction = Literal["zero", "void"]

_BLANK_HINT = "write 0 where nothing was sold"
_PRICE_TOLERANCE = 0.005
_SUM_DECIMALS = 9


@dataclass(frozen=True)
class _Matches:
    """The rows of a file, matched to the quotes of a batch.

    Attributes:
        rows_by_quote: The row indices of each quote id that the file has.
        unknown_items: The item id of each row that matches no quote.
        missing_quotes: The quotes that have no row, no feedback and no row with a similar item id.
    """

    rows_by_quote: dict[str, list[int]]
    unknown_items: list[str]
    missing_quotes: list[ListedQuote]


def report_sales(batch: Batch, options: FileOptions, missing_action: MissingAction | None, *, amend: bool) -> None:
    """Send the sales in the file of `options` as feedback on `batch`, and print a summary.

    `missing_action` applies to the quotes that the file omits, and `amend` replaces earlier feedback. Raises
    TldpError before sending if the file is unusable, and afterwards if some rows were not recorded.
    """
    if not batch.stored_quotes:
        raise TldpError(
            f"market {batch.market!r} has no quote in batch {batch.id!r}; pass the --batch-id of the `tldp quote` run"
        )
    file, failures = ItemFile(options, batch.columns), dict[int, str]()
    with prefix_errors(options.path):
        matches = _match_rows(file, batch, failures)
        measures = _read_measures(file, batch)
        file.rows.require_majority_kept()
        _warn_about_other_prices(file, batch, matches)
        file.print_notes()
        feedback = _build_feedback(file, batch, matches, measures, failures, amend=amend)
        status_counts: Counter[str] = Counter()
        for chunk in track_chunks(feedback, "Reporting"):
            for sent, receipt in zip(chunk, batch.client.feedback_batch(chunk), strict=True):
                if cause := _find_conflict(sent, receipt.status, batch.stored_quotes[sent.quote_id]):
                    failures[matches.rows_by_quote[sent.quote_id][0]] = cause
                    continue
                if receipt.warnings and not status_counts["warning"]:
                    print_message(f"Warning: {receipt.warnings[0]}")
                status_counts.update([receipt.status, *["warning"] * bool(receipt.warnings)])
        _print_summary(matches, status_counts)
        _close_missing_quotes(
            batch, matches.missing_quotes, missing_action, has_invalid_rows=not file.rows.keep_mask.all()
        )
        file.raise_for_failures(failures, "were not recorded")


def _identify_rows(file: ItemFile, batch: Batch) -> tuple[list[str], list[str]]:
    """Return each row's item id and quote id."""
    # A price list's own quote ids survive a spreadsheet that rewrites the item 007 as 7, or rounds a barcode.
    column_name = file.find_column("quote_id")
    texts = file.read_text(column_name) if column_name else [None] * file.table.frame.height
    listed_ids = [text if text and text.startswith(PRICE_LIST_ID_PREFIX) else "" for text in texts]
    if all(quote_id in batch.stored_quotes for quote_id in listed_ids):
        return [batch.stored_quotes[quote_id].item_id or "" for quote_id in listed_ids], listed_ids
    item_ids = file.read_item_ids()
    row_keys = join_row_keys(item_ids, file.read_key_values())
    return item_ids, [each or batch.compute_quote_id(key) for each, key in zip(listed_ids, row_keys, strict=True)]


def _match_rows(file: ItemFile, batch: Batch, failures: dict[int, str]) -> _Matches:
    item_ids, quote_ids = _identify_rows(file, batch)
    rows_by_quote: dict[str, list[int]] = {}
    unknown_indices = []
    for index, quote_id in enumerate(quote_ids):
        if quote_id in batch.stored_quotes:
            rows_by_quote.setdefault(quote_id, []).append(index)
        elif file.rows.keep_mask[index]:
            unknown_indices.append(index)
    absent_quotes = [quote for quote in batch.stored_quotes.values() if quote.quote_id not in rows_by_quote]
    absent_quotes.sort(key=lambda quote: quote.item_id or "")
    if not rows_by_quote:
        raise TldpError(
            f"no row matches a quote of batch {batch.id!r}. The file has {format_examples(item_ids)}, and the batch "
            f"has {format_examples([quote.item_id for quote in absent_quotes])}; pass the --batch-id and any --key "
            "of the `tldp quote` run"
        )
    similar_ids = {_simplify_id(quote.item_id): quote.item_id for quote in absent_quotes}
    for index in unknown_indices:
        if (similar_id := similar_ids.get(_simplify_id(item_ids[index]))) not in (None, item_ids[index]):
            failures[index] = f"the batch has no item {item_ids[index]!r}, but has {similar_id!r}; correct the id"
    misspelled_ids = {_simplify_id(item_ids[index]) for index in failures}
    missing_quotes = [
        quote
        for quote in absent_quotes
        if quote.revenue is None and not quote.is_void and _simplify_id(quote.item_id) not in misspelled_ids
    ]
    return _Matches(rows_by_quote, [item_ids[each] for each in unknown_indices if each not in failures], missing_quotes)


def _simplify_id(item_id: str | None) -> str:
    """Return `item_id` without what a spreadsheet or a typist may change: case, digit groups and outer zeros."""
    text = re.sub("[ ,'’]", "", normalize_text(item_id or "")).lstrip("0")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _read_measures(file: ItemFile, batch: Batch) -> dict[str, FloatArray]:
    """Return those of the fields `units`, `revenue` and `profit` that the file has."""
    columns, measures = batch.columns, {}
    if column_name := file.find_field("units"):
        measures["units"] = file.rows.read_numbers(column_name, _BLANK_HINT)
    if column_name := file.find_field("revenue"):
        is_optional = bool(measures) and columns.outcome != "revenue"
        measures["revenue"] = file.read_amounts(column_name, None if is_optional else _BLANK_HINT)
    elif columns.outcome == "revenue":
        file.require_column("the outcome of a revenue market", "revenue", columns.source_fields.get("revenue"))
    elif not measures:
        names = [columns.source_fields.get(key) for key in ("units", "revenue", "sold")]
        column_name = file.require_column("the sales", "units", "revenue", *names)
        if columns.sold_values:
            measures["units"] = file.table.match_rows(column_name, columns.sold_values).astype(np.float64)
        else:
            measures["units"] = file.rows.read_sold_flags(column_name, _BLANK_HINT)
    if column_name := file.find_field("profit"):
        measures["profit"] = file.read_amounts(column_name)
    return measures


def _warn_about_other_prices(file: ItemFile, batch: Batch, matches: _Matches) -> None:
    if not (column_name := file.find_field("price")) or batch.columns.is_source_converted:
        return
    prices = file.table.parse_numbers(column_name) * (file.options.price_scale or 1)
    quotes = [(batch.stored_quotes[quote_id], prices[rows[0]]) for quote_id, rows in matches.rows_by_quote.items()]
    item_ids = [
        quote.item_id
        for quote, price in quotes
        if min(abs(price - quote.price), abs(price - quote.charged_price)) > _PRICE_TOLERANCE * abs(quote.price)
    ]
    if item_ids:
        print_message(
            f"Warning: column {column_name!r} differs from the quoted price for {format_count(len(item_ids), 'item')} "
            f"({format_examples(item_ids)}). The model trains on the quoted price, so void a quote that was not used."
        )


def _build_feedback(
    file: ItemFile,
    batch: Batch,
    matches: _Matches,
    measures: dict[str, FloatArray],
    failures: dict[int, str],
    *,
    amend: bool,
) -> list[Feedback]:
    """Return the totals of each quote. A quote with an invalid row has no total, because it would be too low."""
    feedback, matrix = [], np.column_stack(list(measures.values()))
    for quote_id, indices in matches.rows_by_quote.items():
        quote = batch.stored_quotes[quote_id]
        if not (is_valid := file.rows.keep_mask[indices]).all():
            cause = f"another row of the item {quote.item_id!r} is invalid"
            failures.update((index, cause) for index, is_kept in zip(indices, is_valid, strict=True) if is_kept)
            continue
        totals = dict(zip(measures, to_optional_numbers(matrix[indices].sum(axis=0).round(_SUM_DECIMALS)), strict=True))
        units, revenue, profit = (totals.get(field) for field in ("units", "revenue", "profit"))
        if revenue is None:
            revenue = round((units or 0) * quote.charged_price, _SUM_DECIMALS)
        if (units or 0) < 0 or (revenue < 0 and batch.columns.outcome != "revenue"):
            failures[indices[0]] = f"the sales of the item {quote.item_id!r} are below 0; omit returns of earlier sales"
        elif max(abs(revenue), units or 0, abs(profit or 0)) > MAX_AMOUNT:
            failures[indices[0]] = f"the sales of the item {quote.item_id!r} are beyond {MAX_AMOUNT:g}"
        else:
            feedback.append(Feedback(quote_id=quote_id, revenue=revenue, units=units, profit=profit, amend=amend))
    return feedback


def _find_conflict(sent: Feedback, status: str, quote: ListedQuote) -> str | None:
    """Return why `sent` was not recorded, or None if the service has its values."""
    if quote.is_void or status == "unknown":
        return f"the quote of the item {quote.item_id!r} was voided or deleted"
    # The service compares only the revenue of repeated feedback.
    has_other_units = sent.revenue == quote.revenue and None not in (sent.units, quote.units)
    if status == "conflict" or (status == "duplicate" and has_other_units and sent.units != quote.units):
        return f"the item {quote.item_id!r} was already reported with other sales; to replace them, add --amend"
    return None


def _print_summary(matches: _Matches, status_counts: Counter[str]) -> None:
    labels = {"recorded": "new", "late": "new but late", "amended": "amended", "duplicate": "already reported"}
    details = ", ".join(
        f"{status_counts[status]:,} {label}" for status, label in labels.items() if status_counts[status]
    )
    total = sum(status_counts[status] for status in labels)
    print_message(f"Reported the sales of {format_count(total, 'item')}{f': {details}' if details else ''}.")
    if summed_count := sum(len(indices) > 1 for indices in matches.rows_by_quote.values()):
        print_message(f"Added up the rows of {format_count(summed_count, 'item')} with more than one row.")
    if item_ids := list(dict.fromkeys(matches.unknown_items)):
        print_message(
            f"Ignored {format_count(len(item_ids), 'item')} that the batch lacks: {format_examples(item_ids)}."
        )


def _close_missing_quotes(
    batch: Batch, quotes: list[ListedQuote], action: MissingAction | None, *, has_invalid_rows: bool
) -> None:
    if not quotes:
        return
    if action and has_invalid_rows:
        result = "--missing was not applied, because an invalid row may contain their sales."
    elif action == "zero":
        for chunk in track_chunks(quotes, "Reporting zeros"):
            batch.client.feedback_batch([Feedback(quote_id=quote.quote_id, revenue=0.0, units=0.0) for quote in chunk])
        result = "They were reported as 0 sold."
    elif action == "void":
        for chunk in track_chunks(quotes, "Voiding"):
            for quote in chunk:
                batch.client.void(quote.quote_id)
        result = "They were voided."
    else:
        default = "count as 0 sold" if batch.columns.silence == "no_sale" else "are excluded from training"
        result = (
            f"Unless reported, they {default} at expiry. Add --missing zero if they sold nothing, or --missing void "
            "if they were not on sale."
        )
    examples = format_examples([quote.item_id for quote in quotes])
    print_message(f"The file lacks {format_count(len(quotes), 'item')} of the batch ({examples}). {result}")
