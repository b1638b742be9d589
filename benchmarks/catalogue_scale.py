"""The CPU time and memory of `DemandModel` on simulated catalogues with ten weekly rows per item, on one thread.

    python -m benchmarks.catalogue_scale [ITEM_COUNT ...]

Each method fits the history and prices every item, in its own process. LightGBM has its default 100 trees, a Poisson
objective, a monotonic price, the item's attributes, and the item as its leave-one-out mean sales, which is faster and
more accurate than a category with this many levels. It searches 25 prices. The memory is the growth of the peak
resident size, and the loss is the expected profit forgone relative to the true optimal prices.
"""

import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from multiprocessing import get_context

import lightgbm
import numpy as np
import polars as pl

from benchmarks.library import measure_call
from tldp_pricing import DemandModel

WEEK_COUNT = 10
CATEGORY_COUNT = 20
MULTIPLE_RANGE = (0.7, 1.3)
CANDIDATE_COUNT = 25
FIRST_WEEK = date(2025, 1, 6)


def generate_catalogue(item_count):
    """Return the history, next week's list, and each item's true demand at its list price and its elasticity."""
    rng = np.random.default_rng(0)
    category, rating = rng.integers(CATEGORY_COUNT, size=item_count), rng.uniform(1, 5, item_count).round(1)
    list_price = rng.lognormal(3, 0.7, item_count).round(2) + 1
    level = np.exp(rng.normal(0.5, 0.4, CATEGORY_COUNT)[category] + 0.2 * rating + rng.normal(0, 0.6, item_count))
    elasticity = -np.exp(rng.normal(0.9, 0.25, CATEGORY_COUNT)[category] + rng.normal(0, 0.15, item_count))
    items = pl.DataFrame({"category": category, "rating": rating, "list_price": list_price}).with_columns(
        item=pl.format("SKU-{}", pl.int_range(item_count)),
        category=pl.format("category {}", "category"),
        cost=list_price * rng.uniform(0.45, 0.65, item_count),
    )
    week, item = np.indices((WEEK_COUNT, item_count)).reshape(2, -1)
    price = (list_price[item] * rng.uniform(*MULTIPLE_RANGE, len(item))).round(2)
    mean = level[item] * (price / list_price[item]) ** elasticity[item]
    history = items[item].with_columns(
        date=FIRST_WEEK + pl.duration(weeks=pl.lit(pl.Series(week))),
        price=price,
        units=rng.poisson(mean * rng.gamma(10, 0.1, len(item))),
    )
    return history, items.with_columns(date=FIRST_WEEK + pl.duration(weeks=WEEK_COUNT)), level, elasticity


def fit_model(history):
    """Return the function that prices a list."""
    columns = {"item_id": "item", "list_price": "list_price", "timestamp": "date", "covariates": ["category", "rating"]}
    model = DemandModel(units="units", **columns).fit(history)
    return lambda items: model.optimize_price(items, cost="cost")


def fit_booster(history):
    """Return the function that prices a list."""
    units, category = pl.col("units"), pl.col("category").cast(pl.Enum(history["category"].unique().sort()))
    features = "multiple", category.to_physical(), "rating", "list_price", "mean_units"
    rows = history.with_columns(
        multiple=pl.col("price") / pl.col("list_price"),
        mean_units=((units.sum() - units) / (pl.len() - 1)).over("item"),
    )
    parameters = {"objective": "poisson", "monotone_constraints": [-1, 0, 0, 0, 0], "num_threads": 1, "verbose": -1}
    dataset = lightgbm.Dataset(rows.select(features).to_numpy(), rows["units"].to_numpy(), categorical_feature=[1])
    booster, item_means = lightgbm.train(parameters, dataset), history.group_by("item").agg(mean_units=units.mean())

    def search_prices(items):
        items, multiples = (
            items.join(item_means, "item", maintain_order="left"),
            np.linspace(*MULTIPLE_RANGE, CANDIDATE_COUNT),
        )
        matrices = (items.with_columns(multiple=multiple).select(features).to_numpy() for multiple in multiples)
        demand = np.array([booster.predict(matrix, num_threads=1) for matrix in matrices])
        prices = np.outer(multiples, items["list_price"])
        return prices[((prices - items["cost"].to_numpy()) * demand).argmax(axis=0), np.arange(len(items))]

    return search_prices


def measure_method(fit_method, item_count):
    """Return the seconds of the fit and of pricing, the megabytes of memory, and the percentage of profit lost."""
    history, items, *_ = generate_catalogue(100)
    fit_method(history)(items)  # Loads the compiled kernels.
    history, items, level, elasticity = generate_catalogue(item_count)
    initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    price_items, fit_seconds = measure_call(fit_method, history)
    prices, pricing_seconds = measure_call(price_items, items)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes) / 1024
    list_price, cost = items["list_price"].to_numpy(), items["cost"].to_numpy()
    optimal_prices = np.clip(cost / np.maximum(1 + 1 / elasticity, 1e-9), *np.outer(MULTIPLE_RANGE, list_price))
    profit, optimum = ((each - cost) @ (level * (each / list_price) ** elasticity) for each in (prices, optimal_prices))
    return fit_seconds, pricing_seconds, megabytes, 100 * (1 - profit / optimum)


def main(item_counts):
    os.environ.update(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    print(f"{'items':>8} {'method':<12} {'fit, s':>9} {'prices, s':>9} {'MB':>9} {'loss, %':>9}")
    for item_count in item_counts:
        totals = []
        for name, fit_method in ("DemandModel", fit_model), ("LightGBM", fit_booster):
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                results = executor.submit(measure_method, fit_method, item_count).result()
            totals.append(sum(results[:2]))
            print(f"{item_count:>8,} {name:<12}", *(f"{value:9.2f}" for value in results), flush=True)
        print(f"{'':8} LightGBM takes {totals[1] / totals[0]:.2f} times as long")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [1_000, 10_000, 100_000])
