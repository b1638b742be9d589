"""Prometheus metrics. Market metrics come from the store and agree across replicas; the others are per process."""

import os
import socket
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from tldp_pricing.monitoring.fixed_point import from_fixed_point
from tldp_pricing.reporting.alarms import list_alarms
from tldp_pricing.reporting.status import build_counts
from tldp_pricing.schemas import AlarmKind
from tldp_pricing.service import Service

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_ALARM_KINDS = get_args(AlarmKind)
_INITIAL_ROUTES = ("/quote", "/quote/batch", "/feedback", "/feedback/batch")
_INITIAL_STATUS_CODES = (200, 422, 500, 503)
"""These series start at 0, because Prometheus cannot compute an increase from a series that was absent."""


class MetricsResponse(Response):
    """A response in the Prometheus text exposition format."""

    media_type = CONTENT_TYPE_LATEST


class Metrics(Collector):
    """The metric registry of one process, and the collector of the metrics of `service`."""

    def __init__(self, service: Service) -> None:
        # Containers have different host names, but often the same process id.
        self._service, self._worker_id = service, f"{socket.gethostname()}:{os.getpid()}"
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            "tldp_request_seconds",
            "Request latency",
            ("route", "status", "worker"),
            registry=self._registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        # Cached, because `labels` validates its arguments and takes a lock on every call.
        self.get_latency_histogram = cache(
            lambda route, status_code: self._latency.labels(route, status_code, self._worker_id)
        )
        for route, status_code in product(_INITIAL_ROUTES, _INITIAL_STATUS_CODES):
            self.get_latency_histogram(route, status_code)
        self._process_collector = ProcessCollector(registry=None)
        self._registry.register(self)

    def render_text(self) -> bytes:
        """Return all metrics in the Prometheus text exposition format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_process_metrics()
        yield self._count_responses()
        yield from self._collect_market_metrics()

    def _count_responses(self) -> Metric:
        response_counts = Counter(dict.fromkeys(map(str, _INITIAL_STATUS_CODES), 0))
        for histogram in self._latency.collect():
            for sample in histogram.samples:
                if sample.name.endswith("_count"):
                    response_counts[sample.labels["status"]] += int(sample.value)
        family = CounterMetricFamily("tldp_responses", "Responses of all routes", labels=["status", "worker"])
        for status_code, count in response_counts.items():
            family.add_metric([status_code, self._worker_id], count)
        return family

    def _collect_process_metrics(self) -> Iterator[Metric]:
        for metric in self._process_collector.collect():
            metric.samples = [sample._replace(labels={"worker": self._worker_id}) for sample in metric.samples]
            yield metric
        service, scheduler = self._service, self._service.scheduler
        for family_type, name, help_text, value in (
            (GaugeMetricFamily, "tldp_ready", "1 while the store accepts writes", service.is_ready),
            (GaugeMetricFamily, "tldp_writes_waiting", "Rows queued for the store", service.writer.pending_row_count),
            (CounterMetricFamily, "tldp_refits", "Snapshots created", scheduler.completed_job_count),
            (CounterMetricFamily, "tldp_refit_failures", "Failed refits and rebuilds", scheduler.failed_job_count),
        ):
            family = family_type(name, help_text, labels=["worker"])
            family.add_metric([self._worker_id], value)
            yield family

    def _collect_market_metrics(self) -> Iterator[Metric]:
        quotes = CounterMetricFamily("tldp_quotes", "Quotes created", labels=["market"])
        quotes_by_state = GaugeMetricFamily("tldp_quotes_by_state", "Quotes by state", labels=["market", "state"])
        learned = GaugeMetricFamily("tldp_quotes_learned", "Closed quotes that are training data", labels=["market"])
        set_aside = GaugeMetricFamily("tldp_quotes_set_aside", "Quotes that an alarm excludes", labels=["market"])
        alarms = GaugeMetricFamily("tldp_alarm", "1 while an alarm is active", labels=["market", "kind"])
        critical_alarms = GaugeMetricFamily("tldp_critical_alarms", "Active critical alarms", labels=["market"])
        alarm_starts = GaugeMetricFamily(
            "tldp_alarm_start_time_seconds", "Unix time at which an active alarm started", labels=["market", "kind"]
        )
        revenue = GaugeMetricFamily("tldp_revenue", "Revenue reported", labels=["market"])
        profit = GaugeMetricFamily("tldp_profit", "Profit reported", labels=["market"])
        paused = GaugeMetricFamily("tldp_paused", "1 while paused", labels=["market"])
        model_lag = GaugeMetricFamily(
            "tldp_model_lag",
            "Closed quotes that this process's model has not been trained on",
            labels=["market", "worker"],
        )
        for runtime in self._service.markets.list_active_markets():
            state, name = runtime.state, runtime.name
            counts = build_counts(state).model_dump()
            quotes.add_metric([name], counts.pop("quotes"))
            learned.add_metric([name], counts.pop("learned"))
            set_aside.add_metric([name], counts.pop("set_aside"))
            for quote_state, count in counts.items():
                quotes_by_state.add_metric([name, quote_state], count)
            active_alarms = list_alarms(runtime, state)
            critical_alarms.add_metric([name], sum(alarm.severity == "critical" for alarm in active_alarms))
            for kind in _ALARM_KINDS:
                start_times = [alarm.started_at.timestamp() for alarm in active_alarms if alarm.kind == kind]
                alarms.add_metric([name, kind], bool(start_times))
                if start_times:
                    alarm_starts.add_metric([name, kind], min(start_times))
            revenue.add_metric([name], from_fixed_point(state.settled_totals.revenue))
            profit.add_metric([name], from_fixed_point(state.settled_totals.profit))
            paused.add_metric([name], state.is_paused)
            closed_count = state.quote_count - state.open_count
            trained_count = runtime.model.watermark if runtime.model else 0
            model_lag.add_metric([name, self._worker_id], max(closed_count - trained_count, 0))
        yield from (quotes, quotes_by_state, learned, set_aside, alarms, critical_alarms, alarm_starts)
        yield from (revenue, profit, paused, model_lag)
