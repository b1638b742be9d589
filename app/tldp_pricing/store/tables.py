"""The database schema. Timestamps are Unix seconds. Every change here requires a migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

IS_OPEN = text("state = 'open'")
"""A literal predicate: with a bound parameter, the query planners would not use the partial indexes."""
_HAS_CUSTOMER = text("customer_id IS NOT NULL")
_HAS_ITEM = text("item_id IS NOT NULL")
_IS_REUSABLE = text("state = 'open' AND request_key IS NOT NULL")

markets = Table(
    "markets",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("version", BigInteger, nullable=False),
    Column("state_json", Text, nullable=False),
)

definitions = Table(
    "definitions",
    metadata,
    Column("market_id", ForeignKey("markets.id"), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("model_fingerprint", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("created_at", Double, nullable=False),
)

configs = Table(
    "configs",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("applied_at", Double, nullable=False),
    Column("heartbeat_at", Double, nullable=False),
)

config_versions = Table(
    "config_versions",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("body", Text, nullable=False),
)

# A row with a `blob_id` has its `data` in that blob. `expires_at` is null while a row owns the blob.
blobs = Table(
    "blobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("expires_at", Double),
)

blob_chunks = Table(
    "blob_chunks",
    metadata,
    Column("blob_id", ForeignKey("blobs.id"), primary_key=True),
    Column("chunk_index", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

histories = Table(
    "histories",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
    Column("blob_id", Text),
)

sources = Table(
    "sources",
    metadata,
    Column("market_id", ForeignKey("markets.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("digest", ForeignKey("histories.digest"), nullable=False, index=True),
    Column("metadata_json", Text, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("market_id", ForeignKey("markets.id"), primary_key=True),
    Column("format", Integer, nullable=False),
    Column("watermark", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Column("blob_id", Text),
)

price_summaries = Table(
    "price_summaries",
    metadata,
    Column("market_id", ForeignKey("markets.id"), primary_key=True),
    Column("snapshot_version", BigInteger, primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("body", Text, nullable=False),
)

quotes = Table(
    "quotes",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("ordinal", BigInteger, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("covariates", Text),
    Column("request_options", Text),
    Column("customer_id", Text),
    Column("request_key", BigInteger),
    Column("cost", Double, nullable=False),
    Column("min_allowed_price", Double),
    Column("max_allowed_price", Double),
    Column("price", Double, nullable=False),
    Column("reason", Text, nullable=False),
    Column("held_out", Boolean),
    Column("warnings", Text),
    Column("model_version", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("default_outcome", Text, nullable=False),
    Column("shown", Boolean, nullable=False),
    Column("state", Text, nullable=False),
    Column("voided_at", Double),
    Column("feedback_at", Double),
    Column("revenue", Double),
    Column("units", Double),
    Column("profit", Double),
    Column("run_length", BigInteger),
    Column("is_free_sale", Boolean),
    Column("owner_id", Text),
    Column("no_sale_alias_id", Text),
    Column("currency", Text),
    Column("tax_rate", Double),
    Column("discount", Double),
    Column("policy_price", Double),
    Column("item_id", Text),
    Column("list_price", Double),
    Column("effective_at", Double),
    Column("previous_price", Double),
    Column("set_id", Text),
    Column("set_index", Integer),
    Column("set_size", Integer),
    Column("event_revenue", Double),
    Column("event_profit", Double),
    Column("horizon_event_profit", Double),
    Column("unit_key", Text),
    Column("control_variate", Double),
    Column("optimal_price", Double),
    Column("inventory_adjustment", Double),
    Column("labels", Text),
    Column("bid_price", Double),
    Column("committed_units", Double),
    Column("is_censored", Boolean),
    Index("quotes_due", "market_id", "expires_at", sqlite_where=IS_OPEN, postgresql_where=IS_OPEN),
    Index("quotes_item", "market_id", "item_id", "ordinal", sqlite_where=_HAS_ITEM, postgresql_where=_HAS_ITEM),
    Index("quotes_held", "request_key", sqlite_where=_IS_REUSABLE, postgresql_where=_IS_REUSABLE),
    Index(
        "quotes_customer",
        "customer_id",
        "market_id",
        "ordinal",
        sqlite_where=_HAS_CUSTOMER,
        postgresql_where=_HAS_CUSTOMER,
    ),
    sqlite_with_rowid=False,
)

aliases = Table(
    "aliases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("quote_id", Text, nullable=False),
    Column("covariates", Text),
    Column("request_options", Text),
    Column("reason", Text, nullable=False),
    Index("aliases_quote", "quote_id"),
    sqlite_with_rowid=False,
)

quote_events = Table(
    "quote_events",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("ordinal", BigInteger, primary_key=True),
    Column("event_key", BigInteger, primary_key=True),
    Column("event_id", Text),
    Column("revenue", Double, nullable=False),
    Column("profit", Double, nullable=False),
    Column("reported_at", Double, nullable=False),
    Column("is_within_horizon", Boolean, nullable=False),
    sqlite_with_rowid=False,
)

ledger_entries = Table(
    "ledger_entries",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("market_version", BigInteger, primary_key=True),
    Column("ordinal", BigInteger, primary_key=True),
    Column("reported_at", Double, nullable=False),
    Column("sale_count", Integer, nullable=False),
    Column("revenue", Double, nullable=False),
    Column("profit", Double, nullable=False),
    Column("units", Double, nullable=False),
    sqlite_with_rowid=False,
)

report_totals = Table(
    "report_totals",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("dimension", Text, primary_key=True),
    Column("is_monthly", Boolean, primary_key=True),
    Column("first_day", Integer, primary_key=True),
    Column("value", Text, primary_key=True),
    Column("quote_count", BigInteger, nullable=False),
    Column("sale_count", BigInteger, nullable=False),
    Column("revenue_whole", Double, nullable=False),
    Column("revenue_fraction", BigInteger, nullable=False),
    Column("profit_whole", Double, nullable=False),
    Column("profit_fraction", BigInteger, nullable=False),
    Column("units_whole", Double, nullable=False),
    Column("units_fraction", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

last_prices = Table(
    "last_prices",
    metadata,
    Column("customer_id", Text, primary_key=True),
    Column("market_id", Integer, primary_key=True),
    # SQLite's quick_check reports false NULLs unless the primary key columns come first.
    Column("item_id", Text, primary_key=True, server_default=""),
    Column("price", Double, nullable=False),
    Column("ordinal", BigInteger, nullable=False),
    Column("held_since", Double),
    sqlite_with_rowid=False,
)

items = Table(
    "items",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("item_id", Text, primary_key=True),
    Column("list_price", Double),
    Column("source_list_price", Double),
    Column("source_row_count", BigInteger, nullable=False),
    Column("quote_count", BigInteger, nullable=False),
    Column("last_price", Double),
    Column("previous_price", Double),
    Column("last_ordinal", BigInteger),
    Column("quoted_at", Double),
    Column("reference_quotes", Double),
    Column("reference_sales", Double),
    Column("mean_log_price", Double),
    Column("mean_log_amount", Double),
    sqlite_with_rowid=False,
)

inventory = Table(
    "inventory",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("item_id", Text, primary_key=True),
    Column("units", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("counted_at", Double, nullable=False),
    Column("expected_quote_count", Double),
    Column("quotes_since_count", BigInteger, nullable=False),
    Column("min_created_at", Double, nullable=False),
    Column("period", BigInteger, nullable=False),
    Column("quote_count", BigInteger, nullable=False),
    Column("first_quote_at", Double),
    Column("last_quote_at", Double),
    Column("previous_quote_rate", Double),
    Column("committed_units", Double, nullable=False),
    Column("checkpoint_count", BigInteger, nullable=False),
    Column("sampled_at", Double, nullable=False),
    Column("sampled_quote_count", BigInteger, nullable=False),
    Column("bid_price", Double),
    Column("expected_units_left", Double),
    Column("expected_sell_out_at", Double),
    Column("planned_at", Double),
    Column("planned_units", Double),
    Column("plan_key", BigInteger),
    sqlite_with_rowid=False,
)

inventory_checkpoints = Table(
    "inventory_checkpoints",
    metadata,
    Column("market_id", Integer, primary_key=True),
    Column("item_id", Text, primary_key=True),
    Column("ring_index", Integer, primary_key=True),
    Column("sequence_number", BigInteger, nullable=False),
    Column("period", BigInteger, nullable=False),
    Column("recorded_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("units", Double, nullable=False),
    Column("quote_count", BigInteger, nullable=False),
    Column("ordinal", BigInteger),
    sqlite_with_rowid=False,
)

experiment_units = Table(
    "experiment_units",
    metadata,
    Column("customer_id", Text, primary_key=True),
    Column("market_id", Integer, primary_key=True),
    Column("experiment_id", BigInteger, primary_key=True),
    Column("quote_count", BigInteger, nullable=False),
    Column("profit", Double, nullable=False),
    Column("control_variate", Double),
    Column("is_duplicate", Boolean),
    sqlite_with_rowid=False,
)

phases = Table(
    "phases",
    metadata,
    Column("market_id", ForeignKey("markets.id"), primary_key=True),
    Column("phase_index", Integer, primary_key=True),
    Column("start_ordinal", BigInteger, nullable=False),
    Column("stop_ordinal", BigInteger, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("end_reason", Text, nullable=False),
    Column("baseline_price", Double),
    Column("experiment_json", Text, nullable=False),
)

customer_links = Table(
    "customer_links",
    metadata,
    Column("customer_id", Text, primary_key=True),
    Column("canonical_id", Text, nullable=False, index=True),
    Column("last_quoted_at", Double),
    sqlite_with_rowid=False,
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("market_id", ForeignKey("markets.id"), primary_key=True),
    Column("watermark", BigInteger, primary_key=True),
    Column("body", Text, nullable=False),
)

revoked_sessions = Table(
    "revoked_sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

# One row if the store was created with a test clock, and otherwise none.
test_clock = Table(
    "test_clock",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("now", Double, nullable=False),
)

MARKET_TABLES = [table for table in metadata.tables.values() if "market_id" in table.c]
"""The tables whose rows are deleted with their market."""
CUSTOMER_TABLES = [table for table in metadata.tables.values() if "customer_id" in table.c and table is not quotes]
"""The tables whose rows are deleted by an erasure. Quotes are anonymized instead."""
