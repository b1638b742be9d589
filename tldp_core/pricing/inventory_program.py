"""The dynamic programme that gives the opportunity cost, or bid price, of one unit of an item's inventory.

Stage 0 is the quotes being priced, and the later stages divide the remaining traffic. The action in each stage is a
bid price. The value function is piecewise linear on `_CELL_COUNT` cells of inventory. With few units a cell is one
unit, and the programme is that of Gallego and van Ryzin (1994). docs/inventory.md has the equations.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from tldp_core.arrays import FloatArray

_CELL_COUNT = 24
_MIN_DEMAND = 1e-9
_DERIVATIVE_STEP = 1e-3
_CELLS = np.arange(_CELL_COUNT)
_CELL_DISTANCES = _CELLS[None, :] - _CELLS[:, None]
"""Entry (j, i) is the cell that the j-th cell of demand consumes if cell i is the highest; negative if none is left."""


class Stages(NamedTuple):
    """The demand for a batch of items.

    Attributes:
        bid_prices: The actions, ascending from 0. Shape (items, actions).
        demand: A stage's mean demand if its prices are optimal for a bid price. Shape (items, stages, actions).
        unit_value: The mean value of one of those units, without the bid price. Same shape.
        dispersion: A stage's demand has the variance `demand + dispersion * demand**2`. Shape (items, stages).
    """

    bid_prices: FloatArray
    demand: FloatArray
    unit_value: FloatArray
    dispersion: FloatArray


def solve_program(stages: Stages, units: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each item's optimal bid price in stage 0 and its expected units sold, if it has `units` (at least 1)."""
    cell_size = np.maximum(units / _CELL_COUNT, 1.0)
    item_indices = np.arange(len(units))[:, None]
    # The expected value and the expected units sold, by the number of cells on hand minus 1.
    values, sales = np.zeros((2, len(units), _CELL_COUNT))
    for stage in range(stages.demand.shape[1] - 1, -1, -1):
        usage = _compute_cell_usage(stages.demand[:, stage], stages.dispersion[:, stage], cell_size)
        unit_costs = _compute_marginal_matrix(values, cell_size)
        stage_sales = usage.cumsum(axis=2)
        gains = stage_sales * stages.unit_value[:, stage, :, None] - usage @ unit_costs
        best_actions = item_indices, gains.argmax(axis=1), _CELLS
        sales = sales + (stage_sales - usage @ _compute_marginal_matrix(sales, cell_size))[best_actions]
        values = values + gains[best_actions]

    # The first-order condition of stage 0 is smoother in `units` than the best of the discrete actions.
    demand, unit_value = stages.demand[:, 0] * (1 + _DERIVATIVE_STEP), stages.unit_value[:, 0, :, None]
    added_usage = (_compute_cell_usage(demand, stages.dispersion[:, 0], cell_size) - usage) / _DERIVATIVE_STEP
    added_gain = added_usage.cumsum(axis=2) * unit_value - added_usage @ unit_costs
    implied_bid_prices = unit_value - added_gain / np.maximum(stage_sales, _MIN_DEMAND**2)

    position = np.clip(units / cell_size - 1, 0, _CELL_COUNT - 1)
    weights = np.maximum(1 - np.abs(position[:, None] - _CELLS), 0)
    excess = (implied_bid_prices * weights[:, None]).sum(axis=2) - stages.bid_prices
    return _find_first_root(stages.bid_prices, excess), np.minimum((sales * weights).sum(axis=1), units)


def _compute_marginal_matrix(totals: FloatArray, cell_size: FloatArray) -> FloatArray:
    """Return the slope of `totals` in each cell of `_CELL_DISTANCES`, and 0 where no cell is left."""
    slopes = np.zeros((len(totals), 2 * _CELL_COUNT))
    slopes[:, :_CELL_COUNT] = totals
    slopes[:, 1:_CELL_COUNT] -= totals[:, :-1]
    matrix: FloatArray = np.take(slopes / cell_size[:, None], _CELL_DISTANCES, axis=1)
    return matrix


def _compute_cell_usage(demand: FloatArray, dispersion: FloatArray, cell_size: FloatArray) -> FloatArray:
    """Return the expected units of demand that fall into each successive cell, with shape (items, actions, cells)."""
    mean, dispersion = np.maximum(demand, _MIN_DEMAND)[:, :, None], dispersion[:, None, None]
    usage, is_exact = np.empty((*demand.shape, _CELL_COUNT)), cell_size == 1
    if is_exact.any():
        usage[is_exact] = _compute_survival(mean[is_exact], dispersion[is_exact])
    if not is_exact.all():
        usage[~is_exact] = _compute_lognormal_usage(mean[~is_exact], dispersion[~is_exact], cell_size[~is_exact])
    return usage


def _compute_survival(mean: FloatArray, dispersion: FloatArray) -> FloatArray:
    """Return P(demand > j) for each cell j: negative binomial, or binomial if `dispersion` is -1 / trials."""
    dispersion = np.where(dispersion == 0, 1e-9, dispersion)
    scaled_mean = np.maximum(dispersion * mean, 1e-9 - 1)
    log_zero_probability = -np.log1p(scaled_mean) / dispersion
    ratios = mean / (1 + scaled_mean) * (np.maximum(1 + dispersion * _CELLS[:-1], 0) / _CELLS[1:])
    probabilities = np.concatenate([np.exp(log_zero_probability), ratios], axis=2).cumprod(axis=2)
    probabilities[:, :, :1] = np.expm1(log_zero_probability)  # Subtracts 1 without cancellation at a small mean.
    survival: FloatArray = np.maximum(-probabilities.cumsum(axis=2), 0)
    return survival


def _compute_lognormal_usage(mean: FloatArray, dispersion: FloatArray, cell_size: FloatArray) -> FloatArray:
    deviation = np.sqrt(np.log1p(np.maximum(1 / mean + dispersion, 1e-6)))
    limits = cell_size[:, None, None] * (_CELLS + 1)
    score = (np.log(mean) - np.log(limits)) / deviation + deviation / 2
    excess_demand = mean * ndtr(score) - limits * ndtr(score - deviation)
    usage: FloatArray = np.concatenate([mean, excess_demand[:, :, :-1]], axis=2) - excess_demand
    return usage


def _find_first_root(points: FloatArray, values: FloatArray) -> FloatArray:
    """Return, for each row, the first point at which the linear interpolant of `values` is at most 0, or the last."""
    is_crossed = values <= 0
    is_crossed[:, -1] = True
    rows, upper = np.arange(len(points)), np.maximum(is_crossed.argmax(axis=1), 1)
    lower_value, lower_point = values[rows, upper - 1], points[rows, upper - 1]
    fraction = np.clip(lower_value / np.maximum(lower_value - values[rows, upper], 1e-300), 0, 1)
    root: FloatArray = lower_point + fraction * (points[rows, upper] - lower_point)
    return root
