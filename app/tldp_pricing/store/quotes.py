"""Queries on quotes and their aliases. Writes require the market's lock. Ordinal ranges are `[start, stop)`."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tldp_pricing.amounts import add_tax, apply_discount
from tldp_pricing.schemas import QuoteState, Reason
from tldp_pricing.store.bulk import upsert_rows
from tldp_pricing.store.key_lists import match_keys, select_by_keys
from tldp_pricing.store.tables import IS_OPEN, aliases, markets, quotes


@dataclass(slots=True)
class QuoteRow:
    """A row of the `quotes` table. The field order must match the column order."""

    market_id: int
    ordinal: int
    id: str
    covariates: str | None
    """The request's covariates as JSON; None after erasure."""
    request_options: str | None
    """JSON array of the request's price bounds, cost, baseline price, `shown`, tax rate and discount, or None."""
    customer_id: str | None
    request_key: int | None
    """Hash of the request. A request with the same key reuses this quote while it is open."""
    cost: float
    min_allowed_price: float | None
    max_allowed_price: float | None
    price: float
    reason: Reason
    held_out: bool | None
    """None if the quote is not part of the holdout experiment."""
    warnings: str | None
    model_version: str
    created_at: float
    expires_at: float
    default_outcome: QuoteState
    """The state that a shown quote enters if it expires without feedback."""
    shown: bool
    state: QuoteState = "open"
    voided_at: float | None = None
    feedback_at: float | None = None
    revenue: float | None = None
    units: float | None = None
    profit: float | None = None
    run_length: int | None = None
    """The number of consecutive earlier quotes of the customer with one outcome; None while that number is small."""
    is_free_sale: bool | None = None
    """The feedback has units but no revenue. None in feedback from release 0.1.0, whose totals count it as no sale."""
    owner_id: str | None = None
    """The quote's id or alias under which it was first sold or voided. None if release 0.1.0 stored that outcome."""
    no_sale_alias_id: str | None = None
    """The alias under which a no-sale outcome was reported; None if it was reported under the quote's own id.

    It is `set_id` if the outcome follows from feedback on another quote of the choice set.
    """
    currency: str | None = None
    """The market's currency when the quote was created."""
    tax_rate: float | None = None
    """The tax rate that `price` and `revenue` include, and `cost` and `profit` exclude; None if it is 0."""
    discount: float | None = None
    """The fraction of `price` that the customer does not pay; None if it is 0."""
    policy_price: float | None = None
    """The price that the policy selected for a shadow, holdout or excluded quote."""
    item_id: str | None = None
    list_price: float | None = None
    """The request's list price, or else the item's last known one when the quote was created."""
    effective_at: float | None = None
    """The Unix time that the price applies to; None if it is `created_at`."""
    previous_price: float | None = None
    """The price of the item's preceding quote."""
    set_id: str | None = None
    """Identifies the quote's choice set, whose `set_size` quotes have consecutive ordinals."""
    set_index: int | None = None
    set_size: int | None = None
    event_revenue: float | None = None
    """The sum over the quote's later events, which `revenue` excludes; None if there are no events."""
    event_profit: float | None = None
    horizon_event_profit: float | None = None
    """The part of `event_profit` that was reported within the market's `outcome_horizon`."""
    unit_key: str | None = None
    """The key of the quote's experimental unit; None if it is `customer_id`."""
    control_variate: float | None = None
    """The profit that the model expected at the baseline price. It is set in both arms of a holdout experiment."""
    optimal_price: float | None = None
    """The policy's price before exploration, within the allowed range; None if the policy did not select `price`."""
    inventory_adjustment: float | None = None
    """The part of `optimal_price` that is due to the opportunity cost of inventory; None if it is 0."""
    labels: str | None = None
    """The request's labels as JSON; None if it had none, and after erasure."""
    bid_price: float | None = None
    """The opportunity cost of one unit of inventory, on the scale of `gross_cost`; None without inventory."""
    committed_units: float | None = None
    """The quote's expected units, while they count in its inventory entry's `committed_units`."""
    is_censored: bool | None = None
    """True if no unit was left after the outcome, so the demand may have been higher."""

    @property
    def total_revenue(self) -> float:
        """The revenue of the first outcome and of all events; 0 after a void."""
        return 0.0 if self.voided_at is not None else (self.revenue or 0.0) + (self.event_revenue or 0.0)

    @property
    def total_profit(self) -> float:
        """The profit of the first outcome and of all events; 0 after a void."""
        return 0.0 if self.voided_at is not None else (self.profit or 0.0) + (self.event_profit or 0.0)

    @property
    def horizon_profit(self) -> float:
        """The profit that counts in the lift: that of the first outcome and of the events within the horizon."""
        return (self.profit or 0.0) + (self.horizon_event_profit or 0.0)

    @property
    def charged_price(self) -> float:
        """The unit price that the customer pays: `price` after the discount."""
        return apply_discount(self.price, self.discount)

    @property
    def gross_cost(self) -> float:
        """The unit cost including tax, which is the break-even price."""
        return add_tax(self.cost, self.tax_rate)

    @property
    def is_sale(self) -> bool:
        """Whether the feedback reports a sale. `IS_SALE` is the equivalent SQL expression."""
        return bool(self.revenue or self.is_free_sale)

    @property
    def is_set_duplicate(self) -> bool:
        """Whether another quote of the choice set has this one's outcome, so that counts of outcomes must omit it."""
        if self.set_id is None:
            return False
        return self.no_sale_alias_id == self.set_id if self.state == "settled" else bool(self.set_index)

    @property
    def is_unanswered(self) -> bool:
        """Whether the quote was shown, and its window ended without feedback."""
        is_unvoided = self.shown and self.voided_at is None and self.reason != "sold_out"
        return self.state == "expired" or (self.state == "void" and is_unvoided)

    @property
    def is_trainable(self) -> bool:
        """Whether the quote has an outcome and is neither erased nor sold out."""
        return self.state in ("settled", "expired") and self.covariates is not None and self.reason != "sold_out"


