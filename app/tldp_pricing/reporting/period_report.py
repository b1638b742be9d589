"""Period reports: the stored totals, plus the quotes and ledger entries that are not aggregated yet."""

import threading
import time
from collections.abc import Callable, Iterator
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl
import sqlalchemy as sa

from tldp_pricing.config.fields import format_value
from tldp_pricing.datasets.formulas import escape_formulas
from tldp_pricing.errors import TldpError, UnavailableError, format_suggestion
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.ledger import dimensions
from tldp_pricing.markets.ledger.aggregation import MAX_BATCH_ROWS, Aggregator
from tldp_pricing.markets.ledger.dimensions import ARM_DIMENSION, COVARIATE_PREFIX, ITEM_DIMENSION, REASON_DIMENSION
from tldp_pricing.markets.ledger.timeline import DefinitionTimeline, find_month_start, read_timeline, to_date, to_day
from tldp_pricing.markets.ledger.totals import TotalsBuilder, add_sums
from tldp_pricing.markets.state import MarketState, read_market_state
from tldp_pricing.markets.timestamp_runs import MAX_INVERSION_SECONDS
from tldp_pricing.monitoring.fixed_point import FIXED_POINT_SCALE, from_fixed_point
from tldp_pricing.reporting.status import read_market_statuses
from tldp_pricing.schemas import Report, ReportGroup, ReportTotals
from tldp_pricing.store import ledger
from tldp_pricing.store.database import Store
from tldp_pricing.store.engine import STORE_TIMEOUT_SECONDS
from tldp_pricing.store.frozen_clock import has_test_clock
from tldp_pricing.store.ledger import SUM_COLUMNS
from tldp_pricing.training.model_sync import MarketRuntime

MAX_TAIL_ROWS = 4 * MAX_BATCH_ROWS
"""A report reads at most this many unaggregated quotes, and as many entries. Beyond that it aggregates first."""
_MAX_CONCURRENT_REPORTS = 2
"""Reports share the connection pool and the CPU with quotes."""
_PERIOD_LABELERS: dict[str, Callable[[int], str]] = {
    "day": lambda day: to_date(day).isoformat(),
    "week": lambda day: to_date(day - to_date(day).weekday()).isoformat(),
    "month": lambda day: to_date(day).isoformat()[:7],
}
_CSV_SCHEMA: dict[str, Any] = {
    "value": pl.String,
    "quote_count": pl.Int64,
    "sale_count": pl.Int64,
    "revenue": pl.Float64,
    "profit": pl.Float64,
    "extra_profit": pl.Float64,
    "units": pl.Float64,
}
_ZERO_SUMS = [0] * len(SUM_COLUMNS)

Sums = list[int]
"""Values in the order of `SUM_COLUMNS`."""

_report_slots = threading.BoundedSemaphore(_MAX_CONCURRENT_REPORTS)


def build_report(
    store: Store,
    aggregator: Aggregator,
    runtime: MarketRuntime,
    group_by: str,
    *,
    since: str | None = None,
    until: str | None = None,
) -> Report:
    """Return the report of the market of `runtime` from the local date `since` to `until`, which is exclusive.

    Raises:
        TldpError: `group_by` is unknown, or `since` or `until` is not the start of a day.
        UnavailableError: Too many reports are running, or a backlog of aggregation remains after the store timeout.
    """
    if not _report_slots.acquire(timeout=STORE_TIMEOUT_SECONDS):
        raise UnavailableError(f"{_MAX_CONCURRENT_REPORTS} reports are already running. Retry shortly.")
    try:
        report = _read_report(store, aggregator, runtime.id, group_by, since, until)
    finally:
        _report_slots.release()
    if report.total.extra_profit is not None and runtime.model:
        lift = read_market_statuses(store, [runtime])[0].lift
        if lift and lift.verdict == "invalid":
            report.warnings.append(f"extra_profit may be wrong, because the current lift is invalid. {lift.reason}")
    return report


def format_csv(report: Report) -> bytes:
    """Return the groups of `report` as CSV. The first column is named after `group_by`."""
    columns = {name: [getattr(group, name) for group in report.groups] for name in _CSV_SCHEMA}
    name = COVARIATE_PREFIX + report.group_by if report.group_by in (*_CSV_SCHEMA, "currency") else report.group_by
    table = pl.LazyFrame(columns, _CSV_SCHEMA).with_columns(currency=pl.lit(report.currency, pl.String))
    # Excel needs the byte order mark to decode the file as UTF-8.
    return (
        escape_formulas(table.rename({"value": name})).collect().write_csv(float_scientific=False).encode("utf-8-sig")
    )


