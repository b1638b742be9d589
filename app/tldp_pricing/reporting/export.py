"""Export of a market's quotes to a CSV or Parquet file, which is valid as a source for another market."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from pydantic_core import from_json, to_json

from tldp_core.observations import OutcomeType
from tldp_pricing.config import CovariateEncoder
from tldp_pricing.config.text import format_level, normalize_text
from tldp_pricing.datasets.formulas import escape_formulas
from tldp_pricing.errors import NotFoundError, TldpError, format_suggestion
from tldp_pricing.files import PRIVATE_FILE_MODE, write_atomically
from tldp_pricing.markets.definitions import MarketDefinition, read_definition_history
from tldp_pricing.markets.money import infer_units_sold
from tldp_pricing.markets.state import MarketState
from tldp_pricing.markets.timestamp_runs import MAX_INVERSION_SECONDS
from tldp_pricing.reporting.records import build_event, find_candidate_ranges, read_quote_events, to_min_timestamp
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.events import EventRow
from tldp_pricing.store.frozen_clock import format_timestamp, has_test_clock, read_store_time
from tldp_pricing.store.quote_search import QuoteFilter, read_matching_quotes
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.store.read_only import open_read_only_store

_CHUNK_SIZE = 20_000
"""The number of quotes per read transaction, and in memory at a time."""
_QUOTE_SCHEMA: dict[str, Any] = {
    "quote_id": pl.String,
    "created_at": pl.Int64,
    "customer_id": pl.String,
    "state": pl.String,
    "reason": pl.String,
    "model_version": pl.String,
    "learned": pl.Boolean,
    "price": pl.Float64,
    "cost": pl.Float64,
    "sold": pl.Int8,
    "units": pl.Float64,
    "revenue": pl.Float64,
    "profit": pl.Float64,
    "feedback_at": pl.Int64,
    "currency": pl.String,
    "tax_rate": pl.Float64,
    "discount": pl.Float64,
    "charged_price": pl.Float64,
    "policy_price": pl.Float64,
    "bid_price": pl.Float64,
    "is_censored": pl.Boolean,
    "item_id": pl.String,
    "list_price": pl.Float64,
    "previous_price": pl.Float64,
    "effective_at": pl.Int64,
    "set_id": pl.String,
}
_EVENT_SCHEMA: dict[str, Any] = {"event_revenue": pl.Float64, "event_profit": pl.Float64, "events": pl.String}


class ExportSummary(NamedTuple):
    """The number of exported quotes, and the numbers of those that are training data and that are open."""

    quotes: int
    learned: int
    open_count: int


def export_quotes(
    database_url: str,
    market_name: str | None,
    path: Path,
    *,
    overwrite: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
) -> ExportSummary:
    """Write the quotes of `market_name` to `path` atomically, in the format given by its suffix.

    The aware times `since` (inclusive) and `until` (exclusive) bound `created_at`, which never changes. Consecutive
    periods therefore partition the quotes.

    Raises:
        TldpError: The suffix is not .csv or .parquet, the directory does not exist, `database_url` is not a readable
            store, or `market_name` is None and the store does not have exactly one market. `until` is in the
            future or before `since`.
        NotFoundError: The store has no market named `market_name`.
        OSError: `path` cannot be written, or exists and `overwrite` is False.
    """
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise TldpError(f"{path}: the file extension must be .csv or .parquet")
    if not path.parent.is_dir():
        raise TldpError(f"{path}: the directory {path.parent} does not exist")
    if since and until and since > until:
        raise TldpError(f"--since must not be after --until, got {since.isoformat()} and {until.isoformat()}")
    if until:
        _wait_for_pending_commits(database_url, until)
    quote_filter = QuoteFilter(
        to_min_timestamp(since) if since else None, to_min_timestamp(until) if until else None, {}
    )
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        open_read_only_store(database_url, temporary_path.parent) as store,
    ):
        market_id, state, definitions = _read_market(store, market_name)
        is_numeric_by_name, encoder = _get_covariate_types(definitions), definitions[0].create_encoder()
        chunk_paths, quote_count, observation_count, open_count = [], 0, 0, 0
        for chunk_index, (rows, events_by_ordinal) in enumerate(
            _read_quote_chunks(store, market_id, state, quote_filter)
        ):
            export_rows = [_build_export_row(row, state, definitions[0].outcome) for row in rows]
            frame = pl.DataFrame(export_rows, _QUOTE_SCHEMA, orient="row")
            frame = frame.with_columns(
                pl.col("created_at", "feedback_at", "effective_at").cast(pl.Datetime("ms", "UTC"))
            )
            frame = frame.hstack(_build_event_columns(rows, events_by_ordinal))
            quote_count += len(rows)
            open_count += sum(row.state == "open" for row in rows)
            observation_count += int(frame["learned"].sum())
            chunk_paths.append(temporary_path.with_name(f"{chunk_index}.arrow"))
            chunk_paths[-1].touch(PRIVATE_FILE_MODE)
            frame = _add_covariate_columns(frame, rows, is_numeric_by_name, encoder)
            _add_label_columns(frame, rows, definitions[0]).write_ipc(chunk_paths[-1])
        table = pl.scan_ipc(chunk_paths, glob=False)
        if path.suffix.lower() == ".csv":
            # Excel needs the byte order mark to decode the file as UTF-8.
            escape_formulas(table).sink_csv(temporary_path, include_bom=True, datetime_format="%Y-%m-%dT%H:%M:%S%.3fZ")
        else:
            table.sink_parquet(temporary_path)
    return ExportSummary(quote_count, observation_count, open_count)


def _wait_for_pending_commits(database_url: str, until: datetime) -> None:
    """Return once every quote created before `until` is committed. Raises `TldpError` if `until` is in the future."""
    with closing(Store(database_url, is_read_only=True)) as store:
        store.read_revision()
        with store.begin_read() as connection:
            now, is_frozen = read_store_time(store, connection), has_test_clock(connection)
    if to_min_timestamp(until) > now:
        raise TldpError(
            f"--until {until.isoformat()} is after the store's current time, {format_timestamp(now)}, so the period is "
            "incomplete and the next export would skip quotes; use an earlier time, or omit --until"
        )
    if not is_frozen:  # A transaction reads the time before it waits for its locks and commits.
        time.sleep(max(until.timestamp() + MAX_INVERSION_SECONDS - now, 0))


def _read_market(store: Store, market_name: str | None) -> tuple[int, MarketState, list[MarketDefinition]]:
    """Return the market's id, its state and its definitions, newest first."""
    with store.begin_read() as connection:
        rows = {row.name: row for row in markets.read_all_markets(connection)}
        if market_name is None and len(rows) != 1:
            raise TldpError(
                f"--market is required because the store has {len(rows)} markets; {format_suggestion('', rows)}"
            )
        if (row := rows.get(market_name or next(iter(rows)))) is None:
            suggestion = format_suggestion(market_name or "", rows)
            raise NotFoundError(f"--market: the store has no market {market_name!r}; {suggestion}")
        state = MarketState.from_json(row.state_json)
        return row.id, state, read_definition_history(connection, row.id, state)


