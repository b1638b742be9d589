"""CPU time per quote, without and with inventory: `python -m benchmarks.inventory_speed`."""

import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.incidents.deployment import CONFIG_FILE_NAME, START_TIME
from benchmarks.incidents.embedded_service import EmbeddedService
from tldp_pricing.schemas import MAX_BATCH_SIZE, Ask, InventoryCount
from tldp_pricing.store.bulk import split_into_chunks

ITEM_COUNT, QUOTE_COUNT, BATCH_SIZE = 100_000, 2_000, 50
CONFIG = """
[markets.shop]
price = { min = 5, max = 80 }
covariates.basket = { min = 0, max = 1 }
sources = [{ path = "history.csv", price = "price", sold = "sold", own = true }]
"""


def measure_microseconds(service, rng, item_count):
    """Return the CPU time per quote for random items among the first `item_count`."""
    requests = [
        Ask(market="shop", item_id=str(item), covariates={"basket": rng.random()})
        for item in rng.integers(item_count, size=QUOTE_COUNT)
    ]
    start_time = time.process_time()
    for batch in split_into_chunks(requests, BATCH_SIZE):
        service.create_quotes(batch)
    return 1e6 * (time.process_time() - start_time) / QUOTE_COUNT


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory_name:
        directory, prices, baskets = Path(directory_name), rng.uniform(5, 80, 5_000).round(2), rng.random(5_000)
        sales = (rng.random(5_000) < np.exp(-prices / (15 + 10 * baskets))).astype(int)
        pl.DataFrame({"price": prices, "basket": baskets, "sold": sales}).write_csv(directory / "history.csv")
        (directory / CONFIG_FILE_NAME).write_text(CONFIG)
        with closing(EmbeddedService(directory, 0)) as service:
            for label in ("without inventory", "with inventory"):
                for item_count in (1, ITEM_COUNT):
                    print(f"{label}, {item_count:,} items: {measure_microseconds(service, rng, item_count):.0f} µs")
                if label == "without inventory":
                    set_inventory(service)


def set_inventory(service):
    fields = {"expires_at": START_TIME + timedelta(days=30), "units": 100_000, "expected_quote_count": 1_000_000}
    counts = [InventoryCount(item_id=str(item), **fields) for item in range(ITEM_COUNT)]
    for batch in split_into_chunks(counts, MAX_BATCH_SIZE):
        service.service.set_inventory("shop", batch)


if __name__ == "__main__":
    main()
