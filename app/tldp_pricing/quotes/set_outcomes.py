"""The effects of feedback or a void on the other quotes of a choice set, which are its siblings."""

from collections.abc import Iterator

import sqlalchemy as sa

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.quotes.inventory.sales import update_outcome
from tldp_pricing.quotes.request_identity import format_member_id, parse_set_id
from tldp_pricing.store import quotes
from tldp_pricing.store.quotes import QuoteRow


def add_siblings(connection: sa.Connection, rows: dict[str, QuoteRow]) -> None:
    """Add the quotes of every choice set in `rows` under their own ids. One quote stays one `QuoteRow` instance."""
    members = {row.id: row for row in rows.values() if row.set_id}
    if not members:
        return
    missing_ids = {quote_id for row in members.values() for quote_id in _list_member_ids(row)} - members.keys()
    rows |= members
    rows |= {quote_id: row for quote_id, (row, _) in quotes.find_quotes(connection, missing_ids).items()}


def settle_siblings(market: LockedMarket, rows: dict[str, QuoteRow], row: QuoteRow, *, amend: bool) -> tuple[str, ...]:
    """Settle the siblings of `row`, which has just received feedback, as not chosen, and return any warning.

    A sibling's own sale is replaced only if `row` is a sale and `amend` is set, so that no revenue is lost unasked.
    """
    warnings: tuple[str, ...] = ()
    if row.reason == "sold_out" and not row.is_sale:
        return warnings
    for sibling in _find_siblings(rows, row):
        has_second_sale = row.is_sale and sibling.is_sale
        if sibling.voided_at is not None or (sibling.revenue is not None and not has_second_sale):
            continue
        if has_second_sale and parse_set_id(sibling.owner_id or "") != parse_set_id(row.owner_id or ""):
            continue  # The sale is of another order, which shared the quotes.
        if has_second_sale and not amend:
            warnings = (
                f"quote {sibling.owner_id!r} of the same choice set is also sold, and both sales are recorded; "
                "to correct a sale, set amend = true",
            )
            continue
        update_outcome(
            market,
            sibling,
            state="settled",
            shown=True,
            feedback_at=market.now,
            revenue=0.0,
            units=None,
            profit=0.0,
            is_free_sale=False,
            owner_id=None,
            no_sale_alias_id=sibling.set_id,
        )
    return warnings


def void_siblings(market: LockedMarket, rows: dict[str, QuoteRow], row: QuoteRow) -> None:
    """Void the siblings of the voided `row`, unless one of them is sold."""
    if row.reason == "sold_out":
        return
    siblings = [sibling for sibling in _find_siblings(rows, row) if sibling.voided_at is None]
    if any(sibling.is_sale for sibling in siblings):
        return
    for sibling in siblings:
        owner_id = format_member_id(parse_set_id(row.owner_id or row.id), sibling.set_index or 0)
        update_outcome(market, sibling, state="void", voided_at=market.now, owner_id=owner_id)


def _list_member_ids(row: QuoteRow) -> list[str]:
    return [format_member_id(row.set_id or "", index) for index in range(row.set_size or 0)]


def _find_siblings(rows: dict[str, QuoteRow], row: QuoteRow) -> Iterator[QuoteRow]:
    members = (rows.get(quote_id) for quote_id in _list_member_ids(row))
    return (member for member in members if member and member is not row and member.reason != "sold_out")
