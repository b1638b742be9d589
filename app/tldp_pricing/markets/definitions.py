"""Stored market definitions: the versions of a market's config section, with the names that earlier versions used."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from tldp_pricing.config import CovariateEncoder, Market
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import markets

_MAX_CACHED_DEFINITIONS = 1_024

NameHistory = tuple[str, ...]
"""Every name of one market or covariate, including the current one. The first is the original and never changes."""


class MarketDefinition(Market):
    """A market's config with resolved covariates, and its name histories. Field names are stored JSON keys.

    Attributes:
        name_history: Empty if the market was never renamed.
        covariate_histories: One entry per renamed or removed covariate, by its latest name.
        former_labels: The labels that only earlier versions declared.
    """

    name_history: NameHistory = ()
    covariate_histories: dict[str, NameHistory] = Field(default_factory=dict)
    former_labels: tuple[str, ...] = ()

    @property
    def covariate_aliases(self) -> dict[str, str]:
        """The latest name of each renamed covariate, by each of its other names."""
        return {alias: name for name, names in self.covariate_histories.items() for alias in names if alias != name}

    def create_encoder(self, source_market: "MarketDefinition | None" = None) -> CovariateEncoder:
        """Return an encoder that accepts former covariate names, including those in the quotes of `source_market`."""
        aliases = self.covariate_aliases
        for names in source_market.covariate_histories.values() if source_market else ():
            if own_names := [aliases.get(name, name) for name in names if aliases.get(name, name) in self.covariates]:
                aliases = {name: own_names[-1] for name in names if name not in self.covariates} | aliases
        return CovariateEncoder(self.covariates, aliases, self.covariate_histories.keys() - self.covariates.keys())

    def restore_original_names(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the covariate `values` keyed by each covariate's original name."""
        original_names = {name: names[0] for names in self.covariate_histories.values() for name in names}
        return {original_names.get(name, name): value for name, value in values.items() if value is not None}


def read_market_definition(connection: sa.Connection, market_id: int, state: MarketState) -> MarketDefinition:
    """Return the definition of `market_id` at `state.definition_version`."""
    return read_definition_version(connection, market_id, state.definition_version)


def read_definition_history(connection: sa.Connection, market_id: int, state: MarketState) -> list[MarketDefinition]:
    """Return every definition of `market_id` up to `state.definition_version`, newest first."""
    versions = range(state.definition_version, 0, -1)
    return [read_definition_version(connection, market_id, version) for version in versions]


def read_definition_version(connection: sa.Connection, market_id: int, version: int) -> MarketDefinition:
    """Return the definition of `market_id` at the existing `version`."""
    return _parse_definition(markets.read_definition(connection, market_id, version).body)


@lru_cache(maxsize=_MAX_CACHED_DEFINITIONS)
def _parse_definition(body: str) -> MarketDefinition:
    """Cached because the detectors read the definition in most transactions that record feedback."""
    return MarketDefinition.model_validate_json(body)
