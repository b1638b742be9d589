"""HTTP request and response models. The client imports this module, so it must depend only on pydantic.

Class names appear in the OpenAPI document and are part of the public interface.
"""

import json
import operator
from datetime import date, datetime
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

MAX_BATCH_SIZE = 1000
PRICE_LIST_ID_PREFIX = "list"
MAX_SET_SIZE = 20
MAX_ITEMS = 1_000_000
"""The maximum number of items in one market."""
MAX_AMOUNT = 1e15
"""Upper bound on a monetary amount: above any realistic value, and low enough that sums cannot overflow."""
_EFFECTIVE_YEARS = range(1971, 2200)


def _validate_effective_time(time: datetime) -> datetime:
    if time.year not in _EFFECTIVE_YEARS:
        raise ValueError(f"the year must be from {_EFFECTIVE_YEARS[0]} to {_EFFECTIVE_YEARS[-1]}, got {time.year}")
    return time


def _convert_integer_id(value: object) -> object:
    if isinstance(value, float):
        raise ValueError("an id must be a string, or an integer without a decimal point or an exponent")
    return str(value) if not isinstance(value, str | bool) and isinstance(value, Integral) else value


Id = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
CallerId = Annotated[Id, BeforeValidator(_convert_integer_id)]
"""An id from the caller's own system. An integer is equivalent to its decimal string."""
ItemCursor = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Amount = Annotated[float, Field(ge=-MAX_AMOUNT, le=MAX_AMOUNT, allow_inf_nan=False)]
Quantity = Annotated[Amount, Field(ge=0)]
ListPrice = Annotated[float, Field(gt=0, le=MAX_AMOUNT, allow_inf_nan=False)]
EffectiveTime = Annotated[datetime, Field(strict=False), AfterValidator(_validate_effective_time)]
Rate = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False)]
Covariates = Annotated[dict[str, Any], Field(description="Number, string, boolean or null by covariate name")]
LabelValue = Annotated[str, Field(max_length=200)] | bool | Annotated[int, Field(ge=-(2**63), lt=2**63)] | Amount | None
ContributionKind = Literal["covariate", "offer", "adjustment"]
Currency = Annotated[str | None, Field(description="The ISO 4217 code of the amounts; null if the market sets none")]
Reason = Literal["policy", "held", "holdout", "shadow", "paused", "safeguard", "excluded", "sold_out"]
QuoteState = Literal["open", "settled", "expired", "void"]
FeedbackStatus = Literal["recorded", "duplicate", "late", "amended", "unknown", "conflict"]
AlarmKind = Literal[
    "silence",
    "feedback_loss",
    "late_feedback",
    "model",
    "sample_ratio",
    "lift_invalid",
    "negative_lift",
    "sales_drop",
    "input_drift",
    "price_at_bound",
    "source_invalid",
    "revenue_mismatch",
    "config_rejected",
    "sale_rate_infeasible",
]
AlarmEvidence = dict[str, int | float | str]
PhaseEndReason = Literal["config", "resume", "acknowledgement"]
Severity = Literal["critical", "warning"]


def _build_request_config(example: dict[str, Any]) -> ConfigDict:
    def update_schema(schema: dict[str, Any]) -> None:
        schema["examples"] = [example]
        # openapi-typescript makes a property with a `default` required, so the description states the value.
        for field_schema in schema["properties"].values():
            if (default := field_schema.pop("default", None)) is not None:
                field_schema["description"] += f". Default: {json.dumps(default)}"

    return ConfigDict(extra="forbid", strict=True, json_schema_extra=update_schema)


_QUOTE_EXAMPLE = {"market": "cape", "covariates": {"itcscore": 610, "risk": "HIGH"}, "customer_id": "c-1041"}
_FEEDBACK_EXAMPLE = {"quote_id": "order-17", "revenue": 120.5}