@dataclass(slots=True)
class Alias:
    """An additional id for a quote, with the request fields and the response's `reason` for that id."""

    id: str
    quote_id: str
    covariates: str | None
    request_options: str | None
    reason: Reason


_columns = quotes.c

IS_SALE = sa.or_(sa.func.coalesce(_columns.revenue, 0) != 0, _columns.is_free_sale.is_(True))
_IS_IN_RANGE = sa.and_(
    _columns.market_id == sa.bindparam("market_id"),
    _columns.ordinal >= sa.bindparam("start"),
    _columns.ordinal < sa.bindparam("stop"),
)
_HAS_OUTCOME = _columns.state.in_([sa.literal_column("'settled'"), sa.literal_column("'expired'")])
_IS_TRAINABLE = _HAS_OUTCOME & _columns.covariates.is_not(None) & (_columns.reason != "sold_out")
_OVERDUE_CONDITIONS = IS_OPEN, _columns.expires_at <= sa.bindparam("now")

_SELECT_BY_ID = sa.select(quotes).where(match_keys(_columns.id))
_SELECT_WITH_MARKET_VERSION = _SELECT_BY_ID.add_columns(
    sa.select(markets.c.version).where(markets.c.id == _columns.market_id).scalar_subquery()
)
_SELECT_ALIASES = sa.select(aliases).where(match_keys(aliases.c.id))
_SELECT_USED_IDS = sa.union_all(*(sa.select(table.c.id).where(match_keys(table.c.id)) for table in (quotes, aliases)))
_DELETE_ALIAS = sa.delete(aliases).where(aliases.c.id == sa.bindparam("alias_id")).returning(aliases)
_SELECT_OPEN_BY_KEY = sa.select(quotes).where(IS_OPEN, match_keys(_columns.request_key))
_SELECT_RANGE = sa.select(quotes).where(_IS_IN_RANGE).order_by(_columns.ordinal)
# Wrapping `state` in an expression forces a primary key scan. With the partial index, all open quotes would be sorted.
_SELECT_FIRST_OPEN = (
    sa.select(_columns.ordinal)
    .where(_IS_IN_RANGE, _columns.state.concat("") == "open")
    .order_by(_columns.ordinal)
    .limit(1)
)
_LAST_ORDINAL = sa.func.coalesce(_SELECT_FIRST_OPEN.correlate(None).scalar_subquery(), sa.bindparam("stop") - 1)
_SELECT_THROUGH_FIRST_OPEN = (
    sa.select(quotes)
    .where(
        _columns.market_id == sa.bindparam("market_id"), _columns.ordinal.between(sa.bindparam("start"), _LAST_ORDINAL)
    )
    .order_by(_columns.ordinal)
)
_SELECT_TRAINING_ROWS = (
    sa.select(
        *_columns["ordinal", "covariates", "price", "cost", "revenue", "units", "reason", "run_length"],
        IS_SALE.label("is_sale"),
        *_columns["tax_rate", "discount", "item_id", "list_price", "set_id"],
        sa.func.coalesce(_columns.effective_at, _columns.created_at).label("offer_time"),
        _columns.is_censored,
    )
    .where(_IS_IN_RANGE, _IS_TRAINABLE)
    .order_by(_columns.ordinal)
)
_SELECT_SHOWN_ROWS = (
    sa.select(*_SELECT_TRAINING_ROWS.selected_columns)
    .where(_IS_IN_RANGE, _columns.shown, _columns.voided_at.is_(None), _columns.covariates.is_not(None))
    .where(_columns.reason != "sold_out")
    .order_by(_columns.ordinal)
)
_SELECT_OVERDUE_MARKETS = sa.select(markets.c.id).where(
    sa.exists().where(_columns.market_id == markets.c.id, *_OVERDUE_CONDITIONS)
)
_OUTCOME_COLUMNS = (
    "shown",
    "state",
    "voided_at",
    "feedback_at",
    "revenue",
    "units",
    "profit",
    "run_length",
    "is_free_sale",
    "owner_id",
    "no_sale_alias_id",
    "event_revenue",
    "event_profit",
    "horizon_event_profit",
    "committed_units",
    "is_censored",
)


