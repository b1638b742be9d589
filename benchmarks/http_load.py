"""Measure durable HTTP throughput, and compare it with two reference services in the same run.

    python -m benchmarks.http_load [--postgres] [--seconds 4] [--scenarios quotes feedback mixed]
    python -m benchmarks.http_load --compare-databases [--seconds 4]

Requires Linux, wrk and vowpalwabbit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

from benchmarks import load_market
from tests.harness import PostgresServer, Server, find_free_port, wait_until

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
CONNECTION_COUNT = 64
BATCH_CONNECTION_COUNT = 4
BATCH_SIZE = 100
"""Items per batch request. Must equal BATCH_SIZE in load.lua."""
ITEM_COUNT = 1000
"""Items per catalogue. Must equal ITEM_COUNT in load.lua."""
HISTORY_ROW_COUNT = 20_000
PRELOAD_BATCH_SIZE = 1000
QUOTE_ID_PREFIX = "q"
HALF_LOAD_RATE_FACTOR = 0.65
"""Target rate as a fraction of the peak. Response time adds to wrk's delay, so the achieved rate is about half."""


class Target(NamedTuple):
    url: str
    pid: int


class LoadResult(NamedTuple):
    items_per_second: float
    p50_ms: float
    p99_ms: float
    cpu_microseconds_per_item: float

    def __str__(self):
        return (
            f"{self.items_per_second:9,.0f}/s  p50 {self.p50_ms:6.1f} ms  p99 {self.p99_ms:6.1f} ms"
            f"  {self.cpu_microseconds_per_item:5.0f} µs CPU per item"
        )


