"""Checkpoints: the time series of a market's cumulative training totals."""

from pydantic import BaseModel

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.fixed_point import from_fixed_point
from tldp_pricing.schemas import Lift
from tldp_pricing.store import markets

_MIN_GROWTH_FACTOR = 1.02
"""Checkpoint watermarks grow geometrically, so their count is logarithmic in the quote count."""
_MIN_INTERVAL_QUOTES = 20
_MAX_INTERVAL_SECONDS = 86_400
"""After this interval, any advance of the watermark writes a checkpoint."""


class Checkpoint(BaseModel):
    """Cumulative totals of the training data, in currency units. Field names are stored JSON keys.

    `at` is the Unix creation time of the last quote below the watermark. `quotes` and `sales` are counts, and
    `prices` is the sum of the quoted prices. `lift` is None if the market has never had a holdout.
    """

    at: float
    quotes: int
    sales: int
    revenue: float
    profit: float
    prices: float
    lift: Lift | None


def save_checkpoint_if_due(market: LockedMarket, timestamp: float) -> None:
    """Write a checkpoint at the Unix time `timestamp` if enough quotes or seconds follow the previous one."""
    state = market.state
    due_watermark = max(
        _MIN_GROWTH_FACTOR * state.checkpoint_watermark, state.checkpoint_watermark + _MIN_INTERVAL_QUOTES
    )
    if state.watermark < due_watermark and abs(timestamp - state.checkpoint_at) < _MAX_INTERVAL_SECONDS:
        return
    market.flush_experiment()
    state.checkpoint_watermark, state.checkpoint_at = state.watermark, timestamp
    totals = state.training_totals
    checkpoint = Checkpoint(
        at=timestamp,
        quotes=totals.quote_count,
        sales=totals.sale_count,
        revenue=from_fixed_point(totals.revenue),
        profit=from_fixed_point(totals.profit),
        prices=from_fixed_point(totals.price_sum),
        lift=state.experiment.estimate_lift() if state.experiment.holdout_fraction else None,
    )
    markets.insert_checkpoint(market.connection, market.id, state.watermark, checkpoint.model_dump_json())
