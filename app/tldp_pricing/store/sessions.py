"""Queries on the dashboard sessions that were signed out before their expiry."""

from dataclasses import dataclass

import sqlalchemy as sa

from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.tables import revoked_sessions


@dataclass(slots=True)
class _RevokedSession:
    id: str
    expires_at: float


def revoke_session(transaction: Transaction, *, session_id: str, expires_at: float) -> None:
    """Record `session_id` as revoked until the Unix time `expires_at`, and delete the expired records."""
    connection = transaction.connection
    connection.execute(sa.delete(revoked_sessions).where(revoked_sessions.c.expires_at < transaction.real_time))
    upsert_rows(connection, revoked_sessions, [_RevokedSession(session_id, expires_at)], ("expires_at",))


def is_session_revoked(connection: sa.Connection, session_id: str) -> bool:
    """Return True if `session_id` was revoked."""
    return connection.execute(sa.select(revoked_sessions).filter_by(id=session_id)).first() is not None
