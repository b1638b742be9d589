"""Stored arrays: each market's latest model snapshot, and the source rows that it was trained on."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from tldp_pricing.errors import ConflictError
from tldp_pricing.store import blobs
from tldp_pricing.store.blobs import Content
from tldp_pricing.store.tables import histories, snapshots, sources

SNAPSHOT_FORMAT = 3
"""Increment when any policy's serialized state changes. Snapshots in another format are ignored and rebuilt."""


@dataclass(frozen=True)
class Snapshot:
    """A serialized policy state."""

    watermark: int
    """The model is trained on the quotes with an ordinal below this."""
    revision: int
    """The market's `revision` at training time."""
    data: Content


def serialize_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return `arrays` as an uncompressed .npz archive, without pickle."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def deserialize_arrays(data: bytes) -> dict[str, NDArray[Any]]:
    """Return the arrays in the .npz archive `data`. Corrupt data raises, because each array has a checksum."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)


def read_snapshot(connection: sa.Connection, market_id: int) -> Snapshot | None:
    """Return the market's snapshot, or None if it has none in `SNAPSHOT_FORMAT`."""
    columns = snapshots.c
    query = sa.select(columns.watermark, columns.revision, columns.data, columns.blob_id).where(
        columns.market_id == market_id, columns.format == SNAPSHOT_FORMAT
    )
    row = connection.execute(query).first()
    return Snapshot(row.watermark, row.revision, blobs.read_content(connection, row.data, row.blob_id)) if row else None


def delete_snapshot(connection: sa.Connection, market_id: int) -> None:
    """Delete the market's snapshot, in any format."""
    blobs.delete_owner_rows(connection, snapshots, snapshots.c.market_id == market_id)


def save_snapshot(connection: sa.Connection, market_id: int, snapshot: Snapshot) -> None:
    """Replace the market's stored snapshot with `snapshot`."""
    delete_snapshot(connection, market_id)
    row = {"market_id": market_id, "format": SNAPSHOT_FORMAT, **vars(snapshot)}
    connection.execute(sa.insert(snapshots), row | blobs.attach_content(connection, snapshot.data))


def read_source_metadata(connection: sa.Connection, market_id: int) -> Sequence[str]:
    """Return the JSON metadata of the market's sources, in config order."""
    query = sa.select(sources.c.metadata_json).where(sources.c.market_id == market_id).order_by(sources.c.position)
    return connection.execute(query).scalars().all()


def read_history(connection: sa.Connection, digest: str) -> bytes:
    """Return the serialized source rows with the content hash `digest`. Raises `NoResultFound` if there are none."""
    row = connection.execute(sa.select(*histories.c["data", "blob_id"]).where(histories.c.digest == digest)).one()
    return blobs.read_content(connection, row.data, row.blob_id)


def has_history(connection: sa.Connection, digest: str) -> bool:
    """Return True if the source rows with the content hash `digest` are stored."""
    return connection.execute(sa.select(histories.c.digest).where(histories.c.digest == digest)).first() is not None


def save_history(connection: sa.Connection, digest: str, content: Content | None) -> None:
    """Store the serialized source rows `content` under the content hash `digest`, unless it already exists.

    `content` is None if the caller found `digest` in the store. Raises ConflictError if it has since been deleted.
    """
    if has_history(connection, digest):
        return
    if content is None:
        raise ConflictError("the stored rows of a source were deleted concurrently by another process; retry")
    connection.execute(sa.insert(histories), {"digest": digest, **blobs.attach_content(connection, content)})


def save_sources(connection: sa.Connection, market_id: int, entries: Sequence[tuple[str, str]]) -> None:
    """Replace the market's sources with `entries` of `(digest, metadata_json)`."""
    connection.execute(sa.delete(sources).where(sources.c.market_id == market_id))
    for position, (digest, metadata_json) in enumerate(entries):
        row = {"market_id": market_id, "position": position, "digest": digest, "metadata_json": metadata_json}
        connection.execute(sa.insert(sources), row)


def delete_unused_histories(connection: sa.Connection) -> None:
    """Delete the source rows that no market uses. Call it after the transaction's last `save_sources`."""
    blobs.delete_owner_rows(connection, histories, ~sa.exists().where(sources.c.digest == histories.c.digest))
