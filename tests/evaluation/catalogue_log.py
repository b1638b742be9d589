"""A dated catalogue with known demand, for the tests of replay and forecast."""

from datetime import date, timedelta

import numpy as np
import polars as pl

CATALOGUE_CONFIG = """
[markets.shop]
outcome = "units"
silence = "no_sale"
cost = "request"
timezone = "Asia/Tokyo"
price = { min = 0.7, max = 1.3, relative_to = "list_price" }

[[markets.shop.sources]]
path = "log.csv"
price = "price"
units = "y"
cost = "cost"
item_id = "sku"
list_price = "list"
timestamp = "day"
own = true
"""
FIRST_DAY = date(2024, 1, 1)
WEEKEND_FACTOR = 3


def compute_profits(log, prices):
    """Return each row's expected profit. The optimal price is 0.9 times the list price."""
    return (prices - log["cost"].to_numpy()) * log["volume"].to_numpy() * (prices / log["list"].to_numpy()) ** -3


def write_catalogue_log(directory, item_count=20, day_count=56):
    """Write and return one row per day and item. Weekends have both higher prices and more demand."""
    rng = np.random.default_rng(0)
    days, items = np.divmod(np.arange(item_count * day_count), item_count)
    list_prices, is_weekend = np.geomspace(2, 400, item_count).round(1)[items], days % 7 >= 5
    multiples = rng.uniform(0.72, 1.18, len(days)) + 0.1 * is_weekend
    volumes = rng.lognormal(2, 0.7, item_count)[items] * np.where(is_weekend, WEEKEND_FACTOR, 1)
    log = pl.DataFrame(
        {
            "day": [f"{FIRST_DAY + timedelta(days=day):%d/%m/%Y}" for day in days.tolist()],
            "sku": [f"{item:03}-A" for item in items],
            "list": list_prices,
            "cost": 0.6 * list_prices,
            "price": (multiples * list_prices).round(2),
            "volume": volumes,
            "y": rng.poisson(volumes * multiples**-3),
        }
    )
    log.write_csv(directory / "log.csv")
    return log
