"""Queries on the data behind period reports. Writes require the market's lock.

`ledger_entries` is a queue of changes to the sales, units, revenue and profit of quotes. Aggregation moves its rows,
and the counts of new quotes, into `report_totals`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.tables import definitions, ledger_entries, quotes, report_totals

SUM_COLUMNS = (
    "quote_count",
    "sale_count",
    *(f"{amount}_{part}" for amount in ("revenue", "profit", "units") for part in ("whole", "fraction")),
)
"""An amount is a whole number plus a fixed-point fraction, so that sums are exact in any order."""

EntryKey = tuple[int, int]
"""The `market_version` and `ordinal` of a ledger entry."""

_entries, _quotes, _totals = ledger_entries.c, quotes.c, report_totals.c


@dataclass(slots=True)
class LedgerEntry:
    """The net change to one quote in one transaction. The field order must match the column order."""

    market_id: int
    market_version: int
    ordinal: int
    reported_at: float
    sale_count: int = 0
    revenue: float = 0.0
    profit: float = 0.0
    units: float = 0.0

    @property
    def key(self) -> EntryKey:
        return self.market_version, self.ordinal


class TotalsKey(NamedTuple):
    """The primary key of `report_totals` within a market. `first_day` is in days since 1970-01-01."""

    dimension: str
    is_monthly: bool
    first_day: int
    value: str


class QuoteAttributes(NamedTuple):
    """The values by which reports group a set of quotes, as one list per column."""

    reasons: Sequence[str]
    item_ids: Sequence[str]
    """Empty strings for quotes without an item."""
    arms: Sequence[str]
    """`1` for the holdout arm or `0` for the treatment arm, followed by `model_version`; else an empty string."""
    covariates_json: str
    """The covariates as a JSON array of objects."""


_ATTRIBUTE_COLUMNS = (
    _quotes.reason,
    sa.func.coalesce(_quotes.item_id, ""),
    sa.case(
        (_quotes.held_out, "1" + _quotes.model_version), (~_quotes.held_out, "0" + _quotes.model_version), else_=""
    ),
    sa.func.coalesce(_quotes.covariates, "{}"),
)


def insert_entries(connection: sa.Connection, entries: Sequence[LedgerEntry]) -> None:
    """Insert `entries`."""
    upsert_rows(connection, ledger_entries, entries)


def read_entries(
    connection: sa.Connection, market_id: int, max_rows: int | None, ordinals: Collection[int] | None = None
) -> tuple[list[LedgerEntry], QuoteAttributes]:
    """Return the first `max_rows` entries in key order, with their quotes' attributes. `ordinals` is a filter."""
    is_entry_quote = (_quotes.market_id == _entries.market_id) & (_quotes.ordinal == _entries.ordinal)
    # The outer join makes SQLite scan the entries, not the quotes.
    query = sa.select(ledger_entries, *_ATTRIBUTE_COLUMNS).join_from(
        ledger_entries, quotes, is_entry_quote, isouter=True
    )
    query = query.where(_entries.market_id == market_id).order_by(_entries.market_version, _entries.ordinal)
    if ordinals is not None:
        query = query.where(_entries.ordinal.in_(ordinals))
    rows = connection.execute(query.limit(max_rows)).all()
    if not rows:
        return [], QuoteAttributes((), (), (), "[]")
    *entry_columns, reasons, item_ids, arms, documents = zip(*rows, strict=True)
    attributes = QuoteAttributes(reasons, item_ids, arms, f"[{','.join(documents)}]")
    return list(map(LedgerEntry, *entry_columns)), attributes


def count_entries(connection: sa.Connection, market_id: int, max_count: int) -> int:
    """Return the number of entries of `market_id`, or `max_count` if there are more."""
    rows = sa.select(_entries.ordinal).where(_entries.market_id == market_id).limit(max_count).subquery()
    return connection.execute(sa.select(sa.func.count()).select_from(rows)).scalar_one()


