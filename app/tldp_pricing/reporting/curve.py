"""The predicted demand and profit of one customer over a market's prices."""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.offers import Offers
from tldp_core.pricing.objective import Objective, create_profit_objective
from tldp_pricing.amounts import add_tax
from tldp_pricing.config.timezones import to_unix_time
from tldp_pricing.quotes.constraints import build_empty_range_error, build_list_price_error, resolve_cost
from tldp_pricing.quotes.price_limits import resolve_limits, restrict_to_limits
from tldp_pricing.schemas import Curve, CurveAsk
from tldp_pricing.store import items
from tldp_pricing.store.database import Store
from tldp_pricing.training.loaded_policy import LoadedPolicy, predict_offer_curve
from tldp_pricing.training.offers import build_offers

MAX_CURVE_POINTS = 201
"""A larger price grid is sampled at this many evenly spaced indices."""


def compute_curve(store: Store, model: LoadedPolicy, request: CurveAsk) -> Curve:
    """Return the demand and profit that `model` predicts for `request`, with 90% credible intervals.

    The prices are those that the cost, `min_margin` and `price_limits` allow, before any discount.
    Raises `TldpError` if a covariate or the cost is invalid, if a required list price is unknown, or if the cost
    and `min_margin` exclude every price.
    """
    market = model.market
    covariates, warnings = model.encoder.encode_request(request.covariates)
    cost = resolve_cost(market, request.cost)
    tax_rate = market.tax_rate if request.tax_rate is None else request.tax_rate
    gross_cost = add_tax(cost, tax_rate)
    with store.begin_read() as connection:
        now, list_price = store.get_time(connection), request.list_price
        if list_price is None and request.item_id:
            item = items.read_items(connection, model.market_id, [request.item_id]).get(request.item_id)
            list_price = item.known_list_price if item else None
    if list_price is None and market.price.relative_to:
        raise build_list_price_error(request.item_id)
    unix_time = to_unix_time(request.effective_at, market.timezone) if request.effective_at else now
    offer = build_offers(market, [covariates], [request.item_id], [list_price], [unix_time])
    index_range = market.price.find_item_range(list_price, market.compute_price_floor(gross_cost))
    limits = resolve_limits(model, request.covariates, covariates, warnings)
    min_index, max_index = restrict_to_limits(index_range, market.price, limits, warnings)
    if min_index > max_index:
        raise build_empty_range_error(market, cost, tax_rate, list_price=list_price)
    price_indices = np.unique(np.linspace(min_index, max_index, MAX_CURVE_POINTS).round().astype(np.int64))
    prices = np.array([market.price.get_price(price_index) for price_index in price_indices.tolist()])
    unit_profit = objective = create_profit_objective(np.array([gross_cost], np.float64))
    if policy := model.objective_policy:
        objective = policy.adjust_objective(offer, unit_profit, tax_rate=np.array([tax_rate]))
        unit_profit = policy.predict_profit_objective(offer, unit_profit)
    demand, profit = _predict_outcomes(model, offer, gross_cost, unit_profit, prices)
    best_price = prices[np.argmax(objective.compute_values(market.outcome, prices[None], demand[:1]))]
    if policy and model.has_monotonic_covariates:
        batch = model.create_batch(offer, [gross_cost], [(min_index, max_index)], [0], default_seed=0)
        with model.lock:
            decision = policy.select_optimal_prices(batch._replace(tax_rate=np.array([tax_rate])))
        best_price = market.price.get_price(int(decision.price_index[0]))
    if request.discount:
        demand, profit = _predict_outcomes(model, offer, gross_cost, unit_profit, prices * (1 - request.discount))
    profit /= 1 + tax_rate
    return Curve(
        prices=prices.tolist(),
        demand=demand[0].tolist(),
        demand_low=demand[1].tolist(),
        demand_high=demand[2].tolist(),
        profit=profit[0].tolist(),
        # Below the cost, the highest demand gives the lowest profit.
        profit_low=profit[1:].min(axis=0).tolist(),
        profit_high=profit[1:].max(axis=0).tolist(),
        best_price=best_price,
        currency=market.currency,
        warnings=warnings,
    )


def _predict_outcomes(
    model: LoadedPolicy, offer: Offers, gross_cost: float, unit_profit: Objective, charged_prices: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the demand and the profit including tax, each with rows for the mean, low and high demand."""
    with model.lock:
        curve = predict_offer_curve(model.policy, offer, gross_cost, charged_prices)
    demand = np.array([curve.mean, curve.low, curve.high])
    return demand, np.array(unit_profit.compute_values(model.market.outcome, charged_prices[None, :], demand))
