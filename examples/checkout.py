"""An example checkout that requests a quote for each simulated shopper and reports the outcome.

    tldp serve examples/checkout.toml
    python examples/checkout.py [URL [MARKET]]

If the service is unavailable, the client returns `LIST_PRICE` as a fallback.
"""

import random
import sys

from tldp_pricing.client import Client

LIST_PRICE = 24.99
SHOPPER_COUNT = 200


def main(url: str = "http://127.0.0.1:8000", market: str = "shop") -> None:
    sale_count = fallback_count = 0
    with Client(url) as client:  # Use one client per program. It reads the API key from TLDP_API_KEY.
        for _ in range(SHOPPER_COUNT):
            basket_value = random.randint(5, 90)
            quote = client.quote(market, {"basket": basket_value}, fallback_price=LIST_PRICE)
            # A real checkout displays quote.price and stores quote.quote_id with the order.
            is_sale = quote.price <= random.gauss(15 + basket_value / 5, 5)
            # Feedback with revenue=0 is optional: a quote that expires without feedback counts as no sale.
            client.feedback_later(quote.quote_id, revenue=quote.price if is_sale else 0)
            sale_count += is_sale
            fallback_count += quote.reason == "fallback"
    print(f"{sale_count} of {SHOPPER_COUNT} shoppers bought; {fallback_count} got the fallback price")


if __name__ == "__main__":
    main(*sys.argv[1:])
