"""The public estimator class."""

from collections.abc import Hashable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from tldp_core.arrays import FloatArray
from tldp_core.observations import OutcomeType
from tldp_pricing.config.sources import DateOrder
from tldp_pricing.config.timezones import DEFAULT_TIMEZONE
from tldp_pricing.demand_model.encoder import encode_frame
from tldp_pricing.demand_model.errors import InvalidInputError, NotFittedError
from tldp_pricing.demand_model.explanations import PriceAudit, PriceExplanation, audit_prices, explain_prices
from tldp_pricing.demand_model.fitted_state import FittedState
from tldp_pricing.demand_model.fitting import fit_frames
from tldp_pricing.demand_model.frame_conversion import Frame, convert_row_to_frame, create_frame_like
from tldp_pricing.demand_model.intervals import Interval, IntervalKind, compute_interval
from tldp_pricing.demand_model.item_estimates import estimate_items
from tldp_pricing.demand_model.model_file import read_model, write_model
from tldp_pricing.demand_model.parameters import parse_parameters
from tldp_pricing.demand_model.plotting import DemandChart, plot_mean_curve
from tldp_pricing.demand_model.prediction import PricedOffers
from tldp_pricing.demand_model.price_search import PriceConstraints, PriceSearch, create_price_search
from tldp_pricing.errors import format_suggestion

_PARAMETER_NAMES = (
    *("price", "sold", "units", "revenue", "cost", "profit", "item_id", "list_price", "set_id"),
    *("timestamp", "timezone", "date_order", "covariates", "row_type"),
)
RowValues: TypeAlias = str | ArrayLike | None
"""A number, a column name, or an array with one entry per row; None for the default."""


class PriceOptions(TypedDict, total=False):
    """The keyword arguments of `DemandModel.optimize_price`."""

    min_price: RowValues
    max_price: RowValues
    step: float | None
    min_price_ratio: float | None


