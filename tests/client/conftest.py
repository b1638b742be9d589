import asyncio
import inspect
import json
import ssl
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.harness import Server
from tldp_pricing.client import AsyncClient, Client

API_KEY = "checkout-key-0123456789"
ADMIN_KEY = "admin-key-0123456789"

CONFIG = """
[defaults]
policy = "tldp"
price = { min = 10, max = 40 }
covariates = { basket = { min = 0, max = 90, optional = true } }
[markets.shop]
[markets.paused]
[markets.short-window]
window = "2s"
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    env = {"TLDP_API_KEY": API_KEY, "TLDP_ADMIN_KEY": ADMIN_KEY}
    with Server(tmp_path_factory.mktemp("client"), CONFIG, env=env) as server:
        yield server


@pytest.fixture(autouse=True)
def empty_trust_store(monkeypatch):
    """The tests use plain HTTP, and loading the certificates would take most of a short test's time."""
    monkeypatch.setattr(httpx, "create_ssl_context", lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


class FaultInjectionHandler(BaseHTTPRequestHandler):
    """Forwards each request and injects the next of `pending_faults` or, if there is none, `persistent_fault`."""

    def do_POST(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        proxy.requests.append((self.path, body))
        proxy.request_headers.append(self.headers)
        if len(body) > proxy.max_body_bytes:
            return self.write_response(413, {})
        fault = proxy.pending_faults.popleft() if proxy.pending_faults else proxy.persistent_fault
        if isinstance(fault, tuple):
            return self.write_response(*fault)
        if isinstance(fault, bytes):
            return self.write_endless_response(fault)
        headers = {name: self.headers[name] for name in ("authorization", "content-type")}
        response = proxy.upstream.request(self.command, self.path, content=body, headers=headers)
        proxy.responses.append(response.json())
        if callable(fault):
            return self.write_response(response.status_code, {}, json.dumps(fault(response.json())).encode())
        if fault == "stall":
            proxy.teardown_event.wait()
        return None if fault else self.write_response(response.status_code, {}, response.content)

    do_GET = do_POST

    def write_response(self, status_code, headers, body=b"<h1>Proxy error</h1>"):
        self.send_response(status_code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def write_endless_response(self, prefix):
        with suppress(OSError):
            self.wfile.write(prefix)
            while not self.server.teardown_event.wait(0.02):
                self.wfile.write(b" ")

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(server):
    """A fault-injecting proxy.

    "drop" and "stall" affect the response, and a function transforms its JSON. A tuple of status code, headers and
    optional body replaces it. A bytes value starts a response that continues slowly and never ends.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectionHandler) as proxy:
        proxy.socket.listen(128)  # The default backlog of 5 would delay concurrent connections by a second.
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        proxy.pending_faults, proxy.persistent_fault = deque(), None
        proxy.requests, proxy.request_headers, proxy.responses = [], [], []
        proxy.max_body_bytes = float("inf")
        proxy.teardown_event = threading.Event()
        proxy.upstream = httpx.Client(base_url=server.url, trust_env=False, verify=False)
        threading.Thread(target=proxy.serve_forever, args=(0.005,)).start()
        yield proxy
        proxy.teardown_event.set()
        proxy.shutdown()
        proxy.upstream.close()


class BlockingAdapter:
    """Wraps an `AsyncClient` in the interface of `Client`, so that the same tests cover both."""

    def __init__(self, *args, **kwargs):
        self.client, self.runner = AsyncClient(*args, **kwargs), asyncio.Runner()

    def __getattr__(self, name):
        method = getattr(self.client, name)
        if inspect.iscoroutinefunction(method):
            return lambda *args, **kwargs: self.runner.run(method(*args, **kwargs))
        return method

    def close(self):
        self.aclose()
        self.runner.close()


@pytest.fixture(params=[Client, BlockingAdapter], ids=["sync", "async"])
def client_factory(request, proxy):
    clients = []

    def create_client(api_key=API_KEY, **options):
        clients.append(request.param(proxy.url, api_key, **{"timeout": 20, "fallback_after": 20} | options))
        return clients[-1]

    yield create_client
    proxy.persistent_fault = None
    for client in clients:
        client.close()
