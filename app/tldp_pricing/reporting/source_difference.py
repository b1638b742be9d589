"""The sentence that describes how a market's demand differs from a source's."""

from tldp_core.demand.types import SourceDifference

_PRICE_TOLERANCE = 0.075
"""A `price_factor` within this distance of 1 is not reported."""
_VOLUME_TOLERANCE = 0.125
"""A `volume_factor` within this distance of 1 is not reported."""
_MAX_RELATIVE_ERROR = 0.2
"""Above this `relative_error`, the two factors do not explain the difference."""
_MIN_MULTIPLE = 2
"""A factor of at least this value is formatted as a multiple instead of a percentage."""
_PERCENT_STEP = 5
"""Percentages are rounded to a multiple of this value."""


def describe_source_difference(difference: SourceDifference) -> str:
    """Return `difference` as the text of the API field `difference`, e.g. "buyers here pay about 30% less"."""
    if difference.relative_error > _MAX_RELATIVE_ERROR:
        return "buyers here differ in who buys at what price"
    clauses = []
    if abs(difference.price_factor - 1) > _PRICE_TOLERANCE:
        clauses.append(f"pay about {_format_factor(difference.price_factor)}")
    if abs(difference.volume_factor - 1) > _VOLUME_TOLERANCE:
        clauses.append(f"buy about {_format_factor(difference.volume_factor)}")
    return "buyers here " + (" and ".join(clauses) or "behave much the same")


def _format_factor(factor: float) -> str:
    if factor >= _MIN_MULTIPLE:
        return f"{factor:.1f} times as much"
    percent = _PERCENT_STEP * round(100 / _PERCENT_STEP * abs(factor - 1))
    return f"{percent}% {'more' if factor > 1 else 'less'}"
