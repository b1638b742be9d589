"""Quote ids, and the stored values that identify a repeated quote request."""

import hashlib
import os
from collections.abc import Iterator
from datetime import UTC

from pydantic_core import from_json, to_json

from tldp_pricing.quotes.labels import matches_stored_labels
from tldp_pricing.schemas import Ask
from tldp_pricing.store.quotes import Alias, QuoteRow

_ID_RANDOM_BYTES = 10
"""The length of the random suffix of a generated quote id."""
_DEFAULT_OPTIONS = (None, None, None, None, True)


class SetMember(Ask):
    """The request for one item of a choice set. `set_key` is a hash of the set's item ids and `min_price_ratio`."""

    set_key: int
    min_price_ratio: float | None


def format_member_id(set_id: str, index: int) -> str:
    """Return the quote id of the item at `index` in the choice set `set_id`."""
    return f"{set_id}:{index}"


def parse_set_id(member_id: str) -> str:
    """Invert `format_member_id`."""
    return member_id.rpartition(":")[0]


def generate_quote_ids(now: float, id_count: int) -> Iterator[str]:
    """Return `id_count` unguessable ids, prefixed with the Unix time `now` so that index inserts are adjacent."""
    prefix, random_hex = f"{int(now * 1000):012x}", os.urandom(_ID_RANDOM_BYTES * id_count).hex()
    suffix_length = 2 * _ID_RANDOM_BYTES
    return (prefix + random_hex[start : start + suffix_length] for start in range(0, len(random_hex), suffix_length))


def compute_request_key(request: Ask) -> int:
    """Return a signed 64-bit hash of the market, customer, covariates, bounds, cost, item and time of `request`.

    Requests with equal keys share an open quote. The keys are stored, so the hashed input must never change.
    """
    covariates = sorted(
        (name, int(value) if isinstance(value, float) and value.is_integer() else value)
        for name, value in request.covariates.items()
        if value is not None
    )
    fields: tuple[object, ...] = (
        request.market,
        request.customer_id,
        covariates,
        request.min_price,
        request.max_price,
        request.cost,
    )
    if request.item_id or request.effective_at:
        fields += request.item_id, _format_effective_time(request), *_list_set_keys(request)
    return int.from_bytes(hashlib.blake2b(to_json(fields), digest_size=8).digest(), signed=True)


def serialize_request_options(request: Ask) -> str | None:
    """Return the optional fields of `request` as a positional JSON array, or None if all have their defaults."""
    options = request.min_price, request.max_price, request.cost, request.baseline_price, request.shown
    if request.item_id or request.list_price or request.effective_at:
        item_options = request.item_id, request.list_price, _format_effective_time(request), *_list_set_keys(request)
        return to_json((*options, request.tax_rate, request.discount or None, *item_options)).decode()
    if request.tax_rate is not None or request.discount:
        # Appended only if set, so that a retry matches a request that was stored before these fields existed.
        return to_json((*options, request.tax_rate, request.discount or None)).decode()
    return None if options == _DEFAULT_OPTIONS else to_json(options).decode()


def _list_set_keys(request: Ask) -> list[int]:
    return [request.set_key] if type(request) is SetMember else []


def _format_effective_time(request: Ask) -> str | None:
    """Return `effective_at` as text that is equal for equal instants."""
    time = request.effective_at
    return None if time is None else (time.astimezone(UTC) if time.tzinfo else time).isoformat()


def matches_stored_request(request: Ask, market_id: int, row: QuoteRow, alias: Alias | None) -> bool:
    """Return True if `request` equals the request that created `alias` or, if `alias` is None, `row`."""
    original = alias or row
    return (
        row.market_id == market_id
        and row.customer_id == request.customer_id
        and original.request_options == serialize_request_options(request)
        and original.covariates is not None
        and from_json(original.covariates) == request.covariates
        and (alias is not None or matches_stored_labels(request.labels, row.labels))
    )
