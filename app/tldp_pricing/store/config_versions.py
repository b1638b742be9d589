"""Queries on the history of applied configs. Versions are numbered from 1."""

from collections.abc import Sequence

import sqlalchemy as sa

from tldp_pricing.store.tables import config_versions

MAX_VERSION_NUMBER = 2**31 - 1


def read_latest_version(connection: sa.Connection) -> int:
    """Return the highest version number, or 0 if there is none."""
    return connection.execute(sa.select(sa.func.max(config_versions.c.version))).scalar() or 0


def read_bodies(connection: sa.Connection, max_rows: int, before: int | None) -> Sequence[str]:
    """Return the JSON bodies of at most `max_rows` versions with a number below `before`, newest first."""
    query = sa.select(config_versions.c.body).order_by(config_versions.c.version.desc()).limit(max_rows)
    if before is not None:
        query = query.where(config_versions.c.version < before)
    return connection.execute(query).scalars().all()


def insert_version(connection: sa.Connection, version: int, body: str) -> None:
    """Store the JSON `body` as `version`."""
    connection.execute(sa.insert(config_versions), {"version": version, "body": body})


def delete_versions_through(connection: sa.Connection, version: int) -> None:
    """Delete `version` and all earlier versions."""
    connection.execute(sa.delete(config_versions).where(config_versions.c.version <= version))
