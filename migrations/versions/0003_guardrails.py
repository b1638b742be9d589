"""Add the test clock, and quote columns: run length, sale attribution, currency, tax, discount and policy price."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_DEFAULT_UNITS = {
    "purchase": "1",
    "units": "CASE WHEN price <= 0 THEN 0 WHEN revenue > 1e15 * price THEN 1e15 ELSE revenue / price END",
    "revenue": "0",
}
"""The SQL expression for the units of a sale that reported none, by the market's `outcome`."""


def _add_catalogues() -> None:
    op.add_column("quotes", sa.Column("item_id", sa.Text))
    op.add_column("quotes", sa.Column("list_price", sa.Double))
    op.add_column("quotes", sa.Column("effective_at", sa.Double))
    op.add_column("quotes", sa.Column("previous_price", sa.Double))
    op.add_column("quotes", sa.Column("set_id", sa.Text))
    op.add_column("quotes", sa.Column("set_index", sa.Integer))
    op.add_column("quotes", sa.Column("set_size", sa.Integer))
    has_item = sa.text("item_id IS NOT NULL")
    op.create_index(
        "quotes_item", "quotes", ["market_id", "item_id", "ordinal"], sqlite_where=has_item, postgresql_where=has_item
    )
    op.create_table(
        "items",
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("item_id", sa.Text, primary_key=True),
        sa.Column("list_price", sa.Double),
        sa.Column("source_list_price", sa.Double),
        sa.Column("source_row_count", sa.BigInteger, nullable=False),
        sa.Column("quote_count", sa.BigInteger, nullable=False),
        sa.Column("last_price", sa.Double),
        sa.Column("previous_price", sa.Double),
        sa.Column("last_ordinal", sa.BigInteger),
        sa.Column("quoted_at", sa.Double),
        sa.Column("reference_quotes", sa.Double),
        sa.Column("reference_sales", sa.Double),
        sa.Column("mean_log_price", sa.Double),
        sa.Column("mean_log_amount", sa.Double),
        sqlite_with_rowid=False,
    )
    # SQLite cannot alter a primary key, so the rows are copied to a new table.
    op.execute("CREATE TABLE old_last_prices AS SELECT * FROM last_prices")
    op.drop_table("last_prices")
    op.create_table(
        "last_prices",
        sa.Column("customer_id", sa.Text, primary_key=True),
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("item_id", sa.Text, primary_key=True, server_default=""),
        sa.Column("price", sa.Double, nullable=False),
        sa.Column("ordinal", sa.BigInteger, nullable=False),
        sa.Column("held_since", sa.Double),
        sqlite_with_rowid=False,
    )
    columns = "customer_id, market_id, price, ordinal, held_since"
    op.execute(f"INSERT INTO last_prices ({columns}) SELECT {columns} FROM old_last_prices")
    op.drop_table("old_last_prices")


