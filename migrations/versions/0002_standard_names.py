"""Rename tables, columns and JSON keys to standard terms. No value changes.

The key maps are frozen: they describe revisions 0001 and 0002, and must not follow later changes to the classes.
"""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op
from alembic.util import CommandError

revision = "0002"
down_revision = "0001"

COLUMN_RENAMES = {
    "aliases": {"terms": "request_options"},
    "checkpoints": {"frontier": "watermark"},
    "configs": {"seen_at": "heartbeat_at"},
    "definitions": {"number": "version"},
    "experiment_units": {"trial": "experiment_id", "quotes": "quote_count"},
    "markets": {"ledger": "state_json"},
    "quotes": {
        "terms": "request_options",
        "ask_key": "request_key",
        "low": "min_allowed_price",
        "high": "max_allowed_price",
        "on_silence": "default_outcome",
    },
    "snapshots": {"frontier": "watermark"},
    "sources": {"about": "metadata_json"},
}

KeyMap = dict[str, "str | tuple[str, KeyMap]"]
"""Maps an old key to its new key, or to the new key and the key map of the nested object or list of objects."""

TOTALS_KEYS: KeyMap = {
    "quotes": "quote_count",
    "sales": "sale_count",
    "revenue": "revenue",
    "profit": "profit",
    "prices": "price_sum",
}
EXCLUDED_RANGE_KEYS: KeyMap = {
    "first": "start_ordinal",
    "end": "end_ordinal",
    "alarm_at": "alarm_ordinal",
    "rate": "sale_rate",
    "sales": "sale_count",
}
FEEDBACK_MONITOR_KEYS: KeyMap = {
    "heard": "feedback_end_ordinal",
    "unheard": "expired_since_feedback",
    "late_share": "late_fraction",
    "source_rate": "source_sale_rate",
    "source_margin": "source_margin",
    "margin": "safeguard_margin",
    "gaps": ("excluded_ranges", EXCLUDED_RANGE_KEYS),
}
ARM_KEYS: KeyMap = {
    "customers": "customer_count",
    "buyers": "buyer_count",
    "profit": "profit_sum",
    "squares": "profit_square_sum",
    "cubes": "profit_cube_sum",
    "quotes": "quote_count",
}
EXPERIMENT_KEYS: KeyMap = {
    "share": "holdout_fraction",
    "since": "start_ordinal",
    "priced": ("treatment", ARM_KEYS),
    "held_out": ("holdout", ARM_KEYS),
}
MARKET_STATE_KEYS: KeyMap = {
    "active": "is_active",
    "definition": "definition_version",
    "seed": "seed",
    "paused": "is_paused",
    "holds_from": "min_hold_ordinal",
    "quotes": "quote_count",
    "settled": ("settled_totals", TOTALS_KEYS),
    "expired": "expired_count",
    "void": "void_count",
    "frontier": "watermark",
    "backlog": "has_backlog",
    "learned": ("training_totals", TOTALS_KEYS),
    "set_aside": "excluded_count",
    "revision": "revision",
    "checkpoint": "checkpoint_watermark",
    "checkpoint_at": "checkpoint_at",
    "snapshot": "snapshot_version",
    "building_until": "lease_expires_at",
    "pipe": ("feedback_monitor", FEEDBACK_MONITOR_KEYS),
    "trial": ("experiment", EXPERIMENT_KEYS),
}
SOURCE_METADATA_KEYS: KeyMap = {
    "name": "name",
    "own": "is_target_history",
    "digest": "digest",
    "rows": "row_count",
    "skips": ("skips", {"reason": "reason", "rows": "rows", "first_lines": "first_lines"}),
    "skipped": "skipped_row_count",
    "origin": ("origin", {"market": "market", "learned": "observation_count", "revision": "revision"}),
}


def upgrade() -> None:
    # Both databases rename in the catalog only, so the duration does not depend on the number of quotes.
    op.rename_table("members", "experiment_units")
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE experiment_units RENAME CONSTRAINT members_pkey TO experiment_units_pkey")
    for table_name, renames in COLUMN_RENAMES.items():
        for old_name, new_name in renames.items():
            op.execute(f'ALTER TABLE {table_name} RENAME COLUMN "{old_name}" TO "{new_name}"')
    rewrite_json_column("markets", "state_json", ("name",), MARKET_STATE_KEYS)
    rewrite_json_column("sources", "metadata_json", ("market_id", "position"), SOURCE_METADATA_KEYS)


def rewrite_json_column(table_name: str, column_name: str, key_columns: tuple[str, ...], key_map: KeyMap) -> None:
    """Apply `key_map` to the JSON document in every row. `key_columns` must identify a row uniquely.

    Python's `json` preserves the fixed-point sums, which exceed 64 bits; SQLite's JSON functions would round them.
    """
    connection = op.get_bind()
    table = sa.table(table_name, *map(sa.column, (column_name, *key_columns)))
    for document, *key_values in connection.execute(sa.select(table)).all():
        row_key = dict(zip(key_columns, key_values, strict=True))
        try:
            renamed = rename_keys(json.loads(document), key_map)
        except ValueError as error:
            raise CommandError(f"invalid JSON document in table {table_name}, row {row_key}: {error}") from None
        new_document = json.dumps(renamed, ensure_ascii=False, separators=(",", ":"))
        connection.execute(sa.update(table).filter_by(**row_key).values({column_name: new_document}))


def rename_keys(value: Any, key_map: KeyMap, key_path: str = "") -> Any:
    """Return `value`, an object, a list of objects or None, with new keys. Raises `ValueError` on an unknown key."""
    if value is None:
        return None
    if isinstance(value, list):
        return [rename_keys(item, key_map, key_path) for item in value]
    renamed = {}
    for old_key, item in value.items():
        match key_map.get(old_key):
            case str(new_key):
                renamed[new_key] = item
            case (new_key, nested_key_map):
                renamed[new_key] = rename_keys(item, nested_key_map, f"{key_path}{old_key}.")
            case _:
                raise ValueError(f"unknown key {key_path + old_key!r}")
    return renamed
