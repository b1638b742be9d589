"""Storage of large values in chunks, so that writing or deleting one never blocks quotes for more than one chunk.

A blob is uploaded under a lease, and a later transaction attaches it to the row that owns it. A blob that is detached,
or whose lease has expired, is deleted in the background.
"""

import io
import threading
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from typing import Any

import sqlalchemy as sa

from tldp_pricing.errors import ConflictError
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store, Transaction
from tldp_pricing.store.tables import blob_chunks, blobs
from tldp_pricing.store.writer import Writer

CHUNK_BYTES = 256 * 2**10
LEASE_SECONDS = 60
_DETACHED = 0.0
"""The `expires_at` of a blob that can never be attached again."""
_CHUNKS_PER_QUERY = 16

_deletion_lock = threading.Lock()
"""Concurrent deletions would each delay a queued quote by one chunk."""


@dataclass(frozen=True)
class UploadedBlob:
    """Stands for a value whose chunks are already in the store."""

    id: str


Content = bytes | UploadedBlob


def generate_blob_id() -> str:
    """Return a unique id."""
    return uuid.uuid4().hex


def create_blobs(transaction: Transaction, blob_ids: Collection[str]) -> None:
    """Create the empty blobs `blob_ids`, with a lease."""
    rows = [{"id": blob_id, "expires_at": transaction.real_time + LEASE_SECONDS} for blob_id in blob_ids]
    transaction.connection.execute(sa.insert(blobs), rows)


def renew_leases(transaction: Transaction, blob_ids: Collection[str]) -> None:
    """Extend the leases of `blob_ids`."""
    _update_leases(transaction.connection, blob_ids, transaction.real_time + LEASE_SECONDS)


def release_leases(transaction: Transaction, blob_ids: Collection[str]) -> None:
    """Schedule those of `blob_ids` that were not attached for deletion."""
    _update_leases(transaction.connection, blob_ids, _DETACHED)


def insert_chunk(transaction: Transaction, blob_id: str, chunk_index: int, data: bytes) -> None:
    """Store `data` as one chunk of `blob_id`."""
    _insert_chunk(transaction.connection, blob_id, chunk_index, data)


def attach_content(connection: sa.Connection, content: Content) -> dict[str, Any]:
    """Return the columns `data` and `blob_id` of a row that holds `content`. A large value is written as a blob.

    Raises ConflictError if `content` is a blob whose deletion has begun.
    """
    if isinstance(content, UploadedBlob):
        is_first_owner = _update_leases(connection, [content.id], None)
        return {"data": b"", "blob_id": content.id if is_first_owner else _copy_attached_blob(connection, content.id)}
    if len(content) <= CHUNK_BYTES:
        return {"data": content, "blob_id": None}
    blob_id = generate_blob_id()
    connection.execute(sa.insert(blobs), {"id": blob_id})
    for chunk_index, start in enumerate(range(0, len(content), CHUNK_BYTES)):
        _insert_chunk(connection, blob_id, chunk_index, content[start : start + CHUNK_BYTES])
    return {"data": b"", "blob_id": blob_id}


def read_content(connection: sa.Connection, data: bytes, blob_id: str | None) -> bytes:
    """Return the value of a row with the columns `data` and `blob_id`, which was read in the same transaction."""
    if blob_id is None:
        return bytes(data)
    buffer, columns = io.BytesIO(), blob_chunks.c
    query = sa.select(columns.data).where(columns.blob_id == blob_id).order_by(columns.chunk_index)
    for start in count(0, _CHUNKS_PER_QUERY):
        is_in_range = columns.chunk_index.between(start, start + _CHUNKS_PER_QUERY - 1)
        if not (chunks := connection.scalars(query.where(is_in_range)).all()):
            break
        buffer.writelines(chunks)
    return buffer.getvalue()


def delete_owner_rows(connection: sa.Connection, table: sa.Table, condition: sa.ColumnElement[bool]) -> None:
    """Delete the rows of `table` that match `condition`, and schedule their blobs for deletion."""
    blob_ids = connection.scalars(sa.delete(table).where(condition).returning(table.c.blob_id)).all()
    for chunk in split_into_chunks([blob_id for blob_id in blob_ids if blob_id]):
        connection.execute(sa.update(blobs).where(blobs.c.id.in_(chunk)).values(expires_at=_DETACHED))


def delete_next_chunk(store: Store, writer: Writer) -> bool:
    """Delete one chunk of a detached or expired blob, or the blob if it has none. Return False if there is no work."""
    with store.begin_read() as connection:
        is_expired = blobs.c.expires_at < store.get_real_time(connection)
        blob_id = connection.scalar(sa.select(blobs.c.id).where(is_expired).limit(1))
    if blob_id is not None:
        with _deletion_lock:
            writer.run_transaction(lambda transaction: _delete_chunk(transaction, blob_id))
    return blob_id is not None


def delete_unused_blobs(store: Store, writer: Writer) -> None:
    """Block until every detached or expired blob is deleted."""
    while delete_next_chunk(store, writer):
        continue


def _insert_chunk(connection: sa.Connection, blob_id: str, chunk_index: int, data: bytes) -> None:
    connection.execute(sa.insert(blob_chunks), {"blob_id": blob_id, "chunk_index": chunk_index, "data": data})


def _copy_attached_blob(connection: sa.Connection, blob_id: str) -> str:
    """Return the id of a copy of `blob_id`. Identical new markets share one upload, but a blob has only one owner."""
    if not connection.scalar(sa.select(blobs.c.id).where(blobs.c.id == blob_id, blobs.c.expires_at.is_(None))):
        raise ConflictError(f"an upload to the store was interrupted for over {LEASE_SECONDS} s; retry")
    copy_id, columns = generate_blob_id(), blob_chunks.c
    connection.execute(sa.insert(blobs), {"id": copy_id})
    chunks = sa.select(sa.literal(copy_id), columns.chunk_index, columns.data).where(columns.blob_id == blob_id)
    connection.execute(sa.insert(blob_chunks).from_select(["blob_id", "chunk_index", "data"], chunks))
    return copy_id


def _update_leases(connection: sa.Connection, blob_ids: Collection[str], expires_at: float | None) -> int:
    """Set `expires_at` on those of `blob_ids` that are neither attached nor detached, and return their number."""
    statement = sa.update(blobs).where(blobs.c.expires_at > _DETACHED).values(expires_at=expires_at)
    return sum(
        connection.execute(statement.where(blobs.c.id.in_(chunk))).rowcount for chunk in split_into_chunks(blob_ids)
    )


def _delete_chunk(transaction: Transaction, blob_id: str) -> None:
    connection, is_selected = transaction.connection, blobs.c.id == blob_id
    # This update locks the row, so a concurrent attachment either precedes it or fails.
    statement = sa.update(blobs).where(is_selected, blobs.c.expires_at < transaction.real_time)
    if not connection.execute(statement.values(expires_at=_DETACHED)).rowcount:
        return
    is_in_blob = blob_chunks.c.blob_id == blob_id
    chunk_index = connection.scalar(sa.select(sa.func.max(blob_chunks.c.chunk_index)).where(is_in_blob))
    if chunk_index is None:
        connection.execute(sa.delete(blobs).where(is_selected))
    else:
        connection.execute(sa.delete(blob_chunks).where(is_in_blob, blob_chunks.c.chunk_index == chunk_index))
