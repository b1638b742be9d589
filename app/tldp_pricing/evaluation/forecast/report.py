"""The text, tables and charts of a forecast's report."""

import math
from functools import partial

import numpy as np

from tldp_pricing.charts import Chart, Series, plot_bars, plot_lines
from tldp_pricing.dashboard.formatting import format_amount
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.forecast.learning import MAX_SIMULATED_ROWS
from tldp_pricing.evaluation.forecast.results import BAD_CASE_FRACTION, INTERVAL_QUANTILES, Forecast, ForecastRun
from tldp_pricing.evaluation.forecast.scenarios import PRIOR
from tldp_pricing.evaluation.market_description import describe_market
from tldp_pricing.evaluation.report import Note, Report, ReportPart, Table

_BASELINE_LABELS = {
    "baseline_price": "the baseline price",
    "list_price": "list prices",
    "best_single_price": "the best single price",
}
_BASELINE_COLOR_INDEX = 7
_SIGNIFICANT_DIGITS = 4
_MIN_PRINTED_PROBABILITY = 0.01


def build_report(run: ForecastRun) -> Report:
    """Return the report of `run`."""
    forecast = run.forecast
    parts: list[ReportPart] = [
        Note(_format_summary(forecast), "good" if forecast.extra_profit.low > 0 else "warning"),
        *(Note(warning, "warning") for warning in forecast.warnings),
        _build_profit_table(forecast),
        _plot_profits(forecast),
        _plot_extra_profit(run),
        _build_launch_table(run),
        _build_source_table(forecast),
        _build_assumption_table(run),
    ]
    subtitle = f"The first {forecast.customers:,} customers, simulated from the sources before launch"
    return Report(f"Launch forecast for {forecast.market}", parts, subtitle)


def _round_total(forecast: Forecast, amount: float) -> float:
    """Round `amount` at the same digit as the expected profit, because further digits are simulation noise."""
    return round(amount, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(forecast.profit.mean) or 1)))


def _format_total(forecast: Forecast, amount: float, sign: str = "") -> str:
    return format_amount(_round_total(forecast, amount), sign, forecast.currency)


def _format_summary(forecast: Forecast) -> str:
    format_total, profit, extra = partial(_format_total, forecast), forecast.profit, forecast.extra_profit.mean
    baseline_profit = forecast.baseline_profit.mean
    percentage = f" ({abs(extra) / baseline_profit:.1%})" if baseline_profit > 0 else ""
    probability = forecast.loss_probability
    probability_text = f"{probability:.0%}" if probability >= _MIN_PRINTED_PROBABILITY else "fewer than 1%"
    return (
        f"The expected profit is {format_total(profit.mean)}, with a 90% interval of {format_total(profit.low)} to "
        f"{format_total(profit.high)}. That is {format_total(abs(extra))}{percentage} "
        f"{'more' if extra >= 0 else 'less'} than at {_BASELINE_LABELS[forecast.baseline]}. "
        f"The launch earns less than that baseline in {probability_text} of the scenarios."
    )


def _build_profit_table(forecast: Forecast) -> Table:
    bad_case = forecast.bad_case
    entries = [
        ("With the service", forecast.profit, bad_case.profit, ""),
        (f"At {_BASELINE_LABELS[forecast.baseline]}", forecast.baseline_profit, bad_case.baseline_profit, ""),
        ("Extra profit", forecast.extra_profit, bad_case.extra_profit, "+"),
    ]
    rows = [
        [label, *(_format_total(forecast, amount, sign) for amount in (each.mean, each.low, each.high, bad_amount))]
        for label, each, bad_amount, sign in entries
    ]
    note = (
        "One launch in twenty is expected below Low, and one in twenty above High. The bad case is the mean of the "
        f"{BAD_CASE_FRACTION:.0%} of scenarios with the lowest profit, in which the market is weaker than its sources. "
        "The extra profit compares both prices within each scenario, so its bounds are not differences of the others. "
        "They are the least reliable figures here: in simulated launches, they held about 80% of the time."
    )
    return Table("Profit", ["", "Expected", "Low", "High", "Bad case"], rows, note)


def _build_launch_table(run: ForecastRun) -> Table:
    forecast, verdict_count = run.forecast, run.forecast.customers_to_verdict
    verdict_text = "For the holdout to confirm the median scenario's gain or loss with 80% probability"
    if not run.inputs.market.holdout:
        verdict_text += f". The market has no holdout, so this assumes one of {forecast.verdict_holdout:.0%}"
    if verdict_count and run.period:
        verdict_text += (
            f". Days at this traffic: {math.ceil(verdict_count / forecast.customers * run.period.day_count):,}"
        )
    rows = [
        [
            "Cost of exploration",
            _format_total(forecast, forecast.exploration_cost),
            "What learning costs against knowing the demand in advance. It is already deducted from the profit",
        ],
        [
            "Customers to a verdict",
            f"{verdict_count:,}" if verdict_count else "–",
            verdict_text if verdict_count else "The service and the baseline earn the same",
        ],
        [
            "Mean first price",
            format_amount(forecast.mean_initial_price, "", forecast.currency),
            "Before the market's own sales are known. The mean baseline price is "
            + format_amount(forecast.mean_baseline_price, "", forecast.currency),
        ],
    ]
    return Table("Learning", ["", "Expected", "Meaning"], rows)


