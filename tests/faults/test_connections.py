"""Timeouts and limits of HTTP connections, on a uvicorn server in this process with shortened timeouts."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import uvicorn
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tests.harness import wait_until
from tldp_pricing.api import protocol, request_body
from tldp_pricing.api import server as server_module
from tldp_pricing.api.error_handlers import build_error_response
from tldp_pricing.api.protocol import MAX_HEADER_BYTES, MAX_HEADER_COUNT, LimitedHttpProtocol
from tldp_pricing.errors import TldpError

TIMEOUT_SECONDS = 0.5
GET_REQUEST = b"GET / HTTP/1.1\r\n\r\n"
LARGE_RESPONSE_BYTES = 20 * 2**20


class HttpServer(uvicorn.Server):
    """Responds with the size of the request's body. The path /blocked waits for `release_event`."""

    def __init__(self):
        self.body_reader, self.release_event = request_body.BodyReader(), threading.Event()
        options = {"lifespan": "off", "interface": "asgi3", "log_config": None, "timeout_keep_alive": 3600}
        super().__init__(uvicorn.Config(self.handle_request, http=LimitedHttpProtocol, **options))
        self.socket, self.exit_stack = server_module.bind_socket("127.0.0.1", 0), ExitStack()

    @property
    def connection_count(self):
        return len(self.server_state.connections)

    async def handle_request(self, scope, receive, send):
        try:
            body = await self.body_reader.read_body(receive, dict(scope["headers"]), request_body.MAX_BODY_BYTES)
            if scope["path"] == "/blocked":
                await asyncio.to_thread(self.release_event.wait)
            self.body_reader.release_body(body)
            response = Response(bytes(LARGE_RESPONSE_BYTES) if scope["path"] == "/large" else str(len(body)))
        except TldpError as error:
            response = build_error_response(error)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    def connect(self, data=b""):
        client = self.exit_stack.enter_context(socket.create_connection(self.socket.getsockname(), timeout=30))
        client.sendall(data)
        return client


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(server_module, "_SEND_TIMEOUT_SECONDS", 1)
    server = HttpServer()
    thread = threading.Thread(target=server.run, args=([server.socket],))
    thread.start()
    wait_until(lambda: server.started)
    with server.exit_stack:
        yield server
    server.release_event.set()
    server.should_exit = True
    thread.join()


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(protocol, "REQUEST_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


def build_post_head(byte_count, path="/"):
    return f"POST {path} HTTP/1.1\r\ncontent-length: {byte_count}\r\n\r\n".encode()


def read_response(client):
    """Return the status code and the body of the next response, or None if the connection was closed."""
    with client.makefile("rb", buffering=0) as stream, suppress(ConnectionResetError):
        if status_line := stream.readline():
            headers = dict(line.strip().split(b": ", 1) for line in iter(stream.readline, b"\r\n"))
            return int(status_line.split()[1]), client.recv(int(headers[b"content-length"]), socket.MSG_WAITALL)
    return None


@pytest.mark.usefixtures("short_timeout")
def test_stalled_connections_are_closed(server):
    expected_statuses = {
        b"": [],
        b"\r\n": [],
        b"GET / HT": [408],
        b"GET / HTTP/1.1\r\nx: y\r\n": [408],
        build_post_head(10) + b"12345": [408],
        b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n5\r\n12345\r\n": [408],
        b"POST / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 10\r\n\r\n": [408],
        GET_REQUEST + b"GET /": [200, 408],
        build_post_head(10**7) + b"12345": [413],
    }
    clients = {data: server.connect(data) for data in expected_statuses}
    responses = {
        data: list(iter(lambda client=client: read_response(client), None)) for data, client in clients.items()
    }
    assert {data: [status for status, _ in each] for data, each in responses.items()} == expected_statuses
    assert json.loads(responses[b"GET / HT"][0][1])["type"].endswith(":request-timeout")


@pytest.mark.usefixtures("short_timeout")
@pytest.mark.parametrize(
    ("prefix", "chunk"), [(b"GET / HTTP/1.1\r\nx: ", b"y"), (build_post_head(10**5), b"y"), (GET_REQUEST, b"\r\n")]
)
def test_slow_data_does_not_extend_the_timeout(server, prefix, chunk):
    client = server.connect(prefix)
    with pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(chunk))


