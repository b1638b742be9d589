"""The transfer of items and list prices from a market's sources to its `items` table, in short transactions."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from tldp_pricing.errors import TldpError
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.markets.state import LEASE_SECONDS, MarketState
from tldp_pricing.schemas import MAX_ITEMS
from tldp_pricing.store import items
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.items import ItemRow
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.sources import SourceMetadata, StoredSource, read_metadata

_ITEMS_PER_BATCH = 500


class ItemImport(NamedTuple):
    """The `batches` of a market, of which the first was saved with `snapshot_version`."""

    market_id: int
    snapshot_version: int
    batches: Sequence[str]


def plan_item_batches(
    connection: sa.Connection, market_id: int, state: MarketState, stored_sources: Sequence[StoredSource]
) -> list[str]:
    """Return the writes that make the items of `market_id` reflect `stored_sources`, which will replace its sources.

    A batch is JSON, because unpickling an object per item would hold the serving process's GIL. An item's list price
    is that of its first source, among the market's own sources if it is in any. Raises `TldpError` if the market
    would have more than `MAX_ITEMS` items.
    """
    new_contents = _list_contents(source.metadata for source in stored_sources)
    if not state.has_pending_items and _list_contents(read_metadata(connection, market_id)) == new_contents:
        return []
    rows: dict[str, ItemRow] = {}
    for source in sorted(stored_sources, key=lambda source: not source.metadata.is_target_history):
        if (source_items := source.read_items()) is None:
            continue
        columns = source_items.ids, source_items.list_prices.tolist(), source_items.row_counts.tolist()
        for item_id, list_price, row_count in zip(*columns, strict=True):
            row = rows.setdefault(item_id, ItemRow(market_id, item_id))
            row.source_row_count += row_count
            if row.source_list_price is None and 0 < list_price < math.inf:
                row.source_list_price = list_price
    other_items = [each for each in items.read_item_origins(connection, market_id) if each.item_id not in rows]
    if (item_count := len(rows) + sum(each.is_quoted for each in other_items)) > MAX_ITEMS:
        raise TldpError(
            f"a market would have {item_count:,} items from its quotes and its sources "
            f"({', '.join(repr(source.metadata.name) for source in stored_sources)}), and the maximum is "
            f"{MAX_ITEMS:,}; split it into several markets"
        )
    entries: list[tuple[str, tuple[float | None, int] | None]]
    entries = [(item_id, (rows[item_id].source_list_price, rows[item_id].source_row_count)) for item_id in sorted(rows)]
    entries += [(each.item_id, None) for each in other_items if each.is_in_sources or not each.is_quoted]
    return [to_json(dict(batch)).decode() for batch in split_into_chunks(entries, _ITEMS_PER_BATCH)]


def import_batch(market: LockedMarket, batches: Sequence[str], index: int) -> None:
    """Write `batches[index]`, if it exists.

    Until the last batch, the market holds the training lease. If the process exits, the lease expires, and a rebuild
    plans the import again.
    """
    state = market.state
    if index < len(batches):
        state.add_items(items.update_source_items(market.connection, market.id, from_json(batches[index])))
    state.has_pending_items = index + 1 < len(batches)
    if len(batches) > 1:
        state.lease_expires_at = market.real_time + LEASE_SECONDS if state.has_pending_items else 0.0


def import_remaining_batches(writer: Writer, item_import: ItemImport) -> None:
    """Write the batches after the first, one per transaction. Stop if the market gets another snapshot version."""
    market_id, snapshot_version, batches = item_import

    def import_if_current(transaction: Transaction, index: int) -> bool:
        with lock_markets(transaction, [market_id]) as locked_markets:
            market = locked_markets[market_id]
            if is_current := market.state.snapshot_version == snapshot_version:
                import_batch(market, batches, index)
        return is_current

    for index in range(1, len(batches)):
        if not writer.run_transaction(partial(import_if_current, index=index)):
            return


def _list_contents(source_metadata: Iterable[SourceMetadata]) -> list[tuple[str, bool]]:
    return [(metadata.digest, metadata.is_target_history) for metadata in source_metadata]
