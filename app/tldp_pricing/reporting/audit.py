"""Audits: the mean price of each group of a market's quotes, and the causes of the gap between the groups."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json

from tldp_core.arrays import FloatArray
from tldp_core.explanation.groups import compare_groups
from tldp_core.random import sample_row_indices
from tldp_pricing.config.fields import format_value
from tldp_pricing.config.timezones import to_unix_time
from tldp_pricing.errors import TldpError, format_suggestion
from tldp_pricing.markets.definitions import MarketDefinition, read_market_definition
from tldp_pricing.markets.state import MarketState, read_market_state
from tldp_pricing.monitoring.value_groups import MAX_GROUPS, group_values
from tldp_pricing.reporting.explanations import ContributionKey, attribute_quotes, list_contributions
from tldp_pricing.reporting.records import find_candidate_ranges, to_min_timestamp
from tldp_pricing.schemas import Audit, AuditGroup
from tldp_pricing.store.bulk import split_into_chunks
from tldp_pricing.store.database import Store
from tldp_pricing.store.quote_samples import read_quotes_at
from tldp_pricing.store.quote_search import QuoteFilter
from tldp_pricing.store.quotes import QuoteRow

MAX_AUDITED_QUOTES = 50_000
"""A period with more quotes is sampled at random, which bounds the time of an audit."""
MIN_READER_GROUP_SIZE = 10
"""The read key gets no smaller group, because its value and mean price could be those of one customer."""
_MAX_AUDITED_VALUES = 1_000_000
"""The limit on the quotes times the covariates."""


def compute_audit(
    store: Store,
    market_id: int,
    group_by: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    min_group_size: int = 1,
) -> Audit:
    """Compare the quotes of `market_id` by the label or covariate `group_by`, omitting void and erased quotes.

    `since` (inclusive) and `until` (exclusive) bound the creation time; a naive time is in the market's time zone.
    Raises TldpError if `group_by` is unknown, or if `since` is after `until`.
    """
    with store.begin_read() as connection:
        _, state = read_market_state(connection, market_id)
        market = read_market_definition(connection, market_id, state)
        if group_by not in (names := [*market.labels, *market.covariates, *market.former_labels]):
            raise TldpError(
                f"group_by: {format_value(group_by)} is not a label or a covariate of this market; "
                + format_suggestion(group_by, names)
            )
        quote_filter = _create_filter(since, until, market.timezone)
        max_rows = min(MAX_AUDITED_QUOTES, _MAX_AUDITED_VALUES // max(len(market.covariates), 1))
        rows, sample_fraction = _sample_quotes(connection, market_id, state, quote_filter, max_rows)
        values, order = _assign_groups(rows, market, group_by)
        included = {value for value, count in Counter(values).most_common(MAX_GROUPS) if count >= min_group_size}
        group_indices = {value: index for index, value in enumerate(filter(included.__contains__, order))}
        rows = [row for row, value in zip(rows, values, strict=True) if value in included]
        audit = Audit(
            group_by=group_by,
            currency=market.currency,
            sample_fraction=sample_fraction,
            omitted_quote_count=len(values) - len(rows),
        )
        if not rows:
            return audit
        contributions = _collect_contributions(connection, rows, market)
    find_excluded_range = state.feedback_monitor.find_excluded_range
    outcomes = [np.nan if row.state == "open" or find_excluded_range(row.ordinal) else row.is_sale for row in rows]
    comparison = compare_groups(
        np.array([group_indices[value] for value in values if value in included]),
        np.array([row.price for row in rows]),
        np.array(outcomes, np.float64),
        np.column_stack(list(contributions.values())),
    )
    statistics = zip(group_indices, comparison.row_counts, comparison.mean_prices, comparison.sale_rates, strict=True)
    audit.groups = [
        AuditGroup(value=value, quote_count=count, mean_price=price, sale_rate=None if np.isnan(rate) else rate)
        for value, count, price, rate in statistics
    ]
    if len(audit.groups) > 1:
        highest, lowest = audit.groups[comparison.highest_group], audit.groups[comparison.lowest_group]
        audit.highest_group, audit.lowest_group = highest.value, lowest.value
        audit.gap = highest.mean_price - lowest.mean_price
        gaps = dict(zip(contributions, comparison.gap_contributions.tolist(), strict=True))
        audit.contributions = list_contributions(gaps, highest.mean_price)
    return audit


def _create_filter(since: datetime | None, until: datetime | None, timezone: str) -> QuoteFilter:
    # The offset from the Unix epoch applies the rounding of `to_min_timestamp` without a conversion that can overflow.
    rounding = to_min_timestamp(datetime.fromtimestamp(0, UTC))
    start, stop = (None if time is None else to_unix_time(time, timezone) + rounding for time in (since, until))
    if start is not None and stop is not None and start > stop:
        raise TldpError(f"since must not be after until, got {since} and {until}")
    return QuoteFilter(start, stop, {})


def _sample_quotes(
    connection: sa.Connection, market_id: int, state: MarketState, quote_filter: QuoteFilter, max_rows: int
) -> tuple[list[QuoteRow], float]:
    """Return the auditable quotes among at most `max_rows` random ones, and the fraction of quotes that was read."""
    retained = range(state.ledger.first_retained_ordinal, state.quote_count)
    ranges = list(find_candidate_ranges(connection, market_id, state, retained, quote_filter))[::-1]
    offsets = np.cumsum([0, *map(len, ranges)])
    indices = sample_row_indices(int(offsets[-1]), max_rows)
    range_indices = np.searchsorted(offsets, indices, side="right") - 1
    ordinals = np.array([each.start for each in ranges], np.int64)[range_indices] + indices - offsets[range_indices]
    since, until, _ = quote_filter
    rows = [
        row
        for chunk in split_into_chunks(ordinals.tolist())
        for row in read_quotes_at(connection, market_id, chunk)
        if row.covariates is not None
        and row.state != "void"
        and (since is None or row.created_at >= since)
        and (until is None or row.created_at < until)
    ]
    return rows, len(indices) / int(offsets[-1]) if len(indices) else 1.0


def _assign_groups(
    rows: Sequence[QuoteRow], market: MarketDefinition, name: str
) -> tuple[list[str | None], list[str | None]]:
    """Return the group of each of `rows`, which is None if it has no value for `name`, and all groups in order."""
    if (covariate := market.covariates.get(name)) is None:
        return group_values([from_json(row.labels or "{}").get(name) for row in rows])
    encoder = market.create_encoder()
    documents = [encoder.resolve_aliases(from_json(row.covariates or "{}")) for row in rows]
    if covariate.kind == "number":
        return group_values([_parse_number(document.get(name)) for document in documents])
    levels, index = covariate.levels or ("false", "true"), list(market.covariates).index(name)
    codes = (encoder.encode_stored({name: document.get(name)})[index] for document in documents)
    return [None if np.isnan(code) else levels[int(code)] for code in codes], [*levels, None]


def _parse_number(value: Any) -> float | None:
    """A request may send a number as a string, and an earlier definition may have given the covariate another type."""
    try:
        return float(value) if np.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _collect_contributions(
    connection: sa.Connection, rows: Sequence[QuoteRow], market: MarketDefinition
) -> dict[ContributionKey, FloatArray]:
    """Return columns that sum to the price of each of `rows`, less a constant, under the covariates' latest names."""
    columns: dict[ContributionKey, FloatArray] = defaultdict(lambda: np.zeros(len(rows)))
    aliases, overall_mean = market.covariate_aliases, np.mean([row.price for row in rows])
    for indices, mean_price, contributions in attribute_quotes(connection, rows):
        if mean_price is None:
            columns["adjustment", "unattributed"][indices] = [rows[index].price - overall_mean for index in indices]
            continue
        # Groups that were quoted at different times were priced by models with different mean prices.
        columns["adjustment", "model_version"][indices] = mean_price - overall_mean
        for (kind, name), values in contributions.items():
            columns[kind, aliases.get(name, name) if kind == "covariate" else name][indices] += values
    return columns
