"""Measure the false-positive rate and power of the lift test when it is evaluated after every batch.

python -m benchmarks.lift_validity [--covariates] [RUN_COUNT]

With --covariates, compare the test with and without regression adjustment. Release 0.1.0 has no adjustment.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from benchmarks.lift_markets import CovariateMarket
from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_pricing.monitoring.control_variate import ControlSums
from tldp_pricing.monitoring.fixed_point import FIXED_POINT_SCALE
from tldp_pricing.monitoring.holdout import ArmStatistics, HoldoutExperiment
from tldp_pricing.schemas import Lift

QuoteStream = tuple[IntArray, FloatArray] | tuple[IntArray, FloatArray, FloatArray]
"""The customer index, the profit and optionally the customer's control variate of each quote, oldest first."""
QuoteSampler = Callable[[Generator], QuoteStream]

TRUE_LIFTS = (0.1, 0.3)
"""The relative lifts at which power is measured."""
DEFAULT_RUN_COUNT = 1000
"""Runs per scenario with a true lift of 0."""
POWER_RUN_DIVISOR = 5
"""Each power estimate uses the run count divided by this value."""


class Scenario(NamedTuple):
    """A simulated experiment.

    Attributes:
        sample_quotes: Samples the quotes of one run.
        holdout_fraction: The probability that a customer is in the holdout arm.
        evaluation_count: The number of equally spaced evaluations of the test in one run.
        margin_ratio: Profit per sale in the treatment arm divided by that in the holdout arm. The sale rates have
            the reciprocal ratio, so the mean profits are equal.
    """

    sample_quotes: QuoteSampler
    holdout_fraction: float
    evaluation_count: int
    margin_ratio: float = 1.0


def create_one_time_sampler(quote_count: int, sale_rate: float, log_profit_std: float = 0.3) -> QuoteSampler:
    """Return a sampler with one quote per customer and log-normal profit per sale."""

    def sample_quotes(rng: Generator) -> QuoteStream:
        is_sale = rng.random(quote_count) < sale_rate
        return np.arange(quote_count), is_sale * rng.lognormal(0, log_profit_std, quote_count)

    return sample_quotes


def sample_pareto_quotes(rng: Generator, quote_count: int = 30_000) -> QuoteStream:
    """Sample one quote per customer, with a Pareto profit per sale that has infinite variance."""
    return np.arange(quote_count), (rng.random(quote_count) < 0.3) * rng.pareto(1.5, quote_count)


def sample_repeat_quotes(rng: Generator, quote_count: int = 30_000, customer_count: int = 10_000) -> QuoteStream:
    """Sample quotes for customers who differ in quote frequency, sale rate and profit per sale."""
    frequencies = rng.lognormal(0, 1.2, customer_count)
    quote_counts = rng.multinomial(quote_count, frequencies / frequencies.sum())
    customers = rng.permutation(np.repeat(np.arange(customer_count), quote_counts))
    sale_rates, sale_profits = rng.beta(1, 2, customer_count), rng.lognormal(0, 0.5, customer_count)
    return customers, (rng.random(quote_count) < sale_rates[customers]) * sale_profits[customers]


def create_panel_sampler(customer_count: int, period_count: int, log_customer_std: float) -> QuoteSampler:
    """Return a sampler with one quote per customer and period.

    Mean profit is a log-normal period effect times a customer effect with log standard deviation `log_customer_std`.
    """

    def sample_quotes(rng: Generator) -> QuoteStream:
        mean_profits = rng.lognormal(0, 0.3, (period_count, 1)) * rng.lognormal(0, log_customer_std, customer_count)
        return np.tile(np.arange(customer_count), period_count), rng.exponential(mean_profits).ravel()

    return sample_quotes


_sample_default_quotes = create_one_time_sampler(30_000, 0.3)

SCENARIOS = {
    "30,000 one-time customers, 10% held out": Scenario(_sample_default_quotes, 0.1, 300),
    "The same, 1% held out": Scenario(_sample_default_quotes, 0.01, 300),
    "The same, 50% held out": Scenario(_sample_default_quotes, 0.5, 300),
    "The same, 90% held out": Scenario(_sample_default_quotes, 0.9, 300),
    "The same, 10%; the policy sells a third as often for 3 times as much": Scenario(
        _sample_default_quotes, 0.1, 300, margin_ratio=3
    ),
    "That policy, 50% held out": Scenario(_sample_default_quotes, 0.5, 300, margin_ratio=3),
    "That policy, 90% held out": Scenario(_sample_default_quotes, 0.9, 300, margin_ratio=3),
    "10% held out; the policy sells 5 times as often for a fifth as much": Scenario(
        _sample_default_quotes, 0.1, 300, margin_ratio=1 / 5
    ),
    "Rare sales: 0.5% of 100,000, 20% held out": Scenario(create_one_time_sampler(100_000, 0.005), 0.2, 300),
    "Heavy tail: log-normal baskets (sigma 2), 5% held out": Scenario(
        create_one_time_sampler(30_000, 0.3, 2), 0.05, 300
    ),
    "Infinite variance: Pareto baskets (1.5), 20% held out": Scenario(sample_pareto_quotes, 0.2, 300),
    "Repeat customers: 30,000 quotes to up to 10,000, 20% held out": Scenario(sample_repeat_quotes, 0.2, 300),
    "83 heterogeneous stores for 120 weeks, 20% held out": Scenario(create_panel_sampler(83, 120, 0.4), 0.2, 120),
    "83 homogeneous stores for 120 weeks, 20% held out": Scenario(create_panel_sampler(83, 120, 0.05), 0.2, 120),
    "400 identical customers every day for 1,000 days, 50% held out": Scenario(
        create_panel_sampler(400, 1000, 0), 0.5, 1000
    ),
}


