"""The range of prices observed for each item or customer segment, which is the optimizer's trust region."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import Float32Array, FloatArray, IntArray
from tldp_core.demand.item_effects import find_keys
from tldp_core.demand.response_curves import MIN_RELATIVE_RANGE
from tldp_core.demand.training_data import DemandSpec, TrainingData
from tldp_core.demand.trees import (
    NODE_WIDTH,
    Split,
    create_split_target,
    find_best_splits,
    find_leaf,
    find_leaves,
    grow_tree,
)
from tldp_core.jit import compile_kernel
from tldp_core.offers import NO_KEY
from tldp_core.price_grid import PriceGrid, find_nearest_index

MAX_EXTRAPOLATION = 0.05
"""How far a price may lie outside the support, as a fraction of the market's price range."""
_SIDES = np.array([-1.0, 1.0])


@dataclass(frozen=True)
class SupportSettings:
    """How segments and their ranges are estimated.

    Attributes:
        max_rows: The limit on the historical rows that are used.
        quantiles: The quantiles of a segment's historical prices that bound its support.
        min_segment_rows: The rows that a segment needs.
        min_split_gain: The gain that a split needs, as a multiple of the variance of the node's prices.
        max_nodes: The limit on the nodes of the tree.
        min_new_observations: The support extends to a price once this many new observations are at or beyond it.
        item_margin_factor: An item's price may exceed its own range of prices by this factor.
        owner_price_factor: Prices within this factor of a list price are always supported, and so are those within
            it of the baseline price if there is no history.
    """

    max_rows: int = 100_000
    quantiles: tuple[float, float] = (0.005, 0.995)
    min_segment_rows: int = 20
    min_split_gain: float = 12.0
    max_nodes: int = 511
    min_new_observations: int = 5
    item_margin_factor: float = 1.15
    owner_price_factor: float = 1.25


SETTINGS = SupportSettings()


class PriceSupport(NamedTuple):
    """The ranges of the observed prices.

    Attributes:
        nodes: A tree of segments.
        bounds: Each node's lowest and highest price, on a scale where the market's range is [0, 1].
        item_keys: The items that have been offered, sorted.
        item_bounds: Each item's lowest and highest relative price.
    """

    nodes: FloatArray
    bounds: FloatArray
    item_keys: IntArray = np.empty(0, np.int64)
    item_bounds: Float32Array = np.empty((0, 2), np.float32)

    def find_limits(self, covariates: FloatArray, item_key: IntArray | None, spec: DemandSpec) -> FloatArray:
        """Return each offer's lowest and highest observed relative price, followed by the two with their margins.

        `covariates` includes the context. An item that has been offered has its own range, and any other offer has
        its segment's. An item's margins also cover the prices near its list price.
        """
        min_price = spec.min_relative_price
        limits = _find_segment_limits(self.nodes, self.bounds, covariates, min_price)
        if item_key is not None and min_price > 0:
            indices, is_found = find_keys(self.item_keys, item_key)
            limits[is_found, :2] = self.item_bounds[indices]
            has_item, margins = item_key != NO_KEY, limits[:, :2] * SETTINGS.item_margin_factor**_SIDES
            if spec.is_relative:
                lowest, highest = SETTINGS.owner_price_factor**_SIDES / spec.reference_price
                margins = margins.clip((0, highest), (lowest, np.inf))
            limits[has_item, 2:] = margins[has_item]
        return limits


FULL_SUPPORT = PriceSupport(np.zeros((1, NODE_WIDTH)), np.array([[0.0, 1.0]]))


def create_cold_start_support(owner_price: float, min_price: float) -> PriceSupport:
    """Return the support around the relative `owner_price`, in a market whose lowest relative price is `min_price`."""
    prices = owner_price * SETTINGS.owner_price_factor ** _SIDES[None]
    return FULL_SUPPORT._replace(bounds=np.clip((prices - min_price) / max(1 - min_price, MIN_RELATIVE_RANGE), 0, 1))


