"""The figures of a forecast. The field names of the dataclasses are the public keys of `tldp forecast --json`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import Source
from tldp_core.policies import get_policy_class
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.pricing.goal import Goal
from tldp_pricing.config import Market
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.choice_sets import validate_choice_sets
from tldp_pricing.evaluation.forecast.inputs import ForecastInputs, LaunchPeriod
from tldp_pricing.evaluation.forecast.learning import estimate_regrets, list_checkpoints, select_sample_prices
from tldp_pricing.evaluation.forecast.scenarios import (
    ProfitMoments,
    Scenarios,
    SourceComparison,
    compare_sources,
    draw_scenarios,
)
from tldp_pricing.evaluation.forecast.source_demand import SourceDemand, tabulate_demand
from tldp_pricing.monitoring.sample_size import ASSUMED_HOLDOUT_FRACTION, estimate_sample_size

BaselineKind = Literal["baseline_price", "list_price", "best_single_price"]

INTERVAL_QUANTILES = (0.05, 0.95)
BAD_CASE_FRACTION = 0.1
"""The bad case is the mean of this fraction of the scenarios, those with the lowest profit."""
MIN_SOURCE_SALES = 30
"""A source with fewer sales trains the policy, but is too imprecise to generate scenarios from."""
MIN_OWN_SALES = 100
"""If the `own` sources have this many sales, the scenarios are generated from them alone."""
MAX_SCENARIO_SOURCES = 12
_MAX_UNSUPPORTED_FRACTION = 0.2
_MAX_SENSITIVITY_ERROR = 0.35
_MIN_RELATIVE_LIFT = 1e-4
_SINGLE_PRICE_CANDIDATE_COUNT = 100


@dataclass(frozen=True)
class Estimate:
    """The mean over the scenarios, and a 90% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_scenarios(cls, expected_values: FloatArray, errors: FloatArray | float = 0.0) -> Self:
        """Return the mean of `expected_values`, and the interval of their sums with the random `errors`."""
        return cls(float(expected_values.mean()), *np.quantile(expected_values + errors, INTERVAL_QUANTILES).tolist())


@dataclass(frozen=True)
class BadCase:
    """Means over the `BAD_CASE_FRACTION` of the scenarios with the lowest profit."""

    profit: float
    baseline_profit: float
    extra_profit: float


@dataclass(frozen=True)
class SourceSummary:
    """A source's `weight` in the scenarios, and its profit at the launch's first prices; None if its weight is 0."""

    name: str
    rows: int
    own: bool
    weight: float
    profit_per_customer: float | None


