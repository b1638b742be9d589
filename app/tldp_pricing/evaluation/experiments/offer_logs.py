"""A log of offers from several markets, normalized as in section 5.2 of the paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations
from tldp_pricing.config.text import normalize_text
from tldp_pricing.datasets import CategoricalColumn, ParsedTable, read_table
from tldp_pricing.errors import TldpError, format_suggestion

AUTO_LOAN_TARGET = "East South Central"
AUTO_LOAN_SOURCES = ("Mountain", "East North Central", "West South Central", "Pacific")
_AUTO_LOAN_COVARIATES = ("Primary_FICO", "Competition_rate", "Amount_Approved", "onemonth", "Term")
_MONTHLY_DISCOUNT_RATE = 0.0012
_US_CENSUS_DIVISIONS = {
    "New England": "CT ME MA NH RI VT",
    "Middle Atlantic": "NJ NY PA",
    "East North Central": "IL IN MI OH WI",
    "West North Central": "IA KS MN MO NE ND SD",
    "South Atlantic": "DE DC FL GA MD NC SC VA WV",
    "East South Central": "AL KY MS TN",
    "West South Central": "AR LA OK TX",
    "Mountain": "AZ CO ID MT NV NM UT WY",
    "Pacific": "AK CA HI OR WA",
}


@dataclass(frozen=True)
class OfferLog:
    """Every row of a file, oldest first, with NaN for a cell that could not be parsed.

    `outcome` is 0 or 1 if `has_binary_outcome`, and the revenue otherwise.
    """

    markets: CategoricalColumn
    level_counts: tuple[int, ...]
    covariates: FloatArray
    price: FloatArray
    outcome: FloatArray
    has_binary_outcome: bool

    def get_market_indices(self) -> IntArray:
        """Return each row's index into `markets.levels`; -1 if its market, price or outcome is missing."""
        return np.where(np.isfinite(self.price + self.outcome), self.markets.codes, -1)

    def find_market_index(self, name: str) -> int:
        """Return the index of `name` in `markets.levels`, ignoring case. Raises TldpError if there is none."""
        normalized_name = normalize_text(name)
        if normalized_name not in self.markets.normalized_levels:
            raise TldpError(f"the log has no market {name!r}; {format_suggestion(name, self.markets.levels)}")
        return self.markets.normalized_levels.index(normalized_name)

    def normalize_market(self, market_index: int) -> Observations:
        """Return the rows of one market, with numeric covariates, prices and rewards each scaled to [0, 1]."""
        row_mask = self.get_market_indices() == market_index
        covariates = self.covariates[row_mask]
        covariates = np.where(np.array(self.level_counts) > 0, covariates, _scale_to_unit_interval(covariates))
        prices, outcomes = _scale_to_unit_interval(self.price[row_mask]), self.outcome[row_mask]
        rewards = prices * outcomes if self.has_binary_outcome else _scale_to_unit_interval(outcomes)
        return Observations(covariates, prices, np.zeros(len(prices)), rewards, np.zeros(len(prices), np.bool_))


def _scale_to_unit_interval(values: FloatArray) -> FloatArray:
    """Apply min-max scaling to each column of `values`, ignoring NaN. A constant column becomes 0."""
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    scaled_values: FloatArray = (values - minimum) / np.where(maximum > minimum, maximum - minimum, 1)
    return scaled_values


def load_offer_log(
    path: Path,
    *,
    market_column: str,
    price_column: str,
    outcome_column: Mapping[str, str],
    covariate_columns: Sequence[str],
) -> OfferLog:
    """Read the log at `path`. `outcome_column` has one entry, from "sold", "units" or "revenue" to a column name.

    Raises TldpError if the file cannot be read or lacks a column.
    """
    table, ((measure, outcome_name),) = read_table(path), outcome_column.items()
    try:
        prices = np.where(table.is_ragged, np.nan, table.parse_numbers(price_column))
        if measure == "sold":
            outcomes = table.parse_sold_flags(outcome_name)
        else:
            outcomes = table.parse_numbers(outcome_name) * (prices if measure == "units" else 1)
        parsed_columns = [_parse_covariate(table, name) for name in covariate_columns]
        markets = table.parse_categories(market_column)
    except TldpError as error:
        raise TldpError(f"{path}: {error}") from error
    covariates = np.array([values for _, values in parsed_columns]).reshape(len(parsed_columns), len(prices)).T
    level_counts = tuple(level_count for level_count, _ in parsed_columns)
    return OfferLog(markets, level_counts, covariates, prices, outcomes, has_binary_outcome=measure == "sold")


def _parse_covariate(table: ParsedTable, column_name: str) -> tuple[int, FloatArray]:
    """Return a column's level count and values. The count is 0 if at least half its non-missing cells are numbers."""
    numbers = table.parse_numbers(column_name)
    if 2 * np.isfinite(numbers).sum() >= np.count_nonzero(~table.find_missing(column_name)):
        return 0, numbers
    categories = table.parse_categories(column_name)
    return len(categories.levels), np.where(categories.codes < 0, np.nan, categories.codes)


def load_auto_loan_log(path: Path) -> OfferLog:
    """Read the paper's data set, Columbia University's CPRM-12-001, with one market per census division.

    A loan's price is the present value of its payments minus its principal. Raises TldpError on a missing column.
    """
    table = read_table(path)
    division_by_state = {
        state: division_index
        for division_index, states in enumerate(_US_CENSUS_DIVISIONS.values())
        for state in states.lower().split()
    }
    try:
        annuity_factors = (1 - (1 + _MONTHLY_DISCOUNT_RATE) ** -table.parse_numbers("Term")) / _MONTHLY_DISCOUNT_RATE
        present_values = table.parse_numbers("mp") * annuity_factors
        prices = np.where(table.is_ragged, np.nan, present_values - table.parse_numbers("Amount_Approved"))
        covariates = np.column_stack([table.parse_numbers(name) for name in _AUTO_LOAN_COVARIATES])
        outcomes, row_order = table.parse_sold_flags("apply"), _argsort_dates(table.get_column("Apply_Date"))
        division_codes = np.nan_to_num(table.parse_categories("State").map_levels(division_by_state), nan=-1)
    except TldpError as error:
        raise TldpError(
            f"{path}: {error}\nFor a log other than the auto-loan file, pass --market-column, --price and --sold"
        ) from error
    names = list(_US_CENSUS_DIVISIONS)
    return OfferLog(
        markets=CategoricalColumn(division_codes.astype(np.int64)[row_order], names, list(map(normalize_text, names))),
        level_counts=(0,) * covariates.shape[1],
        covariates=covariates[row_order],
        price=prices[row_order],
        outcome=outcomes[row_order],
        has_binary_outcome=True,
    )


def _argsort_dates(column: pl.Series) -> IntArray:
    text = column.cast(pl.String)
    dates = text.str.to_date("%m/%d/%Y", strict=False).fill_null(text.str.head(10).str.to_date("%F", strict=False))
    if invalid_values := text.filter(dates.is_null()).drop_nulls().head(1).to_list():
        raise TldpError(f"Apply_Date must be a date in month/day/year format, got {invalid_values[0]!r}")
    return np.argsort(dates.cast(pl.Float64).to_numpy(), kind="stable")
