"""The bounded history of applied configs."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import accumulate

from tldp_pricing.rollout.schemas import ConfigVersion, ConfigVersions, MarketDifference
from tldp_pricing.store import config_versions
from tldp_pricing.store.database import Store, Transaction

MAX_VERSIONS = 200
MAX_SETTINGS_PER_MARKET = 100
MAX_VERSION_BYTES = 256 * 2**10
"""The limit on the serialized `markets` of one version."""


def record_version(transaction: Transaction, differences: Sequence[MarketDifference]) -> None:
    """Append a version, unless `differences` is empty and one exists. The caller must hold the schema lock."""
    connection = transaction.connection
    previous_version = config_versions.read_latest_version(connection)
    if previous_version and not differences:
        return
    # A reset or a removal precedes the other differences, so that it is the last to be omitted.
    ordered = sorted(differences, key=lambda each: each.action != "removed" and each.experiment != "restarted")
    markets = list(map(_truncate_settings, ordered))
    cumulative_sizes = accumulate(len(market.model_dump_json().encode()) for market in markets)
    stored_count = sum(size <= MAX_VERSION_BYTES for size in cumulative_sizes)
    version = ConfigVersion(
        version=previous_version + 1,
        applied_at=datetime.fromtimestamp(transaction.now, UTC),
        markets=markets[:stored_count],
        omitted_market_count=len(markets) - stored_count,
    )
    config_versions.insert_version(connection, version.version, version.model_dump_json())
    config_versions.delete_versions_through(connection, version.version - MAX_VERSIONS)


def list_versions(store: Store, limit: int, before: int | None = None) -> ConfigVersions:
    """Return at most `limit` versions with a number below `before`, newest first."""
    with store.begin_read() as connection:
        bodies = config_versions.read_bodies(connection, limit + 1, before)
    versions = list(map(ConfigVersion.model_validate_json, bodies[:limit]))
    return ConfigVersions(versions=versions, next=versions[-1].version if len(bodies) > limit else None)


def _truncate_settings(market: MarketDifference) -> MarketDifference:
    settings = market.settings[:MAX_SETTINGS_PER_MARKET]
    omitted_count = len(market.settings) - len(settings)
    return market.model_copy(update={"settings": settings, "omitted_setting_count": omitted_count})
