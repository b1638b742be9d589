"""One server as it is deployed: behind nginx, scraped by Prometheus, and with few file descriptors."""

import json
import re
import resource
import shutil
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import require_program
from tests.harness import TLDP_COMMAND, Server, find_free_port, wait_until
from tldp_pricing.api.auth import ApiKeys, authenticate_request
from tldp_pricing.config.encoder import MAX_VALUE_LENGTH
from tldp_pricing.errors import ForbiddenError

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
KEYS = {"TLDP_API_KEY": "checkout-key", "TLDP_ADMIN_KEY": "admin-key"}
MAX_DESCRIPTORS = 400
CONFIG = """
[markets.shop]
policy = "tldp"
price = { min = 10, max = 40 }
baseline_price = 20
covariates.plan = { levels = ["a", "b"], optional = true }
"""
NGINX_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    %s
}
"""


def is_sighup_blocked(pid):
    mask = re.search(r"SigBlk:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (signal.SIGHUP - 1) & 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server that received SIGHUP while it was importing its modules."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("requires Linux")
    server = Server(tmp_path_factory.mktemp("production"), CONFIG, env=KEYS, command=TLDP_COMMAND).start_process()
    with ExitStack() as stack:
        stack.push(server)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (100, MAX_DESCRIPTORS))
        wait_until(lambda: is_sighup_blocked(server.process.pid))
        server.process.send_signal(signal.SIGHUP)
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def promtool():
    return require_program(shutil.which("promtool"), "promtool")


@contextmanager
def run_nginx(directory, server_blocks, port):
    nginx = require_program(shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx")
    (directory / "nginx.conf").write_text(NGINX_TEMPLATE % server_blocks)

    def is_listening():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.terminate()


def build_shipped_config(directory, port, upstream_port):
    """Return deploy/nginx.conf for `port` on loopback, and a TLS context that trusts its new certificate."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tldp"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    config = (DEPLOY_DIRECTORY / "nginx.conf").read_text().replace("/etc/ssl/tldp", str(directory))
    config = config.replace(":8000", f":{upstream_port}").replace("listen 443", f"listen 127.0.0.1:{port}")
    return config, ssl.create_default_context(cafile=directory / "certificate.pem")


def read_samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_sighup_during_startup_reloads_the_config_afterwards(server):
    wait_until(lambda: "the config was reloaded" in server.log, 120)


def test_stalled_connections_beyond_the_descriptor_limit_do_not_block_quotes(server):
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (MAX_DESCRIPTORS, MAX_DESCRIPTORS)
    with ExitStack() as stack:
        for _ in range(MAX_DESCRIPTORS + 50):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(b"POST /quote HT")
        with httpx.Client(base_url=server.url, headers=server.http.headers, trust_env=False) as new_client:
            assert new_client.post("/quote", json={"market": "shop"}).status_code == 200


def test_shipped_nginx_config_serves_the_api_and_the_dashboard(server, tmp_path):
    port = find_free_port()
    config, tls_context = build_shipped_config(tmp_path, port, server.port)
    url, checkout_headers = f"https://127.0.0.1:{port}", {"authorization": "Bearer checkout-key"}
    with run_nginx(tmp_path, config, port), httpx.Client(base_url=url, verify=tls_context, trust_env=False) as client:
        assert client.post("/quote", json={"market": "shop"}).status_code == 401
        batch = json.dumps({"quotes": [{"market": "shop", "quote_id": "a/b c"}]}) + " " * 7 * 2**20
        assert client.post("/quote/batch", content=batch, headers=checkout_headers).status_code == 200
        assert client.get("/quotes/a%2Fb%20c", headers=checkout_headers).json()["quote_id"] == "a/b c"

        response = client.post("/dashboard/sign-in", data={"key": "admin-key"}, headers={"origin": url})
        assert (response.status_code, response.headers["location"]) == (303, "/")
        assert "Secure" in response.headers["set-cookie"]
        assert client.post("/dashboard/markets/shop/pause", headers={"origin": "https://other"}).status_code == 403
        for action, expected_reason in ("pause", "paused"), ("resume", "policy"):
            assert client.post(f"/dashboard/markets/shop/{action}", headers={"origin": url}).status_code == 303
            assert server.request_quote("shop")["reason"] == expected_reason


