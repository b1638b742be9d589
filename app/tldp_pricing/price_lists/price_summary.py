"""The summary of a price list: how many prices moved, which moved most, and the service's warnings."""

import heapq
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tldp_pricing.client import Quote
from tldp_pricing.price_lists.batch import format_count, format_examples, print_message

_MAX_LISTED_CHANGES = 10
_MAX_LISTED_WARNINGS = 5
_SHORT_WINDOW = timedelta(hours=12)


def print_price_summary(item_ids: Sequence[str], quotes: Sequence[Quote]) -> None:
    """Print how `quotes`, one for each of `item_ids`, differ from each item's previous price or else its list price."""
    changes = [
        (item_id, reference, quote.price, quote.price / reference - 1)
        for item_id, quote in zip(item_ids, quotes, strict=True)
        if (reference := quote.previous_price or quote.list_price)
    ]
    up_count, down_count = sum(each[3] > 0 for each in changes), sum(each[3] < 0 for each in changes)
    reasons = ", ".join(f"{count:,} {name}" for name, count in Counter(each.reason for each in quotes).most_common())
    movement = f": {up_count:,} up, {down_count:,} down, {len(changes) - up_count - down_count:,} unchanged"
    print_message(f"Priced {format_count(len(quotes), 'item')} ({reasons}){movement if changes else ''}.")
    if up_count or down_count:
        columns = (Column(name, justify="right") for name in ("Before", "Price", "Change"))
        table = Table("Item", *columns, title="Largest changes", title_justify="left", box=None)
        for item_id, reference, price, change in heapq.nlargest(_MAX_LISTED_CHANGES, changes, lambda row: abs(row[3])):
            if change:
                table.add_row(Text(item_id), f"{reference:,.15g}", f"{price:,.15g}", f"{change:+.1%}")
        Console(stderr=True).print(table)
    _print_warnings(item_ids, quotes)


def _print_warnings(item_ids: Sequence[str], quotes: Sequence[Quote]) -> None:
    groups: dict[str, tuple[str, list[str]]] = {}
    for item_id, quote in zip(item_ids, quotes, strict=True):
        for warning in quote.warnings:
            # Warnings that differ only in their values are one group.
            groups.setdefault(re.sub(r"'.*'|[\d.]+", "", warning), (warning, []))[1].append(item_id)
    for warning, ids in heapq.nlargest(_MAX_LISTED_WARNINGS, groups.values(), lambda group: len(group[1])):
        print_message(f"Warning for {format_count(len(ids), 'item')} ({format_examples(ids)}): {warning}")
    expires_at = max(quote.expires_at for quote in quotes)
    if timedelta(0) < expires_at - datetime.now(UTC) < _SHORT_WINDOW:
        print_message(
            f"Warning: these quotes expire at {expires_at:%Y-%m-%d %H:%M} UTC, and later sales reports count as late. "
            'Set the market\'s window to cover the sales period and its report, such as window = "10d".'
        )