def _read_report(
    store: Store, aggregator: Aggregator, market_id: int, group_by: str, since: str | None, until: str | None
) -> Report:
    deadline = time.monotonic() + STORE_TIMEOUT_SECONDS
    while True:
        with store.begin_read() as connection:
            # A transaction reads the time before it commits, so a day is final only after this delay.
            final_time = store.get_time(connection)
            final_time -= 0 if has_test_clock(connection) else MAX_INVERSION_SECONDS
            market_name, state = read_market_state(connection, market_id)
            timeline = read_timeline(connection, market_id, state)
            definition = timeline.definitions[-1]
            dimension = _find_dimension(group_by, definition)
            first_date, end_date = _parse_period(since, until, definition.timezone)
            quote_backlog = state.quote_count - state.ledger.aggregated_ordinal
            if max(quote_backlog, ledger.count_entries(connection, market_id, MAX_TAIL_ROWS)) < MAX_TAIL_ROWS:
                days = range(to_day(first_date or date.min), to_day(end_date or date.max))
                reader = _TotalsReader(connection, market_id, state, timeline, dimension, days)
                total, groups = _build_groups(reader, group_by, dimension)
                return Report(
                    market=market_name,
                    currency=definition.currency,
                    timezone=definition.timezone,
                    group_by=group_by,
                    since=first_date,
                    until=end_date,
                    open_since=to_date(timeline.find_day(final_time)),
                    total=total,
                    groups=groups,
                    warnings=[],
                )
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"the report totals are still being built, with {quote_backlog:,} quotes remaining. Retry shortly."
            )
        aggregator.run_step(market_id)


class _TotalsReader:
    """Reads the totals of `days` in the reason and arm dimensions and in `dimension`, including the tail."""

    def __init__(
        self,
        connection: sa.Connection,
        market_id: int,
        state: MarketState,
        timeline: DefinitionTimeline,
        dimension: str,
        days: range,
    ) -> None:
        self._connection, self._market_id, self._days = connection, market_id, days
        builder = TotalsBuilder(connection, market_id, timeline, (ARM_DIMENSION, dimension))
        for start in range(state.ledger.aggregated_ordinal, state.quote_count, MAX_BATCH_ROWS):
            builder.add_quotes(range(start, min(start + MAX_BATCH_ROWS, state.quote_count)))
        builder.add_entries(MAX_TAIL_ROWS)
        self._tail_sums = builder.daily_sums

    def read_sums(self, dimension: str, *, by_day: bool) -> Iterator[tuple[int, str, Sums]]:
        """Yield a day (valid only if `by_day`), a label and sums. The same day and label can occur repeatedly."""
        for days, is_monthly in [(self._days, False)] if by_day else _split_into_months(self._days):
            for day, label, *sums in ledger.read_totals(
                self._connection, self._market_id, dimension, days, is_monthly=is_monthly, by_day=by_day
            ):
                yield day, label, list(map(int, sums))
        for key, sums in self._tail_sums.items():
            if key.dimension == dimension and key.first_day in self._days:
                yield key.first_day, key.value, sums


def _build_groups(reader: _TotalsReader, group_by: str, dimension: str) -> tuple[ReportTotals, list[ReportGroup]]:
    label_period = _PERIOD_LABELERS.get(group_by)
    sums_by_value: dict[str | None, Sums] = {}
    arms_by_value: dict[str | None, dict[str, Sums]] = {}
    total_arms: dict[str, Sums] = {}
    for day, label, sums in reader.read_sums(dimension, by_day=bool(label_period)):
        add_sums(sums_by_value, label_period(day) if label_period else label, sums)
    for day, label, sums in reader.read_sums(ARM_DIMENSION, by_day=bool(label_period)):
        add_sums(total_arms, label, sums)
        if label_period:
            add_sums(arms_by_value.setdefault(label_period(day), {}), label, sums)
    values: list[str | None] = [*sorted(filter(None, sums_by_value), key=dimensions.get_sort_key), None]
    total_sums = grouped_sums = _sum_columns(list(sums_by_value.values()))
    if dimension != REASON_DIMENSION:
        total_sums = _sum_columns([sums for _, _, sums in reader.read_sums(REASON_DIMENSION, by_day=False)])
    sums_by_value[None] = [total - grouped for total, grouped in zip(total_sums, grouped_sums, strict=True)]
    groups = []
    for value in values:
        figures = compute_figures(sums_by_value[value], arms_by_value.get(value, {}))
        if any(figures.values()):
            groups.append(ReportGroup(value=value, **figures))
    return ReportTotals(**compute_figures(total_sums, total_arms)), groups


