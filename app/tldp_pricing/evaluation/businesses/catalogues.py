"""Businesses with many items: a long tail, a weekly price list, and inventories of few and of many units."""

import numpy as np

from tldp_pricing.evaluation.businesses import curves
from tldp_pricing.evaluation.businesses.definition import Business, Inventory, Scenario, report_all_immediately
from tldp_pricing.evaluation.businesses.sampling import (
    compute_annual_peak,
    create_item_visits,
    sample_days,
    sample_shocks,
)

_MIN_ITEM_COUNT = 4
_BOOKING_DAYS = 20
_CLEARANCE_WEEKS = 10


def _scale_item_count(item_count: int, size: float) -> int:
    return max(round(item_count * size), _MIN_ITEM_COUNT)


def _create_spare_parts_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Traffic is lognormal across parts, past prices changed monthly, and one part in six has no history."""
    item_count = _scale_item_count(600, size)
    attributes, popularity = rng.random((item_count, 2)), rng.lognormal(0, 1.5, item_count)
    day = sample_days(rng, -90, 50, 600 * size, 1)
    item = rng.choice(item_count, len(day), p=popularity / popularity.sum())
    is_listed = (day >= 0) | (item % 6 != 5)
    day, item = day[is_listed], item[is_listed]
    covariates = np.column_stack([attributes[item], rng.random(len(day))])
    exclusivity, wear_rate, urgency = covariates.T
    item_valuation = np.exp(0.14 * rng.standard_t(5, item_count))[item]
    parameters = [
        np.minimum(0.3 * rng.gamma(5, 0.2, item_count)[item] * (0.7 + 0.6 * wear_rate), 0.9),
        item_valuation * (0.85 + 0.6 * exclusivity**2) * (0.9 + 0.2 * urgency),
        rng.uniform(2.2, 4.5, item_count)[item],
    ]
    list_prices, cost_ratios = 4 + rng.gamma(1.3, 35, item_count), rng.uniform(0.3, 0.62, item_count)
    visits = create_item_visits(day, item, covariates, list_prices, cost_ratios)
    monthly_factors = rng.choice([0.85, 0.93, 1, 1.08], (item_count, 3), p=[0.1, 0.1, 0.7, 0.1])
    history = visits.select_rows(day < 0)
    history_price = history.list_price * monthly_factors[history.item_index, (history.day // 30).astype(np.int64)]
    return Scenario(visits, np.array(parameters), history_price.round(2))


def _create_garden_centre_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Weather moves all products together, and each product was discounted mostly outside its own season."""
    item_count, weeks = _scale_item_count(220, size), np.arange(-78, 24)
    day, item = np.repeat(7.0 * weeks, item_count), np.tile(np.arange(item_count), len(weeks))
    covariates = rng.random((item_count, 3))[item]
    season_position, substitutability, _ = covariates.T
    season = compute_annual_peak(day, 70 + 160 * season_position, 55)
    level = rng.gamma(2, 12, item_count)[item] * (0.5 + season) * np.exp(sample_shocks(rng, day / 7, 0.15, 0.4))
    slope = (0.7 + 2.6 * substitutability) * rng.lognormal(0, 0.3, item_count)[item]
    parameters = [level + 1, slope, rng.uniform(1.1, 1.6, item_count)[item]]
    list_prices, cost_ratios = rng.uniform(4, 40, item_count), rng.uniform(0.3, 0.55, item_count)
    visits = create_item_visits(day, item, covariates, list_prices, cost_ratios)
    is_discounted = rng.random(len(day)) < 0.28 - 0.22 * season
    factor = np.where(is_discounted, rng.choice([0.75, 0.8, 0.9], len(day)), rng.choice([1, 1, 1, 1.06], len(day)))
    return Scenario(visits, np.array(parameters), (visits.list_price * factor)[day < 0].round(2))


