"""`tldp simulate`: a comparison of policies on a market whose demand is known.

A strategy is a policy, with or without history, or one of three reference pricing rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Source
from tldp_core.policies import POLICIES
from tldp_core.policies.base import PaperConstants, PolicyConfig
from tldp_pricing import charts
from tldp_pricing.errors import TldpError, format_suggestion
from tldp_pricing.evaluation.experiments.jobs import JobRunner
from tldp_pricing.evaluation.experiments.markets import BUILT_IN_MARKETS, SimulatedMarket, load_simulated_market
from tldp_pricing.evaluation.experiments.simulation import run_simulation
from tldp_pricing.evaluation.experiments.statistics import build_interval_series, compute_margin_of_error
from tldp_pricing.evaluation.report import Note, Report, ReportPart, Table

ORACLE, BEST_FIXED_PRICE, RANDOM_PRICES = "best price for each customer", "best single price", "random prices"
_TRANSFER_POLICIES = ("guided", "tldp")
_DASHED_STRATEGIES = (*_TRANSFER_POLICIES, RANDOM_PRICES)
_REFERENCE_COLOR_INDEX = 7
_CHECKPOINT_COUNT = 50
_MAX_REFERENCE_PRICES = 401
"""The reference strategies search at most this many evenly spaced grid prices."""
_SIGNIFICANT_DIGITS = 5
"""Every amount in the report has the decimal places that show the maximum profit to this precision."""


class SimulationSettings(NamedTuple):
    """The options of one comparison: a market name or path, and the round count, history row count and batch size."""

    market_name: str
    round_count: int
    history_row_count: int
    batch_size: int

    @property
    def checkpoints(self) -> IntArray:
        """The round counts at which cumulative profit is recorded."""
        return np.unique(np.linspace(0, self.round_count, _CHECKPOINT_COUNT + 1).astype(np.int64))


@dataclass(frozen=True)
class PolicyComparison:
    """Each strategy's cumulative expected profit, with the shape (checkpoints, seeds)."""

    settings: SimulationSettings
    cumulative_profit: dict[str, FloatArray]

    def compute_regret(self, strategy: str) -> FloatArray:
        """Return the cumulative regret of `strategy` against `ORACLE`, with the shape (checkpoints, seeds)."""
        return self.cumulative_profit[ORACLE] - self.cumulative_profit[strategy]

    def rank_strategies(self) -> list[str]:
        """Return the strategy names in descending order of mean final profit."""
        return sorted(self.cumulative_profit, key=lambda strategy: -self.cumulative_profit[strategy][-1].mean())

    def to_json(self) -> dict[str, Any]:
        """Return the `--json` document."""
        oracle_profit, summaries = self.cumulative_profit[ORACLE][-1], []
        for strategy in self.rank_strategies():
            regret = self.compute_regret(strategy)[-1]
            summaries.append(
                {
                    "name": strategy,
                    "profit": float(self.cumulative_profit[strategy][-1].mean()),
                    "regret": float(regret.mean()),
                    "regret_margin": float(compute_margin_of_error(regret)),
                    "share_lost": float(regret.mean() / oracle_profit.mean()) if oracle_profit.mean() > 0 else None,
                }
            )
        return {
            "market": self.settings.market_name,
            "rounds": self.settings.round_count,
            "history": self.settings.history_row_count,
            "batch": self.settings.batch_size,
            "seeds": len(oracle_profit),
            "sellers": summaries,
        }


def compare_policies(
    settings: SimulationSettings, policy_names: Sequence[str], seed_count: int, runner: JobRunner
) -> PolicyComparison:
    """Simulate each of `policy_names`, or every policy if it is empty, and the references, for `seed_count` seeds.

    Raises TldpError on an unknown policy or an invalid market.
    """
    for name in policy_names:
        if name not in POLICIES:
            raise TldpError(f"unknown policy {name!r}; {format_suggestion(name, POLICIES)}")
    load_simulated_market(settings.market_name)  # Validate the market before any worker starts.
    market_code = b"" if settings.market_name in BUILT_IN_MARKETS else Path(settings.market_name).read_bytes()
    has_history = settings.history_row_count > 0
    variants = [(name, has_history and name in _TRANSFER_POLICIES) for name in dict.fromkeys(policy_names or POLICIES)]
    variants += [(name, False) for name, uses_history in variants if uses_history]
    job_arguments = [
        (settings, market_code, *variant, seed)
        for variant in [(ORACLE, False), *variants]
        for seed in range(seed_count)
    ]
    profits_by_strategy: dict[str, list[FloatArray]] = {}
    for result in runner.run_jobs(_simulate_cumulative_profit, job_arguments):
        for strategy, cumulative_profit in result.items():
            profits_by_strategy.setdefault(strategy, []).append(cumulative_profit)
    return PolicyComparison(settings, {name: np.column_stack(runs) for name, runs in profits_by_strategy.items()})


def _simulate_cumulative_profit(
    settings: SimulationSettings, _market_code: bytes, policy_name: str, uses_history: bool, seed: int
) -> dict[str, FloatArray]:
    """Return one policy's cumulative expected profit at each checkpoint or, for `ORACLE`, that of each reference.

    `_market_code` is only part of the cache key, so that editing a market file invalidates its cached results.
    """
    market, rng = load_simulated_market(settings.market_name), np.random.default_rng(seed)
    covariates, grid, spec = market.sample_covariates(rng, settings.round_count), market.price_grid, market.spec
    if policy_name == ORACLE:
        profits = _compute_reference_profits(market, covariates)
    else:
        constants = PaperConstants(horizon=settings.round_count)
        config = PolicyConfig(spec.OUTCOME, grid, (0,) * spec.COVARIATES, spec.COST, seed, constants)
        sources = [Source("history", market.sample_history(rng, settings.history_row_count))] if uses_history else []

        def sample_outcomes(rows: slice, price_indices: IntArray) -> FloatArray:
            return market.sample_outcomes(rng, market.compute_demand(covariates[rows], grid.get_prices(price_indices)))

        price_indices = run_simulation(
            policy_name, config, sources, covariates, sample_outcomes, batch_size=settings.batch_size
        )
        strategy = f"{policy_name} with history" if uses_history else policy_name
        profits = {strategy: market.compute_profit(covariates, grid.get_prices(price_indices))}
    return {strategy: np.append(0, profit.cumsum())[settings.checkpoints] for strategy, profit in profits.items()}


