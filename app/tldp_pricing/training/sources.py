"""The stored form of a market's sources: serialized observations keyed by a content digest, and JSON metadata."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict

from tldp_core.observations import Observations, Source
from tldp_pricing.amounts import scale_amount
from tldp_pricing.config import Market, MarketSource
from tldp_pricing.config.conversion import compute_price_factor, scale_money_range
from tldp_pricing.markets.definitions import MarketDefinition, read_market_definition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.schemas import Skip
from tldp_pricing.source_items import STORED_KEYS, SourceItems, fill_list_prices
from tldp_pricing.store import markets, snapshots
from tldp_pricing.store.items import read_list_prices
from tldp_pricing.training.observations import ObservationReader

MAX_MARKET_SOURCE_ROWS = 1_000_000
"""A source market contributes at most this many of its latest observations."""
_ROUNDING_TOLERANCE = 1e-12
_REFRESH_GROWTH_FACTOR = 1.5
"""A source market is copied again once its observation count has grown by this factor."""


class SourceOrigin(BaseModel):
    """The state of a source market when its observations were copied. Renaming a field requires a migration."""

    model_config = ConfigDict(extra="forbid")

    market: str
    observation_count: int
    revision: int

    def is_outdated(self, state: MarketState) -> bool:
        """Return True if, given the source market's current `state`, it has grown or a copied row may have changed."""
        has_grown = state.training_totals.quote_count > _REFRESH_GROWTH_FACTOR * self.observation_count
        return has_grown or state.revision > self.revision


class SourceMetadata(BaseModel):
    """The stored description of a source. `origin` is None for a file. Renaming a field requires a migration."""

    model_config = ConfigDict(extra="forbid")

    name: str
    is_target_history: bool
    digest: str
    row_count: int
    skips: list[Skip]
    skipped_row_count: int
    origin: SourceOrigin | None = None


class SourceMarket(NamedTuple):
    """A stored market whose observations another market copies."""

    id: int
    state: MarketState
    definition: MarketDefinition


class StoredSource(NamedTuple):
    """A source's metadata and its serialized observations."""

    metadata: SourceMetadata
    data: bytes

    def to_source(self) -> Source:
        """Return the source with its observations deserialized."""
        arrays = snapshots.deserialize_arrays(self.data)
        observations = Observations.from_arrays({key: arrays[key] for key in arrays if key not in STORED_KEYS})
        return Source(self.metadata.name, observations, self.metadata.is_target_history)

    def read_items(self) -> SourceItems | None:
        """Return the source's items, or None if it has none."""
        return SourceItems.from_arrays(snapshots.deserialize_arrays(self.data))


def serialize_source(
    source: Source,
    skipped_row_count: int,
    skips: list[Skip],
    origin: SourceOrigin | None = None,
    items: SourceItems | None = None,
) -> StoredSource:
    """Return the stored form of `source`. `skips` gives the reasons for the `skipped_row_count` omitted rows."""
    arrays = {**source.observations.to_arrays(), **(items.to_arrays() if items else {})}
    # Existing stores key their rows by this digest, so its input (the shape, then each column) must not change.
    digest = hashlib.blake2b(repr(source.observations.covariates.shape).encode(), digest_size=16)
    for column in arrays.values():
        digest.update(np.ascontiguousarray(column).data)
    metadata = SourceMetadata(
        name=source.name,
        is_target_history=source.is_target_history,
        digest=digest.hexdigest(),
        row_count=len(source.observations),
        skips=skips,
        skipped_row_count=skipped_row_count,
        origin=origin,
    )
    return StoredSource(metadata, snapshots.serialize_arrays(arrays))


def find_source_market(connection: sa.Connection, name: str) -> SourceMarket | None:
    """Return the stored market `name`, or None."""
    if (row := markets.find_market(connection, name)) is None:
        return None
    state = MarketState.from_json(row.state_json)
    return SourceMarket(row.id, state, read_market_definition(connection, row.id, state))