def _create_scenario(market: CovariateMarket, holdout_fraction: float, margin_ratio: float = 1.0) -> Scenario:
    return Scenario(market.sample_quotes, holdout_fraction, 150, margin_ratio)


_UNITS_MARKET = CovariateMarket("units", 0.5, 0.8, 0.3, 40_000)
COVARIATE_SCENARIOS = {
    "Purchase, weak covariates": _create_scenario(CovariateMarket("purchase", -0.9, 0.5, 0, 60_000), 0.2),
    "Purchase, strong covariates": _create_scenario(CovariateMarket("purchase", -1.1, 1.5, 0, 60_000), 0.2),
    "Purchase, decisive covariates": _create_scenario(CovariateMarket("purchase", -1.7, 3, 0, 60_000), 0.2),
    "Units, moderate covariates": _create_scenario(CovariateMarket("units", 0.5, 0.5, 0.3, 30_000), 0.2),
    "Units, strong covariates": _create_scenario(_UNITS_MARKET, 0.2),
    "The same, 2% held out": _create_scenario(_UNITS_MARKET, 0.02),
    "The same, 10%; the policy sells 5 times as often for a fifth as much": _create_scenario(_UNITS_MARKET, 0.1, 1 / 5),
    "Units, heavy-tailed covariate effect": _create_scenario(CovariateMarket("units", 0.5, 1.5, 0.3, 60_000), 0.2),
    "Skewed revenue": _create_scenario(CovariateMarket("revenue", 3, 1, 0.5, 60_000), 0.5),
    "Units, 10,000 repeat customers": _create_scenario(
        CovariateMarket("units", 0.5, 0.8, 0.3, 40_000, 10_000, 0.5), 0.5
    ),
    "Units, 400 items in 50 price lists": _create_scenario(CovariateMarket("units", 2, 0.8, 0.15, 20_000, 400), 0.5),
    "Units, 40 stores of unequal size": _create_scenario(CovariateMarket("units", 2, 0.8, 0.15, 20_000, 40, 0.5), 0.5),
}


def simulate_lift_estimates(
    scenario: Scenario, true_lift: float, rng: Generator, *, is_adjusted: bool = True
) -> Iterator[Lift]:
    """Yield the service's estimate at each evaluation of one run with the relative lift `true_lift`."""
    customers, profits, *optional_columns = scenario.sample_quotes(rng)
    control_variates = optional_columns[0] if optional_columns and is_adjusted else None
    is_holdout = (rng.random(customers.max() + 1) < scenario.holdout_fraction)[customers]
    if (ratio := scenario.margin_ratio) != 1:
        multiplier, is_thinned = (ratio, ~is_holdout) if ratio > 1 else (1 / ratio, is_holdout)
        profits = np.where(is_thinned, profits * multiplier * (rng.random(len(profits)) * multiplier < 1), profits)
    profits = np.where(is_holdout, profits, profits * (1 + true_lift))
    arm_pairs = accumulate_arm_statistics(customers, profits, is_holdout, scenario.evaluation_count, control_variates)
    for treatment, holdout in arm_pairs:
        yield HoldoutExperiment(scenario.holdout_fraction, 0, treatment, holdout).estimate_lift()


