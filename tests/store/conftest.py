from contextlib import closing

import pytest

from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer


@pytest.fixture
def empty_store(database_url):
    """A store with no schema, on each backend."""
    store = Store(database_url)
    yield store
    store.engine.dispose()


@pytest.fixture
def store(empty_store):
    empty_store.migrate_schema()
    return empty_store


@pytest.fixture
def writer(store):
    with closing(Writer(store)) as writer:
        yield writer
