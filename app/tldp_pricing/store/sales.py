"""The query for the sales from which a model estimates the value of a sale."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tldp_pricing.store.quotes import IS_SALE
from tldp_pricing.store.tables import quotes

_columns = quotes.c
_SELECT_SALES = (
    sa.select(
        *_columns["ordinal", "created_at", "covariates", "price", "discount", "list_price", "tax_rate"],
        *_columns["revenue", "units", "profit", "event_profit"],
    )
    .where(
        _columns.market_id == sa.bindparam("market_id"),
        _columns.ordinal >= sa.bindparam("start"),
        _columns.ordinal < sa.bindparam("stop"),
        _columns.state == "settled",
        _columns.covariates.is_not(None),
        IS_SALE,
    )
    .order_by(_columns.ordinal)
    .limit(sa.bindparam("max_rows"))
)


def read_sales(connection: sa.Connection, market_id: int, ordinals: range, max_rows: int) -> Sequence[Any]:
    """Return the first `max_rows` sales in `ordinals` that were neither voided nor erased."""
    parameters = {"market_id": market_id, "start": ordinals.start, "stop": ordinals.stop, "max_rows": max_rows}
    return connection.execute(_SELECT_SALES, parameters).all()
