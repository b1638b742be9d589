"""Separation of the ids that share a quote, when more than one of them is sold or voided.

Identical requests with different `quote_id`s share one open quote, so that page reloads are one observation. The first
id that is sold or voided becomes the quote's `owner_id`. Every later one is a separate order, and needs its own row.
"""

from dataclasses import replace
from typing import Any

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.store import quotes
from tldp_pricing.store.quotes import QuoteRow

_FEEDBACK_FIELDS = "feedback_at", "revenue", "units", "profit", "is_free_sale", "owner_id", "no_sale_alias_id"
_EVENT_FIELDS = "event_revenue", "event_profit", "horizon_event_profit"
_INVENTORY_FIELDS = "committed_units", "is_censored"
_NO_OUTCOME: dict[str, Any] = {"state": "open"} | dict.fromkeys(
    ("voided_at", *_FEEDBACK_FIELDS, *_EVENT_FIELDS, *_INVENTORY_FIELDS)
)
"""The outcome fields of a quote that has no feedback."""


def is_owned_by_other_id(row: QuoteRow, quote_id: str) -> bool:
    """Return True if `row` was sold or voided under an id other than `quote_id`."""
    return row.owner_id not in (None, quote_id)


def claim_quote(market: LockedMarket, rows: dict[str, QuoteRow], quote_id: str) -> QuoteRow:
    """Return the row that stores a sale or a void under `quote_id`. The caller must close it if it is open.

    If another id owns `rows[quote_id]`, an alias becomes a separate quote, and `rows` is updated.
    """
    row = rows[quote_id]
    if (owner_id := row.owner_id) is None:
        if row.revenue or row.units or row.voided_at is not None:
            return row  # Release 0.1.0 did not store the owner, so any id of the quote may be a retry.
    elif quote_id not in (owner_id, row.id):
        row = rows[quote_id] = _convert_alias_to_quote(market, row, quote_id)
    elif quote_id != owner_id:
        # A row cannot change its id, so the owner's outcome moves to the new row.
        owner_row = rows[owner_id] = _convert_alias_to_quote(market, row, owner_id)
        market.update_quote(owner_row, **{field_name: getattr(row, field_name) for field_name in _NO_OUTCOME})
        market.update_quote(row, **_NO_OUTCOME)
        if owner_row.event_revenue is not None:
            market.events.move_events(row.ordinal, owner_row.ordinal)
    row.owner_id = quote_id
    return row


def _convert_alias_to_quote(market: LockedMarket, row: QuoteRow, alias_id: str) -> QuoteRow:
    """Replace the alias `alias_id` of `row` with an open quote at the market's next ordinal, and return that quote."""
    alias, state = quotes.delete_alias(market.connection, alias_id), market.state
    new_row = replace(
        row,
        ordinal=state.quote_count,
        id=alias.id,
        covariates=alias.covariates,
        request_options=alias.request_options,
        reason=alias.reason,
        held_out=row.held_out if row.ordinal >= state.experiment.start_ordinal else None,
        created_at=market.now,  # Time filters require that `created_at` increases with the ordinal.
        effective_at=row.created_at if row.effective_at is None else row.effective_at,
        run_length=None,
        set_id=None,  # The quotes of a set must have consecutive ordinals.
        set_index=None,
        set_size=None,
        **_NO_OUTCOME,
    )
    state.quote_count += 1
    quotes.insert_quotes(market.connection, [new_row], [])
    return new_row
