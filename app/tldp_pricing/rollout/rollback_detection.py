"""Distinguishes a rollback from an old replica that starts during a rollout, by the heartbeats of newer replicas."""

import time
from collections.abc import Sequence

from tldp_pricing.rollout.fingerprints import get_settings_digest
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.markets import ConfigRow

_STARTUP_TIMEOUT_SECONDS = 5
"""How long a starting process waits for a heartbeat of a newer config."""
_STARTUP_POLL_INTERVAL_SECONDS = 0.1
_ROLLBACK_TIMEOUT_SECONDS = 10
"""A running process applies its superseded config after this long without a heartbeat of a newer one."""


def list_newer_configs(configs: Sequence[ConfigRow], fingerprint: str) -> list[ConfigRow]:
    """Return those of `configs`, which are most recent first, that were applied after the config `fingerprint`.

    The result is empty for the active config and for a new one. Settings that have been replaced are recognized
    whatever their files now contain, because replicas of different versions may share the files.
    """
    settings_digests = [get_settings_digest(config.fingerprint) for config in configs]
    own_digest = get_settings_digest(fingerprint)
    if own_digest in settings_digests[1:] and own_digest != settings_digests[0]:
        return list(configs[: settings_digests.index(own_digest)])
    fingerprints = [config.fingerprint for config in configs]
    return list(configs[: fingerprints.index(fingerprint)]) if fingerprint in fingerprints else []


class RollbackDetector:
    """Watches the heartbeats of the configs that are newer than `fingerprint`.

    It waits for a heartbeat to change instead of testing its age: after a store outage, every heartbeat is old.
    """

    def __init__(self, store: Store, fingerprint: str) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._newer_configs = self._read_newer_configs()
        self._changed_at = time.monotonic()

    def wait_for_newer_replica(self) -> bool:
        """Return True once a replica with a newer config records a heartbeat, or False if there is none."""
        while self._newer_configs and time.monotonic() - self._changed_at < _STARTUP_TIMEOUT_SECONDS:
            time.sleep(_STARTUP_POLL_INTERVAL_SECONDS)
            if self._poll_heartbeats():
                return bool(self._newer_configs)
        return False

    def is_rolled_back(self) -> bool:
        """Return True if no replica with a newer config is running. Raises UnavailableError if the store fails."""
        self._poll_heartbeats()
        return time.monotonic() - self._changed_at >= _ROLLBACK_TIMEOUT_SECONDS

    def restart_timeout(self) -> None:
        """Require another full timeout without a heartbeat."""
        self._changed_at = time.monotonic()

    def _poll_heartbeats(self) -> bool:
        previous_configs, self._newer_configs = self._newer_configs, self._read_newer_configs()
        if has_changed := self._newer_configs != previous_configs:
            self.restart_timeout()
        return has_changed

    def _read_newer_configs(self) -> list[ConfigRow]:
        with self._store.begin_read() as connection:
            return list_newer_configs(markets.read_configs(connection), self._fingerprint)
