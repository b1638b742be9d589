"""No request causes a 500 response, corrupts a model, exhausts memory or leaks into the log."""

import contextlib
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults.workload import assert_counters_match_rows, build_market_config, compute_revenue, wait_until_trained
from tests.harness import Server
from tldp_pricing.api.request_body import MAX_BATCH_BODY_BYTES, MAX_BODY_BYTES
from tldp_pricing.errors import TldpError
from tldp_pricing.store.database import Store

SECRET = "kept-out-of-logs"
API_KEYS = {"TLDP_API_KEY": f"checkout-{SECRET}", "TLDP_ADMIN_KEY": f"admin-{SECRET}"}
RISK_COVARIATE = 'covariates.risk = { levels = ["LOW", "HIGH"], optional = true }'
SCORE_COVARIATE = "covariates.itcscore = { min = 0, max = 900, optional = true }"
CONFIG = "".join(
    [
        build_market_config("cape", RISK_COVARIATE, SCORE_COVARIATE, policy="guided"),
        build_market_config("levels", RISK_COVARIATE, policy="guided"),
        build_market_config("revenue", 'outcome = "revenue"', 'silence = "void"', policy="guided"),
        build_market_config("short_window", 'window = "1s"'),
        build_market_config("shop"),
    ]
)
MEMORY_HEADROOM_BYTES = 200 * 2**20


@pytest.fixture(scope="module")
def server(module_database_url, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("input"), CONFIG, "--database", module_database_url, env=API_KEYS) as server:
        yield server
        assert_counters_match_rows(module_database_url)
    assert SECRET not in server.log
    assert '"level": "error"' not in server.log
    assert all(json.loads(line)["message"] for line in server.log.splitlines())


@contextlib.contextmanager
def limit_memory(server):
    """Limit the server's data segment to its current size plus MEMORY_HEADROOM_BYTES, if `prlimit` is available."""
    if not hasattr(resource, "prlimit"):
        yield
        return
    pid = server.process.pid
    used_bytes = int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_DATA, (used_bytes + MEMORY_HEADROOM_BYTES, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)


