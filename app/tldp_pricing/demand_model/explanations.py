"""Attributes optimal prices, and the gap between groups of rows, to the inputs of the model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.explanation.groups import compare_groups
from tldp_core.explanation.summary import OFFER_INPUT_NAMES, PriceSummary, summarize_prices
from tldp_core.random import sample_row_indices
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.demand_model.frame_conversion import Frame, create_frame_like
from tldp_pricing.demand_model.input_rows import InputRows
from tldp_pricing.demand_model.prediction import PricedOffers
from tldp_pricing.demand_model.price_search import PriceSearch
from tldp_pricing.monitoring.value_groups import MAX_GROUPS, group_values


class PriceExplanation(NamedTuple):
    """Each row's `price` is `mean_price` plus its row of `contributions`, a frame with one column per cause."""

    price: FloatArray
    mean_price: float
    contributions: Frame


class PriceAudit(NamedTuple):
    """A comparison of the optimal prices of groups of rows.

    Attributes:
        groups: A frame with each group's `value`, `row_count`, `mean_price` and `mean_demand` at its prices.
        highest_group: The `value` of the group with the highest mean price. Small groups are not compared.
        lowest_group: The same for the lowest mean price.
        gap: The difference between those two mean prices.
        contributions: The causes of `gap`, which sum to it, largest magnitude first.
    """

    groups: Frame
    highest_group: str | None
    lowest_group: str | None
    gap: float
    contributions: dict[str, float]


def explain_prices(search: PriceSearch) -> tuple[FloatArray, float, dict[str, FloatArray]]:
    """Return the fields of `PriceExplanation`, with the contributions by name."""
    metadata, batch, set_codes = search.state.metadata, search.batch, search.encoded.set_codes
    if not search.encoded.rows.row_count:
        raise InvalidInputError("frame has no rows; pass at least one row")
    summary, indices = _summarize_search(search), search.find_price_indices()
    prices = search.grid.get_prices(indices)
    values = summary.compute_contributions(batch.offers, batch.objective.unit_cost)
    contributions = dict(zip(OFFER_INPUT_NAMES, values[:, len(metadata.covariates) :].T, strict=True))
    single_indices = indices if set_codes is None else search.select_single_prices(batch).optimal_index
    single_prices = search.grid.get_prices(single_indices)
    remainder = single_prices - summary.mean_price - values.sum(axis=1)
    # A price at a bound could not follow the summary's estimate.
    is_at_bound = single_indices == np.where(remainder < 0, batch.max_index, batch.min_index)
    contributions |= {
        "item_id" if metadata.roles.item_id else "other": np.where(is_at_bound, 0.0, remainder),
        "rules": np.where(is_at_bound, remainder, 0.0),
        "choice_set": prices - single_prices,
    }
    is_absent = {
        "list_price": not metadata.roles.is_relative,
        "time": not search.state.calendar_effects,
        "choice_set": set_codes is None,
    }
    contributions = {name: column for name, column in contributions.items() if not is_absent.get(name)}
    names = [f"{name} (covariate)" if name in contributions else name for name in metadata.covariates]
    return prices, summary.mean_price, dict(zip(names, values.T, strict=False)) | contributions


def _summarize_search(search: PriceSearch) -> PriceSummary:
    """Return the summary over the reference rows. If they have no cost column, they get a sample of the frame's."""
    customers, batch = search.state.reference_rows, search.batch
    if not search.state.metadata.roles.cost:
        costs = batch.objective.unit_cost / (1.0 if batch.list_price is None else batch.list_price)
        costs = np.resize(costs[sample_row_indices(len(costs), len(customers))], len(customers))
        customers = replace(customers, cost=costs * (1.0 if customers.list_price is None else customers.list_price))
    return summarize_prices(search.select_single_prices, search.config, customers)


def audit_prices(search: PriceSearch, frame: Frame, group_by: str) -> PriceAudit:
    """Compare the rows of `frame`, which `search` prices, by the column `group_by`."""
    encoded = search.encoded
    row_groups, ordered_groups = group_values(_read_group_values(encoded.rows, group_by))
    groups = list(filter(set(row_groups).__contains__, ordered_groups))
    if len(groups) > MAX_GROUPS:
        raise InvalidInputError(
            f"group_by: {group_by!r} has {len(groups):,} distinct values; the limit is {MAX_GROUPS}"
        )
    prices, _, contributions = explain_prices(search)
    group_indices = {group: index for index, group in enumerate(groups)}
    comparison = compare_groups(
        np.array([group_indices[group] for group in row_groups]),
        prices,
        PricedOffers(search.state.estimator, encoded.offers, prices, encoded.set_codes).predict_means(),
        np.column_stack(list(contributions.values())),
    )
    columns = {
        "value": groups,
        "row_count": comparison.row_counts,
        "mean_price": comparison.mean_prices,
        "mean_demand": comparison.sale_rates,
    }
    highest, lowest = comparison.highest_group, comparison.lowest_group
    gaps = zip(contributions, comparison.gap_contributions.tolist(), strict=True)
    return PriceAudit(
        groups=create_frame_like(frame, columns),
        highest_group=groups[highest],
        lowest_group=groups[lowest],
        gap=float(comparison.mean_prices[highest] - comparison.mean_prices[lowest]),
        contributions=dict(sorted(gaps, key=lambda entry: -abs(entry[1]))),
    )


def _read_group_values(rows: InputRows, column_name: str) -> list[Any]:
    """Return the column's numbers or its levels, which ignore case as a covariate's do, with None for a blank."""
    if (column := rows.table.get_column(column_name)).dtype.is_numeric():
        return (column.fill_nan(None) if column.dtype.is_float() else column).to_list()
    codes, levels, _ = rows.table.parse_categories(column_name)
    return [levels[code] if code >= 0 else None for code in codes.tolist()]
