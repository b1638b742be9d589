"""The estimates, validity warnings and verdict of a replay.

The field names of the dataclasses, or their serialization aliases, are the public keys of `tldp replay --json`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from tldp_core.arrays import FloatArray
from tldp_pricing.charts import format_number
from tldp_pricing.config import Prices
from tldp_pricing.evaluation.replay.estimators import Interval, LinearizedEstimate, ProfitEstimator
from tldp_pricing.evaluation.replay.inputs import ReplayInputs, SourceUsage
from tldp_pricing.evaluation.replay.outcome_model import OutcomeModel

Verdict = Literal["gain", "loss", "no clear difference", "cannot tell"]
Strategy = Literal["service", "best_single_price", "without_sources", "baseline"]
Comparator = Literal["baseline", "logged"]
"""The prices that the verdict compares the service with."""

MIN_CONCLUSIVE_OFFERS = 200
MIN_CONCLUSIVE_SALES = 30
"""A `purchase` log also needs this many offers without a sale."""
MAX_UNSUPPORTED_FRACTION = 0.2
"""The maximum fraction of the service's prices outside the logging policy's support."""
MIN_UNEXPLAINED_VARIANCE_FRACTION = 0.03
"""The minimum fraction of the logged price variance that covariates and cost do not explain."""
MIN_RELATIVE_PRICE_STD = 0.01
"""The minimum standard deviation of the price among similar customers, as a fraction of the mean price."""
_MAX_ALLOWED_PRICES = 500
_ROUNDING_TOLERANCE = 1e-9

_COMPARATOR_LABELS: dict[Comparator, str] = {"baseline": "the baseline price", "logged": "the logged prices"}
_VERDICT_TEMPLATES: dict[Verdict, str] = {
    "gain": "The service would have earned more than {}.",
    "loss": "The service would have earned less than {}.",
    "no clear difference": "This log shows no clear difference between the service and {}.",
    "cannot tell": "This log cannot tell whether the service would have earned more than {}; a holdout can.",
}


@dataclass(frozen=True)
class ProfitEstimate:
    """One estimator's total profit for a strategy, and its gain over each baseline; None where that does not apply."""

    profit: Interval
    gain_over_logged: Annotated[Interval, Field(serialization_alias="over_logged")]
    gain_over_single_price: Annotated[Interval | None, Field(serialization_alias="over_single_price")]
    gain_over_no_sources: Annotated[Interval | None, Field(serialization_alias="over_no_sources")]
    gain_over_baseline: Annotated[Interval | None, Field(serialization_alias="over_baseline")]

    @property
    def headline_gain(self) -> Interval:
        """The gain over the baseline price or, if the market has none, over the logged prices."""
        return self.gain_over_baseline or self.gain_over_logged


@dataclass(frozen=True)
class StrategyResult:
    """The evaluation of one pricing strategy.

    Attributes:
        unsupported_fraction: The fraction of its prices outside the logged range for similar customers.
        outside_log_fraction: The fraction of its prices outside the range of the whole log.
        doubly_robust: None if the logged prices vary too little among similar customers.
    """

    mean_price: float
    unsupported_fraction: Annotated[float, Field(serialization_alias="untried_share")]
    outside_log_fraction: Annotated[float, Field(serialization_alias="outside_log_share")]
    model_based: Annotated[ProfitEstimate, Field(serialization_alias="model")]
    doubly_robust: ProfitEstimate | None

    @property
    def estimates(self) -> dict[str, ProfitEstimate]:
        """The available estimates, by the name of their method."""
        return {"model": self.model_based} | ({"doubly robust": self.doubly_robust} if self.doubly_robust else {})


