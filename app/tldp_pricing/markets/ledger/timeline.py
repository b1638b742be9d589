"""The definitions of a market over time. They assign each amount to a day and to groups, permanently."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta

import numpy as np
import sqlalchemy as sa

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.config.fields import SECONDS_PER_UNIT
from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.markets.definitions import MarketDefinition, read_definition_history
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import ledger

_EPOCH = date(1970, 1, 1)


def to_day(calendar_date: date) -> int:
    """Return the number of days from 1970-01-01 to `calendar_date`."""
    return (calendar_date - _EPOCH).days


def to_date(day: int) -> date:
    """Invert `to_day`."""
    return _EPOCH + timedelta(days=day)


def find_month_start(day: int) -> int:
    """Return the first day of the month that contains `day`."""
    return day - to_date(day).day + 1


class DefinitionTimeline:
    """`definitions` in version order, each in effect from its Unix time in `start_times`.

    A later definition never changes the result for an earlier time, so a closed period is immutable.
    """

    def __init__(self, definitions: Sequence[MarketDefinition], start_times: Sequence[float]) -> None:
        self.definitions = definitions
        self._start_times = np.maximum.accumulate(np.floor(start_times))
        # A change to a zone further west would otherwise reopen a day that has already ended.
        self._min_days = [to_day(date.min)]
        for previous, definition, start_time in zip(definitions, definitions[1:], self._start_times[1:], strict=False):
            min_day = self._min_days[-1]
            if definition.timezone != previous.timezone:
                min_day = max(min_day, int(_compute_local_days(np.array([start_time]), previous.timezone)[0]))
            self._min_days.append(min_day)

    def split_by_definition(self, timestamps: FloatArray) -> Iterator[tuple[MarketDefinition, IntArray, IntArray]]:
        """Yield each definition in effect at any of `timestamps`, with their indices and their local days."""
        versions = np.searchsorted(self._start_times[1:], timestamps, side="right")
        for version in np.unique(versions).tolist():
            definition, indices = self.definitions[version], np.flatnonzero(versions == version)
            days = _compute_local_days(timestamps[indices], definition.timezone)
            yield definition, indices, np.maximum(days, self._min_days[version])

    def find_day(self, timestamp: float) -> int:
        """Return the day in which an amount that is reported at the Unix time `timestamp` counts."""
        _, _, days = next(self.split_by_definition(np.array([timestamp])))
        return int(days[0])


def read_timeline(connection: sa.Connection, market_id: int, state: MarketState) -> DefinitionTimeline:
    """Return the timeline of `market_id` up to `state.definition_version`."""
    definitions = read_definition_history(connection, market_id, state)[::-1]
    return DefinitionTimeline(definitions, ledger.read_definition_times(connection, market_id)[: len(definitions)])


def _compute_local_days(timestamps: FloatArray, timezone: str) -> IntArray:
    return (to_local_times(timestamps, timezone) // SECONDS_PER_UNIT["d"]).astype(np.int64)