def insert_quotes(connection: sa.Connection, rows: Sequence[QuoteRow], alias_rows: Sequence[Alias]) -> None:
    """Insert new quotes and aliases. Raises `IntegrityError` on a duplicate id."""
    upsert_rows(connection, quotes, rows)
    upsert_rows(connection, aliases, alias_rows)


def save_outcomes(connection: sa.Connection, rows: Sequence[QuoteRow]) -> None:
    """Update the state and feedback columns of `rows`."""
    upsert_rows(connection, quotes, rows, _OUTCOME_COLUMNS)


def delete_alias(connection: sa.Connection, alias_id: str) -> Alias:
    """Delete the existing alias `alias_id`, and return it."""
    return Alias(*connection.execute(_DELETE_ALIAS, {"alias_id": alias_id}).one())


def find_quotes(connection: sa.Connection, quote_ids: Collection[str]) -> dict[str, tuple[QuoteRow, Alias | None]]:
    """Return the quote, and the alias if the id is one, for each of `quote_ids` that exists.

    All ids of the same quote map to the same `QuoteRow` instance.
    """
    return _resolve_aliases(connection, quote_ids, _read_quotes_by_id(connection, quote_ids))


def find_used_ids(connection: sa.Connection, quote_ids: Collection[str]) -> set[str]:
    """Return those of `quote_ids` that belong to a quote or an alias. If few do, it is cheaper than `find_quotes`."""
    return {row.id for row in select_by_keys(connection, _SELECT_USED_IDS, quote_ids)}


def find_versioned_quotes(
    connection: sa.Connection, quote_ids: Collection[str]
) -> tuple[dict[str, tuple[QuoteRow, Alias | None]], dict[int, int]]:
    """Return the result of `find_quotes`, and the row versions that its markets had at its first statement.

    A market that is reached only through aliases has no version.
    """
    rows, market_versions = {}, {}
    for *values, version in select_by_keys(connection, _SELECT_WITH_MARKET_VERSION, quote_ids):
        row = QuoteRow(*values)
        rows[row.id], market_versions[row.market_id] = row, version
    return _resolve_aliases(connection, quote_ids, rows), market_versions


def find_open_quotes(connection: sa.Connection, request_keys: Collection[int]) -> dict[int | None, list[QuoteRow]]:
    """Return the open quotes, oldest first, for each of `request_keys` that has any."""
    rows = [QuoteRow(*row) for row in select_by_keys(connection, _SELECT_OPEN_BY_KEY, request_keys)]
    rows_by_key: dict[int | None, list[QuoteRow]] = {}
    for row in sorted(rows, key=lambda row: row.ordinal):
        rows_by_key.setdefault(row.request_key, []).append(row)
    return rows_by_key


def read_quote_range(connection: sa.Connection, market_id: int, start: int, stop: int) -> list[QuoteRow]:
    """Return the market's quotes with an ordinal in `[start, stop)`, in ordinal order."""
    return [QuoteRow(*row) for row in _select_range(connection, _SELECT_RANGE, market_id, start, stop).all()]


def read_through_first_open(connection: sa.Connection, market_id: int, start: int, stop: int) -> list[QuoteRow]:
    """Return the quotes in `[start, stop)` in ordinal order, up to and including the first open one."""
    return [
        QuoteRow(*row) for row in _select_range(connection, _SELECT_THROUGH_FIRST_OPEN, market_id, start, stop).all()
    ]


def read_training_rows(connection: sa.Connection, market_id: int, start: int, stop: int) -> Sequence[Any]:
    """Return the columns of `_SELECT_TRAINING_ROWS` for the trainable quotes in `[start, stop)`."""
    return _select_range(connection, _SELECT_TRAINING_ROWS, market_id, start, stop).all()