def build_large_body(prefix, item, suffix):
    """Repeat `item` between `prefix` and `suffix` until the body is just below MAX_BATCH_BODY_BYTES."""
    return prefix + ",".join([item] * ((MAX_BATCH_BODY_BYTES - 100) // (len(item) + 1))) + suffix


def generate_oversized_requests():
    """Yield (path, body, accepted status codes) for requests that exceed a size, nesting or count limit."""
    request_prefix = '{"market": "shop", "covariates": {"visits": '
    many_keys = ",".join(f'"{index:x}":0' for index in range(MAX_BATCH_BODY_BYTES // 11))
    yield "/quote", " " * (MAX_BODY_BYTES + 1), {413}
    yield "/dashboard/sign-in", " " * MAX_BODY_BYTES, {413}
    yield "/quote/batch", " " * (MAX_BATCH_BODY_BYTES + 1), {413}
    yield "/quote", request_prefix + "[" * 100_000 + "]" * 100_000 + "}}", {422}
    yield "/markets/shop/curve", '{"covariates": ' + '{"a":' * 20_000 + "1" + "}" * 20_001, {422}
    yield "/quote", request_prefix + "9" * 200_000 + "}}", {422}
    yield "/quote", json.dumps({"market": "shop", "quote_id": "x" * 201}), {422}
    yield "/quote/batch", json.dumps({"quotes": [{"market": "shop"}] * 1001}), {422}
    for path in ("/quote/batch", "/quote/batch?other=route"):
        yield path, build_large_body('{"quotes": [', "{}", "]}"), {413, 422}
        yield path, build_large_body('{"quotes": [' + request_prefix + "[", "[[]]", "]}}]}"), {413, 422}
        yield path, '{"quotes": [{"market": "shop", "covariates": {' + many_keys + "}}]}", {413, 422}
        yield path, '{"quotes": [],' + many_keys + "}", {413, 422}
    yield "/quotes/shown", build_large_body('{"quote_ids": [', '"a"', "]}"), {413, 422}


def test_oversized_requests_are_rejected_with_bounded_memory_and_response(server):
    with limit_memory(server):
        for path, body, expected_statuses in generate_oversized_requests():
            response = server.http.post(path, content=body)
            assert response.status_code in expected_statuses, (path, body[:80])
            assert len(response.content) < 2000
        assert server.get_counts("shop")["quotes"] == 0


@pytest.mark.parametrize(
    ("prefix", "chunk"),
    [
        ("GET /healthz?", "a" * 65536),
        ("GET /healthz HTTP/1.1\r\nx: ", "a" * 65536),
        ("GET /healthz HTTP/1.1\r\n", "x: y\r\n" * 10_000),
    ],
    ids=["url", "header_value", "header_count"],
)
def test_unbounded_request_head_closes_connection_before_authentication(server, prefix, chunk):
    with limit_memory(server), socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(prefix.encode())
        with pytest.raises(ConnectionError):
            client.sendall(chunk.encode() * 500)
    assert server.is_ready()


def test_size_limit_applies_to_chunked_body(server):
    with limit_memory(server):
        assert server.http.post("/quote", content=(b" " * 2**20 for _ in range(300))).status_code == 413


def test_non_finite_numbers_are_rejected_and_extreme_values_keep_model_finite(server):
    quotes = server.request_quotes("revenue", 60, covariates={"visits": 1e308})
    for value in ("NaN", "Infinity", "-1e999", "1e300", '"nan"'):
        body = f'{{"quote_id": "{quotes[0]["quote_id"]}", "revenue": {value}}}'
        assert server.http.post("/feedback", content=body).status_code == 422
    for value in ("NaN", "1e999", '"nan"'):
        body = f'{{"market": "revenue", "covariates": {{"visits": {value}}}}}'
        assert server.http.post("/quote", content=body).status_code == 422
    extreme_revenues = iter([1e15, -1e15, 5e-324] * 20)
    server.send_feedback(quotes, lambda _: next(extreme_revenues))
    assert server.get_market("revenue")["alarms"] == []
    assert None not in server.post_json("/markets/revenue/curve")["profit"]
    assert 10 <= server.request_quote("revenue")["price"] <= 40


def test_unseen_covariate_level_is_priced_and_trained(server):
    server.send_feedback(server.request_quotes("levels", 60, covariates={"risk": "LOW"}), compute_revenue)
    for level, expects_warning in (("HIGH", False), (SECRET, True)):
        quotes = server.request_quotes("levels", 30, covariates={"risk": level})
        assert bool(quotes[0]["warnings"]) == expects_warning
        server.send_feedback(quotes, compute_revenue)
    assert wait_until_trained(server, "levels")["learned"] == 120


def test_early_duplicate_or_missing_feedback_gives_one_outcome_per_quote(server):
    assert server.post_for_error("/feedback", quote_id="early", revenue=20)[0] == 404
    quote = server.request_quote("short_window", quote_id="early")
    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda _: server.send_feedback([quote], 20)[0], range(4)))
    assert statuses.count("duplicate") == 3
    server.request_quote("short_window", customer_id=SECRET)
    counts = wait_until_trained(server, "short_window")
    assert (counts["settled"], counts["expired"], counts["learned"]) == (1, 1, 2)
    assert server.get_market("short_window")["revenue"] == 20


def test_error_response_does_not_echo_api_key(server):
    for header in (f"Bearer wrong-{SECRET}", API_KEYS["TLDP_ADMIN_KEY"], f"Bearer {API_KEYS['TLDP_API_KEY']}"):
        response = server.http.get(f"/markets?key={SECRET}", headers={"authorization": header})
        assert response.status_code in (401, 403)
        assert SECRET not in response.text
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"GET / HTTP/1.1\r\nauthorization: Bearer {SECRET}\0\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    "url_template",
    [
        "postgresql://shop:{password}@127.0.0.1:{port}/shop",
        "postgresql://shop@127.0.0.1:{port}/shop?password={password}",
        "postgresql://shop:a@{password}@127.0.0.1:{port}/shop",
        "postgresql://shop:a@127.0.0.1:{port}/{password}@127.0.0.1:{port}/shop",
        "postgresql://127.0.0.1:{password}/shop",
        "postgresql://shop:{password}@127.0.0.1:{port}/shop?connect_timeout=soon",
        "mysql://shop:{password}@127.0.0.1:{port}/shop",
        "host=127.0.0.1 port={port} password={password}",
    ],
)
def test_database_url_error_omits_password(url_template, unreachable_port):
    with pytest.raises(TldpError) as error:
        Store(url_template.format(password=SECRET, port=unreachable_port)).migrate_schema()
    assert SECRET not in str(error.value)
