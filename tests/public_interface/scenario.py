"""The seeded history file, config and traffic from which the expected files were recorded.

Changing a value here changes the expected prices. Only `Random.random` is used, because Python guarantees its
sequence across versions.
"""

from random import Random

from tests.harness import wait_until

POLICIES = ("guided", "tldp", "abe", "exucb")
MIN_PRICE, MAX_PRICE = 10, 40
HISTORY_ROW_COUNT = 600

DEFAULTS = f"""\
[defaults]
price = {{ min = {MIN_PRICE}, max = {MAX_PRICE}, step = 1 }}
cost = 5
seed = 1
window = "1d"
covariates = {{ visits = {{ min = 0, max = 9 }}, plan = {{ levels = ["basic", "pro"] }} }}
sources = [{{ path = "history.csv", price = "price", sold = "sold" }}]
"""
# `shop` and `outage` exist to fill every optional stored structure.
CONFIG = (
    DEFAULTS
    + "".join(f'[markets.{policy}]\npolicy = "{policy}"\n' for policy in POLICIES)
    + """\
[markets.shop]
policy = "tldp"
hold = "1d"
holdout = 0.2
baseline_price = 20

[markets.outage]
policy = "tldp"
window = "1s"
sources = [{ path = "history.csv", price = "price", sold = "sold" }, { market = "shop" }]
"""
)


def generate_offers(row_count, seed):
    """Return `row_count` tuples of (covariates, price, valuation), with uniformly random prices."""
    rng, offers = Random(seed), []
    for _ in range(row_count):
        visits, is_pro = int(10 * rng.random()), rng.random() < 0.5
        price = MIN_PRICE + int((MAX_PRICE - MIN_PRICE + 1) * rng.random())
        valuation = 10 + 1.5 * visits + 6 * is_pro + 12 * rng.random()
        offers.append(({"visits": visits, "plan": "pro" if is_pro else "basic"}, price, valuation))
    return offers


def write_history(directory, file_name="history.csv", seed=0):
    """Write a CSV file of offers to `directory`. Its last row has no price, so that skipped rows are reported."""
    rows = [
        f"{'north' if index % 3 else 'south'},{covariates['visits']},{covariates['plan']},"
        f"{price},{int(price < valuation)}\n"
        for index, (covariates, price, valuation) in enumerate(generate_offers(HISTORY_ROW_COUNT, seed))
    ]
    (directory / file_name).write_text("region,visits,plan,price,sold\n" + "".join(rows) + "north,1,pro,,0\n")


def train_market(server, market_name, offers):
    """Quote each offer at its own price and send its outcome, so the training data is independent of the policy."""
    requests = [
        {"market": market_name, "covariates": covariates, "min_price": price, "max_price": price}
        for covariates, price, _ in offers
    ]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    valuations = {quote["quote_id"]: valuation for quote, (_, _, valuation) in zip(quotes, offers, strict=True)}
    server.send_feedback(quotes, lambda quote: quote["price"] * (quote["price"] < valuations[quote["quote_id"]]))


def populate_store(server):
    """Create a checkpoint, an alias, request options and a feedback outage."""
    covariates = {"visits": 1, "plan": "pro"}
    quotes = [server.request_quote("shop", covariates=covariates, customer_id=f"c-{index}") for index in range(30)]
    server.send_feedback(quotes, 20)
    options = {"min_price": 11, "max_price": 39, "cost": 4, "baseline_price": 21, "shown": False}
    for quote_id in ("original", "alias"):
        server.request_quote("shop", covariates=covariates, customer_id="c-30", quote_id=quote_id, **options)
    server.request_quotes("outage", 100, covariates=covariates)
    wait_until(lambda: server.get_market("outage")["alarms"])
