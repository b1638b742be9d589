"""Each detector in a running service: its alarm, its effect on prices and data, and its end."""

import numpy as np
import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server

CONFIG = """
[defaults]
price = { min = 10, max = 40, step = 0.5 }
cost = 8
seed = 1
covariates = { basket = { min = 0, max = 20000 }, channel = { levels = ["web", "app"] } }
sources = [{ path = "history.csv", price = "price", sold = "sold", own = true }]

[markets.lost_channel]
[markets.valuation_drop]
[markets.reported_drop]
[markets.acknowledged]
[markets.covariate_unit]
[markets.revenue_unit]
[markets.crawler]
[markets.net_revenue]

[markets.void_default]
silence = "void"

[markets.lost_no_sales]
silence = "void"

[markets.only_sales]
silence = "void"

[markets.unconnected]
sources = []
covariates = {}
policy = "tldp"

[markets.narrow]
price = { min = 10, max = 15, step = 0.5 }
sources = []

[markets.voided_arm]
holdout = 0.5
baseline_price = 20

[markets.silent_arm]
holdout = 0.5
baseline_price = 20

[markets.losing]
holdout = 0.5
baseline_price = 20

[markets.no_stop_loss]
holdout = 0.5
baseline_price = 20
stop_loss = false
"""
BATCH_SIZE = 300
PRICES = np.arange(10, 40.5, 0.5)


def compute_sale_probability(basket, price, valuation_factor=1.0):
    return 0.6 / (1 + np.exp((price / valuation_factor - 18 - 0.15 * basket) / 3))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("guardrails"), np.random.default_rng(0)
    basket, price = rng.uniform(1, 100, 3000).round(1), rng.choice(PRICES, 3000)
    sold = rng.random(3000) < compute_sale_probability(basket, price)
    rows = (f"{b},{rng.choice(['web', 'app'])},{p},{int(s)}\n" for b, p, s in zip(basket, price, sold, strict=True))
    (directory / "history.csv").write_text("basket,channel,price,sold\n" + "".join(rows))
    with Server(directory, CONFIG, *TEST_CLOCK_FLAGS) as server:
        yield server


class Traffic:
    """Simulated customers of one market. By default, only sales are reported."""

    def __init__(self, server, market_name):
        self.server, self.market_name, self.rng = server, market_name, np.random.default_rng(1)
        self.customer_count, self.unsent_feedback = 0, []

    def request_quotes(self, basket_factor=1, **fields):
        self.baskets, self.channels = self.rng.uniform(1, 100, BATCH_SIZE), self.rng.choice(["web", "app"], BATCH_SIZE)
        requests = [
            {
                "market": self.market_name,
                "covariates": {"basket": basket * basket_factor, "channel": channel},
                "customer_id": f"{self.market_name}-{self.customer_count + index}",
            }
            | fields
            for index, (basket, channel) in enumerate(zip(self.baskets.tolist(), self.channels.tolist(), strict=True))
        ]
        self.customer_count += BATCH_SIZE
        self.quotes = self.server.post_json("/quote/batch", quotes=requests)["quotes"]
        self.prices = np.array([quote["price"] for quote in self.quotes])
        return self.quotes

    def run_batches(
        self, batch_count, *, valuation_factor=1.0, revenue_factor=1, reports_no_sales=False, is_lost=None, **fields
    ):
        """Return the fraction of the optimal profit that the last batch lost."""
        for _ in range(batch_count):
            self.request_quotes(**fields)
            probabilities = compute_sale_probability(self.baskets, self.prices, valuation_factor)
            feedback = []
            for quote, channel, is_sale in zip(
                self.quotes, self.channels, self.rng.random(BATCH_SIZE) < probabilities, strict=True
            ):
                if is_sale or reports_no_sales:
                    item = {"quote_id": quote["quote_id"], "revenue": quote["price"] * revenue_factor * bool(is_sale)}
                    (self.unsent_feedback if is_lost and is_lost(quote, channel) else feedback).append(item)
            self.receipts = self.server.post_json("/feedback/batch", feedback=feedback)["results"]
            self.server.advance_clock(hours=1)
        profits = (PRICES - 8) * compute_sale_probability(self.baskets[:, None], PRICES, valuation_factor)
        return 1 - (self.prices - 8) @ probabilities / profits.max(axis=1).sum()

    @property
    def status(self):
        return self.server.get_market(self.market_name)

    @property
    def alarms(self):
        return {alarm["kind"]: alarm for alarm in self.status["alarms"]}

    def acknowledge_alarm(self, kind):
        return self.server.post_json(f"/markets/{self.market_name}/alarms/{kind}/acknowledge")


