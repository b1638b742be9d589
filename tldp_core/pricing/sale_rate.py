"""The Lagrange multiplier of a minimum sale rate: the value added to each sale so that the prices reach that rate."""

from collections.abc import Callable
from typing import NamedTuple

_BISECTION_COUNT = 11
_MAX_RELATIVE_MULTIPLIER = 1e4
_MAX_RATE_FRACTION = 0.99
"""No profit is spent on the last 1% of the highest attainable rate, unless that meets the minimum."""


class SaleRateSolution(NamedTuple):
    """The result of `solve_multiplier`. The rates are NaN until the demand model has data.

    Attributes:
        multiplier: The amount added to the value of each unit sold; 0 if the constraint is not active.
        predicted_rate: The expected units sold per quote with that multiplier.
        max_rate: The expected units sold per quote at the lowest allowed prices.
    """

    multiplier: float = 0.0
    predicted_rate: float = float("nan")
    max_rate: float = float("nan")


def solve_multiplier(
    predict_rate: Callable[[float], float], min_rate: float, margin: float, value_scale: float
) -> SaleRateSolution:
    """Return the smallest multiplier at which the non-decreasing `predict_rate` reaches `min_rate + margin`.

    `value_scale` is the typical value of a sale. The search is most precise for multipliers of that magnitude.
    """
    initial_rate, high_multiplier = predict_rate(0.0), _MAX_RELATIVE_MULTIPLIER * value_scale
    high_rate = max_rate = max(predict_rate(high_multiplier), initial_rate)
    target = min(min_rate + margin, _MAX_RATE_FRACTION * max_rate)
    if max_rate >= min_rate:
        target = max(target, min_rate)
    if initial_rate >= target:
        return SaleRateSolution(0.0, initial_rate, max_rate)
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        multiplier = value_scale * middle / (1 - middle)
        if (rate := predict_rate(multiplier)) >= target:
            high, high_multiplier, high_rate = middle, multiplier, rate
        else:
            low = middle
    return SaleRateSolution(high_multiplier, high_rate, max_rate)
