"""A checkout workload that records every response, and consistency checks of the store against those responses."""

import http.client
import json
import random
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.harness import wait_until
from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.fixed_point import from_fixed_point
from tldp_pricing.store.database import Store

CUSTOMER_VALUATION = 25
NO_RESPONSE = "no response"
"""The key in `CheckoutWorkload.statuses` that counts connection errors and timeouts."""
REQUEST_TIMEOUT_SECONDS = 2
RETRY_DELAY_SECONDS = 0.03
PROGRESS_TIMEOUT_SECONDS = 60


def build_market_config(name, *extra_lines, policy="tldp", price="min = 10, max = 40"):
    """Return the TOML table of a market with one optional covariate, followed by `extra_lines`."""
    lines = (
        f"[markets.{name}]",
        f'policy = "{policy}"',
        f"price = {{ {price} }}",
        "covariates.visits = { min = 0, max = 50, optional = true }",
    )
    return "\n".join([*lines, *extra_lines, ""])


def compute_revenue(quote):
    """Return the revenue from a customer who buys one unit at any price below CUSTOMER_VALUATION."""
    return quote["price"] * (quote["price"] < CUSTOMER_VALUATION)


def execute_sql(database_url, sql, **parameters):
    """Execute and commit `sql` on a new connection. Return its rows, or None if it has no result set."""
    engine = Store(database_url).engine
    try:
        with engine.begin() as connection:
            result = connection.execute(sa.text(sql), parameters)
            return result.all() if result.returns_rows else None
    finally:
        engine.dispose()


def assert_counters_match_rows(database_url):
    """Assert that the counters in each market's state equal the aggregates of its quote rows."""
    # A single statement reads both tables from one snapshot.
    rows = execute_sql(
        database_url,
        """SELECT state_json, state, count(ordinal) AS quote_count, sum(revenue) AS revenue,
            sum(CASE WHEN voided_at IS NULL THEN event_revenue END) AS event_revenue,
            min(ordinal) AS min_ordinal, max(ordinal) AS max_ordinal
        FROM markets LEFT JOIN quotes ON market_id = markets.id GROUP BY markets.id, state_json, state""",
    )
    for state_json in {row.state_json for row in rows}:
        market_state = MarketState.from_json(state_json)
        groups = [row for row in rows if row.state_json == state_json and row.state]
        assert Counter({group.state: group.quote_count for group in groups}) == Counter(
            open=market_state.open_count,
            settled=market_state.settled_totals.quote_count,
            expired=market_state.expired_count,
            void=market_state.void_count,
        )
        assert market_state.quote_count == max((group.max_ordinal + 1 for group in groups), default=0)
        revenue = sum(group.revenue for group in groups if group.state == "settled")
        revenue += sum(group.event_revenue or 0 for group in groups)
        assert from_fixed_point(market_state.settled_totals.revenue) == pytest.approx(revenue)
        assert all(group.min_ordinal >= market_state.watermark for group in groups if group.state == "open")


def wait_until_trained(server, market_name):
    """Wait until every quote is closed and the model of `server` is trained on all of them. Return the counts."""

    def get_counts_if_trained():
        status = server.get_market(market_name)
        counts, model_watermark = status["counts"], int(status["model_version"].rpartition(".")[2])
        is_trained = counts["learned"] == counts["settled"] + counts["expired"] and model_watermark == counts["quotes"]
        return is_trained and counts

    return wait_until(get_counts_if_trained)


class CheckoutWorkload:
    """A context manager whose threads request quotes and send feedback, retrying on a random one of `servers`.

    An acknowledged request is never repeated, so a retry cannot mask a lost write. On a normal exit, the requests in
    flight complete, and the store must then match the responses exactly.

    Attributes:
        prices: The acknowledged price of each quote id.
        revenues: The acknowledged revenue of each quote id.
        statuses: The number of responses per HTTP status code, and of NO_RESPONSE.
    """

    def __init__(self, database_url, market_name, *servers, thread_count=4, interval_seconds=0.01):
        self.database_url, self.market_name, self.servers = database_url, market_name, servers
        self.prices, self.revenues, self.statuses = {}, {}, Counter()
        self._thread_count, self._interval_seconds = thread_count, interval_seconds
        self._stop_event, self._abort_event = threading.Event(), threading.Event()

    def __enter__(self):
        self._preexisting_ids = self._read_stored_quotes().keys()
        self._pool = ThreadPoolExecutor(self._thread_count)
        self._futures = [self._pool.submit(self._run_checkouts) for _ in range(self._thread_count)]
        return self

    def __exit__(self, exception_type, *_):
        self._stop_event.set()
        try:
            if not exception_type:
                for future in self._futures:
                    future.result(PROGRESS_TIMEOUT_SECONDS)
        finally:
            self._abort_event.set()
            self._pool.shutdown()
        if not exception_type:
            self._assert_store_matches_responses()

    def wait_for_checkouts(self, count=20):
        """Wait until `count` more checkouts have completed. Re-raise the exception of a failed thread."""
        target_count = len(self.revenues) + count
        wait_until(
            lambda: (
                len(self.revenues) >= target_count or any(future.done() and future.result() for future in self._futures)
            ),
            PROGRESS_TIMEOUT_SECONDS,
        )

    def _read_stored_quotes(self):
        rows = execute_sql(
            self.database_url,
            "SELECT q.id, price, revenue, state FROM quotes q JOIN markets m ON m.id = market_id WHERE name = :name",
            name=self.market_name,
        )
        return {row.id: (row.price, row.revenue, row.state) for row in rows}

    def _assert_store_matches_responses(self):
        stored_quotes = {
            quote_id: row
            for quote_id, row in self._read_stored_quotes().items()
            if quote_id not in self._preexisting_ids
        }
        expected = {quote_id: (price, self.revenues[quote_id], "settled") for quote_id, price in self.prices.items()}
        assert stored_quotes == expected
        assert stored_quotes
        assert_counters_match_rows(self.database_url)

    def _run_checkouts(self):
        while not self._stop_event.wait(self._interval_seconds):
            self._run_checkout()

    def _run_checkout(self):
        quote = self._request_quote()
        self._send_feedback(quote["quote_id"], compute_revenue(quote))

    def _request_quote(self, **fields):
        quote_id, covariates = uuid.uuid4().hex, {"visits": random.randrange(50)}
        request = {"market": self.market_name, "quote_id": quote_id, "covariates": covariates, **fields}
        quote = self._post_with_retries("/quote", request)
        self.prices[quote_id] = quote["price"]
        return quote

    def _send_feedback(self, quote_id, revenue, **fields):
        self._post_with_retries("/feedback", {"quote_id": quote_id, "revenue": revenue, **fields})
        self.revenues[quote_id] = revenue

    def _post_with_retries(self, path, body):
        while not self._abort_event.is_set():
            server = random.choice(self.servers)
            if server.process.poll() is None and (response := self._send_request(server.port, path, body)):
                return response
            time.sleep(RETRY_DELAY_SECONDS)
        raise TimeoutError(f"POST {path} got no successful response before the workload was aborted")

    def _send_request(self, port, path, body):
        """Return the parsed response, or None if the request must be retried."""
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=REQUEST_TIMEOUT_SECONDS)
        try:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException):
            self.statuses[NO_RESPONSE] += 1
            return None
        finally:
            connection.close()
        self.statuses[response.status] += 1
        if response.status == 503 and response.getheader("retry-after"):
            return None
        assert response.status == 200, f"POST {path}: expected status 200, got {response.status}: {content}"
        return json.loads(content)
