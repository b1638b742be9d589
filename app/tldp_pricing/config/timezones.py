"""A market's time zone, and conversions between Unix time and its local time.

A local time is the number of seconds since 1970 on the zone's wall clock: the Unix time plus the zone's UTC offset.
"""

from datetime import datetime
from functools import cache
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
from pydantic import AfterValidator

from tldp_core.arrays import FloatArray
from tldp_pricing.config.fields import format_value

DEFAULT_TIMEZONE = "UTC"
_OFFSET_INTERVAL_SECONDS = 900
"""UTC offsets change only at multiples of this Unix time."""


@cache
def _list_timezones() -> set[str]:
    return available_timezones() - {"localtime"}  # `localtime` can differ between replicas.


def _validate_timezone(name: str) -> str:
    if name != DEFAULT_TIMEZONE and name not in _list_timezones():
        raise ValueError(f'must be an IANA time zone name, such as "Europe/Berlin", got {format_value(name)}')
    return name


TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]


def to_unix_time(time: datetime, timezone: str) -> float:
    """Return `time` in Unix seconds. A naive `time` is in `timezone`."""
    return (time if time.tzinfo else time.replace(tzinfo=ZoneInfo(timezone))).timestamp()


def to_local_times(unix_times: FloatArray, timezone: str) -> FloatArray:
    """Return the local time in `timezone` of each of the finite `unix_times`."""
    if timezone == DEFAULT_TIMEZONE:
        return unix_times
    zone = ZoneInfo(timezone)
    intervals, interval_indices = np.unique(unix_times // _OFFSET_INTERVAL_SECONDS, return_inverse=True)
    start_times = (datetime.fromtimestamp(start, zone) for start in (intervals * _OFFSET_INTERVAL_SECONDS).tolist())
    offsets = np.array([time.utcoffset() for time in start_times], "timedelta64[s]").astype(np.float64)
    return unix_times + offsets[interval_indices]
