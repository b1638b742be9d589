"""A checkout that sends simulated traffic to the service in steps, and records the expected profit of each step."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.incidents.demand import (
    MarketSpec,
    Visit,
    compute_demand,
    compute_optimal_prices,
    sample_units,
    sample_visit_count,
    sample_visits,
)
from benchmarks.incidents.deployment import Deployment
from benchmarks.incidents.embedded_service import EmbeddedService
from tldp_pricing.errors import TldpError
from tldp_pricing.schemas import Ask, Feedback, Quote


class Report(NamedTuple):
    """The checkout's message about one quote: feedback, or a request to void the quote if `is_void`."""

    quote_id: str
    revenue: float
    units: int
    channel: str
    is_holdout: bool
    send_hour: float
    is_void: bool = False


class StepContext(NamedTuple):
    """The arguments of an incident's hooks. `rng` is separate from the traffic's, so all runs share their customers."""

    spec: MarketSpec
    rng: np.random.Generator
    hour: float
    repair_hour: float


@dataclass(frozen=True)
class Incident:
    """A deviation from healthy operation. The default values change nothing.

    Attributes:
        transform_visit: Returns the visit that replaces a customer's visit.
        sample_crawler_visits: Returns the additional requests of one step.
        transform_report: Returns the reports that are sent instead of a report that is due.
        charged_price: If set, the checkout charges every customer this price instead of the quoted one.
        deployment: The files with which the service is restarted.
        duration_hours: The time until the repair, if it differs from the benchmark's schedule.
    """

    transform_visit: Callable[[Visit, StepContext], Visit] = lambda visit, _: visit
    sample_crawler_visits: Callable[[StepContext], list[Visit]] = lambda _: []
    transform_report: Callable[[Report, StepContext], list[Report]] = lambda report, _: [report]
    charged_price: float | None = None
    deployment: Deployment = field(default_factory=Deployment)
    duration_hours: float | None = None


NO_INCIDENT = Incident()


class StepResult(NamedTuple):
    """The expected profits of one step, and the market's status at its end.

    Attributes:
        true_lift: The expected profit of the treatment arm since the first step, relative to the expected profit of
            the same customers at the prices that the holdout was charged.
    """

    quote_count: int
    profit: float
    optimal_profit: float
    true_lift: float
    verdict: str | None
    alarm_kinds: frozenset[str]

    @property
    def has_wrong_verdict(self) -> bool:
        return (self.verdict == "gain" and self.true_lift <= 0) or (self.verdict == "loss" and self.true_lift >= 0)


def compute_loss(steps: list[StepResult]) -> float:
    """Return the fraction of the optimal expected profit that was lost in `steps`."""
    return 1 - sum(step.profit for step in steps) / sum(step.optimal_profit for step in steps)


