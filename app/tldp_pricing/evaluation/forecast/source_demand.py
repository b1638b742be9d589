"""One source's fitted demand, tabulated for a sample of its customers, with the standard errors of that fit."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, Source
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.pricing.objective import compute_unit_value, create_profit_objective
from tldp_core.random import sample_row_indices
from tldp_pricing.config import Market
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.forecast.customers import CustomerSample, move_to_launch, sample_customers
from tldp_pricing.evaluation.forecast.inputs import ForecastInputs, LaunchPeriod
from tldp_pricing.evaluation.outcome_noise import OutcomeNoise
from tldp_pricing.evaluation.replay.features import build_features
from tldp_pricing.evaluation.replay.folds import assign_folds
from tldp_pricing.evaluation.replay.logging_policy import fit_logging_policy

MAX_SENSITIVITY_ERROR = 0.5
"""The standard error of the log price sensitivity of a source whose prices never varied."""
_MAX_SEGMENT_ERROR = 0.1
_MAX_ANALYSIS_ROWS = 10_000
_NODE_COUNT = 96
_AXIS_PADDING = 0.4
"""The table extends this far beyond the market's prices, except for revenue, whose curves do not extrapolate."""
_MIN_AXIS_WIDTH = 1e-6
_DERIVATIVE_STEP = 0.03


class PriceAxis(NamedTuple):
    """Maps a price to a position: its logarithm or, if a price can be 0 or less, a fraction of `linear_scale`.

    In a catalogue, the price is first divided by its row's list price.
    """

    is_relative: bool
    linear_scale: float | None
    min_position: float
    max_position: float

    @classmethod
    def from_market(cls, market: Market) -> Self:
        """Return the axis that spans the prices of `market`."""
        lowest, highest = market.price.relative_bounds or market.price.bounds
        linear_scale = None if lowest > 0 else highest - lowest or 1.0
        start, stop = (bound / linear_scale if linear_scale else float(np.log(bound)) for bound in (lowest, highest))
        padding = _MIN_AXIS_WIDTH if market.outcome == "revenue" else _AXIS_PADDING
        return cls(bool(market.price.relative_to), linear_scale, start - padding, stop + padding)

    def get_price_units(self, rows: Observations) -> FloatArray:
        """Return the amount by which each row's prices are divided."""
        return rows.list_price if self.is_relative and rows.list_price is not None else np.ones(len(rows))

    def to_positions(self, relative_prices: FloatArray) -> FloatArray:
        """Return the position of each of `relative_prices`."""
        return relative_prices / self.linear_scale if self.linear_scale else np.log(relative_prices)

    def to_prices(self, positions: FloatArray) -> FloatArray:
        """Invert `to_positions`."""
        return positions * self.linear_scale if self.linear_scale else np.exp(positions)


@dataclass(frozen=True)
class SourceDemand:
    """The demand of the `customers` of `source`, according to a model of that source alone.

    Attributes:
        table: The expected outcome of each row, if it were offered alone, at evenly spaced positions of `axis`.
        residual_profit: The mean reported profit per customer that the units sold do not explain, such as a fee.
        residual_variance: The variance of that profit, such as that of defaults.
        mean_position: The mean position of the source's prices, around which a change of sensitivity pivots.
        position_range: The lowest and highest position of the source's prices.
        volume_error: The relative standard error of the total demand.
        sensitivity_error: The standard error of the log price sensitivity.
        segment_error: The standard error of one customer's log valuation that the covariates' effects cause.
    """

    source: Source
    customers: CustomerSample
    axis: PriceAxis
    table: FloatArray
    noise: OutcomeNoise
    residual_profit: float
    residual_variance: float
    mean_position: float
    position_range: tuple[float, float]
    volume_error: float
    sensitivity_error: float
    segment_error: float

    def compute_positions(self, prices: FloatArray, indices: IntArray | slice = slice(None)) -> FloatArray:
        """Return the positions of `prices`, whose last axis is that of the customers at `indices`."""
        return self.axis.to_positions(prices / self.axis.get_price_units(self.customers.rows)[indices])

    def interpolate_demand(self, positions: FloatArray, indices: IntArray | slice = slice(None)) -> FloatArray:
        """Return the expected outcome at `positions`, whose last axis is that of the customers at `indices`."""
        spacing = (self.axis.max_position - self.axis.min_position) / (_NODE_COUNT - 1)
        coordinates = ((positions - self.axis.min_position) / spacing).clip(0, _NODE_COUNT - 1)
        nodes = np.minimum(coordinates.astype(np.int64), _NODE_COUNT - 2)
        flat_indices = nodes + _NODE_COUNT * np.arange(len(self.table))[indices]
        lower_values = self.table.take(flat_indices)
        return np.asarray(lower_values + (coordinates - nodes) * (self.table.take(flat_indices + 1) - lower_values))


