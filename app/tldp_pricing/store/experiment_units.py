"""Queries on the totals of each experimental unit in each phase of a market."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from tldp_pricing.store.bulk import split_into_chunks, upsert_rows
from tldp_pricing.store.tables import experiment_units

NON_CUSTOMER_PREFIX = "\x1f"
"""Starts the key of a unit that is an item or a covariate's level. No customer id contains it."""


@dataclass(slots=True)
class ExperimentUnit:
    """One unit's totals in one phase. The field order must match the column order."""

    customer_id: str
    """The unit's key: a customer id, or another unit's id after `NON_CUSTOMER_PREFIX`."""
    market_id: int
    experiment_id: int
    """The ordinal at which the phase started."""
    quote_count: int
    profit: float
    control_variate: float | None = None
    """The `control_variate` of the unit's first counted quote."""
    is_duplicate: bool | None = None
    """The customer is linked to another unit of this phase, and is counted there."""


def read_units(
    connection: sa.Connection, market_id: int, experiment_id: int, unit_keys: Collection[str]
) -> dict[str, ExperimentUnit]:
    """Return the units of one phase by key, omitting `unit_keys` that have none."""
    columns = experiment_units.c
    query = sa.select(experiment_units).where(columns.market_id == market_id, columns.experiment_id == experiment_id)
    return {
        row.customer_id: ExperimentUnit(*row)
        for chunk in split_into_chunks(unit_keys)
        for row in connection.execute(query.where(columns.customer_id.in_(chunk))).all()
    }


def read_customer_units(connection: sa.Connection, customer_ids: Collection[str]) -> list[ExperimentUnit]:
    """Return the units of `customer_ids` in every market and phase."""
    query = sa.select(experiment_units).where(experiment_units.c.customer_id.in_(customer_ids))
    return [ExperimentUnit(*row) for row in connection.execute(query).all()]


def save_units(connection: sa.Connection, rows: Collection[ExperimentUnit]) -> None:
    """Insert or update `rows`."""
    upsert_rows(connection, experiment_units, list(rows), ("quote_count", "profit", "is_duplicate"))
