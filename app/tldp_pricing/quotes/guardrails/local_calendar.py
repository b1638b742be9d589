"""The local days of quotes, and their factors in the market's `SalesCalendar`."""

from collections.abc import Sequence

import numpy as np

from tldp_pricing.config.timezones import to_local_times
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.monitoring.sales_calendar import DAY_SECONDS
from tldp_pricing.store.quotes import QuoteRow


def list_calendar_factors(market: LockedMarket, rows: Sequence[QuoteRow]) -> list[float]:
    """Return the calendar's factor for each of `rows`, at the time that its price applies to."""
    local_times = _to_local_times(market, [row.effective_at or row.created_at for row in rows])
    return list(map(market.state.detectors.calendar.compute_factor, local_times))


def list_local_days(market: LockedMarket, rows: Sequence[QuoteRow]) -> list[int]:
    """Return the local day on which each of `rows` was created, in days since 1970."""
    return [int(time // DAY_SECONDS) for time in _to_local_times(market, [row.created_at for row in rows])]


def _to_local_times(market: LockedMarket, unix_times: list[float]) -> list[float]:
    return list(to_local_times(np.array(unix_times, np.float64), market.definition.timezone).tolist())