@pytest.mark.parametrize("is_shipped", [False, True])
def test_request_from_nginx_is_not_local_without_keys(tmp_path, is_shipped):
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        port, upstream_port = find_free_port(), upstream.getsockname()[1]
        config = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://127.0.0.1:{upstream_port}; }} }}"
        if is_shipped:
            config, tls_context = build_shipped_config(tmp_path, port, upstream_port)
        with run_nginx(tmp_path, config, port), ExitStack() as stack:
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            if is_shipped:
                client = stack.enter_context(tls_context.wrap_socket(client, server_hostname="127.0.0.1"))
            client.sendall(b"GET /markets HTTP/1.1\r\nHost: localhost\r\n\r\n")
            upstream.settimeout(30)
            request_line, *lines = stack.enter_context(upstream.accept()[0]).recv(65536).strip().lower().splitlines()
    with pytest.raises(ForbiddenError, match="through a proxy"):
        authenticate_request(ApiKeys(), dict(line.split(b": ") for line in lines), request_line[-3:].decode())


def test_promtool_accepts_the_rules_and_the_metrics(server, promtool):
    rules_path = DEPLOY_DIRECTORY / "alerts.yml"
    metrics_text = server.http.get("/metrics").text
    for arguments in (
        ["check", "rules", rules_path],
        ["test", "rules", Path(__file__).with_name("alerts_test.yml")],
        ["check", "metrics"],
    ):
        result = subprocess.run([promtool, *arguments], input=metrics_text, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"tldp_\w+", rules_path.read_text())) <= {sample.name for sample in read_samples(server)}


def test_metrics_have_error_series_worker_labels_and_disjoint_states(server):
    server.send_feedback([server.request_quote("shop")], 20)
    server.http.get("/markets/shop/quotes", params={"limit": 0})
    samples = read_samples(server)

    def sum_values(name, **labels):
        values = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return sum(values) if values else None

    assert sum_values("tldp_quotes_by_state") == sum_values("tldp_quotes_total") > 0
    assert sum_values("tldp_responses_total") == sum_values("tldp_request_seconds_count")
    assert sum_values("tldp_responses_total", status="422") >= 1
    for status_code in ("500", "503"):
        assert sum_values("tldp_responses_total", status=status_code) == 0
        assert sum_values("tldp_request_seconds_count", route="/quote", status=status_code) == 0
    process_samples = [each for each in samples if "market" not in each.labels or each.name == "tldp_model_lag"]
    assert {each.labels["worker"] for each in process_samples} == {f"{socket.gethostname()}:{server.process.pid}"}


def test_covariate_length_is_limited(server):
    assert server.request_quote("shop", covariates={"plan": "x" * MAX_VALUE_LENGTH})["warnings"]
    assert server.post_for_error("/quote", market="shop", covariates={"plan": "x" * 250_000}) == (
        422,
        "covariates.plan has 250,000 characters, and the maximum is 1,000",
    )
    assert server.post_for_error("/quote", market="shop", covariates={"plan": 10**400})[0] == 422


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("since=21000107", False),
        ("until=21000107", True),
        ("until=4100000000", True),
        ("since=0", True),
        ("since=2100", "ISO 8601"),
        ("since=21000107120000", "ISO 8601"),
        ("since=21001307", "month"),
        ("status=open", "did you mean 'state'?"),
        ("state=open&state=void", "state is repeated"),
    ],
)
def test_filter_is_applied_or_rejected(server, query, expected):
    server.request_quote("shop")
    response = server.http.get(f"/markets/shop/quotes?{query}")
    if isinstance(expected, bool):
        assert bool(response.json()["quotes"]) == expected
    else:
        assert response.status_code == 422
        assert expected in response.json()["detail"]
