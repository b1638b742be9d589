"""The stores of release 0.2.0 open without data loss and keep working, on SQLite and PostgreSQL."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.faults.workload import assert_counters_match_rows
from tests.harness import PostgresServer, Server
from tests.releases.contents import read_contents, select_expected_fields
from tests.releases.stores import read_tables
from tldp_pricing.store.database import Store

FIXTURE_DIRECTORY = Path(__file__).with_name("0.2.0")


@pytest.fixture(scope="module")
def expected(module_database_url):
    """The API responses that the release recorded for its store on this back end."""
    return json.loads((FIXTURE_DIRECTORY / f"{module_database_url.partition(':')[0]}.json").read_text())


@pytest.fixture(scope="module")
def server(module_database_url, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.copy(FIXTURE_DIRECTORY / "past.csv", directory)
    if module_database_url.startswith("sqlite"):
        shutil.copy(FIXTURE_DIRECTORY / "tldp.db", module_database_url.removeprefix("sqlite:///"))
    else:
        command = [PostgresServer.find_bin_directory() / "pg_restore", "--no-owner", "--single-transaction"]
        subprocess.run([*command, f"--dbname={module_database_url}", FIXTURE_DIRECTORY / "tldp.dump"], check=True)
    with Server(directory, (FIXTURE_DIRECTORY / "tldp.toml").read_text(), "--database", module_database_url) as server:
        yield server


def assert_customers_keep_arms_and_prices(server, records):
    # The records are newest first, and the config change that began the second phase preceded `q-10`.
    customer_records = [record for record in records[:20] if record["customer_id"]]
    assert {record["reason"] for record in customer_records} == {"policy", "holdout"}
    for record in customer_records:
        customer_id = "account-20" if record["quote_id"] == "q-20" else record["customer_id"]
        quote = server.request_quote("shop", covariates={"visits": 0.5}, customer_id=customer_id)
        expected_reason = "held" if record["reason"] == "policy" else "holdout"
        assert (quote["reason"], quote["price"]) == (expected_reason, record["price"])


def assert_inventory_counts_sales(server):
    assert server.request_quote("catalogue", covariates={"visits": 3}, item_id="item-0")["reason"] == "sold_out"
    quotes = [server.get_json(f"/quotes/item-q-{index}") for index in (3, 5)]
    assert server.send_feedback(quotes, lambda quote: quote["price"]) == ["duplicate", "recorded"]
    assert server.get_json("/markets/catalogue/inventory", item_id="item-1")["inventory"][0]["units"] == 6


def test_released_store_opens_unchanged_and_accepts_requests(server, expected, module_database_url):
    # The last digit of an aggregate depends on the order of its summation.
    responses = json.loads(
        json.dumps(expected["responses"]), parse_float=lambda text: pytest.approx(float(text), abs=1e-12)
    )
    for path, response in responses.items():
        assert select_expected_fields(response, server.http.get(path).raise_for_status().json()) == response, path
    assert select_expected_fields(expected["markets"], read_contents(server)) == expected["markets"]
    with closing(Store(module_database_url)) as store, store.begin_read() as connection:
        stored_text = repr(read_tables(connection))
    assert ("'c-12'" in stored_text, "'c-13'" in stored_text) == (True, False)  # `c-13` was erased.

    assert server.request_quote("silent", covariates={"visits": 1})["reason"] == "paused"
    open_quote = server.get_json("/quotes/q-28")
    fields = {key: open_quote[key] for key in ("covariates", "customer_id", "labels")}
    assert server.request_quote("shop", **fields)["quote_id"] == "q-28"
    assert_customers_keep_arms_and_prices(server, expected["markets"]["shop"]["quotes"])
    assert_inventory_counts_sales(server)

    event = {"quote_id": "q-0", "revenue": 20, "profit": 14}
    assert server.post_json("/feedback", **event, event_id="renewal")["status"] == "duplicate"
    assert server.post_json("/feedback", **event, event_id="second-renewal")["status"] == "recorded"
    assert server.get_market("shop")["revenue"] == pytest.approx(expected["markets"]["shop"]["revenue"] + 20)
    assert server.post_json("/customers/erase", customer_id="account-20") == {"quotes": 2}
    assert_counters_match_rows(module_database_url)
