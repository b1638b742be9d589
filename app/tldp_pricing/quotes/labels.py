"""Validation of a quote request's labels, which are stored for audits and never passed to a model."""

from collections.abc import Mapping

from pydantic_core import from_json, to_json

from tldp_pricing.config.fields import format_value
from tldp_pricing.errors import TldpError, format_suggestion
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.schemas import LabelValue

Labels = Mapping[str, LabelValue]


def validate_labels(labels: Labels, market: MarketDefinition) -> list[str]:
    """Return a warning for each of `labels` that only an earlier config declared. Raises TldpError on any other."""
    warnings = []
    for name in labels:
        if name in market.former_labels:
            warnings.append(f"labels.{name} is no longer in the market's config, so it is ignored")
        elif name not in market.labels:
            hint = format_suggestion(name, market.labels) if market.labels else "add it to labels in the config"
            raise TldpError(f"labels: {format_value(name)} is not a label of this market; {hint}")
    return warnings


def serialize_labels(labels: Labels, market: MarketDefinition) -> str | None:
    """Return the declared `labels` that have a value as JSON, or None if there are none."""
    values = {name: labels[name] for name in market.labels if labels.get(name) is not None}
    return to_json(values).decode() if values else None


def matches_stored_labels(labels: Labels | None, stored_labels: str | None) -> bool:
    """Return True if `labels` has every value in `stored_labels`. An ignored label is not stored, so it may differ."""
    return stored_labels is None or from_json(stored_labels).items() <= (labels or {}).items()
