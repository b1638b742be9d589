import gc
import os
import shutil
import socket
import sys

import pytest

# Thread pools read these variables at import time, so they are set before any other import.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

from tests import fork_server, harness  # noqa: E402
from tests.harness import DATA_DIRECTORY, PostgresServer  # noqa: E402

harness.is_forking_enabled = sys.platform == "linux"  # The system libraries of macOS do not survive a fork.

SHORT_TEST_DIRECTORIES = {"charts", "config", "core", "datasets", "demand_model", "markets", "onboarding", "training"}


def pytest_collection_modifyitems(items):
    """Run the short files last, so that the parallel workers finish at about the same time."""
    items.sort(key=lambda item: item.path.parent.name in SHORT_TEST_DIRECTORIES)


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would traverse them in every full pass."""
    gc.freeze()


def require_program(path, program_name):
    """Return `path`. If it is None, skip the test, or fail it in CI, where every program must be installed."""
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program_name} is not installed")
    return path


@pytest.fixture(scope="session")
def postgres():
    require_program(PostgresServer.find_bin_directory(), "PostgreSQL (pg_ctl)")
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def chromium():
    """The path of the Chromium executable. The headless shell is preferred, because it uses less CPU time."""
    paths = map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser"))
    return require_program(next(filter(None, paths), None), "Chromium")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real price histories, which are not part of the repository."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"the data directory {DATA_DIRECTORY} does not exist")
    return DATA_DIRECTORY


@pytest.fixture
def forked_children():
    """Makes product code that runs in the test's process fork its child processes, as `start_cli` does."""
    if harness.is_forking_enabled:
        with fork_server.replace_spawn_context(fork_server.create_context(harness.BASE_ENV)):
            yield
    else:
        yield


@pytest.fixture
def unreachable_port():
    """A loopback port that rejects connections. It stays bound, so no other process can listen on it."""
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        yield placeholder.getsockname()[1]


def _create_database_url(request, directory):
    if request.param == "sqlite":
        return f"sqlite:///{directory}/tldp.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of an empty database, parametrized over both back ends."""
    return _create_database_url(request, tmp_path)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def module_database_url(request, tmp_path_factory):
    """Like `database_url`, but shared by the tests of one module."""
    return _create_database_url(request, tmp_path_factory.mktemp("store"))
