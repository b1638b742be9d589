"""Market status and checkpoints, for the API and the dashboard."""

from collections.abc import Sequence

from tldp_core.policies.base import SourceReport
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.fixed_point import from_fixed_point
from tldp_pricing.quotes.checkpoints import Checkpoint
from tldp_pricing.reporting.alarms import list_alarms
from tldp_pricing.reporting.objective import build_objective_status
from tldp_pricing.reporting.phases import find_latest_lift
from tldp_pricing.reporting.source_difference import describe_source_difference
from tldp_pricing.schemas import Counts, Lift, MarketStatus, SourceStatus
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.model_sync import MarketRuntime
from tldp_pricing.training.sources import SourceMetadata


def read_market_statuses(store: Store, runtimes: Sequence[MarketRuntime]) -> list[MarketStatus]:
    """Return the status of each of `runtimes`. Raises `UnavailableError` if a market has no loaded model.

    The states are read from `store`, not from the runtimes, so they include every replica's acknowledged writes.
    """
    with store.begin_read() as connection:
        rows = markets.read_markets(connection, [runtime.id for runtime in runtimes])
        states = {row.id: MarketState.from_json(row.state_json) for row in rows}
        lifts = {market_id: find_latest_lift(connection, market_id, state) for market_id, state in states.items()}
    return [_build_market_status(runtime, states[runtime.id], lifts[runtime.id]) for runtime in runtimes]


def read_checkpoints(store: Store, runtime: MarketRuntime) -> list[Checkpoint]:
    """Return the checkpoints of the market of `runtime`, oldest first."""
    with store.begin_read() as connection:
        return [Checkpoint.model_validate_json(body) for body in markets.read_checkpoints(connection, runtime.id)]


def build_counts(state: MarketState) -> Counts:
    """Return the quote counts in `state` under their API field names."""
    return Counts(
        quotes=state.quote_count,
        open=state.open_count,
        settled=state.settled_totals.quote_count,
        expired=state.expired_count,
        void=state.void_count,
        learned=state.training_totals.quote_count,
        set_aside=state.excluded_count,
    )


def _build_market_status(runtime: MarketRuntime, state: MarketState, lift: Lift | None) -> MarketStatus:
    model = runtime.get_model()
    market = model.market
    return MarketStatus(
        name=runtime.name,
        policy=market.policy,
        outcome=market.outcome,
        mode=market.mode,
        sandbox=market.sandbox,
        paused=state.is_paused,
        holdout=market.holdout,
        traffic_fraction=market.traffic_fraction,
        currency=market.currency,
        tax_rate=market.tax_rate,
        model_version=model.version,
        counts=build_counts(state),
        item_count=state.item_count,
        sales=state.settled_totals.sale_count,
        revenue=from_fixed_point(state.settled_totals.revenue),
        profit=from_fixed_point(state.settled_totals.profit),
        lift=lift,
        objective=build_objective_status(model),
        alarms=list_alarms(runtime, state),
        sources=_list_source_statuses(model),
    )


def _list_source_statuses(model: LoadedPolicy) -> list[SourceStatus]:
    with model.lock:
        reports = iter(model.policy.get_source_reports())
    # An empty source is not passed to the policy, so it has no report.
    return [
        _build_source_status(metadata, next(reports) if metadata.row_count else SourceReport())
        for metadata in model.sources
    ]


def _build_source_status(metadata: SourceMetadata, report: SourceReport) -> SourceStatus:
    return SourceStatus(
        name=metadata.name,
        own=metadata.is_target_history,
        rows=metadata.row_count,
        skipped=metadata.skipped_row_count,
        skips=metadata.skips,
        overlap=report.overlap,
        kappa=report.kappa,
        gamma=report.gamma,
        trust=report.trust,
        difference=None if report.difference is None else describe_source_difference(report.difference),
    )