def _create_tours_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Each departure has 6 to 14 seats. Enquiries and valuations rise towards the departure date."""
    item_count = 2 * _scale_item_count(180, size)
    is_past = np.arange(item_count) < item_count // 2
    opening_day = np.where(is_past, rng.integers(-150, -_BOOKING_DAYS, item_count), rng.integers(0, 50, item_count))
    attributes = rng.random((item_count, 2))
    item = np.repeat(np.arange(item_count), rng.poisson(rng.gamma(6, 10 + 10 * attributes[:, 0])))
    elapsed_days = np.floor(_BOOKING_DAYS * rng.beta(1.6, 1, len(item)))
    order = np.argsort(opening_day[item] + elapsed_days, kind="stable")
    item, elapsed_days = item[order], elapsed_days[order]
    day = opening_day[item] + elapsed_days
    covariates = np.column_stack([attributes[item], elapsed_days / _BOOKING_DAYS, rng.random(len(item))])
    _, rating, elapsed_fraction, income = covariates.T
    valuation = rng.lognormal(0, 0.15, item_count)[item] * (0.6 + 0.4 * rating + 0.2 * elapsed_fraction + 0.3 * income)
    parameters = [np.full(len(day), 0.34), 0.25 * valuation, 1.9 * valuation]
    visits = create_item_visits(day, item, covariates, rng.uniform(60, 180, item_count), np.full(item_count, 0.12))
    factors = rng.choice([0.8, 0.9, 1, 1, 1.15], (item_count, 4))[item, (elapsed_days // 5).astype(np.int64)]
    inventory = Inventory(rng.integers(6, 15, item_count), opening_day + float(_BOOKING_DAYS))
    return Scenario(visits, np.array(parameters), (visits.list_price * factors)[day < 0].round(2), inventory)


def _create_ski_shop_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Orders were placed on noisy forecasts. Last winter's models were marked down on a schedule."""
    season_item_count, weeks = _scale_item_count(160, size), np.arange(_CLEARANCE_WEEKS)
    item_count = 2 * season_item_count
    week = np.tile(np.repeat(weeks, season_item_count), 2)
    is_past = np.arange(len(week)) < len(week) // 2
    item = np.tile(np.arange(season_item_count), 2 * len(weeks)) + season_item_count * ~is_past
    day = 7.0 * (week - 52 * is_past)
    covariates = np.column_stack([rng.random((item_count, 2))[item], week / _CLEARANCE_WEEKS])
    brand_strength, _, elapsed_fraction = covariates.T
    weekly_units = 4 + rng.gamma(2.5, 6, item_count)
    level = 3 * weekly_units[item] * (1.15 - 0.6 * elapsed_fraction**2) * np.exp(sample_shocks(rng, day / 7, 0.12, 0.3))
    choke_price = rng.lognormal(0, 0.1, item_count)[item] * (1.3 + 0.6 * brand_strength - 0.3 * elapsed_fraction)
    list_prices = rng.uniform(80, 500, item_count)
    visits = create_item_visits(day, item, covariates, list_prices, rng.uniform(0.15, 0.25, item_count))
    weeks_on_sale = week - rng.integers(2, 9, item_count)[item]
    factor = np.select([weeks_on_sale >= 3, weeks_on_sale >= 0], [0.6, 0.8], 1)
    units = np.ceil(_CLEARANCE_WEEKS * weekly_units * rng.uniform(0.4, 1.7, item_count)).astype(np.int64)
    inventory = Inventory(units, np.full(item_count, 7.0 * _CLEARANCE_WEEKS))
    return Scenario(visits, np.array([level, choke_price]), (visits.list_price * factor)[is_past].round(2), inventory)


SPARE_PARTS = Business(
    "A long tail of 600 parts",
    _create_spare_parts_scenario,
    curves.compute_weibull_demand,
    relative_bounds=(0.7, 1.6),
    step_days=1,
    window_days=2,
    is_catalogue=True,
)
GARDEN_CENTRE = Business(
    "220 weekly prices; reference prices, and discounts out of season",
    _create_garden_centre_scenario,
    curves.compute_reference_demand,
    relative_bounds=(0.7, 1.4),
    step_days=7,
    window_days=9,
    outcome="units",
    silence="void",
    sample_delays=report_all_immediately,
    is_catalogue=True,
)
TOURS = Business(
    "6 to 14 seats per departure",
    _create_tours_scenario,
    curves.compute_triangular_demand,
    relative_bounds=(0.5, 2.0),
    step_days=1,
    window_days=2,
    is_catalogue=True,
)
SKI_SHOP = Business(
    "Ten weeks to clear hundreds of units per model",
    _create_ski_shop_scenario,
    curves.compute_linear_demand,
    relative_bounds=(0.4, 1.5),
    step_days=7,
    window_days=9,
    outcome="units",
    silence="void",
    sample_delays=report_all_immediately,
    is_catalogue=True,
)
