"""Loading of the log and of the market's sources, with the log's rows removed from the sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tldp_core.arrays import IntArray
from tldp_core.observations import Observations, Source
from tldp_core.offers import compute_key
from tldp_pricing.config import FileSource, Market
from tldp_pricing.config.market import COMPATIBLE_MEASURES
from tldp_pricing.config.sources import MEASURES
from tldp_pricing.datasets import FileCache, LoadedSource, ParsedTable, load_market
from tldp_pricing.datasets.identifiers import parse_ids
from tldp_pricing.datasets.row_filters import select_source_rows
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.choice_sets import ChoiceSets, validate_choice_sets
from tldp_pricing.evaluation.price_rules import AllowedPrices, LimitValues, apply_price_rules, read_limit_values
from tldp_pricing.evaluation.replay.duplicate_rows import LoadedFile, find_duplicate_rows

MIN_LOG_ROWS = 20
MAX_LOG_ROWS = 1_000_000
_MAX_PRICE_SCALE = 1e15
_MAX_REPORTED_SKIP_REASONS = 2


@dataclass(frozen=True)
class SourceUsage:
    """How a replay uses one source. The serialization aliases are keys of `tldp replay --json`.

    Attributes:
        row_count: The number of rows that the service is trained on.
        duplicate_row_count: The number of the source's rows that are also in the log.
        exclusion_reason: Why the source is not used; None if it is used.
    """

    name: str
    row_count: Annotated[int, Field(serialization_alias="rows")]
    duplicate_row_count: Annotated[int, Field(serialization_alias="also_in_log")]
    exclusion_reason: Annotated[str | None, Field(serialization_alias="unused_because")] = None


@dataclass(frozen=True)
class ReplayInputs:
    """The data of a replay. `market` has resolved covariates, and `training_sources` contain no row of `log`.

    `log_source` is the config that read the log, `limit_values` has one entry per row of `log`, and `item_ids` has
    the id of each of its item keys.
    """

    market_name: str
    market: Market
    log_source: FileSource
    log: Observations
    skip_reasons: list[str]
    sources: list[SourceUsage]
    limit_values: LimitValues = field(default_factory=dict)
    item_ids: Mapping[int, str] = field(default_factory=dict)
    training_sources: list[Source] = field(default_factory=list)

    @cached_property
    def allowed_prices(self) -> AllowedPrices:
        return apply_price_rules(self.market, self.log, self.limit_values)


def build_log_source(
    path: Path, market: Market, file_cache: FileCache, overrides: Mapping[str, Any], where: Sequence[str] = ()
) -> FileSource:
    """Return a source config that reads the log at `path`, filtered by the `COL=VALUE` clauses in `where`.

    `overrides` holds source keys. A key that is absent or None defaults to the first file source of `market`.
    Raises TldpError if the resulting keys are incomplete or incompatible with `market`.
    """
    keys = {key: value for key, value in overrides.items() if value is not None}
    if template := next((source for source in market.sources if isinstance(source, FileSource)), None):
        keys = _infer_default_keys(template, path, file_cache, keys) | keys
    if "price" not in keys or not (measures := keys.keys() & set(MEASURES)):
        raise TldpError(
            "the market has no file source to take column names from; pass --price and --sold, --units or --revenue"
        )
    if not measures & set(compatible_measures := COMPATIBLE_MEASURES[market.outcome]):
        raise TldpError(f"a {market.outcome} market requires --{' or --'.join(compatible_measures)}")
    if market.cost == "request" and "cost" not in keys:
        raise TldpError('the market has cost = "request"; pass the name of the log\'s cost column with --cost')
    if market.outcome == "revenue" and "cost" in keys:
        raise TldpError("a revenue market has no cost; omit --cost")
    if not 0 < (price_scale := keys.get("price_scale", 1)) < _MAX_PRICE_SCALE:
        raise TldpError(f"--price-scale must be above 0 and below {_MAX_PRICE_SCALE:g}, got {price_scale:g}")
    return FileSource(name="the log", path=path.absolute(), where=_parse_filters(where), **keys)


def read_inputs(market_name: str, market: Market, log_source: FileSource, file_cache: FileCache) -> ReplayInputs:
    """Load `log_source` and the sources of `market`. Raises TldpError if a file is invalid or the log is unusable."""
    file_sources = [source for source in market.sources if isinstance(source, FileSource)]
    configs = [log_source, *file_sources]
    resolved_market, loaded_sources = load_market(
        market_name, market.model_copy(update={"sources": configs}), file_cache, {}
    )
    log_file, *source_files = (
        LoadedFile(
            loaded,
            file_cache.load_source_table(config),
            (file_cache.compute_source_digest(config), config.sheet),
        )
        for config, loaded in zip(configs, loaded_sources, strict=True)
    )
    validate_choice_sets(market, log_file.source.observations, log_source.location)
    _reject_partial_sets(log_source, log_file.table)
    row_indices, skip_reasons = _select_replayable_rows(market, log_file.source, log_source.path)
    log = log_file.source.observations.select_rows(row_indices)
    limit_values = read_limit_values(resolved_market, log_source, log_file.source, log_file.table)
    limit_values = {name: values[row_indices] for name, values in limit_values.items()}
    training_sources, usages = [], []
    for source_file in source_files:
        source = source_file.source
        sets = ChoiceSets.from_rows(source.observations)
        is_duplicate = sets.sum_by_row(find_duplicate_rows(source_file, log_file)) > 0
        rows, duplicate_count = source.observations.select_rows(~is_duplicate), int(is_duplicate.sum())
        if not len(rows) or (market.outcome == "purchase" and rows.outcome.all()):
            usages.append(SourceUsage(source.name, 0, duplicate_count, "no informative rows other than the log's"))
        else:
            usages.append(SourceUsage(source.name, len(rows), duplicate_count))
            training_sources.append(Source(source.name, rows, source.is_target_history))
    usages += [
        SourceUsage(source.name, 0, 0, "a replay does not read another market's quotes")
        for source in market.sources
        if not isinstance(source, FileSource)
    ]
    item_ids = {compute_key(each): each for each in log_file.source.items.ids} if log_file.source.items else {}
    replay_market = resolved_market.model_copy(update={"sources": market.sources})
    return ReplayInputs(
        market_name, replay_market, log_source, log, skip_reasons, usages, limit_values, item_ids, training_sources
    )


def _reject_partial_sets(log_source: FileSource, table: ParsedTable) -> None:
    """Raise TldpError if the row filter splits a choice set, whose omitted sale would then count as no purchase."""
    if not (log_source.set_id and log_source.where):
        return
    sets, row_indices = parse_ids(table, [log_source.set_id]), select_source_rows(log_source, table).row_indices
    split_codes = np.intersect1d(sets.codes[row_indices], np.delete(sets.codes, row_indices))
    if split_codes.max(initial=-1) >= 0:
        raise TldpError(
            f"--where selects only some rows of the choice set {sets.ids[split_codes[-1]]!r}, whose items compete; "
            "filter by a column that is equal in all rows of a set"
        )


def _infer_default_keys(
    template: FileSource, path: Path, file_cache: FileCache, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keys of `template` that apply to the log at `path`."""
    keys: dict[str, Any] = {"price": template.price}
    if file_cache.compute_source_digest(template) == file_cache.compute_digest(path):
        keys |= {"sheet": template.sheet, "decimal": template.decimal, "encoding": template.encoding}
        keys["date_order"] = template.date_order
        if template.price_scale != 1 and "price_scale" not in overrides:
            raise TldpError(
                f"source {template.name!r} reads this file with price_scale = {template.price_scale:g}; "
                "pass the scale of the log's rows with --price-scale (1 for no scaling)"
            )
    measure, outcome_column = template.measure
    if not overrides.keys() & set(MEASURES):
        keys[measure] = getattr(template, measure)
    merged_keys = keys | dict(overrides)
    if merged_keys.get(measure) == outcome_column:
        keys["row_type"] = template.row_type
    table = file_cache.load_table(
        path, merged_keys.get("sheet"), merged_keys.get("decimal"), merged_keys.get("encoding")
    )
    if template.cost and (table.has_column(template.cost) or "price" not in overrides):
        keys["cost"] = template.cost
    if template.item_id:
        keys["item_id"] = template.item_id
    for key in ("list_price", "timestamp", "set_id"):
        if (column_name := getattr(template, key)) and table.has_column(column_name):
            keys[key] = column_name
    keys["columns"] = {
        covariate: column
        for covariate, column in template.columns.items()
        if table.has_column(column) and not table.has_column(covariate)
    }
    return keys


