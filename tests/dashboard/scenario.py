"""The config, history and simulated traffic of the dashboard's tests and benchmark."""

from dataclasses import dataclass
from datetime import date
from urllib.parse import quote
from zoneinfo import ZoneInfo

import numpy as np

ADMIN_KEY, API_KEY, READ_KEY = "the admin's key + more", "checkout-key", "read-key"
KEY_ENV = {"TLDP_ADMIN_KEY": ADMIN_KEY, "TLDP_API_KEY": API_KEY, "TLDP_READ_KEY": READ_KEY}
HTML_NAME = """<img src=x onerror=alert(1)>" & <b>?#%41"""
"""A name that requires both HTML escaping and percent-encoding."""
TIMEZONE = "America/New_York"
"""The test clock starts at midnight UTC, which is on the previous day in this zone."""
UNIT_COST = 5
LIST_PRICES = {"fern": 24, "orchid": 36, "Árbol de jade": 30, "ivy/large": 27}
UNITS_PER_SALE = {"ivy/large": 3}

CONFIG = f"""
[defaults]
price = {{ min = 10, max = 50, step = 0.5 }}
seed = 1
timezone = "{TIMEZONE}"

[markets.cape]
currency = "EUR"
cost = {UNIT_COST}
labels = ["area"]
holdout = 0.3
baseline_price = 12
covariates = {{ income = {{ min = 0, max = 100 }}, risk = {{ levels = ["low", "high"] }} }}
sources = [{{ name = "gauteng", path = "history.csv", price = "price", sold = "sold" }}]

[markets.plants]
currency = "USD"
cost = {UNIT_COST}
price = {{ min = 0.7, max = 1.3, relative_to = "list_price" }}

[markets."São-Paulo"]
currency = "BRL"
holdout = 0.2
baseline_price = 20

[markets.paper]
policy = "tldp"
covariates = {{ income = {{ min = 0, max = 100 }}, risk = {{ levels = ["low", "high"] }} }}

[markets.'{HTML_NAME}']
policy = "tldp"
covariates = {{ '{HTML_NAME}' = {{ levels = ['{HTML_NAME}', "plain"], optional = true }} }}
sources = [{{ name = '{HTML_NAME}', market = "paper" }}]

[markets.outage]
policy = "tldp"
baseline_price = 20

[markets.discounted]
policy = "abe"
price = {{ ladder = [20] }}
sandbox = true

[markets.loss]
policy = "abe"
currency = "JPY"
price = {{ ladder = [2000000, 3000000] }}
holdout = 0.5
baseline_price = 2000000

[markets.minimal]
policy = "abe"
outcome = "revenue"
silence = "void"
price = {{ ladder = [7] }}
"""


def build_market_url(market_name):
    return f"/dashboard/markets/{quote(market_name, safe='')}"


def sample_customers(rng, count):
    """Return the covariates and the valuation of each of `count` customers."""
    incomes, risks = rng.integers(0, 101, count), rng.choice(["low", "high"], count)
    covariates = [
        {"income": income, "risk": risk} for income, risk in zip(incomes.tolist(), risks.tolist(), strict=True)
    ]
    return covariates, (20 + incomes / 4 + rng.logistic(0, 2, count)).tolist()


def generate_history_csv():
    rng = np.random.default_rng(1)
    rows = zip(*sample_customers(rng, 1000), rng.integers(10, 51, 1000), strict=True)
    return "income,risk,price,sold\n" + "".join(
        f"{covariates['income']},{covariates['risk']},{price},{int(price <= valuation)}\n"
        for covariates, valuation, price in rows
    )


@dataclass
class SentQuote:
    """What the checkout sent and received for one quote. `day` is in the markets' time zone."""

    market: str
    day: date
    request: dict
    quote_id: str
    price: float
    is_sale: bool

    @property
    def units(self):
        return self.is_sale * UNITS_PER_SALE.get(self.request.get("item_id"), 1)

    @property
    def revenue(self):
        return self.price * self.units

    @property
    def profit(self):
        return (self.price - UNIT_COST) * self.units


def simulate_checkouts(server, market_name, rng, batch_index, *, batch_size=100, wait=True, day=None):
    """Request `batch_size` quotes, report their outcomes, and return them as `SentQuote`s."""
    covariate_rows, valuations = sample_customers(rng, batch_size)
    requests = [
        {"market": market_name, "covariates": covariates, "customer_id": f"c{batch_index}-{index}"}
        for index, covariates in enumerate(covariate_rows)
    ]
    for request in requests:
        if market_name == "cape":
            request["labels"] = {"area": "city" if request["covariates"]["income"] > 50 else "country"}
        elif market_name == "plants":
            item_id = list(LIST_PRICES)[rng.integers(len(LIST_PRICES))]
            request |= {"item_id": item_id, "list_price": LIST_PRICES[item_id], "covariates": {}}
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    sent_quotes = {
        quote["quote_id"]: SentQuote(
            market_name, day, request, quote["quote_id"], quote["price"], quote["price"] <= valuation
        )
        for request, quote, valuation in zip(requests, quotes, valuations, strict=True)
    }
    feedback = [
        {"quote_id": each.quote_id, "revenue": each.revenue, "units": each.units} for each in sent_quotes.values()
    ]
    server.post_json("/feedback/batch" + "?wait=true" * wait, feedback=feedback)
    return list(sent_quotes.values())


def simulate_days(server, day_intervals, batch_size=100):
    """Advance the test clock by each of `day_intervals` and send traffic. Return every `SentQuote`."""
    rng, sent_quotes = np.random.default_rng(0), []
    inventory = [
        {"item_id": item_id, "units": units, "expires_at": "2027-12-01T00:00:00Z", "expected_quote_count": 5000}
        for item_id, units in (("fern", 10_000), ("orchid", 120))
    ]
    server.post_json("/markets/plants/inventory", inventory=inventory)
    for batch_index, day_interval in enumerate(day_intervals):
        day = server.advance_clock(days=day_interval).astimezone(ZoneInfo(TIMEZONE)).date()
        for market_name, size in (("cape", batch_size), ("plants", 30), ("paper", 30)):
            sent_quotes += simulate_checkouts(server, market_name, rng, batch_index, batch_size=size, day=day)
    return sent_quotes
