from datetime import UTC, datetime
from typing import get_args

import pytest

from tldp_pricing.config import Market
from tldp_pricing.dashboard.alarm_messages import ALARM_LABELS, build_alarm_message
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.arm_balance import (
    OutcomeCounts,
    check_outcome_balance,
    check_sample_ratio,
    describe_shared_inventory,
)
from tldp_pricing.monitoring.feedback_outage import ExcludedRange, FeedbackMonitor
from tldp_pricing.rollout.file_sources import SourceProblem
from tldp_pricing.schemas import Alarm, AlarmKind

MARKET = Market(price={"min": 10, "max": 50}, currency="EUR")
NORMAL_ARM = OutcomeCounts(sale_count=500, expired_count=500)
IMBALANCES = {
    "makes up 50.0% of the comparison instead of 20.0%": check_sample_ratio(500, 500, 0.2),
    "the same stock": describe_shared_inventory("customer"),
    "50.0% of the quotes with optimised prices are void": check_outcome_balance(
        OutcomeCounts(sale_count=500, void_count=500), NORMAL_ARM, 1
    ),
    "reports outcomes differently": check_outcome_balance(
        OutcomeCounts(sale_count=500, reported_no_sale_count=500), NORMAL_ARM, 1
    ),
    "900 closed quotes in the control group": check_outcome_balance(NORMAL_ARM, OutcomeCounts(expired_count=900), 1),
}
CASES = [
    *((each.alarm_kind, each.evidence, text) for text, each in IMBALANCES.items()),
    ("negative_lift", {"difference": -3, "low": -4, "high": -2}, "€3.00 less per customer"),
    ("silence", {"quotes": 1200}, "the last 1,200 quotes"),
    ("feedback_loss", {}, "too few quotes"),
    ("sales_drop", {"segment": "the holdout arm", "sales": 3, "expected_sales": 40}, "in the control group fell"),
    ("input_drift", {"field": "covariates.income", "factor": 0.01}, "income that your checkout sends is about 100"),
    ("input_drift", {"field": "revenue", "factor": 100}, "100 times as large as before"),
    ("revenue_mismatch", {"fraction": 0.9, "revenue_per_price": 0.8}, "90% of recent sales"),
    ("price_at_bound", {"bound": "maximum", "price": 50, "fraction": 0.7}, "your maximum, €50.00"),
    ("sale_rate_infeasible", {"min_sale_rate": 0.5, "max_sale_rate": 0.3}, "reach only 30.0%"),
    ("late_feedback", {"fraction": 0.6}, "60% of recent outcomes"),
    ("source_invalid", SourceProblem("", 29, 5000).evidence, "5,000 rows that were loaded earlier"),
    ("config_rejected", {}, "previous settings"),
    ("model", {}, "update of the prices failed"),
]


def build_message(kind, evidence, state, market=MARKET):
    fields = dict.fromkeys(("detail", "serving", "action"), "")
    alarm = Alarm(kind=kind, severity="critical", started_at=datetime.now(UTC), evidence=evidence, **fields)
    return build_alarm_message(alarm, market, state)


def test_every_alarm_kind_has_label_and_test_case():
    assert set(ALARM_LABELS) == {kind for kind, _, _ in CASES} == set(get_args(AlarmKind))


@pytest.mark.parametrize(("kind", "evidence", "expected_text"), CASES)
def test_text_states_evidence_without_api_terms(kind, evidence, expected_text):
    text = build_message(kind, evidence, MarketState()).text
    assert expected_text in text.finding
    api_terms = ("_", "POST", "policy", "baseline", "holdout", "feedback", "covariate", "lift", "config")
    assert [term for term in api_terms if term in " ".join(text)] == []
    assert text.acknowledgement or "acknowledge" not in text.action.lower()


def test_outage_without_baseline_price_names_margin():
    monitor = FeedbackMonitor(safeguard_margin=7.5, excluded_ranges=[ExcludedRange(0, None, 0, 0.1)])
    message = build_message("silence", {"quotes": 1}, MarketState(feedback_monitor=monitor))
    assert message.serving.endswith("the cost plus a typical margin of €7.50.")
