"""The stored markets that a config is compared with."""

from dataclasses import dataclass
from functools import cached_property

from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.markets import Definition


@dataclass(frozen=True)
class StoredMarket:
    """A market's row and its current `definition`."""

    id: int
    name: str
    state: MarketState
    definition: Definition

    @cached_property
    def market(self) -> MarketDefinition:
        return MarketDefinition.model_validate_json(self.definition.body)


def read_stored_markets(store: Store) -> dict[str, StoredMarket]:
    """Return the active and inactive markets of `store`, by name."""
    stored_markets = {}
    with store.begin_read() as connection:
        for row in markets.read_all_markets(connection):
            state = MarketState.from_json(row.state_json)
            definition = markets.read_definition(connection, row.id, state.definition_version)
            stored_markets[row.name] = StoredMarket(row.id, row.name, state, definition)
    return stored_markets