def start_traffic(server, market_name, **options):
    traffic = Traffic(server, market_name)
    traffic.run_batches(3, **options)
    assert traffic.alarms == {}
    return traffic


def test_lost_sales_of_one_channel_are_excluded_until_resent(server):
    traffic = start_traffic(server, "lost_channel")
    assert traffic.run_batches(3, is_lost=lambda quote, channel: channel == "app") < 0.08
    alarm = traffic.alarms["sales_drop"]
    assert (alarm["severity"], alarm["evidence"]["segment"]) == ("critical", "channel = app")
    assert "before the drop" in alarm["serving"]
    assert "resend" in alarm["action"]
    assert traffic.status["counts"]["set_aside"] > 850
    assert 'tldp_alarm{kind="sales_drop",market="lost_channel"} 1.0' in server.http.get("/metrics").text
    assert "What to do" in server.http.get("/dashboard/markets/lost_channel").text
    assert traffic.run_batches(2) < 0.03
    assert traffic.alarms == {}
    assert traffic.status["counts"]["set_aside"] > 850
    server.post_json("/feedback/batch?wait=true", feedback=traffic.unsent_feedback)
    assert (traffic.status["counts"]["set_aside"], traffic.alarms) == (0, {})


def test_lower_valuations_are_established_by_probes_and_followed(server):
    traffic = start_traffic(server, "valuation_drop")
    assert traffic.run_batches(7, valuation_factor=0.65) < 0.08
    alarm = traffic.alarms["sales_drop"]
    assert (alarm["severity"], alarm["evidence"]["explanation"]) == ("warning", "lower_valuations")
    assert traffic.status["counts"]["set_aside"] == 0
    server.advance_clock(days=1)
    traffic.run_batches(1, valuation_factor=0.65)
    assert traffic.alarms == {}


def test_drop_with_reported_no_sales_is_trained_on_at_once(server):
    traffic = start_traffic(server, "reported_drop", reports_no_sales=True)
    assert traffic.run_batches(3, valuation_factor=0.7, reports_no_sales=True) < 0.08
    assert traffic.alarms["sales_drop"]["severity"] == "warning"
    assert traffic.status["counts"]["set_aside"] == 0


def test_acknowledgement_readmits_excluded_quotes(server):
    traffic = start_traffic(server, "acknowledged", reports_no_sales=True)
    traffic.run_batches(1, revenue_factor=0, reports_no_sales=True)
    assert traffic.alarms["sales_drop"]["severity"] == "critical"
    status = traffic.acknowledge_alarm("sales_drop")
    assert (status["alarms"], status["counts"]["learned"]) == ([], 4 * BATCH_SIZE)
    assert server.post_for_error("/markets/acknowledged/alarms/sales_drop/acknowledge")[0] == 404


@pytest.mark.parametrize("factor", [100, 0.01])
def test_covariate_in_new_unit_is_masked_and_excluded(server, factor):
    traffic = Traffic(server, "covariate_unit")
    traffic.customer_count = traffic.status["counts"]["quotes"]
    traffic.run_batches(2)
    learned_count = traffic.status["counts"]["learned"]
    assert traffic.run_batches(2, basket_factor=factor) < 0.15
    assert traffic.alarms["input_drift"]["evidence"]["factor"] == pytest.approx(factor, rel=0.5)
    assert np.mean(["earlier scale" in "".join(quote["warnings"]) for quote in traffic.quotes]) > 0.95
    assert traffic.status["counts"]["learned"] <= learned_count
    assert traffic.run_batches(2) < 0.03
    assert traffic.alarms == {}


def test_revenue_in_cents_raises_alarm_and_receipt_warning(server):
    traffic = start_traffic(server, "revenue_unit")
    traffic.run_batches(1, revenue_factor=100)
    assert traffic.alarms["input_drift"]["evidence"] == {"field": "revenue", "factor": pytest.approx(100)}
    assert "check its unit" in traffic.receipts[-1]["warnings"][0]
    traffic.run_batches(1)
    assert "warnings" not in traffic.receipts[-1]
    assert traffic.alarms == {}
    assert traffic.status["counts"]["set_aside"] == pytest.approx(BATCH_SIZE, abs=15)


def test_revenue_net_of_tax_raises_mismatch_until_acknowledged(server):
    traffic = Traffic(server, "net_revenue")
    traffic.run_batches(1, revenue_factor=0.8)
    assert traffic.alarms["revenue_mismatch"]["evidence"]["revenue_per_price"] == pytest.approx(0.8)
    traffic.acknowledge_alarm("revenue_mismatch")
    traffic.run_batches(1, revenue_factor=0.8)
    assert traffic.alarms == {}