def _add_ledger() -> None:
    """Add later events and period reports. The outcomes that are already stored count at their feedback time."""
    for name in ("event_revenue", "event_profit", "horizon_event_profit"):
        op.add_column("quotes", sa.Column(name, sa.Double))
    op.create_table(
        "quote_events",
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("ordinal", sa.BigInteger, primary_key=True),
        sa.Column("event_key", sa.BigInteger, primary_key=True),
        sa.Column("event_id", sa.Text),
        sa.Column("revenue", sa.Double, nullable=False),
        sa.Column("profit", sa.Double, nullable=False),
        sa.Column("reported_at", sa.Double, nullable=False),
        sa.Column("is_within_horizon", sa.Boolean, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_entries",
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("market_version", sa.BigInteger, primary_key=True),
        sa.Column("ordinal", sa.BigInteger, primary_key=True),
        sa.Column("reported_at", sa.Double, nullable=False),
        sa.Column("sale_count", sa.Integer, nullable=False),
        sa.Column("revenue", sa.Double, nullable=False),
        sa.Column("profit", sa.Double, nullable=False),
        sa.Column("units", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "report_totals",
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("dimension", sa.Text, primary_key=True),
        sa.Column("is_monthly", sa.Boolean, primary_key=True),
        sa.Column("first_day", sa.Integer, primary_key=True),
        sa.Column("value", sa.Text, primary_key=True),
        sa.Column("quote_count", sa.BigInteger, nullable=False),
        sa.Column("sale_count", sa.BigInteger, nullable=False),
        sa.Column("revenue_whole", sa.Double, nullable=False),
        sa.Column("revenue_fraction", sa.BigInteger, nullable=False),
        sa.Column("profit_whole", sa.Double, nullable=False),
        sa.Column("profit_fraction", sa.BigInteger, nullable=False),
        sa.Column("units_whole", sa.Double, nullable=False),
        sa.Column("units_fraction", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    definitions = op.get_bind().execute(sa.text("SELECT market_id, body FROM definitions")).all()
    outcomes = {market_id: json.loads(body).get("outcome", "purchase") for market_id, body in definitions}
    for market_id, outcome in outcomes.items():
        op.execute(
            f"""INSERT INTO ledger_entries
                (market_id, market_version, ordinal, reported_at, sale_count, revenue, profit, units)
            SELECT market_id, -1, ordinal, coalesce(feedback_at, created_at), CASE WHEN revenue <> 0 THEN 1 ELSE 0 END,
                coalesce(revenue, 0), coalesce(profit, 0),
                CASE WHEN revenue <> 0 THEN coalesce(units, {_DEFAULT_UNITS[outcome]}) ELSE 0 END
            FROM quotes WHERE market_id = {market_id} AND state = 'settled' AND (revenue <> 0 OR profit <> 0)"""
        )


def _add_phases_and_links() -> None:
    op.add_column("quotes", sa.Column("unit_key", sa.Text))
    op.add_column("quotes", sa.Column("control_variate", sa.Double))
    op.create_table(
        "phases",
        sa.Column("market_id", sa.Integer, sa.ForeignKey("markets.id"), primary_key=True),
        sa.Column("phase_index", sa.Integer, primary_key=True),
        sa.Column("start_ordinal", sa.BigInteger, nullable=False),
        sa.Column("stop_ordinal", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
        sa.Column("end_reason", sa.Text, nullable=False),
        sa.Column("baseline_price", sa.Double),
        sa.Column("experiment_json", sa.Text, nullable=False),
    )
    op.create_table(
        "customer_links",
        sa.Column("customer_id", sa.Text, primary_key=True),
        sa.Column("canonical_id", sa.Text, nullable=False, index=True),
        sa.Column("last_quoted_at", sa.Double),
        sqlite_with_rowid=False,
    )
    # `experiment_id` joins the primary key, so that a unit has one row per phase.
    op.execute("CREATE TABLE old_experiment_units AS SELECT * FROM experiment_units")
    op.drop_table("experiment_units")
    op.create_table(
        "experiment_units",
        sa.Column("customer_id", sa.Text, primary_key=True),
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("experiment_id", sa.BigInteger, primary_key=True),
        sa.Column("quote_count", sa.BigInteger, nullable=False),
        sa.Column("profit", sa.Double, nullable=False),
        sa.Column("control_variate", sa.Double),
        sa.Column("is_duplicate", sa.Boolean),
        sqlite_with_rowid=False,
    )
    columns = "customer_id, market_id, experiment_id, quote_count, profit"
    op.execute(f"INSERT INTO experiment_units ({columns}) SELECT {columns} FROM old_experiment_units")
    op.drop_table("old_experiment_units")


def _add_explanations() -> None:
    op.create_table(
        "price_summaries",
        sa.Column("market_id", sa.Integer, sa.ForeignKey("markets.id"), primary_key=True),
        sa.Column("snapshot_version", sa.BigInteger, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.add_column("quotes", sa.Column("optimal_price", sa.Double))
    op.add_column("quotes", sa.Column("inventory_adjustment", sa.Double))
    op.add_column("quotes", sa.Column("labels", sa.Text))


def _add_inventory() -> None:
    op.create_table(
        "inventory",
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("item_id", sa.Text, primary_key=True),
        sa.Column("units", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("counted_at", sa.Double, nullable=False),
        sa.Column("expected_quote_count", sa.Double),
        sa.Column("quotes_since_count", sa.BigInteger, nullable=False),
        sa.Column("min_created_at", sa.Double, nullable=False),
        sa.Column("period", sa.BigInteger, nullable=False),
        sa.Column("quote_count", sa.BigInteger, nullable=False),
        sa.Column("first_quote_at", sa.Double),
        sa.Column("last_quote_at", sa.Double),
        sa.Column("previous_quote_rate", sa.Double),
        sa.Column("committed_units", sa.Double, nullable=False),
        sa.Column("checkpoint_count", sa.BigInteger, nullable=False),
        sa.Column("sampled_at", sa.Double, nullable=False),
        sa.Column("sampled_quote_count", sa.BigInteger, nullable=False),
        sa.Column("bid_price", sa.Double),
        sa.Column("expected_units_left", sa.Double),
        sa.Column("expected_sell_out_at", sa.Double),
        sa.Column("planned_at", sa.Double),
        sa.Column("planned_units", sa.Double),
        sa.Column("plan_key", sa.BigInteger),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "inventory_checkpoints",
        sa.Column("market_id", sa.Integer, primary_key=True),
        sa.Column("item_id", sa.Text, primary_key=True),
        sa.Column("ring_index", sa.Integer, primary_key=True),
        sa.Column("sequence_number", sa.BigInteger, nullable=False),
        sa.Column("period", sa.BigInteger, nullable=False),
        sa.Column("recorded_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("units", sa.Double, nullable=False),
        sa.Column("quote_count", sa.BigInteger, nullable=False),
        sa.Column("ordinal", sa.BigInteger),
        sqlite_with_rowid=False,
    )
    op.add_column("quotes", sa.Column("bid_price", sa.Double))
    op.add_column("quotes", sa.Column("committed_units", sa.Double))
    op.add_column("quotes", sa.Column("is_censored", sa.Boolean))


def _add_blobs() -> None:
    """Store large values in chunks, including the existing source rows. Existing snapshots are rebuilt anyway."""
    blobs = op.create_table("blobs", sa.Column("id", sa.Text, primary_key=True), sa.Column("expires_at", sa.Double))
    blob_chunks = op.create_table(
        "blob_chunks",
        sa.Column("blob_id", sa.Text, sa.ForeignKey("blobs.id"), primary_key=True),
        sa.Column("chunk_index", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    for table_name in ("histories", "snapshots"):
        op.add_column(table_name, sa.Column("blob_id", sa.Text))
    connection, chunk_bytes = op.get_bind(), 256 * 2**10
    histories = sa.table("histories", sa.column("digest"), sa.column("data", sa.LargeBinary), sa.column("blob_id"))
    is_large = sa.func.length(histories.c.data) > chunk_bytes
    for digest in connection.scalars(sa.select(histories.c.digest).where(is_large)).all():
        is_selected = histories.c.digest == digest
        data = connection.execute(sa.select(histories.c.data).where(is_selected)).scalar_one()
        connection.execute(sa.update(histories).where(is_selected).values(data=b"", blob_id=digest))
        connection.execute(sa.insert(blobs), {"id": digest})
        for chunk_index, start in enumerate(range(0, len(data), chunk_bytes)):
            row = {"blob_id": digest, "chunk_index": chunk_index, "data": data[start : start + chunk_bytes]}
            connection.execute(sa.insert(blob_chunks), row)


def upgrade() -> None:
    op.create_table(
        "revoked_sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "config_versions",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "test_clock", sa.Column("id", sa.Integer, primary_key=True), sa.Column("now", sa.Double, nullable=False)
    )
    op.add_column("quotes", sa.Column("run_length", sa.BigInteger))
    # Null in existing rows, which preserves how the stored totals counted them.
    op.add_column("quotes", sa.Column("is_free_sale", sa.Boolean))
    op.add_column("quotes", sa.Column("owner_id", sa.Text))
    op.add_column("quotes", sa.Column("no_sale_alias_id", sa.Text))
    op.add_column("quotes", sa.Column("currency", sa.Text))
    op.add_column("quotes", sa.Column("tax_rate", sa.Double))
    op.add_column("quotes", sa.Column("discount", sa.Double))
    op.add_column("quotes", sa.Column("policy_price", sa.Double))
    _add_catalogues()
    _add_ledger()
    _add_phases_and_links()
    _add_explanations()
    _add_inventory()
    _add_blobs()
