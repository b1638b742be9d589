"""Businesses with one product: late sales, calendars with confounded past prices, and no history."""

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray
from tldp_pricing.evaluation.businesses import curves
from tldp_pricing.evaluation.businesses.definition import Business, Scenario
from tldp_pricing.evaluation.businesses.sampling import (
    compute_annual_peak,
    create_product_visits,
    sample_days,
    sample_shocks,
)


def _create_insurance_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Past premiums followed a tariff with occasional discounts, and competitors have since raised theirs."""
    day = sample_days(rng, -120, 70, 240 * size, 1)
    covariates = rng.beta(1.6, 2.0, (len(day), 4))
    risk, tenure, vehicle_value, channel = covariates.T
    uses_comparison_site, is_history = channel > 0.55, day < 0
    scale = (0.72 + 0.6 * risk + 0.45 * tenure * vehicle_value) * np.where(is_history, 1, 1.18)
    parameters = [0.22 + 0.3 * tenure, scale * np.where(uses_comparison_site, 0.85, 1), 3 + 2.5 * uses_comparison_site]
    tariff = 320 + 60 * np.floor(4 * risk[is_history])
    history_price = tariff * rng.choice([0.9, 0.95, 1, 1.05], len(tariff), p=[0.1, 0.15, 0.65, 0.1])
    visits = create_product_visits(day, covariates, 400, 150 + 220 * risk)
    return Scenario(visits, np.array(parameters), history_price.round(2))


def _sample_insurance_delays(rng: np.random.Generator, relative_price: FloatArray, is_sale: BoolArray) -> FloatArray:
    """A higher premium is compared for longer. Four in ten declines are reported, and sooner at a higher premium."""
    duration = rng.weibull(1.4, len(is_sale))
    decline_delay = np.where(rng.random(len(is_sale)) < 0.4, 2 * duration / relative_price, np.inf)
    return np.where(is_sale, 5 * duration * relative_price**1.2, decline_delay)


def _create_software_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Individuals and companies share one plan, whose price was tested once, within a narrow range."""
    day = np.r_[sample_days(rng, -100, -20, 100 * size, 1), sample_days(rng, 0, 90, 280 * size, 1)]
    covariates = rng.random((len(day), 4))
    team_size, usage, income, _ = covariates.T
    regional_factor = 0.65 + 0.7 * income
    parameters = [0.06 + 0.2 * usage**2, 0.7 * regional_factor, 2.0 * regional_factor, 0.04 + 0.6 * team_size**3]
    history_price = rng.choice([24.0, 29.0, 34.0], np.count_nonzero(day < 0))
    visits = create_product_visits(day, covariates, 29, np.full(len(day), 3.0))
    return Scenario(visits, np.array(parameters), history_price)


def _sample_software_delays(rng: np.random.Generator, relative_price: FloatArray, is_sale: BoolArray) -> FloatArray:
    """Half of the sales occur when the 14-day trial ends, and the others during it."""
    count = len(is_sale)
    delay = np.where(rng.random(count) < 0.5, 14 + rng.exponential(1, count), 14 * rng.beta(0.7, 1.8, count))
    return np.where(is_sale, delay, np.inf)


def _create_car_rental_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """A manager raised past prices on working days, in the holidays, and on days when demand looked strong."""
    day = np.r_[sample_days(rng, -550, 0, 50 * size, 1), sample_days(rng, 0, 130, 90 * size, 1)]
    covariates = rng.beta(2, 2, (len(day), 3))
    lead_time, duration, loyalty = covariates.T
    holiday = compute_annual_peak(day, 95, 14) + compute_annual_peak(day, 205, 30)
    calendar_effect, shock = 0.22 * (day % 7 < 4) + 0.35 * holiday, sample_shocks(rng, day, 0.06, 0.6)
    choke_price = 1.45 * np.exp(calendar_effect + shock - 0.7 * (lead_time - 0.5) - 0.25 * (duration > 0.7))
    parameters = [(0.3 + 0.3 * loyalty) * (1 + 0.25 * holiday), choke_price]
    history_price = 48 * np.exp(0.8 * calendar_effect + 0.4 * shock + sample_shocks(rng, day, 0.07, 0.3))[day < 0]
    visits = create_product_visits(day, covariates, 55, np.full(len(day), 18.0))
    return Scenario(visits, np.array(parameters), history_price.round())


