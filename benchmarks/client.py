"""Measure the throughput of the clients, relative to the same requests sent directly with httpx.

Each figure is the median of the repetitions, which alternate between the workloads. The last column is the CPU time of
the client process per customer, which depends less on the machine's load.

python benchmarks/client.py [CUSTOMER_COUNT [CONCURRENT_CALL_COUNT]]
"""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from tldp_pricing.api.temporary_server import run_temporary_server
from tldp_pricing.client import Ask, AsyncClient, Client, Feedback
from tldp_pricing.config import load_config

COVARIATES = {"basket": 42}
QUOTE_BODY = {"market": "shop", "covariates": COVARIATES}
REPETITION_COUNT = 5
HTTPX_CONCURRENCY_LIMIT = 8
"""httpx is much faster with few concurrent requests, so the baseline includes this configuration too."""


def send_checkouts_with_httpx(http: httpx.Client, customer_count: int) -> None:
    for index in range(customer_count):
        quote = http.post("/quote", json=QUOTE_BODY).raise_for_status().json()
        http.post(
            "/feedback", json={"quote_id": quote["quote_id"], "revenue": index % 2 * quote["price"]}
        ).raise_for_status()


def send_checkouts(client: Client, send_feedback: Callable[[str, float], object], customer_count: int) -> None:
    for index in range(customer_count):
        quote = client.quote("shop", COVARIATES)
        send_feedback(quote.quote_id, index % 2 * quote.price)
    client.flush()


def send_checkouts_in_batches(client: Client, customer_count: int) -> None:
    quotes = client.quote_batch([Ask(market="shop", covariates=COVARIATES) for _ in range(customer_count)])
    client.feedback_batch(
        [Feedback(quote_id=quote.quote_id, revenue=index % 2 * quote.price) for index, quote in enumerate(quotes)]
    )
    client.flush()


async def gather_quotes_with_httpx(http: httpx.AsyncClient, concurrency_limit: int, call_count: int) -> None:
    semaphore = asyncio.Semaphore(concurrency_limit)

    async def request_quote() -> None:
        async with semaphore:
            (await http.post("/quote", json=QUOTE_BODY)).raise_for_status().json()

    await asyncio.gather(*(request_quote() for _ in range(call_count)))


async def gather_quotes(client: AsyncClient, call_count: int) -> None:
    quotes = await asyncio.gather(*(client.quote("shop", COVARIATES, fallback_price=20) for _ in range(call_count)))
    assert all(quote.reason == "policy" for quote in quotes), "a call returned the fallback price"
    await client.flush()  # The time includes marking the quotes as shown, which the baseline does not need.


def print_comparison(title: str, workloads: dict[str, Callable[[int], None]], customer_count: int) -> None:
    """Print a table of `workloads`, whose first entry is the baseline."""
    wall_seconds, cpu_seconds = ({label: [] for label in workloads} for _ in range(2))
    for _ in range(REPETITION_COUNT):
        for label, run_workload in workloads.items():
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            run_workload(customer_count)
            wall_seconds[label].append(time.perf_counter() - start_time)
            cpu_seconds[label].append(time.process_time() - start_cpu_time)
    rates = {label: customer_count / median(seconds) for label, seconds in wall_seconds.items()}
    baseline_rate = next(iter(rates.values()))
    print(f"\n| {title} | Per second | Ratio | Client CPU |")
    for label, rate in rates.items():
        cpu_microseconds = 1e6 * median(cpu_seconds[label]) / customer_count
        print(f"| {label} | {rate:,.0f} | {rate / baseline_rate:.1f}x | {cpu_microseconds:,.0f} µs |")


def main(customer_count: int = 300, call_count: int = 300) -> None:
    with ExitStack() as stack:
        config = load_config(Path(__file__).parents[1] / "examples" / "checkout.toml")
        url = stack.enter_context(run_temporary_server(config))
        http, client = (
            stack.enter_context(httpx.Client(base_url=url, trust_env=False)),
            stack.enter_context(Client(url)),
        )
        sequential_workloads = {
            "httpx": partial(send_checkouts_with_httpx, http),
            "`quote`, `feedback`": partial(send_checkouts, client, client.feedback),
            "`quote`, `feedback_later`": partial(send_checkouts, client, client.feedback_later),
            "`quote_batch`, `feedback_batch`": partial(send_checkouts_in_batches, client),
        }
        print_comparison("Checkouts from one thread", sequential_workloads, customer_count)

        run = stack.enter_context(asyncio.Runner()).run
        # The default configuration has its own client, because its idle connections would slow the other one down.
        default_http, limited_http = (httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) for _ in range(2))
        async_client = AsyncClient(url)
        concurrent_workloads = {
            f"httpx, at most {HTTPX_CONCURRENCY_LIMIT} at a time": lambda count: run(
                gather_quotes_with_httpx(limited_http, HTTPX_CONCURRENCY_LIMIT, count)
            ),
            "httpx, all at once": lambda count: run(gather_quotes_with_httpx(default_http, count, count)),
            "`AsyncClient.quote`": lambda count: run(gather_quotes(async_client, count)),
        }
        print_comparison(f"{call_count} concurrent quotes", concurrent_workloads, call_count)
        for closable in (default_http, limited_http, async_client):
            run(closable.aclose())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
