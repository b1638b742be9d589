"""Finds each row's optimal price with the service's optimizer, jointly within a choice set."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.objective_policy import ObjectivePolicy
from tldp_core.policies.refit import RefitState
from tldp_core.policies.set_pricing import SetShape, select_set_prices
from tldp_core.price_grid import create_step_grid
from tldp_core.pricing.choice_sets import find_ceiling_indices
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_pricing.config.prices import MAX_STEP_COUNT, MIN_STEP
from tldp_pricing.demand_model.encoder import EncodedFrame
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.demand_model.fitted_state import FittedState
from tldp_pricing.schemas import MAX_AMOUNT, MAX_SET_SIZE

_RANGE_TOLERANCE = 1e-14
"""The relative rounding error of a multiple of a list price."""
_SET_CHUNK_ROWS = 2_000
"""Bounds the memory of joint pricing, which is quadratic in each row's candidate prices."""


class PriceConstraints(NamedTuple):
    """Each row's unit cost and price bounds, and the other arguments of `DemandModel.optimize_price`."""

    cost: FloatArray
    min_price: FloatArray
    max_price: FloatArray
    step: float | None
    min_price_ratio: float | None


class _DecimalGrid(NamedTuple):
    """The prices `origin + index * step`, for every integer index."""

    origin: float
    step: float

    def get_prices(self, indices: FloatArray | IntArray) -> FloatArray:
        decimal_places = max(-int(Decimal(repr(value)).as_tuple().exponent) for value in self)
        return np.round(self.origin + indices * self.step, max(decimal_places, 0))

    def find_floor_indices(self, prices: FloatArray) -> FloatArray:
        nearest = np.rint((prices - self.origin) / self.step)
        return np.asarray(nearest - (self.get_prices(nearest) > prices))

    def find_ceiling_indices(self, prices: FloatArray) -> FloatArray:
        floor = self.find_floor_indices(prices)
        return np.asarray(floor + (self.get_prices(floor) < prices))


