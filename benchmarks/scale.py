"""Measure restart time, memory and latency on SQLite against the number of markets, stored quotes and open quotes.

    python -m benchmarks.scale [markets] [stored] [open] [start] [--release PATH/TO/bin/tldp]

The scenario `start` measures the first start, and compares it with that of the `--release` command.

Requires Linux, and about 4 GB of disk for ten million quotes.
"""

import argparse
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import load_market
from tests.harness import TLDP_COMMAND, Server
from tldp_pricing.markets.state import MarketState, QuoteTotals
from tldp_pricing.store.tables import quotes

TEMPLATE_QUOTE_COUNT = 10_000
"""Quotes created through the API. Larger databases replicate these rows in SQL."""
BATCH_SIZE = 1000
LATENCY_SAMPLE_COUNT = 500


def measure_seconds(function, *args, **kwargs):
    """Return the wall time of one call to `function`."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def fetch_page(server, path):
    server.http.get(path).raise_for_status()


def read_peak_memory_mb(server):
    process_status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(process_status.partition("VmHWM:")[2].split()[0]) / 1024


def print_measurements(label, server, market_names):
    """Restart `server` on its existing database, and print its restart time, peak memory and request latencies."""
    start_time = time.perf_counter()
    with server:
        restart_seconds = time.perf_counter() - start_time
        rng = np.random.default_rng(1)
        requests = [
            load_market.sample_request(rng, str(rng.choice(market_names)), quote_id=f"{rng.random()}")
            for _ in range(LATENCY_SAMPLE_COUNT)
        ]
        quote_ms = [1000 * measure_seconds(server.post_json, "/quote", **request) for request in requests]
        feedback_ms = [1000 * measure_seconds(server.send_feedback, [request], 20, wait=False) for request in requests]
        page_ms = {
            path: 1000 * np.median([measure_seconds(fetch_page, server, path) for _ in range(3)])
            for path in ("/markets", "/", f"/dashboard/markets/{market_names[0]}")
        }
        print(
            f"{label:26} restart {restart_seconds:5.1f} s  {read_peak_memory_mb(server):5.0f} MB"
            f"  quote p50 {np.median(quote_ms):.1f} p99 {np.quantile(quote_ms, 0.99):.1f} ms"
            f"  feedback p50 {np.median(feedback_ms):.1f} ms  "
            + "  ".join(f"{path} {milliseconds:.0f} ms" for path, milliseconds in page_ms.items()),
            flush=True,
        )


def benchmark_market_count(directory, market_count):
    load_market.write_history(directory / "history.csv", 2000)
    market_names = [f"m{index}" for index in range(market_count)]
    server = Server(directory, "".join(load_market.build_config(name) for name in market_names))
    start_time = time.perf_counter()
    with server:
        first_start_seconds = time.perf_counter() - start_time
    print_measurements(f"{market_count:,} markets (built {first_start_seconds:.0f} s)", server, market_names)


def benchmark_quote_count(directory, quote_count, *, is_settled):
    """Measure a database of `quote_count` quotes, all settled if `is_settled` and all open otherwise."""
    load_market.write_history(directory / "history.csv", 20_000)
    rng = np.random.default_rng(0)

    def sample_revenue(quote):
        return quote["price"] * (quote["price"] < rng.normal(22, 5))

    with Server(directory, load_market.build_config(window="1d")) as server:
        for _ in range(min(quote_count, TEMPLATE_QUOTE_COUNT) // BATCH_SIZE):
            requests = [load_market.sample_request(rng) for _ in range(BATCH_SIZE)]
            created_quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
            if is_settled:
                server.send_feedback(created_quotes, sample_revenue, wait=False)
    if quote_count > TEMPLATE_QUOTE_COUNT:
        replicate_quotes(directory / "tldp.db", quote_count // TEMPLATE_QUOTE_COUNT)
        with server:  # Rebuild the snapshot here, so that the measured restart excludes it.
            pass
    print_measurements(f"{quote_count:,} {'stored' if is_settled else 'open'} quotes", server, ["m"])


def replicate_quotes(database_path, factor):
    """Multiply the number of stored quotes, and the market's counters, by `factor`."""
    expressions = {"ordinal": f"ordinal + :copy * {TEMPLATE_QUOTE_COUNT}", "id": "printf('0%05d', :copy) || id"}
    select_list = ", ".join(expressions.get(column.name, column.name) for column in quotes.columns)
    with closing(sqlite3.connect(database_path)) as connection:
        connection.executescript("PRAGMA journal_mode = OFF; CREATE TEMP TABLE template AS SELECT * FROM quotes")
        connection.executemany(
            f"INSERT INTO quotes SELECT {select_list} FROM template", [{"copy": index} for index in range(1, factor)]
        )
        state = MarketState.from_json(connection.execute("SELECT state_json FROM markets").fetchone()[0])
        state.quote_count *= factor
        state.watermark *= factor
        state.settled_totals = QuoteTotals(*(total * factor for total in astuple(state.settled_totals)))
        state.training_totals = state.settled_totals
        connection.execute("UPDATE markets SET state_json = ?", [state.to_json()])
        connection.execute("DELETE FROM snapshots")
        connection.commit()
    print(f"({database_path.stat().st_size / state.quote_count:.0f} bytes per quote)")


SCENARIOS = {
    "markets": (benchmark_market_count, [100, 1000]),
    "stored": (partial(benchmark_quote_count, is_settled=True), [0, 10**6, 10**7]),
    "open": (partial(benchmark_quote_count, is_settled=False), [10**5, 10**6]),
}


def measure_first_start(command, market_count, source_count):
    """Return the seconds until `command` serves `market_count` new markets, which share `source_count` histories."""
    with tempfile.TemporaryDirectory() as directory:
        for index in range(source_count):
            load_market.write_history(Path(directory, f"{index}.csv"), 2000, seed=index)
        markets = (
            load_market.build_config(f"m{index}", f"{index % source_count}.csv") for index in range(market_count)
        )
        # Without PYTHONPATH, a release cannot import this checkout's code.
        server = Server(
            directory, "".join(markets), command=command, env={} if command is TLDP_COMMAND else {"PYTHONPATH": ""}
        )
        start_time = time.perf_counter()
        with server:
            return time.perf_counter() - start_time


def compare_first_starts(release_path, market_count, source_count):
    seconds = measure_first_start(TLDP_COMMAND, market_count, source_count)
    print(f"first start of {market_count:,} markets on {source_count:,} histories: {seconds:.1f} s", flush=True)
    if release_path:
        release_seconds = measure_first_start([release_path], market_count, source_count)
        print(f"the release: {release_seconds:.1f} s, which is {release_seconds / seconds:.1f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=[*SCENARIOS, "start"])
    parser.add_argument("--release", help="the `tldp` command of an earlier release")
    parser.add_argument("--markets", type=int, default=1000, help="the number of markets in the scenario `start`")
    parser.add_argument("--histories", type=int, default=1, help="the number of distinct histories that they use")
    arguments = parser.parse_args()
    for scenario_name in arguments.scenarios:
        if scenario_name == "start":
            compare_first_starts(arguments.release, arguments.markets, arguments.histories)
            continue
        run_benchmark, sizes = SCENARIOS[scenario_name]
        for size in sizes:
            with tempfile.TemporaryDirectory() as directory:
                run_benchmark(Path(directory), size)


if __name__ == "__main__":
    main()
