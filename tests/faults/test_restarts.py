"""A restart, a corrupt snapshot and a restored backup all reproduce the prices of an uninterrupted run."""

import sqlite3
import stat
from contextlib import closing
from unittest import mock

import pytest

from tests.faults.workload import (
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    compute_revenue,
    execute_sql,
)
from tests.harness import TLDP_COMMAND, Server, run_cli

POLICIES = ["guided", "tldp", "abe", "exucb"]
# Maps a market name to the SQL assignment that corrupts its snapshot.
SNAPSHOT_CORRUPTIONS = {
    "truncated": "data = substr(data, 1, length(data) / 2)",
    "overwritten": "data = CAST(substr(data, 1, 200) || 'XXXXXXXX' || substr(data, 209) AS BLOB)",
    "empty": "data = x''",
    "unknown-format": "format = 0",
}
CONFIG = "".join(
    [
        *(
            build_market_config(f"{prefix}-{policy}", "seed = 3", policy=policy)
            for prefix in ("reference", "killed")
            for policy in POLICIES
        ),
        *(build_market_config(name, "seed = 3") for name in [*SNAPSHOT_CORRUPTIONS, "intact"]),
        build_market_config("unseeded"),
        build_market_config("shop"),
    ]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("restarts"), CONFIG) as server:
        yield server


@pytest.fixture(scope="module")
def store_url(server):
    return f"sqlite:///{server.directory}/tldp.db"


def simulate_traffic(server, market_name, batch_count=3):
    """Quote `batch_count` identical batches, sending feedback after each. Return the prices."""
    prices = []
    for _ in range(batch_count):
        requests = [{"market": market_name, "covariates": {"visits": visits}} for visits in range(0, 50, 3)]
        quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
        server.send_feedback(quotes, compute_revenue)
        prices += [quote["price"] for quote in quotes]
    return prices


def test_training_after_sigkill_matches_uninterrupted_run(server):
    expected_prices = {policy: simulate_traffic(server, f"reference-{policy}", 6) for policy in POLICIES}
    prices = {policy: simulate_traffic(server, f"killed-{policy}") for policy in POLICIES}
    unseeded_before = [quote["price"] for quote in server.request_quotes("unseeded", 50)]
    server.kill_process()
    with mock.patch.object(server, "command", TLDP_COMMAND):  # A new interpreter has another hash seed.
        server.start_process().wait_until_ready()
    for policy in POLICIES:
        prices[policy] += simulate_traffic(server, f"killed-{policy}")
    assert prices == expected_prices

    unseeded_after = [quote["price"] for quote in server.request_quotes("unseeded", 50)]
    assert sum(before == after for before, after in zip(unseeded_before, unseeded_after, strict=True)) < 10


def test_corrupt_snapshot_is_rebuilt_from_quotes(server, store_url):
    for name in [*SNAPSHOT_CORRUPTIONS, "intact"]:
        simulate_traffic(server, name)
    server.kill_process()
    for name, assignment in SNAPSHOT_CORRUPTIONS.items():
        statement = f"UPDATE snapshots SET {assignment} WHERE market_id = (SELECT id FROM markets WHERE name = :name)"
        execute_sql(store_url, statement, name=name)
    server.start_process().wait_until_ready()
    assert server.log.count("no usable snapshot") == len(SNAPSHOT_CORRUPTIONS)
    expected_prices = dict.fromkeys(SNAPSHOT_CORRUPTIONS, simulate_traffic(server, "intact"))
    assert {name: simulate_traffic(server, name) for name in SNAPSHOT_CORRUPTIONS} == expected_prices
    assert_counters_match_rows(store_url)


def test_backup_under_load_restores_quotes_and_model(server, store_url, tmp_path):
    simulate_traffic(server, "reference-guided")
    with CheckoutWorkload(store_url, "shop", server, interval_seconds=0) as workload:
        workload.wait_for_checkouts(50)
        acknowledged_revenues = dict(workload.revenues)
        result = run_cli(server.directory, "backup", tmp_path / "copy.db")
    assert result.returncode == 0, result.stderr
    assert 503 not in workload.statuses
    assert [path.name for path in tmp_path.iterdir()] == ["copy.db"]
    assert stat.S_IMODE((tmp_path / "copy.db").stat().st_mode) == 0o600

    assert run_cli(tmp_path, "backup", "tldp.db", "--database", "sqlite:///copy.db").stdout.startswith("tldp.db: ")
    with Server(tmp_path, CONFIG) as restored_server:
        restored_revenues = {
            quote_id: restored_server.get_json(f"/quotes/{quote_id}")["revenue"] for quote_id in acknowledged_revenues
        }
        assert restored_revenues == acknowledged_revenues
        assert simulate_traffic(restored_server, "reference-guided") == simulate_traffic(server, "reference-guided")
    assert_counters_match_rows(f"sqlite:///{tmp_path}/tldp.db")


@pytest.mark.parametrize("existing_file", ["copy.db", "copy.db-wal"])
def test_backup_does_not_overwrite_existing_file(store_url, tmp_path, existing_file):
    (tmp_path / existing_file).write_text("original")
    result = run_cli(tmp_path, "backup", "copy.db", "--database", store_url)
    assert (result.returncode, result.stderr.partition(",")[0]) == (1, f"tldp: {existing_file} exists")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {existing_file: "original"}


@pytest.mark.parametrize(
    ("url_template", "expected_text"),
    [
        ("sqlite:///missing.db", "there is no store"),
        ("sqlite:///text.db", "file is not a database"),
        ("sqlite:///other.db", "is not a tldp store"),
        ("sqlite:///bad_index.db", "is corrupt"),
        ("postgresql://shop:hunter2@127.0.0.1:{port}/shop", "pg_dump"),
    ],
)
def test_backup_of_invalid_store_fails_without_output_file(tmp_path, unreachable_port, url_template, expected_text):
    (tmp_path / "text.db").write_text("not a store, " * 100)
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE recipes (name)")
    corrupt_path = tmp_path / "bad_index.db"
    with closing(sqlite3.connect(corrupt_path)) as connection:
        for table_name in ("alembic_version", "markets", "snapshots"):
            connection.execute(f"CREATE TABLE {table_name} AS SELECT '0001' AS version_num")
        connection.executescript("CREATE TABLE quotes (id UNIQUE); INSERT INTO quotes VALUES ('first')")
    corrupt_path.write_bytes(corrupt_path.read_bytes().replace(b"first", b"worst", 1))
    result = run_cli(tmp_path, "backup", "copy.db", "--database", url_template.format(port=unreachable_port))
    assert result.returncode == 1
    assert expected_text in result.stderr
    assert "hunter2" not in result.stderr
    assert len(list(tmp_path.iterdir())) == 3
