"""The data that every page of one market shares."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo

from tldp_pricing.dashboard.alarm_messages import build_alarm_message
from tldp_pricing.errors import ForbiddenError
from tldp_pricing.markets.state import MarketState, read_market_state
from tldp_pricing.reporting.period_report import build_report
from tldp_pricing.reporting.records import list_records
from tldp_pricing.reporting.sale_rate import SaleCounts, compute_sale_rate, count_excluded_quotes
from tldp_pricing.reporting.status import read_market_statuses
from tldp_pricing.schemas import MarketStatus, Record, Report, ReportTotals
from tldp_pricing.service import Service
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.model_sync import MarketRuntime

PERIOD_DAY_COUNTS = {f"{day_count} days": day_count for day_count in (7, 30, 90)}
_MAX_INTEGER_DIGITS = 15

Context = dict[str, object]


@dataclass(frozen=True)
class MarketView:
    """One request for a page of a market. `now` is in the market's time zone.

    A page may show individual quotes, or values from them, only if `is_admin`.
    """

    service: Service
    runtime: MarketRuntime
    model: LoadedPolicy
    status: MarketStatus
    state: MarketState
    now: datetime
    query: Mapping[str, str]
    is_admin: bool

    @classmethod
    def load_market(cls, service: Service, market_name: str, query: Mapping[str, str], *, is_admin: bool) -> Self:
        """Raises `NotFoundError` for an unknown `market_name`, and `UnavailableError` if it has no model."""
        runtime = service.markets.get_market(market_name)
        model = runtime.get_model()
        (status,) = read_market_statuses(service.store, [runtime])
        with service.store.begin_read() as connection:
            now = datetime.fromtimestamp(service.store.get_time(connection), ZoneInfo(model.market.timezone))
            _, state = read_market_state(connection, runtime.id)
        return cls(service, runtime, model, status, state, now, query, is_admin)

    @property
    def since(self) -> date | None:
        """The first local day of the period in the query parameter `last`, which includes today; None for all time."""
        day_count = PERIOD_DAY_COUNTS.get(self.query.get("last", ""))
        return self.now.date() - timedelta(days=day_count - 1) if day_count else None

    @property
    def start_time(self) -> datetime | None:
        """The local midnight at which `since` starts."""
        return datetime.combine(self.since, datetime.min.time(), self.now.tzinfo) if self.since else None

    def build_report(self, group_by: str, since: date | None, until: date | None = None) -> Report:
        """Return the API's report for these arguments. `until` is exclusive."""
        return build_report(
            self.service.store,
            self.service.ledger_worker.aggregator,
            self.runtime,
            group_by,
            since=since.isoformat() if since else None,
            until=until.isoformat() if until else None,
        )

    def check_quote_access(self) -> None:
        """Raise `ForbiddenError` for the read key, to which the API returns no individual quote either."""
        if not self.is_admin:
            raise ForbiddenError("Individual quotes identify customers, so only the admin key can see them.")

    def list_latest_quotes(
        self, max_count: int, *, item_id: str | None = None, since: datetime | None = None
    ) -> list[Record]:
        """Return up to `max_count` quotes, newest first. The read key gets none."""
        if not self.is_admin:
            return []
        return list_records(self.service.store, self.runtime.id, max_count, item_id=item_id, since=since).quotes

    def build_totals_context(self, totals: ReportTotals, item_id: str | None = None) -> Context:
        """Return the variables of the macro render_totals. `totals` covers the period, and `item_id` if it is given."""
        excluded = SaleCounts()
        if self.state.feedback_monitor.excluded_ranges:
            # The period ends now, so its quotes are the market's latest.
            quote_count = self.build_report("reason", self.since).total.quote_count if self.since else None
            excluded = count_excluded_quotes(self.service.store, self.runtime.id, quote_count, item_id)
        sale_rate = compute_sale_rate(SaleCounts(totals.quote_count, totals.sale_count), excluded)
        return {"totals": totals, "sale_rate": sale_rate, "excluded_quote_count": excluded.quote_count}

    def build_context(self) -> Context:
        """Return the variables of market_base.html."""
        market = self.model.market
        return {
            "market": market,
            "status": self.status,
            "alarm_messages": [build_alarm_message(alarm, market, self.state) for alarm in self.status.alarms],
            "currency": market.currency,
            "timezone": market.timezone,
            "periods": PERIOD_DAY_COUNTS,
            "period": self.query["last"] if self.since else "",
        }


def get_search_text(query: Mapping[str, str], name: str = "find") -> str:
    """Return the parameter `name` of `query` without surrounding spaces or NUL, which PostgreSQL rejects."""
    return query.get(name, "").replace("\0", " ").strip()


def get_integer(query: Mapping[str, str], name: str) -> int | None:
    """Return the parameter `name` of `query`, or None unless it is a non-negative integer."""
    text = query.get(name, "")
    return int(text[:_MAX_INTEGER_DIGITS]) if text.isdecimal() else None
