"""The segments of a quote in which sales are monitored: all quotes, times of day, covariate levels and arms."""

from pydantic_core import from_json

from tldp_pricing.config.text import format_level, normalize_text
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.monitoring.sales_drop import ALL_QUOTES, HOLDOUT_ARM, TREATMENT_ARM
from tldp_pricing.store.quotes import QuoteRow

_MAX_LEVELS = 20
"""A covariate with more levels has no segments: each would have too few sales to test."""
_BOOLEAN_LEVELS = ("false", "true")
_PERIOD_HOURS = 6
_TIME_OF_DAY_SEGMENTS = [
    f"the hours {hour:02}:00 to {hour + _PERIOD_HOURS:02}:00 UTC" for hour in range(0, 24, _PERIOD_HOURS)
]
"""These accumulate the evidence for a fault that recurs daily, such as a nightly crawler, which other hours dilute."""


class Segmenter:
    """Names the segments of quotes. Only declared levels are segments, so no customer's own text is stored."""

    def __init__(self, definition: MarketDefinition) -> None:
        self._segment_names: dict[str, dict[str, str]] = {}
        for name, covariate in definition.covariates.items():
            levels = covariate.levels or _BOOLEAN_LEVELS
            if covariate.kind != "number" and len(levels) <= _MAX_LEVELS:
                codes = covariate.get_level_codes()
                self._segment_names[name] = {text: f"{name} = {levels[int(code)]}" for text, code in codes.items()}
        for alias, name in definition.covariate_aliases.items():
            if name in self._segment_names:
                self._segment_names[alias] = self._segment_names[name]

    def list_segments(self, row: QuoteRow) -> list[str]:
        """Return the segments that contain `row`, starting with `ALL_QUOTES`."""
        period_index = int(row.created_at // (3600 * _PERIOD_HOURS)) % len(_TIME_OF_DAY_SEGMENTS)
        segments = [ALL_QUOTES, _TIME_OF_DAY_SEGMENTS[period_index]]
        values = from_json(row.covariates or "{}") if self._segment_names else {}
        for name, segment_names in self._segment_names.items():
            value = values.get(name)
            if value is None:
                continue
            if segment := segment_names.get(value) or segment_names.get(normalize_text(format_level(value))):
                segments.append(segment)
        if row.held_out is not None:
            segments.append(HOLDOUT_ARM if row.held_out else TREATMENT_ARM)
        return segments