def estimate_price_support(history: TrainingData) -> PriceSupport:
    """Segment the customers in `history` by the prices that they were offered. With no rows, allow every price."""
    if not len(history):
        return FULL_SUPPORT
    support = extend_item_support(FULL_SUPPORT, history)
    history = history.sample_rows(SETTINGS.max_rows)
    prices = history.normalized_price
    target = create_split_target(prices, np.ones(len(history)), float(SETTINGS.min_segment_rows))

    def compute_bounds(rows: IntArray) -> FloatArray:
        return np.quantile(prices[rows], SETTINGS.quantiles, method="nearest")

    def split_node(rows: IntArray, bounds: FloatArray) -> tuple[Split, FloatArray, FloatArray] | None:
        for split in find_best_splits(history.bins, rows, target):
            first_rows, second_rows = rows[split.mask], rows[~split.mask]
            if (
                min(len(first_rows), len(second_rows)) >= SETTINGS.min_segment_rows
                and split.gain > SETTINGS.min_split_gain * prices[rows].var()
                and np.ptp(bounds) > MAX_EXTRAPOLATION
            ):
                return split, compute_bounds(first_rows), compute_bounds(second_rows)
        return None

    all_rows = np.arange(len(history))
    max_nodes = 1 if history.has_items else SETTINGS.max_nodes
    nodes, bounds = grow_tree(all_rows, compute_bounds(all_rows), split_node, max_nodes)
    return support._replace(nodes=nodes, bounds=np.array(bounds))


def extend_price_support(support: PriceSupport, data: TrainingData) -> PriceSupport:
    """Return `support` widened to the prices that `data` has enough observations of."""
    bounds, leaves = support.bounds.copy(), find_leaves(support.nodes, 0, data.covariates)
    min_count = SETTINGS.min_new_observations
    for leaf in np.flatnonzero(np.bincount(leaves) >= min_count):
        prices = np.sort(data.normalized_price[leaves == leaf])
        bounds[leaf] = min(bounds[leaf, 0], prices[min_count - 1]), max(bounds[leaf, 1], prices[-min_count])
    return extend_item_support(support._replace(bounds=bounds), data)


def extend_item_support(support: PriceSupport, data: TrainingData) -> PriceSupport:
    """Return `support` with the range of each item widened to its prices in `data`."""
    if not data.has_items:
        return support
    rows = data.item_key != NO_KEY
    keys, codes = np.unique(np.concatenate([support.item_keys, data.item_key[rows]]), return_inverse=True)
    prices = np.clip(data.price[rows], data.min_price, 1).astype(np.float32)
    lowest, highest = np.full(len(keys), np.inf, np.float32), np.full(len(keys), -np.inf, np.float32)
    np.minimum.at(lowest, codes, np.concatenate([support.item_bounds[:, 0], prices]))
    np.maximum.at(highest, codes, np.concatenate([support.item_bounds[:, 1], prices]))
    return support._replace(item_keys=keys, item_bounds=np.column_stack([lowest, highest]))


@compile_kernel
def _find_segment_limits(nodes: FloatArray, bounds: FloatArray, covariates: FloatArray, min_price: float) -> FloatArray:
    limits, width = np.empty((len(covariates), 4)), 1 - min_price
    for i in range(len(covariates)):
        leaf = find_leaf(nodes, 0, covariates[i])
        for side in range(2):
            limits[i, side] = min_price + width * bounds[leaf, side]
            limits[i, 2 + side] = limits[i, side] + (2 * side - 1) * MAX_EXTRAPOLATION * width
    return limits


@compile_kernel
def find_supported_range(grid: PriceGrid, limits: FloatArray, price_unit: float) -> tuple[int, int]:
    """Return the lowest and highest price index for one row of `find_limits`; they may lie one outside the grid.

    The range always includes the next grid price on each side of the support, however coarse the grid is.
    """
    low = find_nearest_index(grid, limits[0] * price_unit, 0, grid.size - 1) - 1
    high = find_nearest_index(grid, limits[1] * price_unit, 0, grid.size - 1) + 1
    return (
        min(find_nearest_index(grid, limits[2] * price_unit, 0, grid.size - 1), low),
        max(find_nearest_index(grid, limits[3] * price_unit, 0, grid.size - 1), high),
    )
