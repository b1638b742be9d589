"""The input and the output of price selection."""

from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray, KeyArray
from tldp_core.offers import Offers
from tldp_core.pricing.objective import Objective


class PricingBatch(NamedTuple):
    """Requests for a price, as C-contiguous arrays with one row per request.

    Attributes:
        covariates: Encoded as in `Observations.covariates`.
        objective: What each request's price maximises.
        min_index: The lowest allowed index into the price grid.
        max_index: The highest allowed index into the price grid, inclusive.
        random_key: The only source of randomness for each request; see `tldp_core.random`.
        item_key: See `Offers`.
        list_price: See `Offers`.
        local_time: See `Offers`.
        opportunity_cost: Subtracted from the value of each unit sold, on the scale of `objective.unit_cost`. It is
            separate because reported profit depends on the true cost. Only `ObjectivePolicy` reads it.
        tax_rate: The tax that each price includes, for `Goal.sale_value`. None means the market's.
    """

    covariates: FloatArray
    objective: Objective
    min_index: IntArray
    max_index: IntArray
    random_key: KeyArray
    item_key: IntArray | None = None
    list_price: FloatArray | None = None
    local_time: FloatArray | None = None
    opportunity_cost: FloatArray | None = None
    tax_rate: FloatArray | None = None

    @property
    def offers(self) -> Offers:
        return Offers(self.covariates, self.item_key, self.list_price, self.local_time)

    def select_rows(self, rows: slice | IntArray) -> "PricingBatch":
        """Return the requests selected by a slice or an index array."""
        objective = Objective._make(column[rows] for column in self.objective)
        return PricingBatch._make(
            objective if column is self.objective else None if column is None else np.asarray(column)[rows]
            for column in self
        )


class PriceDecision(NamedTuple):
    """The stages of a batch's prices, as indices into the price grid.

    Attributes:
        optimal_index: The allowed price that maximises the objective, before exploration. It equals `price_index`
            under a policy whose exploration is not a separate step.
        price_index: The price to quote.
    """

    optimal_index: IntArray
    price_index: IntArray
