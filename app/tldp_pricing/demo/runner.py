"""Startup and shutdown of the demo's server and traffic thread."""

import calendar
import logging
import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path
from string import Template

from tldp_pricing.api.auth import ApiKeys
from tldp_pricing.api.server import bind_socket, run_server
from tldp_pricing.config import Config, load_config
from tldp_pricing.demo.catalogue import ITEMS_FILE_NAME
from tldp_pricing.demo.scenario import write_input_files
from tldp_pricing.errors import TldpError

HOST = "127.0.0.1"
_POLL_INTERVAL_SECONDS = 0.02
STARTUP_MESSAGE = Template("""
A flower shop opens in two new cities. One market is trained on the first city's history; the other has no history.
A third market prices a catalogue of plants, whose demand follows the weekday and the season.
All customers and sales are simulated.
A 20% holdout gets the baseline price, and the lift over the holdout appears within a minute.

Dashboard: $url/

Request a quote, then send its feedback:

  curl $url/quote -H 'content-type: application/json' \\
    -d '{"market": "with-history", "quote_id": "order-1", "customer_id": "c-1041",
         "covariates": {"days_ahead": 2, "channel": "app", "member": true}}'

  curl $url/feedback -H 'content-type: application/json' \\
    -d '{"quote_id": "order-1", "revenue": 35}'

Print the catalogue's price list for next Saturday:

  tldp quote $items_path --market catalogue --url $url \\
    --batch-id saturday --effective-at $saturday

Quotes expire after 10 seconds. Later feedback gets the status "late" and is still recorded.
Ctrl-C stops the demo and deletes its data.""")


def run_demo(port: int) -> None:
    """Serve the demo on `port` until SIGINT, SIGTERM or SIGHUP. Raises `TldpError` if `port` cannot be bound."""
    logging.disable(logging.INFO)
    # The server warns of an empty store, which the demo creates at every start.
    logging.getLogger(run_server.__module__).setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    stop_event = threading.Event()
    with (
        suppress(KeyboardInterrupt),
        _bind_port(port) as server_socket,
        tempfile.TemporaryDirectory(prefix="tldp-demo-") as directory,
    ):
        config = load_config(write_input_files(Path(directory)))
        bound_port = server_socket.getsockname()[1]
        arguments = (bound_port, Path(directory), stop_event)
        threading.Thread(target=_run_traffic, args=arguments, name="demo-traffic", daemon=True).start()
        try:
            run_server(_create_config_loader(config), f"sqlite:///{directory}/tldp.db", server_socket, ApiKeys())
        finally:
            stop_event.set()


def _bind_port(port: int) -> socket.socket:
    try:
        return bind_socket(HOST, port)
    except TldpError:
        raise TldpError(f"port {port} is in use or not allowed. Choose another --port; 0 selects a free one.") from None


def _create_config_loader(config: Config) -> Callable[[], Config]:
    """Return a loader that returns `config` on its first call and terminates the process on the second.

    The server reloads its config on SIGHUP, but for the demo that signal means that the terminal was closed.
    """
    loaded_event = threading.Event()

    def load_config_once() -> Config:
        if loaded_event.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
            raise SystemExit
        loaded_event.set()
        return config

    return load_config_once


def _run_traffic(port: int, directory: Path, stop_event: threading.Event) -> None:
    # The server starts listening only when it is ready to quote.
    while not _is_port_listening(port):
        if stop_event.wait(_POLL_INTERVAL_SECONDS):
            return
    url = f"http://{HOST}:{port}"
    today = date.today()
    saturday = today + timedelta((calendar.SATURDAY - today.weekday() - 1) % 7 + 1)
    items_path = shlex.quote(str(directory / ITEMS_FILE_NAME))
    print(STARTUP_MESSAGE.substitute(url=url, items_path=items_path, saturday=saturday), flush=True)
    # Imported late, so that importing the client does not delay the server's startup.
    from tldp_pricing.demo.traffic import generate_traffic

    generate_traffic(url, stop_event)


def _is_port_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
