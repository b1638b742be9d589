"""The markets, traffic levels and incidents of the benchmark."""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from benchmarks.incidents.demand import HOURS_PER_DAY, MarketSpec, sample_visits
from benchmarks.incidents.deployment import Deployment
from benchmarks.incidents.simulation import Incident
from tldp_pricing.monitoring.holdout import is_held_out


class Schedule(NamedTuple):
    """The phases of a run. They are shorter at higher traffic, which bounds the CPU time."""

    steps_per_day: int
    healthy_days: int
    incident_days: int
    recovery_days: int


SCHEDULES = {100: Schedule(3, 21, 10, 4), 500: Schedule(4, 10, 5, 2), 2500: Schedule(8, 4, 2, 1)}
"""The schedule for each traffic level, in quotes per day."""

_ZERO_LIFT_MARKET = MarketSpec(heterogeneity=0.1, baseline_ratio=1.0)
MARKETS = {
    # The baseline is 15% below the optimal price for the mean customer, so the true lift is positive.
    "sales": MarketSpec(),
    "complete": MarketSpec(has_complete_feedback=True),
    "slow": MarketSpec(window_hours=48, max_delay_hours=36),
    # The baseline is almost optimal, so the true lift is near zero, and usually slightly negative.
    "zero_lift": _ZERO_LIFT_MARKET,
    "void": replace(_ZERO_LIFT_MARKET, has_complete_feedback=True, silence="void"),
    # The baseline uses information that the policy lacks, so the true lift is negative.
    "negative_lift": MarketSpec(hidden_effect=2.5, has_informed_baseline=True, has_complete_feedback=True),
}


def drop_reports(is_dropped) -> Incident:
    """Return an incident that loses each report for which `is_dropped(report, rng)` is true."""
    return Incident(transform_report=lambda report, context: [] if is_dropped(report, context.rng) else [report])


def drop_report_fraction(fraction: float) -> Incident:
    return drop_reports(lambda _, rng: rng.random() < fraction)


def scale_revenue(factor: float) -> Incident:
    """Return an incident that multiplies the reported revenue by `factor`. The true revenue does not change."""
    return Incident(transform_report=lambda report, _: [report._replace(revenue=report.revenue * factor)])


def scale_basket(factor: float) -> Incident:
    def transform_visit(visit, _):
        return replace(visit, covariates=visit.covariates | {"basket": visit.covariates["basket"] * factor})

    return Incident(transform_visit=transform_visit)


def find_customer_id(prefix: str, holdout: float, *, is_holdout: bool) -> str:
    """Return the first id that starts with `prefix` and is assigned to the arm given by `is_holdout`."""
    customer_ids = (f"{prefix}-{index}" for index in count())
    return next(customer_id for customer_id in customer_ids if is_held_out(customer_id, holdout) == is_holdout)


def add_crawler(traffic_ratio: float, *, identity: str, is_holdout: bool = False, is_nightly: bool = False) -> Incident:
    """Return an incident with requests that never result in a sale or in feedback.

    Args:
        traffic_ratio: The crawler's requests per day divided by the customers' requests per day.
        identity: "fixed" for one id, "anonymous" for none, "rotating" for a new id per request, and "rotating_in_arm"
            for new ids that are all in one arm.
        is_holdout: The arm, if `identity` is "fixed" or "rotating_in_arm".
        is_nightly: All of a day's requests arrive in its first step.
    """

    def sample_crawler_visits(context):
        spec = context.spec
        if is_nightly and context.hour % HOURS_PER_DAY:
            return []
        request_count = round(traffic_ratio * spec.quotes_per_day / (1 if is_nightly else spec.steps_per_day))
        visits = sample_visits(spec, context.rng, np.full(request_count, context.hour), f"crawler-{context.hour}")
        for visit in visits:
            visit.conversion, visit.is_crawler = 0.0, True
            if identity == "anonymous":
                visit.customer_id = None
            elif identity != "rotating":
                prefix = "crawler" if identity == "fixed" else visit.customer_id
                visit.customer_id = find_customer_id(prefix, spec.holdout, is_holdout=is_holdout)
        return visits

    return Incident(sample_crawler_visits=sample_crawler_visits)


def share_guest_id(visit, context):
    return replace(visit, customer_id="guest") if context.rng.random() < 0.4 else visit


def delay_until_repair(report, context):
    return [report._replace(send_hour=context.repair_hour)]


