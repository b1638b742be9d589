import hashlib
import re
import ssl
import time

import httpx
import pytest

from tests.dashboard.scenario import ADMIN_KEY, API_KEY, build_market_url
from tests.harness import Server
from tldp_pricing.dashboard import routes, sessions

ADMIN_ROUTES = [(*route.methods, re.sub("{.*?}", "cape", route.path)) for route in routes.router.routes]
COOKIE_NAME = sessions.get_cookie_name(hashlib.sha256(ADMIN_KEY.encode()).digest())
SINGLE_MARKET_CONFIG = '[markets.cape]\npolicy = "abe"\nprice = { min = 1, max = 2 }'
SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Without one, httpx loads the CA certificates for every request."""


def send_request(server, method, path, **options):
    return httpx.request(method, server.url + path, trust_env=False, timeout=60, verify=SSL_CONTEXT, **options)


def submit_sign_in_form(server, key=ADMIN_KEY, next_url="/", **headers):
    return send_request(server, "POST", "/dashboard/sign-in", data={"key": key, "next_url": next_url}, headers=headers)


def create_session_headers(server):
    return {"cookie": submit_sign_in_form(server).headers["set-cookie"].partition(";")[0]}


@pytest.mark.parametrize(("method", "path"), ADMIN_ROUTES)
def test_request_without_admin_credentials_returns_sign_in_form(server, method, path):
    for headers, expected_status in [
        ({}, 401),
        ({"authorization": "Bearer invalid key"}, 401),
        ({"cookie": f"{COOKIE_NAME}=99999999999.00"}, 401),
        ({"cookie": f"{COOKIE_NAME}=é".encode()}, 401),
        ({"authorization": f"Bearer {API_KEY}"}, 403),
    ]:
        response = send_request(server, method, path, headers=headers)
        assert (response.status_code, 'type="password"' in response.text) == (expected_status, True)
    assert not server.get_market("cape")["paused"]


def test_session_cookie_is_http_only_and_authorizes_only_dashboard(server):
    cookie = submit_sign_in_form(server).headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax", "Max-Age=43200"} <= set(cookie.split("; "))
    assert re.match(rf"{COOKIE_NAME}=\d+\.[0-9a-f]{{32}}\.[0-9a-f]{{64}};", cookie)
    assert "Secure" not in cookie
    assert "Secure" in submit_sign_in_form(server, origin=server.url.replace("http", "https")).headers["set-cookie"]
    assert send_request(server, "GET", "/", headers=create_session_headers(server)).status_code == 200
    assert send_request(server, "GET", "/markets", headers=create_session_headers(server)).status_code == 401
    assert [submit_sign_in_form(server, key).status_code for key in (API_KEY, "", "é")] == [403, 401, 401]
    assert ADMIN_KEY not in server.log


def test_token_is_invalid_after_expiry_key_rotation_or_modification():
    now = time.time()
    token = sessions.create_token(b"key", now)
    expires_at, signature = token.split(".", 1)
    assert sessions.verify_token(b"key", token, now + sessions.LIFETIME_SECONDS - 5)
    assert not sessions.verify_token(b"key", token, now + sessions.LIFETIME_SECONDS)
    assert not sessions.verify_token(b"new key", token, now)
    assert not sessions.verify_token(b"key", f"{int(expires_at) + 1}.{signature}", now)


def test_cookie_name_depends_on_key():
    assert sessions.get_cookie_name(b"key") != sessions.get_cookie_name(b"new key")


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_cross_origin_post_returns_forbidden(server, headers):
    pause_path = build_market_url("cape") + "/pause"
    assert send_request(server, "POST", pause_path, headers=create_session_headers(server) | headers).status_code == 403
    assert submit_sign_in_form(server, **headers).status_code == 403
    assert not server.get_market("cape")["paused"]


@pytest.mark.parametrize("next_url", ["//external.invalid", "/\\external.invalid", "https://external.invalid", ""])
def test_sign_in_does_not_redirect_to_external_url(server, next_url):
    assert submit_sign_in_form(server, next_url=next_url).headers["location"] == "/"


def test_server_without_keys_requires_no_authentication(tmp_path):
    with Server(tmp_path, SINGLE_MARKET_CONFIG) as server:
        response = send_request(server, "GET", "/")
        assert response.status_code == 200
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        assert "unsafe" not in response.headers["content-security-policy"]
        assert not [path for path in server.get_json("/openapi.json")["paths"] if "dashboard" in path or path == "/"]


def test_server_without_admin_key_rejects_all_sessions(tmp_path):
    with Server(tmp_path, SINGLE_MARKET_CONFIG, env={"TLDP_API_KEY": API_KEY}) as server:
        token = sessions.create_token(b"", time.time())
        response = send_request(server, "GET", "/", headers={"cookie": f"{sessions.get_cookie_name(b'')}={token}"})
        assert response.status_code == 401
        assert "has no admin key" in response.text
        assert submit_sign_in_form(server, "").status_code == 401
