"""Bid prices for a batch of items: a forecast of their remaining demand, passed to the dynamic programme."""

from typing import NamedTuple, Protocol

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.types import Z_SCORE_90, DemandCurve
from tldp_core.observations import OutcomeType
from tldp_core.offers import Offers
from tldp_core.pricing.inventory_profile import InventoryProfile
from tldp_core.pricing.inventory_program import Stages, solve_program
from tldp_core.pricing.objective import Objective

_FUTURE_STAGE_COUNT = 8
_POINTS_PER_STAGE = 4
_PRICE_COUNT = 20
_COARSE_ACTION_POSITIONS = np.linspace(0, 1, 10)
_ACTION_LOG_RATIOS = np.array(
    [np.inf, 1.2, 0.8, 0.5, 0.28, 0.12, 0, -0.12, -0.28, -0.5, -0.8, -1.2, -1.8, -2.6, -np.inf]
)
"""The actions are the bid prices at which the log of total demand over the units available has these values."""
_PRICE_RANGE_FACTORS = 1 / 3, 8.0
"""A wider price range is narrowed to these multiples of the optimal price without a bid price."""
_MAX_DEMAND_DEVIATION = 0.7
_SCENARIO_SCORES = np.array([[-1.0], [1.0]])
"""The standard scores of the two-point Gauss-Hermite rule."""
_MIN_DEMAND = 1e-9
_CUSTOMER_INDICES = np.array(
    [(stage + k + 1) % 4 + 4 * k for stage in range(_FUTURE_STAGE_COUNT + 1) for k in range(4)]
)
"""Each stage has one customer from each quartile of demand, and four consecutive stages have all 16."""
_FUTURE_FRACTIONS = (np.arange(_FUTURE_STAGE_COUNT * _POINTS_PER_STAGE) + 0.5) / (
    _FUTURE_STAGE_COUNT * _POINTS_PER_STAGE
)


class DemandPredictor(Protocol):
    """The part of `DemandPolicy` that a plan needs."""

    def predict_demand(self, offers: Offers, prices: FloatArray) -> FloatArray: ...

    def predict_interval(self, offers: Offers, prices: FloatArray) -> DemandCurve: ...


class InventoryBatch(NamedTuple):
    """The state of several items, with one row per item.

    Attributes:
        offers: One of the quotes being priced.
        objective: The objective of that quote, without a bid price.
        min_price: The lowest price that the item may have until its deadline.
        max_price: The highest such price.
        units: The units available, at least 1.
        current_count: The number of quotes being priced.
        future_count: The expected number of later quotes.
        rate_variance: The squared coefficient of variation of the rate from which `future_count` was forecast.
        time_to_deadline: In seconds, above 0.
        local_deadline: The deadline as a local time.
    """

    offers: Offers
    objective: Objective
    min_price: FloatArray
    max_price: FloatArray
    units: FloatArray
    current_count: FloatArray
    future_count: FloatArray
    rate_variance: FloatArray
    time_to_deadline: FloatArray
    local_deadline: FloatArray


class InventoryPlans(NamedTuple):
    """The result for each item of an `InventoryBatch`.

    Attributes:
        bid_price: The amount to add to the unit cost of the current quotes.
        units_left: The expected units at the deadline.
        sell_out_margin: The seconds before the deadline at which the mean demand at `bid_price` reaches the units
            available; NaN if it does not.
    """

    bid_price: FloatArray
    units_left: FloatArray
    sell_out_margin: FloatArray


class _Curves(NamedTuple):
    """The demand and the value of one unit, with the shape (items * points, prices)."""

    demand: FloatArray
    unit_values: FloatArray