def _sum_columns(rows: list[Sums]) -> Sums:
    return list(map(sum, zip(_ZERO_SUMS, *rows, strict=True)))


def compute_figures(sums: Sums, sums_by_arm: dict[str, Sums]) -> dict[str, Any]:
    """Return the fields of `ReportTotals`."""
    return {
        "quote_count": sums[0],
        "sale_count": sums[1],
        "revenue": _to_amount(*sums[2:4]),
        "profit": _to_amount(*sums[4:6]),
        "units": _to_amount(*sums[6:]),
        "extra_profit": _estimate_extra_profit(sums_by_arm) if sums_by_arm else None,
    }


def _to_amount(whole_part: int, fraction: int) -> float:
    return from_fixed_point(whole_part * FIXED_POINT_SCALE + fraction)


def _estimate_extra_profit(sums_by_arm: dict[str, Sums]) -> float | None:
    """Return the treatment arm's profit minus the holdout's, scaled by the ratio of their assignment probabilities.

    This Horvitz-Thompson estimate needs no customer counts, so it is unbiased for any period, also for amounts that
    arrive long after their quotes. A holdout fraction is omitted if only one of its arms has activity.
    """
    profits = {dimensions.parse_arm_label(label): _to_amount(*sums[4:6]) for label, sums in sums_by_arm.items()}
    differences = [
        profits[False, fraction] - profits[True, fraction] * (1 - fraction) / fraction
        for is_holdout, fraction in sorted(profits)
        if is_holdout and (False, fraction) in profits
    ]
    return sum(differences) if differences else None


def _split_into_months(days: range) -> list[tuple[range, bool]]:
    """Partition `days` into ranges, each with a flag that is True if it consists of whole months."""
    stop = find_month_start(days.stop)
    start = next((day for day in days[:31] if to_date(day).day == 1), stop)
    if start >= stop:
        return [(days, False)]
    return [(range(days.start, start), False), (range(start, stop), True), (range(stop, days.stop), False)]


def _find_dimension(group_by: str, definition: MarketDefinition) -> str:
    if group_by in _PERIOD_LABELERS:
        return REASON_DIMENSION
    if group_by in (REASON_DIMENSION, ITEM_DIMENSION):
        return group_by
    for name in (group_by.removeprefix(COVARIATE_PREFIX), group_by):
        latest_name = definition.covariate_aliases.get(name, name)
        if latest_name in definition.covariates or latest_name in definition.covariate_histories:
            return dimensions.get_covariate_dimension(definition, latest_name)
    suggestion = format_suggestion(
        group_by, [*_PERIOD_LABELERS, REASON_DIMENSION, ITEM_DIMENSION, *definition.covariates]
    )
    raise TldpError(f"group_by: {format_value(group_by)} is not a period, a field or a covariate; {suggestion}")


def _parse_period(since: str | None, until: str | None, timezone: str) -> tuple[date | None, date | None]:
    first_date = _parse_date("since", since, timezone) if since else None
    end_date = _parse_date("until", until, timezone) if until else None
    if first_date and end_date and first_date > end_date:
        raise TldpError(f"since must not be after until, got {first_date} and {end_date}")
    return first_date, end_date


def _parse_date(parameter: str, text: str, timezone: str) -> date:
    try:
        local_time = datetime.fromisoformat(text)
        local_time = local_time.astimezone(ZoneInfo(timezone)) if local_time.tzinfo else local_time
    except (ValueError, OverflowError):
        raise TldpError(f"{parameter} must be a date such as 2027-03-01, got {format_value(text)}") from None
    if local_time.time() != datetime.min.time():
        raise TldpError(
            f"{parameter}: reports cover whole days, but {text!r} is {local_time.time()} in the market's time zone, "
            f"{timezone}; send a date, such as {local_time.date()}"
        )
    return local_time.date()
