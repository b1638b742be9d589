"""Requests that represent a market's customers, for estimates of what its prices are on average."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, Source, concatenate_observations
from tldp_core.offers import Offers
from tldp_core.policies.base import PolicyConfig
from tldp_core.price_grid import PriceGrid
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys, sample_row_indices

MAX_REFERENCE_ROWS = 2_000
_MIN_REFERENCE_ROWS = 200
"""With fewer observations, the sources' rows are added."""
_INDEX_TOLERANCE = 1e-9


def select_reference_rows(config: PolicyConfig, observations: Observations, sources: Sequence[Source]) -> Observations:
    """Return the latest `observations` and, while they are few, a sample of the sources. The result may be empty."""
    parts = [observations.select_rows(slice(-MAX_REFERENCE_ROWS, None))]
    for source in sorted(sources, key=lambda source: not source.is_target_history):
        if sum(map(len, parts)) < _MIN_REFERENCE_ROWS:
            parts.append(
                source.observations.select_rows(sample_row_indices(len(source.observations), MAX_REFERENCE_ROWS))
            )
    rows = concatenate_observations(parts)
    if config.relative_bounds:
        rows = rows.select_rows(slice(0) if rows.list_price is None else rows.list_price > 0)
    if config.default_cost and len(rows) and not np.ptp(rows.cost):
        # A constant cost is the market's own, which may have changed since.
        rows = replace(rows, cost=np.full(len(rows), config.default_cost))
    return rows


def create_reference_batch(config: PolicyConfig, offers: Offers, unit_cost: FloatArray) -> PricingBatch:
    """Return requests for `offers` that have no bounds but the market's price range, cost and minimum margin."""
    grid, row_count = config.price_grid, len(unit_cost)
    min_prices, max_prices = np.full(row_count, grid.min_price), np.full(row_count, grid.max_price)
    if config.relative_bounds and offers.list_price is not None:
        min_prices, max_prices = np.outer(config.relative_bounds, offers.list_price)
    if config.outcome_type != "revenue":
        min_prices = np.maximum(min_prices, unit_cost / (1 - config.min_margin))
    max_index = _to_indices(grid, np.floor(_compute_positions(grid, max_prices) + _INDEX_TOLERANCE))
    min_index = _to_indices(grid, np.ceil(_compute_positions(grid, min_prices) - _INDEX_TOLERANCE))
    return PricingBatch(
        offers.covariates,
        create_profit_objective(unit_cost),
        np.minimum(min_index, max_index),
        max_index,
        create_random_keys(config.seed, 0, row_count),
        item_key=offers.item_key,
        list_price=offers.list_price,
        local_time=offers.local_time,
    )


def _compute_positions(grid: PriceGrid, prices: FloatArray) -> FloatArray:
    if len(grid.ladder):
        return np.interp(prices, grid.ladder, np.arange(grid.size))
    return (prices - grid.min_price) / grid.step


def _to_indices(grid: PriceGrid, positions: FloatArray) -> IntArray:
    return positions.clip(0, grid.size - 1).astype(np.int64)
