"""The markets used by the service benchmarks: five numeric covariates, prices from 10 to 40, and one source."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

COVARIATES = [f"x{index}" for index in range(5)]


def write_history(path, row_count, seed=0):
    """Write `row_count` simulated offers to the CSV file `path`."""
    rng = np.random.default_rng(seed)
    x, price = rng.random((row_count, len(COVARIATES))), rng.uniform(10, 40, row_count).round(2)
    sold = price < 12 + 14 * x[:, 0] + 10 * x[:, 1] * x[:, 2] + rng.logistic(0, 2.5, row_count)
    header = ",".join([*COVARIATES, "price", "sold"])
    np.savetxt(path, np.column_stack([x, price, sold]), "%.5g", ",", header=header, comments="")


def build_config(name="m", history_path="history.csv", **market_settings):
    """Return the TOML table of market `name`, with `market_settings` as additional keys."""
    lines = [
        f"[markets.{name}]",
        "price = { min = 10, max = 40 }",
        *(f"{key} = {value!r}" for key, value in market_settings.items()),
        *(f"covariates.{covariate} = {{ min = 0, max = 1 }}" for covariate in COVARIATES),
        f'sources = [{{ path = "{history_path}", price = "price", sold = "sold" }}]\n',
    ]
    return "\n".join(lines)


def write_catalogue(path, item_count, row_count):
    """Write the offers of `write_history`, divided among `item_count` items with the list price 25."""
    write_history(path, row_count)
    item_ids = pl.Series("sku", [f"sku-{row % item_count}" for row in range(row_count)])
    pl.read_csv(path, infer_schema_length=None).with_columns(item_ids, list=25).write_csv(path)


def build_catalogue_config(name, history_path):
    """Return the TOML table of market `name`, whose source was written by `write_catalogue`."""
    return (
        build_config(name, history_path)
        .replace("min = 10, max = 40", 'min = 0.4, max = 1.6, relative_to = "list_price"')
        .replace('sold = "sold"', 'sold = "sold", item_id = "sku", list_price = "list", own = true')
    )


def build_inventory(item_count):
    """Return one scarce inventory entry per item. Every second entry leaves its traffic to the forecast."""
    expires_at = (datetime.now(UTC) + timedelta(days=7)).isoformat()
    return [
        {"item_id": f"sku-{index}", "units": 500, "expires_at": expires_at}
        | ({"expected_quote_count": 5000} if index % 2 else {})
        for index in range(item_count)
    ]


def sample_request(rng, market_name="m", **fields):
    """Return a `/quote` request body with random covariates and the additional `fields`."""
    values = rng.random(len(COVARIATES)).round(6).tolist()
    return {"market": market_name, "covariates": dict(zip(COVARIATES, values, strict=True)), **fields}
