"""Buffering of request bodies, with limits on each body and on all of a process's large bodies together."""

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tldp_pricing.errors import PayloadTooLargeError, UnavailableError

MAX_BODY_BYTES = 256 * 2**10
MAX_BATCH_BODY_BYTES = 8 * 2**20
MAX_JSON_VALUES = 250_000
MAX_BUFFERED_BYTES = 64 * 2**20
SMALL_BODY_BYTES = 16 * 2**10
"""A body of up to this size does not count towards `MAX_BUFFERED_BYTES`, so uploads cannot block a single quote."""


class BodyReader:
    """Reads the request bodies of one event loop."""

    def __init__(self) -> None:
        self._buffered_byte_count = 0

    async def read_body(self, receive: Receive, headers: dict[bytes, bytes], max_bytes: int) -> bytes:
        """Return the body, which the caller must pass to `release_body` once it has responded.

        Raises:
            PayloadTooLargeError: The body exceeds `max_bytes` or `MAX_JSON_VALUES`.
            UnavailableError: The process would buffer more than `MAX_BUFFERED_BYTES`.
            ClientDisconnect: The connection closed before the end of the body.
        """
        if int(headers.get(b"content-length", 0)) > max_bytes:
            raise _build_size_error(max_bytes)
        buffer, reserved_count = bytearray(), 0
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                buffer += message["body"]
                if len(buffer) > SMALL_BODY_BYTES:
                    self._buffered_byte_count += len(buffer) - reserved_count
                    reserved_count = len(buffer)
                    self._check_size(len(buffer), max_bytes)
                if not message.get("more_body"):
                    _check_value_count(buffer)
                    return bytes(buffer)
        except BaseException:
            self._buffered_byte_count -= reserved_count
            buffer.clear()  # The traceback keeps this frame alive.
            raise

    def release_body(self, body: bytes) -> None:
        """Stop counting `body`, a result of `read_body`, towards `MAX_BUFFERED_BYTES`."""
        if len(body) > SMALL_BODY_BYTES:
            self._buffered_byte_count -= len(body)

    def _check_size(self, byte_count: int, max_bytes: int) -> None:
        if byte_count > max_bytes:
            raise _build_size_error(max_bytes)
        if self._buffered_byte_count > MAX_BUFFERED_BYTES:
            raise UnavailableError(
                f"the requests in progress exceed {MAX_BUFFERED_BYTES // 2**20} MiB. Retry the same request shortly."
            )


def _build_size_error(max_bytes: int) -> PayloadTooLargeError:
    return PayloadTooLargeError(f"the body exceeds this route's limit of {max_bytes // 1024:,} KiB; split the request")


def _check_value_count(body: bytearray) -> None:
    """Reject a large `body` of many small values before parsing, which expands each to hundreds of times its size."""
    if len(body) > MAX_BODY_BYTES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise PayloadTooLargeError(f"the body has over {MAX_JSON_VALUES:,} values; split the request")
