"""Measures how often the 95% interval of `tldp check` contains the true elasticity, on simulated histories."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations
from tldp_pricing.onboarding.price_variation import estimate_price_variation

Sampler = Callable[[np.random.Generator, FloatArray], FloatArray]
FIRST_MONDAY = 1_704_067_200
"""2024-01-01 in Unix time."""


def sample_poisson(rng: np.random.Generator, means: FloatArray) -> FloatArray:
    return rng.poisson(means).astype(np.float64)


def sample_overdispersed(rng: np.random.Generator, means: FloatArray) -> FloatArray:
    return sample_poisson(rng, means * rng.exponential(1, len(means)))


def sample_purchases(rng: np.random.Generator, means: FloatArray) -> FloatArray:
    return (rng.random(len(means)) < means).astype(np.float64)


class Scenario(NamedTuple):
    """Constant-elasticity demand. The first covariate raises demand and, by `confounding`, the log price.

    With `day_count`, rows are dated. The rows of one week then share a price change and a demand shock, and both
    demand and price follow the season.
    """

    row_count: int
    elasticity: float
    price_ratio: float
    mean_at_min_price: float
    sample_outcomes: Sampler
    covariate_count: int = 0
    confounding: float = 0.0
    day_count: int = 0


SCENARIOS = {
    "Poisson units, prices 1 to 9": Scenario(30_000, -1.8, 9, 9, sample_poisson),
    "Poisson units, few rows": Scenario(200, -1.8, 9, 9, sample_poisson),
    "Overdispersed units, confounded": Scenario(2_000, -2.5, 3, 20, sample_overdispersed, 3, 0.8),
    "Rare purchases, 8 covariates": Scenario(3_000, -1.0, 3, 0.1, sample_purchases, 8),
    "Positive elasticity": Scenario(1_000, 0.7, 5, 1, sample_poisson, 1),
    "Seasonal prices, weekly shocks": Scenario(3_000, -2.0, 1.1, 20, sample_poisson, 0, 0.3, 730),
}


def simulate_history(scenario: Scenario, seed: int) -> Observations:
    rng, row_count = np.random.default_rng(seed), scenario.row_count
    covariates = rng.random((row_count, scenario.covariate_count))
    demand_shift = covariates[:, :1].sum(axis=1)
    prices, local_times = rng.uniform(1, scenario.price_ratio, row_count), None
    shocks = np.zeros(row_count)
    if scenario.day_count:
        days = rng.integers(scenario.day_count, size=row_count)
        price_changes, weekly_shocks = rng.normal(0, 0.1, (2, scenario.day_count))
        prices, shocks = prices * np.exp(price_changes[days // 7]), weekly_shocks[days // 7]
        demand_shift, local_times = 0.5 * np.sin(2 * np.pi * days / 365), FIRST_MONDAY + 86_400.0 * days
    prices = prices * np.exp(scenario.confounding * demand_shift)
    means = scenario.mean_at_min_price * prices**scenario.elasticity * np.exp(demand_shift + shocks)
    outcomes = scenario.sample_outcomes(rng, means)
    return Observations(
        covariates, prices, np.zeros(row_count), outcomes, np.zeros(row_count, np.bool_), local_time=local_times
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    seed_count = parser.parse_args().seeds
    print("| History | Rows | True elasticity | Mean estimate | Coverage |\n|---|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        estimates, covered_count = [], 0
        for seed in range(seed_count):
            variation = estimate_price_variation(simulate_history(scenario, seed), [0] * scenario.covariate_count)
            if variation and variation.elasticity is not None and variation.margin_of_error is not None:
                estimates.append(variation.elasticity)
                covered_count += abs(variation.elasticity - scenario.elasticity) <= variation.margin_of_error
        print(
            f"| {name} | {scenario.row_count:,} | {scenario.elasticity:.2f} | {np.mean(estimates):.2f} "
            f"| {covered_count / seed_count:.1%} |"
        )


if __name__ == "__main__":
    main()
