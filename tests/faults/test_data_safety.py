"""Erasure, corruption, output files and protocol upgrades, against a server on SQLite."""

import csv
import json
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from random import Random

import polars as pl
import pytest

from tests.harness import BASE_ENV, Server, run_cli, wait_until
from tldp_pricing.reporting.export import export_quotes

CONFIG = """
[markets.shop]
policy = "tldp"
price = { min = 10, max = 40 }

[markets.export]
policy = "tldp"
price = { min = 10, max = 40 }
covariates.state = { levels = ["a", "x;=1+1;"] }
covariates.quote_state = { levels = ["b", "c"] }
covariates."y;=2" = { levels = ["d", "e"] }
"""
SIGNAL_AFTER_CALL_SCRIPT = """
import importlib, os, sys
from tldp_pricing.cli.main import main

module, function_name, signal_number = importlib.import_module(sys.argv.pop(1)), sys.argv.pop(1), int(sys.argv.pop(1))
function = getattr(module, function_name)

def call_and_send_signal(*arguments, **keywords):
    result = function(*arguments, **keywords)
    os.kill(os.getpid(), signal_number)
    return result

setattr(module, function_name, call_and_send_signal)
main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("safety"), CONFIG) as server:
        yield server


def read_store_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.glob("tldp.db*"))


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("segment_bytes", [7, 10_000])
def test_upgrade_requests_are_served_over_http1(server, is_chunked, segment_bytes):
    body = json.dumps({"market": "shop"})
    framed_body = (
        f"Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
        if is_chunked
        else f"Content-Length: {len(body)}\r\n\r\n{body}"
    )
    headers = "Host: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    requests = f"POST /quote HTTP/1.1\r\n{headers}{framed_body}" * 2 + f"GET /readyz HTTP/1.1\r\n{headers}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(requests), segment_bytes):
            client.sendall(requests[start : start + segment_bytes].encode())
            time.sleep(0.001)
        responses = b""
        while b'"ready"' not in responses:
            data = client.recv(65536)
            assert data, responses
            responses += data
    assert re.findall(rb"HTTP/1.1 (\d+)", responses) == [b"200"] * 3
    assert responses.count(b'"price"') == 2


def test_export_has_unique_columns_and_no_formula_for_any_separator(server, tmp_path):
    rng = Random(0)
    customer_ids = ["x;=1+1;", *("".join(rng.choices("x;,=+-@\"' ", k=8)) + "x" for _ in range(200))]
    covariates = {"state": "x;=1+1;", "quote_state": "b", "y;=2": "d"}
    requests = [{"market": "export", "customer_id": value, "covariates": covariates} for value in customer_ids]
    server.post_json("/quote/batch", quotes=requests)
    for file_name in ("out.csv", "out.parquet"):
        (tmp_path / file_name).touch(0o644)
        export_quotes(f"sqlite:///{server.directory}/tldp.db", "export", tmp_path / file_name, overwrite=True)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 2
    table = pl.read_parquet(tmp_path / "out.parquet")
    assert table["customer_id"].to_list() == customer_ids
    assert table.select("state", "quote_state", "quote_quote_state").row(0) == ("x;=1+1;", "b", "open")
    for separator in ",;\t":
        with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as stream:
            cells = [cell for row in csv.reader(stream, delimiter=separator) for cell in row]
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []


@pytest.mark.parametrize(
    ("module_name", "function_name", "signal_number", "arguments"),
    [
        ("store.backup", "_copy_database", signal.SIGHUP, "backup {output}/out.db"),
        ("reporting.export", "escape_formulas", signal.SIGTERM, "export {output}/out.csv --market shop"),
        (
            "evaluation.replay",
            "read_inputs",
            signal.SIGTERM,
            "replay offers.csv --market shop --price price --sold sold --report {output}/out.html",
        ),
    ],
)
def test_signal_leaves_no_temporary_file(server, tmp_path, *, module_name, function_name, signal_number, arguments):
    rows = "".join(f"{10 + index % 30},{index % 7 % 2}\n" for index in range(1000))
    (server.directory / "offers.csv").write_text(f"price,sold\n{rows}")
    script_arguments = [f"tldp_pricing.{module_name}", function_name, str(signal_number.value)]
    result = subprocess.run(
        [sys.executable, "-c", SIGNAL_AFTER_CALL_SCRIPT, *script_arguments, *arguments.format(output=tmp_path).split()],
        cwd=server.directory,
        env=BASE_ENV | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (128 + signal_number, "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["replay offers.csv", "simulate", "reproduce"])
def test_existing_report_requires_force(tmp_path, command):
    (tmp_path / "report.html").write_text("previous")
    result = run_cli(tmp_path, *command.split(), "--report", "report.html")
    assert result.returncode == 1
    assert "--force" in result.stderr
    assert (tmp_path / "report.html").read_text() == "previous"


def test_erasure_returns_503_while_a_reader_blocks_it_and_completes_after_sigkill(server):
    server.request_quote("shop", customer_id="forget-me")
    with closing(sqlite3.connect(f"file:{server.directory}/tldp.db?mode=ro", uri=True)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM quotes").fetchall()
        status_code, detail = server.post_for_error("/customers/erase", customer_id="forget-me")
        assert (status_code, "open transaction" in detail) == (503, True)
        server.request_quote("shop")
        server.kill_process()
    server.start_process().wait_until_ready()
    assert b"forget-me" in read_store_bytes(server.directory)
    assert server.post_json("/customers/erase", customer_id="forget-me") == {"quotes": 0}
    assert b"forget-me" not in read_store_bytes(server.directory)


def test_corruption_fails_readiness_and_commands(tmp_path):
    with Server(tmp_path, CONFIG) as server:
        server.request_quote("shop", customer_id="c1")
        # The checkpoint empties the WAL, and the last write makes the server's connections discard their caches.
        with closing(sqlite3.connect(tmp_path / "tldp.db", timeout=30, isolation_level=None)) as connection:
            query = "SELECT rootpage FROM sqlite_master WHERE name = 'quotes_customer'"
            ((page_number,),) = connection.execute(query).fetchall()
            assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall() == [(0, 0, 0)]
            with (tmp_path / "tldp.db").open("r+b") as file:
                file.seek((page_number - 1) * 4096)
                file.write(bytes(4096))
            connection.execute("PRAGMA user_version = 1")
        status_code, detail = server.post_for_error("/quote", market="shop", customer_id="c2")
        assert (status_code, "is corrupt" in detail) == (503, True)
        wait_until(lambda: "database disk image is malformed" in server.log)
        assert server.post_for_error("/quote", market="shop")[0] == 503
        assert not server.is_ready()
    for arguments in (["serve", "--port", "0"], ["export", "out.csv", "--market", "shop"]):
        result = run_cli(tmp_path, *arguments)
        assert result.returncode == 1
        assert re.fullmatch(r"tldp: the store .* is corrupt .*backup\.\n", result.stderr)