@dataclass(frozen=True)
class Forecast:
    """The forecast for `customers` requests. Amounts are totals that exclude tax. docs/forecast.md has each field."""

    market: str
    currency: str | None
    customers: int
    policy_customers: int
    profit: Estimate
    baseline_profit: Estimate
    extra_profit: Estimate
    loss_probability: float
    bad_case: BadCase
    exploration_cost: float
    customers_to_verdict: int | None
    verdict_holdout: float
    baseline: BaselineKind
    mean_baseline_price: float
    mean_initial_price: float
    difference_scale: float
    sources: list[SourceSummary]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `tldp forecast --json` prints."""
        return asdict(self)


class ForecastRun(NamedTuple):
    """A forecast, and its cumulative `extra_profits`, with the shape (scenarios, `customer_counts`)."""

    inputs: ForecastInputs
    period: LaunchPeriod | None
    forecast: Forecast
    customer_counts: FloatArray
    extra_profits: FloatArray


def run_forecast(
    inputs: ForecastInputs, customer_count: int, period: LaunchPeriod | None = None, seed: int = 0
) -> ForecastRun:
    """Forecast the first `customer_count` requests of the market. Raises TldpError if its sources are unusable."""
    market, rng = inputs.market, np.random.default_rng(seed)
    if not market.traffic_fraction:
        raise TldpError(f"market {inputs.market_name!r} has traffic_fraction = 0, so its policy prices no customer")
    config, scenario_sources = market.to_policy_config(), _select_scenario_sources(inputs)
    policy = get_policy_class(market.policy).from_sources(config, inputs.sources)
    demands = []
    for source in scenario_sources:
        model = policy if len(inputs.sources) == 1 and isinstance(policy, ObjectivePolicy) else None
        demands.append(
            tabulate_demand(inputs, source, model or ObjectivePolicy.from_sources(config, [source]), period, rng)
        )
    initial_prices = [select_sample_prices(policy, demand.customers) for demand in demands]
    comparison = compare_sources(demands, initial_prices)
    baseline_kind, baseline_prices = _select_baseline(market, demands, comparison.weights)
    groups = [
        draw_scenarios(demand, weight, comparison, rng)
        for demand, weight in zip(demands, comparison.weights, strict=True)
    ]
    initial, baseline = _compute_moments(groups, initial_prices), _compute_moments(groups, baseline_prices)
    optimal_means = np.maximum(np.concatenate([group.compute_optimal_profits() for group in groups]), initial.mean)

    policy_fraction = market.traffic_fraction * (1 - market.holdout)
    policy_count = policy_fraction * customer_count
    checkpoints = list_checkpoints(policy_count)
    regrets = estimate_regrets(policy, inputs.sources, groups, optimal_means - initial.mean, checkpoints, rng)
    cumulative_regrets = np.cumsum(np.diff(checkpoints) * (regrets[:, 1:] + regrets[:, :-1]) / 2, axis=1)
    extra_profits = np.outer(optimal_means - baseline.mean, checkpoints)
    extra_profits[:, 1:] -= cumulative_regrets
    extra_totals, baseline_totals = extra_profits[:, -1], customer_count * baseline.mean
    totals, noise_draws = baseline_totals + extra_totals, rng.normal(size=len(baseline_totals))
    total_variances = policy_count * initial.variance + (customer_count - policy_count) * baseline.variance
    bad_indices = np.argsort(totals)[: int(BAD_CASE_FRACTION * len(totals))]

    def compute_mean_price(prices: Sequence[FloatArray]) -> float:
        means = [demand.customers.compute_row_mean(each) for demand, each in zip(demands, prices, strict=True)]
        return float(comparison.weights @ means)

    forecast = Forecast(
        market=inputs.market_name,
        currency=market.currency,
        customers=customer_count,
        policy_customers=round(policy_count),
        profit=Estimate.from_scenarios(totals, noise_draws * np.sqrt(total_variances)),
        baseline_profit=Estimate.from_scenarios(
            baseline_totals, noise_draws * np.sqrt(customer_count * baseline.variance)
        ),
        extra_profit=Estimate.from_scenarios(extra_totals),
        loss_probability=float(np.mean(extra_totals < -_MIN_RELATIVE_LIFT * np.abs(baseline_totals))),
        bad_case=BadCase(*(float(each[bad_indices].mean()) for each in (totals, baseline_totals, extra_totals))),
        exploration_cost=float(cumulative_regrets[:, -1].mean()),
        customers_to_verdict=_estimate_customers_to_verdict(market, extra_totals / policy_count, baseline),
        verdict_holdout=market.holdout or ASSUMED_HOLDOUT_FRACTION,
        baseline=baseline_kind,
        mean_baseline_price=compute_mean_price(baseline_prices),
        mean_initial_price=compute_mean_price(initial_prices),
        difference_scale=comparison.difference_scale,
        sources=_summarize_sources(inputs.sources, scenario_sources, comparison),
        warnings=[*_list_warnings(demands, initial_prices, baseline_prices), *inputs.warnings],
    )
    return ForecastRun(inputs, period, forecast, checkpoints / policy_fraction, extra_profits)


def _count_sales(source: Source) -> int:
    return int(np.count_nonzero(source.observations.outcome))


def _select_scenario_sources(inputs: ForecastInputs) -> list[Source]:
    for source in inputs.sources:
        validate_choice_sets(inputs.market, source.observations, f"source {source.name!r}")
    sources = [source for source in inputs.sources if _count_sales(source) >= MIN_SOURCE_SALES]
    if not sources:
        raise TldpError(
            f"a forecast needs a source with at least {MIN_SOURCE_SALES} sales, but the largest of market "
            f"{inputs.market_name!r} has {max(map(_count_sales, inputs.sources), default=0)}"
            + "".join(f". {warning.rstrip('.')}" for warning in inputs.warnings[:1])
        )
    own_sources = [source for source in sources if source.is_target_history]
    if sum(map(_count_sales, own_sources)) >= MIN_OWN_SALES:
        sources = own_sources
    return sorted(sources, key=_count_sales, reverse=True)[:MAX_SCENARIO_SOURCES]


def _select_baseline(
    market: Market, demands: Sequence[SourceDemand], weights: FloatArray
) -> tuple[BaselineKind, list[FloatArray]]:
    """Return the market's baseline prices or, if it has none, the single price that earns the most in the sources."""
    prices = [each for demand in demands if (each := demand.customers.allowed.baseline_price) is not None]
    if len(prices) == len(demands):
        return "list_price" if market.baseline_price is None else "baseline_price", prices
    grid = market.price.grid
    candidates = np.linspace(0, grid.size - 1, _SINGLE_PRICE_CANDIDATE_COUNT).round().astype(np.int64)[:, None]
    allowed_prices = [demand.customers.allowed for demand in demands]
    tables = [grid.get_prices(candidates.clip(allowed.min_index, allowed.max_index)) for allowed in allowed_prices]
    profits = [
        Scenarios.from_demand(demand).predict_profits(table) @ demand.customers.weights
        for demand, table in zip(demands, tables, strict=True)
    ]
    best_index = np.argmax(weights @ np.array(profits))
    return "best_single_price", [table[best_index] for table in tables]


