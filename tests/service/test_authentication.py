"""API key authentication, cross-origin protection without keys, and startup errors."""

import socket

import pytest

from tests.harness import Server, run_cli

CONFIG = '[markets.shop]\npolicy = "tldp"\nprice = { min = 10, max = 40 }\n'
API_KEYS = {"TLDP_API_KEY": "checkout-key", "TLDP_ADMIN_KEY": "admin-key"}
PROXY_HEADERS = [
    {name: "192.0.2.7"} for name in ("X-Forwarded-For", "X-Forwarded-Host", "Forwarded", "X-Real-IP", "Via")
]


def test_each_documented_route_enforces_its_role(tmp_path):
    header_sets = [{}] + [{"authorization": f"Bearer {key}"} for key in ("wrong", *API_KEYS.values())]
    # One entry per header set: no key, wrong key, checkout key, admin key. None means that access is granted.
    expected_by_tag = {"health": [None] * 4, "checkout": [401, 401, None, None], "admin": [401, 401, 403, None]}
    with Server(tmp_path, CONFIG, env=API_KEYS) as server:
        paths = server.get_json("/openapi.json")["paths"]
        del server.http.headers["authorization"]
        assert len(paths) > 12
        for path, operations in paths.items():
            for method, operation in operations.items():
                url = path.replace("{name}", "shop").replace("{quote_id}", "q")
                status_codes = [
                    server.http.request(method, url, headers=headers).status_code for headers in header_sets
                ]
                auth_errors = [code if code in (401, 403) else None for code in status_codes]
                assert auth_errors == expected_by_tag[operation["tags"][0]], path
        assert server.http.get("/openapi.json").status_code == 401


def test_keyless_server_rejects_foreign_and_proxied_requests(tmp_path):
    with Server(tmp_path, CONFIG) as server:
        for headers in (
            {"origin": "https://shop.example"},
            {"origin": "null"},
            {"host": "rebound.example"},
            *PROXY_HEADERS,
        ):
            assert server.http.post("/markets/shop/pause", headers=headers).status_code == 403
            assert server.http.post("/quote", json={"market": "shop"}, headers=headers).status_code == 403
            assert server.http.get("/", headers=headers).status_code == 403
        # nginx's default request, and then a direct HTTP/1.0 request.
        for extra_header, expected_status in (("Connection: close\r\n", b"403"), ("", b"200")):
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
                client.sendall(f"GET /markets HTTP/1.0\r\nHost: 127.0.0.1\r\n{extra_header}\r\n".encode())
                assert client.recv(4096).split()[1] == expected_status
        market = server.http.get("/markets/shop", headers={"origin": server.url}).json()
        assert (market["paused"], market["counts"]["quotes"]) == (False, 0)
        port_conflict = run_cli(tmp_path, "serve", "--port", server.port)
        assert "--port" in port_conflict.stderr


def test_equal_keys_are_rejected(tmp_path):
    result = run_cli(tmp_path, "serve", "--port", "0", env={"TLDP_API_KEY": "secret", "TLDP_ADMIN_KEY": "secret\n"})
    assert result.returncode == 1
    assert "TLDP_API_KEY equals TLDP_ADMIN_KEY" in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--host", "0.0.0.0"], "TLDP_API_KEY"),
        (["--workers", "2"], "PostgreSQL"),
        (["--database", "mysql://u:secret@127.0.0.1:{port}/d"], "postgresql://"),
        (["--database", "sqlite:///tldp.toml"], "not a database"),
        (["absent.toml"], "tldp init"),
    ],
)
def test_invalid_serve_arguments_exit_with_error_message(tmp_path, unreachable_port, flags, expected_text):
    (tmp_path / "tldp.toml").write_text(CONFIG)
    result = run_cli(tmp_path, "serve", "--port", "0", *(flag.format(port=unreachable_port) for flag in flags))
    assert result.returncode == 1
    assert expected_text in result.stderr
    assert "Traceback" not in result.stderr
    assert "secret" not in result.stderr
