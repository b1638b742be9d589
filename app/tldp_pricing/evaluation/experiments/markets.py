"""The markets of `tldp simulate`: built in, or defined by a user's Python file."""

import runpy
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from scipy.special import expit

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations, OutcomeType
from tldp_core.price_grid import PriceGrid, create_step_grid
from tldp_pricing.errors import TldpError, format_suggestion
from tldp_pricing.evaluation.experiments.scenarios import SCENARIOS, Scenario, sample_source_covariates

DemandFunction = Callable[[FloatArray, FloatArray], Any]
CovariateSampler = Callable[[Generator, int], Any]
NonNegativeFloat = Annotated[float, Field(ge=0)]

_MAX_COVARIATE_COUNT = 50
_MAX_PRICE_STEPS = 100_000_000
_STEP_TOLERANCE = 1e-9
"""Added to a step count before truncation, so that rounding error does not drop the maximum price."""
_DEMAND_BOUNDS = {"purchase": (0, 1), "units": (0, 1e12), "revenue": (-np.inf, np.inf)}


class MarketSpec(BaseModel):
    """The global names that a market file may define. They are public; `examples/demand.py` documents each."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    demand: DemandFunction
    PRICES: tuple[NonNegativeFloat, NonNegativeFloat, Annotated[float, Field(gt=0)]]
    COVARIATES: Annotated[int, Field(ge=0, le=_MAX_COVARIATE_COUNT)] = 0
    OUTCOME: OutcomeType = "purchase"
    COST: NonNegativeFloat = 0.0
    customers: CovariateSampler | None = None
    outcomes: Callable[[Generator, FloatArray], Any] | None = None
    past_demand: DemandFunction | None = None
    past_customers: CovariateSampler | None = None
    past_prices: Callable[[Generator, FloatArray], Any] | None = None


@dataclass(frozen=True)
class SimulatedMarket:
    """Calls the functions of `spec`. Each method raises TldpError if a function raises or returns an invalid array."""

    name: str
    spec: MarketSpec

    @property
    def price_grid(self) -> PriceGrid:
        min_price, max_price, step = self.spec.PRICES
        return create_step_grid(min_price, step, int((max_price - min_price) / step + _STEP_TOLERANCE) + 1)

    def sample_covariates(self, rng: Generator, row_count: int, *, is_history: bool = False) -> FloatArray:
        """Return `row_count` rows of covariates in [0, 1], from the historical market if `is_history`."""
        function_name = "past_customers" if is_history and self.spec.past_customers else "customers"
        shape = (row_count, self.spec.COVARIATES)
        if getattr(self.spec, function_name) is None:
            return rng.random(shape)
        return self._call_function(function_name, rng, row_count, shape=shape, bounds=(0, 1))

    def compute_demand(self, covariates: FloatArray, prices: FloatArray, *, is_history: bool = False) -> FloatArray:
        """Return the expected outcome of each row at its price, in the historical market if `is_history`."""
        function_name = "past_demand" if is_history and self.spec.past_demand else "demand"
        bounds = _DEMAND_BOUNDS[self.spec.OUTCOME]
        return self._call_function(function_name, covariates, prices, shape=prices.shape, bounds=bounds)

    def compute_profit(self, covariates: FloatArray, prices: FloatArray) -> FloatArray:
        """Return the expected profit of each row at its price or, for `revenue`, the expected revenue."""
        unit_margins = 1 if self.spec.OUTCOME == "revenue" else prices - self.spec.COST
        return self.compute_demand(covariates, prices) * unit_margins

    def sample_outcomes(self, rng: Generator, means: FloatArray) -> FloatArray:
        """Return one random outcome for each expected outcome in `means`."""
        if self.spec.outcomes:
            return self._call_function("outcomes", rng, means, shape=means.shape, bounds=(-np.inf, np.inf))
        if self.spec.OUTCOME == "purchase":
            return (rng.random(len(means)) < means).astype(np.float64)
        return rng.poisson(means).astype(np.float64) if self.spec.OUTCOME == "units" else means

    def sample_history(self, rng: Generator, row_count: int) -> Observations:
        """Return `row_count` observations of the historical market."""
        covariates = self.sample_covariates(rng, row_count, is_history=True)
        prices = self.price_grid.get_prices(rng.integers(self.price_grid.size, size=row_count))
        if self.spec.past_prices:
            prices = self._call_function("past_prices", rng, covariates, shape=(row_count,), bounds=(0, np.inf))
        outcomes = self.sample_outcomes(rng, self.compute_demand(covariates, prices, is_history=True))
        unit_costs = np.full(row_count, self.spec.COST)
        return Observations(covariates, prices, unit_costs, outcomes, np.zeros(row_count, np.bool_))

    def _call_function(
        self, function_name: str, *arguments: Any, shape: tuple[int, ...], bounds: tuple[float, float]
    ) -> FloatArray:
        try:
            values = np.array(getattr(self.spec, function_name)(*arguments), np.float64, order="C")
        except Exception as error:
            raise _wrap_user_error(self.name, error) from None
        if values.shape != shape:
            raise TldpError(f"{self.name}: {function_name} must return an array of shape {shape}, got {values.shape}")
        is_valid = np.isfinite(values) & (values >= bounds[0]) & (values <= bounds[1])
        if not is_valid.all():
            raise TldpError(
                f"{self.name}: {function_name} must return finite values from {bounds[0]} to {bounds[1]}, "
                f"got {values[~is_valid][0]:g}"
            )
        return values


def _wrap_user_error(filename: str, error: Exception) -> TldpError:
    """Return a TldpError that names the last line of `filename` in the traceback of `error`."""
    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    location = f"{filename}, line {line_numbers[-1]}" if line_numbers else filename
    return TldpError(f"{location}: {type(error).__name__}: {error}")


def _compute_subscription_demand(
    covariates: FloatArray, prices: FloatArray, valuation_factor: float = 1.0
) -> FloatArray:
    valuations = valuation_factor * (14 + 22 * covariates[:, 0] + 12 * covariates[:, 1] * (covariates[:, 2] > 0.5))
    purchase_probabilities: FloatArray = 0.7 * expit((valuations - prices) / (0.15 * valuations))
    return purchase_probabilities


def _compute_grocery_demand(covariates: FloatArray, prices: FloatArray) -> FloatArray:
    return (2 + 6 * covariates[:, 0]) * np.exp(-(prices - 2) * (0.35 + 0.9 * covariates[:, 1]))


def _create_scenario_spec(scenario: Scenario) -> MarketSpec:
    return MarketSpec(
        demand=scenario.compute_mean_reward,
        PRICES=(0, 1, 0.005),
        COVARIATES=scenario.covariate_count,
        OUTCOME="revenue",
        outcomes=lambda rng, means: means + scenario.sample_noise(rng, len(means)),
        past_customers=lambda rng, count: sample_source_covariates(rng, count, scenario.covariate_count, gamma=1),
    )


_SUBSCRIPTION_SPEC = MarketSpec(demand=_compute_subscription_demand, PRICES=(5, 50, 0.5), COVARIATES=3, COST=3)
BUILT_IN_MARKETS = {
    "subscription": _SUBSCRIPTION_SPEC,
    "richer-past": _SUBSCRIPTION_SPEC.model_copy(
        update={"past_demand": lambda covariates, prices: _compute_subscription_demand(covariates, prices, 1.4)}
    ),
    "grocery": MarketSpec(demand=_compute_grocery_demand, PRICES=(2, 7, 0.05), COVARIATES=2, OUTCOME="units", COST=1.8),
} | {f"paper-{name}": _create_scenario_spec(scenario) for name, scenario in SCENARIOS.items()}


def load_simulated_market(name: str) -> SimulatedMarket:
    """Return the built-in market `name` or, if `name` ends in .py, execute that file and return its market.

    Raises TldpError if `name` is unknown, or if the file is missing, raises an exception or is invalid.
    """
    if name in BUILT_IN_MARKETS:
        return SimulatedMarket(name, BUILT_IN_MARKETS[name])
    if not name.endswith(".py"):
        suggestion = format_suggestion(name, BUILT_IN_MARKETS)
        raise TldpError(f"{name!r} is neither a .py file nor a built-in market; {suggestion}")
    if not Path(name).is_file():
        raise TldpError(f"{name}: no such file")
    try:
        module_globals = runpy.run_path(name)
    except Exception as error:
        raise _wrap_user_error(name, error) from None
    return SimulatedMarket(name, _validate_spec(name, module_globals))


def _validate_spec(filename: str, module_globals: dict[str, Any]) -> MarketSpec:
    try:
        spec = MarketSpec.model_validate(module_globals)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise TldpError(
            f"{filename}: {first_error['loc'][0]}: {first_error['msg']}. "
            "A market file must define a function demand(x, price) and PRICES = (minimum, maximum, step)"
        ) from None
    min_price, max_price, step = spec.PRICES
    if not (spec.COST <= min_price < max_price and step <= max_price - min_price <= _MAX_PRICE_STEPS * step):
        raise TldpError(
            f"{filename}: PRICES must satisfy COST <= minimum < maximum and span 1 to {_MAX_PRICE_STEPS:,} steps, "
            f"got PRICES = {spec.PRICES} and COST = {spec.COST:g}"
        )
    if spec.COST and spec.OUTCOME == "revenue":
        raise TldpError(
            f"{filename}: COST must be 0 when OUTCOME is 'revenue', got {spec.COST:g}; subtract the cost in demand()"
        )
    if not min_price and spec.OUTCOME != "revenue":
        raise TldpError(f"{filename}: the minimum of PRICES must be above 0 when OUTCOME is {spec.OUTCOME!r}, got 0")
    return spec
