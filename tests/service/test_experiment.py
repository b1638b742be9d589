"""Traffic fractions, phases, holdout units, linked ids and regression adjustment, through a running service."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server
from tldp_pricing.client import Client
from tldp_pricing.config import parse_config
from tldp_pricing.errors import TldpError
from tldp_pricing.monitoring.holdout import is_enrolled, is_held_out
from tldp_pricing.onboarding.holdout_check import check_holdout_levels
from tldp_pricing.quotes.linking import MAX_LINKED_IDS
from tldp_pricing.store import customer_links
from tldp_pricing.store.database import Store

HOLDOUT = "holdout = 0.5\nbaseline_price = 20\n"
MARKET_SETTINGS = {
    "ramp": HOLDOUT + "traffic_fraction = 0.3",
    "phased": HOLDOUT + 'window = "1d"',
    "stopped": HOLDOUT,
    "stores": HOLDOUT + 'holdout_unit = "store"\ncovariates.store = { levels = ["s0"], optional = true }',
    "items": HOLDOUT + 'holdout_unit = "item"',
    "held": 'hold = "2d"',
    "reloaded": "",
    "linked": HOLDOUT,
}
KEYS = {"TLDP_ADMIN_KEY": "admin-0123456789abcdef", "TLDP_API_KEY": "shop-0123456789abcdef"}
READ_KEY = "read-0123456789abcdef"


def build_config(settings_by_market):
    return "".join(
        f'[markets.{name}]\npolicy = "exucb"\nprice = {{ min = 10, max = 40 }}\n{settings}\n'
        for name, settings in settings_by_market.items()
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory, module_database_url):
    directory, flags = tmp_path_factory.mktemp("experiment"), ("--database", module_database_url, *TEST_CLOCK_FLAGS)
    with Server(directory, build_config(MARKET_SETTINGS), *flags, env=KEYS | {"TLDP_READ_KEY": READ_KEY}) as server:
        server.market_settings = dict(MARKET_SETTINGS)
        yield server


def reconfigure_market(server, name, settings):
    server.market_settings[name] = settings
    assert "reloaded" in server.reload_config(build_config(server.market_settings))


def quote_customers(server, market, customer_ids):
    requests = [{"market": market, "customer_id": customer_id} for customer_id in customer_ids]
    return server.post_json("/quote/batch", quotes=requests)["quotes"]


def create_ids(prefix, id_count):
    return [f"{prefix}-{index}" for index in range(id_count)]


def find_id_in_arm(prefix, *, held_out):
    return next(each for index in count() if is_held_out(each := f"{prefix}-{index}", 0.5) == held_out)


def count_units(lift):
    return lift["customers"] + lift["holdout_customers"]


def get_phases(server, market):
    return server.get_json(f"/markets/{market}/phases")["phases"]


def link_ids(server, customer_id, previous_id):
    return server.post_json("/customers/link", customer_id=customer_id, previous_id=previous_id)["id_count"]


def test_enrolment_is_independent_of_arm():
    arms = [is_held_out(each, 0.2) for each in create_ids("c", 20_000) if is_enrolled(each, 0.2)]
    assert (len(arms) / 20_000, np.mean(arms)) == pytest.approx((0.2, 0.2), abs=0.02)


def test_traffic_fraction_changes_keep_assignments_and_phase(server):
    customer_ids = create_ids("ramp", 200)
    quotes = quote_customers(server, "ramp", customer_ids)
    server.send_feedback(quotes, 20)
    excluded = [quote for quote in quotes if quote["reason"] == "excluded"]
    assert {quote["price"] for quote in excluded} == {20}
    assert 10 <= server.get_json(f"/quotes/{excluded[0]['quote_id']}")["policy_price"] <= 40
    status = server.get_market("ramp")
    assert (count_units(status["lift"]), status["counts"]["learned"]) == (200 - len(excluded), 200)
    anonymous_quote = server.request_quote("ramp")
    assert anonymous_quote["reason"] == "excluded"
    assert "customer_id is missing" in anonymous_quote["warnings"][0]

    reconfigure_market(server, "ramp", HOLDOUT)
    for old, new in zip(quotes, quote_customers(server, "ramp", customer_ids), strict=True):
        assert new["reason"] != "excluded"
        assert old["reason"] in ("excluded", new["reason"])
    reconfigure_market(server, "ramp", HOLDOUT + "traffic_fraction = 0")
    assert {quote["reason"] for quote in quote_customers(server, "ramp", customer_ids)} == {"excluded"}
    assert [phase["lift"] for phase in get_phases(server, "ramp")] == [status["lift"]]


def test_ended_phase_receives_late_outcomes_and_erasures(server):
    customer_ids = create_ids("phased", 40)
    old_quotes = quote_customers(server, "phased", customer_ids)
    changed_at = server.advance_clock(minutes=1)
    reconfigure_market(server, "phased", server.market_settings["phased"].replace("= 20", "= 25"))
    new_quotes = quote_customers(server, "phased", customer_ids[:30])
    for old, new in zip(old_quotes, new_quotes, strict=False):
        assert new["quote_id"] != old["quote_id"]
        assert new["price"] == (25 if old["reason"] == "holdout" else old["price"])
    server.send_feedback(old_quotes, 7)
    server.send_feedback(new_quotes, 9)
    server.post_json("/customers/erase", customer_id=customer_ids[0])
    first, second = get_phases(server, "phased")
    assert first["ended_at"] == second["started_at"] == changed_at.isoformat().replace("+00:00", "Z")
    assert (first["started_at"] < first["ended_at"], first["end_reason"], second["ended_at"]) == (True, "config", None)
    summaries = [
        (phase["baseline_price"], count_units(phase["lift"]), phase["lift"]["profit_per_customer"])
        for phase in (first, second)
    ]
    assert summaries == [(20, 39, 7), (25, 29, 9)]

    reconfigure_market(server, "phased", "baseline_price = 25")
    phases = Client(server.url, READ_KEY).list_phases("phased")
    assert [(phase.holdout, phase.lift is None) for phase in phases] == [(0.5, False), (0.5, False), (0, True)]
    assert server.get_market("phased")["lift"] == second["lift"]


def test_resume_after_stop_loss_keeps_the_losing_phase(server):
    quotes = quote_customers(server, "stopped", create_ids("stopped", 100))
    server.send_feedback(quotes, lambda quote: 20 * (quote["reason"] == "holdout"))
    assert server.get_market("stopped")["paused"]
    assert server.post_json("/markets/stopped/resume")["alarms"] == []
    first, second = get_phases(server, "stopped")
    assert (first["end_reason"], first["lift"]["verdict"], count_units(second["lift"])) == ("resume", "loss", 0)
    assert first["lift"]["extra_profit"] == -20 * first["lift"]["customers"]


@pytest.mark.parametrize("market", ["stores", "items"])
def test_holdout_unit_assigns_and_counts_whole_units(server, market):
    unit_ids = create_ids(market, 12) * 5
    unit_fields = [{"covariates": {"store": each}} if market == "stores" else {"item_id": each} for each in unit_ids]
    requests = [{"market": market, "customer_id": f"shopper-{i}", **fields} for i, fields in enumerate(unit_fields)]
    del requests[0]["customer_id"]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    assert [quote["reason"] == "holdout" for quote in quotes] == [is_held_out(each, 0.5) for each in unit_ids]
    server.send_feedback(quotes, 3)
    server.post_json("/customers/erase", customer_id=unit_ids[0])  # A customer id that equals a unit's id.
    server.post_json("/feedback", quote_id=quotes[0]["quote_id"], revenue=3, profit=3, units=1, amend=True)
    lift = server.get_market(market)["lift"]
    assert (count_units(lift), lift["profit_per_customer"], lift["holdout_profit_per_customer"]) == (12, 15, 15)
    assert "is missing" in server.request_quote(market, customer_id="shopper-1")["warnings"][0]


def test_renaming_the_unit_covariate_keeps_the_phase(server):
    settings = HOLDOUT + 'holdout_unit = "shop"\ncovariates.shop = { levels = ["s0"], renamed_from = "store" }'
    reconfigure_market(server, "stores", settings)
    assert [phase["holdout_unit"] for phase in get_phases(server, "stores")] == ["shop"]
    reconfigure_market(server, "stores", settings.replace('holdout_unit = "shop"', ""))
    assert [phase["holdout_unit"] for phase in get_phases(server, "stores")] == ["shop", "customer"]


@pytest.mark.parametrize(("unit", "expected_message"), [("stor", "store"), ("age", 'type = "category"')])
def test_invalid_holdout_unit_is_rejected(tmp_path, unit, expected_message):
    settings = f'holdout_unit = "{unit}"\ncovariates = {{ age = {{ min = 0, max = 9 }}, store = {{ levels = ["a"] }} }}'
    with pytest.raises(TldpError, match=f"holdout_unit.*{expected_message}"):
        parse_config(build_config({"m": settings}), tmp_path / "tldp.toml")


@pytest.mark.parametrize(("level_count", "warning_count"), [(12, 1), (60, 0)])
def test_check_warns_about_too_few_levels(tmp_path, level_count, warning_count):
    settings = f'{HOLDOUT}holdout_unit = "store"\ncovariates.store.levels = {create_ids("Store", level_count)}'
    market = parse_config(build_config({"m": settings}), tmp_path / "tldp.toml").markets["m"]
    assert len(list(check_holdout_levels(market))) == warning_count


def test_held_price_follows_chains_and_cycles_of_links(server):
    (first_quote,) = quote_customers(server, "held", ["cookie"])
    server.send_feedback([first_quote], 0)
    with Client(server.url, KEYS["TLDP_API_KEY"]) as client:
        assert client.link_customer("email", previous_id="cookie").id_count == 2
    pairs = ("account", "phone"), ("account", "email"), ("cookie", "phone"), ("email", "cookie"), ("phone", "phone")
    assert [link_ids(server, *pair) for pair in pairs] == [2, 4, 4, 4, 4]
    quotes = quote_customers(server, "held", ["account", "phone", "email"])
    assert {(quote["price"], quote["reason"]) for quote in quotes} == {(first_quote["price"], "held")}
    assert server.get_json(f"/quotes/{quotes[0]['quote_id']}")["customer_id"] == "account"

    assert server.post_json("/customers/erase", customer_id="phone")["quotes"] == 2
    assert server.get_json(f"/quotes/{first_quote['quote_id']}")["customer_id"] is None
    assert [quote["reason"] for quote in quote_customers(server, "held", ["cookie", "account"])] == ["policy"] * 2


def test_open_quote_of_a_newer_id_is_reused_after_link(server):
    server.send_feedback(quote_customers(server, "reloaded", ["regular"]), 0)
    server.advance_clock(minutes=1)
    (anonymous_quote,) = quote_customers(server, "reloaded", ["new-device"])
    link_ids(server, "regular", "new-device")
    quote, retry = (server.request_quote("reloaded", customer_id="regular", quote_id="signed-in") for _ in range(2))
    assert quote == retry
    assert (quote["price"], quote["reason"]) == (anonymous_quote["price"], "held")
    assert server.get_counts("reloaded")["quotes"] == 2


def test_ids_from_different_arms_count_once_and_keep_their_profit(server):
    old_id, new_id = find_id_in_arm("old", held_out=True), find_id_in_arm("new", held_out=False)
    late_id = find_id_in_arm("late", held_out=False)
    server.send_feedback(quote_customers(server, "linked", [old_id]), 20)
    server.advance_clock(minutes=1)
    server.send_feedback(quote_customers(server, "linked", [new_id]), 10)
    open_quotes = quote_customers(server, "linked", [late_id])
    link_ids(server, old_id, new_id)
    link_ids(server, late_id, new_id)
    server.send_feedback(open_quotes, 10)
    server.advance_clock(hours=1)
    quotes = quote_customers(server, "linked", [new_id])
    assert quotes[0]["reason"] == "holdout"
    server.send_feedback(quotes, 20)
    lift = server.get_market("linked")["lift"]
    assert (lift["customers"], lift["holdout_customers"]) == (0, 1)
    assert lift["holdout_profit_per_customer"] / lift["profit_per_customer"] == 4
    server.post_json("/customers/erase", customer_id=new_id)
    lift = server.get_market("linked")["lift"]
    assert (count_units(lift), lift["profit_per_customer"], lift["holdout_profit_per_customer"]) == (0, None, None)


@pytest.mark.parametrize("held_out", [True, False])
def test_link_does_not_change_arm_until_the_open_quote_expires(server, held_out):
    account_id = find_id_in_arm(f"account-{held_out}", held_out=not held_out)
    session_id = find_id_in_arm(f"session-{held_out}", held_out=held_out)
    server.send_feedback(quote_customers(server, "linked", [account_id]), 0)
    server.advance_clock(minutes=1)
    (session_quote,) = quote_customers(server, "linked", [session_id])
    link_ids(server, account_id, session_id)
    assert quote_customers(server, "linked", [account_id])[0]["quote_id"] == session_quote["quote_id"]
    server.advance_clock(hours=1)
    quotes = quote_customers(server, "linked", [account_id, session_id])
    assert [quote["reason"] == "holdout" for quote in quotes] == [not held_out] * 2


def test_market_added_after_a_link_resolves_it(server):
    link_ids(server, "member", "visitor")
    reconfigure_market(server, "added", 'hold = "1d"')
    assert [quote["reason"] for quote in quote_customers(server, "added", ["visitor", "member"])] == ["policy", "held"]


def test_customer_with_too_many_ids_is_rejected(server, module_database_url):
    links = [customer_links.CustomerLink(each, "guest-0", None) for each in create_ids("guest", MAX_LINKED_IDS)]
    with closing(Store(module_database_url)) as store, store.engine.connect() as connection:
        customer_links.save_links(store.begin_write(connection).connection, links)
        connection.commit()
    status, detail = server.post_for_error("/customers/link", customer_id="buyer", previous_id="guest-5")
    assert (status, link_ids(server, "buyer", "buyer")) == (409, 1)
    assert "placeholder" in detail


def test_concurrent_links_on_two_replicas_form_one_customer(tmp_path, postgres):
    config, flags = build_config({"m": HOLDOUT}), ("--database", postgres.create_database())
    customer_ids = create_ids("device", 30)
    with Server(tmp_path / "a", config, *flags) as first, Server(tmp_path / "b", config, *flags) as second:
        first.send_feedback(quote_customers(first, "m", customer_ids), 20)
        with ThreadPoolExecutor(8) as pool:  # The links form a ring.
            list(pool.map(link_ids, [first, second] * 15, customer_ids, np.roll(customer_ids, 1).tolist()))
        assert len({quote["quote_id"] for quote in quote_customers(second, "m", customer_ids)}) == 1
        assert count_units(first.get_market("m")["lift"]) == 1


def test_guided_market_adjusts_lift_for_covariates(tmp_path):
    rng = np.random.default_rng(0)
    sizes, prices = rng.uniform(0, 3, 1000), rng.uniform(15, 25, 1000)
    rows = np.c_[sizes, prices, rng.poisson(np.exp(sizes - 0.1 * (prices - 20)))]
    np.savetxt(tmp_path / "past.csv", rows, "%g", ",", header="size,price,units", comments="")
    config = f"""[markets.m]\noutcome = "units"\nsilence = "void"\nprice = {{ min = 10, max = 40 }}\ncost = 5\n{HOLDOUT}
        covariates.size = {{ min = 0, max = 3 }}
        sources = [{{ path = "past.csv", price = "price", units = "units" }}]"""
    requests = [{"market": "m", "customer_id": f"c{i}", "covariates": {"size": sizes[i]}} for i in range(400)]
    with Server(tmp_path, config) as server:
        quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
        feedback = [
            {"quote_id": quote["quote_id"], "revenue": 20 * units, "units": units}
            for quote, units in zip(quotes, rng.poisson(np.exp(sizes)).tolist(), strict=False)
        ]
        server.post_json("/feedback/batch", feedback=feedback)
        lift = server.get_market("m")["lift"]
    assert lift["variance_reduction"] > 0.6
    assert lift["low"] < 0 < lift["high"]
