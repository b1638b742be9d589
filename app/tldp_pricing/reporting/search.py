"""Search for names by substring, and for quotes by quote, customer or item id."""

import re
import unicodedata
from collections.abc import Sequence

from tldp_pricing.reporting.records import find_record, list_records
from tldp_pricing.schemas import Page
from tldp_pricing.store import customer_links
from tldp_pricing.store.database import Store

_IGNORED_CHARACTERS = re.compile(r"[^\w\n]+|[_\u02bc]")
_IGNORED_ASCII_BYTES = bytes(code for code in range(128) if _IGNORED_CHARACTERS.match(chr(code)))
_UNDECOMPOSED_LETTERS = {"ł": "l", "ø": "o", "đ": "d", "\N{LATIN SMALL LETTER DOTLESS I}": "i"}


def filter_names(names: Sequence[str], search_text: str) -> list[str]:
    """Return the `names` that contain `search_text`, ignoring case, accents, spaces and punctuation."""
    if not (search_key := _fold_text(search_text)) or not names:
        return [name for name in names if search_text in name]
    # Names contain no control characters, so they can be folded in one call.
    keys = _fold_text("\n".join(names)).split("\n")
    return [name for name, key in zip(names, keys, strict=True) if search_key in key]


def _fold_text(text: str) -> str:
    # Deleting the ASCII punctuation as bytes is much faster than one regular expression match for each character.
    text = unicodedata.normalize("NFKD", text).casefold().encode().translate(None, _IGNORED_ASCII_BYTES).decode()
    if text.isascii():
        return text
    for letter, replacement in _UNDECOMPOSED_LETTERS.items():
        text = text.replace(letter, replacement)
    return _IGNORED_CHARACTERS.sub("", text)


def list_customer_ids(store: Store, customer_id: str) -> list[str]:
    """Return `customer_id`, followed by the ids that are linked to it."""
    with store.begin_read() as connection:
        links = customer_links.read_link_groups(connection, [customer_id]).get(customer_id, [])
    return list(dict.fromkeys([customer_id, *(link.customer_id for link in links)]))


def search_records(store: Store, market_id: int, market_name: str, text: str, limit: int, before: int | None) -> Page:
    """Return a page of the market's quotes whose id, customer or item is `text`. An empty `text` matches all."""
    if not text:
        return list_records(store, market_id, limit, before=before)
    pages = [
        list_records(store, market_id, limit, before=before, customer_id=customer_id)
        for customer_id in list_customer_ids(store, text)
    ]
    pages.append(list_records(store, market_id, limit, before=before, item_id=text))
    records = {record.ordinal: record for page in pages for record in page.quotes}
    record = find_record(store, text)
    if record and record.market == market_name and (before is None or record.ordinal < before):
        records[record.ordinal] = record
    ordinals = sorted(records, reverse=True)[:limit]
    has_more = len(records) > limit or any(page.next is not None for page in pages)
    return Page(quotes=[records[ordinal] for ordinal in ordinals], next=ordinals[-1] if has_more else None)
