"""The percentage of the optimal profit that `guided` loses on simulated markets, beside three baselines.

    python -m benchmarks.regret [MARKET ...] [--seeds 3] [--no-baselines] [--ablate [PART ...]] [--delay 3000]
                                [--markets FILE.py ...]

Each baseline has the same history, and the better of two settings for each market, chosen in hindsight.
"""

import argparse
import runpy
import time
from contextlib import nullcontext

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.ablations import MARKET_ABLATIONS
from benchmarks.markets import BATCH_SIZE, MARKETS, ROUND_COUNT
from benchmarks.regret_baselines import BASELINES
from tldp_core.observations import Observations, Source, concatenate_observations
from tldp_core.policies.base import MAX_REFIT_OBSERVATIONS, PolicyConfig
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.price_grid import create_step_grid
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys

GRID_STEP_COUNT = 10_000
ORACLE_PRICE_COUNT = 201


def create_unbounded_batch(grid, covariates, unit_cost=0.0, seed=0, first_ordinal=0):
    """Return requests that allow every price of `grid`."""
    row_count = len(covariates)
    return PricingBatch(
        covariates=covariates,
        objective=create_profit_objective(np.full(row_count, float(unit_cost))),
        min_index=np.zeros(row_count, np.int64),
        max_index=np.full(row_count, grid.size - 1),
        random_key=create_random_keys(seed, first_ordinal, row_count),
    )


class GuidedAgent:
    """Calls the policy as the service does, with refits that take no time."""

    def __init__(self, market, histories, seed):
        self.market, self.seed, self.quote_count, self.batches = market, seed, 0, []
        step = (market.max_price - market.min_price) / GRID_STEP_COUNT
        self.grid = create_step_grid(market.min_price, step, GRID_STEP_COUNT + 1)
        self.sources = [
            Source(f"history-{index}", self.create_observations(*history, is_policy_price=False))
            for index, history in enumerate(histories)
        ]
        self.config = PolicyConfig(market.outcome, self.grid, market.levels, default_cost=market.cost, seed=seed)
        self.policy = GuidedPolicy.from_sources(self.config, self.sources)

    def create_observations(self, covariates, price, outcome, *, is_policy_price):
        cost = np.full(len(outcome), float(self.market.cost))
        return Observations(covariates, price, cost, outcome, np.full(len(outcome), is_policy_price))

    def select_prices(self, covariates):
        batch = create_unbounded_batch(self.grid, covariates, self.market.cost, self.seed, self.quote_count)
        self.quote_count += len(covariates)
        return self.grid.get_prices(self.policy.select_prices(batch).price_index)

    def record_outcomes(self, covariates, price, outcome):
        self.batches.append(self.create_observations(covariates, price, outcome, is_policy_price=True))
        self.policy.add_observations(self.batches[-1])
        if self.policy.is_refit_due():
            recent = concatenate_observations(self.batches).select_rows(slice(-MAX_REFIT_OBSERVATIONS, None))
            self.policy.refit(self.sources, recent)


def compute_profit_loss(market, create_agent, seed, *, delay=0, round_count=ROUND_COUNT):
    """Return the percentage of the optimal profit lost, when each outcome arrives `delay` quotes after its own."""
    all_covariates = market.sample_covariates(np.random.default_rng([seed, 0]), round_count)
    agent = create_agent(market, market.sample_histories(np.random.default_rng([seed, 1])), seed)
    rng, grid = np.random.default_rng([seed, 2]), np.linspace(market.min_price, market.max_price, ORACLE_PRICE_COUNT)
    profit, optimal_profit, pending_batches = 0.0, 0.0, []
    for start in range(0, round_count, BATCH_SIZE):
        covariates, elapsed = all_covariates[start : start + BATCH_SIZE], start / round_count
        price = agent.select_prices(covariates)
        profit += market.compute_profit(covariates, price, elapsed).sum()
        profits = market.compute_profit(np.repeat(covariates, len(grid), 0), np.tile(grid, len(covariates)), elapsed)
        optimal_profit += profits.reshape(len(covariates), -1).max(1).sum()
        pending_batches.append(
            (covariates, price, market.sample_outcomes(rng, market.demand(covariates, price, elapsed)))
        )
        if len(pending_batches) * BATCH_SIZE > delay:
            agent.record_outcomes(*pending_batches.pop(0))
    return 100 * (1 - profit / optimal_profit)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MARKET")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--delay", type=int, default=0, help="the number of quotes between an offer and its outcome")
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument(
        "--ablate", nargs="*", choices=MARKET_ABLATIONS, help="disable each of these parts (default: all)"
    )
    parser.add_argument("--markets", nargs="+", help="Python files that define MARKETS, like benchmarks/markets.py")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    markets = {
        name: market for path in arguments.markets or () for name, market in runpy.run_path(path)["MARKETS"].items()
    } or MARKETS

    def compute_losses(market, create_agent, create_context=nullcontext):
        with create_context():
            seeds = range(arguments.seeds)
            return [compute_profit_loss(market, create_agent, seed, delay=arguments.delay) for seed in seeds]

    parts = [] if arguments.ablate is None else arguments.ablate or list(MARKET_ABLATIONS)
    variants = {"guided": nullcontext} | {f"no {part}": MARKET_ABLATIONS[part] for part in parts}
    baselines = {} if arguments.no_baselines or parts else BASELINES
    print(f"{'% of profit lost':18}", *(f"{name:>15}" for name in [*variants, *baselines]))
    rows, start_time = [], time.process_time()
    for name in arguments.names or markets:
        row = [compute_losses(markets[name], GuidedAgent, variant) for variant in variants.values()]
        row += [min((compute_losses(markets[name], each) for each in agents), key=sum) for agents in baselines.values()]
        rows.append(row)
        print(f"{name:18}", *(f"{np.mean(losses):15.2f}" for losses in row), flush=True)
    losses = np.array(rows)  # the axes are markets, columns and seeds
    print(f"{'mean':18}", *(f"{value:15.2f}" for value in losses.mean(axis=(0, 2))))
    if parts:
        standard_errors = (losses - losses[:, :1]).std(axis=(0, 2)) / np.sqrt(losses[:, 0].size)
        print(f"{'paired std. error':18}", *(f"{value:15.2f}" for value in standard_errors))
    if baselines:
        guided, best_baseline = losses[:, 0].mean(axis=1), losses[:, 1:].mean(axis=2).min(axis=1)
        deficit = max(guided - best_baseline)
        print(f"loss ratio {guided.sum() / best_baseline.sum():.2f}; largest deficit {deficit:+.2f} points")
    print(f"{time.process_time() - start_time:.0f} s of CPU time")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
