"""The quantity that a price maximises."""

from typing import NamedTuple, TypeVar

import numpy as np
from numba.extending import register_jitable

from tldp_core.arrays import FloatArray
from tldp_core.observations import OutcomeType

AmountT = TypeVar("AmountT", float, FloatArray)


class Objective(NamedTuple):
    """A unit sold at `price` is worth `(revenue_factor + quadratic_factor * price) * price - unit_cost`.

    Profit has a `revenue_factor` of 1. A tax included in the price lowers the factor, and an opportunity cost adds
    to `unit_cost`. A `revenue` market maximises its expected outcome and ignores all fields.
    """

    unit_cost: FloatArray
    revenue_factor: FloatArray
    quadratic_factor: FloatArray

    def compute_values(self, outcome_type: OutcomeType, prices: FloatArray, demand: FloatArray) -> FloatArray:
        """Return the expected value of each offer. `prices` and `demand` have the shape (requests, prices)."""
        if outcome_type == "revenue":
            return demand
        unit_values: FloatArray = compute_unit_value(prices, *(column[:, None] for column in self))
        return unit_values * demand


@register_jitable  # type: ignore[untyped-decorator]
def compute_unit_value(
    price: AmountT, unit_cost: AmountT, revenue_factor: AmountT, quadratic_factor: AmountT
) -> AmountT:
    """Return the value of one unit sold at `price`. Kernels call it on floats, and Python code on arrays."""
    return (revenue_factor + quadratic_factor * price) * price - unit_cost


def create_profit_objective(unit_cost: FloatArray) -> Objective:
    """Return the objective (price - `unit_cost`) * demand, with one entry of `unit_cost` per request."""
    return Objective(unit_cost, np.ones(len(unit_cost)), np.zeros(len(unit_cost)))
