"""Real components for tests and benchmarks: a `tldp serve` process and a temporary PostgreSQL server."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import psycopg

from tests.fork_server import ForkedCommand

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
TLDP_COMMAND = [sys.executable, "-m", "tldp_pricing"]
# TLDP_* variables are dropped so that a developer's keys and database URL never reach a test process.
BASE_ENV = {name: value for name, value in os.environ.items() if not name.startswith("TLDP_")}

TEST_CLOCK_START = "2027-03-01T00:00:00Z"
TEST_CLOCK_FLAGS = ("--test-clock", TEST_CLOCK_START)

POLL_INTERVAL_SECONDS = 0.05
# Startup and CLI commands may have to compile the numba kernels first.
STARTUP_TIMEOUT_SECONDS = 300
CLI_TIMEOUT_SECONDS = 300
REQUEST_TIMEOUT_SECONDS = 120
RELOAD_TIMEOUT_SECONDS = 120
SHUTDOWN_TIMEOUT_SECONDS = 30

is_forking_enabled = False
"""Set by conftest.py. Benchmarks measure startup and memory, so they always start a new interpreter."""


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(predicate, timeout_seconds=30):
    """Poll `predicate()` and return its first truthy value. Raise AssertionError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"predicate still returns {value!r} after {timeout_seconds} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return value


def read_complete_lines(path):
    """Return the text of `path` up to its last newline, since a running process may have written a partial line."""
    content = path.read_bytes()
    return content[: content.rfind(b"\n") + 1].decode()


def start_cli(directory, arguments, output_paths, env=None, command=None):
    """Start `tldp` in its own process group, adding `env` to BASE_ENV. Return a Popen or its equivalent.

    Its stdout and stderr are appended to the two `output_paths`. In tests, it is forked (see fork_server.py). It runs
    in a new interpreter if `command` is given, or if `env` has a variable that a library may read at import time.
    """
    env = env or {}
    if is_forking_enabled and not command and all(name.startswith("TLDP_") for name in env):
        return ForkedCommand(arguments, directory, BASE_ENV | env, output_paths)
    with output_paths[0].open("ab") as stdout, output_paths[1].open("ab") as stderr:
        return subprocess.Popen(
            [*(command or TLDP_COMMAND), *map(str, arguments)],
            cwd=directory,
            env=BASE_ENV | env,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )


def kill_process_group(process):
    """Send SIGKILL to the group of a `process` from `start_cli`, and wait for that process to exit."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_cli(directory, *arguments, env=None, command=None):
    """Run `tldp` with `arguments` in `directory`, as `start_cli` does. Return the CompletedProcess."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = start_cli(directory, arguments, [Path(stdout.name), Path(stderr.name)], env, command)
        try:
            process.wait(CLI_TIMEOUT_SECONDS)
        finally:
            kill_process_group(process)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())