@dataclass(frozen=True)
class ReplayResult:
    """The result of a replay. Profits are totals over the log. Any warning makes the verdict `cannot tell`.

    In `offer_count`, a choice set is one offer.
    """

    market_name: Annotated[str, Field(serialization_alias="market")]
    offer_count: Annotated[int, Field(serialization_alias="rounds")]
    profit: float
    logged_profit: float
    verdict: Verdict
    comparator: Annotated[Comparator, Field(serialization_alias="compared_with")]
    summary: str
    warnings: Annotated[list[str], Field(serialization_alias="doubts")]
    is_randomized: Annotated[bool, Field(serialization_alias="randomised")]
    service: StrategyResult
    without_sources: StrategyResult | None
    best_single_price: StrategyResult
    baseline: StrategyResult | None
    logged_mean_price: float
    elasticity: Interval
    sources: list[SourceUsage]
    skip_reasons: Annotated[list[str], Field(serialization_alias="skipped")]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `tldp replay --json` prints."""
        document: dict[str, Any] = TypeAdapter(ReplayResult).dump_python(self, by_alias=True)
        return document


class ChartData(NamedTuple):
    """Each row's price and model-based gain over the logged price, for each evaluated strategy.

    In a catalogue, `prices` are multiples of the list price.
    """

    model: OutcomeModel
    prices: dict[Strategy, FloatArray]
    gains: dict[Strategy, FloatArray]


def evaluate_prices(
    inputs: ReplayInputs,
    model: OutcomeModel,
    quoted_prices: list[FloatArray],
    *,
    is_randomized: bool,
    seed: int,
    extra_warnings: Sequence[str] = (),
) -> tuple[ReplayResult, ChartData]:
    """Evaluate `quoted_prices`: the service's prices and, if the market has sources, its prices without them.

    `is_randomized` states that the logged prices were randomized. `extra_warnings` precede those about the log.
    """
    estimator, log = ProfitEstimator(model), model.log
    search = estimator.search_prices(_list_allowed_prices(inputs.market.price, log.price), seed)
    strategy_prices: dict[Strategy, FloatArray] = {
        "service": quoted_prices[0] / model.price_units,
        "best_single_price": np.full(len(log), search.best_single_price),
    }
    if len(quoted_prices) > 1:
        strategy_prices["without_sources"] = quoted_prices[1] / model.price_units
    if (baseline_prices := inputs.allowed_prices.baseline_price) is not None:
        strategy_prices["baseline"] = baseline_prices / model.price_units
    biases = dict.fromkeys(strategy_prices, search.personalized_price_bias)
    biases["best_single_price"], biases["baseline"] = search.single_price_bias, 0.0
    model_totals = {name: estimator.estimate_model_based(each, biases[name]) for name, each in strategy_prices.items()}
    robust_totals = None
    if _has_price_variation(model):
        robust_totals = {
            name: estimator.estimate_doubly_robust(each, biases[name]) for name, each in strategy_prices.items()
        }
    results = {
        name: StrategyResult(
            mean_price=float(np.mean(prices * model.price_units)),
            unsupported_fraction=float(model.logging_policy.is_outside_support(prices).mean()),
            outside_log_fraction=float(np.mean((prices < log.price.min()) | (prices > log.price.max()))),
            model_based=_compare_strategies(estimator, model_totals, name),
            doubly_robust=_compare_strategies(estimator, robust_totals, name) if robust_totals else None,
        )
        for name, prices in strategy_prices.items()
    }
    service, baseline = results["service"], results.get("baseline")
    elasticity, logged_profit = estimator.estimate_elasticity(), float(estimator.logged_profit.row_values.sum())
    warnings = [*extra_warnings, *_list_warnings(model, results, elasticity, is_randomized)]
    if any(source.observations.profit is not None for source in inputs.training_sources):
        warnings.append(
            "The service maximises the profit that its sources report, but a replay values price minus cost."
        )
    verdict = "cannot tell" if warnings else _determine_verdict(service)
    comparator: Comparator = "baseline" if baseline else "logged"
    result = ReplayResult(
        market_name=inputs.market_name,
        offer_count=len(model.sets),
        profit=service.model_based.profit.estimate,
        logged_profit=logged_profit,
        verdict=verdict,
        comparator=comparator,
        summary=_format_summary(verdict, comparator, service),
        warnings=warnings,
        is_randomized=is_randomized,
        service=service,
        without_sources=results.get("without_sources"),
        best_single_price=results["best_single_price"],
        baseline=baseline,
        logged_mean_price=float(inputs.log.price.mean()),
        elasticity=elasticity,
        sources=inputs.sources,
        skip_reasons=inputs.skip_reasons,
    )
    gains = {name: (total - estimator.logged_profit).row_values for name, total in model_totals.items()}
    return result, ChartData(model, strategy_prices, gains)


def format_gain(gain: Interval, profit: Interval) -> str:
    """Format a strategy's `gain` over another as percentages of the other's profit, which is `profit` minus `gain`.

    If the other's profit is not positive, the result is in amounts.
    """
    other_profit = profit.estimate - gain.estimate
    is_positive = other_profit > _ROUNDING_TOLERANCE * abs(profit.estimate)
    estimate, lower, upper = (
        f"{value / other_profit:+,.1%}" if is_positive else "+" * (value > 0) + format_number(value)
        for value in (gain.estimate, gain.low, gain.high)
    )
    return f"{estimate} ({lower} to {upper})"


def _list_allowed_prices(prices: Prices, logged_prices: FloatArray) -> FloatArray:
    """Return up to `_MAX_ALLOWED_PRICES` evenly spaced grid prices or list price multiples within the logged range."""
    if prices.relative_bounds:
        return np.linspace(logged_prices.min(), logged_prices.max(), _MAX_ALLOWED_PRICES).clip(*prices.relative_bounds)
    min_index, max_index = prices.find_index_range(float(logged_prices.min()), float(logged_prices.max()))
    indices = np.linspace(min_index, max_index, _MAX_ALLOWED_PRICES).round().clip(0, prices.grid.size - 1)
    return np.array([prices.get_price(index) for index in np.unique(indices.astype(np.int64)).tolist()])


def _compare_strategies(
    estimator: ProfitEstimator, totals: Mapping[Strategy, LinearizedEstimate], strategy: Strategy
) -> ProfitEstimate:
    def compute_gain(other: Strategy) -> Interval | None:
        is_comparable = other in totals and other != strategy
        return estimator.compute_interval(totals[strategy] - totals[other]) if is_comparable else None

    return ProfitEstimate(
        profit=estimator.compute_interval(totals[strategy]),
        gain_over_logged=estimator.compute_interval(totals[strategy] - estimator.logged_profit),
        gain_over_single_price=compute_gain("best_single_price"),
        gain_over_no_sources=compute_gain("without_sources") if strategy == "service" else None,
        gain_over_baseline=compute_gain("baseline"),
    )


def _has_price_variation(model: OutcomeModel) -> bool:
    prices, unexplained_fraction = model.log.price, model.logging_policy.unexplained_variance_fraction
    if unexplained_fraction < MIN_UNEXPLAINED_VARIANCE_FRACTION:
        return False
    return bool(prices.std() * unexplained_fraction**0.5 >= MIN_RELATIVE_PRICE_STD * abs(prices.mean()))


def _list_warnings(
    model: OutcomeModel, results: Mapping[Strategy, StrategyResult], elasticity: Interval, is_randomized: bool
) -> list[str]:
    offer_count, sale_count = len(model.sets), int(np.count_nonzero(model.log.outcome))
    minority_count = min(sale_count, offer_count - sale_count) if model.outcome_type == "purchase" else sale_count
    service, warnings = results["service"], []
    if offer_count < MIN_CONCLUSIVE_OFFERS or minority_count < MIN_CONCLUSIVE_SALES:
        warnings.append(f"The log is too small: {offer_count:,} offers, of which {sale_count:,} sold.")
    if service.doubly_robust is None:
        warnings.append(
            "Similar customers were offered nearly the same price, so the log does not identify the price effect."
        )
    elif model.folds.has_few_spells:
        warnings.append(
            "The price changed too seldom to separate its effect from time effects. "
            "If the log is sorted by price, sort it by time instead."
        )
    elif not is_randomized:
        warnings.append(
            "The logged prices are not known to be randomised. If they are correlated with a variable that the "
            "covariates omit, such as a season or an advert, every estimate has a bias that its interval excludes. "
            "If they were randomised, pass --randomised."
        )
    if model.outcome_type != "revenue" and elasticity.low > 0:
        warnings.append(
            "Demand rises with price in this log, which suggests that prices were set in response to demand."
        )
    if service.unsupported_fraction > MAX_UNSUPPORTED_FRACTION:
        warnings.append(
            f"{service.unsupported_fraction:.0%} of the service's prices are outside the logged range for similar "
            "customers. At those prices, both estimates are extrapolations of the model."
        )
    if (baseline := results.get("baseline")) and baseline.unsupported_fraction > MAX_UNSUPPORTED_FRACTION:
        warnings.append(
            f"For {baseline.unsupported_fraction:.0%} of the offers, the baseline price is outside the logged range "
            "for similar customers, so its profit is an extrapolation of the model."
        )
    return warnings


def _determine_verdict(service: StrategyResult) -> Verdict:
    """Require both estimators to agree, because each is robust to a failure mode of the other."""
    gains = [estimate.headline_gain for estimate in service.estimates.values()]
    if all(gain.low > 0 for gain in gains):
        return "gain"
    return "loss" if all(gain.high < 0 for gain in gains) else "no clear difference"


def _format_summary(verdict: Verdict, comparator: Comparator, service: StrategyResult) -> str:
    model_gain, *robust_gains = (format_gain(each.headline_gain, each.profit) for each in service.estimates.values())
    summary = _VERDICT_TEMPLATES[verdict].format(_COMPARATOR_LABELS[comparator])
    summary += f" The model estimate of the change in profit is {model_gain}"
    summary += "".join(f", and the doubly robust estimate is {gain}" for gain in robust_gains) + "."
    if verdict != "cannot tell":
        summary += " This holds only if the logged prices were randomised, as --randomised declares."
    return summary