class DemandModel:
    """Estimates demand as a function of the price and the covariates, from pandas or polars frames.

    Set exactly one of `sold`, `units` and `revenue`. If `covariates` is None, then `item_id`, `list_price` and
    `timestamp` are detected as in `tldp init`, unless they are set or False. As in scikit-learn, the parameters are
    validated by `fit`. Every method raises InvalidInputError, which names the column and the row, for invalid input,
    and NotFittedError if it needs a fit and there is none.

    Args:
        price: The column of the offered price.
        sold: Whether the offer was accepted.
        units: The quantity sold.
        revenue: The amount paid. `outcome_type_` tells how it was interpreted.
        cost: The cost of one unit, which is then the default of `optimize_price`.
        profit: The offer's reported profit, which `optimize_price` then maximises in place of price minus cost.
        item_id: The column, or the list of columns, that identifies an item.
        list_price: The amount to which an item's prices are relative. The default is the item's median price.
        set_id: Rows with one value were shown together, and at most one of them sold.
        timestamp: The time that the price applied to.
        timezone: The IANA name of the zone of the calendar, and of timestamps without a zone.
        date_order: "dmy", "mdy" or "ymd", for date strings whose order is ambiguous.
        covariates: The columns that demand depends on. None selects those that `tldp init` would keep.
        row_type: "period" declares that each row totals a period, for data that could be a list of orders.
    """

    def __init__(
        self,
        *,
        price: Hashable = "price",
        sold: Hashable | None = None,
        units: Hashable | None = None,
        revenue: Hashable | None = None,
        cost: Hashable | None = None,
        profit: Hashable | None = None,
        item_id: Hashable | Sequence[Hashable] | None = None,
        list_price: Hashable | None = None,
        set_id: Hashable | None = None,
        timestamp: Hashable | None = None,
        timezone: str = DEFAULT_TIMEZONE,
        date_order: DateOrder | None = None,
        covariates: Sequence[Hashable] | None = None,
        row_type: Literal["period"] | None = None,
    ) -> None:
        self.price, self.sold, self.units, self.revenue = price, sold, units, revenue
        self.cost, self.profit = cost, profit
        self.item_id, self.list_price, self.set_id = item_id, list_price, set_id
        self.timestamp, self.timezone, self.date_order = timestamp, timezone, date_order
        self.covariates, self.row_type = covariates, row_type
        self._state: FittedState | None = None

    def __repr__(self) -> str:
        parameters = self.get_params() | ({"timezone": None} if self.timezone == DEFAULT_TIMEZONE else {})
        arguments = (f"{name}={value!r}" for name, value in parameters.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor parameters. `deep` has no effect, since no parameter is an estimator."""
        return {name: getattr(self, name) for name in _PARAMETER_NAMES}

    def set_params(self, **parameters: Any) -> Self:
        """Set the constructor `parameters`, which take effect at the next `fit`, and return this model."""
        for name in parameters:
            if name not in _PARAMETER_NAMES:
                raise InvalidInputError(f"there is no parameter {name!r}; {format_suggestion(name, _PARAMETER_NAMES)}")
        vars(self).update(parameters)
        return self

    def fit(
        self, frame: Frame, *, sources: Sequence[Frame] | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model to `frame`, and return it. A failed fit leaves the model unchanged.

        `sources` are frames of related markets, in the same currency; with them, `frame` may have no rows.
        `sample_weight` multiplies the log likelihood of each row of `frame`, so a weight of 2 counts a row twice.
        """
        parameters = parse_parameters(self.get_params())
        self._state = fit_frames(parameters, frame, [] if sources is None else sources, sample_weight)
        return self

    def predict(self, frame: Frame) -> FloatArray:
        """Return each row's expected outcome at its price: a probability, units or revenue, by `outcome_type_`."""
        return self._read_offers(frame).predict_means()

    def predict_interval(self, frame: Frame, *, level: float = 0.9, kind: IntervalKind = "expected") -> Interval:
        """Return the arrays `low` and `high` of each row's central interval with probability `level`.

        With `kind="expected"`, it is the credible interval of the expected demand that `predict` returns, and single
        outcomes often lie outside it. With `kind="outcome"`, it is the prediction interval of the outcome itself.
        """
        return compute_interval(self._get_state(), self._read_offers(frame), level, kind)

    def predict_elasticity(self, frame: Frame) -> FloatArray:
        """Return d log(quantity) / d log(price) at each row's price; NaN where the expected outcome is not above 0.

        For the outcome type `revenue`, the quantity is the expected revenue divided by the price.
        """
        return self._read_offers(frame).predict_elasticities()

    def optimize_price(self, frame: Frame, cost: RowValues = None, **options: Unpack[PriceOptions]) -> FloatArray:
        """Return each row's price with the highest expected profit, within the observed prices and never below `cost`.

        `frame` needs no price or outcome column. The unit `cost`, `min_price` and `max_price` are each a number, a
        column name or an array; `cost` defaults to the model's cost column, or to 0. Prices are multiples of `step`,
        or by default on the grid of the training prices. The rows of a choice set are priced jointly, each at no less
        than `min_price_ratio` times the preceding one. Raises InvalidInputError if a row has no allowed price.
        """
        search = self._create_search(frame, cost, options)
        return search.grid.get_prices(search.find_price_indices())

    def explain_price(self, frame: Frame, cost: RowValues = None, **options: Unpack[PriceOptions]) -> PriceExplanation:
        """Return the result of `optimize_price` as the training rows' mean price plus one contribution per cause."""
        frame = convert_row_to_frame(frame)
        prices, mean_price, contributions = explain_prices(self._create_search(frame, cost, options))
        return PriceExplanation(prices, mean_price, create_frame_like(frame, contributions, keeps_index=True))

    def audit_prices(
        self, frame: Frame, group_by: Hashable, cost: RowValues = None, **options: Unpack[PriceOptions]
    ) -> PriceAudit:
        """Compare the results of `optimize_price` by the column `group_by`, which need not be a covariate."""
        return audit_prices(self._create_search(frame, cost, options, [str(group_by)]), frame, str(group_by))

    def estimate_items(self, frame: Frame, *, level: float = 0.9) -> Frame:
        """Return one row per item of `frame`, with its demand, that demand's interval, and its elasticity.

        Each estimate is at the list price and without rivals, and is the mean over the item's rows in `frame`.
        """
        state = self._get_state()
        return create_frame_like(frame, estimate_items(state, encode_frame(state, frame, reads_sets=False), level))

    def plot_demand_curve(self, row_or_frame: Frame) -> DemandChart:
        """Plot expected demand against the price, for a dict or a pandas Series, or averaged over a frame's rows."""
        state = self._get_state()
        return plot_mean_curve(state, encode_frame(state, convert_row_to_frame(row_or_frame), reads_sets=False).offers)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model to exactly `path`, atomically. Raises OSError if the file cannot be written."""
        write_model(Path(path), self.get_params(), self._get_state())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Return the model that `save` wrote to `path`. Raises ModelFileError for a damaged, foreign or later file."""
        parameters, state = read_model(Path(path))
        model = cls(**parameters)
        model._state = state
        return model

    @property
    def outcome_type_(self) -> OutcomeType:
        """What `predict` returns: `purchase` (a probability), `units` or `revenue`."""
        return self._get_state().metadata.outcome_type

    @property
    def covariates_(self) -> list[str]:
        """The columns that are used as covariates, other than those in `columns_`."""
        return list(self._get_state().metadata.covariates)

    @property
    def excluded_columns_(self) -> dict[str, str]:
        """The reason for each column that the automatic selection of covariates excluded."""
        return dict(self._get_state().metadata.excluded_columns)

    @property
    def columns_(self) -> dict[str, str | list[str]]:
        """The columns of those of `item_id`, `list_price` and `timestamp` that were set or detected."""
        roles = self._get_state().metadata.roles
        item_id = roles.item_id[0] if len(roles.item_id) == 1 else list(roles.item_id)
        columns = {"item_id": item_id, "list_price": roles.list_price, "timestamp": roles.timestamp}
        return {role: column for role, column in columns.items() if column}

    @property
    def calendar_effects_(self) -> list[str]:
        """Those of `hour`, `weekday`, `season` and `trend` that are estimated from `timestamp`."""
        return list(self._get_state().calendar_effects)

    @property
    def price_range_(self) -> tuple[float, float]:
        """The lowest and highest observed price; in a catalogue, as multiples of the list price."""
        return self._get_state().metadata.price_range

    @property
    def source_trust_(self) -> list[float]:
        """For each of `sources`, the total weight, from 0 to 1, of the ensemble members that use it."""
        return list(self._get_state().metadata.source_trust)

    def _get_state(self) -> FittedState:
        if self._state is None:
            raise NotFittedError("this DemandModel is not fitted; call fit(frame) or DemandModel.load(path) first")
        return self._state

    def _read_offers(self, frame: Frame) -> PricedOffers:
        state = self._get_state()
        price_column = state.metadata.roles.price
        rows, offers, _, set_codes = encode_frame(state, frame, [price_column])
        prices = rows.read_argument("price", price_column, allows_negative=True)
        if self.outcome_type_ != "revenue":
            rows.skip_rows(prices <= 0, f"{price_column} is not above 0", "pass the offered price")
        return PricedOffers(state.estimator, offers, prices, set_codes)

    def _create_search(
        self, frame: Frame, cost: RowValues, options: PriceOptions, other_columns: Sequence[str] = ()
    ) -> PriceSearch:
        if unknown_names := sorted(options.keys() - PriceOptions.__optional_keys__):
            suggestion = format_suggestion(unknown_names[0], sorted(PriceOptions.__optional_keys__))
            raise TypeError(f"there is no argument {unknown_names[0]!r}; {suggestion}")
        state, min_price, max_price = self._get_state(), options.get("min_price"), options.get("max_price")
        cost = (state.metadata.roles.cost or 0.0) if cost is None else cost
        argument_columns = [argument for argument in (cost, min_price, max_price) if isinstance(argument, str)]
        encoded = encode_frame(state, frame, [*argument_columns, *other_columns])

        def read_bound(name: str, bound: RowValues, default: float) -> FloatArray:
            if bound is None:
                return np.full(encoded.rows.row_count, default)
            return encoded.rows.read_argument(name, bound, allows_negative=True)

        constraints = PriceConstraints(
            cost=encoded.rows.read_argument("cost", cost, allows_negative=False),
            min_price=read_bound("min_price", min_price, -np.inf),
            max_price=read_bound("max_price", max_price, np.inf),
            step=options.get("step"),
            min_price_ratio=options.get("min_price_ratio"),
        )
        return create_price_search(state, encoded, constraints)
