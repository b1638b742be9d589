"""CPU time and latency of `POST /quote`, in a market without items and in catalogues.

    python -m benchmarks.quote_cost [--items 1000 10000 100000] [--concurrency 1 32] [--rounds 15]

It calls the ASGI application in this process, on SQLite, so it includes everything except the socket and HTTP parsing.
The markets alternate, and each figure is the median over the rounds, so other load on the machine has little effect.
"""

import argparse
import asyncio
import gc
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.load_market import build_catalogue_config, build_config, sample_request, write_catalogue, write_history
from tldp_pricing.api.app import create_app
from tldp_pricing.api.auth import ApiKeys
from tldp_pricing.config import load_config
from tldp_pricing.rollout.config_reloader import ConfigReloader
from tldp_pricing.service import Service
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer

PLAIN_MARKET = "m"
MIN_HISTORY_ROWS = 5_000
TRANSACTIONS_PER_ROUND = 40


async def post_quote(app, body):
    headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "http_version": "1.1", "method": "POST", "path": "/quote", "query_string": b""}

    async def receive_message():
        return {"body": body, "type": "http.request"}

    async def send_message(message):
        assert message.get("status", 200) == 200, message

    await app(scope | {"headers": headers}, receive_message, send_message)


async def measure_round(app, rng, market_name, item_count, concurrency):
    """Return the CPU seconds per quote, and the median seconds until `concurrency` requests are answered."""

    def sample_body():
        fields = {"item_id": f"sku-{rng.integers(item_count)}"} if item_count else {}
        return json.dumps(sample_request(rng, market_name, **fields)).encode()

    batches = [[sample_body() for _ in range(concurrency)] for _ in range(TRANSACTIONS_PER_ROUND)]
    latencies, start_cpu = [], time.process_time()
    for bodies in batches:
        start_time = time.perf_counter()
        await asyncio.gather(*map(partial(post_quote, app), bodies))
        latencies.append(time.perf_counter() - start_time)
    return (time.process_time() - start_cpu) / (concurrency * len(batches)), statistics.median(latencies)


async def measure_markets(service, item_counts_by_market, arguments):
    app, rng = create_app(lambda: nullcontext(service), ApiKeys()), np.random.default_rng(0)
    async with app._app.router.lifespan_context(app._app):
        gc.freeze()
        gc.set_threshold(20_000)  # As in `tldp serve`.
        for concurrency in arguments.concurrency:
            results = {name: [] for name in item_counts_by_market}
            for _ in range(arguments.rounds):
                for name, item_count in item_counts_by_market.items():
                    results[name].append(await measure_round(app, rng, name, item_count, concurrency))
            medians = {name: np.median(rounds, axis=0) for name, rounds in results.items()}
            for name, (cpu_seconds, latency_seconds) in medians.items():
                cpu_ratio, latency_ratio = medians[name] / medians[PLAIN_MARKET]
                print(
                    f"concurrency {concurrency:3}  items {item_counts_by_market[name]:7,}  "
                    f"CPU per quote {cpu_seconds * 1e6:6.1f} µs ({cpu_ratio:.2f})  "
                    f"latency {latency_seconds * 1e3:5.2f} ms ({latency_ratio:.2f})"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_history(directory / "history.csv", MIN_HISTORY_ROWS)
        configs, item_counts_by_market = [build_config(PLAIN_MARKET)], {PLAIN_MARKET: 0}
        for item_count in arguments.items:
            name = f"items_{item_count}"
            write_catalogue(directory / f"{name}.csv", item_count, max(2 * item_count, MIN_HISTORY_ROWS))
            configs.append(build_catalogue_config(name, f"{name}.csv"))
            item_counts_by_market[name] = item_count
        (directory / "tldp.toml").write_text("\n".join(configs))
        store = Store(f"sqlite:///{directory}/tldp.db")
        writer = stack.enter_context(closing(Writer(store)))
        store.migrate_schema()
        stack.enter_context(closing(ConfigReloader(store, writer, partial(load_config, directory / "tldp.toml"))))
        service = stack.enter_context(closing(Service(store, writer)))
        asyncio.run(measure_markets(service, item_counts_by_market, arguments))


if __name__ == "__main__":
    main()
