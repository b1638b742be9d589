"""The table of each item's demand and elasticity at its list price."""

from typing import Any

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.demand_model.encoder import EncodedFrame
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.demand_model.fitted_state import FittedState
from tldp_pricing.demand_model.intervals import compute_interval
from tldp_pricing.demand_model.prediction import PricedOffers


def estimate_items(state: FittedState, encoded: EncodedFrame, level: float) -> dict[str, Any]:
    """Return columns with one entry per item of `encoded`, by id. An estimate is the mean over the item's rows."""
    offers, items = encoded.offers, encoded.items
    if items is None or offers.item_key is None or offers.list_price is None:
        raise InvalidInputError("the model has no items; set item_id and call fit")
    _, first_rows, row_counts = np.unique(items.codes, return_index=True, return_counts=True)
    priced_offers = PricedOffers(state.estimator, offers, offers.list_price)
    low, high = compute_interval(state, priced_offers, level, "expected")

    def average_by_item(values: FloatArray) -> FloatArray:
        return np.bincount(items.codes, values, len(row_counts)) / row_counts

    return {
        "item_id": items.ids,
        "training_row_count": state.items.find_entries(offers.item_key[first_rows])[1],
        "list_price": average_by_item(offers.list_price),
        "demand": average_by_item(priced_offers.predict_means()),
        "demand_low": average_by_item(low),
        "demand_high": average_by_item(high),
        "elasticity": average_by_item(priced_offers.predict_elasticities()),
    }
