"""Measure the latency of the dashboard's pages on a large store, which is populated through the API.

python -m benchmarks.dashboard [QUOTE_COUNT [MARKET_COUNT]]
python -m benchmarks.dashboard items [ITEM_COUNT]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.dashboard.scenario import CONFIG, build_market_url, generate_history_csv, simulate_checkouts
from tests.harness import TEST_CLOCK_FLAGS, Server, wait_until

PATHS = ("/", "/?find=store-1&page=2", build_market_url("cape"), build_market_url("paper"), "/markets")
ITEM_PATHS = tuple(
    build_market_url("plants") + path
    for path in (
        "/items",
        "/items?sort=item_id",
        "/items?sort=quote_count",
        "/items?show=moved",
        "/items?find=sku+777",
        "/items?find=sku",
        "/item?id=sku-7",
    )
)
REPETITION_COUNT = 7
BATCH_SIZE = 1000
TLDP_BATCH_INTERVAL = 20
"""One batch in this many goes to the `tldp` market, and the others to the `guided` market."""


def print_latencies(server: Server, paths: tuple[str, ...] = PATHS) -> None:
    print(f"{sum(market['counts']['quotes'] for market in server.get_json('/markets')['markets']):,} quotes")
    for path in paths:
        latencies_ms = []
        for _ in range(REPETITION_COUNT):
            start_time = time.perf_counter()
            response = server.http.get(path).raise_for_status()
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
        print(
            f"  {path:48} min {min(latencies_ms):4.0f} ms, median {statistics.median(latencies_ms):4.0f}, "
            f"max {max(latencies_ms):4.0f}, {len(response.content) // 1024} KiB",
            flush=True,
        )


def measure_item_list(item_count: int = 100_000) -> None:
    """Quote each item once and a tenth of them twice, with a sale in 10% of the quotes."""
    rng, indices = np.random.default_rng(0), [*range(item_count), *range(item_count // 10)]
    config = '[markets.plants]\nprice = { min = 0.7, max = 1.3, relative_to = "list_price" }'
    # The test clock prevents training, which the item list does not depend on.
    with tempfile.TemporaryDirectory() as directory, Server(directory, config, *TEST_CLOCK_FLAGS) as server:
        for start in range(0, len(indices), BATCH_SIZE):
            requests = [
                {"market": "plants", "item_id": f"sku-{index}", "list_price": int(rng.integers(5, 100))}
                for index in indices[start : start + BATCH_SIZE]
            ]
            quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
            server.send_feedback(quotes[::10], lambda quote: quote["price"], wait=False)
        wait_until(lambda: "still being added up" not in server.http.get(ITEM_PATHS[1]).text, 300)
        print_latencies(server, ITEM_PATHS)


def main(quote_count: int = 1_000_000, market_count: int = 1000) -> None:
    extra_market_count = market_count - CONFIG.count("[markets.")
    config = CONFIG + "".join(f"[markets.store-{index}]\n" for index in range(extra_market_count))
    rng, batch_count = np.random.default_rng(0), quote_count // BATCH_SIZE
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "history.csv").write_text(generate_history_csv())
        with Server(directory, config) as server:
            for batch_number in range(1, batch_count + 1):
                is_measured = batch_number in (batch_count // 10, batch_count)
                market_name = "paper" if batch_number % TLDP_BATCH_INTERVAL == 1 else "cape"
                simulate_checkouts(server, market_name, rng, batch_number, batch_size=BATCH_SIZE, wait=is_measured)
                if is_measured:
                    print_latencies(server)


if __name__ == "__main__":
    if sys.argv[1:2] == ["items"]:
        measure_item_list(*map(int, sys.argv[2:]))
    else:
        main(*map(int, sys.argv[1:]))
