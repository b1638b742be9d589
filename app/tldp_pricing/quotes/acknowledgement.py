"""The operator's acknowledgement of an alarm, which accepts the change that raised it."""

from tldp_pricing.errors import AlarmNotFoundError
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.markets.phases import start_phase
from tldp_pricing.quotes.excluded_ranges import readmit_open_range, readmit_range
from tldp_pricing.quotes.guardrails.feedback_loss import accept_feedback_loss
from tldp_pricing.quotes.guardrails.recent_quotes import COVARIATE_SUBJECT_PREFIX
from tldp_pricing.quotes.guardrails.revenue import REVENUE_SUBJECT, accept_revenue_scale
from tldp_pricing.quotes.guardrails.sales import accept_drop
from tldp_pricing.schemas import AlarmKind
from tldp_pricing.store.database import Transaction


def acknowledge_alarm(transaction: Transaction, *, market_id: int, kind: AlarmKind) -> None:
    """Accept what the alarms of `kind` in `market_id` report. Raises `AlarmNotFoundError` if none is stored."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        market = locked_markets[market_id]
        state, monitor = market.state, market.state.feedback_monitor
        records = [record for record in state.alarms.records if record.kind == kind]
        if kind == "silence" and (outage_range := monitor.find_open_range("silence")):
            readmit_range(market, outage_range)
            monitor.expired_since_feedback, monitor.feedback_end_ordinal = 0, max(state.watermark, 1)
        elif kind == "late_feedback" and monitor.is_mostly_late:
            monitor.late_fraction = 0.0
        elif not records:
            raise AlarmNotFoundError(f"kind: market {market.name!r} has no {kind} alarm that can be acknowledged")
        elif kind in ("sample_ratio", "lift_invalid"):
            start_phase(market, "acknowledgement")
        elif kind == "feedback_loss":
            accept_feedback_loss(market)
        elif kind == "sales_drop":
            accept_drop(market)
            state.alarms.clear_alarm(kind)
        elif kind == "input_drift":
            for record in records:
                _accept_scale(market, record.subject)
            state.alarms.clear_alarm(kind)
        else:
            readmit_open_range(market, kind)
            for record in records:
                record.is_acknowledged = True


def _accept_scale(market: LockedMarket, subject: str) -> None:
    readmit_open_range(market, "input_drift", subject)
    if subject == REVENUE_SUBJECT:
        accept_revenue_scale(market)
    else:
        market.state.detectors.covariate_scales.pop(subject.removeprefix(COVARIATE_SUBJECT_PREFIX), None)