def _build_source_table(forecast: Forecast) -> Table:
    rows = [
        [
            source.name + " (own history)" * source.own,
            f"{source.rows:,}",
            f"{source.weight:.0%}",
            format_amount(source.profit_per_customer, "", forecast.currency),
        ]
        for source in forecast.sources
    ]
    note = "The profit is what the service's first prices would earn in that source, after conversion."
    return Table("Sources", ["Source", "Rows", "Share of scenarios", "Profit per customer"], rows, note)


def _describe_difference(forecast: Forecast) -> str:
    sources, scale = [source for source in forecast.sources if source.weight], forecast.difference_scale
    is_own = all(source.own for source in sources)
    basis = "a fixed prior" if len(sources) == 1 else f"a prior, updated by the disagreement of {len(sources)} sources"
    return (
        f"{'Periods of one market' if is_own else 'Markets'} typically deviate from their common demand by "
        f"{scale * PRIOR.volume_std:.0%} in volume, {scale * PRIOR.valuation_std:.0%} in willingness to pay and "
        f"{scale * PRIOR.sensitivity_std:.0%} in price sensitivity. This is {basis}. A market that is unlike its "
        "sources can fall outside the intervals"
    )


def _build_assumption_table(run: ForecastRun) -> Table:
    forecast, market = run.forecast, run.inputs.market
    assumptions = {
        "Customers": f"{forecast.customers:,} requests, one per customer, with the sources' mix of customers and items",
        "Traffic": f"The policy {market.policy} prices {forecast.policy_customers:,} of them in live mode "
        f"(traffic_fraction {market.traffic_fraction:g}, holdout {market.holdout:g}); any others get the baseline",
        **describe_market(market),
    }
    if forecast.baseline == "best_single_price":
        assumptions["Baseline price"] = "None is configured, so it is the price that earns the most in the sources"
    if any(ChoiceSets.from_rows(source.observations).has_competition for source in run.inputs.sources):
        assumptions["Choice sets"] = "A set is one customer, and its items are priced jointly"
    conversions = [f"{each.name} by {each.price_scale:g}" for each in market.sources if each.price_scale != 1]
    if conversions:
        assumptions["Conversion"] = f"Amounts are multiplied: {', '.join(conversions)}"
    if any(source.observations.local_time is not None for source in run.inputs.sources):
        assumptions["Period"] = (
            f"{run.period.day_count:,} days from {run.period.start_date}"
            if run.period
            else "The sources' hours, weekdays and seasons, in the year after their last row"
        )
    assumptions |= {
        "Difference from sources": _describe_difference(forecast),
        "Past prices": "They did not follow anything that the covariates omit, such as advertising",
        "Learning": f"Outcomes are reported promptly. Beyond {MAX_SIMULATED_ROWS:,} quoted prices, the rate "
        "of learning is extrapolated",
        "Not included": "Fixed costs, discounts, refunds, repeat purchases, inventory and competitors' reactions",
    }
    return Table("Assumptions", ["Subject", "Assumption"], list(assumptions.items()))


def _plot_profits(forecast: Forecast) -> Chart:
    estimates, bad_case = (forecast.profit, forecast.baseline_profit), forecast.bad_case
    amounts = [*(estimate.mean for estimate in estimates), bad_case.profit, bad_case.baseline_profit]
    labels = ["with the service", f"at {_BASELINE_LABELS[forecast.baseline]}"]
    return plot_bars(
        [f"{case}, {label}" for case in ("Expected", "Bad case") for label in labels],
        [_round_total(forecast, amount) for amount in amounts],
        lower=[*(estimate.low for estimate in estimates), math.nan, math.nan],
        upper=[*(estimate.high for estimate in estimates), math.nan, math.nan],
        color_indices=[0, _BASELINE_COLOR_INDEX] * 2,
        title="Profit, with 90% intervals",
    )


def _plot_extra_profit(run: ForecastRun) -> Chart:
    lower, upper = np.quantile(run.extra_profits, INTERVAL_QUANTILES, axis=0)
    return plot_lines(
        [Series("Expected", run.customer_counts, run.extra_profits.mean(axis=0), lower, upper)],
        title="Cumulative extra profit, with its 90% interval",
        x_label="Customers",
        y_label=run.forecast.currency or "Extra profit",
        include_zero=True,
    )
