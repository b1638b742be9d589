"""Prices for choice sets under the `guided` policy: its trust region, exploration, objective and monotonicity."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.price_grid import PriceGrid
from tldp_core.pricing.choice_sets import (
    IndexRanges,
    find_ceiling_indices,
    find_floor_indices,
    optimize_set_prices,
    restrict_to_preferred,
)
from tldp_core.pricing.decision import PriceDecision, PricingBatch


class SetShape(NamedTuple):
    """The number of items in a choice set, and the lowest ratio of a price to the preceding one; 0 for no order."""

    item_count: int
    min_price_ratio: float


def select_set_prices(policy: ObjectivePolicy, grid: PriceGrid, batch: PricingBatch, shape: SetShape) -> PriceDecision:
    """Return joint prices for `batch`, whose consecutive rows form sets of `shape`, in a `purchase` market.

    The lowest allowed prices of each set must be in order. The result is in order, and within the allowed ranges.
    """
    if policy.is_cold_start:
        decision = policy.select_prices(batch)
    else:
        # One posterior sample per set, because the items' weights are compared with each other.
        batch = batch._replace(random_key=np.repeat(batch.random_key[:: shape.item_count], shape.item_count))
        decision = policy.apply_monotonicity(partial(_select_joint_prices, policy, grid, shape), batch)
    allowed = _reshape_ranges(shape, batch.min_index, batch.max_index)
    preferred_ranges = (_reshape_ranges(shape, indices, indices) for indices in decision)
    return PriceDecision._make(
        restrict_to_preferred(grid, allowed, preferred, shape.min_price_ratio).min_index.ravel()
        for preferred in preferred_ranges
    )


def _reshape_ranges(shape: SetShape, min_index: IntArray, max_index: IntArray) -> IndexRanges:
    return IndexRanges(min_index.reshape(-1, shape.item_count), max_index.reshape(-1, shape.item_count))


def _select_joint_prices(
    policy: ObjectivePolicy, grid: PriceGrid, shape: SetShape, batch: PricingBatch
) -> PriceDecision:
    offers = batch.offers
    lowest, highest = policy.find_supported_prices(offers)
    # The range is rounded outwards, so that a coarse grid can still be explored.
    supported = _reshape_ranges(shape, find_floor_indices(grid, lowest), find_ceiling_indices(grid, highest))
    allowed = _reshape_ranges(shape, batch.min_index, batch.max_index)
    ranges = restrict_to_preferred(grid, allowed, supported, shape.min_price_ratio)

    def optimize_prices(*, explores: bool) -> IntArray:
        objective = policy.adjust_batch(batch, explores=explores).objective

        def evaluate_candidates(candidate_prices: FloatArray) -> tuple[FloatArray, FloatArray]:
            prices = candidate_prices.reshape(len(batch.random_key), -1)
            unit_values = objective.compute_values("purchase", prices, np.ones(prices.shape))
            demand = (
                policy.sample_demand(offers, prices, batch.random_key)
                if explores
                else policy.predict_demand(offers, prices)
            )
            return unit_values.reshape(candidate_prices.shape), demand.reshape(candidate_prices.shape)

        return optimize_set_prices(grid, ranges, shape.min_price_ratio, evaluate_candidates).ravel()

    return PriceDecision(optimize_prices(explores=False), optimize_prices(explores=True))
