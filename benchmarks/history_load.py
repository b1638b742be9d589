"""Measures the time and peak memory of loading a history file, against an equivalent pandas script.

python benchmarks/history_load.py [--rows 10000 100000 1000000] [--sheet-rows 20000] [--repeats 3]

Each measurement is a new process. The load time excludes imports and is the shortest of the repeats; the first load
also pays for one-time initialization. The pandas script needs pandas, pyarrow and openpyxl, and is given the file's
separator, decimal mark and date format.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CONFIG_TEMPLATE = """
[markets.shop]
price = {{ {price_keys} }}
covariates = {{ x0 = {{}}, x1 = {{}}, x2 = {{}}, x3 = {{}}, plan = {{}} }}
sources = [{{ path = "{file_name}", price = "price", sold = "sold" {source_keys} }}]
"""
NUMERIC_COVARIATES = ["x0", "x1", "x2", "x3"]
WORKBOOK_NUMERIC_COLUMN_COUNT = 97
ROWS_PER_ITEM = 100
FILE_NAMES = ("commas.csv", "semicolons.csv", "catalogue.csv", "typed.parquet", "catalogue.parquet")


def write_history_file(path: Path, row_count: int) -> None:
    """Write random offers. A `catalogue` file also has an item id and a timestamp that differs in almost every row."""
    import numpy as np
    import polars as pl

    rng = np.random.default_rng(0)
    prices = rng.uniform(10, 40, row_count).round(2)
    numeric_column_count = WORKBOOK_NUMERIC_COLUMN_COUNT if path.suffix == ".xlsx" else len(NUMERIC_COVARIATES)
    frame = pl.DataFrame(
        {f"x{index}": rng.lognormal(index % 4, 1, row_count).round(4) for index in range(numeric_column_count)}
        | {"plan": rng.choice(["basic", "plus", "pro"], row_count), "price": prices}
        | {"sold": np.where(prices < rng.uniform(0, 50, row_count), "yes", "no")}
    )
    if path.stem == "catalogue":
        frame = frame.with_columns(
            sku="SKU-" + pl.Series(rng.integers(row_count // ROWS_PER_ITEM + 1, size=row_count)).cast(pl.String),
            time=pl.from_epoch(pl.Series(np.sort(rng.integers(1.70e9, 1.76e9, row_count)))),
        )
    if path.suffix == ".xlsx":
        frame.write_excel(path)
    elif path.suffix == ".parquet":
        frame.write_parquet(path)
    else:
        options = {"separator": ";", "decimal_comma": True} if path.stem == "semicolons" else {}
        frame.write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S", **options)


def create_tldp_loader(path: Path) -> Callable[[], int]:
    """Return a function that loads the file at `path` as a source, and returns its row count."""
    from tldp_pricing.config import parse_config
    from tldp_pricing.datasets import FileCache, load_market

    keys = {"price_keys": "min = 10, max = 40", "source_keys": ""}
    if path.stem == "catalogue":
        keys["price_keys"] = 'min = 0.25, max = 4, relative_to = "list_price"'
        keys["source_keys"] = ', item_id = "sku", timestamp = "time"'
    market = parse_config(CONFIG_TEMPLATE.format(file_name=path.name, **keys), path).markets["shop"]
    return lambda: len(load_market("shop", market, FileCache(), {})[1][0].observations)


def create_pandas_loader(path: Path) -> Callable[[], int]:
    """Return a function that filters and encodes the file at `path` with pandas, and returns its row count."""
    import numpy as np
    import pandas as pd

    read_file = {".xlsx": pd.read_excel, ".parquet": pd.read_parquet, ".csv": pd.read_csv}[path.suffix]

    def load_file() -> int:
        frame = read_file(path, **({"sep": ";", "decimal": ","} if path.stem == "semicolons" else {}))
        frame, offer_columns = frame.dropna(subset=[*NUMERIC_COVARIATES, "plan", "sold"]), []
        if path.stem == "catalogue":
            frame["time"] = pd.to_datetime(frame["time"], format="%Y-%m-%d %H:%M:%S").astype("int64")
            frame["sku"] = frame["sku"].str.strip().astype("category").cat.codes
            frame["list_price"] = frame.groupby("sku")["price"].transform("median")
            frame = frame[(frame["price"] / frame["list_price"]).between(0.25, 4)].sort_values("time", kind="stable")
            offer_columns = [frame[name] for name in ("sku", "list_price", "time")]
        else:
            frame = frame[frame["price"].between(10, 40)]
        numbers = frame[NUMERIC_COVARIATES]
        lower, upper = numbers.quantile(0.01), numbers.quantile(0.99)
        scaled_numbers = ((numbers - lower) / (upper - lower)).clip(0, 1)
        plan_codes = frame["plan"].str.strip().str.lower().astype("category").cat.codes
        sold_flags = frame["sold"].str.strip().str.lower().map({"yes": 1.0, "no": 0.0})
        return len(np.column_stack([scaled_numbers, plan_codes, frame["price"], sold_flags, *offer_columns]))

    return load_file


def run_step(step: str, path: Path, row_count: int, repeat_count: int) -> dict[str, float]:
    """Run `step`, which is "write", "tldp" or "pandas". Exits with an error if a loader drops rows."""
    if step == "write":
        write_history_file(path, row_count)
        return {}
    started_at = time.perf_counter()
    load_file, durations = (create_tldp_loader if step == "tldp" else create_pandas_loader)(path), []
    import_seconds = time.perf_counter() - started_at
    for _ in range(repeat_count):
        started_at = time.perf_counter()
        if (loaded_row_count := load_file()) != row_count:
            sys.exit(f"{step} loaded {loaded_row_count} of {row_count} rows")
        durations.append(time.perf_counter() - started_at)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"load": min(durations), "cold": import_seconds + durations[0], "memory": peak_megabytes}


def measure_step(*step_arguments: object) -> dict[str, float]:
    """Return the result of `run_step` in a new process."""
    return json.loads(subprocess.check_output([sys.executable, __file__, "--step", *map(str, step_arguments)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--sheet-rows", type=int, nargs="*", default=[20_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--step", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        step, path, row_count, repeat_count = arguments.step
        print(json.dumps(run_step(step, Path(path), int(row_count), int(repeat_count))))
        return
    cases = [(name, row_count, arguments.repeats) for row_count in arguments.rows for name in FILE_NAMES]
    cases += [("wide.xlsx", row_count, 1) for row_count in arguments.sheet_rows]
    print("| File | Rows | Load | pandas | Speed-up | Imports and first load | pandas | Peak MB | pandas |")
    with tempfile.TemporaryDirectory() as directory:
        for file_name, row_count, repeat_count in cases:
            _, ours, theirs = (
                measure_step(step, Path(directory, file_name), row_count, repeat_count)
                for step in ("write", "tldp", "pandas")
            )
            print(
                f"| {file_name} | {row_count:,} | {ours['load']:.3f} s | {theirs['load']:.3f} s "
                f"| {theirs['load'] / ours['load']:.1f} | {ours['cold']:.1f} s | {theirs['cold']:.1f} s "
                f"| {ours['memory']:.0f} | {theirs['memory']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
