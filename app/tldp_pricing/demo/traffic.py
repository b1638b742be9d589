"""Simulated checkout traffic, sent through the client."""

import itertools
import threading
from contextlib import suppress
from datetime import datetime, time

import numpy as np

from tldp_pricing.client import Ask, Client, Feedback, Unavailable
from tldp_pricing.demo import catalogue
from tldp_pricing.demo.scenario import MARKET_NAMES, Customers, sample_customers

BATCH_INTERVAL_SECONDS = 0.5
INITIAL_BATCH_SIZE = 24
INITIAL_BATCH_COUNT = 240
"""The initial batches contain enough customers for a significant lift."""
STEADY_STATE_BATCH_SIZE = 3
"""Later batches are small, so that a long-running demo uses little CPU and disk."""
_MAX_DELIVERY_DAYS = 14


def generate_traffic(url: str, stop_event: threading.Event) -> None:
    """Send quote requests and feedback to the service at `url` until `stop_event` is set."""
    rng, customer_numbers = np.random.default_rng(1), itertools.count(1)
    catalogue_rng = np.random.default_rng(3)
    batch_sizes = itertools.chain([INITIAL_BATCH_SIZE] * INITIAL_BATCH_COUNT, itertools.repeat(STEADY_STATE_BATCH_SIZE))
    with Client(url, api_key="") as client:
        for batch_size in batch_sizes:
            customer_ids = [f"shopper-{next(customer_numbers)}" for _ in range(batch_size)]
            with suppress(Unavailable):  # The service is shutting down, or has already logged the cause.
                _simulate_cities(client, sample_customers(rng, batch_size, is_new_city=True), customer_ids)
                visits = catalogue.sample_visits(
                    catalogue_rng, catalogue_rng.integers(_MAX_DELIVERY_DAYS, size=batch_size)
                )
                _simulate_catalogue(client, visits, customer_ids)
            if stop_event.wait(BATCH_INTERVAL_SECONDS):
                return


def _simulate_cities(client: Client, customers: Customers, customer_ids: list[str]) -> None:
    """Send the same `customers` to both markets, so that the markets differ only in their history."""
    # Feedback marks a quote as shown, so `shown=False` avoids a redundant request.
    requests = [
        Ask(market=market_name, covariates=covariates, customer_id=customer_id, shown=False)
        for market_name in MARKET_NAMES
        for covariates, customer_id in zip(customers.covariates, customer_ids, strict=True)
    ]
    _simulate_checkouts(client, requests, customers.valuations.tolist() * len(MARKET_NAMES))


def _simulate_catalogue(client: Client, visits: catalogue.Visits, customer_ids: list[str]) -> None:
    requests = [
        Ask(
            market=catalogue.MARKET_NAME,
            item_id=plant.item_id,
            cost=plant.cost,
            effective_at=datetime.combine(day, time.min),
            customer_id=customer_id,
            shown=False,
        )
        for plant, day, customer_id in zip(visits.plants, visits.dates, customer_ids, strict=True)
    ]
    _simulate_checkouts(client, requests, visits.valuations.tolist())


def _simulate_checkouts(client: Client, requests: list[Ask], valuations: list[float]) -> None:
    client.feedback_batch(
        [
            Feedback(quote_id=quote.quote_id, revenue=quote.price * (quote.price <= valuation))
            for quote, valuation in zip(client.quote_batch(requests), valuations, strict=True)
        ]
    )