def _compute_moments(groups: Sequence[Scenarios], prices: Sequence[FloatArray]) -> ProfitMoments:
    moments = [group.compute_moments(each) for group, each in zip(groups, prices, strict=True)]
    return ProfitMoments(*map(np.concatenate, zip(*moments, strict=True)))


def _estimate_customers_to_verdict(market: Market, lifts: FloatArray, baseline: ProfitMoments) -> int | None:
    """Return the sample size for the median scenario, including excluded customers; None if it has no lift."""
    is_usable = (baseline.mean != 0) & (baseline.variance > 0)
    if not is_usable.any():
        return None
    mean, variance, explained_variance, sale_rate = (column[is_usable] for column in baseline)
    if (relative_lift := float(np.median(np.abs(lifts[is_usable] / mean)))) < _MIN_RELATIVE_LIFT:
        return None
    # The lift's regression adjustment removes the variance that the covariates explain.
    sample_size = estimate_sample_size(
        relative_lift,
        market.holdout or ASSUMED_HOLDOUT_FRACTION,
        float(np.median(np.sqrt(variance - explained_variance) / np.abs(mean))),
        float(np.median(sale_rate)),
    )
    return round(sample_size / market.traffic_fraction)


def _summarize_sources(
    sources: Sequence[Source], scenario_sources: Sequence[Source], comparison: SourceComparison
) -> list[SourceSummary]:
    names = [source.name for source in scenario_sources]
    weights, profits = (
        dict(zip(names, each.tolist(), strict=True)) for each in (comparison.weights, comparison.profits)
    )
    return [
        SourceSummary(
            each.name,
            len(each.observations),
            each.is_target_history,
            weights.get(each.name, 0.0),
            profits.get(each.name),
        )
        for each in sources
    ]


def _list_warnings(
    demands: Sequence[SourceDemand], initial_prices: Sequence[FloatArray], baseline_prices: Sequence[FloatArray]
) -> Iterator[str]:
    if demands[0].customers.market.objective.to_goal() != Goal():
        yield "The market's objective is not profit alone. The cost of exploration includes the profit it forgoes."
    for demand, *price_sets in zip(demands, initial_prices, baseline_prices, strict=True):
        name, customers = demand.source.name, demand.customers
        if demand.sensitivity_error > _MAX_SENSITIVITY_ERROR:
            yield (
                f"Source {name} says little about the effect of price, because it is small or its prices barely varied "
                "among similar customers. The extra profit depends on an assumed price sensitivity."
            )
        for label, prices in zip(("the service's first prices", "the baseline prices"), price_sets, strict=True):
            positions = demand.compute_positions(prices)
            is_outside = ~np.isclose(positions, positions.clip(*demand.position_range), rtol=0, atol=0.01)
            if (fraction := customers.compute_row_mean(is_outside)) > _MAX_UNSUPPORTED_FRACTION:
                yield f"In source {name}, {fraction:.0%} of {label} are outside its price range, and are extrapolated."
        if customers.unpriceable_fraction:
            yield (
                f"The market allows no price above the cost of {customers.unpriceable_fraction:.1%} of the rows of "
                f"source {name}. The forecast omits such requests."
            )
