"""The median latency of the catalogue, inventory, reporting and maintenance operations, at several sizes.

    python -m benchmarks.catalogue_sweep [--items 500 5000]

Each item has five weeks of history, an inventory entry, one quote in a price list and two quotes for customers.
"""

import argparse
import itertools
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.sweep import BATCH_SIZE, LatencyRecorder, format_duration
from tests.harness import Server, run_cli
from tldp_pricing.store.bulk import split_into_chunks

WEEK_COUNT = 5
CONFIG = """
[markets.shop]
outcome = "units"
silence = "void"
window = "10d"
holdout = 0.1
hold = "1d"
labels = ["region"]
price = { min = 0.6, max = 1.4, relative_to = "list_price" }
covariates.rating = { min = 0, max = 5 }
covariates.aisle = { levels = ["bakery", "dairy", "drinks", "frozen"] }

[[markets.shop.sources]]
path = "history.csv"
price = "price"
units = "units"
item_id = "item_id"
list_price = "list_price"
timestamp = "week"
own = true
"""
GET_ROUTES = (
    "/markets/shop",
    "/markets/shop/items",
    "/markets/shop/items?search=99",
    "/markets/shop/inventory",
    "/markets/shop/inventory/history?item_id=sku-7",
    "/markets/shop/quotes?item_id=sku-7",
    "/markets/shop/quotes?state=void",
    "/markets/shop/phases",
    "/markets/shop/report?group_by=day",
    "/markets/shop/report?group_by=item_id",
    "/markets/shop/report?group_by=item_id&format=csv",
    "/markets/shop/audit?group_by=region",
    "/markets/shop/audit?group_by=rating",
    "/quotes/q-7",
    "/quotes/q-7/explanation",
    "/quote/price-list?market=shop&batch_id=week-1",
    "/config/versions",
    "/metrics",
)


def write_files(directory, item_count):
    """Write the history, the price list's items and their sales, and return the items."""
    rng = np.random.default_rng(11)
    items = pl.DataFrame(
        {
            "item_id": [f"sku-{index}" for index in range(item_count)],
            "list_price": rng.lognormal(2.5, 0.7, item_count).round(2),
            "rating": rng.uniform(1, 5, item_count).round(1),
            "aisle": rng.choice(["bakery", "dairy", "drinks", "frozen"], item_count),
        }
    )
    weeks, base_demand = [], rng.lognormal(1, 0.5, item_count)
    for week in range(WEEK_COUNT):
        ratios = rng.uniform(0.7, 1.3, item_count)
        weeks.append(
            items.with_columns(
                week=datetime.now(UTC).date() - timedelta(weeks=WEEK_COUNT - week),
                price=(items["list_price"] * ratios).round(2),
                units=rng.poisson(base_demand * np.exp(1.2 * (1 - ratios))),
            )
        )
    pl.concat(weeks).write_csv(directory / "history.csv")
    items.write_csv(directory / "items.csv")
    items.select("item_id", units=rng.poisson(base_demand)).write_csv(directory / "sales.csv")
    return items.to_dicts()


def measure_batches(recorder, server, items):
    def post_batches(label, path, field, entries):
        batches, responses = list(split_into_chunks(entries, BATCH_SIZE)), []
        recorder.measure_call(
            label, lambda: responses.append(server.post_json(path, **{field: batches.pop(0)})), len(batches)
        )
        return responses

    rng, expires_at = np.random.default_rng(12), (datetime.now(UTC) + timedelta(days=30)).isoformat()
    counts = [
        {"item_id": item["item_id"], "units": 60, "expires_at": expires_at, "expected_quote_count": 30}
        for item in items
    ]
    requests = [
        {
            "market": "shop",
            "quote_id": f"q-{index}",
            "customer_id": f"customer-{index // 4}",
            "item_id": item["item_id"],
            "covariates": {"rating": item["rating"], "aisle": item["aisle"]},
            "labels": {"region": f"region {index % 7}"},
        }
        for index, item in enumerate(2 * items)
    ]
    responses = post_batches("`POST /quote/batch`, up to 1,000 items", "/quote/batch", "quotes", requests[: len(items)])
    post_batches("`POST /markets/shop/inventory`, up to 1,000", "/markets/shop/inventory", "inventory", counts)
    responses += post_batches(
        "`POST /quote/batch`, up to 1,000 new inventory plans", "/quote/batch", "quotes", requests[len(items) :]
    )
    quotes = [quote for response in responses for quote in response["quotes"]]
    sales = [{"quote_id": quote["quote_id"], "revenue": quote["price"] * int(rng.poisson(3))} for quote in quotes]
    post_batches("`POST /feedback/batch`, up to 1,000", "/feedback/batch", "feedback", sales)
    events = [{"quote_id": quote["quote_id"], "event_id": "renewal", "revenue": 1} for quote in quotes[: len(items)]]
    post_batches("`POST /feedback/batch`, up to 1,000 events", "/feedback/batch", "feedback", events)


def measure_single_routes(recorder, server):
    measure_call, post_json, indices = recorder.measure_call, server.post_json, itertools.count()
    covariates = {"rating": 3, "aisle": "dairy"}
    measure_call("`POST /quote`", lambda: server.request_quote("shop", item_id="sku-3", covariates=covariates))
    measure_call(
        "`POST /feedback`, an event",
        lambda: post_json("/feedback", quote_id="q-9", event_id=f"{next(indices)}", revenue=1),
    )
    measure_call(
        "`POST /customers/link`",
        lambda: post_json("/customers/link", customer_id=f"customer-{next(indices)}", previous_id=f"{next(indices)}"),
    )
    for route in GET_ROUTES:
        measure_call(f"`GET {route}`", lambda route=route: server.http.get(route).raise_for_status(), 3)


def measure_catalogue(directory, item_count):
    """Return the median duration in seconds of each operation, by label."""
    recorder, server, items = LatencyRecorder(), Server(directory, CONFIG), write_files(directory, item_count)

    def measure_command(*arguments):
        process = recorder.measure_call(f"`tldp {arguments[0]}`", lambda: run_cli(directory, *arguments), 1)
        assert process.returncode == 0, process.stderr

    measure_command("check")
    measure_command("forecast", "--customers", 100 * item_count)
    recorder.measure_call("`tldp serve`, first start", server.__enter__, 1)
    try:
        price_list_flags = "--market", "shop", "--batch-id", "week-1", "--url", server.url
        measure_command("quote", "items.csv", *price_list_flags)
        measure_command("feedback", "sales.csv", *price_list_flags)
        measure_batches(recorder, server, items)
        recorder.measure_call(
            "`POST /feedback?wait=true`, with the pending refits",
            lambda: server.post_json("/feedback?wait=true", quote_id="q-0", event_id="last", revenue=1),
            1,
        )
        measure_single_routes(recorder, server)
        recorder.measure_call(
            "`POST /customers/erase`, with its rebuild",
            lambda: server.post_json("/customers/erase", customer_id="customer-1"),
            1,
        )
        measure_command("export", "quotes.parquet")
        measure_command("backup", "copy.db")
    finally:
        server.__exit__()
    return recorder.median_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, nargs="+", default=[500, 5_000])
    item_counts, results = parser.parse_args().items, []
    for item_count in item_counts:
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_catalogue(Path(directory), item_count))
    print(f"| Operation | {' | '.join(f'{count:,} items' for count in item_counts)} |")
    for label in results[0]:
        print(f"| {label} | {' | '.join(format_duration(median_seconds[label]) for median_seconds in results)} |")


if __name__ == "__main__":
    main()
