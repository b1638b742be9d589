"""JSON encoding of request bodies, and the division of a batch into requests."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from tldp_pricing.client.exceptions import Refused
from tldp_pricing.schemas import MAX_BATCH_SIZE

MAX_BATCH_BYTES = 1_000_000
"""Below the service's limits on a body's size and value count, and below nginx's default limit of 1 MiB."""


def encode_json(value: object) -> str:
    """Return `value` as ASCII JSON. Raises `Refused` if it contains an unsupported type."""
    return _ENCODER.encode(value)


def get_request_fields(request: BaseModel) -> dict[str, Any]:
    """Return the fields of `request` that are not None. An older service would reject a field that it lacks."""
    fields = {name: value for name, value in vars(request).items() if value is not None}
    if isinstance(effective_at := fields.get("effective_at"), datetime):
        fields["effective_at"] = effective_at.isoformat()
    return fields


def join_batch(field_name: str, encoded_items: Iterable[str]) -> str:
    """Return a JSON object whose only field, `field_name`, is the array of `encoded_items`."""
    return f'{{"{field_name}":[{",".join(encoded_items)}]}}'


def split_by_size(encoded_items: Sequence[str]) -> Iterator[slice]:
    """Yield consecutive slices of `encoded_items`, each within `MAX_BATCH_SIZE` and `MAX_BATCH_BYTES`.

    An item above `MAX_BATCH_BYTES` has its own slice.
    """
    start = byte_count = 0
    for index, item in enumerate(encoded_items):
        if index - start == MAX_BATCH_SIZE or (byte_count + len(item) > MAX_BATCH_BYTES and index > start):
            yield slice(start, index)
            start, byte_count = index, 0
        byte_count += len(item) + 1
    yield slice(start, len(encoded_items))


def _to_jsonable(value: Any) -> object:
    """Convert a request model, a `Decimal` or a numpy scalar."""
    if isinstance(value, BaseModel):
        return get_request_fields(value)
    if isinstance(value, Decimal):
        return float(value)
    if hasattr(value, "item"):
        return value.item()
    raise Refused(422, f"covariates values must be numbers, strings, booleans or None, got {type(value).__name__}")


_ENCODER = json.JSONEncoder(default=_to_jsonable, separators=(",", ":"))
