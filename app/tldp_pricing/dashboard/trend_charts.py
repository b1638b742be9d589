"""Time series of a market or an item, in the market's time zone."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tldp_core.arrays import FloatArray
from tldp_pricing import charts
from tldp_pricing.config import Market
from tldp_pricing.config.fields import SECONDS_PER_UNIT
from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.dashboard.formatting import format_unit
from tldp_pricing.markets.ledger.timeline import to_day
from tldp_pricing.quotes.checkpoints import Checkpoint
from tldp_pricing.schemas import InventoryHistory, Phase, Record, ReportGroup

MAX_PERIODS = 40
MIN_SAMPLE_SIZE = 150
"""The minimum number of quotes in a plotted mean, unless that leaves fewer than `MIN_PERIODS` periods."""
MIN_PERIODS = 6
MAX_INTERVAL_WIDTH_RATIO = 4
"""An interval wider than this multiple of the latest one is omitted, because it would dominate the y axis."""
CHART_HEIGHT = 166
_GREY_INDEX = 7
_ZERO_CHECKPOINT = Checkpoint(at=0, quotes=0, sales=0, revenue=0, profit=0, prices=0, lift=None)


class TrendCharts(NamedTuple):
    """The profit and the sales over time."""

    profit: charts.Chart
    sales: charts.Chart


def plot_daily_totals(market: Market, groups: Sequence[ReportGroup], since: date | None, today: date) -> TrendCharts:
    """Plot the daily `groups` from `since`, or from the first of them, to `today`. A missing day is 0."""
    groups_by_day = {to_day(date.fromisoformat(group.value)): group for group in groups if group.value}
    days = range(to_day(since) if since else min(groups_by_day, default=to_day(today) + 1), to_day(today) + 1)
    times = np.array(days, np.float64) * SECONDS_PER_UNIT["d"]

    def plot_field(name: str, title: str, unit: str) -> charts.Chart:
        values = [getattr(groups_by_day[day], name) if day in groups_by_day else 0 for day in days]
        series = [charts.Series("", times, values)]
        return charts.plot_lines(
            series, title=title, y_label=unit, x_scale="date", include_zero=True, height=CHART_HEIGHT
        )

    return TrendCharts(
        plot_field("profit", "Profit", format_unit("Per day", market.currency)),
        plot_field("sale_count", "Sales", "Per day"),
    )


def plot_checkpoints(market: Market, checkpoints: Sequence[Checkpoint]) -> TrendCharts:
    """Plot the profit per quote and the sale rate in about 40 periods that `checkpoints` delimit."""
    boundaries = _select_period_boundaries(_ZERO_CHECKPOINT, checkpoints)
    times = _to_local_times(market, [boundary.at for boundary in boundaries[1:]])
    totals = [(boundary.quotes, boundary.profit, boundary.sales) for boundary in boundaries]
    quote_counts, profit_sums, sale_counts = np.diff(np.array(totals, np.float64), axis=0).T
    # Late feedback counts in the period in which it arrives, so the ratio can exceed 1 in a period with few quotes.
    sale_rates = np.clip(sale_counts / quote_counts, 0, 1)
    profit_unit = format_unit("Per closed quote", market.currency)
    return TrendCharts(
        _plot_over_time([charts.Series("", times, profit_sums / quote_counts)], "Profit", profit_unit),
        _plot_over_time([charts.Series("", times, sale_rates)], "Sale rate", "Of closed quotes", y_scale="percent"),
    )


def plot_lift(market: Market, checkpoints: Sequence[Checkpoint], phases: Sequence[Phase]) -> charts.Chart | None:
    """Plot the lift with one line for each of `phases`, or return None unless two checkpoints have an interval."""
    start_times = [phase.started_at.timestamp() for phase in phases]
    rows = [
        (checkpoint.at, lift.difference, lift.low, lift.high)
        for checkpoint in checkpoints
        if (lift := checkpoint.lift) and lift.low is not None and lift.verdict != "invalid"
    ]
    if len(rows) <= 1:
        return None
    estimates, series = np.array(rows, np.float64), []
    phase_indices = np.searchsorted(start_times[1:], estimates[:, 0])
    for phase_index in np.unique(phase_indices):
        phase_rows = estimates[phase_indices == phase_index]
        widths = phase_rows[:, 3] - phase_rows[:, 2]
        times, differences, lower, upper = phase_rows[widths <= MAX_INTERVAL_WIDTH_RATIO * widths[-1]].T
        color_index = 0 if phase_index == len(phases) - 1 else _GREY_INDEX
        series.append(
            charts.Series("", _to_local_times(market, times), differences, lower, upper, color_index=color_index)
        )
    local_starts = _to_local_times(market, start_times[1:]).tolist()
    return _plot_over_time(
        series,
        f"Extra profit per {market.holdout_unit}",
        format_unit("Estimate to date and its 95% range", market.currency),
        annotations=[(time, f"Phase {number}") for number, time in enumerate(local_starts, 2)],
    )


def plot_quoted_prices(market: Market, quotes: Sequence[Record]) -> charts.Chart:
    """Plot the daily mean price and list price of `quotes`, or each quote's if they are all from one day."""
    times = _to_local_times(market, [quote.created_at.timestamp() for quote in quotes])
    days = times - times % SECONDS_PER_UNIT["d"]
    is_daily = len(set(days.tolist())) > 1
    points, indices = np.unique(days if is_daily else times, return_inverse=True)
    prices, list_prices = (
        np.bincount(indices, np.array(values, np.float64)) / np.bincount(indices)
        for values in ([quote.price for quote in quotes], [quote.list_price for quote in quotes])
    )
    series = [charts.Series("Quoted", points, prices)]
    if np.isfinite(list_prices).any():
        series.append(charts.Series("List price", points, list_prices, dashed=True, color_index=_GREY_INDEX))
    unit = format_unit(f"{'Daily average of the' if is_daily else 'The'} last {len(quotes):,} quotes", market.currency)
    return charts.plot_lines(
        series, title="Price", y_label=unit, x_scale="date" if is_daily else "local_time", height=CHART_HEIGHT
    )


