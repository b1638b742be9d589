"""The files that an operator deploys for a simulated market: `tldp.toml` and its source."""

import csv
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from benchmarks.incidents.demand import (
    COVARIATE_DECLARATIONS,
    HOURS_PER_WEEK,
    MarketSpec,
    compute_demand,
    sample_units,
    sample_visits,
)

CONFIG_FILE_NAME, SOURCE_FILE_NAME = "tldp.toml", "history.csv"
START_TIME = datetime(2027, 3, 1, tzinfo=UTC)
"""Hour 0 of every simulation, which is midnight on a Monday."""
HISTORY_WEEKS, CALENDAR_HISTORY_WEEKS = 8, 58
_OUTCOME_KEYS = {"purchase": "sold", "units": "units", "revenue": "revenue"}


@dataclass(frozen=True)
class Deployment:
    """A version of the deployed files. The default values are the correct version.

    Attributes:
        renamed_covariates: New names by old name, which apply to the config, the source and the requests.
        baseline_factor: Multiplies `baseline_price`.
        price_range: Replaces the market's price range.
        source_fraction: The fraction of the source's rows that its file contains; None if the file is missing.
    """

    market_name: str = "shop"
    renamed_covariates: dict[str, str] = field(default_factory=dict)
    baseline_factor: float = 1.0
    price_range: tuple[float, float] | None = None
    source_fraction: float | None = 1.0

    def get_covariate_name(self, name: str) -> str:
        return self.renamed_covariates.get(name, name)

    def get_baseline_price(self, spec: MarketSpec) -> float | None:
        return spec.baseline_price and round(spec.baseline_price * self.baseline_factor, 2)

    def write_files(self, spec: MarketSpec, directory: Path) -> None:
        """Write the config and the source of `spec` to `directory`."""
        (directory / CONFIG_FILE_NAME).write_text(self._format_config(spec))
        if self.source_fraction is None:
            (directory / SOURCE_FILE_NAME).unlink()
        elif spec.history_row_count:
            rows = _sample_history(spec)[: round(self.source_fraction * spec.history_row_count)]
            with (directory / SOURCE_FILE_NAME).open("w", newline="") as file:
                header = [*map(self.get_covariate_name, spec.covariate_names), "price", "outcome", "time"]
                csv.writer(file).writerows([header, *rows])

    def _format_config(self, spec: MarketSpec) -> str:
        min_price, max_price = self.price_range or spec.price_range
        lines = [
            f"[markets.{self.market_name}]",
            f'outcome = "{spec.outcome}"',
            f"price = {{ min = {min_price}, max = {max_price}, step = 0.5 }}",
            f'window = "{spec.window_hours * 60:.0f}m"',
            f'silence = "{spec.silence}"',
            f"holdout = {spec.holdout}",
            f"seed = {spec.seed}",
            *(
                f"covariates.{self.get_covariate_name(name)} = {COVARIATE_DECLARATIONS[name]}"
                for name in spec.covariate_names
            ),
        ]
        if spec.cost:
            lines.append(f"cost = {spec.cost}")
        if spec.baseline_price:
            lines.append(f"baseline_price = {self.get_baseline_price(spec)}")
        if spec.history_row_count:
            columns = (
                f'price = "price", {_OUTCOME_KEYS[spec.outcome]} = "outcome"'
                + ', timestamp = "time"' * spec.has_calendar
            )
            lines.append(f'sources = [{{ path = "{SOURCE_FILE_NAME}", {columns}, own = true }}]')
        return "\n".join(lines)


def _sample_history(spec: MarketSpec) -> list[list]:
    """Return the covariates, price, outcome and time of past offers, priced randomly in the lower 70% of the range."""
    rng = np.random.default_rng([spec.seed, *b"history"])
    week_count = CALENDAR_HISTORY_WEEKS if spec.has_calendar else HISTORY_WEEKS
    hours = np.sort(rng.uniform(-week_count * HOURS_PER_WEEK, 0, spec.history_row_count))
    visits = sample_visits(spec, rng, hours, "history")
    min_price, max_price = spec.price_range
    prices = (min_price + 0.7 * (max_price - min_price) * rng.random(len(visits))).round()
    outcomes = sample_units(spec, rng, compute_demand(visits, prices)) * (prices if spec.outcome == "revenue" else 1)
    return [
        [*visit.covariates.values(), price, outcome, (START_TIME + timedelta(hours=hour)).isoformat()]
        for visit, price, outcome, hour in zip(visits, prices.tolist(), outcomes.tolist(), hours.tolist(), strict=True)
    ]
