"""The service in a child process, on a temporary SQLite store."""

import logging
import multiprocessing
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import httpx

from tldp_pricing.config import Config
from tldp_pricing.errors import TldpError

_ERROR_MESSAGE_TIMEOUT_SECONDS = 5


@contextmanager
def run_temporary_server(config: Config) -> Iterator[str]:
    """Serve `config` on a loopback port without authentication, and yield the base URL once the server is ready.

    On exit the process is stopped and the store is deleted. Raises `TldpError` if the server fails to start.
    """
    spawn_context = multiprocessing.get_context("spawn")
    error_receiver, error_sender = spawn_context.Pipe(duplex=False)
    with (
        tempfile.TemporaryDirectory(prefix="tldp-") as directory,
        socket.create_server(("127.0.0.1", 0)) as server_socket,
    ):
        base_url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        arguments = config, f"sqlite:///{directory}/tldp.db", server_socket, error_sender
        process = spawn_context.Process(target=_run_child_process, args=arguments)
        process.start()
        server_socket.close()
        try:
            try:
                # The request blocks in the listen backlog until the server accepts connections.
                httpx.get(f"{base_url}/readyz", timeout=None, trust_env=False)
            except httpx.TransportError:
                has_message = error_receiver.poll(_ERROR_MESSAGE_TIMEOUT_SECONDS)
                message = error_receiver.recv() if has_message else "the temporary server did not start"
                raise TldpError(message) from None
            yield base_url
        finally:
            process.terminate()
            process.join()


def _run_child_process(
    config: Config, database_url: str, server_socket: socket.socket, error_sender: Connection
) -> None:
    from tldp_pricing.api import auth, server

    logging.disable(logging.INFO)
    server.exit_with_parent()
    try:
        server.run_server(lambda: config, database_url, server_socket, auth.ApiKeys())
    except TldpError as error:
        error_sender.send(str(error))
    except KeyboardInterrupt:
        return