def tabulate_demand(
    inputs: ForecastInputs,
    source: Source,
    model: ObjectivePolicy,
    period: LaunchPeriod | None,
    rng: np.random.Generator,
) -> SourceDemand:
    """Return the demand that `model`, which was fitted to `source`, predicts during `period`.

    Raises TldpError if the market allows no price for any of the source's customers.
    """
    market, axis = inputs.market, PriceAxis.from_market(inputs.market)
    sets = ChoiceSets.from_rows(source.observations)
    indices, sets = sets.select_sets(sample_row_indices(len(sets), _MAX_ANALYSIS_ROWS * len(sets) // sets.row_count))
    rows, sampling_fraction = source.observations.select_rows(indices), len(indices) / len(source.observations)
    if market.outcome == "revenue" and rows.profit is not None:  # The model then predicts the reported profit.
        rows = replace(rows, outcome=np.where(np.isnan(rows.profit), rows.outcome, rows.profit), profit=None)
    price_units, profit_residuals = (
        axis.get_price_units(rows),
        sets.sum_by_set(_compute_profit_residuals(market, model, rows)),
    )
    positions = axis.to_positions(rows.price / price_units)
    stencil = axis.to_prices(positions[:, None] + _DERIVATIVE_STEP * np.array([-1, 0, 1])) * price_units[:, None]
    lower_means, solo_means, upper_means = model.predict_demand(rows.offers, stencil).T
    means = sets.compute_probabilities(solo_means)
    noise = OutcomeNoise.fit(market.outcome, rows.outcome, means)
    derivatives, variances = (upper_means - lower_means) / (2 * _DERIVATIVE_STEP), noise.compute_variances(solo_means)
    # Each row's Fisher information about a shift of its position. The model omits a row if its rival sold.
    information = derivatives**2 / np.where(variances > 0, variances, np.inf) / sampling_fraction
    information[sets.find_rival_sales(rows.outcome)] = 0
    sensitivity_information = information @ _compute_price_residuals(market, rows, sets, positions) ** 2
    segment_information = information.sum() / max(len(market.covariates), 1)
    value_units = np.ones(len(rows)) if market.outcome == "revenue" else price_units
    sizes = np.abs(means) * value_units

    if rows.local_time is not None and np.isfinite(rows.local_time).any():
        set_times = move_to_launch(rows.local_time[sets.offsets[:-1]], _find_history_end(inputs), period, rng)
        rows = replace(rows, local_time=sets.repeat_by_row(set_times))
    limit_values = {name: values[indices] for name, values in inputs.limit_values.get(source.name, {}).items()}
    customers = sample_customers(market, model, rows, limit_values, sizes)
    if not len(customers.rows):
        raise TldpError(
            f"source {source.name!r}: the cost of every row is above the highest price of market "
            f"{inputs.market_name!r}; check the source's cost and price_scale"
        )
    node_prices = axis.to_prices(np.linspace(axis.min_position, axis.max_position, _NODE_COUNT))
    table = model.predict_demand(customers.rows.offers, np.outer(axis.get_price_units(customers.rows), node_prices))
    set_residuals = sets.sum_by_set(noise.residuals * value_units)
    volume_error = np.linalg.norm(set_residuals) * sampling_fraction**0.5 / (sizes.sum() or 1.0)
    return SourceDemand(
        source=source,
        customers=customers,
        axis=axis,
        table=np.ascontiguousarray(table),
        noise=noise,
        residual_profit=float(profit_residuals.mean()),
        residual_variance=float(profit_residuals.var()),
        mean_position=float(positions.mean()),
        position_range=(float(positions.min()), float(positions.max())),
        volume_error=min(float(volume_error), 1.0),
        sensitivity_error=float(sensitivity_information + MAX_SENSITIVITY_ERROR**-2) ** -0.5,
        segment_error=float(segment_information + _MAX_SEGMENT_ERROR**-2) ** -0.5,
    )


def _compute_profit_residuals(market: Market, model: ObjectivePolicy, rows: Observations) -> FloatArray:
    if rows.profit is None:
        return np.zeros(len(rows))
    unit_profit = model.predict_profit_objective(rows.offers, create_profit_objective(rows.cost))
    residuals = rows.profit - rows.outcome * compute_unit_value(rows.price, *unit_profit)
    return np.asarray(np.nan_to_num(residuals) / (1 + market.tax_rate))


def _compute_price_residuals(market: Market, rows: Observations, sets: ChoiceSets, positions: FloatArray) -> FloatArray:
    """Return the part of `positions` that the rows' other columns do not explain, which identifies the sensitivity."""
    folds = assign_folds(positions, sets, 0, rows.item_key)
    features, level_counts = build_features(
        replace(rows, price=positions), market.to_policy_config().level_counts, folds
    )
    return positions - fit_logging_policy(features, level_counts, positions, folds, sets).expected_price


def _find_history_end(inputs: ForecastInputs) -> float:
    columns = [source.observations.local_time for source in inputs.sources]
    return float(np.nanmax(np.concatenate([column for column in columns if column is not None])))
