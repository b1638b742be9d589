"""Infers the contents of an initial config from a history file."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.observations import Observations, OutcomeType
from tldp_pricing.config import FileSource, Market, Prices
from tldp_pricing.config.fields import CONTROL_CHARACTERS, MAX_NAME_LENGTH
from tldp_pricing.config.root import MAX_MARKETS
from tldp_pricing.config.text import normalize_text
from tldp_pricing.datasets import (
    CategoricalColumn,
    ColumnRoles,
    FileCache,
    ParsedTable,
    RowSelection,
    SkippedRows,
    find_column,
    load_market,
    read_observations,
)
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.identifiers import parse_ids
from tldp_pricing.datasets.inference import get_natural_sort_key
from tldp_pricing.datasets.row_filters import select_source_rows
from tldp_pricing.errors import TldpError
from tldp_pricing.onboarding.covariate_selection import ColumnAssessment, assess_columns, get_selected_covariates
from tldp_pricing.onboarding.currency_columns import find_currency_column, get_currency_code, list_currencies
from tldp_pricing.onboarding.name_rules import is_money_amount
from tldp_pricing.onboarding.price_inference import (
    group_price_tiers,
    infer_baseline_price,
    infer_cost,
    infer_price_range,
    infer_relative_range,
)
from tldp_pricing.onboarding.role_detection import (
    DetectedColumn,
    detect_item_column,
    detect_list_price_column,
    detect_timestamp_column,
)
from tldp_pricing.source_items import compute_typical_prices

MAX_TOTAL_POOLED_ROWS = 5_000_000
"""Each market stores its own copy of the other markets' rows. Above this total, each copy is a sample."""
MIN_POOLED_SAMPLE_ROWS = 1_000
_MIN_ZERO_OUTCOME_FRACTION = 0.2
"""With at most this fraction of zero outcomes, missing feedback is more likely a lost report than a zero."""
_UNIT_COUNT_TOLERANCE = 0.01
_MIN_SINGLE_UNIT_FRACTION = 0.99
_MIN_INTEGER_UNITS_FRACTION = 0.9
_NAME_SUFFIX_LENGTH = 10
"""The characters reserved for the numeric suffix that makes a market name unique."""


@dataclass
class MarketDraft:
    """One market of a `ConfigDraft`. `comments` are written under its header."""

    name: str
    price: Prices
    cost: float | Literal["request"]
    baseline_price: float | None
    sources: list[FileSource]
    currency: str | None = None
    comments: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ConfigDraft:
    """The inferred settings for the file of `source`. `observations` has its usable rows, without covariates.

    `detected_columns` has the columns that were assigned a role automatically, by source key.
    """

    source: FileSource
    outcome_type: OutcomeType
    observations: Observations
    skips: list[SkippedRows]
    assessments: list[ColumnAssessment]
    markets: list[MarketDraft]
    currency_column: str | None = None
    currencies: list[str] = field(default_factory=list)
    detected_columns: dict[str, DetectedColumn] = field(default_factory=dict)
    example_item_id: str | None = None

    @property
    def default_outcome(self) -> Literal["no_sale", "void"]:
        """The value of the config key `silence`."""
        has_frequent_zeros = np.mean(self.observations.outcome == 0) > _MIN_ZERO_OUTCOME_FRACTION
        return "no_sale" if self.outcome_type == "purchase" or has_frequent_zeros else "void"


