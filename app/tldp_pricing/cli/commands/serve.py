"""The `tldp serve` command."""

import signal
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli.database import DEFAULT_CONFIG_PATH, StoreOption, resolve_database_url
from tldp_pricing.cli.times import parse_time


def run_command(
    config: Annotated[Path, typer.Argument(help="The config file that defines the markets.")] = DEFAULT_CONFIG_PATH,
    host: Annotated[
        str, typer.Option(help="Bind address. Non-loopback requires TLDP_API_KEY or TLDP_ADMIN_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    database: StoreOption = None,
    workers: Annotated[int, typer.Option(min=1, help="Process count; more than 1 requires PostgreSQL.")] = 1,
    test_clock: Annotated[
        datetime | None,
        typer.Option(
            parser=parse_time,
            metavar="TIME",
            help="For tests: freeze the clock at this ISO 8601 time, until POST /clock moves it. Needs its own store.",
        ),
    ] = None,
) -> None:
    """Serve prices. SIGHUP reloads the config."""
    if hasattr(signal, "SIGHUP"):
        # Before the slow imports. The signal stays pending until the server has installed its handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    from tldp_pricing.api import auth, server
    from tldp_pricing.config import load_config
    from tldp_pricing.store.frozen_clock import FrozenClock, to_timestamp

    clock = FrozenClock(to_timestamp(test_clock, "--test-clock")) if test_clock else None
    keys = auth.ApiKeys.from_environment()
    keys.check_host(host)
    with server.bind_socket(host, port) as server_socket:
        server.run_server(
            partial(load_config, config),
            resolve_database_url(database, config),
            server_socket,
            keys,
            worker_count=workers,
            clock=clock,
        )
