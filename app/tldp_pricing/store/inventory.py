"""Queries on inventory entries and their checkpoints. Writes require the market's lock."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.key_lists import match_keys, select_by_keys
from tldp_pricing.store.tables import inventory, inventory_checkpoints

MAX_CHECKPOINTS = 256
"""An entry keeps its latest checkpoints, in a ring of this size."""

_columns, _checkpoint_columns = inventory.c, inventory_checkpoints.c
_SELECT_ENTRIES = sa.select(inventory).where(
    _columns.market_id == sa.bindparam("market_id"), match_keys(_columns.item_id)
)
_ENTRY_VALUE_COLUMNS = tuple(column.name for column in _columns if not column.primary_key)
_CHECKPOINT_VALUE_COLUMNS = tuple(column.name for column in _checkpoint_columns if not column.primary_key)


@dataclass(slots=True)
class InventoryRow:
    """A row of the `inventory` table, in column order. `item_id` is empty for the quotes without an item."""

    market_id: int
    item_id: str
    units: float
    """Negative if more units were sold than counted."""
    expires_at: float
    counted_at: float
    """The time at which the entry was last posted."""
    expected_quote_count: float | None = None
    """As posted at `counted_at`."""
    quotes_since_count: int = 0
    min_created_at: float = 0.0
    """An earlier quote drew on units that have expired."""
    period: int = 0
    """Incremented when an expired or sold-out entry is restocked, which restarts `quote_count`."""
    quote_count: int = 0
    first_quote_at: float | None = None
    last_quote_at: float | None = None
    previous_quote_rate: float | None = None
    """The quotes per second in the latest earlier period."""
    committed_units: float = 0.0
    """The expected sales of the open quotes, as of `last_quote_at`."""
    checkpoint_count: int = 0
    sampled_at: float = 0.0
    """The time of the latest checkpoint that refers to a quote."""
    sampled_quote_count: int = 0
    bid_price: float | None = None
    """This field and the next two are the latest plan since `counted_at`."""
    expected_units_left: float | None = None
    expected_sell_out_at: float | None = None
    planned_at: float | None = None
    planned_units: float | None = None
    """The units that were available at `planned_at`. In a `purchase` market, they are counted in sales."""
    plan_key: int | None = None
    """A hash of the plan's other inputs. A quote with another key needs a new plan."""


@dataclass(slots=True)
class CheckpointRow:
    """A row of `inventory_checkpoints`: an entry's state at `recorded_at`, just before the quote with `ordinal`."""

    market_id: int
    item_id: str
    ring_index: int
    sequence_number: int
    period: int
    recorded_at: float
    expires_at: float
    units: float
    quote_count: int
    ordinal: int | None


def read_entries(connection: sa.Connection, market_id: int, item_ids: Collection[str]) -> list[InventoryRow]:
    """Return the entries of those `item_ids` that have one."""
    return [InventoryRow(*row) for row in select_by_keys(connection, _SELECT_ENTRIES, item_ids, market_id=market_id)]


def list_entries(connection: sa.Connection, market_id: int, after: str | None, max_rows: int) -> list[InventoryRow]:
    """Return up to `max_rows` entries whose `item_id` follows `after`, in the database's order of ids."""
    query = sa.select(inventory).where(_columns.market_id == market_id).order_by(_columns.item_id).limit(max_rows)
    rows = connection.execute(query if after is None else query.where(_columns.item_id > after)).all()
    return [InventoryRow(*row) for row in rows]


def sample_item_ids(connection: sa.Connection, market_id: int, now: float, max_count: int) -> set[str]:
    """Return the ids of the `max_count` entries that expired last, and of the `max_count` that were quoted last."""
    query = sa.select(_columns.item_id).where(_columns.market_id == market_id, _columns.last_quote_at.is_not(None))
    queries = (
        query.where(_columns.expires_at <= now).order_by(_columns.expires_at.desc(), _columns.item_id),
        query.order_by(_columns.last_quote_at.desc(), _columns.item_id),
    )
    return {item_id for each in queries for item_id in connection.execute(each.limit(max_count)).scalars()}


def read_checkpoints(connection: sa.Connection, market_id: int, item_ids: Collection[str]) -> list[CheckpointRow]:
    """Return the checkpoints of `item_ids`, by item and then oldest first."""
    query = sa.select(inventory_checkpoints).where(
        _checkpoint_columns.market_id == market_id, _checkpoint_columns.item_id.in_(item_ids)
    )
    rows = [CheckpointRow(*row) for row in connection.execute(query).all()]
    return sorted(rows, key=lambda row: (row.item_id, row.sequence_number))


def save_entries(
    connection: sa.Connection, entries: Sequence[InventoryRow], checkpoints: Sequence[CheckpointRow]
) -> None:
    """Insert or update `entries` and `checkpoints`, which must have distinct primary keys."""
    upsert_rows(connection, inventory, entries, _ENTRY_VALUE_COLUMNS)
    upsert_rows(connection, inventory_checkpoints, checkpoints, _CHECKPOINT_VALUE_COLUMNS)
