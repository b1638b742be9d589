"""Write the fixture of the version in pyproject.toml: `python -m tests.releases.make_fixture [--force]`.

A fixture has a config with its history files, a SQLite store, a dump of a PostgreSQL store, and each store's API
responses. `--force` replaces an existing fixture, which is allowed only until its version is released.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path
from random import Random

from tests.harness import PostgresServer, Server, run_cli, wait_until
from tests.releases.contents import read_contents

PYPROJECT_PATH = Path(__file__).resolve().parents[2] / "pyproject.toml"
CONFIG = """\
[defaults]
window = "3650d"
seed = 1
currency = "EUR"
covariates = { visits = {}, plan = { levels = ["basic", "pro"], optional = true } }

[markets.shop]
price = { min = 10, max = 40, step = 0.5 }
baseline_price = 20
cost = 5
tax_rate = 0.2
hold = "3650d"
holdout = 0.3
labels = ["region"]
sources = [{ path = "past.csv", price = "price", sold = "sold" }]

[markets.catalogue]
price = { min = 0.5, max = 1.5, relative_to = "list_price" }
timezone = "Europe/Berlin"
sources = [{ path = "past.csv", price = "price", sold = "sold", item_id = "item", list_price = "list_price" }]

[markets.silent]
price = { min = 10, max = 40 }
baseline_price = 20
policy = "tldp"
window = "1s"
sources = [{ market = "shop" }]
"""
FIRST_PHASE_CONFIG = CONFIG.replace("holdout = 0.3", "holdout = 0.5")
RECORDED_PATHS = (
    "/config/versions",
    "/markets/shop/phases",
    "/markets/shop/report?group_by=reason",
    "/markets/shop/audit?group_by=region",
    "/markets/catalogue/items",
    "/markets/catalogue/inventory",
    "/markets/catalogue/inventory/history?item_id=item-1",
    "/markets/catalogue/report?group_by=item_id",
    *(f"/quotes/{quote_id}/explanation" for quote_id in ("q-0", "q-4", "q-21", "q-27", "item-q-0", "set:1")),
)
# These values, or the last of them in an inventory history, depend on the time of the request.
TIME_DEPENDENT_KEYS = ("committed_units", "open_since", "at")


def write_history(path, rng):
    prices = [rng.randint(13, 37) for _ in range(100)]
    rows = [
        f"{rng.randint(0, 9)},item-{index % 3},25,{price},{int(price < rng.randint(15, 35))}\n"
        for index, price in enumerate(prices)
    ]
    path.write_text("visits,item,list_price,price,sold\n" + "".join(rows))


def populate_shop(server, rng):
    """Store two phases, with open quotes, an alias, an amendment, a void, events, a link and an erasure."""

    def request_quote(index, quote_id=None):
        return server.request_quote(
            "shop",
            quote_id=quote_id or f"q-{index}",
            customer_id=f"c-{index}",
            covariates={"visits": index % 9, "plan": ["basic", "pro", "gold"][index % 3]},
            labels={"region": ["north", "south"][index % 2]},
        )

    def sample_revenue(quote):
        return quote["price"] * (quote["quote_id"] == "q-0" or rng.random() < 0.6)

    server.send_feedback([request_quote(index) for index in range(10)], sample_revenue)
    assert server.reload_config(CONFIG) == "the config was reloaded"
    server.send_feedback([request_quote(index) for index in range(10, 30)][:15], sample_revenue)
    request_quote(29, "alias")
    server.post_json("/feedback", quote_id="q-1", revenue=7.5, profit=-1, amend=True)
    server.post_json("/feedback", quote_id="q-0", event_id="renewal", revenue=20, profit=14)
    server.post_json("/feedback", quote_id="q-0", event_id="refund", revenue=-6)
    server.post_json("/quotes/q-2/void")
    server.post_json("/customers/link", customer_id="account-20", previous_id="c-20")
    server.post_json("/customers/erase", customer_id="c-13")


def populate_catalogue(server):
    """Store items, a choice set, a dated price and inventory. `item-0` sells out, and `item-1` keeps 7 units."""
    entries = [{"item_id": "item-0", "units": 2}, {"item_id": "item-1", "units": 9, "expected_quote_count": 50}]
    server.post_json(
        "/markets/catalogue/inventory", inventory=[entry | {"expires_at": "2099-01-01T00:00:00Z"} for entry in entries]
    )
    fields = {"market": "catalogue", "covariates": {"visits": 3}}
    for index in range(8):
        quote = server.post_json("/quote", **fields, item_id=f"item-{index % 2}", quote_id=f"item-q-{index}")
        if index < 4:
            server.send_feedback([quote], quote["price"])
    server.post_json("/quote", **fields, item_id="new-item", list_price=49.99, effective_at="2030-05-01", discount=0.1)
    server.post_json("/quote/set", **fields, quote_id="set", items=[{"item_id": "item-1"}, {"item_id": "item-2"}])


def record_store(directory, database_url):
    """Populate the empty store at `database_url`, and return its contents as a JSON line."""
    with Server(directory, FIRST_PHASE_CONFIG, "--database", database_url) as server:
        populate_shop(server, Random(0))
        populate_catalogue(server)
        server.request_quotes("silent", 60, covariates={"visits": 1})
        wait_until(lambda: server.get_market("silent")["alarms"])
        server.post_json("/markets/silent/pause")
    with server:  # After a restart, the responses cannot depend on state that only the process had.
        responses = {
            path: server.http.get(path).raise_for_status().json(object_hook=drop_time_dependent_keys)
            for path in RECORDED_PATHS
        }
        return json.dumps({"markets": read_contents(server), "responses": responses}) + "\n"


def drop_time_dependent_keys(document):
    return {key: value for key, value in document.items() if key not in TIME_DEPENDENT_KEYS}


def write_fixture(output_directory, work_directory):
    (output_directory / "tldp.toml").write_text(CONFIG)
    write_history(output_directory / "past.csv", Random(0))
    shutil.copy(output_directory / "past.csv", work_directory)

    (output_directory / "sqlite.json").write_text(record_store(work_directory, "sqlite:///tldp.db"))
    run_cli(work_directory, "backup", output_directory / "tldp.db").check_returncode()
    with PostgresServer() as postgres:
        database_url = postgres.create_database()
        (output_directory / "postgresql.json").write_text(record_store(work_directory, database_url))
        pg_dump = postgres.find_bin_directory() / "pg_dump"
        subprocess.run([pg_dump, "--format=custom", "--file", output_directory / "tldp.dump", database_url], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force", action="store_true", help="replace the fixture of an unreleased version")
    is_forced = parser.parse_args().force
    fixture_directory = Path(__file__).with_name(tomllib.loads(PYPROJECT_PATH.read_text())["project"]["version"])
    if fixture_directory.exists() and not is_forced:
        parser.error(f"{fixture_directory} exists; pass --force if that version is not released yet")
    with tempfile.TemporaryDirectory() as output_directory, tempfile.TemporaryDirectory() as work_directory:
        write_fixture(Path(output_directory), Path(work_directory))
        fixture_directory.mkdir(exist_ok=True)
        for path in Path(output_directory).iterdir():
            shutil.copyfile(path, fixture_directory / path.name)
    print(f"Wrote {fixture_directory}")


if __name__ == "__main__":
    main()
