"""Comparison of two definitions of a market. The result contains no secret, and each of its values is bounded."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from pydantic_core import to_json

from tldp_pricing.config.toml_format import format_key_path
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.rollout.schemas import SettingDifference, SourceDifference
from tldp_pricing.training.sources import SourceMetadata

MAX_VALUE_LENGTH = 200
HIDDEN_VALUE = "(hidden)"

_KeyPath = tuple[str, ...]


def compare_settings(before: MarketDefinition | None, after: MarketDefinition) -> list[SettingDifference]:
    """Return the keys whose values differ. A key that has its default value in both definitions is omitted."""
    values_before, values_after = _flatten_market(before), _flatten_market(after)
    key_paths = _flatten_market(after, exclude_defaults=True) | _flatten_market(before, exclude_defaults=True)
    return [
        SettingDifference(
            key=format_key_path(*key_path),
            before=_sanitize_value(key_path, values_before.get(key_path)),
            after=_sanitize_value(key_path, values_after.get(key_path)),
        )
        for key_path in key_paths
        if values_before.get(key_path) != values_after.get(key_path)
    ]


def compare_sources(before: Sequence[SourceMetadata], after: Sequence[SourceMetadata]) -> list[SourceDifference]:
    """Return the sources that are added or removed, or whose encoded rows differ."""
    sources_before, sources_after = ({source.name: source for source in sources} for sources in (before, after))
    differences = []
    for name in sources_after | sources_before:
        old, new = sources_before.get(name), sources_after.get(name)
        if not (old and new and old.digest == new.digest):
            rows_before, rows_after = (source.row_count if source else None for source in (old, new))
            differences.append(SourceDifference(name=name, rows_before=rows_before, rows_after=rows_after))
    return differences


def _flatten_market(market: MarketDefinition | None, *, exclude_defaults: bool = False) -> dict[_KeyPath, Any]:
    if market is None:
        return {}
    content = market.model_dump(
        mode="json", exclude={"name_history", "covariate_histories", "former_labels"}, exclude_defaults=exclude_defaults
    )
    content["sources"] = {source.pop("name"): source for source in content.get("sources", ())}
    for source in content["sources"].values():
        if source.get("path"):
            source["path"] = PurePath(source["path"]).name  # The directory can differ between replicas.
    return dict(_flatten_table(content, ()))


def _flatten_table(table: dict[str, Any], prefix: _KeyPath) -> Iterator[tuple[_KeyPath, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten_table(value, (*prefix, key))
        elif value != {}:
            yield (*prefix, key), value


def _sanitize_value(key_path: _KeyPath, value: Any) -> Any:
    """Hide a source's SQL query, which can contain credentials, and convert a long `value` to truncated JSON."""
    if value is not None and key_path[0] == "sources" and key_path[2:] == ("query",):
        return HIDDEN_VALUE
    text = to_json(value).decode()
    return value if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 1]}…"
