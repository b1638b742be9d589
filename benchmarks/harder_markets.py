"""Additional development markets, with discontinuous segments, mixture demand and categorical covariates.

python -m benchmarks.regret --markets benchmarks/harder_markets.py
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit, gammaincc, ndtr

from benchmarks.markets import HistorySpec, Market, make_uniform_sampler


def make_correlated_sampler(dimension):
    """Return a sampler of `dimension` covariates in [0, 1] that are correlated through one common factor."""
    return lambda rng, row_count: ndtr(
        0.7 * rng.standard_normal((row_count, 1)) + 0.7 * rng.standard_normal((row_count, dimension))
    )


def sample_subscriber_covariates(rng, row_count):
    """Sample a plan (4 levels), a country (15 levels), a free-trial flag and a team size."""
    plan = rng.choice(4, row_count, p=[0.45, 0.3, 0.2, 0.05])
    return np.column_stack(
        [plan, rng.integers(15, size=row_count), rng.random(row_count) < 0.3, rng.beta(1, 4, row_count)]
    )


def compute_software_demand(x, price, time):
    plan, country, is_trial = x[:, 0].astype(int), x[:, 1], x[:, 2]
    valuation = (
        np.array([19, 30, 44, 75])[plan] * np.where(country % 4 == 1, 0.6, 1.0) * (1 + 0.8 * x[:, 3] * (plan > 1))
    )
    return (0.35 + 0.3 * is_trial) * gammaincc(12, 12 * price / valuation)


def compute_flights_demand(x, price, time):
    business_fraction = expit(14 * (0.25 - x[:, 0]))
    leisure_valuation = 120 + 110 * x[:, 1] + 60 * np.cos(2 * np.pi * x[:, 2])
    return 0.5 * (
        business_fraction * ndtr((420 - price) / 90) + (1 - business_fraction) * ndtr((leisure_valuation - price) / 35)
    )


def compute_insurance_demand(x, price, time):
    return expit(2.4 + x[:, :5] @ [1.2, -0.9, 0.5, 0.0, 0.7] - price / 1000 * (7 - 2.5 * x[:, 1] + 1.5 * x[:, 5]))


def compute_tariff_demand(x, price, time):
    valuation = np.select([x[:, 3] > 0.8, (x[:, 0] < 0.4) & (x[:, 1] > 0.3), x[:, 2] > 0.55], [58, 22, 44], 33)
    return 0.65 * np.clip((valuation - price) / 10 + 0.5, 0, 1)


def compute_min_covariate_demand(x, price, time):
    return 0.8 * np.exp(-np.exp((price - 60 - 170 * np.minimum(x[:, 0], x[:, 1]) - 30 * x[:, 2]) / 22))


def compute_luxury_demand(x, price, time):
    return 0.06 * (0.5 + x[:, 1]) * ndtr(np.log((1400 + 1800 * x[:, 0] ** 2) / price) / 0.35)


def compute_groceries_demand(x, price, time):
    return np.maximum((3 + 5 * x[:, 0]) * (1 - price / (4.5 + 3 * x[:, 1] + 2 * (x[:, 2] > 0.7))), 0)


def compute_fuel_demand(x, price, time):
    return 25 * (0.6 + x[:, 1]) * (0.08 + 0.92 * expit((1.55 + 0.3 * x[:, 0] - price) / 0.04))


def compute_tickets_demand(x, price, time):
    return np.exp(1.1 + 0.8 * x[:, 0] - 0.5 * x[:, 2] - price * (0.05 - 0.025 * x[:, 1]))


def compute_auction_demand(x, price, time):
    bid_scale = 1.2 + 2.5 * x[:, 0] * (1 - 0.5 * x[:, 1])
    return (0.8 + price) * np.exp(-((price / bid_scale) ** 3))


def compute_triangular_demand(x, price, time):
    return 10 - 0.25 * np.abs(price - 18 - 22 * x[:, 0] - 10 * (x[:, 1] > 0.5)) + 2 * x[:, 2]


def compute_inflation_demand(x, price, time):
    return compute_min_covariate_demand(x, price / (1 + 0.45 * time), time)


def compute_price_war_demand(x, price, time):
    return compute_software_demand(x, price * np.where((time > 0.4) & (x[:, 0] == 1), 1.6, 1.0), time)


SOFTWARE = Market("purchase", (4, 15, 2, 0), sample_subscriber_covariates, compute_software_demand, 5, 120)
FLIGHTS = Market("purchase", (0,) * 5, make_uniform_sampler(5), compute_flights_demand, 49, 599, cost=35)
MIN_COVARIATE = Market("purchase", (0,) * 6, make_correlated_sampler(6), compute_min_covariate_demand, 25, 260, cost=20)
GROCERIES = Market("units", (0,) * 4, make_uniform_sampler(4), compute_groceries_demand, 1.5, 8, cost=1.2)

MARKETS = {
    "software": SOFTWARE,
    "flights": FLIGHTS,
    "insurance": Market(
        "purchase", (0,) * 8, make_correlated_sampler(8), compute_insurance_demand, 220, 1100, cost=200
    ),
    "tariff": Market(
        "purchase", (0,) * 5, make_uniform_sampler(5), compute_tariff_demand, 10, 70, histories=(HistorySpec(6_000),)
    ),
    "weakest-link": replace(MIN_COVARIATE, histories=(HistorySpec(1_000),)),
    "luxury": Market("purchase", (0,) * 3, make_uniform_sampler(3), compute_luxury_demand, 500, 4000, cost=400),
    "groceries": GROCERIES,
    "fuel": Market("units", (0,) * 3, make_uniform_sampler(3), compute_fuel_demand, 1.3, 2.1, cost=1.25),
    "tickets": Market("units", (0,) * 4, make_uniform_sampler(4), compute_tickets_demand, 12, 90, cost=10),
    "auction": Market("revenue", (0,) * 3, make_uniform_sampler(3), compute_auction_demand, 0, 4, noise_scale=0.5),
    "tent": Market("revenue", (0,) * 3, make_uniform_sampler(3), compute_triangular_demand, 5, 60, noise_scale=1.5),
    "three-fares": replace(
        FLIGHTS, histories=(HistorySpec(sample_prices=lambda rng, x, confounder: rng.choice([0.1, 0.2, 0.4], len(x))),)
    ),
    "abroad": replace(
        GROCERIES,
        histories=(HistorySpec(demand=lambda x, price, time: 2.5 * compute_groceries_demand(x, 1.3 * price, time)),),
    ),
    "three-cities": replace(
        MIN_COVARIATE,
        histories=tuple(
            HistorySpec(
                4_000,
                lambda x, price, time, price_factor=price_factor: compute_min_covariate_demand(
                    x, price_factor * price, time
                ),
            )
            for price_factor in (0.7, 1.1, 1.8)
        ),
    ),
    "inflation": replace(MIN_COVARIATE, demand=compute_inflation_demand),
    "price-war": replace(SOFTWARE, demand=compute_price_war_demand),
}
for market_name in ("software", "flights", "insurance", "tariff", "groceries", "fuel", "tickets", "auction"):
    MARKETS[f"{market_name}-cold"] = replace(MARKETS[market_name], histories=())
