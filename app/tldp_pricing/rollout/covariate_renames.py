"""Tracking of a market's covariates across renames, removals and their rollbacks."""

from collections.abc import Sequence

from tldp_pricing.config import Covariate, FileSource, Market
from tldp_pricing.config.toml_format import format_key_path
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.definitions import MarketDefinition, NameHistory

_MIN_OVERLAP_FRACTION = 0.5
"""Two covariates are similar if the intersection of their ranges or levels is this fraction of the union."""


def build_covariate_histories(
    market_name: str, market: Market, definitions: Sequence[MarketDefinition]
) -> dict[str, NameHistory]:
    """Return the `covariate_histories` of `market`, given its earlier `definitions`, newest first.

    Raises TldpError if a new covariate has a former name of another, or if an apparent rename lacks `renamed_from`.
    """
    histories = dict(definitions[0].covariate_histories) if definitions else {}
    aliases = definitions[0].covariate_aliases if definitions else {}
    for definition in definitions:
        histories |= {name: (name,) for name in definition.covariates if name not in histories and name not in aliases}
    added_names = []
    for name, covariate in market.covariates.items():
        # A covariate that has a former name of another is the rollback of a rename.
        if (latest_name := _find_latest_name(histories, name)) not in (None, name):
            if latest_name not in market.covariates:
                histories[name] = histories.pop(latest_name)
            elif any({name, latest_name} <= definition.covariates.keys() for definition in definitions):
                histories[latest_name] = tuple(each for each in histories[latest_name] if each != name)
            else:
                raise TldpError(
                    f"{format_key_path('markets', market_name, 'covariates', name)}: stored quotes use this name for "
                    f"the covariate {latest_name!r}; use another name"
                )
        if former_name := covariate.renamed_from:
            if (renamed_name := _find_latest_name(histories, former_name)) is None:
                histories[name] = (*histories.get(name, (name,)), former_name)
            elif renamed_name not in market.covariates:
                histories[name] = tuple(dict.fromkeys((*histories.get(name, ()), *histories.pop(renamed_name), name)))
        elif latest_name is None:
            added_names.append(name)
    if definitions:
        removed_names = [
            name for name in definitions[0].covariates if name in histories and name not in market.covariates
        ]
        _reject_implicit_renames(market_name, market, added_names, definitions[0], removed_names)
    return {name: names for name, names in histories.items() if len(names) > 1 or name not in market.covariates}


def _find_latest_name(histories: dict[str, NameHistory], name: str) -> str | None:
    return next((latest_name for latest_name, names in histories.items() if name in names), None)


def _reject_implicit_renames(
    market_name: str, market: Market, added_names: list[str], previous: Market, removed_names: list[str]
) -> None:
    for name in added_names:
        for removed_name in removed_names:
            has_same_column = not _collect_columns(market, name).isdisjoint(_collect_columns(previous, removed_name))
            if has_same_column or _is_similar(market.covariates[name], previous.covariates[removed_name]):
                raise TldpError(
                    f"{format_key_path('markets', market_name, 'covariates', name)} looks like a rename of "
                    f"{removed_name!r}, which this config removes. To keep its stored values, add renamed_from = "
                    f'"{removed_name}". If they are different covariates, first apply a config without either, and '
                    f"then add {name!r}"
                )


def _collect_columns(market: Market, covariate_name: str) -> set[tuple[str, str]]:
    """Return the source name and the column name from which each file source reads `covariate_name`."""
    file_sources = [source for source in market.sources if isinstance(source, FileSource)]
    return {(source.name, source.columns.get(covariate_name, covariate_name)) for source in file_sources}


def _is_similar(added: Covariate, removed: Covariate) -> bool:
    """`removed` is resolved. A key that `added` leaves unset matches any value."""
    if added.kind not in (None, removed.kind):
        return False
    if added.levels:
        levels, removed_levels = added.get_level_codes().keys(), removed.get_level_codes().keys()
        return len(levels & removed_levels) >= _MIN_OVERLAP_FRACTION * len(levels | removed_levels)
    removed_min, removed_max = removed.bounds
    lower_bounds = removed_min, removed_min if added.min is None else added.min
    upper_bounds = removed_max, removed_max if added.max is None else added.max
    return min(upper_bounds) - max(lower_bounds) >= _MIN_OVERLAP_FRACTION * (max(upper_bounds) - min(lower_bounds))
