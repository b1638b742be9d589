"""Measure a year's report on one and ten million quotes, and the store's size under `retention`, on SQLite.

    python -m benchmarks.reports [latency] [retention] [--directory DIRECTORY] [--max-seconds N]

The large stores replicate quotes from the API in SQL, over a year. The service's own aggregator then builds the
totals. That takes minutes and about 3 GB, so with `--directory` an interrupted run continues where it stopped.
"""

import argparse
import math
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from benchmarks.incidents.deployment import CONFIG_FILE_NAME
from benchmarks.incidents.embedded_service import EmbeddedService
from benchmarks.scale import measure_seconds
from tests.harness import Server
from tldp_pricing.markets.ledger.aggregation import MAX_BATCH_ROWS, Aggregator
from tldp_pricing.markets.state import MarketState
from tldp_pricing.schemas import Ask, Feedback
from tldp_pricing.store import tables
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer

QUOTE_COUNTS = 1_000_000, 10_000_000
TEMPLATE_QUOTE_COUNT = 10_000
TAIL_QUOTE_COUNT = MAX_BATCH_ROWS // 2
"""The mean number of unaggregated quotes under sustained load."""
SALE_RATE = 0.1
ITEM_COUNT = 100
YEAR_START, YEAR_END = datetime(2027, 1, 1, tzinfo=UTC), datetime(2028, 1, 1, tzinfo=UTC)
GROUP_BYS = "day", "week", "month", "reason", "item_id", "channel", "basket"
CHANNELS = "web", "app", "store"
CONFIG = """
[markets.shop]
price = { min = 10, max = 40 }
cost = 8
timezone = "Europe/Berlin"
holdout = 0.1
baseline_price = 20
stop_loss = false
covariates = { basket = { min = 0, max = 100 }, channel = { levels = ["web", "app", "store"] } }
"""


def sample_requests(rng, count):
    return [
        {
            "market": "shop",
            "customer_id": f"{rng.integers(2**62):x}",
            "item_id": f"item-{rng.integers(ITEM_COUNT)}",
            "covariates": {"basket": round(rng.uniform(0, 100), 2), "channel": CHANNELS[rng.integers(3)]},
        }
        for _ in range(count)
    ]


