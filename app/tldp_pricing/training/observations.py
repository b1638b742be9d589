"""Conversion of stored quotes to the observations that train a policy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json

from tldp_core.arrays import IntArray
from tldp_core.observations import Observations, OutcomeType, concatenate_observations, create_empty_observations
from tldp_pricing.amounts import add_tax, apply_discount
from tldp_pricing.config import CovariateEncoder, Market
from tldp_pricing.markets.money import infer_units_sold
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.customer_weight import compute_weight
from tldp_pricing.store import quotes
from tldp_pricing.training.offers import build_offers, compute_keys
from tldp_pricing.training.profit import ProfitReader

READ_CHUNK_QUOTES = 10_000
"""The maximum number of quotes that one query of a bulk read covers."""
_POLICY_REASONS = ("policy", "held")
"""The values of a quote's `reason` for which the policy selected the price."""


class ObservationReader:
    """Reads the trainable quotes of `market_id`, omitting the excluded ranges in its `state`.

    `market` and `encoder` determine the outcome type and the covariate encoding. They belong either to the same
    market or, with `is_source`, to a market that uses it as a source. A market with relative prices omits its own
    quotes that have no list price, which precede that setting.

    An observation's price is the charged price, and its cost includes the quote's own tax rate. Price minus cost is
    then proportional to the margin excluding tax, so policies need no tax rate.
    """

    def __init__(
        self,
        connection: sa.Connection,
        market_id: int,
        state: MarketState,
        market: Market,
        encoder: CovariateEncoder,
        *,
        is_source: bool = False,
    ) -> None:
        self._requires_list_price = bool(market.price.relative_to) and not is_source
        self._connection = connection
        self._market_id = market_id
        self._feedback_monitor = state.feedback_monitor
        self._profit_reader = ProfitReader(connection, market_id, state, market, encoder)
        self.first_retained_ordinal = state.ledger.first_retained_ordinal
        self._market = market
        self._encoder = encoder

    def read_range(self, start_ordinal: int, end_ordinal: int) -> Observations:
        """Return the observations with `start_ordinal <= ordinal < end_ordinal`, without `profit`."""
        return self._read_chunk(start_ordinal, end_ordinal)[0]

    def read_shown_range(self, start_ordinal: int, end_ordinal: int) -> tuple[Observations, IntArray]:
        """Like `read_range`, but include shown quotes without feedback, with outcome 0. Also return the ordinals."""
        return self._convert_rows(quotes.read_shown_rows(self._connection, self._market_id, start_ordinal, end_ordinal))

    def _read_chunk(self, start_ordinal: int, end_ordinal: int) -> tuple[Observations, IntArray]:
        rows = quotes.read_training_rows(self._connection, self._market_id, start_ordinal, end_ordinal)
        return self._convert_rows(rows)

    def _convert_rows(self, rows: Sequence[Any]) -> tuple[Observations, IntArray]:
        if self._feedback_monitor.excluded_ranges:
            rows = [row for row in rows if not self._feedback_monitor.find_excluded_range(row.ordinal)]
        if self._requires_list_price:
            rows = [row for row in rows if row.list_price]
        covariate_count = len(self._market.covariates)
        if not rows:
            return create_empty_observations(covariate_count), np.empty(0, np.int64)
        (
            ordinals,
            covariate_documents,
            prices,
            costs,
            revenues,
            units,
            reasons,
            run_lengths,
            sale_flags,
            tax_rates,
            discounts,
            item_ids,
            list_prices,
            set_ids,
            offer_times,
            censored_flags,
        ) = zip(*rows, strict=True)
        if any(tax_rates):
            costs = tuple(map(add_tax, costs, tax_rates))
        if any(discounts):
            prices = tuple(map(apply_discount, prices, discounts))
        encoded_rows = list(map(self._encoder.encode_stored, from_json(f"[{','.join(covariate_documents)}]")))
        observations = Observations(
            **build_offers(self._market, encoded_rows, item_ids, list_prices, offer_times)._asdict(),
            set_key=compute_keys(set_ids),
            price=np.array(prices, np.float64),
            cost=np.array(costs, np.float64),
            outcome=np.array(_compute_outcomes(self._market.outcome, prices, revenues, units, sale_flags), np.float64),
            is_policy_price=np.array([reason in _POLICY_REASONS for reason in reasons]),
            weight=np.array(list(map(compute_weight, run_lengths))) if any(run_lengths) else None,
            is_censored=np.array(censored_flags, np.bool_) if any(censored_flags) else None,
        )
        return observations, np.array(ordinals, np.int64)

    def read_latest(self, end_ordinal: int, max_rows: int) -> Observations:
        """Return the last `max_rows` observations below `end_ordinal`, oldest first."""
        return self.attach_profits(*self.read_latest_rows(end_ordinal, max_rows, 0))

    def attach_profits(self, observations: Observations, ordinals: IntArray) -> Observations:
        """Return `observations`, which are those of the quotes `ordinals`, with their current `profit`."""
        return replace(observations, profit=self._profit_reader.read_profits(ordinals))

    def read_latest_rows(self, end_ordinal: int, max_rows: int, start_ordinal: int) -> tuple[Observations, IntArray]:
        """Return the last `max_rows` observations in `[start_ordinal, end_ordinal)` and their ordinals, ascending."""
        chunks = [(create_empty_observations(len(self._market.covariates)), np.empty(0, np.int64))]
        start_ordinal, row_count = max(start_ordinal, self.first_retained_ordinal), 0
        while end_ordinal > start_ordinal and row_count < max_rows:
            chunks.append(self._read_chunk(max(start_ordinal, end_ordinal - READ_CHUNK_QUOTES), end_ordinal))
            end_ordinal -= READ_CHUNK_QUOTES
            row_count += len(chunks[-1][1])
        return _concatenate_latest(chunks[::-1], max_rows, start_ordinal)


