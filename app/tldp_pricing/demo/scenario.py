"""A fictional flower shop: its config, its history in one city, and its customers in two new cities."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.demo import catalogue

MARKET_NAMES = ("with-history", "no-history")
HISTORY_ROW_COUNT = 3000
MIN_PRICE, MAX_PRICE = 15, 60

_CITY_SETTINGS = f"""
price = {{ min = {MIN_PRICE}, max = {MAX_PRICE}, step = 0.5 }}
cost = 12
baseline_price = 24
covariates.days_ahead = {{ min = 0, max = 14 }}
covariates.channel = {{ levels = ["search", "app", "gift-link"] }}
covariates.member = {{ type = "boolean" }}
"""
CONFIG = f"""
[defaults]
holdout = 0.2
window = "10s"  # An open quote blocks training on later quotes, so one without feedback must expire quickly.
sandbox = true

[markets.with-history]
{_CITY_SETTINGS}
[[markets.with-history.sources]]
name = "first city"
path = "first-city.csv"
price = "price"
sold = "sold"

[markets.no-history]
{_CITY_SETTINGS}
{catalogue.CONFIG}"""

CHANNEL_PROBABILITIES = {"search": 0.45, "app": 0.35, "gift-link": 0.2}
CHANNEL_PREMIUMS = {"search": -5.0, "app": 2.0, "gift-link": 9.0}
"""The amount that each channel adds to the median valuation."""


@dataclass(frozen=True)
class PopulationSettings:
    """The distribution of covariates and valuations. A valuation is the highest price that a customer accepts.

    Attributes:
        max_days_ahead: The upper bound of `days_ahead`.
        days_ahead_shape: The parameters of the beta distribution of `days_ahead / max_days_ahead`.
        member_probability: The probability that `member` is true.
        base_valuation: The median valuation before premiums.
        urgency_premium: The premium at `days_ahead = 0`.
        urgency_decay_days: The time constant of that premium's exponential decay.
        member_premium: The premium if `member` is true.
        new_city_factor: The ratio of valuations in the new cities to those in the history.
        noise_scale: The scale of the logistic noise on the log valuation.
        budget_min_days: Customers whose `days_ahead` exceeds this value may have a budget.
        budget_probability: The probability that such a customer has a budget.
        budget: The upper bound on that customer's valuation.
    """

    max_days_ahead: float = 14
    days_ahead_shape: tuple[float, float] = (1.2, 1.8)
    member_probability: float = 0.3
    base_valuation: float = 31
    urgency_premium: float = 22
    urgency_decay_days: float = 4
    member_premium: float = 4
    new_city_factor: float = 0.9
    noise_scale: float = 0.11
    budget_min_days: float = 5
    budget_probability: float = 0.6
    budget: float = 30


POPULATION = PopulationSettings()


class Customers(NamedTuple):
    """The covariates of each customer, and the valuations, which are never sent to the service."""

    covariates: list[dict[str, Any]]
    valuations: FloatArray


def sample_customers(rng: np.random.Generator, count: int, *, is_new_city: bool) -> Customers:
    """Draw `count` customers of a new city or, unless `is_new_city`, of the city in the history."""
    days_ahead = (POPULATION.max_days_ahead * rng.beta(*POPULATION.days_ahead_shape, count)).round(1)
    is_member = rng.random(count) < POPULATION.member_probability
    channels = rng.choice(list(CHANNEL_PROBABILITIES), count, p=list(CHANNEL_PROBABILITIES.values())).tolist()
    medians = (
        POPULATION.base_valuation
        + POPULATION.urgency_premium * np.exp(-days_ahead / POPULATION.urgency_decay_days)
        + POPULATION.member_premium * is_member
        + np.array([CHANNEL_PREMIUMS[channel] for channel in channels])
    )
    city_factor = POPULATION.new_city_factor if is_new_city else 1
    valuations = city_factor * medians * np.exp(rng.logistic(0, POPULATION.noise_scale, count))
    # The budget makes demand discontinuous, so the demo includes a curve that no smooth model fits exactly.
    has_budget = (days_ahead > POPULATION.budget_min_days) & (rng.random(count) < POPULATION.budget_probability)
    valuations = np.where(has_budget, np.minimum(valuations, POPULATION.budget), valuations)
    rows = zip(days_ahead.tolist(), channels, is_member.tolist(), strict=True)
    return Customers([dict(zip(("days_ahead", "channel", "member"), row, strict=True)) for row in rows], valuations)


def write_input_files(directory: Path) -> Path:
    """Write the config and the markets' files to `directory`, and return the config's path."""
    rng = np.random.default_rng(0)
    customers = sample_customers(rng, HISTORY_ROW_COUNT, is_new_city=False)
    prices = rng.integers(MIN_PRICE, MAX_PRICE + 1, HISTORY_ROW_COUNT).tolist()
    with (directory / "first-city.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*customers.covariates[0], "price", "sold"])
        for covariates, valuation, price in zip(*customers, prices, strict=True):
            writer.writerow([*covariates.values(), price, int(price <= valuation)])
    catalogue.write_catalogue_files(directory)
    config_path = directory / "tldp.toml"
    config_path.write_text(CONFIG, encoding="utf-8")
    return config_path
