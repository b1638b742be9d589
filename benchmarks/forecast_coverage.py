"""Measure how often the 90% intervals of `tldp forecast` contain the realised profit of simulated launches.

    python -m benchmarks.forecast_coverage [--first-seed 1000] [--count 200] [--results FILE]

The target and its one to four sources deviate from a common parent. The generator shares no code or distribution with
the forecast's scenarios: it has its own demand shapes, and its deviations are Laplace or uniform, and also change the
mix of customers. The `guided` policy prices each launch. `--results` accumulates launches over several commands.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import ndtr

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations, Source
from tldp_core.policies import get_policy_class
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys
from tldp_pricing.config import Market
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.forecast import ForecastInputs, run_forecast

CUSTOMER_COUNT = 1000
BATCH_ENDS = (200, 400, 650, CUSTOMER_COUNT)
UNIT_COST = 8.0
MAGNITUDES = (0.03, 0.08, 0.15, 0.25)
"""The standard deviations of a market's log valuation around the parent's. Other deviations are proportional."""
SHAPES: dict[str, Callable[[FloatArray, FloatArray, float], FloatArray]] = {
    "lognormal": lambda ratio, _, spread: ndtr(-np.log(ratio) / spread),
    "linear": lambda ratio, _, spread: (0.5 - (ratio - 1) / (4 * spread)).clip(0, 1),
    "two segments": lambda ratio, _, spread: (ndtr(2 * (0.75 - ratio) / spread) + ndtr((1.35 - ratio) / spread)) / 2,
    "round price": lambda ratio, price, spread: np.exp(-(ratio ** (0.8 / spread))) * np.where(price < 25, 1, 0.7),
    "units": lambda ratio, _, spread: 2 * ratio ** -(1 + 0.35 / spread),
}
"""Demand as a function of the price divided by the valuation, the price, and the spread of valuations."""


@dataclass(frozen=True)
class TrueMarket:
    """A market with two numeric covariates and a binary one. `mix` tilts their distributions."""

    shape: str
    valuation: float
    spread: float
    reach: float
    effects: FloatArray
    mix: float = 0.0

    @classmethod
    def draw_parent(cls, rng: np.random.Generator) -> Self:
        shape = list(SHAPES)[rng.integers(len(SHAPES))]
        return cls(shape, rng.uniform(18, 28), rng.uniform(0.18, 0.4), rng.uniform(0.25, 0.75), rng.normal(0, 0.3, 3))

    def draw_child(self, magnitude: float, rng: np.random.Generator) -> Self:
        laplace_draws, uniform_draws = rng.laplace(0, 0.5**0.5, 4), rng.uniform(-(3**0.5), 3**0.5, 3)
        return replace(
            self,
            valuation=self.valuation * np.exp(magnitude * uniform_draws[0]),
            spread=self.spread * np.exp(magnitude * uniform_draws[1]),
            reach=min(self.reach * np.exp(magnitude * laplace_draws[0]), 1.0),
            effects=self.effects + magnitude * laplace_draws[1:] / 2,
            mix=2 * magnitude * uniform_draws[2],
        )

    def sample_covariates(self, count: int, rng: np.random.Generator) -> FloatArray:
        covariates = rng.random((count, 3)) ** np.exp(-self.mix)
        covariates[:, 2] = covariates[:, 2] > 0.6
        return covariates

    def compute_demand(self, covariates: FloatArray, prices: FloatArray) -> FloatArray:
        features = np.column_stack([covariates[:, 0], np.sqrt(covariates[:, 1]), covariates[:, 2] / 2]) - [
            0.5,
            0.7,
            0.2,
        ]
        ratios = prices / (self.valuation * np.exp(features @ self.effects))
        return self.reach * SHAPES[self.shape](ratios, prices, self.spread)

    def sample_outcomes(self, covariates: FloatArray, prices: FloatArray, rng: np.random.Generator) -> FloatArray:
        means = self.compute_demand(covariates, prices)
        return 1.0 * (
            rng.negative_binomial(3, 3 / (3 + means)) if self.shape == "units" else rng.random(len(means)) < means
        )

    def sample_history(self, rng: np.random.Generator) -> Observations:
        row_count = int(rng.integers(600, 1500))
        covariates = self.sample_covariates(row_count, rng)
        prices = rng.uniform(rng.uniform(10, 16), rng.uniform(30, 40), row_count).round(1)
        outcomes = self.sample_outcomes(covariates, prices, rng)
        return Observations(covariates, prices, np.full(row_count, UNIT_COST), outcomes, np.zeros(row_count, np.bool_))


def run_launch(market: Market, sources: list[Source], target: TrueMarket, rng: np.random.Generator) -> Observations:
    """Price the customers of `target` with the policy of `market`, which is refitted before each batch if due."""
    config, count = market.to_policy_config(), CUSTOMER_COUNT
    policy, costs = get_policy_class(market.policy).from_sources(config, sources), np.full(count, UNIT_COST)
    launch = Observations(
        target.sample_covariates(count, rng), np.empty(count), costs, np.empty(count), np.ones(count, np.bool_)
    )
    index_range = np.zeros(count, np.int64), np.full(count, config.price_grid.size - 1)
    keys = create_random_keys(config.seed, 0, count)
    requests = PricingBatch(launch.covariates, create_profit_objective(costs), *index_range, keys)
    for rows in map(slice, (0, *BATCH_ENDS), BATCH_ENDS):
        if policy.is_refit_due():
            policy.refit(sources, launch.select_rows(slice(rows.start)))
        launch.price[rows] = config.price_grid.get_prices(policy.select_prices(requests.select_rows(rows)).price_index)
        launch.outcome[rows] = target.sample_outcomes(launch.covariates[rows], launch.price[rows], rng)
        policy.add_observations(launch.select_rows(rows))
    return launch


def simulate_launch(seed: int) -> dict[str, float]:
    """Forecast and then run one launch. Consecutive seeds cycle through the magnitudes and the source counts."""
    rng, start_time = np.random.default_rng(seed), time.process_time()
    magnitude, source_count = MAGNITUDES[seed % 4], 1 + seed // 4 % 4
    parent = TrueMarket.draw_parent(rng)
    target, *others = (parent.draw_child(magnitude, rng) for _ in range(1 + source_count))
    sources = [Source(str(index), other.sample_history(rng)) for index, other in enumerate(others)]
    baseline_price = round(rng.uniform(16, 30))
    market = Market.model_validate(
        {
            "outcome": "units" if parent.shape == "units" else "purchase",
            "silence": "no_sale",
            "price": {"min": 10, "max": 40, "step": 0.1},
            "cost": UNIT_COST,
            "seed": seed,
            "baseline_price": baseline_price,
            "covariates": {"a": {"min": 0, "max": 1}, "b": {"min": 0, "max": 1}, "c": {"levels": ["x", "y"]}},
        }
    )
    forecast = run_forecast(ForecastInputs("target", market, sources), CUSTOMER_COUNT, seed=seed).forecast
    launch, grid = run_launch(market, sources, target, rng), market.price.grid
    covariates, prices, outcomes = launch.covariates, launch.price, launch.outcome
    baseline_prices = np.full(CUSTOMER_COUNT, float(baseline_price))

    def compute_profits(prices: FloatArray) -> FloatArray:
        return (prices - UNIT_COST) * target.compute_demand(covariates, prices)

    realised_values = {
        "profit": (prices - UNIT_COST) @ outcomes,
        "baseline_profit": (baseline_price - UNIT_COST)
        * target.sample_outcomes(covariates, baseline_prices, rng).sum(),
        "extra_profit": (compute_profits(prices) - compute_profits(baseline_prices)).sum(),
    }
    optimal_profits = compute_profits(grid.get_prices(np.arange(grid.size))[:, None]).max(axis=0)
    result = {"seed": seed, "magnitude": magnitude, "source_count": source_count}
    for name, value in realised_values.items():
        estimate = getattr(forecast, name)
        result[f"{name}_covered"] = float(estimate.low <= value <= estimate.high)
    return result | {
        "below": float(realised_values["profit"] < forecast.profit.low),
        "relative_width": (forecast.profit.high - forecast.profit.low) / forecast.profit.mean,
        "forecast_profit": forecast.profit.mean,
        "realised_profit": float(realised_values["profit"]),
        "forecast_cost": forecast.exploration_cost,
        "realised_cost": float((optimal_profits - compute_profits(prices)).sum()),
        "cpu_seconds": time.process_time() - start_time,
    }


def print_summary(results: list[dict[str, float]]) -> None:
    """Print a Markdown table for all `results`, and by magnitude and by source count."""
    columns = {key: np.array([result[key] for result in results]) for key in results[0]}
    masks = {"All": columns["seed"] >= 0}
    for key in ("magnitude", "source_count"):
        masks |= {f"{key} {value:g}": columns[key] == value for value in np.unique(columns[key])}
    print(
        "| Launches | Count | Profit | Baseline | Extra | Below low | Width | Forecast / realised profit | and cost |"
    )
    for label, mask in masks.items():
        means = {key: column[mask].mean() for key, column in columns.items()}
        keys = ("profit_covered", "baseline_profit_covered", "extra_profit_covered", "below", "relative_width")
        ratios = [f"{means[f'forecast_{name}'] / means[f'realised_{name}']:.2f}" for name in ("profit", "cost")]
        print("|", " | ".join([label, str(mask.sum()), *(f"{means[key]:.1%}" for key in keys), *ratios]), "|")
    print(f"{columns['cpu_seconds'].mean():.2f} CPU seconds per launch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else []
    seed = max((result["seed"] + 1 for result in results), default=arguments.first_seed)
    while len(results) < arguments.count:
        try:
            results.append(simulate_launch(seed))
        except TldpError as error:
            print(f"Seed {seed} has no forecast, and is replaced: {error}", file=sys.stderr)
        if arguments.results:
            arguments.results.write_text(json.dumps(results))
        seed += 1
    print_summary(results)


if __name__ == "__main__":
    main()