def _parse_filters(where: Sequence[str]) -> dict[str, tuple[str, ...]]:
    filters: dict[str, tuple[str, ...]] = {}
    for clause in where:
        column, separator, value = clause.partition("=")
        if not (column and separator):
            raise TldpError(f"--where must have the form COL=VALUE, got {clause!r}")
        filters[column] = (*filters.get(column, ()), value)
    return filters


def _select_replayable_rows(market: Market, loaded_log: LoadedSource, path: Path) -> tuple[IntArray, list[str]]:
    """Return the indices of the rows that `market` can quote, and the reasons for which other rows were skipped."""
    log, skip_reasons = loaded_log.observations, [str(skip) for skip in loaded_log.skips]
    row_indices, allowed = np.arange(len(log)), apply_price_rules(market, log, {})
    is_unprofitable = ChoiceSets.from_rows(log).sum_by_row(allowed.min_index > allowed.max_index) > 0
    if is_unprofitable.any():
        cost_text = "the cost plus min_margin" if market.min_margin else "the cost"
        rows_text = f"{is_unprofitable.sum():,} rows" + (", counting whole choice sets" * (log.set_key is not None))
        skip_reasons.append(f"{cost_text} is above the market's highest price in {rows_text}")
        log, row_indices = log.select_rows(~is_unprofitable), row_indices[~is_unprofitable]
    if not MIN_LOG_ROWS <= len(log) <= MAX_LOG_ROWS:
        details = "".join(f" ({reason})" for reason in skip_reasons[:_MAX_REPORTED_SKIP_REASONS])
        raise TldpError(
            f"{path}: the log has {len(log):,} usable rows, but a replay requires {MIN_LOG_ROWS} to {MAX_LOG_ROWS:,}; "
            f"select other rows with --where{details}"
        )
    if not log.outcome.any() or (market.outcome == "purchase" and log.outcome.all()):
        raise TldpError(
            f"{path}: every offer has the same outcome, {log.outcome[0]:g}, so no price effect can be estimated; "
            "check the outcome column"
        )
    if market.outcome == "purchase" and ChoiceSets.from_rows(log).sum_by_set(log.outcome).all():
        raise TldpError(
            f"{path}: every choice set has a sale, so the effect of raising all prices cannot be estimated; "
            "add the sets from which nothing was bought"
        )
    return row_indices, skip_reasons
