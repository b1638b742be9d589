"""The prices that a market may charge, indexed in ascending order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.jit import compile_kernel

_TIE_BREAK_FACTOR = 0.999
"""Below 1, so that rounding error cannot send a price halfway between two grid prices to the higher one."""


class PriceGrid(NamedTuple):
    """The price at index `i` is `ladder[i]` or, when `ladder` is empty, `min_price + i * step`.

    A stepped grid is never materialised, so its memory does not depend on `size`.
    """

    min_price: float
    step: float
    size: int
    ladder: FloatArray

    @property
    def max_price(self) -> float:
        return float(self.ladder[-1]) if len(self.ladder) else self.min_price + (self.size - 1) * self.step

    def get_prices(self, price_indices: IntArray) -> FloatArray:
        """Return the price at each of `price_indices`."""
        return self.ladder[price_indices] if len(self.ladder) else self.min_price + price_indices * self.step


def create_step_grid(min_price: float, step: float, size: int) -> PriceGrid:
    """Return the grid of `size` prices that starts at `min_price` and increases by `step`."""
    return PriceGrid(float(min_price), float(step), size, np.empty(0))


def create_ladder_grid(prices: Sequence[float]) -> PriceGrid:
    """Return the grid that contains exactly `prices`, which may be in any order."""
    ladder = np.array(sorted(prices), dtype=np.float64)
    return PriceGrid(float(ladder[0]), 0.0, len(ladder), ladder)


@compile_kernel
def get_price(grid: PriceGrid, price_index: int) -> float:
    """Return the price at `price_index`."""
    return float(grid.ladder[price_index]) if len(grid.ladder) else grid.min_price + price_index * grid.step


@compile_kernel
def find_floor_index(grid: PriceGrid, price: float) -> int:
    """Return the index of the highest grid price that is at most `price`, or -1 if there is none."""
    if len(grid.ladder):
        return int(np.searchsorted(grid.ladder, price, side="right")) - 1
    return int(min(max(np.floor((price - grid.min_price) / grid.step + 1e-9), -1.0), grid.size - 1.0))


@compile_kernel
def find_nearest_index(grid: PriceGrid, price: float, min_index: int, max_index: int) -> int:
    """Return the index from `min_index` to `max_index` whose price is nearest to `price`; the lower one on a tie."""
    index = min(max(find_floor_index(grid, price), min_index), max_index)
    if index < max_index and get_price(grid, index + 1) - price < _TIE_BREAK_FACTOR * (price - get_price(grid, index)):
        return index + 1
    return index
