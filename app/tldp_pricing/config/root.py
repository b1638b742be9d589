"""The root config model: all markets, and the source dependencies between them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Self

from pydantic import Field, field_validator, model_validator

from tldp_pricing.config.covariates import Covariate
from tldp_pricing.config.fields import ConfigTable, MarketName
from tldp_pricing.config.market import Market
from tldp_pricing.config.sources import MarketSource
from tldp_pricing.config.toml_format import format_key_path
from tldp_pricing.errors import format_suggestion

MAX_MARKETS = 10_000


class Config(ConfigTable):
    """A validated config, with `[defaults]` merged into each market."""

    markets: dict[MarketName, Market] = Field(max_length=MAX_MARKETS)

    @field_validator("markets")
    @classmethod
    def _redirect_renamed_sources(cls, markets: dict[str, Market]) -> dict[str, Market]:
        """Replace a market's `renamed_from` with its current name in every source that refers to it."""
        new_names = {market.renamed_from: name for name, market in markets.items() if market.renamed_from}
        for name, market in markets.items():
            if not new_names.keys().isdisjoint(market.source_markets):
                sources = [
                    source.model_copy(update={"market": new_names.get(source.market, source.market)})
                    if isinstance(source, MarketSource)
                    else source
                    for source in market.sources
                ]
                markets[name] = market.model_copy(update={"sources": sources})
        return markets

    @model_validator(mode="after")
    def _validate_renames(self) -> Self:
        _validate_former_names(self.markets, "markets")
        for name, market in self.markets.items():
            _validate_former_names(market.covariates, "markets", name, "covariates")
        return self

    @model_validator(mode="after")
    def _validate_source_markets(self) -> Self:
        for name, market in self.markets.items():
            for source_name in market.source_markets:
                if error := self._find_source_market_error(name, source_name):
                    raise ValueError(f"{format_key_path('markets', name, 'sources')}: {error}")
        return self

    @model_validator(mode="after")
    def _validate_currencies(self) -> Self:
        for name, market in self.markets.items():
            if error := self._find_currency_error(market):
                raise ValueError(f"{format_key_path('markets', name, 'sources')}: {error}")
        return self

    def _find_currency_error(self, market: Market) -> str | None:
        """Return a message if a source without `price_scale` has another currency than `market` or a second source."""
        unscaled_currencies = set()
        for source in market.sources:
            currency = self.markets[source.market].currency if isinstance(source, MarketSource) else source.currency
            if currency is None or "price_scale" in source.model_fields_set:
                continue
            if market.currency not in (None, currency):
                return (
                    f"source {source.name!r} is in {currency} and the market is in {market.currency}; "
                    f"set the source's price_scale to the number of {market.currency} per {currency}"
                )
            unscaled_currencies.add(currency)
        if len(unscaled_currencies) > 1:
            return (
                f"the sources are in {' and '.join(sorted(unscaled_currencies))}; set the market's currency, and "
                "price_scale on each source in another currency"
            )
        return None

    def _find_source_market_error(self, name: str, source_name: str) -> str | None:
        if source_name == name:
            return f"market {name!r} is already trained on its own outcomes; remove it from its sources"
        if source_name not in self.markets:
            return f"there is no market {source_name!r}; {format_suggestion(source_name, self.markets.keys() - {name})}"
        outcome, source_outcome = self.markets[name].outcome, self.markets[source_name].outcome
        if outcome != source_outcome:
            return (
                f"{source_name!r} has outcome = {source_outcome!r} but {name!r} has outcome = {outcome!r}; "
                "a source market must have the same outcome"
            )
        return None

    def get_markets_in_source_order(self) -> dict[str, Market]:
        """Return the markets by name, each after its source markets, whose resolved covariates it may inherit.

        Cycles are valid. Markets that are in a cycle, or on a path between two cycles, keep their config order.
        """
        sources = {name: market.source_markets for name, market in self.markets.items()}
        upstream = _sort_acyclic_nodes(sources)
        remaining = self.markets.keys() - upstream
        dependents: dict[str, list[str]] = {name: [] for name in self.markets if name in remaining}
        for name in dependents:
            for source_name in remaining.intersection(sources[name]):
                dependents[source_name].append(name)
        downstream = _sort_acyclic_nodes(dependents)[::-1]
        remaining.difference_update(downstream)
        cyclic = [name for name in dependents if name in remaining]
        return {name: self.markets[name] for name in (*upstream, *cyclic, *downstream)}


def _validate_former_names(tables: Mapping[str, Market | Covariate], *parent_keys: str) -> None:
    """Raise ValueError if a `renamed_from` in `tables` is also a key of `tables`, or occurs twice."""
    used_names = set(tables)
    for name, table in tables.items():
        if table.renamed_from in used_names:
            raise ValueError(
                f"{format_key_path(*parent_keys, name, 'renamed_from')}: {table.renamed_from!r} is still declared, or "
                "is the renamed_from of another entry; a former name must identify exactly one entry"
            )
        if table.renamed_from:
            used_names.add(table.renamed_from)


def _sort_acyclic_nodes(predecessors: Mapping[str, Iterable[str]]) -> list[str]:
    """Return, in topological order, the nodes that are neither in a cycle nor reachable from one."""
    sorter = TopologicalSorter(predecessors)
    # After a CycleError, the sorter still yields every node that no cycle blocks.
    with suppress(CycleError):
        sorter.prepare()
    sorted_nodes: list[str] = []
    while ready_nodes := sorter.get_ready():
        sorted_nodes += ready_nodes
        sorter.done(*ready_nodes)
    return sorted_nodes