def copy_source_market(
    connection: sa.Connection,
    source_config: MarketSource,
    source_market: SourceMarket | None,
    target_market: MarketDefinition,
) -> StoredSource:
    """Return the observations of `source_market`, with the currency, tax and covariates of `target_market`.

    Rows outside the price range of `target_market` are skipped. A `source_market` of None yields no rows.
    """
    market_id, state, definition = source_market or (0, MarketState(), None)
    factor = compute_price_factor(target_market, source_config, definition)
    # Dividing the range of a money covariate by the factor is equivalent to multiplying each of its values.
    covariates = {
        name: scale_money_range(covariate, 1 / factor) if covariate.is_money else covariate
        for name, covariate in target_market.covariates.items()
    }
    # Hours and weekdays are those of the source market's customers.
    timezone = (definition or target_market).timezone
    reading_market = target_market.model_copy(update={"covariates": covariates, "timezone": timezone})
    encoder = reading_market.create_encoder(definition)
    reader = ObservationReader(connection, market_id, state, reading_market, encoder, is_source=True)
    observations = scale_amounts(reader.read_latest(state.watermark, MAX_MARKET_SOURCE_ROWS), target_market, factor)
    observations, skips = select_price_range(observations, target_market)
    origin = SourceOrigin(
        market=source_config.market, observation_count=state.training_totals.quote_count, revision=state.revision
    )
    source = Source(source_config.name, observations, source_config.own)
    source_items = _copy_items(connection, market_id, factor) if state.item_count else None
    return serialize_source(source, sum(skip.rows for skip in skips), skips, origin, source_items)


def _copy_items(connection: sa.Connection, market_id: int, price_factor: float) -> SourceItems | None:
    """Return the quoted items of `market_id`, with their list prices multiplied by `price_factor`."""
    if not (rows := read_list_prices(connection, market_id)):
        return None
    item_ids, list_prices, quote_counts = zip(*rows, strict=True)
    converted_prices = [price and scale_amount(price, price_factor) for price in list_prices]
    return SourceItems(list(item_ids), np.array(converted_prices, np.float64), np.array(quote_counts, np.int64))


def scale_amounts(observations: Observations, market: Market, factor: float) -> Observations:
    """Return `observations` with every amount, including the outcomes of a revenue `market`, multiplied by `factor`."""
    if factor == 1:
        return observations
    prices = observations.price * factor
    # A rounding error must not move a price at a bound outside the range.
    for bound in market.price.bounds:
        prices[np.isclose(prices, bound, rtol=_ROUNDING_TOLERANCE, atol=0)] = bound
    outcomes = observations.outcome * factor if market.outcome == "revenue" else observations.outcome
    list_prices, profits = (
        None if amounts is None else amounts * factor for amounts in (observations.list_price, observations.profit)
    )
    costs = observations.cost * factor
    return replace(observations, price=prices, cost=costs, outcome=outcomes, list_price=list_prices, profit=profits)


def select_price_range(observations: Observations, market: Market) -> tuple[Observations, list[Skip]]:
    """Return the `observations` in the price range of `market`, and a `Skip` for the others, if there are any.

    The result has list prices if and only if the range is relative to them.
    """
    min_price, max_price = market.price.relative_bounds or market.price.bounds
    prices, list_prices = observations.price, None
    if market.price.relative_to:
        list_prices = fill_list_prices(observations.list_price, prices, observations.item_key)
        prices = prices / list_prices
        min_price, max_price = min_price * (1 - _ROUNDING_TOLERANCE), max_price * (1 + _ROUNDING_TOLERANCE)
    observations = replace(observations, list_price=list_prices)
    keep_mask = (min_price <= prices) & (prices <= max_price)
    skip = Skip(reason="price outside the market's range", rows=int((~keep_mask).sum()), first_lines=[])
    return observations.select_rows(keep_mask), [skip] if skip.rows else []


def read_metadata(connection: sa.Connection, market_id: int) -> list[SourceMetadata]:
    """Return the metadata of each source of `market_id`, in config order. Raises ValueError on an unknown key."""
    return list(map(SourceMetadata.model_validate_json, snapshots.read_source_metadata(connection, market_id)))


def read_stored_source(connection: sa.Connection, metadata: SourceMetadata) -> StoredSource:
    """Return `metadata` with the serialized observations that its digest identifies."""
    return StoredSource(metadata, snapshots.read_history(connection, metadata.digest))


def deserialize_sources(stored_sources: Sequence[StoredSource]) -> list[Source]:
    """Return the non-empty sources. A source market can have no observations yet, and policies require some."""
    return [stored.to_source() for stored in stored_sources if stored.metadata.row_count]


def load_sources(connection: sa.Connection, source_metadata: Sequence[SourceMetadata]) -> list[Source]:
    """Read and deserialize the non-empty sources among `source_metadata`."""
    return deserialize_sources([read_stored_source(connection, metadata) for metadata in source_metadata])
