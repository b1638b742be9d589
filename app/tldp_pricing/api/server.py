"""The server process: its socket, worker processes and signal handling."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from tldp_pricing.api.app import create_app
from tldp_pricing.api.auth import ApiKeys
from tldp_pricing.api.middleware import RequestMiddleware
from tldp_pricing.api.protocol import MAX_CONNECTIONS, LimitedHttpProtocol
from tldp_pricing.clock import Clock
from tldp_pricing.config import Config
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.logs import configure_logging
from tldp_pricing.rollout.config_reloader import ConfigReloader
from tldp_pricing.service import Service
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.frozen_clock import FrozenClock, bind_clock, format_timestamp
from tldp_pricing.store.writer import Writer

_KEEP_ALIVE_TIMEOUT_SECONDS = 75
"""Longer than the idle timeout of clients and load balancers, so that they close a connection first."""
_SEND_TIMEOUT_SECONDS = 30
"""On Linux, the kernel closes a connection whose client has accepted no data of a response for this long."""
_RESERVED_DESCRIPTOR_COUNT = 200
"""The file descriptors that clients cannot use, for the store, source files and child processes."""
_SHUTDOWN_TIMEOUT_SECONDS = 10
_WORKER_HEALTHCHECK_TIMEOUT_SECONDS = 60
_WORKER_RESTART_DELAY_SECONDS = 1
_GC_THRESHOLD_ALLOCATIONS = 20_000
_GIL_SWITCH_INTERVAL_SECONDS = 0.001
"""The writer releases the GIL at every statement, and with the default interval waits 5 ms to reacquire it."""

logger = logging.getLogger(__name__)


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # uvicorn keeps the worker's end of the health check pipe open in the parent. A check that is sent to a dying
        # worker would then wait for its whole timeout, instead of reading the end of the file.
        for process in self.processes:
            process.child_conn.close()
        super().keep_subprocess_alive()


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a TCP socket bound to `host` and `port`, not yet listening. Raises `TldpError` if binding fails.

    Binding before the models load reports a port conflict immediately.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        server_socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Accepted sockets inherit it.
            server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_SEND_TIMEOUT_SECONDS * 1000))
        server_socket.bind(address)
    except OSError as error:
        raise TldpError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
    return server_socket


def run_server(
    load_config: Callable[[], Config],
    database_url: str,
    server_socket: socket.socket,
    keys: ApiKeys,
    *,
    worker_count: int = 1,
    clock: Clock | None = None,
) -> None:
    """Serve on `server_socket` until SIGTERM or SIGINT. SIGHUP calls `load_config` again.

    `clock` defaults to real time. Raises `TldpError` if startup fails, or if `worker_count` exceeds 1 on SQLite.
    """
    configure_logging()
    store = Store(database_url, clock)
    if worker_count > 1 and not store.is_postgresql:
        raise TldpError(
            f"--workers needs PostgreSQL: SQLite takes one writer at a time, so {worker_count} workers would only "
            "contend for its lock. Use --database postgresql://..., or one worker."
        )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn re-raises the signal after draining connections.
    with ExitStack() as stack:
        stack.callback(store.engine.dispose)
        writer = stack.enter_context(closing(Writer(store)))
        # Loaded first, because an invalid config must not create or migrate a store. Later calls are reloads.
        startup_configs = [load_config()]
        _prepare_store(store, writer)
        reloader = ConfigReloader(store, writer, lambda: startup_configs.pop() if startup_configs else load_config())
        stack.callback(reloader.close)
        host, port = server_socket.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        logger.info("starting on http://%s:%d with the store %s", url_host, port, store.display_url)
        if worker_count > 1:
            uvicorn_config = _build_uvicorn_config(partial(_create_worker_app, database_url, clock, keys), worker_count)
            supervisor = _Supervisor(uvicorn_config, [server_socket])
            _set_sighup_handler(reloader.request_reload)  # After `Multiprocess`, which installs its own handler.
            supervisor.run()
            has_failed = any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes)
        else:
            _set_sighup_handler(reloader.request_reload)
            # Outside uvicorn's lifespan, which would log a `TldpError` as a traceback.
            service = stack.enter_context(_open_service(store, writer))
            reloader.on_reload = service.markets.run_iteration
            app_factory = partial(create_app, lambda: nullcontext(service), keys)
            server = uvicorn.Server(_build_uvicorn_config(app_factory, worker_count))
            server.run([server_socket])
            has_failed = not server.started
    if has_failed:
        raise TldpError("the service could not start; see the log above")


def exit_with_parent() -> None:
    """Send SIGTERM to this child process when its parent exits, so that an orphan does not keep the port."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _prepare_store(store: Store, writer: Writer) -> None:
    """Create or migrate the schema. Raises `TldpError` if the store belongs to the other type of clock."""
    store.migrate_schema()
    writer.run_transaction(partial(bind_clock, clock=store.clock))
    with store.begin_read() as connection:
        if not markets.read_versions(connection):
            location = store.display_url if store.is_postgresql else Path(store.engine.url.database or "").resolve()
            logger.warning("starting with a new, empty store at %s", location)
        if isinstance(store.clock, FrozenClock):
            logger.info("the test clock is at %s", format_timestamp(store.get_time(connection)))


def _set_sighup_handler(handler: Callable[[], None]) -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: handler())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})


def _limit_connections() -> None:
    """Raise the soft limit on file descriptors as far as necessary and allowed, and keep the connections below it."""
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_count = MAX_CONNECTIONS + _RESERVED_DESCRIPTOR_COUNT
    if 0 <= soft_limit < required_count:  # RLIM_INFINITY can be negative.
        new_limit = min(required_count, hard_limit) if hard_limit >= 0 else required_count
        with suppress(ValueError, OSError):  # macOS has a maximum below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
            soft_limit = new_limit
        LimitedHttpProtocol.max_connections = max(soft_limit - _RESERVED_DESCRIPTOR_COUNT, soft_limit // 2)


def _build_uvicorn_config(app_factory: Callable[[], RequestMiddleware], worker_count: int) -> uvicorn.Config:
    return uvicorn.Config(
        app_factory,
        factory=True,
        workers=worker_count,
        lifespan="on",
        http=LimitedHttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        timeout_worker_healthcheck=_WORKER_HEALTHCHECK_TIMEOUT_SECONDS,
    )


def _create_worker_app(database_url: str, clock: Clock | None, keys: ApiKeys) -> RequestMiddleware:
    configure_logging()
    exit_with_parent()
    _set_sighup_handler(lambda: None)
    return create_app(partial(_open_worker_service, Store(database_url, clock)), keys)


@contextmanager
def _open_worker_service(store: Store) -> Iterator[Service]:
    try:
        with _open_service(store, Writer(store)) as service:
            yield service
    except UnavailableError as error:
        # uvicorn restarts a worker that crashes, but stops all workers if one reports a startup failure.
        logger.warning("a new worker is waiting for the store: %s", error)
        time.sleep(_WORKER_RESTART_DELAY_SECONDS)
        os._exit(1)


@contextmanager
def _open_service(store: Store, writer: Writer) -> Iterator[Service]:
    with closing(Service(store, writer)) as service:
        # A full garbage collection over the objects allocated at startup would block requests for about 100 ms.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
        _limit_connections()
        logger.info("ready; markets: %d", len(service.markets.list_active_markets()))
        try:
            yield service
        finally:  # SIGTERM raises SystemExit here.
            logger.info("stopped")
