"""Deletion of a market that is not in the applied config, in transactions short enough to run beside a service."""

import time
from functools import partial

import sqlalchemy as sa

from tldp_pricing.errors import ConflictError, NotFoundError, format_suggestion
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import blobs, customer_links, market_deletion, markets
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.markets import DELETED_NAME_PREFIX, MarketRow
from tldp_pricing.store.migration import lock_schema
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.sources import read_metadata

_ROWS_PER_TRANSACTION = 2000
_TRANSACTION_INTERVAL_SECONDS = 0.05
"""SQLite's write lock has no queue, so a service can acquire it only during this delay."""
_CHUNK_INTERVAL_SECONDS = 0.005
_PENDING_NAME_PREFIX = f"{DELETED_NAME_PREFIX}pending/"
"""Precedes the market's name until its deletion is complete, so that an interrupted deletion can be resumed."""


def find_deletable_market(connection: sa.Connection, name: str) -> MarketRow:
    """Return the inactive or partly deleted market `name`.

    Raises NotFoundError if there is none, and ConflictError if the market is in the applied config.
    """
    rows = {row.name: row for row in markets.read_all_markets(connection)}
    row = markets.find_market(connection, _PENDING_NAME_PREFIX + name) or rows.get(name)
    if row is None:
        raise NotFoundError(f"the store has no market {name!r}; {format_suggestion(name, rows)}")
    if MarketState.from_json(row.state_json).is_active:
        raise ConflictError(f"market {name!r} is in the applied config; remove it from the config and reload first")
    return row


def delete_market(store: Store, writer: Writer, name: str) -> int:
    """Delete the market `name` and return the number of deleted quotes. Raises as `find_deletable_market` does."""
    market_id = writer.run_transaction(partial(_detach_market, name=name))
    total_count = 0
    while quote_count := writer.run_transaction(partial(_delete_next_quotes, market_id=market_id)):
        total_count += quote_count
        time.sleep(_TRANSACTION_INTERVAL_SECONDS)
    while writer.run_transaction(partial(_delete_next_rows, market_id=market_id)):
        time.sleep(_TRANSACTION_INTERVAL_SECONDS)
    while blobs.delete_next_chunk(store, writer):
        time.sleep(_CHUNK_INTERVAL_SECONDS)
    return total_count


def _detach_market(transaction: Transaction, *, name: str) -> int:
    """Hide the market from configs and replicas, reset its state, and return its id."""
    connection = transaction.connection
    lock_schema(connection)  # A concurrent config could activate the market again.
    market_id = find_deletable_market(connection, name).id
    dependent_ids = {
        row.id
        for row in markets.read_all_markets(connection)
        if any(each.origin and each.origin.market == name for each in read_metadata(connection, row.id))
    }
    with lock_markets(transaction, {market_id, *dependent_ids}) as locked_markets:
        for dependent_id in dependent_ids:
            locked_markets[dependent_id].state.revision += 1  # The rebuild discards its copy of the market's rows.
        markets.rename_market(connection, market_id, _PENDING_NAME_PREFIX + name)
        locked_markets[market_id].state = _create_empty_state(locked_markets[market_id].state)
    return market_id


def _delete_next_quotes(transaction: Transaction, *, market_id: int) -> int:
    """Delete one chunk of quotes, and return its size."""
    customer_links.lock_links(transaction.connection)
    with lock_markets(transaction, [market_id]):
        return market_deletion.delete_oldest_quotes(transaction.connection, market_id, _ROWS_PER_TRANSACTION)


def _delete_next_rows(transaction: Transaction, *, market_id: int) -> int:
    """Delete one chunk of the other rows, and return its size. If there are none, complete the deletion."""
    connection = transaction.connection
    with lock_markets(transaction, [market_id]) as locked_markets:
        row_count = market_deletion.delete_other_rows(connection, market_id, _ROWS_PER_TRANSACTION)
        if not row_count:
            markets.rename_market(connection, market_id, f"{DELETED_NAME_PREFIX}{market_id}")
            locked_markets[market_id].state = _create_empty_state(locked_markets[market_id].state)
    return row_count


def _create_empty_state(state: MarketState) -> MarketState:
    """The new `snapshot_version` makes the result of a running training job obsolete."""
    return MarketState(
        is_active=False, definition_version=state.definition_version, snapshot_version=state.snapshot_version + 1
    )
