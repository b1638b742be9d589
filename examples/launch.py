"""The simulated business of docs/tutorial.md, which sells in Germany and Britain, and launches in Poland.

python examples/launch.py history             writes history/germany.csv and history/britain.csv
python examples/launch.py customers N [URL]   requests quotes and sends feedback for N simulated Polish customers
"""

import csv
import random
import sys
from pathlib import Path
from typing import NamedTuple

from tldp_pricing.client import Client
from tldp_pricing.schemas import Ask, Feedback


class Country(NamedTuple):
    """`exchange_rate` is in units of `currency` per euro, and `valuation_factor` is relative to Germany."""

    currency: str
    exchange_rate: float
    tax_rate: float
    valuation_factor: float

    def convert_price(self, net_euros: float) -> float:
        """Return `net_euros` in this currency, including tax."""
        return round(net_euros * self.exchange_rate * (1 + self.tax_rate), 2)


SOURCE_COUNTRIES = {"germany": Country("EUR", 1, 0.19, 1.0), "britain": Country("GBP", 0.86, 0.2, 1.1)}
POLAND = Country("PLN", 4.3, 0.23, 0.9)
HISTORY_ROW_COUNT = 1500
BATCH_SIZE = 500


def sample_customer(country: Country) -> tuple[dict[str, float | str], float]:
    """Return the covariates and the unobserved valuation (maximum acceptable price) of a customer in `country`."""
    basket, plan = random.uniform(10, 100), random.choice(["basic", "pro"])
    valuation = country.valuation_factor * (14 + 0.08 * basket + 11 * (plan == "pro")) * random.lognormvariate(0, 0.15)
    return {"basket": country.convert_price(basket), "plan": plan}, country.convert_price(valuation)


def write_history() -> None:
    """Write each source country's offers, at random prices, to the directory `history`."""
    Path("history").mkdir(exist_ok=True)
    for name, country in SOURCE_COUNTRIES.items():
        with Path("history", f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["currency", "basket", "plan", "price", "bought"])
            for _ in range(HISTORY_ROW_COUNT):
                covariates, valuation = sample_customer(country)
                price = country.convert_price(random.uniform(11.5, 37.5))
                writer.writerow([country.currency, *covariates.values(), price, "yes" if price <= valuation else "no"])


def simulate_customers(count_text: str, url: str = "http://127.0.0.1:8000") -> None:
    """Request a quote from the service at `url` and send its feedback, for `count_text` new customers."""
    customer_count, prices = int(count_text), set()
    with Client(url, timeout=60) as client:
        # Seeding with the market's quote count gives each run different customers, reproducibly.
        random.seed(client.market("poland").counts.quotes)
        for start in range(0, customer_count, BATCH_SIZE):
            customers = [sample_customer(POLAND) for _ in range(min(BATCH_SIZE, customer_count - start))]
            quotes = client.quote_batch(
                [Ask(market="poland", covariates=each, customer_id=random.randbytes(8).hex()) for each, _ in customers]
            )
            feedback = [
                Feedback(quote_id=quote.quote_id, revenue=quote.price if quote.price <= valuation else 0)
                for quote, (_, valuation) in zip(quotes, customers, strict=True)
            ]
            client.feedback_batch(feedback, wait=True)
            prices.update(quote.price for quote in quotes)
    print(f"{customer_count} customers saw prices from {min(prices)} to {max(prices)}")


if __name__ == "__main__":
    random.seed(0)
    {"history": write_history, "customers": simulate_customers}[sys.argv[1]](*sys.argv[2:])