def _compute_reference_profits(market: SimulatedMarket, covariates: FloatArray) -> dict[str, FloatArray]:
    """Return the expected profit from each row of `covariates` under each reference strategy."""
    grid, row_count = market.price_grid, len(covariates)
    price_indices = np.linspace(0, grid.size - 1, min(grid.size, _MAX_REFERENCE_PRICES)).round().astype(np.int64)
    oracle_profit = fixed_price_profit = np.full(row_count, -np.inf)
    profit_sum = np.zeros(row_count)
    for price in grid.get_prices(price_indices):
        profit = market.compute_profit(covariates, np.full(row_count, price))
        oracle_profit = np.maximum(oracle_profit, profit)
        fixed_price_profit = max(fixed_price_profit, profit, key=np.sum)
        profit_sum += profit
    return {ORACLE: oracle_profit, BEST_FIXED_PRICE: fixed_price_profit, RANDOM_PRICES: profit_sum / len(price_indices)}


def build_comparison_report(comparison: PolicyComparison) -> Report:
    """Return the profit table and the regret charts of `comparison`."""
    settings = comparison.settings
    is_fixed_price_best = next(each for each in comparison.rank_strategies() if each != ORACLE) == BEST_FIXED_PRICE
    parts: list[ReportPart] = [
        Note(_format_conclusion(comparison), "warning" if is_fixed_price_best else "good"),
        Note(
            "The customers, their demand and the history are simulated. The figures compare policies on this "
            "simulated market only, and do not predict a real market's profit.",
            "warning",
        ),
        _build_profit_table(comparison),
        Note("Regret is the profit lost against the best price for each customer. The best prices use hindsight."),
        *_plot_regret(comparison),
    ]
    subtitle = (
        f"{settings.round_count:,} simulated customers in batches of {settings.batch_size}, "
        f"and {settings.history_row_count:,} rows of history"
    )
    return Report(f"Policies on the simulated market {settings.market_name}", parts, subtitle)


def _format_conclusion(comparison: PolicyComparison) -> str:
    """Name the policy with the most profit, and compare it with the next policy and with the best single price."""
    references = (ORACLE, BEST_FIXED_PRICE, RANDOM_PRICES)
    best, *others = (strategy for strategy in comparison.rank_strategies() if strategy not in references)
    sentences = [f"Of the policies, {best} earned the most."] if others else []
    for other, label in [*zip(others[:1], others[:1], strict=True), (BEST_FIXED_PRICE, f"the {BEST_FIXED_PRICE}")]:
        other_profits = comparison.cumulative_profit[other][-1]
        differences = comparison.cumulative_profit[best][-1] - other_profits
        difference, other_profit = float(differences.mean()), float(other_profits.mean())
        amount = f"{abs(difference) / other_profit:.1%}" if other_profit > 0 else charts.format_number(abs(difference))
        is_significant = abs(difference) > compute_margin_of_error(differences)
        sentences.append(
            f"{'It' if sentences else f'The policy {best}'} earned {amount} {'more' if difference >= 0 else 'less'} "
            f"than {label}{'' if is_significant else ', which is within the variation between seeds'}."
        )
    return " ".join(sentences)


def _build_profit_table(comparison: PolicyComparison) -> Table:
    document = comparison.to_json()
    summaries = document["sellers"]
    decimals = max(_SIGNIFICANT_DIGITS - 1 - int(np.log10(abs(summaries[0]["profit"]) or 1)), 0)
    rows = [
        [
            summary["name"],
            f"{summary['profit']:,.{decimals}f}",
            f"{summary['regret']:,.{decimals}f} ±{summary['regret_margin']:,.{decimals}f}",
            "–" if summary["share_lost"] is None else f"{summary['share_lost']:.1%}",
        ]
        for summary in summaries
    ]
    note = f"Means of {document['seeds']} seeds, with a 95% interval."
    return Table("Expected profit", ["Strategy", "Profit", "Regret", "Relative regret"], rows, note)


def _plot_regret(comparison: PolicyComparison) -> list[charts.Chart]:
    strategies = [strategy for strategy in comparison.rank_strategies() if strategy != ORACLE]
    policy_colors = {name: i for i, policy in enumerate(POLICIES) for name in (policy, f"{policy} with history")}
    color_indices = [policy_colors.get(strategy, _REFERENCE_COLOR_INDEX) for strategy in strategies]
    regrets = np.array([comparison.compute_regret(strategy) for strategy in strategies])
    series = [
        build_interval_series(name, comparison.settings.checkpoints, regret, color, dashed=name in _DASHED_STRATEGIES)
        for name, regret, color in zip(strategies, regrets, color_indices, strict=True)
    ]
    means, margins = regrets[:, -1].mean(axis=1), compute_margin_of_error(regrets[:, -1])
    lower, upper = means - margins, means + margins
    return [
        charts.plot_lines(series, title="Cumulative regret", x_label="customers", include_zero=True, height=300),
        charts.plot_bars(
            strategies, means, lower=lower, upper=upper, color_indices=color_indices, title="Final regret"
        ),
    ]
