"""Held-out test markets. Use them to evaluate a finished change, never for tuning or model selection.

python -m benchmarks.regret --markets benchmarks/unseen_markets.py
"""

from dataclasses import replace

import numpy as np
from scipy.special import betaincc, expit, ndtr

from benchmarks.harder_markets import make_correlated_sampler
from benchmarks.markets import HistorySpec, Market, make_uniform_sampler


def sample_hotel_covariates(rng, row_count):
    """Sample a weekday (7 levels), a channel (5 levels), a lead time and a stay length (25% missing)."""
    stay_length = np.where(rng.random(row_count) < 0.25, np.nan, rng.beta(1.2, 5, row_count))
    return np.column_stack(
        [rng.integers(7, size=row_count), rng.integers(5, size=row_count), rng.beta(1, 3, row_count), stay_length]
    )


def compute_hotel_demand(x, price, time):
    channel_factor = np.array([1.0, 0.8, 1.25, 0.9, 1.1])[x[:, 1].astype(int)]
    valuation = 105 * channel_factor * np.where(x[:, 0] >= 5, 1.35, 1.0) * (1 + 0.5 * np.exp(-12 * x[:, 2]))
    return (0.55 - 0.3 * np.nan_to_num(x[:, 3], nan=0.5)) * np.exp(-((price / valuation) ** 4.5))


def compute_parking_demand(x, price, time):
    peak_intensity = np.exp(-(((x[:, 0] - 0.3) / 0.1) ** 2)) + 0.7 * np.exp(-(((x[:, 0] - 0.75) / 0.12) ** 2))
    return 0.7 * betaincc(4, 4, np.minimum(price / (9 + 11 * peak_intensity + 5 * x[:, 1]), 1))


def compute_freight_demand(x, price, time):
    competitor_price = 400 + 900 * np.sqrt(x[:, 0] * x[:, 1]) + 250 * x[:, 2]
    return 0.6 * (0.5 - np.arctan((price - competitor_price) / 70) / np.pi)


def compute_students_demand(x, price, time):
    is_young, is_urban = x[:, 0] < 0.3, x[:, 1] > 0.6
    valuation = np.where(is_young, np.where(x[:, 2] > 0.7, 11, 6.5), np.where(is_urban, 17, 12)) + 2 * x[:, 3]
    return 0.6 * ndtr((valuation - price) / 1.3)


def compute_warranty_demand(x, price, time):
    return 0.25 * ndtr(1.4 + 0.9 * x[:, 0] - 0.7 * x[:, 3] - price / (35 + 25 * x[:, 1] + 15 * x[:, 4]))


def compute_repairs_demand(x, price, time):
    urgent_fraction = 0.05 + 0.5 * x[:, 0] * x[:, 1]
    return urgent_fraction * np.clip((260 - price) / 90, 0, 1) + (0.8 - urgent_fraction) * expit(
        (75 + 50 * x[:, 2] - price) / 13
    )


def compute_bakery_demand(x, price, time):
    return (4 + 8 * x[:, 0] ** 2) * np.maximum(1 - (price / (3.2 + 2.2 * x[:, 1] - 0.8 * x[:, 2])) ** 2, 0)


def compute_cloud_demand(x, price, time):
    return np.exp(1 + 1.5 * x[:, 0]) / (1 + price / (0.04 + 0.1 * x[:, 1] + 0.05 * x[:, 3])) ** 3


def compute_wholesale_demand(x, price, time):
    return (3 + 9 * x[:, 2]) * ndtr((np.where(x[:, 0] > 0.65, 31, 22) + 6 * x[:, 1] - price) / 3.5)


def compute_adverts_demand(x, price, time):
    return (1 + x[:, 2]) * price * np.exp(-price / (0.6 + 1.6 * x[:, 0] + 0.8 * x[:, 0] * x[:, 1]))


def compute_bundles_demand(x, price, time):
    return 4 + (1 + 2 * x[:, 0]) * np.exp(-(((price - 7) / 3) ** 2)) + 3 * x[:, 1] * np.exp(-(((price - 17) / 4) ** 2))


HOTEL = Market("purchase", (7, 5, 0, 0), sample_hotel_covariates, compute_hotel_demand, 40, 260, cost=25)
PARKING = Market("purchase", (0,) * 3, make_uniform_sampler(3), compute_parking_demand, 1, 20)
FREIGHT = Market("purchase", (0,) * 7, make_correlated_sampler(7), compute_freight_demand, 300, 1600, cost=250)
WHOLESALE = Market("units", (0,) * 4, make_uniform_sampler(4), compute_wholesale_demand, 12, 42, cost=11)

MARKETS = {
    "hotel": HOTEL,
    "parking": PARKING,
    "freight": FREIGHT,
    "students": Market(
        "purchase", (0,) * 5, make_uniform_sampler(5), compute_students_demand, 3, 22, histories=(HistorySpec(8_000),)
    ),
    "warranty": Market("purchase", (0,) * 10, make_uniform_sampler(10), compute_warranty_demand, 15, 180, cost=12),
    "repairs": Market(
        "purchase",
        (0,) * 4,
        make_uniform_sampler(4),
        compute_repairs_demand,
        40,
        280,
        cost=30,
        histories=(HistorySpec(3_000),),
    ),
    "bakery": Market("units", (0,) * 3, make_uniform_sampler(3), compute_bakery_demand, 1, 5.5, cost=0.8),
    "cloud": Market(
        "units", (0,) * 5, make_correlated_sampler(5), compute_cloud_demand, 0.02, 0.3, cost=0.018, noise_scale=0.6
    ),
    "wholesale": WHOLESALE,
    "adverts": Market("revenue", (0,) * 3, make_uniform_sampler(3), compute_adverts_demand, 0.1, 5, noise_scale=0.4),
    "bundles": Market("revenue", (0,) * 2, make_uniform_sampler(2), compute_bundles_demand, 2, 25, noise_scale=0.8),
    "rate-card": replace(
        HOTEL,
        histories=(
            HistorySpec(
                sample_prices=lambda rng, x, confounder: 0.15 + 0.1 * (x[:, 0] >= 5) * confounder, confounder_std=0.2
            ),
        ),
    ),
    "capital": replace(
        PARKING, histories=(HistorySpec(demand=lambda x, price, time: compute_parking_demand(x, 0.7 * price, time)),)
    ),
    "two-depots": replace(
        WHOLESALE,
        histories=(
            HistorySpec(2_000),
            HistorySpec(
                12_000, lambda x, price, time: compute_wholesale_demand(x[:, [1, 0, 2, 3]], 1.15 * price, time)
            ),
        ),
    ),
    "glut": replace(
        FREIGHT, demand=lambda x, price, time: compute_freight_demand(x, price * (1.3 if time > 0.6 else 1.0), time)
    ),
    "festival": replace(
        HOTEL, demand=lambda x, price, time: compute_hotel_demand(x, price / (1.4 if 0.3 < time < 0.55 else 1.0), time)
    ),
}
for market_name in ("hotel", "parking", "freight", "students", "warranty", "bakery", "wholesale", "adverts"):
    MARKETS[f"{market_name}-cold"] = replace(MARKETS[market_name], histories=())
