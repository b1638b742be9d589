"""Axis limits, ticks and number formatting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tldp_core.arrays import FloatArray

Scale = Literal["linear", "log", "percent", "time", "local_time", "date"]
"""`percent` formats 0.25 as 25%. `time` takes Unix timestamps in seconds and formats them in UTC.

`local_time` and `date` take seconds since 1970 on a local wall clock. `date` has no ticks within a day.
"""

_MAX_MAGNITUDE = 1e300
"""Larger values are treated as missing, because their differences could overflow."""
_SCIENTIFIC_THRESHOLD = 1e15
"""Values of at least this magnitude are formatted in scientific notation."""
_TOLERANCE = 1e-9
"""The relative rounding error that limit and tick computations allow."""
_TARGET_INTERVAL_COUNT = 5
_MIN_STEP_FILL = 0.3
"""A limit is extended to the next tick only if the data covers at least this fraction of the last step."""
_MIN_LOG_RATIO = 1.001
"""A log axis whose limits have a smaller ratio is widened."""
_MAX_MINOR_TICK_RATIO = 200
"""A log axis whose limits have a larger ratio has ticks at powers of ten only."""
_MAX_LOG_TICKS = 7
_MAGNITUDE_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_TIME_STEPS_SECONDS = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, _DAY)
_TIME_FORMATS = ((_MINUTE, "%H:%M:%S"), (_DAY, "%H:%M"), (60 * _DAY, "%d %b"), (math.inf, "%b %Y"))
"""Pairs of an exclusive upper bound on the tick step, in seconds, and the label format."""
_MIN_TIMESTAMP, _MAX_TIMESTAMP = -1e10, 1e11
"""Timestamps are clipped to this range, which `datetime` can represent."""


def to_float_array(values: ArrayLike) -> FloatArray:
    """Return `values` as float64, with NaN for values that are missing, infinite or too large to plot."""
    array = np.asarray(values, dtype=np.float64)
    return np.where(np.abs(array) < _MAX_MAGNITUDE, array, np.nan)


def to_bound_array(bounds: ArrayLike | None, values: FloatArray) -> FloatArray:
    """Return optional interval `bounds` as floats; if None, an array of NaN with the shape of `values`."""
    return np.full_like(values, np.nan) if bounds is None else to_float_array(bounds)


def format_number(value: float) -> str:
    """Format `value` with no decimals from 1,000, at most two decimals from 1, and three significant digits below 1."""
    magnitude = abs(value)
    if not math.isfinite(value):
        return "–"
    if magnitude >= _SCIENTIFIC_THRESHOLD or magnitude < 1:
        return f"{value + 0.0:.3g}"  # Adding 0.0 converts -0.0 to 0.0.
    return f"{value:,.0f}" if magnitude >= 1000 else f"{value:,.2f}".rstrip("0").rstrip(".")


def format_value(value: float, scale: Scale) -> str:
    """Format `value` in the unit of `scale`, for a tooltip or a data label."""
    if scale == "time":
        return f"{_to_datetime(value):%Y-%m-%d %H:%M:%S} UTC"
    if scale in ("local_time", "date"):
        return _to_datetime(value).strftime("%d %b %Y" if scale == "date" else "%d %b %Y, %H:%M:%S")
    if scale == "percent":
        return f"{format_number(round(100 * value, 1) if abs(value) >= 0.01 else 100 * value)}%"
    return format_number(value)


def format_interval(lower: float, upper: float, scale: Scale) -> str:
    """Return the suffix " (`lower` to `upper`)", or an empty string if a bound is NaN or `lower` exceeds `upper`."""
    return f" ({format_value(lower, scale)} to {format_value(upper, scale)})" if lower <= upper else ""


@dataclass(frozen=True)
class Axis:
    """The limits and scale of an axis, and its ticks as (value, label) pairs."""

    lower: float
    upper: float
    scale: Scale = "linear"
    ticks: tuple[tuple[float, str], ...] = ()

    def to_percent(self, values: ArrayLike) -> FloatArray:
        """Return the position of each of `values` on the axis: 0 at `lower` and 100 at `upper`."""
        coordinates, lower, upper = to_float_array(values), self.lower, self.upper
        if self.scale == "log":
            coordinates = np.log(np.where(coordinates > 0, coordinates, np.nan))
            lower, upper = math.log(lower), math.log(upper)
        return (coordinates - lower) / (upper - lower) * 100


def build_axis(arrays: Iterable[ArrayLike], scale: Scale = "linear", *, round_limits: bool = False) -> Axis:
    """Return an axis that contains every plottable value of `arrays`.

    With `round_limits`, a linear or percent axis ends on ticks, unless that leaves most of a step empty.
    """
    values = np.concatenate([np.empty(0), *(to_float_array(array).ravel() for array in arrays)])
    values = values[values > 0 if scale == "log" else np.isfinite(values)]
    lower, upper = (float(values.min()), float(values.max())) if values.size else (1.0, 1.0)
    if scale == "log":
        return _build_log_axis(lower, upper)
    if scale in ("time", "local_time", "date"):
        return _build_time_axis(lower, upper, scale)
    if upper - lower <= _TOLERANCE * abs(upper) + 1 / _MAX_MAGNITUDE:
        is_nonzero = abs(upper) > 1 / _MAX_MAGNITUDE
        lower, upper = (lower - abs(lower) / 10, upper + abs(upper) / 10) if is_nonzero else (0.0, 1.0)
    step = _round_step((upper - lower) / _TARGET_INTERVAL_COUNT)
    if round_limits:
        lower = min(lower, math.floor(lower / step + _MIN_STEP_FILL) * step)
        upper = max(upper, math.ceil(upper / step - _MIN_STEP_FILL) * step)
    ticks = _list_multiples(lower, upper, step)
    return Axis(lower, upper, scale, tuple((tick, _format_tick(tick, step, scale)) for tick in ticks))


def _round_step(min_step: float) -> float:
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= min_step * (1 - _TOLERANCE))


def _list_multiples(lower: float, upper: float, step: float) -> list[float]:
    first_index, last_index = math.ceil(lower / step - _TOLERANCE), math.floor(upper / step + _TOLERANCE)
    return [index * step for index in range(first_index, last_index + 1)]


def _format_tick(value: float, step: float, scale: Scale) -> str:
    if scale == "percent":
        return f"{100 * value:.8g}%"
    for magnitude, suffix in _MAGNITUDE_SUFFIXES:
        if magnitude <= abs(value) < _SCIENTIFIC_THRESHOLD and step >= magnitude / 10:
            return f"{value / magnitude:.6g}{suffix}"
    return f"{value:,.10g}"


def _build_log_axis(lower: float, upper: float) -> Axis:
    if upper < lower * _MIN_LOG_RATIO:
        lower, upper = lower / 2, upper * 2
    exponents = range(math.floor(math.log10(lower)), math.ceil(math.log10(upper)) + 1)
    factors = (1, 2, 5) if upper / lower <= _MAX_MINOR_TICK_RATIO else (1,)
    candidates = (factor * 10.0**exponent for exponent in exponents for factor in factors)
    ticks = [tick for tick in candidates if lower <= tick <= upper]
    ticks = ticks[:: math.ceil(len(ticks) / _MAX_LOG_TICKS)] if len(ticks) > 1 else [lower, upper]
    return Axis(lower, upper, "log", tuple((tick, _format_tick(tick, tick, "log")) for tick in ticks))


def _build_time_axis(lower: float, upper: float, scale: Scale) -> Axis:
    if upper - lower < (padding := max(1, abs(upper) * 1e-12)):
        lower, upper = lower - padding, upper + padding
    min_step = max((upper - lower) / _TARGET_INTERVAL_COUNT, _DAY if scale == "date" else 0)
    step = next((step for step in _TIME_STEPS_SECONDS if step >= min_step), math.ceil(min_step / _DAY) * _DAY)
    ticks = _list_multiples(lower, upper, step)
    return Axis(lower, upper, scale, tuple((tick, _format_time_tick(tick, step)) for tick in ticks))


def _format_time_tick(timestamp: float, step_seconds: float) -> str:
    # On an axis with hourly ticks, midnight is labelled with its date.
    if _HOUR <= step_seconds < _DAY and timestamp % _DAY == 0:
        step_seconds = _DAY
    time_format = next(time_format for max_step, time_format in _TIME_FORMATS if step_seconds < max_step)
    return _to_datetime(timestamp).strftime(time_format)


def _to_datetime(timestamp: float) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=min(max(timestamp, _MIN_TIMESTAMP), _MAX_TIMESTAMP))