class Ask(BaseModel):
    """A request for a price."""

    model_config = _build_request_config(_QUOTE_EXAMPLE)

    market: Id
    covariates: Covariates = Field(default_factory=dict)
    quote_id: CallerId | None = Field(default=None, description="Caller-assigned id, used as the idempotency key")
    customer_id: CallerId | None = Field(
        default=None, description="Enables price holds across repeated requests; required for holdout assignment"
    )
    item_id: CallerId | None = Field(default=None, description="The item to price. Items need no declaration")
    list_price: ListPrice | None = Field(
        default=None, description="The item's regular price, and the default baseline. Default: its last known one"
    )
    effective_at: EffectiveTime | None = Field(
        default=None, description="When the price applies; in the market's `timezone` if it has no offset. Default: now"
    )
    labels: dict[str, LabelValue] | None = Field(
        default=None, description="Stored for audits and never passed to a model; declare the names in `labels`"
    )
    min_price: Amount | None = None
    max_price: Amount | None = None
    cost: Quantity | None = Field(default=None, description="Unit cost, excluding tax; overrides the market's `cost`")
    tax_rate: Rate | None = Field(
        default=None, description="The tax that the price and revenue include, such as 0.23; overrides the market's"
    )
    discount: Rate | None = Field(
        default=None, description="The fraction that the customer gets off the returned price, such as 0.3"
    )
    baseline_price: Amount | None = Field(
        default=None, description="Price returned for a holdout customer, in shadow mode or while paused"
    )
    shown: bool = Field(
        default=True,
        description="If false, the quote is voided at expiry unless it is marked shown or receives feedback",
    )


class Quote(BaseModel):
    quote_id: str
    market: str
    price: float
    currency: Currency = None
    expires_at: datetime
    reason: Reason
    warnings: list[str]
    list_price: float | None = Field(default=None, exclude_if=operator.not_, description="Omitted if none is known")
    previous_price: float | None = Field(
        default=None, exclude_if=operator.not_, description="The price of the item's preceding quote; omitted if none"
    )


class Asks(BaseModel):
    model_config = _build_request_config({"quotes": [_QUOTE_EXAMPLE]})

    quotes: list[Ask] = Field(max_length=MAX_BATCH_SIZE, fail_fast=True)


class SetItem(BaseModel):
    """An item of a choice set. A field that it omits has the value that the request gives it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    item_id: CallerId
    list_price: ListPrice | None = None
    cost: Quantity | None = None
    covariates: Covariates = Field(default_factory=dict)
    min_price: Amount | None = None
    max_price: Amount | None = None
    baseline_price: Amount | None = None


class QuoteSetRequest(Ask):
    """A request for the prices of items that are shown together, of which the customer buys at most one."""

    model_config = _build_request_config(
        {"market": "plans", "items": [{"item_id": "basic", "list_price": 9}, {"item_id": "pro", "list_price": 16}]}
    )

    quote_id: Annotated[Id, Field(max_length=190), BeforeValidator(_convert_integer_id)] | None = Field(
        default=None, description="The idempotency key. The quotes get the ids `KEY:0`, `KEY:1` and so on"
    )
    item_id: None = Field(default=None, description="Not allowed: each of `items` has its own")
    items: list[SetItem] = Field(min_length=2, max_length=MAX_SET_SIZE, fail_fast=True)
    min_price_ratio: Annotated[float, Field(ge=1, le=1000)] | None = Field(
        default=None, description="Each price is at least this multiple of the one before it"
    )


class Quotes(BaseModel):
    quotes: list[Quote]


class PriceListColumns(BaseModel):
    """What a file needs to be quoted in a market, and how the market's first file source names its columns."""

    outcome: str
    silence: str
    timezone: str
    requires_cost: bool
    covariates: dict[str, str] = Field(description="The type of each covariate")
    optional_covariates: list[str]
    labels: list[str]
    source_item_id: list[str] = Field(default_factory=list)
    source_fields: dict[str, str] = Field(default_factory=dict, description="The source's column for a request field")
    source_covariates: dict[str, str] = Field(default_factory=dict)
    sold_values: list[str] = Field(default_factory=list)
    is_source_converted: bool = Field(default=False, description="Whether the source's amounts are not the market's")


class ListedQuote(BaseModel):
    quote_id: str
    item_id: str | None
    price: float
    charged_price: float = Field(description="`price` after any discount")
    is_void: bool
    revenue: float | None
    units: float | None


class PriceList(BaseModel):
    """One page of the quotes that `tldp quote` requested with one batch id."""

    quote_id_prefix: str = Field(description="The start of every quote id in the batch")
    columns: PriceListColumns
    quotes: list[ListedQuote]
    next: str | None = Field(description="Pass as `after` for the next page; null on the last")


class Feedback(BaseModel):
    """The outcome of a quote."""

    model_config = _build_request_config(_FEEDBACK_EXAMPLE)

    quote_id: CallerId
    revenue: Amount = Field(description="The amount paid, including tax and after any discount; 0 for no sale")
    units: Quantity | None = Field(
        default=None, description="Default: 1 for a sale in a purchase market, otherwise revenue / discounted price"
    )
    profit: Amount | None = Field(
        default=None, description="What prices maximise. Default: revenue / (1 + tax_rate) - cost x units"
    )
    amend: bool = Field(default=False, description="Replace earlier feedback, for example after a refund")
    event_id: CallerId | None = Field(
        default=None,
        description="Identifies a later event, such as a renewal, a refund or a default. Its `revenue` and `profit`, "
        "of either sign, are added to the quote once. Its `units` default to 0 and affect only the default `profit`",
    )


