"""The lifecycle of the service that simulations run in process."""

import threading
from datetime import UTC, datetime

from tldp_pricing.evaluation.embedded_service import EmbeddedService


def test_close_leaves_no_thread_that_could_recreate_store(tmp_path):
    config_path = tmp_path / "tldp.toml"
    config_path.write_text("[markets.shop]\nprice = { min = 10, max = 40 }\n")
    initial_threads = set(threading.enumerate())
    EmbeddedService(config_path, datetime(2027, 3, 1, tzinfo=UTC)).close()
    assert set(threading.enumerate()) <= initial_threads
