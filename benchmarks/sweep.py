"""The median latency of every command, route and client method, on a small workload and a large one.

    python -m benchmarks.sweep

Small: 2 covariates, 1,000 rows of CSV, 31 prices. Large: 30 covariates (one of 200 levels), a 20,000-row workbook,
10,000 prices, and 30,000 stored quotes.
"""

import itertools
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from tests.harness import Server, run_cli
from tldp_pricing.client import Ask, Client, Feedback

MARKET = "history"
"""`tldp init` names the market after the stem of the history file."""
BATCH_SIZE = 1000
GET_ROUTES = (
    "/markets",
    "/markets/{m}",
    "/markets/{m}/quotes",
    "/metrics",
    "/readyz",
    "/",
    "/dashboard/markets/{m}",
)


class Workload(NamedTuple):
    covariate_count: int
    row_count: int
    price_step: float
    filename: str
    stored_quote_count: int


WORKLOADS = [Workload(2, 1000, 1.0, f"{MARKET}.csv", 2000), Workload(30, 20_000, 0.003, f"{MARKET}.xlsx", 30_000)]


class LatencyRecorder:
    def __init__(self):
        self.median_seconds = {}

    def measure_call(self, label, function, repeat_count=20):
        """Record the median duration of `function()` under `label`, and return the last result."""
        durations = []
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            result = function()
            durations.append(time.perf_counter() - start_time)
        self.median_seconds[label] = float(np.median(durations))
        return result


def generate_history(workload):
    rng, row_count, step = np.random.default_rng(7), workload.row_count, workload.price_step
    frame = pl.DataFrame({f"c{i}": rng.gamma(2, 10, row_count).round(1) for i in range(workload.covariate_count - 1)})
    segments = rng.integers(0, max(3, row_count // 100), row_count)
    prices = (10 + step * rng.integers(0, 30 / step + 1, row_count)).round(3)
    valuations = (15 + 0.3 * frame["c0"].to_numpy() + segments % 5) * rng.lognormal(0, 0.2, row_count)
    segment_names = pl.Series([f"segment {index}" for index in segments])
    return frame.with_columns(segment=segment_names, price=prices, sold=prices < valuations)


def measure_workload(directory, workload):
    """Return the median duration in seconds of each operation, by label."""
    recorder = LatencyRecorder()

    def measure_command(*arguments):
        process = recorder.measure_call(f"`tldp {arguments[0]}`", lambda: run_cli(directory, *arguments), 1)
        assert process.returncode == 0, process.stderr
        return process.stdout

    history = generate_history(workload)
    (history.write_excel if workload.filename.endswith("xlsx") else history.write_csv)(directory / workload.filename)
    measure_command("--help")
    server = Server(directory, measure_command("init", workload.filename, "--price", "price", "--sold", "sold"))
    measure_command("check")
    measure_command("replay", workload.filename)
    measure_command("simulate", "--rounds", workload.row_count // 2, "--history", workload.row_count, "--seeds", 2)
    recorder.measure_call("`tldp serve`, first start", server.__enter__, 1)
    server.__exit__()
    recorder.measure_call("`tldp serve`, restart", server.__enter__, 1)
    try:
        covariate_rows = history.drop("price", "sold").head(BATCH_SIZE).to_dicts()
        requests = [{"market": MARKET, "covariates": covariates} for covariates in covariate_rows]
        measure_batch_routes(recorder, server, requests, workload.stored_quote_count // BATCH_SIZE)
        measure_single_routes(recorder, server, covariate_rows[0])
        measure_client_methods(recorder, server, requests)
        recorder.measure_call(
            "`POST /customers/erase`, with its rebuild",
            lambda: server.post_json("/customers/erase", customer_id="0"),
            1,
        )
        measure_command("export", "out.csv")
        measure_command("backup", "copy.db")
    finally:
        server.__exit__()
    return recorder.median_seconds


def measure_batch_routes(recorder, server, requests, batch_count):
    rng, quote_batches = np.random.default_rng(0), []

    def request_batch():
        quote_batches.append(server.post_json("/quote/batch", quotes=requests)["quotes"])

    def sample_revenue(quote):
        return quote["price"] * (quote["price"] < rng.normal(24, 5))

    def send_feedback_batch():
        server.send_feedback(quote_batches.pop(0), sample_revenue, wait=False)

    recorder.measure_call("`POST /quote/batch`, 1,000", request_batch, batch_count)
    recorder.measure_call("`POST /feedback/batch`, 1,000", send_feedback_batch, batch_count)
    server.send_feedback([server.request_quote(**requests[0])], 0)  # Blocks until the pending refits finish.


def measure_single_routes(recorder, server, covariates):
    quote_ids, customer_ids = [], map(str, itertools.count())

    def request_quote():
        quote = server.request_quote(MARKET, covariates=covariates, customer_id=next(customer_ids))
        quote_ids.append(quote["quote_id"])

    measure_call, post_json = recorder.measure_call, server.post_json
    measure_call("`POST /quote`", request_quote, 60)
    measure_call("`GET /quotes/{id}`", lambda: server.get_json(f"/quotes/{quote_ids[0]}"))
    measure_call("`POST /quotes/shown`", lambda: post_json("/quotes/shown", quote_ids=quote_ids[:1]))
    measure_call("`POST /feedback`", lambda: post_json("/feedback", quote_id=quote_ids.pop(0), revenue=0))
    measure_call("`POST /quotes/{id}/void`", lambda: post_json(f"/quotes/{quote_ids.pop(0)}/void"), 40)
    for route in GET_ROUTES:
        path = route.format(m=MARKET)
        measure_call(f"`GET {route}`", lambda path=path: server.http.get(path).raise_for_status(), 5)
    measure_call("`POST /markets/{m}/curve`", lambda: post_json(f"/markets/{MARKET}/curve", covariates=covariates))
    measure_call("Pause and resume", lambda: [post_json(f"/markets/{MARKET}/{verb}") for verb in ("pause", "resume")])


def measure_client_methods(recorder, server, requests):
    measure_call, covariates = recorder.measure_call, requests[0]["covariates"]
    quote_ids, quote_batches, client_requests = [], [], [Ask(**request) for request in requests]
    with Client(server.url) as client:
        measure_call("Client `quote`", lambda: quote_ids.append(client.quote(MARKET, covariates).quote_id))
        measure_call("Client `feedback`", lambda: client.feedback(quote_ids.pop(0), revenue=0))
        measure_call(
            "Client `quote_batch`, 1,000", lambda: quote_batches.append(client.quote_batch(client_requests)), 3
        )
        feedback = [[Feedback(quote_id=quote.quote_id, revenue=0) for quote in quotes] for quotes in quote_batches]
        measure_call("Client `feedback_batch`, 1,000", lambda: client.feedback_batch(feedback.pop(0)), 3)


def format_duration(seconds):
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{seconds < 0.01:d}f} ms"


def main():
    results = []
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_workload(Path(directory), workload))
    print("| | Small | Large |\n|---|---|---|")
    for label in sorted(results[0], key=lambda label: ("tldp" not in label, "Client" in label)):
        print(f"| {label} | {' | '.join(format_duration(median_seconds[label]) for median_seconds in results)} |")


if __name__ == "__main__":
    main()
