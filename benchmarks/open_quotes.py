"""The CPU time of a refit with and without open quotes, and the latency of quotes while it runs.

python -m benchmarks.open_quotes [--quotes 100000]
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.schemas import Ask
from tldp_pricing.store import quotes
from tldp_pricing.training.jobs import refit_model
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.worker_process import WorkerProcess

START_TIME = datetime(2027, 3, 1, tzinfo=UTC)
WINDOW_SECONDS, REPETITION_COUNT = 21 * 86_400, 3
COVARIATE_NAMES = "abcde"
CONFIG = f'[markets.shop]\nprice = {{ min = 10, max = 40 }}\nwindow = "{WINDOW_SECONDS}s"\nseed = 1\n' + "".join(
    f"covariates.{name} = {{ min = 0, max = 1 }}\n" for name in COVARIATE_NAMES
)


def create_requests(covariates, *, shown):
    return [
        Ask(market="shop", shown=shown, covariates=dict(zip(COVARIATE_NAMES, row, strict=True)))
        for row in covariates.tolist()
    ]


def insert_traffic(transaction, *, market_id, rng, quote_count, is_closed):
    """Insert the quotes of one window, whose sales take 3 days on average. The API would need minutes for this."""
    with lock_markets(transaction, [market_id]) as locked_markets:
        state, now = locked_markets[market_id].state, transaction.now
        (template,) = quotes.read_quote_range(transaction.connection, market_id, 0, 1)
        covariates, prices = rng.random((quote_count, len(COVARIATE_NAMES))), rng.uniform(12, 28, quote_count).round(2)
        valuations = (12 + 15 * covariates[:, 0]) * rng.lognormal(0, 0.3, quote_count) * (rng.random(quote_count) < 0.3)
        created_at = now - WINDOW_SECONDS * (is_closed + np.linspace(0.99, 0, quote_count))
        sold_at = np.where(prices < valuations, created_at + rng.gamma(2, 1.5 * 86_400, quote_count), np.inf)
        rows = []
        for values, price, created, sold in zip(
            *(x.tolist() for x in (covariates, prices, created_at, sold_at)), strict=True
        ):
            ordinal = state.quote_count + len(rows)
            document = json.dumps(dict(zip(COVARIATE_NAMES, values, strict=True)))
            row = replace(
                template, ordinal=ordinal, id=str(ordinal), covariates=document, price=price, created_at=created
            )
            row.expires_at, row.state = created + WINDOW_SECONDS, "expired" if is_closed else "open"
            if sold <= now:
                row.state, row.feedback_at, row.revenue = "settled", sold, price
                state.settled_totals.add_quote(row, +1)
            if is_closed:
                state.training_totals.add_quote(row, +1)
            state.expired_count += row.state == "expired"
            rows.append(row)
        quotes.insert_quotes(transaction.connection, rows, [])
        state.quote_count += quote_count
        if is_closed:
            state.watermark, state.revision = state.quote_count, state.revision + 1


def measure_refit(store, market_id):
    """Return the CPU seconds of a whole refit job, including its reads."""
    started_at = time.process_time()
    with patch.object(LoadedPolicy, "is_refit_due", return_value=True):
        refit_model(store, market_id)
    return time.process_time() - started_at


def report_refits(label, embedded_service, worker, rng):
    """Run refits in `worker` while quoting. The first one fills the cache of closed quotes, and is not counted."""
    market_id = embedded_service.service.markets.get_market("shop").id

    def run_refits():
        return [worker.run_job(measure_refit, market_id, on_heartbeat=list) for _ in range(REPETITION_COUNT + 1)]

    latencies = []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_refits)
        while not future.done():
            started_at = time.perf_counter()
            # Unshown, so that these quotes do not change the training data.
            embedded_service.create_quotes(create_requests(rng.random((1, len(COVARIATE_NAMES))), shown=False))
            latencies.append(1000 * (time.perf_counter() - started_at))
            time.sleep(0.05)
    seconds = np.median(future.result()[1:])
    print(f"{label}: refit {seconds:.2f} s; quote median {np.median(latencies):.1f} ms, max {max(latencies):.0f} ms")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quotes", type=int, default=100_000)
    quote_count, rng = parser.parse_args().quotes, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        (config_path := Path(directory, "tldp.toml")).write_text(CONFIG)
        with (
            closing(EmbeddedService(config_path, START_TIME)) as embedded_service,
            closing(WorkerProcess(embedded_service.service.store, embedded_service.service.writer)) as worker,
        ):
            service, seconds = embedded_service.service, []
            embedded_service.create_quotes(create_requests(rng.random((1, len(COVARIATE_NAMES))), shown=True))
            for is_closed, label in (True, f"{quote_count:,} closed"), (False, f"and {quote_count:,} open"):
                now = service.read_test_clock() + timedelta(seconds=(1 + is_closed) * WINDOW_SECONDS)
                service.advance_clock(now)
                market_id = service.markets.get_market("shop").id
                service.writer.run_transaction(
                    partial(insert_traffic, market_id=market_id, rng=rng, quote_count=quote_count, is_closed=is_closed)
                )
                service.advance_clock(now)
                seconds.append(report_refits(label, embedded_service, worker, rng))
    print(f"ratio: {seconds[1] / seconds[0]:.2f}")


if __name__ == "__main__":
    main()
