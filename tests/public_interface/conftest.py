import pytest

from tests.harness import Server
from tests.public_interface.scenario import CONFIG, populate_store, write_history


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A server on a populated SQLite store. Only test_seeded_prices.py may quote in the per-policy markets."""
    directory = tmp_path_factory.mktemp("public_interface")
    write_history(directory)
    with Server(directory, CONFIG) as server:
        populate_store(server)
        yield server
