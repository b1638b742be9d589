"""Training jobs. Each reads the store and returns a new snapshot, without blocking quotes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tldp_core.observations import Observations, Source, concatenate_observations, create_empty_observations
from tldp_core.policies import get_policy_class
from tldp_core.policies.base import MAX_REFIT_OBSERVATIONS, DemandPolicy, Policy
from tldp_core.pricing.inventory_profile import InventoryProfile
from tldp_pricing.config import Market, MarketSource
from tldp_pricing.markets.definitions import MarketDefinition, read_market_definition
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.markets.open_training import OpenTrainingPosition
from tldp_pricing.markets.state import MarketState, read_market_state
from tldp_pricing.monitoring.calendar_estimation import estimate_calendar
from tldp_pricing.monitoring.feedback_outage import DEFAULT_SALE_RATE
from tldp_pricing.monitoring.sales_calendar import SalesCalendar
from tldp_pricing.monitoring.sales_drop import find_earliest_onset
from tldp_pricing.store import snapshots
from tldp_pricing.store.blobs import CHUNK_BYTES, Content
from tldp_pricing.store.database import Store
from tldp_pricing.store.price_summaries import save_summary
from tldp_pricing.store.snapshots import Snapshot
from tldp_pricing.training import sources
from tldp_pricing.training.inventory_profile import estimate_inventory_profile
from tldp_pricing.training.item_import import import_batch, plan_item_batches
from tldp_pricing.training.loaded_policy import predict_offer_curve, restore_policy, serialize_model
from tldp_pricing.training.observations import READ_CHUNK_QUOTES, ObservationReader, ObservationWindow
from tldp_pricing.training.offers import build_offers
from tldp_pricing.training.open_quotes import OpenQuoteSample, read_open_quotes
from tldp_pricing.training.price_summaries import create_summary
from tldp_pricing.training.sources import SourceMetadata, StoredSource

_MAX_CACHED_WINDOWS = 4


@dataclass(frozen=True)
class SourceUpdate:
    """The sources that replace a market's.

    Attributes:
        contents: The serialized rows by digest, without large ones that are already stored.
        item_batches: The writes to the market's items. `save_result` does the first, and its caller the others.
    """

    metadata: list[SourceMetadata]
    contents: dict[str, Content]
    item_batches: list[str]


@dataclass(frozen=True)
class TrainingResult:
    """The output of a training job.

    Attributes:
        base_snapshot_version: `MarketState.snapshot_version` when the job started. The result is obsolete if that
            version has changed since.
        source_update: None if the sources are unchanged.
        source_sale_rate: The fraction of the sources' offers that sold.
        source_margin: The median of price minus cost over the sources' sales; None if there are no sales.
        event_count: The market's event count that a refit or rebuild read; None after any other job.
        price_summary: The serialized summary that explains the model's prices; None if the previous one still does.
        open_position: What a refit or rebuild read above the watermark; None if the job did not read there.
        calendar: The detectors' new calendar; None if the job read no training data.
    """

    base_snapshot_version: int
    snapshot: Snapshot
    source_update: SourceUpdate | None = None
    source_sale_rate: float = DEFAULT_SALE_RATE
    source_margin: float | None = None
    event_count: int | None = None
    price_summary: str | None = None
    open_position: OpenTrainingPosition | None = None
    calendar: SalesCalendar | None = None


def refit_model(store: Store, market_id: int) -> TrainingResult:
    """Update the snapshot of `market_id` with the observations recorded since, and refit it if a refit is due.

    Raises SnapshotUnavailableError if there is no usable snapshot.
    """
    with store.begin_read() as connection:
        market_name, state = read_market_state(connection, market_id)
        model = restore_policy(connection, market_id, market_name, state)
        model.train_until(connection, state, state.watermark)
        now, open_quotes = store.get_time(connection), None
        is_closed_refit_due = model.is_refit_due(state)
        is_refit_due = is_closed_refit_due or model.is_open_refit_due(connection, state, now)
        # The paper's policies also change their prices between refits.
        if has_new_prices := is_refit_due or not model.policy.uses_recent_only:
            policy_sources = sources.load_sources(connection, model.sources)
            window = _get_observation_window(store, market_id, state.definition_version, state.revision)
            reader = model.create_reader(connection, state)
            recent_observations = window.read_until(state.watermark, reader, _get_max_refit_rows(model.policy))
            if isinstance(model.policy, DemandPolicy):
                open_quotes = read_open_quotes(connection, market_id, state, model.market, reader, now)
    if is_refit_due:
        _refit_policy(model.policy, policy_sources, recent_observations, open_quotes, is_due=is_closed_refit_due)
        if state.inventory:
            model.inventory_profile = estimate_inventory_profile(
                store,
                market_id,
                state,
                model.market,
                policy=model.policy,
                sources=policy_sources,
                recent_observations=recent_observations,
            )
    data = _serialize_policy(model.policy, model.market, model.inventory_profile)
    snapshot = Snapshot(state.watermark, model.revision, data)
    event_count = state.ledger.event_count if is_refit_due else None
    summary = calendar = None
    if has_new_prices:
        calendar = _estimate_calendar(state, policy_sources, recent_observations, now)
        summary = create_summary(
            model.policy, model.market, _select_offers(recent_observations, open_quotes), policy_sources
        )
    open_position = open_quotes.position if open_quotes else None
    return TrainingResult(
        state.snapshot_version,
        snapshot,
        event_count=event_count,
        price_summary=summary,
        open_position=open_position,
        calendar=calendar,
    )


def rebuild_model(store: Store, market_id: int) -> TrainingResult:
    """Retrain `market_id` from its sources and quotes, without its snapshot. Source markets are copied again."""
    with store.begin_read() as connection:
        _, state = read_market_state(connection, market_id)
        market = read_market_definition(connection, market_id, state)
        source_metadata = sources.read_metadata(connection, market_id)
        stored_sources = [
            sources.copy_source_market(
                connection, source_config, sources.find_source_market(connection, source_config.market), market
            )
            if isinstance(source_config, MarketSource)
            else sources.read_stored_source(connection, metadata)
            for source_config, metadata in zip(market.sources, source_metadata, strict=True)
        ]
    return train_model(store, market_id, state, market, stored_sources)


def train_model(
    store: Store, market_id: int, state: MarketState, market: MarketDefinition, stored_sources: list[StoredSource]
) -> TrainingResult:
    """Train a new policy for `market` on `stored_sources` and on the quotes of `market_id` that `state` counts."""
    source_update = _plan_source_update(store, market_id, state, stored_sources)
    policy_sources, encoder = sources.deserialize_sources(stored_sources), market.create_encoder()
    policy = get_policy_class(market.policy).from_sources(market.to_policy_config(), policy_sources)
    # One read transaction per chunk: a long transaction would prevent SQLite from truncating its write-ahead log.
    end_of_replay = 0 if policy.uses_recent_only else state.watermark
    for start_ordinal in range(state.ledger.first_retained_ordinal, end_of_replay, READ_CHUNK_QUOTES):
        with store.begin_read() as connection:
            reader = ObservationReader(connection, market_id, state, market, encoder)
            end_ordinal = min(start_ordinal + READ_CHUNK_QUOTES, state.watermark)
            policy.add_observations(reader.read_range(start_ordinal, end_ordinal))
    recent_observations, open_quotes = create_empty_observations(len(market.covariates)), None
    with store.begin_read() as connection:
        now = store.get_time(connection)
    if state.quote_count:
        with store.begin_read() as connection:
            reader = ObservationReader(connection, market_id, state, market, encoder)
            recent_observations = reader.read_latest(state.watermark, _get_max_refit_rows(policy))
            if isinstance(policy, DemandPolicy):
                open_quotes = read_open_quotes(connection, market_id, state, market, reader, now)
        if policy.uses_recent_only:
            policy.add_observations(recent_observations)
        is_due = policy.is_refit_due() or (policy.uses_recent_only and recent_observations.profit is not None)
        _refit_policy(policy, policy_sources, recent_observations, open_quotes, is_due=is_due)
    profile = estimate_inventory_profile(
        store, market_id, state, market, policy=policy, sources=policy_sources, recent_observations=recent_observations
    )
    snapshot = Snapshot(state.watermark, state.revision, _serialize_policy(policy, market, profile))
    sale_statistics = _compute_sale_statistics(policy_sources)
    summary = create_summary(policy, market, _select_offers(recent_observations, open_quotes), policy_sources)
    open_position = open_quotes.position if open_quotes else None
    return TrainingResult(
        state.snapshot_version,
        snapshot,
        source_update,
        *sale_statistics,
        state.ledger.event_count,
        summary,
        open_position,
        _estimate_calendar(state, policy_sources, recent_observations, now),
    )


def save_result(market: LockedMarket, result: TrainingResult) -> None:
    """Store the snapshot and any sources in `result`, and increment the `snapshot_version` of `market`."""
    snapshots.save_snapshot(market.connection, market.id, result.snapshot)
    if update := result.source_update:
        import_batch(market, update.item_batches, 0)
        for metadata in update.metadata:
            snapshots.save_history(market.connection, metadata.digest, update.contents.get(metadata.digest))
        entries = [(metadata.digest, metadata.model_dump_json()) for metadata in update.metadata]
        snapshots.save_sources(market.connection, market.id, entries)
        market.state.feedback_monitor.source_sale_rate = result.source_sale_rate
        market.state.feedback_monitor.source_margin = result.source_margin
    if result.calendar is not None:
        market.state.detectors.calendar = result.calendar
    if result.event_count is not None:
        market.state.ledger.fitted_event_count = result.event_count
    if result.open_position is not None:
        market.state.revision += market.state.open_training.record_position(result.open_position)
    market.state.snapshot_version += 1
    if result.price_summary is not None:
        save_summary(market.connection, market.id, market.state.snapshot_version, result.price_summary, market.now)


def _plan_source_update(
    store: Store, market_id: int, state: MarketState, stored_sources: Sequence[StoredSource]
) -> SourceUpdate:
    with store.begin_read() as connection:
        contents: dict[str, Content] = {
            metadata.digest: data
            for metadata, data in stored_sources
            if len(data) <= CHUNK_BYTES or not snapshots.has_history(connection, metadata.digest)
        }
        item_batches = plan_item_batches(connection, market_id, state, stored_sources)
    return SourceUpdate([source.metadata for source in stored_sources], contents, item_batches)


def _refit_policy(
    policy: Policy,
    policy_sources: Sequence[Source],
    recent_observations: Observations,
    open_quotes: OpenQuoteSample | None,
    *,
    is_due: bool,
) -> None:
    """Refit `policy` if it can use any of `open_quotes`, or if a refit `is_due` without them."""
    if open_quotes and isinstance(policy, DemandPolicy):
        open_observations = open_quotes.create_observations(policy, has_sources=bool(policy_sources))
        if open_observations is not None:
            policy.refit(policy_sources, recent_observations, open_observations)
            return
    if is_due:
        policy.refit(policy_sources, recent_observations)


def _estimate_calendar(
    state: MarketState, policy_sources: Sequence[Source], recent_observations: Observations, now: float
) -> SalesCalendar:
    """Omit the observations since the onset of a possible drop, which would otherwise become part of the calendar."""
    if (onset_ordinal := find_earliest_onset(state.detectors.segments.values())) is not None:
        row_count = max(len(recent_observations) - (state.watermark - onset_ordinal), 0)
        recent_observations = recent_observations.select_rows(slice(row_count))
    return estimate_calendar([*(source.observations for source in policy_sources), recent_observations], now)


def _select_offers(recent_observations: Observations, open_quotes: OpenQuoteSample | None) -> Observations:
    """Return the rows that represent the market's customers. Open quotes stand in while they are more numerous."""
    sample = open_quotes.observations if open_quotes else None
    return recent_observations if sample is None or len(sample) <= len(recent_observations) else sample


