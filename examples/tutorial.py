"""The simulated business of docs/tutorial.md, with history in the north and west regions and a new south region.

python examples/tutorial.py history            writes offers.csv
python examples/tutorial.py shoppers N [URL]   requests quotes and sends feedback for N simulated shoppers
"""

import csv
import random
import sys
import uuid
from pathlib import Path

from tldp_pricing.client import Client

VALUATION_FACTORS = {"north": 1.0, "west": 1.1, "south": 0.9}
UNIT_COST = 8
LIST_PRICE = 20


def sample_shopper(region: str) -> tuple[dict[str, int | str], float]:
    """Return the covariates and the unobserved valuation (maximum acceptable price) of a shopper in `region`."""
    visits, plan = random.randint(0, 20), random.choice(["basic", "pro"])
    median_valuation = VALUATION_FACTORS[region] * (17 + 0.4 * visits + 12 * (plan == "pro"))
    return {"visits": visits, "plan": plan}, median_valuation * random.lognormvariate(0, 0.15)


def write_history() -> None:
    """Write 4,200 offers at random prices to offers.csv in the working directory."""
    with Path("offers.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["region", "visits", "plan", "price", "cost", "bought"])
        for region in ["north"] * 2000 + ["west"] * 2000 + ["south"] * 200:
            covariates, valuation = sample_shopper(region)
            price = random.randint(24, 80) / 2
            writer.writerow([region, *covariates.values(), price, UNIT_COST, "yes" if price <= valuation else "no"])


def simulate_shoppers(shopper_count: str, url: str = "http://127.0.0.1:8000") -> None:
    """Request a quote from the service at `url` and send its feedback, for `shopper_count` shoppers."""
    prices = set()
    with Client(url) as client:
        for _ in range(int(shopper_count)):
            covariates, valuation = sample_shopper("south")
            quote = client.quote("south", covariates, customer_id=uuid.uuid4().hex, fallback_price=LIST_PRICE)
            client.feedback_later(quote.quote_id, revenue=quote.price if quote.price <= valuation else 0)
            prices.add(quote.price)
    print(f"{shopper_count} shoppers saw prices from {min(prices)} to {max(prices)}")


if __name__ == "__main__":
    random.seed(sys.argv[1])
    {"history": write_history, "shoppers": simulate_shoppers}[sys.argv[1]](*sys.argv[2:])