class ObservationWindow:
    """A cache of a market's latest observations, so that a refit reads only new quotes."""

    def __init__(self) -> None:
        self._end_ordinal = 0
        self._cached_chunks: list[tuple[Observations, IntArray]] = []

    def read_until(self, end_ordinal: int, reader: ObservationReader, max_rows: int) -> Observations:
        """Advance the window to `end_ordinal` (exclusive) with `reader`, and return its last `max_rows` rows."""
        if end_ordinal < self._end_ordinal:  # After a failover to a lagging standby, the lost ordinals are reused.
            self._end_ordinal, self._cached_chunks = 0, []
        chunks = [*self._cached_chunks, reader.read_latest_rows(end_ordinal, max_rows, self._end_ordinal)]
        rows = _concatenate_latest(chunks, max_rows, reader.first_retained_ordinal)
        self._end_ordinal, self._cached_chunks = end_ordinal, [rows]
        # Profits are not cached, because events change them without a new revision.
        return reader.attach_profits(*rows)


def _concatenate_latest(
    chunks: Sequence[tuple[Observations, IntArray]], max_rows: int, min_ordinal: int
) -> tuple[Observations, IntArray]:
    """Return the last `max_rows` observations of `chunks` from `min_ordinal` on, and their ordinals."""
    ordinals = np.concatenate([chunk_ordinals for _, chunk_ordinals in chunks])
    rows = slice(max(len(ordinals) - max_rows, int(np.searchsorted(ordinals, min_ordinal))), None)
    return concatenate_observations([observations for observations, _ in chunks]).select_rows(rows), ordinals[rows]


def _compute_outcomes(
    outcome_type: OutcomeType,
    prices: Sequence[float],
    revenues: Sequence[float | None],
    units: Sequence[float | None],
    sale_flags: Sequence[bool],
) -> list[float]:
    amounts = [revenue or 0.0 for revenue in revenues]
    if outcome_type == "units":
        return list(map(infer_units_sold, prices, amounts, units))
    return amounts if outcome_type == "revenue" else list(map(float, sale_flags))