def test_crawler_with_one_id_changes_no_price_and_raises_no_alarm(server):
    traffic = start_traffic(server, "crawler")
    for _ in range(2):
        for _ in range(3):
            traffic.request_quotes(customer_id="crawler")
            server.advance_clock(hours=1)
            assert traffic.alarms == {}
        assert traffic.run_batches(1) < 0.03


def test_outage_raises_alarm_when_default_outcome_is_void(server):
    traffic = start_traffic(server, "void_default", reports_no_sales=True)
    traffic.run_batches(1, is_lost=lambda quote, channel: True)
    assert "typical sale's margin" in traffic.alarms["silence"]["serving"]


@pytest.mark.parametrize(("market_name", "healthy_batch_count"), [("lost_no_sales", 3), ("only_sales", 0)])
def test_missing_no_sale_reports_are_excluded_when_default_outcome_is_void(server, market_name, healthy_batch_count):
    traffic = Traffic(server, market_name)
    if healthy_batch_count:
        traffic.run_batches(healthy_batch_count, reports_no_sales=True)
    assert traffic.run_batches(2) < 0.04
    assert list(traffic.alarms) == ["feedback_loss"]
    assert traffic.run_batches(1, reports_no_sales=True) < 0.04
    assert traffic.alarms == {}


def test_market_that_never_had_feedback_alarms_early_and_states_its_price(server):
    server.request_quotes("unconnected", 300)
    server.advance_clock(hours=1)
    (alarm,) = server.get_market("unconnected")["alarms"]
    assert "any of the market's 300 quotes" in alarm["detail"]
    assert "the policy's price" in alarm["serving"]
    assert server.request_quote("unconnected")["reason"] == "policy"


def test_prices_at_maximum_raise_alarm(server):
    traffic = Traffic(server, "narrow")
    traffic.run_batches(4, reports_no_sales=True)
    assert traffic.alarms["price_at_bound"]["evidence"]["bound"] == "maximum"


def test_voided_holdout_no_sales_invalidate_lift_until_restart(server):
    traffic = Traffic(server, "voided_arm")
    for _ in range(2):
        quotes = traffic.request_quotes(min_price=20, max_price=20)
        for quote in quotes[1::4]:
            if quote["reason"] == "holdout":
                server.post_json(f"/quotes/{quote['quote_id']}/void")
        server.send_feedback(quotes[::2], 20)
        server.advance_clock(hours=1)
    lift = traffic.status["lift"]
    assert (lift["verdict"], list(traffic.alarms), traffic.status["paused"]) == ("invalid", ["sample_ratio"], False)
    assert "void" in lift["reason"]
    status = traffic.acknowledge_alarm("sample_ratio")
    assert (status["alarms"], status["lift"]["customers"]) == ([], 0)


def test_holdout_without_feedback_is_never_a_gain(server):
    traffic = Traffic(server, "silent_arm")
    traffic.run_batches(1, is_lost=lambda quote, channel: quote["reason"] == "holdout")
    assert (traffic.status["lift"]["verdict"], list(traffic.alarms)) == ("invalid", ["lift_invalid"])


def simulate_loss(traffic):
    """Sell to half of the holdout and to a tenth of the treatment arm, with every outcome reported."""
    quotes = traffic.request_quotes()
    rates = {"holdout": 0.5, "policy": 0.1}
    traffic.server.send_feedback(quotes[:-10], lambda q: q["price"] * (traffic.rng.random() < rates[q["reason"]]))
    return quotes[-10:]


def test_stop_loss_pauses_honours_open_quotes_and_allows_resume(server):
    traffic = Traffic(server, "losing")
    open_quote = next(quote for quote in simulate_loss(traffic) if quote["reason"] == "policy")
    assert traffic.status["paused"]
    assert "stop-loss" in traffic.alarms["negative_lift"]["detail"]
    assert {quote["reason"] for quote in traffic.request_quotes()} == {"paused"}
    record = server.get_json(f"/quotes/{open_quote['quote_id']}")
    repeated = server.request_quote("losing", covariates=record["covariates"], customer_id=record["customer_id"])
    assert (repeated["price"], repeated["reason"]) == (open_quote["price"], "held")
    server.post_json("/markets/losing/resume")
    server.send_feedback([open_quote], 0)
    assert not traffic.status["paused"]
    assert "negative_lift" not in traffic.alarms


def test_disabled_stop_loss_only_raises_alarm(server):
    traffic = Traffic(server, "no_stop_loss")
    simulate_loss(traffic)
    status = traffic.status
    assert (status["lift"]["verdict"], status["paused"], list(traffic.alarms)) == ("loss", False, ["negative_lift"])