def _get_covariate_types(definitions: list[MarketDefinition]) -> dict[str, bool]:
    """Return whether each covariate of any of `definitions` was always numeric, by its latest name."""
    aliases = definitions[0].covariate_aliases
    is_numeric_by_name: dict[str, bool] = {}
    for definition in definitions:
        for name, covariate in definition.covariates.items():
            latest_name = aliases.get(name, name)
            is_numeric_by_name[latest_name] = is_numeric_by_name.get(latest_name, True) and covariate.kind == "number"
    return is_numeric_by_name


def _read_quote_chunks(
    store: Store, market_id: int, state: MarketState, quote_filter: QuoteFilter
) -> Iterator[tuple[list[QuoteRow], dict[int, list[EventRow]]]]:
    """Yield the quotes that match `quote_filter` in ordinal order, and their events. There is always a chunk."""
    with store.begin_read() as connection:
        ranges = list(find_candidate_ranges(connection, market_id, state, range(state.quote_count), quote_filter))
    if not ranges:
        yield [], {}
    for ordinals in reversed(ranges):
        for offset in range(0, len(ordinals), _CHUNK_SIZE):
            chunk_ordinals = ordinals[offset : offset + _CHUNK_SIZE]
            with store.begin_read() as connection:
                rows = read_matching_quotes(connection, market_id, chunk_ordinals, quote_filter, _CHUNK_SIZE)
                events_by_ordinal = read_quote_events(connection, market_id, rows)
            yield rows[::-1], events_by_ordinal