def plot_paid_prices(market: Market, groups: Sequence[ReportGroup]) -> charts.Chart:
    """Plot the revenue per unit of each of the daily `groups` that has sales."""
    points = [
        (to_day(date.fromisoformat(group.value)) * SECONDS_PER_UNIT["d"], group.revenue / group.units)
        for group in groups
        if group.value and group.units > 0
    ]
    times, prices = np.array(points, np.float64).reshape(-1, 2).T
    unit = format_unit("Revenue per unit sold, each day", market.currency)
    series = [charts.Series("", times, prices)]
    return charts.plot_lines(series, title="Price paid", y_label=unit, x_scale="date", height=CHART_HEIGHT)


def plot_inventory(market: Market, history: InventoryHistory) -> charts.Chart:
    """Plot the units on hand in `history`."""
    times = _to_local_times(market, [point.at.timestamp() for point in history.history])
    return _plot_over_time([charts.Series("", times, [point.units for point in history.history])], "Stock", "Units")


def _to_local_times(market: Market, unix_times: ArrayLike) -> FloatArray:
    return to_local_times(np.asarray(unix_times, np.float64), market.timezone)


def _plot_over_time(
    series: Sequence[charts.Series],
    title: str,
    unit: str,
    *,
    y_scale: charts.Scale = "linear",
    annotations: Sequence[tuple[float, str]] = (),
) -> charts.Chart:
    return charts.plot_lines(
        series,
        title=title,
        y_label=unit,
        x_scale="local_time",
        y_scale=y_scale,
        include_zero=True,
        height=CHART_HEIGHT,
        annotations=annotations,
    )


def _compute_min_sample_size(quote_count: int) -> float:
    return max(min(MIN_SAMPLE_SIZE, quote_count / MIN_PERIODS), 1)


def _select_period_boundaries(start: Checkpoint, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return `start` and the checkpoint that ends each period.

    The period size grows in powers of two, so the boundaries are stable as the quote count grows.
    """
    latest = checkpoints[-1] if checkpoints else start
    quote_count = latest.quotes - start.quotes
    min_sample_size = _compute_min_sample_size(quote_count)
    period_size = max(min_sample_size, 2 ** (quote_count // MAX_PERIODS).bit_length())
    boundaries = [start]
    for checkpoint in checkpoints:
        # The cumulative totals decrease when quotes are excluded from training.
        while len(boundaries) > 1 and checkpoint.quotes < boundaries[-1].quotes:
            boundaries.pop()
        if checkpoint.quotes - boundaries[-1].quotes >= (min_sample_size if checkpoint is latest else period_size):
            boundaries.append(checkpoint)
    return boundaries