class Receipt(BaseModel):
    quote_id: str
    status: FeedbackStatus
    warnings: list[str] = Field(default_factory=list, exclude_if=operator.not_, description="Omitted if empty")


class Feedbacks(BaseModel):
    model_config = _build_request_config({"feedback": [_FEEDBACK_EXAMPLE]})

    feedback: list[Feedback] = Field(max_length=MAX_BATCH_SIZE, fail_fast=True)


class Receipts(BaseModel):
    results: list[Receipt]


class QuoteIds(BaseModel):
    model_config = _build_request_config({"quote_ids": ["order-17"]})

    quote_ids: list[CallerId] = Field(max_length=MAX_BATCH_SIZE, fail_fast=True)


class Shown(BaseModel):
    shown: int
    unknown: list[str]


class QuoteEvent(BaseModel):
    """A later event on a quote."""

    event_id: str | None = Field(description="Null after erasure")
    revenue: float
    profit: float
    reported_at: datetime


class Record(BaseModel):
    """A stored quote."""

    quote_id: str
    market: str
    ordinal: int = Field(description="Zero-based sequence number within the market")
    state: QuoteState
    reason: Reason
    price: float
    currency: Currency = None
    covariates: Covariates
    labels: dict[str, Any] = Field(default_factory=dict)
    customer_id: str | None
    item_id: str | None = None
    list_price: float | None = None
    effective_at: datetime | None = Field(default=None, description="Null if the price applies at `created_at`")
    previous_price: float | None = Field(default=None, description="The price of the item's preceding quote")
    set_id: str | None = Field(default=None, description="Shared by the quotes of one choice set")
    cost: float
    tax_rate: float = Field(default=0.0, description="Included in `price` and `revenue`, and not in `cost` or `profit`")
    discount: float = Field(default=0.0, description="The fraction of `price` that the customer does not pay")
    policy_price: float | None = Field(
        default=None, description="On a shadow, holdout or excluded quote, what the policy would have charged"
    )
    bid_price: float | None = Field(
        default=None, description="The opportunity cost of one unit of inventory that the policy added to the cost"
    )
    is_censored: bool = Field(default=False, description="No unit was left after this outcome")
    is_sale_reversed: bool = Field(default=False, description="A sale was reported, and then amended to no sale")
    lowest_allowed: float | None
    highest_allowed: float | None
    shown: bool
    warnings: list[str]
    revenue: float | None = Field(description="Includes `events`")
    units: float | None
    profit: float | None = Field(description="Includes `events`")
    events: list[QuoteEvent] = Field(default_factory=list, description="Oldest first")
    created_at: datetime
    expires_at: datetime
    feedback_at: datetime | None
    policy: str
    model_version: str


class Contribution(BaseModel):
    name: str
    kind: ContributionKind = Field(description="Distinguishes a covariate from another contribution with its name")
    value: float


class Explanation(BaseModel):
    """Why a quote has its price: `mean_price` plus the sum of `contributions` equals `price`. It never changes."""

    quote_id: str
    price: float
    currency: Currency = None
    reason: Reason
    model_version: str
    is_attributed: bool = Field(description="False if the quote precedes explanations; `mean_price` is then its price")
    mean_price: float = Field(description="The model's mean price over the market's customers")
    contributions: list[Contribution] = Field(description="Largest magnitude first")


class AuditGroup(BaseModel):
    value: str | None = Field(description="A value or a range of numbers; null for the quotes without a value")
    quote_count: int
    mean_price: float
    sale_rate: float | None = Field(
        description="The fraction that sold of the closed quotes that no alarm has set aside; null if there are none"
    )


class Audit(BaseModel):
    """The prices of groups of quotes. Void and erased quotes are not counted."""

    group_by: str
    currency: Currency = None
    sample_fraction: float = Field(description="Below 1 if every figure is from a random sample of the period")
    omitted_quote_count: int = Field(description="The quotes in groups that are too small to be listed")
    groups: list[AuditGroup] = Field(default_factory=list)
    highest_group: str | None = None
    lowest_group: str | None = None
    gap: float | None = Field(
        default=None, description="The mean price of `highest_group` minus that of `lowest_group`; null for one group"
    )
    contributions: list[Contribution] = Field(default_factory=list, description="They sum to `gap`; largest first")


