"""Measure maintenance work on a SQLite store of one million quotes: its duration, and how it delays another market.

    python -m benchmarks.maintenance [--directory DIRECTORY] [SCENARIO ...]

Requires Linux and about 4 GB of disk. The files in DIRECTORY are reused. The scenario `commands` prints the CPU time of
export and backup. The others print the latency of another market's quotes and of pauses, after an idle control.
"""

import argparse
import os
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import load_market
from benchmarks.latency_probe import PAUSE_MARKET, QUOTE_MARKET, probe_latencies
from tests.harness import Server, run_cli
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store.frozen_clock import format_timestamp
from tldp_pricing.store.tables import quotes

QUOTE_COUNT = 1_000_000
TEMPLATE_QUOTE_COUNT = 1000
START_TIME = 1_700_000_000
"""The Unix time of the first quote. One quote follows per second."""
ERASURE_COUNT = 50
LARGE_SOURCE_ROWS = 7_600_000
"""494 MB as numeric arrays, just below the limit for one source."""
CATALOGUE_ITEM_COUNT = 100_000
STOCKED_ITEM_COUNT = 1000
IDLE_SECONDS = 5
CONFIG = "".join(
    [
        load_market.build_config(window="1d"),
        load_market.build_config(QUOTE_MARKET, window="1d"),
        load_market.build_config(PAUSE_MARKET, baseline_price=20),
        load_market.build_config("stocked", window="1d"),
    ]
)


def build_store(directory):
    """Create quotes through the API, and replicate them in SQL with one random customer id per quote."""
    load_market.write_history(directory / "history.csv", 2000)
    rng = np.random.default_rng(0)
    with Server(directory, CONFIG) as server:
        requests = [load_market.sample_request(rng) for _ in range(TEMPLATE_QUOTE_COUNT)]
        server.send_feedback(
            server.post_json("/quote/batch", quotes=requests)["quotes"], lambda quote: quote["price"] * rng.integers(2)
        )
    ordinal = f"ordinal + :copy * {TEMPLATE_QUOTE_COUNT}"
    expressions = {
        "ordinal": ordinal,
        "id": "printf('0%05d', :copy) || id",
        "customer_id": "'customer-' || hex(randomblob(8))",
        "created_at": f"{START_TIME} + {ordinal}",
    }
    select_list = ", ".join(expressions.get(column.name, column.name) for column in quotes.columns)
    with closing(sqlite3.connect(directory / "tldp.db")) as connection:
        connection.executescript(
            "PRAGMA secure_delete = ON; PRAGMA cache_size = -200000;"
            "CREATE TEMP TABLE template AS SELECT * FROM quotes; DELETE FROM quotes"
        )
        copies = [{"copy": index} for index in range(QUOTE_COUNT // TEMPLATE_QUOTE_COUNT)]
        connection.executemany(f"INSERT INTO quotes SELECT {select_list} FROM template", copies)
        state = MarketState.from_json(
            connection.execute("SELECT state_json FROM markets WHERE name = 'm'").fetchone()[0]
        )
        state.quote_count = state.watermark = state.ledger.aggregated_ordinal = QUOTE_COUNT
        connection.execute("UPDATE markets SET state_json = ? WHERE name = 'm'", [state.to_json()])
        connection.execute("DELETE FROM snapshots")
        connection.commit()
    with Server(directory, CONFIG):  # Rebuilds the models.
        pass


def write_sources(directory):
    offers = pl.read_csv(directory / "history.csv")
    offers.sample(LARGE_SOURCE_ROWS, with_replacement=True, seed=0).write_parquet(directory / "large.parquet")
    catalogue = offers.sample(2 * CATALOGUE_ITEM_COUNT, with_replacement=True, seed=0)
    item_ids = pl.format("item-{}", pl.int_range(pl.len()) % CATALOGUE_ITEM_COUNT)
    catalogue.with_columns(item=item_ids).write_parquet(directory / "catalogue.parquet")


def measure_commands(directory):
    export_arguments = ["export", "output.parquet", "--market", "m"]
    for label, arguments in {
        "tldp backup": ["backup", "output.db"],
        "tldp export": export_arguments,
        "tldp export, last 1%": [*export_arguments, "--since", format_timestamp(START_TIME + 990_000)],
    }.items():
        start_cpu_seconds = sum(os.times()[:4])
        run_cli(directory, *arguments).check_returncode()
        print(f"{label:24} CPU {sum(os.times()[:4]) - start_cpu_seconds:6.2f} s")
        (directory / arguments[1]).unlink()


def replace_source(server, path, settings=""):
    """Reload with the source `path` in the market `stocked`, and then without it, which deletes its rows."""
    source = f'{{ path = "{path}", price = "price", sold = "sold"{settings} }}'
    for config in (CONFIG.removesuffix("]\n") + f", {source}]\n", CONFIG):
        assert (message := server.reload_config(config)) == "the config was reloaded", message


def reload_large_source(server):
    replace_source(server, "large.parquet")


def reload_catalogue(server):
    replace_source(server, "catalogue.parquet", ', item_id = "item"')


def erase_customers(server):
    """Send all erasures at once. Each triggers a rebuild of the market with one million quotes."""
    with closing(sqlite3.connect(f"file:{server.directory}/tldp.db?mode=ro", uri=True)) as connection:
        query = f"SELECT customer_id FROM quotes WHERE customer_id > 'customer-8' LIMIT {ERASURE_COUNT}"
        customer_ids = [customer_id for (customer_id,) in connection.execute(query)]
    with ThreadPoolExecutor(ERASURE_COUNT) as pool:
        results = pool.map(lambda each: server.post_json("/customers/erase", customer_id=each), customer_ids)
        assert list(results) == [{"quotes": 1}] * ERASURE_COUNT


def request_reports(server):
    """Request reports, audits and dashboard pages from eight callers at once."""
    paths = ["/markets/m/report?group_by=day", "/markets/m/audit?group_by=x0", "/dashboard/markets/m", "/"] * 2
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(lambda path: server.http.get(path).raise_for_status(), paths))


def plan_inventory(server):
    """Quote three batches in which every item needs a new plan."""
    rng, expires_at = np.random.default_rng(0), (datetime.now(UTC) + timedelta(days=30)).isoformat()
    item_ids = list(map(str, range(STOCKED_ITEM_COUNT)))
    for units in (100, 200, 300):
        counts = {"units": units, "expires_at": expires_at, "expected_quote_count": 10_000}
        server.post_json("/markets/stocked/inventory", inventory=[{"item_id": each, **counts} for each in item_ids])
        requests = [load_market.sample_request(rng, "stocked", item_id=item_id) for item_id in item_ids]
        server.post_json("/quote/batch", quotes=requests)


def quote_batches(server):
    """The control for `plan_inventory`: batches of the same size without inventory."""
    rng = np.random.default_rng(0)
    for _ in range(3):
        requests = [load_market.sample_request(rng, "m") for _ in range(STOCKED_ITEM_COUNT)]
        server.post_json("/quote/batch", quotes=requests)


SCENARIOS = {
    "idle": lambda _: time.sleep(IDLE_SECONDS),
    "reload": reload_large_source,
    "catalogue": reload_catalogue,
    "erasures": erase_customers,
    "reports": request_reports,
    "inventory": plan_inventory,
    "batches": quote_batches,
}


def read_peak_megabytes(server):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) // 1024


