"""Opening, closing and readmission of the quote ranges that an alarm excludes from training and from the lift."""

from collections.abc import Iterator
from contextlib import contextmanager

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.feedback_outage import ExcludedRange
from tldp_pricing.schemas import AlarmKind

_RECOUNT_CHUNK_SIZE = 1000
"""The number of quotes in memory at a time while a range is recounted, and in one step of a readmission."""


def open_range(
    market: LockedMarket, start_ordinal: int, cause: AlarmKind, *, subject: str = "", sale_rate: float = 0.0
) -> None:
    """Exclude every quote of `market` from `start_ordinal` onwards, until `close_range` or `readmit_range`."""
    excluded_range = ExcludedRange(
        start_ordinal, None, market.state.quote_count, sale_rate, cause=cause, subject=subject, detected_at=market.now
    )
    with _recount_quotes(market, start_ordinal, None):
        market.state.feedback_monitor.excluded_ranges.append(excluded_range)
    _retract_open_quotes(market, start_ordinal)


def extend_range(market: LockedMarket, excluded_range: ExcludedRange, start_ordinal: int) -> None:
    """Move the start of `excluded_range` back to `start_ordinal`, if that is earlier."""
    if start_ordinal < excluded_range.start_ordinal:
        with _recount_quotes(market, start_ordinal, excluded_range.start_ordinal):
            excluded_range.start_ordinal = start_ordinal
        _retract_open_quotes(market, start_ordinal)


def close_range(market: LockedMarket, excluded_range: ExcludedRange, end_ordinal: int) -> None:
    """End the open `excluded_range` before `end_ordinal`. Its quotes stay excluded."""
    end_ordinal = max(end_ordinal, excluded_range.start_ordinal)
    with _recount_quotes(market, end_ordinal, None):
        excluded_range.end_ordinal = end_ordinal


def readmit_range(market: LockedMarket, excluded_range: ExcludedRange) -> None:
    """Remove `excluded_range`, so that its quotes count again unless another range contains them.

    A range has no maximum length, so this is only the first step. It sets `has_backlog` if others must follow.
    """
    watermark, end_ordinal = market.state.watermark, excluded_range.end_ordinal
    excluded_range.end_ordinal = watermark if end_ordinal is None else min(end_ordinal, watermark)
    excluded_range.is_readmitted = True
    _readmit_next_quotes(market, excluded_range)


def continue_readmission(market: LockedMarket) -> None:
    """Run the next step of a readmission, if one is in progress."""
    ranges = market.state.feedback_monitor.excluded_ranges
    if excluded_range := next((each for each in ranges if each.is_readmitted), None):
        _readmit_next_quotes(market, excluded_range)


def readmit_open_range(market: LockedMarket, cause: AlarmKind, subject: str = "") -> None:
    """Readmit the open range of `market` with `cause` and `subject`, if there is one."""
    if excluded_range := market.state.feedback_monitor.find_open_range(cause, subject):
        readmit_range(market, excluded_range)


def readmit_backfilled_ranges(market: LockedMarket) -> None:
    """Readmit each excluded range of `market` that has received enough late feedback."""
    for excluded_range in list(market.state.feedback_monitor.excluded_ranges):
        if not excluded_range.is_readmitted and excluded_range.is_backfilled(market.state.watermark):
            readmit_range(market, excluded_range)


def _readmit_next_quotes(market: LockedMarket, excluded_range: ExcludedRange) -> None:
    """Only the last step triggers the retraining."""
    state, start, end = market.state, excluded_range.start_ordinal, excluded_range.end_ordinal or 0
    stop = min(start + _RECOUNT_CHUNK_SIZE, end)
    _count_quotes(market, start, stop, -1)
    if stop < end:
        excluded_range.start_ordinal, state.has_backlog = stop, True
    else:
        state.feedback_monitor.excluded_ranges.remove(excluded_range)
        state.revision += start < stop
    _count_quotes(market, start, stop, +1)


def _retract_open_quotes(market: LockedMarket, start_ordinal: int) -> None:
    """Cover a range that starts above the watermark. For a lower start, `_recount_quotes` triggers the retraining."""
    if start_ordinal >= market.state.watermark:
        market.state.retract_open_quote(start_ordinal)


@contextmanager
def _recount_quotes(market: LockedMarket, start: int, stop: int | None) -> Iterator[None]:
    """Subtract the closed quotes in a range from the totals, and add them again after the block changes the ranges."""
    stop = market.state.watermark if stop is None else min(stop, market.state.watermark)
    _count_quotes(market, start, stop, -1)
    yield
    _count_quotes(market, start, stop, +1)
    market.state.revision += start < stop


def _count_quotes(market: LockedMarket, start: int, stop: int, sign: int) -> None:
    for chunk_start in range(start, stop, _RECOUNT_CHUNK_SIZE):
        rows = market.read_quote_range(chunk_start, min(chunk_start + _RECOUNT_CHUNK_SIZE, stop))
        market.count_observations(rows, sign)
        market.flush_experiment()
