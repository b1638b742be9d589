"""The `profit` column of training rows: reported profit and later events, projected to the outcome horizon."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.amounts import apply_discount
from tldp_pricing.config import CovariateEncoder, Market
from tldp_pricing.markets.money import infer_units_sold
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import events, sales
from tldp_pricing.store.quote_search import bisect_ordinals
from tldp_pricing.training.development import INTERVAL_COUNT, SaleHistories, find_intervals, project_event_profits

_CHUNK_QUOTES = 10_000
_COHORT_HORIZONS = 2
"""Projections use the sales of this many horizons before the latest event, in addition to the training rows."""
_SAMPLE_BLOCK_COUNT = 50
_SAMPLE_BLOCK_SALES = 400
"""Those older sales are sampled in evenly spaced blocks, which bounds the cost of a refit."""


class ProfitReader:
    """Reads the profit of the sales of `market_id`. `market` and `encoder` are those of the model being trained."""

    def __init__(
        self, connection: sa.Connection, market_id: int, state: MarketState, market: Market, encoder: CovariateEncoder
    ) -> None:
        self._connection, self._market_id, self._state = connection, market_id, state
        self._market, self._encoder = market, encoder

    def read_profits(self, ordinals: IntArray) -> FloatArray | None:
        """Return the profit of each of the ascending `ordinals`, multiplied by 1 plus its tax rate, as costs are.

        The value is NaN for a quote without a sale, and before the first reported profit or event. From that quote
        on, a sale without a report has its default profit: omitting it would keep only the refunded sales, for
        example. Returns None if the market has no such report.
        """
        first_ordinal = self._state.ledger.first_profit_ordinal
        if first_ordinal is None or not len(ordinals):
            return None
        start, stop = max(first_ordinal, int(ordinals[0])), int(ordinals[-1]) + 1
        chunks = [
            rows
            for chunk_start in range(start, stop, _CHUNK_QUOTES)
            if (rows := self._read_sales(range(chunk_start, min(chunk_start + _CHUNK_QUOTES, stop)), _CHUNK_QUOTES))
        ]
        if not chunks:
            return None
        rows = [row for chunk in chunks for row in chunk]
        if self._market.outcome_horizon and self._state.ledger.event_count:
            older_chunks = self._sample_older_sales(first_ordinal, start, self._market.outcome_horizon)
            event_profits = self._project_events([*chunks, *older_chunks], self._market.outcome_horizon)[: len(rows)]
        else:
            event_profits = np.array([row.event_profit or 0.0 for row in rows])
        first_profits, tax_rates = np.array([(row.profit or 0.0, row.tax_rate or 0.0) for row in rows]).T
        sale_ordinals = np.array([row.ordinal for row in rows])
        indices = np.searchsorted(ordinals, sale_ordinals)
        is_requested = ordinals[indices] == sale_ordinals
        profits = np.full(len(ordinals), np.nan)
        profits[indices[is_requested]] = ((first_profits + event_profits) * (1 + tax_rates))[is_requested]
        return profits

    def _read_sales(self, ordinals: range, max_rows: int) -> list[Any]:
        rows = sales.read_sales(self._connection, self._market_id, ordinals, max_rows)
        return [row for row in rows if not self._state.feedback_monitor.find_excluded_range(row.ordinal)]

    def _sample_older_sales(self, first_ordinal: int, stop: int, horizon_seconds: float) -> Iterator[list[Any]]:
        """Yield blocks of sales below the ordinal `stop`. At high traffic, every training row is too young to use."""
        ledger = self._state.ledger
        ordinals = range(max(first_ordinal, ledger.first_retained_ordinal), stop)
        since = ledger.latest_event_at - _COHORT_HORIZONS * horizon_seconds
        ordinals = ordinals[bisect_ordinals(self._connection, self._market_id, ordinals, since) :]
        block_size = max(-(-len(ordinals) // _SAMPLE_BLOCK_COUNT), _SAMPLE_BLOCK_SALES)
        for offset in range(0, len(ordinals), block_size):
            if rows := self._read_sales(
                ordinals[offset : offset + min(block_size, _CHUNK_QUOTES)], _SAMPLE_BLOCK_SALES
            ):
                yield rows

    def _project_events(self, chunks: list[list[Any]], horizon_seconds: float) -> FloatArray:
        histories = SaleHistories.concatenate_rows([self._build_histories(rows, horizon_seconds) for rows in chunks])
        level_counts = [len(covariate.levels or ()) for covariate in self._market.covariates.values()]
        return project_event_profits(histories, level_counts)

    def _build_histories(self, rows: Sequence[Any], horizon_seconds: float) -> SaleHistories:
        """Read the events of `rows`, which are in ordinal order."""
        ordinals, created_at = np.array([row.ordinal for row in rows]), np.array([row.created_at for row in rows])
        event_profits = np.zeros((len(rows), INTERVAL_COUNT + 1))
        event_rows = events.read_event_profits(self._connection, self._market_id, rows[0].ordinal, rows[-1].ordinal + 1)
        if event_rows:
            event_ordinals, reported_at, profits = map(np.array, zip(*event_rows, strict=True))
            indices = np.searchsorted(ordinals, event_ordinals)
            intervals = find_intervals(reported_at - created_at[indices], horizon_seconds)
            np.add.at(event_profits, (indices, intervals), np.where(ordinals[indices] == event_ordinals, profits, 0.0))
        prices = [apply_discount(row.price, row.discount) for row in rows]
        is_relative = self._market.price.relative_to is not None
        documents = from_json(f"[{','.join(row.covariates for row in rows)}]")
        covariates = np.array(list(map(self._encoder.encode_stored, documents)), np.float64)
        return SaleHistories(
            relative_price=np.array(prices) / np.array([(is_relative and row.list_price) or 1.0 for row in rows]),
            scale=np.array(list(map(self._compute_scale, rows, prices))),
            first_profit=np.array([row.profit or 0.0 for row in rows]),
            covariates=covariates.reshape(len(rows), len(self._market.covariates)),
            # Ages end at the latest event, so a delayed or interrupted feed does not look like cancellations.
            completed_intervals=find_intervals(self._state.ledger.latest_event_at - created_at, horizon_seconds),
            event_profits=event_profits[:, :INTERVAL_COUNT],
        )

    def _compute_scale(self, row: Any, price: float) -> float:
        if self._market.outcome == "revenue" or price <= 0:
            return 1.0
        return price * max(infer_units_sold(price, row.revenue or 0.0, row.units, self._market.outcome), 1.0)
