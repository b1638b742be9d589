import sqlite3
from contextlib import closing
from itertools import combinations

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from tests.harness import TEST_CLOCK_FLAGS, Server
from tldp_pricing.api.app import create_app
from tldp_pricing.api.auth import ApiKeys
from tldp_pricing.errors import TldpError

KEY_ENV = {"TLDP_API_KEY": "api-key", "TLDP_ADMIN_KEY": "admin-key", "TLDP_READ_KEY": "read-key"}
CONFIG = """
[markets.shop]
policy = "abe"
price = { min = 10, max = 40 }
baseline_price = 20
covariates.visits = { min = 0, max = 10 }
"""
CUSTOMER_ID, QUOTE_ID = "private-customer", "private-quote"
PATH_PARAMETERS = {"name": "shop", "quote_id": QUOTE_ID, "kind": "silence", "subpath": "", "page": "what-if"}
PUBLIC_ROUTES = {
    ("GET", "/healthz"),
    ("GET", "/readyz"),
    ("GET", "/dashboard/sign-in"),
    ("POST", "/dashboard/sign-in"),
}
READER_API_ROUTES = {
    ("GET", "/markets"),
    ("GET", "/markets/{name}"),
    ("POST", "/markets/{name}/curve"),
    ("GET", "/markets/{name}/inventory"),
    ("GET", "/markets/{name}/inventory/history"),
    ("GET", "/markets/{name}/audit"),
    ("GET", "/markets/{name}/items"),
    ("GET", "/markets/{name}/phases"),
    ("GET", "/markets/{name}/report"),
    ("GET", "/metrics"),
    ("GET", "/config/versions"),
    ("GET", "/clock"),
    ("GET", "/openapi.json"),
}
READER_DASHBOARD_ROUTES = {
    ("GET", "/"),
    ("GET", "/dashboard/markets/{name}"),
    ("GET", "/dashboard"),
    ("GET", "/dashboard/search"),
    ("GET", "/dashboard/markets/{name}/report.csv"),
    ("GET", "/dashboard/markets/{name}/{page}"),
    ("GET", "/dashboard/{subpath}"),
    ("POST", "/dashboard/sign-out"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("read_key"), CONFIG, *TEST_CLOCK_FLAGS, env=KEY_ENV) as server:
        server.request_quote("shop", covariates={"visits": 3}, customer_id=CUSTOMER_ID, quote_id=QUOTE_ID)
        yield server


def list_app_routes():
    """Return the method and path template of every route of the application, including those outside OpenAPI."""
    app = create_app(None, ApiKeys())._app
    return sorted(
        {(method, route.path_format) for route in iter_route_contexts(app.routes) for method in route.methods}
    )


def dump_store(server):
    with closing(sqlite3.connect(server.directory / "tldp.db")) as connection:
        return [statement for statement in connection.iterdump() if "revoked_sessions" not in statement]


def create_reader_client(server, credential_type):
    client = httpx.Client(base_url=server.url, trust_env=False, timeout=60)
    if credential_type == "bearer":
        client.headers["authorization"] = "Bearer read-key"
    else:
        assert client.post("/dashboard/sign-in", data={"key": "read-key"}).status_code == 303
    return closing(client)


@pytest.mark.parametrize("credential_type", ["bearer", "cookie"])
def test_read_key_never_writes_and_reads_no_ids(server, credential_type):
    app_routes, initial_dump = list_app_routes(), dump_store(server)
    assert {("POST", "/dashboard/markets/{name}/pause"), ("POST", "/quote")} < set(app_routes)
    allowed_routes = READER_DASHBOARD_ROUTES | (READER_API_ROUTES if credential_type == "bearer" else set())
    with create_reader_client(server, credential_type) as client:
        cookies = dict(client.cookies)
        for method, template in app_routes:
            if (method, template) in PUBLIC_ROUTES:
                continue
            client.cookies = cookies  # Sign-out deletes the cookie.
            body = {"covariates": {"visits": 1}} if method == "POST" else None
            query = {"group_by": "visits"} if template.endswith("/audit") else None
            response = client.request(method, template.format(**PATH_PARAMETERS), json=body, params=query)
            if (method, template) in allowed_routes:
                assert response.status_code in (200, 303), template
                assert CUSTOMER_ID not in response.text, template
                assert QUOTE_ID not in response.text, template
            else:
                is_authenticated = credential_type == "bearer" or template.startswith("/dashboard/")
                assert response.status_code == (403 if is_authenticated else 401), template
    assert dump_store(server) == initial_dump


def test_admin_session_keeps_write_access_and_recent_quotes(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        client.post("/dashboard/sign-in", data={"key": "admin-key"})
        assert CUSTOMER_ID in client.get("/dashboard/markets/shop").text
        assert client.post("/dashboard/markets/shop/resume").status_code == 303


@pytest.mark.parametrize(("variable", "other_variable"), list(combinations(KEY_ENV, 2)))
def test_equal_keys_are_rejected(monkeypatch, variable, other_variable):
    for name, key in (KEY_ENV | {variable: " same", other_variable: "same"}).items():
        monkeypatch.setenv(name, key)
    with pytest.raises(TldpError, match=f"{variable} equals {other_variable}"):
        ApiKeys.from_environment()


def test_read_key_requires_another_key(monkeypatch):
    for name, key in (dict.fromkeys(KEY_ENV, "") | {"TLDP_READ_KEY": "read-key"}).items():
        monkeypatch.setenv(name, key)
    with pytest.raises(TldpError, match="TLDP_READ_KEY is the only key"):
        ApiKeys.from_environment()
