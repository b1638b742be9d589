"""A market's period report, and its download."""

from datetime import date, timedelta

from tldp_pricing.dashboard.market_view import Context, MarketView
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.markets.ledger.dimensions import COVARIATE_PREFIX
from tldp_pricing.schemas import Report

MAX_LISTED_GROUPS = 400
_PERIOD_LABELS = {"day": "Day", "week": "Week starting", "month": "Month"}


def build_selected_report(view: MarketView) -> Report:
    """Return the report for the query parameters `group_by`, `from` and `to`, which is inclusive.

    Raises `TldpError` if one is invalid.
    """
    try:
        since, last_day = (
            date.fromisoformat(text) if (text := view.query.get(name)) else None for name in ("from", "to")
        )
        until = last_day + timedelta(days=1) if last_day else None
    except (ValueError, OverflowError):
        raise TldpError("Enter each date as year, month and day, such as 2027-03-01.") from None
    if since and last_day and since > last_day:
        raise TldpError("The first day must not be after the last day.")
    return view.build_report(view.query.get("group_by") or "month", since, until)


def build_context(view: MarketView) -> Context:
    """Return the variables of report.html."""
    labels = _PERIOD_LABELS | {"reason": "Price type"} | ({"item_id": "Item"} if view.status.item_count else {})
    labels |= {COVARIATE_PREFIX + name: name for name in view.model.market.covariates}
    context: Context = {"group_labels": labels, "report": None, "error_message": ""}
    try:
        report = build_selected_report(view)
    except UnavailableError:
        raise
    except TldpError as error:
        return context | {"error_message": str(error)}
    is_period = report.group_by in _PERIOD_LABELS
    groups = report.groups[::-1] if is_period else report.groups
    if report.group_by == "item_id":
        groups = sorted(groups, key=lambda group: -group.profit)
    return context | {
        "report": report,
        "groups": groups[:MAX_LISTED_GROUPS],
        "has_extra_profit": is_period and report.total.extra_profit is not None,
    }
