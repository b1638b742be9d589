"""The `InventoryProfile` of a market, estimated in training jobs and stored in the snapshot."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import cast

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations, Source
from tldp_core.offers import Offers, compute_key
from tldp_core.policies.base import DemandPolicy, Policy
from tldp_core.pricing.inventory_estimation import (
    ItemHistory,
    estimate_dispersion,
    estimate_profile,
    list_item_histories,
)
from tldp_core.pricing.inventory_profile import InventoryProfile
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.inventory_state import supports_bid_prices
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store import inventory, quote_samples
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store

_SAMPLED_ENTRY_COUNT = 60
_MAX_RECENT_ROWS = 8_000
_MIN_DISPERSION_ROWS = 100
_SCORE_POSITIONS = np.array([0.25, 0.5, 0.75])
"""Customers are ranked by their total demand at these positions in the price range."""


def estimate_inventory_profile(
    store: Store,
    market_id: int,
    state: MarketState,
    market: MarketDefinition,
    *,
    policy: Policy,
    sources: Sequence[Source],
    recent_observations: Observations,
) -> InventoryProfile | None:
    """Return the profile, or None if there is no data. Without inventory it depends on `sources` alone."""
    if not supports_bid_prices(market):
        return None
    demand_policy, samples = cast(DemandPolicy, policy), [source.observations for source in sources]
    histories: list[ItemHistory] = []
    item_ids: set[str] = set()
    if state.inventory:
        with store.begin_read() as connection:
            item_ids = inventory.sample_item_ids(
                connection, market_id, state.inventory.last_quote_at, _SAMPLED_ENTRY_COUNT
            )
            histories += _read_entry_histories(connection, market_id, item_ids, market)
        if len(recent_observations):
            samples.insert(0, recent_observations.select_rows(slice(-_MAX_RECENT_ROWS, None)))
            # These rows only describe customers: their `local_time` can be an `effective_at`.
            histories += list_item_histories(replace(samples[0], local_time=None), is_own=True)
    item_keys = set(map(compute_key, item_ids))
    for source in sources:
        histories += list_item_histories(
            source.observations, is_own=source.is_target_history, active_item_keys=item_keys
        )
    if not histories:
        return None

    def score_customers(covariates: FloatArray) -> FloatArray:
        lowest, highest = market.price.get_item_bounds(1.0)
        prices = np.tile(lowest + (highest - lowest) * _SCORE_POSITIONS, (len(covariates), 1))
        offers = Offers(covariates, list_price=np.ones(len(covariates)) if market.price.relative_to else None)
        scores: FloatArray = demand_policy.predict_demand(offers, prices).sum(axis=1)
        return scores

    profile = estimate_profile(histories, market.to_policy_config().level_counts, score_customers)
    sample = next((each for each in samples if len(each) >= _MIN_DISPERSION_ROWS), None)
    if market.outcome != "units" or sample is None:
        return profile
    sample = sample.select_rows(slice(-_MAX_RECENT_ROWS, None))
    if sample.is_censored is not None:
        sample = sample.select_rows(~sample.is_censored)
    means = demand_policy.predict_demand(sample.offers, sample.price[:, None])[:, 0]
    return profile._replace(dispersion=estimate_dispersion(sample.outcome, means))


def _read_entry_histories(
    connection: sa.Connection, market_id: int, item_ids: set[str], market: MarketDefinition
) -> list[ItemHistory]:
    """Return one history per selling period of `item_ids`, from the checkpoints whose quotes are not erased."""
    checkpoints, encoder = inventory.read_checkpoints(connection, market_id, item_ids), market.create_encoder()
    covariates = {
        row.ordinal: encoder.encode_stored(from_json(row.covariates))
        for ordinals in split_into_chunks([each.ordinal for each in checkpoints if each.ordinal is not None])
        for row in quote_samples.read_quotes_at(connection, market_id, ordinals)
        if row.covariates is not None
    }
    histories = []
    for _, group in groupby(checkpoints, lambda each: (each.item_id, each.period)):
        if samples := [(each, covariates[each.ordinal]) for each in group if each.ordinal in covariates]:
            rows, encoded_rows = zip(*samples, strict=True)
            times = np.maximum.accumulate([row.recorded_at for row in rows])
            quote_counts = np.array([row.quote_count for row in rows], np.float64)
            histories.append(ItemHistory(np.array(encoded_rows), rows[-1].expires_at - times, quote_counts))
    return histories
