"""The results that demand estimation returns to its callers."""

from typing import NamedTuple

from tldp_core.arrays import FloatArray

Z_SCORE_90 = 1.645
"""The half-width of a 90% normal interval, in standard deviations."""


class DemandCurve(NamedTuple):
    """The expected outcome at each price, and the bounds of its 90% credible interval."""

    mean: FloatArray
    low: FloatArray
    high: FloatArray


class SourceDifference(NamedTuple):
    """The best approximation of the target's demand at price p by `volume_factor * source(p / price_factor)`.

    `relative_error` is the norm of that approximation's residuals divided by the norm of the target's demand.
    """

    price_factor: float
    volume_factor: float
    relative_error: float


class PartitionCells(NamedTuple):
    """The cells of a policy's partition, for plotting. The last axis is the price, and every axis spans [0, 1].

    Attributes:
        center: Shape (cells, axes). NaN on an axis that the cell spans entirely.
        radius: Shape (cells,) for balls, or (cells, axes) for boxes.
        observation_count: The number of observations in each cell.
        value: The cell's estimate of its observations' reward; higher is better.
    """

    center: FloatArray
    radius: FloatArray
    observation_count: FloatArray
    value: FloatArray