def build_config_draft(
    source: FileSource, market_column: str | None, undetected_keys: Collection[str] = ()
) -> ConfigDraft:
    """Infer a config from the file of `source`, with one market, or one for each value of `market_column`.

    Rows in different currencies always belong to different markets. The source keys `timestamp`, `item_id` and
    `list_price` are detected, unless they are set or in `undetected_keys`.

    Raises TldpError if the file is unreadable, a column is absent or has two roles, or no source is usable.
    """
    file_cache = FileCache()
    table = file_cache.load_source_table(source)
    with prefix_errors(source.path):
        source, detected_columns = _detect_roles(table, source, market_column, undetected_keys)
        roles = ColumnRoles.from_source(source)
        role_columns = _find_role_columns(table, roles, market_column)
        outcome_type = infer_outcome_type(table, roles)
        rows = select_source_rows(source, table)
        observations = read_observations(rows, roles, outcome_type).select_rows(rows.keep_mask)
        # The market column can be the currency column.
        currency_column = find_currency_column(table, role_columns[:-1] if market_column else role_columns)
        currencies = list_currencies(table, currency_column, rows.kept_indices) if currency_column else []
        if currency_column and len(currencies) > 1:
            is_blank = table.parse_categories(currency_column).codes[rows.row_indices] < 0
            observations = observations.select_rows(~is_blank[rows.keep_mask])
            rows.skip_rows(is_blank, f"{currency_column} is blank", "add the missing currencies")
            markets = _split_currencies(source, currency_column, market_column, rows, observations)
        else:
            currency = get_currency_code(currencies[0]) if currencies else None
            labels = table.parse_categories(market_column).select_rows(rows.kept_indices) if market_column else None
            markets = _draft_markets(
                source.model_copy(update={"currency": currency}), market_column, labels, observations
            )
    markets.sort(key=lambda market: get_natural_sort_key(market.name))
    _assign_unique_names(markets)
    example_item_id = None
    if source.item_id:
        example_item_id = parse_ids(table, source.item_id, rows.kept_indices[:1]).ids[0]
    excluded_columns = [*role_columns, currency_column] if currency_column else role_columns
    assessments = assess_columns(table, excluded_columns, rows.kept_indices, observations)
    draft = ConfigDraft(
        source=source,
        outcome_type=outcome_type,
        observations=observations,
        skips=rows.skips,
        assessments=[_mark_money_covariate(assessment, len(currencies)) for assessment in assessments],
        markets=markets,
        currency_column=currency_column,
        currencies=currencies,
        detected_columns=detected_columns,
        example_item_id=example_item_id,
    )
    _remove_unusable_sources(draft, file_cache)
    return draft


def _detect_roles(
    table: ParsedTable, source: FileSource, market_column: str | None, undetected_keys: Collection[str]
) -> tuple[FileSource, dict[str, DetectedColumn]]:
    """Return `source` with the detected columns, and those columns by source key."""
    used_columns = _find_role_columns(table, ColumnRoles.from_source(source), market_column)
    detectors: dict[str, Callable[[], DetectedColumn | None]] = {
        "timestamp": lambda: detect_timestamp_column(table, used_columns, source.date_order),
        "item_id": lambda: detect_item_column(table, used_columns, table.parse_numbers(source.price), market_column),
        "list_price": lambda: detect_list_price_column(table, used_columns) if source.item_id else None,
    }
    detected_columns = {}
    for key, detect_column in detectors.items():
        if not getattr(source, key) and key not in undetected_keys and (column := detect_column()):
            detected_columns[key] = column
            used_columns.append(column.name)
            source = source.model_copy(update={key: (column.name,) if key == "item_id" else column.name})
    return source, detected_columns


def _find_role_columns(table: ParsedTable, roles: ColumnRoles, market_column: str | None) -> list[str]:
    columns = [find_column(table.frame, name) for name in (*roles.column_names, market_column) if name]
    for column in columns:
        if columns.count(column) > 1:
            raise TldpError(f"column {column!r} is passed to two options; pass a different column to each")
    return columns


def infer_outcome_type(table: ParsedTable, roles: ColumnRoles) -> OutcomeType:
    """Return the most informative outcome type that the outcome column of `roles` supports.

    Revenue that is either the price or 0 is `purchase`. Integer multiples of the price, or revenue with a cost column,
    are `units`.
    """
    if roles.measure != "revenue":
        return "purchase" if roles.measure == "sold" else "units"
    prices, revenue = table.parse_numbers(roles.price), table.parse_numbers(roles.outcome)
    is_sale = (prices > 0) & (np.abs(revenue) > 0)
    units = revenue[is_sale] / prices[is_sale]
    is_single_unit = np.abs(units - 1) < _UNIT_COUNT_TOLERANCE
    if _compute_true_fraction(is_single_unit) >= _MIN_SINGLE_UNIT_FRACTION and (revenue == 0).any():
        return "purchase"
    is_positive_integer = (np.abs(units - units.round()) < _UNIT_COUNT_TOLERANCE) & (units.round() >= 1)
    has_integer_units = _compute_true_fraction(is_positive_integer) >= _MIN_INTEGER_UNITS_FRACTION
    return "units" if roles.cost or has_integer_units else "revenue"


