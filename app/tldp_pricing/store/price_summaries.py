"""Queries on the summaries that explain prices. One covers its snapshot version and those up to the next summary."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.tables import price_summaries

_columns = price_summaries.c


def save_summary(connection: sa.Connection, market_id: int, snapshot_version: int, body: str, now: float) -> None:
    """Store `body` for the models of `market_id` from `snapshot_version` on, unless it equals the latest summary."""
    query = sa.select(_columns.body).where(_columns.market_id == market_id).order_by(_columns.snapshot_version.desc())
    if connection.execute(query.limit(1)).scalar() != body:
        row = {"market_id": market_id, "snapshot_version": snapshot_version, "created_at": now, "body": body}
        connection.execute(sa.insert(price_summaries), row)


def list_summary_versions(
    connection: sa.Connection, market_id: int, min_version: int, max_version: int
) -> Sequence[int]:
    """Return the versions of the summaries that cover `min_version` to `max_version` inclusive, ascending."""
    first_version = _find_last_version(connection, market_id, _columns.snapshot_version <= min_version)
    query = sa.select(_columns.snapshot_version).where(
        _columns.market_id == market_id, _columns.snapshot_version.between(first_version, max_version)
    )
    return connection.execute(query.order_by(_columns.snapshot_version)).scalars().all()


def read_summaries(connection: sa.Connection, market_id: int, versions: Collection[int]) -> dict[int, str]:
    """Return the body of each of `versions` that exists."""
    query = sa.select(_columns.snapshot_version, _columns.body).where(_columns.market_id == market_id)
    return {
        version: body
        for chunk in split_into_chunks(versions)
        for version, body in connection.execute(query.where(_columns.snapshot_version.in_(chunk)))
    }


def delete_replaced_summaries(connection: sa.Connection, market_id: int, timestamp: float) -> None:
    """Delete the summaries of `market_id` that a later one had replaced before the Unix time `timestamp`."""
    first_version = _find_last_version(connection, market_id, _columns.created_at < timestamp)
    connection.execute(
        sa.delete(price_summaries).where(_columns.market_id == market_id, _columns.snapshot_version < first_version)
    )


def _find_last_version(connection: sa.Connection, market_id: int, condition: sa.ColumnElement[bool]) -> int:
    query = sa.select(sa.func.max(_columns.snapshot_version)).where(_columns.market_id == market_id, condition)
    return connection.execute(query).scalar() or 0
