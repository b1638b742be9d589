"""The text of alarms for pricing managers. The API's `detail`, `serving` and `action` are written for operators."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tldp_pricing.config import Market
from tldp_pricing.dashboard.formatting import format_amount, format_money, format_price
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring import suspect_drop
from tldp_pricing.monitoring.sales_drop import ALL_QUOTES, HOLDOUT_ARM, TREATMENT_ARM
from tldp_pricing.quotes.guardrails.recent_quotes import COVARIATE_SUBJECT_PREFIX
from tldp_pricing.reporting.alarms import get_serving_mode
from tldp_pricing.schemas import Alarm, AlarmKind

ALARM_LABELS: dict[AlarmKind, str] = {
    "negative_lift": "Earning less than your own price",
    "silence": "No sales reports",
    "feedback_loss": "Missing sales reports",
    "sales_drop": "Sales drop",
    "input_drift": "Changed unit",
    "source_invalid": "Broken history file",
    "sample_ratio": "Unbalanced control group",
    "lift_invalid": "Unfair comparison",
    "model": "Learning has stopped",
    "config_rejected": "Settings refused",
    "revenue_mismatch": "Revenue is not the price",
    "price_at_bound": "Prices at a limit",
    "sale_rate_infeasible": "Sale rate out of reach",
    "late_feedback": "Late sales reports",
}
_SEGMENT_LABELS = {
    ALL_QUOTES: "",
    HOLDOUT_ARM: " in the control group",
    TREATMENT_ARM: " at optimised prices",
}
_SET_ASIDE = "These quotes are set aside, so that prices do not learn from them."
_READMITTED = "The quotes that were set aside will count again, and prices will learn from them."
_NEW_PHASE = "The comparison with your own price will restart in a new phase."
_HIDDEN = "The alarm will be hidden."


class AlarmText(NamedTuple):
    """`acknowledgement` states the effect of acknowledging the alarm. It is empty if that resolves nothing."""

    finding: str
    action: str
    acknowledgement: str = ""


class AlarmMessage(NamedTuple):
    """An alarm with its text. `serving` states which price a new customer gets."""

    alarm: Alarm
    text: AlarmText
    serving: str
    timezone: str


def build_alarm_message(alarm: Alarm, market: Market | None, state: MarketState) -> AlarmMessage:
    """Describe `alarm` of the market with `state`. `market` is None while it has no model."""
    if market is None:
        text = AlarmText("This market cannot set prices at present.", "Send the technical details to your engineers.")
        return AlarmMessage(alarm, text, "No price from this service.", "UTC")
    return AlarmMessage(alarm, _describe_alarm(alarm, market, state), _describe_serving(market, state), market.timezone)


def _describe_serving(market: Market, state: MarketState) -> str:
    own_price = "The price that your checkout sends as its own"
    if market.price.relative_to:
        own_price = "Each item's list price"
    elif market.baseline_price is not None:
        own_price = f"Your own price, {format_price(market.baseline_price, market.currency)}"
    match get_serving_mode(market, state):
        case "paused":
            return f"{own_price}, because the market is paused."
        case "shadow":
            return f"{own_price}, because the market is in shadow mode."
        case "safeguard" if market.price.relative_to or market.baseline_price is not None:
            return f"{own_price}, until reports arrive again."
        case "safeguard":
            margin = state.feedback_monitor.safeguard_margin
            if margin is None:
                return f"{own_price}, or else an optimised price."
            return (
                f"{own_price}, or else the cost plus a typical margin of {format_money(margin, '', market.currency)}."
            )
        case "probing":
            fraction = suspect_drop.SETTINGS.probe_fraction
            return f"The optimised prices from before the drop, with a lower test price on {fraction:.0%} of quotes."
        case "policy" if market.traffic_fraction < 1:
            return f"Optimised prices in the {100 * market.traffic_fraction:g}% rollout, and your own price outside it."
        case "policy":
            return "Optimised prices, as usual."


def _describe_alarm(alarm: Alarm, market: Market, state: MarketState) -> AlarmText:
    evidence: Mapping[str, Any] = alarm.evidence
    match alarm.kind:
        case "negative_lift":
            return _describe_loss(evidence, market, state)
        case "sales_drop":
            return _describe_sales_drop(evidence, is_suspect=alarm.severity == "critical")
        case "sample_ratio" | "lift_invalid":
            return _describe_imbalance(alarm.kind, evidence)
        case "silence":
            return AlarmText(
                f"Your checkout has reported nothing about the last {evidence['quotes']:,} quotes. {_SET_ASIDE}",
                "Ask your engineers to repair the sales reports and resend the missing ones. "
                "Acknowledge this only if nobody bought.",
                "The quotes that were set aside will count as unsold, so prices may fall.",
            )
        case "feedback_loss":
            return AlarmText(
                f"Your checkout reports the outcome of too few quotes, or only the sales. {_SET_ASIDE}",
                "Ask your engineers to report every outcome. If the reports are missing at random, acknowledge this.",
                _READMITTED,
            )
        case "input_drift":
            name, factor = evidence["field"].removeprefix(COVARIATE_SUBJECT_PREFIX), evidence["factor"]
            size = f"{factor:,.0f} times as large" if factor > 1 else f"{1 / factor:,.0f} times smaller"
            return AlarmText(
                f"The {name} that your checkout sends is about {size} {'as' if factor > 1 else 'than'} before, "
                f"which suggests a change of unit. {_SET_ASIDE}",
                "Ask your engineers to restore the unit. If the new values are right, acknowledge this.",
                _READMITTED,
            )
        case "revenue_mismatch":
            is_ignored = alarm.severity == "critical"
            return AlarmText(
                f"{evidence['fraction']:.0%} of recent sales brought in an amount other than the quoted price. "
                f"The latest was {evidence['revenue_per_price']:,.0%} of it."
                + f" Your checkout seems to ignore the prices. {_SET_ASIDE}"
                * is_ignored,
                "Check that your checkout charges the quoted price and reports the quantity. "
                "If the difference is intended, acknowledge this.",
                _READMITTED if is_ignored else _HIDDEN,
            )
        case "price_at_bound":
            price = evidence["price"]
            limit = (
                f"{price:g} times the list price" if market.price.relative_to else format_price(price, market.currency)
            )
            return AlarmText(
                f"{evidence['fraction']:.0%} of recent prices are at your {evidence['bound']}, {limit}, "
                "so the best price may lie beyond it.",
                "Check that unsold quotes are counted, then widen the price range. "
                "If the limit is intended, acknowledge this.",
                _HIDDEN,
            )
        case "sale_rate_infeasible":
            return AlarmText(
                f"You asked for a sale rate of {evidence['min_sale_rate']:.1%}, but even the lowest allowed prices "
                f"reach only {evidence['max_sale_rate']:.1%}.",
                "Lower the target, or allow lower prices.",
            )
        case "late_feedback":
            return AlarmText(
                f"{evidence['fraction']:.0%} of recent outcomes were reported after their quotes had expired. "
                "Until a sale is reported, demand looks lower than it is.",
                "Ask your engineers to keep quotes open for longer, or to report sales sooner.",
                "The alarm will end, and return if reports are still late.",
            )
        case "source_invalid":
            return AlarmText(
                f"A history file now has {evidence['rows']:,} usable rows. "
                f"The {evidence['stored_rows']:,} rows that were loaded earlier stay in use.",
                "Have the file repaired and reloaded. If it is meant to be this small, acknowledge this.",
                "The file will be used as it is, and the earlier rows will be dropped.",
            )
        case "config_rejected":
            return AlarmText(
                "The latest change of settings has an error, so the previous settings stay in effect.",
                "Send the technical details to whoever made the change.",
                _HIDDEN,
            )
        case "model":
            return AlarmText(
                "The latest update of the prices failed, so they do not reflect the newest sales.",
                "Send the technical details to your engineers.",
            )


def _describe_loss(evidence: Mapping[str, Any], market: Market, state: MarketState) -> AlarmText:
    loss, min_loss, max_loss = (
        format_amount(-evidence[key], "", market.currency) for key in ("difference", "high", "low")
    )
    return AlarmText(
        f"Optimised prices earn {loss} less per {market.holdout_unit} than your own price "
        f"(95% sure: {min_loss} to {max_loss})." + " The market has paused itself to stop the loss." * state.is_stopped,
        "Check the cost, the price range and the sales reports. "
        + ("Then resume the market." if state.is_paused else "Pause the market until you know the cause."),
    )


def _describe_sales_drop(evidence: Mapping[str, Any], *, is_suspect: bool) -> AlarmText:
    segment = _SEGMENT_LABELS.get(evidence["segment"], f" for {evidence['segment']}")
    finding = (
        f"Sales{segment} fell with no rise in price: "
        f"{evidence['sales']:,} were reported where {evidence['expected_sales']:,} were expected."
    )
    if not is_suspect:
        return AlarmText(
            f"{finding} The drop is real.", "Check that you know the cause. Prices adapt by themselves.", _HIDDEN
        )
    return AlarmText(
        f"{finding} Some reports may be missing. {_SET_ASIDE}",
        "Compare the sales with your own records, and have any missing ones resent. If they agree, acknowledge this.",
        _READMITTED,
    )


def _describe_imbalance(kind: AlarmKind, evidence: Mapping[str, Any]) -> AlarmText:
    consequence = "The extra profit cannot be measured."
    if "holdout_unit" in evidence:
        return AlarmText(
            f"The control group buys from the same stock as everyone else. {consequence}",
            "Ask your engineers to form the control group from items instead, or to remove it.",
        )
    if "holdout_customers" in evidence:
        fraction = evidence["holdout_customers"] / (evidence["holdout_customers"] + evidence["customers"])
        finding = f"The control group makes up {fraction:.1%} of the comparison instead of {evidence['holdout']:.1%}."
    elif arm := evidence.get("arm_without_feedback"):
        group = "in the control group" if arm == "holdout" else "with optimised prices"
        finding = f"Nothing was reported about any of the {evidence['quotes']:,} closed quotes {group}."
    elif kind == "sample_ratio":
        finding = (
            f"{evidence['treatment']:.1%} of the quotes with optimised prices are void, "
            f"against {evidence['holdout']:.1%} in the control group."
        )
    else:
        finding = "Your checkout reports outcomes differently for the control group than for everyone else."
    return AlarmText(
        f"{finding} {consequence}",
        "Ask your engineers to treat both groups alike when they report or void quotes. Then acknowledge this.",
        _NEW_PHASE,
    )