def _compute_true_fraction(mask: BoolArray) -> float:
    return float(mask.mean()) if len(mask) else 0.0


def _mark_money_covariate(assessment: ColumnAssessment, currency_count: int) -> ColumnAssessment:
    covariate = assessment.covariate
    if not (currency_count and covariate and covariate.kind == "number" and is_money_amount(assessment.name)):
        return assessment
    # With several currencies, each market infers the range from its own sources.
    bounds = {"min": None, "max": None} if currency_count > 1 else {}
    return replace(assessment, covariate=covariate.model_copy(update={"type": "money", **bounds}))


def _split_currencies(
    source: FileSource, currency_column: str, market_column: str | None, rows: RowSelection, observations: Observations
) -> list[MarketDraft]:
    """Return separate markets for each value of `currency_column`, with that value appended to a duplicate name."""
    codes, levels, _ = rows.table.parse_categories(currency_column).select_rows(rows.kept_indices)
    if market_column and find_column(rows.table.frame, market_column) == currency_column:
        market_column = None
    labels = rows.table.parse_categories(market_column).select_rows(rows.kept_indices) if market_column else None
    markets_and_levels = []
    for code in np.unique(codes):
        level, indices = levels[code], np.flatnonzero(codes == code)
        currency_source = source.model_copy(
            update={"currency": get_currency_code(level), "where": {currency_column: (level,)}}
        )
        selected_labels = labels.select_rows(indices) if labels else None
        for market in _draft_markets(
            currency_source, market_column, selected_labels, observations.select_rows(indices)
        ):
            markets_and_levels.append((market, level))
    if len(markets_and_levels) > MAX_MARKETS:
        raise TldpError(f"columns {market_column!r} and {currency_column!r} define more than {MAX_MARKETS:,} markets")
    name_counts = Counter(market.name for market, _ in markets_and_levels)
    return [
        replace(market, name=f"{market.name}-{level}") if name_counts[market.name] > 1 else market
        for market, level in markets_and_levels
    ]


def _draft_markets(
    source: FileSource, market_column: str | None, market_labels: CategoricalColumn | None, observations: Observations
) -> list[MarketDraft]:
    """Return the markets for `observations`, which are all in the currency of `source`."""
    if observations.item_key is not None and not source.list_price:
        # An item has its own typical price in each currency and market.
        item_keys = observations.item_key ^ (market_labels.codes if market_labels else 0)
        observations = replace(observations, list_price=compute_typical_prices(observations.price, item_keys))
    if market_column and market_labels:
        return _split_markets(source, market_column, market_labels, observations)
    stem = os.fsencode(source.path.stem).decode(errors="replace")
    name = _sanitize_market_name(re.sub(r"[-_ ]*[*?].*|\.[ct]sv$", "", stem))
    prices = _infer_prices(observations)
    cost = infer_cost(observations.cost, prices)
    baseline_price = infer_baseline_price(observations.price, prices, cost)
    return [MarketDraft(name, prices, cost, baseline_price, [source], source.currency)]


def _infer_prices(observations: Observations) -> Prices:
    if observations.list_price is None:
        return infer_price_range(observations.price)
    is_positive = observations.price > 0
    return infer_relative_range(observations.price[is_positive], observations.list_price[is_positive])


