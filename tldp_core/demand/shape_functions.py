"""The two increasing functions that all customers share, tabulated on evenly spaced knots.

The shape function maps the log ratio of price to valuation to demand. The warp function maps the valuation predictor
to a log valuation. Each is the integral of the exponential of a spline, so it increases for any coefficients.
"""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.jit import compile_kernel

SHAPE_ROW, WARP_ROW = 0, 1
"""The rows of a shape table."""

_FIRST_KNOT, _KNOT_SPACING, _KNOT_COUNT = -4.0, 1 / 32, 225
_KNOTS = _FIRST_KNOT + _KNOT_SPACING * np.arange(_KNOT_COUNT)
_ZERO_KNOT_INDEX = 128
_CENTRAL_KNOTS = slice(96, 160)
"""The knots in [-1, 1)."""
_LOG_SLOPE_BOUNDS = (-12, 6)
_RELATIVE_BASIS_WIDTH = 0.9


def _create_gaussian_basis(first_center: float, last_center: float, count: int) -> FloatArray:
    centers = np.linspace(first_center, last_center, count)
    width = _RELATIVE_BASIS_WIDTH * (centers[1] - centers[0])
    return np.asarray(np.exp(-0.5 * ((_KNOTS[:, None] - centers) / width) ** 2))


_SHAPE_BASIS = np.column_stack([_KNOTS, np.ones_like(_KNOTS), _create_gaussian_basis(-1.25, 1.25, 9)])
_WARP_SPLINE = _create_gaussian_basis(-0.6, 0.6, 5)
_WARP_BASIS = np.column_stack([np.clip(_KNOTS, -1, 1), _WARP_SPLINE - _WARP_SPLINE[_CENTRAL_KNOTS].mean(axis=0)])

SHAPE_TREND_COUNT, WARP_TREND_COUNT = 2, 1
"""The number of leading basis functions that are not part of the spline."""
SHAPE_TERM_COUNT, WARP_TERM_COUNT = _SHAPE_BASIS.shape[1], _WARP_BASIS.shape[1]
SHARED_TERM_COUNT = SHAPE_TERM_COUNT + WARP_TERM_COUNT
"""A model's first terms are the coefficients of the shape function, followed by those of the warp function."""
TERM_SLICES = (slice(SHAPE_TERM_COUNT), slice(SHAPE_TERM_COUNT, SHARED_TERM_COUNT))


def _integrate_from_zero(slopes: FloatArray) -> FloatArray:
    areas = (np.cumsum(slopes, axis=0) - slopes / 2) * _KNOT_SPACING
    return np.asarray(areas - areas[_ZERO_KNOT_INDEX])


def tabulate_increasing_functions(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the shape table, of shape (2, knots), and its derivatives, of shape (knots, `SHARED_TERM_COUNT`)."""
    table, derivatives = np.zeros((2, _KNOT_COUNT)), np.zeros((_KNOT_COUNT, SHARED_TERM_COUNT))
    for row, (basis, terms) in enumerate(zip((_SHAPE_BASIS, _WARP_BASIS), TERM_SLICES, strict=True)):
        slopes = np.exp(np.clip(basis @ coefficients[terms], *_LOG_SLOPE_BOUNDS))
        table[row], derivatives[:, terms] = _integrate_from_zero(slopes), _integrate_from_zero(slopes[:, None] * basis)
    return table, derivatives


def tabulate_unconstrained_spline(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the arrays of `tabulate_increasing_functions` for a shape function that is the spline itself."""
    table, derivatives = np.zeros((2, _KNOT_COUNT)), np.zeros((_KNOT_COUNT, SHARED_TERM_COUNT))
    derivatives[:, SHAPE_TREND_COUNT:SHAPE_TERM_COUNT] = _SHAPE_BASIS[:, SHAPE_TREND_COUNT:]
    table[SHAPE_ROW] = derivatives @ coefficients[:SHARED_TERM_COUNT]
    return table, derivatives


@compile_kernel
def locate_knot(value: float) -> tuple[int, float]:
    """Return the index of the knot at or below `value`, and the distance from it in knot spacings.

    Outside the knots the distance leaves [0, 1], so interpolation becomes linear extrapolation.
    """
    position = (value - _FIRST_KNOT) / _KNOT_SPACING
    knot = int(min(max(position, 0.0), _KNOT_COUNT - 2.0))
    return knot, position - knot


@compile_kernel
def interpolate_table(table: FloatArray, row: int, value: float) -> tuple[float, float]:
    """Return the function in `table[row]` and its slope at `value`."""
    knot, fraction = locate_knot(value)
    difference = table[row, knot + 1] - table[row, knot]
    return table[row, knot] + fraction * difference, difference / _KNOT_SPACING