@dataclass(frozen=True)
class PriceSearch:
    """The requests for the prices of a frame's rows. `create_price_search` builds it.

    Attributes:
        config: Its `price_grid` has the same indices as `grid`.
        batch: One request per row, with the objective of price minus cost.
    """

    state: FittedState
    encoded: EncodedFrame
    grid: _DecimalGrid
    config: PolicyConfig
    batch: PricingBatch
    min_price_ratio: float

    def select_single_prices(self, batch: PricingBatch) -> PriceDecision:
        """Return the optimal price of each request of `batch`, as if it were in no choice set."""
        return self._create_policy().select_optimal_prices(self._apply_sale_value(batch))

    def find_price_indices(self) -> IntArray:
        """Return the index into `grid` of each row's optimal price."""
        indices = self.select_single_prices(self.batch).optimal_index
        for set_rows in self._iterate_sets():
            batch = self._apply_sale_value(self.batch.select_rows(set_rows.ravel()))
            batch = batch._replace(min_index=self._order_lower_bounds(set_rows).ravel())
            shape = SetShape(set_rows.shape[1], self.min_price_ratio)
            decision = select_set_prices(self._create_policy(), self.config.price_grid, batch, shape)
            indices[set_rows.ravel()] = decision.optimal_index
        return indices

    def _create_policy(self) -> ObjectivePolicy:
        return ObjectivePolicy(self.config, self.state.estimator, RefitState(self.state.support, np.empty(0), np.inf))

    def _apply_sale_value(self, batch: PricingBatch) -> PricingBatch:
        if (sale_value := self.state.sale_value) is None:
            return batch
        return batch._replace(objective=sale_value.adjust_objective(batch.offers, batch.objective))

    def _iterate_sets(self) -> Iterator[IntArray]:
        """Yield the row indices of choice sets of one size, with the shape (sets, items), in the frame's order."""
        if (codes := self.encoded.set_codes) is None:
            return
        sizes = np.where(codes < 0, 1, np.bincount(codes + 1)[codes + 1])
        reason = f"more than {MAX_SET_SIZE} rows have this {self.state.metadata.roles.set_id}"
        self.encoded.rows.skip_rows(sizes > MAX_SET_SIZE, reason, "give each page of offers its own set id")
        order = np.argsort(codes, kind="stable")
        for size in np.unique(sizes[sizes > 1]):
            set_rows = order[sizes[order] == size].reshape(-1, size)
            yield from np.array_split(set_rows, 1 + set_rows.size // _SET_CHUNK_ROWS)

    def _order_lower_bounds(self, set_rows: IntArray) -> IntArray:
        """Return the lowest price indices of `set_rows` that are in order. Raises InvalidInputError if none are."""
        grid, min_index = self.config.price_grid, self.batch.min_index[set_rows]
        for item in range(1, set_rows.shape[1] if self.min_price_ratio else 0):
            lowest = find_ceiling_indices(grid, self.min_price_ratio * grid.get_prices(min_index[:, item - 1]))
            min_index[:, item] = np.maximum(min_index[:, item], lowest)
        if len(infeasible_rows := set_rows[min_index > self.batch.max_index[set_rows]]):
            self.encoded.rows.raise_row_error(
                int(infeasible_rows[0]),
                f"no allowed price is at least min_price_ratio={self.min_price_ratio:g} times an allowed price of the "
                "preceding row of its set; lower the ratio, or sort each set by ascending price",
            )
        return min_index


def create_price_search(state: FittedState, encoded: EncodedFrame, constraints: PriceConstraints) -> PriceSearch:
    """Return the search under `constraints`. Raises InvalidInputError if they are invalid, or leave a row no price."""
    metadata, offers, row_count = state.metadata, encoded.offers, encoded.rows.row_count
    _validate_constraints(state, encoded, constraints)
    units = np.ones(row_count) if offers.list_price is None else offers.list_price
    observed_range = np.outer(metadata.price_range, units)
    # The grid also covers the reference rows, which an explanation prices.
    reference_units = state.reference_rows.list_price
    all_prices = np.outer(metadata.price_range, np.append(units, 1.0 if reference_units is None else reference_units))
    grid = _create_grid(state, constraints.step, all_prices)
    min_index, max_index = _find_index_ranges(state, encoded, constraints, grid, observed_range)
    size = int(grid.find_floor_indices(all_prices.max(keepdims=True)).item()) + 2
    config = PolicyConfig(
        metadata.outcome_type,
        create_step_grid(grid.origin, grid.step, size),
        metadata.spec.level_counts,
        relative_bounds=metadata.price_range if metadata.roles.is_relative else None,
        explores=False,
    )
    objective, random_key = create_profit_objective(constraints.cost), np.zeros(row_count, np.uint64)
    batch = PricingBatch(offers.covariates, objective, min_index, max_index, random_key, *offers[1:])
    return PriceSearch(state, encoded, grid, config, batch, float(constraints.min_price_ratio or 0))


def _validate_constraints(state: FittedState, encoded: EncodedFrame, constraints: PriceConstraints) -> None:
    roles, rows = state.metadata.roles, encoded.rows
    if state.metadata.outcome_type == "revenue":
        hint = "the revenue is not a whole number of units; fit with units or sold to use a cost"
        rows.skip_rows(constraints.cost != 0, "cost does not apply to the outcome type 'revenue'", hint)
    if state.sale_value and not roles.cost:
        hint = "fit with a cost column too, or pass min_price"
        rows.skip_rows(constraints.cost != 0, f"cost would count twice, because {roles.profit!r} includes it", hint)
    if (ratio := constraints.min_price_ratio) is None:
        return
    if encoded.set_codes is None:
        raise InvalidInputError("min_price_ratio applies to choice sets; set set_id and call fit")
    if not isinstance(ratio, int | float | np.number) or not 0 < ratio <= MAX_AMOUNT:
        raise InvalidInputError(f"min_price_ratio must be a number above 0, such as 1.1, got {ratio!r}")


def _create_grid(state: FittedState, step: float | None, prices: FloatArray) -> _DecimalGrid:
    """Return the grid whose origin is its lowest price within the range of `prices`."""
    grid = _DecimalGrid(state.metadata.price_origin, state.metadata.price_step)
    if step is not None:
        min_step = max(MIN_STEP, float(np.abs(prices).max()) / MAX_STEP_COUNT)
        if not isinstance(step, int | float | np.number) or not min_step <= step <= MAX_AMOUNT:
            raise InvalidInputError(f"step must be a number from {min_step:g} to {MAX_AMOUNT:g}, got {step!r}")
        grid = _DecimalGrid(0.0, float(step))
    lowest = prices.min(keepdims=True)
    return grid._replace(
        origin=grid.get_prices(grid.find_ceiling_indices(lowest - _RANGE_TOLERANCE * abs(lowest))).item()
    )


def _find_index_ranges(
    state: FittedState,
    encoded: EncodedFrame,
    constraints: PriceConstraints,
    grid: _DecimalGrid,
    observed_range: FloatArray,
) -> tuple[IntArray, IntArray]:
    observed_min, observed_max = observed_range
    min_price = np.maximum(constraints.min_price, observed_min - _RANGE_TOLERANCE * np.abs(observed_min))
    max_price = np.minimum(constraints.max_price, observed_max + _RANGE_TOLERANCE * np.abs(observed_max))
    if state.metadata.outcome_type != "revenue":
        min_price = np.maximum(min_price, constraints.cost)
    min_index, max_index = grid.find_ceiling_indices(min_price), grid.find_floor_indices(max_price)
    if (is_infeasible := min_index > max_index).any():
        row = is_infeasible.argmax()
        limits = {name: getattr(constraints, name)[row] for name in ("cost", "min_price", "max_price")}
        settings = "".join(f"{name}={value:g}, " for name, value in limits.items() if np.isfinite(value))
        hint = f"the observed prices are {observed_min[row]:g} to {observed_max[row]:g}"
        encoded.rows.skip_rows(is_infeasible, f"no price is allowed with {settings}step={grid.step:g}", hint)
    return min_index.astype(np.int64), max_index.astype(np.int64)
