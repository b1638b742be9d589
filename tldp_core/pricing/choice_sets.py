"""Joint prices for items that compete on one page, under a multinomial logit.

Item i has the weight w = q / (1 - q), where q is the probability of buying it rather than nothing. With unit values v,
a page is worth R = sum(v w) / (1 + sum(w)). The best R is the fixed point of R = max sum((v - R) w) (Dinkelbach 1967).
That maximum separates by item, apart from the ordering constraint, which dynamic programming handles.

Arrays have the shape (sets, items) or (sets, items, candidates), unless their description gives another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.price_grid import PriceGrid

_CANDIDATE_COUNT = 33
"""The prices per item in each pass. It is odd, so that a refinement's center is a candidate."""
_REFINEMENT_RADIUS = 2
"""A refinement spans this many of the previous pass's intervals on each side of its best price."""
_MAX_PASSES = 4
_MAX_ITERATIONS = 30
_PROBABILITY_BOUNDS = 1e-12, 1 - 1e-9
_RATIO_TOLERANCE = 1e-13
"""Absorbs floating-point error, so that 11 is 1.1 times 10."""

CandidateEvaluator = Callable[[FloatArray], tuple[FloatArray, FloatArray]]
"""Maps candidate prices to the value of a unit sold and the probability q at each of them."""


class IndexRanges(NamedTuple):
    """The lowest and highest allowed index into the price grid of each item, inclusive."""

    min_index: IntArray
    max_index: IntArray


def find_ceiling_indices(grid: PriceGrid, prices: FloatArray) -> IntArray:
    """Return the index of the lowest grid price that is at least each of `prices`; `grid.size` if there is none."""
    prices = prices * (1 - _RATIO_TOLERANCE)
    if len(grid.ladder):
        return np.searchsorted(grid.ladder, prices)
    return np.clip(np.ceil((prices - grid.min_price) / grid.step), 0, grid.size).astype(np.int64)


def find_floor_indices(grid: PriceGrid, prices: FloatArray) -> IntArray:
    """Return the index of the highest grid price that is at most each of `prices`; -1 if there is none."""
    return find_ceiling_indices(grid, prices * (1 + 2 * _RATIO_TOLERANCE)) - 1


def restrict_to_preferred(
    grid: PriceGrid, allowed: IndexRanges, preferred: IndexRanges, min_price_ratio: float
) -> IndexRanges:
    """Return the part of `allowed` that is nearest to `preferred`, and whose lowest prices are in order.

    The lowest prices of `allowed` must be in order. A `min_price_ratio` of 0 means that every sequence is in order.
    An item leaves its preferred range only if the order requires it.
    """
    limits = allowed.max_index.copy()
    for item in reversed(range(limits.shape[1] - 1 if min_price_ratio else 0)):
        highest = find_floor_indices(grid, grid.get_prices(limits[:, item + 1]) / min_price_ratio)
        limits[:, item] = np.clip(highest, allowed.min_index[:, item], limits[:, item])
    min_index, max_index = (np.clip(indices, allowed.min_index, limits) for indices in preferred)
    for item in range(1, limits.shape[1]):
        lowest = find_ceiling_indices(grid, min_price_ratio * grid.get_prices(min_index[:, item - 1]))
        min_index[:, item] = np.clip(lowest, min_index[:, item], limits[:, item])
    return IndexRanges(min_index, np.maximum(min_index, max_index))


def optimize_set_prices(
    grid: PriceGrid, ranges: IndexRanges, min_price_ratio: float, evaluate_candidates: CandidateEvaluator
) -> IntArray:
    """Return the price indices in `ranges` that maximise each set's value. Its lowest prices must be in order.

    A set's result does not depend on the other sets.
    """
    min_index, max_index = (indices[..., None] for indices in ranges)
    positions = np.linspace(-1, 1, _CANDIDATE_COUNT)
    center, radius = (min_index + max_index) / 2, (max_index - min_index) / 2
    best_indices, is_active = ranges.min_index, np.ones(len(min_index), np.bool_)
    for _ in range(_MAX_PASSES):
        candidates = np.clip(np.rint(center + radius * positions).astype(np.int64), min_index, max_index)
        prices = grid.get_prices(candidates)
        unit_values, probabilities = evaluate_candidates(prices)
        probabilities = np.clip(probabilities, *_PROBABILITY_BOUNDS)
        choices = _solve_fixed_point(prices, unit_values, probabilities / (1 - probabilities), min_price_ratio)
        best_indices = np.where(is_active[:, None], _select_candidates(candidates, choices), best_indices)
        interval = 2 * radius / (_CANDIDATE_COUNT - 1)
        is_active &= (interval > 1).any(axis=(1, 2))
        if not is_active.any():
            break
        center, radius = best_indices[..., None], np.maximum(_REFINEMENT_RADIUS * interval, _CANDIDATE_COUNT // 2)
    return best_indices


def _select_candidates(values: NDArray[Any], choices: IntArray) -> NDArray[Any]:
    return np.take_along_axis(values, choices[..., None], axis=2)[..., 0]


def _solve_fixed_point(
    prices: FloatArray, unit_values: FloatArray, weights: FloatArray, min_price_ratio: float
) -> IntArray:
    """Return the position of each item's best candidate."""
    min_prices = prices[:, :-1] * min_price_ratio * (1 - _RATIO_TOLERANCE)
    # Entry [set, item, k, j] is True if candidate k of the next item may follow candidate j of this item.
    is_ordered = prices[:, 1:, :, None] >= min_prices[:, :, None, :]
    page_values, choices = np.zeros(len(prices)), np.full(prices.shape[:2], -1)
    for _ in range(_MAX_ITERATIONS):
        previous_choices = choices
        choices = _maximize_ordered_sum((unit_values - page_values[:, None, None]) * weights, is_ordered)
        if np.array_equal(choices, previous_choices):
            break
        chosen_weights = _select_candidates(weights, choices)
        total_values = (_select_candidates(unit_values, choices) * chosen_weights).sum(axis=1)
        page_values = total_values / (1 + chosen_weights.sum(axis=1))
    return choices


def _maximize_ordered_sum(scores: FloatArray, is_ordered: BoolArray) -> IntArray:
    """Return the candidate of each item that maximises the sum of `scores`, among the sequences that `is_ordered`."""
    totals, predecessors = scores[:, 0], []
    for item in range(1, scores.shape[1]):
        reachable_totals = np.where(is_ordered[:, item - 1], totals[:, None, :], -np.inf)
        predecessors.append(reachable_totals.argmax(axis=2))
        totals = scores[:, item] + reachable_totals.max(axis=2)
    choices, set_indices = [totals.argmax(axis=1)], np.arange(len(scores))
    for predecessor in reversed(predecessors):
        choices.append(predecessor[set_indices, choices[-1]])
    return np.stack(choices[::-1], axis=1)
