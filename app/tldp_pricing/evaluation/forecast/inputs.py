"""Loading of the sources that a forecast uses: files, queries, and the stored quotes of other markets."""

from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from tldp_core.observations import Source
from tldp_pricing.config import Covariate, FileSource, Market, MarketSource
from tldp_pricing.config.conversion import convert_inherited_covariates
from tldp_pricing.datasets import FileCache, load_market
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.price_rules import LimitValues, decode_limit_values, read_limit_values
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.store.database import Store
from tldp_pricing.training.sources import SourceMarket, copy_source_market, find_source_market


class LaunchPeriod(NamedTuple):
    """The days, in the market's time zone, on which the forecast's customers arrive."""

    start_date: date
    day_count: int


@dataclass(frozen=True)
class ForecastInputs:
    """A `market` with resolved covariates, its `sources`, and the limit values of each source by name."""

    market_name: str
    market: Market
    sources: list[Source]
    limit_values: dict[str, LimitValues] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_inputs(market_name: str, market: Market, store: Store | None = None) -> ForecastInputs:
    """Load the sources of `market`. A source that is another market is read from `store`.

    Raises TldpError if a source is invalid, or if `market` has a feature that a forecast cannot represent.
    """
    if not market.sources:
        raise TldpError(f"market {market_name!r} has no sources, and a forecast is estimated from sources alone")
    file_configs = [config for config in market.sources if isinstance(config, FileSource)]
    if market.cost == "request" and (names := [config.name for config in file_configs if not config.cost]):
        raise TldpError(
            f'market {market_name!r} has cost = "request", but source {names[0]!r} has no cost column; '
            "set that source's cost, or set the market's cost to a number"
        )
    source_markets = _find_source_markets(market, store)
    known_covariates: dict[str, Covariate] = {}
    for name, source_market in source_markets.items():
        origin = source_market.definition
        known_covariates |= convert_inherited_covariates(origin.covariates, market, name, origin)
    file_cache = FileCache()
    market, loaded_sources = load_market(market_name, market, file_cache, known_covariates)
    inputs = ForecastInputs(market_name, market, [])
    for config, loaded in zip(file_configs, loaded_sources, strict=True):
        inputs.sources.append(Source(loaded.name, loaded.observations, loaded.is_target_history))
        table = file_cache.load_source_table(config)
        inputs.limit_values[loaded.name] = read_limit_values(market, config, loaded, table)
        inputs.warnings.extend(f"Skipped in source {loaded.name}: {skip}." for skip in loaded.skips)
    for source_config in market.sources:
        if isinstance(source_config, MarketSource):
            _add_market_source(inputs, source_config, source_markets.get(source_config.market), store)
    return inputs


def _find_source_markets(market: Market, store: Store | None) -> dict[str, SourceMarket]:
    if store is None:
        return {}
    with store.begin_read() as connection:
        return {name: found for name in market.source_markets if (found := find_source_market(connection, name))}


def _add_market_source(
    inputs: ForecastInputs, config: MarketSource, source_market: SourceMarket | None, store: Store | None
) -> None:
    if store is None or source_market is None:
        inputs.warnings.append(
            f"Source {config.name} is not used, because no store has the market {config.market!r}; "
            "select the service's store with --database."
        )
        return
    with store.begin_read() as connection:
        definition = MarketDefinition.model_construct(**dict(inputs.market))
        stored = copy_source_market(connection, config, source_market, definition)
    inputs.warnings.extend(
        f"Skipped in source {config.name}: {skip.reason} in {skip.rows:,} rows." for skip in stored.metadata.skips
    )
    if stored.metadata.row_count:
        source = stored.to_source()
        inputs.sources.append(source)
        inputs.limit_values[source.name] = decode_limit_values(inputs.market, source.observations)
