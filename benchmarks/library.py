"""Compare the CPU time of `DemandModel` with LightGBM and a 25-point price search, on one thread.

python benchmarks/library.py [ROW_COUNT ...]
"""

import sys
import time

import lightgbm
import numpy as np
import polars as pl

from tldp_pricing import DemandModel

COST = 8.0
CANDIDATE_PRICES = np.linspace(10, 40, 25)


def generate_offers(row_count):
    rng = np.random.default_rng(0)
    covariates, prices = rng.random((5, row_count)), rng.uniform(10, 40, row_count).round(2)
    valuations = 12 + 18 * covariates[0] + 6 * covariates[1] + rng.logistic(0, 4, row_count)
    columns = {f"x{index}": values for index, values in enumerate(covariates)}
    return pl.DataFrame({"price": prices, **columns, "sold": valuations > prices})


def measure_call(function, *arguments):
    """Return the result of the call and its CPU time in seconds."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def fit_booster(frame):
    dataset = lightgbm.Dataset(frame.drop("sold").to_numpy(), frame["sold"].to_numpy())
    return lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, dataset)


def predict_with_booster(booster, frame):
    return booster.predict(frame.drop("sold").to_numpy(), num_threads=1)


def search_prices(booster, frame):
    demand = [predict_with_booster(booster, frame.with_columns(price=price)) for price in CANDIDATE_PRICES]
    return CANDIDATE_PRICES[((CANDIDATE_PRICES - COST)[:, None] * demand).argmax(axis=0)]


def compare_methods(frame):
    """Return the seconds of `DemandModel` and of LightGBM, by method. At most 5,000 rows are priced."""
    model, model_seconds = measure_call(DemandModel(sold="sold").fit, frame)
    booster, booster_seconds = measure_call(fit_booster, frame)
    requests = frame.head(5_000)
    return {
        "fit": (model_seconds, booster_seconds),
        "predict": (measure_call(model.predict, frame)[1], measure_call(predict_with_booster, booster, frame)[1]),
        "optimize_price": (
            measure_call(model.optimize_price, requests, COST)[1],
            measure_call(search_prices, booster, requests)[1],
        ),
    }


def main(row_counts):
    compare_methods(generate_offers(500))  # Loads the compiled kernels.
    print(f"{'rows':>8} {'method':<15} {'DemandModel':>12} {'LightGBM':>10} {'ratio':>6}")
    for row_count in row_counts:
        for method, (seconds, baseline) in compare_methods(generate_offers(row_count)).items():
            print(f"{row_count:>8,} {method:<15} {seconds:>11.3f}s {baseline:>9.3f}s {seconds / baseline:>6.2f}")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [2_000, 100_000])
