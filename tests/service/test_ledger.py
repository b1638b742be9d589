"""Period reports, later events, the outcome horizon and retention, through HTTP on both back ends.

The tests share one server and its test clock, so each uses its own market and only relative times.
"""

import csv
import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random

import polars as pl
import pytest
import sqlalchemy as sa

from tests.harness import Server
from tldp_pricing.client import Client, Refused
from tldp_pricing.markets.ledger.aggregation import Aggregator
from tldp_pricing.markets.state import MarketState
from tldp_pricing.quotes.feedback import record_feedback
from tldp_pricing.reporting.export import export_quotes
from tldp_pricing.schemas import Feedback
from tldp_pricing.store import markets, tables
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer

KEYS = {"TLDP_ADMIN_KEY": "admin-0123456789abcdef", "TLDP_READ_KEY": "read-0123456789abcdef"}
CONFIG = """
[defaults]
policy = "tldp"
price = { ladder = [20] }
cost = 8
stop_loss = false

[markets]
events = { tax_rate = 0.25 }
aliases = {}
replicas = {}
erased = { covariates = { plan = { levels = ["a", "b"] } } }
random = { covariates = { plan = { levels = ["a", "b"], optional = true }, age = { min = 18, max = 80 } } }
zone = { timezone = "Asia/Tokyo", covariates = { size = { min = 0, max = 100 } } }
text = { currency = "EUR" }
bulk = { outcome = "units", silence = "no_sale" }
extra = { holdout = 0.25, baseline_price = 10 }
horizon = { policy = "guided", holdout = 0.5, baseline_price = 18, outcome_horizon = "60d" }
retained = { retention = "10d", holdout = 0.5, baseline_price = 18, hold = "1d" }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, module_database_url):
    flags = "--test-clock", "2027-01-01T12:00:00Z", "--database", module_database_url
    with Server(tmp_path_factory.mktemp("ledger"), CONFIG, *flags, env=KEYS) as server:
        yield server


@pytest.fixture(scope="module")
def store(server, module_database_url):
    with closing(Store(module_database_url)) as store:
        yield store


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url, api_key=KEYS["TLDP_ADMIN_KEY"]) as client:
        yield client


def read_market(store, name):
    with store.begin_read() as connection:
        row = markets.find_market(connection, name)
    return row.id, MarketState.from_json(row.state_json)


def aggregate_market(store, name, replica_count=1):
    """Do the work of the background task, which is idle on a test clock, on concurrent replicas."""
    market_id, _ = read_market(store, name)

    def run_replica(_):
        with closing(Writer(store)) as writer:
            aggregator = Aggregator(store, writer)
            while aggregator.run_step(market_id):
                continue

    with ThreadPoolExecutor(replica_count) as executor:
        list(executor.map(run_replica, range(replica_count)))


def read_groups(server, market, group_by, **period):
    groups = server.get_json(f"/markets/{market}/report", group_by=group_by, **period)["groups"]
    return {each["value"]: [each[key] for key in ("quote_count", "sale_count", "revenue", "profit")] for each in groups}


def send_batch(server, feedback):
    return [result["status"] for result in server.post_json("/feedback/batch?wait=true", feedback=feedback)["results"]]


def create_sales(server, market, customer_ids):
    """Sell one quote to each customer, and return the quotes."""
    requests = [{"market": market, "customer_id": customer_id} for customer_id in customer_ids]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    server.send_feedback(quotes, lambda quote: quote["price"])
    return quotes


def test_events_are_added_once(server, client, store, tmp_path):
    (quote,) = create_sales(server, "events", ["subscriber"])
    quote_id, revision = quote["quote_id"], read_market(store, "events")[1].revision
    with ThreadPoolExecutor(4) as executor:
        statuses = executor.map(lambda _: client.feedback(quote_id, 100, event_id="renewal").status, range(8))
    assert Counter(statuses) == {"recorded": 1, "duplicate": 7}
    with pytest.raises(Refused, match=r"'renewal'.* already has revenue 100 and profit 80"):
        client.feedback(quote_id, 100, profit=1, event_id="renewal")
    assert client.feedback(quote_id, 50, units=1, event_id="renewal", amend=True).status == "amended"
    client.feedback_later(quote_id, -10, profit=-30, event_id="refund")
    client.flush()
    assert client.feedback(quote_id, 20).status == "duplicate"

    record, status = client.record(quote_id), client.market("events")
    assert {(event.event_id, event.revenue, event.profit) for event in record.events} == {
        ("renewal", 50, 32),
        ("refund", -10, -30),
    }
    assert (record.revenue, record.profit) == (status.revenue, status.profit) == (60, 10)
    assert (status.sales, status.alarms, read_market(store, "events")[1].revision) == (1, [], revision)
    export_quotes(store.url, "events", tmp_path / "quotes.parquet")
    (row,) = pl.read_parquet(tmp_path / "quotes.parquet").to_dicts()
    assert (row["units"], row["revenue"], row["event_revenue"], len(json.loads(row["events"]))) == (1, 60, 40, 2)

    assert len(client.void(quote_id).events) == 2
    assert send_batch(server, [{"quote_id": quote_id, "event_id": "late", "revenue": 1}]) == ["conflict"]
    assert client.market("events").revenue == client.get_report("events").total.revenue == 0


def test_concurrent_replicas_add_each_event_once(server, client, store):
    (quote,) = create_sales(server, "replicas", ["subscriber"])

    def send_events(_):
        with closing(Writer(store)) as writer:
            return [writer.run_transaction(partial(record_event, event_id=str(index))) for index in range(10)]

    def record_event(transaction, event_id):
        calls = [[Feedback(quote_id=quote["quote_id"], event_id=event_id, revenue=1)]]
        return record_feedback(transaction, calls, lambda _: "purchase", lambda _: False)[0][0].status

    with ThreadPoolExecutor(3) as executor:
        statuses = Counter(status for statuses in executor.map(send_events, range(3)) for status in statuses)
    assert statuses == {"recorded": 10, "duplicate": 20}
    assert client.record(quote["quote_id"]).revenue == client.get_report("replicas").total.revenue == 30


def test_events_follow_their_sale_when_ids_share_a_quote(server, client):
    for quote_id in ("first", "second"):
        server.request_quote("aliases", customer_id="shared", quote_id=quote_id)
    assert "has no sale" in client.feedback("second", 1, event_id="early").warnings[0]
    feedback = [
        {"quote_id": "second", "revenue": 20},
        {"quote_id": "second", "revenue": 5, "event_id": "renewal"},
        {"quote_id": "first", "revenue": 7, "event_id": "renewal"},
        {"quote_id": "first", "revenue": 20},
        {"quote_id": "first", "revenue": 7, "event_id": "renewal"},
        {"quote_id": "second", "revenue": 5, "event_id": "renewal"},
    ]
    assert send_batch(server, feedback) == ["recorded", "recorded", "conflict", "recorded", "recorded", "duplicate"]
    assert [client.record(quote_id).revenue for quote_id in ("first", "second")] == [27, 26]
    assert client.get_report("aliases").total.revenue == client.market("aliases").revenue == 53


def test_erasure_clears_event_ids_and_keeps_reports(server, client, store):
    quote_id = server.request_quote("erased", customer_id="erased", covariates={"plan": "b"})["quote_id"]
    client.feedback(quote_id, 20)
    client.feedback(quote_id, 20, event_id="invoice-of-erased")
    server.post_json("/customers/erase", customer_id="erased")
    assert [event.event_id for event in client.record(quote_id).events] == [None]
    assert client.feedback(quote_id, 20, event_id="invoice-of-erased").status == "duplicate"
    assert read_groups(server, "erased", "plan") == {"b": [1, 1, 40, 32]}
    aggregate_market(store, "erased")
    client.feedback(quote_id, -5, event_id="refund")
    assert read_groups(server, "erased", "plan") == {"b": [1, 1, 40, 32], None: [0, 0, -5, -5]}


def test_reports_match_a_tally_and_closed_periods_are_final(server, store):
    rng, amounts_by_id, requests_by_id, changes, closed_reports = Random(1), {}, {}, [], []
    group_bys = "day", "week", "month", "reason", "item_id", "plan", "age"

    def record_change(quote_id, *figures):
        request, monday = requests_by_id[quote_id], today - timedelta(today.weekday())
        age_bin = request["covariates"]["age"] // 10 * 10
        values = str(today), str(monday), str(today)[:7], "policy", request["item_id"], request["covariates"]["plan"]
        changes.append((today, dict(zip(group_bys, (*values, f"[{age_bin}, {age_bin + 10})"), strict=True)), figures))

    for step in range(8):
        today = server.advance_clock(days=rng.randint(1, 25)).date()
        closed_reports.append((today, {name: read_groups(server, "random", name, until=today) for name in group_bys}))
        requests = [
            {
                "market": "random",
                "quote_id": f"random-{step}-{index}",
                "item_id": rng.choice(["x", "y", None]),
                "covariates": {"plan": rng.choice(["a", "b", None]), "age": rng.randint(18, 80)},
            }
            for index in range(12)
        ]
        server.post_json("/quote/batch", quotes=requests)
        for request in requests:
            requests_by_id[request["quote_id"]], amounts_by_id[request["quote_id"]] = request, (0, 0, 0)
            record_change(request["quote_id"], 1, 0, 0, 0)
        feedback = []
        for quote_id in rng.sample(sorted(amounts_by_id), 10):
            revenue = rng.choice([0, 20 + rng.random()])
            amounts = (revenue > 0, revenue, revenue - 8 if revenue else 0)
            feedback.append({"quote_id": quote_id, "revenue": revenue, "amend": True})
            record_change(quote_id, 0, *(new - old for new, old in zip(amounts, amounts_by_id[quote_id], strict=True)))
            amounts_by_id[quote_id] = amounts
        send_batch(server, feedback)
        server.post_json(f"/quotes/{(quote_id := rng.choice(sorted(amounts_by_id)))}/void")
        record_change(quote_id, 0, *(-amount for amount in amounts_by_id.pop(quote_id)))
        if step % 3 == 1:
            aggregate_market(store, "random", replica_count=3)

    since, until = closed_reports[1][0], closed_reports[-1][0]
    for group_by in group_bys:
        expected = {}
        for day, values, figures in changes:
            if since <= day < until:
                sums = expected.get(values[group_by], [0] * 4)
                expected[values[group_by]] = [a + b for a, b in zip(sums, figures, strict=True)]
        groups = read_groups(server, "random", group_by, since=since, until=until)
        assert groups == {value: pytest.approx(sums) for value, sums in expected.items()}
    aggregate_market(store, "random")
    for until, reports in closed_reports[1::2]:
        assert {name: read_groups(server, "random", name, until=until) for name in group_bys} == reports


def test_config_changes_keep_closed_days(server):
    now = datetime.fromisoformat(server.get_json("/clock")["now"])
    day = now.date() + timedelta(days=1)
    server.post_json("/clock", now=datetime(day.year, day.month, day.day, 14, tzinfo=UTC).isoformat())  # 23:00 in Tokyo
    server.request_quote("zone", covariates={"size": 35})
    server.advance_clock(hours=2)
    new_settings = 'timezone = "America/Denver", covariates = { area = { min = 0, max = 1000, renamed_from = "size" } }'
    config = CONFIG.replace('timezone = "Asia/Tokyo", covariates = { size = { min = 0, max = 100 } }', new_settings)
    assert "reloaded" in server.reload_config(config)
    server.advance_clock(seconds=1)
    server.request_quote("zone", covariates={"area": 35})
    one_quote = [1, 0, 0, 0]
    assert read_groups(server, "zone", "day") == {str(day): one_quote, str(day + timedelta(days=1)): one_quote}
    assert read_groups(server, "zone", "area") == {"[0, 100)": one_quote, "[30, 40)": one_quote}


@pytest.mark.parametrize("is_aggregated", [False, True])
def test_report_counts_units_and_record_marks_reversed_sale(server, store, is_aggregated):
    item_id = f"item-{is_aggregated}"
    quote_ids = [quote["quote_id"] for quote in server.request_quotes("bulk", 5, item_id=item_id)]
    outcomes = [{"revenue": 50}, {"revenue": 0, "units": 3}, {"revenue": 40}, {"revenue": 20}, {"revenue": 0}]
    send_batch(server, [{"quote_id": each, **outcome} for each, outcome in zip(quote_ids, outcomes, strict=True)])
    server.post_json("/feedback", quote_id=quote_ids[0], revenue=20, units=1, event_id="renewal")
    server.post_json("/feedback", quote_id=quote_ids[2], revenue=0, amend=True)
    server.post_json(f"/quotes/{quote_ids[3]}/void")
    if is_aggregated:
        aggregate_market(store, "bulk")
    groups = server.get_json("/markets/bulk/report", group_by="item_id")["groups"]
    assert [(each["sale_count"], each["units"]) for each in groups if each["value"] == item_id] == [(2, 2.5 + 3)]
    assert [each for each in quote_ids if server.get_json(f"/quotes/{each}")["is_sale_reversed"]] == [quote_ids[2]]


def test_csv_report_escapes_formulas_and_is_readable_with_read_key(server):
    item_ids = ["=1+1", 'a,"b"', "żółw"]
    quotes = [server.request_quote("text", item_id=item_id) for item_id in item_ids]
    server.send_feedback(quotes, 20, wait=False)
    server.post_json("/feedback", quote_id=quotes[0]["quote_id"], event_id="refund", revenue=-25.5)
    headers = {"authorization": f"Bearer {KEYS['TLDP_READ_KEY']}"}
    response = server.http.get("/markets/text/report?group_by=item_id&format=csv", headers=headers)
    assert response.headers["content-type"].startswith("text/csv")
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))
    assert [(row["item_id"], float(row["revenue"]), row["currency"]) for row in rows] == [
        ("'=1+1", -5.5, "EUR"),
        ('a,"b"', 20, "EUR"),
        ("żółw", 20, "EUR"),
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("group_by=mont", "did you mean 'month'"),
        ("since=yesterday", "since must be a date"),
        ("until=2027-03-01T10:00:00Z", "reports cover whole days"),
        ("since=2027-03-02&until=2027-03-01", "since must not be after until"),
        ("format=xml", "format"),
    ],
)
def test_invalid_report_parameter_is_rejected(server, query, message):
    response = server.http.get(f"/markets/text/report?{query}")
    assert response.status_code == 422
    assert message in response.json()["detail"]


def test_extra_profit_scales_the_holdout_arm(server, client):
    reasons = Counter(quote["reason"] for quote in create_sales(server, "extra", map(str, range(200))))
    report = client.get_report("extra", "week")
    expected = 12 * reasons["policy"] - 2 * reasons["holdout"] * 3
    assert report.total.extra_profit == report.groups[0].extra_profit == pytest.approx(expected)
    assert [group.extra_profit for group in client.get_report("extra", "reason").groups] == [None, None]


def test_lift_compares_quotes_at_the_horizon(server, store):
    def send_renewals(event_id):
        renewals = [{"quote_id": quote["quote_id"], "event_id": event_id, "revenue": 100} for quote in quotes]
        assert set(send_batch(server, renewals)) == {"recorded"}

    quotes = create_sales(server, "horizon", map(str, range(40)))
    server.advance_clock(days=60)
    send_renewals("at the horizon")
    state = read_market(store, "horizon")[1]
    assert (state.revision, state.ledger.fitted_event_count) == (0, 40)
    assert server.get_market("horizon")["lift"]["customers"] == 0
    create_sales(server, "horizon", map(str, range(40, 80)))
    server.advance_clock(seconds=1)
    send_renewals("beyond the horizon")
    status = server.get_market("horizon")
    lift = status["lift"]
    assert lift["customers"] + lift["holdout_customers"] == 40
    assert (lift["profit_per_customer"], lift["holdout_profit_per_customer"]) == (112, 110)
    assert status["revenue"] > 40 * 200


def test_retention_deletes_rows_and_keeps_totals(server, client, store):
    def count_rows():
        names = "quotes", "quote_events", "last_prices", "experiment_units"
        with store.begin_read() as connection:
            row_counts = [
                connection.scalar(sa.select(sa.func.count()).where(getattr(tables, name).c.market_id == market_id))
                for name in names
            ]
            alias_count = connection.scalar(sa.select(sa.func.count()).where(tables.aliases.c.id == "reload"))
            return (
                *row_counts,
                alias_count,
                connection.scalar(sa.select(sa.func.count(tables.customer_links.c.customer_id))),
            )

    def read_totals():
        status = server.get_market("retained")
        reports = [read_groups(server, "retained", group_by) for group_by in ("day", "reason")]
        return [status[key] for key in ("counts", "sales", "revenue", "profit", "lift")], reports

    market_id, _ = read_market(store, "retained")
    server.post_json("/customers/link", customer_id="old-0", previous_id="anonymous")
    for quote_id in ("page", "reload"):
        server.request_quote("retained", customer_id="reloading", quote_id=quote_id)
    old_quotes = create_sales(server, "retained", [f"old-{index}" for index in range(600)])
    client.feedback(old_quotes[0]["quote_id"], 20, event_id="renewal")
    server.advance_clock(days=6)
    create_sales(server, "retained", ["old-1", "new"])
    totals = read_totals()
    assert count_rows() == (603, 1, 602, 602, 1, 2)
    server.advance_clock(days=6)
    assert count_rows() == (2, 0, 2, 2, 0, 0)
    assert read_totals() == totals
    assert len(server.get_json("/markets/retained/quotes", since="2027-01-01T00:00:00Z")["quotes"]) == 2
    status_code, detail = server.post_for_error("/feedback", quote_id=old_quotes[0]["quote_id"], revenue=0, amend=True)
    assert status_code == 404
    assert "retention" in detail
    server.post_json("/customers/erase", customer_id="new")  # Rebuilds the model from the retained quotes.
    assert server.get_alarm_kinds("retained") == []
