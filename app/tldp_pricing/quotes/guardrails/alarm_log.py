"""Raising and clearing a market's stored alarms, with one log line for each change."""

import logging

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.schemas import AlarmEvidence, AlarmKind

logger = logging.getLogger(__name__)


def raise_alarm(market: LockedMarket, kind: AlarmKind, detail: str, evidence: AlarmEvidence, subject: str = "") -> None:
    """Start the alarm with `kind` and `subject`, or update its `detail` and `evidence`."""
    if market.state.alarms.raise_alarm(kind, market.now, detail, evidence, subject):
        logger.warning("alarm %s: %s", kind, detail, extra={"market": market.name})


def clear_alarm(market: LockedMarket, kind: AlarmKind, subject: str = "") -> None:
    """End the alarm with `kind` and `subject`, if it is active."""
    if market.state.alarms.find_alarm(kind, subject):
        market.state.alarms.clear_alarm(kind, subject)
        logger.info("alarm %s has ended", kind, extra={"market": market.name})
