"""One batch of a market on the service, and the terminal output of a command that works on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from tldp_core.offers import compute_key
from tldp_pricing.client import Client, Refused, Unavailable
from tldp_pricing.errors import TldpError
from tldp_pricing.schemas import MAX_BATCH_SIZE, ListedQuote, PriceListColumns

_TIMEOUT_SECONDS = 30.0
_MAX_EXAMPLES = 5
_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Batch:
    """The batch `id` of `market`. `stored_quotes` has the quotes that existed when it was opened, by id."""

    client: Client
    market: str
    id: str
    columns: PriceListColumns
    quote_id_prefix: str
    stored_quotes: dict[str, ListedQuote]

    def compute_quote_id(self, row_key: str) -> str:
        """Return the id of the quote for `row_key`. A rerun must compute the same id, so this must never change."""
        return f"{self.quote_id_prefix}{compute_key(row_key):019}"


@contextmanager
def open_batch(url: str, market: str, batch_id: str) -> Iterator[Batch]:
    """Yield the batch `batch_id` of `market` at `url`. The client's errors in the block are raised as TldpError."""
    try:
        client = Client(url, timeout=_TIMEOUT_SECONDS)
    except ValueError as error:
        raise TldpError(str(error)) from None
    try:
        with client:
            page = client.get_price_list(market, batch_id)
            stored_quotes = list(page.quotes)
            while page.next:
                page = client.get_price_list(market, batch_id, after=page.next)
                stored_quotes += page.quotes
            quotes_by_id = {quote.quote_id: quote for quote in stored_quotes}
            yield Batch(client, market, batch_id, page.columns, page.quote_id_prefix, quotes_by_id)
    except Unavailable as error:
        raise TldpError(f"{error}. Run the same command again: it repeats nothing that was stored") from None
    except Refused as error:
        hint = "; set TLDP_API_KEY to the service's key" if error.status in (401, 403) else ""
        raise TldpError(f"{error.detail}{hint}") from None


def track_chunks(rows: Sequence[_Row], description: str) -> Iterator[Sequence[_Row]]:
    """Yield `rows` in chunks of at most `MAX_BATCH_SIZE`, with a progress bar on stderr."""
    columns = (description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=not rows) as progress:
        task = progress.add_task(description, total=len(rows))
        for start in range(0, len(rows), MAX_BATCH_SIZE):
            yield (chunk := rows[start : start + MAX_BATCH_SIZE])
            progress.advance(task, len(chunk))


def print_message(message: str) -> None:
    """Print `message` to stderr, because stdout is reserved for the price list."""
    typer.echo(message, err=True)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_examples(item_ids: Sequence[str | None]) -> str:
    """Return the first few of `item_ids`, quoted so that control characters in a file cannot reach the terminal."""
    return ", ".join(map(repr, item_ids[:_MAX_EXAMPLES])) + (", ..." if len(item_ids) > _MAX_EXAMPLES else "")