def read_shown_rows(connection: sa.Connection, market_id: int, start: int, stop: int) -> Sequence[Any]:
    """Like `read_training_rows`, but include the shown quotes that lack only an outcome."""
    return _select_range(connection, _SELECT_SHOWN_ROWS, market_id, start, stop).all()


def find_overdue_markets(connection: sa.Connection, now: float) -> Sequence[int]:
    """Return the ids of the markets that have an open quote with `expires_at <= now`."""
    return connection.execute(_SELECT_OVERDUE_MARKETS, {"now": now}).scalars().all()


def expire_overdue_quotes(connection: sa.Connection, market_id: int, now: float, max_rows: int) -> Counter[str]:
    """Close up to `max_rows` quotes that are overdue at `now`, earliest deadline first. Return counts by new state."""
    is_in_market = _columns.market_id == market_id
    query = sa.select(_columns.ordinal).where(is_in_market, *_OVERDUE_CONDITIONS).order_by(_columns.expires_at)
    ordinals = connection.execute(query.limit(max_rows), {"now": now}).scalars().all()
    statement = (
        sa.update(quotes)
        .where(is_in_market, _columns.ordinal.in_(ordinals))
        .values(state=sa.case((_columns.shown, _columns.default_outcome), else_="void"))
        .returning(_columns.state)
    )
    return Counter(connection.execute(statement).scalars().all())


def read_latest_quotes(
    connection: sa.Connection, market_id: int, start: int, stop: int, max_rows: int, **column_filters: str | None
) -> list[QuoteRow]:
    """Return up to `max_rows` quotes in `[start, stop)`, newest first.

    `column_filters` maps a column name to its required value. A filter whose value is None is ignored.
    """
    conditions = [_columns[column] == value for column, value in column_filters.items() if value is not None]
    query = sa.select(quotes).where(_IS_IN_RANGE, *conditions).order_by(_columns.ordinal.desc()).limit(max_rows)
    return [QuoteRow(*row) for row in _select_range(connection, query, market_id, start, stop).all()]


def read_customer_quotes(connection: sa.Connection, customer_id: str) -> list[QuoteRow]:
    """Return the quotes of `customer_id` in all markets."""
    query = sa.select(quotes).where(_columns.customer_id == customer_id)
    return [QuoteRow(*row) for row in connection.execute(query).all()]


def anonymize_customer_quotes(connection: sa.Connection, customer_id: str) -> None:
    """Clear the customer id, covariates, labels and derived values from the quotes and aliases of `customer_id`."""
    is_customer_quote = _columns.customer_id == customer_id
    quote_ids = sa.select(_columns.id).where(is_customer_quote)
    connection.execute(sa.update(aliases).where(aliases.c.quote_id.in_(quote_ids)).values(covariates=None))
    statement = sa.update(quotes).where(is_customer_quote)
    derived_columns = "request_key", "warnings", "unit_key", "control_variate", "optimal_price", "inventory_adjustment"
    connection.execute(statement.values(dict.fromkeys(("customer_id", "covariates", "labels", *derived_columns))))


def _resolve_aliases(
    connection: sa.Connection, quote_ids: Collection[str], rows: dict[str, QuoteRow]
) -> dict[str, tuple[QuoteRow, Alias | None]]:
    """Return the result of `find_quotes`, given the `rows` whose own id is among `quote_ids`."""
    unmatched_ids = [quote_id for quote_id in quote_ids if quote_id not in rows]
    alias_rows = [Alias(*row) for row in select_by_keys(connection, _SELECT_ALIASES, unmatched_ids)]
    matches: dict[str, tuple[QuoteRow, Alias | None]] = {quote_id: (row, None) for quote_id, row in rows.items()}
    rows = rows | _read_quotes_by_id(connection, {alias.quote_id for alias in alias_rows} - rows.keys())
    return matches | {alias.id: (rows[alias.quote_id], alias) for alias in alias_rows}


def _read_quotes_by_id(connection: sa.Connection, quote_ids: Collection[str]) -> dict[str, QuoteRow]:
    rows = [QuoteRow(*row) for row in select_by_keys(connection, _SELECT_BY_ID, quote_ids)]
    return {row.id: row for row in rows}


def _select_range(
    connection: sa.Connection, query: sa.Executable, market_id: int, start: int, stop: int
) -> sa.CursorResult[*tuple[Any, ...]]:
    return connection.execute(query, {"market_id": market_id, "start": start, "stop": stop})
