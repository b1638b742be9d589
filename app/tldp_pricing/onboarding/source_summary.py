"""The statistics of one source that `tldp check` reports."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np

from tldp_core.observations import Observations
from tldp_pricing.datasets import LoadedSource, SkippedRows
from tldp_pricing.datasets.date_formats import SECONDS_PER_DAY


class ItemSummary(NamedTuple):
    """The items that have a usable row. `single_price_count` of them were offered at only one price."""

    item_count: int
    median_row_count: int
    single_price_count: int


class TimeSummary(NamedTuple):
    """The period that the dated rows cover, on the market's calendar. `day_count` counts the days that have a row."""

    first_date: date
    last_date: date
    day_count: int
    undated_row_count: int


@dataclass(frozen=True, kw_only=True)
class SourceSummary:
    """Statistics of one file source. `sale_rate` is the fraction of its rows with a positive outcome."""

    name: str
    row_count: int
    skipped_row_count: int
    skips: list[SkippedRows]
    sale_rate: float
    min_price: float
    max_price: float
    items: ItemSummary | None
    time: TimeSummary | None


def summarize_source(source: LoadedSource) -> SourceSummary:
    """Return the statistics of `source`, which must have a row."""
    observations = source.observations
    return SourceSummary(
        name=source.name,
        row_count=len(observations),
        skipped_row_count=source.skipped_row_count,
        skips=source.skips,
        sale_rate=float(np.mean(observations.outcome > 0)),
        min_price=float(observations.price.min()),
        max_price=float(observations.price.max()),
        items=_summarize_items(observations),
        time=_summarize_time(observations),
    )


def _summarize_items(observations: Observations) -> ItemSummary | None:
    if observations.item_key is None:
        return None
    _, first_indices, codes, row_counts = np.unique_all(observations.item_key)
    other_price_counts = np.bincount(codes, observations.price != observations.price[first_indices][codes])
    return ItemSummary(len(row_counts), int(np.median(row_counts)), int(np.sum(other_price_counts == 0)))


def _summarize_time(observations: Observations) -> TimeSummary | None:
    if observations.local_time is None or (is_undated := np.isnan(observations.local_time)).all():
        return None
    days = np.unique(observations.local_time[~is_undated] // SECONDS_PER_DAY)
    first_date, last_date = (datetime.fromtimestamp(day * SECONDS_PER_DAY, UTC).date() for day in days[[0, -1]])
    return TimeSummary(first_date, last_date, len(days), int(is_undated.sum()))
