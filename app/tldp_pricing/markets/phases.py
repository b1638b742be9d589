"""The start and end of a phase: a period in which a market's holdout experiment has constant settings."""

import sqlalchemy as sa
from pydantic_core import from_json

from tldp_pricing.markets.definitions import MarketDefinition, read_market_definition
from tldp_pricing.markets.experiment_updates import EXPERIMENT_ADAPTER
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.alarms import EXPERIMENT_ALARM_KINDS
from tldp_pricing.monitoring.holdout import HoldoutExperiment
from tldp_pricing.schemas import PhaseEndReason
from tldp_pricing.store import phases
from tldp_pricing.store.phases import PhaseRow


def have_equal_phase_settings(old: MarketDefinition, new: MarketDefinition) -> bool:
    """Return True if replacing the definition `old` with `new` continues the current phase."""
    unit_names = new.covariate_histories.get(new.holdout_unit, (new.holdout_unit,))
    old_settings, new_settings = ((each.holdout, each.baseline_price, each.objective.to_goal()) for each in (old, new))
    return old_settings == new_settings and old.holdout_unit in unit_names


def start_phase(market: LockedMarket, reason: PhaseEndReason) -> None:
    """Store the current phase of `market` as ended for `reason`, and start one with the same settings.

    The alarms about the ended phase are cleared, except that of a stop-loss that still pauses the market.
    """
    market.flush_experiment()
    connection, state, ended = market.connection, market.state, market.state.experiment
    row = PhaseRow(
        market_id=market.id,
        phase_index=ended.phase_index,
        start_ordinal=ended.start_ordinal,
        stop_ordinal=state.quote_count,
        started_at=read_start_time(connection, market.id, ended),
        ended_at=market.now,
        end_reason=reason,
        baseline_price=read_market_definition(connection, market.id, state).baseline_price,
        experiment_json=EXPERIMENT_ADAPTER.dump_json(ended).decode(),
    )
    phases.save_phases(connection, [row])
    state.experiment = HoldoutExperiment(
        ended.holdout_fraction,
        state.quote_count,
        outcomes_start_ordinal=state.quote_count,
        holdout_unit=ended.holdout_unit,
        phase_index=ended.phase_index + 1,
        min_definition_version=ended.min_definition_version,
    )
    for kind in EXPERIMENT_ALARM_KINDS:
        if kind != "negative_lift" or not state.is_stopped:
            state.alarms.clear_alarm(kind)


def set_paused(market: LockedMarket, *, is_paused: bool) -> None:
    """Pause or resume `market` at the operator's request. Resuming after a confirmed loss starts a phase."""
    state = market.state
    is_resumed_after_loss = state.is_paused and not is_paused and state.alarms.find_alarm("negative_lift")
    state.set_paused(is_paused)
    if is_resumed_after_loss:
        # The stop-loss would otherwise act on the same loss at the next feedback.
        start_phase(market, "resume")


def read_start_time(connection: sa.Connection, market_id: int, experiment: HoldoutExperiment) -> float:
    """Return the Unix time at which the current phase of `market_id`, with this `experiment`, started."""
    if experiment.phase_index:
        return phases.read_phases(connection, market_id)[-1].ended_at
    # Release 0.1.0 stored no phases. Its experiment began when `holdout` was set, and a holdout of 0 suspended it.
    started_at = 0.0
    for created_at, body in phases.read_definition_bodies(connection, market_id):
        holdout_fraction = from_json(body).get("holdout", 0.0)
        if holdout_fraction == experiment.holdout_fraction:
            started_at = created_at
        elif holdout_fraction:
            break
    return started_at
