"""The flower shop's catalogue of plants, whose demand depends on the item, the weekday and the season."""

import csv
import itertools
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray

MARKET_NAME = "catalogue"
ITEMS_FILE_NAME = "plants.csv"
HISTORY_ROW_COUNT = 3000

CONFIG = f"""
[markets.{MARKET_NAME}]
price = {{ min = 0.7, max = 1.4, relative_to = "list_price", step = 0.5 }}
cost = "request"

[[markets.{MARKET_NAME}.sources]]
name = "last year"
path = "plant-sales.csv"
own = true
timestamp = "delivery"
item_id = "plant"
list_price = "list_price"
cost = "cost"
price = "price"
sold = "sold"
"""

_SPECIES = {
    "cactus": (10, 0.8),
    "fern": (14, 0.9),
    "ivy": (12, 0.75),
    "orchid": (28, 1.3),
    "olive": (40, 1.15),
    "palm": (34, 1.0),
}
"""The list price of each species' small size, and its median valuation as a multiple of the list price."""
_SIZE_FACTORS = {"small": 1.0, "medium": 1.5, "large": 2.5}
_COST_FRACTION = 0.4
_WEEKEND_PREMIUM = 0.15
_SEASON_AMPLITUDE = 0.15
_PEAK_DAY_OF_YEAR = 125
_NOISE_SCALE = 0.13
_DAYS_PER_YEAR = 365


class Plant(NamedTuple):
    """An item of the catalogue. `median_valuation` is never sent to the service."""

    item_id: str
    list_price: float
    cost: float
    median_valuation: float


PLANTS = [
    Plant(f"{species}-{size}", price * factor, round(_COST_FRACTION * price * factor, 2), appeal * price * factor)
    for (species, (price, appeal)), (size, factor) in itertools.product(_SPECIES.items(), _SIZE_FACTORS.items())
]


class Visits(NamedTuple):
    """The plant that each customer views, its delivery date, and the highest price that the customer accepts."""

    plants: list[Plant]
    dates: list[date]
    valuations: FloatArray


def sample_visits(rng: np.random.Generator, day_offsets: IntArray) -> Visits:
    """Draw one visit for each of `day_offsets`, which count the days from today to the delivery."""
    today = date.today()
    plants = [PLANTS[index] for index in rng.integers(len(PLANTS), size=len(day_offsets))]
    dates = [today + timedelta(offset) for offset in day_offsets.tolist()]
    noise = rng.logistic(0, _NOISE_SCALE, len(dates))
    medians = np.array([plant.median_valuation for plant in plants])
    return Visits(plants, dates, medians * np.exp(_compute_calendar_effects(dates) + noise))


def _compute_calendar_effects(dates: list[date]) -> FloatArray:
    """Return the log premium of each of `dates`: valuations are higher from Friday to Sunday, and in spring."""
    phases = (np.array([each.timetuple().tm_yday for each in dates]) - _PEAK_DAY_OF_YEAR) / _DAYS_PER_YEAR
    is_weekend = np.array([each.isoweekday() >= 5 for each in dates])
    return np.asarray(_WEEKEND_PREMIUM * is_weekend + _SEASON_AMPLITUDE * np.cos(2 * np.pi * phases))


def write_catalogue_files(directory: Path) -> None:
    """Write a year of offers, whose prices partly followed the calendar, and a file of items to `directory`."""
    rng = np.random.default_rng(2)
    visits = sample_visits(rng, np.sort(rng.integers(-_DAYS_PER_YEAR, 0, HISTORY_ROW_COUNT)))
    ratios = np.exp(_compute_calendar_effects(visits.dates) / 2) * rng.uniform(0.82, 1.16, HISTORY_ROW_COUNT)
    with (directory / "plant-sales.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["delivery", "plant", "list_price", "cost", "price", "sold"])
        for plant, day, valuation, ratio in zip(*visits, ratios.tolist(), strict=True):
            price = round(2 * ratio * plant.list_price) / 2
            writer.writerow([day, plant.item_id, plant.list_price, plant.cost, price, int(price <= valuation)])
    lines = ["item_id,cost", *(f"{plant.item_id},{plant.cost}" for plant in PLANTS), ""]
    (directory / ITEMS_FILE_NAME).write_text("\n".join(lines), encoding="utf-8")