def delay_until_midnight(report, context):
    return [report._replace(send_hour=(context.hour // HOURS_PER_DAY + 1) * HOURS_PER_DAY)]


def duplicate_report(report, context):
    return [report, report, report._replace(send_hour=context.hour + context.spec.step_hours)]


def void_holdout_no_sale(report, context):
    return [report._replace(is_void=report.is_holdout and not report.units and context.rng.random() < 0.6)]


def lower_valuation(visit, _):
    return replace(visit, valuation=0.65 * visit.valuation)


def stop_half_of_buyers(visit, context):
    return replace(visit, conversion=0.0) if context.rng.random() < 0.5 else visit


_OUTAGE = drop_report_fraction(1)
INCIDENTS: dict[str, tuple[Incident, tuple[str, ...]]] = {
    "outage": (_OUTAGE, ("sales", "complete", "slow", "void")),
    "outage_within_window": (replace(_OUTAGE, duration_hours=36), ("slow",)),
    "outage_with_resend": (Incident(transform_report=delay_until_repair), ("sales", "negative_lift")),
    "loss_30_percent": (drop_report_fraction(0.3), ("sales", "complete")),
    "loss_60_percent": (drop_report_fraction(0.6), ("sales", "complete")),
    "loss_90_percent": (drop_report_fraction(0.9), ("sales", "slow", "negative_lift")),
    "channel_lost": (drop_reports(lambda report, _: report.channel == "app"), ("sales", "complete")),
    "holdout_lost": (drop_reports(lambda report, _: report.is_holdout), ("zero_lift", "negative_lift")),
    "treatment_lost": (drop_reports(lambda report, _: not report.is_holdout), ("sales", "complete")),
    "only_no_sales": (drop_reports(lambda report, _: report.units > 0), ("complete",)),
    "only_payments": (drop_reports(lambda report, _: report.units == 0), ("void",)),
    "holdout_no_sales_voided": (Incident(transform_report=void_holdout_no_sale), ("complete", "void")),
    "duplicates": (Incident(transform_report=duplicate_report), ("zero_lift",)),
    "late_feedback": (Incident(transform_report=delay_until_midnight, duration_hours=48), ("sales",)),
    "revenue_zero": (scale_revenue(0), ("sales", "complete")),
    "revenue_times_100": (scale_revenue(100), ("sales", "negative_lift")),
    "revenue_divided_by_100": (scale_revenue(0.01), ("complete", "zero_lift")),
    "revenue_net_of_tax": (scale_revenue(1 / 1.2), ("sales", "negative_lift")),
    "covariate_times_100": (scale_basket(100), ("sales",)),
    "covariate_divided_by_100": (scale_basket(0.01), ("complete",)),
    "quote_ignored": (Incident(charged_price=25.0), ("sales", "negative_lift")),
    "crawler_one_id": (add_crawler(0.5, identity="fixed"), ("sales",)),
    "crawler_one_id_in_holdout": (add_crawler(0.5, identity="fixed", is_holdout=True), ("zero_lift",)),
    "crawler_nightly": (add_crawler(1, identity="fixed", is_nightly=True), ("complete",)),
    "crawler_anonymous": (add_crawler(1, identity="anonymous"), ("sales",)),
    "crawler_rotating_ids": (add_crawler(0.5, identity="rotating", is_nightly=True), ("zero_lift",)),
    "crawler_in_holdout": (add_crawler(0.1, identity="rotating_in_arm", is_holdout=True), ("negative_lift",)),
    "crawler_in_treatment": (add_crawler(0.5, identity="rotating_in_arm"), ("sales",)),
    "shared_guest_id": (Incident(transform_visit=share_guest_id), ("sales", "negative_lift")),
    "baseline_divided_by_10": (Incident(deployment=Deployment(baseline_factor=0.1)), ("sales",)),
    "baseline_times_10": (Incident(deployment=Deployment(baseline_factor=10)), ("zero_lift",)),
    "market_renamed": (Incident(deployment=Deployment(market_name="store")), ("sales",)),
    "covariate_renamed": (Incident(deployment=Deployment(renamed_covariates={"basket": "cart"})), ("complete",)),
    "source_truncated": (Incident(deployment=Deployment(source_fraction=0.01)), ("sales",)),
    "source_missing": (Incident(deployment=Deployment(source_fraction=None)), ("complete",)),
    "range_minimum_too_high": (Incident(deployment=Deployment(price_range=(20, 40))), ("sales",)),
    "range_too_narrow": (Incident(deployment=Deployment(price_range=(15, 16))), ("sales",)),
    # Controls: the demand really changes, and the loss is relative to the new optimum.
    "valuations_fall": (Incident(transform_visit=lower_valuation), ("sales", "complete")),
    "half_stop_buying": (Incident(transform_visit=stop_half_of_buyers), ("sales", "complete")),
}
"""Each incident, and the names of the markets in which it runs."""