class Server:
    """A `tldp serve` process that runs in `directory` with the TOML text `config` and the CLI `flags`.

    Use it as a context manager. Entering it again restarts the process on the same store and a new port.
    `env` and `command` are passed to `start_cli`.
    """

    def __init__(self, directory, config, *flags, env=None, command=None):
        self.directory, self.flags, self.env, self.command = Path(directory), flags, env or {}, command
        self.directory.mkdir(exist_ok=True)
        self.write_config(config)

    def __enter__(self):
        return self.start_process().wait_until_ready()

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            self.kill_process()

    @property
    def log(self):
        """The complete lines that the current process has written to stdout and stderr."""
        return read_complete_lines(self.log_file)

    def write_config(self, config):
        (self.directory / "tldp.toml").write_text(config, encoding="utf-8")

    def start_process(self):
        """Start the process without waiting for readiness, and return self."""
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_file = self.directory / f"serve-{self.port}.log"
        self.log_file.write_bytes(b"")
        arguments = ["serve", "--port", self.port, *self.flags]
        self.process = start_cli(self.directory, arguments, [self.log_file] * 2, self.env, self.command)
        admin_key = self.env.get("TLDP_ADMIN_KEY")
        headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
        # The URL is plain HTTP, so `verify` would only spend 50 ms on loading certificates.
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=REQUEST_TIMEOUT_SECONDS, trust_env=False, verify=False
        )
        return self

    def wait_until_ready(self):
        """Return self once /readyz responds with 200. Raise AssertionError with the log if the process exits."""
        try:
            wait_until(lambda: self.process.poll() is not None or self.is_ready(), STARTUP_TIMEOUT_SECONDS)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill_process()
            raise
        return self

    def kill_process(self):
        """Send SIGKILL to the server's process group, which includes its worker processes."""
        kill_process_group(self.process)

    def is_ready(self):
        try:
            return self.http.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def reload_config(self, config):
        """Write `config`, send SIGHUP, and return the log message that reports the result of the reload."""

        def read_reload_messages():
            lines = [line for line in self.log.splitlines() if "the config was" in line]
            return [json.loads(line)["message"] for line in lines]

        previous_count = len(read_reload_messages())
        self.write_config(config)
        self.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: read_reload_messages()[previous_count:], RELOAD_TIMEOUT_SECONDS)[0]

    def post_json(self, path, **body):
        """POST `body` to `path`, assert status 200, and return the parsed response."""
        return self._parse_success(self.http.post(path, json=body))

    def get_json(self, path, **query):
        """GET `path` with the `query` parameters, assert status 200, and return the parsed response."""
        return self._parse_success(self.http.get(path, params=query))

    def post_for_error(self, path, **body):
        """POST `body` to `path`, assert a problem details response, and return its status code and `detail`."""
        response = self.http.post(path, json=body)
        assert response.headers["content-type"] == "application/problem+json", response.text
        return response.status_code, response.json()["detail"]

    def advance_clock(self, **duration):
        """Advance the clock of a server with TEST_CLOCK_FLAGS by `timedelta(**duration)`, and return the new time."""
        now = datetime.fromisoformat(self.get_json("/clock")["now"]) + timedelta(**duration)
        self.post_json("/clock", now=now.isoformat())
        return now

    def get_market(self, name):
        return self.get_json(f"/markets/{name}")

    def get_counts(self, name):
        return self.get_market(name)["counts"]

    def get_alarm_kinds(self, name):
        return [alarm["kind"] for alarm in self.get_market(name)["alarms"]]

    def request_quote(self, market, **fields):
        return self.post_json("/quote", market=market, **fields)

    def request_quotes(self, market, count, **fields):
        """Request `count` quotes with the same `fields` in one batch."""
        return self.post_json("/quote/batch", quotes=[{"market": market, **fields}] * count)["quotes"]

    def send_feedback(self, quotes, revenue, wait=True):
        """Send one feedback batch for `quotes` and return each item's status.

        `revenue` is a number or a function of the quote. With `wait`, the server responds after the model update.
        """
        feedback = [
            {"quote_id": quote["quote_id"], "revenue": revenue(quote) if callable(revenue) else revenue}
            for quote in quotes
        ]
        results = self.post_json("/feedback/batch" + ("?wait=true" if wait else ""), feedback=feedback)["results"]
        return [result["status"] for result in results]

    @staticmethod
    def _parse_success(response):
        assert response.status_code == 200, f"expected status 200, got {response.status_code}: {response.text[:500]}"
        return response.json()


class PostgresServer:
    """A PostgreSQL server in a temporary directory, listening on a free loopback port. Use it as a context manager."""

    # Authentication is `trust`. The URL carries a password so that tests can assert that it is never logged.
    PASSWORD = "not-for-the-log"

    @staticmethod
    def find_bin_directory():
        """Return the directory that contains `pg_ctl`, or None if PostgreSQL is not installed."""
        pg_ctl = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
        return pg_ctl and Path(pg_ctl).resolve().parent

    def __enter__(self):
        self.directory, self.port = Path(tempfile.mkdtemp(prefix="tldp-postgres-")), find_free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_program("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C")
        self.start_server()
        return self

    def __exit__(self, *_):
        self.stop_server()
        shutil.rmtree(self.directory)

    def start_server(self):
        options = f"-p {self.port} -k {self.directory} -c listen_addresses=127.0.0.1"
        self._run_program("pg_ctl", "start", "--wait", "-l", self.directory / "log", "-o", options)

    def stop_server(self):
        """Stop in immediate mode, which skips the shutdown checkpoint and so simulates a crash."""
        self._run_program("pg_ctl", "stop", "--wait", "-m", "immediate")

    def get_url(self, database="postgres"):
        return f"postgresql://postgres:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Create an empty database with a unique name and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def _run_program(self, program, *arguments):
        command = [self.find_bin_directory() / program, "-D", self.directory / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)