def _build_export_row(row: QuoteRow, state: MarketState, outcome: OutcomeType) -> tuple[Any, ...]:
    """Return the values of `row` in the order of `_QUOTE_SCHEMA`.

    `sold` and `units` are 0 for no sale, and null if `row` is not training data, so that a source skips the row.
    """
    is_observation = (
        row.ordinal < state.watermark
        and row.is_trainable
        and not state.feedback_monitor.find_excluded_range(row.ordinal)
    )
    revenue = profit = sold = units = None
    if is_observation or row.state == "settled" or (row.event_revenue is not None and row.voided_at is None):
        revenue, profit = row.total_revenue, row.total_profit
    if is_observation:
        sold, units = int(row.is_sale), infer_units_sold(row.charged_price, row.revenue or 0.0, row.units, outcome)
    metadata = row.id, int(row.created_at * 1000), row.customer_id, row.state, row.reason, row.model_version
    feedback_at = None if row.feedback_at is None else int(row.feedback_at * 1000)
    price_terms = row.currency, row.tax_rate or 0.0, row.discount or 0.0, row.charged_price, row.policy_price
    outcome_values = sold, units, revenue, profit, feedback_at
    effective_at = None if row.effective_at is None else int(row.effective_at * 1000)
    item_terms = row.item_id, row.list_price, row.previous_price, effective_at, row.set_id
    inventory_terms = row.bid_price, bool(row.is_censored)
    return *metadata, is_observation, row.price, row.cost, *outcome_values, *price_terms, *inventory_terms, *item_terms


def _build_event_columns(rows: list[QuoteRow], events_by_ordinal: dict[int, list[EventRow]]) -> pl.DataFrame:
    """Return the columns of `_EVENT_SCHEMA`, which are null for a quote without events. `events` is a JSON array."""
    documents = {
        ordinal: to_json(list(map(build_event, events))).decode() for ordinal, events in events_by_ordinal.items()
    }
    values = [(row.event_revenue, row.event_profit, documents.get(row.ordinal)) for row in rows]
    return pl.DataFrame(values, _EVENT_SCHEMA, orient="row")


def _add_covariate_columns(
    frame: pl.DataFrame, rows: list[QuoteRow], is_numeric_by_name: dict[str, bool], encoder: CovariateEncoder
) -> pl.DataFrame:
    """Append one column per covariate. A column of `frame` gets the prefix `quote_` until its name is unique."""
    stored_covariates = from_json(f"[{','.join(row.covariates or '{}' for row in rows)}]")
    row_covariates = list(map(encoder.resolve_aliases, stored_covariates))
    columns = []
    for name, is_numeric in is_numeric_by_name.items():
        convert_value = _parse_number if is_numeric else format_level
        raw_values = (covariates.get(name) for covariates in row_covariates)
        values = [None if value is None else convert_value(value) for value in raw_values]
        columns.append(pl.Series(name, values, pl.Float64 if is_numeric else pl.String))
    covariate_names = set(map(normalize_text, is_numeric_by_name))
    used_names, new_names = covariate_names | set(frame.columns), {}
    for name in filter(covariate_names.__contains__, frame.columns):
        new_name = name
        while new_name in used_names:
            new_name = f"quote_{new_name}"
        new_names[name] = new_name
        used_names.add(new_name)
    return frame.rename(new_names).hstack(columns)


def _add_label_columns(frame: pl.DataFrame, rows: list[QuoteRow], market: MarketDefinition) -> pl.DataFrame:
    """Append one text column per label. Its name gets the prefix `label_` until it is unique."""
    for label in (*market.labels, *market.former_labels):
        column_name = f"label_{label}"
        while normalize_text(column_name) in map(normalize_text, frame.columns):
            column_name = f"label_{column_name}"
        values = (from_json(row.labels or "{}").get(label) for row in rows)
        texts = [None if value is None else format_level(value) for value in values]
        frame = frame.hstack([pl.Series(column_name, texts, pl.String)])
    return frame


def _parse_number(value: Any) -> float | None:
    """Return None if `value` is not a number. The value of a removed covariate is stored without validation."""
    with suppress(ValueError, OverflowError):
        return float(value)
    return None