class Page(BaseModel):
    quotes: list[Record] = Field(description="Newest first")
    next: int | None = Field(description="Pass as `before` for the next page; null on the last")


class Item(BaseModel):
    """An item that a quote or a source has named."""

    item_id: str
    list_price: float | None = Field(description="The last known one, which a quote request may omit")
    last_price: float | None = Field(description="The price of the latest quote")
    quoted_at: datetime | None
    quote_count: int
    source_row_count: int


class ItemPage(BaseModel):
    items: list[Item] = Field(description="In order of `item_id`")
    next: str | None = Field(description="Pass as `after` for the next page; null on the last")


class CurveAsk(BaseModel):
    model_config = _build_request_config({"covariates": _QUOTE_EXAMPLE["covariates"]})

    covariates: Covariates = Field(default_factory=dict)
    item_id: CallerId | None = None
    list_price: ListPrice | None = None
    effective_at: EffectiveTime | None = None
    cost: Quantity | None = None
    tax_rate: Rate | None = None
    discount: Rate | None = Field(default=None, description="Applies to `demand` and `profit`, but not to `best_price`")


class Curve(BaseModel):
    """Predicted demand and profit for one customer at each price, with 90% intervals."""

    prices: list[float]
    demand: list[float] = Field(description="Purchase probability, mean units or mean revenue, depending on `outcome`")
    demand_low: list[float]
    demand_high: list[float]
    profit: list[float]
    profit_low: list[float]
    profit_high: list[float]
    best_price: float
    currency: Currency = None
    warnings: list[str]


class Counts(BaseModel):
    quotes: int
    open: int
    settled: int
    expired: int
    void: int
    learned: int
    set_aside: int = Field(description="Outcomes excluded from training because an alarm made them suspect")


class Skip(BaseModel):
    reason: str
    rows: int
    first_lines: list[int]


class SourceStatus(BaseModel):
    name: str
    own: bool
    rows: int
    skipped: int
    skips: list[Skip]
    overlap: float | None
    kappa: float | None
    gamma: float | None
    trust: float | None
    difference: str | None


class Alarm(BaseModel):
    kind: AlarmKind
    detail: str
    severity: Severity = Field(description="`critical` if money or data is at risk until an operator acts")
    started_at: datetime
    evidence: AlarmEvidence = Field(description="The values in `detail`, by name")
    serving: str = Field(description="The price that the market quotes now")
    action: str = Field(description="What the operator should do")


class Lift(BaseModel):
    """Profit per customer in the treatment arm minus the holdout arm, with an anytime-valid 95% interval."""

    verdict: Literal["too early to tell", "gain", "loss", "invalid"]
    reason: str | None = Field(default=None, description="Why the arms are not comparable, if `verdict` is `invalid`")
    customers: int
    holdout_customers: int
    profit_per_customer: float | None
    holdout_profit_per_customer: float | None
    difference: float | None = Field(description="Adjusted for the customers' covariates once there is an interval")
    low: float | None
    high: float | None
    extra_profit: float | None = Field(
        default=None, description="The treatment arm's profit above the baseline's; null without a valid interval"
    )
    extra_profit_low: float | None = None
    extra_profit_high: float | None = None
    variance_reduction: float = Field(default=0.0, description="The fraction of variance that the adjustment removes")
    holdout_unit: str = Field(default="customer", description="What `customers` and `holdout_customers` count")


class Phase(BaseModel):
    """A period with constant experiment settings. Outcomes of its quotes update its lift even after it has ended."""

    started_at: datetime
    ended_at: datetime | None = Field(description="Null for the current phase")
    end_reason: PhaseEndReason | None
    holdout: float
    holdout_unit: str
    baseline_price: float | None = Field(description="Null if the requests or the list prices supply it")
    lift: Lift | None = Field(description="Null if `holdout` is 0")


class Phases(BaseModel):
    phases: list[Phase] = Field(description="Oldest first")


class ObjectiveStatus(BaseModel):
    """What a market maximises besides profit. The last four fields are null without `min_sale_rate`."""

    revenue_weight: float
    sale_value: float
    min_sale_rate: float | None
    sale_rate_status: Literal["pending", "inactive", "active", "infeasible"] | None = None
    predicted_sale_rate: float | None = None
    max_sale_rate: float | None = Field(default=None, description="The predicted rate at the lowest allowed prices")
    sale_rate_multiplier: float | None = Field(default=None, description="The value that is added to each unit sold")


