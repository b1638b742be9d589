"""Loads a market's file sources as observations, and resolves its covariates from them."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from tldp_core.arrays import IntArray
from tldp_core.observations import Observations
from tldp_pricing.config import Covariate, FileSource, Market
from tldp_pricing.config.conversion import compute_price_factor
from tldp_pricing.datasets.encoding import ColumnRoles, encode_covariates, read_observations
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.file_cache import FileCache
from tldp_pricing.datasets.inference import ColumnSample, resolve_covariate
from tldp_pricing.datasets.offer_columns import order_kept_rows, skip_invalid_sets, summarize_items
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.renamed_columns import map_renamed_columns
from tldp_pricing.datasets.row_filters import select_source_rows
from tldp_pricing.datasets.row_selection import RowSelection, SkippedRows
from tldp_pricing.errors import TldpError, format_suggestion
from tldp_pricing.source_items import SourceItems

MAX_SOURCE_BYTES = 500 * 10**6
"""The largest size of a source's encoded rows, which the store writes as one value."""
_MAX_SKIPS_IN_ERROR = 2
_MIN_CONCURRENT_ROWS = 50_000
"""Covariates are parsed concurrently if the sources have this many rows."""
_MAX_PARSER_THREADS = 4


@dataclass(frozen=True)
class LoadedSource:
    """The contents of one file source.

    Attributes:
        is_target_history: The source's `own` key.
        line_numbers: Each observation's entry in the `line_numbers` of its table.
        warnings: Messages about anomalies that do not prevent loading.
        items: The distinct items; None if the source has no `item_id`.
    """

    name: str
    is_target_history: bool
    observations: Observations
    skips: list[SkippedRows]
    line_numbers: IntArray
    warnings: list[str]
    items: SourceItems | None = None

    @property
    def skipped_row_count(self) -> int:
        return sum(skip.row_count for skip in self.skips)


class _PendingSource(NamedTuple):
    """A source whose prices and outcomes are read, and whose covariates are not yet encoded."""

    source: FileSource
    rows: RowSelection
    observations: Observations


def load_market(
    name: str, market: Market, file_cache: FileCache, known_covariates: Mapping[str, Covariate]
) -> tuple[Market, list[LoadedSource]]:
    """Return `market` with its covariates resolved, and the contents of each of its file sources.

    An incomplete covariate is resolved from `known_covariates` if possible, and otherwise from the files.
    Raises TldpError, prefixed with the market's `name` and the source or covariate, if either is unusable.
    """
    pending_sources = [
        _read_source(name, market, source, file_cache) for source in market.sources if isinstance(source, FileSource)
    ]

    def resolve_from_sources(covariate_name: str) -> Covariate:
        covariate = market.covariates[covariate_name]
        with prefix_errors(f"market {name!r}, covariate {covariate_name!r}"):
            samples = [] if covariate.is_resolved else _collect_samples(market, pending_sources, covariate_name)
            return resolve_covariate(covariate, samples, known_covariates.get(covariate_name))

    is_large = sum(len(pending.observations) for pending in pending_sources) >= _MIN_CONCURRENT_ROWS
    with ThreadPoolExecutor(min(pl.thread_pool_size(), _MAX_PARSER_THREADS)) as pool:
        resolved = (pool.map if is_large else map)(resolve_from_sources, market.covariates)
        covariates = dict(zip(market.covariates, resolved, strict=True))
    loaded_sources = []
    for pending in pending_sources:
        with _prefix_source_errors(name, pending.source):
            loaded_sources.append(_encode_source(market, covariates, pending))
    return market.model_copy(update={"covariates": covariates}), loaded_sources


def _prefix_source_errors(market_name: str, source: FileSource) -> AbstractContextManager[None]:
    return prefix_errors(f"market {market_name!r}, source {source.name!r}: {source.location}")


def _read_source(market_name: str, market: Market, source: FileSource, file_cache: FileCache) -> _PendingSource:
    with prefix_errors(f"market {market_name!r}, source {source.name!r}"):
        table = file_cache.load_source_table(source)
    with _prefix_source_errors(market_name, source):
        aliases = {each.renamed_from: name for name, each in market.covariates.items() if each.renamed_from}
        source = map_renamed_columns(source, table, aliases)
        rows = select_source_rows(source, table)
        _require_covariate_columns(market, source, table)
        roles = ColumnRoles.from_source(source, market)
        for column_name in roles.column_names:
            table.require_column(column_name)
        bounds = market.price.relative_bounds or market.price.bounds
        observations = read_observations(rows, roles, market.outcome, bounds, market.default_gross_cost)
    return _PendingSource(source, rows, observations)


def _require_covariate_columns(market: Market, source: FileSource, table: ParsedTable) -> None:
    for name, covariate in market.covariates.items():
        if name in source.columns:
            table.get_column(source.columns[name])  # Raises TldpError if the column is absent.
        elif not covariate.optional and not table.has_column(name):
            raise TldpError(
                f"there is no column for the covariate {name!r} ({format_suggestion(name, table.column_names)}); "
                "map it to a column in the source's columns, or set optional = true on the covariate"
            )
        if not covariate.optional:
            table.require_column(source.columns.get(name, name))


def _collect_samples(market: Market, pending_sources: list[_PendingSource], covariate_name: str) -> list[ColumnSample]:
    samples = []
    for source, rows, _ in pending_sources:
        column_name = source.columns.get(covariate_name, covariate_name)
        if rows.table.has_column(column_name):
            factor = compute_price_factor(market, source) if market.covariates[covariate_name].is_money else 1.0
            samples.append(ColumnSample(rows.table, column_name, rows.kept_indices, factor))
    return samples


def _validate_encoded_size(observations: Observations, row_count: int, covariate_count: int) -> None:
    row_bytes = sum(column[:1].nbytes for column in observations.get_columns().values())
    row_bytes += covariate_count * observations.covariates.itemsize
    if row_count * row_bytes > MAX_SOURCE_BYTES:
        raise TldpError(
            f"the source is over {MAX_SOURCE_BYTES // 10**6} MB when encoded; "
            f"set its max_rows below {MAX_SOURCE_BYTES // row_bytes:,}, or remove covariates"
        )


def _encode_source(market: Market, covariates: Mapping[str, Covariate], pending: _PendingSource) -> LoadedSource:
    source, rows, observations = pending
    _validate_encoded_size(observations, int(rows.keep_mask.sum()), len(covariates))
    declared_names = {name for name, covariate in market.covariates.items() if covariate.is_resolved}
    matrix = encode_covariates(rows, covariates, source.columns, declared_names, compute_price_factor(market, source))
    observations = replace(observations, covariates=matrix)
    if source.set_id:
        skip_invalid_sets(rows, observations, source.set_id)
    rows.require_majority_kept()
    kept_indices, items = order_kept_rows(rows, observations), None
    if source.item_id:
        items = summarize_items(rows.read_ids(source.item_id), observations.list_price, kept_indices)
    if rows.skips or (np.diff(kept_indices) < 0).any():
        observations = observations.select_rows(kept_indices)
    if market.outcome == "purchase" and observations.outcome.all():
        skip_summary = "".join(f"; {skip}" for skip in rows.skips[:_MAX_SKIPS_IN_ERROR])
        raise TldpError(
            f"every row is a sale{skip_summary}. The purchase probability cannot be estimated from sales alone: "
            'add the declined offers, or count sales per period and set outcome = "units"'
        )
    return LoadedSource(
        name=source.name,
        is_target_history=source.own,
        observations=observations,
        skips=rows.skips,
        line_numbers=rows.line_numbers[kept_indices],
        warnings=rows.warnings,
        items=items,
    )
