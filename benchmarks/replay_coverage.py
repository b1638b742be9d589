"""Measure the coverage of replay's 95% confidence intervals on simulated logs.

    python benchmarks/replay_coverage.py [LOG_COUNT [ROW_COUNT]]

The evaluated prices are the worst case for the estimators: each customer gets the price that maximizes the outcome
model's predicted profit, which maximizes the selection bias.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations, OutcomeType
from tldp_pricing.evaluation.replay.estimators import ProfitEstimator
from tldp_pricing.evaluation.replay.outcome_model import ALL_ROWS, fit_outcome_model

PRICES = np.arange(10, 30.5, 0.5)
DAY_COUNT = 60


def draw_uniform_prices(covariates: FloatArray, rng: np.random.Generator) -> FloatArray:
    return rng.choice(PRICES, len(covariates))


def draw_segment_prices(covariates: FloatArray, rng: np.random.Generator) -> FloatArray:
    return np.round(10 + 8 * (covariates[:, 0] > 0.5) + 12 * rng.random(len(covariates)))


def draw_daily_prices(covariates: FloatArray, rng: np.random.Generator) -> FloatArray:
    return rng.choice(PRICES, DAY_COUNT)[np.arange(len(covariates)) * DAY_COUNT // len(covariates)]


@dataclass(frozen=True)
class Scenario:
    """A data-generating process with three uniform covariates.

    Attributes:
        demand_function: Maps covariates and prices to the expected outcome.
        logging_policy: Draws the logged prices from the covariates.
        daily_shock: The half-width of a uniform relative demand shock that the rows of each day share.
    """

    outcome_type: OutcomeType
    demand_function: Callable[[FloatArray, FloatArray], FloatArray]
    logging_policy: Callable[[FloatArray, np.random.Generator], FloatArray] = draw_uniform_prices
    cost: float = 5.0
    daily_shock: float = 0.0

    def generate_log(self, row_count: int, seed: int) -> Observations:
        """Return `row_count` simulated offers."""
        rng = np.random.default_rng(seed)
        covariates = rng.random((row_count, 3))
        prices = self.logging_policy(covariates, rng)
        mean = self.demand_function(covariates, prices)
        if self.daily_shock:
            day_index = np.arange(row_count) * DAY_COUNT // row_count
            mean = mean * (1 + self.daily_shock * rng.uniform(-1, 1, DAY_COUNT))[day_index]
        if self.outcome_type == "purchase":
            outcomes = (rng.random(row_count) < mean).astype(np.float64)
        elif self.outcome_type == "units":
            outcomes = rng.poisson(mean * rng.gamma(4, 1 / 4, row_count)).astype(np.float64)
        else:
            outcomes = rng.normal(mean, 2)
        costs = np.full(row_count, self.cost)
        return Observations(covariates, prices, costs, outcomes, np.zeros(row_count, bool))

    def compute_expected_profit(self, covariates: FloatArray, prices: FloatArray) -> float:
        """Return the true expected total profit of offering `prices` to the customers in `covariates`."""
        margins = 1 if self.outcome_type == "revenue" else prices - self.cost
        return float(np.sum(self.demand_function(covariates, prices) * margins))


# In the demand functions, x is the covariate matrix and p is the price.
SCENARIOS = {
    "logistic": Scenario("purchase", lambda x, p: expit((14 + 10 * x[:, 0] - p) / 3)),
    "rare sales": Scenario("purchase", lambda x, p: expit(-1.5 + x[:, 1] - 0.08 * p)),
    "nonlinear, with a discontinuity": Scenario(
        "purchase", lambda x, p: (0.55 + 0.3 * np.sin(7 * x[:, 0])) * (1.2 - p / 35) * np.where(p > 20, 0.6, 1)
    ),
    "priced by segment": Scenario(
        "purchase", lambda x, p: expit((13 + 14 * x[:, 0] ** 2 - p) / 4), draw_segment_prices
    ),
    "priced by day, with daily demand shocks": Scenario(
        "purchase", lambda x, p: 0.6 * expit((16 + 10 * x[:, 0] - p) / 4), draw_daily_prices, daily_shock=0.6
    ),
    "units": Scenario("units", lambda x, p: 8 * (1 + x[:, 1]) * (p / 15) ** -(1.3 + x[:, 0])),
    "revenue": Scenario("revenue", lambda x, p: 6 - (p - 14 - 10 * x[:, 0]) ** 2 / 30, cost=0),
    "no gain: constant profit": Scenario("purchase", lambda x, p: (1 + 2 * x[:, 0]) / (p - 5)),
    "no gain: near-optimal prices": Scenario(
        "purchase",
        lambda x, p: np.exp(-(p - 5) / (10 + 10 * x[:, 0])),
        lambda x, rng: np.round(15 + 10 * x[:, 0] + rng.uniform(-2, 2, len(x))),
    ),
}


def run_trial(scenario: Scenario, row_count: int, seed: int) -> list[bool]:
    """Return the flags of `check_intervals` for one log of `scenario`."""
    log = scenario.generate_log(row_count, seed)
    model = fit_outcome_model(scenario.outcome_type, log, (0, 0, 0), seed)
    estimator = ProfitEstimator(model)
    bias = estimator.search_prices(PRICES, seed).personalized_price_bias
    candidates = PRICES[::2]
    predicted_profits = []
    for candidate in candidates:
        prices = np.full(row_count, candidate)
        profits = model.compute_margins(ALL_ROWS, prices) * model.predict_demand(ALL_ROWS, prices)
        predicted_profits.append(np.where(model.logging_policy.is_outside_support(prices), -np.inf, profits))
    prices = candidates[np.argmax(predicted_profits, axis=0)]
    true_profit = scenario.compute_expected_profit(log.covariates, prices)
    true_gain = true_profit - scenario.compute_expected_profit(log.covariates, log.price)
    return check_intervals(estimator, prices, bias, true_profit, true_gain)


def check_intervals(
    estimator: ProfitEstimator, prices: FloatArray, bias: float, true_profit: float, true_gain: float
) -> list[bool]:
    """Return three flags for the model-based estimator, then three for the doubly robust one.

    They state that the profit interval covers `true_profit`, that the gain interval covers `true_gain`, and that the
    gain interval is above 0.
    """
    flags = []
    for total in (estimator.estimate_model_based(prices, bias), estimator.estimate_doubly_robust(prices, bias)):
        profit, gain = estimator.compute_interval(total), estimator.compute_interval(total - estimator.logged_profit)
        flags += [profit.low <= true_profit <= profit.high, gain.low <= true_gain <= gain.high, gain.low > 0]
    return flags


def print_coverage_table(trials: Iterable[tuple[str, list[list[bool]]]]) -> None:
    """Print one row for each scenario name and its flags in `trials`."""
    print("| Log | Model: profit covered | gain covered | gain claimed | Doubly robust: profit | gain | claimed |")
    print("|---|" + "--:|" * 6)
    for name, flags in trials:
        print(f"| {name} |", " | ".join(f"{rate:.0%}" for rate in np.mean(flags, axis=0)), "|", flush=True)


def main(log_count: int = 200, row_count: int = 3000) -> None:
    print_coverage_table(
        (name, [run_trial(scenario, row_count, seed) for seed in range(log_count)])
        for name, scenario in SCENARIOS.items()
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
