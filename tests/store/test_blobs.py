"""Chunked values: their transfer from a worker process, their leases and their deletion."""

from contextlib import closing
from functools import partial
from random import Random

import pytest
import sqlalchemy as sa

from tldp_pricing.errors import ConflictError
from tldp_pricing.store import blobs, snapshots, tables
from tldp_pricing.store.blobs import CHUNK_BYTES, UploadedBlob
from tldp_pricing.training import result_transfer
from tldp_pricing.training.worker_process import WorkerProcess


def save_history(writer, digest, content):
    writer.run_transaction(lambda transaction: snapshots.save_history(transaction.connection, digest, content))


def read_history(store, digest):
    with store.begin_read() as connection:
        return snapshots.read_history(connection, digest)


def count_rows(store):
    with store.begin_read() as connection:
        counts = (sa.select(sa.func.count()).select_from(table) for table in (tables.blobs, tables.blob_chunks))
        return tuple(map(connection.scalar, counts))


def upload_values(store, writer, values):
    """Transfer `values` as a worker's result, with the worker's side in this process."""

    class InlinePool:
        def submit(self, function, *arguments):
            self.result = partial(function, *arguments)
            return self

    exported = result_transfer.export_result(values)
    worker = WorkerProcess(store, writer)
    worker._upload_blobs(InlinePool(), exported.chunk_counts, lambda: None)
    return worker, result_transfer.import_result(exported)


def test_values_round_trip_and_are_deleted_with_their_rows(store, writer):
    values = {str(size): Random(size).randbytes(size) for size in (0, CHUNK_BYTES, CHUNK_BYTES + 1, 17 * CHUNK_BYTES)}
    for digest, data in values.items():
        save_history(writer, digest, data)
    blobs.delete_unused_blobs(store, writer)
    assert {digest: read_history(store, digest) for digest in values} == values
    assert count_rows(store) == (2, 19)
    writer.run_transaction(lambda transaction: snapshots.delete_unused_histories(transaction.connection))
    blobs.delete_unused_blobs(store, writer)
    assert count_rows(store) == (0, 0)
    with pytest.raises(ConflictError, match="deleted concurrently"):
        save_history(writer, "0", None)


def test_large_values_are_uploaded_once_and_deleted_unless_attached(store, writer):
    large, medium, other_medium = (Random(size).randbytes(size) for size in (600_000, 200_000, 200_001))
    worker, contents = upload_values(store, writer, [large, large, medium, other_medium, b"small"])
    with closing(worker):
        assert [isinstance(content, UploadedBlob) for content in contents] == [True, True, False, True, False]
        blobs.delete_unused_blobs(store, writer)
        assert count_rows(store) == (2, 4)
        save_history(writer, "large", contents[0])
        worker.release_blobs()
    blobs.delete_unused_blobs(store, writer)
    assert (read_history(store, "large"), count_rows(store)) == (large, (1, 3))


def test_rows_that_share_an_upload_are_deleted_independently(store, writer):
    data = Random(0).randbytes(2 * CHUNK_BYTES + 1)
    worker, (content,) = upload_values(store, writer, [data])
    with closing(worker):
        for digest in ("first", "second"):
            save_history(writer, digest, content)
        worker.release_blobs()
    is_first = tables.histories.c.digest == "first"
    writer.run_transaction(lambda each: blobs.delete_owner_rows(each.connection, tables.histories, is_first))
    blobs.delete_unused_blobs(store, writer)
    assert (read_history(store, "second"), count_rows(store)) == (data, (1, 3))


def test_partly_deleted_blob_cannot_be_renewed_or_attached(store, writer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(blobs, "LEASE_SECONDS", -1)
        worker, (content,) = upload_values(store, writer, [bytes(3 * CHUNK_BYTES)])
    worker.close()
    assert blobs.delete_next_chunk(store, writer)
    writer.run_transaction(partial(blobs.renew_leases, blob_ids=[content.id]))
    with pytest.raises(ConflictError, match="interrupted"):
        save_history(writer, "digest", content)
    blobs.delete_unused_blobs(store, writer)
    assert count_rows(store) == (0, 0)
