"""Queries on market rows, definitions, checkpoints and applied configs. A market's row is also its write lock."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from tldp_pricing.store.bulk import split_into_chunks, upsert_rows
from tldp_pricing.store.tables import checkpoints, configs, definitions, markets


@dataclass(slots=True)
class MarketRow:
    """A row of the `markets` table."""

    id: int
    name: str
    version: int
    """Incremented on every write, so that other processes can poll for changes cheaply."""
    state_json: str
    """The serialized `MarketState`."""


@dataclass(frozen=True)
class Definition:
    """One immutable version of a market's config."""

    fingerprint: str
    """Hash of the market's config and source files."""
    model_fingerprint: str
    """Hash of the subset of them that affects the model."""
    body: str
    """The market's resolved config as JSON."""


@dataclass(slots=True)
class ConfigRow:
    """A config that has been applied to the store. Timestamps are real time, in Unix seconds."""

    fingerprint: str
    applied_at: float
    heartbeat_at: float
    """The latest heartbeat of any process started with this config."""


DELETED_NAME_PREFIX = "/"
"""Starts the name of a deleted market's row, which is kept so that its id is never reused. No valid name has it."""

_MIN_CONFIG_INTERVAL_SECONDS = 0.001
_IS_NOT_DELETED = ~markets.c.name.startswith(DELETED_NAME_PREFIX)
_SELECT_ALL = sa.select(markets).where(_IS_NOT_DELETED).order_by(markets.c.id)
_SELECT_BY_ID = (
    sa.select(markets).where(markets.c.id.in_(sa.bindparam("market_ids", expanding=True))).order_by(markets.c.id)
)
_LOCK_BY_ID = _SELECT_BY_ID.with_for_update(key_share=True)
_LOCK_ONE = sa.select(markets).where(markets.c.id == sa.bindparam("market_id")).with_for_update(key_share=True)
"""Most transactions lock one market, and SQLAlchemy renders an expanding parameter at every execution."""
_SELECT_VERSIONS = sa.select(markets.c.id, markets.c.version).where(_IS_NOT_DELETED)


def read_markets(connection: sa.Connection, market_ids: Collection[int], *, lock: bool = False) -> list[MarketRow]:
    """Return the rows for `market_ids`. With `lock`, lock them in id order, which prevents deadlocks."""
    if lock and len(market_ids) == 1:
        return [MarketRow(*row) for row in connection.execute(_LOCK_ONE, {"market_id": min(market_ids)}).all()]
    query = _LOCK_BY_ID if lock else _SELECT_BY_ID
    return [
        MarketRow(*row)
        for chunk in split_into_chunks(sorted(market_ids))
        for row in connection.execute(query, {"market_ids": chunk}).all()
    ]


def read_all_markets(connection: sa.Connection) -> list[MarketRow]:
    """Return all markets in id order, including inactive ones but not deleted ones."""
    return [MarketRow(*row) for row in connection.execute(_SELECT_ALL).all()]


def read_acknowledged_markets(connection: sa.Connection) -> list[MarketRow]:
    """Return the markets that have an acknowledged alarm. A substring match avoids parsing every market's state."""
    query = _SELECT_ALL.where(markets.c.state_json.contains('"is_acknowledged":true'))
    return [MarketRow(*row) for row in connection.execute(query).all()]


def find_market(connection: sa.Connection, name: str) -> MarketRow | None:
    """Return the market called `name`, or None."""
    row = connection.execute(sa.select(markets).where(markets.c.name == name)).first()
    return MarketRow(*row) if row else None


def save_markets(connection: sa.Connection, rows: Sequence[MarketRow]) -> None:
    """Write the `version` and `state_json` of `rows`. The caller must hold their locks."""
    upsert_rows(connection, markets, rows, ("version", "state_json"))


def read_versions(connection: sa.Connection) -> dict[int, int]:
    """Return the row version of every market that is not deleted, by market id."""
    return {market_id: version for market_id, version in connection.execute(_SELECT_VERSIONS).all()}  # noqa: C416


def create_market(connection: sa.Connection, name: str, state_json: str) -> int:
    """Insert a market with the initial state `state_json`, and return its id."""
    statement = sa.insert(markets).values(name=name, version=0, state_json=state_json).returning(markets.c.id)
    return int(connection.execute(statement).scalar_one())


def rename_market(connection: sa.Connection, market_id: int, name: str) -> None:
    """Set the `name` of `market_id`. The caller must hold its lock."""
    connection.execute(sa.update(markets).where(markets.c.id == market_id).values(name=name))


def read_definition(connection: sa.Connection, market_id: int, version: int) -> Definition:
    """Return the given `version` of the market's definition. Raises `NoResultFound` if it does not exist."""
    columns = definitions.c
    query = sa.select(columns.fingerprint, columns.model_fingerprint, columns.body).where(
        columns.market_id == market_id, columns.version == version
    )
    return Definition(*connection.execute(query).one())


def insert_definition(
    connection: sa.Connection, market_id: int, version: int, definition: Definition, created_at: float
) -> None:
    """Store `definition` as the market's `version`. `created_at` is in Unix seconds."""
    row = {"market_id": market_id, "version": version, "created_at": created_at, **asdict(definition)}
    connection.execute(sa.insert(definitions), row)


def insert_checkpoint(connection: sa.Connection, market_id: int, watermark: int, body: str) -> None:
    """Store the JSON checkpoint `body`, which covers the quotes with an ordinal below `watermark`."""
    connection.execute(sa.insert(checkpoints), {"market_id": market_id, "watermark": watermark, "body": body})


def read_checkpoints(connection: sa.Connection, market_id: int) -> Sequence[str]:
    """Return the market's JSON checkpoints, oldest first."""
    query = sa.select(checkpoints.c.body).where(checkpoints.c.market_id == market_id).order_by(checkpoints.c.watermark)
    return connection.execute(query).scalars().all()


def read_configs(connection: sa.Connection) -> list[ConfigRow]:
    """Return the applied configs, most recent first. The first is the active one."""
    return [ConfigRow(*row) for row in connection.execute(sa.select(configs).order_by(configs.c.applied_at.desc()))]


def read_active_fingerprint(connection: sa.Connection) -> str | None:
    """Return the fingerprint of the most recently applied config, or None if there is none."""
    return connection.execute(sa.select(configs.c.fingerprint).order_by(configs.c.applied_at.desc()).limit(1)).scalar()


def record_config(connection: sa.Connection, fingerprint: str, real_time: float) -> None:
    """Make the config `fingerprint` the active one, even if `real_time` has stepped backward since the last."""
    latest_applied_at = connection.execute(sa.select(sa.func.max(configs.c.applied_at))).scalar() or 0.0
    row = ConfigRow(fingerprint, max(real_time, latest_applied_at + _MIN_CONFIG_INTERVAL_SECONDS), real_time)
    upsert_rows(connection, configs, [row], ("applied_at", "heartbeat_at"))


def record_heartbeat(connection: sa.Connection, fingerprint: str, real_time: float) -> None:
    """Record a heartbeat at `real_time` for the config `fingerprint`. Does nothing if it was never applied."""
    connection.execute(sa.update(configs).where(configs.c.fingerprint == fingerprint).values(heartbeat_at=real_time))
