"""Time `tldp replay` on a simulated log, with a source that has half as many rows.

python benchmarks/replay.py [--rows 100000] [--covariates 5] [--dated] [--compare OTHER_TLDP_COMMAND]

`--compare` also times another installation, such as an earlier release, on the same files.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl


def write_offers(path: Path, row_count: int, covariate_count: int, seed: int, *, is_dated: bool) -> None:
    """Write a CSV file of offers with uniformly random prices and logistic demand."""
    rng = np.random.default_rng(seed)
    covariates = rng.random((row_count, covariate_count)).round(4)
    prices = rng.uniform(10, 40, row_count).round(2)
    valuations = 12 + 18 * covariates[:, 0] + 6 * covariates[:, -1] + rng.logistic(0, 4, row_count)
    columns = {f"x{index}": covariates[:, index] for index in range(covariate_count)}
    if is_dated:
        columns["time"] = np.datetime64("2024-01-01", "ms") + np.sort(rng.integers(365 * 86_400, size=row_count)) * 1000
    pl.DataFrame(columns | {"price": prices, "sold": valuations > prices}).write_csv(path)


def time_replay(command: list[str], directory: str) -> None:
    """Run the `tldp` `command` on the files in `directory`, and print its duration and its result."""
    started_at, initial_usage = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    arguments = [*command, "replay", "log.csv", "--randomised", "--json"]
    result = json.loads(subprocess.run(arguments, cwd=directory, stdout=subprocess.PIPE, check=True).stdout)
    elapsed_seconds, usage = time.perf_counter() - started_at, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime - initial_usage.ru_utime - initial_usage.ru_stime
    print(f"{' '.join(command)}: {result['rounds']:,} rows in {elapsed_seconds:.1f} s, {cpu_seconds:.1f} s of CPU")
    print(result["summary"], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--covariates", type=int, default=5)
    parser.add_argument("--dated", action="store_true")
    parser.add_argument("--compare")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_offers(Path(directory, "log.csv"), arguments.rows, arguments.covariates, seed=1, is_dated=arguments.dated)
        write_offers(
            Path(directory, "source.csv"), arguments.rows // 2, arguments.covariates, seed=2, is_dated=arguments.dated
        )
        Path(directory, "tldp.toml").write_text(
            "[markets.shop]\nprice = { min = 10, max = 40 }\ncost = 5\n"
            + "".join(f"covariates.x{index} = {{}}\n" for index in range(arguments.covariates))
            + '[[markets.shop.sources]]\npath = "source.csv"\nprice = "price"\nsold = "sold"\n'
            + 'timestamp = "time"\n' * arguments.dated
        )
        time_replay([sys.executable, "-m", "tldp_pricing"], directory)
        if arguments.compare:
            time_replay([arguments.compare], directory)


if __name__ == "__main__":
    main()
