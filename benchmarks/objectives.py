"""Reported profit and `min_sale_rate` against the known optimum: `python -m benchmarks.objectives`.

The policy starts with a history that has no profit column, and each sale reports its final profit at once.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations, Source, concatenate_observations, create_empty_observations
from tldp_core.offers import Offers
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.policies.reference import create_reference_batch
from tldp_core.price_grid import create_step_grid
from tldp_core.pricing.goal import Goal
from tldp_core.random import create_random_keys

HISTORY_ROWS, BATCH_SIZE, COVARIATE_COUNT = 3_000, 200, 3
PriceFunction = Callable[[FloatArray, FloatArray], FloatArray]
"""Takes covariates of shape (customers, covariates) and prices of shape (customers, prices)."""


class Business(NamedTuple):
    """A market with the expected profit of a sale, and a function that draws the profit of each sale."""

    min_price: float
    max_price: float
    cost: float
    get_demand: PriceFunction
    get_value: PriceFunction
    sample_value: Callable[[np.random.Generator, FloatArray, FloatArray], FloatArray]


def get_shop_demand(covariates: FloatArray, prices: FloatArray) -> FloatArray:
    demand: FloatArray = 0.6 * expit((18 + 15 * covariates[:, :1] + 3 * covariates[:, 1:2] - prices) / 4)
    return demand


def get_churn(covariates: FloatArray, prices: FloatArray) -> FloatArray:
    churn: FloatArray = expit(-3.4 + 0.11 * prices - 1.2 * covariates[:, 2:])
    return churn


def get_default_probability(covariates: FloatArray, rates: FloatArray) -> FloatArray:
    probability: FloatArray = expit(-5.5 + 0.2 * rates + 2 * covariates[:, :1] - covariates[:, 2:])
    return probability


def get_return_probability(prices: FloatArray) -> FloatArray:
    return np.clip((prices - 15) / 18, 0.02, 0.9)


def create_loss_business(
    prices_and_cost: tuple[float, float, float], get_demand: PriceFunction, get_risk: PriceFunction, loss: float
) -> Business:
    """Return a market in which a sale loses `loss` with the probability `get_risk`, and otherwise earns its margin."""
    cost = prices_and_cost[2]
    return Business(
        *prices_and_cost,
        get_demand,
        lambda x, p: p - cost - get_risk(x, p) * (p - cost + loss),
        lambda rng, x, p: np.where(rng.random(p.shape) < get_risk(x, p), -loss, p - cost),
    )


BUSINESSES = {
    # Up to 24 monthly payments, with a churn that rises with the price.
    "subscription": Business(
        8,
        40,
        4,
        get_shop_demand,
        lambda x, p: (p - 4) * (1 - (1 - get_churn(x, p)) ** 24) / get_churn(x, p),
        lambda rng, x, p: (p - 4) * np.minimum(rng.geometric(get_churn(x, p)), 24),
    ),
    # The price is the interest on a loan of 100, and a default loses 40.
    "lender": create_loss_business(
        (5, 25, 3), lambda x, p: 0.7 * expit((15 + 8 * x[:, :1] - p) / 3), get_default_probability, 40
    ),
    "returns": create_loss_business((10, 40, 8), get_shop_demand, lambda _, p: get_return_probability(p), 10),
}


def simulate_business(
    business: Business, seed: int, customer_count: int, goal: Goal, *, reports_profit: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each customer's expected demand, expected profit and optimal expected profit."""
    rng = np.random.default_rng(seed)
    grid = create_step_grid(business.min_price, 0.1, round(10 * (business.max_price - business.min_price)) + 1)
    config = PolicyConfig("purchase", grid, (0,) * COVARIATE_COUNT, business.cost, seed, goal=goal)

    def observe_offers(covariates: FloatArray, prices: FloatArray) -> Observations:
        sales = rng.random(len(prices)) < business.get_demand(covariates, prices[:, None])[:, 0]
        return Observations(covariates, prices, np.full(len(prices), float(business.cost)), sales * 1.0, prices > 0)

    history_prices = rng.uniform(business.min_price, business.max_price, HISTORY_ROWS)
    history = observe_offers(rng.random((HISTORY_ROWS, COVARIATE_COUNT)), history_prices)
    sources = [Source("history", history, is_target_history=True)]
    policy, observations = ObjectivePolicy.from_sources(config, sources), create_empty_observations(COVARIATE_COUNT)
    for start in range(0, customer_count, BATCH_SIZE):
        covariates = rng.random((BATCH_SIZE, COVARIATE_COUNT))
        batch = create_reference_batch(config, Offers(covariates), np.full(BATCH_SIZE, float(business.cost)))
        decision = policy.select_prices(batch._replace(random_key=create_random_keys(seed, start, BATCH_SIZE)))
        rows = observe_offers(covariates, grid.get_prices(decision.price_index))
        if reports_profit:
            values = business.sample_value(rng, covariates, rows.price[:, None])[:, 0]
            rows = replace(rows, profit=rows.outcome * values)
        policy.add_observations(rows)
        observations = concatenate_observations([observations, rows])
        if policy.is_refit_due():
            policy.refit(sources, observations)
    covariates, prices = observations.covariates, observations.price[:, None]
    demand, all_prices = business.get_demand(covariates, prices), grid.get_prices(np.arange(grid.size))[None]
    optimum = (business.get_demand(covariates, all_prices) * business.get_value(covariates, all_prices)).max(axis=1)
    return demand[:, 0], (demand * business.get_value(covariates, prices))[:, 0], optimum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--customers", type=int, default=10_000)
    arguments = parser.parse_args()
    seeds, count = range(arguments.seeds), arguments.customers
    last = slice(-count // 5, None)
    print("Share of the optimal profit: over all customers, and over the last fifth for each seed")
    for name, business in BUSINESSES.items():
        for reports_profit in (True, False):
            runs = [
                simulate_business(business, seed, count, Goal(), reports_profit=reports_profit)
                for seed in (seeds if reports_profit else seeds[:1])
            ]
            overall = np.mean([profit.sum() / optimum.sum() for _, profit, optimum in runs])
            shares = " ".join(f"{profit[last].sum() / optimum[last].sum():.1%}" for _, profit, optimum in runs)
            print(f"{name:14}{'reported' if reports_profit else 'margin':10}{overall:7.1%}   {shares}", flush=True)
    goal = Goal(min_sale_rate=0.5)
    runs = [simulate_business(BUSINESSES["returns"], seed, count, goal, reports_profit=False) for seed in seeds]
    print("Sale rate of the last fifth with min_sale_rate = 0.5:", *(f"{run[0][last].mean():.3f}" for run in runs))


if __name__ == "__main__":
    main()