def _split_markets(
    source: FileSource, market_column: str, market_labels: CategoricalColumn, observations: Observations
) -> list[MarketDraft]:
    """Return one market per level, whose sources are its own rows and the pooled rows of the rest of its tier."""
    codes, levels, _ = market_labels
    prices_by_market = _group_by_code(observations.price, codes)
    market_count = len(prices_by_market)
    if not 0 < market_count <= MAX_MARKETS:
        raise TldpError(
            f"column {market_column!r} has {market_count:,} distinct values; --market-column needs 1 to {MAX_MARKETS:,}"
        )
    tiers = group_price_tiers(prices_by_market) if observations.list_price is None else [list(prices_by_market)]
    max_pooled_rows = max(MAX_TOTAL_POOLED_ROWS // market_count, MIN_POOLED_SAMPLE_ROWS)
    markets = []
    for tier in tiers:
        tier_observations = observations.select_rows(np.isin(codes, tier))
        prices = _infer_prices(tier_observations)
        cost = infer_cost(tier_observations.cost, prices)
        tier_filter = {market_column: tuple(levels[code] for code in tier)} if len(tiers) > 1 else {}
        for code in tier:
            market_filter = {market_column: (levels[code],)}
            sources = [
                source.model_copy(update={"name": "own past", "own": True, "where": {**source.where, **market_filter}})
            ]
            if pooled_row_count := len(tier_observations) - len(prices_by_market[code]):
                pooled_settings = {
                    "name": "other markets",
                    "where": {**source.where, **tier_filter},
                    "where_not": market_filter,
                    "max_rows": max_pooled_rows if pooled_row_count > max_pooled_rows else None,
                }
                sources.append(source.model_copy(update=pooled_settings))
            baseline_price = infer_baseline_price(prices_by_market[code], prices, cost)
            markets.append(MarketDraft(levels[code], prices, cost, baseline_price, sources, source.currency))
    return markets


def _group_by_code(values: FloatArray, codes: IntArray) -> dict[int, FloatArray]:
    order = np.argsort(codes, kind="stable")
    unique_codes, start_indices = np.unique(codes[order], return_index=True)
    groups = np.split(values[order], start_indices[1:])
    return {int(code): group for code, group in zip(unique_codes, groups, strict=True) if code >= 0}


def _sanitize_market_name(text: str) -> str:
    without_slashes = re.sub(r"[/\\]", "-", CONTROL_CHARACTERS.sub(" ", text))
    name = " ".join(without_slashes[: MAX_NAME_LENGTH - _NAME_SUFFIX_LENGTH].split())
    return name if name.strip(".") else "market"


def _assign_unique_names(markets: list[MarketDraft]) -> None:
    used_names: set[str] = set()
    # Valid names are assigned first, so that a collision changes only a name that had to change anyway.
    for market in sorted(markets, key=lambda market: _sanitize_market_name(market.name) != market.name):
        name = base_name = _sanitize_market_name(market.name)
        suffix = 1
        while normalize_text(name) in used_names:
            suffix += 1
            name = f"{base_name}-{suffix}"
        used_names.add(normalize_text(name))
        market.name = name


def _remove_unusable_sources(draft: ConfigDraft, file_cache: FileCache) -> None:
    """Load each source as the service will and remove those that fail, since one would block every market."""
    shared_settings = {
        "outcome": draft.outcome_type,
        "silence": draft.default_outcome,
        "covariates": get_selected_covariates(draft.assessments),
    }
    error_message = ""
    for market in draft.markets:
        for source in list(market.sources):
            settings = shared_settings | {"price": market.price, "cost": market.cost, "sources": [source]}
            try:
                load_market(market.name, Market.model_validate(settings), file_cache, {})
            except TldpError as error:
                error_message = str(error).split(f"{source.location}: ")[-1]
                market.sources.remove(source)
                market.comments.append(f"Excluded the source {source.name!r}: {error_message}.")
    if not any(market.sources for market in draft.markets):
        raise TldpError(f"{draft.source.path}: {error_message}")
    if not all(covariate.is_resolved for covariate in get_selected_covariates(draft.assessments).values()):
        # A market without sources cannot infer the range of a money covariate.
        for market in [market for market in draft.markets if not market.sources]:
            draft.markets.remove(market)
            draft.markets[0].comments.append(f"Omitted the market {market.name!r}. {' '.join(market.comments)}")
