"""The query for the times at which quotes were created and reported."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tldp_pricing.schemas import QuoteState
from tldp_pricing.store.tables import quotes

_columns = quotes.c

_SELECT_REPORT_TIMES = (
    sa.select(*_columns["ordinal", "created_at", "feedback_at", "shown", "customer_id"])
    .where(
        _columns.market_id == sa.bindparam("market_id"),
        _columns.ordinal >= sa.bindparam("start"),
        _columns.ordinal < sa.bindparam("stop"),
        _columns.voided_at.is_(None),
        _columns.default_outcome == sa.bindparam("default_outcome"),
    )
    .order_by(_columns.ordinal)
)


def read_report_times(
    connection: sa.Connection, market_id: int, start: int, stop: int, default_outcome: QuoteState
) -> Sequence[Any]:
    """Return the columns of `_SELECT_REPORT_TIMES` for the quotes in `[start, stop)` that nobody has voided."""
    parameters = {"market_id": market_id, "start": start, "stop": stop, "default_outcome": default_outcome}
    return connection.execute(_SELECT_REPORT_TIMES, parameters).all()