def _get_max_refit_rows(policy: Policy) -> int:
    return policy.max_refit_observations if isinstance(policy, DemandPolicy) else MAX_REFIT_OBSERVATIONS


def _serialize_policy(policy: Policy, market: Market, inventory_profile: InventoryProfile | None) -> bytes:
    """Raise ArithmeticError on non-finite predictions, so that a diverged fit never replaces a valid snapshot."""
    offer = build_offers(market, [[0.0] * len(market.covariates)], [None], [1.0], [0.0])._replace(local_time=None)
    curve = predict_offer_curve(policy, offer, 0.0, np.array(market.price.get_item_bounds(1.0), np.float64))
    if not np.isfinite(curve.mean).all():
        raise ArithmeticError(f"the predicted demand at the price bounds must be finite, got {curve.mean.tolist()}")
    return serialize_model(policy, inventory_profile)


@lru_cache(maxsize=_MAX_CACHED_WINDOWS)
def _get_observation_window(store: Store, market_id: int, definition_version: int, revision: int) -> ObservationWindow:
    """The arguments are the cache key: while they are constant, the market's observations are append-only."""
    return ObservationWindow()


def _compute_sale_statistics(policy_sources: Sequence[Source]) -> tuple[float, float | None]:
    """Return the `source_sale_rate` and `source_margin` of a `TrainingResult`."""
    parts = [source.observations for source in policy_sources]
    if not any(part.outcome.any() for part in parts):
        return DEFAULT_SALE_RATE, None
    # The covariates are unused here, and dropping them avoids copying the largest column.
    observations = concatenate_observations([replace(part, covariates=part.covariates[:, :0]) for part in parts])
    is_sale = observations.outcome != 0
    margins = (observations.price - observations.cost)[is_sale]
    return float(is_sale.mean()), float(np.quantile(margins, 0.5, method="lower"))
