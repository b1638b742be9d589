"""How far a model's prices deviate from its optimum in order to learn."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tldp_core.demand.features import FAMILY_COLUMN, PREDICTOR_COLUMN, SELECTED
from tldp_core.demand.model import FittedModel
from tldp_core.demand.priors import RELATED_DISTANCE
from tldp_core.demand.response_curves import SENSITIVITY, SHIFT, compute_log_price_scale
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT


@dataclass(frozen=True)
class ExplorationSettings:
    """The strength of Thompson sampling, and of the random probes that search a revenue curve for a second peak.

    Attributes:
        sample_scale: The fraction of a posterior sample's deviation that a price responds to.
        revenue_factor: Multiplies `sample_scale` for revenue, whose curve may be flat over a wide range of prices.
        segment_factor: The largest relative increase of `sample_scale` in a market whose own observations have shown
            sharp segments, and which may have more.
        probe_budget: The cost of probes per quote, in standard deviations of revenue, times √(1 + training rows).
        source_row_equivalent: The training rows that a related source counts for in that; a closer one counts for more.
        item_factor: Multiplies `sample_scale` for the effects of an item.
        price_test_information: The fraction of quotes that are price tests is this divided by the price information,
            in units of the test distance.
            A test moves the price by a random distance, which teaches even if the model is confident and wrong.
        price_test_distance: The mean distance of a test, in units of the reciprocal of the price sensitivity.
        max_price_test_distance: The limit on that mean, in log price.
        max_price_test_rate: The limit on the fraction of tests.
        related_information_fraction: The fraction of a source's price information that counts, unless the target
            is assumed to equal it.
    """

    sample_scale: float = 0.5
    revenue_factor: float = 0.25
    segment_factor: float = 1.0
    probe_budget: float = 0.75
    source_row_equivalent: int = 25_000
    item_factor: float = 1.0
    price_test_information: float = 3.0
    price_test_distance: float = 1.5
    max_price_test_distance: float = 0.33
    max_price_test_rate: float = 0.5
    related_information_fraction: float = 0.3


SETTINGS = ExplorationSettings()


class Exploration(NamedTuple):
    """One model's exploration. With `is_cold_start`, prices are random because the model has no information."""

    sample_scale: float = 0.0
    is_cold_start: bool = False
    probe_budget: float = 0.0
    item_factor: float = 0.0
    price_test_rate: float = 0.0
    price_test_distance: float = 0.0


def compute_exploration(model: FittedModel, min_price: float) -> Exploration:
    """Return the exploration for the quotes that `model` prices, where the lowest relative price is `min_price`."""
    inherited_count = model.inherited_term_count
    if model.curve.is_revenue:
        source_rows = SETTINGS.source_row_equivalent * bool(inherited_count) / model.prior.source_distance
        probe_budget = SETTINGS.probe_budget / math.sqrt(1 + model.training_row_count + source_rows)
        return Exploration(
            SETTINGS.sample_scale * SETTINGS.revenue_factor, model.is_cold_start, probe_budget, SETTINGS.item_factor
        )
    terms, coefficients = model.terms[inherited_count:], model.coefficients[inherited_count:]
    is_segment_shift = (terms[:, PREDICTOR_COLUMN] == SHIFT) & (terms[:, FAMILY_COLUMN] == SELECTED)
    segment_size = min(float(np.abs(coefficients[is_segment_shift]).sum()), 1.0)
    sample_scale = SETTINGS.sample_scale * (1 + SETTINGS.segment_factor * segment_size)
    fraction = SETTINGS.related_information_fraction if model.prior.source_distance == RELATED_DISTANCE else 1.0
    information = model.price_information + fraction * model.prior.price_information
    sensitivity = math.exp(model.coefficients[SHARED_TERM_COUNT + SENSITIVITY]) / compute_log_price_scale(min_price)
    distance = min(SETTINGS.price_test_distance / sensitivity, SETTINGS.max_price_test_distance)
    test_rate = min(SETTINGS.price_test_information * distance**2 / (information + 1e-9), SETTINGS.max_price_test_rate)
    return Exploration(sample_scale, model.is_cold_start, 0.0, SETTINGS.item_factor, test_rate, distance)
