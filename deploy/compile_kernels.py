"""Populate numba's cache by serving every policy and outcome type, so that a container compiles nothing at startup."""

import tempfile
from itertools import product
from pathlib import Path

import httpx
import numpy as np

from tldp_core.policies import POLICIES
from tldp_pricing.api.temporary_server import run_temporary_server
from tldp_pricing.config import load_config

MIN_PRICE, MAX_PRICE = 10, 40
MAX_VISITS = 50
HISTORY_ROW_COUNT = 2000
BATCH_COUNT, BATCH_SIZE = 3, 300
"""Enough quotes per market to trigger a refit."""

MARKET_TEMPLATE = """
[markets.{policy}-{outcome}]
policy = "{policy}"
outcome = "{outcome}"
silence = "no_sale"
price = {{ min = {min_price}, max = {max_price} }}
covariates = {{ visits = {{ min = 0, max = {max_visits} }}, plan = {{ levels = ["a", "b"] }} }}
sources = [{{ name = "history", path = "history.csv", price = "price", revenue = "revenue" }}]
"""
CATALOGUE_CONFIG = """
[markets.catalogue]
price = { min = 0.4, max = 1.6, relative_to = "list_price" }
covariates = { plan = { levels = ["a", "b"] } }
sources = [{ name = "history", path = "history.csv", price = "price", revenue = "revenue", item_id = "visits" }]
"""
POLICY_OUTCOME_PAIRS = list(product(POLICIES, ("purchase", "units", "revenue")))
rng = np.random.default_rng(0)


def sample_covariates() -> dict[str, object]:
    return {"visits": rng.integers(MAX_VISITS).item(), "plan": rng.choice(["a", "b"]).item()}


def sample_revenue(price: float) -> float:
    return price * (price < rng.uniform(MIN_PRICE, MAX_PRICE))


def build_config_text() -> str:
    return CATALOGUE_CONFIG + "".join(
        MARKET_TEMPLATE.format(
            policy=policy, outcome=outcome, min_price=MIN_PRICE, max_price=MAX_PRICE, max_visits=MAX_VISITS
        )
        for policy, outcome in POLICY_OUTCOME_PAIRS
    )


def warm_up_market(http: httpx.Client, market_name: str) -> None:
    """Call every route that runs a kernel for `market_name`."""
    for _ in range(BATCH_COUNT):
        requests = [{"market": market_name, "covariates": sample_covariates()} for _ in range(BATCH_SIZE)]
        quotes = http.post("/quote/batch", json={"quotes": requests}).raise_for_status().json()["quotes"]
        feedback = [{"quote_id": quote["quote_id"], "revenue": sample_revenue(quote["price"])} for quote in quotes]
        http.post("/feedback/batch?wait=true", json={"feedback": feedback}).raise_for_status()
    http.post(f"/markets/{market_name}/curve", json={"covariates": sample_covariates()}).raise_for_status()
    http.get(f"/markets/{market_name}").raise_for_status()


def warm_up_catalogue(http: httpx.Client) -> None:
    """Run the kernels of items and choice sets."""
    request, items = {"market": "catalogue", "covariates": {"plan": "a"}}, [{"item_id": "1"}, {"item_id": "2"}]
    http.post("/quote", json=request | items[0]).raise_for_status()
    http.post("/quote/set", json=request | {"items": items}).raise_for_status()


def main() -> None:
    prices = rng.integers(MIN_PRICE, MAX_PRICE + 1, HISTORY_ROW_COUNT).tolist()
    rows = [(*sample_covariates().values(), price, sample_revenue(price)) for price in prices]
    with tempfile.TemporaryDirectory() as directory:
        history_path, config_path = Path(directory, "history.csv"), Path(directory, "tldp.toml")
        np.savetxt(history_path, rows, "%s", ",", header="visits,plan,price,revenue", comments="")
        config_path.write_text(build_config_text())
        with (
            run_temporary_server(load_config(config_path)) as base_url,
            httpx.Client(base_url=base_url, timeout=None, trust_env=False) as http,
        ):
            for policy, outcome in POLICY_OUTCOME_PAIRS:
                warm_up_market(http, f"{policy}-{outcome}")
            warm_up_catalogue(http)


if __name__ == "__main__":
    main()
