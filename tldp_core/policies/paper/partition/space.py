"""The joint space of covariates and price, with the maximum norm as its metric. The price is the last axis.

A numeric covariate lies in [0, 1]. A categorical covariate's coordinate is its level index, and a missing value's is
-1. Both are at least 1 from every other value, so only the root ball contains two different ones.
"""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.jit import compile_kernel
from tldp_core.price_grid import PriceGrid, find_floor_index, get_price

MISSING_COORDINATE = -1.0
AXIS_MIDPOINT = 0.5
PRICE_RELATIVE_TOLERANCE = 1e-14
"""Two prices within this relative difference are equal up to floating-point rounding."""


@compile_kernel
def encode_coordinate(covariate: float) -> float:
    """Return `covariate`, or `MISSING_COORDINATE` if it is NaN."""
    return MISSING_COORDINATE if np.isnan(covariate) else covariate


@compile_kernel
def get_normalized_price(grid: PriceGrid, price_index: int) -> float:
    """Return the price at `price_index`, scaled so that the range of `grid` is [0, 1]."""
    if grid.size == 1:
        return AXIS_MIDPOINT
    return (get_price(grid, price_index) - grid.min_price) / (get_price(grid, grid.size - 1) - grid.min_price)


@compile_kernel
def normalize_price(grid: PriceGrid, price: float) -> float:
    """Scale `price`, which may be off the grid, so that the range of `grid` is [0, 1]. The result is not clipped."""
    max_price = get_price(grid, grid.size - 1)
    # The decimal 9.99 and the grid's 9.990000000000002 must fall on the same side of a ball's boundary.
    tolerance = PRICE_RELATIVE_TOLERANCE * max(abs(grid.min_price), abs(max_price))
    price_index = find_floor_index(grid, price + tolerance)
    if price_index >= 0 and abs(price - get_price(grid, price_index)) <= tolerance:
        return get_normalized_price(grid, price_index)
    return (price - grid.min_price) / (max_price - grid.min_price)


@compile_kernel
def encode_points(grid: PriceGrid, covariates: FloatArray, prices: FloatArray) -> FloatArray:
    """Return the coordinates of each row of `covariates` and its price, with the shape (rows, covariates + 1)."""
    points = np.empty((len(covariates), covariates.shape[1] + 1))
    for row in range(len(covariates)):
        for axis in range(covariates.shape[1]):
            points[row, axis] = encode_coordinate(covariates[row, axis])
        points[row, -1] = normalize_price(grid, prices[row])
    return points


def normalize_prices(grid: PriceGrid, prices: FloatArray) -> FloatArray:
    """Return `normalize_price` of each of `prices`."""
    return encode_points(grid, np.empty((len(prices), 0)), prices)[:, 0]


@compile_kernel
def count_prices_below(grid: PriceGrid, center: float, offset: float) -> int:
    """Return the number of grid prices for which normalized price - `center` < `offset`, by binary search."""
    start, stop = 0, grid.size
    while start < stop:
        middle = (start + stop) // 2
        if get_normalized_price(grid, middle) - center < offset:
            start = middle + 1
        else:
            stop = middle
    return start


@compile_kernel
def round_to_price_index(grid: PriceGrid, normalized_price: float) -> int:
    """Return the index of the grid price nearest to `normalized_price`; the lower index on an exact tie."""
    price = grid.min_price + normalized_price * (get_price(grid, grid.size - 1) - grid.min_price)
    lower_index = max(find_floor_index(grid, price), 0)
    upper_index = min(lower_index + 1, grid.size - 1)
    return lower_index if price - get_price(grid, lower_index) <= get_price(grid, upper_index) - price else upper_index


def encode_as_numeric(covariates: FloatArray, level_counts: tuple[int, ...]) -> FloatArray:
    """Return `covariates` in [0, 1], with the levels of a category evenly spaced and a missing value at 0.5."""
    if any(level_counts):
        covariates = np.where(np.array(level_counts) > 0, (covariates + 0.5) / np.maximum(level_counts, 1), covariates)
    return np.where(np.isnan(covariates), AXIS_MIDPOINT, covariates)
