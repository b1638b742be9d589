"""Queries on the ended phases of a market's holdout experiment. The current phase is in the market's state."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.tables import definitions, phases


@dataclass(slots=True)
class PhaseRow:
    """A row of the `phases` table. It covers the quotes with `start_ordinal <= ordinal < stop_ordinal`."""

    market_id: int
    phase_index: int
    start_ordinal: int
    stop_ordinal: int
    started_at: float
    ended_at: float
    end_reason: str
    baseline_price: float | None
    experiment_json: str
    """The serialized `HoldoutExperiment`, which late outcomes continue to update."""


def save_phases(connection: sa.Connection, rows: Sequence[PhaseRow]) -> None:
    """Insert `rows`, or update their `experiment_json`. The caller must hold the market's lock."""
    upsert_rows(connection, phases, rows, ("experiment_json",))


def read_phases(connection: sa.Connection, market_id: int) -> list[PhaseRow]:
    """Return the ended phases of `market_id`, oldest first."""
    query = sa.select(phases).where(phases.c.market_id == market_id).order_by(phases.c.phase_index)
    return [PhaseRow(*row) for row in connection.execute(query).all()]


def find_phase(connection: sa.Connection, market_id: int, ordinal: int) -> PhaseRow | None:
    """Return the ended phase of `market_id` that contains the quote `ordinal`, or None."""
    query = sa.select(phases).where(
        phases.c.market_id == market_id, phases.c.start_ordinal <= ordinal, phases.c.stop_ordinal > ordinal
    )
    row = connection.execute(query).first()
    return PhaseRow(*row) if row else None


def read_definition_bodies(connection: sa.Connection, market_id: int) -> list[tuple[float, str]]:
    """Return the Unix creation time and the JSON body of each definition of `market_id`, newest first."""
    columns = definitions.c
    query = sa.select(columns.created_at, columns.body).where(columns.market_id == market_id)
    return [(row.created_at, row.body) for row in connection.execute(query.order_by(columns.version.desc())).all()]