def compute_plans(
    predictor: DemandPredictor, outcome_type: OutcomeType, profile: InventoryProfile, batch: InventoryBatch
) -> InventoryPlans:
    """Return the plan of each item of `batch`, which does not depend on the other items."""
    batch, demand_deviation = _inspect_current_offers(predictor, outcome_type, batch)
    current_count, future_count = batch.current_count[:, None], batch.future_count[:, None]
    # The offset of half a quote makes the times exact for quotes at regular intervals, such as a weekly price list.
    fractions = (current_count - 0.5 + future_count * _FUTURE_FRACTIONS) / (current_count + future_count)
    times = profile.find_times(batch.time_to_deadline, np.pad(fractions, ((0, 0), (_POINTS_PER_STAGE, 0))))
    curves = _predict_curves(predictor, outcome_type, profile, batch, times)

    counts = np.hstack([current_count, np.repeat(future_count / _FUTURE_STAGE_COUNT, _FUTURE_STAGE_COUNT, axis=1)])
    dispersion = profile.dispersion / np.maximum(counts, 1e-3)
    if outcome_type == "purchase":
        dispersion[:, 0] = -1 / batch.current_count
    actions = _select_actions(curves, counts, batch)
    stages = Stages(actions, *_compute_responses(curves, counts, actions), dispersion)
    bid_price, units_sold = _average_scenarios(stages, batch, outcome_type, demand_deviation)
    return InventoryPlans(bid_price, batch.units - units_sold, _find_sell_out_margins(stages, bid_price, batch, times))


def _inspect_current_offers(
    predictor: DemandPredictor, outcome_type: OutcomeType, batch: InventoryBatch
) -> tuple[InventoryBatch, FloatArray]:
    """Return `batch` with narrowed price ranges, and the posterior deviation of log demand at profitable prices."""
    prices = _create_price_points(batch)
    curve = predictor.predict_interval(batch.offers, prices)
    mean = np.maximum(curve.mean, _MIN_DEMAND)
    values = batch.objective.compute_values(outcome_type, prices, mean)
    optimal_price = prices[np.arange(len(prices)), values.argmax(axis=1)]
    min_price, max_price = (np.clip(k * optimal_price, batch.min_price, batch.max_price) for k in _PRICE_RANGE_FACTORS)
    relative_margin = np.average((curve.high - curve.mean) / mean, axis=1, weights=np.maximum(values, _MIN_DEMAND))
    deviation = np.minimum(relative_margin / Z_SCORE_90, _MAX_DEMAND_DEVIATION)
    return batch._replace(min_price=min_price, max_price=max_price), deviation


def _create_price_points(batch: InventoryBatch) -> FloatArray:
    return batch.min_price[:, None] * (batch.max_price / batch.min_price)[:, None] ** np.linspace(0, 1, _PRICE_COUNT)


