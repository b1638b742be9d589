"""The transfer of new quotes and ledger entries into the stored totals.

The totals are computed in a read transaction, so the market is locked only while they are written.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from tldp_pricing.markets.ledger.timeline import read_timeline
from tldp_pricing.markets.ledger.totals import TotalsBuilder
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.store import ledger
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.ledger import EntryKey, TotalsKey
from tldp_pricing.store.writer import Writer

MAX_BATCH_ROWS = 5000
_MIN_BATCH_ROWS = 500
_TARGET_WRITTEN_ROWS = 2000
"""The batch size adapts so that a step writes about this many totals, which bounds the time that quotes wait."""


class _Batch(NamedTuple):
    totals_version: int
    stop_ordinal: int
    last_entry_key: EntryKey | None
    sums_by_key: dict[TotalsKey, list[int]]


class Aggregator:
    """Aggregates the markets of `store`. Concurrent steps, also on other replicas, count every row once."""

    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self._batch_sizes: dict[int, int] = {}

    def run_step(self, market_id: int) -> bool:
        """Aggregate one batch of quotes and one of entries. Return True if another step may find more."""
        batch_size = self._batch_sizes.get(market_id, _TARGET_WRITTEN_ROWS)
        with self._store.begin_read() as connection:
            _, state = read_market_state(connection, market_id)
            ordinals = range(state.ledger.aggregated_ordinal, state.quote_count)
            if not state.quote_count or not (ordinals or ledger.count_entries(connection, market_id, 1)):
                return False
            builder = TotalsBuilder(connection, market_id, read_timeline(connection, market_id, state))
            builder.add_quotes(ordinals[:batch_size])
            entries = builder.add_entries(batch_size)
        last_entry_key = entries[-1].key if entries else None
        stop_ordinal = min(ordinals.start + batch_size, ordinals.stop)
        batch = _Batch(state.ledger.totals_version, stop_ordinal, last_entry_key, builder.build_stored_sums())
        is_saved = self._writer.run_transaction(partial(_save_batch, market_id=market_id, batch=batch))
        is_full = max(len(ordinals), len(entries)) >= batch_size
        if is_full:
            next_size = batch_size * _TARGET_WRITTEN_ROWS // max(len(batch.sums_by_key), 1)
            self._batch_sizes[market_id] = min(max(next_size, _MIN_BATCH_ROWS), MAX_BATCH_ROWS)
        return is_full or not is_saved


@contextmanager
def preserve_totals(market: LockedMarket, ordinals: Collection[int]) -> Iterator[None]:
    """Keep reports constant while the block changes the stored attributes of the quotes with `ordinals`.

    Their rows that are not aggregated yet will be counted with the new attributes, so the difference is stored now.
    """
    connection, ledger_state = market.connection, market.state.ledger
    builder = TotalsBuilder(connection, market.id, read_timeline(connection, market.id, market.state))

    def add_pending_rows(sign: int) -> None:
        for chunk in split_into_chunks(ordinals):
            builder.add_quotes([ordinal for ordinal in chunk if ordinal >= ledger_state.aggregated_ordinal], sign)
            builder.add_entries(None, ordinals=chunk, sign=sign)

    add_pending_rows(+1)
    yield
    add_pending_rows(-1)
    ledger.add_totals(connection, market.id, builder.build_stored_sums())
    ledger_state.totals_version += 1


def _save_batch(transaction: Transaction, *, market_id: int, batch: _Batch) -> bool:
    """Return False, and write nothing, if the totals have changed or the market was deleted since `batch` was read."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        state = locked_markets[market_id].state
        if is_current := state.ledger.totals_version == batch.totals_version and state.quote_count > 0:
            ledger.add_totals(transaction.connection, market_id, batch.sums_by_key)
            if batch.last_entry_key:
                ledger.delete_entries(transaction.connection, market_id, batch.last_entry_key)
            state.ledger.aggregated_ordinal = batch.stop_ordinal
            state.ledger.totals_version += 1
    return is_current
