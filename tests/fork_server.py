"""Starts `tldp` by forking a process that has already imported the product, which saves about 2 CPU seconds per start.

The result is a real process with its own process group, signals and exit code. Unlike a new interpreter, it shares
its hash seed and all import-time state with the other forked processes, and it is not a child of its caller.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from pathlib import Path
from unittest import mock

PROJECT_ROOT = Path(__file__).resolve().parents[1]
_CONNECTION_ATTRIBUTES = ("_forkserver_address", "_forkserver_authkey")
_poll_lock = threading.Lock()
"""Serializes reads of exit codes. multiprocessing reports 255 if two threads read one at the same time."""


def create_context(env, output_paths=()):
    """Return a multiprocessing context whose processes have `env`. The first call starts the fork server."""
    if forkserver._forkserver._forkserver_pid is None:
        forkserver.set_forkserver_preload(["tests.fork_preload"])
        search_path = os.pathsep.join(filter(None, [str(PROJECT_ROOT), env.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, env | {"PYTHONPATH": search_path}, clear=True):
            forkserver.ensure_running()
    connection = {name: value for name, value in vars(forkserver._forkserver).items() if name in _CONNECTION_ATTRIBUTES}
    return _InheritingContext(env, [Path(path).absolute() for path in output_paths], 0, connection)


def replace_spawn_context(context):
    """Return a context manager within which `multiprocessing.get_context("spawn")` returns `context`."""
    get_context = multiprocessing.get_context
    return mock.patch(
        "multiprocessing.get_context", lambda method=None: context if method == "spawn" else get_context(method)
    )


class ForkedCommand:
    """A running `tldp` command, with the process control methods of `subprocess.Popen`.

    `output_paths` are the files to which stdout and stderr are appended.
    """

    def __init__(self, arguments, directory, env, output_paths):
        self.args = ["tldp", *map(str, arguments)]
        context = create_context(env, output_paths)
        self._process = context.Process(target=_run_main, args=(self.args, directory), daemon=True)
        with _poll_lock:
            self._process.start()
        self.pid = self._process.pid
        while self.poll() is None and not _is_group_leader(self.pid):
            self._wait_for_exit(0.001)

    @property
    def returncode(self):
        return self.poll()

    def poll(self):
        with _poll_lock:
            return self._process.exitcode

    def wait(self, timeout=None):
        if not self._wait_for_exit(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _wait_for_exit(self, timeout_seconds):
        return multiprocessing.connection.wait([self._process.sentinel], timeout_seconds)


class _InheritingContext(ForkServerContext):
    """Creates processes with the state that a child normally inherits. A `group_id` of 0 creates a process group."""

    def __init__(self, env, output_paths, group_id, connection):
        self.env, self.output_paths, self.group_id, self.connection = env, output_paths, group_id, connection

    def Process(self, **options):
        process = _InheritingProcess(**options)
        process.context = self
        return process


class _InheritingProcess(ForkServerProcess):
    def run(self):
        context = self.context
        os.setpgid(0, context.group_id)
        context.group_id = os.getpgrp()
        os.environ.clear()
        os.environ.update(context.env)
        for descriptor, path in enumerate(context.output_paths, start=1):
            with path.open("ab") as stream:
                os.dup2(stream.fileno(), descriptor)
        # multiprocessing opens sys.stdin on another descriptor, whose number uvicorn would pass to its workers.
        os.dup2(sys.stdin.fileno(), 0)
        sys.stdin = os.fdopen(0, closefd=False)
        self.daemon = False  # Only the caller needs the flag, and a daemon cannot start processes.
        # The product's training workers and temporary servers are forked from the same fork server.
        vars(forkserver._forkserver).update(context.connection, ensure_running=lambda: None)
        with replace_spawn_context(context):
            super().run()


def _is_group_leader(pid):
    try:
        return os.getpgid(pid) == pid
    except ProcessLookupError:
        return False


def _run_main(argv, directory):
    from tldp_pricing.cli.main import main

    os.chdir(directory)
    sys.argv = argv
    try:
        main()
    finally:
        # The interpreter's exit sequence. multiprocessing would otherwise wait for joblib's idle workers.
        threading._shutdown()
        atexit._run_exitfuncs()
