"""The tables and charts of a replay's report."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from tldp_pricing.charts import Chart, Series, format_number, plot_bars, plot_lines
from tldp_pricing.evaluation.market_description import describe_market
from tldp_pricing.evaluation.replay.estimators import Interval
from tldp_pricing.evaluation.replay.outcome_model import OutcomeModel
from tldp_pricing.evaluation.replay.results import ChartData, ReplayResult, Strategy, StrategyResult, format_gain
from tldp_pricing.evaluation.replay.runner import ReplayRun
from tldp_pricing.evaluation.report import Note, Report, ReportPart, Table

_LOGGED_LABEL = "Logged prices"
_STRATEGY_LABELS: dict[Strategy, str] = {
    "service": "The service",
    "baseline": "Baseline price",
    "best_single_price": "Best single price",
    "without_sources": "Without sources",
}
_LOGGED_COLOR_INDEX = 7
_CALIBRATION_BIN_COUNT = 12
_QUANTILE_POINT_COUNT = 201
_NORMAL_CRITICAL_VALUE = 1.96
_MIN_ROUNDED_AMOUNT = 1000
"""An interval whose estimate has at least this magnitude is formatted without decimals."""
_OUTCOME_LABELS = {"purchase": "Purchase rate", "units": "Mean units", "revenue": "Mean revenue"}
_METHOD_NOTE = (
    "A log does not contain a customer's response to any other price, so a model fitted to the log simulated the "
    "responses. Intervals are 95%, are conditional on the prices quoted in this run, and assume that runs of rows at "
    "one price are independent. They exclude effects that a log cannot show: competitors' reactions and repeat visits."
)


def build_report(run: ReplayRun) -> Report:
    """Return the report of `run`."""
    result, chart_data = run.result, run.chart_data
    strategies: dict[str, StrategyResult] = {
        label: getattr(result, name) for name, label in _STRATEGY_LABELS.items() if name in chart_data.prices
    }
    parts: list[ReportPart] = [
        Note(result.summary, "good" if result.verdict == "gain" else "warning"),
        *(Note(warning, "warning") for warning in result.warnings),
        _build_premise_table(run),
        _build_profit_table(result, strategies),
        _build_gain_table(result),
        _plot_gain_intervals(result, strategies),
        _plot_cumulative_gains(chart_data),
        _plot_price_quantiles(chart_data),
        _plot_calibration(chart_data.model),
        _build_price_table(result, strategies),
        *_build_source_tables(result),
        *(Note(f"Skipped in the log: {reason}.") for reason in result.skip_reasons),
        Note(_METHOD_NOTE),
    ]
    subtitle = (
        f"{result.offer_count:,} offers from {run.inputs.log_source.path.name}, priced by {run.inputs.market.policy}"
    )
    if currency := run.inputs.market.currency:
        subtitle += f", with amounts in {currency}"
    return Report(f"Replay of {result.market_name}", parts, subtitle)


def _format_interval(interval: Interval) -> str:
    should_round = abs(interval.estimate) >= _MIN_ROUNDED_AMOUNT
    estimate, lower, upper = (format_number(round(value) if should_round else value) for value in astuple(interval))
    return f"{estimate} ({lower} to {upper})"


def _build_premise_table(run: ReplayRun) -> Table:
    log_source, market = run.inputs.log_source, run.inputs.market
    filters = [
        f"{column} = {' or '.join(values)}" for column, values in log_source.where.items() if isinstance(values, tuple)
    ]
    premises = {
        "Rows": f"Those with {', and '.join(filters)}" if filters else "The whole log",
        "Logged prices": "Declared randomised with --randomised, which the log cannot confirm"
        if run.result.is_randomized
        else "Not declared randomised",
        **describe_market(market),
    }
    if market.price.relative_to:
        premises["Catalogue"] = "The best single price and the prices in charts are multiples of the list price"
    has_competition = run.chart_data.model.sets.has_competition
    if log_source.item_id:
        items_text = f"{len(run.inputs.item_ids):,}, from {' and '.join(log_source.item_id)}"
        premises["Items"] = items_text if has_competition else f"{items_text}; none affects another"
    if has_competition:
        premises["Choice sets"] = (
            f"Rows with one {log_source.set_id} are one offer, and are priced jointly. The model estimate assumes a "
            "multinomial logit, and the doubly robust estimate does not"
        )
    if log_source.timestamp:
        premises["Time"] = f"Column {log_source.timestamp} of the log"
    if log_source.cost:
        premises["Unit cost"] = f"Column {log_source.cost} of the log"
    if log_source.price_scale != 1:
        premises["Price scale"] = f"The log's amounts are multiplied by {log_source.price_scale:g}"
    return Table("Premises", ["Premise", "Value"], list(premises.items()))


def _build_profit_table(result: ReplayResult, strategies: dict[str, StrategyResult]) -> Table:
    methods = [method.capitalize() for method in result.service.estimates]
    rows = [
        [label, *(_format_interval(estimate.profit) for estimate in strategy.estimates.values())]
        for label, strategy in strategies.items()
    ]
    note = "The doubly robust estimate corrects the model with the customers who were offered a similar price."
    if not result.is_randomized:
        note += " It is valid only if the logged prices were randomised."
    logged_row = [_LOGGED_LABEL, *[format_number(result.logged_profit)] * len(methods)]
    return Table("Total profit", ["", *methods], [logged_row, *rows], note if len(methods) > 1 else "")


def _build_gain_table(result: ReplayResult) -> Table:
    estimates = result.service.estimates.values()
    gains_by_label: dict[str, list[Interval | None]] = {
        _STRATEGY_LABELS["baseline"]: [estimate.gain_over_baseline for estimate in estimates],
        _LOGGED_LABEL: [estimate.gain_over_logged for estimate in estimates],
        _STRATEGY_LABELS["best_single_price"]: [estimate.gain_over_single_price for estimate in estimates],
        _STRATEGY_LABELS["without_sources"]: [estimate.gain_over_no_sources for estimate in estimates],
    }
    rows = [
        [label, *(format_gain(gain, estimate.profit) for gain, estimate in zip(gains, estimates, strict=True) if gain)]
        for label, gains in gains_by_label.items()
        if all(gains)
    ]
    note = "Each percentage is relative to the total profit of its own row. An amount means that total is not positive."
    return Table("The service's gain", ["Compared with", *map(str.capitalize, result.service.estimates)], rows, note)


def _build_price_table(result: ReplayResult, strategies: dict[str, StrategyResult]) -> Table:
    rows = [
        [
            label,
            format_number(strategy.mean_price),
            f"{strategy.unsupported_fraction:.1%}",
            f"{strategy.outside_log_fraction:.1%}",
        ]
        for label, strategy in strategies.items()
    ]
    return Table(
        "Prices",
        ["", "Mean", "Outside similar customers' range", "Outside the log's range"],
        [[_LOGGED_LABEL, format_number(result.logged_mean_price), "–", "–"], *rows],
        f"Model estimate of the price elasticity in the log: {_format_interval(result.elasticity)}.",
    )


def _build_source_tables(result: ReplayResult) -> Iterator[Table]:
    """Yield one table, or none if the market has no sources."""
    if result.sources:
        rows = [[usage.name, f"{usage.row_count:,}", f"{usage.duplicate_row_count:,}"] for usage in result.sources]
        note = " ".join(
            f"{usage.name}: {usage.exclusion_reason}." for usage in result.sources if usage.exclusion_reason
        )
        yield Table("Sources", ["Source", "Rows used", "Rows also in the log"], rows, note)


def _plot_gain_intervals(result: ReplayResult, strategies: dict[str, StrategyResult]) -> Chart:
    labels, color_indices, gains = [], [], []
    for color_index, (label, strategy) in enumerate(strategies.items()):
        for method, estimate in strategy.estimates.items() if strategy is not result.baseline else ():
            labels.append(f"{label}, {method}")
            color_indices.append(color_index)
            gains.append(estimate.headline_gain)
    return plot_bars(
        labels,
        [gain.estimate for gain in gains],
        lower=[gain.low for gain in gains],
        upper=[gain.high for gain in gains],
        color_indices=color_indices,
        title=f"Profit over the {'baseline price' if result.baseline else 'logged prices'}",
    )


def _plot_cumulative_gains(chart_data: ChartData) -> Chart:
    gains = {name: chart_data.model.sets.sum_by_set(row_gains) for name, row_gains in chart_data.gains.items()}
    offer_counts, baseline_gains = np.arange(len(gains["service"])) + 1, gains.get("baseline", 0.0)
    labels = [(name, label) for name, label in _STRATEGY_LABELS.items() if name in gains]
    return plot_lines(
        [
            Series(label, offer_counts, (gains[name] - baseline_gains).cumsum(), color_index=color_index)
            for color_index, (name, label) in enumerate(labels)
            if name != "baseline"
        ],
        title="Cumulative gain, model estimate",
        x_label="Offers",
        y_label=f"Profit over {'baseline' if 'baseline' in gains else 'logged'}",
        include_zero=True,
    )


def _plot_price_quantiles(chart_data: ChartData) -> Chart:
    fractions = np.linspace(0, 1, _QUANTILE_POINT_COUNT)
    series = [
        Series(label, fractions, np.quantile(chart_data.prices[name], fractions))
        for name, label in _STRATEGY_LABELS.items()
        if name in chart_data.prices
    ]
    logged_quantiles = np.quantile(chart_data.model.log.price, fractions)
    series.append(Series(_LOGGED_LABEL, fractions, logged_quantiles, color_index=_LOGGED_COLOR_INDEX))
    return plot_lines(series, title="Price quantiles", x_label="Offers", y_label="Price", x_scale="percent")


def _plot_calibration(model: OutcomeModel) -> Chart:
    log = model.log
    edges = np.quantile(log.price, np.arange(1, _CALIBRATION_BIN_COUNT) / _CALIBRATION_BIN_COUNT, method="lower")
    bin_index = np.unique(np.searchsorted(edges, log.price), return_inverse=True)[1]
    row_counts = np.bincount(bin_index)
    prices, observed, predicted, mean_squares = (
        np.bincount(bin_index, values) / row_counts
        for values in (log.price, log.outcome, model.fitted_values, log.outcome**2)
    )
    margin_of_error = _NORMAL_CRITICAL_VALUE * np.sqrt(np.maximum(mean_squares - observed**2, 0) / row_counts)
    lower, upper = observed - margin_of_error, observed + margin_of_error
    return plot_lines(
        [
            Series("Observed", prices, observed, lower, upper, color_index=_LOGGED_COLOR_INDEX),
            Series("Model", prices, predicted, color_index=0),
        ],
        title="Model fit on held-out rows",
        x_label="Logged price",
        y_label=_OUTCOME_LABELS[model.outcome_type],
        y_scale="percent" if model.outcome_type == "purchase" else "linear",
        include_zero=True,
    )
