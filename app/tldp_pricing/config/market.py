"""The config model of one market."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tldp_core.observations import OutcomeType
from tldp_core.policies import POLICIES
from tldp_core.policies.base import PaperConstants, PolicyConfig
from tldp_pricing.amounts import add_tax, scale_amount
from tldp_pricing.config.covariates import Covariate
from tldp_pricing.config.currencies import CurrencyCode, TaxRate, get_minor_unit
from tldp_pricing.config.fields import (
    Amount,
    ConfigTable,
    DurationSeconds,
    Flag,
    MarketName,
    Name,
    Number,
    PositiveNumber,
    format_duration,
)
from tldp_pricing.config.objective import ObjectiveTable
from tldp_pricing.config.price_limits import MAX_PRICE_LIMITS, PriceLimit
from tldp_pricing.config.prices import Prices
from tldp_pricing.config.sources import DEMAND_MODEL_KEYS, AnySource, FileSource, MarketSource
from tldp_pricing.config.timezones import DEFAULT_TIMEZONE, TimezoneName
from tldp_pricing.errors import format_suggestion
from tldp_pricing.schemas import MAX_AMOUNT

MAX_COVARIATES = 200
MAX_LABELS = 20
MAX_SOURCES = 100
MAX_BASELINE_RATIO = 2
"""A baseline price that is outside the price range by more than this factor is assumed to be in another unit."""
COMPATIBLE_MEASURES = {"purchase": ("sold", "units", "revenue"), "units": ("units", "revenue"), "revenue": ("revenue",)}
"""For each outcome type, the source measures from which it can be derived."""


class PaperConstantsTable(ConfigTable):
    """A market's `tldp` table, which overrides the fields of `PaperConstants`."""

    horizon: Annotated[int, Field(strict=True, ge=2, le=10**12)] = PaperConstants.horizon
    gamma: Annotated[Number, Field(ge=0, le=1000)] | None = None
    kappa: Annotated[Number, Field(ge=0, le=1)] | None = None
    c_i: PositiveNumber = PaperConstants.c_i
    c_r: PositiveNumber = PaperConstants.c_r
    reward_max: PositiveNumber | None = None