@dataclass
class Simulation:
    """The state of the checkout. A copy of it and of the service's directory continues the same run."""

    spec: MarketSpec
    deployment: Deployment = field(default_factory=Deployment)
    step_index: int = 0
    treatment_profit: float = 0.0
    counterfactual_profit: float = 0.0
    pending_reports: dict[int, list[Report]] = field(default_factory=lambda: defaultdict(list))
    """Reports by the index of the step in which they are due."""
    outgoing_reports: dict[int, list[Report]] = field(default_factory=lambda: defaultdict(list))
    """Reports that an incident has already transformed, by the index of the step in which they are sent."""

    @property
    def hour(self) -> float:
        return self.step_index * self.spec.step_hours

    def start_service(self, directory: Path) -> EmbeddedService:
        """Write the deployed files to `directory`, and start the service on the store there."""
        self.deployment.write_files(self.spec, directory)
        return EmbeddedService(directory, self.hour)

    def deploy_files(self, service: EmbeddedService, deployment: Deployment) -> bool:
        """Restart `service` with `deployment`. If it refuses to start, restore the previous files and return False."""
        if deployment == self.deployment:
            return True
        deployment.write_files(self.spec, service.directory)
        try:
            service.restart(self.hour)
        except TldpError:
            self.deployment.write_files(self.spec, service.directory)
            service.restart(self.hour)
            return False
        self.deployment = deployment
        return True

    def run_step(self, service: EmbeddedService, incident=NO_INCIDENT, repair_hour: float = 0.0) -> StepResult:
        """Quote one batch, send the reports that are due before the next step, and advance the clock to that step."""
        spec = self.spec
        rng, incident_rng = np.random.default_rng([spec.seed, self.step_index, *b"step"]).spawn(2)
        context = StepContext(spec, incident_rng, self.hour, repair_hour)
        hours = np.full(sample_visit_count(spec, rng, self.hour), self.hour)
        visits = sample_visits(spec, rng, hours, f"customer-{spec.seed}-{self.step_index}")
        visits = [incident.transform_visit(visit, context) for visit in visits]
        visits += incident.sample_crawler_visits(context)
        optimal_prices = compute_optimal_prices(spec, np.array([visit.valuation for visit in visits]))
        quotes = self._request_quotes(service, visits, optimal_prices, incident_rng.permutation(len(visits)))
        prices = np.array([incident.charged_price or quote.price for quote in quotes])
        self._queue_reports(rng, visits, quotes, prices)
        self._send_reports(service, incident, context)
        self.step_index += 1
        service.advance_clock(self.hour)

        def compute_profits(charged_prices):
            return (charged_prices - spec.cost) * compute_demand(visits, charged_prices)

        profits = compute_profits(prices)
        if spec.holdout:
            baselines = optimal_prices if spec.has_informed_baseline else self.deployment.get_baseline_price(spec)
            is_treated = np.array([quote.reason != "holdout" for quote in quotes], bool)
            self.treatment_profit += float(profits[is_treated].sum())
            self.counterfactual_profit += float(compute_profits(incident.charged_price or baselines)[is_treated].sum())
        status = service.read_status(self.deployment.market_name)
        return StepResult(
            quote_count=len(visits),
            profit=float(profits.sum()),
            optimal_profit=float(compute_profits(optimal_prices).sum()),
            true_lift=(self.treatment_profit - self.counterfactual_profit) / (abs(self.counterfactual_profit) or 1),
            verdict=status.lift and status.lift.verdict,
            alarm_kinds=frozenset(alarm.kind for alarm in status.alarms),
        )

    def _request_quotes(self, service: EmbeddedService, visits: list[Visit], optimal_prices, order) -> list[Quote]:
        """Return one quote per visit. The requests are sent in `order`, which interleaves crawlers and customers."""
        get_name = self.deployment.get_covariate_name
        requests = [
            Ask(
                market=self.deployment.market_name,
                quote_id=f"quote-{self.step_index}-{index}",
                customer_id=visits[index].customer_id,
                covariates={get_name(name): value for name, value in visits[index].covariates.items()},
                baseline_price=round(float(optimal_prices[index]), 2) if self.spec.has_informed_baseline else None,
            )
            for index in order.tolist()
        ]
        quotes = service.create_quotes(requests)
        return [quotes[index] for index in np.argsort(order)]

    def _queue_reports(self, rng, visits: list[Visit], quotes: list[Quote], prices) -> None:
        spec, count = self.spec, len(visits)
        units = sample_units(spec, rng, compute_demand(visits, prices))
        discounts = (rng.random(count) < spec.coupon_fraction) * rng.uniform(0.1, 0.25, count)
        revenues = (units * prices * (1 - discounts)).round(2)
        # Most buyers decide early, whereas a no-sale outcome is known only when the checkout's session times out.
        send_hours = self.hour + spec.max_delay_hours * np.where(units > 0, rng.random(count) ** 2, 1)
        for visit, quote, revenue, unit_count, send_hour in zip(
            visits, quotes, revenues.tolist(), units.tolist(), send_hours.tolist(), strict=True
        ):
            if unit_count or (spec.has_complete_feedback and not visit.is_crawler):
                channel, is_holdout = visit.covariates["channel"], quote.reason == "holdout"
                report = Report(quote.quote_id, revenue, unit_count, channel, is_holdout, send_hour)
                self.pending_reports[int(send_hour // spec.step_hours)].append(report)

    def _send_reports(self, service: EmbeddedService, incident: Incident, context: StepContext) -> None:
        for due_report in self.pending_reports.pop(self.step_index, []):
            for report in incident.transform_report(due_report, context):
                self.outgoing_reports[int(report.send_hour // self.spec.step_hours)].append(report)
        reports = self.outgoing_reports.pop(self.step_index, [])
        has_units = self.spec.outcome == "units"
        service.send_feedback(
            [
                Feedback(quote_id=report.quote_id, revenue=report.revenue, units=report.units if has_units else None)
                for report in reports
                if not report.is_void
            ]
        )
        service.void_quotes([report.quote_id for report in reports if report.is_void])
