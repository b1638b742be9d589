"""The list of markets. Only the requested page is read from the store; the order comes from in-process state."""

import math

from tldp_pricing.dashboard.alarm_messages import build_alarm_message
from tldp_pricing.dashboard.market_view import Context
from tldp_pricing.reporting.alarms import get_alarm_rank, list_alarms
from tldp_pricing.reporting.sale_rate import SaleCounts, compute_sale_rate, count_excluded_quotes
from tldp_pricing.reporting.search import filter_names
from tldp_pricing.reporting.status import read_market_statuses
from tldp_pricing.schemas import MarketStatus
from tldp_pricing.service import Service
from tldp_pricing.training.model_sync import MarketRuntime

PAGE_SIZE = 50
MAX_ALARM_NOTICES = 5


def build_context(service: Service, search_text: str, page_number: int) -> Context:
    """Return the variables of overview.html, for the markets whose name matches `search_text`.

    `page_number` starts at 1 and is clamped to the available pages.
    """
    runtimes = {runtime.name: runtime for runtime in service.markets.list_active_markets()}
    matches = [runtimes[name] for name in filter_names(list(runtimes), search_text)]
    alarms = sorted(
        ((runtime, alarm) for runtime in matches for alarm in list_alarms(runtime, runtime.state)),
        key=lambda entry: get_alarm_rank(entry[1]),
    )
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(runtime.name for runtime, _ in alarms))}
    matches.sort(key=lambda runtime: (ranks.get(runtime.name, len(ranks)), not runtime.state.is_paused, runtime.id))
    page_count = max(math.ceil(len(matches) / PAGE_SIZE), 1)
    page_number = min(page_number, page_count)
    page_runtimes = matches[(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE]
    statuses = read_market_statuses(service.store, [runtime for runtime in page_runtimes if runtime.model])
    return {
        "market_count": len(runtimes),
        "paused_count": sum(runtime.state.is_paused for runtime in runtimes.values()),
        "alarms": [
            (runtime.name, build_alarm_message(alarm, runtime.model.market if runtime.model else None, runtime.state))
            for runtime, alarm in alarms[:MAX_ALARM_NOTICES]
        ],
        "alarm_count": len(alarms),
        "rows": [(status, _read_sale_rate(service, runtimes[status.name], status)) for status in statuses],
        "rebuilding_markets": [runtime.name for runtime in page_runtimes if not runtime.model],
        "search_text": search_text,
        "page_number": page_number,
        "page_count": page_count,
    }


def _read_sale_rate(service: Service, runtime: MarketRuntime, status: MarketStatus) -> float | None:
    has_ranges = bool(runtime.state.feedback_monitor.excluded_ranges)
    excluded = count_excluded_quotes(service.store, runtime.id) if has_ranges else SaleCounts()
    return compute_sale_rate(SaleCounts(status.counts.quotes, status.sales), excluded)