class Market(ConfigTable):
    """A `[markets.NAME]` table. `docs/config.md` describes each key; `window` and `hold` are in seconds."""

    outcome: OutcomeType = "purchase"
    policy: str = "guided"
    currency: CurrencyCode | None = None  # Precedes `price`, whose validator reads it.
    price: Prices
    timezone: TimezoneName = DEFAULT_TIMEZONE
    cost: float | Literal["request"] = 0.0
    tax_rate: TaxRate = 0.0
    min_margin: Number | None = None
    price_limits: Annotated[tuple[PriceLimit, ...], Field(max_length=MAX_PRICE_LIMITS)] = ()
    objective: ObjectiveTable = ObjectiveTable()
    explore: Flag = True
    window: DurationSeconds = 1800.0
    silence: Literal["no_sale", "void"] = "no_sale"
    hold: DurationSeconds | None = None
    outcome_horizon: DurationSeconds | None = None
    retention: DurationSeconds | None = None
    max_change: Annotated[Number, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] | None = None
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    holdout_unit: Name = "customer"
    traffic_fraction: Annotated[Number, Field(ge=0, le=1)] = 1.0
    stop_loss: Annotated[Number, Field(gt=0, le=1)] | Literal[False] = 0.1
    renamed_from: MarketName | None = None
    mode: Literal["live", "shadow"] = "live"
    sandbox: Flag = False
    baseline_price: Amount | None = None
    covariates: dict[Name, Covariate] = Field(default_factory=dict, max_length=MAX_COVARIATES)
    labels: Annotated[tuple[Name, ...], Field(max_length=MAX_LABELS)] = ()
    tldp: PaperConstantsTable = PaperConstantsTable()
    sources: list[AnySource] = Field(default_factory=list, max_length=MAX_SOURCES)

    @field_validator("policy")
    @classmethod
    def _validate_policy(cls, policy: str) -> str:
        if policy not in POLICIES:
            raise ValueError(f"there is no policy {policy!r}; {format_suggestion(policy, POLICIES)}")
        return policy

    @field_validator("price")
    @classmethod
    def _apply_currency_step(cls, price: Prices, info: ValidationInfo) -> Prices:
        currency = info.data.get("currency")
        return price.apply_default_step(get_minor_unit(currency)) if currency else price

    @field_validator("cost", mode="before")
    @classmethod
    def _validate_cost(cls, cost: Any) -> Any:
        if cost == "request" or (isinstance(cost, int | float) and cost is not True and 0 <= cost <= MAX_AMOUNT):
            return cost
        raise ValueError(f'must be a number from 0 to {MAX_AMOUNT:g} or "request", got {cost!r}')

    @field_validator("min_margin")
    @classmethod
    def _validate_min_margin(cls, min_margin: float | None) -> float | None:
        if min_margin is not None and not 0 <= min_margin < 1:
            raise ValueError(f"must be a fraction of at least 0 and below 1, such as 0.2 for 20%, got {min_margin:g}")
        return min_margin

    @model_validator(mode="after")
    def _validate_catalogue_settings(self) -> Self:
        if not self.price.relative_to:
            return self
        if self.policy != "guided":
            raise ValueError(f'price.relative_to needs the demand model of policy = "guided", got {self.policy!r}')
        if self.baseline_price is not None:
            raise ValueError(
                f"with price.relative_to, each item's baseline is its list price, so baseline_price = "
                f"{self.baseline_price:g} does not apply; remove it from this market and from [defaults]"
            )
        return self

    @model_validator(mode="after")
    def _validate_objective_settings(self) -> Self:
        self.objective.validate_outcome(self.outcome)
        uses_key = {
            "objective": self.objective != ObjectiveTable(),
            "explore = false": not self.explore,
            **{f"covariates.{name}.monotonic": bool(each.monotonic) for name, each in self.covariates.items()},
        }
        if self.policy != "guided" and (keys := [key for key, is_used in uses_key.items() if is_used]):
            raise ValueError(f'{keys[0]} needs the demand model of policy = "guided", got {self.policy!r}')
        for limit in self.price_limits:
            if (covariate := self.covariates.get(limit.relative_to)) and covariate.monotonic == "decreasing":
                raise ValueError(
                    f'price_limits increase with {limit.relative_to!r}, which has monotonic = "decreasing"; '
                    "remove one of them"
                )
        return self

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        for label in self.labels:
            if self.labels.count(label) > 1:
                raise ValueError(f"labels: {label!r} is listed twice; remove the duplicate")
            if label in self.covariates:
                raise ValueError(
                    f"labels: {label!r} is also a covariate, and a label is never passed to the model; "
                    "remove it from covariates or from labels"
                )
        return self

    @model_validator(mode="after")
    def _validate_outcome_settings(self) -> Self:
        if self.outcome != "purchase" and "silence" not in self.model_fields_set:
            raise ValueError(
                f"a {self.outcome} market must set the outcome of a quote without feedback; "
                'add silence = "no_sale" or "void"'
            )
        if self.outcome == "revenue":
            if self.cost:
                raise ValueError(
                    f"a revenue market maximises the reported amount, so cost = {self.cost!r} does not apply; "
                    "remove cost and report profit instead"
                )
            if self.min_margin is not None:
                raise ValueError(
                    f"a revenue market has no cost, so min_margin = {self.min_margin:g} does not apply; remove it"
                )
            return self
        if (lowest_price := self.price.get_price(0)) <= 0:
            raise ValueError(
                f"a {self.outcome} market needs prices above 0, got {lowest_price}; "
                "raise price.min or the lowest price of price.ladder"
            )
        if self.baseline_price is not None and self.baseline_price <= 0:
            raise ValueError(f"a {self.outcome} market needs a baseline_price above 0, got {self.baseline_price}")
        min_index, max_index = self.price.find_index_range(self.default_price_floor, None)
        if min_index > max_index:
            settings = {"tax_rate": self.tax_rate, "min_margin": self.min_margin}
            settings_text = " and ".join(f"{name} = {value:g}" for name, value in settings.items() if value)
            floor_text = f" with {settings_text}, which is {self.default_price_floor:g}" if settings_text else ""
            raise ValueError(f"every price is below the cost of {self.cost}{floor_text}; raise price.max or lower cost")
        return self

    @model_validator(mode="after")
    def _validate_config_file_settings(self, info: ValidationInfo) -> Self:
        # Only a config file has a context. A stored definition may predate these checks, and must stay readable.
        if not info.context:
            return self
        if self.baseline_price is not None and (
            error := self.find_baseline_error(self.baseline_price, self.default_cost, self.tax_rate)
        ):
            raise ValueError(f"{error}; set this market's baseline_price, which overrides the one in [defaults]")
        if self.policy == "guided" and self.tldp.model_fields_set:
            raise ValueError(
                f"the tldp table ({', '.join(sorted(self.tldp.model_fields_set))}) has no effect with "
                'policy = "guided"; remove it from this market and from [defaults], or set policy = "tldp"'
            )
        for limit in self.price_limits:
            self._validate_limit_covariate(limit.relative_to)
        if self.holdout_unit not in ("customer", "item"):
            self._validate_unit_covariate(self.holdout_unit)
        return self

    @model_validator(mode="after")
    def _validate_durations(self) -> Self:
        if self.outcome_horizon is not None:
            if self.policy != "guided":
                raise ValueError(f'outcome_horizon needs the demand model of policy = "guided", got {self.policy!r}')
            if self.outcome_horizon < self.window:
                raise ValueError(
                    f"outcome_horizon ({format_duration(self.outcome_horizon)}) must be at least window "
                    f"({format_duration(self.window)}), because the first outcome can arrive until then"
                )
        durations = {"window": self.window, "hold": self.hold, "outcome_horizon": self.outcome_horizon}
        for key, seconds in durations.items():
            if self.retention is not None and seconds is not None and self.retention <= seconds:
                raise ValueError(
                    f"retention ({format_duration(self.retention)}) must be longer than {key} "
                    f"({format_duration(seconds)}), or quotes would be deleted while they are in use"
                )
        return self

    def _validate_unit_covariate(self, name: str) -> None:
        if name not in self.covariates:
            suggestion = format_suggestion(name, ["customer", "item", *self.covariates])
            raise ValueError(f'holdout_unit = {name!r} is not "customer", "item" or a covariate; {suggestion}')
        if self.covariates[name].kind != "category":
            raise ValueError(f'holdout_unit = {name!r} must be a categorical covariate; give it type = "category"')

    def _validate_limit_covariate(self, name: str) -> None:
        if name not in self.covariates:
            raise ValueError(
                f"price_limits: relative_to = {name!r} is not a covariate; {format_suggestion(name, self.covariates)}"
            )
        if (kind := self.covariates[name].kind) in ("category", "boolean"):
            raise ValueError(f"price_limits: relative_to = {name!r} must be a numeric covariate, but it is a {kind}")

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        source_names = [source.name for source in self.sources]
        for source in self.sources:
            if source_names.count(source.name) > 1:
                raise ValueError(f"duplicate source name {source.name!r}; set a unique name on each source")
            if isinstance(source, FileSource):
                self._validate_file_source(source)
        return self

    def _validate_file_source(self, source: FileSource) -> None:
        measure, compatible_measures = source.measure[0], COMPATIBLE_MEASURES[self.outcome]
        if measure not in compatible_measures:
            expected = " or ".join(compatible_measures)
            raise ValueError(f"source {source.name!r} sets {measure}, but a {self.outcome} market needs {expected}")
        if source.cost and self.outcome == "revenue":
            raise ValueError(f"source {source.name!r}: a revenue market has no cost; remove cost")
        if self.policy != "guided" and (keys := [key for key in DEMAND_MODEL_KEYS if getattr(source, key)]):
            raise ValueError(
                f'source {source.name!r}: {keys[0]} needs the demand model of policy = "guided", got {self.policy!r}'
            )
        if source.list_price and not self.price.relative_to:
            raise ValueError(
                f"source {source.name!r} sets list_price, but the price range is absolute; add "
                'relative_to = "list_price" to price, with min and max as multiples, or remove list_price'
            )
        for name in source.columns:
            if name not in self.covariates:
                raise ValueError(
                    f"source {source.name!r}: columns has the key {name!r}, which is not a covariate; "
                    + format_suggestion(name, self.covariates)
                )

    def find_baseline_error(
        self, baseline_price: float, cost: float, tax_rate: float, list_price: float | None = None
    ) -> str | None:
        """Return a message if `baseline_price` is far outside the price range, or below the unit `cost` plus tax."""
        lowest, highest = self.price.get_item_bounds(list_price)
        min_baseline, max_baseline = lowest / MAX_BASELINE_RATIO, highest * MAX_BASELINE_RATIO
        if self.outcome == "revenue":
            # These prices can be zero or negative, so the width of the range is also a valid distance.
            width = highest - lowest
            min_baseline, max_baseline = min(min_baseline, lowest - width), max(max_baseline, highest + width)
        if not min_baseline <= baseline_price <= max_baseline:
            return f"baseline_price {baseline_price:g} is far outside the price range ({lowest:g} to {highest:g})"
        if baseline_price < (gross_cost := add_tax(cost, tax_rate)) and self.outcome != "revenue":
            tax_text = f" ({gross_cost:g} with tax_rate {tax_rate:g})" if tax_rate else ""
            return f"baseline_price {baseline_price:g} is below the cost of {cost:g}{tax_text}"
        return None

    def compute_price_floor(self, gross_cost: float) -> float | None:
        """Return the lowest price that covers `gross_cost`, which includes tax, and `min_margin`.

        A revenue market has no floor, so the result is None.
        """
        if self.outcome == "revenue":
            return None
        return scale_amount(gross_cost, 1 / (1 - self.min_margin)) if self.min_margin else gross_cost

    @property
    def default_price_floor(self) -> float | None:
        """The price floor of a request that sets neither `cost` nor `tax_rate`."""
        return self.compute_price_floor(self.default_gross_cost)

    @property
    def default_gross_cost(self) -> float:
        """`default_cost` including tax, which is the break-even price. Policies receive costs in this form."""
        return add_tax(self.default_cost, self.tax_rate)

    @property
    def default_cost(self) -> float:
        """The unit cost of a request or row that has none; 0 if `cost` is "request"."""
        return 0.0 if self.cost == "request" else self.cost

    @property
    def has_experiment(self) -> bool:
        """True if `holdout` or `traffic_fraction` gives some requests the baseline price."""
        return self.holdout > 0 or self.traffic_fraction < 1

    @property
    def source_markets(self) -> list[str]:
        """The names of the other markets in `sources`."""
        return [source.market for source in self.sources if isinstance(source, MarketSource)]

    def to_policy_config(self) -> PolicyConfig:
        """Return the static inputs of the market's policy. The covariates must be resolved."""
        return PolicyConfig(
            outcome_type=self.outcome,
            price_grid=self.price.grid,
            level_counts=tuple(len(covariate.levels or ()) for covariate in self.covariates.values()),
            default_cost=self.default_gross_cost,
            seed=self.seed or 0,
            constants=PaperConstants(**self.tldp.model_dump()),
            relative_bounds=self.price.relative_bounds,
            baseline_price=self.baseline_price,
            explores=self.explore,
            goal=self.objective.to_goal(),
            monotonic_directions=tuple(covariate.monotonic_direction for covariate in self.covariates.values()),
            tax_rate=self.tax_rate,
            min_margin=self.min_margin or 0.0,
        )
