"""The phases of a market's holdout experiment, for the API and the dashboard."""

from datetime import UTC, datetime

import sqlalchemy as sa

from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.experiment_updates import EXPERIMENT_ADAPTER
from tldp_pricing.markets.phases import read_start_time
from tldp_pricing.markets.state import MarketState, read_market_state
from tldp_pricing.monitoring.holdout import HoldoutExperiment
from tldp_pricing.schemas import Lift, Phase
from tldp_pricing.store import phases
from tldp_pricing.store.database import Store


def list_phases(store: Store, market_id: int) -> list[Phase]:
    """Return the phases of `market_id`, oldest first. The last is the current one."""
    with store.begin_read() as connection:
        _, state = read_market_state(connection, market_id)
        rows = phases.read_phases(connection, market_id)
        current = _build_phase(
            state.experiment,
            read_market_definition(connection, market_id, state).baseline_price,
            read_start_time(connection, market_id, state.experiment),
        )
    ended_phases = [
        _build_phase(
            EXPERIMENT_ADAPTER.validate_json(row.experiment_json), row.baseline_price, row.started_at
        ).model_copy(update={"ended_at": datetime.fromtimestamp(row.ended_at, UTC), "end_reason": row.end_reason})
        for row in rows
    ]
    return [*ended_phases, current]


def find_latest_lift(connection: sa.Connection, market_id: int, state: MarketState) -> Lift | None:
    """Return the lift of the latest phase of `market_id` that has a holdout, or None if there is no such phase."""
    if state.experiment.holdout_fraction:
        return state.experiment.estimate_lift()
    for row in reversed(phases.read_phases(connection, market_id)) if state.experiment.phase_index else ():
        if (experiment := EXPERIMENT_ADAPTER.validate_json(row.experiment_json)).holdout_fraction:
            return experiment.estimate_lift()
    return None


def _build_phase(experiment: HoldoutExperiment, baseline_price: float | None, started_at: float) -> Phase:
    return Phase(
        started_at=datetime.fromtimestamp(started_at, UTC),
        ended_at=None,
        end_reason=None,
        holdout=experiment.holdout_fraction,
        holdout_unit=experiment.holdout_unit,
        baseline_price=baseline_price,
        lift=experiment.estimate_lift() if experiment.holdout_fraction else None,
    )