class MarketStatus(BaseModel):
    name: str
    policy: str
    outcome: str
    mode: str
    sandbox: bool
    paused: bool
    holdout: float
    traffic_fraction: float = 1.0
    currency: Currency = None
    tax_rate: float = 0.0
    model_version: str
    counts: Counts
    item_count: int = 0
    sales: int
    revenue: float
    profit: float
    lift: Lift | None
    objective: ObjectiveStatus | None = None
    alarms: list[Alarm]
    sources: list[SourceStatus]


class Markets(BaseModel):
    markets: list[MarketStatus]


class LinkRequest(BaseModel):
    """Two ids of one customer."""

    model_config = _build_request_config({"customer_id": "c-1041", "previous_id": "session-7f3a"})

    customer_id: CallerId
    previous_id: CallerId = Field(description="The id that the customer had before, such as before signing in")


class LinkResult(BaseModel):
    customer_id: str
    id_count: int = Field(description="The number of ids that now identify the customer")


_INVENTORY_EXAMPLE = {"item_id": "show-12", "units": 150, "expires_at": "2099-06-01T19:30:00Z"}


class InventoryCount(BaseModel):
    """The units on hand now."""

    model_config = _build_request_config(_INVENTORY_EXAMPLE)

    item_id: CallerId | None = Field(
        default=None, description="If omitted, the entry applies to quotes without an item"
    )
    units: Quantity
    expires_at: EffectiveTime = Field(
        description="From then on a unit is worth only its `cost`; in the market's `timezone` if it has no offset"
    )
    expected_quote_count: Quantity | None = Field(
        default=None, description="How many more prices will be requested before `expires_at`. Default: a forecast"
    )


class InventoryCounts(BaseModel):
    model_config = _build_request_config({"inventory": [_INVENTORY_EXAMPLE]})

    inventory: list[InventoryCount] = Field(max_length=MAX_BATCH_SIZE, fail_fast=True)


class InventoryEntry(BaseModel):
    """An item's inventory. The last three fields are from its latest quote, and null until there is one."""

    item_id: str | None
    state: Literal["active", "sold_out", "expired"]
    units: float
    oversold_units: float = Field(description="The units sold beyond the latest count")
    committed_units: float = Field(description="The expected sales of the open quotes")
    expires_at: datetime
    counted_at: datetime
    expected_quote_count: float | None = Field(description="The posted count, minus the quotes since")
    bid_price: float | None
    expected_units_left: float | None = Field(description="At `expires_at`")
    expected_sell_out_at: datetime | None = Field(description="Null unless mean demand exhausts the units in time")


class InventoryPage(BaseModel):
    inventory: list[InventoryEntry]
    next: str | None = Field(description="Pass as `after` for the next page, even if it is empty; null on the last")


class InventoryPoint(BaseModel):
    at: datetime
    units: float


class InventoryHistory(BaseModel):
    item_id: str | None
    history: list[InventoryPoint] = Field(description="Oldest first")


class ReportTotals(BaseModel):
    """The quotes that were created, and the changes to sales and amounts that were reported, in a period."""

    quote_count: int
    sale_count: int = Field(description="New sales, minus the sales that were voided or amended to no sale")
    units: float = Field(description="The units of those sales. In a revenue market, only reported `units` count")
    revenue: float = Field(description="Including tax")
    profit: float
    extra_profit: float | None = Field(
        default=None,
        description="The estimated profit above the baseline price's. Null without data from both arms of a holdout, "
        "and in groups that are not periods",
    )


class ReportGroup(ReportTotals):
    value: str | None = Field(
        description="The day, the week's Monday, the month, or the grouped field's value; null if it has none"
    )


class Report(BaseModel):
    market: str
    currency: str | None
    timezone: str
    group_by: str
    since: date | None
    until: date | None = Field(description="Exclusive")
    open_since: date = Field(description="The current day. The figures of earlier days are final")
    total: ReportTotals
    groups: list[ReportGroup] = Field(description="Sorted by `value`. Groups without activity are omitted")
    warnings: list[str]


class Erasure(BaseModel):
    model_config = _build_request_config({"customer_id": "c-1041"})

    customer_id: CallerId


class Erased(BaseModel):
    quotes: int


class ClockTime(BaseModel):
    """The time of the test clock."""

    model_config = _build_request_config({"now": "2027-03-01T00:00:00Z"})

    now: AwareDatetime = Field(strict=False)


class Problem(BaseModel):
    """An RFC 9457 problem details document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
