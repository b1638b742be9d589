"""Builders of small inputs for the policies' tests."""

import numpy as np

from tldp_core.observations import Observations
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys


def sample_covariates(rng, level_counts, row_count, missing_fraction=0.0):
    covariates = rng.random((row_count, len(level_counts)))
    covariates = np.where(np.array(level_counts, int) > 0, np.floor(covariates * level_counts), covariates)
    return np.where(rng.random(covariates.shape) < missing_fraction, np.nan, covariates)


def create_observations(covariates, price, outcome, cost=0.0):
    row_count = len(covariates)
    return Observations(
        covariates=covariates,
        price=np.asarray(price, float),
        cost=np.full(row_count, cost),
        outcome=np.asarray(outcome, float),
        is_policy_price=np.ones(row_count, bool),
    )


def create_batch(config, covariates, first_ordinal=0, min_index=0, max_index=None):
    row_count = len(covariates)
    return PricingBatch(
        covariates=covariates,
        objective=create_profit_objective(np.full(row_count, config.default_cost, float)),
        min_index=np.full(row_count, min_index),
        max_index=np.full(row_count, config.price_grid.size - 1 if max_index is None else max_index),
        random_key=create_random_keys(1, first_ordinal, row_count),
    )


def run_simulation(policy, config, covariates, sample_outcomes, batch_size=10):
    """Return the prices that `policy` quotes while it trains online, with no refit."""
    prices = []
    for start in range(0, len(covariates), batch_size):
        rows = covariates[start : start + batch_size]
        decision = policy.select_prices(create_batch(config, rows, start))
        prices.append(config.price_grid.get_prices(decision.price_index))
        outcomes = sample_outcomes(rows, prices[-1])
        policy.add_observations(create_observations(rows, prices[-1], outcomes, config.default_cost))
    return np.concatenate(prices)