@pytest.mark.usefixtures("short_timeout")
def test_timeout_spares_steady_uploads_slow_responses_and_idle_connections(server, monkeypatch):
    monkeypatch.setattr(protocol, "MIN_BODY_BYTES_PER_TIMEOUT", 10)
    idle_client = server.connect(GET_REQUEST)
    blocked_client = server.connect(b"GET /blocked HTTP/1.1\r\n\r\nGET / HT")
    upload_client = server.connect(build_post_head(300))
    for _ in range(30):
        upload_client.sendall(bytes(10))
        time.sleep(TIMEOUT_SECONDS / 10)
    assert read_response(upload_client) == (200, b"300")
    server.release_event.set()
    assert read_response(blocked_client) == (200, b"0")
    idle_client.sendall(GET_REQUEST)
    assert [read_response(idle_client), read_response(idle_client)] == [(200, b"0")] * 2


def test_idle_timeout_applies_after_a_response_that_preceded_the_body(server):
    server.config.timeout_keep_alive = TIMEOUT_SECONDS
    client = server.connect(build_post_head(request_body.MAX_BODY_BYTES + 1))
    assert read_response(client)[0] == 413
    client.sendall(bytes(request_body.MAX_BODY_BYTES + 1))
    assert read_response(client) is None


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="requires Linux")
def test_client_that_reads_no_response_is_disconnected(server):
    client = server.connect(b"GET /large HTTP/1.1\r\n\r\n")
    assert client.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: server.connection_count == 0)


@pytest.mark.parametrize(
    ("header_lines", "expected_status"),
    [
        (b"x: " + b"y" * (MAX_HEADER_BYTES - 100) + b"\r\n", 200),
        (b"x: " + b"y" * MAX_HEADER_BYTES + b"\r\n", 431),
        (b"x: y\r\n" * MAX_HEADER_COUNT, 200),
        (b"x: y\r\n" * (MAX_HEADER_COUNT + 1), 431),
    ],
    ids=["large", "too_large", "many", "too_many"],
)
def test_header_limits(server, header_lines, expected_status):
    assert read_response(server.connect(b"GET / HTTP/1.1\r\n" + header_lines + b"\r\n"))[0] == expected_status


def test_connection_limit_evicts_stalled_and_then_idle_connections(server, monkeypatch):
    monkeypatch.setattr(LimitedHttpProtocol, "max_connections", 3)
    blocked_request = b"GET /blocked HTTP/1.1\r\n\r\n"
    idle_client = server.connect(GET_REQUEST)
    assert read_response(idle_client) == (200, b"0")
    busy_clients, stalled_client = [server.connect(blocked_request)], server.connect(b"GET /")
    for evicted_client in (stalled_client, idle_client):
        wait_until(lambda: len(server.server_state.tasks) == len(busy_clients) and server.connection_count == 3)
        busy_clients.append(server.connect(blocked_request))
        assert read_response(evicted_client) is None
    wait_until(lambda: len(server.server_state.tasks) == 3)
    assert read_response(server.connect()) is None
    server.release_event.set()
    assert [read_response(client) for client in busy_clients] == [(200, b"0")] * 3


def test_buffer_limit_rejects_only_large_bodies_until_memory_is_released(server, monkeypatch):
    monkeypatch.setattr(request_body, "MAX_BUFFERED_BYTES", 100_000)
    large_request = build_post_head(50_000) + bytes(50_000)
    stalled_client = server.connect(build_post_head(200_000) + bytes(100_000))
    wait_until(lambda: server.body_reader._buffered_byte_count == 100_000)
    assert read_response(server.connect(large_request))[0] == 503
    assert read_response(server.connect(build_post_head(1000) + bytes(1000))) == (200, b"1000")
    stalled_client.close()
    wait_until(lambda: server.body_reader._buffered_byte_count == 0)
    for _ in range(3):
        assert read_response(server.connect(large_request)) == (200, b"50000")