def _create_delivery_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """Past fees had a surcharge at meal times. Orders fall steeply once the fee exceeds a competitor's."""
    day = sample_days(rng, -42, 21, 900 * size, 0.125)
    hour = 24 * (day % 1)
    day = day[rng.random(len(day)) < np.where(hour < 9, 0.2, 1)]
    covariates = rng.beta(1.5, 2.5, (len(day), 3))
    distance, basket_value, _ = covariates.T
    is_meal_time, is_weekend = np.isin(24 * (day % 1), (12, 18)), day % 7 >= 5
    kink_price = 0.7 + 0.8 * distance + 0.45 * is_meal_time + 0.15 * is_weekend
    level = (0.2 + 0.2 * basket_value + 0.08 * is_meal_time) * np.exp(sample_shocks(rng, day, 0.1, 0.3))
    parameters = [np.minimum(level, 0.5), kink_price, np.full(len(day), 0.45), 3.2 - 2 * basket_value]
    history_price = (3.5 + 1.5 * is_meal_time + 0.5 * np.round(sample_shocks(rng, 4 * day, 0.9, 0)))[day < 0]
    visits = create_product_visits(day, covariates, 4, 0.6 + 2 * distance)
    return Scenario(visits, np.array(parameters), np.maximum(history_price, 2))


def _create_course_scenario(rng: np.random.Generator, size: float) -> Scenario:
    """A new product, whose list price is too high for students and too low for customers whose employer pays."""
    day = sample_days(rng, 0, 50, 400 * size, 0.5)
    covariates = rng.random((len(day), 4))
    covariates[:, 0] = covariates[:, 0] < 0.3
    is_sponsored, age, engagement, _ = covariates.T
    typical_valuation = np.where(is_sponsored, 1.7, np.where(age < 0.3, 0.55, 0.75 + 0.4 * age))
    parameters = [0.05 + 0.2 * engagement, 0.3 * typical_valuation, 1.8 * typical_valuation]
    visits = create_product_visits(day, covariates, 150, np.full(len(day), 12.0))
    return Scenario(visits, np.array(parameters), np.empty(0))


INSURANCE = Business(
    "Higher premiums sell later, and some declines are reported",
    _create_insurance_scenario,
    curves.compute_weibull_demand,
    relative_bounds=(0.55, 1.7),
    step_days=1,
    window_days=18,
    sample_delays=_sample_insurance_delays,
)
SOFTWARE = Business(
    "Sales at the end of a 14-day trial, from two kinds of customer",
    _create_software_scenario,
    curves.compute_mixture_demand,
    relative_bounds=(0.35, 2.6),
    step_days=1,
    window_days=20,
    sample_delays=_sample_software_delays,
)
CAR_RENTAL = Business(
    "Past prices followed weekdays, holidays and daily shocks",
    _create_car_rental_scenario,
    curves.compute_linear_demand,
    relative_bounds=(0.5, 2.2),
    step_days=1,
    window_days=2,
)
DELIVERY = Business(
    "Past fees followed the hour; a kink at a competitor's fee",
    _create_delivery_scenario,
    curves.compute_kinked_demand,
    relative_bounds=(0.5, 2.5),
    step_days=0.125,
    window_days=0.25,
)
COURSE = Business(
    "No history, and sharp segments",
    _create_course_scenario,
    curves.compute_triangular_demand,
    relative_bounds=(0.3, 2.4),
    step_days=0.5,
    window_days=1,
)