def send_traffic(server, rng, quote_count):
    for _ in range(quote_count // 500):
        quotes = server.post_json("/quote/batch", quotes=sample_requests(rng, 500))["quotes"]
        server.send_feedback(quotes, lambda quote: quote["price"] * (rng.random() < SALE_RATE), wait=False)


def read_state(connection):
    return MarketState.from_json(connection.execute("SELECT state_json FROM markets").fetchone()[0])


def replicate_quotes(path, quote_count, deadline):
    """Copy the template quotes, and the ledger entries of their sales, until the store has `quote_count` quotes."""
    interval_seconds = (YEAR_END - YEAR_START).total_seconds() / quote_count
    created_at = f"{YEAR_START.timestamp()} + (ordinal + :offset) * {interval_seconds}"
    overrides = {"ordinal": "ordinal + :offset", "id": "printf('z%09d', ordinal + :offset)"}
    overrides |= dict.fromkeys(("created_at", "expires_at", "feedback_at"), created_at)
    overrides |= dict.fromkeys(("customer_id", "request_key"), "NULL")
    names = tables.quotes.columns.keys()
    values = ", ".join(overrides.get(name, name) for name in names)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA cache_size = -500000")
        state = read_state(connection)
        with connection:
            while state.quote_count < quote_count and time.monotonic() < deadline:
                connection.execute(
                    f"INSERT INTO quotes ({', '.join(names)}) SELECT {values} "
                    f"FROM quotes WHERE market_id = 1 AND ordinal < {TEMPLATE_QUOTE_COUNT}",
                    {"offset": state.quote_count},
                )
                connection.execute(
                    "INSERT INTO ledger_entries SELECT market_id, :offset, ordinal, feedback_at, 1, revenue, profit, 1 "
                    "FROM quotes WHERE market_id = 1 AND ordinal >= :offset AND revenue > 0",
                    {"offset": state.quote_count},
                )
                state.quote_count = state.watermark = state.quote_count + TEMPLATE_QUOTE_COUNT
            connection.execute("UPDATE markets SET state_json = ?, version = ?", (state.to_json(), state.quote_count))
            connection.execute("UPDATE snapshots SET watermark = ?", (state.watermark,))
            connection.execute("UPDATE test_clock SET now = ?", (YEAR_END.timestamp() - 7200,))


def aggregate_quotes(path, deadline):
    with closing(sqlite3.connect(path)) as connection, closing(Store(f"sqlite:///{path}")) as store:
        start_ordinal, start_seconds = read_state(connection).ledger.aggregated_ordinal, time.process_time()
        with closing(Writer(store)) as writer:
            aggregator = Aggregator(store, writer)
            while time.monotonic() < deadline and aggregator.run_step(1):
                continue
        if quote_count := read_state(connection).ledger.aggregated_ordinal - start_ordinal:
            microseconds = 1e6 * (time.process_time() - start_seconds) / quote_count
            print(f"aggregated {quote_count:,} quotes with {microseconds:.1f} µs of CPU time each", flush=True)


def build_server(directory, quote_count, deadline):
    """Return a stopped server whose store has `quote_count` aggregated quotes. Exits at `deadline`."""
    server, path = Server(directory, CONFIG, "--test-clock", YEAR_START.isoformat()), directory / "tldp.db"
    if not path.exists():
        with server:
            send_traffic(server, np.random.default_rng(0), TEMPLATE_QUOTE_COUNT)
    replicate_quotes(path, quote_count, deadline)
    aggregate_quotes(path, deadline)
    if time.monotonic() > deadline:
        sys.exit("--max-seconds has elapsed; run the same command again to continue")
    return server


def measure_quote_milliseconds(server, rng):
    return [1000 * measure_seconds(server.post_json, "/quote", **request) for request in sample_requests(rng, 200)]


def benchmark_latency(directory, deadline):
    small, large = (build_server(directory / str(count), count, deadline) for count in QUOTE_COUNTS)
    rng, period = np.random.default_rng(), {"since": "2027-01-01", "until": "2028-01-01"}
    with small, large:
        for server in (small, large):
            send_traffic(server, rng, TAIL_QUOTE_COUNT)
            total = server.get_json("/markets/shop/report")["total"]
            assert total["quote_count"] == server.get_counts("shop")["quotes"]
        print(f"{'group_by':10} {'groups':>6} {'1M, ms':>8} {'10M, ms':>8} ratio")
        for group_by in GROUP_BYS:
            query = period | {"group_by": group_by}
            samples = [
                [measure_seconds(server.get_json, "/markets/shop/report", **query) for server in (small, large)]
                for _ in range(11)
            ]
            small_ms, large_ms = 1000 * np.median(samples, axis=0)
            group_count = len(large.get_json("/markets/shop/report", **query)["groups"])
            print(f"{group_by:10} {group_count:6} {small_ms:8.1f} {large_ms:8.1f} {large_ms / small_ms:5.2f}")
        idle_ms = measure_quote_milliseconds(large, rng)
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(measure_quote_milliseconds, large, rng)
            while not future.done():
                large.get_json("/markets/shop/report", group_by="day", **period)
        for label, milliseconds in (("without reports", idle_ms), ("during continuous reports", future.result())):
            print(f"quote latency {label}: median {np.median(milliseconds):.1f} ms, maximum {max(milliseconds):.1f} ms")


def benchmark_retention():
    """Print the store's size under 1,000 quotes a day from new customers, each sale with one event."""
    rng, config = np.random.default_rng(0), CONFIG + 'retention = "10d"\nhold = "1d"\npolicy = "tldp"\n'
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / CONFIG_FILE_NAME).write_text(config)
        with (
            closing(EmbeddedService(directory, 0)) as service,
            closing(sqlite3.connect(directory / "tldp.db")) as database,
        ):
            for day in range(1, 61):
                quotes = service.create_quotes([Ask(**request) for request in sample_requests(rng, 1000)])
                sales = [quote for quote in quotes if rng.random() < SALE_RATE]
                for event_id in (None, "renewal"):
                    service.send_feedback(
                        [Feedback(quote_id=q.quote_id, revenue=q.price, event_id=event_id) for q in sales]
                    )
                service.advance_clock(24 * day)
                if day % 10 == 0:
                    sizes = dict(database.execute("SELECT name, sum(pgsize) FROM dbstat GROUP BY name"))
                    page_count, page_size = (
                        database.execute(f"PRAGMA {key}").fetchone()[0] for key in ("page_count", "page_size")
                    )
                    print(
                        f"day {day}: file {page_count * page_size / 1e6:.2f} MB, of which report totals "
                        f"{sizes['report_totals'] / 1e6:.2f} MB and the model {sizes['snapshots'] / 1e6:.2f} MB",
                        flush=True,
                    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", default=["latency", "retention"])
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--max-seconds", type=float, default=math.inf)
    arguments = parser.parse_args()
    if "latency" in arguments.benchmarks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = arguments.directory or Path(temporary_directory)
            directory.mkdir(exist_ok=True)
            benchmark_latency(directory, time.monotonic() + arguments.max_seconds)
    if "retention" in arguments.benchmarks:
        benchmark_retention()


if __name__ == "__main__":
    main()
