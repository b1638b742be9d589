"""Markets with covariates for `lift_validity`. Their control variates come from a fitted `guided` policy."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, OutcomeType, Source
from tldp_core.offers import Offers
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.price_grid import create_step_grid

BASELINE_PRICE = 20.0
HISTORY_ROW_COUNT = 5000
POPULATION_SIZE = 100_000
_COVARIATE_WEIGHTS = np.array([0.8, 0.5, 0.33, 0.0])
"""A unit vector. The last covariate is irrelevant."""


class CovariateMarket(NamedTuple):
    """A market whose demand depends on four normal covariates.

    Attributes:
        intercept: The log odds of a purchase, or the log of the mean outcome, of a typical customer.
        covariate_std: The standard deviation that the covariates add to `intercept`.
        hidden_std: The same for a trait of the customer that no covariate shows.
        quote_count: The number of quotes in one run.
        customer_count: The number of returning customers, or None if each customer is quoted once.
        log_frequency_std: How much the returning customers differ in their number of quotes.
    """

    outcome_type: OutcomeType
    intercept: float
    covariate_std: float
    hidden_std: float
    quote_count: int
    customer_count: int | None = None
    log_frequency_std: float = 0.0

    def sample_outcomes(self, rng: Generator, predictors: FloatArray) -> FloatArray:
        """Return one outcome per linear predictor. A revenue is log-normal, and occurs on 30% of the quotes."""
        size = len(predictors)
        if self.outcome_type == "purchase":
            return (rng.random(size) < expit(predictors)).astype(np.float64)
        if self.outcome_type == "units":
            return rng.poisson(np.exp(predictors)).astype(np.float64)
        return (rng.random(size) < 0.3) * np.exp(predictors)

    def sample_quotes(self, rng: Generator) -> tuple[IntArray, FloatArray, FloatArray]:
        """Return the customer index, the profit and the control variate of each quote."""
        customer_count = self.customer_count or self.quote_count
        customers = np.arange(self.quote_count) % customer_count
        if self.log_frequency_std:
            frequencies = rng.lognormal(0, self.log_frequency_std, customer_count)
            customers = rng.choice(customer_count, self.quote_count, p=frequencies / frequencies.sum())
        population_rows = rng.integers(POPULATION_SIZE, size=customer_count)
        predictors, control_variates = (values[population_rows] for values in _fit_population(self))
        predictors = predictors + rng.normal(0, self.hidden_std, customer_count)
        return customers, self.sample_outcomes(rng, predictors[customers]), control_variates[customers]


@cache
def _fit_population(market: CovariateMarket) -> tuple[FloatArray, FloatArray]:
    """Return each customer's true linear predictor, and the prediction of a policy that is fitted to a history."""
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(HISTORY_ROW_COUNT + POPULATION_SIZE, len(_COVARIATE_WEIGHTS)))
    covariates = np.clip(traits / 8 + 0.5, 0, 1)
    predictors = market.intercept + market.covariate_std * traits @ _COVARIATE_WEIGHTS
    prices = rng.uniform(15, 25, HISTORY_ROW_COUNT)
    noise = rng.normal(0, market.hidden_std, HISTORY_ROW_COUNT)
    outcomes = market.sample_outcomes(rng, predictors[:HISTORY_ROW_COUNT] + noise - 0.1 * (prices - BASELINE_PRICE))
    history = Observations(
        covariates[:HISTORY_ROW_COUNT], prices, np.zeros(len(prices)), outcomes, np.zeros(len(prices), np.bool_)
    )
    config = PolicyConfig(market.outcome_type, create_step_grid(10, 0.5, 41), (0,) * len(_COVARIATE_WEIGHTS))
    policy = GuidedPolicy.from_sources(config, [Source("history", history)])
    baseline_prices = np.full((POPULATION_SIZE, 1), BASELINE_PRICE)
    predictions = policy.predict_demand(Offers(covariates[HISTORY_ROW_COUNT:]), baseline_prices)
    return predictors[HISTORY_ROW_COUNT:], predictions[:, 0]
