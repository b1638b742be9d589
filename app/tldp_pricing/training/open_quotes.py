"""Training on the quotes above the watermark: when a refit is worthwhile, and which rows it gets."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import sqlalchemy as sa

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.observations import Observations, concatenate_observations
from tldp_core.policies.base import DemandPolicy
from tldp_pricing.config import Market
from tldp_pricing.markets.open_training import OpenTrainingPosition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.customer_weight import FULL_WEIGHT_RUN_LENGTH, compute_weight, extend_run_lengths
from tldp_pricing.schemas import QuoteState
from tldp_pricing.store import quotes
from tldp_pricing.store.report_times import read_report_times
from tldp_pricing.training.delays.correction import (
    MIN_REPORT_COUNT,
    RecentQuotes,
    correct_for_late_reports,
    correct_for_late_sales,
)
from tldp_pricing.training.delays.deficits import find_deficit_rows
from tldp_pricing.training.observations import ObservationReader

MAX_OPEN_QUOTES = 25_000
"""More quotes above the watermark are sampled, so that the time of a refit does not grow with the window."""
_SAMPLE_BLOCK_QUOTES = 1_000
"""The sample consists of evenly spaced blocks, which keep choice sets and page reloads together."""
_CLOSED_SALE_COUNT, _MAX_CLOSED_QUOTES = 200, 10_000
"""Closed quotes with about this many sales, up to this limit, supply the long delays and the reference sale rate."""
_GROWTH_FRACTION, _MAX_REFIT_REPORTS = 0.15, 1_000
"""A refit is due when the reports have grown by this fraction or this number."""
_MIN_AGE_FRACTION = 0.01
"""This fraction of the window is the age from which a quote is used, and the minimum interval between such refits."""


def has_new_reports(state: MarketState, market: Market) -> bool:
    """Return True if enough reports have arrived since the last refit, and as many are above the watermark."""
    trained_count = state.open_training.report_count
    report_count, open_report_count = _count_reports(state, market)
    threshold = min(max(_GROWTH_FRACTION * trained_count, MIN_REPORT_COUNT), _MAX_REFIT_REPORTS)
    return min(report_count - trained_count, open_report_count) >= threshold


def has_interval_elapsed(
    connection: sa.Connection, market_id: int, state: MarketState, market: Market, now: float
) -> bool:
    """Return True if, at the Unix time `now`, both the last refit and the quote at the watermark are old enough."""
    min_age = _MIN_AGE_FRACTION * market.window
    # The absolute value keeps a clock that was set back from suspending refits.
    if abs(now - state.open_training.trained_at) < min_age:
        return False
    rows = quotes.read_quote_range(connection, market_id, state.watermark, state.watermark + 1)
    return any(abs(now - row.created_at) >= min_age for row in rows)


@dataclass(frozen=True)
class OpenQuoteSample:
    """Shown quotes around the watermark of `state`, as stored at the Unix time `now`; see `RecentQuotes`."""

    state: MarketState
    market: Market
    now: float
    ordinals: IntArray
    observations: Observations | None
    created_at: FloatArray
    reported_at: FloatArray

    @property
    def position(self) -> OpenTrainingPosition:
        end_ordinal = int(self.ordinals[-1]) + 1 if len(self.ordinals) else 0
        report_count, _ = _count_reports(self.state, self.market)
        return OpenTrainingPosition(end_ordinal, report_count, self.state.open_training.retraction_count, self.now)

    def create_observations(self, policy: DemandPolicy, *, has_sources: bool) -> Observations | None:
        """Return the `open_observations` for a refit of `policy`; None if no quote is usable."""
        if (observations := self.observations) is None:
            return None
        predicted_outcome = policy.predict_demand(observations.offers, observations.price[:, None])[:, 0]
        is_closed = self.ordinals < self.state.watermark
        recent_quotes = RecentQuotes(observations, self.created_at, self.reported_at, is_closed, predicted_outcome)
        if self.market.silence == "void":
            return correct_for_late_reports(recent_quotes, self.market.window)
        return correct_for_late_sales(
            recent_quotes, self.market.outcome, self.market.window, has_prior_level=has_sources
        )


def read_open_quotes(
    connection: sa.Connection,
    market_id: int,
    state: MarketState,
    market: Market,
    reader: ObservationReader,
    now: float,
) -> OpenQuoteSample:
    """Return the sample at the Unix time `now`. It is empty if few quotes above the watermark have a report."""
    empty_sample = OpenQuoteSample(state, market, now, np.empty(0, np.int64), None, np.empty(0), np.empty(0))
    if _count_reports(state, market)[1] < MIN_REPORT_COUNT:
        return empty_sample
    ranges = _select_ordinal_ranges(state)
    default_outcome: QuoteState = "void" if market.silence == "void" else "expired"
    rows = [row for each in ranges for row in read_report_times(connection, market_id, *each, default_outcome)]
    if not rows:
        return empty_sample
    *numeric_columns, customer_ids = zip(*rows, strict=True)
    ordinals, created_at, reported_at, shown = np.array(numeric_columns, np.float64)
    is_closed = ordinals < state.watermark
    is_eligible = is_closed | (created_at <= now - _MIN_AGE_FRACTION * market.window)
    is_eligible &= ~_find_unmarked_rows(shown > 0, np.isnan(reported_at), is_closed)
    if not (is_eligible & ~is_closed).any():
        return empty_sample
    chunks = [reader.read_shown_range(*each) for each in ranges]
    selected_ordinals, observation_rows, time_rows = np.intersect1d(
        np.concatenate([chunk_ordinals for _, chunk_ordinals in chunks]), ordinals, return_indices=True
    )
    is_kept = is_eligible[time_rows]
    selected_ordinals, time_rows = selected_ordinals[is_kept].astype(np.int64), time_rows[is_kept]
    if not (selected_ordinals >= state.watermark).any():
        return empty_sample
    observations = concatenate_observations([chunk for chunk, _ in chunks]).select_rows(observation_rows[is_kept])
    observations = _limit_customer_weights(observations, [customer_ids[row] for row in time_rows.tolist()], market)
    return OpenQuoteSample(
        state, market, now, selected_ordinals, observations, created_at[time_rows], reported_at[time_rows]
    )


def _count_reports(state: MarketState, market: Market) -> tuple[int, int]:
    """Return the number of reports that change the training data, and an upper bound on those above the watermark."""
    settled, trained = state.settled_totals, state.training_totals
    if market.silence == "void":
        report_count, trained_count = settled.quote_count, trained.quote_count
    else:
        report_count, trained_count = settled.sale_count, trained.sale_count
    return report_count, min(report_count - trained_count, state.quote_count - state.watermark - state.open_count)


def _select_ordinal_ranges(state: MarketState) -> list[tuple[int, int]]:
    """Return the half-open ranges to read: the latest closed quotes, and all or a sample of the others."""
    totals, watermark, end_ordinal = state.training_totals, state.watermark, state.quote_count
    closed_count = min(_CLOSED_SALE_COUNT * watermark // max(totals.sale_count, 1), _MAX_CLOSED_QUOTES, watermark)
    if end_ordinal - watermark <= MAX_OPEN_QUOTES:
        return [(watermark - closed_count, end_ordinal)]
    block_count = MAX_OPEN_QUOTES // _SAMPLE_BLOCK_QUOTES
    starts = np.linspace(watermark, end_ordinal - _SAMPLE_BLOCK_QUOTES, block_count).astype(np.int64).tolist()
    return [(watermark - closed_count, watermark), *((start, start + _SAMPLE_BLOCK_QUOTES) for start in starts)]


def _find_unmarked_rows(is_shown: BoolArray, is_unreported: BoolArray, is_closed: BoolArray) -> BoolArray:
    """Return a mask of the runs whose `/shown` calls are outstanding. There, only sales would count as shown."""
    if is_shown.all():
        return np.zeros(len(is_shown), np.bool_)
    is_marked = is_shown & is_unreported
    is_unmarked = find_deficit_rows(is_marked.astype(np.float64), is_unreported.astype(np.float64), is_closed)
    if is_unreported[~is_closed].any():
        is_unmarked[np.flatnonzero(is_marked).max(initial=-1) + 1 :] = True
    return is_unmarked & ~is_closed


def _limit_customer_weights(
    observations: Observations, customer_ids: Sequence[str | None], market: Market
) -> Observations:
    """Down-weight each customer's long runs of one outcome, as the watermark does when it passes them."""
    rows_by_customer = defaultdict(list)
    for row, customer_id in enumerate(customer_ids):
        if customer_id:
            rows_by_customer[customer_id].append(row)
    weight = np.ones(len(observations)) if observations.weight is None else observations.weight.copy()
    for rows in rows_by_customer.values():
        if len(rows) > FULL_WEIGHT_RUN_LENGTH:
            sale_flags = (observations.outcome[rows] != 0).tolist()
            run_lengths = extend_run_lengths(sale_flags, [], counts_sales=market.outcome == "purchase")
            weight[rows] = np.minimum(weight[rows], list(map(compute_weight, run_lengths)))
    return replace(observations, weight=weight)