def measure_latencies(directory, scenario_names):
    with Server(directory, CONFIG) as server:
        with probe_latencies(server.port):  # A warm-up.
            time.sleep(1)
        os.sync()
        print("scenario   seconds  quotes  median ms  p99 ms  max ms  max/idle median  max pause ms  peak MB")
        for name in ("idle", *scenario_names):
            started_at = time.perf_counter()
            with probe_latencies(server.port) as latencies:
                SCENARIOS[name](server)
            median, p99, maximum = 1000 * np.percentile(latencies["quote"], [50, 99, 100])
            if name == "idle":
                idle_median = median
            print(
                f"{name:10} {time.perf_counter() - started_at:7.1f} {len(latencies['quote']):7} {median:10.1f} "
                f"{p99:7.1f} {maximum:7.1f} {maximum / idle_median:16.1f} {1000 * max(latencies['pause']):13.1f} "
                f"{read_peak_megabytes(server):8}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("scenarios", nargs="*", help=f"commands, {', '.join(list(SCENARIOS)[1:])}; by default all")
    arguments = parser.parse_args()
    names = arguments.scenarios or ["commands", *list(SCENARIOS)[1:]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        if not (directory / "tldp.db").exists():
            build_store(directory)
        if not (directory / "catalogue.parquet").exists():
            write_sources(directory)
        if "commands" in names:
            measure_commands(directory)
        if latency_names := [name for name in names if name != "commands"]:
            measure_latencies(directory, latency_names)


if __name__ == "__main__":
    main()
