"""Send SIGKILL to the service at random times under load, and verify that every acknowledged write was stored.

python benchmarks/kills.py [--kills 100] [--seed 0] [--postgres]
"""

import argparse
import random
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.faults.workload import (
    CheckoutWorkload,
    assert_counters_match_rows,
    build_market_config,
    compute_revenue,
    execute_sql,
    wait_until_trained,
)
from tests.harness import PostgresServer, Server

STARTUP_KILL_PROBABILITY = 0.2
"""Probability that a kill is scheduled during startup instead of after the service is ready."""
MAX_KILL_DELAY_SECONDS = 0.5
QUOTES_PER_ITEM, MAX_UNITS_PER_SALE = 5, 3
INITIAL_UNITS = QUOTES_PER_ITEM * MAX_UNITS_PER_SALE
"""Enough that no quote is sold out."""
EVENT_REVENUES = {"renewal": 20, "refund": -5}


class InventoryWorkload(CheckoutWorkload):
    """Each thread posts a new item's inventory and then sells that item. A sale is followed by up to two events.

    Attributes:
        units: The expected units of each item whose post was acknowledged, after its acknowledged sales.
        events: The revenue of each acknowledged event, by quote id and event id.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.units, self.events = {}, {}

    def assert_store_is_consistent(self):
        """Assert what must hold while requests are in flight: no write is partial, and no acknowledged one is lost."""
        item_ids, events = set(self.units), dict(self.events)
        assert_counters_match_rows(self.database_url)
        entries = execute_sql(
            self.database_url,
            """SELECT i.item_id, i.units + coalesce(sum(q.units), 0) FROM inventory i
            LEFT JOIN quotes q ON q.market_id = i.market_id AND q.item_id = i.item_id GROUP BY i.item_id, i.units""",
        )
        assert dict(entries) == dict.fromkeys(item_ids | dict(entries).keys(), INITIAL_UNITS)
        assert events.items() <= self._read_stored_events().items()
        assert not execute_sql(
            self.database_url,
            """SELECT id FROM quotes q WHERE coalesce(event_revenue, 0) <> (SELECT coalesce(sum(revenue), 0)
            FROM quote_events e WHERE e.market_id = q.market_id AND e.ordinal = q.ordinal)""",
        )

    def _assert_store_matches_responses(self):
        super()._assert_store_matches_responses()
        self.assert_store_is_consistent()
        assert dict(execute_sql(self.database_url, "SELECT item_id, units FROM inventory")) == self.units
        assert self._read_stored_events() == self.events

    def _read_stored_events(self):
        query = "SELECT id, event_id, e.revenue FROM quote_events e JOIN quotes USING (market_id, ordinal)"
        return {(row.id, row.event_id): row.revenue for row in execute_sql(self.database_url, query)}

    def _run_checkout(self):
        item_id = uuid.uuid4().hex
        entry = {"item_id": item_id, "units": INITIAL_UNITS, "expires_at": "2099-01-01T00:00:00Z"}
        self._post_with_retries(f"/markets/{self.market_name}/inventory", {"inventory": [entry]})
        self.units[item_id] = INITIAL_UNITS
        for _ in range(QUOTES_PER_ITEM):
            quote = self._request_quote(item_id=item_id)
            units = random.randint(1, MAX_UNITS_PER_SALE) if compute_revenue(quote) else 0
            self._send_feedback(quote["quote_id"], units * quote["price"], units=units)
            self.units[item_id] -= units
            for event_id, revenue in list(EVENT_REVENUES.items())[: random.randint(0, 2) if units else 0]:
                event = {"quote_id": quote["quote_id"], "event_id": event_id, "revenue": revenue}
                self._post_with_retries("/feedback", event)
                self.events[quote["quote_id"], event_id] = revenue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="number of SIGKILL signals")
    parser.add_argument("--seed", type=int, default=0, help="seed of the kill times")
    parser.add_argument("--postgres", action="store_true", help="use a temporary PostgreSQL server instead of SQLite")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        database_url = f"sqlite:///{directory}/tldp.db"
        if args.postgres:
            database_url = stack.enter_context(PostgresServer()).create_database()
        config = build_market_config("shop", policy="guided")
        server = stack.enter_context(Server(directory, config, "--database", database_url))
        startup_seconds, startup_kill_count = 0.0, 0
        with InventoryWorkload(database_url, "shop", server, thread_count=8, interval_seconds=0) as workload:
            for _ in range(args.kills):
                start_time = time.monotonic()
                if startup_seconds and rng.random() < STARTUP_KILL_PROBABILITY:
                    time.sleep(rng.uniform(0, startup_seconds))
                    startup_kill_count += not server.is_ready()
                else:
                    server.wait_until_ready()
                    startup_seconds = time.monotonic() - start_time
                    workload.wait_for_checkouts(1)
                    time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))
                server.kill_process()
                server.http.close()
                workload.assert_store_is_consistent()
                server.start_process()
            server.wait_until_ready()
        counts = wait_until_trained(server, "shop")
    print(f"{args.kills} kills, {startup_kill_count} of them during startup")
    sold_unit_count = INITIAL_UNITS * len(workload.units) - sum(workload.units.values())
    print(
        f"acknowledged and verified: {len(workload.prices):,} quotes, {len(workload.revenues):,} outcomes, "
        f"{len(workload.events):,} events, {len(workload.units):,} inventory entries, {sold_unit_count:,} units sold"
    )
    print(f"stored: {counts['quotes']:,} quotes, {counts['settled']:,} settled, {counts['learned']:,} learned")


if __name__ == "__main__":
    main()
