"""The alarms about the holdout experiment, and the stop-loss."""

import logging
import math

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.alarms import EXPERIMENT_ALARM_KINDS
from tldp_pricing.monitoring.arm_balance import Imbalance
from tldp_pricing.monitoring.holdout import compute_critical_value
from tldp_pricing.monitoring.objective_loss import compute_loss_allowance
from tldp_pricing.quotes.guardrails.alarm_log import clear_alarm, raise_alarm
from tldp_pricing.schemas import AlarmKind, Lift

logger = logging.getLogger(__name__)


def review_experiment(market: LockedMarket) -> None:
    """Update the alarms that follow from the lift of `market`, and pause it if the lift is beyond its `stop_loss`."""
    state = market.state
    if not state.experiment.holdout_fraction:
        return
    market.flush_experiment()
    lift, active_kind = state.experiment.estimate_lift(), None
    imbalance = state.experiment.find_imbalance() if lift.verdict == "invalid" else None
    if market.definition.holdout and imbalance:
        active_kind = imbalance.alarm_kind
        raise_alarm(market, active_kind, f"The lift is invalid. {imbalance.reason}", imbalance.evidence)
    allowance = _compute_allowance(market) if lift.verdict == "loss" else 0.0
    if market.definition.holdout and _is_beyond_stop_loss(market, lift, imbalance, allowance) and not state.is_paused:
        state.is_paused = state.is_stopped = True
        state.alarms.clear_alarm("negative_lift")
        logger.error("paused by the stop-loss", extra={"market": market.name})
    is_unintended_loss = lift.verdict == "loss" and (lift.high or 0.0) + allowance < 0
    has_loss = state.is_stopped or (is_unintended_loss and market.definition.holdout > 0)
    if has_loss:
        _raise_loss_alarm(market, lift)
    active_kinds: tuple[AlarmKind | None, ...] = active_kind, "negative_lift" if has_loss else None
    for kind in EXPERIMENT_ALARM_KINDS:
        if kind not in active_kinds:
            clear_alarm(market, kind)


def _compute_allowance(market: LockedMarket) -> float:
    """Return the loss of profit per customer that the market's `objective` may justify."""
    experiment = market.state.experiment
    treatment, holdout = experiment.treatment_outcomes.goal_sums, experiment.holdout_outcomes.goal_sums
    if not (market.goal and treatment and holdout):
        return 0.0
    arms = experiment.treatment, experiment.holdout
    smaller_arm = min(arms, key=lambda arm: arm.customer_count)
    critical_value = compute_critical_value(smaller_arm.customer_count, smaller_arm.quote_count)
    allowance = compute_loss_allowance(
        market.goal, treatment, holdout, critical_value * math.sqrt(experiment.quotes_per_customer)
    )
    return allowance * sum(arm.quote_count for arm in arms) / sum(arm.customer_count for arm in arms)


def _is_beyond_stop_loss(market: LockedMarket, lift: Lift, imbalance: Imbalance | None, allowance: float) -> bool:
    # A treatment arm without any feedback has no verdict, but it may really sell nothing, and pausing is safe.
    is_treatment_silent = imbalance is not None and imbalance.evidence.get("arm_without_feedback") == "treatment"
    if not market.definition.stop_loss or not (lift.verdict == "loss" or is_treatment_silent):
        return False
    threshold = -market.definition.stop_loss * abs(lift.holdout_profit_per_customer or 0.0)
    return lift.high is not None and lift.high + allowance < threshold


def _raise_loss_alarm(market: LockedMarket, lift: Lift) -> None:
    if lift.difference is None or lift.low is None or lift.high is None:
        return
    detail = (
        f"The policy earns {lift.profit_per_customer:,.4g} per customer, "
        f"and the baseline price earns {lift.holdout_profit_per_customer:,.4g}."
    )
    if market.state.is_stopped:
        detail += " The stop-loss has paused the market."
    raise_alarm(market, "negative_lift", detail, {"difference": lift.difference, "low": lift.low, "high": lift.high})
