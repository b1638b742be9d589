"""PgBouncer, HAProxy and a streaming standby for the test PostgreSQL server, on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.harness import PostgresServer, find_free_port, wait_until

HAPROXY_CONFIG_PATH = Path(__file__).resolve().parents[2] / "deploy" / "haproxy.cfg"


def find_system_program(name):
    """Return the path of `name`, or None. Debian installs servers in /usr/sbin, which is not on a user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_listener(command, port, **options):
    """Run `command` for the duration of the block, which starts once `port` accepts connections."""
    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, f"{command[0]} exited with status {process.returncode}"
            yield
        finally:
            process.kill()


@contextmanager
def run_pgbouncer(executable, postgres, pool_size):
    """Yield the port of a pooler in transaction mode, which rotates its `pool_size` connections among the clients."""
    port, config_path = find_free_port(), postgres.directory / "pgbouncer.ini"
    config_path.write_text(
        f"""[databases]
* = host=127.0.0.1 port={postgres.port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
server_round_robin = 1
"""
    )
    with run_listener([executable, "--quiet", config_path], port, user=postgres.directory.owner()):
        yield port


@contextmanager
def run_haproxy(executable, directory, replica_ports):
    """Yield the port of an HAProxy with the shipped config, but on loopback. It logs to haproxy.log in `directory`."""
    port = find_free_port()
    config = HAPROXY_CONFIG_PATH.read_text().replace("bind :8000", f"bind 127.0.0.1:{port}")
    for number, replica_port in enumerate(replica_ports, 1):
        config = config.replace(f"replica-{number}:8000", f"127.0.0.1:{replica_port}")
    config = config.replace("parse-resolv-conf", "").replace(" resolvers containers ", " ")
    (directory / "haproxy.cfg").write_text(config)
    with (
        (directory / "haproxy.log").open("w") as log_stream,
        run_listener([executable, "-db", "-f", directory / "haproxy.cfg"], port, stderr=log_stream),
    ):
        yield port


class ClusterNode(PostgresServer):
    """A server that a test may leave stopped. With `primary`, it is a streaming standby of that server."""

    def __init__(self, primary=None):
        self._primary = primary

    def __enter__(self):
        if not self._primary:
            return super().__enter__()
        self.directory, self._user = Path(tempfile.mkdtemp(prefix="tldp-standby-")), self._primary._user
        self.port = find_free_port()
        if self._user:
            shutil.chown(self.directory, self._user)
        flags = "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"
        self._run_program("pg_basebackup", f"--dbname={self._primary.get_url()}", *flags)
        self.start_server()
        return self

    def __exit__(self, *_):
        if (self.directory / "data" / "postmaster.pid").exists():
            self.stop_server()
        shutil.rmtree(self.directory)

    def set_option(self, name, value):
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"ALTER SYSTEM SET {name} = '{value}'")
            connection.execute("SELECT pg_reload_conf()")

    def promote_server(self):
        self._run_program("pg_ctl", "promote", "--wait")

    @contextmanager
    def freeze_processes(self):
        """Suspend every process of the server for the duration of the block. The kernel still accepts connections."""
        pids = [int((self.directory / "data" / "postmaster.pid").read_text().split()[0])]
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            os.kill(pids[0], signal.SIGSTOP)
            try:
                rows = connection.execute("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
                # The stopped postmaster reaps no child, so none of these ids can be reused.
                pids += [pid for (pid,) in rows]
                for pid in pids:
                    os.kill(pid, signal.SIGSTOP)
                yield
            finally:
                for pid in reversed(pids):
                    os.kill(pid, signal.SIGCONT)