def read_cpu_seconds(pid):
    """Return the user plus system CPU time of process `pid`."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_load(target, workload, duration_seconds, requests_per_second=None):
    """Run a `workload` of load.lua against `target`, unthrottled unless `requests_per_second` is given.

    Exits the program if any request fails.
    """
    is_batch = workload.endswith("batch")
    connection_count = BATCH_CONNECTION_COUNT if is_batch else CONNECTION_COUNT
    delay_ms = 1000 * connection_count / requests_per_second if requests_per_second else 0
    command = ["wrk", "-t1", f"-c{connection_count}", f"-d{duration_seconds}s", "-s", BENCHMARK_DIRECTORY / "load.lua"]
    initial_cpu_seconds = read_cpu_seconds(target.pid)
    output = subprocess.check_output([*command, target.url, "--", workload, QUOTE_ID_PREFIX, str(delay_ms)], text=True)
    request_count, duration_us, error_count, p50_us, p99_us = map(float, output.splitlines()[-1].split())
    if error_count:
        sys.exit(f"workload {workload!r}: {error_count:.0f} requests failed\n{output}")
    item_count = request_count * (BATCH_SIZE if is_batch else 1)
    cpu_seconds = read_cpu_seconds(target.pid) - initial_cpu_seconds
    return LoadResult(1e6 * item_count / duration_us, p50_us / 1000, p99_us / 1000, 1e6 * cpu_seconds / item_count)


@contextmanager
def run_reference_service(factory_name, directory):
    """Serve the app of `reference_services.<factory_name>` from `directory`, and yield its `Target`."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "uvicorn", f"reference_services:{factory_name}", "--factory"]
    flags = ["--app-dir", BENCHMARK_DIRECTORY, "--port", str(port), "--log-level", "error"]

    def is_listening():
        try:
            return httpx.get(f"{url}/openapi.json", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen([*command, *flags], cwd=directory) as process:
        try:
            wait_until(is_listening)
            yield Target(url, process.pid)
        finally:
            process.terminate()


@contextmanager
def run_pricing_service(directory, postgres, preloaded_quote_count=0, extra_config=""):
    """Yield a `Server` on a new database that holds `preloaded_quote_count` open quotes with load.lua's ids."""
    with tempfile.TemporaryDirectory(dir=directory) as server_directory:
        flags = ["--database", postgres.create_database()] if postgres else []
        config = load_market.build_config(history_path="../history.csv") + extra_config
        with Server(server_directory, config, *flags) as server:
            requests = [load_market.sample_request(np.random.default_rng(seed)) for seed in range(PRELOAD_BATCH_SIZE)]
            for offset in range(0, preloaded_quote_count, PRELOAD_BATCH_SIZE):
                batch = [
                    request | {"quote_id": f"{QUOTE_ID_PREFIX}-{index:09d}"}
                    for index, request in enumerate(requests, offset)
                ]
                server.post_json("/quote/batch", quotes=batch)
            yield server


def get_target(server):
    return Target(server.url, server.process.pid)


@contextmanager
def run_catalogue_service(directory, postgres):
    """Yield a `Server` that also has two catalogues: the market `items`, and the market `inventory` with its units."""
    load_market.write_catalogue(directory / "catalogue.csv", ITEM_COUNT, HISTORY_ROW_COUNT)
    config = "".join(load_market.build_catalogue_config(name, "../catalogue.csv") for name in ("items", "inventory"))
    with run_pricing_service(directory, postgres, extra_config=config) as server:
        server.post_json("/markets/inventory/inventory", inventory=load_market.build_inventory(ITEM_COUNT))
        yield server


def benchmark_quotes(directory, postgres, duration_seconds):
    """Print the median of three interleaved runs for each service and market, then the batch throughput."""
    with (
        run_reference_service("create_empty_app", directory) as empty_target,
        run_reference_service("create_vowpal_wabbit_app", directory) as bandit_target,
        run_catalogue_service(directory, postgres) as server,
    ):
        target = get_target(server)
        loads = {
            "empty route": (empty_target, "quote"),
            "Vowpal Wabbit": (bandit_target, "quote"),
            "quote": (target, "quote"),
            "quote, items": (target, "items"),
            "quote, inventory": (target, "inventory"),
        }
        runs = [{label: measure_load(*load, duration_seconds) for label, load in loads.items()} for _ in range(3)]
        medians = {label: sorted(run[label] for run in runs)[1] for label in loads}
        for label, median in medians.items():
            ratio = median.items_per_second / medians["empty route"].items_per_second
            print(f"{label:22}{median}  {ratio:.2f}x the empty route", flush=True)
        print(f"{'quote batch':22}{measure_load(target, 'quote_batch', duration_seconds)}", flush=True)


def benchmark_feedback(directory, postgres, duration_seconds):
    """Print single and batch feedback throughput. Enough quotes are preloaded that no feedback is a duplicate."""
    for workload, max_items_per_second in (("feedback", 30_000), ("feedback_batch", 60_000)):
        with run_pricing_service(directory, postgres, max_items_per_second * duration_seconds) as server:
            result = measure_load(get_target(server), workload, duration_seconds)
            print(f"{workload.replace('_', ' '):22}{result}", flush=True)


def benchmark_mixed_load(directory, postgres, duration_seconds):
    """Print the throughput of alternating quotes and feedback, unthrottled and then at about half that rate.

    Returns the result at half the rate.
    """
    requests_per_second = None
    for label in ("mixed, peak", "mixed, half of peak"):
        with run_pricing_service(directory, postgres, PRELOAD_BATCH_SIZE) as server:
            result = measure_load(get_target(server), "mixed", 5 * duration_seconds, requests_per_second)
            snapshot_number = int(server.get_market("m")["model_version"].split(".")[1])
            print(f"{label:22}{result}  refits: {snapshot_number - 1}", flush=True)
        requests_per_second = HALF_LOAD_RATE_FACTOR * result.items_per_second
    return result


def compare_databases(directory, postgres, duration_seconds):
    """Print the mixed load on SQLite and on PostgreSQL, and the ratio of their p99 latencies at half of peak."""
    latencies = []
    for label, database in (("SQLite", None), ("PostgreSQL", postgres)):
        print(label)
        latencies.append(benchmark_mixed_load(directory, database, duration_seconds).p99_ms)
    print(f"At half of peak, the p99 latency on PostgreSQL is {latencies[1] / latencies[0]:.2f}x that on SQLite")


SCENARIOS = {"quotes": benchmark_quotes, "feedback": benchmark_feedback, "mixed": benchmark_mixed_load}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="use a temporary PostgreSQL server instead of SQLite")
    parser.add_argument("--seconds", type=int, default=4, help="duration of each run; mixed runs take 5 times as long")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--compare-databases", action="store_true", help="run only the mixed load, on both databases")
    args = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(PostgresServer()) if args.postgres or args.compare_databases else None
        load_market.write_history(directory / "history.csv", HISTORY_ROW_COUNT)
        for run_scenario in [compare_databases] if args.compare_databases else map(SCENARIOS.get, args.scenarios):
            run_scenario(directory, postgres, args.seconds)


if __name__ == "__main__":
    main()
