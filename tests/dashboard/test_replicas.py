"""Two PostgreSQL replicas behind an HTTPS proxy."""

import http.client
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect

from tests.dashboard.page_helpers import confirm_action, read_table
from tests.dashboard.scenario import ADMIN_KEY, KEY_ENV, build_market_url
from tests.harness import Server

CONFIG = """
[markets.shop]
price = { min = 0.5, max = 1.5, relative_to = "list_price" }
"""


class ProxyHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.read())

    do_GET = do_POST = forward_request


@contextmanager
def start_https_proxy(directory):
    """Yield a server that terminates TLS and forwards to its `upstream_port` on loopback."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "certificate.pem", directory / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def test_secure_session_pause_and_sign_out_apply_to_every_replica(browser, postgres, tmp_path):
    env = KEY_ENV | {"TLDP_DATABASE_URL": postgres.create_database()}
    with (
        Server(tmp_path / "first", CONFIG, env=env) as first,
        Server(tmp_path / "second", CONFIG, env=env) as second,
        start_https_proxy(tmp_path) as proxy,
        browser.new_context(base_url=f"https://127.0.0.1:{proxy.server_port}", ignore_https_errors=True) as context,
    ):
        page, proxy.upstream_port = context.new_page(), first.port
        page.goto(build_market_url("shop"))
        page.get_by_label("Admin key").fill(ADMIN_KEY)
        page.keyboard.press("Enter")
        confirm_action(page, "Pause")
        expect(page.locator(".page-title .badge")).to_have_text("Paused")
        (cookie,) = context.cookies()
        assert cookie["secure"]

        proxy.upstream_port = second.port
        page.reload()
        expect(page.locator(".page-title .badge")).to_have_text("Paused")
        quotes = second.request_quotes("shop", 2, item_id="fern", list_price=10)
        assert quotes[0]["reason"] == "paused"
        second.send_feedback(quotes, 10, wait=False)
        for query in ("", "?sort=change&last=7+days", "?find=FER&sort=stock"):
            page.goto(build_market_url("shop") + "/items" + query)
            assert read_table(page, "#items")["fern"][3:7] == ["2", "2", "2", "20.00"]
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Admin key")).to_be_visible()

        proxy.upstream_port = first.port
        context.add_cookies([cookie])
        assert page.goto("/").status == 401
