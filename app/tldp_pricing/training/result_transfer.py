"""Transfer of a job's result from the worker process, without its large `bytes` values.

Receiving a large value would hold the serving process's GIL, and storing it would block the writer. The worker
therefore keeps those values, the parent copies them to the store chunk by chunk, and the result that the parent
unpickles has an `UploadedBlob` instead of each.
"""

import io
import pickle
from typing import Any, NamedTuple

from tldp_pricing.store.blobs import CHUNK_BYTES, UploadedBlob, generate_blob_id

_MAX_SMALL_VALUE_BYTES = 4096
"""A value of up to this size is always part of the pickle. Larger ones are, until their total is `CHUNK_BYTES`."""

_retained_chunks: dict[str, memoryview] = {}
"""In the worker process, the unread part of each value of the latest result, by blob id."""


class ExportedResult(NamedTuple):
    """A pickled result, and the number of chunks of each blob that it refers to."""

    data: bytes
    chunk_counts: dict[str, int]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._inline_byte_count = 0
        self._blob_ids: dict[int, str | None] = {}

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is not bytes or len(value) <= _MAX_SMALL_VALUE_BYTES:
            return None
        if id(value) not in self._blob_ids:
            if self._inline_byte_count + len(value) <= CHUNK_BYTES:
                self._inline_byte_count += len(value)
                self._blob_ids[id(value)] = None
            else:
                self._blob_ids[id(value)] = blob_id = generate_blob_id()
                _retained_chunks[blob_id] = memoryview(value)
        return self._blob_ids[id(value)]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, blob_id: str) -> UploadedBlob:
        return UploadedBlob(blob_id)


def export_result(result: object) -> ExportedResult:
    """Pickle `result` in the worker process. Each of its fields that can hold large `bytes` must be a `Content`."""
    _retained_chunks.clear()
    buffer = io.BytesIO()
    _Pickler(buffer).dump(result)
    chunk_counts = {blob_id: -(-len(value) // CHUNK_BYTES) for blob_id, value in _retained_chunks.items()}
    return ExportedResult(buffer.getvalue(), chunk_counts)


def read_next_chunk(blob_id: str) -> bytes:
    """Return the next chunk of `blob_id` in the worker process. The last chunk frees the value."""
    value = _retained_chunks.pop(blob_id)
    if len(value) > CHUNK_BYTES:
        _retained_chunks[blob_id] = value[CHUNK_BYTES:]
    return bytes(value[:CHUNK_BYTES])


def import_result(exported: ExportedResult) -> Any:
    """Return the result in the parent process."""
    return _Unpickler(io.BytesIO(exported.data)).load()
