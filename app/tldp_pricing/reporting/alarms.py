"""The active alarms of a market, with their severity, the price being served and the recommended action."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from tldp_pricing.config import Market
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring import suspect_drop
from tldp_pricing.monitoring.alarms import AlarmRecord
from tldp_pricing.reporting.objective import build_objective_status
from tldp_pricing.schemas import Alarm, AlarmEvidence, AlarmKind, Severity
from tldp_pricing.training.model_sync import MarketRuntime

ServingMode = Literal["paused", "shadow", "safeguard", "probing", "policy"]
"""How a market prices a new customer."""


class _Guidance(NamedTuple):
    severity: Severity
    action: str
    can_dismiss: bool = False
    """An acknowledged alarm is not listed, although its condition persists."""


_GUIDANCE: dict[AlarmKind, _Guidance] = {
    "negative_lift": _Guidance(
        "critical",
        "Check the cost, the price range and the feedback. Then resume the market if it is paused, or else pause it.",
    ),
    "silence": _Guidance("critical", "Check the client that calls POST /feedback, and resend what it missed."),
    "feedback_loss": _Guidance(
        "critical",
        'Report every outcome, or set silence = "no_sale". If the missing reports are random, acknowledge this.',
    ),
    "sales_drop": _Guidance(
        "critical",
        "Check that every sale is reported, and resend any that is not. If the drop is real, acknowledge it.",
    ),
    "input_drift": _Guidance(
        "critical", "Restore the unit in the caller. If the new values are right, widen any range and acknowledge them."
    ),
    "source_invalid": _Guidance(
        "critical",
        "Repair the file and reload the config. To use the file as it is, or to drop unusable rows, acknowledge this.",
    ),
    "sample_ratio": _Guidance(
        "critical", "Report and void quotes in the same way in both arms. Then acknowledge this to restart the lift."
    ),
    "lift_invalid": _Guidance(
        "critical",
        "Correct the cause, so that both arms are independent and send the same feedback. "
        "Then acknowledge this to start a new phase.",
    ),
    "model": _Guidance("critical", "Read the cause in the service's log."),
    "config_rejected": _Guidance("warning", "Correct the config file, and reload it."),
    "revenue_mismatch": _Guidance(
        "warning", "Check that the checkout charges the quoted price and reports it, with units if not 1.", True
    ),
    "price_at_bound": _Guidance(
        "warning",
        "Check that no-sale outcomes are counted, and widen the price range if the bound is not intended.",
        True,
    ),
    "sale_rate_infeasible": _Guidance("warning", "Lower objective.min_sale_rate, or allow lower prices."),
    "late_feedback": _Guidance("warning", "Increase the market's window."),
}
"""In the order in which alarms of equal severity are listed."""


def list_alarms(runtime: MarketRuntime, state: MarketState) -> list[Alarm]:
    """Return the alarms in `state` and this process's model alarm in `runtime`, most severe first."""
    records = [
        record
        for record in (*state.alarms.records, *_derive_records(runtime, state))
        if not (record.is_acknowledged and _GUIDANCE[record.kind].can_dismiss)
    ]
    serving = _describe_serving(runtime.model.market, state) if records and runtime.model else "No price."
    alarms = [_build_alarm(record, state, serving) for record in records]
    return sorted(alarms, key=get_alarm_rank)


def get_alarm_rank(alarm: Alarm) -> tuple[bool, int]:
    """Return a sort key that puts the most severe alarm first."""
    return alarm.severity != "critical", list(_GUIDANCE).index(alarm.kind)


def _build_alarm(record: AlarmRecord, state: MarketState, serving: str) -> Alarm:
    severity, action, _ = _GUIDANCE[record.kind]
    if record.kind == "sales_drop" and not state.detectors.suspect_drop:
        severity, action = "warning", "Check that you know the cause. The prices adapt without any action."
    elif record.kind == "revenue_mismatch" and state.feedback_monitor.find_open_range(record.kind):
        severity, action = "critical", f"{action} If it does charge that price, acknowledge this."
    return Alarm(
        kind=record.kind,
        detail=record.detail,
        severity=severity,
        started_at=datetime.fromtimestamp(record.started_at, UTC),
        evidence=record.evidence,
        serving=serving,
        action=action,
    )


def _derive_records(runtime: MarketRuntime, state: MarketState) -> Iterator[AlarmRecord]:
    """Yield the alarms that follow from other state. Release 0.1.0 stored no start time, so a checkpoint's is used."""
    monitor = state.feedback_monitor
    if outage_range := monitor.find_open_range("silence"):
        quote_count = state.quote_count - outage_range.start_ordinal
        period = "the last" if monitor.feedback_end_ordinal else "any of the market's"
        detail = f"No feedback was received for {period} {quote_count:,} quotes. They are excluded from training."
        yield AlarmRecord(
            "silence", "", outage_range.detected_at or state.checkpoint_at, detail, {"quotes": quote_count}
        )
    if monitor.is_mostly_late:
        detail = f"{monitor.late_fraction:.0%} of recent feedback arrived after its quote expired."
        started_at = monitor.mostly_late_since or state.checkpoint_at
        yield AlarmRecord("late_feedback", "", started_at, detail, {"fraction": monitor.late_fraction})
    objective = runtime.model and build_objective_status(runtime.model)
    if objective and objective.sale_rate_status == "infeasible":
        min_rate, max_rate = objective.min_sale_rate or 0.0, objective.max_sale_rate or 0.0
        detail = (
            f"min_sale_rate is {min_rate:g}, but the lowest allowed prices reach only {max_rate:.3g}. "
            "The prices are set to come as close as they can."
        )
        evidence: AlarmEvidence = {"min_sale_rate": min_rate, "max_sale_rate": max_rate}
        yield AlarmRecord("sale_rate_infeasible", "", state.checkpoint_at, detail, evidence)
    if message := runtime.error_message:
        yield AlarmRecord("model", "", runtime.failed_at, message[0].upper() + message[1:], {})


def get_serving_mode(definition: Market, state: MarketState) -> ServingMode:
    """Return the mode of the market with `definition` and `state`."""
    if state.is_paused or definition.mode == "shadow":
        return "paused" if state.is_paused else "shadow"
    if state.feedback_monitor.is_in_outage:
        return "safeguard"
    return "probing" if state.detectors.suspect_drop else "policy"


def _describe_serving(definition: Market, state: MarketState) -> str:
    """Return a sentence that states which price a new customer gets."""
    amount, mode = definition.baseline_price, get_serving_mode(definition, state)
    unit = f" {definition.currency}" if definition.currency else ""
    baseline = "The request's baseline price" if amount is None else f"The baseline price, {amount:,.10g}{unit}"
    if definition.price.relative_to:
        baseline = "The item's list price, or the request's baseline price"
    if mode in ("paused", "shadow"):
        return f"{baseline}, because the market is {'paused' if mode == 'paused' else 'in shadow mode'}."
    if mode == "safeguard":
        if amount is not None or definition.price.relative_to:
            return f"{baseline}."
        if (margin := state.feedback_monitor.safeguard_margin) is None:
            return f"{baseline} if it has one, and otherwise the policy's price, because no sale is known."
        return f"{baseline} if it has one, and otherwise the cost plus a typical sale's margin of {margin:,.4g}{unit}."
    if mode == "probing":
        fraction = suspect_drop.SETTINGS.probe_fraction
        return f"The policy's price from before the drop, and a lower test price on {fraction:.0%} of quotes."
    if definition.traffic_fraction < 1:
        return (
            f"The policy's price for a traffic_fraction of {definition.traffic_fraction:g}. The rest get the baseline."
        )
    return "The policy's price."