def _average_scenarios(
    stages: Stages, batch: InventoryBatch, outcome_type: OutcomeType, demand_deviation: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the means of the results of `solve_program` over a low and a high scenario of the total demand.

    The bid price is the cost of a sale, so each scenario's weight in it is proportional to the current demand.
    """
    rate_variance = np.log1p(batch.rate_variance)
    deviation = np.sqrt(demand_deviation**2 + rate_variance + 1e-12)
    # A predicted quantity and the forecast of traffic are means. A purchase probability is a posterior median.
    factors = np.exp(_SCENARIO_SCORES * deviation - (deviation**2 if outcome_type == "units" else rate_variance) / 2)
    scenarios = Stages._make(np.concatenate([column] * len(factors)) for column in stages)
    # A factor could raise a purchase probability above 1.
    scenarios.demand[:, 1 if outcome_type == "purchase" else 0 :] *= factors.reshape(-1, 1, 1)
    bid_prices, units_sold = np.reshape(
        solve_program(scenarios, np.tile(batch.units, len(factors))), (2, *factors.shape)
    )
    weights = np.exp(_SCENARIO_SCORES * demand_deviation**2 / deviation)
    return np.average(bid_prices, axis=0, weights=weights), units_sold.mean(axis=0)


def _predict_curves(
    predictor: DemandPredictor,
    outcome_type: OutcomeType,
    profile: InventoryProfile,
    batch: InventoryBatch,
    times: FloatArray,
) -> _Curves:
    """Return the curves of one quote of each item at each of its `times` to the deadline."""
    item_count, point_count = times.shape
    covariates = profile.project_covariates(batch.offers.covariates, batch.time_to_deadline, times, _CUSTOMER_INDICES)
    offers = batch.offers.select_rows(np.repeat(np.arange(item_count), point_count))
    offers = offers._replace(covariates=covariates.reshape(item_count * point_count, -1))
    if offers.local_time is not None:
        # A price for a fixed future time, such as a hotel night, keeps that time in every later quote.
        offers = offers._replace(local_time=np.fmax(offers.local_time, (batch.local_deadline[:, None] - times).ravel()))
    prices = np.repeat(_create_price_points(batch), point_count, axis=0)
    objective = Objective._make(np.repeat(column, point_count) for column in batch.objective)
    unit_values = objective.compute_values(outcome_type, prices, np.ones_like(prices))
    return _Curves(np.maximum(predictor.predict_demand(offers, prices), _MIN_DEMAND), unit_values)


def _select_actions(curves: _Curves, counts: FloatArray, batch: InventoryBatch) -> FloatArray:
    """Return bid prices from 0 to the highest unit value, which are densest where the demand matches the units."""
    max_values = np.maximum(curves.unit_values.reshape(len(counts), -1).max(axis=1, keepdims=True), 0)
    spacing = np.expm1(np.log1p(batch.max_price / batch.min_price)[:, None] / 2 * _COARSE_ACTION_POSITIONS)
    coarse_actions = max_values * spacing / spacing[:, -1:]
    log_demand = np.minimum.accumulate(
        np.log(_compute_responses(curves, counts, coarse_actions)[0].sum(axis=1)), axis=1
    )
    log_demand -= 1e-6 * _COARSE_ACTION_POSITIONS  # Interpolation needs a strictly monotonic function.
    targets = np.clip(np.log(batch.units), log_demand[:, -1], log_demand[:, 0])[:, None] + _ACTION_LOG_RATIOS
    return np.array(list(map(np.interp, -targets, -log_demand, coarse_actions)))


def _compute_responses(curves: _Curves, counts: FloatArray, actions: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `Stages.demand` and `Stages.unit_value` for `actions`, if each stage has `counts` quotes."""
    shape = *counts.shape, _POINTS_PER_STAGE, -1
    results = _maximize_values(*curves, np.repeat(actions, counts.shape[1] * _POINTS_PER_STAGE, axis=0))
    demand, values = (each.reshape(shape).mean(axis=2) for each in results)
    return demand * counts[:, :, None], values / demand


def _maximize_values(
    demand: FloatArray, unit_values: FloatArray, bid_prices: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each offer's demand and value at its optimal price for each bid price, interpolated between prices."""
    net_values = demand[:, None] * (unit_values[:, None] - bid_prices[:, :, None])
    center = np.clip(net_values.argmax(axis=2), 1, _PRICE_COUNT - 2) + _PRICE_COUNT * np.arange(len(demand))[:, None]
    neighbors = center + np.array([-1, 0, 1])[:, None, None]
    near_demand, near_unit_values = demand.ravel()[neighbors], unit_values.ravel()[neighbors]
    low, middle, high = near_demand * (near_unit_values - bid_prices)
    offset = np.clip((high - low) / np.maximum(2 * (2 * middle - low - high), 1e-30), -1, 1)
    weights = np.array([offset * (offset - 1) / 2, 1 - offset**2, offset * (offset + 1) / 2])
    optimal_demand = np.clip((weights * near_demand).sum(axis=0), near_demand.min(axis=0), near_demand.max(axis=0))
    return optimal_demand, optimal_demand * (weights * near_unit_values).sum(axis=0)


def _find_sell_out_margins(
    stages: Stages, bid_price: FloatArray, batch: InventoryBatch, times: FloatArray
) -> FloatArray:
    actions = np.abs(stages.bid_prices - bid_price[:, None]).argmin(axis=1)
    stage_demand = stages.demand[np.arange(len(actions)), :, actions]
    is_sold_out = np.repeat(stage_demand / _POINTS_PER_STAGE, _POINTS_PER_STAGE, axis=1).cumsum(axis=1)
    is_sold_out = is_sold_out >= batch.units[:, None]
    return np.where(is_sold_out[:, -1], times[np.arange(len(actions)), is_sold_out.argmax(axis=1)], np.nan)