def find_min_entry_ordinal(connection: sa.Connection, market_id: int) -> int | None:
    """Return the lowest ordinal that has an entry, or None."""
    return connection.execute(sa.select(sa.func.min(_entries.ordinal)).where(_entries.market_id == market_id)).scalar()


def delete_entries(connection: sa.Connection, market_id: int, last_key: EntryKey) -> None:
    """Delete the entries of `market_id` up to and including `last_key`."""
    is_covered = sa.tuple_(_entries.market_version, _entries.ordinal) <= last_key
    connection.execute(sa.delete(ledger_entries).where(_entries.market_id == market_id, is_covered))


def read_quote_attributes(
    connection: sa.Connection, market_id: int, ordinals: Collection[int]
) -> tuple[list[str], QuoteAttributes]:
    """Return the creation times, as text in whole Unix seconds, and the attributes of the quotes with `ordinals`.

    The query returns one row of concatenated columns, because fetching a row releases the GIL.
    """
    created_at = sa.func.floor(_quotes.created_at) if connection.dialect.name == "postgresql" else _quotes.created_at
    *text_columns, covariates = sa.cast(sa.cast(created_at, sa.BigInteger), sa.Text), *_ATTRIBUTE_COLUMNS
    query = sa.select(
        *(sa.func.aggregate_strings(column, "\n") for column in text_columns),
        sa.func.aggregate_strings(covariates, ","),
    ).where(_quotes.market_id == market_id)
    if isinstance(ordinals, range):
        query = query.where(_quotes.ordinal >= ordinals.start, _quotes.ordinal < ordinals.stop)
    else:
        query = query.where(_quotes.ordinal.in_(ordinals))
    *texts, documents = connection.execute(query).one()
    timestamps, reasons, item_ids, arms = ([] if documents is None else text.split("\n") for text in texts)
    return timestamps, QuoteAttributes(reasons, item_ids, arms, f"[{documents or ''}]")


def add_totals(connection: sa.Connection, market_id: int, sums_by_key: dict[TotalsKey, list[int]]) -> None:
    """Add each list of `sums_by_key`, which has the order of `SUM_COLUMNS`, to its row of `report_totals`."""
    rows = [
        _TotalsRow(
            market_id, *key, sums[0], sums[1], float(sums[2]), sums[3], float(sums[4]), sums[5], float(sums[6]), sums[7]
        )
        for key, sums in sorted(sums_by_key.items())
    ]
    upsert_rows(connection, report_totals, rows, SUM_COLUMNS, is_increment=True)


def read_totals(
    connection: sa.Connection, market_id: int, dimension: str, days: range, *, is_monthly: bool, by_day: bool
) -> Sequence[Any]:
    """Return `first_day` (0 unless `by_day`), `value` and `SUM_COLUMNS`, summed over periods starting in `days`."""
    group_columns = (_totals.first_day, _totals.value) if by_day else (_totals.value,)
    query = sa.select(
        _totals.first_day if by_day else sa.literal_column("0"),
        _totals.value,
        *(sa.func.sum(_totals[name]) for name in SUM_COLUMNS),
    ).where(
        _totals.market_id == market_id,
        _totals.dimension == dimension,
        _totals.is_monthly == is_monthly,
        _totals.first_day >= days.start,
        _totals.first_day < days.stop,
    )
    return connection.execute(query.group_by(*group_columns)).all()


def read_definition_times(connection: sa.Connection, market_id: int) -> Sequence[float]:
    """Return the Unix creation time of each definition of `market_id`, in version order."""
    query = sa.select(definitions.c.created_at).where(definitions.c.market_id == market_id)
    return connection.execute(query.order_by(definitions.c.version)).scalars().all()


@dataclass(slots=True)
class _TotalsRow:
    market_id: int
    dimension: str
    is_monthly: bool
    first_day: int
    value: str
    quote_count: int
    sale_count: int
    revenue_whole: float
    revenue_fraction: int
    profit_whole: float
    profit_fraction: int
    units_whole: float
    units_fraction: int
