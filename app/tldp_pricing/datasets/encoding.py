"""Converts the selected rows of a table to the arrays of `Observations`, and skips the invalid rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, OutcomeType
from tldp_pricing.config import Covariate, FileSource, Market
from tldp_pricing.config.conversion import compute_price_factor
from tldp_pricing.config.sources import DateOrder, Measure
from tldp_pricing.datasets.offer_columns import read_item_ids, read_local_times
from tldp_pricing.datasets.order_lists import could_be_order_list
from tldp_pricing.datasets.row_selection import MAX_EXAMPLE_LENGTH, RowSelection
from tldp_pricing.errors import TldpError
from tldp_pricing.schemas import MAX_AMOUNT
from tldp_pricing.source_items import fill_list_prices

_PRICE_BOUND_TOLERANCE = 2e-7
"""The relative tolerance of the price range check, for the rounding errors of `price_scale` and of 32-bit floats."""
_MISSING_COVARIATE_HINT = "add the missing values, or set optional = true on the covariate"
_MISSING_OUTCOME_HINT = "write 0 where nothing was sold"


@dataclass(frozen=True, kw_only=True)
class ColumnRoles:
    """The names of a table's columns other than covariates, and how their values are converted.

    Attributes:
        measure: What the `outcome` column contains.
        price_factor: Converts the table's prices and revenue to the market's currency and tax rate.
        cost_factor: Converts the table's costs to the market's currency, and adds the market's tax.
        sold_values: The values of the `outcome` column that mean a sale; empty if it contains sale flags.
        has_period_rows: Whether each row is declared to total a period.
        item_id: The columns that together identify an item.
        is_relative: Whether prices are relative to a list price, which is the item's typical price by default.
        timezone: The zone of the resulting local times, and of timestamps without a zone.
        set_namespace: Distinguishes the table's set ids from equal ones in another table.
    """

    price: str
    measure: Measure
    outcome: str
    cost: str | None = None
    price_factor: float = 1.0
    cost_factor: float = 1.0
    sold_values: tuple[str, ...] = ()
    has_period_rows: bool = False
    profit: str | None = None
    timestamp: str | None = None
    item_id: tuple[str, ...] = ()
    list_price: str | None = None
    set_id: str | None = None
    is_relative: bool = False
    timezone: str = "UTC"
    date_order: DateOrder | None = None
    set_namespace: str = ""

    @classmethod
    def from_source(cls, source: FileSource, market: Market | None = None) -> Self:
        """Return the roles that `source` configures. Without `market`, amounts are not adjusted for tax."""
        measure, outcome = source.measure
        return cls(
            price=source.price,
            measure=measure,
            outcome=outcome,
            cost=source.cost,
            price_factor=compute_price_factor(market, source) if market else source.price_scale,
            cost_factor=source.price_scale * (1 + (market.tax_rate if market else 0)),
            sold_values=source.sold_values,
            has_period_rows=source.row_type == "period",
            profit=source.profit,
            timestamp=source.timestamp,
            item_id=source.item_id,
            list_price=source.list_price,
            set_id=source.set_id,
            is_relative=bool(market.price.relative_to if market else source.item_id or source.list_price),
            timezone=market.timezone if market else "UTC",
            date_order=source.date_order,
            set_namespace=source.name,
        )

    @property
    def column_names(self) -> list[str]:
        """The names of all columns that have a role."""
        names = (self.price, self.outcome, self.cost, self.profit, self.timestamp, self.list_price, self.set_id)
        return [*filter(None, names), *self.item_id]


def read_observations(
    rows: RowSelection,
    roles: ColumnRoles,
    outcome_type: OutcomeType,
    price_bounds: tuple[float, float] | None = None,
    default_cost: float = 0.0,
) -> Observations:
    """Return one observation, without covariates, for each selected row; filter them with `rows.keep_mask`.

    Rows with an invalid value, or with a price outside `price_bounds`, are marked as skipped in `rows`.
    If `roles.is_relative`, the bounds are multiples of the list price.
    `default_cost` applies if `roles.cost` is None. Raises TldpError if a column is absent, if most rows are skipped,
    or if the rows could be a list of orders.
    """
    prices = _read_amounts(rows, roles.price, "add the missing prices") * roles.price_factor
    items = read_item_ids(rows, roles.item_id) if roles.item_id else None
    list_prices = _read_list_prices(rows, roles, prices, items.codes if items else None) if roles.is_relative else None
    if price_bounds:
        _skip_outside_range(rows, roles, prices if list_prices is None else prices / list_prices, price_bounds)
    elif outcome_type != "revenue":
        rows.skip_rows(prices <= 0, f"{roles.price} is not above 0", "select the column that has the offered price")
    costs = np.full(len(prices), default_cost)
    if roles.cost:
        costs = (
            _read_amounts(rows, roles.cost, "add the missing costs, or remove the source's cost") * roles.cost_factor
        )
        rows.skip_rows(costs < 0, f"{roles.cost} is below 0", "write costs as positive amounts")
    outcomes = _read_outcomes(rows, roles, outcome_type, prices)
    observations = Observations(
        np.empty((len(prices), 0)),
        prices,
        costs,
        outcomes,
        np.zeros(len(prices), np.bool_),
        item_key=items.compute_keys() if items else None,
        list_price=list_prices,
    )
    if roles.timestamp:
        local_times = read_local_times(rows, roles.timestamp, roles.timezone, roles.date_order)
        observations = replace(observations, local_time=local_times)
    if roles.set_id:
        set_ids = rows.read_ids((roles.set_id,))
        observations = replace(observations, set_key=set_ids.compute_keys(f"{roles.set_namespace}\0"))
    if roles.profit:
        # Like a cost, a profit excludes tax in the table and includes it in the observations.
        observations = replace(observations, profit=_read_amounts(rows, roles.profit, None) * roles.cost_factor)
    rows.require_majority_kept()
    if outcome_type != "purchase" and not roles.has_period_rows:
        _reject_order_list(rows, roles)
    return observations


def _read_list_prices(
    rows: RowSelection, roles: ColumnRoles, prices: FloatArray, item_codes: IntArray | None
) -> FloatArray:
    list_prices = None
    if roles.list_price:
        list_prices = _read_amounts(rows, roles.list_price, None) * roles.price_factor
        # Exports write 0 for an item that has no list price.
        list_prices[list_prices <= 0] = np.nan
        rows.warn_if_frequent(
            np.isnan(list_prices), f"{roles.list_price} is blank or 0, so the item's typical one is used"
        )
    list_prices = fill_list_prices(list_prices, prices, item_codes)
    rows.skip_rows(
        np.isnan(list_prices), f"{roles.price} is not above 0", "select the column that has the offered price"
    )
    return list_prices


def _skip_outside_range(
    rows: RowSelection, roles: ColumnRoles, values: FloatArray, bounds: tuple[float, float]
) -> None:
    min_value, max_value = bounds
    reason = f"{roles.price} is outside the market's range of {min_value:.15g} to {max_value:.15g}"
    hint = "widen the range, or set price_scale for another currency or unit"
    if roles.is_relative:
        reason += f" times {roles.list_price or 'the typical price'}"
        hint = "widen the range, or check the source's item_id and list_price"
    rows.skip_rows(
        (values < min_value - abs(min_value) * _PRICE_BOUND_TOLERANCE)
        | (values > max_value + abs(max_value) * _PRICE_BOUND_TOLERANCE),
        reason,
        hint,
    )


def _reject_order_list(rows: RowSelection, roles: ColumnRoles) -> None:
    quantities = rows.table.parse_numbers(roles.outcome)
    with np.errstate(all="ignore"):
        if roles.measure == "revenue":
            quantities = quantities / rows.table.parse_numbers(roles.price)
        if could_be_order_list(quantities, rows.kept_indices):
            raise TldpError(
                f"the rows look like a list of orders: column {roles.outcome!r} implies small whole quantities and "
                "practically no zeros. Demand cannot be estimated from orders alone: add the offers that sold "
                'nothing, or total the sales per period and price. If each row is such a total, set row_type = "period"'
            )


def _read_amounts(rows: RowSelection, column_name: str, missing_hint: str | None) -> FloatArray:
    values = rows.read_numbers(column_name, missing_hint)
    rows.skip_rows(np.abs(values) > MAX_AMOUNT, f"{column_name} is beyond {MAX_AMOUNT:g}", "select another column")
    # A value such as 1e-300 is 0 in any currency, and would cause an overflow as a divisor.
    return np.where(np.abs(values) < 1 / MAX_AMOUNT, 0.0, values.clip(-MAX_AMOUNT, MAX_AMOUNT))


def _read_outcomes(rows: RowSelection, roles: ColumnRoles, outcome_type: OutcomeType, prices: FloatArray) -> FloatArray:
    if roles.sold_values:
        return _match_sold_values(rows, roles)
    if roles.measure == "sold":
        return rows.read_sold_flags(roles.outcome, _MISSING_OUTCOME_HINT)
    amounts = _read_amounts(rows, roles.outcome, _MISSING_OUTCOME_HINT)
    if roles.measure == "revenue":
        amounts = amounts * roles.price_factor
    if outcome_type == "revenue":
        return amounts
    rows.skip_rows(amounts < 0, f"{roles.outcome} is below 0", "subtract each refund from its original sale")
    if outcome_type == "purchase":
        return (amounts > 0).astype(np.float64)
    return amounts if roles.measure == "units" else amounts / np.where(rows.keep_mask, prices, 1.0)


def _match_sold_values(rows: RowSelection, roles: ColumnRoles) -> FloatArray:
    """Return 1 where the outcome is in `sold_values`. Any other cell, even an empty one, is a declined offer."""
    is_sale = rows.table.match_rows(roles.outcome, roles.sold_values)
    for value in roles.sold_values:
        if not rows.table.match_rows(roles.outcome, [value]).any():
            message = f"sold: {rows.table.format_unmatched_value(roles.outcome, value)}"
            if not is_sale.any():
                raise TldpError(message)
            rows.warnings.append(message)
    return is_sale[rows.row_indices].astype(np.float64)


def encode_covariates(
    rows: RowSelection,
    covariates: Mapping[str, Covariate],
    column_names: Mapping[str, str] | None = None,
    declared_names: Collection[str] = (),
    money_factor: float = 1.0,
) -> FloatArray:
    """Return the matrix of the resolved `covariates`, one row per selected row, as `CovariateEncoder` encodes them.

    `column_names` maps a covariate to a column with another name. A covariate without a column is NaN. Rows with an
    invalid number or a missing required value are marked as skipped in `rows`. Money covariates are multiplied by
    `money_factor`.

    Raises TldpError if a required covariate in `declared_names`, which are those whose levels the user declared,
    has no value that matches a level.
    """
    columns = np.full((len(covariates), len(rows.row_indices)), np.nan)
    for index, (name, covariate) in enumerate(covariates.items()):
        column_name = (column_names or {}).get(name, name)
        if not rows.table.has_column(column_name):
            continue
        if covariate.kind == "number":
            columns[index] = _encode_numbers(rows, column_name, covariate, money_factor)
        else:
            columns[index] = _encode_levels(rows, column_name, covariate, is_declared=name in declared_names)
    return np.ascontiguousarray(columns.T)


def _encode_numbers(rows: RowSelection, column_name: str, covariate: Covariate, money_factor: float) -> FloatArray:
    min_value, max_value = covariate.bounds
    values = rows.read_numbers(column_name, None if covariate.optional else _MISSING_COVARIATE_HINT)
    if covariate.is_money:
        values = values * money_factor
    rows.warn_if_frequent(
        (values < min_value) | (values > max_value),
        f"{column_name} is clamped to its range, {min_value:g} to {max_value:g}",
    )
    scaled_values = values.clip(min_value, max_value)
    scaled_values -= min_value
    scaled_values /= max_value - min_value
    return scaled_values


def _encode_levels(rows: RowSelection, column_name: str, covariate: Covariate, *, is_declared: bool) -> FloatArray:
    column = rows.table.parse_categories(column_name).select_rows(rows.row_indices)
    encoded = column.map_levels(covariate.get_level_codes())
    is_missing = column.codes < 0
    rows.warn_if_frequent(
        np.isnan(encoded) & ~is_missing, f"{column_name} has an unknown level and is treated as missing"
    )
    if not covariate.optional:
        rows.skip_rows(is_missing, f"{column_name} is blank", _MISSING_COVARIATE_HINT)
        if is_declared and rows.keep_mask.any() and np.isnan(encoded).all():
            example = column.levels[column.codes[rows.keep_mask][0]][:MAX_EXAMPLE_LENGTH]
            raise TldpError(
                f"column {column_name!r} has values such as {example!r}, and none is a level of the covariate; "
                "add them to its levels, or set optional = true on it"
            )
    return encoded