def accumulate_arm_statistics(
    customers: IntArray,
    profits: FloatArray,
    is_holdout: BoolArray,
    evaluation_count: int,
    control_variates: FloatArray | None = None,
) -> Iterator[tuple[ArmStatistics, ArmStatistics]]:
    """Yield the treatment and holdout statistics at each evaluation: a vectorized `ArmStatistics.add_customer`."""
    order = np.argsort(customers.astype(np.min_scalar_type(customers.max())), kind="stable")
    is_first_quote, fixed_profits = np.diff(customers[order], prepend=-1) != 0, profits[order] * FIXED_POINT_SCALE
    inclusive_sums = np.cumsum(fixed_profits)
    exclusive_sums = np.r_[0, inclusive_sums[:-1]]
    customer_offsets = np.maximum.accumulate(np.where(is_first_quote, exclusive_sums, 0))
    old_totals, new_totals = exclusive_sums - customer_offsets, inclusive_sums - customer_offsets
    increments = [  # In the order of the fields of ArmStatistics. None gives each quote a weight of 1.
        is_first_quote,
        (old_totals == 0) & (fixed_profits != 0),
        fixed_profits,
        new_totals**2 - old_totals**2,
        new_totals**2 * new_totals - old_totals**2 * old_totals,
        None,
    ]
    arm_field_count = len(increments)
    if control_variates is not None:  # In the order of the fields of ControlSums.
        x = control_variates[order] * FIXED_POINT_SCALE
        first_x, xy = x * is_first_quote, x * fixed_profits
        increments += [first_x, first_x * x, xy, first_x * x * x, xy * x, x * (new_totals**2 - old_totals**2)]
    bins = order * evaluation_count // len(order) + evaluation_count * is_holdout[order]
    bin_sums = np.array([np.bincount(bins, weights, 2 * evaluation_count) for weights in increments])
    cumulative_sums = bin_sums.reshape(len(increments), 2, evaluation_count).cumsum(axis=2)

    def build_arm(sums: list[float]) -> ArmStatistics:
        arm = ArmStatistics(*map(round, sums[:arm_field_count]))
        if control_sums := sums[arm_field_count:]:
            arm.control_sums = ControlSums(*map(round, control_sums))
        return arm

    for treatment_sums, holdout_sums in cumulative_sums.T.tolist():
        yield build_arm(treatment_sums), build_arm(holdout_sums)


def simulate_first_verdict(scenario: Scenario, true_lift: float, rng: Generator) -> str | None:
    """Return the first "gain" or "loss" verdict of one run, or None if no evaluation is significant."""
    verdicts = (estimate.verdict for estimate in simulate_lift_estimates(scenario, true_lift, rng))
    return next((verdict for verdict in verdicts if verdict in ("gain", "loss")), None)


def measure_customers_to_verdict(
    scenario: Scenario, true_lift: float, run_count: int, *, is_adjusted: bool
) -> tuple[float, float]:
    """Return the median customer count at the first "gain", which may be infinite, and the fraction of such runs."""
    counts = []
    for seed in range(run_count):
        estimates = simulate_lift_estimates(scenario, true_lift, np.random.default_rng(seed), is_adjusted=is_adjusted)
        gains = (lift.customers + lift.holdout_customers for lift in estimates if lift.verdict == "gain")
        counts.append(next(gains, math.inf))
    return float(np.median(counts)), float(np.isfinite(counts).mean())


def print_adjustment_table(run_count: int) -> None:
    print("| Market | Variance removed | False verdicts | Customers, unadjusted | Customers, adjusted | Ratio |")
    print("|---|" + "--:|" * 5)
    for seed, (name, scenario) in enumerate(COVARIATE_SCENARIOS.items()):
        rng = np.random.default_rng(seed)
        reductions = [list(simulate_lift_estimates(scenario, 0, rng))[-1].variance_reduction for _ in range(9)]
        false_count = sum(simulate_first_verdict(scenario, 0, rng) is not None for _ in range(run_count))
        results = [
            measure_customers_to_verdict(scenario, TRUE_LIFTS[0], run_count // POWER_RUN_DIVISOR, is_adjusted=flag)
            for flag in (False, True)
        ]
        cells = [f"{count:,.0f}" if math.isfinite(count) else f"power {power:.0%}" for count, power in results]
        ratio = results[1][0] / results[0][0] if math.isfinite(results[0][0] + results[1][0]) else None
        cells = [
            f"{np.median(reductions):.0%}",
            f"{false_count / run_count:.1%}",
            *cells,
            f"{ratio:.2f}" if ratio else "-",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_error_rate_table(run_count: int) -> None:
    print("| Scenario | False gain | False loss |", " | ".join(f"Power at +{lift:.0%}" for lift in TRUE_LIFTS), "|")
    print("|---|" + "--:|" * (2 + len(TRUE_LIFTS)))
    for seed, (name, scenario) in enumerate(SCENARIOS.items()):
        rng = np.random.default_rng(seed)
        null_verdicts = [simulate_first_verdict(scenario, 0, rng) for _ in range(run_count)]
        cells = [f"{null_verdicts.count(verdict) / run_count:.1%}" for verdict in ("gain", "loss")]
        for true_lift in TRUE_LIFTS:
            verdicts = [simulate_first_verdict(scenario, true_lift, rng) for _ in range(run_count // POWER_RUN_DIVISOR)]
            cells.append(f"{verdicts.count('gain') / len(verdicts):.0%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_count", type=int, nargs="?", default=DEFAULT_RUN_COUNT)
    parser.add_argument("--covariates", action="store_true")
    arguments = parser.parse_args()
    (print_adjustment_table if arguments.covariates else print_error_rate_table)(arguments.run_count)
