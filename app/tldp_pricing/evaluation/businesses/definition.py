"""The types that define a simulated business. Times are in days since `START_TIME`, and history is before day 0."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Self

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray

START_TIME = datetime(2027, 1, 4, tzinfo=UTC)
"""Day 0, which is midnight on a Monday."""


@dataclass(frozen=True)
class Visits:
    """Price requests in chronological order.

    Attributes:
        day: The time of the request, a multiple of the business's `step_days`.
        item_index: The requested item; 0 in a business with one product.
        covariates: Shape (visits, covariates), in [0, 1].
        list_price: The price that the business charges without a policy.
        cost: The unit cost or, with inventory, the salvage value.
    """

    day: FloatArray
    item_index: IntArray
    covariates: FloatArray
    list_price: FloatArray
    cost: FloatArray

    def __len__(self) -> int:
        return len(self.day)

    def select_rows(self, rows: slice | IntArray | BoolArray) -> Self:
        """Return the visits selected by a slice, an index array or a mask."""
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})


@dataclass(frozen=True)
class Inventory:
    """The initial `units` of each item, and the day from which its unsold units are worth only their cost."""

    units: IntArray
    expiry_day: FloatArray


@dataclass(frozen=True)
class Scenario:
    """One random instance of a business.

    Attributes:
        visits: The historical visits, followed by the visits that a policy prices.
        curve_parameters: Shape (parameters, visits): the arguments of `Business.compute_curve`, hidden from policies.
        history_price: The price of each historical visit.
    """

    visits: Visits
    curve_parameters: FloatArray
    history_price: FloatArray
    inventory: Inventory | None = None

    @property
    def history_count(self) -> int:
        return len(self.history_price)


DelaySampler = Callable[[np.random.Generator, FloatArray, BoolArray], FloatArray]
"""Maps relative prices and sale flags to the days until each outcome is reported; infinity if it never is."""


def report_sales_immediately(rng: np.random.Generator, relative_price: FloatArray, is_sale: BoolArray) -> FloatArray:
    """A `DelaySampler` for a checkout that reports each sale at once, and never reports a no-sale."""
    return np.where(is_sale, 0.0, np.inf)


def report_all_immediately(rng: np.random.Generator, relative_price: FloatArray, is_sale: BoolArray) -> FloatArray:
    """A `DelaySampler` for a price list, whose outcomes are all reported at the end of the period."""
    return np.zeros(len(is_sale))


@dataclass(frozen=True)
class Business:
    """A market's settings and its true demand. A relative price is a multiple of the visit's list price.

    Attributes:
        summary: What makes the business hard to price.
        create_scenario: Takes a random generator and a multiplier of the number of visits.
        compute_curve: Takes relative prices and the curve parameters, and returns the sale probability or mean units.
        relative_bounds: The lowest and the highest relative price.
        step_days: The interval at which the clock advances.
        window_days: The market's feedback window.
    """

    summary: str
    create_scenario: Callable[[np.random.Generator, float], Scenario]
    compute_curve: Callable[..., FloatArray]
    relative_bounds: tuple[float, float]
    step_days: float
    window_days: float
    outcome: Literal["purchase", "units"] = "purchase"
    silence: Literal["no_sale", "void"] = "no_sale"
    sample_delays: DelaySampler = report_sales_immediately
    is_catalogue: bool = False

    def compute_demand(self, scenario: Scenario, rows: IntArray, prices: FloatArray) -> FloatArray:
        """Return the expected outcome of the visits in `rows` at `prices`, which has the shape (rows, prices)."""
        relative_prices = prices / scenario.visits.list_price[rows, None]
        return self.compute_curve(relative_prices, *scenario.curve_parameters[:, rows, None])
